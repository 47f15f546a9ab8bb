"""Learning without gradients: a new class, or a new place, by the conjugate update."""

import copy
import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from . import distributed
from .growth import resize, tempering, usual_bias
from .head import _GAIN, GMMNIGHead
from .hosts.sources import Groups, Source, Step, batches, estimator_of
from .mixture import ClassMixture
from .moments import Moments
from .points import project
from .sample import Points, Sample

__all__ = ["adapt", "add_class"]

_EM_STEPS = 4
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
                f"Expected (inputs, mask) batches, received a tensor of shape "
                f"{tuple(examples.shape)}. For one scan pass [(scan, mask)]."
            )
        examples = [(examples, torch.ones(len(examples), dtype=torch.bool))]
    correlation = head.config.scan_correlation
    sample = Sample(head.in_features, 1, -1, host=False, correlation=correlation, sync=head.sync)
    for batch in batches(source, examples, step, groups, mask=True):
        sample.add(batch.features, batch.labels - 1, batch.groups, None)
    if distributed.placement(head.sync)[1] == 1 and not sample.tally.any():
        raise ValueError("Expected points of the new class, received none. Check the masks.")
    points = sample.finish()
    label = head.num_classes + (head.num_classes == head.ignore_index)
    resize(head, label + 1, head.added + label + 1 - head.num_classes)
    tally = torch.nn.functional.pad(sample.tally, (label, 0))
    _learn(head, points._replace(labels=points.labels + label), tally, math.inf, odds)
    return label


def adapt(
    source: Source,
    loader: Iterable[Any],
    *,
    memory: float = 50.0,
    step: Step | None = None,
    groups: Groups | None = None,
) -> None:
    """Move the classes that a few labelled scans hold towards how they look there.

    The whitening, the prior and the other classes' statistics stay as they are. A host's logits
    know only the past, so they yield to the density by the new scans' share of the evidence.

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
    sample = head.new_sample(host=False)
    for batch in batches(source, loader, step, groups):
        sample.add(batch.features, batch.labels, batch.groups, None)
    points, past = sample.finish(), head.mixture.evidence.cpu().clamp_max(memory)
    fresh = head.mixture.average(sample.tally[1] / (sample.tally[1] + past).clamp_min(1e-300))
    _learn(head, points, sample.tally, memory, _ODDS)
    if head.hosted and head.config.scaling:
        _trust_density(head, fresh)


def _learner(source: Source) -> GMMNIGHead:
    head = estimator_of(source).head
    if not head.config.density:
        raise ValueError("Expected a head that uses its density, received density=False.")
    return head


@torch.no_grad()
@torch.autocast("cpu", enabled=False)
def _learn(head: GMMNIGHead, points: Points, tally: Tensor, memory: float, odds: float) -> None:
    """Update the statistics, and give each class that had none a typical class's calibration."""
    mixture = copy.deepcopy(head.mixture).cpu()
    share = (mixture.points / mixture.points.sum()).to(head.bias)
    first = ((tally[0] > 0) & ~mixture.seen).to(share.device)
    x = project(points.features, None if head.projection is None else head.projection.cpu())
    for label in points.labels.unique().tolist():
        _conjugate_update(mixture, label, x[points.labels == label], tally[:, label], memory)
    head.mixture.load_state_dict(mixture.state_dict())

    # A host that has a logit for the class already knows how likely it is.
    known = torch.arange(head.num_classes, device=share.device) < head.num_classes - head.added
    first &= ~(known & head.hosted)
    fitted, prior = head.calibration, math.log(odds)
    for weight in fitted.weight, fitted.host_weight:
        weight[first] = (share * weight).sum()
    for bias, shift in (fitted.bias, prior), (head.bias, prior / _GAIN):
        bias[first] = usual_bias(head, bias, share > 0) + shift
    if distributed.placement(head.sync)[1] > 1:
        distributed.adopt_first(head)


def _trust_density(head: GMMNIGHead, share: float) -> None:
    """Move the calibration part of the way to Bayes' rule on the tempered density alone."""
    fitted, own = head.calibration, slice(head.num_classes - head.added)
    counts = head.mixture.points[own].clamp_min(1).to(fitted.bias)
    fitted.weight.lerp_(fitted.weight.clamp_min(tempering(head.width)), share)
    fitted.host_weight.mul_(1 - share)
    target = fitted.bias.clone()
    target[own] = (counts / counts.max()).log()
    # An added class keeps its odds against the others.
    target[own.stop :] += (target - fitted.bias)[own][head.mixture.seen[own]].mean()
    fitted.bias.lerp_(target, share)


def _conjugate_update(
    mixture: ClassMixture, label: int, x: Tensor, tally: Tensor, memory: float
) -> None:
    """EM for one class, in which its past and the points, (N, D), weigh as their evidence does."""
    k, (points, evidence) = mixture.components, tally.tolist()
    rows, past = slice(label * k, (label + 1) * k), min(float(mixture.evidence[label]), memory)
    old = Moments(*(part[rows].clone() for part in mixture.moments))
    # The counts go on summing to a number of points, as streaming updates expect.
    unit = (old.count.sum() + points) / (past + evidence)
    old.scale_((unit * past / old.count.sum().clamp_min(1e-300)).expand(k))
    mixture.points[label] += points
    for step in range(_EM_STEPS, 0, -1):
        shares = mixture.assign(x[None], torch.ones(1, len(x)), slice(label, label + 1))[0]
        if step == 1 and not past:
            # A few points cannot place K means, so at first the components share them all.
            shares = shares.lerp(torch.tensor(1 / k), _FEW / (_FEW + len(x)))
        merged = old.merge(Moments.of(x, shares * (unit * evidence / len(x)), full=True))
        for buffer, value in zip(mixture.moments, merged, strict=True):
            buffer[rows] = value
        # A point that is shared tells each component its all: Kish's effective sample size.
        mixture.evidence[label] = past + evidence / (1 if past else shares.square().sum(1).mean())
        mixture.infer()
