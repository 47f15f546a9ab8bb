"""The readout step by step, on N points at once. A fit uses the same steps."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import formulas as f
from ...support.internals import replaceable
from ...support.layout import Layout, Pass
from ...support.points import finite, flat, unflat
from ...support.precision import at_least_float32, full_precision
from ..parameters import Mixture, Weights
from .density import whiten
from .neighbourhoods import means

Density = Callable[[Tensor, Mixture], Tensor]


class Terms(NamedTuple):
    """What is known about N points before any weight is applied.

    Those that are not `real` hold harmless values.

    Attributes:
        real: Whether the point is unmasked, and has finite features and usable logits, (N,).
        z: Whitened features, (N, D).
        density: d of `formulas`, (N, C); 0 for a class with no statistics.
        surprise: (N, 1).
        logits: The model's, or else the log-densities, (N, C).
        model: h, their log-softmax over the valid classes, (N, C).
        around: The mean of exp(h) at each scale, (N, C) each.
        energy: The mean of −log Σ exp(logit) at the middle scale, (N, 1).
    """

    real: Tensor
    z: Tensor
    density: Tensor
    surprise: Tensor
    logits: Tensor
    model: Tensor
    around: Sequence[Tensor]
    energy: Tensor


class Statistics(NamedTuple):
    """What `formulas.scan_excess` takes of G scans, (G, 1) each."""

    shift: Tensor
    level: Tensor
    conflict: Tensor
    min_entropy: Tensor
    size: Tensor

    def drift(self, w: Any) -> Tensor:
        return f.drift(w, self.shift, self.level, self.size)


class Sums(NamedTuple):
    """Over each of G scans. What `formulas.statistics` takes is (G, 1).

    Attributes:
        residual: The mean of z − Σ_c exp(h)·μ_c, (G, D).
        mix: The mean of exp(h), to which far points and absent classes add nothing, (G, C).
    """

    residual: Tensor
    mix: Tensor
    near: Tensor
    level: Tensor
    conflict: Tensor
    min_entropy: Tensor
    size: Tensor

    def statistics(self, w: Any, usual: Tensor) -> Statistics:
        """With the shift measured from the `usual` residual."""
        residual, _, *sums = self
        square = (residual - usual).square().mean(1, keepdim=True)
        return Statistics(*f.statistics(w, square, *sums), self.size)  # type: ignore[call-arg]


def predict(
    observed: Pass, mixture: Mixture, weights: Weights, shortlist: int, density: Density
) -> list[Tensor]:
    """The fields of a `Prediction`, differentiable in the features and the logits."""
    layout, (w, v) = observed.layout, unpacked(weights)
    with full_precision(observed.features):
        terms = terms_of(observed, mixture, weights, shortlist, density)
        sums = scan_sums(terms, weights, layout)
        scans = sums.statistics(w, weights.residual)
        log_q = evidence(terms, weights, layout.spread(f.gate(w, scans.shift)))
        excess = f.scan_excess(w, *scans)
        probs, trust = faded(terms, weights, log_q, excess, sums.mix, layout.spread)
        novelty = f.novelty(w, *novelty_parts(terms))
    real, valid = terms.real[:, None], mask_of(weights, f.VALID)
    uniform = valid.to(probs) / valid.sum()
    labels = f.preference(w, v, terms.logits, log_q).argmax(1, keepdim=True)
    labels = labels.where(real, uniform.argmax())
    fields = [
        probs.gather(1, labels).where(real, uniform.amax(0)),
        f.entropy_term(probs := probs.where(real, uniform)).sum(1),
        novelty.where(real, math.inf),
        trust.where(real, 0),
        layout.spread(scans.drift(w)),
    ]
    labels, *fields = (values.reshape(layout.shape) for values in (labels, *fields))
    return [labels, unflat(probs, layout.shape), *fields]


@replaceable
def unpacked(weights: Weights) -> tuple[Any, Any]:
    """`w` and `v` of `formulas`, in which a class's weight broadcasts along the last axis."""
    return weights.shared, weights.classwise.T


def mask_of(weights: Weights, row: int) -> Tensor:
    return weights.classwise[:, row] > 0


def cells_of(weights: Weights) -> Tensor:
    return weights.shared[f.CELLS : f.CELLS + f.SCALES]


def terms_of(
    observed: Pass, mixture: Mixture, weights: Weights, shortlist: int, density: Density
) -> Terms:
    features, logits, layout = observed
    valid, present = mask_of(weights, f.VALID), mask_of(weights, f.PRESENT)
    real = finite(features).flatten()
    real = real if layout.mask is None else real & layout.mask
    x = at_least_float32(flat(features)).where(real[:, None], 0)
    z = whiten(x, mixture.center, mixture.matrix)
    logits, model, energy, usable = softmax_terms(
        density(x, mixture) if logits is None else flat(logits).to(z), valid
    )
    if observed.logits is None:
        relative, surprise = relative_density(logits, logits, present, 0, z.shape[1])
    else:
        relative, surprise = scored(x, z, logits, present, shortlist, mixture, density)
    real = real & usable & (surprise[:, 0].abs() < math.inf)
    around = means(torch.cat([model.exp(), energy], 1), real, layout, cells_of(weights))
    energy = around[f.SCALES // 2][:, -1:]
    return Terms(real, z, relative, surprise, logits, model, [m[:, :-1] for m in around], energy)


def softmax_terms(logits: Tensor, valid: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The logits made harmless, h and the energy of `Terms`, and which points are usable."""
    usable = usable_logits(logits, valid)
    logits = logits.where(usable[:, None], 0)
    masked = logits.where(valid, -math.inf)
    model = masked.log_softmax(1)
    energy = model.amax(1, keepdim=True) - masked.amax(1, keepdim=True)
    return logits, model.clamp_min(f.LOG_FLOOR), energy, usable


@replaceable
def usable_logits(logits: Tensor, valid: Tensor) -> Tensor:
    """The points that have no NaN or +inf, and a valid class above −inf: (N, C) to (N,)."""
    return (logits < math.inf).all(1) & (valid & (logits > -math.inf)).any(1)


@replaceable
def scored(
    x: Tensor,
    z: Tensor,
    logits: Tensor,
    present: Tensor,
    shortlist: int,
    mixture: Mixture,
    density: Density,
) -> tuple[Tensor, Tensor]:
    """`relative_density` of features x, which are z when whitened."""
    return relative_density(density(x, mixture), logits, present, shortlist, z.shape[1])


def relative_density(
    density: Tensor, logits: Tensor, present: Tensor, shortlist: int, width: int
) -> tuple[Tensor, Tensor]:
    """d and the surprise, from all classes' log-densities, (N, C).

    Only the `shortlist` likeliest classes keep their own; the others get the least of those.
    """
    density = density.where(present, 0).nan_to_num(-math.inf, -math.inf, -math.inf)
    if not 0 < shortlist < density.shape[1]:
        top = density.where(present, -math.inf).amax(1, keepdim=True)
        return (density - top).where(present, 0).nan_to_num(0), f.surprise_of(top, width)
    # Among equal logits the first class is taken, as in the kernels. `topk` promises no order.
    left, chosen = logits.detach().clamp_min(-3e38).where(present, -math.inf), []
    for _ in range(shortlist):
        chosen.append(left.max(1, keepdim=True).indices)
        left = left.scatter(1, chosen[-1], -math.inf)
    classes = torch.cat(chosen, 1)
    kept = density.gather(1, classes)
    relative, surprise = from_shortlist(kept, classes, present, width)
    return relative.nan_to_num(0), surprise


def from_shortlist(
    kept: Tensor, classes: Tensor, present: Tensor, width: int
) -> tuple[Tensor, Tensor]:
    """`relative_density`, from the log-densities of some classes of each point, (N, k)."""
    kept = kept.where(present[classes], kept[:, :1])
    top = kept.amax(1, keepdim=True)
    least = (kept.amin(1, keepdim=True) - top).expand(-1, present.shape[0])
    return least.scatter(1, classes, kept - top) * present, f.surprise_of(top, width)


def covered_by(terms: Terms, weights: Weights) -> Tensor:
    """The share of exp(h) that is on classes with statistics, (N, 1)."""
    return terms.model.exp() @ weights.classwise[:, f.PRESENT, None].to(terms.model)


@torch.no_grad()
def scan_sums(terms: Terms, weights: Weights, layout: Layout) -> Sums:
    (w, _), real, probs = unpacked(weights), terms.real[:, None], terms.model.exp()
    covered, disagreement = covered_by(terms, weights), -(probs * terms.density).sum(1, True)
    near, level, conflict = f.contributions(w, terms.surprise, covered, disagreement)
    near = (near * real).to(probs)
    min_entropy = -terms.model.amax(1, keepdim=True)
    columns = torch.cat([near * covered, level, conflict, min_entropy, torch.ones_like(level)], 1)
    count, *sums = layout.total(columns.where(real, 0)).split(1, 1)
    mix = weighted_total(layout, probs, near) * weights.classwise[:, f.PRESENT]
    total = weighted_total(layout, terms.z, near * covered) - mix @ weights.means.to(probs)
    return Sums(total / count.clamp_min(1), mix / sums[-1].clamp_min(1), count, *sums)


@replaceable
def weighted_total(layout: Layout, values: Tensor, weights: Tensor) -> Tensor:
    """Over each scan, of values (N, D) with weights (N, 1): (G, D)."""
    return layout.total((values * weights).where(weights > 0, 0))


def evidence(terms: Terms, weights: Weights, share: Tensor) -> Tensor:
    """log q, (N, C), given each point's share of the fitted weights, (N, 1)."""
    w, v = unpacked(weights)
    correction = corrected(terms.z, weights.correction)
    logit = f.own_logit(w, v, share, terms.model, terms.density, correction)
    for scale, mean in enumerate(terms.around):
        logit = logit + f.context_logit(w, scale, share, f.context_of(mean))
    return normalised(terms, weights, logit)


@replaceable
def corrected(z: Tensor, correction: Tensor) -> Any:
    return z @ correction.T.to(z)


def normalised(terms: Terms, weights: Weights, logit: Tensor) -> Tensor:
    """log q, from the sum of the weighted terms, (N, C)."""
    # Written out, since TensorRT's own log-sum-exp does not subtract the maximum.
    masked = logit.where(mask_of(weights, f.PRESENT), -math.inf)
    top = masked.detach().amax(1, keepdim=True)
    normaliser = top + (masked - top).exp().sum(1, keepdim=True).log()
    log_covered = covered_by(terms, weights).clamp_min(1e-37).log()
    return f.log_evidence(unpacked(weights)[1], logit, normaliser, log_covered, terms.model)


def faded(
    terms: Terms,
    weights: Weights,
    log_q: Tensor,
    excess: Tensor,
    mix: Tensor | float = 0.0,
    spread: Callable[[Tensor], Tensor] = lambda values: values,
) -> tuple[Tensor, Tensor]:
    """p, (N, C), and the trust, (N, 1).

    Args:
        excess, mix: What `formulas.scan_prior` takes, for each point, or else for each scan.
        spread: In that case, gives each point its scan's value.
    """
    w, v = unpacked(weights)
    beta, lost, trust = f.fade(w, terms.surprise, covered_by(terms, weights), spread(excess))
    log_prior = spread(f.scan_prior(w, v, excess, mix))
    logit = f.faded_logit(beta, log_prior, log_q).where(mask_of(weights, f.VALID), -math.inf)
    return f.probability(v, lost, logit.softmax(1)), trust


def novelty_parts(terms: Terms) -> list[Tensor]:
    """The surprise, energy, mixing and contrast that `formulas.novelty` weighs, (N, 1) each."""
    mean = terms.around[f.SCALES // 2]
    mixing, contrast = f.novelty_terms(terms.model.exp(), mean, f.context_of(mean))
    contrast = f.log_contrast(contrast.sum(1, True), mean.shape[1])
    return [terms.surprise, terms.energy, mixing.sum(1, True), contrast]
