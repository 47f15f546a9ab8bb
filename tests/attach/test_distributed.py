import os
import runpy
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from toys import EXACT, C, D, K, blobs

from gmm_nig import GMMNIGHead
from gmm_nig import formulas as f

SCRIPT = Path(__file__).with_name("ranks.py")


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    env = {**os.environ, "PYTHONPATH": str(SCRIPT.parents[1])}
    jobs = [subprocess.Popen([sys.executable, SCRIPT, rank, folder], env=env) for rank in "01"]
    assert [job.wait(300) for job in jobs] == [0, 0]
    return [torch.load(folder / f"{rank}.pt", weights_only=True) for rank in "01"]


@pytest.fixture(scope="module")
def script():
    return SimpleNamespace(**runpy.run_path(SCRIPT))


def part(state, prefix):
    return {key.removeprefix(prefix): v for key, v in state.items() if key.startswith(prefix)}


def assert_same(state, module, **tolerance):
    torch.testing.assert_close(state, module.state_dict(), **tolerance)


@pytest.mark.parametrize(
    "name", ["training", "update", "online", "calibrate", "fit, one rank empty", "norms"]
)
def test_ranks_end_with_the_same_state(ranks, name):
    torch.testing.assert_close(ranks[0][name], ranks[1][name], **EXACT)


def test_updates_equal_those_of_one_process_with_all_the_data(ranks, script):
    shards = [zip(script.shard(0, step), script.shard(1, step), strict=True) for step in range(4)]
    batches, head = [list(map(torch.cat, columns)) for columns in shards], GMMNIGHead(D, C, 1)
    for batch in batches:
        head.update(*batch)
    assert_same(ranks[0]["update"], head.mixture, rtol=1e-5, atol=1e-6)
    single = script.online(batches)
    assert single.readout.shared[f.BASE_DENSITY] > 0.01
    single.digests.copy_(ranks[0]["online"]["digests"])  # which are of each rank's own scans
    assert_same(ranks[0]["online"], single, rtol=1e-3, atol=1e-4)


def test_a_calibration_pools_scans_and_ends_when_any_rank_has_labels(ranks):
    assert [rank["calibrated scans"] for rank in ranks] == [3, 3]
    assert [rank["calibrated"] for rank in ranks] == [[1, 0], [1, 0]]


def test_an_empty_rank_changes_no_fit(ranks):
    single = GMMNIGHead(D, C, K).fit([blobs(seed=seed) for seed in range(5)])
    for name in "unsynced", "fit, one rank empty":
        assert_same(ranks[0][name], single, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("name", ["places", "places, one rank empty"])
def test_places_and_rehearsal_are_pooled(ranks, script, name):
    (pooled, summary), (other, same) = ranks[0][name], ranks[1][name]
    torch.testing.assert_close(pooled, other, **EXACT)
    assert summary == same
    single, expected = script.fitted(script.trained(), script.places())
    assert summary["scans"] == 12 and summary["places"] == pytest.approx(expected["places"], 0.01)
    torch.testing.assert_close(
        part(pooled, "mixture."), part(single, "mixture."), rtol=0, atol=0.01
    )
    torch.testing.assert_close(
        pooled["readout.classwise"], single["readout.classwise"], rtol=0, atol=0.05
    )
    assert pooled["readout.shared"][f.SHIFT_STRENGTH : f.SCAN_LIMIT].any()


def test_replacing_inside_ddp_is_refused(ranks):
    assert "before wrapping" in ranks[0]["refusal"]


def test_fsdp_trains_as_ddp_does_and_refuses_to_calibrate(ranks):
    if "sharded" not in ranks[0]:
        pytest.skip("fully_shard came with torch 2.6")
    for (whole, sharded), refusal in ranks[0]["sharded"] + ranks[1]["sharded"]:
        torch.testing.assert_close(sharded, whole, atol=1e-4, rtol=1e-4)
        assert "full state dict" in refusal
