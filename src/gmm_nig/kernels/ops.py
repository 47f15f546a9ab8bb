"""The torch operators: each allocates its result and has the device's backend fill it."""

import functools
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from . import reference, threads  # noqa: F401  # threads must note the process before any fork
from .parameters import Components, Mixture, Readout

__all__ = ["density", "predict", "snapshot"]


def _backend(features: Tensor) -> ModuleType:
    return reference if features.dtype == torch.float64 else _fused(features.device)


@functools.cache
def _fused(device: torch.device) -> ModuleType:
    if device.type == "cpu":
        return import_module(".cpu", __package__)
    if (
        device.type == "cuda"
        and find_spec("triton")
        and torch.cuda.get_device_capability(device) >= (7, 0)
    ):
        return import_module(".gpu", __package__)
    return reference


def _planes(tensor: Tensor) -> Tensor:
    """(N, rows) or (B, rows, *) as (B, rows, S); no copy if contiguous or channels-last."""
    return tensor.T[None] if tensor.ndim == 2 else tensor.flatten(2)


def _mixture(parameters: list[Tensor], num_classes: int) -> Mixture:
    center, matrix, *components = parameters
    return Mixture(center, matrix, Components(*components), num_classes)


def _empty_density(
    features: Tensor, parameters: list[Tensor], classes: int
) -> tuple[Tensor, Tensor]:
    # The operator returns its own snapshot, since a compiler may drop a clone made outside it.
    snapshot = torch.cat([tensor.flatten() for tensor in parameters])
    return snapshot.new_empty(features.shape[0], classes, *features.shape[2:]), snapshot


def _density(features: Tensor, parameters: list[Tensor], classes: int) -> tuple[Tensor, Tensor]:
    out, snapshot = _empty_density(features, parameters, classes)
    if out.numel():
        _backend(features).forward(_planes(features), _mixture(parameters, classes), _planes(out))
    return out, snapshot


def _empty_gradient(features: Tensor, *_: Any) -> Tensor:
    if features.stride(1) == 1:
        return features.new_empty(features.movedim(1, -1).shape).movedim(-1, 1)
    return features.new_empty(features.shape)


def _gradient(features: Tensor, parameters: list[Tensor], upstream: Tensor) -> Tensor:
    out, mixture = _empty_gradient(features), _mixture(parameters, upstream.shape[1])
    if out.numel():
        _backend(features).backward(_planes(features), mixture, _planes(upstream), _planes(out))
    return out


def _empty_prediction(features: Tensor, _: Any, readout: list[Tensor], *__: Any) -> Any:
    batch, _, *grid = features.shape
    weight = readout[2]
    labels = weight.new_empty(batch, *grid, dtype=torch.int64)
    summaries = (weight.new_empty(batch, *grid) for _ in range(3))
    return labels, weight.new_empty(batch, len(weight), *grid), *summaries


def _predict(
    features: Tensor, parameters: list[Tensor], readout: list[Tensor], host: Tensor | None
) -> Any:
    labels, probs, *summaries = outputs = _empty_prediction(features, parameters, readout)
    if labels.numel():
        out = [_planes(probs), *(_planes(tensor.unsqueeze(1)) for tensor in (labels, *summaries))]
        mixture = _mixture(parameters, probs.shape[1])
        host = None if host is None else _planes(host)
        _backend(features).predict(_planes(features), mixture, Readout(*readout), host, out)
    return outputs


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.shapes = [tensor.shape for tensor in inputs[1]]
    ctx.mark_non_differentiable(output[1])
    ctx.save_for_backward(inputs[0], output[1])


def _backward(ctx: Any, upstream: Tensor, _: Tensor) -> tuple[Any, ...]:
    features, snapshot = ctx.saved_tensors
    parts = snapshot.split([shape.numel() for shape in ctx.shapes])
    parameters = [part.view(shape) for part, shape in zip(parts, ctx.shapes, strict=True)]
    return gradient(features, parameters, upstream), [None] * len(parameters), None


def _refuse(*_: Any) -> None:
    raise NotImplementedError("the fused density has no second derivative; use student_t_logpdf")


def _define(name: str, schema: str, run: Any, allocate: Any) -> Any:
    # torch.library.custom_op would import the compiler, which adds seconds to the first call.
    torch.library.define(f"gmm_nig::{name}", schema, tags=[torch.Tag.needs_fixed_stride_order])
    torch.library.impl(f"gmm_nig::{name}", "default", run)
    torch.library.register_fake(f"gmm_nig::{name}", allocate)
    return getattr(torch.ops.gmm_nig, name).default


density = _define(
    "density",
    "(Tensor features, Tensor[] parameters, int classes) -> (Tensor, Tensor)",
    _density,
    _empty_density,
)
gradient = _define(
    "density_gradient",
    "(Tensor features, Tensor[] parameters, Tensor upstream) -> Tensor",
    _gradient,
    _empty_gradient,
)
predict = _define(
    "predict",
    "(Tensor features, Tensor[] parameters, Tensor[] readout, Tensor? host)"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    _predict,
    _empty_prediction,
)
# A clone that a compiler keeps, for a buffer that changes between forward and backward.
snapshot = _define("snapshot", "(Tensor tensor) -> Tensor", torch.clone, torch.empty_like)
torch.library.register_autograd(density, _backward, setup_context=_save)
torch.library.register_autograd(gradient, _refuse)
