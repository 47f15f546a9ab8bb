"""A module whose buffers follow the model's device but never its dtype."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

__all__ = ["FixedPrecision"]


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
