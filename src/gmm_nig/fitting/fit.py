"""A whole fit: sample, mixture, places, evidence, trust. It changes nothing that it is given."""

import copy
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ..bayes.mixture import ClassMixture
from ..readout import Readout
from ..readout.trust import NEVER
from .crossfit import CrossFit
from .em import fit_mixture, held_out_mixtures
from .evidence import fit_evidence, shortlist, thin
from .places import find_places
from .reader import Reader
from .rehearsal import Disturb, Rehearsal, rehearse
from .sample import Sample, collect
from .summary import Summary
from .trust import fit_range, fit_reference, fit_strengths
from .witnesses import WITNESSES, sketch

__all__ = ["Fit", "calibrate", "fit"]


class Fit(NamedTuple):
    """A finished fit on the CPU, not yet in a head.

    Attributes:
        witnesses: The `sketch` of some points that the statistics rest on, then of some that the
            readout rests on, (2·WITNESSES, 4), by which that data is known again.
        traits: Whether the scans had coordinates, and a mask.
    """

    mixture: ClassMixture
    readout: Readout
    summary: Summary
    witnesses: Tensor
    traits: tuple[bool, ...]


@torch.autocast("cpu", enabled=False)
def fit(
    reader: Reader,
    calibration: Reader | None,
    mixture: ClassMixture,
    readout: Readout,
    disturb: Disturb | None,
) -> Fit:
    """Fit a mixture like this one afresh, and calibrate on `calibration` or by cross-fitting."""
    sample = _collect(reader, mixture, rehearsed=calibration is None)
    mixture, shares = fit_mixture(sample, mixture.components, mixture.config)
    readout, counts = copy.deepcopy(readout).cpu(), sample.counts[0].clamp_min(1)
    readout.evidence.log_frequency.copy_((counts / counts.max()).log() * mixture.config.scaling)
    if calibration is not None:
        return calibrate(calibration, mixture, readout, disturb, _witnesses(sample))
    places = find_places(sample, mixture)
    folds = held_out_mixtures(sample, mixture, shares, places.fold(sample.points))
    crossfit = CrossFit(mixture, places, folds)
    return _finish(sample, reader, crossfit, readout, disturb, _witnesses(sample))


@torch.autocast("cpu", enabled=False)
def calibrate(
    reader: Reader,
    mixture: ClassMixture,
    readout: Readout,
    disturb: Disturb | None,
    witnesses: Tensor,
) -> Fit:
    """Fit a readout like this one on scans that the mixture does not rest on."""
    sample = _collect(reader, mixture, rehearsed=True)
    mixture, readout = copy.deepcopy(mixture).cpu(), copy.deepcopy(readout).cpu()
    crossfit = CrossFit(mixture, find_places(sample, mixture), [mixture])
    return _finish(sample, reader, crossfit, readout, disturb, witnesses[:WITNESSES].cpu())


def _collect(reader: Reader, mixture: ClassMixture, rehearsed: bool) -> Sample:
    reader = replace(reader, keeps_copies=rehearsed and reader.has_model and mixture.config.doubt)
    return collect(reader, len(mixture.density().center), mixture.config.scan_correlation)


def _finish(
    sample: Sample,
    reader: Reader,
    crossfit: CrossFit,
    readout: Readout,
    disturb: Disturb | None,
    witnesses: Tensor,
) -> Fit:
    mixture, rehearsal = crossfit.mixture, None
    if mixture.config.doubt and crossfit.places.reach:
        rehearsal = rehearse(sample, reader, mixture, disturb)
    sample.replays.clear()
    readout.reset()
    summary = _fit_points(sample, crossfit, readout)
    summary.notes += _fit_scans(sample, rehearsal, crossfit, readout)
    witnesses = torch.cat([witnesses, _witnesses(sample)])
    return Fit(mixture, readout, summary, witnesses, sample.traits[:2])


def _fit_points(sample: Sample, crossfit: CrossFit, readout: Readout) -> Summary:
    """The shortlist, the range of surprise and, if there are labels, the evidence."""
    places, points = crossfit.places, sample.points
    present = crossfit.mixture.present & readout.valid
    usable = present[points.labels] & (points.known == points.known.max())
    if not usable.any():
        raise ValueError(
            f"Expected calibration points of the fitted classes, received classes "
            f"{points.labels.unique().tolist()}. Fit on data that has several points of each."
        )
    index, weights = thin(sample.weights * usable, len(present))
    points, fold = points.select(index), places.fold(points)[index]
    if points.around is not None:
        readout.shortlist = shortlist(points.around[0], points.labels, weights)
    terms = crossfit.terms(points, fold, readout)
    fit_range(readout.trust, terms.surprise, weights, sample.counts[0], places.reach)

    summary = Summary(sample.num_scans, places.count, places.by_scan, None)
    summary.unseen = (readout.valid & ~present).nonzero()[:, 0].tolist()
    if points.known.any():
        evidence, data = readout.evidence, (points.labels, weights, fold)
        scope = readout.config, sample.traits[2], places.reach
        fitted = fit_evidence(evidence, terms, data, present, *scope)
        summary.held_out, summary.notes = fitted
        summary.density_weight = float(evidence.density_weight.median())
        summary.host_weight = float(evidence.model_weight.median())
    return summary


def _fit_scans(
    sample: Sample, rehearsal: Rehearsal | None, crossfit: CrossFit, readout: Readout
) -> list[str]:
    """The novelty score, the gate and the fade. Returns notes for the summary."""
    trust, config, reach, notes = readout.trust, readout.config, crossfit.places.reach, []
    clean, present = crossfit.scans(sample.scans, readout), crossfit.mixture.present
    readout.novelty.fit(clean.terms.select(clean.rows.labels < len(present)))
    signs = fit_reference(trust, clean, reach, sample.traits[3])
    if not sample.points.known.any():
        trust.validated.zero_()
    elif clean.terms.model is None or not config.scan_doubt:
        trust.validated.fill_(NEVER)
    if rehearsal is not None:
        disturbed = crossfit.scans(rehearsal.rows, readout)
        parts = (
            (clean, signs, clean.rows.model),
            (disturbed, disturbed.signs(trust), rehearsal.clean),
        )
        fit_strengths(readout, present & readout.valid, parts, reach)
        notes.append(f"Trust was rehearsed by disturbing the {rehearsal.how}.")
    if config.doubt and reach < 1:
        notes.append(
            f"The fade under shift is {'held back' if reach else 'left off'}, and with it the "
            "correction from the features, for want of places: each new one would look like a "
            "shift. Fit on scans from seven or more."
        )
    return notes


def _witnesses(sample: Sample) -> Tensor:
    features = sample.points.features
    return sketch(features[torch.arange(WITNESSES) * len(features) // WITNESSES])
