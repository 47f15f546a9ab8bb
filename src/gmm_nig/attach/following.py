"""What a model does to its classifier's logits, found by comparing them with its output."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..support.checks import Pending
from ..support.points import flat, is_grid, rows, some_positions
from ..support.precision import full_precision

_CHECKED, _SEARCHED = 256, 4096  # points that are compared at every call, and to find a relation
_TOLERANCE = 0.02  # of the variation among the points
_AGREEMENT = 0.95  # the share of labels, or of exact values, that must be found again
_RULED_OUT = -1e3  # a lower logit masks its class
_SHAPES = 256  # whose relations are remembered
_ACTIVATIONS = {
    "none": lambda logits: logits,
    "sigmoid": torch.sigmoid,
    "softmax": lambda logits: logits.softmax(1),
    "log-softmax": lambda logits: logits.log_softmax(1),
}
_RESIZINGS = [(m, aligned) for m in ("bilinear", "bicubic") for aligned in (False, True)]
_RESIZINGS += [("nearest", False), ("floor", False)]
SQUEEZED = 2  # in place of a class axis, for the output of one channel that has lost it


class Relation(NamedTuple):
    """How the model's output follows from the classifier's logits.

    Attributes:
        kind: "same" for the same points, up to an activation; "edited" if each point's values are
            changed, so that the logits must come from the output; "resized"; "gathered", as from
            voxels to points; "labels"; or "none" if the output has nothing to compare.
        output, axis: The tensor of the output that holds them, and its class axis.
        corner: If the model crops them, where its window starts.
        before, after: The activations, before and after any resizing.
        edit: The linear map that gives the edited logits, and the classes that are not masked.
    """

    kind: str = "none"
    output: int = 0
    axis: int = 0
    corner: tuple[int, ...] = ()
    resizing: tuple[str, bool] | None = None
    before: str = "none"
    after: str = "none"
    edit: tuple[Tensor, Tensor] | None = None

    def needs_output(self) -> bool:
        return self.kind == "edited" or len(self.corner) > 0

    def scores(self, outputs: list[Tensor]) -> Tensor:
        """The output's scores or labels, with the classes on axis 1."""
        output = outputs[self.output]
        return output.unsqueeze(1) if self.axis == SQUEEZED else output.movedim(self.axis, 1)

    def crop(self, values: Tensor, scores: Tensor) -> Tensor:
        """The window of values, (B, D, *), that the scores, (B, C, *), show."""
        for axis, start in enumerate(self.corner, 2):
            values = values[(slice(None),) * axis + (slice(start, start + scores.shape[axis]),)]
        return values


class Follower:
    """Finds the relation once for each shape, and checks it at every call on a few points.

    Attributes:
        relation: The latest. Compiled and exported code cannot compare, and takes this one.
        gathers: Whether the model has been seen to go from voxels to points. Only then is an
            output with as many points in another order taken for that.
    """

    def __init__(self) -> None:
        self.relation, self.gathers = Relation(), False
        self._known: dict[Any, Relation] = {}
        self._pending = Pending()

    @torch.no_grad()
    def __call__(
        self, features: Tensor, logits: Tensor, outputs: list[Tensor], training: bool
    ) -> Tensor | None:
        """Set `relation`. On a GPU it may return whether that holds, to be applied there."""
        if not logits.numel():
            return None
        shapes = [(t.numel() == logits.numel(), t.shape[1] if t.ndim > 1 else 0) for t in outputs]
        grids = [t.shape[2:] for t in (logits, *outputs) if t.ndim > 3]
        key = (
            training,
            logits.device,
            *[(*s, t.ndim) for s, t in zip(shapes, outputs, strict=True)],
            *grids,
        )
        with full_precision(logits):
            if (known := self._known.get(key)) is not None:
                holds = _holds(known, features, logits, outputs, _CHECKED)
                if holds is None or self._pending.holds(holds):
                    self.relation = known
                    return None if holds is None or holds.is_cpu else holds
                del self._known[key]
                if not holds.is_cpu:
                    raise RuntimeError(
                        "Expected the model to treat its classifier's logits alike in every call, "
                        "but a recent call's output did not follow from them as before, so all of "
                        "that prediction's points were invalid. Wrap the part of the model that "
                        "comes before any flipping, sorting or masking."
                    )
            self.relation = self._search(features, logits, outputs, training)
        self.gathers |= self.relation.kind == "gathered"
        self._known = (self._known if len(self._known) < _SHAPES else {}) | {key: self.relation}
        return None

    def state_dict(self) -> dict[str, Tensor]:
        """Enough of the latest relation for a loaded head to export as this one does."""
        kind, output, axis, corner, *_ = self.relation
        values = [output, axis * (kind in ("same", "edited")), kind == "edited", *corner]
        state = {"model_relation": values, "model_gathers": self.gathers}
        return {key: torch.tensor(value, device="cpu") for key, value in state.items()}

    def load(self, relation: Tensor | None, gathers: Tensor | None) -> None:
        self.gathers = bool(gathers)
        if relation is not None:
            output, axis, edited, *corner = relation.tolist()
            kind = "edited" if edited else "same" if axis else "none"
            self.relation = Relation(kind, output, axis, tuple(corner))

    def _search(
        self, features: Tensor, logits: Tensor, outputs: list[Tensor], training: bool
    ) -> Relation:
        """A loss cannot be checked, and a training pass may return anything that is no scores."""
        reason = None
        for relation, received in self._candidates(features, logits, outputs, training):
            if relation is not None:
                holds = _holds(relation, features, logits, outputs, _SEARCHED)
                if holds is None or holds:
                    return relation
            reason = reason or received
        if reason is not None:
            raise refusal(logits, reason)
        return Relation()

    def _candidates(
        self, features: Tensor, logits: Tensor, outputs: list[Tensor], training: bool
    ) -> Iterator[tuple[Relation | None, str]]:
        """From the simplest on, each with what to say of the output if none of them holds."""
        found = [(r, r.scores(outputs)) for r in scores_among(logits, outputs)]
        reasons = [
            f"scores of shape {tuple(outputs[r.output].shape)} that are moved, mixed or cropped "
            "after resizing"
            for r, _ in found
        ]
        for relation, scores in found:
            if scores.numel() == logits.numel():
                for after in "none", "sigmoid":
                    yield relation._replace(after=after), reasons[0]
            for resizing in _resizings(logits, scores):
                for before, after in (
                    ("none",) * 2,
                    ("none", "sigmoid"),
                    ("sigmoid", "none"),
                    ("softmax", "none"),
                ):
                    yield (
                        relation._replace(
                            kind="resized", resizing=resizing, before=before, after=after
                        ),
                        reasons[0],
                    )
        for relation, scores in found:
            if scores.numel() == logits.numel():
                yield _fitted_edit(relation, features, logits, scores, self.relation), reasons[0]
            if scores.ndim == 2 and (self.gathers or scores.numel() != logits.numel()):
                for before in _ACTIVATIONS:
                    yield relation._replace(kind="gathered", before=before), reasons[0]
            elif (
                is_grid(logits) and scores.ndim == logits.ndim and scores.numel() < logits.numel()
            ):
                for before in _ACTIVATIONS:
                    corner, after = (
                        _corner(before, logits, scores),
                        before.replace("log-softmax", "none"),
                    )
                    cropped = relation._replace(corner=corner, after=after)
                    fits = cropped.crop(logits, scores).shape == scores.shape
                    yield cropped if fits else None, reasons[0]
        for index, output in enumerate(() if found or training else outputs):
            shape, axis = tuple(output.shape), SQUEEZED if output.ndim == logits.ndim - 1 else 1
            if output.ndim < logits.ndim - 1 or not (output.ndim and output.numel()):
                continue
            relation = Relation("labels", index, axis)
            labels = relation.scores(outputs)
            if labels.shape[1] == 1 and len(labels) == len(logits):
                reason = f"labels or values of shape {shape} that are not their argmax"
                yield relation if labels.shape[2:] == logits.shape[2:] else None, reason
                for resizing in _resizings(logits, labels):
                    yield relation._replace(resizing=resizing), reason
            elif output.is_floating_point() and output.ndim > 1:
                yield None, f"a tensor of shape {shape}, with other classes or none"


def scores_among(logits: Tensor, outputs: list[Tensor]) -> Iterator[Relation]:
    """Each tensor and axis of an output that has as many classes as the logits."""
    for index, output in enumerate(outputs):
        if output.is_floating_point():
            for axis in (1, -1)[: max(output.ndim - 1, 0)]:
                if output.shape[axis] == logits.shape[1]:
                    yield Relation("same", index, axis)
            if logits.shape[1] == 1 and output.ndim == logits.ndim - 1:
                yield Relation("same", index, SQUEEZED)


def to_logits(scores: Tensor, floor: float = 1e-37) -> Tensor:
    """The logarithm of probabilities, (N, C) or (B, C, *). Other scores are logits already."""
    scores = scores.float()
    if scores.shape[1] == 1:
        return scores
    otherwise = (scores < 0).any() | ((scores.sum(1) - 1).abs() > 0.02).any()
    return scores.where(otherwise, scores.clamp_min(floor).log())


def two_classes(logits: Tensor) -> Tensor:
    """One channel z stands for the logits (0, z)."""
    return torch.cat([torch.zeros_like(logits), logits], 1) if logits.shape[1] == 1 else logits


def refusal(logits: Tensor, received: str) -> ValueError:
    return ValueError(
        f"Expected the model to return its classifier's logits, of shape {tuple(logits.shape)}, "
        f"received {received}. Name the layer that gives the output, or take the output itself "
        "as the features, with in_features= and num_classes=: features=lambda out: out for a "
        "tensor, features=torch.stack for a list of images, or else its key. If the layer gives "
        "an embedding and not classes, features= should return that embedding."
    )


def _holds(
    relation: Relation, features: Tensor, logits: Tensor, outputs: list[Tensor], most: int
) -> Tensor | None:
    """Whether it holds on up to `most` points, with no wait for the device. None if it must."""
    if relation.kind == "none":
        return None
    scores = relation.scores(outputs).to(logits.device)
    if relation.kind == "same" and _is_view(scores, logits):
        return None
    at = some_positions(scores.numel() // scores.shape[1], most, scores.device)
    got = rows(scores, at)
    if relation.kind == "gathered":
        return _found(_ACTIVATIONS[relation.before](logits.to(got.dtype)), got)[1]
    if relation.edit is not None:
        x, y, keep = _regression(features, logits, got, at, relation.edit[1])
        return _close(x @ relation.edit[0], y, got.float().abs().clamp_max(1e3), keep, got.dtype)
    values = _ACTIVATIONS[relation.before](relation.crop(logits, scores))
    if relation.resizing is None:
        expected = rows(values, at).float()
    else:
        expected = _resized_at(values.float(), scores, at, *relation.resizing)
    if relation.kind == "labels":
        top = (expected := two_classes(expected)).amax(1, keepdim=True)
        best = expected >= top - torch.finfo(logits.dtype).eps * top.abs()  # rounding makes ties
        named = torch.arange(best.shape[1], device=got.device) == got
        return (best & named).any(1).float().mean() > _AGREEMENT
    expected = _ACTIVATIONS[relation.after](expected)
    keep = expected.isfinite().all(1, keepdim=True)
    floor = -9.0 if got.dtype == torch.float16 else -60.0  # the least that a probability keeps
    a, b = (two_classes(to_logits(t.where(keep, 1 / t.shape[1]))) for t in (expected, got))
    a, b = (t.log_softmax(1).clamp_min(floor) for t in (a, b))
    return _close(a, b, expected, keep, logits.dtype, got.dtype)


def _is_view(scores: Tensor, logits: Tensor) -> bool:
    same = scores.shape == logits.shape and scores.stride() == logits.stride()
    return same and scores.data_ptr() == logits.data_ptr()


def _close(a: Tensor, b: Tensor, scale: Tensor, keep: Tensor, *dtypes: torch.dtype) -> Tensor:
    """Whether kept rows differ by little beside their variation, or as rounding `scale` would."""
    rounding = max(torch.finfo(dtype).eps for dtype in (*dtypes, torch.float32))
    mean = b.where(keep, 0).sum(0) / keep.sum().clamp_min(1)
    apart, varied, size = (t.where(keep, 0).norm() for t in (a - b, b - mean, scale.abs() + 1))
    return apart <= _TOLERANCE * varied + rounding * size


def _resizings(logits: Tensor, scores: Tensor) -> list[tuple[str, bool]]:
    if (
        scores.ndim != logits.ndim
        or len(scores) != len(logits)
        or scores.shape[2:] == logits.shape[2:]
    ):
        return []
    return [
        r
        for r in _RESIZINGS
        if logits.ndim in (3, 4, 5) and (r[0] != "bicubic" or logits.ndim == 4)
    ]


def _resized_at(values: Tensor, like: Tensor, at: Tensor, mode: str, aligned: bool) -> Tensor:
    """The rows at flat positions `at` that `interpolate` would give, at the size of `like`."""
    item, *place = _unravel(at, like)
    axes = []
    for position, new, old in zip(place, like.shape[2:], values.shape[2:], strict=True):
        if mode == "floor":  # which is `interpolate`'s "nearest"
            position, new = position * old // new, old
        axes.append(position / max(new - 1, 1) if aligned else (position + 0.501) / new)
    if values.ndim == 3:
        values, axes = values[:, :, None], [0 * axes[0] + 0.5, *axes]
    grid = (2 * torch.stack(axes[::-1], 1) - 1).view(1, *[1] * (len(axes) - 1), len(at), -1)
    grid = grid.to(values).expand(len(values), *grid.shape[1:])
    sampled = F.grid_sample(values, grid, mode.replace("floor", "nearest"), "border", aligned)
    return sampled.flatten(2)[item, :, torch.arange(len(at), device=at.device)]


def _unravel(at: Tensor, grid: Tensor) -> list[Tensor]:
    """Flat positions in (B, C, *) as an index along each axis but 1."""
    place = []
    for side in reversed(grid.shape[2:]):
        place.append(at % side)
        at = at // side
    return [at, *reversed(place)]


def _regression(
    features: Tensor, logits: Tensor, got: Tensor, at: Tensor, unmasked: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Regressors, (n, R), and centred logits of the output, (n, C), in the rows to keep, (n, 1).

    They cover a temperature, biases, reordered or masked classes, blanked points, a leaky ReLU,
    and a residual connection around the classifier.
    """
    own = rows(logits, at).float()
    others = [rows(features, at).float()] if features.shape == logits.shape else []
    x = F.pad(torch.cat([own, own.relu(), *others], 1), (0, 1), value=1)
    y = two_classes(to_logits(got, floor=0)).where(unmasked, 0)
    varies = ((y != y[:, :1]) & unmasked).any(1)
    keep = (x.isfinite().all(1) & (y > _RULED_OUT).all(1) & varies)[:, None]
    centred = (y - y.sum(1, keepdim=True) / unmasked.sum()).where(keep & unmasked, 0)
    return x.where(keep, 0), centred, keep


def _fitted_edit(
    relation: Relation, features: Tensor, logits: Tensor, scores: Tensor, latest: Relation
) -> Relation | None:
    """By least squares; None if the points are so few that anything would fit."""
    at = some_positions(scores.numel() // scores.shape[1], _SEARCHED, logits.device)
    got = rows(scores.to(logits.device), at)
    unmasked = (two_classes(to_logits(got, floor=0)) > _RULED_OUT).any(0)
    x, y, keep = _regression(features, logits, got, at, unmasked)
    if keep.sum() < (1 if latest.kind == "edited" else 2 * x.shape[1]):
        return None
    matrix = x.cpu().double().pinverse(1e-7) @ y.cpu().double()
    return relation._replace(kind="edited", edit=(matrix.float().to(x.device), unmasked))


def _found(values: Tensor, wanted: Tensor) -> tuple[Tensor, Tensor]:
    """The flat position in values of each wanted row, (n, C); and whether they are all there."""
    waves = torch.arange(1, wanted.shape[1] + 1, device=wanted.device).sin()
    points, wanted = flat(values).float(), wanted.float()
    keys, own = (t.nan_to_num(0, 0, 0) @ waves for t in (points, wanted))
    keys, order = keys.sort()
    near = torch.searchsorted(keys, own)[:, None] + torch.arange(-4, 4, device=keys.device)
    near = order[near.clamp(0, len(keys) - 1)]
    gaps, best = (points[near] - wanted[:, None]).nan_to_num(0).abs().amax(2).min(1, keepdim=True)
    same = gaps[:, 0] <= 1e-6 * wanted.nan_to_num(0, 0, 0).abs().amax(1)
    return near.gather(1, best)[:, 0], same.float().mean() > _AGREEMENT


def _corner(activation: str, logits: Tensor, scores: Tensor) -> tuple[int, ...]:
    """The commonest offset from the output's points to the same values among the logits."""
    at = some_positions(scores.numel() // scores.shape[1], _CHECKED, logits.device)
    got = rows(scores.to(logits.device), at)
    found = _found(_ACTIVATIONS[activation](logits.to(got.dtype)), got)[0]
    offsets = torch.stack(_unravel(found, logits), 1) - torch.stack(_unravel(at, scores), 1)
    offsets, counts = offsets.cpu().unique(dim=0, return_counts=True)
    return tuple(offsets[counts.argmax(), 1:].clamp_min(0).tolist())
