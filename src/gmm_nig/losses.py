"""The training losses: Lovász-Softmax, focal and generative.

Each takes scores (N, C) with labels (N,), or (B, C, *) with (B, *), and returns a scalar in at
least float32. Ignored points count for nothing, whatever their scores hold; with no labelled
point the loss is a 0 that can be backpropagated. A label out of range is an error on the CPU,
and is ignored on other devices and in compiled code, where a check would stall.
"""

import torch
from torch import Tensor

from .kernels.lovasz import slopes_by_radix, slopes_by_sorting
from .support.checks import as_ids, can_read, check_labels, check_shapes, labelled
from .support.precision import at_least_float32

__all__ = ["discriminative_loss", "focal_loss", "generative_loss", "lovasz_softmax"]


def lovasz_softmax(
    probs: Tensor, labels: Tensor, *, ignore_index: int = -100, weight: Tensor | None = None
) -> Tensor:
    """A convex surrogate of 1 − IoU, averaged over the classes present in the whole batch.

    Arguments:
        probs: Class probabilities, not logits.
        weight: Each class's weight in that average, (C,).
    """
    labels, valid = _targets(probs, labels, ignore_index)
    probs = _by_class(probs, valid)
    if can_read(probs) and probs.numel():
        low, high = (float(bound) for bound in probs.detach().aminmax())
        if low < 0 or high > 1.01:
            raise ValueError(
                f"Expected probabilities from 0 to 1, received values from {low:.3g} to "
                f"{high:.3g}. If they are logits, pass logits.softmax(1)."
            )
    return _lovasz(probs, labels, valid, _class_weights(weight, probs))


def focal_loss(
    logits: Tensor,
    labels: Tensor,
    *,
    gamma: float = 2.0,
    ignore_index: int = -100,
    weight: Tensor | None = None,
) -> Tensor:
    """The mean of −(1 − p)^γ·log p, with p the probability of the point's own class.

    Arguments:
        gamma: γ ≥ 0. At 0 this is ``cross_entropy``, with or without weights.
        weight: The weight of each class's points in the mean, (C,).
    """
    labels, valid = _targets(logits, labels, ignore_index)
    log_probs = _by_class(logits, valid).log_softmax(0)
    return _focal(log_probs, labels, valid, _class_weights(weight, log_probs), gamma)


def discriminative_loss(
    logits: Tensor,
    labels: Tensor,
    *,
    gamma: float = 2.0,
    ignore_index: int = -100,
    weight: Tensor | None = None,
) -> Tensor:
    """``lovasz_softmax`` + ``focal_loss``, from one log-softmax."""
    labels, valid = _targets(logits, labels, ignore_index)
    log_probs = _by_class(logits, valid).log_softmax(0)
    weight = _class_weights(weight, log_probs)
    focal = _focal(log_probs, labels, valid, weight, gamma)
    return focal + _lovasz(log_probs.exp(), labels, valid, weight)


def generative_loss(
    class_log_density: Tensor, labels: Tensor, features: int, *, ignore_index: int = -100
) -> Tensor:
    """The mean of −log p(x | y) / D, with y the point's own class and D = ``features``."""
    if features < 1:
        raise ValueError(f"Expected features to be the width D ≥ 1, received {features}.")
    flat, valid = _targets(class_log_density, labels, ignore_index)
    own = at_least_float32(
        class_log_density.gather(1, flat.view(labels.shape).unsqueeze(1)).flatten()
    )
    return _mean(-own, valid.to(own.dtype)) / features


def _lovasz(probs: Tensor, labels: Tensor, valid: Tensor, weight: Tensor) -> Tensor:
    mass = valid.to(probs.dtype)
    residual = probs.scatter_add(0, labels.unsqueeze(0), -mass.unsqueeze(0))
    fast = can_read(probs) and probs.dtype == torch.float32
    slopes = (slopes_by_radix if fast else slopes_by_sorting)(residual.detach(), labels, valid)
    present = torch.zeros_like(weight).scatter_add(0, labels, mass) > 0
    return _mean((slopes * residual).sum(1), weight * present)


def _focal(
    log_probs: Tensor, labels: Tensor, valid: Tensor, weight: Tensor, gamma: float
) -> Tensor:
    if not gamma >= 0:
        raise ValueError(f"Expected gamma ≥ 0, received {gamma}. Use 0 for the cross-entropy.")
    own = log_probs.gather(0, labels.unsqueeze(0)).squeeze(0)
    # The floor keeps the gradient finite at p = 1 when γ < 1.
    missed = (-own.expm1()).clamp_min(1e-12)
    return _mean(-own * missed**gamma, weight[labels] * valid)


def _mean(values: Tensor, weights: Tensor) -> Tensor:
    total = weights.sum()
    return (torch.where(weights > 0, values, 0) * weights).sum() / torch.where(total > 0, total, 1)


def _targets(scores: Tensor, labels: Tensor, ignore_index: int) -> tuple[Tensor, Tensor]:
    """Flat labels that are safe to index with, and the mask of those that count."""
    labels = as_ids(labels)
    check_shapes(scores, labels)
    if can_read(labels):
        check_labels(labels, scores.shape[1], ignore_index)
    valid = labelled(labels, scores.shape[1], ignore_index)
    return (labels * valid).flatten(), valid.flatten()


def _by_class(scores: Tensor, valid: Tensor) -> Tensor:
    """Scores as (C, N), in which a softmax vectorises, with zeros for the ignored points."""
    return torch.where(valid, at_least_float32(scores).movedim(1, 0).flatten(1).contiguous(), 0)


def _class_weights(weight: Tensor | None, scores: Tensor) -> Tensor:
    if weight is None:
        return scores.new_ones(len(scores))
    weight = torch.as_tensor(weight)
    if weight.shape != scores.shape[:1]:
        raise ValueError(
            f"Expected one weight for each of {len(scores)} classes, "
            f"received shape {tuple(weight.shape)}."
        )
    if can_read(weight) and not (weight.isfinite() & (weight >= 0)).all():
        raise ValueError(
            f"Expected finite class weights ≥ 0, received {weight.tolist()}. "
            "For inverse frequencies, add a small constant to each frequency first."
        )
    return weight.to(scores, non_blocking=weight.is_cpu)
