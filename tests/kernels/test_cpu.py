"""The CPU kernels as a guest in someone's process: threads, forks, memory and compilation."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np
import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader

from gmm_nig.kernels import class_log_density, cpu, plain
from gmm_nig.kernels import threads as launcher


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def run(script, *arguments, **environment):
    command = [sys.executable, "-c", script, *map(str, arguments)]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("openmp", [True, False])
def test_uses_as_many_threads_as_torch(make_mixture, threads, monkeypatch, count, openmp):
    if not openmp:
        monkeypatch.setattr(launcher, "_parallel", None)
    class_log_density(torch.randn(1, 8), make_mixture())  # Compiling allocates too.
    meeting, seen, allocate = threading.Barrier(count, timeout=30), [], cpu.density.allocate

    def spy(*arguments):
        seen.append(meeting.wait())
        return allocate(*arguments)

    monkeypatch.setattr(cpu.density, "allocate", spy)
    threads(count)
    class_log_density(torch.randn(20_000, 8), make_mixture())
    assert len(seen) == count


def test_an_interrupt_on_any_thread_reaches_the_caller(threads):
    def work():
        if threading.current_thread() is not threading.main_thread():
            raise KeyboardInterrupt

    threads(2)
    with pytest.raises(KeyboardInterrupt):
        launcher.on_each_thread(work)


def test_concurrent_callers_get_the_single_threaded_result(make_mixture, threads):
    jobs = [(torch.randn(10_000 + 7 * i, 8), make_mixture()) for i in range(16)]
    threads(1)
    want = [class_log_density(*job) for job in jobs]
    threads(3)
    with ThreadPoolExecutor(4) as pool:
        assert_close(
            list(pool.map(lambda job: class_log_density(*job), jobs)), want, rtol=0, atol=0
        )


@pytest.mark.parametrize("placed", [False, True])
def test_threads_share_a_prediction(make_head, threads, placed):
    head, features = make_head(shortlist=3), torch.randn(3, 8, 30, 99)
    logits, coords = torch.randn(3, 6, 30, 99), features[:, :3] if placed else None
    threads(1)
    want = head.predict(features, logits, coords=coords)
    threads(3)
    assert_close(head.predict(features, logits, coords=coords), want)


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
def test_a_truncated_cache_file_is_replaced(tmp_path, monkeypatch, suffix):
    def fill(counter, scratch, out):
        out[0] = 7

    def launch():
        monkeypatch.setattr(cpu.launch, "compiled", {})
        cpu.launch.run(fill, 1, int, out := np.zeros(1))
        return out[0]

    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    launch()
    (file,) = tmp_path.rglob(f"*.{suffix}")
    file.write_bytes(file.read_bytes()[:50])
    assert launch() == 7 and file.stat().st_size > 50


@pytest.mark.parametrize("count", [1, 2])
def test_forked_workers_after_the_parent_has_run(make_mixture, threads, count):
    mixture, scans = make_mixture(), list(torch.randn(4, 3000, 8))
    threads(2)
    want = [class_log_density(scan, mixture) for scan in scans]
    loader = DataLoader(
        scans,
        batch_size=None,
        num_workers=2,
        collate_fn=lambda scan: class_log_density(scan, mixture),
        multiprocessing_context="fork",
        worker_init_fn=lambda _: torch.set_num_threads(count),
        timeout=30,
    )
    assert_close(list(loader), want, rtol=0, atol=0)


def test_plain_torch_works_in_pieces_that_do_not_grow(make_mixture):
    mixture = make_mixture(64, 64, 19, 5)

    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            out = function(*args, **(kwargs or {}))
            if isinstance(out, torch.Tensor) and not function.is_view:
                self.size = max(self.size, out.numel())
            return out

    for batch, size in (1, 1000), (500, 2):
        features, out = torch.randn(batch, 64, size), torch.empty(batch, 19, size)
        with Largest() as largest:
            plain.forward(features, mixture, out)
            plain.backward(features, mixture, out, torch.empty_like(features))
        assert 0 < largest.size <= 2**19  # Of 6 million terms.


SETUP = """
import sys, torch
from gmm_nig.kernels import Components, Mixture, class_log_density
parts = torch.randn(95, 64), torch.rand(95, 64) + 0.2, torch.rand(95) * 30, torch.zeros(95)
mixture = Mixture(torch.zeros(64), torch.randn(64, 64) / 8, Components(*parts), 19)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_new_process_loads_the_cache_lazily_and_stays_small(make_mixture):
    features = torch.randn(1, 8, requires_grad=True)
    class_log_density(features, make_mixture()).sum().backward()
    script = """
import re
def megabytes(field):
    return int(re.search(field + r":\\s*(\\d+)", open("/proc/self/status").read())[1]) / 1024
assert not {"numba", "triton"} & set(sys.modules)
class_log_density(torch.randn(1, 64, requires_grad=True), mixture).sum().backward()
assert not {"torch._dynamo", "triton"} & set(sys.modules)
from gmm_nig.kernels import cpu
assert not cpu.tiles.score.signatures  # It was loaded with its caller.
features = torch.randn(120_000, 64, requires_grad=True)
before = megabytes("VmRSS")
class_log_density(features, mixture).sum().backward()
print(megabytes("VmHWM") - before)
"""
    # The result and the gradient take 38 MB; the N×M×D tensor would take 2,900.
    assert float(run(SETUP + script)) < 60


@pytest.mark.skipif(
    torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"), reason="needs AVX2"
)
def test_vectorised_and_right_with_avx2_alone(tmp_path):
    script = """
features = torch.randn(100, 64)
want = class_log_density(features.double(), mixture).float()
torch.testing.assert_close(class_log_density(features, mixture), want, rtol=2e-6, atol=0)
from gmm_nig.kernels import cpu
print(cpu.launch.compiled[cpu.passes.forward].library.get_asm_str())
"""
    target = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma"}
    assembly = run(SETUP + script, NUMBA_CACHE_DIR=str(tmp_path), **target)
    fused = [line for line in assembly.splitlines() if "vfmadd" in line]
    assert len(fused) > 50 and all("ps\t" in line and "ymm" in line for line in fused)
    assert "zmm" not in assembly
