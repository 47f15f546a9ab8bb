"""The torch operators: each allocates its result and has the device's backend fill it."""

from typing import Any

import torch
from torch import Tensor

from ..support.layout import Layout, Pass
from ..support.points import planes
from . import backends, plain, threads, trials  # noqa: F401  # threads notes the process at once
from .parameters import Mixture, Weights
from .plain import neighbourhoods


def _empty_density(
    features: Tensor, parameters: list[Tensor], classes: int
) -> tuple[Tensor, Tensor]:
    # The operator returns its own snapshot, since a compiler may drop a clone made outside it.
    snapshot = torch.cat([tensor.flatten() for tensor in parameters])
    return snapshot.new_empty(features.shape[0], classes, *features.shape[2:]), snapshot


def _density(features: Tensor, parameters: list[Tensor], classes: int) -> tuple[Tensor, Tensor]:
    out, snapshot = _empty_density(features, parameters, classes)
    _run_density(False, features, Mixture.of(parameters, classes), out)
    return out, snapshot


def _empty_gradient(features: Tensor, *_: Any) -> Tensor:
    if features.stride(1) == 1:
        return features.new_empty(features.movedim(1, -1).shape).movedim(-1, 1)
    return features.new_empty(features.shape)


def _gradient(features: Tensor, parameters: list[Tensor], upstream: Tensor) -> Tensor:
    out = _empty_gradient(features)
    _run_density(True, features, Mixture.of(parameters, upstream.shape[1]), upstream, out)
    return out


def _run_density(gradient: bool, features: Tensor, mixture: Mixture, *others: Tensor) -> None:
    def call(backend: Any) -> None:
        kernel = backend.backward if gradient else backend.forward
        kernel(planes(features), mixture, *map(planes, others))

    if others[-1].numel():
        backends.run(
            features,
            (gradient, features.ndim == 2, *_sizes(mixture)),
            lambda backend: trials.density(backend, features, mixture, gradient),
            call,
        )


def _sizes(mixture: Mixture) -> tuple[Any, ...]:
    return mixture.matrix.shape, mixture.components.mean.shape, mixture.num_classes


def _layout(values: Tensor, where: Any) -> Layout:
    return Layout((values.shape[0], *values.shape[2:]), *where)


def _empty_prediction(features: Tensor, _: Any, __: Any, weights: Any, *___: Any) -> list[Tensor]:
    batch, _, *grid = features.shape
    labels = features.new_empty(batch, *grid, dtype=torch.int64)
    probs = features.new_empty(batch, weights[1].shape[0], *grid, dtype=torch.float32)
    return [labels, probs, *(probs.new_empty(batch, *grid) for _ in range(5))]


def _predict(
    features: Tensor,
    logits: Tensor | None,
    parameters: list[Tensor],
    weights: list[Tensor],
    shortlist: int,
    *where: Any,
) -> list[Tensor]:
    out = _empty_prediction(features, logits, parameters, weights)
    observed = Pass(features, logits, _layout(features, where))
    mixture = Mixture.of(parameters, out[1].shape[1])

    def log_density(points: Tensor, mixture: Mixture) -> Tensor:
        return _density(points, mixture.tensors(), mixture.num_classes)[0]

    def call(backend: Any) -> None:
        if backend is not plain:
            return backend.predict(observed, mixture, Weights(*weights), shortlist, out)
        fields = plain.predict(observed, mixture, Weights(*weights), shortlist, log_density)
        for target, field in zip(out, fields, strict=True):
            target.copy_(field)

    if out[0].numel():
        kinds = [given if given is None else given.dtype for given in (logits, *where[1:])]
        backends.run(
            features,
            (features.ndim, shortlist, *kinds, *_sizes(mixture)),
            lambda backend: trials.predict(backend, observed, mixture, shortlist),
            call,
        )
    return out


def _empty_means(logits: Tensor, _: Tensor, index: Tensor, cells: Tensor, *__: Any) -> Tensor:
    shape = index.shape[0], cells.shape[0], logits.shape[1] + 1
    return logits.new_empty(shape, dtype=torch.float32)


def _means(logits: Tensor, valid: Tensor, index: Tensor, cells: Tensor, *where: Any) -> Tensor:
    def call(backend: Any) -> Tensor:
        means_at = getattr(backend, "means_at", neighbourhoods.means_at)
        return means_at(logits, valid, index, _layout(logits, where), cells).contiguous()

    # The trial of `predict` covers the same kernels.
    return backends.run(logits, (), lambda _: None, call)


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
_LAYOUT = "SymInt num_scans, Tensor? scans, Tensor? coords, Tensor? mask"
predict = _define(
    "predict",
    "(Tensor features, Tensor? logits, Tensor[] parameters, Tensor[] weights, SymInt shortlist,"
    f" {_LAYOUT}) -> Tensor[]",
    _predict,
    _empty_prediction,
)
means_at = _define(
    "means_at",
    f"(Tensor logits, Tensor valid, Tensor index, Tensor cells, {_LAYOUT}) -> Tensor",
    _means,
    _empty_means,
)
torch.library.register_autograd(density, _backward, setup_context=_save)
torch.library.register_autograd(gradient, _refuse)
