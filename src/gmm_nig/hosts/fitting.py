"""One pass through a model's loader, and the division of what it gave."""

from collections.abc import Callable, Iterable
from itertools import islice
from operator import length_hint
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import distributed, fitting
from ..drift import ScanSample
from ..growth import widen
from ..sample import Points
from .alignment import match_labels, shrink_labels
from .estimator import Estimator
from .summary import Summary, score
from .taps import Pass

__all__ = ["Reading", "calibrate", "fit", "read"]


class Reading(NamedTuple):
    """The bounded remains of a loader: labelled points, their tally, and whole scans' points."""

    points: Points
    tally: Tensor
    scan_values: Tensor  # features, then any host logits
    scan_groups: Tensor


def read(
    estimator: Estimator,
    loader: Iterable[Any],
    run: Callable[[Any], tuple[Pass, Tensor]],
    groups: Callable[[Any], Tensor] | None,
    max_batches: int | None,
    title: str | None,
) -> Reading:
    """Sample a loader, whose batches `run` turns into a forward pass and labels."""
    from tqdm.auto import tqdm

    head = estimator.head
    sample = head.new_sample(estimator.has_host)
    scans = ScanSample(head.in_features + head.num_classes * estimator.has_host, head.sync)
    total = min(filter(None, [length_hint(loader), max_batches]), default=None)
    silent = title is None or distributed.placement(head.sync)[0] > 0
    for batch in tqdm(islice(loader, max_batches), title, total, disable=silent):
        seen, labels = run(batch)
        labels = shrink_labels(match_labels(labels, seen.features), seen.features)
        named = None if groups is None else groups(batch)
        labels, named = head.check_batch(seen.features, labels, named, wait=True)
        host_logits = widen(head, seen.features, seen.host_logits)
        scans.add(
            seen.features, sample.add(seen.features, labels, named, host_logits), host_logits
        )
    return Reading(sample.finish(), sample.tally, *scans.finish())


def fit(estimator: Estimator, main: Reading, separate: Reading | None) -> Summary:
    """Fit on `main`, and calibrate on `separate` or by cross-fitting.

    The summary scores a trial fit on scans that it held out. Labelled scans are scarce, so the
    fit that stays is then made from them all.
    """
    head, source = estimator.head, separate or main

    def fit_on(points: Points) -> fitting.Fit:
        given = _for_head(estimator, points)
        both = (given, None) if separate is None else (_for_head(estimator, main.points), given)
        settings = head.components, head.config, head.valid
        return fitting.fit(both[0], main.tally, *settings, both[1], _learned(estimator))

    fold, by_scan = fitting.split(source.points, 5, least=3 if separate is None else 2)
    held = fold == fold.max()
    held &= torch.isin(source.points.labels, source.points.labels[~held])
    scored, rest = source.points.select(held), source.points.select(~held)
    trial, final = fit_on(rest if held.any() else source.points), fit_on(source.points)

    before = None
    if estimator.in_model and head.fitted:
        before = _score(estimator, scored)
    elif scored.host is not None:
        probs = scored.host.masked_fill(~head.valid.cpu(), -torch.inf).softmax(1)
        before = score(scored, probs, (scored.host if estimator.keep_labels else probs).argmax(1))
    head.install(trial)
    after = _score(estimator, scored)
    _install(estimator, final, source)

    if separate is not None:
        data = f"Statistics: {_scans(main.points)}. Calibration: {_scans(rest)} of its own loader."
    elif trial.by_scan:
        data = f"Statistics: {_scans(rest)}. Calibration: each, against the others' statistics."
    else:
        data = f"Statistics: {_scans(rest)}. Calibration: too few scans, so held-out points."
    if by_scan:
        data += f"\nScored on a sample of {_scans(scored)} held out from both."
    else:
        data += "\nToo few scans to hold any out: scored on held-out points, which flatters."
    return Summary(
        before,
        after,
        data + " The head was then refitted with those too.",
        density_weight=head.mixture.average(head.calibration.weight),
        host_weight=head.mixture.average(head.calibration.host_weight) * head.hosted,
        unseen=(head.valid & ~head.mixture.seen).nonzero()[:, 0].tolist(),
    )


def calibrate(estimator: Estimator, reading: Reading) -> None:
    """Refit the calibration and the reference for scans, and leave the statistics."""
    result = estimator.head.calibrated(_for_head(estimator, reading.points), _learned(estimator))
    _install(estimator, result, reading)


def _install(estimator: Estimator, result: fitting.Fit, reading: Reading) -> None:
    head = estimator.head
    estimator.drift.fit(result, reading.scan_values[:, : head.in_features], reading.scan_groups)
    estimator.drift.widen(len(reading.scan_groups.unique()))
    head.install(result)
    features, logits = reading.scan_values.to(head.bias.device).tensor_split([head.in_features], 1)
    out = estimator.pointwise(features, logits if estimator.has_host else None)
    estimator.drift.confidence.copy_(out.confidence.mean())
    if distributed.placement(estimator.head.sync)[1] > 1:
        distributed.adopt_first(estimator.drift)


def _learned(estimator: Estimator) -> fitting.Learned:
    return estimator.head.learned() if estimator.in_model else None


def _for_head(estimator: Estimator, points: Points) -> Points:
    if estimator.head.hosted:
        return points
    return points._replace(host_logits=points.host_logits[:, :0])


def _score(estimator: Estimator, points: Points) -> dict[str, Tensor]:
    device = estimator.head.bias.device
    host = None if points.host is None else points.host.to(device)
    out = estimator.pointwise(points.features.to(device), host)
    return score(points, out.probs, out.labels)


def _scans(points: Points) -> str:
    count = len(points.groups.unique())
    return f"{count} scan{'s' * (count != 1)}"
