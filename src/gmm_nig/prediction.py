"""What the head reports about each point."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .support.checks import as_ids, is_eager

__all__ = ["ClassesLast", "Prediction", "entropy"]

_NEVER = -120.0  # a logit whose probability is 0 in float32, yet safe in float16 and to resize
_LEAD = 2**-6  # survives rounding to bfloat16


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


class Prediction(NamedTuple):
    """Labels and their uncertainty, for N points or for a batch of grids.

    All fields but ``probs`` are shaped as ``labels``. A masked or non-finite point is invalid: it
    has uniform probabilities, infinite novelty and no trust.

    Attributes:
        labels: The predicted class, (N,) or (B, *). It is chosen before the fade.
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
    def class_axis(self) -> int:
        """The axis of ``probs`` that holds the classes."""
        return 1

    def logits(self) -> Tensor:
        """log p, kept finite. Where the fade lifted a class above the label, the label draws level.

        So a pipeline that takes their argmax gets the labels, and no pedestrian becomes road.
        """
        axis = self.class_axis
        logits = self.probs.clamp_min(1e-37).log().masked_fill(self.probs == 0, _NEVER)
        own, top = self.labels.unsqueeze(axis), logits.amax(axis, keepdim=True)
        current = logits.gather(axis, own)
        return logits.scatter(axis, own, current.where(current >= top, top + _LEAD))

    def to(self, *args: Any, **kwargs: Any) -> "Prediction":
        """As `Tensor.to`, for every field. Labels stay integers."""
        moved = self._make(field if field is None else field.to(*args, **kwargs) for field in self)
        return self._marks(moved._replace(labels=self.labels.to(moved.probs.device)))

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
                f"Expected one flat index per point or a mask of shape {tuple(self.labels.shape)}, "
                f"received {index.dtype} of shape {tuple(index.shape)}. For a range image pass "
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
        return self._marks(out)

    def resize(self, size: tuple[int, int]) -> "Prediction":
        """Go to an image's (height, width), bilinearly."""
        if self.probs.ndim != 4:
            raise ValueError(
                f"Expected a prediction on an image grid, (B, C, H, W), received "
                f"{tuple(self.probs.shape)}. Use take(index) to go from voxels to points."
            )
        if tuple(size) == self.labels.shape[1:]:
            return self

        def stretch(grid: Tensor, mode: str = "bilinear") -> Tensor:
            planes = grid.reshape(len(grid), -1, *grid.shape[-2:])
            return F.interpolate(planes, size, mode=mode).view(*grid.shape[:-2], *size)

        probs = self.probs.movedim(self.class_axis, 1)
        # Labels that are not the most probable class (faded, or the model's own) stay so.
        kept = stretch(
            self.labels.where(self.confidence < probs.amax(1), -1).float(), "nearest-exact"
        )
        out = _each(stretch, self._replace(labels=None, probs=probs))  # type: ignore[arg-type]
        labels = kept.long().where(kept >= 0, out.probs.argmax(1))
        out = self._make(out)._replace(
            labels=labels,
            probs=out.probs.movedim(1, self.class_axis),
            confidence=out.probs.gather(1, labels.unsqueeze(1)).squeeze(1),
            entropy=entropy(out.probs),
            # An infinite novelty times an interpolation weight of zero is NaN.
            novelty=out.novelty.nan_to_num(math.inf, math.inf),
        )
        return self._marks(out)

    def flat(self) -> "Prediction":
        """As a list of points, (N,) and (N, C)."""
        probs = self.probs.movedim(self.class_axis, -1).flatten(0, -2)
        rest = _each(Tensor.flatten, self._replace(probs=None))  # type: ignore[arg-type]
        return self._marks(rest._replace(probs=probs))

    def _marks(self, out: "Prediction") -> "Prediction":
        """Hand on the `GMMNIGHead.mark` that says whose prediction this is."""
        if is_eager() and hasattr(self.confidence, "mark"):
            vars(out.confidence)["mark"] = self.confidence.mark
        return out


class ClassesLast(Prediction):
    """A prediction for tokens, whose probabilities are (B, *, C) as the model's logits are."""

    __slots__ = ()

    @property
    def class_axis(self) -> int:
        return -1


def _each(change: Callable[[Tensor], Tensor], out: Prediction) -> Prediction:
    return Prediction._make(field if field is None else change(field) for field in out)
