"""The public functions: they check shapes, then call an operator or, in export, plain torch."""

import torch
from torch import Tensor

from . import ops, reference
from .parameters import Components, Mixture, Readout
from .readout import Outputs, read_out

__all__ = ["class_log_density", "log_density", "predict"]

# Older versions of torch cannot tell exporting from compiling.
_is_exporting = getattr(torch.compiler, "is_exporting", torch.compiler.is_compiling)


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
    if _tracing():
        return reference.traceable_forward(features, mixture)
    return ops.density(features, _flat(mixture), mixture.num_classes)[0]


def predict(
    features: Tensor, mixture: Mixture, readout: Readout, host_logits: Tensor | None = None
) -> Outputs:
    """:func:`read_out` of :func:`class_log_density`, in one pass and with no gradient.

    Takes features (N, F) or (B, F, *), and host logits (N, C) or (B, C, *). Returns labels,
    probabilities, confidence, entropy and novelty.
    """
    features, mixture, classes = (
        features.detach(),
        _checked(features, mixture),
        mixture.num_classes,
    )
    shapes = [tuple(tensor.shape) for tensor in readout]
    if shapes != [(classes,)] * 5 + [(3,)]:
        raise ValueError(f"expected a readout for {classes} classes, received shapes {shapes}")
    masks = (mask.to(features.device, torch.bool) for mask in readout[:2])
    readout = Readout(*masks, *(_cast(tensor, features) for tensor in readout[2:]))
    if host_logits is not None:
        expected = (features.shape[0], classes, *features.shape[2:])
        if host_logits.shape != expected:
            raise ValueError(
                f"expected host logits of shape {expected}, one for each point and class, "
                f"received {tuple(host_logits.shape)}"
            )
        host_logits = host_logits.detach().to(features.device)
    if _tracing():
        density = reference.traceable_forward(features, mixture)
        return read_out(density, mixture.components.mean.shape[1], readout, host_logits)
    return ops.predict(features, _flat(mixture), list(readout), host_logits)


def _tracing() -> bool:
    return _is_exporting() or torch.jit.is_tracing()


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
    return parameter.detach().to(features.device, dtype)
