"""Moving a fitted head to a new place, from a few labelled points of it."""

import copy

import torch
from torch import Tensor

from .. import formulas as f
from ..bayes.mixture import ClassMixture
from ..kernels.plain import readout as steps
from ..readout import BARRED, Readout
from . import em, evidence, trust
from .folds import Folds
from .places import Places, find_places
from .sample import Sample
from .weights import best_share


def adapt(
    sample: Sample,
    mixture: ClassMixture,
    readout: Readout,
    shortlist: int,
    memory: float,
    discriminant: bool,
) -> tuple[ClassMixture, Readout] | None:
    """A new mixture and readout; None unless held-out units agree that they are better.

    Args:
        discriminant: Whether the logits are the mixture's linear discriminant, and move with it.
    """
    rows, places = sample.points, find_places(sample, mixture)
    index, fold = rows.known.nonzero()[:, 0], places.fold(rows.groups)
    sizes = rows.labels[index].bincount(minlength=mixture.num_classes)

    def updated(some: Tensor) -> ClassMixture:
        labels = rows.labels[some]
        counts = sample.counts[:, 1] * labels.bincount(minlength=len(sizes)) / sizes.clamp_min(1)
        return em.conjugate_update(mixture, rows.features[some], labels, counts, memory)

    others = (updated(index[fold[index] != held]) for held in range(int(fold.max()) + 1))
    past, new = Folds(mixture, places, [mixture]), Folds(updated(index), places, others)
    past.shortlist, adapted, has_logits = (
        shortlist,
        copy.deepcopy(readout),
        rows.model.shape[1] > 0,
    )
    adapted.restrict(new.mixture.present, has_logits and not discriminant)
    present = adapted.classwise[:, f.PRESENT] > 0
    points = evidence.targets(sample, places, present, anchored=False)
    fold = places.folds[points.units]

    # What the head says now, with the scans' mean gate and fade.
    old, terms = readout.weights(mixture), past.terms(points.rows, fold, readout)
    statistics = past.statistics(past.scans(sample.scans, readout), old.shared, old.residual)
    log_q = steps.evidence(terms, old, f.gate(old.shared, statistics.shift).mean())
    before = steps.faded(terms, old, log_q, f.scan_excess(old.shared, *statistics).mean())[0]

    if discriminant:
        sample = new.with_logits(sample, adapted.valid)
        points = evidence.targets(sample, places, present, anchored=False)
    weights, terms = adapted.weights(new.mixture), new.terms(points.rows, fold, adapted)
    weights.shared[f.KEEP_LABELS] = 0
    weights.classwise[:, f.LABEL_OFFSET] = BARRED * (1 - adapted.allowed)
    around = has_logits and readout.config.neighbourhoods and sample.has_neighbourhoods
    used = torch.tensor([has_logits, True, *[around] * f.SCALES])
    # The answer is for these places alone, so a few scans count as much as the parts of one.
    new.places = places._replace(number=max(len(places.folds), len(Places.one().folds)))
    agreed = evidence.fit_evidence(adapted, terms, points, new, used, evidence.SHARED_PARTS)
    after = steps.normalised(terms, weights, agreed.held_out).exp()
    if not best_share([before.T, after.T], *points[1:], new.places.number):
        return None
    new.means = (weights.means,) * len(new.means)  # from which later scans are measured
    trust.recentre(weights, new, sample.scans, adapted)
    return new.mixture, adapted
