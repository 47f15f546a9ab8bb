"""A scan's result depends neither on its batch nor on masked padding."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from toys import C, D, Points, assert_same_state, blobs, convnet, images, train

import gmm_nig
from gmm_nig.lidar.projection import Sensor, project

CLOSE = {"atol": 2e-4, "rtol": 2e-4}
both = pytest.mark.parametrize("attach", [gmm_nig.wrap, gmm_nig.replace_classifier])


def scan(size=300, shift=0.0):
    x, labels = blobs(size)
    return {"feat": x + shift, "coord": torch.rand(size, 3) + labels[:, None], "segment": labels}


def joined(scans, key="offset"):
    sizes = torch.tensor([len(scan["feat"]) for scan in scans])
    batch = {name: torch.cat([scan[name] for scan in scans]) for name in scans[0]}
    return batch | {key: sizes.cumsum(0) if key == "offset" else torch.repeat_interleave(sizes)}


def places(count=9):
    return [scan(300 + n, 0.2 * torch.randn(D)) for n in range(count)]


@both
@pytest.mark.parametrize(
    ("key", "scans"),
    [("offset", None), ("batch", None), ("own", "own"), ("own", lambda batch: 7 - batch["own"])],
)
def test_concatenated_scans_are_counted_and_judged_apart(attach, key, scans):
    model, data = Points().eval(), places()
    uq = attach(model, scans=scans)
    assert uq.fit([joined(data[n : n + 3], key) for n in (0, 3, 6)], progress=False).scans == 9
    parts = [scan(), scan(200, 1.5), scan(1), scan(400)]
    apart = [uq.predict(joined([part], key)) for part in parts]
    out = uq.predict(joined(parts, key))
    assert_close(tuple(out), tuple(map(torch.cat, zip(*apart, strict=True))), **CLOSE)
    assert apart[1].drift[0] > 3 > apart[0].drift[0]
    if attach is gmm_nig.replace_classifier:
        assert_close(model(joined(parts, key))["seg_logits"], out.logits(), **CLOSE)


def test_a_fit_does_not_depend_on_the_batch_size():
    model, data = Points(), places()
    single, batched = gmm_nig.wrap(model), gmm_nig.wrap(model)
    single.fit(data, progress=False)
    batched.fit([joined(data[:4]), joined(data[4:])], progress=False)
    assert_same_state(single.head.mixture, batched.head.mixture, **CLOSE)
    # The spacing of the points is estimated in each batch, which moves the voxels a little.
    assert (single.predict(data[0]).probs - batched.predict(data[0]).probs).abs().mean() < 0.02


def test_training_counts_each_scan():
    model, data = Points(), places(3)
    uq = gmm_nig.replace_classifier(model, labels="segment")
    model(joined(data))
    counts = torch.stack([part["segment"].bincount() for part in data]).double()
    expected = (counts / (1 + uq.head.config.scan_correlation * (counts - 1))).sum(0)
    assert_close(uq.head.mixture.effective, expected, **CLOSE)


def test_keys_that_the_model_pops_are_found():
    model = Points()
    model.net.register_forward_hook(lambda *_: batch.pop("offset") is None or None)
    uq, batch = gmm_nig.wrap(model), joined(places(3))
    model(batch)
    assert uq.tap.latest()[1].layout.num_scans == 3


def test_an_offset_that_does_not_fit_is_not_used_in_silence():
    batch = scan() | {"offset": torch.tensor([500, 900])}
    with pytest.warns(UserWarning, match="scans="):
        assert gmm_nig.wrap(Points()).fit([batch], progress=False).scans == 1


def test_groups_name_places_and_not_positions_in_a_batch():
    uq, data = gmm_nig.wrap(Points()), places()
    batches = [joined(data[n : n + 3], "batch") | {"place": n + 1} for n in (0, 3, 6)]
    with pytest.raises(ValueError, match="scans="):
        uq.fit(batches, groups=lambda batch: batch["batch"], progress=False)
    assert uq.fit(batches, groups=lambda batch: batch["place"], progress=False).scans == 9


def test_a_head_needs_the_positions_that_it_was_calibrated_with():
    uq = gmm_nig.wrap(Points())
    uq.fit(places(3), progress=False)
    with pytest.raises(ValueError, match="with coords"):
        uq.predict({"feat": scan()["feat"]})


def padded(x, labels, value=0.0):
    """The padding has a label and, for `filled`, a first channel of 0."""
    wide = F.pad(x, (0, 7, 0, 3), value=value)
    wide[:, 0] = F.pad(x[:, 0], (0, 7, 0, 3))
    return wide, F.pad(labels, (0, 7, 0, 3), value=1)


def filled(x):
    return x[:, 0] != 0


@both
@pytest.mark.parametrize(("coords", "value"), [(None, 50.0), (lambda x: x[:, 1:4], math.nan)])
def test_masked_pixels_change_nothing_and_come_out_invalid(attach, coords, value):
    model = train(convnet(), [images() for _ in range(15)])
    batches = [(x + 0.2 * torch.randn(D, 1, 1), y) for x, y in (images(1) for _ in range(9))]
    uq = attach(model, mask=filled, coords=coords)
    uq.fit(batches, progress=False)
    x, labels = images()
    x[1] += 1
    expected, mixture = uq.predict(x), uq.head.mixture
    out = uq.predict(wide := padded(x, labels, value)[0])
    assert_close([field[..., :16, :24] for field in out], list(expected), **CLOSE)
    empty = out.take(~filled(wide))
    assert_close(empty.probs, torch.full_like(empty.probs, 1 / C))
    assert (empty.novelty == math.inf).all() and not empty.trust.any()
    uq.fit([padded(*batch, value) for batch in batches], progress=False)
    assert_same_state(uq.head.mixture, mixture, **CLOSE)
    assert (uq.predict(x).probs - expected.probs)[0].abs().mean() < 0.005


def test_a_point_with_no_pixel_comes_out_invalid():
    points = 10 * torch.randn(2000, 4)
    points[0], points[1, 0] = 0, math.nan
    view = project(points, Sensor(width=32))
    uq = gmm_nig.wrap(nn.Conv2d(5, C, 1), mask=lambda x: (x != 0).any(1))
    uq.fit([view.image[None]], progress=False)
    out = uq.predict(view.image[None]).take(view.pixel)
    assert out.novelty.isfinite().tolist() == [False] * 2 + [True] * 1998
    assert_close(out.probs[:2], torch.full((2, C), 1 / C))


def test_masked_points_enter_neither_the_loss_nor_an_update():
    results = []
    for pad in lambda *batch: batch, lambda *batch: padded(*batch, 50.0):
        torch.manual_seed(0)
        uq = gmm_nig.replace_classifier(model := convnet(), mask=filled)
        for x, labels in (pad(*images()) for _ in range(3)):
            model(x)
            loss = uq.loss(labels)
        results.append((loss, uq.state_dict() | {"digests": 0}))
    assert_close(*results, **CLOSE)


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ({"mask": "feat"}, "boolean"),
        ({"mask": "valid"}, "'valid'.*keys"),
        ({"coords": "feat"}, r"\(300, 3\)"),
        ({"scans": lambda batch: torch.arange(5)}, r"\(300,\)"),
    ],
)
def test_a_wrong_key_is_named(option, message):
    with pytest.raises(ValueError, match=message):
        gmm_nig.wrap(Points(), **option).fit([scan()], progress=False)
