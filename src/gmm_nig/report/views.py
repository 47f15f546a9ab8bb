"""Scans as small grids of values, from which pictures are painted."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

EMPTY, UNLABELLED = -2, -1
_MOST_PIXELS = 1 << 18
_SHOWN = 0.97  # of the points along each axis, so that a few far ones do not shrink the rest


class View(NamedTuple):
    """One scan from one side. All are (h, w).

    Attributes:
        labels, truth: Classes, `EMPTY` where there is no point; the truth may be `UNLABELLED`.
        shades: Values from 0 to 1 by title, such as confidence, where low is suspect.
        image: The model's input, if it is a picture, (1 or 3, h, w).
        metres: The width of a view from above.
    """

    labels: Tensor
    truth: Tensor | None
    shades: dict[str, Tensor]
    image: Tensor | None = None
    metres: float | None = None

    @classmethod
    def of(
        cls, index: Tensor, labels: Tensor, truth: Tensor | None, shades: Mapping[str, Tensor]
    ) -> "View":
        """Gather the points' values, (N,), by each pixel's point, (h, w), which is −1 for none."""

        def gather(values: Tensor) -> Tensor:
            return values[index].where(index >= 0, EMPTY).cpu()

        shades = {title: gather(values) for title, values in shades.items()}
        return cls(gather(labels), truth if truth is None else gather(truth), shades)


def on_grid(values: Tensor) -> Tensor:
    """Every so many rows and columns of a large grid, (*, H, W)."""
    stride = math.ceil(math.sqrt(math.prod(values.shape[-2:]) / _MOST_PIXELS))
    return values[..., ::stride, ::stride]


def from_above(coords: Tensor, real: Tensor) -> tuple[Tensor, float]:
    """The highest point in each cell of a square, with x upwards, and its side in metres."""
    index = (real & coords.isfinite().all(1)).nonzero()[:, 0]
    size = min(max(int(math.sqrt(len(index))), 32), 256)
    top = index.new_full((size * size,), -1)
    if not len(index):
        return top.view(size, size), 0.0
    flat = coords[index, :2]
    ends = flat.new_tensor([1 - _SHOWN, _SHOWN])
    low, high = flat[:: 1 + len(flat) // 10_000].quantile(ends, 0)
    side = 1.1 * float((high - low).max()) or 1.0
    cells = ((0.5 - (flat - (low + high) / 2) / side) * size).floor()
    inside = ((cells >= 0) & (cells < size)).all(1)
    index, (row, column) = index[inside], cells[inside].long().T
    cell, z = row * size + column, coords[index, 2]
    highest = z.new_full(top.shape, -torch.inf).scatter_reduce_(0, cell, z, "amax")
    top.scatter_reduce_(0, cell, index.where(z == highest[cell], -1), "amax")
    return top.view(size, size), side
