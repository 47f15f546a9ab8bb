"""Which kernels serve a device. `GMM_NIG_KERNELS=0` in the environment leaves all to torch."""

import functools
import os
import warnings
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

import torch
from torch import Tensor

from ..support.internals import constant_result
from . import reference

__all__ = ["has_kernels", "of"]


def of(values: Tensor) -> ModuleType:
    """The backend for these features or logits."""
    return reference if values.dtype == torch.float64 else _fused(values.device)


@constant_result
def has_kernels(kind: str, index: int | None) -> bool:
    """Whether the device has kernels for the readout."""
    if kind == "cuda" and torch.are_deterministic_algorithms_enabled():
        return False  # They sum by atomic additions, in no fixed order.
    return _fused(torch.device(kind if index is None else f"{kind}:{index}")) is not reference


@functools.cache
def _fused(device: torch.device) -> ModuleType:
    if os.environ.get("GMM_NIG_KERNELS") == "0":
        return reference
    if device.type == "cpu":
        return import_module(".cpu", __package__)
    if device.type == "cuda" and torch.cuda.is_available() and find_spec("triton"):
        return _triton(device)
    return reference


def _triton(device: torch.device) -> ModuleType:
    try:
        gpu = import_module(".gpu", __package__)
        gpu.probe(device)
    except Exception as error:  # No C compiler, no Python headers, too old a card: each its own.
        warnings.warn(
            f"Triton cannot launch a kernel on {device}, so the head runs in plain torch, which "
            "is slower and takes more memory. Triton needs a C compiler; GMM_NIG_KERNELS=0 "
            f"silences this. {type(error).__name__}: {error}",
            stacklevel=2,
        )
        return reference
    return gpu
