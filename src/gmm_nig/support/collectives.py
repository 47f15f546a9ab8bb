"""The few collectives that keep every rank's state the same."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor, nn


@dataclass(frozen=True)
class Ranks:
    """The processes that share a head. With one, every collective returns its input.

    Attributes:
        device: The head's. NCCL carries only tensors on it, and it need not be the current one.
    """

    rank: int
    size: int
    device: torch.device

    @classmethod
    def of(cls, sync: bool, device: torch.device) -> "Ranks":
        if sync and dist.is_available() and dist.is_initialized():
            return cls(dist.get_rank(), dist.get_world_size(), device)
        return cls(0, 1, device)

    def total(self, *tensors: Tensor) -> list[Tensor]:
        """Sum tensors of one dtype over the ranks, in one collective."""
        if self.size == 1:
            return list(tensors)
        packed = self._sendable(torch.cat([tensor.flatten() for tensor in tensors]))
        dist.all_reduce(packed)
        parts = packed.to(tensors[0].device).split([tensor.numel() for tensor in tensors])
        return [part.view_as(tensor) for part, tensor in zip(parts, tensors, strict=True)]

    def largest(self, tensor: Tensor) -> Tensor:
        """The elementwise maximum over the ranks."""
        if self.size == 1:
            return tensor
        dist.all_reduce(sent := self._sendable(tensor).clone(), dist.ReduceOp.MAX)
        return sent.to(tensor.device)

    def joined(self, columns: Sequence[Tensor]) -> list[Tensor]:
        """All the ranks' rows of a table, on the CPU."""
        return [torch.cat(parts).cpu() for parts in zip(*self.each(columns), strict=True)]

    def each(self, columns: Sequence[Tensor]) -> Iterator[list[Tensor]]:
        """Every rank's table in turn. Shapes go first, since a rank with no rows has no widths."""
        for source in range(self.size):
            padded = [[c.ndim, *c.shape, *[0] * (4 - c.ndim)] for c in columns]
            shapes = self._broadcast(torch.tensor(padded, device="cpu"), source).tolist()
            yield [
                self._broadcast(c if source == self.rank else c.new_empty(s[1 : s[0] + 1]), source)
                for c, s in zip(columns, shapes, strict=True)
            ]

    def adopt_first(self, module: nn.Module) -> None:
        """Take rank 0's state, since the same fit may round differently on another machine."""
        for tensor in module.state_dict().values() if self.size > 1 else ():
            tensor.copy_(self._broadcast(tensor, 0))

    def _broadcast(self, tensor: Tensor, source: int) -> Tensor:
        if self.size == 1 or not tensor.numel():
            return tensor
        sent = self._sendable(tensor).contiguous()
        dist.broadcast(sent, source)
        return sent.to(tensor.device)

    def _sendable(self, tensor: Tensor) -> Tensor:
        """On a device that the group has a backend for, such as "cpu:gloo,cuda:nccl"."""
        served = [pair.split(":")[0] for pair in dist.get_backend_config().split(",")]
        if self.device.type in served:
            return tensor.to(self.device)
        return tensor.to(served[0])
