"""Forward hooks that see the features. They are plain objects, so a model copies and pickles."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..head import in_backward, to_logits
from ..points import strata
from ..sample import describe
from .alignment import match_labels, per_point, shrink_labels
from .estimator import Estimator
from .finding import Layer

__all__ = ["AutoUpdate", "ClassifierTap", "FeatureTap", "Pass", "ReplacingTap", "Tap"]

_PATIENCE = 32


@dataclass
class Pass:
    """What one forward pass left behind, with channels on axis 1."""

    features: Tensor
    host_logits: Tensor | None
    scores: tuple[Tensor, Tensor] | None = None
    training: bool = False
    repeated: bool = False  # the hook had already run since the record was cleared
    replica: bool = False
    absorbed: bool = False


class Tap:
    """Records the latest forward pass, and feeds it to the head when labels arrive.

    Attributes:
        observing: While a fit reads features, the head is left out of the forward pass.
    """

    def __init__(self, estimator: Estimator) -> None:
        self.estimator = estimator
        self.latest: Pass | None = None
        self.recording, self.observing, self.idle = True, False, 0

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "latest": None, "idle": 0}

    def record(
        self,
        module: nn.Module,
        features: Tensor,
        host_logits: Tensor | None,
        scores: tuple[Tensor, Tensor] | None = None,
    ) -> None:
        eager = not torch.compiler.is_compiling()
        replica = getattr(module, "_is_replica", False)
        training = self.estimator.in_model and module.training
        if training and replica:
            raise RuntimeError(
                "Expected one copy of the head in training, received a replica made by "
                "nn.DataParallel, whose updates would be lost. Use DistributedDataParallel, or "
                "DataParallel(model, device_ids=[0])."
            )
        if not self.recording or (eager and in_backward()):
            return
        if eager and training and torch.is_grad_enabled():
            if self.idle >= _PATIENCE:
                raise RuntimeError(
                    f"Expected the head to get labels, but {self.idle} training passes brought "
                    "none. Call uq.loss(labels) or uq.update(labels) after each forward pass, "
                    "or pass labels= to replace_classifier."
                )
            self.idle += 1
        if not self.estimator.in_model:
            features = features.detach()
            host_logits = None if host_logits is None else host_logits.detach()
        repeated = self.latest is not None
        self.latest = Pass(features, host_logits, scores, training, repeated, replica)

    def last(self) -> Pass:
        if self.latest is None:
            raise RuntimeError(
                "Expected a forward pass through the classifier, but none was seen. Call the "
                "model first, and check that the chosen module runs and remove() was not called."
            )
        if self.latest.replica:
            raise RuntimeError(
                "Expected one forward pass, received one for each nn.DataParallel replica. "
                "Call uq.predict(...), which runs the model on one device."
            )
        return self.latest

    def update(self, labels: Tensor, groups: Tensor | None = None) -> Tensor:
        """Add the latest pass to the statistics, once, if it was a training pass.

        Returns the labels at the features' resolution, with C for the points passed over.
        """
        seen, head = self.last(), self.estimator.head
        labels = shrink_labels(match_labels(labels, seen.features), seen.features)
        labels, groups = head.check_batch(seen.features, labels, groups, wait=False)
        stratum = strata(seen.features, labels, head.num_classes, head.ignore_index)
        if seen.training and not seen.absorbed:
            head.absorb(seen.features, stratum, groups)
            seen.absorbed, self.idle = True, 0
        return stratum.view_as(labels)


class ClassifierTap(Tap):
    """Reads a classifier's input and output, and changes neither."""

    def __call__(self, layer: Layer, args: Any, kwargs: Any, output: Tensor) -> Tensor | None:
        self.record(layer, *per_point(layer, args[0] if args else kwargs["input"], output))
        return None


class ReplacingTap(ClassifierTap):
    """Puts the head's logits in place of the classifier's, in the same layout and dtype."""

    def __call__(self, layer: Layer, args: Any, kwargs: Any, output: Tensor) -> Tensor | None:
        if self.observing:
            return super().__call__(layer, args, kwargs, output)
        features, host_logits = per_point(layer, args[0] if args else kwargs["input"], output)
        # Through the layer, so that a replica uses the copy on its own device.
        estimator: Any = layer.uncertainty
        scores = None
        if layer.training or (torch.is_grad_enabled() and features.requires_grad):
            head = estimator.head
            scores = head.scores(features, host_logits if head.hosted else None)
            logits = scores[1]
            if not layer.training and estimator.softens(features):
                out = estimator.pointwise(features, host_logits)
                temperature = estimator.drift.temperature(out, head.calibration)
                logits = logits / temperature.view(-1, *[1] * (logits.ndim - 1))
        else:
            logits = to_logits(estimator(features, host_logits).probs)
        self.record(layer, features, host_logits, scores)
        if isinstance(layer, nn.Linear):
            logits = logits.movedim(1, -1).contiguous()
        return logits.to(output.dtype)


class FeatureTap(Tap):
    """Reads features from the output of a model that has no classifier."""

    def __init__(self, estimator: Estimator, where: str | Callable[[Any], Tensor]):
        super().__init__(estimator)
        self.where = where

    def __call__(self, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        features: Tensor | None
        if callable(self.where):
            features = self.where(output)
        elif isinstance(output, Mapping):
            features = output.get(self.where)
        else:
            features = getattr(output, self.where, None)
        if features is None:
            raise ValueError(
                f"Expected features under {self.where!r} of the output, received "
                f"{describe(output)} without them. Pass features= a function of the output."
            )
        head = self.estimator.head
        head.check_features(features)
        # Scored here, so that DistributedDataParallel finds the head's parameters in use.
        scores = head.scores(features) if self.estimator.in_model and module.training else None
        self.record(module, features, None, scores)


class AutoUpdate:
    """A hook on the whole model, which finds the labels among its arguments."""

    def __init__(self, tap: Tap, labels: str | Callable[..., Tensor]) -> None:
        self.tap, self.labels = tap, labels

    def __call__(self, model: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        if not (model.training and self.tap.recording):
            return
        if callable(self.labels):
            self.tap.update(self.labels(*args, **kwargs))
            return
        sources = [s for s in (kwargs, *args, *kwargs.values()) if isinstance(s, Mapping)]
        found = [source[self.labels] for source in sources if self.labels in source]
        if not found:
            raise ValueError(
                f"Expected labels under {self.labels!r} in the model's arguments, received keys "
                f"{[key for source in sources for key in source]}. Pass labels= the right key, "
                "or a function of the model's arguments."
            )
        self.tap.update(found[0])
