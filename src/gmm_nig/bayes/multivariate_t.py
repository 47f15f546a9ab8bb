"""The multivariate Student-t whose scale matrix is a diagonal plus a low rank."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from .student_t import log_normaliser

# Values held at once for a run of points: few enough to stay in a CPU's cache.
_CPU_TILE, _DEVICE_TILE = 2**18, 2**24


def truncate(scale: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    """Approximate Σ, (M, D, D), by diag(d) + UUᵀ, with d > 0, (M, D), and U, (M, D, R).

    U is the probabilistic PCA of the correlation matrix, so the features' units do not matter,
    and d makes up the diagonal of Σ exactly. R = 0 gives that diagonal, and R ≥ D gives Σ.
    """
    if rank < 0:
        raise ValueError(f"Expected rank ≥ 0, received {rank}. Use 0 for a diagonal scale.")
    spread = scale.diagonal(dim1=-2, dim2=-1).sqrt().unsqueeze(-1)
    values, vectors = torch.linalg.eigh(scale / spread / spread.mT)
    values = values.clamp_min(values[..., -1:] * torch.finfo(scale.dtype).eps)
    cut = max(scale.shape[-1] - rank, 0)
    noise = values[..., : max(cut, 1)].mean(-1, keepdim=True)
    rest = torch.cat([values[..., :cut], noise.expand_as(values[..., cut:])], -1)
    axes = spread * vectors
    factor = axes * (values - rest).clamp_min(0).sqrt().unsqueeze(-2)
    return (axes.square() * rest.unsqueeze(-2)).sum(-1), factor[..., cut:]


class LowRankStudentT(NamedTuple):
    """M densities, factorised once so that each point costs M·D·(R + 2) products.

        log p = offset − (ν + D)/2 · log(1 + (x − μ)ᵀ(diag(precision) − WᵀW)(x − μ) / ν)

    Attributes:
        mean: μ, (M, D).
        precision: 1/d, (M, D).
        correction: W of the Woodbury identity, (M, R, D).
        df: ν, (M,).
        offset: The log-density at μ, (M,).
    """

    mean: Tensor
    precision: Tensor
    correction: Tensor
    df: Tensor
    offset: Tensor

    @classmethod
    @torch.no_grad()
    def of(
        cls, mean: Tensor, scale: Tensor, df: Tensor, rank: int | None = None
    ) -> "LowRankStudentT":
        """From μ (M, D), Σ (M, D, D) and ν (M,), with Σ truncated to ``rank`` if one is given."""
        features, df = mean.shape[1], df.double()
        diagonal, factor = truncate(scale.double(), features if rank is None else rank)
        scaled = factor.mT / diagonal.unsqueeze(1)
        root = torch.linalg.cholesky(scaled @ factor + torch.eye(factor.shape[2]).to(factor))
        correction = torch.linalg.solve_triangular(root, scaled, upper=False)
        half_logdet = diagonal.log().sum(1) / 2 + root.diagonal(dim1=1, dim2=2).log().sum(1)
        # Γ((ν + D)/2) / Γ(ν/2) as D univariate ratios, which do not cancel at large ν.
        steps, nu = torch.arange(features).to(df), df.unsqueeze(1)
        normaliser = (log_normaliser(nu + steps) + (steps / nu).log1p() / 2).sum(1)
        return cls(mean.double(), 1 / diagonal, correction, df, normaliser - half_logdet)

    def log_prob(self, x: Tensor, dtype: torch.dtype = torch.float64) -> Tensor:
        """Log-densities, (N, D) to (N, M), in at least float32 and differentiable in x.

        Arguments:
            dtype: That of the matrix products, which subtract large terms. float32 is faster,
                and is enough for whitened features.
        """
        result = torch.promote_types(x.dtype, torch.float32)
        origin = self.mean.mean(0).to(dtype)
        mean = self.mean - origin
        correction = self.correction.transpose(0, 1)
        terms = (
            self.precision,
            self.precision * mean,
            (self.precision * mean.square()).sum(1),
            correction.flatten(0, 1),
            (correction * mean).sum(2).flatten(),
        )
        with torch.autocast(x.device.type, enabled=False):
            centred = x.to(dtype) - origin.to(x.device)
            distance = _Distance.apply(centred, *(term.to(centred) for term in terms))
        df, offset = self.df.to(distance), self.offset.to(distance)
        return (offset - (df + x.shape[1]) / 2 * (distance / df).log1p()).to(result)


class _Distance(torch.autograd.Function):
    """Squared Mahalanobis distances. Backward recomputes the projections rather than keep them."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, *terms: Tensor) -> Tensor:
        ctx.save_for_backward(x, *terms)
        precision, linear, constant, weight, shift = terms
        distance = torch.addmm(constant, x.square(), precision.T).addmm_(x, linear.T, alpha=-2)
        for run in _runs(x, weight):
            projected = torch.addmm(shift, x[run], weight.T, beta=-1)
            distance[run] -= projected.square_().unflatten(1, (-1, len(constant))).sum(1)
        return distance.clamp_min_(0)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, precision, linear, constant, weight, shift = ctx.saved_tensors
        with torch.autocast(x.device.type, enabled=False):
            half = (x * (grad @ precision)).addmm_(grad, linear, alpha=-1)
            for run in _runs(x, weight):
                projected = torch.addmm(shift, x[run], weight.T, beta=-1)
                projected.unflatten(1, (-1, len(constant))).mul_(grad[run].unsqueeze(1))
                half[run].addmm_(projected, weight, alpha=-1)
        return 2 * half, None, None, None, None, None


def _runs(x: Tensor, weight: Tensor) -> list[slice]:
    if not len(weight):
        return []
    step = max((_CPU_TILE if x.is_cpu else _DEVICE_TILE) // len(weight), 1)
    return [slice(start, start + step) for start in range(0, len(x), step)]
