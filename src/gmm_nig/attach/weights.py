"""Noticing that a model is no longer the one that its head was fitted for."""

from typing import Any

import torch
from torch import Tensor, nn

from ..support.checks import plain
from ..support.collectives import Ranks
from ..support.internals import own_tensors, submodules, version

__all__ = ["WeightWatch", "require_whole"]

_CASTS = torch.float32, torch.float16, torch.bfloat16
_STATISTICS = "running_mean", "running_var", "num_batches_tracked"  # other buffers may be caches


class WeightWatch:
    """Holds a model to its weights' checksums, which are taken again only after a write.

    Attributes:
        probe: For each tensor, a row of checksums: as it is, and after each cast.
        revision: That of the head's status at the time.
        stamp: What shows a write without reading the weights. None forces a comparison.
    """

    def __init__(self, probe: Tensor | None = None, revision: int | None = None) -> None:
        self.probe, self.revision = probe, revision
        self.stamp: list[Any] | None = None

    def check(self, model: nn.Module, head: nn.Module) -> None:
        """Raise if the weights differ by more than a cast. The first call accepts them."""
        tensors = own_tensors(submodules(model, without=head), _STATISTICS)
        stamp: list[Any] = [(tensor.data_ptr(), version(tensor)) for tensor in tensors]
        # Torch does not count a write through `.data`. On a CPU a few values are cheap to read.
        stamp += [_first_values(t) for t in tensors[:1] + tensors[-2:] if _is_cheap(t)]
        if stamp == self.stamp:
            return
        require_whole(model)
        weights = [t for t in tensors if t.is_floating_point() and t.numel() and not t.is_meta]
        probe = torch.tensor([_checksums(t) for t in weights], dtype=torch.int64, device="cpu")
        probe = probe.view(-1, len(_CASTS))
        if self.probe is not None and not _same(probe, self.probe):
            raise RuntimeError(
                "Expected the model that the head was fitted for, but its weights or its norms' "
                "statistics differ, so the head no longer holds. Fit it again, or load the "
                "weights of that time. A forward pass in train mode changes a batch norm too."
            )
        if self.probe is None or len(probe) != len(self.probe):
            self.probe = probe
        self.stamp = stamp

    def accept_first(self, ranks: Ranks) -> None:
        """Accept rank 0's weights too, since DDP's next call sends its buffers to every rank."""
        assert self.probe is not None
        (first,) = next(ranks.each([self.probe]))
        if ranks.size > 1 and first.shape == self.probe.shape:
            self.probe = torch.cat([self.probe, first], 1)


def require_whole(model: nn.Module) -> None:
    """Each call of a sharded model is a collective, but ranks read unequal numbers of scans."""
    kinds = {kind.__name__ for module in model.modules() for kind in type(module).__mro__}
    if kinds & {"FSDPModule", "FullyShardedDataParallel"}:
        raise RuntimeError(
            "Expected a model with all its weights, received one that FSDP has sharded. Load its "
            "full state dict into a plain model with the same head, and use that one's handle."
        )


def _is_cheap(tensor: Tensor) -> bool:
    return tensor.is_cpu and type(tensor) in (Tensor, nn.Parameter)


def _first_values(tensor: Tensor) -> bytes:
    return tensor.detach().flatten()[:16].double().numpy().tobytes()


def _checksums(weight: Tensor) -> list[int]:
    """Sums of bit patterns, weighted by row. Being integers, they are the same on any device."""
    rows = plain(weight).detach().reshape(len(weight) if weight.ndim else 1, -1).float()
    bits = [rows.to(dtype).float().view(torch.int32).sum(1) for dtype in _CASTS]
    order = torch.arange(1, len(rows) + 1, device=rows.device)
    return (torch.stack(bits) * order).sum(1).tolist()


def _same(current: Tensor, saved: Tensor) -> bool:
    """Whether each tensor is the saved one, or one of the two is a cast of the other."""
    if 0 < len(saved) <= 2 < len(current):  # fitted on saved features, with the classifier alone
        return any(_same(part.T, saved) for part in current.unfold(0, len(saved), 1))
    if len(current) != len(saved):
        return False
    return bool(torch.cat([current[:, :1] == saved, saved[:, :1] == current], 1).any(1).all())
