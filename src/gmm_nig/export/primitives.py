"""What an exported graph does in place of the core's `replaceable` functions of the same names.

They use only operators that TensorRT has, and let no value decide a shape.
"""

import math
from collections.abc import Callable
from functools import reduce
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import formulas as f
from ..kernels import Mixture, Weights
from ..kernels.plain import neighbourhoods, readout
from ..support.internals import EXPORTED
from ..support.layout import Layout
from .rules import ONE, ZERO

# Far from any power of two, near which the keys of a wall's voxels would share remainders.
_PRIMES = 1_239_561_203, 1_327_217_909, 1_572_067_153, 1_779_033_713, 1_967_021_141
_FACTORS, _FAR = 4, 2.0**15  # factors under one logarithm, and the |t| at which they fit float32
_HEAVY_TAILS = 50  # the exponent up to which `formulas.scaled_factor` is exact enough
_TILES = 32  # of a traced graph's points, so that a runtime's tensors stay in its cache
_ADDED = f.BASE_DENSITY, *(first + s for first in (f.CONTEXT, f.BASE_CONTEXT) for s in range(3))


def _exported(function: Callable[..., Any]) -> Callable[..., Any]:
    EXPORTED[function.__name__] = function
    return function


@_exported
def is_fused(_: Tensor) -> bool:
    return False


@_exported
def unpacked(weights: Weights) -> tuple[Any, Any]:
    """A trace can read the weights, so a term of no weight drops out of it."""
    if not torch.jit.is_tracing():
        return weights.shared, weights.classwise.T
    w, v = list(weights.shared), list(weights.classwise.T)
    for table, wanted in (w, (*_ADDED, f.KEEP_LABELS)), (v, (f.DENSITY, f.BIAS, f.BASE_BIAS)):
        for index in wanted:
            table[index] = table[index] if table[index].count_nonzero() else ZERO
    for table, index in (w, f.KEEP_LABELS), (w, f.BASE_MODEL), (v, f.PRESENT):
        table[index] = ONE if not (table[index] - 1).count_nonzero() else table[index]
    return w, v


@_exported
def corrected(z: Tensor, correction: Tensor) -> Tensor:
    return ZERO if torch.jit.is_tracing() and not correction.count_nonzero() else z @ correction.T


@_exported
def whiten(x: Tensor, center: Tensor, matrix: Tensor) -> Tensor:
    return (x - center) @ matrix.T


@_exported
def group(keys: Tensor) -> Tensor:
    """By hashing. In each round one key wins each slot and names its equals; the rest try again.

    The share that is left is about squared each time, so none is left of a million keys.
    """
    names = own = torch.arange(keys.shape[0], device=keys.device)
    slots, waiting = 4 * keys.shape[0] + 4099, torch.ones_like(own)
    for prime in _PRIMES:
        slot = (keys % prime % slots + 1) * waiting
        winner = own.new_zeros(slots + 1).scatter(0, slot, own).gather(0, slot)
        found = waiting * (keys.gather(0, winner) == keys)
        names, waiting = names + found * (winner - own), waiting - found
    return names


@_exported
def renumber(ids: Tensor) -> tuple[Tensor, int]:
    return group(ids), ids.shape[0]


@_exported
def scan_rows(totals: Tensor, layout: Layout) -> Tensor:
    """`renumber` gives a row for each point, of which those are used that name a scan."""
    if layout.scans is None or int(layout.num_scans) != int(layout.scans.shape[0]):
        return totals
    return totals[layout.scans == torch.arange(layout.scans.shape[0], device=totals.device)]


@_exported
def runs(ends: Tensor, size: int) -> Tensor:
    return (torch.arange(size, device=ends.device) >= ends[:, None]).sum(0)  # ONNX has no search


@_exported
def group_sums(values: Tensor, groups: Tensor, count: int) -> Tensor:
    """`index_add` would be a ScatterND with a reduction. Columns also stay in the cache."""
    columns = values.unsqueeze(-1).flatten(1).T
    sums = columns.new_zeros(columns.shape[0], count)
    sums = sums.scatter_add(1, groups.expand_as(columns), columns)
    return sums.T.reshape(count, *values.shape[1:])


@_exported
def voxel_sums(values: Tensor, voxels: Tensor) -> Tensor:
    return group_sums(values, voxels, values.shape[0])


@_exported
def run_sums(runs: Tensor) -> Tensor:
    """As a product, which is six times faster in onnxruntime."""
    return (runs.new_ones(1, 1, runs.shape[1]) @ runs)[:, 0] if runs.ndim == 3 else runs.sum(1)


@_exported
def weighted_total(layout: Layout, values: Tensor, weights: Tensor) -> Tensor:
    if layout.scans is not None:
        return layout.total(values * weights)
    shape = layout.num_scans, layout.run()
    return (weights.reshape(shape)[:, None] @ values.reshape(*shape, values.shape[1]))[:, 0]


@_exported
def window_sums(grid: Tensor) -> list[Tensor]:
    """Onnxruntime is ten times faster with channels in fours."""
    width = int(grid.shape[1])
    grid = F.pad(grid, (0, 0) * (grid.ndim - 2) + (0, -width % 4))
    return [neighbourhoods.separable_pool(grid, size)[:, :width] for size in f.WINDOWS]


@_exported
def usable_logits(logits: Tensor, valid: Tensor) -> Tensor:
    """By sums, which keep a NaN where a runtime's maximum may not."""
    top = logits.where(valid, -math.inf).amax(1)
    return (top > -math.inf) & (
        (logits - top[:, None]).sigmoid().sum(1) + logits.amax(1) < math.inf
    )


@_exported
def class_log_density(features: Tensor, mixture: Mixture) -> Tensor:
    """A graph cannot loop over a dynamic N, so this takes a few components at a time."""
    z = features.movedim(1, -1).to(mixture.components.mean.dtype)
    z = whiten(z, mixture.center, mixture.matrix) if mixture.matrix.numel() else z
    mean, inverse_scale, exponent, offset = mixture.components
    piece = min(4, math.ceil(int(mean.shape[0]) / 16))
    pieces = zip(mean.split(piece), inverse_scale.split(piece), strict=True)
    total = torch.cat([f.log_factor(z.unsqueeze(-2), *part).sum(-1) for part in pieces], -1)
    shape = mixture.num_classes, int(mean.shape[0]) // mixture.num_classes
    density = _log_sum_exp(f.score(offset, exponent, total).unflatten(-1, shape), -1)
    return (density + (z - z).sum(-1, keepdim=True)).movedim(-1, 1)  # NaN for a non-finite point


@_exported
def scored(
    x: Tensor, z: Tensor, logits: Tensor, present: Tensor, shortlist: int, mixture: Mixture, _: Any
) -> tuple[Tensor, Tensor]:
    """Only each point's own classes are scored. ONNX's TopK takes the first of equal logits."""
    count, exponent = int(mixture.num_classes), mixture.components.exponent
    if not torch.jit.is_tracing() or exponent.max() > _HEAVY_TAILS:
        density = class_log_density(x, mixture)
        return readout.relative_density(density, logits, present, shortlist, z.shape[1])
    size = shortlist if 0 < shortlist < count else count
    classes = logits.clamp_min(-3e38).where(present, -math.inf).topk(size).indices
    return readout.from_shortlist(_own_density(z, mixture, classes), classes, present, z.shape[1])


def _own_density(z: Tensor, mixture: Mixture, classes: Tensor) -> Tensor:
    """The log-densities of finite whitened points, (N, D), under their own classes, (N, k)."""
    mean, inverse_scale, exponent, offset = mixture.components
    count, unit = int(mixture.num_classes), inverse_scale.amax(0)
    k, padding = int(mean.shape[0]) // count, (0, -int(mean.shape[1]) % _FACTORS)
    variance = (unit / inverse_scale).square()
    offset = offset + exponent * variance.log().sum(1)
    means, variances = (
        [part.reshape(count, -1) for part in F.pad(table, padding, value=fill).chunk(_FACTORS, 1)]
        for table, fill in ((mean * unit, 0.0), (variance, 1.0))
    )
    classes, sums, each = classes.T, [], int(means[0].shape[1]) // k
    for start, end in pairwise(z.shape[0] * tile // _TILES for tile in range(_TILES + 1)):
        x, own, factors = z[start:end] * unit, classes[:, start:end], []
        # Beyond _FAR a factor is t², so what the clamp cuts off is the same for every component.
        beyond = (x.abs().clamp_min(_FAR) / _FAR).log().sum(1, keepdim=True)
        parts = F.pad(x.clamp(-_FAR, _FAR), padding).split(each, 1)
        for part, *tables in zip(parts, means, variances, strict=True):
            gathered = (F.embedding(own, table) for table in tables)
            factors.append(f.scaled_factor(torch.cat([part] * k, 1), *gathered))
        sums.append(reduce(torch.mul, factors).log().unflatten(2, (k, each)).sum(3) + 2 * beyond)
    offset, exponent = (F.embedding(classes, table.view(count, k)) for table in (offset, exponent))
    return _log_sum_exp(f.score(offset, exponent, torch.cat(sums, 1)), 2).T


def _log_sum_exp(scores: Tensor, axis: int) -> Tensor:
    """Written out, since TensorRT's own does not subtract the maximum."""
    parts = scores.unbind(axis)
    top = reduce(torch.maximum, parts)
    return top + reduce(torch.add, [(part - top).exp() for part in parts]).log()
