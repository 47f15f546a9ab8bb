"""A histogram of scores whose bins follow the data, and the rank statistics that it gives.

A table is (3, B) in float64: distinct scores in rising order, then the mass of the negatives and
of the positives at each. Fixed bins cannot serve a score of unknown range: −confidence piles up
within 1e-6 of −1. These depend on ranks alone.
"""

import torch
from torch import Tensor


def exact(columns: Tensor) -> Tensor:
    """The exact table of columns (score, negative mass, positive mass), (3, N), in any order."""
    scores = columns[0]
    # NumPy's vectorised sort is faster than torch's on a CPU.
    order = torch.from_numpy(scores.numpy().argsort()) if scores.is_cpu else scores.argsort()
    order = order.masked_select((columns[1] + columns[2] > 0).index_select(0, order))
    scores, *masses = (row.index_select(0, order) for row in columns)
    scores, bins = scores.unique_consecutive(return_inverse=True)
    return torch.stack([scores, *(_pool(mass, bins, len(scores)) for mass in masses)])


def compress(table: Tensor, size: int) -> Tensor:
    """The table in exactly ``size`` columns: padded with empty ones, or with neighbours pooled.

    A pooled bin holds a few parts in ``size`` of the negatives, and of the positives, at most.
    It takes its median score. A heavier tie stays alone, and so still ties with later points.
    """
    if table.shape[1] > size:
        negative, positive = table[1:] / table[1:].sum(1, keepdim=True).clamp_min(1e-300)
        # Precision turns on the few highest scores when positives are rare: bins narrow there.
        above = (negative.sum() - negative.cumsum(0)).clamp_min(0)
        share = negative + positive + (negative / (above + 1e-9)).log1p() / 10
        ends = share.cumsum(0)
        cells = ((ends - share / 2) * (size / ends[-1])).long().clamp_max(size - 1)
        cells, bins = cells.cummax(0).values.unique_consecutive(return_inverse=True)
        pooled, *masses = (_pool(row, bins, len(cells)) for row in (share, *table[1:]))
        median = torch.searchsorted(ends, pooled.cumsum(0) - pooled / 2).clamp_max(len(ends) - 1)
        table = torch.stack([table[0, median], *masses])
    return torch.nn.functional.pad(table, (0, size - table.shape[1]))


def split(table: Tensor, values: Tensor, parts: int) -> Tensor:
    """Sum values, (*, B), over ``parts`` runs of equal mass, sharing a bin on an edge pro rata."""
    mass = table[1:].sum(0)
    if not len(mass):
        return values.new_full((*values.shape[:-1], parts), torch.nan)
    ends = mass.cumsum(0)
    edges = torch.linspace(0, 1, parts + 1, dtype=mass.dtype, device=mass.device) * ends[-1]
    at = torch.searchsorted(ends, edges)
    return (values.cumsum(-1)[..., at] - values[..., at] * (ends[at] - edges) / mass[at]).diff()


def area_under_roc(table: Tensor) -> Tensor:
    """The chance that a positive outscores a negative, with a tie as half; NaN without both."""
    _, negative, positive = table
    wins = positive * (negative.cumsum(0) - negative / 2)
    return wins.sum() / (positive.sum() * negative.sum())


def average_precision(table: Tensor) -> Tensor:
    """The precision at each positive's score, averaged; NaN without positives."""
    _, negative, positive = table.flip(1)
    precision = positive.cumsum(0) / (positive + negative).cumsum(0)
    return (precision * positive).sum() / positive.sum()


def area_under_risk(table: Tensor) -> Tensor:
    """The share of positives among the lowest scores, integrated over coverage from 0 to 1."""
    _, negative, positive = table
    mass = negative + positive
    before = mass.cumsum(0) - mass
    # Positives accrue linearly across a bin, so each bin's integral has a closed form.
    excess = positive.cumsum(0) - positive - before * positive / mass
    growth = torch.where(before > 0, mass / before, 0).log1p()
    return (positive + excess * growth).sum() / mass.sum()


def _pool(values: Tensor, bins: Tensor, size: int) -> Tensor:
    return values.new_zeros(size).index_add_(0, bins, values)
