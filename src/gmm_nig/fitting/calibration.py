"""Fitting the readout on held-out points and scans: the evidence, the trust, and the summary."""

import torch
from torch import Tensor

from .. import formulas as f
from ..kernels import Weights
from ..kernels.plain import readout as steps
from ..readout import Readout
from . import evidence, trust
from .evidence import Targets
from .folds import Folds, Scans
from .sample import Rows, Sample
from .summary import OURS, HeldOut, Summary
from .weights import Agreed

_ONE_PLACE = (
    "One place cannot show how ordinary places differ, so unusual scans are not faded, and the "
    "fitted weights apply only to scans like these. Fit on six places or more."
)


def fit_readout(
    sample: Sample,
    rehearsal: tuple[Rows, Tensor] | None,
    folds: Folds,
    readout: Readout,
    own_logits: bool,
) -> Summary:
    """Write all the readout's weights.

    Args:
        rehearsal: Points of disturbed scans, and their undisturbed log-probabilities.
        own_logits: Whether the logits are the head's own guess, and not a model's to be kept.
    """
    config, places = readout.config, folds.places
    has_logits = sample.points.model.shape[1] > 0
    has_model = has_logits and not own_logits
    w, v, weights = readout.shared, readout.classwise.T, readout.weights(folds.mixture)
    summary = Summary(sample.num_scans, places.number)

    # The classes. A few places show their own mix, so the prior counts one that has all alike.
    readout.reset(has_logits, config.keep_labels and has_model)
    counts = sample.counts[0].sum(0)
    v[f.FREQUENCY] = (counts / counts.mean()).lerp(torch.ones_like(counts), places.number**-2.0)
    readout.follow(folds.mixture, has_logits)
    readout.restrict(folds.mixture.present, has_model)
    summary.unseen = (readout.valid & (v[f.PRESENT] == 0)).nonzero()[:, 0].tolist()

    # The evidence, from points.
    points = evidence.targets(sample, places, v[f.PRESENT] > 0, anchored=has_model)
    if has_logits:
        folds.shortlist = evidence.shortlist(points.rows.model, points.labels, points.weights)
    terms = folds.terms(points.rows, places.folds[points.units], readout)
    labelled = bool(points.rows.known.any())
    sound, agreed = True, None
    if has_model and labelled:
        summary.notes, sound = evidence.check_model(points)
    if config.scaling and labelled and sound:
        around = has_logits and config.neighbourhoods and sample.has_neighbourhoods
        used = torch.tensor([has_logits, config.density, *[around] * f.SCALES])
        granted = 0 if has_model else evidence.SHARED_PARTS
        agreed = evidence.fit_evidence(readout, terms, points, folds, used, granted)
        offered = True, around, used[:2].all(), config.class_biases, config.correction
        parts = zip(evidence.PARTS, agreed.shares, offered, strict=True)
        summary.kept = {part: share for part, share, wanted in parts if wanted}
        if has_model and not config.keep_labels:
            log_q = steps.evidence(terms, weights, torch.ones(()))
            v[f.LABEL_OFFSET] += evidence.label_offsets(log_q, terms.model, points.weights)

    # What is ordinary, from points and scans.
    known = float(v[f.PRESENT].sum() / readout.valid.sum())
    trust.fit_range(w, terms.surprise[:, 0], points.weights, places.number * known)
    clean = folds.scans(sample.scans, readout)
    if has_logits:
        trust.fit_novelty(w, clean.terms, clean.rows.known == clean.rows.known.max())
    statistics = trust.fit_reference(weights, folds, clean)
    if agreed is None or not (has_model and config.scan_doubt):
        w[f.VALIDATED] = 0 if agreed is None else f.NEVER

    # The fade, from disturbed scans.
    if rehearsal is None:
        summary.notes += [_ONE_PLACE] * config.doubt
    else:
        gain = 0.0
        if agreed is not None:
            log_q = steps.normalised(terms, weights, agreed.held_out)
            gain = evidence.gain(steps.evidence(terms, weights, torch.zeros(())), log_q, points)
            gain *= float(sample.counts[0, 1].sum() / counts.sum())  # known only where labelled
            if config.density:
                trust.fit_point_fade(weights, terms, log_q, points, places.number)
        if config.scan_doubt:
            disturbed = folds.scans(rehearsal[0], readout)
            moved = folds.statistics(disturbed, w, weights.residual)
            both = (clean, statistics, clean.rows.model), (disturbed, moved, rehearsal[1])
            trust.fit_scan_fade(weights, *both, config.density, has_logits, gain)

    trust.fit_alarm(w, _expected_accuracy(weights, clean, statistics), statistics, clean.places)
    if labelled:
        # A point of a scan that was not sampled takes the statistics of one that was.
        sampled = clean.rows.scans.unique()
        scans = torch.searchsorted(sampled, points.rows.scans).clamp_max(len(sampled) - 1)
        own = steps.Statistics._make(column[scans] for column in statistics)
        mix = clean.sums.mix[scans]
        summary._held_out = _held_out(weights, terms, points, own, mix, agreed, has_model)
    return summary


def _answer(
    weights: Weights, terms: steps.Terms, log_q: Tensor, statistics: steps.Statistics, mix: Tensor
) -> tuple[Tensor, Tensor]:
    """The probabilities and labels of points, given each one's scan's statistics and mix."""
    w, v = steps.unpacked(weights)
    probs = steps.faded(terms, weights, log_q, f.scan_excess(w, *statistics), mix)[0]
    return probs, f.preference(w, v, terms.logits, log_q).argmax(1)


def _expected_accuracy(weights: Weights, scans: Scans, statistics: steps.Statistics) -> Tensor:
    """Each scan's mean confidence, (G, 1)."""
    own = steps.Statistics._make(map(scans.layout.spread, statistics))
    log_q = steps.evidence(scans.terms, weights, f.gate(weights.shared, own.shift))
    probs, labels = _answer(weights, scans.terms, log_q, own, scans.layout.spread(scans.sums.mix))
    confidence = probs.gather(1, labels[:, None])
    return scans.layout.total(confidence) / scans.layout.total(torch.ones_like(confidence))


def _held_out(
    weights: Weights,
    terms: steps.Terms,
    points: Targets,
    statistics: steps.Statistics,
    mix: Tensor,
    agreed: Agreed | None,
    has_model: bool,
) -> HeldOut:
    """The answers for the labelled points, by weights that were chosen without their places."""
    log_q = tempered = steps.evidence(terms, weights, torch.zeros(()))
    if agreed is not None:
        logit = log_q.lerp(agreed.held_out, f.gate(weights.shared, statistics.shift))
        log_q, tempered = (steps.normalised(terms, weights, x) for x in (logit, agreed.first))
    answers, known = {}, points.rows.known > 0
    if has_model:
        answers["softmax"] = terms.model.softmax(1), terms.model.argmax(1)
        answers["temperature"] = tempered.softmax(1), terms.model.argmax(1)
    answers[OURS] = _answer(weights, terms, log_q, statistics, mix)
    answers = {name: (probs[known], labels[known]) for name, (probs, labels) in answers.items()}
    return HeldOut(points.labels[known], points.weights[known], points.units[known], answers)
