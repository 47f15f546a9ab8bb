"""Why a point is uncertain: classes overlap there, or the head knows too little."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import formulas as f
from ..bayes.mixture import ClassMixture
from ..kernels.plain import readout as steps
from ..prediction import entropy
from ..saving.state import DISCRIMINANT, NO_LOGITS
from .source import Source, head_of, observe, shape_of, terms_of

_RIVALS = 4  # the most probable classes, whose parameters are taken as uncertain
_TERMS = 1 << 17
_LEAST = -25.0  # a logarithm, so that products of three stay clear of slow denormals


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
    observed, device = observe(source, *args, **kwargs)
    head, layout = head_of(source), observed.layout
    out, mixture = head._predict(observed), head.mixture
    weights, terms, sums = terms_of(head, observed)
    w, v = weights.shared, weights.classwise.T
    gate = layout.spread(f.gate(w, sums.statistics(w, weights.residual)[0]))
    log_q = steps.evidence(terms, weights, gate)
    # An added class's logit is itself made of its statistics, and so are a discriminant's.
    added = torch.arange(head.num_classes, device=head.device) >= head.linear.outputs
    added |= head.status.logits == DISCRIMINANT
    inside = f.tempering(mixture.width) * added * (head.status.logits != NO_LOGITS)
    weight = f.own_logit(w, v, gate, 0, 1, 0) - f.own_logit(w, v, gate, 0, 0, 0) + inside
    rivals = log_q.topk(min(_RIVALS, head.num_classes)).indices
    weight = (weight * mixture.present).gather(1, rivals)
    overlap = weight.square() * _information(mixture, terms.z, rivals, weight > 0)
    overlap = overlap.div_(-2).clamp_min_(_LEAST).exp_()

    q = log_q.clamp_min(_LEAST).exp_()
    overlap = torch.ones_like(q).scatter_(1, rivals, overlap.to(q))
    shared = q * overlap
    others = (shared.sum(1, keepdim=True) - shared).relu_()
    known = others.mul_(overlap).div_(q).log1p_().mul_(q).sum(1)
    share = known / entropy(q).maximum(out.entropy.flatten())
    share = share.view(layout.shape).nan_to_num(0).clamp(0, 1) * out.trust
    parts, shape = (share * out.entropy, (1 - share) * out.entropy), shape_of(source, observed)
    return Decomposition._make(part.reshape(shape).to(device) for part in parts)


def _information(mixture: ClassMixture, z: Tensor, classes: Tensor, wanted: Tensor) -> Tensor:
    """k of whitened points, (N, D), for some classes of each, (N, R); 0 where it is not wanted.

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
        part.float().to(mixture.loc).unflatten(0, (mixture.num_classes, -1))
        for part in (*mixture.density().components, *factors)
    ]

    # Class by class, with the points on the last axis, so that all else broadcasts.
    keys = classes.where(wanted, mixture.num_classes).flatten()
    pairs = keys.argsort(stable=True).split(keys.bincount(minlength=len(parts[0]) + 1).tolist())
    result, width = z.new_zeros(classes.numel()), mixture.width
    for own, *values in zip(pairs, *(part.unsqueeze(-1) for part in parts), strict=False):
        loc, scale, exponent, offset, least, pull, stretch, centre = values
        for some in own.split(max(1, _TERMS // loc.numel())) if len(own) else ():
            points = z[some // classes.shape[1]].T.contiguous()
            logs = f.log_factor(points, loc, scale)
            # Both lines need only the sums of 1/(1 + t²) and of its logarithm.
            tails, total = logs.sum(1), logs.neg_().exp_().sum(1)
            variance = centre.exp() * total - width * (1 + centre) + tails
            gain = least + pull * (width - total) + stretch * variance.relu()
            result[some] = (f.score(offset, exponent, tails).softmax(0).square() * gain).sum(0)
    return result.view(classes.shape)
