"""Weights and biases that turn scores into probabilities that hold on unseen scans."""

import torch
from torch import Tensor

from .labels import check_labels, check_shapes, labelled
from .precision import FixedPrecision
from .scaling import Scores, fit_across_scans, fit_scaling

__all__ = ["Calibration", "fit_temperature"]


class Calibration(FixedPrecision):
    """What was fitted on held-out data, kept apart from the optimiser's parameters.

    Attributes:
        weight, host_weight, bias: Per class, of the log-density and of a host's log-softmax, (C,).
        typical, spread: The median of held-out novelty, and its distance to the 90th percentile.
        active: 1 from a calibration until the next update, otherwise 0.
    """

    weight: Tensor
    host_weight: Tensor
    bias: Tensor
    typical: Tensor
    spread: Tensor
    active: Tensor

    def __init__(self, num_classes: int) -> None:
        super().__init__()
        for name in "weight", "host_weight", "bias":
            self.register_buffer(name, torch.zeros(num_classes, dtype=torch.float32))
        for name, value in ("typical", 0.0), ("spread", 1.0), ("active", 0.0):
            self.register_buffer(name, torch.tensor(value, dtype=torch.float32))

    def novelty_range(self, features: int) -> tuple[Tensor, Tensor]:
        """`typical` and `spread`, or with no calibration what whitened features roughly give."""
        active = self.active > 0.5
        return self.typical.where(active, 1.4), self.spread.where(active, 0.25 + features**-0.5)


def fit_temperature(
    logits: Tensor,
    labels: Tensor,
    *,
    bias: bool = False,
    ignore_index: int = -100,
    weights: Tensor | None = None,
    groups: Tensor | None = None,
) -> tuple[float, Tensor]:
    """Temperature scaling, the cheap baseline: T and b for softmax(logits / T + b).

    Args:
        logits: Logits, not probabilities, (N, C) or (B, C, *).
        labels: (N,) or (B, *).
        bias: Fit a bias per class too. Either way an ignored channel's bias rules it out.
        weights: Each point's weight, shaped as `labels`.
        groups: Each point's scan, shaped as `labels` and numbered in recording order. With them,
            T and b keep only what carries over from some scans to others.

    Returns:
        T > 0, and b, (C,).
    """
    classes = logits.shape[1]
    labels = check_labels(labels, classes, ignore_index)
    check_shapes(logits, labels)
    if groups is not None and groups.shape != labels.shape:
        raise ValueError(
            f"Expected groups of shape {tuple(labels.shape)}, received {tuple(groups.shape)}. "
            "Give each point its scan."
        )
    keep = labelled(labels, classes, ignore_index) & ~logits.isnan().any(1)
    if not keep.any():
        raise ValueError("Expected labelled points, received none. Check ignore_index.")
    valid = torch.arange(classes) != ignore_index
    scores = logits.detach().movedim(1, -1)[keep].float().cpu().masked_fill(~valid, -torch.inf)
    sample = Scores(
        scores.log_softmax(1).nan_to_num(-1e4).clamp_min(-1e4).unsqueeze(0),
        labels[keep].cpu(),
        torch.ones(len(scores)) if weights is None else weights[keep].cpu(),
        valid.expand_as(scores),
    )
    anchor = torch.zeros(classes)
    if groups is None:
        scale, shift = fit_scaling(sample, anchor, class_biases=bias)
    else:
        scans, usual = groups[keep].cpu(), torch.ones(1, classes)
        scale, shift = fit_across_scans(sample, scans, anchor, usual, class_biases=bias)
    return 1 / scale[0, 0].item(), shift.masked_fill(~valid, -1e4).to(logits.device)
