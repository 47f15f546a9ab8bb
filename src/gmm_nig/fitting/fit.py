"""A whole fit, in order: sample, mixture, places, readout. It changes nothing that it is given."""

import copy
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ..bayes.mixture import ClassMixture
from ..readout import CELLS, Readout
from ..support.layout import Pass
from ..support.points import flat, unflat
from ..support.precision import full_precision, on_cpu
from . import em
from .calibration import fit_readout
from .folds import Folds
from .places import find_places
from .reader import Batch, Reader
from .rehearsal import Disturb, rehearse
from .sample import Sample, cells_of, collect
from .summary import Summary


class Fit(NamedTuple):
    """A finished fit on the CPU, not yet in a head.

    Attributes:
        digests: A table of the scans that it read.
    """

    mixture: ClassMixture
    readout: Readout
    shortlist: int
    summary: Summary
    digests: Tensor
    has_coords: bool
    has_mask: bool


def fit(
    reader: Reader,
    calibration: Reader | None,
    like: ClassMixture,
    readout: Readout,
    disturb: Disturb | None,
    discriminant: bool,
) -> Fit:
    """Fit a mixture like this one afresh, and calibrate on `calibration` or by cross-fitting.

    Args:
        discriminant: Whether the logits are to be those of the mixture's linear discriminant.
    """
    sample = read(reader, like, keep=calibration is None and (reader.has_model or discriminant))
    with on_cpu():
        index, weights, counts = em.members(sample)
        features, labels = sample.points.features[index], sample.points.labels[index]
        mixture, shares = em.fit_mixture(
            features, labels, weights, counts, like.components, like.config
        )
    seen = sample.digests
    if calibration is not None:
        sample = read(reader := calibration, like, keep=reader.has_model or discriminant)
    with on_cpu():
        places, others = find_places(sample, mixture), iter([mixture])
        if calibration is None:
            fold = places.fold(sample.points.groups)[index]
            others = em.held_out_mixtures(features, labels, shares, fold, mixture)
        folds = Folds(mixture, places, others)
    del features, others
    if discriminant:
        sample, reader = _with_discriminant(sample, reader, folds)
    result = _calibrated(sample, reader, folds, readout, disturb, discriminant)
    return result._replace(digests=result.digests.where(result.digests.any(1, True), seen))


def read(reader: Reader, mixture: ClassMixture, keep: bool) -> Sample:
    width, correlation = len(mixture.density().center), mixture.config.scan_correlation
    reader = replace(reader, keeps_raw=keep)
    return collect(reader, reader, width, correlation)


def calibrate(
    reader: Reader,
    mixture: ClassMixture,
    readout: Readout,
    disturb: Disturb | None,
    own_logits: bool,
) -> Fit:
    """Fit a readout like this one, on scans that the mixture does not rest on."""
    sample = read(reader, mixture, keep=reader.has_model)
    with on_cpu():
        mixture = copy.deepcopy(mixture).cpu()
        folds = Folds(mixture, find_places(sample, mixture), [mixture])
    return _calibrated(sample, reader, folds, readout, disturb, own_logits)


def _calibrated(
    sample: Sample,
    reader: Reader,
    folds: Folds,
    readout: Readout,
    disturb: Disturb | None,
    own_logits: bool,
) -> Fit:
    """Fit a readout like this one, on scans that the folds' mixtures do not rest on.

    Args:
        own_logits: Whether the logits are the head's own guess, and not a model's to be kept.
    """
    with on_cpu():
        readout = copy.deepcopy(readout).cpu()
        if not math.isnan(sample.voxel):
            readout.shared[CELLS] = cells_of(torch.tensor(sample.voxel))
    rehearsal = None
    if readout.config.doubt and folds.places.number > 1:
        rehearsal = rehearse(sample, reader, folds.mixture, readout.shared[CELLS], disturb)
    sample.kept.clear()
    with on_cpu():
        summary = fit_readout(sample, rehearsal, folds, readout, own_logits)
    return Fit(
        folds.mixture,
        readout,
        folds.shortlist,
        summary,
        sample.digests,
        sample.has_coords,
        sample.has_mask,
    )


def _with_discriminant(sample: Sample, reader: Reader, folds: Folds) -> tuple[Sample, Reader]:
    """With each point's logits by the other folds' discriminant, and a reader that gives logits.

    Neighbourhoods need whole scans, so they come from those that were kept, read again.
    """

    def linear(observed: Pass, groups: Tensor | None = None) -> Tensor:
        x = flat(observed.features).float()
        with full_precision(x), on_cpu():
            groups = torch.zeros(len(x), dtype=torch.int64) if groups is None else groups
            return unflat(folds.logits(x, groups), observed.layout.shape)

    def again() -> Iterator[Batch]:
        for kept in sample.kept:
            batch = reader.read(kept.raw)
            scans = kept.first + (kept.scans * reader.ranks.size).to(batch.scans.device)
            logits = linear(batch.observed, scans if batch.groups is None else batch.groups)
            yield batch._replace(logits=logits, scans=scans, raw=kept.raw)

    if sample.has_neighbourhoods:
        width, correlation = sample.points.features.shape[1], folds.mixture.config.scan_correlation
        whole = sample
        sample = collect(again(), reader, width, correlation)
        sample = sample._replace(
            digests=whole.digests, num_scans=whole.num_scans, voxel=whole.voxel
        )
    else:
        with on_cpu():
            sample = folds.with_logits(
                sample, torch.arange(reader.num_classes) != reader.ignore_index
            )
    return sample, replace(reader, linear=linear)
