"""The torch operators: each allocates its result and has the device's backend fill it."""

from typing import Any

import torch
from torch import Tensor

from . import backends, threads  # noqa: F401  # threads must note the process before any fork
from .parameters import Components, Constants, Mixture, Points, Weights

__all__ = ["density", "neighbourhood_sums", "predict"]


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
        backends.of(features).forward(
            _planes(features), _mixture(parameters, classes), _planes(out)
        )
    return out, snapshot


def _empty_gradient(features: Tensor, *_: Any) -> Tensor:
    if features.stride(1) == 1:
        return features.new_empty(features.movedim(1, -1).shape).movedim(-1, 1)
    return features.new_empty(features.shape)


def _gradient(features: Tensor, parameters: list[Tensor], upstream: Tensor) -> Tensor:
    out, mixture = _empty_gradient(features), _mixture(parameters, upstream.shape[1])
    if out.numel():
        backends.of(features).backward(_planes(features), mixture, _planes(upstream), _planes(out))
    return out


def _points(values: Tensor, layout: Any) -> Points:
    return Points((values.shape[0], *values.shape[2:]), *layout)


def _empty_prediction(features: Tensor, _: Any, __: Any, weights: Any, *___: Any) -> list[Tensor]:
    batch, _, *grid = features.shape
    labels = features.new_empty(batch, *grid, dtype=torch.int64)
    probs = features.new_empty(batch, weights[0].shape[0], *grid, dtype=torch.float32)
    return [labels, probs, *(probs.new_empty(batch, *grid) for _ in range(5))]


def _predict(
    features: Tensor,
    logits: Tensor | None,
    parameters: list[Tensor],
    weights: list[Tensor],
    constants: list[float],
    shortlist: int,
    *layout: Any,
) -> list[Tensor]:
    labels, probs, *summaries = out = _empty_prediction(features, logits, parameters, weights)
    if labels.numel():
        backends.of(features).predict(
            _planes(features),
            None if logits is None else _planes(logits),
            _points(features, layout),
            _mixture(parameters, probs.shape[1]),
            Weights(*weights),
            Constants(*constants),
            shortlist,
            [_planes(probs), labels, *summaries],
        )
    return out


def _empty_sums(logits: Tensor, _: Tensor, index: Tensor, *layout: Any) -> Tensor:
    shape = index.shape[0], _points(logits, layout).num_scales, logits.shape[1] + 2
    return logits.new_empty(shape, dtype=torch.float32)


def _sums(logits: Tensor, valid: Tensor, index: Tensor, *layout: Any) -> Tensor:
    out, points = _empty_sums(logits, valid, index, *layout), _points(logits, layout)
    if out.numel():
        backends.of(logits).neighbourhood_sums(_planes(logits), valid, index, points, out)
    return out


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
_LAYOUT = "SymInt num_scans, Tensor? scans, Tensor? coords, Tensor? mask, float[] scales"
predict = _define(
    "predict",
    "(Tensor features, Tensor? logits, Tensor[] parameters, Tensor[] weights, float[] constants,"
    f" SymInt shortlist, {_LAYOUT}) -> Tensor[]",
    _predict,
    _empty_prediction,
)
neighbourhood_sums = _define(
    "neighbourhood_sums",
    f"(Tensor logits, Tensor valid, Tensor index, {_LAYOUT}) -> Tensor",
    _sums,
    _empty_sums,
)
torch.library.register_autograd(density, _backward, setup_context=_save)
torch.library.register_autograd(gradient, _refuse)
