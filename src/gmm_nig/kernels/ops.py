"""The public functions, for now on plain torch."""

import torch
from torch import Tensor

from gmm_nig.kernels.parameters import Components, Mixture

__all__ = ["class_log_density", "log_density"]


def log_density(x: Tensor, components: Components) -> Tensor:
    """offset − exponent·Σ_d log1p(((x − μ)·w)²): (N, D) → (N, M)."""
    dtype = torch.promote_types(x.dtype, torch.float32)
    mean, scale, exponent, offset = (t.detach().to(dtype, copy=True) for t in components)
    x = x.to(dtype)
    sums = []
    for m in range(len(mean)):
        z = ((x - mean[m]) * scale[m]).abs()
        large = z.detach().clamp_min(1)
        terms = torch.log1p((z / large).square() + (large.pow(-2) - 1)) + 2 * large.log()
        sums.append(terms.sum(-1))
    return offset - exponent * torch.stack(sums, -1)


def class_log_density(features: Tensor, mixture: Mixture) -> Tensor:
    """Each class's log-density: (N, F) → (N, C), or (B, F, *) → (B, C, *)."""
    dtype = torch.promote_types(features.dtype, torch.float32)
    center, matrix = (t.detach().to(dtype, copy=True) for t in mixture[:2])
    with torch.autocast(features.device.type, enabled=False):
        z = (features.movedim(1, -1).to(dtype) - center) @ matrix.T
    scores = log_density(z, mixture.components)
    return scores.unflatten(-1, (mixture.num_classes, -1)).logsumexp(-1).movedim(-1, 1)
