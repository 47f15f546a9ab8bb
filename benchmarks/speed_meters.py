"""Clocks, memory and the machine's arithmetic peak. Memory on the CPU needs Linux with glibc."""

import ctypes
import math
import re
import time
from pathlib import Path

import numba
import numpy as np
import torch

from gmm_nig.kernels.cpu.lanes import LANES, load, store
from gmm_nig.kernels.threads import on_each_thread

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def once(job):
    """Milliseconds for one call."""
    wait = torch.cuda.synchronize if DEVICE == "cuda" else lambda: None
    wait()
    start = time.perf_counter()
    job()
    wait()
    return 1e3 * (time.perf_counter() - start)


def race(jobs, seconds=1.0, warm=False):
    """Each job's fastest call, in ms. They take turns, so that all meet the same disturbances."""
    times = {name: [] for name in jobs}
    for job in () if warm else jobs.values():  # Nothing is timed while it compiles.
        job()
    while waiting := [name for name in jobs if sum(times[name]) < 1e3 * seconds]:
        for name in waiting:
            times[name].append(once(jobs[name]))
    return {name: min(values) for name, values in times.items()}


def peak_megabytes(job):
    """The most memory that one call holds at once, its result included."""
    if DEVICE == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        job()
        return (torch.cuda.max_memory_allocated() - before) / 1e6
    status = Path("/proc/self/status")
    if not status.exists():
        return math.nan

    def high_water():
        return int(re.search(r"VmHWM:\s*(\d+)", status.read_text())[1]) * 1024 / 1e6

    ctypes.CDLL(None).malloc_trim(0)  # Otherwise freed memory would be reused unseen.
    Path("/proc/self/clear_refs").write_text("5")
    before, _result = high_water(), job()
    return high_water() - before


@numba.njit(nogil=True)
def _multiply_adds(tile, steps):
    a, b, c, x = load(tile, 0), load(tile, 1), load(tile, 2), tile[3, 0]
    for _ in range(steps):
        a, b, c = a * x + x, b * x + x, c * x + x
    store(tile, 0, a + b + c)


@numba.njit(nogil=True)
def _with_adds(tile, steps):
    a, b, c, x = load(tile, 0), load(tile, 1), load(tile, 2), tile[3, 0]
    for _ in range(steps):
        a, b, c = a * x + x, b * x + x, c + x + x
    store(tile, 0, a + b + c)


def peak_jobs():
    """Loops that touch no memory, each with its number of float32 operations (an FMA is one)."""
    if DEVICE == "cuda":
        square = torch.randn(8192, 8192, device=DEVICE)
        return {"matrix product": (lambda: square @ square, 8192**3)}
    steps = 2_000_000
    lanes = steps * LANES * torch.get_num_threads()

    def job(loop):
        return lambda: on_each_thread(lambda: loop(np.full((4, LANES), 0.5, np.float32), steps))

    return {
        "FMAs": (job(_multiply_adds), 3 * lanes),
        "FMAs and adds": (job(_with_adds), 4 * lanes),
    }
