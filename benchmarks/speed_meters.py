"""Clocks, memory and tables. Memory on the CPU needs Linux with glibc."""

import ctypes
import math
import re
import time
from collections import Counter
from pathlib import Path
from statistics import median

import torch
from torch.utils._python_dispatch import TorchDispatchMode

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def once(job):
    """Milliseconds for one call. On one thread it is CPU time, which others do not add to."""
    alone = DEVICE == "cpu" and torch.get_num_threads() == 1
    clock = time.process_time if alone else time.perf_counter
    wait = torch.cuda.synchronize if DEVICE == "cuda" else lambda: None
    wait()
    start = clock()
    job()
    wait()
    return 1e3 * (clock() - start)


def race(jobs, seconds=1.0, rounds=3):
    """Each job's times, taken in turn after a first call, so that all meet the same load."""
    for job in jobs.values():
        job()
    times = []
    while len(times) < rounds or sum(map(sum, times)) < 1e3 * seconds:
        times.append([once(job) for job in jobs.values()])
    return dict(zip(jobs, zip(*times, strict=True), strict=True))


def ratio(times, others):
    """The median over the rounds."""
    return f"{median(a / b for a, b in zip(times, others, strict=True)):.2f}"


def milliseconds(times):
    return f"{median(times):,.0f}" if median(times) >= 100 else f"{median(times):.3g}"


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


class Calls(TorchDispatchMode):
    """Counts operator calls, by whether they only make a view."""

    def __init__(self):
        super().__init__()
        self.views = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.views[func.is_view] += 1
        return func(*args, **kwargs or {})


def table(columns, rows):
    """Print Markdown, each row as it comes."""
    print("\n| " + " | ".join(columns) + " |\n" + "|---" * len(columns) + "|")
    for row in rows:
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
