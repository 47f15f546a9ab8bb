"""Why a point is uncertain: classes overlap there, or the head knows too little."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import kernels
from .growth import widen
from .hosts.sources import Source, estimator_of, look
from .mixture import ClassMixture
from .points import project
from .precision import full_precision

__all__ = ["Decomposition", "decompose"]

_RIVALS = 4  # the most probable classes, whose parameters are taken as uncertain
_TERMS = 1 << 20


class Decomposition(NamedTuple):
    """Two non-negative parts of `Prediction.entropy`, in nats, (N,) or (B, *).

    Attributes:
        aleatoric: What would remain if the classes' densities were known.
        epistemic: What more data, or data like this point's, could remove.
    """

    aleatoric: Tensor
    epistemic: Tensor


@torch.no_grad()
def decompose(source: Source, /, *args: Any, **kwargs: Any) -> Decomposition:
    """Split the entropy, in closed form, into H(y | x, θ) and the information I(y; θ | x).

    θ is weighted by p(x | θ), since the head normalises averaged densities. With k_c what x would
    teach about class c, KL(θ_c | x ‖ θ_c), w_c its weight, q the probabilities before any doubt
    and g the doubt, the estimate from pairwise overlaps is

        aleatoric = (1 − g)·Σ_c q_c·log(1 + Σ_{j≠c} o_c·o_j·q_j / q_c),   o = exp(−w²·k / 2)

    which lies between 0 and H(q) ≤ H(p), and is right to first order in k. The rest is epistemic,
    and so is all that doubt about a far point or an unfamiliar scan adds.

    Args:
        source: A fitted head, or the handle of `wrap` or `replace_classifier`.
        args, kwargs: Those of its `predict`. With none, the model's latest forward pass.
    """
    estimator = estimator_of(source)
    seen, head = look(source, *args, **kwargs), estimator.head
    out, readout = estimator.pointwise(seen.features, seen.host_logits), head.readout()
    host = widen(head, seen.features, seen.host_logits) if head.hosted else None
    sure = readout._replace(gate=readout.gate * readout.gate.new_tensor([0, 1, 1]))
    q = kernels.predict(seen.features, head.mixture.density(head.projection), sure, host)[1]
    temperature = torch.ones((), device=q.device)
    if estimator.softens(seen.features):
        temperature = estimator.drift.temperature(out, head.calibration)
        out = estimator.drift.soften(out, head.calibration)
    temperature = temperature.view(-1, *[1] * (q.ndim - 2)).expand_as(out.novelty)
    ceiling, slope, threshold = readout.gate
    doubt = (ceiling * torch.sigmoid(slope * (out.novelty - threshold))).flatten()
    uniform = (readout.seen if host is None else head.valid).double()
    weight = (readout.weight * readout.seen).square()

    x, q = (t.movedim(1, -1).flatten(0, -2) for t in (project(seen.features, head.projection), q))
    share = torch.zeros_like(doubt)
    size = max(1, _TERMS // (_RIVALS * head.components * head.width))
    columns = (t.split(size) for t in (share, x, q, doubt, temperature.flatten()))
    for target, x, q, g, t in zip(*columns, strict=True):
        rivals = q.topk(min(_RIVALS, q.shape[1])).indices
        gain = weight[rivals] * _information(head.mixture, x, rivals)
        overlap = torch.ones_like(q).scatter(1, rivals, (-gain / 2).exp().to(q)).double()
        q, g = q.double(), g.double().unsqueeze(1)
        p = ((1 - g) * q + g * uniform / uniform.sum()) ** (1 / t.double().unsqueeze(1))
        # In float64 the ratio's rounding cannot lift it above 1 in float32.
        ratio = (1 - g[:, 0]) * _equivocation(q, overlap) / _equivocation(p, torch.ones_like(p))
        target.copy_(ratio.float())
    # A point with no finite density is wholly unknown; one with no entropy has none to split.
    share = share.view_as(out.entropy).nan_to_num(0).where(out.novelty.isfinite(), 0)
    return Decomposition(share * out.entropy, (1 - share) * out.entropy)


def _equivocation(p: Tensor, overlap: Tensor) -> Tensor:
    """Σ_c p_c·log(1 + Σ_{j≠c} o_c·o_j·p_j / p_c), for (N, C); the entropy where all o are 1."""
    p = p / p.sum(1, keepdim=True)
    others = (p * overlap) @ (1 - torch.eye(p.shape[1], dtype=p.dtype, device=p.device))
    return (p * (overlap * others / p.clamp_min(1e-300)).log1p()).sum(1)


def _information(mixture: ClassMixture, x: Tensor, classes: Tensor) -> Tensor:
    """k of points, (N, D), for some classes of each, (N, R).

    For one component and dimension, with t² = κ(x − μ)² / (2β(κ + 1)), the NIG posterior moves by

        mean:      ½·log(1 + 1/κ) − 1/(2κ + 2) + (α + ½)/(κ + 1) · t²/(1 + t²)
        variance:  α·(eʸ − 1 − y) + about 1/(16α(α + ⅓)),    y = log((1 + 1/(2α)) / (1 + t²))

    Saturation keeps α low however much data comes, so only the share α / (α₀ + n/2) of the
    second line is ignorance. Components add up by their squared responsibilities.
    """
    posterior = mixture.posterior
    alpha, kappa = posterior.alpha, posterior.kappa
    open_share = alpha / (posterior.prior_alpha + posterior.count / 2)
    least = (kappa.reciprocal().log1p() - 1 / (kappa + 1)) / 2
    least = x.shape[1] * (least + open_share / (16 * alpha * (alpha + 1 / 3)))
    factors = least, (alpha + 0.5) / (kappa + 1), open_share * alpha, (0.5 / alpha).log1p()
    loc, scale, exponent, offset, least, pull, stretch, centre = (
        part.to(mixture.loc).unflatten(0, (mixture.num_classes, -1))[classes]
        for part in (*mixture.density().components, *factors)
    )
    with full_precision(x):
        z = (x.float() - mixture.center) @ mixture.matrix.T
    squares = loc.sub_(z[:, None, None]).mul_(scale).square_()
    tails = squares.log1p()
    responsibility = (offset - exponent * tails.sum(-1)).softmax(-1)
    y = tails.neg_().add_(centre.unsqueeze(-1))
    gain = least + pull * squares.div_(1 + squares).sum(-1) + stretch * y.expm1().sub_(y).sum(-1)
    return (responsibility.square() * gain).sum(-1)
