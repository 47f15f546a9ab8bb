"""RangeFormer (Kong et al., 2023). It has no official code, so some details are our choice."""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .layers import FEATURES, TransformerBlock, attend, pad_to, unit

__all__ = ["RangeFormer"]

# Width, stride, reduction of the keys' grid, depth.
_STAGES = (128, 1, 8, 3), (128, 2, 4, 4), (320, 2, 2, 6), (512, 2, 1, 2)


class RangeFormer(nn.Module):
    """A pyramid transformer: (B, in_channels, H, W) -> logits (B, num_classes, H, W).

    Arguments:
        dropout: The share of channels dropped from each stage's output to the decoder.
    """

    def __init__(self, in_channels: int = 5, num_classes: int = 20, dropout: float = 0.1) -> None:
        super().__init__()
        self.embed = nn.Sequential(
            *(_pointwise(*w) for w in pairwise((in_channels, 64, 128, 128)))
        )
        self.stages, self.lateral = nn.ModuleList(), nn.ModuleList()
        skips = iter(torch.linspace(0, 0.1, sum(s[3] for s in _STAGES), device="cpu").tolist())
        inputs = 128
        for width, stride, reduction, depth in _STAGES:
            patches = _OnGrid(inputs, width, 3, stride, 1)
            blocks = [_block(width, reduction, next(skips)) for _ in range(depth)]
            self.stages.append(
                nn.Sequential(patches, nn.LayerNorm(width), *blocks, nn.LayerNorm(width))
            )
            self.lateral.append(nn.Sequential(nn.Dropout2d(dropout), nn.Conv2d(width, 256, 1)))
            inputs = width
        self.fuse = _pointwise(4 * 256, 256)
        self.projection = unit(256, FEATURES, kernel=1)
        self.classifier = nn.Conv2d(FEATURES, num_classes, 1)

    def forward(self, image: Tensor) -> Tensor:
        x, maps = self.embed(pad_to(image, 8, 8)).movedim(1, 3), []
        size = x.shape[1:3]
        for stage, lateral in zip(self.stages, self.lateral, strict=True):
            x = stage(x)
            maps.append(F.interpolate(lateral(x.movedim(3, 1)), size, mode="bilinear"))
        features = self.fuse(torch.cat(maps, 1))[..., : image.shape[2], : image.shape[3]]
        return self.classifier(self.projection(features))


class _OnGrid(nn.Conv2d):
    """A convolution over tokens laid out as (B, H, W, width)."""

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input.movedim(3, 1)).movedim(1, 3)


class _ReducedAttention(nn.Module):
    """Every token attends to a grid that is ``reduction`` times coarser."""

    def __init__(self, width: int, reduction: int) -> None:
        super().__init__()
        self.query, self.out = nn.Linear(width, width), nn.Linear(width, width)
        self.key_value = nn.Sequential()
        if reduction > 1:
            self.key_value.append(_OnGrid(width, width, reduction, reduction))
            self.key_value.append(nn.LayerNorm(width))
        self.key_value.append(nn.Linear(width, 2 * width))

    def forward(self, x: Tensor) -> Tensor:
        return self.out(attend(self.query(x), *self.key_value(x).chunk(2, -1)))


def _block(width: int, reduction: int, skip: float) -> TransformerBlock:
    hidden = 4 * width
    # The depthwise convolution is the tokens' only sense of position.
    local = _OnGrid(hidden, hidden, 3, padding=1, groups=hidden)
    mlp = nn.Sequential(nn.Linear(width, hidden), local, nn.GELU(), nn.Linear(hidden, width))
    return TransformerBlock(width, _ReducedAttention(width, reduction), mlp, skip)


def _pointwise(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.Conv2d(inputs, outputs, 1), nn.BatchNorm2d(outputs), nn.GELU())
