"""Fitting the evidence: every term in one cross-validated loss."""

import warnings

import torch
from torch import Tensor

from ..config import HeadConfig
from ..readout import Terms
from ..readout.evidence import Evidence
from .summary import HeldOut
from .weights import Problem, temperature, validate

__all__ = ["fit_evidence", "shortlist", "thin"]

_VALUES, _LEAST_POINTS = 1 << 19, 4096  # points × classes in the loss
_SHORTLISTED = 0.95  # the share of the true classes that the shortlist must hold
_MEMORISED = 0.998  # an accuracy that held-out scans do not give
_PARTS = "the density and neighbourhoods", "class biases", "the correction from the features"


def thin(weights: Tensor, classes: int) -> tuple[Tensor, Tensor]:
    """Some points and their new weights: chosen by the square roots, so rare classes stay."""
    root = weights.double().sqrt()
    chance = (root * max(_VALUES // classes, _LEAST_POINTS) / root.sum()).clamp_max(1)
    keep = chance.cumsum(0).round().diff(prepend=chance.new_zeros(1)) > 0
    return keep.nonzero()[:, 0], (weights[keep] / chance[keep]).float()


def shortlist(model: Tensor, labels: Tensor, weights: Tensor) -> int:
    """How many of the model's likeliest classes, of 4, 8, 16, …, hold nearly every label."""
    above = (model >= model.gather(1, labels.unsqueeze(1))).sum(1)
    size = 4
    while (
        size < model.shape[1] and weights @ (above <= size).float() < _SHORTLISTED * weights.sum()
    ):
        size *= 2
    return min(size, model.shape[1])


def fit_evidence(
    evidence: Evidence,
    terms: Terms,
    points: tuple[Tensor, Tensor, Tensor],
    present: Tensor,
    config: HeadConfig,
    neighbours: bool,
    reach: float,
) -> tuple[HeldOut, list[str]]:
    """Fit on points' labels, weights and folds, (N,). Returns the held-out result, and notes."""
    (labels, weights, fold), alone = points, terms.model is None
    offset = (evidence.log_frequency * alone).where(present, -torch.inf).unsqueeze(1)
    if terms.model is None or terms.context is None:
        columns, slots = [terms.density], [1]
        base = torch.tensor([0, evidence.alone, 0, 0, 0], dtype=torch.float32)
    else:
        columns, base = [terms.model, terms.density, *terms.context.unbind(1)], evidence.base
        wanted = [True, config.density, *[neighbours and config.neighbourhoods] * len(base[2:])]
        # A term that is left out keeps its place, which says whether its weight may be negative.
        columns = [column * used for column, used in zip(columns, wanted, strict=True)]
        slots = list(range(len(base) if wanted[-1] else 2))
        base = base * torch.tensor(wanted)
        if not wanted[-1]:  # a point is its own neighbourhood
            base[0] += evidence.base[2:].sum() * (not neighbours)
    stacked = torch.stack([columns[j].T for j in range(len(slots))]) * present.unsqueeze(1)
    # R and each class's own weights would learn the look of a few places, and spoil a model's
    # logits at the next. Shrinking z divides R's ridge by the reach.
    reach = 1 if alone else reach
    credit, slopes = config.correction * reach**0.5, config.class_biases and reach == 1
    z = (credit * terms.z.T).contiguous() if credit else terms.z.T[:0]
    problem, probs, notes = Problem(stacked, z, offset, labels, weights), {}, []

    def probabilities(logits: Tensor) -> Tensor:
        if terms.model is None:
            return (logits + offset).T.softmax(1)
        own = terms.model.exp()
        return own.where(~present, (logits + offset).T.softmax(1) * (own * present).sum(1, True))

    fits = config.scaling
    if terms.model is not None:
        tempered = stacked[0].clone()
        for held in fold.unique() if len(fold.unique()) > 1 else ():
            rest = problem.select(fold != held)
            tempered[:, fold == held] *= temperature(rest, rest.terms[0])
        evidence.temperature.copy_(1 / temperature(problem, stacked[0]))
        probs = {"softmax": terms.model.softmax(1), "temperature": probabilities(tempered)}
        if cause := _absurdity(terms.model.argmax(1), labels, weights, len(present)):
            warnings.warn(cause[0], stacklevel=2)
            notes.append(cause[0])
            fits &= cause[1]
    scales, logits = base[:, None].repeat(1, len(present)), problem.scaled(base[slots])
    evidence.correction.zero_()
    evidence.bias.copy_(evidence.log_frequency * alone)
    if fits:
        fitted, logits, shares = validate(problem, fold, base[slots], config.class_biases, slopes)
        scales[slots] = fitted.scales
        evidence.bias += fitted.bias
        evidence.correction[:, : len(z)] = credit * fitted.correction
        offered = not alone, config.class_biases, credit
        if off := [p for p, s, o in zip(_PARTS, shares, offered, strict=True) if o and s < 0.05]:
            notes.append(f"Left off, since it did not help held-out data: {'; '.join(off)}.")
    evidence.model_weight.copy_(scales[0])
    evidence.density_weight.copy_(
        scales[1] * config.density * (scales[1].max() > 1e-4 * evidence.alone)
    )
    evidence.context_weight.copy_(scales[2:, 0])
    after = probabilities(logits)
    return HeldOut(labels, weights, fold, probs | {"after": after / after.sum(1, True)}), notes


def _absurdity(
    own: Tensor, labels: Tensor, weights: Tensor, classes: int
) -> tuple[str, bool] | None:
    """Why held-out scans cannot give such labels, and whether to fit all the same."""
    mass = weights / weights.sum()
    lower, accuracy, higher = (float(mass @ (own + step == labels).float()) for step in (-1, 0, 1))
    chance = float(own.bincount(mass, classes) @ labels.bincount(mass, classes))
    if max(lower, higher) > max(2 * accuracy, 0.6) and max(lower, higher) > 1.5 * chance:
        step = "+" if higher > lower else "−"
        return (
            f"The model is right on {accuracy:.0%} of the points, but on {max(lower, higher):.0%} "
            f"if its channel k means label k {step} 1. The labels are probably shifted by one.",
            True,
        )
    if accuracy < chance + 0.05 * (1 - chance) and chance < 0.95:
        return (
            f"The model is right on {accuracy:.0%} of the points, no better than chance. Either "
            "it is untrained, or its channels are not numbered as the labels are.",
            True,
        )
    if accuracy > _MEMORISED and chance < 0.95:
        return (
            f"The model is right on {accuracy:.1%} of the points, so this is probably its "
            "training set, and its probabilities are left as they are. Pass held-out scans as "
            "calibration=.",
            False,
        )
    return None
