"""What is fitted for a source as it is now, and refuses to serve once that changes."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..attach.handle import Handle
from ..prediction import Prediction
from ..saving.migration import tool_state
from ..saving.options import FORMAT
from ..support.checks import NotFittedError, is_eager
from ..support.identity import Fingerprint
from ..support.trees import map_tensors
from .source import Source, head_of


class Tool:
    """Its state holds the fingerprints of the head and of the model."""

    def __init__(self, source: Source) -> None:
        head_of(source)
        self.source, self._state = source, dict[str, Any]()
        self._fingerprints: list[Fingerprint] = []

    def state_dict(self) -> dict[str, Any]:
        """Everything fitted, for `torch.save`. It loads with `weights_only=True`."""
        return map_tensors(Tensor.cpu, self._current())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take over a saved fit, with its settings. The source needs its own saved state too."""
        name, received = type(self).__name__, (state.get("tool"), state.get("format"))
        if received not in [(name, version) for version in range(1, FORMAT + 1)]:
            raise ValueError(
                f"Expected the state of {name} in format {FORMAT} or earlier, received "
                f"{received}. Pass what the same tool's state_dict() returned, or upgrade gmm-nig."
            )
        self._state = dict(state)
        self._fingerprints = [Fingerprint(each.cpu()) for each in state.get("checksums", ())]
        if isinstance(self.source, Handle):
            self.source.tools[name] = self

    def _keep(self, **state: Any) -> None:
        fingerprints = [Fingerprint() for _ in self._held()]
        for fingerprint, modules in zip(fingerprints, self._held(), strict=True):
            fingerprint.matches(*modules)
        state |= {"tool": type(self).__name__, "format": FORMAT}
        self.load_state_dict(state | {"checksums": [each.checksums for each in fingerprints]})

    def _held(self) -> list[tuple[nn.Module, nn.Module | None]]:
        """The head, and the model without it."""
        head = head_of(self.source)
        return [(head, None)] + (
            [(self.source.model, head)] if isinstance(self.source, Handle) else []
        )

    def _current(self, out: Prediction | None = None) -> dict[str, Any]:
        """The state, if it holds for the source, and the source made this prediction."""
        name, head = type(self).__name__, head_of(self.source)
        if not self._state:
            raise NotFittedError(f"Expected a fitted {name}. Call its fit or load_state_dict.")
        head.check()
        if self._state["format"] < FORMAT and head._migrated and head._migrated[1].matches(head):
            model = self.source.model if isinstance(self.source, Handle) else None
            if state := tool_state(self._state, head._migrated[0], head, model):
                self._keep(**state)
        pairs = zip(self._fingerprints, self._held(), strict=False)
        if self._state["format"] < FORMAT or not all(each.matches(*own) for each, own in pairs):
            raise RuntimeError(
                f"Expected the model and head that this {name} was fitted for, but they "
                "differ, so it no longer holds. Fit it again, or load their state of then."
            )
        origin = getattr(out, "_origin", None)
        if out is not None and is_eager() and (origin is None or origin.mark != head._mark):
            raise ValueError(
                f"Expected a prediction for points by the head that this {name} was fitted for, "
                "received one by another head or calibration, for objects, fused, or rebuilt from "
                "its fields. Pass what predict returned, or its take, to or clone."
            )
        return self._state

    def _basis(self) -> str:
        units = self._state.get("units")
        return f"; rests on {units} units" if units else ""

    def _constant(self, key: str, device: torch.device) -> Tensor:
        """A tensor of the state, which then stays on that device: each copy there would wait."""
        self._state[key] = self._state[key].to(device)
        return self._state[key]
