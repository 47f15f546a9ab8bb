import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset
from toys import C, D, blobs, convnet, fitted_head, images, train

import gmm_nig
from gmm_nig import Abstention, GMMNIGHead, LabelSets


@pytest.fixture(scope="module")
def head():
    return fitted_head()


def units(source, loader, **options):
    return LabelSets(source).fit(loader, coverage=0.5, **options).units


def frames(places, each=1, points=400, apart=0.5, within=0.05):
    """(places·each, D, points): every class lies a little elsewhere in each place."""
    x, labels = images(places * each, (1, points))
    offsets = apart * torch.randn(places, 1, C, D) + within * torch.randn(places, each, C, D)
    moved = offsets.flatten(0, 1).gather(1, labels.view(-1, points, 1).expand(-1, -1, D))
    return x[:, :, 0] + moved.mT, labels[:, 0]


@pytest.mark.parametrize("apart", [0, 0.1, 1])
@pytest.mark.parametrize("count", [12, 60, 1200])
def test_independent_scans_are_not_merged(head, count, apart):
    assert units(head, [frames(count, points=100, apart=apart, within=0)]) == count


@pytest.mark.parametrize(("places", "each"), [(11, 3), (3, 100), (400, 3)])
def test_frames_of_a_place_count_once_in_any_order(head, places, each):
    x, labels = frames(places, each)
    order = torch.randperm(len(x))
    found = units(head, zip(x[order].split(50), labels[order].split(50), strict=True))
    assert 0.95 * places <= found <= 1.05 * places


@pytest.mark.parametrize("jitter", [0, 0.05])
@pytest.mark.parametrize("count", [1, 3])
def test_resamples_of_a_few_frames_count_as_those(head, count, jitter):
    """The frames differ by chance alone. Subsets share points; jittered copies share none."""
    scans, loader = [blobs(3000) for _ in range(count)], []
    for draw in range(300):
        x, labels = scans[draw % count]
        some = torch.randperm(3000)[: 2900 if jitter else 300]
        loader.append((x[some] + jitter * torch.randn(len(some), D), labels[some]))
    assert units(head, loader) == count


def test_a_constant_region_that_all_scans_have_joins_none_and_is_no_witness():
    x, labels = frames(50)
    x[..., :200], labels[:, :200] = 1, 0
    head = GMMNIGHead(D, C).fit(x[:10], labels[:10])
    assert units(head, [(x[10:], labels[10:])]) == 40


def test_pieces_of_a_scan_are_refused_unless_their_units_are_named(head):
    x, labels = blobs(1000)
    for tool in Abstention, LabelSets:
        for loader, message in [
            (DataLoader(TensorDataset(x, labels), batch_size=8), "single points"),
            (DataLoader(TensorDataset(x, labels), batch_size=256), "single points"),
            (zip(x.split(8), labels.split(8), strict=True), "under 32 points"),
        ]:
            with pytest.raises(ValueError, match=message):
                tool(head).fit(loader)
    named = DataLoader(TensorDataset(x, labels, torch.arange(1000) % 7 + 1), batch_size=256)
    assert units(head, named) == 7
    assert units(head, DataLoader(TensorDataset(*frames(20)), batch_size=8)) == 20
    sets = LabelSets(head).fit(zip(x.split(50), labels.split(50), strict=True))
    assert "20 units: 20 batches of points, each taken as a scan" in repr(sets)


def test_data_that_the_head_has_read_is_refused_also_in_part_and_after_loading():
    model = train(convnet(), [images(seed=seed) for seed in range(10)])
    fit, calibration, new, place = (images(12, seed=seed) for seed in range(20, 24))
    uq = gmm_nig.wrap(model)
    uq.fit([fit], [calibration], progress=False)
    gmm_nig.adapt(uq, [place])
    (again := gmm_nig.wrap(model)).load_state_dict(uq.state_dict())
    assert units(again, [new]) == 12
    for x, labels in fit, calibration, place:
        with pytest.raises(ValueError, match="never read"):
            units(again, [new, (x[:4], labels[:4])])


@pytest.mark.parametrize("width", [1, 2])
def test_narrow_features_match_witnesses_by_chance_and_are_not_refused(width):
    head = GMMNIGHead(width, C).fit(*blobs(features=width))
    x, labels = blobs(200_000, features=width)
    assert units(head, [(x, labels, torch.arange(len(x)) % 20)]) == 20


def test_labels_are_needed(head):
    with pytest.raises(ValueError, match="Expected labels"):
        units(head, [blobs()[0]])
