"""Launches a kernel with those of a call's arguments that it names."""

from typing import Any

import torch
from torch import Tensor

from ..parameters import Mixture
from . import passes
from .tiles import POINTS, ROWS

_MAX_PROGRAMS = 1024  # Several for each multiprocessor of the largest cards.
# Prefetching across loop iterations could move a load of the scratch ahead of its barrier.
_OPTIONS = {"num_warps": 4, "num_stages": 1}


def launch(kernel: Any, grid: tuple[int, ...], given: dict[str, Any], fuse: bool = True) -> None:
    """On the device of the first argument. `fuse` lets a·b + c round once."""
    arguments = [given[name] for name in kernel.arg_names]
    with torch.cuda.device_of(arguments[0]):
        kernel[grid](*arguments, enable_fp_fusion=fuse, **_OPTIONS)


def launch_tiles(kernel: Any, given: dict[str, Any], *heights: int) -> None:
    """For a kernel whose programs take every n-th tile, and own scratch tiles of these heights."""
    programs = min(_MAX_PROGRAMS, -(-given["count"] // POINTS.value))
    room = sum(rows + -rows % ROWS.value for rows in heights) * POINTS.value
    scratch = given[kernel.arg_names[0]].new_empty(programs * room, dtype=torch.float32)
    launch(kernel, (programs,), given | {"scratch": scratch, "room": room})


def strided(**tensors: Tensor) -> dict[str, Any]:
    """(B, rows, S) tensors, each with its strides, and then the number of points and S."""
    given: dict[str, Any] = dict(tensors)
    for name, tensor in tensors.items():
        given[f"{name}_b"], given[f"{name}_r"], given[f"{name}_s"] = tensor.stride()
    return given | {"count": tensor.shape[0] * tensor.shape[2], "size": tensor.shape[2]}


def mixture_arguments(mixture: Mixture) -> dict[str, Any]:
    """Its tensors and sizes. F is 0 with no whitening."""
    tensors = {"origin": mixture.center, "matrix": mixture.matrix} | mixture.components._asdict()
    (components, dims), classes = mixture.components.mean.shape, mixture.num_classes
    sizes = {"F": len(mixture.center), "D": dims, "C": classes, "K": components // classes}
    return {name: tensor.contiguous() for name, tensor in tensors.items()} | sizes


def forward(features: Tensor, mixture: Mixture, out: Tensor) -> None:
    """Fill out, (B, C, S), with the class log-densities of features, (B, F, S)."""
    _run(passes.forward, mixture, x=features, out=out)


def backward(features: Tensor, mixture: Mixture, upstream: Tensor, out: Tensor) -> None:
    """Fill out, (B, F, S), with the features' gradient under upstream, (B, C, S)."""
    _run(passes.backward, mixture, x=features, up=upstream, out=out)


def _run(kernel: Any, mixture: Mixture, **planes: Tensor) -> None:
    given = strided(**planes) | mixture_arguments(mixture)
    launch_tiles(kernel, given, *mixture.components.mean.shape)
