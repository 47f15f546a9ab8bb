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


def lovasz_softmax(
    probs: Tensor, labels: Tensor, *, ignore_index: int = -100, weight: Tensor | None = None
) -> Tensor:
    """A convex surrogate of 1 − IoU, averaged over the classes present in the whole batch.

    Arguments:
        probs: Class probabilities, not logits.
        weight: Each class's weight in that average, (C,).
    """
    labels, ignored = _targets(probs, labels, ignore_index)
    probs = _by_class(probs, ignored)
    if can_read(probs) and probs.numel():
        low, high = (float(bound) for bound in probs.detach().aminmax())
        if low < 0 or high > 1.01:
            raise ValueError(
                f"Expected probabilities from 0 to 1, received values from {low:.3g} to "
                f"{high:.3g}. If they are logits, pass logits.softmax(1)."
            )
    return _lovasz(probs, *_flat(labels, ignored, probs), _class_weights(weight, probs))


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
    labels, ignored = _targets(logits, labels, ignore_index)
    log_probs = _by_class(logits, ignored).log_softmax(0)
    return _focal(
        log_probs, *_flat(labels, ignored, log_probs), _class_weights(weight, log_probs), gamma
    )


def discriminative_loss(
    logits: Tensor,
    labels: Tensor,
    *,
    gamma: float = 2.0,
    ignore_index: int = -100,
    weight: Tensor | None = None,
) -> Tensor:
    """``lovasz_softmax`` + ``focal_loss``, from one log-softmax."""
    return discriminative_term(logits, *_targets(logits, labels, ignore_index), gamma, weight)


def generative_loss(
    class_log_density: Tensor, labels: Tensor, features: int, *, ignore_index: int = -100
) -> Tensor:
    """The mean of −log p(x | y) / D, with y the point's own class and D = ``features``."""
    if features < 1:
        raise ValueError(f"Expected features to be the width D ≥ 1, received {features}.")
    targets = _targets(class_log_density, labels, ignore_index)
    return generative_term(class_log_density, *targets) / features


def discriminative_term(
    logits: Tensor, labels: Tensor, ignored: Tensor, gamma: float, weight: Tensor | None
) -> Tensor:
    """`discriminative_loss` for labels that are known to be classes, wherever not `ignored`."""
    log_probs = _by_class(logits, ignored).log_softmax(0)
    targets, weight = _flat(labels, ignored, log_probs), _class_weights(weight, log_probs)
    return _focal(log_probs, *targets, weight, gamma) + _lovasz(log_probs.exp(), *targets, weight)


def generative_term(density: Tensor, labels: Tensor, ignored: Tensor) -> Tensor:
    """The mean of −log p(x | y), for labels as in `discriminative_term`."""
    own = at_least_float32(density.gather(1, labels.masked_fill(ignored, 0).unsqueeze(1)))
    count = (ignored.numel() - ignored.sum()).clamp_min(1)
    return own.masked_fill(ignored.unsqueeze(1), 0).sum() / -count


def _lovasz(probs: Tensor, labels: Tensor, mass: Tensor, weight: Tensor | None) -> Tensor:
    residual = probs.scatter_add(0, labels.unsqueeze(0), -mass.unsqueeze(0))
    fast = can_read(probs) and probs.dtype == torch.float32
    slopes = (slopes_by_radix if fast else slopes_by_sorting)(residual.detach(), labels, mass > 0)
    present = mass.new_zeros(len(probs)).scatter_add(0, labels, mass).sign()
    return _mean((slopes * residual).sum(1), present if weight is None else weight * present)


def _focal(
    log_probs: Tensor, labels: Tensor, mass: Tensor, weight: Tensor | None, gamma: float
) -> Tensor:
    if not gamma >= 0:
        raise ValueError(f"Expected gamma ≥ 0, received {gamma}. Use 0 for the cross-entropy.")
    own = log_probs.gather(0, labels.unsqueeze(0))
    if weight is not None:
        mass = weight[labels] * mass
        own = own.masked_fill(mass == 0, 0)  # a class of no weight may be impossible
    # The floor keeps the gradient finite at p = 1 when γ < 1.
    missed = (-own.expm1()).clamp_min(1e-12)
    return -_mean(own * missed**gamma, mass)


def _mean(values: Tensor, weights: Tensor) -> Tensor:
    return (values * (weights / weights.sum().clamp_min(1e-30))).sum()


def _targets(scores: Tensor, labels: Tensor, ignore_index: int) -> tuple[Tensor, Tensor]:
    """The labels, and the mask of those that do not count."""
    labels = as_ids(labels)
    check_shapes(scores, labels)
    if can_read(labels):
        return check_labels(labels, scores.shape[1], ignore_index), labels == ignore_index
    return labels, ~labelled(labels, scores.shape[1], ignore_index)


def _flat(labels: Tensor, ignored: Tensor, like: Tensor) -> tuple[Tensor, Tensor]:
    """Labels that are safe to index with, (N,), and 1 for each that counts."""
    return labels.masked_fill(ignored, 0).flatten(), (~ignored).flatten().to(like.dtype)


def _by_class(scores: Tensor, ignored: Tensor) -> Tensor:
    """Scores as (C, N), in which a softmax vectorises, with zeros for the ignored points."""
    scores = at_least_float32(scores).movedim(1, 0).flatten(1).contiguous()
    return torch.where(ignored.flatten(), 0, scores)


def _class_weights(weight: Tensor | None, scores: Tensor) -> Tensor | None:
    if weight is None:
        return None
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
