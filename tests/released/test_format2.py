"""Everything that the second release saved opens, and gives the answers that it gave then."""

import pytest
import torch
from released.cases import HANDLES, HEADS, METHODS, TOOL_SOURCES, read, restored, write_run
from torch.testing import assert_close

import gmm_nig
from gmm_nig.lidar.segmenter import Segmenter

CLOSE = {"atol": 1e-4, "rtol": 1e-4}


def assert_as_released(source, saved):
    for part in "familiar", "shifted", "far":
        expected = saved[part]
        out = source.predict(expected["inputs"])
        # Far away the labels rest on float32's last digits.
        assert part == "far" or torch.equal(out.labels, expected["labels"])
        for field in "probs", "entropy", "novelty", "trust":
            assert_close(
                getattr(out, field), expected[field], **CLOSE, msg=lambda m, p=part: p + m
            )


def opened(name, path):
    """Through the file that `uq.save` wrote."""
    saved, (build, options) = read(2, name), HANDLES[name]
    torch.save(saved["file"], path)
    model = build().eval()
    model.load_state_dict({k: v for k, v in saved["model"].items() if "uncertainty." not in k})
    return gmm_nig.load(path, model, **{k: v for k, v in options.items() if callable(v)})


@pytest.mark.parametrize("name", [*HEADS, *HANDLES])
def test_state_dicts(name):
    assert_as_released(restored(2, name), read(2, name))


@pytest.mark.parametrize("name", HANDLES)
def test_files_and_saving_them_again(name, tmp_path):
    uq = opened(name, tmp_path / "uq.pt")
    assert_as_released(uq, read(2, name))
    uq.save(tmp_path / "again.pt")
    functions = {k: v for k, v in HANDLES[name][1].items() if callable(v)}
    assert_as_released(gmm_nig.load(tmp_path / "again.pt", uq.model, **functions), read(2, name))


def test_a_state_still_knows_its_model():
    uq = restored(2, "wrap-points")
    uq.model[0].weight.data[0] *= 2
    with pytest.raises(RuntimeError, match="Fit it again"):
        uq.check()


@pytest.mark.parametrize("name", TOOL_SOURCES)
@pytest.mark.parametrize("from_file", [False, True])
def test_tools(name, from_file, tmp_path):
    saved, kinds = (
        read(2, f"tools-{name}"),
        (gmm_nig.Abstention, gmm_nig.LabelSets, gmm_nig.NoveltyMeter),
    )
    if from_file and name in HANDLES:
        opened(name, path := tmp_path / "uq.pt").save(path)  # and so through today's format too
        model = HANDLES[name][0]().eval()
        model.load_state_dict(
            {k: v for k, v in read(2, name)["model"].items() if "uncertainty." not in k}
        )
        source = gmm_nig.load(path, model)
        guard, sets, meter = (source.tools[kind.__name__] for kind in kinds)
    else:
        source = restored(2, name)
        guard, sets, meter = tools = [kind(source) for kind in kinds]
        for tool, each in zip(tools, saved.values(), strict=True):
            tool.load_state_dict(each["state"])
    out = source.predict(saved["abstention"]["inputs"])
    assert guard.threshold == saved["abstention"]["threshold"]
    assert torch.equal(guard.accept(out), saved["abstention"]["accept"])
    assert torch.equal(sets.contain(out), saved["label_sets"]["contain"])
    reading = meter.read(saved["meter"]["inputs"])
    assert_close(reading.rank, saved["meter"]["rank"], atol=0.002, rtol=0)
    assert_close(reading.drift[1], saved["meter"]["drift"][1], **CLOSE)


def test_a_tool_refuses_another_head():
    guard = gmm_nig.Abstention(restored(2, "head-adapted"))
    guard.load_state_dict(read(2, "tools-head-fitted")["abstention"]["state"])
    with pytest.raises(RuntimeError, match="no longer holds"):
        print(guard.threshold)


@pytest.mark.parametrize("method", METHODS)
def test_a_finished_run(method, tmp_path):
    stored = write_run(2, method, tmp_path)
    expected, every = stored["familiar"], stored["every"]
    out = Segmenter.load(tmp_path).predict(expected["inputs"])
    assert torch.equal(out.labels[::every], expected["labels"])
    assert_close(out.probs[::every], expected["probs"], atol=1e-3, rtol=0)  # through 20 layers
