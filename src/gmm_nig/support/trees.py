"""The tensors inside a batch, a model's arguments or its output, however they are packed."""

import copy
from collections.abc import Callable, Mapping, MutableMapping
from dataclasses import fields, is_dataclass
from types import ModuleType
from typing import Any

from torch import Tensor

__all__ = ["map_tensors", "named_tensors", "tensors"]

_DEPTH = 6  # objects may refer to themselves, or to a whole data set


def map_tensors(change: Callable[[Tensor], Tensor], value: Any, depth: int = _DEPTH) -> Any:
    """A copy of the containers, dataclasses and plain objects around changed tensors."""
    if isinstance(value, Tensor):
        return change(value)
    parts = _parts(value)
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
        value = copy.copy(value)
        for key, part in new.items():
            object.__setattr__(value, key, part)  # also if it is frozen
    return value


def tensors(value: Any) -> list[Tensor]:
    """All that `map_tensors` would change."""
    return [tensor for _, tensor in named_tensors(value)]


def named_tensors(value: Any, depth: int = _DEPTH) -> list[tuple[tuple[Any, ...], Tensor]]:
    """`tensors`, each with the keys that lead to it."""
    if isinstance(value, Tensor):
        return [((), value)]
    parts = _parts(value).items() if depth else ()
    return [((key, *path), t) for key, part in parts for path, t in named_tensors(part, depth - 1)]


def _parts(value: Any) -> dict[Any, Any]:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, tuple | list):
        return dict(enumerate(value))
    if callable(value) or isinstance(value, ModuleType):
        return {}
    if is_dataclass(value) and not hasattr(value, "__dict__"):
        return {field.name: getattr(value, field.name) for field in fields(value)}
    return getattr(value, "__dict__", {})
