"""The GPU kernels without a GPU: run in Triton's interpreter, and compiled for two cards."""

import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from gmm_nig.kernels import class_log_density, ops, predict

triton = pytest.importorskip("triton")


def test_in_the_interpreter():
    command = [sys.executable, "-m", "pytest", "-q", "-k", "triton", "--ignore", __file__]
    done = subprocess.run(
        [*command, str(Path(__file__).parent)],
        env=os.environ | {"TRITON_INTERPRET": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout


@pytest.mark.parametrize(
    ("capability", "shape", "dtype"),
    [(80, (2, 40, 5, 7), torch.bfloat16), (90, (70, 64), torch.float32)],
)
def test_compiles_for_a_card(make_mixture, make_readout, monkeypatch, capability, shape, dtype):
    from gmm_nig.kernels import gpu

    target = triton.backends.compiler.GPUTarget("cuda", capability, 32)
    card = SimpleNamespace(
        get_current_device=lambda: capability,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: target,
    )
    built = []

    def compile_only(kernel, grid):
        return lambda *args, **kwargs: built.append(kernel.warmup(*args, grid=grid, **kwargs))

    monkeypatch.setattr(triton.runtime.driver, "_active", card)
    monkeypatch.setattr(triton.JITFunction, "__getitem__", compile_only)
    monkeypatch.setattr(ops, "_fused", lambda _: gpu)
    features = torch.randn(shape, dtype=dtype, requires_grad=True)
    mixture = make_mixture(shape[1], shape[1], 20, 3)
    density = class_log_density(features, mixture)
    density.sum().backward()
    predict(features, mixture, make_readout(20), density if capability == 80 else None)
    assert [kernel.name for kernel in built] == ["forward", "backward", "predict"]
    for kernel in built:
        assert f"sm_{capability}" in kernel.asm["ptx"] and kernel.asm["cubin"]
        assert kernel.metadata.shared <= 48 * 1024
