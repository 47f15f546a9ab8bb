import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from toys import EXACT, C, D, K, assert_same_state, blobs, fitted_head

from gmm_nig import GMMNIGHead

SCRIPT = Path(__file__).with_name("ranks.py")


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    env = {**os.environ, "PYTHONPATH": str(SCRIPT.parents[1])}
    jobs = [subprocess.Popen([sys.executable, SCRIPT, rank, folder], env=env) for rank in "01"]
    assert [job.wait(300) for job in jobs] == [0, 0]
    return [torch.load(folder / f"{rank}.pt", weights_only=True) for rank in "01"]


@pytest.mark.parametrize(
    "part", ["training", "update", "calibrate", "fit, one rank empty", "wrap"]
)
def test_ranks_end_with_the_same_state(ranks, part):
    torch.testing.assert_close(ranks[0][part], ranks[1][part], **EXACT)


def test_updates_equal_those_of_one_process_with_all_the_data(ranks):
    shard, head = runpy.run_path(SCRIPT)["shard"], GMMNIGHead(D, C, 1)
    for step in range(4):
        head.update(*map(torch.cat, zip(shard(0, step), shard(1, step), strict=True)))
    assert_same_state(head, ranks[0]["update"], rtol=1e-5, atol=1e-6)


def test_fit_pools_every_ranks_scans(ranks):
    assert ranks[0]["summary"] == ranks[1]["summary"]
    assert "Statistics: 8 scans" in ranks[0]["summary"]
    alone = GMMNIGHead(D, C, K).fit([blobs(seed=seed) for seed in range(5)])
    for part in "alone", "fit, one rank empty":
        assert_same_state(alone, ranks[0][part], rtol=1e-3, atol=1e-3)


def test_replacing_inside_ddp_is_refused(ranks):
    assert "before wrapping" in ranks[0]["refusal"]


def test_a_group_of_one_equals_no_group(tmp_path):
    batch, plain, grouped = blobs(), fitted_head(), fitted_head()
    plain.loss(*batch)
    dist.init_process_group("gloo", (tmp_path / "store").as_uri(), world_size=1, rank=0)
    try:
        grouped.loss(*batch)
    finally:
        dist.destroy_process_group()
    assert_same_state(grouped, plain)
