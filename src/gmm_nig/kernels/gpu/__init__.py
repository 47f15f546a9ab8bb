"""The Triton backend: one launch for each call, and no wait for the device."""

from typing import Any

import torch
from torch import Tensor

from ..parameters import Mixture
from . import passes
from .tiles import POINTS, ROWS

__all__ = ["backward", "forward"]

_MAX_PROGRAMS = 1024  # Several for each multiprocessor of the largest cards.
# Prefetching across loop iterations could move a load of the scratch ahead of its barrier.
_OPTIONS = {"num_warps": 4, "num_stages": 1, "enable_fp_fusion": True}


def forward(features: Tensor, mixture: Mixture, out: Tensor) -> None:
    """Fill out, (B, C, S), with the class log-densities of features, (B, F, S)."""
    _launch(passes.forward, mixture, *_strided(features, out))


def backward(features: Tensor, mixture: Mixture, upstream: Tensor, out: Tensor) -> None:
    """Fill out, (B, F, S), with the features' gradient under upstream, (B, C, S)."""
    _launch(passes.backward, mixture, *_strided(features, upstream, out))


def _strided(*tensors: Tensor) -> list[Any]:
    return [item for tensor in tensors for item in (tensor, *tensor.stride())]


def _launch(kernel: Any, mixture: Mixture, features: Tensor, *arguments: Any) -> None:
    parameters = [t.contiguous() for t in (mixture.center, mixture.matrix, *mixture.components)]
    (components, dims), classes = mixture.components.mean.shape, mixture.num_classes
    batch, _, size = features.shape
    programs = min(_MAX_PROGRAMS, -(-batch * size // POINTS.value))
    room = sum(rows + -rows % ROWS.value for rows in (dims, components)) * POINTS.value
    scratch = features.new_empty(programs * room, dtype=torch.float32)
    sizes = {"F": len(mixture.center), "D": dims, "C": classes, "K": components // classes}
    with torch.cuda.device_of(features):
        kernel[(programs,)](
            features,
            *arguments,
            *parameters,
            scratch,
            room,
            batch * size,
            size,
            **sizes,
            **_OPTIONS,
        )
