"""Conjugate Normal-Inverse-Wishart posteriors over each component's mean and full covariance."""

import torch
from torch import Tensor

from .moments import Moments
from .multivariate_t import LowRankStudentT, truncate
from .precision import FixedPrecision

__all__ = ["LowRankStudentT", "NIWPosterior", "truncate"]


class NIWPosterior(FixedPrecision):
    """Exact NIW posteriors for M components and D features.

    From a weighted count n, mean x̄ and scatter matrix S, with δ = x̄ − μ₀:

        κ = κ₀ + n    μ = μ₀ + n·δ/κ    ν = ν₀ + n    Ψ = Ψ₀ + S + κ₀·n·δδᵀ/κ

    Each feature's marginal is the NIG posterior with α = (ν − D + 1)/2 and β = diag(Ψ)/2, and
    the default prior is that of ``NIGPosterior``.

    Arguments:
        components: M.
        features: D.
        mean: μ₀, broadcast to (M, D).
        kappa: κ₀, broadcast to (M,).
        df: ν₀ > D − 1, broadcast to (M,). D + 1 by default.
        scale: Ψ₀, broadcast to (M, D, D). A number or a vector gives its diagonal.
        saturation: If given, s: what the data adds to ν and Ψ is scaled by s/(s + n), so that
            the tails stay heavy while κ goes on growing.

    Example:
        >>> posterior = NIWPosterior(1, 2)
        >>> posterior.update(torch.tensor([[1.0, 1.0], [5.0, 2.0]]), torch.ones(2, 1))
        >>> posterior.mean.tolist(), posterior.df.item()
        ([[2.0, 1.0]], 5.0)
    """

    prior_mean: Tensor
    prior_kappa: Tensor
    prior_df: Tensor
    prior_scale: Tensor
    count: Tensor
    average: Tensor
    scatter: Tensor

    def __init__(
        self,
        components: int,
        features: int,
        mean: Tensor | float = 0.0,
        kappa: Tensor | float = 1.0,
        df: Tensor | float | None = None,
        scale: Tensor | float = 2.0,
        *,
        saturation: float | None = None,
    ) -> None:
        super().__init__()
        self.saturation = saturation
        psi = torch.as_tensor(scale, dtype=torch.float64)
        for name, value, axes in [
            ("prior_mean", mean, 1),
            ("prior_kappa", kappa, 0),
            ("prior_df", features + 1.0 if df is None else df, 0),
            ("prior_scale", psi if psi.ndim > 1 else psi.expand(features).diag(), 2),
            ("count", 0.0, 0),
            ("average", 0.0, 1),
            ("scatter", 0.0, 2),
        ]:
            tensor = torch.as_tensor(value, dtype=torch.float64).detach()
            self.register_buffer(name, tensor.expand(components, *[features] * axes).clone())
        if not ((self.prior_kappa > 0) & (self.prior_df > features - 1)).all():
            raise ValueError(
                f"Expected a prior with kappa > 0 and df > {features - 1}, "
                f"received {kappa} and {df}."
            )
        if torch.linalg.cholesky_ex(self.prior_scale).info.any():
            raise ValueError(
                "Expected a positive-definite prior scale, received one with the eigenvalue "
                f"{torch.linalg.eigvalsh(self.prior_scale).min():.3g}. Add to its diagonal."
            )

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
        return self._with_prior().mean

    @property
    def df(self) -> Tensor:
        """ν, (M,)."""
        return self.prior_df + self._discount() * self.count

    @property
    def scale(self) -> Tensor:
        """Ψ, (M, D, D)."""
        return self.prior_scale + self._with_prior().scale_(self._discount()).scatter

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
        self.assume(self.moments.merge(Moments.of(x, responsibilities, full=True)))

    def merge(self, other: "NIWPosterior") -> None:
        """Add the data that another posterior has seen. Its prior plays no part."""
        self.assume(self.moments.merge(other.moments))

    def assume(self, moments: Moments) -> None:
        """Replace the data by the given summary, with full scatters."""
        for buffer, value in zip(self.moments, moments, strict=True):
            buffer.copy_(value)

    def predictive(self, rank: int | None = None) -> LowRankStudentT:
        """The Student-t with ν′ = ν − D + 1, location μ and scale matrix Ψ(κ + 1)/(κν′).

        With a ``rank`` R, that matrix is truncated to a diagonal plus rank R. Keep the result
        to score many batches for the price of one factorisation.
        """
        df = self.df - (self.average.shape[1] - 1)
        factor = (1 + 1 / self.kappa) / df
        return LowRankStudentT.of(self.mean, self.scale * factor.view(-1, 1, 1), df, rank)

    def log_prob(self, x: Tensor, rank: int | None = None) -> Tensor:
        """Predictive log-density, a multivariate Student-t: (N, D) to (N, M)."""
        self._check_width(x)
        return self.predictive(rank).log_prob(x)

    def _with_prior(self) -> Moments:
        """The data pooled with κ₀ points at μ₀, whose mean is μ and whose scatter is Ψ − Ψ₀."""
        nothing = torch.zeros_like(self.scatter)
        return Moments(self.prior_kappa, self.prior_mean, nothing).merge(self.moments)

    def _discount(self) -> Tensor:
        if self.saturation is None:
            return torch.ones_like(self.count)
        return self.saturation / (self.saturation + self.count).clamp_min(1e-300)

    def _check_width(self, x: Tensor) -> None:
        if x.shape[1:] != self.average.shape[1:]:
            raise ValueError(
                f"Expected points of shape (N, {self.average.shape[1]}), received "
                f"{tuple(x.shape)}. Put one point in each row."
            )
