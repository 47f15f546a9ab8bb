"""What is known about each point before any weight is applied."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from .. import kernels
from ..support.layout import Layout
from ..support.points import flat, rows
from .neighbourhoods import SCALES, has_neighbourhoods, kernel_points, neighbourhood_means

__all__ = ["LOG_FLOOR", "SMOOTHING", "Around", "Terms", "surroundings", "surroundings_at"]

LOG_FLOOR = -1e4  # stands in for log 0
SMOOTHING = 1e-4  # keeps a neighbourhood from ruling a class out


Around = tuple[Tensor, Tensor, Tensor]


class Terms(NamedTuple):
    """N points, flat. Those that are not `real` hold harmless values.

    Attributes:
        z: Whitened features, (N, D).
        density: d − max d of the class log-densities, (N, C); 0 for a class with no statistics.
        surprise: −max d / D, (N,).
        real: Whether the point is unmasked, and has finite features and usable logits, (N,).
        model: h, the log-probabilities that the model's logits give, (N, C); None without any.
        context: log(p̄ + 10⁻⁴), for the mean p̄ of exp(h) at each scale, (N, S, C).
        energy: The mean of −log Σ exp(logit) at the middle scale, (N,).
        covered: The share of exp(h) that is on classes with statistics, (N,).
    """

    z: Tensor
    density: Tensor
    surprise: Tensor
    real: Tensor
    model: Tensor | None = None
    context: Tensor | None = None
    energy: Tensor | None = None
    covered: Tensor | float = 1.0

    @classmethod
    def of(
        cls,
        z: Tensor,
        density: Tensor,
        present: Tensor,
        real: Tensor,
        around: Around | None,
        shortlist: int,
    ) -> "Terms":
        """From log-densities, (N, C), the classes that have them, and `surroundings`."""
        real = real & (density.where(present, 0).abs() < math.inf).all(1)
        z, density = z.where(real[:, None], 0), density.where(real[:, None], 0)
        if around is not None and shortlist < density.shape[1]:
            density = shortlisted(partial(density.gather, 1), around[0], present, shortlist)
        top = density.where(present, -math.inf).amax(1, keepdim=True)
        surprise = -top[:, 0] / z.shape[1]
        density = (density - top).where(present, 0)
        if around is None:
            return cls(z, density, surprise, real)
        return cls(z, density, surprise, real, *around, (around[0].exp() * present).sum(1))

    def select(self, index: Tensor) -> "Terms":
        return Terms._make(part[index] if isinstance(part, Tensor) else part for part in self)


def log_probs(logits: Tensor, valid: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """h over the valid classes, (N, C), the energy, (N,), and where both are defined, (N,)."""
    usable = (logits < math.inf).all(1) & (valid & (logits > -math.inf)).any(1)
    logits = logits.where(usable[:, None], 0).where(valid, -math.inf)
    h = logits.log_softmax(1)
    return h.clamp_min(LOG_FLOOR), h.amax(1) - logits.amax(1), usable


def surroundings(
    logits: Tensor, valid: Tensor, real: Tensor, layout: Layout
) -> tuple[Around, Tensor]:
    """`Terms.model`, `context` and `energy` of logits, (N, C); and the points that stay real."""
    h, energy, usable = log_probs(logits, valid)
    real = real & usable
    means = neighbourhood_means(torch.cat([h.exp(), energy[:, None]], 1), real, layout)
    context = (torch.stack([mean[:, :-1] for mean in means], 1) + SMOOTHING).log()
    return (h, context, means[SCALES // 2][:, -1]), real


def surroundings_at(
    logits: Tensor, valid: Tensor, real: Tensor, layout: Layout, index: Tensor
) -> Around:
    """`surroundings` of logits, (N, C) or (B, C, *), for the points at flat positions `index`."""
    if not has_neighbourhoods(layout):
        picked = Layout((len(index),), 1)
        return surroundings(rows(logits, index).float(), valid, real[index], picked)[0]
    if kernels.is_fused(logits) and not (logits.requires_grad and torch.is_grad_enabled()):
        points = kernel_points(layout._replace(mask=real))
        sums = kernels.neighbourhood_sums(logits, valid, index, points)
        means = sums[..., :-1] / sums[..., -1:].clamp_min(1)
        model = log_probs(rows(logits, index).float(), valid)[0]
        return model, (means[..., :-1] + SMOOTHING).log(), means[:, SCALES // 2, -1]
    model, context, energy = surroundings(flat(logits).float(), valid, real, layout)[0]
    return model[index], context[index], energy[index]


def shortlisted(
    score: Callable[[Tensor], Tensor], model: Tensor, present: Tensor, size: int
) -> Tensor:
    """The `score` of the model's likeliest classes, (N, size); the others get the least."""
    classes = model.where(present, -math.inf).topk(size).indices
    kept = score(classes)
    least = kept.where(present[classes], math.inf).amin(1, keepdim=True)
    return least.expand_as(model).scatter(1, classes, kept)
