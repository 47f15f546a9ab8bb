"""The classifier: whitening, mixture and calibration, composed."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from . import distributed, fitting, kernels
from .calibration import Calibration
from .config import PUBLISHED, HeadConfig
from .growth import keep_odds, tempering, widen
from .losses import discriminative_loss, generative_loss
from .mixture import ClassMixture
from .moments import Moments
from .points import by_class, project, strata, tally
from .precision import full_precision
from .sample import Points, Sample
from .state import GuardedHead
from .uncertainty import Prediction

__all__ = ["GMMNIGHead", "in_backward", "to_logits"]

_NEVER = -120.0  # a logit whose probability is 0 in float32, yet safe in float16 and to resize
_GAIN = 4.0  # lets the few learned scalars keep up with a backbone under one learning rate
_DAMPING = 0.3  # of the density's gradient beside a host's; chosen on held-out folds


class GMMNIGHead(GuardedHead):
    """A classifier that knows the density of its features, in place of a `Linear`.

        d_c   = log (1/K)·Σ_k Π_j Student-t(z_j; ν_ck, μ_ckj, σ_ckj),   z = A·(x − center)
        p     = (1 − g)·softmax(w·d + b) + g / C,    g rising from 0 to 1 with the novelty

    Features are (N, D) or (B, D, *), and labels (N,) or (B, *).

    Args:
        in_features: D.
        num_classes: C, counting `ignore_index` if that is one of 0 … C − 1.
        components: K, for each class.
        ignore_index: The label of points to pass over. It is never predicted.
        config: The method's settings.
        hosted: Whether a linear classifier's logits are added to the head's, as `host_logits`.
        sync: Whether `update`, `fit` and `calibrate` pool all ranks' data. False is for code
            that runs on one rank only.

    Example:
        >>> labels = torch.arange(600) % 2
        >>> head = GMMNIGHead(8, 2).fit(torch.randn(600, 8) + 5 * labels[:, None], labels)
        >>> head.predict(torch.tensor([[5.0] * 8, [500.0] * 8])).confidence.round(decimals=1)
        tensor([1.0000, 0.5000])
    """

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        components: int = 3,
        ignore_index: int = -100,
        *,
        config: HeadConfig = HeadConfig(),  # noqa: B008  (frozen)
        hosted: bool = False,
        sync: bool = True,
    ) -> None:
        if min(in_features, components, num_classes - 1) < 1:
            raise ValueError(
                f"Expected in_features ≥ 1, num_classes ≥ 2 and components ≥ 1, received "
                f"{in_features}, {num_classes} and {components}. A binary task has two classes."
            )
        super().__init__(in_features, num_classes, ignore_index)
        self.components, self.config, self.hosted, self.sync = components, config, hosted, sync
        self.width = min(in_features, config.max_features)
        self.mixture = ClassMixture(self.width, num_classes, components, config)
        self.calibration = Calibration(num_classes)
        # Real features are not independent even when whitened, so the density starts tempered.
        tempered = tempering(self.width) * (0.5 if hosted else 1)
        self.base_weight = (tempered if config.scaling else 1.0) * config.density
        self.log_weight = nn.Parameter(torch.zeros((), dtype=torch.float32), config.scaling)
        self.bias = nn.Parameter(torch.zeros(num_classes, dtype=torch.float32), config.scaling)
        self.projection = None
        if self.width < in_features:
            rows = torch.empty(self.width, in_features, dtype=torch.float32, device="cpu")
            nn.init.orthogonal_(rows, generator=torch.Generator().manual_seed(0))
            self.projection = nn.Parameter(rows.to(self.bias.device))
        self._replay: tuple[kernels.Mixture, Tensor] | None = None

    @classmethod
    def as_published(
        cls, in_features: int, num_classes: int, components: int = 3, ignore_index: int = -100
    ) -> "GMMNIGHead":
        """The paper's rule, for comparison: Bayes with uniform class priors, on raw features."""
        return cls(in_features, num_classes, components, ignore_index, config=PUBLISHED)

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, num_classes={self.num_classes}, "
            f"components={self.components}, ignore_index={self.ignore_index}"
        )

    def forward(self, features: Tensor, host_logits: Tensor | None = None) -> Tensor:
        """Logits, (N, C) or (B, C, *), whose softmax is the class probability."""
        self.check_features(features)
        if self.training or (torch.is_grad_enabled() and features.requires_grad):
            return self.scores(features, host_logits)[1]
        return to_logits(self.predict(features, host_logits).probs)

    def predict(self, features: Tensor, host_logits: Tensor | None = None) -> Prediction:
        """Labels and their uncertainty, in either mode, with no gradient."""
        self.check_features(features)
        self.require_fitted()
        with torch.no_grad():
            density = self.mixture.density(self.projection)
            host_logits = widen(self, features, host_logits)
            return Prediction(*kernels.predict(features, density, self.readout(), host_logits))

    def scores(self, features: Tensor, host_logits: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The class log-densities and the logits, both differentiable."""
        self.check_features(features)
        mixture, seen = self._statistics()
        density = kernels.class_log_density(project(features, self.projection), mixture)
        host_logits = widen(self, features, host_logits)
        if not self.training:
            self.require_fitted()
            probs = kernels.read_out(density, self.width, self.readout(), host_logits)[1]
            return density, to_logits(probs)
        weight, bias = self.learned()
        if host_logits is not None:
            # Prediction leaves a class with no data to the host, so the host must learn it alone:
            # nothing that we add may lift another class above it.
            ours = seen | ~seen.any()
            weight, bias = weight * ours, (bias - bias.where(ours, -math.inf).amax()) * ours
        shape = -1, *[1] * (density.ndim - 2)
        weight, bias = weight.view(shape), (bias + _NEVER * ~self.valid).view(shape)
        density = density.where(~density.isnan(), 0)
        damped = density if host_logits is None else density.detach().lerp(density, _DAMPING)
        logits = torch.addcmul(bias, weight, damped - density.detach().amax(1, keepdim=True))
        return density, logits if host_logits is None else logits + host_logits

    def log_density(self, x: Tensor) -> Tensor:
        """d, for features that are already projected."""
        return kernels.class_log_density(x, self._statistics()[0])

    def learned(self) -> tuple[Tensor, Tensor]:
        """w and b, (C,), as the optimiser left them."""
        return self.base_weight * (_GAIN * self.log_weight).exp(), _GAIN * self.bias

    def readout(self) -> kernels.Readout:
        """The step from densities to probabilities: as calibrated, or else as learned."""
        fitted, seen = self.calibration, self.mixture.seen & self.valid
        active = fitted.active > 0.5
        weight, bias = self.learned()
        typical, spread = fitted.novelty_range(self.width)
        ceiling = torch.full_like(spread, 0.999 * (self.config.doubt and self.config.density))
        return kernels.Readout(
            seen=seen,
            borrowed=self.valid & ~seen,
            weight=fitted.weight.where(active, weight),
            host_weight=fitted.host_weight.where(active, 1.0),
            bias=fitted.bias.where(active, bias),
            gate=torch.stack([ceiling, 2 / spread, typical + 4 * spread]),
        )

    def loss(
        self,
        features: Tensor,
        labels: Tensor,
        *,
        weight: Tensor | None = None,
        groups: Tensor | None = None,
    ) -> Tensor:
        """0.1 × generative + 0.9 × (Lovász + focal). In train mode it also updates.

        Args:
            weight: Class weights for the discriminative part, (C,).
            groups: The scan of each point.
        """
        labels, groups = self.check_batch(features, labels, groups, wait=False)
        stratum = strata(features, labels, self.num_classes, self.ignore_index)
        usable = stratum.view_as(labels)
        loss = self.objective(*self.scores(features), usable, usable, weight)
        if self.training:
            self.absorb(features, stratum, groups)
        return loss

    def objective(
        self, density: Tensor, logits: Tensor, coarse: Tensor, fine: Tensor, weight: Tensor | None
    ) -> Tensor:
        """The loss of densities and logits, each with labels at its resolution; C is ignored."""
        share, ignore = self.config.generative_weight, self.num_classes
        generative = generative_loss(density, coarse, self.width, ignore_index=ignore)
        discriminative = discriminative_loss(
            logits, fine, gamma=self.config.focal_gamma, ignore_index=ignore, weight=weight
        )
        return share * generative + (1 - share) * discriminative

    def update(self, features: Tensor, labels: Tensor, groups: Tensor | None = None) -> None:
        """One streaming Sinkhorn-EM and conjugate step. It ends any calibration."""
        labels, groups = self.check_batch(features, labels, groups, wait=False)
        self.absorb(
            features, strata(features, labels, self.num_classes, self.ignore_index), groups
        )

    def absorb(self, features: Tensor, stratum: Tensor, groups: Tensor | None) -> None:
        """`update`, from checked labels that are flat and C for the points to pass over."""
        if not torch.compiler.is_compiling() and in_backward():
            return  # a checkpointed loss, replayed
        with torch.no_grad(), full_precision(features):
            counts = tally(
                features, stratum, groups, self.num_classes, self.config.scan_correlation
            )
            x, weights = by_class(features.detach(), stratum, counts[0], self.config.update_points)
            x = x if self.projection is None else x.float() @ self.projection.T
            shares, home = self.mixture.assign(x.float(), weights), self.mixture.count.device
            batch = Moments.of(x.to(home), shares.to(home), full=True)
            totals = counts.to(home).double()
            if distributed.placement(self.sync)[1] > 1:
                batch, totals = distributed.pool(batch, totals)
            self.mixture.absorb(batch, totals)
            self.calibration.active.mul_((totals[0].sum() == 0).to(features.device))

    def fit(
        self, features: Tensor | Iterable[Any], labels: Tensor | None = None, groups: Any = None
    ) -> "GMMNIGHead":
        """Fit the statistics afresh and calibrate, in one pass and in constant memory.

        Takes tensors, or an iterable of (features, labels) or (features, labels, groups).
        """
        sample = self.new_sample(host=False).read(features, labels, groups, self.check_batch)
        points = sample.finish()
        self.install(fitting.fit(points, sample.tally, self.components, self.config, self.valid))
        if self.config.scaling and self.config.density:
            # Training resumes from here, and the head stays near calibrated when it does.
            weight = self.mixture.average(self.calibration.weight) / self.base_weight
            with torch.no_grad():
                self.log_weight.fill_(math.log(weight) / _GAIN)
                self.bias.copy_(self.calibration.bias / _GAIN)
        return self

    def calibrate(
        self, features: Tensor | Iterable[Any], labels: Tensor | None = None, groups: Any = None
    ) -> "GMMNIGHead":
        """Refit the calibration alone, on data that the head and its backbone have not seen."""
        self.require_fitted()
        sample = self.new_sample(host=False).read(features, labels, groups, self.check_batch)
        self.install(self.calibrated(sample.finish()))
        return self

    def new_sample(self, host: bool) -> Sample:
        self.report_stray_labels()
        return Sample(
            self.in_features,
            self.num_classes,
            self.ignore_index,
            host=host,
            correlation=self.config.scan_correlation,
            sync=self.sync,
        )

    def calibrated(self, points: Points, learned: fitting.Learned = None) -> fitting.Fit:
        """The statistics as they are, with a calibration on held-out points."""
        if not self.added:  # an added class's count says nothing of how common it is
            points = fitting.as_usual(points, self.mixture)
        fit = fitting.recalibrate(points, self.mixture, self.projection, self.valid, learned)
        if self.added:
            keep_odds(self, fit.calibration, points.labels)
        return fit

    @torch.no_grad()
    def install(self, fit: fitting.Fit) -> None:
        """Take over a finished fit. Nothing changes before this, so a refusal loses nothing."""
        self.mixture.load_state_dict(fit.mixture.state_dict())
        self.calibration.load_state_dict(fit.calibration.state_dict())
        if self.projection is not None and fit.projection is not None:
            self.projection.copy_(fit.projection)
        if distributed.placement(self.sync)[1] > 1:
            distributed.adopt_first(self)
        self.require_fitted()

    def _statistics(self) -> tuple[kernels.Mixture, Tensor]:
        """The predictive, and the classes that have data, as this forward pass found them."""
        density, seen = self.mixture.density(), self.mixture.seen
        if not self.training:
            return density, seen
        if torch.compiler.is_compiling():
            return density, kernels.snapshot(seen)
        # Activation checkpointing runs this again during backward, after the update.
        if self._replay is None or not in_backward():
            center, matrix, *parts = (t.clone() for t in (*density[:2], *density.components))
            components = kernels.Components(*parts)
            self._replay = kernels.Mixture(center, matrix, components, self.num_classes), seen
        return self._replay


def in_backward() -> bool:
    """Whether activation checkpointing is replaying a forward pass."""
    return torch._C._current_graph_task_id() != -1


def to_logits(probs: Tensor) -> Tensor:
    """log p, kept finite."""
    if not probs.requires_grad:
        return probs.log().clamp_min_(_NEVER)
    return probs.clamp_min(1e-37).log().masked_fill_(probs == 0, _NEVER)
