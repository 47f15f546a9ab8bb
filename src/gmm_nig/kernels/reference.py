"""The plain-torch backend: float64, devices with no fused kernel, and export."""

import math
from collections.abc import Iterator
from contextlib import nullcontext

import torch
from torch import Tensor

from .parameters import Components, Mixture

__all__ = ["backward", "forward", "traceable_forward"]

_CHUNK_TERMS = {"cpu": 2**19}  # Within the cache. Other devices need fewer, larger launches.
_DEVICE_CHUNK_TERMS = 2**23


def forward(features: Tensor, mixture: Mixture, out: Tensor) -> None:
    """Fill out, (B, C, S), with the class log-densities of features, (B, F, S)."""
    for x, target in _chunks(mixture, features, out):
        z = _whiten(x, mixture)
        target.copy_(_by_class(_score(z, mixture.components), mixture).logsumexp(-1))


def backward(features: Tensor, mixture: Mixture, upstream: Tensor, out: Tensor) -> None:
    """Fill out, (B, F, S), with the features' gradient under upstream, (B, C, S)."""
    mean, inverse_scale, exponent, _ = mixture.components
    for x, weight, target in _chunks(mixture, features, upstream, out):
        z = _whiten(x, mixture)
        shares = _by_class(_score(z, mixture.components), mixture).softmax(-1)
        weights = (shares * weight.unsqueeze(-1)).flatten(-2) * (-2 * exponent)
        t = (z.unsqueeze(-2) - mean) * inverse_scale
        gradient = (weights.unsqueeze(-1) * (inverse_scale / (t + 1 / t))).sum(-2)
        if mixture.matrix.numel():
            gradient = _multiply(gradient, mixture.matrix)
        target.copy_(gradient.where((weight != 0).any(-1, keepdim=True), 0))


def traceable_forward(features: Tensor, mixture: Mixture) -> Tensor:
    """(B, F, *) → (B, C, *). A graph cannot loop over a dynamic N, so this splits M instead."""
    z = _whiten(features.movedim(1, -1), mixture)
    scores = _score(
        z, mixture.components, min(4, math.ceil(mixture.components.mean.shape[0] / 16))
    )
    return _by_class(scores, mixture).logsumexp(-1).movedim(-1, 1)


def _chunks(mixture: Mixture, *tensors: Tensor) -> Iterator[list[Tensor]]:
    """Matching (b, s, rows) views of (B, rows, S) tensors, with few enough points for b·s·M·D."""
    batch, width, size = tensors[0].shape
    terms = _CHUNK_TERMS.get(tensors[0].device.type, _DEVICE_CHUNK_TERMS)
    points = max(1, terms // max(width, mixture.components.mean.numel()))
    images = max(1, points // size)
    for b in range(0, batch, images):
        for s in range(0, size, points):
            yield [tensor[b : b + images, :, s : s + points].mT for tensor in tensors]


def _multiply(x: Tensor, matrix: Tensor) -> Tensor:
    device = x.device.type
    lowered = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    with torch.autocast(device, enabled=False) if lowered else nullcontext():
        return x @ matrix


def _whiten(x: Tensor, mixture: Mixture) -> Tensor:
    """(*, F) → (*, D)."""
    z = x.to(mixture.components.mean.dtype)
    if mixture.matrix.numel():
        z = _multiply(z - mixture.center, mixture.matrix.T)
    return z


def _score(z: Tensor, components: Components, piece: int | None = None) -> Tensor:
    """(*, D) → (*, M), ``piece`` components at a time. A non-finite point gives NaN."""
    mean, inverse_scale, exponent, offset = components
    # So far out that t² could overflow, log(1 + t²) = 2·log r + log(1 + (t/r)²) for any component.
    r = z.abs() * (inverse_scale.amax(0) / (torch.finfo(z.dtype).max ** 0.5 / 16))
    r = r.where(r > 1, 1)
    near, piece = (z / r).unsqueeze(-2), piece or mean.shape[0]
    sums = [
        _sum_log1p((near - mean[m : m + piece]) * inverse_scale[m : m + piece])
        for m in range(0, mean.shape[0], piece)
    ]
    return offset - exponent * (torch.cat(sums, -1) + 2 * r.log().sum(-1, keepdim=True))


def _sum_log1p(t: Tensor) -> Tensor:
    """Σ log(1 + t²). ONNX has no log1p, so a small sum gets back what 1 + t² rounded away."""
    square = t * t
    rounded = square + 1
    total = rounded.log().sum(-1)
    return total + (square - (rounded - 1)).sum(-1).where(total < 1, 0)


def _by_class(scores: Tensor, mixture: Mixture) -> Tensor:
    return scores.unflatten(-1, (mixture.num_classes, scores.shape[-1] // mixture.num_classes))
