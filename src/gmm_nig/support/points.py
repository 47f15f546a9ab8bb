"""Points as (N, D) or as (B, D, *), counted and picked without a copy of them all."""

import math

import torch
from torch import Tensor

from .internals import is_exporting

__all__ = [
    "by_class",
    "class_counts",
    "finite",
    "flat",
    "group",
    "group_sums",
    "is_grid",
    "rows",
    "runs",
    "some_positions",
    "unflat",
]

# A prime and a multiplier for each round of `group`.
_HASHES = [(2**31 - below, 48_271 * below + 1_103_515_245) for below in (1, 19, 61, 69, 85)]


def is_grid(features: Tensor) -> bool:
    """Whether each item of the batch is a scan. (N, D, 1, 1) is a list of points."""
    return math.prod(features.shape[2:]) > 1


def flat(values: Tensor) -> Tensor:
    """(B, D, *) as (N, D)."""
    return values.movedim(1, -1).flatten(0, -2)


def unflat(values: Tensor, shape: tuple[int, ...]) -> Tensor:
    """(N, D) as (B, D, *), for points of shape (B, *)."""
    return values.reshape(*shape, values.shape[1]).movedim(-1, 1)


def rows(features: Tensor, index: Tensor) -> Tensor:
    """The points at flat positions `index`, (*,), as (*, D)."""
    if features.ndim == 2:
        return features[index]
    planes = features.flatten(2)
    return planes[index // planes.shape[2], :, index % planes.shape[2]]


def finite(features: Tensor) -> Tensor:
    """The points whose features are all finite, (N,) or (B, *)."""
    return features.sum(1, dtype=torch.promote_types(features.dtype, torch.float32)).isfinite()


def group(keys: Tensor) -> Tensor:
    """For each of N integer keys a number below N, which is the same for equal keys alone.

    TensorRT can neither sort nor find unique values, so an exported graph hashes. In each round
    one key wins each slot and names its equals, and the rest try again. The share that is left is
    squared each time: with a million keys, any are left in fewer than one call of 10⁹.
    """
    if not is_exporting():
        return keys.unique(return_inverse=True)[1]
    names = own = torch.arange(keys.shape[0], device=keys.device)
    slots, waiting = 2 * keys.shape[0] + 4099, torch.ones_like(own)
    for prime, factor in _HASHES:
        slot = (keys % prime * factor % prime % slots + 1) * waiting
        winner = own.new_zeros(slots + 1).scatter(0, slot, own).gather(0, slot)
        found = waiting * (keys.gather(0, winner) == keys)
        names, waiting = names + found * (winner - own), waiting - found
    return names


def group_sums(values: Tensor, groups: Tensor, count: int) -> Tensor:
    """Values, (N, *), summed by their groups, (N,): (count, *)."""
    if not is_exporting():
        return values.new_zeros(count, *values.shape[1:]).index_add(0, groups, values)
    # That becomes a ScatterND with a reduction, which TensorRT lacks. Columns stay in the cache.
    columns = values.unsqueeze(-1).flatten(1).T
    sums = columns.new_zeros(columns.shape[0], count)
    sums = sums.scatter_add(1, groups.expand_as(columns), columns)
    return sums.T.reshape(count, *values.shape[1:])


def runs(ends: Tensor, size: int) -> Tensor:
    """Each point's run, (N,), from the positions at which G runs end, (G,)."""
    points = torch.arange(size, device=ends.device)
    if not is_exporting():
        return torch.bucketize(points, ends, right=True)
    return (points >= ends[:, None]).sum(0)  # G·N comparisons, since ONNX has no search


def class_counts(
    labels: Tensor, scans: Tensor, num_scans: int | None, num_classes: int, correlation: float
) -> Tensor:
    """Each class's number of points and its evidence, (2, C). A label of C is passed over.

    Neighbouring points repeat each other, so a scan's n points give n / (1 + ρ(n − 1)). With
    no `num_scans`, the scans may have any numbers.
    """
    width, ones = num_classes + 1, torch.ones_like(labels)
    if num_scans is None:
        # A (scan, class) pair is counted at its first place in sorted order.
        cells = (torch.searchsorted(scans.sort().values, scans) * width + labels).sort().values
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
