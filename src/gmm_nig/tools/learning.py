"""Learning without gradients: a new class, or a new place, by the conjugate update."""

import copy
import math
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ..bayes.mixture import ClassMixture
from ..bayes.moments import Moments
from ..fitting.crossfit import CrossFit
from ..fitting.evidence import fit_evidence, thin
from ..fitting.places import Places
from ..fitting.reader import Pass
from ..fitting.sample import Sample, collect
from ..fitting.witnesses import WITNESSES, sketch
from ..head import GMMNIGHead
from ..readout.evidence import tempering
from ..readout.trust import NEVER
from ..state.loading import grow
from ..support.checks import describe
from ..support.collectives import Ranks
from .source import Groups, Source, Step, head_of, reader_of

__all__ = ["adapt", "add_class"]

_EM_STEPS = 4
_THINNING = 4  # the weights are fitted on a quarter of the points that a whole fit takes
_ODDS, _FEW = 0.4, 20  # chosen on simulated stray returns


def add_class(
    source: Source,
    examples: Iterable[Any] | Tensor,
    *,
    odds: float = _ODDS,
    step: Step | None = None,
    groups: Groups | None = None,
) -> int:
    """Teach the head one more class from a few of its points, and return the class's label.

    The whitening, the prior and all that the head knows of other classes stay as they are.
    Predictions gain a channel, and the saved state loads into a head of the original size.

    Args:
        source: A fitted head, or the handle of `wrap` or `replace_classifier`.
        examples: (inputs, mask) batches, where the boolean mask marks points of the class and may
            miss most of them. For a bare head, (features, mask) batches or the points, (N, D).
        odds: How likely the class is beforehand, against a known one. Higher finds more of it,
            and takes more points from the others.
        step, groups: As for `Handle.fit`.
    """
    head = _learner(source)
    if not 0 < odds < math.inf:
        raise ValueError(f"Expected finite odds above 0, received {odds}.")
    if isinstance(examples, Tensor):
        if source is not head or examples.ndim != 2:
            raise ValueError(
                f"Expected (inputs, mask) batches, received {describe(examples)}. For one scan "
                "pass [(scan, mask)]."
            )
        examples = [(examples, torch.ones(len(examples), dtype=torch.bool))]
    reader = reader_of(source, examples, step, groups)

    def run(batch: Any, _: Any) -> tuple[Pass, Any, Any]:
        observed, mask, named = reader.run(batch, None)
        if getattr(mask, "dtype", None) != torch.bool:
            raise ValueError(
                f"Expected a boolean mask, received {getattr(mask, 'dtype', describe(mask))}. "
                "Pass labels == the new class's id."
            )
        return observed, mask, named

    marked = replace(reader, run=run, linear=lambda *_: None, num_classes=2, ignore_index=0)
    sample = collect(marked, head.in_features, head.config.scan_correlation)
    label = head.num_classes + (head.num_classes == head.ignore_index)
    with _changing(source) as twin:
        grow(twin, label + 1 - head.linear.outputs)
        counts = nn.functional.pad(sample.counts[:, 1:], (label, 0))
        _introduce(twin, counts[0] > 0, odds)
        _update(
            twin.mixture, sample.points.features, sample.points.labels * label, counts, math.inf
        )
    return label


def adapt(
    source: Source,
    loader: Iterable[Any],
    *,
    memory: float = 50.0,
    step: Step | None = None,
    groups: Groups | None = None,
) -> None:
    """Move the classes that a few labelled scans hold to where they lie in a new place.

    The whitening, the prior and the other classes' statistics stay as they are. A model's logits
    know only the past, so by the new scans' share of the evidence they yield to the density, and
    the readout's weights move to those that these scans fit. Drift is then measured from the new
    place, so a distant old one is faded.

    Args:
        source: A fitted head, or the handle of `wrap` or `replace_classifier`.
        loader, step, groups: As for `Handle.fit`; for a bare head, (features, labels) batches.
        memory: The most evidence that a class's past may count for. A scan gives up to 50, so by
            default the old places together weigh as one scan of the new. With `math.inf` this is
            the exact conjugate update, which a long past makes slow.
    """
    head = _learner(source)
    if not memory > 0:
        raise ValueError(f"Expected a memory above 0, received {memory}.")
    reader = reader_of(source, loader, step, groups)
    sample = collect(reader, head.in_features, head.config.scan_correlation)
    points, counts = sample.points, sample.counts
    if not points.known.all():
        raise ValueError(
            "Expected labels in every batch, received one without. For unlabelled scans call fit."
        )
    with _changing(source) as twin:
        mixture, past = twin.mixture, twin.mixture.evidence.clamp_max(memory)
        fresh = counts[1] / (counts[1] + past).clamp_min(1e-300)
        shares = mixture.average(fresh), float((fresh * mixture.present).max())
        _introduce(twin, (counts[0] > 0) & ~mixture.present, _ODDS)
        _update(mixture, points.features, points.labels, counts, memory)
        if points.around is not None:
            _lean_on_density(twin, shares[0])
            _reweigh(twin, sample, shares[1])
        _recentre(twin, sample)
        some = torch.arange(WITNESSES // 2) * len(points.labels) // (WITNESSES // 2)
        twin.witnesses[:WITNESSES:2] = sketch(points.features[some])


def _learner(source: Source) -> GMMNIGHead:
    if not (head := head_of(source)).config.density:
        raise ValueError("Expected a head that uses its density, received density=False.")
    return head


@contextmanager
def _changing(source: Source) -> Iterator[GMMNIGHead]:
    """A copy of the head on the CPU, whose state the source takes if nothing fails."""
    head = head_of(source)
    with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False):
        yield (twin := copy.deepcopy(head).cpu())
        Ranks.of(head.sync, head.device).adopt_first(twin)
        state = source.state_dict() | twin.state_dict()
        # New tensors, so that an earlier state dict keeps its own.
        grow(head, len(twin.linear.odds))
        head.witnesses = head.witnesses.clone()
        source.load_state_dict(state)


def _introduce(head: GMMNIGHead, first: Tensor, odds: float) -> None:
    """Give classes that have no statistics yet, (C,), a usual class's weights, and their odds."""
    evidence, mixture, prior = head.readout.evidence, head.mixture, math.log(odds)
    if not first.any():
        return
    for weight in evidence.model_weight, evidence.density_weight:
        weight[first] = mixture.average(weight)
    head.linear.odds[first[head.linear.outputs :]] = prior
    evidence.log_frequency[first] = evidence.log_frequency[mixture.present].max() + prior
    # Logits hold the odds where there are any. Otherwise the biases hold the class frequencies.
    biases, has_logits = evidence.bias[mixture.present], head.hosted or head.status.trained
    evidence.bias[first] = biases.mean() if has_logits else biases.max() + prior


def _update(
    mixture: ClassMixture, features: Tensor, labels: Tensor, counts: Tensor, memory: float
) -> None:
    """EM, in which each class's past and its points weigh as their evidence, counts[1], does.

    The points, (N, F), are sorted by class.
    """
    k, past = mixture.components, mixture.evidence.clamp_max(memory).tolist()
    old = Moments(*(part.clone() for part in mixture.moments))
    classes, sizes = labels.unique_consecutive(return_counts=True)
    xs = mixture.project(features).split(sizes.tolist())
    mixture.points += counts[0]
    for step in range(_EM_STEPS, 0, -1):
        for c, x in zip(classes.tolist(), xs, strict=True):
            rows, (points, evidence) = slice(c * k, (c + 1) * k), counts[:, c].tolist()
            own, ones = Moments(*(part[rows].clone() for part in old)), x.new_ones(1, len(x))
            # The counts go on summing to a number of points, as streaming updates expect.
            unit = (own.count.sum() + points) / (past[c] + evidence)
            own.scale_((unit * past[c] / own.count.sum().clamp_min(1e-300)).expand(k))
            shares = mixture.em.assign(mixture.score(x[None], ones, slice(c, c + 1)), ones)[0]
            if step == 1 and not past[c]:
                # A few points cannot place K means, so at first the components share them all.
                shares = shares.lerp(shares.new_tensor(1 / k), _FEW / (_FEW + len(x)))
            own.merge_(Moments.of(x, shares * (unit * evidence / len(x)), full=True))
            Moments(*(part[rows] for part in mixture.moments)).copy_(own)
            # A point that is shared tells each component its all: Kish's effective sample size.
            sharing = 1 if past[c] else shares.square().sum(1).mean()
            mixture.evidence[c] = past[c] + evidence / sharing
        mixture.infer()


def _lean_on_density(head: GMMNIGHead, share: float) -> None:
    """Move the evidence part of the way to Bayes' rule on the tempered density alone."""
    evidence, mixture, own = head.readout.evidence, head.mixture, head.linear.outputs
    if not head.readout.trust.validated:  # the base was in use
        evidence.model_weight.fill_(evidence.base[0])
        evidence.density_weight.fill_(evidence.base[1])
        evidence.context_weight.copy_(evidence.base[2:])
        evidence.bias.zero_()
        evidence.correction.zero_()
    counts = mixture.points[:own].clamp_min(1)
    evidence.bias.lerp_(
        torch.cat([(counts / counts.max()).log().float(), head.linear.odds]), share
    )
    weight = evidence.density_weight
    weight.lerp_(weight.clamp_min(tempering(mixture.width)), share)
    for weight in evidence.model_weight, evidence.context_weight, evidence.correction:
        weight.mul_(1 - share)
    # The right class need no longer be among the model's likeliest.
    head.readout.shortlist = head.num_classes
    head.status.set(shortlist=head.num_classes)


def _reweigh(head: GMMNIGHead, sample: Sample, share: float) -> None:
    """Move the evidence part of the way to its fit on these points. All of it would overfit."""
    evidence, present = head.readout.evidence, head.mixture.present & head.readout.valid
    index, weights = thin(sample.weights, _THINNING * len(present))
    points, fitted = sample.points.select(index), copy.deepcopy(evidence)
    data = points.labels, weights, torch.arange(len(index)) % 2
    terms = _scoring(head).terms(points, data[2], head.readout)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that the model is poor here is no news
        fit_evidence(fitted, terms, data, present, head.config, sample.traits[2], reach=1)
    for name in "model_weight", "density_weight", "context_weight", "correction", "bias":
        getattr(evidence, name).lerp_(getattr(fitted, name), share)


def _scoring(head: GMMNIGHead) -> CrossFit:
    nothing = torch.empty(0, dtype=torch.int64)
    return CrossFit(head.mixture, Places(1, nothing, nothing), [head.mixture])


def _recentre(head: GMMNIGHead, sample: Sample) -> None:
    """Make these scans the ordinary ones, to which the evidence applies unfaded."""
    trust, scoring = head.readout.trust, _scoring(head)
    terms = scoring.scans(sample.scans, head.readout).terms
    median, high = terms.surprise.quantile(terms.z.new_tensor([0.5, 0.9]))
    trust.typical.clamp_(min=median)
    trust.spread.clamp_(min=high - median)

    scored = scoring.scans(sample.scans, head.readout)  # again, since fewer points are now far
    mean, count = scored.residuals
    total = count.sum().clamp_min(1)
    step = count @ mean / total - trust.center
    # James and Stein: a mean over few points moves the centre only as far as it beats chance.
    step *= (1 - 1 / (total * step.square().mean())).relu()
    trust.center += step
    signs = scored.signs(trust)
    # So does every scan that is nearer to the new centre than to the old.
    shift = signs.shift.max().maximum(step.square().mean() / 4)
    if trust.validated == 0 and terms.model is None:  # the base was in use
        evidence = head.readout.evidence
        evidence.density_weight.fill_(evidence.alone)
        evidence.bias.copy_(evidence.log_frequency)
        evidence.correction.zero_()
    trust.validated.clamp_(min=NEVER if terms.model is None else shift)
    harmful = signs._replace(shift=shift.expand_as(signs.shift)).harmful()
    trust.limits[1].clamp_(min=(harmful @ trust.strengths[1:]).max())
    trust.usual.clamp_(min=signs.stacked().median(0).values)
    head.status.set(calibrated=1)  # so that training resets all this
