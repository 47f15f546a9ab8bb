"""Learning the base evidence's weights as training goes, with no optimiser and no gradient."""

import torch
from torch import Tensor

from ..readout import Terms
from ..readout.neighbourhoods import SCALES
from ..support.collectives import Ranks
from ..support.internals import FixedPrecision

__all__ = ["OnlineWeights"]

_MEMORY = 0.9  # the share of the curvature that survives a step
_PULL = 1e-2  # towards the model's own logits
_LONGEST = 0.25  # step, since Newton's overshoots where a softmax is saturated
_TERMS = 2 + SCALES


class OnlineWeights(FixedPrecision):
    """Online Newton steps on the log loss of a·h + w·(d − max d) + Σ c·context, and of τ·h.

    Training data shows which terms help, but not how sharp to be, since the model overfits it. So
    the weights are divided by τ, the sharpening that the same data asks of h alone.

    Attributes:
        values: a, w and c, then τ, (3 + S,).
    """

    values: Tensor
    curvature: Tensor
    start: Tensor

    def __init__(self) -> None:
        super().__init__()
        start = torch.tensor([1.0, *[0] * (_TERMS - 1), 1], dtype=torch.float32)
        self.register_buffer("start", start, persistent=False)
        self.register_buffer("values", start.clone())
        self.register_buffer("curvature", start.diag() * 0)

    def forward(
        self, terms: Terms, labels: Tensor, valid: Tensor, used: Tensor, ranks: Ranks
    ) -> Tensor:
        """Take a step, and return a, w and c.

        Args:
            labels: C for a point to pass over, (N,).
            valid, used: The classes to predict, (C,), and the terms that count, (2 + S,).
        """
        assert terms.model is not None and terms.context is not None
        x = torch.cat([terms.model[:, None], terms.density[:, None], terms.context], 1)
        x = x.clamp_min(-100) * valid * used[:, None]
        mass = ((labels < len(valid)) & terms.real).float()
        own = labels.clamp_max(len(valid) - 1)[:, None, None].expand(-1, _TERMS, 1)
        slopes, curvatures = [], []
        for part, values in (x, self.values[:-1]), (x[:, :1], self.values[-1:]):
            probs = (values @ part).where(valid, -torch.inf).softmax(1).unsqueeze(1)
            centred = part - (part * probs).sum(2, keepdim=True)
            slopes.append(-mass @ centred.gather(2, own[:, : len(values)])[..., 0])
            curvatures.append(
                torch.einsum("nsc,ntc->st", centred * probs * mass[:, None, None], centred)
            )
        slope, curvature, count = ranks.total(
            torch.cat(slopes), torch.block_diag(*curvatures), mass.sum()
        )
        weight, count = count.clamp_max(1), count.clamp_min(1)
        pull = _PULL * torch.eye(len(slope), dtype=slope.dtype, device=slope.device)
        self.curvature.lerp_(_MEMORY * self.curvature + curvature / count + pull, weight)
        slope = slope / count + _PULL * (self.values - self.start)
        step = torch.linalg.solve_ex(self.curvature + pull, slope).result.nan_to_num(0, 0, 0)
        self.values.sub_(step * weight * (_LONGEST / step.norm().clamp_min(_LONGEST)))
        self.values[:2].clamp_min_(0)
        return self.values[:-1] / self.values[-1].clamp_min(1)
