"""What Abstention, LabelSets and NoveltyMeter share."""

import copy

import pytest
import torch
from released.cases import HEADS, read
from toys import convnet, fitted_head, images, train

import gmm_nig
from gmm_nig import Abstention, LabelSets, NoveltyMeter

X, LABELS = images(200, (4, 8), seed=7)
USE = {
    Abstention: lambda tool: tool.accept(tool.source.predict(X)),
    LabelSets: lambda tool: tool.contain(tool.source.predict(X)),
    NoveltyMeter: lambda tool: tool.read(X).rank,
}


def fitted(kind, source, loader=((X, LABELS),)):
    return kind(source).fit(loader, **{} if kind is NoveltyMeter else {"groups": "scan"})


@pytest.fixture(scope="module")
def trained():
    torch.manual_seed(0)
    return train(convnet(), [images(seed=seed) for seed in range(30)])


@pytest.mark.parametrize("attach", [gmm_nig.wrap, gmm_nig.replace_classifier])
def test_a_fit_survives_saving_but_not_a_change_of_the_model(attach, trained, tmp_path):
    uq, again = (attach(copy.deepcopy(trained)) for _ in range(2))
    uq.fit([images(8, seed=3)], progress=False)
    tools = [fitted(kind, uq) for kind in USE]
    torch.save([part.state_dict() for part in (uq, *tools)], tmp_path / "all.pt")
    head, *states = torch.load(tmp_path / "all.pt", weights_only=True)
    again.load_state_dict(head)
    for tool, state in zip(tools, states, strict=True):
        twin, use = type(tool)(again), USE[type(tool)]
        twin.load_state_dict(state)
        assert torch.equal(use(twin), use(tool))
        assert len(use(tool).unique()) > 1
    uq.model[0].weight.data *= 1.001
    for tool in tools:
        with pytest.raises(RuntimeError, match="no longer holds"):
            USE[type(tool)](tool)


@pytest.mark.parametrize("kind", USE)
def test_any_change_of_the_head_ends_a_fit_and_restoring_it_mends_that(kind):
    head = fitted_head()
    tool, before = fitted(kind, head), copy.deepcopy(head.state_dict())
    for change in (
        lambda: head.update(X, LABELS),
        lambda: head.calibrate(X, LABELS),
        lambda: gmm_nig.adapt(head, [(X + 1, LABELS)]),
        lambda: gmm_nig.add_class(head, torch.randn(9, X.shape[1])),
    ):
        change()
        with pytest.raises(RuntimeError, match="no longer holds"):
            USE[kind](tool)
        head.load_state_dict(before)
        USE[kind](tool)


@pytest.mark.parametrize("kind", USE)
def test_misuse_is_named_and_loses_nothing(kind):
    head = fitted_head()
    with pytest.raises(gmm_nig.NotFittedError):
        USE[kind](kind(head))
    tool = fitted(kind, head)
    expected = USE[kind](tool)
    for state in head.state_dict(), tool.state_dict() | {"format": 4}:
        with pytest.raises(ValueError, match="format"):
            tool.load_state_dict(state)
    for loader, message in ([X[:, :2, :, :3]], "width"), ([(X, LABELS + 1)], "labels from 0"):
        with pytest.raises(ValueError, match=message):
            fitted(kind, head, loader)
    assert torch.equal(USE[kind](tool), expected)


@pytest.mark.parametrize("kind", USE)
def test_a_model_that_was_only_trained_ends_a_fit_by_one_changed_weight(kind):
    uq = gmm_nig.replace_classifier(model := convnet())
    train(model, [images(seed=seed) for seed in range(30)], lambda _, y: uq.loss(y)).eval()
    tool, before = fitted(kind, uq), copy.deepcopy(model.state_dict())
    with torch.no_grad():
        model[0].weight[7, 3] += 0.1
    with pytest.raises(RuntimeError, match="no longer holds"):
        USE[kind](tool)
    model.load_state_dict(before)
    USE[kind](tool)


def test_an_ordinary_call_reads_no_whole_tensor(trained, monkeypatch):
    uq = gmm_nig.wrap(copy.deepcopy(trained))
    uq.fit([images(8, seed=3)], progress=False)
    tools = [fitted(kind, uq) for kind in USE]
    expected = [USE[type(tool)](tool) for tool in tools]
    monkeypatch.setattr("gmm_nig.support.identity._checksums", None)
    torch.testing.assert_close([USE[type(tool)](tool) for tool in tools], expected)


def test_a_prediction_by_another_head_or_calibration_is_refused():
    head, other = fitted_head(), gmm_nig.GMMNIGHead(X.shape[1], 3).fit(*images(seed=2))
    earlier = head.predict(X)
    head.calibrate(*images(8, seed=3))
    for use in fitted(Abstention, head).accept, fitted(LabelSets, head).contain:
        for change in (
            lambda out: out,
            lambda out: out.to(torch.float64),
            lambda out: out.to("cpu", copy=True).cpu(),
            lambda out: out.flat(),
            lambda out: out.take(out.labels == 0),
            lambda out: out.resize((8, 16)),
            lambda out: out.take(torch.arange(50)),
        ):
            assert use(change(copy.deepcopy(head).predict(X))).any()
            for foreign in other.predict(X), earlier:
                with pytest.raises(ValueError, match="another head"):
                    use(change(foreign))


def test_a_released_state_is_migrated_only_for_the_source_of_its_time():
    def source(name):
        (head := HEADS[name]()).load_state_dict(read(1, name)["state"])
        return head

    saved = read(1, "tools-head-fitted")["abstention"]
    (guard := Abstention(source("head-fitted"))).load_state_dict(saved["state"])
    (again := HEADS["head-fitted"]()).load_state_dict(guard.source.state_dict())
    (twin := Abstention(again)).load_state_dict(guard.state_dict())
    assert guard.state_dict()["format"] == 3
    assert (twin.threshold, twin.units) == (saved["threshold"], None)
    (changed := source("head-fitted")).readout.correction[0] += 1
    for head in source("head-adapted"), changed:
        (guard := Abstention(head)).load_state_dict(saved["state"])
        with pytest.raises(RuntimeError, match="no longer holds"):
            guard.state_dict()
