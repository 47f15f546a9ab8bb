"""What is fitted for a source as it is now, and refuses to serve once that changes."""

import hashlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..attach.handle import Handle
from ..attach.weights import WeightWatch
from ..head import GMMNIGHead
from ..prediction import Prediction
from ..support.checks import NotFittedError
from ..support.internals import version
from ..support.trees import map_tensors
from .released import upgrade
from .source import Source, head_of

__all__ = ["Tool"]

_FORMAT = 2


class Tool:
    """Its state holds checksums of the head and the model, which are compared after a write."""

    def __init__(self, source: Source) -> None:
        head_of(source)
        self.source, self._state, self._watch = source, dict[str, Any](), WeightWatch()
        self._stamp: list[Any] = []

    def state_dict(self) -> dict[str, Any]:
        """Everything fitted, for `torch.save`. It loads with `weights_only=True`."""
        return map_tensors(Tensor.cpu, self._current())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take over a saved fit, with its settings. The source needs its own saved state too."""
        name, received = type(self).__name__, (state.get("tool"), state.get("format"))
        if received not in ((name, 1), (name, _FORMAT)):
            raise ValueError(
                f"Expected the state of {name} in format {_FORMAT} or earlier, received "
                f"{received}. Pass what the same tool's state_dict() returned, or upgrade gmm-nig."
            )
        self._state, self._stamp = dict(state), []
        self._watch = WeightWatch(map_tensors(Tensor.cpu, state.get("model")))
        if isinstance(self.source, Handle):
            self.source.tools[name] = self

    def _keep(self, **state: Any) -> None:
        head, watch = head_of(self.source), WeightWatch()
        if isinstance(self.source, Handle):
            watch.check(self.source.model, head)
        state |= {"tool": type(self).__name__, "format": _FORMAT}
        self.load_state_dict(state | {"source": _hash(head), "model": watch.probe})

    def _current(self, out: Prediction | None = None) -> dict[str, Any]:
        """The state, if it holds for the source, and the source made this prediction."""
        name, head = type(self).__name__, head_of(self.source)
        if not self._state:
            raise NotFittedError(f"Expected a fitted {name}. Call its fit or load_state_dict.")
        head.check()
        stamp = [head.status.revision, *((t.data_ptr(), version(t)) for t in _tensors(head))]
        if stamp != self._stamp:
            if self._state["format"] == 1 and (state := upgrade(self._state, self.source)):
                self._keep(**state)
            if self._state["source"] != _hash(head):
                raise RuntimeError(
                    f"Expected the model and head that this {name} was fitted for, but they "
                    "differ, so it no longer holds. Fit it again, or load their state of then."
                )
            self._stamp = stamp
        if isinstance(self.source, Handle):
            self._watch.check(self.source.model, head)
        if out is not None and getattr(out.confidence, "mark", head.mark) != head.mark:
            raise ValueError(
                f"Expected a prediction for points by the head that this {name} was fitted for, "
                "received one by another head or calibration, or for objects. Call its predict."
            )
        return self._state

    def _basis(self) -> str:
        units, unit = self._state.get("units"), self._state.get("unit")
        return f"; rests on {units} units: {unit}" if units else ""

    def _constant(self, key: str, device: torch.device) -> Tensor:
        """A tensor of the state, which then stays on that device: each copy there would wait."""
        self._state[key] = self._state[key].to(device)
        return self._state[key]


def _tensors(head: GMMNIGHead) -> list[Tensor]:
    return [
        tensor for tensor in (*head.parameters(), *head.buffers()) if tensor.is_floating_point()
    ]


def _hash(head: GMMNIGHead) -> str:
    digest = hashlib.sha256()
    for _, tensor in sorted(head.state_dict().items()):
        digest.update(tensor.cpu().flatten().contiguous().numpy().data)
    return digest.hexdigest()
