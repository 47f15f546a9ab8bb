"""The density on the CPU: hands tensors to its two kernels."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..parameters import Mixture
from . import passes
from .launch import allocate, floats, fresh, run
from .tiles import GROUP, MODERATE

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
    moderate: np.ndarray  # (1,): whether the means and variances are within what MODERATE allows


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
    arrays = [floats(tensor.contiguous()) for tensor in mixture.tensors()]
    count, dims = arrays[2].shape
    derived = np.empty((count, dims), np.float32), np.empty((count, -(-dims // GROUP)), np.float32)
    model = _Model._make([*arrays, *derived, np.ones(1, bool)])
    run(_derive, 0, int, model)
    return model


def _derive(_: Any, __: Any, model: Any) -> None:
    for m in range(len(model.mean)):
        low, high, farthest, lead = math.inf, 0.0, 0.0, 1.0
        for d in range(model.mean.shape[1]):
            precision = float(model.inverse_scale[m, d]) ** 2
            model.variance[m, d] = variance = 1 / precision
            low, high = min(low, variance), max(high, variance)
            farthest = max(farthest, abs(model.mean[m, d]))
            model.lead[m, d // GROUP] = lead = precision * (lead if d % GROUP else 1)
        plain = low > 1 / _MAX_PLAIN_VARIANCE and high < _MAX_PLAIN_VARIANCE
        if not plain or model.exponent[m] > _MAX_PLAIN_EXPONENT:
            model.lead[m, 0] = 0
        if not (low > 1 / MODERATE and high < MODERATE**2 and farthest < MODERATE):
            model.moderate[0] = False


def _run(body: Callable[..., None], mixture: Mixture, *planes: np.ndarray) -> None:
    model, (batch, width, size) = prepare(mixture), planes[0].shape
    components, dims = model.mean.shape

    def scratch() -> _Tiles:
        tiles = _Tiles(*allocate(width, dims, dims, components, mixture.num_classes))
        return tiles if len(model.matrix) else tiles._replace(z=tiles.x)

    run(body, batch * size, scratch, model, *planes)
