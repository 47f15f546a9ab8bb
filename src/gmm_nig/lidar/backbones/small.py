"""A range-view U-Net that trains in minutes on a CPU."""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .layers import FEATURES, unit

__all__ = ["SmallNet"]


class SmallNet(nn.Module):
    """A four-level U-Net: (B, in_channels, H, W) -> logits (B, num_classes, H, W).

    Arguments:
        dropout: The share of channels dropped below the full resolution, for MC Dropout too.
    """

    def __init__(self, in_channels: int = 5, num_classes: int = 20, dropout: float = 0.1) -> None:
        super().__init__()
        widths = (16, 32, 48, 64)
        self.stem = unit(in_channels, widths[0])
        self.down = nn.ModuleList(
            nn.Sequential(unit(fine, coarse, stride=2), unit(coarse, coarse))
            for fine, coarse in pairwise(widths)
        )
        self.up = nn.ModuleList(
            unit(coarse + fine, fine) for coarse, fine in pairwise(widths[:0:-1])
        )
        self.dropout = nn.Dropout2d(dropout)
        self.fuse = unit(widths[0] + widths[1], FEATURES, kernel=1)
        self.classifier = nn.Conv2d(FEATURES, num_classes, 1)

    def forward(self, image: Tensor) -> Tensor:
        skips = [self.stem(image.contiguous(memory_format=torch.channels_last))]
        for down in self.down:
            skips.append(down(skips[-1]))
        x = skips.pop()
        for up in self.up:
            x = up(_join(self.dropout(x), self.dropout(skips.pop())))
        return self.classifier(self.fuse(_join(x, skips.pop())))


def _join(coarse: Tensor, fine: Tensor) -> Tensor:
    return torch.cat([F.interpolate(coarse, fine.shape[-2:]), fine], 1)
