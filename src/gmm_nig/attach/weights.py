"""Noticing that a model is no longer the one that its head was fitted for."""

from typing import Any

import torch
from torch import Tensor, nn

from ..support.checks import plain
from ..support.internals import members, version

__all__ = ["WeightWatch"]

_VALUES = 8  # of each tensor


class WeightWatch:
    """A few values of each weight. They are compared only when a tensor has been written to.

    Attributes:
        probe: (tensors, 8); None until there are weights to hold the model to.
        revision: That of the head's status at the time.
    """

    def __init__(self, probe: Tensor | None = None, revision: int | None = None) -> None:
        self.probe, self.revision = probe, revision
        self._stamp: list[Any] | None = None

    def check(self, model: nn.Module, head: nn.Module) -> None:
        """Raise if the weights differ by more than a cast. The first call takes them as they are."""
        weights = _weights(model, head)
        stamp: list[Any] = [(weight.data_ptr(), version(weight)) for weight in weights]
        # A write through `.data` is not counted, but on a CPU a few values cost nothing to read.
        stamp += [
            _values(weight).tolist() for weight in weights[:2] + weights[-2:] if weight.is_cpu
        ]
        if stamp == self._stamp:
            return
        probe = torch.stack([torch.zeros(_VALUES).float(), *(_values(w).cpu() for w in weights)])
        if self.probe is None:
            self.probe = probe
        elif not _holds(probe, self.probe):
            raise RuntimeError(
                "Expected the model that the head was fitted for, but its weights or its norms' "
                "statistics differ, so the head no longer holds. Fit it again, or load the weights "
                "of that time. A forward pass in train mode changes a batch norm too."
            )
        self._stamp = stamp


def _weights(model: nn.Module, head: nn.Module) -> list[Tensor]:
    """Parameters and norms' statistics, but not the head's. Other buffers may be caches."""
    found, waiting = [], [model]
    while waiting:
        parameters, buffers, children = members(waiting.pop())
        found += [*parameters.values(), buffers.get("running_mean"), buffers.get("running_var")]
        waiting += [
            child for child in children.values() if child is not None and child is not head
        ]
    return [t for t in found if t is not None and t.is_floating_point() and t.numel()]


def _values(weight: Tensor) -> Tensor:
    index = (2 * torch.arange(_VALUES, device=weight.device) + 1) * weight.numel() // (2 * _VALUES)
    return plain(weight.detach()).take(index).float().nan_to_num()


def _holds(current: Tensor, saved: Tensor) -> bool:
    """Whether each saved row is among the current ones, as it is or cast either way."""

    def rounded(values: Tensor, dtype: torch.dtype) -> list[tuple[float, ...]]:
        return list(map(tuple, values.to(dtype).tolist()))

    exact, found = set(rounded(current, torch.float32)), torch.zeros(len(saved), dtype=torch.bool)
    for dtype in torch.float32, torch.float16, torch.bfloat16:
        cast = set(rounded(current, dtype))
        pairs = zip(rounded(saved, dtype), rounded(saved, torch.float32), strict=True)
        found |= torch.tensor([down in exact or same in cast for down, same in pairs])
    return bool(found.all())
