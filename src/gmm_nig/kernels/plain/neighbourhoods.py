"""Means over the points around each point, within its own scan."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ...formulas import SCALES, STAGGER, WINDOWS
from ...support.internals import replaceable
from ...support.layout import Layout
from ...support.points import flat, group, rows, unflat
from ..parameters import CELL_BITS

_PIECES = 16  # of the classes, so that `means_at` takes less memory than the logits do
_LEAST_PIECE = 1 << 18  # values


def means(values: Tensor, real: Tensor, layout: Layout, cells: Tensor) -> list[Tensor]:
    """For each scale, the mean of values, (N, C), over the real points, (N,), around each point.

    Those are the points of its voxel, or else of a window around its pixel. A point that has
    neither is its own neighbourhood. `cells` is 1 / each scale's voxel size.
    """
    if not layout.has_neighbourhoods():
        return [values] * SCALES
    mass = real.unsqueeze(1).to(values.dtype)
    both = torch.cat([values * mass, mass], 1)
    if layout.coords is None:
        return [_mean(flat(sums)) for sums in window_sums(unflat(both, layout.shape))]
    voxels = [group(keys) for keys in voxel_keys(layout, cells)]
    return [_mean(voxel_sums(both, each)).index_select(0, each) for each in voxels]


def means_at(
    logits: Tensor, valid: Tensor, index: Tensor, layout: Layout, cells: Tensor
) -> Tensor:
    """`means` of softmax(logits) and the energy, around the n points at `index`: (n, S, C + 1).

    The layout's mask must leave only usable logits, (N, C) or (B, C, *).
    """
    assert layout.mask is not None
    size = max(logits.shape[1] // _PIECES, _LEAST_PIECE // max(len(layout.mask), 1), 1)
    real, planes = layout.mask.view(layout.shape).unsqueeze(1), [1] * (logits.ndim - 2)
    pieces = list(
        zip(logits.split(size, 1), valid.view(1, -1, *planes).split(size, 1), strict=True)
    )

    def masked(part: Tensor, kept: Tensor) -> Tensor:
        return part.float().where(kept, -math.inf)

    total = torch.full_like(real, -math.inf, dtype=torch.float32)
    for piece in pieces:
        total = total.logaddexp(masked(*piece).logsumexp(1, True))
    voxels = [] if layout.coords is None else [group(keys) for keys in voxel_keys(layout, cells)]

    def around(values: Tensor) -> Tensor:
        values = values.where(real, 0)
        if not voxels:
            return torch.stack([rows(sums, index) for sums in window_sums(values)], 1)
        return torch.stack([voxel_sums(flat(values), v)[v[index]] for v in voxels], 1)

    sums = [around((masked(*piece) - total).exp()) for piece in pieces]
    return _mean(torch.cat([*sums, around(-total), around(real.float())], 2))


def voxel_keys(layout: Layout, cells: Tensor) -> list[Tensor]:
    """At each scale, a number for each point, (N,), that the points of its voxel share."""
    assert layout.coords is not None
    coords, found = near_origin(layout.coords, cells).nan_to_num(0, 0, 0), []
    for scale in range(SCALES):
        keys = layout.scan_ids(coords.device)
        place = (coords * cells[scale] + STAGGER[scale]).floor().clamp(-1e9, 1e9).long()
        for axis in place.unbind(1):
            keys = keys * 2**CELL_BITS + axis % 2**CELL_BITS
        found.append(keys)
    return found


def near_origin(coords: Tensor, cells: Tensor) -> Tensor:
    """In float32, and with the same neighbours. A cast would round map coordinates to 0.5 m."""
    if coords.dtype == torch.float32:
        return coords
    period = 3 * 2**CELL_BITS / cells[1].double()  # after which all voxel numbers repeat
    return (coords - period * (coords / period).round()).float()


@replaceable
def voxel_sums(values: Tensor, voxels: Tensor) -> Tensor:
    """Values, (N, C), summed by their voxels' numbers, (N,), which are below N: (N, C)."""
    return values.new_zeros(values.shape).index_add(0, voxels, values)


@replaceable
def window_sums(grid: Tensor) -> list[Tensor]:
    """In proportion to the sums of (B, C, *) over the windows of each scale."""
    return [separable_pool(grid, size) for size in WINDOWS]


def separable_pool(grid: Tensor, size: int) -> Tensor:
    axes = grid.ndim - 2
    for axis in range(axes):
        kernel = [size if other == axis else 1 for other in range(axes)]
        padding = [side // 2 for side in kernel]
        if axes == 2:
            grid = F.avg_pool2d(grid, kernel, 1, padding)
        else:  # which refuses a volume that is smaller than its kernel
            sides = [side for side in reversed(padding) for _ in range(2)]
            grid = F.avg_pool3d(F.pad(grid, sides), kernel, 1)
    return grid


def _mean(sums: Tensor) -> Tensor:
    return sums[..., :-1] / sums[..., -1:].clamp_min(1e-12)
