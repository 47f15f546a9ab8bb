"""Compiles a kernel, and runs it on torch's threads, each with scratch of its own."""

import ctypes
import hashlib
import itertools
import mmap
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numba import njit, typeof, types
from numba.core import event
from torch import Tensor

from ..threads import on_each_thread
from .functions import OPTIONS
from .lanes import LANES

_FEW_POINTS = 1024  # not worth waking a thread for
_HUGE_PAGE = 1 << 21

compiled: dict[Callable[..., None], Any] = {}  # Numba's results of compilation


def floats(tensor: Tensor) -> np.ndarray:
    """As a float32 array, with no copy if it is float32."""
    return (tensor if tensor.dtype == torch.float32 else tensor.float()).numpy(force=True)


def fresh(tensor: Tensor) -> np.ndarray:
    """A new, dense tensor as an array, on huge pages where Linux gives them, as NumPy's own are.

    Faulting small pages in takes several times as long as filling them.
    """
    if tensor.nbytes >= 2 * _HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
        skip = -tensor.data_ptr() % mmap.PAGESIZE
        span = ctypes.c_void_p(tensor.data_ptr() + skip), ctypes.c_size_t(tensor.nbytes - skip)
        ctypes.CDLL(None).madvise(*span, mmap.MADV_HUGEPAGE)
    return tensor.numpy()


def allocate(*rows: int) -> list[np.ndarray]:
    """Tiles of zeros with these numbers of rows."""
    ends = list(itertools.accumulate(rows))
    memory = np.zeros((ends[-1] + 1) * LANES, np.float32)
    skip = -memory.ctypes.data % 64 // 4  # Start on a cache line.
    tiles = memory[skip : skip - LANES].reshape(-1, LANES)
    return [tiles[start:end] for start, end in itertools.pairwise([0, *ends])]


def run(body: Callable[..., None], points: int, scratch: Callable[[], Any], *given: Any) -> None:
    """Call body(counter, scratch(), *given) on each thread. They share out the work by `claim`.

    One compiled version serves all calls, so every call must bring the same types. Arrays are
    contiguous, except that those with three axes may have any strides.
    """
    counter = np.zeros(1, np.int64)
    if body not in compiled:
        with event.install_listener("numba:compile", _Announcer()):
            compiled[body] = _compile(body, (counter, scratch(), *given))
    # The entry point skips Numba's type dispatch, which every thread would do under the GIL.
    kernel = compiled[body].entry_point

    def work() -> None:
        kernel(counter, scratch(), *given)

    if points > _FEW_POINTS:
        on_each_thread(work)
    else:
        work()


class _Announcer(event.Listener):
    """Numba raises this event only for what its cache lacks."""

    def on_start(self, _: Any) -> None:
        _announce()

    def on_end(self, _: Any) -> None:
        pass


@cache
def _announce() -> None:
    message = "gmm-nig: compiling the CPU kernels. This takes about 15 s, once after installing."
    print(message, file=sys.stderr, flush=True)


def _compile(body: Callable[..., None], example: tuple[Any, ...]) -> Any:
    # Numba's cache watches only the kernel's own file, so its name carries the other files' hash.
    here = Path(__file__).parent
    files = [
        *sorted(here.glob("*.py")),
        here.parent / "parameters.py",
        here.parents[1] / "formulas.py",
    ]
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()
    body.__qualname__ = f"{body.__name__}_{digest[:12]}"
    signature = tuple(
        kind.copy(layout="A") if isinstance(kind, types.Array) and kind.ndim == 3 else kind
        for kind in map(typeof, example)
    )
    kernel = njit(body, nogil=True, **OPTIONS)
    with suppress(RuntimeError):  # No folder is writable.
        kernel.enable_caching()
    try:
        kernel.compile(signature)
    except Exception:  # A damaged cache file can raise anything, and so can a full disk.
        with suppress(OSError):
            kernel.recompile()  # empties the cache
            kernel.compile(signature)
        if not kernel.overloads:
            kernel = njit(signature, nogil=True, **OPTIONS)(body)
    return kernel.overloads[signature]
