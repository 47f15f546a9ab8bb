"""A guarantee rests on the units that the user names, and on no scan that the head has read."""

import copy

import pytest
import torch
from toys import C, D, blobs, convnet, fitted_head, images, mlp, train

import gmm_nig
from gmm_nig import Abstention, GMMNIGHead, LabelSets


@pytest.fixture(scope="module")
def head():
    return fitted_head()


def units(source, loader, groups="scan"):
    return LabelSets(source).fit(loader, coverage=0.5, groups=groups).units


@pytest.mark.parametrize("tool", [Abstention, LabelSets])
@pytest.mark.parametrize("options", [{}, {"groups": "scans"}, {"groups": torch.arange(3)}])
def test_the_units_must_be_named(head, tool, options):
    with pytest.raises(ValueError, match=r"Expected groups=.*\"scan\""):
        tool(head).fit([blobs()], **options)


def test_units_are_what_groups_says(head):
    fragments, rooms = [images(2) for _ in range(12)], iter(f"room {n // 4}" for n in range(12))
    assert units(head, fragments) == 24
    assert units(head, fragments, lambda _: next(rooms)) == 3
    assert units(head, [blobs()], lambda _: torch.arange(600) % 7 + 1) == 7
    with pytest.raises(ValueError, match="received None"):
        units(head, fragments, lambda _: None)


def test_scans_that_the_head_trained_on_are_refused():
    model, batches = mlp(), [blobs() for _ in range(12)]
    uq = gmm_nig.replace_classifier(model)
    train(model, batches, lambda _, labels: uq.loss(labels))
    uq.calibrate([blobs() for _ in range(3)], progress=False)
    assert units(uq, [blobs() for _ in range(3)]) == 3
    with pytest.raises(ValueError, match="trained on"):
        units(uq, batches[:3])


def test_a_clone_is_the_same_heads_prediction_and_a_rebuilt_one_is_not(head):
    sets, out = LabelSets(head).fit([images(4)], 0.5, groups="scan"), head.predict(blobs()[0])
    for same in out.clone(), copy.deepcopy(out), out.to("cpu"), out.take(torch.arange(600)):
        assert torch.equal(sets.contain(same), sets.contain(out))
    other = GMMNIGHead(D, C).fit(*blobs()).predict(blobs()[0])
    for foreign in other, other.clone(), gmm_nig.Prediction(*(field.clone() for field in other)):
        with pytest.raises(ValueError, match="by the head that this LabelSets"):
            sets.contain(foreign)


def test_classes_can_be_named():
    head = GMMNIGHead(D, C).fit(*blobs(), class_names=["road", "car", "person"])
    loader = [images(40)]
    guards = [
        Abstention(head).fit(loader, 0.2, 0.8, classes=c, groups="scan") for c in ([2], ["person"])
    ]
    assert guards[0].threshold == guards[1].threshold
    with pytest.raises(ValueError, match=r"one of \['road', 'car', 'person'\], received 'bus'"):
        Abstention(head).fit(loader, classes=["bus"], groups="scan")


def test_data_that_the_head_has_read_is_refused_also_in_part_and_after_loading():
    model = train(convnet(), [images(seed=seed) for seed in range(10)])
    fit, calibration, new, place = (images(12, seed=seed) for seed in range(20, 24))
    uq = gmm_nig.wrap(model)
    uq.fit([fit], [calibration], progress=False)
    gmm_nig.adapt(uq, [place := (place[0] + 1, place[1])])
    (again := gmm_nig.wrap(model)).load_state_dict(uq.state_dict())
    assert units(again, [new]) == 12
    for x, labels in fit, calibration, place:
        with pytest.raises(ValueError, match="never read"):
            units(again, [new, (x[:4], labels[:4])])


def test_labels_too_plain_to_tell_scans_apart_refuse_nothing():
    def plain():
        x, labels = blobs()
        return x[labels.argsort()[:500]], labels.sort().values[:500]

    batch = plain()
    assert units(GMMNIGHead(D, C).fit(*batch), [(batch[0] + 0.1, batch[1]), plain()]) == 2


def test_labels_are_needed(head):
    with pytest.raises(ValueError, match="Expected labels"):
        units(head, [blobs()[0]])
