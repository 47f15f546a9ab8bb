"""The hooks that connect a model to its head, and what a forward pass leaves behind."""

import sys
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..head import GMMNIGHead
from ..prediction import Prediction, laid_out, with_origin
from ..support.checks import check_features, describe, is_eager, plain
from ..support.identity import Fingerprint
from ..support.internals import in_backward, is_learning, is_replica, version
from ..support.layout import Layout, Pass, match_labels
from ..support.trees import map_tensors, tensors
from .arguments import Call, Keys
from .finding import per_point
from .following import SQUEEZED, Follower, refusal, scores_among, to_logits, two_classes
from .modes import mode_dependent

Features = str | Callable[[Any], Tensor] | None


@dataclass
class Record:
    """One run of the classifier, with channels on axis 1.

    Attributes:
        logits: The classifier's own, if there is one.
        scores: What the head gave in their place, if it is a part of the model.
        call: The whole model's arguments; None if only a part of it was called.
        classes_last: Whether the classifier has the classes on the last of several axes.
        noisy: The name of a layer that was in train mode, where that changes its output.
        training: Whether it is a training pass of a head that is a part of the model.
        learning: Whether a backward pass can follow, so that `loss` should update the head.
        originals: If the three tensors are copies, those that the model went on with.
        version: The count of writes to the logits so far.
        output: The whole model's, once it has returned.
        answer: The head's prediction, once it has been asked for, and the head's revision then.
    """

    features: Tensor
    logits: Tensor | None
    scores: Tensor | None
    call: Call | None
    classes_last: bool
    noisy: str
    training: bool
    learning: bool
    originals: list[Tensor | None] | None = None
    version: int | None = None
    output: Any = None
    updated: bool = False
    answer: Any = None


class ThreadState:
    """One thread's latest pass, and the call that is under way.

    Attributes:
        runs: How often the classifier ran for that pass.
        calls: How often the model was called while the handle was observing.
        observing: Whether the handle itself calls the model, which then needs no head.
        change: What rehearsal does to each tensor among the model's arguments.
    """

    def __init__(self) -> None:
        self.record: Record | None = None
        self.call: Call | None = None
        self.change: Callable[[Tensor], Tensor] | None = None
        self.runs, self.calls, self.observing = 0, 0, False


class _PerThread(threading.local):
    """Compiled code can read a thread-local attribute but not set one, hence the inner object."""

    __slots__ = ()  # without which the compiler of torch 2.4 cannot read it

    def __init__(self) -> None:
        self.state = ThreadState()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _PerThread, ()


class Tap:
    """Owns the head, and records each forward pass for it.

    Attributes:
        in_model: Whether the head is a part of the model, and gives its logits.
        features: Where the features are in the tapped module's output, if it is no classifier.
        fingerprint: Of the model that the head was fitted for.
        revision: The head's at that time. Training moves a head in the model along with it.
    """

    def __init__(
        self, head: GMMNIGHead, model: nn.Module, keys: Keys, features: Features, in_model: bool
    ) -> None:
        self.head, self.keys, self.features, self.in_model = head, keys, features, in_model
        self.fingerprint, self.follower, self.recording = Fingerprint(), Follower(), True
        self._local, self._mode_dependent = _PerThread(), mode_dependent(model)
        self.revision: int | None = None
        self._replicated = False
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
        thread, logits, scores, last = self.thread, None, None, False
        if self.features is None:
            features, logits, last = per_point(
                module, args[0] if args else next(iter(kwargs.values())), output
            )
            features, logits = plain(features), plain(logits)
        else:
            features = self._features(output)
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
            layout = Layout.of(features) if head.training else self._layout(features, thread.call)
            scores = head._forward(Pass(features, self._given(logits), layout))
            if logits is not None and logits.shape[1] == 1 and scores.shape[1] == 2:
                scores = scores[:, 1:] - scores[:, :1]
        if self.recording and not in_backward():
            self._record(module, features, logits, scores, last)
        if scores is None or logits is None or scores is logits:
            return None
        if last:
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
        record.output = [plain(t) for t in tensors(output)] if is_eager() else output
        if record.originals and is_eager() and self._overwrites[record.training] is None:
            copies = record.features, record.logits, record.scores
            self._overwrites[record.training] = any(map(_differ, record.originals, copies))
        # The head's logits in place of an embedding would spoil the model's output unseen.
        scores = None if record.logits is None or record.training else record.scores
        if is_eager() and scores is not None and not any(scores_among(scores, record.output)):
            self.follower(record.features, scores, record.output, False)
        if self.keys.labels is not None and record.learning:
            self.update(self.keys.find("labels", record.call))

    def latest(self, fitting: bool = False) -> tuple[Record, Pass, Tensor | None]:
        """This thread's latest pass at the points of the model's output, and the head's scores."""
        record = self._checked_record()
        features, logits, scores = record.features, record.logits, record.scores
        if logits is not None and record.output is not None:
            features, logits, scores = self._follow(record, logits)
        elif logits is not None and self.follower.relation.needs_output():
            raise refusal(
                logits, "no output, which this model needs, since it crops or edits them"
            )
        if not self.in_model:
            features, logits = features.detach(), logits if logits is None else logits.detach()
        layout = self._layout(features, record.call, fitting or record.training)
        return (
            record,
            Pass(features, self._given(logits), layout),
            scores if scores is None else two_classes(scores),
        )

    def predict(self, observed: Pass) -> Prediction:
        """For this thread's latest pass, laid out as the model's output is."""
        with torch.no_grad():
            out, record = self.head._predict(observed), self.thread.record
        assert record is not None
        if is_eager():
            record.answer, origin = (out, observed.layout, self.head._revision), out._origin
            resized = self.follower.relation.kind == "resized" and record.output is not None
            if resized and origin and origin.scores is not None:
                scores = self.follower.relation.scores(tensors(record.output)).detach()
                if scores.shape[1] == out.probs.shape[1]:
                    with_origin(out, origin._replace(scores=scores))
        return laid_out(out, *self.output_layout(observed))

    def output_layout(self, observed: Pass) -> tuple[tuple[int, ...], bool]:
        """For the latest pass: the shape of the model's labels, and if its classes are last."""
        record, relation = self.thread.record, self.follower.relation
        assert record is not None
        pointwise = relation.kind in ("same", "edited") and relation.axis != SQUEEZED
        if pointwise and record.logits is not None and record.output is not None:
            scores = relation.scores(tensors(record.output))
            if scores.ndim == record.logits.ndim or not observed.layout.has_windows():
                return scores.shape[:1] + scores.shape[2:], relation.axis == -1
        return observed.layout.shape, record.classes_last

    def seen(self) -> tuple[list[Tensor], Any, Any]:
        """Of this thread's latest pass: the model's arguments, the mask as given, the output."""
        record = self.thread.record
        call = None if record is None else record.call
        return tensors(call), self.keys.find("mask", call), self.predict

    def update(self, labels: Tensor, groups: Tensor | None = None) -> None:
        """Add the latest pass to the statistics, once, if it was a training pass."""
        record, observed, _ = self.latest()
        if record.training and not record.updated:
            self.head._update(observed, labels, groups)
            record.updated = True
        else:
            match_labels(labels, observed.features)

    def _layout(self, features: Tensor, call: Call | None, fitting: bool = False) -> Layout:
        """A head that was calibrated without positions does not get those that nobody named."""
        return self.keys.layout(features, call, fitting or self.head.status.coords != 0)

    def _given(self, logits: Tensor | None) -> Tensor | None:
        return two_classes(logits) if logits is not None and self.head.hosted else None

    def _record(
        self,
        module: nn.Module,
        features: Tensor,
        logits: Tensor | None,
        scores: Tensor | None,
        last: bool,
    ) -> None:
        thread, training = self.thread, self.in_model and module.training
        noisy = [name for name, part in self._mode_dependent if part.training]
        learning, first = training and is_learning(), noisy[0] if noisy else ""
        record = Record(features, logits, scores, thread.call, last, first, training, learning)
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
            self.fingerprint.forget()  # a fused optimiser's writes are not counted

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
                "makes one pass, call it as model(...), and join the passes with gmm_nig.Fusion."
            )
        return record

    def _follow(self, record: Record, logits: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        """Features, logits and scores, after all that the model did to them."""
        if record.version is not None and record.version != version(logits):
            self._overwrites[record.training] = True
            raise refusal(logits, "logits that were then overwritten; call the model again")
        features, scores, outputs, holds = (
            record.features,
            record.scores,
            tensors(record.output),
            None,
        )
        if is_eager():
            given = logits if scores is None else scores
            holds = self.follower(features, given, outputs, record.training)
        if (relation := self.follower.relation).needs_output():
            placed = self.keys.mask is not None or self.keys.coords is not None
            if self.in_model and (relation.kind == "edited" or placed):
                raise refusal(logits, "edited ones, which only wrap can follow")
            shown = relation.scores(outputs)
            if relation.kind == "edited":
                edited = to_logits(shown).to(logits.device).movedim(1, -1)
                logits = edited.reshape(logits.movedim(1, -1).shape).movedim(-1, 1)
            features, logits = relation.crop(features, shown), relation.crop(logits, shown)
            scores = scores if scores is None else relation.crop(scores, shown)
        if holds is not None and not record.training:
            logits = logits.where(holds, torch.nan)  # which makes the points invalid
        return features, logits, scores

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
        last = self.head._is_last(features)
        return check_features(features.movedim(-1, 1) if last else features, self.head.in_features)


def _differ(a: Tensor | None, b: Tensor | None) -> bool:
    return a is not None and b is not None and not torch.allclose(a, b, 0, 0, equal_nan=True)
