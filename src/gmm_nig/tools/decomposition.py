"""Why a point is uncertain: classes overlap there, or the head knows too little."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..bayes.mixture import ClassMixture
from ..prediction import entropy
from ..readout.evidence import tempering
from .source import Source, head_of, observe

__all__ = ["Decomposition", "decompose"]

_RIVALS = 4  # the most probable classes, whose parameters are taken as uncertain
_TERMS = 1 << 19


class Decomposition(NamedTuple):
    """Two non-negative parts of `Prediction.entropy`, in nats, (N,) or (B, *).

    Attributes:
        aleatoric: What would remain if the classes' densities were known, and the point trusted.
        epistemic: What more data, or data like this point's, could remove.
    """

    aleatoric: Tensor
    epistemic: Tensor


@torch.no_grad()
def decompose(source: Source, /, *args: Any, **kwargs: Any) -> Decomposition:
    """Split H(p), the entropy of the prediction after the fade, in closed form.

    Of the evidence q, only the densities' parameters θ are taken as uncertain: not the logits, the
    neighbourhoods or the fitted weights. With k_c what x would teach about class c,
    KL(θ_c | x ‖ θ_c), and w_c the density's weight after the scan's gate, pairwise overlaps give

        H(y | x, θ) ≈ Σ_c q_c·log(1 + Σ_{j≠c} o_c·o_j·q_j / q_c),      o = exp(−w²·k / 2)
        aleatoric = trust·H(y | x, θ)·min(1, H(p) / H(q))

    The first lies between 0 and H(q), and is right to first order in k. The rest of H(p) is
    epistemic: the information I(y; θ | x), and at least the share 1 − trust that the fade took.

    Args:
        source: A fitted head, or the handle of `wrap` or `replace_classifier`.
        args, kwargs: Those of its `predict`. With none, the model's latest forward pass.
    """
    (features, host_logits, layout), device = observe(source, *args, **kwargs)
    head = head_of(source)
    out, logits = head.predict(features, host_logits, layout), head.logits(features, host_logits)
    mixture, evidence = head.mixture, head.readout.evidence
    reading = head.readout.read(mixture, features, logits, layout)
    gate = layout.spread(head.readout.trust.gate(reading.signs)).unsqueeze(1)
    base = evidence.alone if logits is None else evidence.base[1]
    # An added class's logit is itself made of its density.
    added = torch.arange(head.num_classes, device=head.device) >= head.linear.outputs
    inside = tempering(mixture.width) * added * (logits is not None)

    information, share = _information(mixture), torch.empty_like(out.entropy).flatten()
    size = max(1, _TERMS // max(_RIVALS * mixture.components * mixture.width, head.num_classes))
    columns = share, reading.terms.z, reading.log_q, gate, out.entropy.flatten()
    for target, z, log_q, s, total in zip(*(t.split(size) for t in columns), strict=True):
        rivals = log_q.topk(min(_RIVALS, head.num_classes)).indices
        weight = s * evidence.density_weight[rivals] + (1 - s) * base + inside[rivals]
        gain = (weight * mixture.present[rivals]).square() * information(z, rivals)
        q = log_q.double().softmax(1)
        overlap = torch.ones_like(q).scatter(1, rivals, (-gain / 2).exp().to(q))
        others = (q * overlap).sum(1, keepdim=True) - q * overlap
        known = (q * (overlap * others / q.clamp_min(1e-300)).log1p()).sum(1)
        target.copy_(known / entropy(q).maximum(total))
    share = share.view(layout.shape).nan_to_num(0).clamp(0, 1) * out.trust
    return Decomposition((share * out.entropy).to(device), ((1 - share) * out.entropy).to(device))


def _information(mixture: ClassMixture) -> Callable[[Tensor, Tensor], Tensor]:
    """The function that gives k of whitened points, (N, D), for some classes of each, (N, R).

    For one component and dimension, with t² = κ(z − μ)² / (2β(κ + 1)), the NIG posterior moves by

        mean:      ½·log(1 + 1/κ) − 1/(2κ + 2) + (α + ½)/(κ + 1) · t²/(1 + t²)
        variance:  α·(eʸ − 1 − y) + about 1/(16α(α + ⅓)),    y = log((1 + 1/(2α)) / (1 + t²))

    Saturation keeps α low however much data comes, so only the share α / (α₀ + n/2) of the
    second line is ignorance. Components add up by their squared responsibilities.
    """
    posterior = mixture.posterior
    alpha, kappa = posterior.alpha, posterior.kappa
    open_share = alpha / (posterior.prior_alpha + posterior.count / 2)
    least = (kappa.reciprocal().log1p() - 1 / (kappa + 1)) / 2
    least = mixture.width * (least + open_share / (16 * alpha * (alpha + 1 / 3)))
    factors = least, (alpha + 0.5) / (kappa + 1), open_share * alpha, (0.5 / alpha).log1p()
    parts = [
        part.to(mixture.loc).unflatten(0, (mixture.num_classes, -1))
        for part in (*mixture.density().components, *factors)
    ]

    def information(z: Tensor, classes: Tensor) -> Tensor:
        loc, scale, exponent, offset, least, pull, stretch, centre = (
            part.index_select(0, classes.flatten()).unflatten(0, classes.shape) for part in parts
        )
        ratios = loc.sub_(z[:, None, None]).mul_(scale).square_().add_(1).reciprocal_()
        # Both lines need only the sums of 1/(1 + t²) and of its logarithm over the dimensions.
        total, tails, width = ratios.sum(-1), -ratios.log_().sum(-1), mixture.width
        variance = centre.exp() * total - width * (1 + centre) + tails
        gain = least + pull * (width - total) + stretch * variance.relu()
        return ((offset - exponent * tails).softmax(-1).square() * gain).sum(-1)

    return information
