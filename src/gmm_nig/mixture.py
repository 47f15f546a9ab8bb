"""Each class's mixture: its statistics, their posterior, and the Student-t that it predicts."""

import math

import torch
from torch import Tensor

from . import kernels
from .config import HeadConfig
from .moments import Moments
from .posterior import NIGPosterior
from .precision import FixedPrecision, full_precision
from .sinkhorn import SinkhornEM
from .whitening import whitening_matrix

__all__ = ["ClassMixture"]

_TINY = 1e-300
_MEAN_PRIOR = 0.02  # κ₀ of a component's mean about its class's
_FULL_UPDATE = 16  # fewer points of a class than this make it forget less


class ClassMixture(FixedPrecision):
    """C mixtures of K components in D dimensions.

    The statistics keep each component's full scatter in the features' own coordinates, because
    diagonals could not follow a whitening that moves. All else is derived from them.

    Attributes:
        count, mean, scatter: The statistics in float64: (M,), (M, D), (M, D, D).
        points, evidence: Each class's points so far, raw and discounted, (C,).
        center, matrix: The whitening z = matrix·(x − center).
        posterior: The NIG posterior of the components, in whitened coordinates.
    """

    count: Tensor
    mean: Tensor
    scatter: Tensor
    points: Tensor
    evidence: Tensor
    center: Tensor
    matrix: Tensor
    loc: Tensor
    inverse_scale: Tensor
    exponent: Tensor
    offset: Tensor
    known: Tensor

    def __init__(self, features: int, num_classes: int, components: int, config: HeadConfig):
        super().__init__()
        self.num_classes, self.components, self.config = num_classes, components, config
        self.em = SinkhornEM(iterations=3)
        c, m, d = num_classes, num_classes * components, features
        exact = {
            "count": [m],
            "mean": [m, d],
            "scatter": [m, d, d],
            "points": [c],
            "evidence": [c],
        }
        single = {"center": [d], "matrix": [d, d], "loc": [m, d], "inverse_scale": [m, d]}
        single |= {"exponent": [m], "offset": [m], "known": [c]}
        for shapes, dtype in (exact, torch.float64), (single, torch.float32):
            for name, shape in shapes.items():
                self.register_buffer(name, torch.zeros(shape, dtype=dtype))
        alpha = config.prior_strength / 2
        self.posterior = NIGPosterior(m, d, alpha=alpha, saturation=config.saturation)
        self.rewhiten()

    @property
    def moments(self) -> Moments:
        return Moments(self.count, self.mean, self.scatter)

    @property
    def seen(self) -> Tensor:
        """The classes that have statistics, (C,)."""
        return self.known > 0

    def average(self, values: Tensor) -> float:
        """The mean of one value a class, (C,), over the points so far."""
        return float(self.points @ values.to(self.points.device).double() / self.points.sum())

    def density(self, projection: Tensor | None = None) -> kernels.Mixture:
        """The predictive, as the kernels take it. A projection, (D, F), joins the whitening."""
        center, matrix, loc = self.center, self.matrix, self.loc
        if projection is not None:
            with full_precision(matrix):
                center, matrix = torch.zeros_like(projection[0]), matrix @ projection
                loc = loc + self.matrix @ self.center
        components = kernels.Components(loc, self.inverse_scale, self.exponent, self.offset)
        return kernels.Mixture(center, matrix, components, self.num_classes)

    def assign(self, x: Tensor, weights: Tensor, classes: slice = slice(None)) -> Tensor:
        """The E-step: share points, (C, P, D), of weights (C, P), among their class's components.

        Returns the weights' shares, (C, P, K). A class with no statistics is cut into K slices
        across its widest direction.
        """
        z = (x - self.center) @ self.matrix.T
        loc, scale, exponent, offset = (
            part.unflatten(0, (self.num_classes, -1))[classes].transpose(0, 1).unsqueeze(2)
            for part in self.density().components
        )
        t = (z - loc).mul_(scale)
        scores = (offset - exponent * t.mul_(t).add_(1).log_().sum(-1)).movedim(0, -1)
        start = _slices(z, weights, self.components)
        scores = torch.where(self.seen[classes, None, None], scores, start)
        return self.em.assign(scores, weights) * weights.unsqueeze(2)

    def absorb(self, batch: Moments, tally: Tensor) -> None:
        """The streaming M-step. A class forgets only as far as it is in the batch."""
        keep = self.config.momentum ** (tally[0] / _FULL_UPDATE).clamp_max(1)
        self.moments.scale_(keep.repeat_interleave(self.components)).merge_(batch)
        self.points += tally[0]
        self.evidence += tally[1]
        self.rewhiten()

    def assume(self, moments: Moments, tally: Tensor) -> None:
        """Replace the statistics, and the points and evidence, (2, C). Derives nothing."""
        targets = *self.moments, self.points, self.evidence
        for buffer, value in zip(targets, (*moments, *tally), strict=True):
            buffer.copy_(value)

    def rewhiten(self) -> None:
        """Derive the whitening and the variance prior from the statistics, then the posterior."""
        k = self.components
        share, class_mean = self.classes()
        # The square root keeps the largest class from deciding the metric alone.
        weight = self.points.sqrt().repeat_interleave(k) * share
        weight = weight / weight.sum().clamp_min(_TINY)
        center = weight @ self.mean
        apart = (self.mean - class_mean) * weight.sqrt().unsqueeze(1)
        inside = (weight / self.count.clamp_min(_TINY)) @ self.scatter.flatten(1)
        within = inside.view(self.matrix.shape) + apart.T @ apart
        between = weight @ (class_mean - center).square()
        matrix = whitening_matrix(within, between, self.count.sum(), self.config.whiten)
        # Whitened, a class has unit variance; the spread of its components' means takes a part.
        pooled = (1 - (apart @ matrix.T).square().sum(0)).clamp_min(1e-3)
        posterior = self.posterior
        posterior.prior_beta.copy_(
            posterior.prior_alpha.unsqueeze(1) * self.config.prior_scale * pooled
        )
        self.center.copy_(center)
        self.matrix.copy_(matrix)
        self.infer()

    def infer(self) -> None:
        """Derive the posterior and its Student-t, with the whitening and prior as they are."""
        k, posterior = self.components, self.posterior
        center, matrix = (t.to(self.mean.device).double() for t in (self.center, self.matrix))
        share, class_mean = self.classes()
        seen = (self.points > 0).repeat_interleave(k)
        # Classes with no data sit just off the centre, so that even the first step has gradients.
        wave = torch.arange(self.mean.numel(), device=seen.device).view_as(self.mean).double()
        blank = 0.01 * wave.square().sin()
        posterior.prior_mean.copy_(((class_mean - center) @ matrix.T).where(seen[:, None], blank))
        posterior.prior_kappa.copy_(torch.where(seen, _MEAN_PRIOR, 1.0))
        evidence = self.evidence.repeat_interleave(k) * share
        squares = ((self.scatter @ matrix.T) * matrix.T).sum(1)
        squares = squares * (evidence / self.count.clamp_min(_TINY)).unsqueeze(1)
        posterior.assume(Moments(evidence, (self.mean - center) @ matrix.T, squares.clamp_min(0)))
        predictive = posterior.predictive()
        predictive = predictive._replace(offset=predictive.offset - math.log(k))
        for buffer, value in zip(self.density().components, predictive, strict=True):
            buffer.copy_(value)
        self.known.copy_(self.points > 0)

    def classes(self) -> tuple[Tensor, Tensor]:
        """Each component's share of its class, (M,), and that class's mean, (M, D)."""
        count = self.count.view(self.num_classes, -1)
        share = count / count.sum(1, keepdim=True).clamp_min(_TINY)
        mean = (share.unsqueeze(1) @ self.mean.unflatten(0, count.shape)).squeeze(1)
        return share.flatten(), mean.repeat_interleave(self.components, 0)


def _slices(z: Tensor, weights: Tensor, components: int) -> Tensor:
    """Scores, (C, P, K), whose balanced assignment cuts z across its principal direction."""
    mass = (weights / weights.sum(1, keepdim=True).clamp_min(1e-30)).unsqueeze(1)
    z = z - mass @ z
    along = z[..., :1] + z.mean(2, keepdim=True)
    for _ in range(4):
        direction = (along.mT * mass) @ z
        along = z @ (direction / direction.abs().amax(2, keepdim=True).clamp_min(1e-30)).mT
    along = along / (mass @ along.abs()).clamp_min(1e-30)
    return 10 * along * (torch.arange(components, device=z.device) - (components - 1) / 2)
