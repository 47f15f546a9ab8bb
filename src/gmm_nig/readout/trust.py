"""How far a point and its scan are from the data, and the fade to the class prior that follows."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..support.layout import Layout
from .fitted import Fitted
from .terms import LOG_FLOOR, Terms

__all__ = [
    "FAR_SLOPE",
    "GATE_SLOPE",
    "LEAST_SHIFT",
    "MOST_CONFLICT",
    "NEVER",
    "NOISE",
    "Signs",
    "Trust",
]

NEVER = 1e6  # a limit that nothing reaches
LEAST_SHIFT = 0.01  # a tenth of a class's deviation, squared
MOST_CONFLICT = 5.0  # nats for one point, so that a few cannot speak for a scan
NOISE = 2.0  # standard errors that a mean over n points is allowed by chance
FAR_SLOPE = GATE_SLOPE = 2.0


class Signs(NamedTuple):
    """What G scans show as wholes, each (G,).

    Attributes:
        shift: m, the mean square over D of the scan's mean residual z − Σ_c p_c·μ_c. It asks
            whether the classes have moved, whatever their mix. Far points have no say in it.
        level: ℓ, the mean of u, clamped to ±1 and times `Terms.covered`.
        size: n, the number of real points.
        conflict: k, the mean of min(Σ_c p_c·(max d − d_c), 5): how far the density is from
            agreeing with the model. A new place moves the features, but a harmful shift also this.
    """

    shift: Tensor
    level: Tensor
    size: Tensor
    conflict: Tensor

    def harmful(self) -> Tensor:
        """m, ℓ and k, each less what chance gives n points, (G, 3)."""
        chance = NOISE * self.size.clamp_min(1).rsqrt()
        return torch.stack([self.shift, self.level - chance, self.conflict - chance], 1)

    def stacked(self) -> Tensor:
        """log m, ℓ and −log n, which rise as a scan gets stranger, (G, 3)."""
        return torch.stack([self.shift.log(), self.level, -(self.size + 1).log()], 1)

    def drift(self, usual: Tensor, deviation: Tensor) -> Tensor:
        """The most deviations, (3,), by which one of them is above its usual value, (3,): (G,)."""
        chance = torch.stack([0 * self.size, 1 / self.size.clamp_min(1), 0 * self.size], 1)
        return ((self.stacked() - usual) * (deviation.square() + chance).rsqrt()).amax(1)


class Trust(Fitted):
    """With u = (surprise − typical) / spread, the scan's `Signs`, and the class prior π:

        β = 1 / (1 + θ₁·(u − t₁)₊ + (θ₂·m + θ₃·ℓ + θ₄·k − t₂)₊)
        g = ceiling·sigmoid(2·(u − far))
        p = (1 − g)·normalise(π·(q/π)^β) + g·π               trust = (1 − g)·β

    Attributes:
        typical, spread: The median of held-out surprise, and its distance to the 90th percentile.
        limits, strengths: t, (2,), and θ, (4,).
        center: The mean residual of held-out scans, (D,).
        validated: The shift up to which the fitted evidence was checked; 0 if it was not fitted.
        usual, deviation: Of held-out scans' signs, (3,).
    """

    typical: Tensor
    spread: Tensor
    far: Tensor
    ceiling: Tensor
    limits: Tensor
    strengths: Tensor
    prior: Tensor
    center: Tensor
    validated: Tensor
    usual: Tensor
    deviation: Tensor

    def __init__(self, features: int, num_classes: int, doubt: bool) -> None:
        # Until they are fitted: what whitened features roughly give, and no fade but that of g.
        unfitted = {
            "typical": 1.4,
            "spread": 0.25 + features**-0.5,
            "far": 4.0,
            "ceiling": 0.999 * doubt,
            "validated": 0.0,
            "limits": [1.0, 0.0],
            "strengths": [0.0] * 4,
            "prior": [1.0] * num_classes,
            "center": [0.0] * features,
            "usual": [NEVER, 0, NEVER],
            "deviation": [1.0, 0.25, 1.0],
        }
        super().__init__(unfitted)

    def unfamiliarity(self, surprise: Tensor) -> Tensor:
        """u."""
        return (surprise - self.typical) / self.spread

    def residuals(
        self, terms: Terms, means: Tensor, present: Tensor, layout: Layout
    ) -> tuple[Tensor, Tensor]:
        """Each scan's mean of z − p·means, (G, D), and the number of points in it, (G,).

        p is the model's softmax or else that of the densities, and means, (C, D), are whitened. A
        point counts by the share of p that is on classes with statistics.
        """
        scores = terms.density if terms.model is None else terms.model
        probs = scores.where(present, -math.inf).softmax(1)
        near = (terms.real & (self.unfamiliarity(terms.surprise) < self.far)) * terms.covered
        near = near[:, None].to(probs)
        count = layout.total(near)
        total = layout.total(terms.z * near) - layout.total(probs * near) @ means.to(probs)
        return total / count.clamp_min(1), count[:, 0]

    def signs(self, terms: Terms, residuals: tuple[Tensor, Tensor], layout: Layout) -> Signs:
        mean, count = residuals
        excess = (mean - self.center).square().mean(1) - NOISE**2 / count.clamp_min(1e-6)
        level = self.unfamiliarity(terms.surprise).clamp(-1, 1) * terms.covered
        conflict = 0 * level
        if terms.model is not None:
            conflict = (terms.model.exp() * -terms.density).sum(1).clamp_max(MOST_CONFLICT)
        columns = torch.stack([level, torch.ones_like(level), conflict], 1)
        level, size, conflict = layout.total(columns * terms.real[:, None]).to(mean).unbind(1)
        shift, points = excess.relu() + LEAST_SHIFT, size.clamp_min(1)
        return Signs(shift, level / points, size, conflict / points)

    def gate(self, signs: Signs) -> Tensor:
        """s = clamp(1 − 2·log(m / validated), 0, 1): each scan's share of the fitted evidence."""
        return (1 + GATE_SLOPE * (self.validated / signs.shift + 1e-30).log()).clamp(0, 1)

    def excess(
        self, surprise: Tensor, covered: Tensor | float, signs: Signs, layout: Layout
    ) -> Tensor:
        """1/β − 1, (N,). A class with no statistics is bound to surprise: see `Terms.covered`."""
        of_scan = ((signs.harmful() * self.strengths[1:]).sum(1) - self.limits[1]).relu()
        of_point = (self.unfamiliarity(surprise) - self.limits[0]).relu()
        return self.strengths[0] * of_point * covered + layout.spread(of_scan)

    def forward(
        self, log_q: Tensor, surprise: Tensor, excess: Tensor, valid: Tensor
    ) -> tuple[Tensor, Tensor]:
        """p, (N, C), and the trust, (N,), over the valid classes, (C,)."""
        beta = 1 / (1 + excess[:, None])
        u = self.unfamiliarity(surprise)[:, None]
        far = self.ceiling * torch.sigmoid(FAR_SLOPE * (u - self.far))
        prior = self.prior * valid / (self.prior * valid).sum()
        log_prior = prior.log().clamp_min(LOG_FLOOR)
        faded = (log_prior + beta * (log_q - log_prior)).where(valid, -math.inf).softmax(1)
        return (1 - far) * faded + far * prior, ((1 - far) * beta)[:, 0]
