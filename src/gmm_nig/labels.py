"""What counts as a label."""

import torch
from torch import Tensor

__all__ = ["check_labels", "check_shapes", "labelled", "widen_labels"]


def widen_labels(labels: Tensor) -> Tensor:
    """Labels as int64, in which -100 and 255 compare truly. Reads no value, so never waits."""
    if not isinstance(labels, Tensor):
        raise ValueError(
            f"Expected labels as a tensor, received {type(labels).__name__}. "
            "Pass torch.as_tensor(labels)."
        )
    if labels.is_floating_point() or labels.is_complex():
        raise ValueError(
            f"Expected integer class ids as labels, received {labels.dtype}. "
            "Pass labels.long(), or labels.argmax(1) if they are one-hot."
        )
    return labels.long()


def labelled(labels: Tensor, num_classes: int, ignore_index: int) -> Tensor:
    """The mask of labels that are in range and not ignored, without waiting on the device."""
    labels = widen_labels(labels)
    return (labels >= 0) & (labels < num_classes) & (labels != ignore_index)


def check_labels(labels: Tensor, num_classes: int, ignore_index: int) -> Tensor:
    """Labels as int64, after refusing any that is neither a class nor ``ignore_index``."""
    labels = widen_labels(labels)
    stray = ((labels < 0) | (labels >= num_classes)) & (labels != ignore_index)
    if not stray.any():
        return labels
    values = torch.unique(labels[stray])
    # A uint32 label with a large instance id is negative once it has been read as int32.
    packed = values[values.abs() > 0xFFFF]
    if len(packed):
        value = int(packed[0])
        remedy = (
            "The upper 16 bits may hold an instance id, as in SemanticKITTI: "
            f"take labels & 0xFFFF (here {value & 0xFFFF}), then map raw ids to classes."
        )
    else:
        value = int(values[0])
        remedy = (
            f"If it marks unlabelled points, pass ignore_index={value}; "
            "otherwise map raw ids to classes, or raise num_classes."
        )
    raise ValueError(
        f"Expected labels from 0 to {num_classes - 1} or ignore_index={ignore_index}, "
        f"received {value} ({int(stray.sum())} out of range in all). {remedy}"
    )


def check_shapes(scores: Tensor, labels: Tensor) -> None:
    """Refuse labels that are not one for each point of scores, (N, C) or (B, C, *)."""
    if scores.ndim < 2 or labels.shape != scores.shape[:1] + scores.shape[2:]:
        raise ValueError(
            "Expected scores (N, C) with labels (N,), or (B, C, *) with (B, *), received "
            f"{tuple(scores.shape)} with {tuple(labels.shape)}. "
            "Put the classes on axis 1 of the scores, and give each point one label."
        )
