"""What Abstention, LabelSets and NoveltyMeter share."""

import copy
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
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
    return kind(source).fit(loader)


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
        lambda: gmm_nig.adapt(head, [(X, LABELS)]),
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
    for state in head.state_dict(), tool.state_dict() | {"format": 2}:
        with pytest.raises(ValueError, match="format"):
            tool.load_state_dict(state)
    for loader, message in (X, r"pass \[\(features"), ([(X, LABELS + 1)], "labels from 0"):
        with pytest.raises(ValueError, match=message):
            fitted(kind, head, loader)
    assert torch.equal(USE[kind](tool), expected)


def test_one_rank_of_a_group_fits_as_a_single_process_does(tmp_path):
    head = fitted_head()
    alone = [USE[kind](fitted(kind, head)) for kind in USE]
    store = (tmp_path / "store").as_uri()
    dist.init_process_group("gloo", store, timedelta(seconds=30), world_size=1, rank=0)
    try:
        torch.testing.assert_close([USE[kind](fitted(kind, head)) for kind in USE], alone)
    finally:
        dist.destroy_process_group()
