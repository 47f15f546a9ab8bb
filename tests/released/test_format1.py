"""Everything that the first release saved opens, and gives the answers that it gave then."""

import pytest
import torch
from released.cases import (
    HANDLES,
    HEADS,
    HERE,
    METHODS,
    TOOL_SOURCES,
    read,
    restored,
    write_run,
)

import gmm_nig
from gmm_nig import formulas as f
from gmm_nig.lidar.segmenter import Segmenter

FIRST = [name for name in [*HEADS, *HANDLES] if (HERE / f"format1/{name}.pt.xz").exists()]


def load(name):
    return restored(1, name)


def agreement(got, expected):
    assert got.shape == expected.shape
    return (got == expected).float().mean()


def assert_as_released(out, expected, every=1):
    assert agreement(out.labels[::every], expected["labels"]) >= 0.98
    for field, tolerance in ("probs", 0.01), ("confidence", 0.01), ("entropy", 0.05):
        got = getattr(out, field)[::every]
        torch.testing.assert_close(got, expected[field], atol=tolerance, rtol=0)


@pytest.mark.parametrize("name", FIRST)
def test_familiar_input(name):
    expected = read(1, name)["familiar"]
    out = load(name).predict(expected["inputs"])
    assert len(expected["labels"].unique()) >= 3
    assert_as_released(out, expected)
    torch.testing.assert_close(out.novelty, expected["novelty"], atol=0.02, rtol=0.01)


@pytest.mark.parametrize("name", [name for name in FIRST if "published" not in name])
def test_far_input_is_doubted(name):
    saved, source = read(1, name), load(name)
    near, far = (source.predict(saved[part]["inputs"]) for part in ("familiar", "far"))
    assert far.confidence.median() < 0.5 < near.confidence.median()
    assert far.confidence.mean() < saved["far"]["confidence"].mean() + 0.05
    assert far.novelty.median() > near.novelty.max()


@pytest.mark.parametrize("name", ["wrap-images", "replace-images"])
def test_a_shifted_scan_is_doubted_about_as_much(name):
    expected = read(1, name)["shifted"]
    uq = load(name)
    out = uq.predict(expected["inputs"])
    assert agreement(out.labels, expected["labels"]) >= 0.98
    # The release allowed scans this small less for chance, and gave credit for lost confidence.
    uq.head.readout.shared[f.POINT_STRENGTH : f.SCAN_LIMIT] = 0
    unfaded = uq.predict(expected["inputs"]).confidence.mean()
    share = (unfaded - out.confidence.mean()) / (unfaded - expected["confidence"].mean())
    assert 0.6 < share < 1.4


def load_tool(kind, key, name):
    saved, source = read(1, f"tools-{name}")[key], load(name)
    tool = kind(source)
    tool.load_state_dict(saved["state"])
    return tool, source, saved


@pytest.mark.parametrize("name", TOOL_SOURCES)
def test_abstention(name):
    guard, source, saved = load_tool(gmm_nig.Abstention, "abstention", name)
    assert (guard.threshold, guard.accepted) == (saved["threshold"], saved["accepted"])
    assert 0.1 < saved["accept"].float().mean() < 0.97
    assert agreement(guard.accept(source.predict(saved["inputs"])), saved["accept"]) >= 0.98


@pytest.mark.parametrize("name", TOOL_SOURCES)
def test_label_sets(name):
    sets, source, saved = load_tool(gmm_nig.LabelSets, "label_sets", name)
    assert agreement(sets.contain(source.predict(saved["inputs"])), saved["contain"]) >= 0.99


@pytest.mark.parametrize("name", TOOL_SOURCES)
def test_novelty_meter(name):
    meter, _, saved = load_tool(gmm_nig.NoveltyMeter, "meter", name)
    reading = meter.read(saved["inputs"])
    torch.testing.assert_close(reading.rank, saved["rank"], atol=0.02, rtol=0)
    torch.testing.assert_close(reading.drift, saved["drift"], atol=0.1, rtol=0.05)
    assert abs(reading.drift[0]) < 3 < reading.drift[1]


@pytest.mark.parametrize("method", METHODS)
def test_a_finished_run(method, tmp_path):
    stored = write_run(1, method, tmp_path)
    expected = stored["familiar"]
    assert len(expected["labels"].unique()) >= 3
    out = Segmenter.load(tmp_path).predict(expected["inputs"])
    assert_as_released(out, expected, stored["every"])
