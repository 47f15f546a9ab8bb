"""Keeping the head exact inside a model that runs in half precision."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

__all__ = ["FixedPrecision", "full_precision"]


class FixedPrecision(nn.Module):
    """Base for modules whose tensors must survive ``.half()`` and ``.to(dtype)`` unrounded."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        def move(tensor: Tensor) -> Tensor:
            target = fn(tensor.new_empty(0, dtype=torch.float32))
            if target.device.type == "mps" and tensor.dtype == torch.float64:
                return tensor  # Apple's GPUs have no float64, so the statistics stay behind.
            if target.dtype == torch.float32 and tensor.dtype != torch.float64:
                return fn(tensor)
            if tensor.is_meta:
                return torch.empty_like(tensor, device=target.device)
            return tensor.to(target.device)

        for child in self.children() if recurse else ():
            child._apply(fn)
        return super()._apply(move, recurse=False)


def full_precision(tensor: Tensor) -> AbstractContextManager[Any]:
    """Switch autocast off on the tensor's device."""
    device = tensor.device.type
    if device == "meta" or (device == "mps" and not torch.amp.is_autocast_available(device)):
        return nullcontext()
    return torch.autocast(device, enabled=False)
