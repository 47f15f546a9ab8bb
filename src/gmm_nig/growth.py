"""Room in a head for classes that it, and its host's classifier, were not built with."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from . import kernels
from .calibration import Calibration
from .mixture import ClassMixture

__all__ = ["keep_odds", "resize", "tempering", "usual_bias", "widen"]


@torch.inference_mode(False)
@torch.no_grad()
def resize(head: Any, classes: int, added: int) -> None:
    """Set a head's number of classes, of which the last `added` came later. New ones are empty."""
    device = head.bias.device
    parts = {
        "mixture": ClassMixture(head.width, classes, head.components, head.config),
        "calibration": Calibration(classes),
    }
    for name, part in parts.items():
        old = getattr(head, name)
        for target, source in zip(part.buffers(), old.buffers(), strict=True):
            _copy_rows(target, source)
        setattr(head, name, part.to(device).train(head.training))
    bias = head.bias.new_zeros(classes)
    _copy_rows(bias, head.bias)
    head.bias = nn.Parameter(bias, head.bias.requires_grad)
    head.num_classes, head.added, head._replay = classes, added, None
    head.register_buffer("added_classes", bias.new_tensor(added) if added else None)


def widen(head: Any, features: Tensor, logits: Tensor | None) -> Tensor | None:
    """A host's logits, (N, C) or (B, C, *), with one more for each class that the head gained.

        logit_c = log Σ_host exp(logit) + 2/√D·(d_c − max_host d)

    So the odds of an added class against all of the host's come from the densities alone, and the
    odds among the host's classes stay as they were.
    """
    if logits is None or not head.added or logits.shape[1] != head.num_classes - head.added:
        return logits
    own, shape = logits.shape[1], (-1, *[1] * (logits.ndim - 2))
    density = kernels.class_log_density(features.detach(), head.mixture.density(head.projection))
    density = density.masked_fill(~head.mixture.seen.view(shape), -math.inf)
    lead = (density[:, own:] - density[:, :own].amax(1, keepdim=True)).nan_to_num(-1e4, 1e4, -1e4)
    total = logits.float().masked_fill(~head.valid[:own].view(shape), -math.inf).logsumexp(1, True)
    return torch.cat([logits.float(), total + tempering(head.width) * lead], 1)


def usual_bias(head: Any, bias: Tensor, among: Tensor) -> Tensor:
    """What a new class's odds are against. With no host, biases hold the class frequencies."""
    return (torch.mean if head.hosted else torch.max)(bias[among])


def keep_odds(head: Any, calibration: Calibration, labels: Tensor) -> None:
    """Carry into a new calibration the odds of the added classes that its `labels` lack."""
    seen, old, new = head.mixture.seen.cpu(), head.readout().bias.detach().cpu(), calibration.bias
    added = torch.arange(head.num_classes) >= head.num_classes - head.added
    absent = added & (labels.bincount(minlength=head.num_classes) == 0)
    rise = usual_bias(head, new, seen & ~added) - usual_bias(head, old, seen & ~added)
    new[absent] = old[absent] + rise


def tempering(width: int) -> float:
    """The weight that a log-density over this many correlated features roughly deserves."""
    return min(1.0, 2 / math.sqrt(width))


def _copy_rows(target: Tensor, source: Tensor) -> None:
    rows = slice(min(len(target), len(source))) if target.ndim else ...
    target[rows] = source[rows].to(target.device)
