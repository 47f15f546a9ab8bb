"""Means over the points around each point, within its own scan."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ..kernels import CELL_BITS, Points
from ..support.internals import is_exporting
from ..support.layout import Layout
from ..support.points import flat, group, group_sums, unflat

__all__ = [
    "SCALES",
    "VOXELS",
    "WINDOWS",
    "has_neighbourhoods",
    "kernel_points",
    "neighbourhood_means",
]

VOXELS = (0.3, 0.0), (1.0, 0.5), (3.0, 0.0)  # metres, and an offset in cells that staggers edges
WINDOWS = 3, 7, 21  # pixels
SCALES = len(WINDOWS)
_PERIOD = VOXELS[-1][0] * 2**CELL_BITS  # metres after which all voxel numbers repeat


def has_neighbourhoods(layout: Layout) -> bool:
    """Whether points have positions, or lie in an image or a volume."""
    grid = len(layout.shape) in (3, 4) and math.prod(layout.shape[1:]) > 1
    return layout.coords is not None or grid


def kernel_points(layout: Layout) -> Points:
    """The layout and its neighbourhoods, as the kernels take them."""
    scales = [float(size) for size in WINDOWS] if has_neighbourhoods(layout) else []
    if (coords := layout.coords) is not None:
        scales, coords = [grid[part] for part in (0, 1) for grid in VOXELS], _near_origin(coords)
    return Points(layout.shape, layout.num_scans, layout.scans, coords, layout.mask, scales)


def neighbourhood_means(values: Tensor, real: Tensor, layout: Layout) -> list[Tensor]:
    """For each scale, the mean of values, (N, C), over the real points, (N,), around each point.

    Those are the points of its voxel, or else of a window around its pixel. A point that has
    neither is its own neighbourhood.
    """
    if not has_neighbourhoods(layout):
        return [values] * SCALES
    mass = real.unsqueeze(1).to(values.dtype)
    both = torch.cat([values * mass, mass], 1)
    if layout.coords is None:
        width = int(both.shape[1])
        # Onnxruntime is ten times faster with channels in fours.
        grid = unflat(F.pad(both, (0, -width % 4)) if is_exporting() else both, layout.shape)
        sums = [flat(_window(grid, size)[:, :width]) for size in WINDOWS]
    else:
        scans, coords = layout.scan_ids(values.device), _near_origin(layout.coords)
        sums = [_voxel(both, coords, scans, *grid) for grid in VOXELS]
    return [total[:, :-1] / total[:, -1:].clamp_min(1e-12) for total in sums]


def _near_origin(coords: Tensor) -> Tensor:
    """In float32 and in the same voxels. A plain cast would round map coordinates to 0.5 m."""
    if coords.dtype == torch.float32:
        return coords
    return (coords - _PERIOD * (coords / _PERIOD).round()).float()


def _window(grid: Tensor, size: int) -> Tensor:
    """In proportion to the sum over a window, one axis at a time."""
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


def _voxel(values: Tensor, coords: Tensor, scans: Tensor, size: float, offset: float) -> Tensor:
    cells = (coords.nan_to_num(0, 0, 0) * (1 / size) + offset).floor().clamp(-1e9, 1e9).long()
    keys = scans
    for axis in cells.unbind(1):
        keys = keys * 2**CELL_BITS + axis % 2**CELL_BITS
    voxels = group(keys)
    return group_sums(values, voxels, values.shape[0]).index_select(0, voxels)
