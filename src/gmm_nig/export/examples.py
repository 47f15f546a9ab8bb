"""A model's arguments as named tensors, and the same arguments at other sizes."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..support.trees import map_tensors, named_tensors

Axes = list[tuple[str, int]]  # an input's name and one of its axes


class Example:
    """One call's arguments.

    Attributes:
        inputs: Each tensor, under its parameter's name, or its key where that is unique.
    """

    def __init__(self, example: Any, names: Sequence[str], scans: Any) -> None:
        self.args = example if type(example) is tuple else (example,)
        found = [
            ((*names[place : place + 1], *path) or (f"input_{place}",), tensor)
            for place, value in enumerate(self.args)
            for path, tensor in named_tensors(value)
        ]
        ends = [path[-1] for path, _ in found]
        self.inputs = {
            end
            if isinstance(end, str) and ends.count(end) == 1
            else "_".join(map(str, path)): value
            for end, (path, value) in zip(ends, found, strict=True)
        }
        self._scans = "batch", scans

    def arguments(self, inputs: Mapping[str, Tensor]) -> tuple[Any, ...]:
        """The example with other tensors in it."""
        values = iter(inputs.values())
        return map_tensors(lambda _: next(values), self.args)

    def axes(self) -> Iterator[Axes]:
        """Those that must change together: all first axes, then others of one size and place."""
        yield [(name, 0) for name, value in self.inputs.items() if value.ndim]
        groups: dict[tuple[int, int], Axes] = {}
        for name, value in self.inputs.items():
            for axis in range(1, value.ndim):
                groups.setdefault((axis - value.ndim, value.shape[axis]), []).append((name, axis))
        yield from groups.values()

    def grown(self, axes: Axes, extra: int | None = None) -> dict[str, Tensor]:
        """With the start of these axes appended, or all of them. Scaled, so that scans differ."""
        inputs = dict(self.inputs)
        for name, axis in axes:
            value = inputs[name]
            more = value.narrow(axis, 0, extra or value.shape[axis])
            if value.is_floating_point():
                more = 1.25 * more
            elif name == "offset" and value.ndim == 1:
                more = more + value[-1]
            elif name in self._scans and axis == 0:
                more = more + value.max() + 1
            inputs[name] = torch.cat([value, more], axis)
        return inputs
