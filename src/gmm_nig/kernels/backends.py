"""Which kernels serve a device. `GMM_NIG_KERNELS=0` in the environment leaves all to torch."""

import functools
import os
from importlib import import_module
from types import ModuleType

import torch
from torch import Tensor

from . import reference

__all__ = ["has_kernels", "of"]


def of(values: Tensor) -> ModuleType:
    """The backend for these features or logits."""
    return reference if values.dtype == torch.float64 else _fused(values.device)


@torch.compiler.assume_constant_result
def has_kernels(kind: str, index: int | None) -> bool:
    """Whether the device has kernels of its own."""
    return _fused(torch.device(kind if index is None else f"{kind}:{index}")) is not reference


@functools.cache
def _fused(device: torch.device) -> ModuleType:
    if os.environ.get("GMM_NIG_KERNELS") == "0":
        return reference
    if device.type == "cpu":
        return import_module(".cpu", __package__)
    return reference
