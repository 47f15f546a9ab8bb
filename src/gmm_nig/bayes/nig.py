"""Conjugate Normal-Inverse-Gamma posteriors over each component's means and variances."""

import torch
from torch import Tensor

from .. import kernels
from ..support.precision import TINY
from .conjugate import ConjugatePosterior
from .student_t import student_t_components


class NIGPosterior(ConjugatePosterior):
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

    prior_alpha: Tensor
    prior_beta: Tensor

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
        priors = {"prior_alpha": (alpha, 0), "prior_beta": (beta, 1)}
        super().__init__(components, features, mean, kappa, saturation, False, **priors)
        self._check_above(0, alpha=alpha, beta=beta)

    @property
    def alpha(self) -> Tensor:
        """α, (M,)."""
        return self.prior_alpha + self._gained().count / 2

    @property
    def beta(self) -> Tensor:
        """β, (M, D)."""
        return self.prior_beta + self._gained().scatter / 2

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
        origin = (self.count @ exact.mean / self.count.sum().clamp_min(TINY)).to(dtype)
        centred = exact._replace(mean=exact.mean - origin)
        components = kernels.Components(*(part.to(dtype).to(x.device) for part in centred))
        return kernels.log_density(x - origin.to(x.device), components)
