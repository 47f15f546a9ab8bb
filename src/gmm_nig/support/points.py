"""Points as (N, D) or as (B, D, *), counted and picked without a copy of them all."""

import math

import torch
from torch import Tensor

from .internals import replaceable


def is_grid(features: Tensor) -> bool:
    """Whether each item of the batch is a scan. (N, D, 1, 1) is a list of points."""
    return math.prod(features.shape[2:]) > 1


def flat(values: Tensor) -> Tensor:
    """(B, D, *) as (N, D)."""
    return values.movedim(1, -1).flatten(0, -2)


def unflat(values: Tensor, shape: tuple[int, ...]) -> Tensor:
    """(N, D) as (B, D, *), for points of shape (B, *)."""
    return values.reshape(*shape, values.shape[1]).movedim(-1, 1)


def planes(values: Tensor) -> Tensor:
    """(N, D) or (B, D, *) as (B, D, S); no copy if it is contiguous or channels-last."""
    return values.T[None] if values.ndim == 2 else values.flatten(2)


def rows(features: Tensor, index: Tensor) -> Tensor:
    """The points at flat positions `index`, (*,), as (*, D)."""
    if features.ndim == 2:
        return features[index]
    size = math.prod(features.shape[2:])
    return planes(features)[index // size, :, index % size]


def finite(features: Tensor) -> Tensor:
    """The points whose features are all finite, (N,) or (B, *)."""
    return features.sum(1, dtype=torch.promote_types(features.dtype, torch.float32)).isfinite()


@replaceable
def group(keys: Tensor) -> Tensor:
    """For each of N integer keys a number below N, which is the same for equal keys alone."""
    return torch.searchsorted(keys.sort().values, keys)  # `unique` would wait for the device


@replaceable
def renumber(ids: Tensor) -> tuple[Tensor, int]:
    """The ids as numbers below G, and G."""
    names, numbers = ids.unique(return_inverse=True)
    return numbers, max(len(names), 1)


@replaceable
def group_sums(values: Tensor, groups: Tensor, count: int) -> Tensor:
    """Values, (N, *), summed by their groups, (N,): (count, *)."""
    # A running float32 sum would lose the small differences that drift is made of.
    exact = values if values.is_mps or not values.is_floating_point() else values.double()
    return exact.new_zeros(count, *values.shape[1:]).index_add(0, groups, exact).to(values.dtype)


@replaceable
def run_sums(runs: Tensor) -> Tensor:
    """(G, n, *) to (G, *)."""
    return runs.sum(1)


@replaceable
def runs(ends: Tensor, size: int) -> Tensor | None:
    """Each point's run, (N,), from the positions at which G runs end, (G,); None for one run."""
    if ends.shape[0] == 1:
        return None
    return torch.bucketize(torch.arange(size, device=ends.device), ends, right=True)


def positions_within(groups: Tensor) -> Tensor:
    """How many earlier items belong to each item's group, (N,)."""
    ordered, order = groups.sort(stable=True)
    within = torch.arange(len(groups), device=groups.device) - torch.searchsorted(ordered, ordered)
    return torch.empty_like(groups).scatter_(0, order, within)


def mix(keys: Tensor) -> Tensor:
    """A hash of int64 keys, by multiplications that wrap around and shifts."""
    keys = (keys + 1) * 0x2545F4914F6CDD1D
    keys = (keys ^ keys >> 31) * 0x5851F42D4C957F2D
    return keys ^ keys >> 29


def class_counts(
    labels: Tensor, scans: Tensor, num_scans: int | None, num_classes: int, correlation: float
) -> Tensor:
    """Each class's number of points and its effective number, (2, C). A label of C is skipped.

    Neighbouring points repeat each other, so a scan's n points give n / (1 + ρ(n − 1)). With
    no `num_scans`, the scans may have any numbers.
    """
    width, ones = num_classes + 1, torch.ones_like(labels)
    if num_scans is None:
        # A (scan, class) pair is counted at its first place in sorted order.
        cells = (group(scans) * width + labels).sort().values
        n = torch.zeros_like(cells).scatter_add_(0, torch.searchsorted(cells, cells), ones).float()
    else:
        cells = torch.arange(num_scans * width, device=labels.device)
        n = torch.zeros_like(cells).scatter_add_(0, scans * width + labels, ones).float()
    both = torch.stack([n, n / (1 + correlation * (n - 1).clamp_min(0))])
    return n.new_zeros(2, width).index_add_(1, cells % width, both)[:, :-1]


def some_positions(size: int, most: int, device: torch.device) -> Tensor:
    """Up to `most` of `size` flat positions, evenly spread, and not in the columns of a grid."""
    count = torch.sym_max(torch.sym_min(size, most), 1)
    slot = torch.arange(torch.sym_min(size, most), device=device)
    return slot * size // count + slot * 7919 % torch.sym_max(size // count, 1)


def by_class(features: Tensor, labels: Tensor, sizes: Tensor, most: int) -> tuple[Tensor, Tensor]:
    """Up to P = `most` evenly spaced points of each class, in shapes that no value decides.

    Returns:
        Points, (C, P, D), and how many of its class each stands for, (C, P); 0 marks padding.
    """
    sizes = sizes.long().unsqueeze(1)
    taken = sizes.clamp(1, most)
    slot = torch.arange(most, device=sizes.device)
    weights = ((slot < sizes) * sizes).float() / taken
    if not len(labels):
        return features.new_zeros(len(sizes), most, features.shape[1]), weights
    order = labels.int().argsort(stable=True)
    position = sizes.cumsum(0) - sizes + (2 * slot + 1) * sizes // (2 * taken)
    picked = rows(features, order[position.clamp_max(len(order) - 1)])
    return torch.where(weights.unsqueeze(2) > 0, picked, 0), weights
