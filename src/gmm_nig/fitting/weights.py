"""The weights that turn terms into logits, each part kept as far as the places agree on it."""

from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from .places import Places, mean_interval, unit_means

AGREEMENT = 0.75  # the posterior probability with which a part must help the mean place
SHARES = 0.0, 0.25, 0.5, 0.75, 1.0
_CLASS_RIDGE, _CORRECTION_RIDGE = 3e-4, 0.05
_MISLABELLED = 1e-3  # caps one point's loss, so that a few outliers cannot flatten the rest


class Weights(NamedTuple):
    """logits = Σ_t terms[t]·scales[t] + bias + correction·z: (T, C), (C,) and (C, D)."""

    scales: Tensor
    bias: Tensor
    correction: Tensor


class Problem(NamedTuple):
    """Labelled points, along the last axis, where a softmax vectorises.

    Attributes:
        terms: (T, C, N). The weights of the first two may not be negative.
        z: (D, N), with D = 0 for no correction.
        offset: A fixed bias, −inf for a class that cannot be predicted, (C, 1).
        labels, weights: (N,).
    """

    terms: Tensor
    z: Tensor
    offset: Tensor
    labels: Tensor
    weights: Tensor

    def select(self, keep: Tensor) -> "Problem":
        terms, z = self.terms[..., keep], self.z[:, keep]
        return Problem(terms, z, self.offset, self.labels[keep], self.weights[keep])

    def shared(self, scales: Tensor) -> Weights:
        """The same scales, (T,), for every class, and nothing else."""
        zeros = scales.new_zeros(len(self.offset), 1 + len(self.z))
        return Weights(scales[:, None].expand(-1, len(zeros)), zeros[:, 0], zeros[:, 1:])

    def logits(self, weights: Weights) -> Tensor:
        """(C, N), before the offset."""
        scaled = (weights.scales.T.unsqueeze(1) @ self.terms.transpose(0, 1))[:, 0]
        return torch.addmm(scaled + weights.bias.unsqueeze(1), weights.correction, self.z)

    def probs(self, logits: Tensor) -> Tensor:
        return (logits + self.offset).softmax(0)

    def loss(self, logits: Tensor) -> Tensor:
        own = self.probs(logits).gather(0, self.labels[None])[0]
        return _bounded(own, len(logits)) @ self.weights / self.weights.sum()


class Agreed(NamedTuple):
    """The final weights, and how much of each stage's step they keep.

    Attributes:
        held_out: Logits, (C, N), whose weights and shares were chosen without the point's fold.
        first: Likewise, of the first stage alone and in full.
    """

    weights: Weights
    shares: list[float]
    held_out: Tensor
    first: Tensor


def agreed(
    problem: Problem,
    base: Weights,
    stages: Callable[[Problem], list[Weights]],
    units: Tensor,
    places: Places,
    whitenings: Sequence[Tensor] = (),
    granted: int = 0,
) -> Agreed:
    """From the base through ever richer stages, each as far as the held-out units agree on it.

    Args:
        stages: Fits them on some of the points.
        units: Each point's, (N,).
        whitenings: For each fold, the map from z to the whitening that was fitted without it.
        granted: How many stages are kept in any case.
    """
    folds = places.folds[units]
    start, final = problem.logits(base), [base, *stages(problem)]
    steps = start.new_zeros(len(final) - 1, *start.shape)
    held_sets = [folds == fold for fold in folds.unique()] if folds.min() < folds.max() else []
    for held in held_sets:
        rest = problem
        if len(whitenings) > 1 and len(problem.z):
            rest = problem._replace(z=whitenings[int(folds[held][0])] @ problem.z)
        own = rest.select(held)
        logits = map(own.logits, [base, *stages(rest.select(~held))])
        steps[..., held] = torch.stack([after - before for before, after in pairwise(logits)])

    def choose(some: Tensor) -> list[float]:
        own, logits, shares = problem.select(some), start[:, some], list[float]()
        count = max(places.number * len(units[some].unique()) // len(units.unique()), 1)
        for stage, step in enumerate(steps[..., some]):
            candidates = (own.probs(logits + share * step) for share in SHARES)
            best = best_share(candidates, own.labels, own.weights, units[some], count)
            shares.append(1 if stage < granted else SHARES[best])
            logits = logits + shares[-1] * step
        return shares

    shares, held_out = choose(folds >= 0), start.clone()
    for held in held_sets if any(shares) else ():
        held_out[:, held] += torch.tensordot(start.new_tensor(choose(~held)), steps[..., held], 1)
    kept = base
    for share, (before, after) in zip(shares, pairwise(final), strict=True):
        kept = Weights._make(
            k + share * (a - b) for k, a, b in zip(kept, after, before, strict=True)
        )
    return Agreed(kept, shares, held_out, start + steps[0])


def best_share(
    candidates: Iterable[Tensor], labels: Tensor, weights: Tensor, units: Tensor, places: int
) -> int:
    """Which probabilities, (C, N) each, change the first ones' loss with the lowest upper bound.

    The prior is a place where the first ones are right, and any change costs its KL divergence.
    A large change therefore needs more places than a small one.
    """
    own, expected, first = [], [], None
    for probs in candidates:
        first, losses = probs if first is None else first, _bounded(probs, len(probs))
        own.append(losses.gather(0, labels[None])[0])
        expected.append((first * losses).sum(0) @ weights / weights.sum())
    changes = unit_means(torch.stack(own, 1) - own[0][:, None], weights, units)
    mean, margin = mean_interval(changes, AGREEMENT, places, torch.stack(expected) - expected[0])
    return int((mean + margin).argmin())


def _bounded(probs: Tensor, classes: int) -> Tensor:
    """−log((1 − ε)·p + ε/C)."""
    return -(probs * (1 - _MISLABELLED) + _MISLABELLED / classes).log()


@torch.enable_grad()
def minimise(loss: Callable[..., Tensor], *start: Tensor, steps: int = 30) -> list[Tensor]:
    """The arguments that L-BFGS reaches from `start`."""
    values = [value.clone().requires_grad_() for value in start]
    optimiser = torch.optim.LBFGS(
        values, max_iter=steps, tolerance_change=3e-6, line_search_fn="strong_wolfe"
    )

    def closure() -> Tensor:
        optimiser.zero_grad()
        value = loss(*values)
        value.backward()
        return value.detach()

    optimiser.step(closure)
    return [value.detach() for value in values]


def temperature(problem: Problem, logits: Tensor) -> Tensor:
    """The factor on logits, (C, N), with the least loss."""
    # The bounded loss is flat where the factor is far too large, so find its order first.
    some = torch.arange(0, len(problem.labels), 1 + len(problem.labels) // 2000)
    few = problem._replace(labels=problem.labels[some], weights=problem.weights[some])

    def loss(log: Tensor, on: Problem = problem, scores: Tensor = logits) -> Tensor:
        # The second term stops a sample with no error from sharpening without end.
        return on.loss(log.clamp(-14, 7).exp() * scores) + log.relu().square() / len(logits.T)

    orders = torch.arange(-9, 6, dtype=torch.float32)
    start = min(orders, key=lambda order: float(loss(order, few, logits[:, some])))
    return minimise(loss, start, steps=10)[0].clamp(-14, 7).exp()


def fit_weights(
    problem: Problem,
    start: Tensor,
    free: Tensor | bool = True,
    biases: bool = False,
    slopes: bool = False,
    corrected: bool = False,
) -> Weights:
    """From the scales `start`, (T,), with ridges that a small sample makes stronger.

    Args:
        free: Which scales are fitted, (T,). The others stay.
        slopes: Whether each class has a factor of its own on the first two scales.
    """
    _, classes, points = problem.terms.shape
    # A class with no point here could only be pushed down, so it sits out.
    present = problem.labels.bincount(minlength=classes).unsqueeze(1) > 0
    if present.sum() > 1:
        problem = problem._replace(offset=problem.offset.where(present, -torch.inf))
    signed, free = torch.arange(len(start)) > 1, torch.as_tensor(free)

    def weights(scales: Tensor, factors: Tensor, bias: Tensor, correction: Tensor) -> Weights:
        # The multiples even out the curvatures, which L-BFGS would take many steps to learn.
        scales = (torch.where(signed, scales, scales.square()) / sizes).where(free, start)
        scales = scales.unsqueeze(1) * (3 * factors * slopes * (~signed)[:, None]).exp()
        return Weights(scales, 3 * bias * biases, 0.3 * correction * corrected)

    def loss(*values: Tensor) -> Tensor:
        fitted = weights(*values)
        penalty = ((fitted.scales.mean(1) - start) * sizes).square().sum() / points
        if not (biases or slopes or corrected):
            return problem.loss(torch.tensordot(fitted.scales[:, 0], problem.terms, 1)) + penalty
        by_class = fitted.bias.square().sum() + (3 * values[1]).square().sum()
        penalty = penalty + (_CLASS_RIDGE + 1 / points) * by_class
        penalty = penalty + (_CORRECTION_RIDGE + 1 / points) * fitted.correction.square().sum()
        return problem.loss(problem.logits(fitted)) + penalty

    own = problem.terms.gather(1, problem.labels.expand(len(start), 1, -1))
    # The lead of a term's best class over the label, among the points where there is one.
    lead = problem.terms.where(present, -torch.inf).amax(1) - own[:, 0]
    sizes = (lead.clamp_max(100).sum(1) / (lead > 0).sum(1).clamp_min(1)).where(lead.any(1), 2) / 2
    first = start * sizes
    first = torch.where(signed, first, first.clamp_min(0.04).sqrt())
    zeros = map(start.new_zeros, [(len(start), classes), (classes,), (classes, len(problem.z))])
    return weights(*minimise(loss, first, *zeros))
