"""The weights that turn terms into logits, each kept as far as held-out folds bear it out."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

__all__ = ["Problem", "Validated", "Weights", "fit_weights", "minimise", "temperature", "validate"]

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

    def parts(self, weights: Weights) -> list[Tensor]:
        """The three summands of the logits, (C, N) or (C, 1)."""
        scaled = (weights.scales.T.unsqueeze(1) @ self.terms.transpose(0, 1))[:, 0]
        return [scaled, weights.bias.unsqueeze(1), weights.correction @ self.z]

    def scaled(self, scales: Tensor) -> Tensor:
        return torch.tensordot(scales, self.terms, 1)

    def loss(self, logits: Tensor) -> Tensor:
        """−Σ w·log((1 − ε)·p(label) + ε/C) / Σ w, of logits, (C, N), before the offset."""
        own = (logits + self.offset).softmax(0).gather(0, self.labels.unsqueeze(0))[0]
        bounded = own * (1 - _MISLABELLED) + _MISLABELLED / len(logits)
        return -bounded.log() @ self.weights / self.weights.sum()


class Validated(NamedTuple):
    """Final weights, with logits, (C, N), from weights that were fitted without each point's fold.

    Attributes:
        shares: How much of the scales, the bias and the correction was kept, (3,).
    """

    weights: Weights
    held_out: Tensor
    shares: Tensor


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


def fit_weights(problem: Problem, start: Tensor, biases: bool, slopes: bool) -> Weights:
    """From the scales `start`, (T,), with ridges that a small sample makes stronger.

    With `slopes`, each class has a factor of its own on the first two scales.
    """
    _, classes, points = problem.terms.shape
    # A class with no point here could only be pushed down, so it sits out.
    present = problem.labels.bincount(minlength=classes).unsqueeze(1) > 0
    if present.sum() > 1:
        problem = problem._replace(offset=problem.offset.where(present, -torch.inf))
    signed = torch.arange(len(start)) > 1

    def weights(scales: Tensor, factors: Tensor, bias: Tensor, correction: Tensor) -> Weights:
        # The multiples even out the curvatures, which L-BFGS would take many steps to learn.
        scales = torch.where(signed, scales, scales.square()) / sizes
        scales = scales.unsqueeze(1) * (3 * factors * slopes * (~signed)[:, None]).exp()
        return Weights(scales, 3 * bias * biases, 0.3 * correction)

    def loss(*values: Tensor) -> Tensor:
        fitted = weights(*values)
        by_class = fitted.bias.square().sum() + (3 * values[1]).square().sum()
        penalty = (_CLASS_RIDGE + 1 / points) * by_class
        penalty = penalty + (_CORRECTION_RIDGE + 1 / points) * fitted.correction.square().sum()
        penalty = penalty + ((fitted.scales.mean(1) - start) * sizes).square().sum() / points
        return problem.loss(sum(problem.parts(fitted), problem.offset.new_zeros(()))) + penalty

    own = problem.terms.gather(1, problem.labels.expand(len(start), 1, -1))
    # The lead of a term's best class over the label, among the points where there is one.
    lead = problem.terms.where(present, -torch.inf).amax(1) - own[:, 0]
    sizes = (lead.clamp_max(100).sum(1) / (lead > 0).sum(1).clamp_min(1)).where(lead.any(1), 2) / 2
    first = start * sizes
    zeros = map(start.new_zeros, [(len(start), classes), (classes,), (classes, len(problem.z))])
    return weights(
        *minimise(loss, torch.where(signed, first, first.clamp_min(0.04).sqrt()), *zeros)
    )


def validate(
    problem: Problem, fold: Tensor, base: Tensor, biases: bool, slopes: bool
) -> Validated:
    """Cross-validate, and shrink towards the scales `base`, (T,), under a temperature.

    The temperature stays if it helps the folds that it was not fitted on. The rest is stacked on
    it: the scales, the bias and the correction each get the share, from 0 to 1, that serves the
    held-out folds best.
    """
    logits = problem.scaled(base)
    tempered, parts = logits.clone(), logits.new_zeros(3, *logits.shape)
    for held in fold.unique() if len(fold.unique()) > 1 else ():
        rest = problem.select(fold != held)
        factor = temperature(rest, logits[:, fold != held])
        tempered[:, fold == held] *= factor
        fitted = fit_weights(rest, factor * base, biases, slopes)
        for total, part in zip(parts, problem.select(fold == held).parts(fitted), strict=True):
            total[:, fold == held] = part
    factor = temperature(problem, logits)
    fitted = fit_weights(problem, factor * base, biases, slopes)
    if problem.loss(tempered) < problem.loss(logits):
        logits, base = tempered, factor * base
    parts[0] -= logits

    def stacked(angles: Tensor) -> Tensor:
        return logits + torch.tensordot(angles.sin().square(), parts, 1)

    (angles,) = minimise(lambda a: problem.loss(stacked(a)), logits.new_full((3,), 0.8), steps=15)
    shares = angles.sin().square() * (len(fold.unique()) > 1)
    kept = (
        base.unsqueeze(1).lerp(fitted.scales, shares[0]),
        shares[1] * fitted.bias,
        shares[2] * fitted.correction,
    )
    return Validated(Weights(*kept), logits + torch.tensordot(shares, parts, 1), shares)
