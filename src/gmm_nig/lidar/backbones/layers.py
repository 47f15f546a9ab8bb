"""Layers that the backbones share."""

from torch import nn

__all__ = ["FEATURES", "unit"]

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
