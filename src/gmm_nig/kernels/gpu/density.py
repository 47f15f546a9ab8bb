"""The density on a GPU: one launch each way."""

from typing import Any

from torch import Tensor

from ..parameters import Mixture
from . import passes
from .launch import launch_tiles, mixture_arguments, strided

__all__ = ["backward", "forward"]


def forward(features: Tensor, mixture: Mixture, out: Tensor) -> None:
    """Fill out, (B, C, S), with the class log-densities of features, (B, F, S)."""
    _run(passes.forward, mixture, x=features, out=out)


def backward(features: Tensor, mixture: Mixture, upstream: Tensor, out: Tensor) -> None:
    """Fill out, (B, F, S), with the features' gradient under upstream, (B, C, S)."""
    _run(passes.backward, mixture, x=features, up=upstream, out=out)


def _run(kernel: Any, mixture: Mixture, **planes: Tensor) -> None:
    given = strided(**planes) | mixture_arguments(mixture)
    launch_tiles(kernel, given, *mixture.components.mean.shape)
