"""Fitting the evidence's weights and the labels' offsets."""

import warnings
from typing import NamedTuple

import torch
from torch import Tensor

from .. import formulas as f
from ..kernels.plain import readout as steps
from ..readout import BASE, Readout
from .folds import Folds
from .places import Places
from .sample import Rows, Sample
from .weights import Agreed, Problem, Weights, agreed, fit_weights, temperature

_VALUES, _LEAST_POINTS = 1 << 19, 4096  # points × classes in the loss
_SHORTLISTED = 0.8  # the share of the true classes that the shortlist must hold
_PRIOR_POINTS = 10  # that say a class's label needs no offset
_MEMORISED = 0.998  # an accuracy that held-out scans do not give
PARTS = "temperature", "neighbourhoods", "density", "class biases", "correction"
SHARED_PARTS = 3  # the first ones, whose weights are the same for every class


class Targets(NamedTuple):
    """N points of the sample, with the labels and weights that the loss gives them.

    Attributes:
        rows: The points. Their own labels are the model's where they are not `known`.
        units: The place of each, or its part of the only place.
    """

    rows: Rows
    labels: Tensor
    weights: Tensor
    units: Tensor


def targets(sample: Sample, places: Places, present: Tensor, anchored: bool) -> Targets:
    """The labelled points, and if `anchored` the unlabelled ones that are unlike those.

    Labels on some classes only, or away from borders, say nothing of the other points, which a fit
    could then spoil unseen. So these draw a label from the model's own probabilities.
    """
    points, (unlabelled, labelled) = sample.points, sample.counts[0]
    known, labels = points.known > 0, points.labels.clone()
    weights = sample.weights * known if known.any() else sample.weights
    if anchored and known.any() and not known.all():
        confidence, guess = points.model.float().max(1)
        kind = 2 * guess + (confidence > -0.1)
        had, lacked = (
            kind.bincount(sample.weights * k, 2 * len(present)) for k in (known, ~known)
        )
        # Labels that are missing at random leave the same odds in every kind of point.
        odds = quantile(lacked / had.clamp_min(1e-9), had, 0.1)[0]
        rest = (1 - odds * had / lacked.clamp_min(1e-9)).relu()[kind] / (1 + odds)
        weights = weights.where(known, sample.weights * rest.float())
        missing = (unlabelled + 1e-9) / (unlabelled + labelled + 1e-9)
        chances = points.model[~known].float().exp() * missing.float() + 1e-30
        labels[~known] = chances.multinomial(1, generator=torch.Generator().manual_seed(0))[:, 0]
    index, weights = _thinned(weights * present[labels], labels, len(present))
    return Targets(points.select(index), labels[index], weights, places.unit(points.groups)[index])


def quantile(values: Tensor, weights: Tensor, *levels: float) -> Tensor:
    """The values, (N,), below which the given shares of the weight lie."""
    values, order = values.sort()
    below = weights[order].double().cumsum(0)
    at = torch.searchsorted(below, below.new_tensor(levels) * below[-1])
    return values[at.clamp_max(len(values) - 1)]


def shortlist(model: Tensor, labels: Tensor, weights: Tensor) -> int:
    """How many of the model's likeliest classes, of 2, 4, 8, …, hold most labels."""
    above = (model >= model.gather(1, labels.unsqueeze(1))).sum(1)
    size = 2
    while (
        size < model.shape[1] and weights @ (above <= size).float() < _SHORTLISTED * weights.sum()
    ):
        size *= 2
    return min(size, model.shape[1])


def fit_evidence(
    readout: Readout,
    terms: steps.Terms,
    points: Targets,
    folds: Folds,
    used: Tensor,
    granted: int,
) -> Agreed:
    """Fit the `PARTS` in turn, and write what the units agree on into the readout.

    The logits that it returns are (N, C).

    Args:
        used: Which of h, d and the scales have a meaning here, (2 + S,).
        granted: How many of the parts are kept in any case.
    """
    w, v, config = readout.shared, readout.classwise.T, readout.config
    present, base = v[f.PRESENT] > 0, w[BASE].clone()
    columns = [terms.model, terms.density, *map(f.context_of, terms.around)]
    stacked = torch.stack([column.T for column in columns]) * present.unsqueeze(1)
    z = terms.z.T.contiguous() if config.correction else terms.z.T[:0]
    offset = v[f.BASE_BIAS].where(present, -torch.inf).unsqueeze(1)
    problem = Problem(stacked, z, offset, points.labels, points.weights)
    without_density = used & (torch.arange(len(used)) != 1)

    def stages(some: Problem) -> list[Weights]:
        found = [some.shared(base * temperature(some, torch.tensordot(base, some.terms, 1)))]
        for free, wanted in (without_density, used[2]), (used, used[1] & used[0]):
            start = found[-1].scales[:, 0]
            found.append(fit_weights(some, start, free) if wanted else found[-1])
        by_class, start = config.class_biases, found[-1].scales[:, 0]
        for corrected, asked in (False, by_class), (True, config.correction):
            options = used, by_class, by_class, corrected
            found.append(fit_weights(some, start, *options) if asked else found[-1])
        return found

    held_out = points.units, folds.places, folds.whitenings
    result = agreed(problem, problem.shared(base), stages, *held_out, granted)
    scales, bias, correction = result.weights
    v[f.MODEL], v[f.DENSITY], v[f.BIAS] = *scales[:2].relu(), v[f.BASE_BIAS] + bias
    w[f.CONTEXT : f.CONTEXT + f.SCALES] = scales[2:, 0]
    readout.correction[:, : len(z)] = correction
    w[f.TEMPERATURE] = 1 / temperature(problem, stacked[0])
    held, first = ((each + offset).T.clamp_min(f.LOG_FLOOR) for each in result[2:])
    return result._replace(held_out=held, first=first)


def gain(before: Tensor, after: Tensor, points: Targets) -> float:
    """The share by which the NLL falls from one set of log-probabilities, (N, C), to another."""
    own = [each.gather(1, points.labels[:, None])[:, 0].clamp_min(-30) for each in (before, after)]
    return 1 - float(own[1] @ points.weights / (own[0] @ points.weights).clamp_max(-1e-9))


def label_offsets(log_q: Tensor, model: Tensor, weights: Tensor) -> Tensor:
    """τ, (C,), with which argmax(log q + τ) gives each class as many points as the model does.

    These are Sinkhorn's column scalings, as the regularisation falls towards a hard assignment.
    A class that the model gave few points says little, so its offset is shrunk to the mean.
    """
    classes, offsets = log_q.shape[1], torch.zeros_like(log_q[:1].T)
    least, scores = weights.sum() / len(weights), log_q.T.contiguous()  # steadies rare classes
    own = model.argmax(1)
    wanted, points = own.bincount(weights, classes).float() + least, own.bincount(None, classes)
    for epsilon in torch.logspace(0, -1.3, 60).tolist():
        got = ((scores + offsets) / epsilon).softmax(0) @ weights + least
        offsets += epsilon * (wanted / got).log()[:, None]
    centred = offsets[:, 0] - offsets[own, 0] @ weights / weights.sum()
    return centred * points / (points + _PRIOR_POINTS)


def check_model(points: Targets) -> tuple[list[str], bool]:
    """Warn if held-out scans cannot give such labels. Also returns whether to fit all the same."""
    known = points.rows.known > 0
    model, labels, weights = (
        points.rows.model[known].float(),
        points.labels[known],
        points.weights[known],
    )
    own, mass, classes = model.argmax(1), weights / weights.sum(), model.shape[1]
    lower, accuracy, higher = (float(mass @ (own + step == labels).float()) for step in (-1, 0, 1))
    chance = float(own.bincount(mass, classes) @ labels.bincount(mass, classes))
    memorised, note = accuracy > _MEMORISED and chance < 0.95, None
    if max(lower, higher) > max(2 * accuracy, 0.6, 1.5 * chance):
        step = "+" if higher > lower else "−"
        note = (
            f"The model is right on {accuracy:.0%} of the points, but on {max(lower, higher):.0%} "
            f"if its channel k means label k {step} 1. The labels are probably shifted by one."
        )
    elif accuracy < chance + 0.05 * (1 - chance) and chance < 0.95:
        note = (
            f"The model is right on {accuracy:.0%} of the points, no better than chance. Either "
            "it is untrained, or its channels are not numbered as the labels are."
        )
    elif memorised:
        note = (
            f"The model is right on {accuracy:.1%} of the points, so this is probably its "
            "training set, and its probabilities are left as they are. Pass held-out scans as "
            "calibration=."
        )
    if note is not None:
        warnings.warn(note, stacklevel=2)
    return [] if note is None else [note], not memorised


def _thinned(weights: Tensor, labels: Tensor, classes: int) -> tuple[Tensor, Tensor]:
    """Some points and their new weights: chosen by the square roots, so rare classes stay."""
    if not weights.any():
        raise ValueError(
            f"Expected calibration points of the fitted classes, received classes "
            f"{labels.unique().tolist()}. Fit on data that has several points of each."
        )
    root = weights.double().sqrt()
    chance = (root * max(_VALUES // classes, _LEAST_POINTS) / root.sum()).clamp_max(1)
    keep = chance.cumsum(0).round().diff(prepend=chance.new_zeros(1)) > 0
    return keep.nonzero()[:, 0], (weights[keep] / chance[keep]).float()
