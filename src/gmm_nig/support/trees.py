"""The tensors inside a batch, a model's arguments or its output, however they are packed."""

import copy
from collections.abc import Callable, Mapping, MutableMapping
from types import ModuleType
from typing import Any

from torch import Tensor, nn

__all__ = ["map_tensors", "tensors"]

_DEPTH = 6  # objects may refer to themselves, or to a whole data set


def map_tensors(change: Callable[[Tensor], Tensor], value: Any, depth: int = _DEPTH) -> Any:
    """A copy of the containers, dataclasses and plain objects around changed tensors."""
    if isinstance(value, Tensor):
        return change(value)
    if isinstance(value, Mapping):
        parts = dict(value)
    elif isinstance(value, tuple | list):
        parts = dict(enumerate(value))
    else:
        opaque = callable(value) or isinstance(value, nn.Module | ModuleType)
        parts = {} if opaque else getattr(value, "__dict__", {})
    if not (depth and parts):
        return copy.copy(value) if isinstance(value, dict | list) else value
    new = {key: map_tensors(change, part, depth - 1) for key, part in parts.items()}
    if isinstance(value, tuple | list):
        return getattr(value, "_make", type(value))(new.values())
    if isinstance(value, MutableMapping):
        value = copy.copy(value)
        for key, part in new.items():
            value[key] = part
    elif any(new[key] is not part for key, part in parts.items()):
        if isinstance(value, Mapping):
            return new
        vars(value := copy.copy(value)).update(new)
    return value


def tensors(value: Any) -> list[Tensor]:
    """All that `map_tensors` would change."""
    found: list[Tensor] = []

    def note(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    map_tensors(note, value)
    return found
