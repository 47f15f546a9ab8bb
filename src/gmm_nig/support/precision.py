"""Keeping the head exact inside a model that runs in half precision."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

TINY = 1e-300  # stands in for a count of zero in a float64 denominator


def at_least_float32(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def full_precision(tensor: Tensor) -> AbstractContextManager[Any]:
    """Switch autocast off on the tensor's device."""
    device = tensor.device.type
    lowered = device in ("cpu", "cuda", "mps", "xpu") and torch.is_autocast_enabled(device)
    return torch.autocast(device, enabled=False) if lowered else nullcontext()


def with_float64(device: torch.device) -> torch.device:
    """The device itself, or the CPU for Apple's GPUs, which have no float64."""
    return torch.device("cpu") if device.type == "mps" else device


@contextmanager
def on_cpu() -> Iterator[None]:
    """For work on CPU tensors, whatever the caller's default device, autocast and grad mode."""
    with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False):
        elsewhere = torch.get_default_device().type != "cpu"
        with torch.device("cpu") if elsewhere else nullcontext():
            yield
