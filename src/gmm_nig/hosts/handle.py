"""The object that `wrap` and `replace_classifier` return."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from torch.utils.hooks import RemovableHandle

from ..head import GMMNIGHead
from ..labels import check_labels, labelled
from ..sample import describe
from ..uncertainty import Prediction
from . import fitting
from .alignment import match_labels
from .estimator import Estimator
from .summary import Summary
from .taps import Pass, Tap

__all__ = ["Handle", "Outputs", "WithUncertainty"]

Step = Callable[[nn.Module, Any], Tensor]


class Handle:
    """Fits, trains and queries the head that is attached to a model.

    Attributes:
        model: The user's model, outside any parallel wrapper.
    """

    def __init__(self, model: nn.Module, tap: Tap, hook: RemovableHandle | None) -> None:
        self.model, self._tap, self._hook = model, tap, hook

    @property
    def estimator(self) -> Estimator:
        """The module that holds everything fitted."""
        return self._tap.estimator

    @property
    def head(self) -> GMMNIGHead:
        return self.estimator.head

    def fit(
        self,
        loader: Iterable[Any],
        calibration: Iterable[Any] | None = None,
        step: Step | None = None,
        max_batches: int | None = None,
        *,
        groups: Callable[[Any], Tensor] | None = None,
        progress: bool = True,
    ) -> Summary:
        """Fit and calibrate the head in one pass through the model, which stays as it is.

        Args:
            loader: (inputs, labels) batches, best from scans that the model never trained on.
            calibration: Such scans, if `loader` is the training set.
            step: For other batches: `step(model, batch)` calls the model and returns the labels.
            max_batches: The most batches to read from each loader.
            groups: `groups(batch)` gives each point's scan or place. By default each image, or
                each batch of points, is one.
            progress: Show a progress bar.

        Returns:
            A printable comparison of before and after, on data that was held out.
        """
        main = self._read(loader, step, max_batches, groups, "fit" if progress else None)
        separate = None
        if calibration is not None:
            title = "calibrate" if progress else None
            separate = self._read(calibration, step, max_batches, groups, title)
        return fitting.fit(self.estimator, main, separate)

    def calibrate(
        self,
        loader: Iterable[Any],
        step: Step | None = None,
        max_batches: int | None = None,
        *,
        groups: Callable[[Any], Tensor] | None = None,
        progress: bool = True,
    ) -> None:
        """Refit the calibration alone, on scans that neither model nor head has seen."""
        self.head.require_fitted()
        reading = self._read(loader, step, max_batches, groups, "calibrate" if progress else None)
        fitting.calibrate(self.estimator, reading)

    def predict(self, *args: Any, **kwargs: Any) -> Prediction:
        """Call the model, in eval mode and without gradients, and return its uncertainty."""
        self.head.require_fitted()
        seen = self.observe(*args, **kwargs)
        return self.estimator(seen.features, seen.host_logits)

    def last(self) -> Prediction:
        """The prediction for the model's latest forward pass."""
        seen = self._follow(self._tap.last())
        return self.estimator(seen.features, seen.host_logits)

    def observe(self, *args: Any, **kwargs: Any) -> Pass:
        """Call the model as `predict` does, and return the features and its own logits."""
        with self._observing():
            return self._once(lambda: self.model(*args, **kwargs))[0]

    def loss(
        self, labels: Tensor, *, weight: Tensor | None = None, groups: Tensor | None = None
    ) -> Tensor:
        """The head's objective for the latest forward pass. In train mode it also updates.

        Args:
            labels: One for each point. On an image they may be larger than the classifier's grid.
            weight: Class weights, (C,).
            groups: The scan of each point.
        """
        seen, head = self._training_pass("loss"), self.head
        host_logits = seen.host_logits if head.hosted else None
        density, logits = seen.scores or head.scores(seen.features, host_logits)
        if seen.training and torch.is_grad_enabled() and not logits.requires_grad:
            raise RuntimeError(
                "Expected a forward pass with gradients, received one without. Leave no_grad, or "
                "pass use_reentrant=False to the checkpoint that covers the classifier."
            )
        if weight is not None and torch.as_tensor(weight).shape != (head.num_classes,):
            raise ValueError(
                f"Expected {head.num_classes} class weights, received shape "
                f"{tuple(torch.as_tensor(weight).shape)}. Give an ignored channel one too."
            )
        labels = match_labels(labels, seen.features)
        if labels.shape[1:] == logits.shape[2:]:
            usable = self._tap.update(labels, groups)
            return head.objective(density, logits, usable, usable, weight)
        if labels.device.type == "cpu" and not torch.compiler.is_compiling():
            check_labels(labels, head.num_classes, head.ignore_index)
        fine = labels.where(
            labelled(labels, head.num_classes, head.ignore_index), head.num_classes
        )
        logits = F.interpolate(logits, labels.shape[1:], mode="bilinear", align_corners=False)
        return head.objective(density, logits, self._tap.update(labels, groups), fine, weight)

    def update(self, labels: Tensor, groups: Tensor | None = None) -> None:
        """Add the latest training pass to the statistics, once; before or after `backward`."""
        self._training_pass("update")
        self._tap.update(labels, groups)

    def as_module(self) -> "WithUncertainty":
        """The model and its uncertainty as one module in eval mode, for export."""
        self.head.require_fitted()
        return WithUncertainty(self.model, self._tap).eval()

    def state_dict(self) -> dict[str, Any]:
        """Everything fitted. After `replace_classifier` the model's own state dict has it too."""
        return self.estimator.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if "head.format_version" not in state:
            raise ValueError(
                f"Expected what uq.state_dict() returned, received keys {list(state)[:3]}…. "
                "Load a model's state with model.load_state_dict."
            )
        self.estimator.load_state_dict(state)

    def remove(self) -> None:
        """Stop watching the model. A head that replaced its classifier goes on classifying."""
        self._tap.recording, self._tap.latest = False, None
        if self._hook is not None:
            self._hook.remove()

    def _training_pass(self, call: str) -> Pass:
        if not self.estimator.in_model:
            raise RuntimeError(
                f"Expected a handle from replace_classifier for {call}(), received one from wrap, "
                "which leaves the model as it is. Use fit(loader)."
            )
        return self._tap.last()

    def _read(
        self, loader: Any, step: Step | None, most: int | None, groups: Any, title: str | None
    ) -> fitting.Reading:
        def run(batch: Any) -> tuple[Pass, Tensor]:
            return self._once(lambda: (step or _step)(self.model, batch))

        with self._observing():
            return fitting.read(self.estimator, loader, run, groups, most, title)

    def _once(self, call: Callable[[], Any]) -> tuple[Pass, Any]:
        self._tap.latest = None
        result = call()
        if self._tap.last().repeated:
            raise RuntimeError(
                "Expected the classifier to run once for each call of the model, but it ran "
                "several times, as in a sliding window. Wrap the part that handles one window."
            )
        return self._follow(self._tap.last()), result

    def _follow(self, seen: Pass) -> Pass:
        """A wrapping head is no part of the model, so `model.to(device)` does not move it."""
        if self.head.bias.device != seen.features.device:
            with torch.inference_mode(False):
                self.estimator.to(seen.features.device)
        return seen

    @contextmanager
    def _observing(self) -> Iterator[None]:
        modes = [(module, module.training) for module in self.model.modules()]
        switch = any(mode for _, mode in modes)
        try:
            if switch:
                self.model.eval()
            self._tap.observing = True
            with torch.no_grad():
                yield
        finally:
            self._tap.observing = False
            if switch:
                self.model.train(modes[0][1])
                for module, mode in modes:
                    module.training = mode


class Outputs(NamedTuple):
    """What an exported model returns; see `Prediction`."""

    labels: Tensor
    confidence: Tensor
    entropy: Tensor
    novelty: Tensor


class WithUncertainty(nn.Module):
    """Takes the model's arguments, and returns labels, confidence, entropy and novelty."""

    def __init__(self, model: nn.Module, tap: Tap) -> None:
        super().__init__()
        self.model, self.tap = model, tap
        self.estimator = None if tap.estimator.in_model else tap.estimator

    def forward(self, *args: Any, **kwargs: Any) -> Outputs:
        self.tap.observing = True
        try:
            self.model(*args, **kwargs)
            seen = self.tap.last()
        finally:
            self.tap.observing, self.tap.latest = False, None
        out = self.tap.estimator(seen.features, seen.host_logits)
        return Outputs(out.labels, out.confidence, out.entropy, out.novelty)


def _step(model: nn.Module, batch: Any) -> Tensor:
    if not (isinstance(batch, tuple | list) and len(batch) == 2):
        raise ValueError(
            f"Expected each batch as (inputs, labels), received {describe(batch)}. Pass step=, "
            "a function of (model, batch) that calls the model and returns the labels."
        )
    inputs, labels = batch
    if (parameter := next(model.parameters(), None)) is not None:
        inputs = tree_map_only(Tensor, lambda tensor: tensor.to(parameter.device), inputs)
    model(inputs)
    return labels
