"""From a classifier's input and output to the points and the logits that the model returns."""

from dataclasses import astuple
from typing import Any

import torch
from torch import Tensor, nn

from ..support.checks import is_eager, plain
from ..support.trees import tensors
from .comparing import Relation, relate, to_logits
from .finding import Layer

__all__ = ["Follower", "per_point", "refusal"]

_SHAPES = 256  # whose relations are remembered
_POINTS_PER_CLASS = 8  # fewer could agree with the output by chance


class Follower:
    """Compares the logits with the model's output once for each of their shapes.

    Attributes:
        relation: The latest. Compiled and exported code cannot compare, and takes this one.
    """

    def __init__(self) -> None:
        self.relation = Relation()
        self._known: dict[Any, Relation] = {}

    def __call__(
        self, features: Tensor, logits: Tensor, output: Any, training: bool
    ) -> tuple[Relation, Tensor, Tensor]:
        """The relation, and the features and the logits that belong to the output's points."""
        relation = self.relation
        if is_eager():
            self.relation = relation = self._relate(features, logits, tensors(output), training)
        if not relation.matters:
            return relation, features, logits
        scores = plain(tensors(output)[relation.output]).movedim(relation.axis, 1)
        if relation.changed:
            return relation, features, to_logits(scores).to(features.device)
        return relation, relation.crop(features, scores), relation.crop(logits, scores)

    def state_dict(self) -> dict[str, Tensor]:
        """The latest relation, if it matters, so that a loaded head exports as this one does."""
        *values, corner = astuple(self.relation)
        return (
            {"model_relation": torch.tensor([*values, *corner])} if self.relation.matters else {}
        )

    def load(self, values: Tensor | None) -> None:
        if values is not None:
            output, axis, changed, *corner = values.tolist()
            self.relation = Relation(output, axis, bool(changed), tuple(corner))

    def _relate(
        self, features: Tensor, logits: Tensor, outputs: list[Tensor], training: bool
    ) -> Relation:
        shapes = [(t.shape[:1] == logits.shape[:1], t.shape[2:]) for t in (logits, *outputs)]
        if (key := (training, *shapes)) in self._known:
            return self._known[key]
        if not logits.numel():
            return Relation()
        with torch.autocast(logits.device.type, enabled=False):
            relation = relate(features, logits, list(map(plain, outputs)), training)
        if isinstance(relation, str):
            raise refusal(logits, relation)
        # Logits that are the same everywhere would agree with any order of the points.
        first = logits.detach()[:, -1].float().nan_to_num()
        if (first != first.median()).sum() > _POINTS_PER_CLASS * logits.shape[1]:
            self._known = (self._known if len(self._known) < _SHAPES else {}) | {key: relation}
        return relation


def refusal(logits: Tensor, received: str) -> ValueError:
    return ValueError(
        f"Expected the model to return its classifier's logits, of shape {tuple(logits.shape)}, "
        f"received {received}. Name the layer that gives the output, or take the output itself "
        "as the features: features=lambda out: out, with in_features= and num_classes=."
    )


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
