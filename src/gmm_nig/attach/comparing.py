"""What a model does to its classifier's logits, found by comparing them with its output."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from ..support.points import flat, is_grid, rows, some_positions

__all__ = ["Relation", "relate", "to_logits"]

_POINTS = 4096  # that are compared
_TOLERANCE = 0.02  # of the variation among the points
_AGREEMENT = 0.95  # the share of labels, or of exact values, that must be found again
_FLOOR = -9.0  # the lowest log-probability that float16 keeps
_RULED_OUT = -1e3  # a lower logit masks its class
_MODES = {3: ["linear"], 4: ["bilinear", "bicubic"], 5: ["trilinear"]}
_ACTIVATIONS: list[Callable[[Tensor], Tensor]] = [
    lambda logits: logits,
    partial(torch.softmax, dim=1),
    partial(torch.log_softmax, dim=1),
    torch.sigmoid,
]


@dataclass(frozen=True)
class Relation:
    """How to get from the classifier's logits to the model's. By default they are the same.

    Attributes:
        output, axis: The tensor of the output that holds them, and its class axis; 0 if none does.
        changed: Whether the model changes their values, so that they must come from its output.
        corner: If the model crops them, where its window starts.
    """

    output: int = 0
    axis: int = 0
    changed: bool = False
    corner: tuple[int, ...] = ()

    @property
    def matters(self) -> bool:
        return self.changed or len(self.corner) > 0

    def crop(self, values: Tensor, output: Tensor) -> Tensor:
        """The window of values, (B, D, *), that an output, (B, C, *), shows."""
        for axis, start in enumerate(self.corner, 2):
            values = values[(slice(None),) * axis + (slice(start, start + output.shape[axis]),)]
        return values


def to_logits(scores: Tensor, floor: float = 1e-37) -> Tensor:
    """The logarithm of probabilities, (N, C) or (B, C, *). Other scores are logits already."""
    scores = scores.float()
    otherwise = (scores < 0).any() | ((scores.sum(1) - 1).abs() > 0.02).any()
    return scores.where(otherwise, scores.clamp_min(floor).log())


@torch.no_grad()
def relate(
    features: Tensor, logits: Tensor, outputs: list[Tensor], training: bool
) -> Relation | str:
    """The relation of logits, (N, C) or (B, C, *), to an output's tensors, or why there is none.

    An activation, resizing, another layout and a map from voxels to points do not matter. A loss
    cannot be checked, and a training pass may return anything that is not class scores.
    """
    classes = logits.shape[1]
    outputs = [output.to(logits.device) for output in outputs]
    scores = [
        (Relation(index, axis), output.movedim(axis, 1))
        for index, output in enumerate(outputs)
        for axis in (1, -1)
        if output.ndim > 1 and output.is_floating_point() and output.shape[axis] == classes
    ]
    for relation, output in scores:
        if any(_alike(guess, output, logits.dtype) for guess in _guesses(logits, output)):
            return relation
    for relation, output in scores:
        if output.shape == logits.shape:
            if _pointwise(features, logits, output):
                return replace(relation, changed=True)
        elif output.numel() != logits.numel() and (found := _matches(logits, output)):
            if output.ndim == 2:
                return relation
            if is_grid(logits) and output.ndim == logits.ndim:
                cropped = replace(relation, corner=_corner(*found, output, logits))
                window = cropped.crop(logits, output)
                if window.shape == output.shape and any(
                    _alike(guess, output, logits.dtype) for guess in _guesses(window, output)
                ):
                    return cropped
    if scores:
        shape = tuple(outputs[scores[0][0].output].shape)
        return f"scores of shape {shape} that are moved, mixed or cropped after resizing"
    return Relation() if training else _without_scores(logits, outputs)


def _without_scores(logits: Tensor, outputs: list[Tensor]) -> Relation | str:
    """The output must hold the labels of the logits, or else no value for each point."""
    reason = None
    for output in outputs:
        labels = output.unsqueeze(1) if 0 < output.ndim == logits.ndim - 1 else output
        if labels.ndim < logits.ndim or not labels.numel():
            continue
        if labels.shape[1] == 1 and len(labels) == len(logits):
            for guess in _resized(logits.float(), labels):
                if (guess.argmax(1, keepdim=True) == labels).float().mean() > _AGREEMENT:
                    return Relation()
            reason = f"labels or values of shape {tuple(output.shape)} that are not their argmax"
        elif output.is_floating_point() and output.ndim > 1:
            reason = f"a tensor of shape {tuple(output.shape)}, with other classes or none"
    return reason or Relation()


def _guesses(logits: Tensor, output: Tensor) -> Iterator[Tensor]:
    """The logits at the output's size, with an activation before or after the resizing."""
    logits = logits.float()
    for guess in [logits] if logits.numel() == output.numel() else _resized(logits, output):
        yield guess
        yield guess.sigmoid()
    if logits.numel() != output.numel():
        yield from _resized(logits.softmax(1), output)
        yield from _resized(logits.sigmoid(), output)


def _resized(values: Tensor, output: Tensor) -> Iterator[Tensor]:
    size = output.shape[2:]
    if values.shape[2:] == size and len(values) == len(output):
        yield values
    elif values.ndim == output.ndim and len(values) == len(output) and values.ndim in _MODES:
        for mode in _MODES[values.ndim]:
            for aligned in False, True:
                yield F.interpolate(values, size, mode=mode, align_corners=aligned)
        for mode in "nearest", "nearest-exact", "area":
            yield F.interpolate(values, size, mode=mode)


def _sample(values: Tensor, most: int = _POINTS) -> tuple[Tensor, Tensor]:
    """Some flat positions, the same for all tensors of as many points, and their rows."""
    positions = some_positions(values.numel() // values.shape[1], most, values.device)
    return positions.cpu(), rows(values, positions).cpu()


def _close(a: Tensor, b: Tensor, scale: Tensor, *dtypes: torch.dtype) -> bool:
    """Whether rows differ by little beside their variation, or as rounding `scale` would make."""
    rounding = max(torch.finfo(dtype).eps for dtype in (*dtypes, torch.float32))
    allowed = _TOLERANCE * (b - b.mean(0)).norm() + rounding * (scale.abs() + 1).norm()
    return bool((a - b).norm() <= allowed)


def _alike(guess: Tensor, output: Tensor, dtype: torch.dtype) -> bool:
    """Whether both give the same probabilities, at the points where the guess gives any."""
    x, y = _sample(guess)[1], _sample(output)[1]
    keep = x.isfinite().all(1)
    a, b = (to_logits(part[keep]).log_softmax(1).clamp_min(_FLOOR) for part in (x, y))
    return _close(a, b, x[keep], dtype, output.dtype)


def _pointwise(features: Tensor, logits: Tensor, output: Tensor) -> bool:
    """Whether each point's output is one linear function of its logits, by least squares.

    That covers a temperature, biases, reordered or masked classes, blanked points, and a residual
    connection around the classifier.
    """
    parts = [logits, features] if features.shape == logits.shape else [logits]
    x = torch.cat([_sample(part)[1].double() for part in parts], 1)
    y = to_logits(_sample(output)[1], floor=0).double()
    y = y[:, (y > _RULED_OUT).any(0)]
    keep = x.isfinite().all(1) & (y > _RULED_OUT).all(1) & (y != y[:, :1]).any(1)
    x, y = F.pad(x[keep], (0, 1), value=1), y[keep]
    centred = y - y.mean(1, keepdim=True)
    return len(y) > 0 and _close(x @ (x.pinverse() @ centred), centred, y, output.dtype)


def _matches(logits: Tensor, output: Tensor) -> tuple[Tensor, Tensor] | None:
    """If the output's points are among the logits': some positions in it, and those in them."""
    positions, values = _sample(output, _POINTS // 4)
    waves = torch.arange(1, logits.shape[1] + 1).double().sin()
    wanted = (values.double() * waves).sum(1)
    for activation in _ACTIVATIONS:
        points = flat(activation(logits.to(output.dtype))).cpu().double()
        keys, order = (points * waves).sum(1).sort()
        at = torch.searchsorted(keys, wanted).clamp(1, len(keys) - 1)
        at -= ((keys[at - 1] - wanted).abs() <= (keys[at] - wanted).abs()).long()
        same = (points[order[at]] - values).abs().amax(1) <= 1e-6 * values.abs().amax(1)
        if same[wanted.isfinite()].float().mean() > _AGREEMENT:
            return positions, order[at]
    return None


def _corner(inner: Tensor, outer: Tensor, output: Tensor, logits: Tensor) -> tuple[int, ...]:
    """The commonest offset from flat positions in the output to those in the logits."""
    small, large = (
        torch.stack(torch.unravel_index(positions, (len(grid), *grid.shape[2:])), 1)
        for positions, grid in ((inner, output), (outer, logits))
    )
    offsets, counts = (large - small).unique(dim=0, return_counts=True)
    return tuple(offsets[counts.argmax(), 1:].clamp_min(0).tolist())
