"""SalsaNext (Cortinhal, Tzelepis and Aksoy, 2020)."""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .layers import FEATURES, pad_to, unit

__all__ = ["Residual", "SalsaNext", "context"]


class SalsaNext(nn.Module):
    """A U-Net of dilated convolutions: (B, in_channels, H, W) -> logits (B, num_classes, H, W).

    Arguments:
        dropout: The share of channels dropped in every block but the first and the last.
    """

    def __init__(self, in_channels: int = 5, num_classes: int = 20, dropout: float = 0.2) -> None:
        super().__init__()
        self.context = context(in_channels)
        self.down = nn.ModuleList(Residual(*w) for w in pairwise((32, 64, 128, 256, 256)))
        self.bottom = Residual(256, 256)
        self.up = nn.ModuleList(_Fusion(*w) for w in [(320, 128), (288, 128), (160, 64), (80, 32)])
        self.dropout = nn.Dropout2d(dropout)
        self.projection = unit(32, FEATURES, kernel=1)
        self.classifier = nn.Conv2d(FEATURES, num_classes, 1)

    def forward(self, image: Tensor) -> Tensor:
        x, skips = self.context(pad_to(image, 16, 16)), []
        for level, down in enumerate(self.down):
            skips.append(x := down(x))
            x = F.avg_pool2d(self.dropout(x) if level else x, 3, 2, 1)
        x = self.dropout(self.bottom(x))
        for up in self.up:
            skip = skips.pop()
            drop = self.dropout if skips else nn.Identity()
            x = drop(up(drop(torch.cat([drop(F.pixel_shuffle(x, 2)), skip], 1))))
        return self.classifier(self.projection(x[..., : image.shape[2], : image.shape[3]]))


class Residual(nn.Module):
    """Three receptive fields, fused and added to a 1×1 shortcut."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.shortcut, self.fusion = _shortcut(inputs, outputs), _Fusion(inputs, outputs)

    def forward(self, x: Tensor) -> Tensor:
        return self.shortcut(x) + self.fusion(x)


def context(inputs: int) -> nn.Sequential:
    """The three 32-wide blocks at full resolution that open the network."""
    return nn.Sequential(_Context(inputs, 32), _Context(32, 32), _Context(32, 32))


class _Context(nn.Module):
    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.shortcut = _shortcut(inputs, width)
        self.body = nn.Sequential(unit(width, width), unit(width, width, dilation=2))

    def forward(self, x: Tensor) -> Tensor:
        x = self.shortcut(x)
        return x + self.body(x)


class _Fusion(nn.Module):
    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.chain = nn.ModuleList(
            [unit(inputs, width), unit(width, width, 3, 2), unit(width, width, 2, 2)]
        )
        self.merge = unit(3 * width, width, kernel=1)

    def forward(self, x: Tensor) -> Tensor:
        return self.merge(torch.cat([x := step(x) for step in self.chain], 1))


def _shortcut(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.Conv2d(inputs, outputs, 1), nn.LeakyReLU(inplace=True))
