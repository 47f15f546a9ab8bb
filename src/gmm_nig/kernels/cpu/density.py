"""The density on the CPU: hands tensors to its two kernels."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..parameters import Mixture
from . import passes
from .launch import allocate, floats, fresh, run
from .tiles import GROUP, MODERATE

__all__ = ["backward", "forward", "prepare"]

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


def forward(features: Tensor, mixture: Mixture, out: Tensor) -> None:
    """Fill out, (B, C, S), with the class log-densities of features, (B, F, S)."""
    _run(passes.forward, mixture, floats(features), fresh(out))


def backward(features: Tensor, mixture: Mixture, upstream: Tensor, out: Tensor) -> None:
    """Fill out, (B, F, S), with the features' gradient under upstream, (B, C, S)."""
    target = out if out.dtype == torch.float32 else torch.empty_like(out, dtype=torch.float32)
    _run(passes.backward, mixture, floats(features), floats(upstream), fresh(target))
    out.copy_(target)


def prepare(mixture: Mixture) -> _Model:
    """The mixture as the kernels read it."""
    tensors = mixture.center, mixture.matrix, *mixture.components
    arrays = [floats(t.contiguous()) for t in tensors]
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


def _run(body: Callable[..., None], mixture: Mixture, *planes: np.ndarray) -> None:
    model, (batch, width, size) = prepare(mixture), planes[0].shape
    components, dims = model.mean.shape

    def scratch() -> _Tiles:
        tiles = _Tiles(*allocate(width, dims, dims, components, mixture.num_classes))
        return tiles if len(model.matrix) else tiles._replace(z=tiles.x)

    run(body, batch * size, scratch, model, *planes)
