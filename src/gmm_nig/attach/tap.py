"""The hooks that connect a model to its head. They are plain objects, so a model copies."""

import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..fitting import Pass
from ..head import GMMNIGHead
from ..support.checks import check_features, describe, plain
from ..support.internals import in_backward, is_learning, is_replica, version
from ..support.trees import map_tensors, tensors
from .arguments import Call, Keys
from .following import Relation, per_point, relate
from .weights import WeightWatch

__all__ = ["Features", "Record", "Tap"]

Features = str | Callable[[Any], Tensor] | None

_PATIENCE = 32  # training passes with no labels
_MOODY = "Dropout", "DropPath", "BatchNorm", "InstanceNorm", "RReLU", "Attention"


@dataclass
class Record:
    """What one forward pass left behind, with channels on axis 1.

    Attributes:
        logits: The classifier's own, if there is one.
        scores: What the head gave in their place, if it is a part of the model.
        classes_last: Whether the classifier has its classes on the last of several axes.
        versions: Of the features and of what the model went on with, to notice writes in place.
        output: The whole model's, once it has returned.
        runs: How often the classifier ran in this call of the model.
        noisy: Whether dropout or the like was on.
        learning: Whether the pass should update the head. It does so once.
    """

    features: Tensor
    logits: Tensor | None
    scores: Tensor | None
    call: Call | None
    classes_last: bool
    versions: list[int]
    runs: int
    noisy: bool
    training: bool
    learning: bool
    output: Any = None
    updated: bool = False


class _Thread(threading.local):
    """Each thread has its own latest pass, so that they can share a handle."""

    def __init__(self) -> None:
        self.record: Record | None = None
        self.call: Call | None = None
        self.change: Callable[[Tensor], Tensor] | None = None
        self.runs, self.observing, self.noisy = 0, False, False


class Tap:
    """Owns the head, and records each forward pass for it.

    Attributes:
        in_model: Whether the head is a part of the model, and gives its logits.
        features: Where the features are in the tapped module's output, if it is no classifier.
        watch: The model's weights as the head was fitted for them.
    """

    def __init__(
        self, head: GMMNIGHead, model: nn.Module, keys: Keys, features: Features, in_model: bool
    ) -> None:
        self.head, self.keys, self.features, self.in_model = head, keys, features, in_model
        self.recording, self.replicated, self.idle = True, False, 0
        self.watch, self.relation = WeightWatch(), Relation()
        self._relations: dict[Any, Relation] = {}
        names = {module: type(module).__name__ for module in model.modules()}
        self._moody = [m for m, name in names.items() if any(word in name for word in _MOODY)]
        # A module of the user's own may call dropout as a function.
        if any(not type(module).__module__.startswith("torch.nn") for module in names):
            self._moody.append(model)
        self.thread, self.lock = _Thread(), threading.Lock()
        self.users, self.modes = 0, list[tuple[nn.Module, bool]]()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "thread": None, "lock": None, "idle": 0, "users": 0, "modes": []}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, thread=_Thread(), lock=threading.Lock())

    def before(self, model: nn.Module, args: Any, kwargs: Any) -> Call | None:
        """A hook on the whole model."""
        thread = self.thread
        if in_backward():
            return None
        if thread.change is not None:
            args, kwargs = map_tensors(thread.change, (args, kwargs))
        thread.call, thread.runs, thread.record = (args, kwargs), 0, None
        return args, kwargs

    def at(self, module: Any, args: Any, kwargs: Any, output: Any) -> Tensor | None:
        """A hook on the classifier, or on the module that gives the features."""
        thread, logits, scores = self.thread, None, None
        if self.features is None:
            features, logits = per_point(module, args[0] if args else kwargs["input"], output)
        else:
            features = check_features(self._features(output), self.head.in_features)
        training = self.in_model and module.training
        if self.replicated != is_replica(module):
            self.replicated = is_replica(module)
        if training and is_replica(module):
            raise RuntimeError(
                "Expected one copy of the head in training, received a replica made by "
                "nn.DataParallel, whose updates would be lost. Use DistributedDataParallel (with "
                "Hugging Face's Trainer, launch with torchrun), or one device."
            )
        if self.in_model and not thread.observing and (logits is not None or training):
            # Through the module, so that a replica uses the copy on its own device.
            head = getattr(module, "uncertainty", self.head)
            scores = head(
                features,
                logits,
                None if head.training else self.keys.layout(features, thread.call),
            )
        if self.recording and not in_backward():
            self._record(features, logits, scores, isinstance(module, nn.Linear), training)
        if (
            scores is None
            or logits is None
            or (training and scores.shape == logits.shape and self.head.hosted)
        ):
            return None
        scores = scores.movedim(1, -1).contiguous() if isinstance(module, nn.Linear) else scores
        return scores.to(output.dtype)

    def after(self, model: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        """A hook on the whole model, which also runs if that raises."""
        thread = self.thread
        if in_backward():
            return
        record, thread.call = thread.record, None
        if record is not None:
            record.output = output
            if self.keys.labels is not None and record.learning and output is not None:
                self.update(self.keys.find("labels", record.call))

    def latest(self) -> tuple[Record, Pass, Tensor | None]:
        """This thread's latest pass, at the points of the model's output; and the head's scores."""
        record = self.thread.record
        if self.replicated:
            raise RuntimeError(
                "Expected one forward pass, received one for each nn.DataParallel replica. "
                "Call uq.predict(...), which runs the model on one device."
            )
        if record is None:
            raise RuntimeError(
                "Expected a forward pass through the classifier, but there was none in this thread. "
                "Call the model first, and check that the chosen module runs and remove() was not called."
            )
        if record.runs > 1:
            raise RuntimeError(
                "Expected the classifier to run once for each call of the model, but it ran several "
                "times, as in flip averaging or a sliding window. Wrap the part that makes one pass."
            )
        features, logits, scores = record.features, record.logits, record.scores
        if logits is not None and record.output is not None:
            relation, outputs = self._relate(record, logits if scores is None else scores)
            if relation.axis is not None:
                record.classes_last &= relation.axis == -1
            if scores is not None:
                scores = relation.follow(features, scores, outputs)[1]
            features, logits = relation.follow(features, logits, outputs)
        if not self.in_model:
            features, logits = features.detach(), logits if logits is None else logits.detach()
        layout = self.keys.layout(features, record.call)
        return (
            record,
            Pass(plain(features), logits if logits is None else plain(logits), layout),
            scores,
        )

    def update(self, labels: Tensor, groups: Tensor | None = None) -> None:
        """Add the latest pass to the statistics, once, if it was a training pass."""
        record, (features, logits, layout), _ = self.latest()
        if record.training and not record.updated:
            self.head.update(features, labels, groups, logits, layout)
            record.updated, self.idle = True, 0

    def _record(
        self,
        features: Tensor,
        logits: Tensor | None,
        scores: Tensor | None,
        linear: bool,
        training: bool,
    ) -> None:
        thread, eager = self.thread, not torch.compiler.is_compiling()
        if eager and training and torch.is_grad_enabled():
            if self.idle >= _PATIENCE:
                raise RuntimeError(
                    f"Expected the head to get labels, but {self.idle} training passes brought "
                    "none. Call uq.loss(labels) or uq.update(labels) after each forward pass, "
                    "or pass labels= to replace_classifier."
                )
            self.idle += 1
        thread.runs = thread.runs + 1 if thread.call is not None or thread.observing else 1
        versions = [version(t) for t in (features, logits) if t is not None and eager]
        noisy = any(module.training for module in self._moody)
        last, learning = (
            linear and self.features is None and features.ndim > 2,
            training and is_learning(),
        )
        thread.record = Record(
            features,
            logits,
            scores,
            thread.call,
            last,
            versions,
            thread.runs,
            noisy,
            training,
            learning,
        )

    def _relate(self, record: Record, logits: Tensor) -> tuple[Relation, list[Tensor]]:
        """Checked once for each way in which the shapes of the logits and the output compare."""
        if torch.compiler.is_compiling():
            follows = self.relation.changed or self.relation.corner
            return self.relation, tensors(record.output) if follows else []
        outputs = [plain(output) for output in tensors(record.output)]
        assert record.logits is not None
        now = version(record.features), version(record.logits)
        moved, overwritten = (a != b for a, b in zip(record.versions or now, now, strict=True))
        sizes = (logits.shape[2:], *(o.shape[2:] for o in outputs))
        key = overwritten, *sizes, *(o.shape[:1] == logits.shape[:1] for o in outputs)
        relation = self._relations.get(key) or relate(plain(logits), outputs, overwritten)
        if moved:
            relation = "after overwriting its features"
        elif self.in_model and isinstance(relation, Relation) and relation.changed:
            relation = "other values, which a head inside the model cannot follow"
        if isinstance(relation, str):
            raise ValueError(
                f"Expected the model to return its classifier's logits, of shape "
                f"{tuple(logits.shape)}, but it returns {relation}. Name the layer that gives the "
                "output, or take the output itself as the features: features=lambda out: out, with "
                "in_features= and num_classes=."
            )
        # Logits that are the same everywhere would agree with any order of the points.
        if key not in self._relations and len(self._relations) < 256 and _varies(logits):
            self._relations[key] = relation
        self.relation = relation
        return relation, outputs

    def _features(self, output: Any) -> Tensor:
        where: Any = self.features
        if callable(where):
            features = where(output)
        else:
            features = (
                output.get(where) if isinstance(output, Mapping) else getattr(output, where, None)
            )
        if features is None:
            raise ValueError(
                f"Expected features under {where!r} of the output, received {describe(output)} "
                "without them. Pass features= a function of the output."
            )
        return features


def _varies(logits: Tensor) -> bool:
    first = logits.detach()[:, 0]
    return first.numel() > 1 and bool(first.nan_to_num().float().std() > 0)
