"""Conjugate Normal-Inverse-Wishart posteriors over each component's mean and full covariance."""

import torch
from torch import Tensor

from .conjugate import ConjugatePosterior
from .multivariate_t import LowRankStudentT


class NIWPosterior(ConjugatePosterior):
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

    prior_df: Tensor
    prior_scale: Tensor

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
        df = features + 1.0 if df is None else df
        psi = torch.as_tensor(scale, dtype=torch.float64)
        psi = psi if psi.ndim > 1 else psi.expand(features).diag()
        priors = {"prior_df": (df, 0), "prior_scale": (psi, 2)}
        super().__init__(components, features, mean, kappa, saturation, True, **priors)
        self._check_above(features - 1, df=df)
        if torch.linalg.cholesky_ex(self.prior_scale).info.any():
            raise ValueError(
                "Expected a positive-definite prior scale, received one with the eigenvalue "
                f"{torch.linalg.eigvalsh(self.prior_scale).min():.3g}. Add to its diagonal."
            )

    @property
    def df(self) -> Tensor:
        """ν, (M,)."""
        return self.prior_df + self._gained().count

    @property
    def scale(self) -> Tensor:
        """Ψ, (M, D, D)."""
        return self.prior_scale + self._gained().scatter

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
