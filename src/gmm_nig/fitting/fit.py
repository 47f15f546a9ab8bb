"""A whole fit: sample, mixture, places, evidence, trust. It changes nothing that it is given."""

import copy
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from .. import kernels
from ..bayes.mixture import ClassMixture
from ..config import HeadConfig
from ..readout import Readout, Terms
from ..readout.trust import NEVER
from ..support.layout import Layout
from ..support.trees import map_tensors
from .em import fit_mixture, held_out_mixtures
from .evidence import fit_evidence, shortlist, thin
from .places import Places, find_places
from .reader import Reader
from .rehearsal import Disturb, Rehearsal, rehearse
from .sample import Rows, Sample, collect
from .summary import Summary
from .trust import Scored, fit_range, fit_reference, fit_strengths

__all__ = ["WITNESSES", "Fit", "calibrate", "fit", "sketch"]

WITNESSES = 64


class Fit(NamedTuple):
    """A finished fit on the CPU, not yet in a head.

    Attributes:
        witnesses: The `sketch` of some points that the statistics rest on, then of some that the
            readout rests on, (2·WITNESSES, 4), by which a guarantee knows that data again.
        traits: Whether the scans had coordinates, and a mask.
    """

    mixture: ClassMixture
    readout: Readout
    summary: Summary
    witnesses: Tensor
    traits: tuple[bool, ...]


class _Fold(NamedTuple):
    """The statistics that score one fold: their predictive, and their class means, (C, D)."""

    density: kernels.Mixture
    means: Tensor


def sketch(features: Tensor) -> Tensor:
    """Four fixed projections of points: (N, F) to (N, 4)."""
    waves = torch.arange(4 * features.shape[1], device=features.device).double().square().sin()
    return (features.double() @ waves.view(-1, 4)).float()


def fit(
    reader: Reader,
    calibration: Reader | None,
    mixture: ClassMixture,
    readout: Readout,
    disturb: Disturb | None,
) -> Fit:
    """Fit a mixture like this one afresh, and calibrate on `calibration` or by cross-fitting."""
    config, reader = (
        mixture.config,
        replace(reader, keeps_copies=reader.has_model and not calibration),
    )
    sample = collect(reader, len(mixture.density().center), config.scan_correlation)
    with torch.autocast("cpu", enabled=False):
        mixture, shares = fit_mixture(sample, mixture.components, config)
        counts = sample.counts[0].clamp_min(1)
        readout = copy.deepcopy(readout).cpu()
        readout.evidence.log_frequency.copy_((counts / counts.max()).log() * config.scaling)
        witnesses = _witnesses(sample)
        if calibration is None:
            places = find_places(sample, mixture)
            folds = _folds(held_out_mixtures(sample, mixture, shares, places.fold(sample.points)))
    if calibration is None:
        return _calibrated(sample, reader, places, mixture, folds, readout, disturb, witnesses)
    return calibrate(calibration, mixture, readout, disturb, witnesses)


def calibrate(
    reader: Reader,
    mixture: ClassMixture,
    readout: Readout,
    disturb: Disturb | None,
    witnesses: Tensor,
) -> Fit:
    """Fit a readout like this one on scans that the mixture does not rest on."""
    reader = replace(reader, keeps_copies=reader.has_model)
    sample = collect(reader, len(mixture.density().center), mixture.config.scan_correlation)
    mixture, readout = (copy.deepcopy(part).cpu() for part in (mixture, readout))
    with torch.autocast("cpu", enabled=False):
        places = find_places(sample, mixture)
    folds = _folds([mixture])
    return _calibrated(sample, reader, places, mixture, folds, readout, disturb, witnesses.cpu())


def _calibrated(
    sample: Sample,
    reader: Reader,
    places: Places,
    mixture: ClassMixture,
    folds: list[_Fold],
    readout: Readout,
    disturb: Disturb | None,
    witnesses: Tensor,
) -> Fit:
    config, rehearsal = mixture.config, None
    if config.doubt and places.reach:
        rehearsal = rehearse(sample, reader, disturb)
    with torch.autocast("cpu", enabled=False):
        summary = _fit_readout(sample, rehearsal, places, mixture, folds, readout, config)
    witnesses = torch.cat([witnesses[:WITNESSES], _witnesses(sample)])
    return Fit(mixture, readout, summary, witnesses, sample.traits[:2])


def _fit_readout(
    sample: Sample,
    rehearsal: Rehearsal | None,
    places: Places,
    mixture: ClassMixture,
    folds: list[_Fold],
    readout: Readout,
    config: HeadConfig,
) -> Summary:
    present, trust, points = mixture.present & readout.valid, readout.trust, sample.points
    usable = present[points.labels] & (points.known == points.known.max())
    if not usable.any():
        raise ValueError(
            f"Expected calibration points of the fitted classes, received classes "
            f"{points.labels.unique().tolist()}. Fit on data that has several points of each."
        )
    index, weights = thin(sample.weights * usable, len(present))
    points, fold = points.select(index), places.fold(points)[index]

    def terms(rows: Rows, fold: Tensor) -> Terms:
        density = rows.features.new_empty(len(fold), len(present))
        for j, statistics in enumerate(folds):
            held = fold % len(folds) == j
            density[held] = kernels.class_log_density(rows.features[held], statistics.density)
        z, real = mixture.whiten(rows.features), torch.ones_like(fold, dtype=torch.bool)
        return Terms.of(z, density, present, real, rows.around, readout.shortlist)

    def scored(rows: Rows) -> Scored:
        fold = places.fold(rows)
        own, layout = terms(rows, fold), Layout(fold.shape, 1).with_scans(rows.scans)
        of_scan = (
            layout.total(fold) // layout.total(torch.ones_like(fold)).clamp_min(1)
        ) * places.by_scan
        each = [trust.residuals(own, statistics.means, present, layout) for statistics in folds]
        means = torch.stack([mean for mean, _ in each])
        mean = (
            means[of_scan % len(folds), torch.arange(len(of_scan))]
            if places.by_scan
            else means.mean(0)
        )
        return Scored(rows, own, layout, (mean, each[0][1]), of_scan)

    readout.reset()
    readout.evidence.correction.zero_()
    if points.around is not None:
        readout.shortlist = shortlist(points.around[0], points.labels, weights)
    labelled = terms(points, fold)
    summary = Summary(sample.num_scans, places.count, places.by_scan, None)
    if points.known.any():
        data = points.labels, weights, fold
        summary.held_out, summary.notes = fit_evidence(
            readout.evidence, labelled, data, present, config, sample.traits[2]
        )
        summary.density_weight = float(readout.evidence.density_weight[0])
        summary.host_weight = float(readout.evidence.model_weight[0])
    summary.unseen = (readout.valid & ~present).nonzero()[:, 0].tolist()

    fit_range(trust, labelled.surprise, weights, sample.counts[0], places.reach)
    clean = scored(sample.scans)
    readout.novelty.fit(clean.terms.select((clean.rows.labels < len(present)).nonzero()[:, 0]))
    signs = fit_reference(trust, clean, places.reach, sample.traits[3])
    if labelled.model is None or not config.scan_doubt:
        trust.validated.fill_(NEVER)
    trust.validated.mul_(bool(points.known.any()))
    if rehearsal is not None:
        disturbed = scored(rehearsal.rows)
        parts = [
            (clean, signs, clean.rows.model),
            (disturbed, disturbed.signs(trust), rehearsal.clean),
        ]
        fit_strengths(readout, present, parts, config, places.reach)
        summary.notes.append(f"Trust was rehearsed by disturbing the {rehearsal.how}.")
    if config.doubt and places.reach < 1:
        summary.notes.append(
            f"The fade under shift is {'held back' if places.reach else 'left off'}, for want of "
            "places: it would take each new one for a shift. Fit on scans from seven or more."
        )
    return summary


def _folds(mixtures: Iterable[ClassMixture]) -> list[_Fold]:
    def frozen(mixture: ClassMixture) -> _Fold:
        return _Fold(map_tensors(Tensor.clone, mixture.density()), mixture.class_means().clone())

    return list(map(frozen, mixtures))


def _witnesses(sample: Sample) -> Tensor:
    features = sample.points.features
    return sketch(features[torch.arange(WITNESSES) * len(features) // WITNESSES])
