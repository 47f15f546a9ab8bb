"""Conjugate Normal-Inverse-Gamma posteriors over each component's means and variances."""

import torch
from torch import Tensor

from . import kernels
from .moments import Moments
from .precision import FixedPrecision
from .student_t import student_t_components

__all__ = ["NIGPosterior"]


class NIGPosterior(FixedPrecision):
    """Independent NIG posteriors for M components and D features.

    From a weighted count n, mean x̄ and sum of squared deviations S:

        κ = κ₀ + n    μ = (κ₀μ₀ + n·x̄)/κ    α = α₀ + n/2    β = β₀ + S/2 + κ₀·n·(x̄ − μ₀)²/(2κ)

    Args:
        components: M.
        features: D.
        mean: μ₀, broadcast to (M, D).
        kappa: κ₀, broadcast to (M,).
        alpha: α₀, broadcast to (M,).
        beta: β₀, broadcast to (M, D).
        saturation: If given, s: what the data adds to α and β is scaled by s/(s + n), so that
            the tails stay heavy (ν < 2α₀ + s) while κ goes on growing.

    Example:
        >>> posterior = NIGPosterior(1, 1)
        >>> posterior.update(torch.tensor([[1.0], [5.0]]), torch.ones(2, 1))
        >>> posterior.mean.item(), posterior.alpha.item()
        (2.0, 2.0)
    """

    prior_mean: Tensor
    prior_kappa: Tensor
    prior_alpha: Tensor
    prior_beta: Tensor
    count: Tensor
    average: Tensor
    scatter: Tensor

    def __init__(
        self,
        components: int,
        features: int,
        mean: Tensor | float = 0.0,
        kappa: Tensor | float = 1.0,
        alpha: Tensor | float = 1.0,
        beta: Tensor | float = 1.0,
        *,
        saturation: float | None = None,
    ) -> None:
        super().__init__()
        self.saturation = saturation
        vector, matrix = (components,), (components, features)
        for name, value, shape in [
            ("prior_mean", mean, matrix),
            ("prior_kappa", kappa, vector),
            ("prior_alpha", alpha, vector),
            ("prior_beta", beta, matrix),
            ("count", 0.0, vector),
            ("average", 0.0, matrix),
            ("scatter", 0.0, matrix),
        ]:
            tensor = torch.as_tensor(value, dtype=torch.float64).detach()
            self.register_buffer(name, tensor.expand(shape).clone())
        for name, value in ("kappa", kappa), ("alpha", alpha), ("beta", beta):
            if not (torch.as_tensor(value, dtype=torch.float64, device="cpu") > 0).all():
                raise ValueError(f"Expected a prior with {name} > 0, received {value}.")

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
        share = (self.count / self.kappa).unsqueeze(1)
        return self.prior_mean + share * (self.average - self.prior_mean)

    @property
    def alpha(self) -> Tensor:
        """α, (M,)."""
        return self.prior_alpha + self._discount() * self.count / 2

    @property
    def beta(self) -> Tensor:
        """β, (M, D)."""
        pull = (self.prior_kappa * self.count / self.kappa).unsqueeze(1)
        squares = self.scatter + pull * (self.average - self.prior_mean).square()
        return self.prior_beta + self._discount().unsqueeze(1) * squares / 2

    @torch.no_grad()
    def update(self, x: Tensor, responsibilities: Tensor) -> None:
        """Add points x, (N, D), with non-negative weights (N, M). Non-finite rows are left out."""
        self._check_width(x)
        if responsibilities.shape != (len(x), len(self.count)):
            raise ValueError(
                f"Expected responsibilities of shape {(len(x), len(self.count))}, received "
                f"{tuple(responsibilities.shape)}. Pass one weight per point and component."
            )
        if (responsibilities < 0).any():
            raise ValueError(
                f"Expected responsibilities >= 0, received {responsibilities.min().item()}. "
                "Pass probabilities, not their logarithms."
            )
        finite = x.isfinite().all(1) & responsibilities.isfinite().all(1)
        device = self.count.device
        batch = Moments.of(x[finite].to(device), responsibilities[finite].to(device), full=False)
        self.assume(self.moments.merge(batch))

    def merge(self, other: "NIGPosterior") -> None:
        """Add the data that another posterior has seen. Its prior plays no part."""
        self.assume(self.moments.merge(other.moments))

    def assume(self, moments: Moments) -> None:
        """Replace the data by the given summary, with diagonal scatters."""
        for buffer, value in zip(self.moments, moments, strict=True):
            buffer.copy_(value)

    def predictive(self) -> kernels.Components:
        """The Student-t with ν = 2α, location μ and scale² = β(κ + 1)/(ακ), in float64."""
        alpha, kappa = self.alpha, self.kappa
        scale = (self.beta * ((kappa + 1) / (alpha * kappa)).unsqueeze(1)).sqrt()
        return student_t_components(2 * alpha, self.mean, scale)

    def log_prob(self, x: Tensor) -> Tensor:
        """Predictive log-density, a product of D univariate Student-t: (N, D) to (N, M)."""
        self._check_width(x)
        dtype = torch.promote_types(x.dtype, torch.float32)
        exact = self.predictive()
        # Subtract before rounding: float32 cannot place a mean of 1e3 within a spread of 1e-2.
        origin = (self.count @ exact.mean / self.count.sum().clamp_min(1e-300)).to(dtype)
        centred = exact._replace(mean=exact.mean - origin)
        components = kernels.Components(*(part.to(dtype).to(x.device) for part in centred))
        return kernels.log_density(x - origin.to(x.device), components)

    def _discount(self) -> Tensor:
        if self.saturation is None:
            return torch.ones_like(self.count)
        return self.saturation / (self.saturation + self.count).clamp_min(1e-300)

    def _check_width(self, x: Tensor) -> None:
        if x.ndim != 2 or x.shape[1] != self.average.shape[1]:
            raise ValueError(
                f"Expected points of shape (N, {self.average.shape[1]}), received "
                f"{tuple(x.shape)}. Put one point in each row."
            )
