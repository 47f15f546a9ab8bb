"""The plain-torch backend: float64, devices with no fused kernel, and export."""

import math
from collections.abc import Iterator
from functools import reduce
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from ..support.internals import is_exporting
from ..support.precision import full_precision
from .parameters import Components, Mixture

__all__ = ["backward", "forward", "traceable_forward", "traceable_shortlist", "whiten"]

_CHUNK_TERMS = {"cpu": 2**19}  # Within the cache. Other devices need fewer, larger launches.
_DEVICE_CHUNK_TERMS = 2**23
_FACTORS, _FAR = 4, 2.0**15  # Factors under one logarithm, and the |t| at which they fit float32.
_TILES = 32  # of a traced graph's points, so that a runtime's tensors stay in its cache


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
    piece = min(4, math.ceil(int(mixture.components.mean.shape[0]) / 16))
    scores = _score(z, mixture.components, piece)
    return _log_sum_exp(_by_class(scores, mixture), -1).movedim(-1, 1)


def traceable_shortlist(z: Tensor, mixture: Mixture, classes: Tensor) -> Tensor:
    """The log-densities of finite whitened points, (N, D), under their own classes, (N, S).

    With s = 1/w, Σ log(1 + t²) = log Π ((z − μ)² + s²) − 2·Σ log s. That takes half the operators
    and a quarter of the logarithms of `traceable_forward`, and loses about ν·10⁻⁶ to rounding.
    """
    mean, inverse_scale, exponent, offset = mixture.components
    count, unit = int(mixture.num_classes), inverse_scale.amax(0)
    k, padding = int(mean.shape[0]) // count, (0, -int(mean.shape[1]) % _FACTORS)
    spread = (unit / inverse_scale).square()
    offset = offset + exponent * spread.log().sum(1)
    means, squares = (
        [part.reshape(count, -1) for part in F.pad(table, padding, value=fill).chunk(_FACTORS, 1)]
        for table, fill in ((mean * unit, 0.0), (spread, 1.0))
    )
    tiles, classes, sums = _TILES if torch.jit.is_tracing() else 1, classes.T, []
    each = int(means[0].shape[1]) // k
    for start, end in pairwise(z.shape[0] * tile // tiles for tile in range(tiles + 1)):
        x, own, factors = z[start:end] * unit, classes[:, start:end], []
        # Beyond _FAR a factor is t², so what the clamp cuts off is the same for every component.
        beyond = (x.abs().clamp_min(_FAR) / _FAR).log().sum(1, keepdim=True)
        parts = F.pad(x.clamp(-_FAR, _FAR), padding).split(each, 1)
        for part, loc, square in zip(parts, means, squares, strict=True):
            t = F.embedding(own, loc) - torch.cat([part] * k, 1)
            factors.append(t * t + F.embedding(own, square))
        sums.append(reduce(torch.mul, factors).log().unflatten(2, (k, each)).sum(3) + 2 * beyond)
    offset, exponent = (F.embedding(classes, table.view(count, k)) for table in (offset, exponent))
    return _log_sum_exp(offset - exponent * torch.cat(sums, 1), 2).T


def _log_sum_exp(scores: Tensor, axis: int) -> Tensor:
    """Written out, since TensorRT's own does not subtract the maximum."""
    parts = scores.unbind(axis)
    top = reduce(torch.maximum, parts)
    return top + reduce(torch.add, [(part - top).exp() for part in parts]).log()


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
    with full_precision(x):
        return x @ matrix


def whiten(x: Tensor, center: Tensor, matrix: Tensor) -> Tensor:
    """matrix·(x − center): (*, F) → (*, D), in the dtype of x.

    A projection's center leaves the offset of the F − D other directions in x, which TF32 would
    round into z. So a projection is in float64 where there is one.
    """
    dims, width = matrix.shape
    exact = torch.float64 if dims < width and not (x.is_mps or is_exporting()) else x.dtype
    return _multiply((x - center).to(exact), matrix.T.to(x.device, exact)).to(x.dtype)


def _whiten(x: Tensor, mixture: Mixture) -> Tensor:
    x = x.to(mixture.components.mean.dtype)
    return whiten(x, mixture.center, mixture.matrix) if mixture.matrix.numel() else x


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
    each = int(mixture.components.mean.shape[0]) // mixture.num_classes
    return scores.unflatten(-1, (mixture.num_classes, each))
