"""The slopes of the Jaccard loss's Lovász extension, which is linear once errors are ranked.

Rank a class's errors from the largest down. Let G be its number of points, and let f of its own
points and b of the others come before a given one. The Jaccard loss 1 − (G − f)/(G + b) grows by

    1 / (G + b)                       at a point of the class,
    (G − f) / ((G + b)(G + b + 1))    at any other, which is 0 after the class's last point.

Reference: Berman, Triki and Blaschko, "The Lovász-Softmax loss" (2018).
"""

import torch
from torch import Tensor


def slopes_by_sorting(residual: Tensor, labels: Tensor, valid: Tensor) -> Tensor:
    """∂loss/∂p of each class, (C, N), from p − one-hot, (C, N), by one sort of fixed shape."""
    order = torch.where(valid, residual.abs(), -1).argsort(dim=1, descending=True)
    classes = torch.arange(len(residual), device=residual.device).unsqueeze(1)
    own = ((labels == classes) & valid).gather(1, order)
    remaining = own.sum(1, keepdim=True, dtype=torch.int32) - own.cumsum(1, dtype=torch.int32)
    rank = torch.arange(1, own.shape[1] + 1, device=residual.device, dtype=torch.int32)
    union = (remaining + rank).to(residual.dtype)
    ranked = torch.where(own, -1, remaining / (union - 1).clamp_min(1)) / union
    return torch.empty_like(residual).scatter(1, order, ranked)


def slopes_by_radix(residual: Tensor, labels: Tensor, valid: Tensor) -> Tensor:
    """The same for float32 on the CPU, sorting only the errors whose slope is not zero."""
    from .cpu.lovasz import fill_slopes  # Numba loads on first use.

    slopes = torch.zeros(residual.shape, dtype=residual.dtype, device="cpu")
    bits = residual.contiguous().view(torch.int32)
    fill_slopes(bits.numpy(), torch.where(valid, labels, -1).numpy(), slopes.numpy())
    return slopes
