"""Layers that the backbones share."""

import torch
from einops import rearrange
from torch import Tensor, nn
from torch.nn import functional as F

__all__ = ["FEATURES", "TransformerBlock", "attend", "pad_to", "unit"]

FEATURES = 64


def unit(
    inputs: int, outputs: int, kernel: int = 3, dilation: int = 1, stride: int = 1
) -> nn.Sequential:
    """A padded convolution, a leaky ReLU and a batch norm, in SalsaNext's order."""
    padding = dilation * (kernel - 1) // 2
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, kernel, stride, padding, dilation),
        nn.LeakyReLU(inplace=True),
        nn.BatchNorm2d(outputs),
    )


def pad_to(image: Tensor, rows: int, columns: int) -> Tensor:
    """Add empty pixels below and to the right, up to multiples of ``rows`` and ``columns``."""
    padded = F.pad(image, (0, -image.shape[3] % columns, 0, -image.shape[2] % rows))
    return padded.contiguous(memory_format=torch.channels_last)


def attend(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """Attention over tokens, (B, *, width), with 64 channels to a head."""
    q, k, v = (rearrange(x, "b ... (h d) -> b h (...) d", d=64) for x in (queries, keys, values))
    return F.scaled_dot_product_attention(q, k, v).transpose(1, 2).reshape(queries.shape)


class TransformerBlock(nn.Module):
    """Two pre-norm residual branches over (B, *, width), each skipped by a share of the batch."""

    def __init__(self, width: int, attention: nn.Module, mlp: nn.Module, skip: float) -> None:
        super().__init__()
        self.attention = nn.Sequential(nn.LayerNorm(width), attention)
        self.mlp = nn.Sequential(nn.LayerNorm(width), mlp)
        self.skip = skip

    def forward(self, x: Tensor) -> Tensor:
        for branch in self.attention, self.mlp:
            keep = F.dropout(x.new_ones(len(x), *[1] * (x.ndim - 1)), self.skip, self.training)
            x = x + keep * branch(x)
        return x
