"""The GPU kernels without a GPU: run in Triton's interpreter, and compiled for two cards."""

import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from gmm_nig.kernels import backends, class_log_density

triton = pytest.importorskip("triton")


# The interpreter is slow, so these reach each branch once. For all the tests, run
#   TRITON_INTERPRET=1 pytest tests/kernels/test_density.py tests/kernels/test_predict.py
INTERPRETED = {
    "test_density.py": [
        "test_awkward_sizes[triton-65-33-33-35-1]",
        "test_far_points_are_not_clamped[triton-30-3.0]",
        "test_non_finite_points_spoil_only_themselves",
    ],
    "test_predict.py": [
        "test_equals_the_definition[triton-3-unknown1-mixed scans]",
        "test_sizes[triton-1-2-1-False]",
        "test_sizes[triton-13-40-2-True]",
        "test_far_and_bad_points[triton-0-image]",
        "test_equal_logits_at_the_shortlists_edge_go_to_the_first_class[triton-6]",
    ],
}


def test_in_the_interpreter():
    here = Path(__file__).parent
    tests = [f"{here / file}::{name}" for file, names in INTERPRETED.items() for name in names]
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", *tests],
        env=os.environ | {"TRITON_INTERPRET": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout


@pytest.fixture
def card(monkeypatch, no_trials):
    """card(capability) makes every launch compile for that card, and returns the results."""
    from gmm_nig.kernels import gpu

    def pretend(capability):
        target = triton.backends.compiler.GPUTarget("cuda", capability, 32)
        driver = SimpleNamespace(
            get_current_device=lambda: capability,
            get_current_stream=lambda _: 0,
            get_current_target=lambda: target,
        )
        built = []

        def compile_only(kernel, grid):
            return lambda *args, **kwargs: built.append(kernel.warmup(*args, grid=grid, **kwargs))

        monkeypatch.setattr(triton.runtime.driver, "_active", driver)
        monkeypatch.setattr(triton.JITFunction, "__getitem__", compile_only)
        monkeypatch.setitem(backends.chosen, torch.device("cpu"), gpu)
        return built

    return pretend


def assert_built(built, capability, names):
    assert [kernel.name for kernel in built] == names.split()
    for kernel in built:
        assert f"sm_{capability}" in kernel.asm["ptx"] and kernel.asm["cubin"]
        assert kernel.metadata.shared <= 48 * 1024


def test_images_compile_for_sm_80(make_head, card):
    head, features = make_head(), torch.randn(2, 8, 5, 7, dtype=torch.bfloat16)
    built = card(80)
    head.predict(features, features[:, :6])
    class_log_density(features.requires_grad_(), head.mixture.density()).sum().backward()
    assert_built(built, 80, "measure judge sum_windows sum_windows finish forward backward")


def test_points_with_a_shortlist_compile_for_sm_90(make_head, card):
    head, features = make_head(17, 40, shortlist=4), torch.randn(70, 17)
    where = {"scans": torch.arange(70) % 2, "coords": features[:, :3], "mask": features[:, 0] > 0}
    built = card(90)
    head.predict(features, torch.randn(70, 40), **where)
    assert_built(built, 90, "measure judge sum_voxels finish")
