"""The density and its gradient, a few points at a time."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ... import formulas
from ...support.internals import replaceable
from ...support.precision import full_precision
from ..parameters import Components, Mixture

_TERMS = {"cpu": 2**17}  # Within the cache. Other devices need fewer, larger launches.
_DEVICE_TERMS = 2**23
_exact = formulas.bind(log1p=torch.log1p)


def forward(features: Tensor, mixture: Mixture, out: Tensor) -> None:
    """Fill out, (B, C, S), with the class log-densities of features, (B, F, S)."""
    for x, target in _chunks(mixture, features, out):
        z = _whitened(x, mixture)
        density = _by_class(scores(z.unsqueeze(-2), mixture.components), mixture).logsumexp(-1)
        target.copy_(density + (0 * z).sum(-1, keepdim=True))  # NaN for a non-finite point


def backward(features: Tensor, mixture: Mixture, upstream: Tensor, out: Tensor) -> None:
    """Fill out, (B, F, S), with the features' gradient under upstream, (B, C, S)."""
    mean, inverse_scale, exponent, _ = mixture.components
    for x, weight, target in _chunks(mixture, features, upstream, out):
        z = _whitened(x, mixture).unsqueeze(-2)
        shares = _by_class(scores(z, mixture.components), mixture).softmax(-1)
        weights = (shares * weight.unsqueeze(-1)).flatten(-2) * (-2 * exponent)
        gradient = (weights.unsqueeze(-1) * formulas.slope(z, mean, inverse_scale)).sum(-2)
        if mixture.matrix.numel():
            with full_precision(gradient):
                gradient = gradient @ mixture.matrix
        target.copy_(gradient.where((weight != 0).any(-1, keepdim=True), 0))


def scores(z: Tensor, components: Components) -> Tensor:
    """The log-densities of whitened points under components that broadcast with them."""
    mean, inverse_scale, exponent, offset = components
    return _exact.score(offset, exponent, _exact.log_factor(z, mean, inverse_scale).sum(-1))


@replaceable
def whiten(x: Tensor, center: Tensor, matrix: Tensor) -> Tensor:
    """matrix·(x − center): (*, F) → (*, D), in the dtype of x.

    A projection's center leaves the offset of the F − D other directions in x, which TF32 would
    round into z. So a projection is in float64 where there is one.
    """
    dims, width = matrix.shape
    exact = torch.float64 if dims < width and not x.is_mps else x.dtype
    with full_precision(x):
        return ((x - center).to(exact) @ matrix.T.to(x.device, exact)).to(x.dtype)


def _whitened(x: Tensor, mixture: Mixture) -> Tensor:
    x = x.to(mixture.components.mean.dtype)
    return whiten(x, mixture.center, mixture.matrix) if mixture.matrix.numel() else x


def _by_class(values: Tensor, mixture: Mixture) -> Tensor:
    return values.unflatten(-1, (mixture.num_classes, -1))


def _chunks(mixture: Mixture, *tensors: Tensor) -> Iterator[list[Tensor]]:
    """Matching (b, s, rows) views of (B, rows, S) tensors, with few enough points for b·s·M·D."""
    batch, width, size = tensors[0].shape
    terms = _TERMS.get(tensors[0].device.type, _DEVICE_TERMS)
    points = max(1, terms // max(width, mixture.components.mean.numel()))
    images = max(1, points // size)
    for b in range(0, batch, images):
        for s in range(0, size, points):
            yield [tensor[b : b + images, :, s : s + points].mT for tensor in tensors]
