"""The GPU kernels without a GPU: run in Triton's interpreter, and compiled for two cards."""

import functools
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from gmm_nig.kernels import backends, class_log_density, reference
from gmm_nig.readout.terms import surroundings_at
from gmm_nig.support.layout import Layout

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
        "test_far_and_bad_points[triton-None-image]",
        "test_the_surroundings_of_some_points[triton-volume]",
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
def card(monkeypatch):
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
        monkeypatch.setattr(backends, "_fused", lambda _: gpu)
        return built

    return pretend


def assert_built(built, capability, names):
    assert [kernel.name for kernel in built] == names.split()
    for kernel in built:
        assert f"sm_{capability}" in kernel.asm["ptx"] and kernel.asm["cubin"]
        assert kernel.metadata.shared <= 48 * 1024


def test_images_compile_for_sm_80(make_head, card):
    head, features = make_head(), torch.randn(2, 8, 5, 7, dtype=torch.bfloat16)
    logits, layout, built = features[:, :6], Layout.of(features), card(80)
    head.predict(features, logits, layout)
    real = torch.ones(70, dtype=torch.bool)
    surroundings_at(logits, head.readout.valid, real, layout, torch.arange(3))
    class_log_density(features.requires_grad_(), head.mixture.density()).sum().backward()
    windows = "sum_windows sum_windows"
    assert_built(
        built, 80, f"measure judge {windows} finish softmax_rows {windows} forward backward"
    )


def test_points_with_a_shortlist_compile_for_sm_90(make_head, card):
    head, features = make_head(17, 40, shortlist=4), torch.randn(70, 17)
    layout = Layout.of(features, torch.arange(70) % 2, features[:, :3], features[:, 0] > 0)
    built = card(90)
    backends.of(features).probe(features.device)
    head.predict(features, torch.randn(70, 40), layout)
    assert_built(built, 90, "_touch measure judge sum_voxels finish")


@pytest.fixture
def choose(monkeypatch):
    """The choice of a backend, made afresh, on a machine that seems to have a card."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    return functools.cache(backends._fused.__wrapped__)


def test_a_failed_first_launch_leaves_the_card_to_torch_with_one_warning(choose, monkeypatch):
    def refuse(_):
        raise RuntimeError("Failed to find C compiler.")

    monkeypatch.setattr("gmm_nig.kernels.gpu.probe", refuse)
    with pytest.warns(UserWarning, match="plain torch.*Failed to find C compiler") as caught:
        assert choose(torch.device("cuda:0")) is choose(torch.device("cuda:0")) is reference
    assert len(caught) == 1


def test_the_environment_turns_kernels_off(choose, monkeypatch):
    from gmm_nig.kernels import gpu

    monkeypatch.setattr(gpu, "probe", lambda _: None)
    assert choose(torch.device("cuda:0")) is gpu
    monkeypatch.setenv("GMM_NIG_KERNELS", "0")
    assert choose(torch.device("cuda:1")) is choose(torch.device("cpu")) is reference
