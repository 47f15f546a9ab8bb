"""Lining up a classifier's input, its output and the labels, point for point."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..labels import widen_labels
from ..points import is_grid
from .finding import Layer

__all__ = ["match_labels", "per_point", "shrink_labels"]


def per_point(layer: Layer, features: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
    """Features and logits with channels on axis 1, and one feature vector for each output.

    A convolution's output gets the features under the middle of its kernel.
    """
    if isinstance(layer, nn.Linear):
        return features.movedim(-1, 1), logits.movedim(-1, 1)
    if layer.padding == "same":
        return features, logits
    for axis, size in enumerate(logits.shape[2:]):
        padding = 0 if isinstance(layer.padding, str) else layer.padding[axis]
        reach = layer.dilation[axis] * (layer.kernel_size[axis] - 1)
        if reach != 2 * padding or layer.stride[axis] != 1:
            middle = torch.arange(size, device=features.device) * layer.stride[axis]
            middle = (middle + reach // 2 - padding).clamp(0, features.shape[axis + 2] - 1)
            features = features.index_select(axis + 2, middle)
    return features, logits


def match_labels(labels: Tensor, features: Tensor) -> Tensor:
    """Labels beside the features: one for each point, or an image of them at any size."""
    labels = widen_labels(labels).to(features.device)
    shape = features.shape[:1] + features.shape[2:]
    if labels.ndim == features.ndim and labels.shape[1] == 1:
        labels = labels.squeeze(1)
    if not is_grid(features) and labels.shape == shape[:1]:
        labels = labels.view(shape)
    if labels.shape == shape:
        return labels
    if features.ndim == 4 and labels.ndim == 3 and len(labels) == shape[0] and is_grid(features):
        taller, wider = (labels.shape[axis] - shape[axis] for axis in (1, 2))
        if taller * wider >= 0:
            return labels
    raise ValueError(
        f"Expected labels of shape {tuple(shape)}, one for each of the classifier's outputs, "
        f"received {tuple(labels.shape)}. Pass the labels of the voxels or pixels that the model "
        "saw in its latest forward pass; only image grids are resized."
    )


def shrink_labels(labels: Tensor, features: Tensor) -> Tensor:
    """Matched labels at the features' resolution, by nearest neighbour."""
    if labels.shape[1:] == features.shape[2:]:
        return labels
    grid = F.interpolate(labels.unsqueeze(1).float(), features.shape[2:], mode="nearest-exact")
    return grid.squeeze(1).long()
