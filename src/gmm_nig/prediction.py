"""What the head reports about each point."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from . import pooling
from .formulas import LABEL_OFFSET
from .support.checks import as_ids, is_eager

_NEVER = -120.0  # a logit whose probability is 0 in float32, yet safe in float16 and to resize
_LEAD = 2**-6  # survives rounding to bfloat16
_OBJECT, _GROWTH = 32, 0.1  # an object of n points counts as (n / 32)^0.1 of them


def entropy(probs: Tensor, dim: int = 1) -> Tensor:
    """Shannon entropy in nats, H = −Σ p·log p, with 0·log 0 = 0.

    Args:
        probs: Probabilities (not logits), such as (N, C) or (B, C, *).
        dim: The class axis, which the result lacks.

    Example:
        >>> entropy(torch.tensor([[0.5, 0.5], [1.0, 0.0]]))
        tensor([0.6931, 0.0000])
    """
    # log 1 in place of log 0 keeps the gradient finite as well as the value.
    return (probs * -torch.where(probs == 0, 1.0, probs).log()).sum(dim)


class Origin(NamedTuple):
    """What a prediction knows of the head that made it.

    Attributes:
        mark: The head's checksum, by which a guarantee knows its own head's predictions.
        classwise: The readout's weights of each class, which hold the labels' offsets.
        scores: On an image whose labels are the model's: its logits, (B, C, *), at any size.
    """

    mark: int
    classwise: Tensor
    scores: Tensor | None = None


class Prediction(NamedTuple):
    """Labels and their uncertainty, for N points or for a batch of grids.

    All fields but ``probs`` are shaped as ``labels``. A masked or non-finite point is invalid: it
    has uniform probabilities, infinite novelty and no trust.

    Attributes:
        labels: The predicted class, (N,) or (B, *). By default it is the model's own.
        probs: Class probabilities, (N, C) or (B, C, *); (B, *, C) if the model's logits are.
        confidence: The probability of the predicted class.
        entropy: Entropy of ``probs`` in nats.
        novelty: Higher is less like any point of the fit.
        trust: How much of the evidence is left after the fade to the class prior, from 0 to 1.
        drift: How many deviations the point's scan lies from the scans of the fit.
    """

    labels: Tensor
    probs: Tensor
    confidence: Tensor
    entropy: Tensor
    novelty: Tensor
    trust: Tensor = None  # type: ignore[assignment]  # a head always gives these two
    drift: Tensor = None  # type: ignore[assignment]

    @property
    def _origin(self) -> Origin | None:
        return getattr(self, "_made_by", None)

    @property
    def class_axis(self) -> int:
        """The axis of ``probs`` that holds the classes."""
        return 1

    def logits(self) -> Tensor:
        """log p, kept finite. Where another class is above the label, the label draws level.

        So a pipeline that takes their argmax gets the labels, and no pedestrian becomes road.
        """
        return logits_of(self, self.class_axis)

    def to(self, *args: Any, **kwargs: Any) -> "Prediction":
        """As `Tensor.to`, for every field. Labels stay integers."""
        moved = type(self)(*_each(lambda field: field.to(*args, **kwargs), self))
        moved, origin = moved._replace(labels=self.labels.to(moved.probs.device)), self._origin
        if origin is not None and origin.scores is not None:
            origin = origin._replace(scores=origin.scores.to(moved.probs.device))
        return with_origin(moved, origin)

    def clone(self) -> "Prediction":
        """A copy of every field, which a guarantee still knows as its own head's."""
        return with_origin(type(self)(*_each(Tensor.clone, self)), self._origin)

    def cpu(self) -> "Prediction":
        return self.to("cpu")

    def take(self, index: Tensor) -> "Prediction":
        """Go from voxels or pixels to points, or keep some of the points.

        Args:
            index: Each point's voxel, or its pixel counted row by row through the batch, (P,);
                −1 makes a point invalid. Or a boolean mask, shaped as ``labels``.

        Returns:
            A prediction for P points.
        """
        index, size = torch.as_tensor(index, device=self.labels.device), self.labels.numel()
        if index.dtype == torch.bool and index.shape == self.labels.shape:
            index = index.flatten().nonzero()[:, 0]
        if index.ndim != 1 or index.dtype == torch.bool:
            raise ValueError(
                f"Expected one flat index per point or a mask of shape {tuple(self.labels.shape)}"
                f", received {index.dtype} of shape {tuple(index.shape)}. For a range image pass "
                "row * width + column."
            )
        index = as_ids(index, "index")
        low, high = map(int, index.aminmax()) if len(index) else (0, -1)
        if low < -1 or high >= size:
            raise ValueError(
                f"Expected indices from 0 to {size - 1}, received {low if low < -1 else high}. "
                "Pass the map of this scan, with −1 for points that have no voxel or pixel."
            )
        out = _each(lambda values: values[index], self.flat())
        if low < 0:
            valid = self.flat().probs.amax(0) > 0
            share, count = valid / valid.sum(), int(valid.sum())
            blank = valid.int().argmax(), share, 1 / count, math.log(count), math.inf, 0
            for field, value in zip(out, blank, strict=False):
                if field is not None:
                    field[index < 0] = torch.as_tensor(value).to(field)
        return self._for_points(out)

    def resize(self, size: tuple[int, int]) -> "Prediction":
        """Go to an image's (height, width), as a model does: by resizing logits bilinearly."""
        if self.probs.ndim != 4:
            raise ValueError(
                f"Expected a prediction on an image grid, (B, C, H, W), received "
                f"{tuple(self.probs.shape)}. Use take(index) to go from voxels to points."
            )
        if tuple(size) == self.labels.shape[1:]:
            return self

        def stretch(grid: Tensor) -> Tensor:
            if grid.shape[-2:] == tuple(size):
                return grid
            planes = grid.reshape(len(grid), -1, *grid.shape[-2:])
            return F.interpolate(planes, size, mode="bilinear").view(*grid.shape[:-2], *size)

        origin, logits = self._origin, _log(self.probs.movedim(self.class_axis, 1))
        offsets = 0 if origin is None else origin.classwise[:, LABEL_OFFSET, None, None].to(logits)
        if origin is None or origin.scores is None:
            scores = stretch(_led_by(self.labels, (logits + offsets).clamp_min(_NEVER), 1))
        else:
            scores = stretch(origin.scores) + offsets
        probs, labels = stretch(logits).softmax(1), scores.max(1).indices  # argmax is far slower
        confidence = probs.gather(1, labels.unsqueeze(1)).squeeze(1)
        novelty, *rest = (field if field is None else stretch(field) for field in self[4:])
        # An infinite novelty times an interpolation weight of zero is NaN.
        fields = confidence, entropy(probs), novelty.nan_to_num(math.inf, math.inf), *rest
        return with_origin(type(self)(labels, probs.movedim(1, self.class_axis), *fields), origin)

    def objects(self, ids: Tensor) -> "Prediction":
        """One row for each instance or cluster: those of `ids[ids >= 0].unique()`, in that order.

        An object's label is the vote of its n valid points, and its novelty, trust and drift are
        their means, all weighted by trust. The points largely repeat each other, so:

            p ∝ exp(k·mean log p),        k = 1 + trust·((n / 32)^0.1 − 1)

        Args:
            ids: Each point's object, shaped as ``labels``; negative for none. Number the objects
                of a batch throughout.

        Example:
            >>> probs = torch.tensor([[0.9, 0.1], [0.8, 0.2], [0.3, 0.7], [0.5, 0.5]])
            >>> confidence, labels = probs.max(1)
            >>> out = Prediction(labels, probs, confidence, entropy(probs), torch.zeros(4))
            >>> out.objects(torch.tensor([7, 7, 2, -1])).labels  # of objects 2 and 7
            tensor([1, 0])
        """
        ids = as_ids(torch.as_tensor(ids, device=self.labels.device), "ids")
        if ids.shape != self.labels.shape:
            raise ValueError(
                f"Expected ids of shape {tuple(self.labels.shape)}, one for each point, received "
                f"{tuple(ids.shape)}. Call resize(size) or take(index) on the prediction first."
            )
        index, points = (ids.flatten() >= 0).nonzero()[:, 0], self.flat()
        names, row = ids.flatten()[index].unique(return_inverse=True)
        if (size := math.prod(ids.shape[1:])) > 1:
            scans = index // size
            if (spans := torch.zeros_like(names).scatter_(0, row, scans)[row] != scans).any():
                raise ValueError(
                    f"Expected each object in one scan of the batch, received id "
                    f"{int(names[row[spans][0]])} in several. Number them throughout the batch, "
                    "or for tracks call flat().objects(ids.flatten())."
                )
        sums = pooling.empty(len(names), points.probs.shape[1], points.probs)
        pooling.add(sums, row, _each(lambda values: values[index], points))
        totals = sums[-1].T.unsqueeze(2)
        trust = totals[pooling.TRUST] / totals[pooling.WEIGHT].clamp_min(1e-30)
        power = 1 + trust * ((totals[pooling.COUNT] / _OBJECT) ** _GROWTH - 1)
        fields = pooling.pooled(sums, points.probs.sum(0) > 0, power)
        # With no origin, since no guarantee for points holds for objects.
        return Prediction(*fields[: 5 if self.trust is None else 7]).to(self.probs.dtype)

    def flat(self) -> "Prediction":
        """As a list of points, (N,) and (N, C)."""
        probs = self.probs.movedim(self.class_axis, -1).flatten(0, -2)
        rest = _each(Tensor.flatten, self._replace(probs=None))  # type: ignore[arg-type]
        return self._for_points(rest._replace(probs=probs))

    def _for_points(self, out: "Prediction") -> "Prediction":
        return with_origin(out, self._origin and self._origin._replace(scores=None))


class HeadPrediction(Prediction):
    """A prediction that knows its origin, which a plain named tuple has no room for."""

    _made_by: Origin | None = None


class ClassesLast(HeadPrediction):
    """A prediction whose probabilities are (B, *, C), as the model's logits are."""

    @property
    def class_axis(self) -> int:
        return -1


def with_origin(out: Prediction, origin: Origin | None) -> Prediction:
    if origin is None or not is_eager():  # a graph returns tensors alone
        return out
    out = out if isinstance(out, HeadPrediction) else HeadPrediction(*out)
    out._made_by = origin
    return out


def laid_out(out: Prediction, shape: tuple[int, ...], classes_last: bool) -> Prediction:
    """The same points in another shape, with the classes on axis 1 or on the last."""
    if out.labels.shape == shape and not (classes_last and len(shape) > 1):
        return out
    probs = out.probs.movedim(1, -1).reshape(*shape, out.probs.shape[1])
    labels, _, *rest = out
    kind = ClassesLast if classes_last and len(shape) > 1 else Prediction
    probs = probs if classes_last else probs.movedim(-1, 1)
    fields = labels.reshape(shape), probs, *[field.reshape(shape) for field in rest]
    return with_origin(kind(*fields), out._origin if is_eager() else None)


def logits_of(out: Prediction, axis: int = 1) -> Tensor:
    """`Prediction.logits`, in a form that torch 2.4 can trace."""
    return _led_by(out.labels, _log(out.probs), axis)


def confident(out: Prediction, threshold: float) -> Tensor:
    """The valid points whose confidence reaches the threshold, shaped as `out.labels`."""
    return (out.confidence >= threshold) & (out.novelty < math.inf)


def _each(change: Callable[[Tensor], Tensor], out: Prediction) -> Prediction:
    return Prediction._make(field if field is None else change(field) for field in out)


def _log(probs: Tensor) -> Tensor:
    return probs.clamp_min(1e-37).log().masked_fill(probs == 0, _NEVER)


def _led_by(labels: Tensor, logits: Tensor, axis: int) -> Tensor:
    """The logits, with each label's raised just above any that is higher."""
    own, top = labels.unsqueeze(axis), logits.amax(axis, keepdim=True)
    current = logits.gather(axis, own)
    return logits.scatter(axis, own, current.where(current >= top, top + _LEAD))
