"""The tensors inside a batch, a model's arguments or its output, however they are packed."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import fields, is_dataclass
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn

_DEPTH = 6  # objects may refer to themselves, or to a whole data set


def map_tensors(change: Callable[[Tensor], Tensor], value: Any, depth: int = _DEPTH) -> Any:
    """A copy of the containers, dataclasses and plain objects around changed tensors."""
    if isinstance(value, Tensor):
        return change(value)
    parts = parts_of(value)
    if not (depth and parts):
        return copy.copy(value) if isinstance(value, (dict, list)) else value
    new = {key: map_tensors(change, part, depth - 1) for key, part in parts.items()}
    if isinstance(value, (tuple, list)):
        return getattr(value, "_make", type(value))(new.values())
    if _is_keyed(value) and hasattr(type(value), "__setitem__"):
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
    parts = parts_of(value).items() if depth else ()
    return [((key, *path), t) for key, part in parts for path, t in named_tensors(part, depth - 1)]


def parts_of(value: Any) -> dict[Any, Any]:
    """What a container or an object holds, by key, place or attribute."""
    if _is_keyed(value):
        return {key: value[key] for key in value.keys()}  # noqa: SIM118  (not all iterate so)
    if isinstance(value, (tuple, list)):
        return dict(enumerate(value))
    if isinstance(value, (type, nn.Module, FunctionType, MethodType, partial, ModuleType)):
        return {}
    if is_dataclass(value) and not hasattr(value, "__dict__"):
        return {field.name: getattr(value, field.name) for field in fields(value)}
    return getattr(value, "__dict__", {})


def _is_keyed(value: Any) -> bool:
    """A mapping, or the like: a batch of PyTorch Geometric is not registered as one."""
    return hasattr(type(value), "keys") and hasattr(type(value), "__getitem__")
