"""The benchmarks' one timer and one table printer."""

import argparse
import ctypes
import math
import platform
import re
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from statistics import median

import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def keep_freed_memory() -> None:
    """Stop glibc from handing large blocks back, only to fault them in again at the next call.

    Otherwise a model's time depends on what the process allocated before, by up to a third.
    """
    trim_threshold, mmap_max = -1, -4
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(trim_threshold, 2**31 - 1)
        ctypes.CDLL(None).mallopt(mmap_max, 0)


def timed(calls: Mapping[str, Callable[[], object]], seconds: float = 3, least: int = 5):
    """Each call's median time in ms. They take turns, so that a busy machine slows all alike."""
    times = {name: [] for name in calls}
    for call in calls.values():
        call()
    end = time.perf_counter() + seconds
    while time.perf_counter() < end or min(map(len, times.values())) < least:
        for name, call in calls.items():
            times[name].append(once(call))
    return {name: median(values) for name, values in times.items()}


def once(call: Callable[[], object]) -> float:
    """One call's time in ms, to the end of any work that it started on a GPU."""
    wait = torch.cuda.synchronize if torch.cuda.is_available() else lambda: None
    wait()
    start = time.perf_counter()
    call()
    wait()
    return 1e3 * (time.perf_counter() - start)


def peak_megabytes(call: Callable[[], object]) -> float:
    """The most memory that one call holds at once, its result included. A CPU needs glibc."""
    if DEVICE == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return (torch.cuda.max_memory_allocated() - before) / 1e6
    if platform.libc_ver()[0] != "glibc":
        return math.nan

    def high_water() -> float:
        return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 977

    ctypes.CDLL(None).malloc_trim(0)  # Otherwise freed memory would be reused unseen.
    Path("/proc/self/clear_refs").write_text("5")
    before, _result = high_water(), call()
    return high_water() - before


def processor() -> str:
    if DEVICE == "cuda":
        return torch.cuda.get_device_name()
    info = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    kind = torch.backends.cpu.get_cpu_capability()
    return (
        f"{name[1] if name else platform.machine()}, {kind}, {torch.get_num_threads()} thread(s)"
    )


def print_table(title: str, rows: Mapping[str, Mapping[str, object]]) -> None:
    """As Markdown. A row may lack some columns."""
    columns = list(dict.fromkeys(column for row in rows.values() for column in row))
    print(f"\n| {title} | {' | '.join(map(str, columns))} |\n|---|{'---:|' * len(columns)}")
    for name, row in rows.items():
        print(f"| {name} | {' | '.join(str(row.get(c, '')) for c in columns)} |", flush=True)


def run_parts(description: str, parts: Sequence[Callable[[Path], None]]) -> None:
    """The command line of a benchmark whose parts each take the folder of data."""
    named = {part.__name__.replace("_", "-"): part for part in parts}
    parser = argparse.ArgumentParser(description=description.splitlines()[0])
    parser.add_argument("data", type=Path, help="holds the data sets and the models' weights")
    parser.add_argument("--parts", nargs="+", choices=named, default=named)
    arguments = parser.parse_args()
    keep_freed_memory()
    torch.set_grad_enabled(False)
    print(f"{processor()}, torch {torch.__version__}")
    for name in arguments.parts:
        torch.manual_seed(0)
        named[name](arguments.data)
