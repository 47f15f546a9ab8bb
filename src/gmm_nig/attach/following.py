"""What a model does to its classifier's logits, found by comparing them with its output."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..support.points import flat, is_grid, rows, some_positions
from .finding import Layer

__all__ = ["Relation", "per_point", "relate"]

_TOLERANCE = 0.02  # of the logits' variation
_CORRELATION = 0.5  # above which changed values still belong to the same points
_MODES = {3: ["linear"], 4: ["bilinear", "bicubic"], 5: ["trilinear"]}
_ACTIVATIONS: list[Callable[[Tensor], Tensor]] = [
    lambda logits: logits,
    partial(torch.softmax, dim=1),
    partial(torch.log_softmax, dim=1),
    torch.sigmoid,
]


class Relation(NamedTuple):
    """How to get from the classifier's logits to the model's. The default leaves them as they are.

    Attributes:
        output, axis: The tensor of the output that they were matched with, and its class axis.
        corner: If the model crops them, where its window starts.
        changed: Whether it changes their values, so that they must be taken from its output.
    """

    output: int = 0
    axis: int | None = None
    corner: tuple[int, ...] | None = None
    changed: bool = False

    def follow(
        self, features: Tensor, logits: Tensor, outputs: list[Tensor]
    ) -> tuple[Tensor, Tensor]:
        if self.axis is None or not (self.changed or self.corner):
            return features, logits
        output = outputs[self.output].movedim(self.axis, 1)
        if self.corner:
            spans = zip(self.corner, output.shape[2:], strict=True)
            window = ..., *(slice(start, start + size) for start, size in spans)
            return features[window], logits[window]
        output = output.float()
        sums_to_one = (output >= 0).all(1, True) & ((output.sum(1, True) - 1).abs() < 0.01)
        return features, output.clamp_min(1e-37).log().where(sums_to_one.all(), output)


def per_point(layer: Layer, features: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
    """Features and logits with channels on axis 1, and one feature vector for each output.

    A convolution's output gets the features under the middle of its kernel.
    """
    if isinstance(layer, nn.Linear):
        return features.movedim(-1, 1), logits.movedim(-1, 1)
    if layer.padding == "same":
        return features, logits
    for axis, size in enumerate(logits.shape[2:]):
        padding = 0 if isinstance(layer.padding, str) else layer.padding[axis]
        reach = layer.dilation[axis] * (layer.kernel_size[axis] - 1)
        if reach != 2 * padding or layer.stride[axis] != 1:
            middle = torch.arange(size, device=features.device) * layer.stride[axis]
            middle = (middle + reach // 2 - padding).clamp(0, features.shape[axis + 2] - 1)
            features = features.index_select(axis + 2, middle)
    return features, logits


@torch.no_grad()
def relate(logits: Tensor, outputs: list[Tensor], overwritten: bool) -> Relation | str:
    """The relation of logits, (N, C) or (B, C, *), to the output's tensors, or why there is none.

    An activation, resizing, another layout and a map from voxels to points change nothing. An
    output that holds no labels or class scores, such as a loss, cannot be checked.

    Args:
        overwritten: Whether the model has written to the logits in place.
    """
    classes = logits.shape[1]
    candidates = [
        (Relation(index, axis), output.movedim(axis, 1).to(logits.device))
        for index, output in enumerate(outputs)
        for axis in ((1, -1) if output.ndim > 2 else (1,) * (output.ndim == 2))
        if output.is_floating_point() and output.shape[axis] == classes
    ]
    for relation, output in candidates:
        if any(_alike(guess, output) for guess in _versions(logits, output)):
            return relation._replace(changed=overwritten and output.shape == logits.shape)
    for relation, output in candidates:
        if (found := _matches(logits, output)) is None:
            if output.shape == logits.shape and _correlation(logits, output) > _CORRELATION:
                return relation._replace(changed=True)
        elif is_grid(logits) and output.ndim == logits.ndim and output.numel() < logits.numel():
            cropped = relation._replace(corner=_corner(*found, logits, output))
            window = cropped.follow(logits, logits, outputs)[1]
            if window.shape == output.shape and any(
                _alike(f(window), output) for f in _ACTIVATIONS
            ):
                return cropped
        elif output.ndim == 2 and output.numel() != logits.numel():
            return relation
    if candidates:
        return f"scores of shape {tuple(outputs[candidates[0][0].output].shape)} that do not follow them"
    for output in outputs:
        if output.is_floating_point():
            if len(outputs) == 1 and output.ndim >= max(logits.ndim - 1, 1):
                return f"a tensor of shape {tuple(output.shape)}, without their {classes} classes"
        elif (
            len(outputs) == 1
            and output.ndim == logits.ndim - 1
            and (is_grid(logits) or len(output) == len(logits))
        ):
            guesses = _resized(logits.float(), output.unsqueeze(1))
            if not any(
                (g.argmax(1) == output.to(g.device)).float().mean() > 0.98 for g in guesses
            ):
                return "labels that are not their largest"
    return Relation()


def _versions(logits: Tensor, output: Tensor) -> Iterator[Tensor]:
    """The logits in the output's size, activated before or after they are resized."""
    if logits.numel() == output.numel():
        yield from (activation(logits.float()) for activation in _ACTIVATIONS)
        return
    for resized in _resized(logits.float(), output):
        yield from (activation(resized) for activation in _ACTIVATIONS)
    for activation in _ACTIVATIONS[1:]:
        yield from _resized(activation(logits.float()), output)


def _resized(values: Tensor, output: Tensor) -> Iterator[Tensor]:
    if values.ndim == output.ndim and len(values) == len(output):
        if values.shape[2:] == output.shape[2:]:
            yield values
            return
        for mode in _MODES.get(values.ndim, []):
            for aligned in False, True:
                yield F.interpolate(values, output.shape[2:], mode=mode, align_corners=aligned)
        for mode in "nearest", "nearest-exact":
            yield F.interpolate(values, output.shape[2:], mode=mode)


def _pairs(guess: Tensor, output: Tensor) -> tuple[Tensor, Tensor]:
    """Some of the points at which both are finite, less each point's mean over the classes."""
    some = some_positions(guess.numel() // guess.shape[1], 1 << 14, guess.device)
    a, b = rows(guess, some).float(), rows(output, some).float()
    keep = (a + b).isfinite().all(1)
    return a[keep] - a[keep].mean(1, keepdim=True), b[keep] - b[keep].mean(1, keepdim=True)


def _alike(guess: Tensor, output: Tensor) -> bool:
    a, b = _pairs(guess, output)
    rounding = 4 * torch.finfo(torch.float32 if output.element_size() > 2 else output.dtype).eps
    if not len(a):
        return not guess.isfinite().all(1).any()
    return bool((a - b).norm() <= _TOLERANCE * (a - a.mean(0)).norm() + rounding * a.norm())


def _correlation(logits: Tensor, output: Tensor) -> float:
    output = (
        output.float()
        .nan_to_num(neginf=-1e4)
        .clamp_min(output[output > -1e3].min() if (output > -1e3).any() else 0)
    )
    a, b = ((x - x.mean(0)).flatten() for x in _pairs(logits, output))
    return float(F.cosine_similarity(a, b, 0))


def _matches(logits: Tensor, output: Tensor) -> tuple[Tensor, Tensor] | None:
    """If the output's points are some of the logits', in any order: positions in it, and in them."""
    some = some_positions(output.numel() // output.shape[1], 1024, logits.device)
    waves = torch.arange(1, logits.shape[1] + 1).double().sin()
    wanted = (rows(output, some).cpu().double() * waves).sum(1)
    for activation in _ACTIVATIONS:
        keys, order = (
            (flat(activation(logits).to(output.dtype)).cpu().double() * waves).sum(1).sort()
        )
        at = torch.searchsorted(keys, wanted).clamp_max(len(keys) - 1)
        if (keys[at] == wanted).float().mean() > 0.9:
            return some.cpu(), order[at]
    return None


def _corner(inner: Tensor, outer: Tensor, logits: Tensor, output: Tensor) -> tuple[int, ...]:
    """The commonest offset between matching points."""
    sides = [(len(t), *t.shape[2:]) for t in (output, logits)]
    places = zip(
        torch.unravel_index(inner, sides[0]), torch.unravel_index(outer, sides[1]), strict=True
    )
    offsets, counts = torch.stack([b - a for a, b in places], 1).unique(dim=0, return_counts=True)
    return tuple(offsets[counts.argmax(), 1:].clamp_min(0).tolist())
