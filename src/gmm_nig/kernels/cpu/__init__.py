"""The Numba backend: hands tensors to the kernels, on as many threads as torch uses."""

import functools
import hashlib
import itertools
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numba import boolean, float32, int64, njit, types
from torch import Tensor

from ..parameters import Mixture, Readout
from ..threads import on_each_thread
from . import passes
from .lanes import LANES
from .tiles import GROUP, MODERATE, OPTIONS

__all__ = ["backward", "forward", "predict"]

# A plain product carries a rounding error near 1e-6, which the exponent multiplies.
_MAX_PLAIN_EXPONENT = 16.5
# A group's partial products of w² must stay normal float32 numbers.
_MAX_PLAIN_VARIANCE = 2.0 ** (120 / GROUP)


class _Model(NamedTuple):
    center: np.ndarray
    matrix: np.ndarray
    mean: np.ndarray
    inverse_scale: np.ndarray
    exponent: np.ndarray
    offset: np.ndarray
    variance: np.ndarray  # 1 / w², (M, D)
    lead: np.ndarray  # Π w² of each group, (M, ⌈D / GROUP⌉); 0 where the plain product is unsafe
    moderate: bool  # Whether the means and variances are within what MODERATE allows


class _Tiles(NamedTuple):
    x: np.ndarray
    z: np.ndarray
    gradient: np.ndarray
    scores: np.ndarray
    classes: np.ndarray
    host: np.ndarray
    summary: np.ndarray  # label, confidence, entropy and novelty


def forward(features: Tensor, mixture: Mixture, out: Tensor) -> None:
    """Fill out, (B, C, S), with the class log-densities of features, (B, F, S)."""
    _run(passes.forward, mixture, _floats(features), out.numpy())


def backward(features: Tensor, mixture: Mixture, upstream: Tensor, out: Tensor) -> None:
    """Fill out, (B, F, S), with the features' gradient under upstream, (B, C, S)."""
    target = out if out.dtype == torch.float32 else torch.empty_like(out, dtype=torch.float32)
    _run(passes.backward, mixture, _floats(features), _floats(upstream), target.numpy())
    out.copy_(target)


def predict(
    features: Tensor, mixture: Mixture, readout: Readout, host: Tensor | None, out: list[Tensor]
) -> None:
    """Fill out with probabilities, (B, C, S), then contiguous labels and summaries, (B, 1, S)."""
    arrays = Readout._make(tensor.contiguous().numpy() for tensor in readout)
    valid = arrays.seen if host is None else arrays.seen | arrays.borrowed
    logits = np.empty((0, 0, 0), np.float32) if host is None else _floats(host)
    labels, *summaries = (tensor.numpy().reshape(-1) for tensor in out[1:])
    planes = _floats(features), logits, out[0].numpy()
    _run(passes.predict, mixture, *planes, arrays, valid, labels, tuple(summaries))


def _floats(tensor: Tensor) -> np.ndarray:
    return tensor.float().numpy(force=True)


def _run(body: Callable[..., None], mixture: Mixture, *arguments: Any) -> None:
    model, counter = _prepare(mixture), np.zeros(1, np.int64)
    batch, width, size = arguments[0].shape
    # The entry point skips Numba's type dispatch, which every thread would do under the GIL.
    kernel = next(iter(_compile(body).overloads.values())).entry_point

    def work() -> None:
        kernel(counter, _allocate(model, width, mixture.num_classes), model, *arguments)

    if batch * size > 2 * passes.SPAN:
        on_each_thread(work)
    else:
        work()


def _prepare(mixture: Mixture) -> _Model:
    tensors = mixture.center, mixture.matrix, *mixture.components
    arrays = [_floats(t.contiguous()) for t in tensors]
    _, _, mean, inverse_scale, exponent, _ = arrays
    with np.errstate(all="ignore"):
        variance = 1 / np.square(inverse_scale)
        starts = np.arange(0, mean.shape[1], GROUP)
        lead = 1 / np.multiply.reduceat(variance, starts, axis=1, dtype=np.float64)
    low, high = variance.min(1), variance.max(1)
    plain = (low > 1 / _MAX_PLAIN_VARIANCE) & (high < _MAX_PLAIN_VARIANCE)
    lead[~plain | (exponent > _MAX_PLAIN_EXPONENT)] = 0
    moderate = low.min() > 1 / MODERATE and high.max() < MODERATE**2 and abs(mean).max() < MODERATE
    return _Model._make([*arrays, variance, lead.astype(np.float32), bool(moderate)])


def _allocate(model: _Model, width: int, classes: int) -> _Tiles:
    components, dims = model.mean.shape
    ends = list(itertools.accumulate([width, dims, dims, components, classes, classes, 4]))
    memory = np.zeros((ends[-1] + 1) * LANES, np.float32)
    skip = -memory.ctypes.data % 64 // 4  # Start on a cache line.
    rows = memory[skip : skip - LANES].reshape(-1, LANES)
    tiles = _Tiles._make(rows[start:end] for start, end in itertools.pairwise([0, *ends]))
    return tiles if len(model.matrix) else tiles._replace(z=tiles.x)


@functools.cache
def _compile(body: Callable[..., None]) -> Any:
    """Compile one version of a kernel that serves every layout."""
    # Numba's cache watches only the kernel's own file, so its name carries the other files' hash.
    sources = b"".join(
        path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py"))
    )
    body.__qualname__ = f"{body.__name__}_{hashlib.sha256(sources).hexdigest()[:12]}"
    kernel = njit(body, nogil=True, **OPTIONS)
    with suppress(RuntimeError):  # No folder is writable.
        kernel.enable_caching()
    row, table, planes = float32[::1], float32[:, ::1], float32[:, :, :]
    tiles = types.NamedUniTuple(table, len(_Tiles._fields), _Tiles)
    model = types.NamedTuple([row, table, table, table, row, row, table, table, boolean], _Model)
    readout = types.NamedTuple([boolean[::1]] * 2 + [row] * 4, Readout)
    rest: dict[Any, list[Any]] = {
        passes.forward: [],
        passes.backward: [planes],
        passes.predict: [planes, readout, boolean[::1], int64[::1], types.UniTuple(row, 3)],
    }
    kernel.compile((int64[::1], tiles, model, planes, planes, *rest[body]))
    return kernel
