"""Keeping the head exact inside a model that runs in half precision."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

__all__ = ["TINY", "at_least_float32", "full_precision"]

TINY = 1e-300  # stands in for a count of zero in a float64 denominator


def at_least_float32(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def full_precision(tensor: Tensor) -> AbstractContextManager[Any]:
    """Switch autocast off on the tensor's device."""
    device = tensor.device.type
    lowered = device in ("cpu", "cuda", "mps", "xpu") and torch.is_autocast_enabled(device)
    return torch.autocast(device, enabled=False) if lowered else nullcontext()
