"""The labels of a training batch, checked without making a step wait for the device."""

import torch
from torch import Tensor, nn

from .checks import can_read, check_labels, labelled
from .layout import Layout, match_labels, resample
from .points import finite


class Targets(nn.Module):
    """A label out of range is an error at once on the CPU, and otherwise at the next `report`.

    Attributes:
        strays: The lowest and the highest such label since the last report; 0 is never one.
    """

    strays: Tensor

    def __init__(self, ignore_index: int) -> None:
        super().__init__()
        self.ignore_index = ignore_index
        self.register_buffer("strays", torch.zeros(2, dtype=torch.int64), persistent=False)

    def forward(
        self, features: Tensor, labels: Tensor, classes: int, layout: Layout | None
    ) -> tuple[Tensor, Tensor]:
        """The labels at their own size, and flat at the features'; C for points to pass over.

        A batch that is mostly not finite has overflowed, and its other points are huge: all go.
        """
        labels, shape = match_labels(labels, features), features.shape[:1] + features.shape[2:]
        if layout is not None and layout.mask is not None:
            labels = labels.where(
                resample(layout.mask.view(shape), labels.shape), self.ignore_index
            )
        wanted = labelled(labels, classes, self.ignore_index)
        if can_read(labels):
            check_labels(labels, classes, self.ignore_index)
        else:
            stray = labels.where(~wanted & (labels != self.ignore_index), 0).flatten()
            stray = torch.cat([stray, self.strays])
            self.strays.copy_(torch.stack([stray.amin(), stray.amax()]))
        fine = labels.where(wanted, classes)
        coarse = resample(fine, shape)
        usable = (coarse < classes) & finite(features.detach())
        coarse = coarse.where(usable & (2 * usable.sum() >= (coarse < classes).sum()), classes)
        return coarse if fine.shape == shape else fine, coarse.flatten()

    def report(self, classes: int) -> None:
        """Raise for the labels that were passed over on a GPU or in compiled code."""
        if self.strays.any():
            strays = self.strays.clone()
            self.strays.zero_()
            check_labels(strays, classes, self.ignore_index)
