"""The object that `wrap` and `replace_classifier` return."""

import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from ..fitting import Pass, Reader, Summary
from ..fitting.reader import Change, Groups
from ..fitting.rehearsal import Disturb
from ..head import GMMNIGHead
from ..prediction import Prediction
from ..state.formats import format_of
from ..support.checks import describe
from ..support.collectives import Ranks
from ..support.trees import map_tensors
from .export import WithUncertainty, export_onnx
from .modes import evaluating
from .tap import Tap
from .weights import WeightWatch, require_whole

if TYPE_CHECKING:
    from ..report import Report

__all__ = ["Handle", "Step"]

Step = Callable[[nn.Module, Any], Tensor | None]

_MOVING = threading.Lock()


class Handle:
    """Fits, trains and queries the head that is attached to a model.

    Attributes:
        model: The user's model, outside any parallel wrapper.
        tools: The latest guarantees and meter that were fitted for it, by their classes' names.
    """

    def __init__(self, model: nn.Module, tap: Tap, hooks: Sequence[RemovableHandle] = ()) -> None:
        self.model, self.tap, self._hooks = model, tap, list(hooks)
        self.tools: dict[str, Any] = {}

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
            groups: `groups(batch)` names the place of the batch, of each scan or of each point.
                By default places are told from the features.
            disturb: `disturb(batch)` returns a copy of a batch under a shift that you expect. It
                takes half of the rehearsal.
            class_names: For the summary.
            progress: Show a progress bar.

        Returns:
            A printable verdict, and the comparison behind it.
        """
        options, held_out = (step, groups, max_batches), None
        if calibration is not None:
            held_out = self.reader(calibration, *options, "calibrate" if progress else None)
        reader = self.reader(loader, *options, "fit" if progress else None)
        self.head.fit(reader, calibration=held_out, disturb=disturb, class_names=class_names)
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
        reader = self.reader(loader, step, groups, max_batches, "calibrate" if progress else None)
        self.head.calibrate(reader, disturb=disturb, class_names=class_names)
        return self._fitted(reader.ranks)

    def evaluate(
        self,
        loader: Iterable[Any],
        step: Step | None = None,
        max_batches: int | None = None,
        *,
        class_names: Sequence[str] | None = None,
        progress: bool = True,
    ) -> "Report":
        """Score the head beside the softmax and a temperature, in one pass and constant memory.

        The batches and the arguments are those of `fit`. Images are scored at the size of their
        labels. With several ranks all must call it, and each gets the report on all their scans.

        Returns:
            A printable report, with `expected_accuracy` and `save(path)`, labels or not.
        """
        from ..report import evaluate  # torchmetrics is slow to import

        reader = self.reader(loader, step, None, max_batches, "evaluate" if progress else None)
        return evaluate(self, reader, class_names)

    def predict(self, *args: Any, **kwargs: Any) -> Prediction:
        """Call the model, in eval mode and without gradients, and return its uncertainty."""
        return self.tap.predict(self.observe(*args, **kwargs))

    def last(self) -> Prediction:
        """The prediction for this thread's latest forward pass of the model."""
        return self.tap.predict(self.observe())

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
        record, (features, logits, layout), scores = self.tap.latest()
        scores = self.head(features, logits, layout) if scores is None else scores
        if record.training and torch.is_grad_enabled() and not scores.requires_grad:
            raise RuntimeError(
                "Expected a forward pass with gradients, received one without. Leave no_grad, or "
                "pass use_reentrant=False to the checkpoint that covers the classifier."
            )
        loss = self.head.objective(features, scores, labels, weight, layout)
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
        return WithUncertainty(self.model, self.tap).eval()

    def export_onnx(
        self,
        path: str | os.PathLike[str],
        example: Any,
        outputs: Sequence[str] | None = None,
        *,
        threshold: float | None = None,
        dynamic: Sequence[int] | None = None,
    ) -> dict[str, tuple[int | str, ...]]:
        """Write the model and its head as one ONNX file, once it agrees with `predict`.

        It is compared in onnxruntime, on the example and at other sizes along each dynamic axis.

        Args:
            example: The model's argument, or a tuple of them. Each tensor becomes an input, named
                after its parameter or key. All else is fixed in the graph.
            outputs: Fields of a `Prediction`, and "accept". By default all that there are.
            threshold: The lowest confidence that "accept" holds. By default it is that of the
                `Abstention` that was fitted for this handle.
            dynamic: The axes whose size may change. By default each that the model can double.

        Returns:
            Each input's shape, with a name for each dynamic axis.
        """
        if (
            threshold is None
            and "Abstention" in self.tools
            and "accept" in (outputs or ["accept"])
        ):
            threshold = self.tools["Abstention"].threshold
        return export_onnx(self, Path(path), example, outputs, threshold, dynamic)

    def state_dict(self) -> dict[str, Any]:
        """A copy of everything fitted. After `replace_classifier` the model's state has it too."""
        state = {key: value.clone() for key, value in self.head.state_dict().items()}
        if self.tap.watch.probe is not None:
            state["model_probe"] = self.tap.watch.probe.clone()
        return state | self.tap.follower.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if format_of(state) is None:
            raise ValueError(
                f"Expected what uq.state_dict() returned, received keys {list(state)[:3]}…. "
                "Load a model's state with model.load_state_dict."
            )
        state = dict(state)
        probe, relation = state.pop("model_probe", None), state.pop("model_relation", None)
        self.head.load_state_dict(state)
        self.tap.follower.load(relation)
        self.tap.watch = self._watch(probe)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one file for `gmm_nig.load`: options, state and `tools`, but not the model."""
        from ..saving import save  # which builds on handles

        save(self, path)

    def remove(self) -> None:
        """Stop watching the model. A head that replaced its classifier goes on classifying."""
        self.tap.recording, self.tap.thread.record = False, None
        for hook in self._hooks:
            hook.remove()

    def check(self) -> None:
        """Raise unless the head is fitted, and for the model's weights as they are now."""
        self.head.check()
        watch = self.tap.watch
        # Training moves a head that is in the model along with it, and ends its calibration.
        if self.tap.in_model and watch.revision != self.head.status.revision:
            self.tap.watch = WeightWatch()
        else:
            watch.check(self.model, self.head)

    def observe(self, *args: Any, **kwargs: Any) -> Pass:
        """The arguments of `head.predict` for a call of the model; with none, for its latest."""
        self.check()
        if args or kwargs:
            with self._observing():
                self.model(*args, **kwargs)
        record, observed, _ = self.tap.latest()
        if record.noisy:
            raise RuntimeError(
                "Expected a forward pass in eval mode, received one with dropout or batch norm in "
                "train mode. Call model.eval() first, or uq.predict(...), which does."
            )
        return self._beside(observed)

    def reader(
        self,
        loader: Iterable[Any],
        step: Step | None = None,
        groups: Groups | None = None,
        max_batches: int | None = None,
        title: str | None = None,
    ) -> Reader:
        """The batches of a loader, run through the model as `fit` runs them."""

        def run(batch: Any, change: Change | None) -> tuple[Pass, Any, None]:
            with self._observing(change):
                labels = (step or self._step)(self.model, batch)
            return self._beside(self.tap.latest()[1]), labels, None

        require_whole(self.model)
        head = self.head
        device = next(self.model.parameters(), head.options).device
        parts = head.logits, head.num_classes, head.ignore_index, Ranks.of(head.sync, device)
        return Reader(
            loader, run, *parts, groups, has_model=True, max_batches=max_batches, title=title
        )

    def _fitted(self, ranks: Ranks) -> Summary:
        self.tap.watch = self._watch(None)
        self.check()
        self.tap.watch.accept_first(ranks)
        assert self.head.summary is not None
        return self.head.summary

    def _watch(self, probe: Tensor | None) -> WeightWatch:
        held = self.head.status.revision if self.head.status.calibrated else None
        return WeightWatch(probe if probe is None else probe.cpu(), held)

    def _step(self, model: nn.Module, batch: Any) -> Tensor | None:
        """For (inputs, labels), for bare inputs, and for a mapping that holds its own labels."""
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
        if labels is None and isinstance(inputs, Mapping):
            key = self.tap.keys.labels
            labels = inputs.get(key if isinstance(key, str) else "segment")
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

    def _beside(self, observed: Pass) -> Pass:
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
