import os
import runpy
import subprocess
import sys
from pathlib import Path

import torch
from toys import fitted_head

SCRIPT = Path(__file__).with_name("two_ranks.py")


def test_two_ranks_agree_with_each_other_and_with_one_process(tmp_path):
    env = {**os.environ, "PYTHONPATH": str(SCRIPT.parents[1])}
    jobs = [subprocess.Popen([sys.executable, SCRIPT, rank, tmp_path], env=env) for rank in "01"]
    single = runpy.run_path(SCRIPT)["run"](fitted_head(), list)
    assert [job.wait(400) for job in jobs] == [0, 0]
    first, second = (torch.load(tmp_path / f"{rank}.pt", weights_only=True) for rank in "01")
    assert single["guard"]["units"] == 200
    assert first.pop("refusal") == second.pop("refusal") == single.pop("refusal")
    for part, state in single.items():
        state.pop("checksums", None)
        for key, value in state.items():
            if isinstance(value, torch.Tensor):
                assert torch.equal(first[part][key], second[part][key]), key
                torch.testing.assert_close(first[part][key], value, atol=1e-3, rtol=1e-3, msg=key)
            else:
                assert first[part][key] == second[part][key], key
                assert key in ("accepted",) or first[part][key] == value, key
