"""The same points give the same answer however they are packed, and in any unit."""

import pytest
import torch
import torch.nn.functional as F
from layouts import LAYOUTS, PLACED, POINTS, SCANS, Network, batches, scans
from torch import nn
from torch.testing import assert_close
from toys import C, D

import gmm_nig
from gmm_nig import GMMNIGHead

LIST = PLACED["Pointcept"]


def fitted(layout, loader=None, model=None, **options):
    uq = gmm_nig.wrap((model or Network(layout)).eval(), **layout.keys | options)
    uq.fit(loader or batches(layout, range(4)), progress=False)
    return uq


@pytest.fixture(scope="module")
def expected():
    return fitted(LIST).predict(batches(LIST, [9])[0][0])


@pytest.mark.parametrize("name", PLACED)
def test_every_layout_gives_the_answer_of_a_list_in_the_models_layout(name, expected):
    uq, ((given, _),) = fitted(PLACED[name]), batches(PLACED[name], [9])
    out, logits = uq.predict(given), uq.model(given)
    assert uq.head.summary.scans == 4 * SCANS and out.probs.shape == logits.shape
    assert torch.equal(out.labels, logits.argmax(out.class_axis))
    assert_close(out.flat(), expected, atol=5e-3, rtol=5e-3)


def test_a_batch_object_holds_its_own_labels():
    layout = PLACED["PyTorch Geometric"]
    summary = fitted(layout, [given for given, _ in batches(layout, range(4))]).head.summary
    assert summary.verdict.startswith("Better than the softmax, from 8 scans")


def test_classes_that_the_model_moves_last_come_back_last(expected):
    class PointNet(Network):
        def forward(self, given):
            return super().forward(given).transpose(1, 2).log_softmax(-1)

    layout = PLACED["(B, D, N)"]
    out = fitted(layout, model=PointNet(layout)).predict(batches(layout, [9])[0][0])
    assert out.probs.shape == (SCANS, POINTS, C)
    assert_close(out.probs.flatten(0, 1), expected.probs, atol=5e-3, rtol=0)


def test_the_tools_answer_in_the_models_layout_too():
    class RandLA(Network):
        def forward(self, given):
            return super().forward(given).squeeze(3).transpose(1, 2)

    layout = PLACED["(B, D, N, 1)"]
    uq, loader = fitted(layout, model=RandLA(layout)), batches(layout, [9])
    shapes = [uq.predict(loader[0][0]).labels.shape, gmm_nig.decompose(uq).epistemic.shape]
    assert [*shapes, gmm_nig.NoveltyMeter(uq).fit(loader).read().rank.shape] == [
        (SCANS, POINTS)
    ] * 3


def test_a_batch_of_lists_is_no_image():
    layout = PLACED["(B, D, N, 1)"]
    uq, order = fitted(layout, coords=None, keep_labels=False), torch.randperm(POINTS)
    x = batches(layout, [9])[0][0]["x"]
    assert_close(uq.predict({"x": x[:, :, order]}).probs, uq.predict({"x": x}).probs[:, :, order])


@pytest.mark.parametrize("attach", [gmm_nig.wrap, gmm_nig.replace_classifier])
def test_one_channel_stands_for_two_classes(attach):
    layout = LAYOUTS["one channel"]
    model, ((x, labels),) = Network(layout).eval(), batches(layout, [9])
    own, uq = model(x)[:, 0], attach(model)
    uq.fit(batches(layout, range(4)), progress=False)
    out = uq.predict(x)
    assert torch.equal(out.labels, (own > 0).long()) and model(x).shape[1] == 1
    before = F.binary_cross_entropy_with_logits(own, labels.float())
    assert F.nll_loss(out.probs.log(), labels) < 1.02 * before


def test_a_librarys_own_linear_is_a_classifier(expected):
    class Linear(nn.Module):
        def __init__(self, layer):
            super().__init__()
            self.weight, self.bias = layer.weight, layer.bias

        def forward(self, x):
            return F.linear(x, self.weight, self.bias)

    model = Network(LIST)
    model.classifier = Linear(model.classifier)
    assert_close(fitted(LIST, model=model).predict(batches(LIST, [9])[0][0]), expected)


@pytest.mark.parametrize("unit", [1e-3, 0.3048, 5.0])
def test_any_unit_gives_the_same_probabilities(unit, expected):
    loader = batches(LIST, [0, 1, 2, 3, 9])
    for given, _ in loader:
        given["coord"] = given["coord"] / unit
    assert_close(
        fitted(LIST, loader[:4]).predict(loader[4][0]).probs, expected.probs, atol=0.01, rtol=0
    )


def bare(seed, change=lambda x: x):
    x, coords, labels = scans(seed)
    with torch.no_grad():
        features = Network(LIST).body(x).tanh()
    return {"features": change(features), "coords": coords}, labels


def test_a_hosted_bare_head_is_the_handle(expected):
    uq, (given, _) = fitted(LIST), bare(9)
    where = {
        "coords": given["coords"].flatten(0, 1),
        "scans": torch.arange(SCANS * POINTS) // POINTS,
    }
    features = given["features"].flatten(0, 1)
    assert_close(uq.head.predict(features, uq.model.classifier(features), **where), expected)


@pytest.mark.parametrize("change", [lambda x: x, lambda x: x.mT, lambda x: x.mT[..., None]])
def test_a_bare_head_takes_any_layout_and_gains_from_coords(change, expected):
    loader = [given | {"labels": labels} for given, labels in (bare(s, change) for s in range(4))]
    head, (given, labels) = GMMNIGHead(16, C).fit(loader).eval(), bare(9, change)
    out = head.predict(**given)
    assert out.probs.shape == head(**given).shape == change(torch.empty(SCANS, POINTS, C)).shape
    losses = [F.nll_loss(each.probs.log(), labels.flatten()) for each in (out.flat(), expected)]
    own = F.cross_entropy(Network(LIST)(batches(LIST, [9])[0][0]), labels.flatten())
    assert losses[0] < 0.5 * own and losses[0] < losses[1] + 0.05


def test_a_bare_head_judges_concatenated_scans_apart_and_skips_masked_points():
    loader = [
        (x + 0.3 * torch.randn(D), y)
        for seed in range(6)
        for x, _, y in zip(*scans(seed), strict=True)
    ]
    head, (x, _, _) = GMMNIGHead(D, C).fit(loader), scans(9)
    x[1] += 2
    apart = torch.cat([head.predict(scan).trust for scan in x])
    ids = torch.arange(SCANS * POINTS) // POINTS
    assert_close(head.predict(x.flatten(0, 1), scans=ids).trust, apart)
    assert apart[POINTS:].mean() < 0.7 < 0.9 < apart[:POINTS].mean()
    head.calibrate([{"features": x, "labels": y, "mask": y >= 0} for x, y in loader])
    out = head.predict(x.flatten(0, 1), mask=ids == 0)
    assert_close(out.probs[:POINTS], head.predict(x[0], mask=ids[:POINTS] == 0).probs)


def test_a_bare_head_says_what_to_change():
    (given, labels), head = bare(0), GMMNIGHead(16, C)
    with pytest.raises(RuntimeError, match=r"4 training passes.*head\.update\(features, labels\)"):
        for _ in range(5):
            F.cross_entropy(head(given["features"]).mT, labels).backward()
    with pytest.raises(ValueError, match="Pass positions as coords="):
        head.fit(given["features"], labels).predict(given["features"], given["coords"])
    with pytest.raises(ValueError, match="feature_axis=1"):
        head.predict(torch.randn(2, 16, 16))
    with pytest.raises(ValueError, match="a GMMNIGHead of its own"):
        gmm_nig.replace_classifier(nn.Sequential(nn.Linear(D, 16), head))
