"""The public functions: they check shapes, then call an operator or, in export, plain torch."""

import math

import torch
from torch import Tensor

from ..support.internals import is_exporting
from . import ops, reference
from .backends import has_kernels
from .parameters import Components, Constants, Mixture, Points, Weights

__all__ = ["class_log_density", "is_fused", "log_density", "neighbourhood_sums", "predict"]


def log_density(x: Tensor, components: Components) -> Tensor:
    """Each component's log-density, offset − exponent·Σ_d log(1 + ((x − μ)·w)²).

    Takes (N, D) and returns (N, M). Otherwise it behaves as :func:`class_log_density`.
    """
    if x.ndim != 2:
        raise ValueError(f"expected points of shape (N, D), received {tuple(x.shape)}")
    mean = components.mean
    no_whitening = mean.new_empty(0), mean.new_empty(0, mean.shape[-1])
    return class_log_density(x, Mixture(*no_whitening, components, len(mean)))


def class_log_density(features: Tensor, mixture: Mixture) -> Tensor:
    """Each class's log-density, log Σ_k exp(log_density(matrix·(x − center))).

    Takes (N, F) or (B, F, *) in any layout, and returns (N, C) or (B, C, *): in float64 for
    float64 features, otherwise in float32, also under autocast. It is differentiable in the
    features, against the parameters as they are now. A non-finite point gives NaN, and a gradient
    of zero if its upstream gradient is zero.
    """
    mixture = _checked(features, mixture)
    if is_exporting():
        return reference.traceable_forward(features, mixture)
    return ops.density(features, _flat(mixture), mixture.num_classes)[0]


def is_fused(values: Tensor) -> bool:
    """Whether `predict` and `neighbourhood_sums` can take these features or logits."""
    if is_exporting() or values.dtype == torch.float64:
        return False
    return has_kernels(values.device.type, values.device.index)


def predict(
    features: Tensor,
    logits: Tensor | None,
    points: Points,
    mixture: Mixture,
    weights: Weights,
    constants: Constants,
    shortlist: int,
) -> list[Tensor]:
    """The fields of `Readout.forward`'s prediction, in one operator and with no gradient."""
    classes, dims = mixture.num_classes, mixture.components.mean.shape[1]
    _check_points(features, points)
    expected = (features.shape[0], classes, *features.shape[2:])
    if logits is not None and (logits.shape != expected or logits.device != features.device):
        raise ValueError(
            f"expected logits of shape {expected} on {features.device}, one for each point and "
            f"class, received {tuple(logits.shape)} on {logits.device}"
        )
    if weights.correction.shape != (classes, dims) or weights.valid.device != features.device:
        raise ValueError(
            f"expected a readout for {classes} classes of {dims} features on {features.device}, "
            f"received one for {tuple(weights.correction.shape)} on {weights.valid.device}; move "
            "the head to the features' device"
        )
    parameters = _flat(_checked(features, mixture))
    _, *layout = points  # torch 2.8 cannot compile a slice of a named tuple
    return ops.predict(
        features, logits, parameters, list(weights), list(constants), shortlist, *layout
    )


def neighbourhood_sums(logits: Tensor, valid: Tensor, index: Tensor, points: Points) -> Tensor:
    """Around the n real points at `index`, the sums of softmax(logits), the energy and 1.

    Takes logits (N, C) or (B, C, *) and the valid classes, (C,). Returns (n, S, C + 2).
    """
    _check_points(logits, points)
    return ops.neighbourhood_sums(logits.detach(), valid, index, *tuple(points)[1:])


def _check_points(values: Tensor, points: Points) -> None:
    shape = (values.shape[0], *values.shape[2:])
    count = math.prod(shape)
    for name, expected in ("scans", (count,)), ("coords", (count, 3)), ("mask", (count,)):
        given = getattr(points, name)
        if given is not None and (given.shape != expected or given.device != values.device):
            raise ValueError(
                f"expected {name} of shape {expected} on {values.device}, received "
                f"{tuple(given.shape)} on {given.device}"
            )
    if tuple(points.shape) != shape:
        raise ValueError(f"expected a layout of shape {shape}, received {tuple(points.shape)}")


def _flat(mixture: Mixture) -> list[Tensor]:
    return [mixture.center, mixture.matrix, *mixture.components]


def _checked(features: Tensor, mixture: Mixture) -> Mixture:
    """The mixture in the working dtype. The kernels trust these shapes with raw memory."""
    count, dims = mixture.components.mean.shape
    width = mixture.matrix.shape[-1]
    whitening = [(width,), (dims, width)] if len(mixture.matrix) else [(0,), (0, dims)]
    expected = [*whitening, (count, dims), (count, dims), (count,), (count,)]
    received = [tuple(tensor.shape) for tensor in _flat(mixture)]
    if received != expected or not 0 < mixture.num_classes <= count or count % mixture.num_classes:
        raise ValueError(
            f"expected parameters of shapes {expected}, with as many components for each class; "
            f"received {received} for {mixture.num_classes} classes"
        )
    if features.ndim < 2 or features.shape[1] != width:
        raise ValueError(
            f"expected features of shape (N, {width}) or (B, {width}, *), received "
            f"{tuple(features.shape)}; put the channels on axis 1"
        )
    center, matrix, *components = (_cast(tensor, features) for tensor in _flat(mixture))
    return Mixture(center, matrix, Components(*components), mixture.num_classes)


def _cast(parameter: Tensor, features: Tensor) -> Tensor:
    dtype = torch.float64 if features.dtype == torch.float64 else torch.float32
    if parameter.dtype == dtype and parameter.device == features.device:
        return parameter.detach() if parameter.requires_grad else parameter
    return parameter.detach().to(features.device, dtype)
