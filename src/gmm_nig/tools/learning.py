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

from .. import formulas as f
from ..attach.handle import Step
from ..fitting import adaptation, em, fit
from ..fitting.reader import Groups
from ..head import GMMNIGHead
from ..saving.options import encode
from ..saving.state import CALIBRATED, DISCRIMINANT, NO_LOGITS, TRAINED
from ..support.checks import describe
from ..support.layout import Pass
from ..support.precision import on_cpu
from .source import Source, head_of, reader_of

_ODDS = 0.4  # chosen on simulated stray returns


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
        examples = [(examples, examples.new_ones(len(examples), dtype=torch.bool))]
    reader = reader_of(source, examples, step, groups)

    def run(batch: Any, _: Any) -> tuple[Pass, Any, Any]:
        observed, mask, named = reader.run(batch, None)
        if getattr(mask, "dtype", None) != torch.bool:
            raise ValueError(
                f"Expected a boolean mask, received {getattr(mask, 'dtype', describe(mask))}. "
                "Pass labels == the new class's id."
            )
        return observed, mask, named

    marked = replace(reader, run=run, linear=lambda _: None, num_classes=2, ignore_index=0)
    sample = fit.read(marked, head.mixture, keep=False)
    label = head.num_classes + (head.num_classes == head.ignore_index)
    with _changing(source) as twin:
        twin._grow(label + 1 - head.linear.outputs)
        counts = nn.functional.pad(sample.counts[:, 1, 1:], (label, 0))
        _introduce(twin, counts[0] > 0, odds)
        points = sample.points.features, sample.points.labels * label
        twin.mixture = em.conjugate_update(twin.mixture, *points, counts, math.inf)
        if twin.status.logits == NO_LOGITS:  # Then a calibration takes the odds from the counts.
            twin.mixture.points[label] = odds * twin.mixture.points[:label].max()
        twin.readout.restrict(twin.mixture.present, twin.status.logits == TRAINED)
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

    The whitening, the prior and the other classes' statistics stay as they are. The readout is
    fitted again on these scans, and from then on gives its own labels, since the model's know only
    the past. Drift is measured from the new place, so a distant old one is faded.

    If held-out parts of the scans do not agree that the result is better, it warns and leaves the
    head as it was.

    Args:
        source: A fitted head, or the handle of `wrap` or `replace_classifier`.
        loader, step, groups: As for `Handle.fit`; for a bare head, (features, labels) batches.
        memory: The most effective points that a class's past counts for. A scan gives up to 50,
            so by default the old places together weigh as one scan of the new. With `math.inf`
            this is the exact conjugate update, which a long past makes slow.
    """
    head = _learner(source)
    if not memory > 0:
        raise ValueError(f"Expected a memory above 0, received {memory}.")
    reader = reader_of(source, loader, step, groups)
    sample = fit.read(reader, head.mixture, keep=False)
    if not sample.points.known.any():
        raise ValueError("Expected labels, received none. For unlabelled scans call fit.")
    discriminant = head.status.logits == DISCRIMINANT
    with on_cpu():
        before = copy.deepcopy(head.mixture).cpu(), copy.deepcopy(head.readout).cpu()
        result = adaptation.adapt(sample, *before, head.status.shortlist, memory, discriminant)
    if result is None:
        warnings.warn(
            "The head is left as it was: on held-out parts of these scans, adapting did not "
            "clearly lower its NLL. Label more points, or scans of a place that differs more.",
            stacklevel=2,
        )
        return
    with _changing(source) as twin:
        twin.config = replace(twin.config, keep_labels=False)
        twin.options = encode(twin.config, twin.ignore_index, twin.hosted)
        twin.linear.odds[~twin.mixture.present[twin.linear.outputs :]] = math.log(_ODDS)
        twin.mixture, twin.readout = result
        if discriminant:
            twin.linear.follow(twin.mixture)
        twin.digests = sample.digests.where(sample.digests.any(1, True), twin.digests)
        twin.status.set(updates=CALIBRATED, shortlist=0)


def _learner(source: Source) -> GMMNIGHead:
    if not (head := head_of(source)).config.density:
        raise ValueError("Expected a head that uses its density, received density=False.")
    return head


@contextmanager
def _changing(source: Source) -> Iterator[GMMNIGHead]:
    """A copy of the head on the CPU, whose state the source takes if nothing fails."""
    head = head_of(source)
    with on_cpu():
        yield (twin := copy.deepcopy(head).cpu())
        head._ranks().adopt_first(twin)
        state = source.state_dict() | twin.state_dict()
        # New tensors, so that an earlier state dict keeps its own.
        head._grow(len(twin.linear.odds))
        for own in head.linear.parameters() if head.status.logits == DISCRIMINANT else ():
            own.data = own.data.clone()
        source.load_state_dict(state)


def _introduce(head: GMMNIGHead, first: Tensor, odds: float) -> None:
    """Give classes that have no statistics yet, (C,), a usual class's weights, and their odds."""
    v, mixture, prior = head.readout.classwise.T, head.mixture, math.log(odds)
    for row in f.MODEL, f.DENSITY:
        v[row, first] = float(mixture.points @ v[row].double() / mixture.points.sum())
    head.linear.odds[first[head.linear.outputs :]] = prior
    # Logits hold the odds where there are any. Otherwise the biases hold the class frequencies.
    for row in f.BIAS, f.BASE_BIAS:
        biases = v[row, mixture.present]
        v[row, first] = biases.max() + prior if head.status.logits == NO_LOGITS else biases.mean()
