"""Points in either layout, (N, D) or (B, D, *), counted and picked without a copy of them all."""

import math

import torch
from torch import Tensor

from .labels import labelled
from .precision import full_precision

__all__ = ["by_class", "is_grid", "project", "rows", "scan_ids", "strata", "tally"]


def is_grid(features: Tensor) -> bool:
    """Whether each item of the batch is a scan. (N, D, 1, 1) is a list of points."""
    return math.prod(features.shape[2:]) > 1


def project(features: Tensor, matrix: Tensor | None) -> Tensor:
    """Apply a matrix, (D, F), to every point, in at least float32."""
    if matrix is None:
        return features
    dtype = torch.promote_types(features.dtype, torch.float32)
    with full_precision(features):
        return (features.movedim(1, -1).to(dtype) @ matrix.T.to(dtype)).movedim(-1, 1)


def rows(features: Tensor, index: Tensor) -> Tensor:
    """The points at flat positions `index`, (*,), as (*, D)."""
    if features.ndim == 2:
        return features[index]
    flat = features.flatten(2)
    return flat[index // flat.shape[2], :, index % flat.shape[2]]


def strata(
    features: Tensor, labels: Tensor, num_classes: int, ignore_index: int, *, training: bool = True
) -> Tensor:
    """Each point's class, flat; C for a point that is ignored or not finite.

    A training batch that is mostly not finite has overflowed, and its other points are huge: all
    are passed over.
    """
    finite = features.sum(1, dtype=torch.promote_types(features.dtype, torch.float32)).isfinite()
    wanted = labelled(labels, num_classes, ignore_index)
    usable = wanted & finite
    if training:
        usable = usable & (2 * usable.sum() >= wanted.sum())
    return torch.where(usable, labels, num_classes).flatten()


def scan_ids(features: Tensor) -> Tensor:
    """Each point's scan when the user names none, flat: its image, or 0 for a list of points."""
    ids = torch.arange(len(features), device=features.device) * is_grid(features)
    return ids.repeat_interleave(math.prod(features.shape[2:]))


def tally(
    features: Tensor, stratum: Tensor, groups: Tensor | None, num_classes: int, correlation: float
) -> Tensor:
    """Each class's number of points and its evidence, (2, C) in float32.

    Neighbouring points repeat each other, so a scan's n points give n / (1 + ρ(n − 1)).
    """
    width, ones = num_classes + 1, torch.ones_like(stratum)
    if groups is None:
        scans = len(features) if is_grid(features) else 1
        n = stratum.new_zeros(scans * width).scatter_add(
            0, scan_ids(features) * width + stratum, ones
        )
        classes = torch.arange(scans * width, device=n.device) % width
    else:
        # A (scan, class) pair is counted at its first place in sorted order.
        groups = groups.flatten()
        pairs = (torch.searchsorted(groups.sort().values, groups) * width + stratum).sort().values
        n = torch.zeros_like(pairs).scatter_add(0, torch.searchsorted(pairs, pairs), ones)
        classes = pairs % width
    n = n.float()
    both = torch.stack([n, n / (1 + correlation * (n - 1).clamp_min(0))])
    return n.new_zeros(2, width).index_add(1, classes, both)[:, :-1]


def by_class(features: Tensor, stratum: Tensor, sizes: Tensor, most: int) -> tuple[Tensor, Tensor]:
    """Up to P = `most` evenly spaced points of each class, in shapes that no value decides.

    Returns:
        Points, (C, P, D), and how many of its class each stands for, (C, P); 0 marks padding.
    """
    sizes = sizes.long().unsqueeze(1)
    taken = sizes.clamp(1, most)
    slot = torch.arange(most, device=sizes.device)
    weights = (slot < sizes) * sizes / taken
    if not len(stratum):
        return features.new_zeros(len(sizes), most, features.shape[1]), weights
    order = stratum.int().argsort(stable=True)
    position = sizes.cumsum(0) - sizes + (2 * slot + 1) * sizes // (2 * taken)
    picked = rows(features, order[position.clamp_max(len(order) - 1)])
    return torch.where(weights.unsqueeze(2) > 0, picked, 0), weights
