"""Each class's mixture: its statistics, their posterior, and the Student-t that it predicts."""

import math

import torch
from torch import Tensor, nn

from .. import kernels
from ..config import HeadConfig
from ..kernels.plain.density import scores, whiten
from ..support.collectives import Ranks
from ..support.internals import FixedPrecision, in_backward
from ..support.precision import TINY, at_least_float32
from .moments import Moments
from .nig import NIGPosterior
from .sinkhorn import SinkhornEM
from .whitening import whitening_matrix

_MEAN_PRIOR = 0.02  # κ₀ of a component's mean about its class's
_APART = 1.5  # each coordinate of the prior mean of a class with no data, if it is an anchor
_ABSENT = -1e4  # a logit
_FULL_UPDATE = 16  # fewer points of a class than this make it forget less


class ClassMixture(FixedPrecision):
    """C mixtures of K components in D dimensions.

    The statistics keep each component's full scatter in the features' own coordinates, because
    diagonals could not follow a whitening that moves. All else is derived from them.

    Attributes:
        count, mean, scatter: The statistics in float64: (M,), (M, D), (M, D, D).
        points, effective: Each class's points so far, and their effective number, (C,).
        projection: P, (D, F), if F is above `max_features`. All else is then of P·x.
        center, matrix: The whitening z = matrix·(P·x − center).
        posterior: The NIG posterior of the components, in whitened coordinates.
        anchored: Whether updates keep the whitening and the prior. With means that only follow the
            features, no shift of the features can correct a class's bias, and training stalls.
    """

    count: Tensor
    mean: Tensor
    scatter: Tensor
    points: Tensor
    effective: Tensor
    center: Tensor
    matrix: Tensor
    loc: Tensor
    inverse_scale: Tensor
    exponent: Tensor
    offset: Tensor
    known: Tensor
    wide_center: Tensor
    wide_matrix: Tensor

    def __init__(self, features: int, num_classes: int, components: int, config: HeadConfig):
        super().__init__()
        self.num_classes, self.components, self.config = num_classes, components, config
        self.em = SinkhornEM(iterations=3)
        self.width = min(features, config.max_features)
        c, m, d = num_classes, num_classes * components, self.width
        exact = {
            "count": [m],
            "mean": [m, d],
            "scatter": [m, d, d],
            "points": [c],
            "effective": [c],
        }
        single = {"center": [d], "matrix": [d, d], "loc": [m, d], "inverse_scale": [m, d]}
        single |= {"exponent": [m], "offset": [m], "known": [c]}
        self.projection = None
        if d < features:
            rows = torch.empty(d, features, dtype=torch.float32, device="cpu")
            nn.init.orthogonal_(rows, generator=torch.Generator().manual_seed(0))
            self.projection = nn.Parameter(rows.to(torch.get_default_device()), False)
            single |= {"wide_center": [features], "wide_matrix": [d, features]}
        for shapes, dtype in (exact, torch.float64), (single, torch.float32):
            for name, shape in shapes.items():
                self.register_buffer(name, torch.zeros(shape, dtype=dtype))
        alpha = config.prior_strength / 2
        self.posterior = NIGPosterior(m, d, alpha=alpha, saturation=config.saturation)
        self._replay: kernels.Mixture | None = None
        self.anchored = False
        self.rewhiten()

    @property
    def moments(self) -> Moments:
        return Moments(self.count, self.mean, self.scatter)

    @property
    def present(self) -> Tensor:
        """The classes that have statistics, (C,)."""
        return self.known > 0

    def log_frequency(self) -> Tensor:
        """Of each class among the points so far, against the commonest, (C,)."""
        points = self.points.clamp_min(1)
        return (points / points.max()).log().to(self.known)

    def discriminant(self) -> tuple[Tensor, Tensor]:
        """The weight, (C, F), and the bias of the classes' linear discriminant, on the CPU.

        A class with no statistics gets no probability.
        """
        parts = *self.density()[:2], self.class_means(), self.log_frequency(), self.present
        center, matrix, means, prior, present = (part.cpu().double() for part in parts)
        weight = means @ matrix * present[:, None]
        bias = prior - means.square().sum(1) / 2 - weight @ center
        return weight.float(), bias.where(present > 0, _ABSENT).float()

    def density(self) -> kernels.Mixture:
        """The predictive, as the kernels take it. A projection has joined the whitening."""
        components = kernels.Components(self.loc, self.inverse_scale, self.exponent, self.offset)
        if self.projection is None:
            return kernels.Mixture(self.center, self.matrix, components, self.num_classes)
        return kernels.Mixture(self.wide_center, self.wide_matrix, components, self.num_classes)

    def whiten(self, x: Tensor) -> Tensor:
        """z: (*, F) to (*, D)."""
        density = self.density()
        return whiten(at_least_float32(x), density.center, density.matrix)

    def project(self, x: Tensor) -> Tensor:
        """P·x: (*, F) to (*, D). In float64, since TF32 would round features with an offset."""
        if self.projection is None:
            return x.float()
        home = self.count.device
        return (x.to(home).double() @ self.projection.to(home).double().T).float().to(x.device)

    def log_density(self, features: Tensor) -> Tensor:
        """d, (N, C) or (B, C, *), differentiable in the features and a learning projection."""
        if self.projection is not None and self.projection.requires_grad:
            features = self.project(features.movedim(1, -1)).movedim(-1, 1)
        # Activation checkpointing runs this again during backward, after the update.
        if self.training and not torch.compiler.is_compiling():
            if in_backward() and self._replay is not None:
                return kernels.class_log_density(features, self._replay)
            self._replay = None
        return kernels.class_log_density(features, self._differentiable())

    def score(self, x: Tensor, weights: Tensor, classes: slice = slice(None)) -> Tensor:
        """Projected points, (C, P, D), of weights (C, P), under their own components: (C, P, K).

        A class with no statistics is cut into K slices across its widest direction.
        """
        z = (x - self.center) @ self.matrix.T
        own = kernels.Components._make(
            part.unflatten(0, (self.num_classes, -1))[classes].unsqueeze(1)
            for part in self.density().components
        )
        start = _slices(z, weights, self.components)
        return torch.where(self.present[classes, None, None], scores(z.unsqueeze(2), own), start)

    def step(self, x: Tensor, weights: Tensor, counts: Tensor, ranks: Ranks) -> None:
        """One streaming EM step. A class forgets only as far as it is in the batch.

        Args:
            x, weights: Some points of each class, (C, P, F), and how many each stands for, (C, P).
            counts: The batch's points and effective points of each class, (2, C).
        """
        if not torch.compiler.is_compiling() and self._replay is None:
            center, matrix, parts, classes = self._differentiable()
            parts = kernels.Components._make(part.clone() for part in parts)
            self._replay = kernels.Mixture(center.clone(), matrix.clone(), parts, classes)
        home, x = self.count.device, self.project(x)
        batch = self.em(x.to(home), self.score(x, weights), weights, full=True).pool(ranks)
        points, effective = ranks.total(counts.to(home).double())[0]
        keep = torch.full_like(points, self.config.momentum) ** (points / _FULL_UPDATE).clamp_max(
            1
        )
        self.moments.scale_(keep.repeat_interleave(self.components)).merge_(batch)
        self.points += points
        self.effective += effective
        self.infer() if self.anchored else self.rewhiten()

    def restart(self, moments: Moments, counts: Tensor) -> None:
        """Replace the statistics, and the points and effective points, (2, C)."""
        self.moments.copy_(moments)
        self.points.copy_(counts[0])
        self.effective.copy_(counts[1])
        self.rewhiten()

    def rewhiten(self) -> None:
        """Derive the whitening and the variance prior from the statistics, then the posterior."""
        k = self.components
        share, class_mean = self.classes()
        # The square root keeps the largest class from deciding the metric alone.
        weight = self.points.sqrt().repeat_interleave(k) * share
        weight = weight / weight.sum().clamp_min(TINY)
        center = weight @ self.mean
        apart = (self.mean - class_mean) * weight.sqrt().unsqueeze(1)
        inside = (weight / self.count.clamp_min(TINY)) @ self.scatter.flatten(1)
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
        if self.projection is not None:
            wide = join(self.projection.detach().to(center.device), center, matrix)
            self.wide_center.copy_(wide[0])
            self.wide_matrix.copy_(wide[1])
        self.infer()

    def infer(self) -> None:
        """Derive the posterior and its Student-t, with the whitening and prior as they are."""
        k, posterior = self.components, self.posterior
        center, matrix = (t.to(self.mean.device).double() for t in (self.center, self.matrix))
        share, class_mean = self.classes()
        present = (self.points > 0).repeat_interleave(k)
        effective = self.effective.repeat_interleave(k) * share
        if self.anchored:
            odds = self.config.anchor / (1 - self.config.anchor)
            posterior.prior_kappa.copy_((odds * effective).clamp_min(1))
        else:
            # Classes with no data sit off the centre, so that even the first step has gradients.
            wave = torch.arange(self.mean.numel(), device=present.device).view_as(self.mean)
            blank = (
                wave.unflatten(0, (-1, k))[:, 0]
                .double()
                .square()
                .sin()
                .sign()
                .repeat_interleave(k, 0)
            )
            blank = blank * (_APART if self.config.anchor else 0.01)
            means = (class_mean - center) @ matrix.T
            posterior.prior_mean.copy_(means.where(present[:, None], blank))
            posterior.prior_kappa.copy_(torch.where(present, _MEAN_PRIOR, 1.0))
        squares = ((self.scatter @ matrix.T) * matrix.T).sum(1)
        squares = squares * (effective / self.count.clamp_min(TINY)).unsqueeze(1)
        whitened = (self.mean - center) @ matrix.T
        posterior.moments.copy_(Moments(effective, whitened, squares.clamp_min(0)))
        predictive = posterior.predictive()
        predictive = predictive._replace(offset=predictive.offset - math.log(k))
        for buffer, value in zip(self.density().components, predictive, strict=True):
            buffer.copy_(value)
        self.known.copy_(self.points > 0)

    def class_means(self) -> Tensor:
        """Each class's mean in whitened coordinates, (C, D)."""
        if self.config.anchor:
            return (
                self.classes()[1][:: self.components].to(self.matrix) - self.center
            ) @ self.matrix.T
        return self.posterior.prior_mean[:: self.components].to(self.matrix)

    def classes(self) -> tuple[Tensor, Tensor]:
        """Each component's share of its class, (M,), and that class's mean, (M, D)."""
        count = self.count.view(self.num_classes, -1)
        share = count / count.sum(1, keepdim=True).clamp_min(TINY)
        mean = (share.unsqueeze(1) @ self.mean.unflatten(0, count.shape)).squeeze(1)
        return share.flatten(), mean.repeat_interleave(self.components, 0)

    def _differentiable(self) -> kernels.Mixture:
        """`density`, less a projection that learns."""
        if self.projection is not None and self.projection.requires_grad:
            return self.density()._replace(center=self.center, matrix=self.matrix)
        return self.density()


def join(projection: Tensor, center: Tensor, matrix: Tensor) -> tuple[Tensor, Tensor]:
    """c, (F,), and A, (D, F), with A·(x − c) = matrix·(projection·x − center), in float64."""
    rows = projection.double()
    inside = torch.linalg.solve_ex(rows @ rows.T, center.double()).result
    return inside @ rows, matrix.double() @ rows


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
