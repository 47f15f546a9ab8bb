"""The package's functions: they check shapes, then call an operator or plain torch."""

import math

import torch
from torch import Tensor

from ..support.internals import replaceable
from ..support.layout import Layout, Pass
from . import backends, ops
from .parameters import Components, Mixture, Weights
from .plain import neighbourhoods, readout


def log_density(x: Tensor, components: Components) -> Tensor:
    """Each component's log-density: (N, D) to (N, M). See `class_log_density`."""
    mean = components.mean
    no_whitening = mean.new_empty(0), mean.new_empty(0, mean.shape[-1])
    return class_log_density(x, Mixture(*no_whitening, components, len(mean)))


@replaceable
def class_log_density(features: Tensor, mixture: Mixture) -> Tensor:
    """Each class's log-density, log Σ_k exp(log_density(matrix·(x − center))).

    Takes (N, F) or (B, F, *) in any layout, and returns (N, C) or (B, C, *): in float64 for
    float64 features, otherwise in float32, also under autocast. It is differentiable in the
    features, against the parameters as they are now. A non-finite point gives NaN, and a gradient
    of zero if its upstream gradient is zero.
    """
    return ops.density(features, _checked(features, mixture), mixture.num_classes)[0]


def predict(observed: Pass, mixture: Mixture, weights: Weights, shortlist: int) -> list[Tensor]:
    """The fields of a `Prediction`: in one operator, unless a gradient is wanted."""
    features, logits, layout = observed
    learning = features.requires_grad or (logits is not None and logits.requires_grad)
    if (learning and torch.is_grad_enabled()) or not is_fused(features):
        return readout.predict(observed, mixture, weights, shortlist, class_log_density)
    classes, dims = mixture.num_classes, mixture.components.mean.shape[1]
    _check_layout(features, layout)
    expected = (features.shape[0], classes, *features.shape[2:])
    if logits is not None and (logits.shape != expected or logits.device != features.device):
        raise ValueError(
            f"Expected logits of shape {expected} on {features.device}, one for each point and "
            f"class, received {tuple(logits.shape)} on {logits.device}."
        )
    if weights.correction.shape != (classes, dims) or weights.shared.device != features.device:
        raise ValueError(
            f"Expected a readout for {classes} classes of {dims} features on {features.device}, "
            f"received one for {tuple(weights.correction.shape)} on {weights.shared.device}. Move "
            "the head to the features' device."
        )
    _, *where = layout  # torch 2.8 cannot compile a slice of a named tuple
    parameters = _checked(features, mixture)
    return ops.predict(features, logits, parameters, list(weights), shortlist, *where)


def terms_of(observed: Pass, mixture: Mixture, weights: Weights, shortlist: int) -> readout.Terms:
    return readout.terms_of(observed, mixture, weights, shortlist, class_log_density)


def means_at(
    logits: Tensor, valid: Tensor, index: Tensor, layout: Layout, cells: Tensor
) -> Tensor:
    """See `plain.neighbourhoods.means_at`."""
    if not (logits.is_cpu and is_fused(logits)):
        return neighbourhoods.means_at(logits.detach(), valid, index, layout, cells)
    _check_layout(logits, layout)
    _, *where = layout
    return ops.means_at(logits.detach(), valid, index, cells, *where)


@replaceable
def is_fused(values: Tensor) -> bool:
    """Whether kernels can take these features or logits."""
    device = values.device
    return values.dtype != torch.float64 and backends.has_kernels(device.type, device.index)


def _check_layout(values: Tensor, layout: Layout) -> None:
    shape = (values.shape[0], *values.shape[2:])
    count = math.prod(shape)
    for name, expected in ("scans", (count,)), ("coords", (count, 3)), ("mask", (count,)):
        given = getattr(layout, name)
        if given is not None and (given.shape != expected or given.device != values.device):
            raise ValueError(
                f"Expected {name} of shape {expected} on {values.device}, received "
                f"{tuple(given.shape)} on {given.device}."
            )
    if tuple(layout.shape) != shape:
        raise ValueError(f"Expected a layout of shape {shape}, received {tuple(layout.shape)}.")


def _checked(features: Tensor, mixture: Mixture) -> list[Tensor]:
    """The mixture's tensors in the working dtype. The kernels trust these shapes with memory."""
    count, dims = mixture.components.mean.shape
    width, tensors = mixture.matrix.shape[-1], mixture.tensors()
    whitening = [(width,), (dims, width)] if mixture.matrix.shape[0] else [(0,), (0, dims)]
    expected = [*whitening, (count, dims), (count, dims), (count,), (count,)]
    received = [tuple(tensor.shape) for tensor in tensors]
    if received != expected or not 0 < mixture.num_classes <= count or count % mixture.num_classes:
        raise ValueError(
            f"Expected parameters of shapes {expected}, with as many components for each class, "
            f"received {received} for {mixture.num_classes} classes."
        )
    if features.ndim < 2 or features.shape[1] != width:
        raise ValueError(
            f"Expected features of shape (N, {width}) or (B, {width}, *), received "
            f"{tuple(features.shape)}. Put the channels on axis 1."
        )
    dtype = torch.float64 if features.dtype == torch.float64 else torch.float32
    return [
        t
        if t.dtype == dtype and t.device == features.device and not t.requires_grad
        else t.detach().to(features.device, dtype)
        for t in tensors
    ]
