"""The object that `wrap` and `replace_classifier` return."""

import os
import threading
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..export import onnx
from ..fitting.reader import Change, Groups, Reader
from ..fitting.rehearsal import Disturb
from ..fitting.summary import Summary
from ..head import GMMNIGHead
from ..health import Health
from ..prediction import Prediction, confident
from ..report.evaluation import evaluate
from ..report.report import Report
from ..saving.migration import model_matches
from ..saving.options import format_of
from ..saving.state import CALIBRATED
from ..support.checks import describe
from ..support.collectives import Ranks
from ..support.files import replacing
from ..support.identity import Fingerprint, require_whole
from ..support.internals import forward_hooks
from ..support.layout import Pass
from ..support.trees import map_tensors, parts_of
from .finding import wrappers
from .hooks import hook, unhook
from .modes import evaluating
from .module import WithUncertainty
from .tap import Tap

Step = Callable[[nn.Module, Any], Tensor | None]
FILE_FORMAT = 2  # of what `save` writes around the states, which have formats of their own
_KEYS = "coords", "mask", "scans", "labels"
_MOVING = threading.Lock()


class Handle:
    """Fits, trains and queries the head that is attached to a model.

    Attributes:
        model: The user's model, outside any parallel wrapper.
        tools: The latest guarantees and meter that were fitted for it, by their classes' names.
    """

    def __init__(self, model: nn.Module, tap: Tap, watched: nn.Module | None = None) -> None:
        self.model, self.tap, self._watched = model, tap, watched
        self.tools: dict[str, Any] = {}
        self._attach()

    @property
    def head(self) -> GMMNIGHead:
        return self.tap.head

    def fit(
        self,
        loader: Iterable[Any],
        calibration: Iterable[Any] | None = None,
        step: Step | None = None,
        max_batches: int | None = None,
        *,
        groups: Groups | None = None,
        disturb: Disturb | None = None,
        class_names: Sequence[str] | None = None,
        progress: bool = True,
    ) -> Summary:
        """Fit and calibrate the head in one pass, and rehearse 32 disturbed scans.

        The model, the data and the global random state stay as they are.

        Args:
            loader: (inputs, labels) batches, or bare inputs, best from several places that the
                model never trained on.
            calibration: Such scans, if `loader` is the training set.
            step: For other batches: `step(model, batch)` calls the model, and returns the labels
                or None.
            max_batches: The most batches to read from each loader.
            groups: `groups(batch)` names the place of the batch, of each scan or of each point,
                by numbers or by strings. "scan" makes each scan a place. By default places are
                told from the features.
            disturb: `disturb(batch)` returns a copy of a batch under a shift that you expect. It
                takes half of the rehearsal.
            class_names: For the summary, the report and the tools.
            progress: Show a progress bar.

        Returns:
            A printable verdict, and the comparison behind it.
        """
        options, held_out = (step, groups, max_batches), None
        if calibration is not None:
            held_out = self._reader(calibration, *options, "calibrate" if progress else None, True)
        reader = self._reader(loader, *options, "fit" if progress else None, True)
        self.head._fit(reader, held_out, disturb, class_names)
        return self._fitted(reader.ranks)

    def calibrate(
        self,
        loader: Iterable[Any],
        step: Step | None = None,
        max_batches: int | None = None,
        *,
        groups: Groups | None = None,
        disturb: Disturb | None = None,
        class_names: Sequence[str] | None = None,
        progress: bool = True,
    ) -> Summary:
        """Refit the readout alone, on scans that neither model nor head trained on. See `fit`."""
        if not self.tap.in_model:
            self.check()
        reader = self._reader(
            loader, step, groups, max_batches, "calibrate" if progress else None, True
        )
        self.head._calibrate(reader, disturb, class_names)
        return self._fitted(reader.ranks)

    def evaluate(
        self,
        loader: Iterable[Any],
        step: Step | None = None,
        max_batches: int | None = None,
        *,
        class_names: Sequence[str] | None = None,
        names: Iterable[str] | Callable[[Any], Any] | None = None,
        groups: Groups | None = None,
        false_alarms: float = 0.05,
        progress: bool = True,
    ) -> Report:
        """Score the head beside the softmax and a temperature, in one pass and constant memory.

        The batches and the other arguments are those of `fit`. Images are scored at the size of
        their labels. With several ranks all must call it, and each gets the report on all scans.

        Args:
            names: The scans' names in the loader's order, or a function that gives a batch's.
            false_alarms: See `health`.

        Returns:
            A printable report, with `expected_accuracy` and `save(path)`, labels or not.
        """
        self.check()
        reader = self._reader(loader, step, groups, max_batches, "evaluate" if progress else None)
        return evaluate(self.head, reader, self.tap.seen, class_names, names, false_alarms)

    def predict(self, *args: Any, **kwargs: Any) -> Prediction:
        """Call the model, in eval mode and without gradients, and return its uncertainty."""
        return self.tap.predict(self._observe(*args, **kwargs))

    def last(self) -> Prediction:
        """The prediction for this thread's latest forward pass of the model."""
        return self.tap.predict(self._observe())

    def health(self, false_alarms: float = 0.05) -> Health:
        """How each scan of this thread's latest forward pass is doing. It needs no labels.

        Args:
            false_alarms: The share of clean scans, from new places like those of the fit, on which
                the alarm may ring.
        """
        record = self.tap.thread.record
        if record is None or record.answer is None or record.answer[2] != self.head._revision:
            self.last()
        out, layout, _ = self.tap.thread.record.answer  # type: ignore[union-attr]
        return self.head._health(out, layout, false_alarms)

    def loss(
        self, labels: Tensor, *, weight: Tensor | None = None, groups: Tensor | None = None
    ) -> Tensor:
        """The head's objective for the latest forward pass. A training pass also updates the head.

        Args:
            labels: One for each point. On an image they may be larger than the classifier's grid.
            weight: Class weights, (C,).
            groups: The scan of each point.
        """
        self._require_in_model("loss")
        record, observed, scores = self.tap.latest()
        scores = self.head._forward(observed) if scores is None else scores
        if record.training and torch.is_grad_enabled() and not scores.requires_grad:
            raise RuntimeError(
                "Expected a forward pass with gradients, received one without. Leave no_grad, or "
                "pass use_reentrant=False to the checkpoint that covers the classifier."
            )
        loss = self.head._objective(observed, scores, labels, weight)
        if record.learning:
            self.tap.update(labels, groups)
        return loss

    def update(self, labels: Tensor, groups: Tensor | None = None) -> None:
        """Add the latest training pass to the statistics, once; before or after `backward`."""
        self._require_in_model("update")
        self.tap.update(labels, groups)

    def as_module(self) -> WithUncertainty:
        """The model and its uncertainty as one module in eval mode, for export."""
        self.check()
        return WithUncertainty(self.model, self.tap, self).eval()

    def export_onnx(
        self,
        path: str | os.PathLike[str],
        example: Any,
        outputs: Sequence[str] | None = None,
        *,
        threshold: float | None = None,
        dynamic: Sequence[int] | None = None,
        false_alarms: float = 0.05,
    ) -> dict[str, tuple[int | str, ...]]:
        """Write the model and its head as one ONNX file, once it agrees with `predict`.

        It is compared in onnxruntime, on the example and at other sizes along each dynamic axis.

        Args:
            example: The model's argument, or a tuple of them. Each tensor becomes an input, named
                after its parameter or key. All else is fixed in the graph.
            outputs: Fields of a `Prediction`, which are the default; "accept"; and for each scan,
                "expected_accuracy", "coverage" and "alarm". Only what they need is computed.
            threshold: The lowest confidence that "accept" holds. By default it is that of the
                `Abstention` that was fitted for this handle.
            dynamic: The axes whose size may change. By default each that the model can double.
            false_alarms: See `health`.

        Returns:
            Each input's shape, with a name for each dynamic axis.
        """
        guard = self.tools.get("Abstention")
        if threshold is None and guard is not None and "accept" in (outputs or ["accept"]):
            threshold = guard.threshold
        names = onnx.output_names(outputs, threshold)

        def read(observed: Pass) -> list[Tensor]:
            fields = (out := self.tap.predict(observed))._asdict()
            if "accept" in names:
                fields["accept"] = confident(out, threshold or 0)
            if set(names) & set(onnx.OF_SCANS):
                health = self.head._health(out, observed.layout, false_alarms)
                fields = health._asdict() | fields
            return [fields[name] for name in names]

        self.tap.fingerprint.forget()
        self.check()
        graph = WithUncertainty(wrappers(self.model)[-1], self.tap, self, read)
        arguments = onnx.Example(example, self.tap.keys.names, self.tap.keys.scans)
        with evaluating(self.model):
            return onnx.write(
                Path(path),
                graph,
                lambda *args: read(self._observe(*args)),
                arguments,
                names,
                dynamic,
            )

    def state_dict(self) -> dict[str, Any]:
        """A copy of everything fitted. After `replace_classifier` the model's state has it too."""
        state = {key: value.clone() for key, value in self.head.state_dict().items()}
        fingerprint: Any = self.tap.fingerprint
        if fingerprint.checksums is not None:
            state["model_checksums"] = fingerprint.checksums.clone()
        elif fingerprint.earlier is not None:
            state["model_probe"] = fingerprint.earlier.args[0]
        return state | self.tap.follower.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take what `state_dict` returned, of this or an earlier version."""
        if format_of(state) is None:
            raise ValueError(
                f"Expected what uq.state_dict() returned, received keys {list(state)[:3]}…. "
                "Load a model's state with model.load_state_dict."
            )
        self.head.load_state_dict({k: v for k, v in state.items() if not k.startswith("model_")})
        self.tap.follower.load(state.get("model_relation"), state.get("model_gathers"))
        self._hold_to(fingerprint_in(state))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one file for `gmm_nig.load`: options, state and `tools`, but not the model."""
        self.check()
        head, tap, tools, whole = self.head, self.tap, {}, wrappers(self.model)[-1]
        watching = (
            n for n, m in whole.named_modules() if m is self._watched or tap.at in forward_hooks(m)
        )
        if (name := next(watching, None)) is None:
            raise RuntimeError(
                "Expected a handle that watches its model. Save it before remove()."
            )
        for kind, tool in self.tools.items():
            try:
                tools[kind] = tool.state_dict()
            except RuntimeError:
                warnings.warn(f"The {kind} is not saved: its model or head changed.", stacklevel=2)
        (fingerprint := Fingerprint()).matches(self.model, head)
        keys = {key: getattr(tap.keys, key) for key in _KEYS} | {"features": tap.features}
        options = {"components": head.mixture.components, "ignore_index": head.ignore_index}
        saved = {
            "gmm_nig_format": FILE_FORMAT,
            "in_model": tap.in_model,
            "classifier": name,
            "sizes": [head.in_features, head.linear.outputs],
            "options": options | {"sync": head.sync},
            "hosted": head.hosted,
            "config": asdict(head.config),
            "class_names": head.class_names,
            "keys": {key: value for key, value in keys.items() if isinstance(value, str)},
            "functions": [key for key, value in keys.items() if callable(value)],
            "model_checksums": fingerprint.checksums,
            "state": self.state_dict(),
            "tools": tools,
        }
        with replacing(Path(path)) as file:
            torch.save(map_tensors(Tensor.cpu, saved), file)

    def remove(self) -> None:
        """Stop watching the model. A head that replaced its classifier goes on classifying."""
        self.tap.recording, self.tap.thread.record, self._watched = False, None, None
        self._detach()

    def check(self) -> None:
        """Raise unless the head is fitted, and for the model's weights as they are now."""
        self.head.check()
        if self.tap.in_model and self.tap.revision != self.head._revision:
            self.tap.fingerprint = Fingerprint()
        elif not self.tap.fingerprint.matches(self.model, self.head):
            raise RuntimeError(
                "Expected the model that the head was fitted for, but its parameters or buffers "
                "differ, so the head no longer holds. Fit it again, or load the weights of that "
                "time. A forward pass in train mode changes a batch norm too."
            )

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_detach"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._attach()

    def _attach(self) -> None:
        """The hooks of `wrap` last as long as the handle does."""
        watched = self._watched
        hooks = [] if watched is None else hook(wrappers(self.model)[-1], watched, self.tap)
        self._detach = weakref.finalize(self, unhook, hooks)

    def _observe(self, *args: Any, **kwargs: Any) -> Pass:
        """The pass for a call of the model; with no arguments, its latest."""
        self.check()
        if args or kwargs:
            with self._observing():
                self.model(*args, **kwargs)
        record, observed, _ = self.tap.latest()
        if record.noisy:
            raise RuntimeError(
                f"Expected a forward pass in eval mode, received one with {record.noisy} in train "
                "mode. Call model.eval() first, or uq.predict(...), which does."
            )
        return self._with_head(observed)

    def _reader(
        self,
        loader: Iterable[Any],
        step: Step | None = None,
        groups: Groups | None = None,
        max_batches: int | None = None,
        title: str | None = None,
        fitting: bool = False,
    ) -> Reader:
        """The batches of a loader, run through the model as `fit` runs them."""

        def run(batch: Any, change: Change | None) -> tuple[Pass, Any, None]:
            with self._observing(change):
                labels = (step or self._step)(self.model, batch)
            return self._with_head(self.tap.latest(fitting)[1]), labels, None

        require_whole(self.model)
        head = self.head
        device = next(self.model.parameters(), head.options).device
        parts = head._logits, head.num_classes, head.ignore_index, Ranks.of(head.sync, device)
        return Reader(
            loader, run, *parts, groups, has_model=True, max_batches=max_batches, title=title
        )

    def _fitted(self, ranks: Ranks) -> Summary:
        self._hold_to(Fingerprint())
        self.check()
        self.tap.fingerprint.accept_first(ranks)
        assert self.head.summary is not None
        return self.head.summary

    def _hold_to(self, fingerprint: Fingerprint) -> None:
        calibrated = self.head.status.updates == CALIBRATED
        self.tap.fingerprint = fingerprint
        self.tap.revision = self.head._revision if calibrated else None

    def _step(self, model: nn.Module, batch: Any) -> Tensor | None:
        """For (inputs, labels), for bare inputs, and for a batch that holds its own labels."""
        inputs, labels = batch, None
        if isinstance(batch, tuple | list):
            if len(batch) not in (1, 2):
                raise ValueError(
                    f"Expected each batch as (inputs, labels), received {describe(batch)}. Pass "
                    "step=, a function of (model, batch) that calls the model and returns the "
                    "labels."
                )
            inputs, labels = (*batch, None)[:2]
        if (parameter := next(model.parameters(), None)) is not None:
            inputs = map_tensors(lambda tensor: tensor.to(parameter.device), inputs)
        if labels is None and not isinstance(inputs, Tensor):
            own, key = parts_of(inputs), self.tap.keys.labels
            labels = own.get(key) if isinstance(key, str) else own.get("segment", own.get("y"))
        try:
            model(inputs)
        except (TypeError, RuntimeError, ValueError, LookupError, AttributeError) as error:
            thread = self.tap.thread
            if thread.runs or thread.change or isinstance(error, torch.cuda.OutOfMemoryError):
                raise
            raise ValueError(
                f"Expected a loader of (inputs, labels) batches, but the model failed on "
                f"{describe(inputs)}: {error}\nPut one batch in a list, and a data set in a "
                "DataLoader. For other batches pass step=, a function of (model, batch) that "
                "calls the model and returns the labels."
            ) from error
        return labels

    def _require_in_model(self, call: str) -> None:
        if not self.tap.in_model:
            raise RuntimeError(
                f"Expected a handle from replace_classifier for {call}(), received one from wrap, "
                "which leaves the model as it is. Use fit(loader)."
            )

    def _with_head(self, observed: Pass) -> Pass:
        """A wrapping head is no part of the model, so `model.to(device)` does not move it."""
        if self.head.device != observed.features.device:
            with _MOVING, torch.inference_mode(False):
                self.head.to(observed.features.device)
        return observed

    @contextmanager
    def _observing(self, change: Change | None = None) -> Iterator[None]:
        """For one call of the model, in eval mode and with no gradients."""
        thread = self.tap.thread
        thread.record, thread.runs, thread.calls = None, 0, 0
        try:
            thread.observing, thread.change = True, change
            with evaluating(self.model), torch.no_grad():
                yield
        finally:
            thread.observing, thread.change, thread.call = False, None, None
        thread.runs = max(thread.runs, thread.calls)


def fingerprint_in(saved: Mapping[str, Any]) -> Fingerprint:
    """That of the model in a handle's state or file, of any format."""
    if (probe := saved.get("model_probe", saved.get("probe"))) is not None:
        return Fingerprint(earlier=partial(model_matches, probe))
    return Fingerprint(map_tensors(Tensor.cpu, saved.get("model_checksums")))
