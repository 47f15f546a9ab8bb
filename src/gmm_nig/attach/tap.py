"""The hooks that connect a model to its head. They are plain objects, so a model copies."""

import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..fitting import Pass
from ..head import GMMNIGHead
from ..prediction import ClassesLast, Prediction
from ..support.checks import check_features, describe, is_eager, plain
from ..support.internals import in_backward, is_learning, is_replica, version
from ..support.layout import match_labels
from ..support.trees import map_tensors, tensors
from .arguments import Keys
from .following import Follower, per_point, refusal
from .modes import mode_dependent
from .record import PerThread, Record, ThreadState
from .weights import WeightWatch

__all__ = ["Features", "Tap"]

Features = str | Callable[[Any], Tensor] | None

_PATIENCE = 32  # training passes with no labels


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
        self.watch, self.follower, self.recording = WeightWatch(), Follower(), True
        self._local, self._mode_dependent = PerThread(), mode_dependent(model)
        self._replicated, self._unlabelled = False, 0
        # For eval and train passes: whether the model overwrites the classifier's tensors.
        self._overwrites: list[bool | None] = [None, None]

    @property
    def thread(self) -> ThreadState:
        return self._local.state

    def before(self, model: nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
        """A hook on the whole model."""
        if in_backward():
            return None
        thread = self.thread
        if thread.change is not None:
            args, kwargs = map_tensors(thread.change, (args, kwargs))
        thread.call, thread.record, thread.runs = self.keys.bind(args, kwargs), None, 0
        if is_eager():
            thread.calls += 1
        return args, kwargs

    def at(self, module: Any, args: Any, kwargs: Any, output: Any) -> Tensor | None:
        """A hook on the classifier, or on the module that gives the features."""
        thread, logits, scores = self.thread, None, None
        if self.features is None:
            features, logits = per_point(module, args[0] if args else kwargs["input"], output)
            features, logits = plain(features), plain(logits)
        else:
            features = check_features(self._features(output), self.head.in_features)
        training, self._replicated = self.in_model and module.training, is_replica(module)
        if training and is_replica(module):
            raise RuntimeError(
                "Expected one copy of the head in training, received a replica made by "
                "nn.DataParallel, whose updates would be lost. Use DistributedDataParallel (with "
                "Hugging Face's Trainer, launch with torchrun), or one device."
            )
        if self.in_model and not thread.observing and (logits is not None or training):
            # Through the module, so that a replica uses the copy on its own device.
            head = getattr(module, "uncertainty", self.head)
            layout = None if head.training else self.keys.layout(features, thread.call)
            scores = head(features, logits, layout)
        if self.recording and not in_backward():
            self._record(module, features, logits, scores)
        if scores is None or logits is None or scores is logits:
            return None
        if isinstance(module, nn.Linear):
            scores = scores.movedim(1, -1).contiguous()
        if is_eager() and type(output) is not Tensor and scores.shape == output.shape:
            return output.clone().copy_(scores)  # a subclass keeps its metadata
        return scores.to(output.dtype)

    def after(self, model: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        """A hook on the whole model, which also runs if that raises."""
        if in_backward():
            return
        thread = self.thread
        if output is None and is_eager() and sys.exc_info()[0]:
            thread.record = None
        record, thread.call = thread.record, None
        if record is None:
            return
        # A list, since the caller may take the output's containers apart.
        record.output = tensors(output) if is_eager() else output
        if record.originals and is_eager() and self._overwrites[record.training] is None:
            copies = record.features, record.logits, record.scores
            self._overwrites[record.training] = any(map(_differ, record.originals, copies))
        if self.keys.labels is not None and record.learning:
            self.update(self.keys.find("labels", record.call))

    def latest(self) -> tuple[Record, Pass, Tensor | None]:
        """This thread's latest pass at the points of the model's output, and the head's scores."""
        record = self._checked_record()
        features, logits, scores = record.features, record.logits, record.scores
        if logits is not None and record.output is not None:
            features, logits, scores = self._follow(record, logits)
        elif logits is not None and self.follower.relation.matters:
            raise refusal(
                logits, "no output, which this model needs, since it crops or edits them"
            )
        if not self.in_model:
            features, logits = features.detach(), logits if logits is None else logits.detach()
        return record, Pass(features, logits, self.keys.layout(features, record.call)), scores

    def predict(self, observed: Pass) -> Prediction:
        """For this thread's latest pass, with the classes on the axis where the model has them."""
        out, record = self.head.predict(*observed), self.thread.record
        if record is not None and record.classes_last:
            return ClassesLast._make(out._replace(probs=out.probs.movedim(1, -1)))
        return out

    def update(self, labels: Tensor, groups: Tensor | None = None) -> None:
        """Add the latest pass to the statistics, once, if it was a training pass."""
        record, (features, logits, layout), _ = self.latest()
        if record.training and not record.updated:
            self.head.update(features, labels, groups, logits, layout)
            record.updated, self._unlabelled = True, 0
        else:
            match_labels(labels, features)

    def _record(
        self, module: nn.Module, features: Tensor, logits: Tensor | None, scores: Tensor | None
    ) -> None:
        thread, training = self.thread, self.in_model and module.training
        record = Record(
            features,
            logits,
            scores,
            thread.call,
            classes_last=isinstance(module, nn.Linear) and logits is not None and logits.ndim > 2,
            noisy=any([part.training for part in self._mode_dependent]),
            training=training,
            learning=training and is_learning(),
        )
        # Training may call a part of the model again and again; each is a pass of its own.
        if thread.call is None and (training or not is_eager()):
            thread.runs = 0
        thread.record, thread.runs = record, thread.runs + 1
        if not is_eager():
            return
        if logits is not None and thread.call and self._overwrites[training] is not False:
            record.originals = [features, logits, scores]
            record.features, record.logits = features.clone(), logits.clone()
            record.scores = scores if scores is None else scores.clone()
        elif logits is not None:
            record.version = version(logits)
        if module.training and torch.is_grad_enabled():
            self.watch.stamp = None  # a fused optimiser's writes are not counted
            if training and self._unlabelled >= _PATIENCE:
                raise RuntimeError(
                    f"Expected the head to get labels, but {_PATIENCE} training passes brought "
                    "none. Call uq.loss(labels) or uq.update(labels) after each forward pass, "
                    "or pass labels= to replace_classifier."
                )
            self._unlabelled += training

    def _checked_record(self) -> Record:
        thread = self.thread
        if self._replicated:
            raise RuntimeError(
                "Expected one forward pass, received one for each nn.DataParallel replica. "
                "Call uq.predict(...), which runs the model on one device."
            )
        if thread.record is None:
            raise RuntimeError(
                "Expected a finished forward pass through the classifier, but there was none in "
                "this thread. Call the model first, and check that the chosen module runs and "
                "that remove() was not called."
            )
        record, runs = thread.record, thread.runs
        if thread.call is None:
            thread.runs = 0
        if runs > 1:
            thread.record = None
            raise RuntimeError(
                "Expected the classifier to run once for each call of the model, but it ran "
                "several times, as in flip averaging or a sliding window. Wrap the part that "
                "makes one pass, and call it as model(...)."
            )
        return record

    def _follow(self, record: Record, logits: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        """Features, logits and scores, after all that the model did to them."""
        if record.version is not None and record.version != version(logits):
            self._overwrites[record.training] = True
            raise refusal(logits, "logits that were then overwritten; call the model again")
        given = logits if record.scores is None else record.scores
        relation, features, followed = self.follower(
            record.features, given, record.output, record.training
        )
        record.classes_last = record.classes_last and relation.axis != 1
        placed = self.keys.mask is not None or self.keys.coords is not None
        if self.in_model and (relation.changed or (relation.matters and placed)):
            raise refusal(logits, "edited ones, which only wrap can follow")
        if record.scores is None:
            return features, followed, None
        return features, relation.crop(logits, followed), followed

    def _features(self, output: Any) -> Tensor:
        where: Any = self.features
        if callable(where):
            features = where(output)
        elif isinstance(output, Mapping):
            features = output.get(where)
        else:
            features = getattr(output, where, None)
        if features is None:
            raise ValueError(
                f"Expected features under {where!r} of the output, received {describe(output)} "
                "without them. Pass features= a function of the output."
            )
        return features


def _differ(a: Tensor | None, b: Tensor | None) -> bool:
    return a is not None and b is not None and not torch.allclose(a, b, 0, 0, equal_nan=True)
