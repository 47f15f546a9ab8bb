"""What the NIG and NIW posteriors share: the data's moments, and the posterior of the mean."""

import torch
from torch import Tensor

from ..support.internals import FixedPrecision
from ..support.precision import TINY
from .moments import Moments


class ConjugatePosterior(FixedPrecision):
    """Posteriors of M Gaussians, from a weighted count n, mean x̄ and scatter S of each.

        κ = κ₀ + n        μ = μ₀ + n·(x̄ − μ₀)/κ

    Args:
        full: Whether S is a matrix, or only its diagonal.
        priors: Further hyperparameters, each with its number of feature axes.
    """

    prior_mean: Tensor
    prior_kappa: Tensor
    count: Tensor
    average: Tensor
    scatter: Tensor

    def __init__(
        self,
        components: int,
        features: int,
        mean: Tensor | float,
        kappa: Tensor | float,
        saturation: float | None,
        full: bool,
        **priors: tuple[Tensor | float, int],
    ) -> None:
        super().__init__()
        self.saturation, self.full = saturation, full
        buffers = {"prior_mean": (mean, 1), "prior_kappa": (kappa, 0), **priors}
        buffers |= {"count": (0.0, 0), "average": (0.0, 1), "scatter": (0.0, 1 + full)}
        for name, (value, axes) in buffers.items():
            tensor = torch.as_tensor(value, dtype=torch.float64).detach()
            self.register_buffer(name, tensor.expand(components, *[features] * axes).clone())
        self._check_above(0, kappa=kappa)

    @property
    def moments(self) -> Moments:
        """(n, x̄, S) of all the data so far."""
        return Moments(self.count, self.average, self.scatter)

    @property
    def kappa(self) -> Tensor:
        """κ, (M,)."""
        return self.prior_kappa + self.count

    @property
    def mean(self) -> Tensor:
        """μ, (M, D)."""
        return self.prior_mean.lerp(self.average, (self.count / self.kappa).unsqueeze(1))

    @torch.no_grad()
    def update(self, x: Tensor, responsibilities: Tensor) -> None:
        """Add points x, (N, D), with non-negative weights (N, M). Non-finite rows are left out."""
        self._check_width(x)
        expected = len(x), len(self.count)
        if responsibilities.shape != expected or (responsibilities < 0).any():
            raise ValueError(
                f"Expected responsibilities ≥ 0 of shape {expected}, received shape "
                f"{tuple(responsibilities.shape)} with {int((responsibilities < 0).sum())} "
                "negative. Pass one probability, not its logarithm, per point and component."
            )
        keep = x.isfinite().all(1) & responsibilities.isfinite().all(1)
        x, responsibilities = (part[keep].to(self.count.device) for part in (x, responsibilities))
        self.moments.merge_(Moments.of(x, responsibilities, full=self.full))

    def merge(self, other: "ConjugatePosterior") -> None:
        """Add the data of another posterior. Its prior plays no part."""
        self.moments.copy_(self.moments.merge(other.moments))

    def _gained(self) -> Moments:
        """What the data adds to the variance's posterior: n, and S + κ₀·n·δδᵀ/κ, δ = x̄ − μ₀."""
        prior = Moments(self.prior_kappa, self.prior_mean, torch.zeros_like(self.scatter))
        gained = prior.merge(self.moments)._replace(count=self.count.clone())
        if self.saturation is None:
            return gained
        return gained.scale_(self.saturation / (self.saturation + self.count).clamp_min(TINY))

    def _check_width(self, x: Tensor) -> None:
        if x.shape[1:] != self.average.shape[1:]:
            raise ValueError(
                f"Expected points of shape (N, {self.average.shape[1]}), received "
                f"{tuple(x.shape)}. Put one point in each row."
            )

    @staticmethod
    def _check_above(bound: int, **values: Tensor | float) -> None:
        for name, value in values.items():
            if not (torch.as_tensor(value, dtype=torch.float64, device="cpu") > bound).all():
                raise ValueError(f"Expected a prior with {name} > {bound}, received {value}.")
