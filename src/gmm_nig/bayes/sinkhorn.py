"""Balanced assignment of one class's points to its components."""

import torch
from torch import Tensor, nn

from .moments import Moments


class SinkhornEM(nn.Module):
    """EM whose E-step is an entropy-regularised transport plan, so that no component starves.

        r[n, k] = u[n]·v[k]·exp(log_density[n, k] / ε),   Σ_k r = 1,   Σ_n r = N / K

    Args:
        epsilon: ε. At 1, components that are already balanced get ordinary EM responsibilities.
        iterations: Rounds of column and row scaling at each of up to four falling values of ε.

    Example:
        >>> SinkhornEM().assign(torch.tensor([[0.0, -50.0], [0.0, -90.0]])).round()
        tensor([[0., 1.],
                [1., 0.]])
    """

    def __init__(self, epsilon: float = 1.0, iterations: int = 10) -> None:
        super().__init__()
        if not (epsilon > 0 and iterations >= 1):
            raise ValueError(
                f"Expected epsilon > 0 and iterations >= 1, received {epsilon} and {iterations}. "
                "Leave them out for the defaults."
            )
        self.epsilon, self.iterations = epsilon, iterations

    @torch.no_grad()
    def assign(self, log_density: Tensor, weights: Tensor | None = None) -> Tensor:
        """The E-step, in the log domain.

        Args:
            log_density: Scores of N points under K components, (*, N, K). Each leading index,
                such as a class, is a problem of its own.
            weights: The points' masses, (*, N). Zero marks padding.

        Returns:
            Responsibilities, (*, N, K). Rows sum to 1 and weighted columns to about equal mass.
        """
        if log_density.ndim < 2:
            raise ValueError(f"Expected scores (N, K), received {tuple(log_density.shape)}.")
        dtype = torch.promote_types(log_density.dtype, torch.float32)
        # Points run along the last axis, where reductions are vectorised.
        scores = log_density.to(dtype).mT.nan_to_num(-1e30, 1e30, -1e30).contiguous()
        mass = torch.ones_like(scores[..., :1, :]) if weights is None else weights.unsqueeze(-2)
        mass = (mass / mass.sum(-1, keepdim=True).clamp_min(1e-30)).to(dtype)
        scores = scores - scores.amax(-2, keepdim=True)
        # Scaling moves a potential by about ε a round. Starting from a large ε crosses wide gaps.
        gap = -(scores.clamp_min(-1e6) * mass).sum(-1, keepdim=True).amin(-2, keepdim=True)
        start = (gap / self.epsilon).clamp_min(1)
        for power in 1, 2 / 3, 1 / 3, 0:
            epsilon = self.epsilon * start**power
            scaled = scores / epsilon
            potential = torch.zeros_like(scores[..., :1])
            for _ in range(self.iterations):
                share = (scaled + potential).softmax(-2) @ mass.mT
                potential = potential - (share * scores.shape[-2]).clamp_min(1e-8).log()
            scores = scores + potential * epsilon
        return (scores / self.epsilon).softmax(-2).mT

    def forward(
        self, x: Tensor, log_density: Tensor, weights: Tensor | None = None, *, full: bool = False
    ) -> Moments:
        """One EM step: assign points x, (*, N, D), and summarise each component's share.

        ``full`` asks for whole scatter matrices instead of their diagonals.
        """
        responsibilities = self.assign(log_density, weights)
        if weights is not None:
            responsibilities = responsibilities * weights.unsqueeze(-1)
        return Moments.of(x, responsibilities.to(x.device), full=full)

    step = forward
