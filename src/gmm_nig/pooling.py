"""Several predictions of one thing as one: the points of an object, or the views of a point."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from . import formulas

_LEAST = 1e-5  # probability, so that no single point can rule a class out
_UNTRUSTED = 1e-6  # the weight of a point with no trust, which counts only where all are so
WEIGHT, COUNT, NOVELTY, TRUST, DRIFT, _SCALARS = range(6)


def empty(rows: int, classes: int, like: Tensor) -> list[Tensor]:
    """Sums for so many things: of log p and of votes, (rows, C), and of the other fields."""
    dtype = torch.promote_types(like.dtype, torch.float32)
    return [like.new_zeros(rows, size, dtype=dtype) for size in (classes, classes, _SCALARS)]


def add(sums: Sequence[Tensor], rows: Tensor, fields: Sequence[Tensor | None]) -> None:
    """Add N points of a flat prediction to their rows, (N,). Invalid points add nothing.

    Each weighs as its trust squared, which is how a precision scales with a deviation.
    """
    (labels, probs, _, _, novelty, trust, drift), (logs, votes, scalars) = fields, sums
    assert labels is not None and probs is not None and novelty is not None
    valid = novelty < math.inf
    ones = valid.to(logs)
    trust, drift = ones if trust is None else trust, 0 * ones if drift is None else drift
    weight = (trust.square() + _UNTRUSTED) * ones
    logs.index_add_(0, rows, probs.to(logs).clamp_min(_LEAST).log_().mul_(weight[:, None]))
    votes.view(-1).index_add_(0, rows * votes.shape[1] + labels, weight)
    columns = [
        weight,
        ones,
        *(weight * field for field in (novelty.where(valid, 0), trust, drift)),
    ]
    for column, values in enumerate(columns):
        scalars.view(-1).index_add_(0, rows * _SCALARS + column, values.to(logs))


def pooled(sums: Sequence[Tensor], valid: Tensor, power: Tensor | float = 1.0) -> list[Tensor]:
    """The fields of p ∝ exp(power·mean log p) over the valid classes, (C,), labelled by the vote.

    A row with no points is invalid.
    """
    logs, votes, scalars = sums
    seen, weight = scalars[:, COUNT] > 0, scalars[:, WEIGHT, None].clamp_min(1e-30)
    probs = (logs * (power / weight)).masked_fill_(~valid, -math.inf).softmax(1)
    labels = (votes / weight).add_(probs, alpha=1e-4).max(1).indices  # p decides a tie
    means = (scalars / weight).T
    return [
        labels,
        probs,
        probs.gather(1, labels[:, None])[:, 0],
        formulas.entropy_term(probs).sum(1),
        means[NOVELTY].where(seen, math.inf),
        means[TRUST].contiguous(),
        means[DRIFT].contiguous(),
    ]
