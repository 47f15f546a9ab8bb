"""What counts as features and as labels, and the errors for all else."""

from collections.abc import Iterable, Mapping, Sequence, Sized
from itertools import count
from typing import Any

import torch
from torch import Tensor

OVERLAP = (
    "Masks with a channel for each class must first become one class a point: where they "
    "overlap, choose which one wins, and give the background a class of its own."
)


_NUMBERS = count(1 << 41)


class NotFittedError(RuntimeError, ValueError):
    """A head with no statistics was asked to predict."""


def describe(value: Any) -> str:
    """A value's type and size, for an error message."""
    if isinstance(value, Tensor):
        return f"a tensor of shape {tuple(value.shape)}"
    name = type(value).__name__
    if getattr(value, "shape", None) is not None:
        return f"an array ({name}) of shape {tuple(value.shape)}"
    return f"a {name}" + (f" of {len(value)}" if isinstance(value, Sized) else "")


def is_eager() -> bool:
    """Whether this code runs as it stands, and is not being turned into a graph."""
    return not (torch.compiler.is_compiling() or torch.jit.is_tracing())


def can_read(tensor: Tensor) -> bool:
    """Whether reading its values neither waits for a device nor breaks a graph."""
    return tensor.is_cpu and is_eager()


class Pending:
    """Conditions that are checked without making a device wait."""

    def __init__(self) -> None:
        self._copies: dict[int, Tensor] = {}

    def holds(self, condition: Tensor) -> bool:
        """The condition itself on a CPU. Elsewhere: whether all that have arrived so far held."""
        if condition.is_cpu:
            return bool(condition)
        if condition.is_cuda and torch.cuda.is_current_stream_capturing():
            return True
        # A copy has arrived once it shows its own number, which its memory never held before.
        arrived = {n: int(copy) for n, copy in list(self._copies.items()) if abs(int(copy)) == n}
        for number in arrived:
            self._copies.pop(number, None)
        number = next(_NUMBERS)
        self._copies[number] = torch.where(condition, number, -number).to("cpu", non_blocking=True)
        return min(arrived.values(), default=1) > 0

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Pending, ()


def plain(tensor: Tensor) -> Tensor:
    """Without any subclass, whose metadata would spread to all that is computed from it."""
    if type(tensor) is Tensor or torch.compiler.is_compiling():
        return tensor
    return tensor.as_subclass(Tensor)


def check_features(features: Tensor, width: int) -> Tensor:
    """Features as a plain tensor, (N, D) or (B, D, *)."""
    if not (isinstance(features, Tensor) and features.is_floating_point()):
        received = getattr(features, "dtype", type(features).__name__)
        raise ValueError(
            f"Expected features as a floating-point tensor, received {received}. "
            "Pass torch.as_tensor(features).float()."
        )
    if features.ndim < 2 or features.shape[1] != width:
        raise ValueError(
            f"Expected features of width {width}, as (N, {width}) or (B, {width}, *), "
            f"received {tuple(features.shape)}. Change in_features, or pass other features."
        )
    return plain(features)


def as_ids(labels: Tensor, name: str = "labels") -> Tensor:
    """Ids as int64, in which -100 and 255 compare truly. Reads no value, so never waits."""
    if not isinstance(labels, Tensor):
        raise ValueError(
            f"Expected {name} as a tensor, received {describe(labels)}. "
            f"Pass torch.as_tensor({name}), with a whole number for each."
        )
    if labels.is_floating_point() or labels.is_complex():
        raise ValueError(
            f"Expected {name} as integers, one for each point, received {labels.dtype} of shape "
            f"{tuple(labels.shape)}. If they are whole numbers, pass {name}.long(). {OVERLAP}"
        )
    return plain(labels).long()


def labelled(labels: Tensor, num_classes: int, ignore_index: int) -> Tensor:
    """The mask of labels that are in range and not ignored, without waiting on the device."""
    labels = as_ids(labels)
    return (labels >= 0) & (labels < num_classes) & (labels != ignore_index)


def check_labels(labels: Tensor, num_classes: int, ignore_index: int) -> Tensor:
    """Labels as int64, after refusing any that is neither a class nor ``ignore_index``."""
    labels = as_ids(labels)
    stray = ((labels < 0) | (labels >= num_classes)) & (labels != ignore_index)
    if not stray.any():
        return labels
    values = torch.unique(labels[stray])
    # A uint32 label with a large instance id is negative once it has been read as int32.
    packed = values[values.abs() > 0xFFFF]
    if len(packed):
        value = int(packed[0])
        remedy = (
            "The upper 16 bits may hold an instance id, as in SemanticKITTI: "
            f"take labels & 0xFFFF (here {value & 0xFFFF}), then map raw ids to classes."
        )
    else:
        value = int(values[0])
        remedy = (
            f"If it marks unlabelled points, pass ignore_index={value}; "
            "otherwise map raw ids to classes, or raise num_classes."
        )
    raise ValueError(
        f"Expected labels from 0 to {num_classes - 1} or ignore_index={ignore_index}, "
        f"received {value} ({int(stray.sum())} out of range in all). {remedy}"
    )


def class_list(names: Sequence[str] | Mapping[int, str] | None, count: int) -> list[str]:
    """One name for each class, from a list, from a mapping such as `id2label`, or made up."""
    if names is None:
        return [f"class {c}" for c in range(count)]
    if isinstance(names, Mapping):
        names = [names[c] for c in range(count) if c in names]
    if isinstance(names, str) or len(names) != count:
        raise ValueError(
            f"Expected a list of {count} class_names, received {len(names)}. Name every channel "
            "of the logits, also an ignored one."
        )
    return [str(name) for name in names]


def class_ids(classes: Iterable[int | str] | str, names: Sequence[str] | None) -> list[int]:
    """Classes by number, from numbers or names."""
    ids = []
    for each in [classes] if isinstance(classes, str) else classes:
        if isinstance(each, str) and each not in (names or ()):
            known = f"one of {list(names)}" if names else "a number, since the head has no names"
            raise ValueError(
                f"Expected a class as {known}, received {each!r}. Names come from class_names=, "
                "in fit or calibrate."
            )
        ids.append(list(names or ()).index(each) if isinstance(each, str) else int(each))
    return ids


def check_shapes(scores: Tensor, labels: Tensor) -> None:
    """Refuse labels that are not one for each point of scores, (N, C) or (B, C, *)."""
    if scores.ndim < 2 or labels.shape != scores.shape[:1] + scores.shape[2:]:
        raise ValueError(
            "Expected scores (N, C) with labels (N,), or (B, C, *) with (B, *), received "
            f"{tuple(scores.shape)} with {tuple(labels.shape)}. "
            "Put the classes on axis 1 of the scores, and give each point one label."
        )
