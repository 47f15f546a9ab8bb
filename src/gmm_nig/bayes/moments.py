"""Weighted counts, means and scatters in float64, and the rule that merges them."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..support.collectives import Ranks
from ..support.precision import TINY


class Moments(NamedTuple):
    """Sufficient statistics of M weighted sets of points.

    Attributes:
        count: n = Σ r, (M,).
        mean: x̄ = Σ r·x / n, (M, D); zero for an empty set.
        scatter: Σ r·(x − x̄)(x − x̄)ᵀ, (M, D, D), or only its diagonal, (M, D).
    """

    count: Tensor  # type: ignore[assignment]  # shadows tuple.count
    mean: Tensor
    scatter: Tensor

    @classmethod
    def of(cls, x: Tensor, weights: Tensor, *, full: bool) -> "Moments":
        """Summarise finite points x, (*, N, D), under weights (*, N, K): K sets for each of *."""
        x, weights = x.double(), weights.double().mT
        count = weights.sum(-1)
        mean = weights @ x / count.clamp_min(TINY).unsqueeze(-1)
        scatters = []
        # Centring on each set's mean keeps small spreads exact; a set at a time bounds memory.
        for k in range(weights.shape[-2]):
            root = (x - mean[..., k : k + 1, :]).mul_(weights[..., k, :, None].sqrt())
            scatters.append(root.mT @ root if full else root.square().sum(-2))
        last = count.ndim - 1
        scatter = torch.stack(scatters, last)
        return cls(count.flatten(), mean.flatten(0, last), scatter.flatten(0, last))

    def merge(self, other: "Moments") -> "Moments":
        """Pool two summaries: S = Sₐ + S_b + δδᵀ·nₐ·n_b / (nₐ + n_b), with δ = x̄_b − x̄ₐ."""
        return Moments(*(part.clone() for part in self)).merge_(other)

    def merge_(self, other: "Moments") -> "Moments":
        """`merge`, in place."""
        share = (other.count / (self.count + other.count).clamp_min(TINY)).unsqueeze(1)
        delta = other.mean - self.mean
        scaled = delta * self.count.unsqueeze(1) * share
        if self.scatter.ndim == 3:
            self.scatter.addcmul_(scaled.unsqueeze(2), delta.unsqueeze(1))
        else:
            self.scatter.addcmul_(scaled, delta)
        self.scatter.add_(other.scatter)
        self.mean.addcmul_(share, delta)
        self.count.add_(other.count)
        return self

    def copy_(self, other: "Moments") -> None:
        """Take another summary's values, in place."""
        for own, value in zip(self, other, strict=True):
            own.copy_(value)

    def scale_(self, factor: Tensor) -> "Moments":
        """Multiply each set's weights by its factor, (M,), in place."""
        self.count.mul_(factor)
        self.scatter.mul_(factor.reshape(-1, *[1] * (self.scatter.ndim - 1)))
        return self

    def pool(self, ranks: Ranks) -> "Moments":
        """Merge every rank's summary, with full scatters."""
        if ranks.size == 1:
            return self
        count, sums = ranks.total(self.count, self.count.unsqueeze(1) * self.mean)
        mean = sums / count.clamp_min(TINY).unsqueeze(1)
        return Moments(count, mean, *ranks.total(self.scatter_about(mean)))

    def scatter_about(self, origin: Tensor) -> Tensor:
        """Σ r·(x − o)(x − o)ᵀ, (M, D, D), about other origins o, (M, D), from full scatters."""
        delta = self.mean - origin
        return self.scatter + (self.count.unsqueeze(1) * delta).unsqueeze(2) * delta.unsqueeze(1)
