"""Temperature scaling, the cheap baseline."""

import torch
from torch import Tensor

from ..formulas import LOG_FLOOR
from ..support.checks import check_labels, check_shapes, labelled
from ..support.precision import on_cpu
from .places import Places
from .weights import Problem, Weights, agreed, fit_weights, temperature


@on_cpu()
def fit_temperature(
    logits: Tensor,
    labels: Tensor,
    *,
    bias: bool = False,
    ignore_index: int = -100,
    weights: Tensor | None = None,
    groups: Tensor | None = None,
) -> tuple[float, Tensor]:
    """T and b for softmax(logits / T + b).

    Args:
        logits: Logits, not probabilities, (N, C) or (B, C, *).
        labels: (N,) or (B, *).
        bias: Fit a bias per class too. Either way an ignored channel's bias rules it out.
        weights: Each point's weight, shaped as `labels`.
        groups: Each point's scan, shaped as `labels` and numbered in recording order. With them,
            T and b keep only what carries over from one half of the scans to the other.

    Returns:
        T > 0, and b, (C,).
    """
    classes = logits.shape[1]
    labels = check_labels(labels, classes, ignore_index).to(logits.device)
    check_shapes(logits, labels)
    if groups is not None and groups.shape != labels.shape:
        raise ValueError(
            f"Expected groups of shape {tuple(labels.shape)}, received {tuple(groups.shape)}. "
            "Give each point its scan."
        )
    keep = labelled(labels, classes, ignore_index) & ~logits.isnan().any(1)
    if not keep.any():
        raise ValueError("Expected labelled points, received none. Check ignore_index.")
    ignored = torch.arange(classes) == ignore_index
    scores = logits.movedim(1, -1)[keep].float().cpu().masked_fill(ignored, -torch.inf)
    scores = scores.log_softmax(1).nan_to_num(LOG_FLOOR).clamp_min(LOG_FLOOR).T.contiguous()
    mass = torch.ones_like(scores[0]) if weights is None else weights.cpu()[keep.cpu()].float()
    offset = torch.zeros_like(scores[:, :1]).masked_fill(ignored.unsqueeze(1), -torch.inf)
    problem = Problem(scores.unsqueeze(0), scores[:0], offset, labels[keep].cpu(), mass)
    scans = None if groups is None else groups.cpu()[keep.cpu()].unique(return_inverse=True)[1]

    def stages(some: Problem) -> list[Weights]:
        factor = temperature(some, some.terms[0]).view(1)
        return [some.shared(factor), fit_weights(some, factor, biases=bias)]

    fitted = stages(problem)[-1]
    if scans is not None and scans.any():
        each = scans.unique()
        halves = Places(each, each, each * 2 // len(each), len(each))
        fitted = agreed(problem, problem.shared(mass.new_ones(1)), stages, scans, halves).weights
    shift = fitted.bias.masked_fill(ignored, LOG_FLOOR).to(logits.device)
    return 1 / max(fitted.scales[0, 0].item(), 1e-6), shift
