"""RangeViT (Ando et al., 2023), without its 3-D refiner."""

import torch
from einops import rearrange
from torch import Tensor, nn
from torch.nn import functional as F

from .layers import FEATURES, TransformerBlock, attend, pad_to, unit
from .salsanext import Residual, context

__all__ = ["RangeViT"]

_TOKEN = 384


class RangeViT(nn.Module):
    """ViT-S on 2×8 patches: (B, in_channels, H, W) -> logits (B, num_classes, H, W).

    Arguments:
        dropout: The share dropped in the transformer's MLPs.
        width: The channels of the convolutional stem and decoder.
        window: The training crop, which sizes the position table. A wider image is covered by
            overlapping windows, whose features are averaged.
    """

    def __init__(
        self,
        in_channels: int = 5,
        num_classes: int = 20,
        dropout: float = 0.1,
        *,
        width: int = 128,
        window: tuple[int, int] = (64, 384),
    ) -> None:
        super().__init__()
        self.columns = window[1]
        self.stem = nn.Sequential(context(in_channels), Residual(32, width))
        self.embed = nn.Sequential(
            nn.AvgPool2d((3, 9), (2, 8), (1, 4)), nn.Conv2d(width, _TOKEN, 1)
        )
        self.positions = nn.Parameter(
            0.02 * torch.randn(1, _TOKEN, window[0] // 2, window[1] // 8)
        )
        self.class_token = nn.Parameter(0.02 * torch.randn(1, 1, _TOKEN))
        blocks = (_block(dropout, 0.1 * depth / 11) for depth in range(12))
        self.encoder = nn.Sequential(*blocks, nn.LayerNorm(_TOKEN))
        self.expand = nn.Conv2d(_TOKEN, 16 * width, 1)
        self.decoder = nn.Sequential(unit(2 * width, width), unit(width, width, kernel=1))
        self.projection = unit(width, FEATURES, kernel=1)
        self.classifier = nn.Conv2d(FEATURES, num_classes, 1)

    def forward(self, image: Tensor) -> Tensor:
        total = image.shape[3]
        size = min(self.columns, total)
        starts = [*range(0, total - size, max(2 * size // 3, 1)), total - size]
        windows = self._features(torch.cat([image[..., s : s + size] for s in starts]))
        features = windows.new_zeros(len(image), *windows.shape[1:3], total)
        cover = windows.new_zeros(total)
        for start, part in zip(starts, windows.chunk(len(starts)), strict=True):
            features[..., start : start + size] += part
            cover[start : start + size] += 1
        return self.classifier(self.projection(features / cover))

    def _features(self, image: Tensor) -> Tensor:
        skip = self.stem(pad_to(image, 2, 8))
        grid = self.embed(skip)
        grid = grid + F.interpolate(self.positions, grid.shape[2:], mode="bilinear")
        tokens = torch.cat([self.class_token.expand(len(grid), -1, -1), grid.flatten(2).mT], 1)
        grid = self.encoder(tokens)[:, 1:].mT.reshape(grid.shape)
        pixels = rearrange(self.expand(grid), "b (c i j) h w -> b c (h i) (w j)", i=2, j=8)
        return self.decoder(torch.cat([pixels, skip], 1))[..., : image.shape[2], : image.shape[3]]


class _Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv, self.out = nn.Linear(_TOKEN, 3 * _TOKEN), nn.Linear(_TOKEN, _TOKEN)

    def forward(self, x: Tensor) -> Tensor:
        return self.out(attend(*self.qkv(x).chunk(3, -1)))


def _block(dropout: float, skip: float) -> TransformerBlock:
    hidden = 4 * _TOKEN
    mlp = nn.Sequential(
        nn.Linear(_TOKEN, hidden), nn.GELU(), nn.Linear(hidden, _TOKEN), nn.Dropout(dropout)
    )
    return TransformerBlock(_TOKEN, _Attention(), mlp, skip)
