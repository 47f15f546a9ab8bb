"""The few collectives that keep every rank's state the same. All work with no process group."""

from collections.abc import Iterator, Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .moments import Moments

__all__ = ["adopt_first", "each_rank", "placement", "pool", "total"]


def placement(sync: bool) -> tuple[int, int]:
    """This process's rank and the number of ranks; (0, 1) when there is nothing to share."""
    if sync and dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return 0, 1


def total(*tensors: Tensor) -> list[Tensor]:
    """Sum tensors of one dtype over the ranks, in one collective."""
    packed = torch.cat([tensor.flatten() for tensor in tensors]).to(_wire(tensors[0]))
    dist.all_reduce(packed)
    parts = packed.to(tensors[0].device).split([tensor.numel() for tensor in tensors])
    return [part.view_as(tensor) for part, tensor in zip(parts, tensors, strict=True)]


def pool(moments: Moments, extra: Tensor) -> tuple[Moments, Tensor]:
    """Merge every rank's moments (full scatters), and sum `extra` on the way."""
    count, sums, extra = total(moments.count, moments.count.unsqueeze(1) * moments.mean, extra)
    mean = sums / count.clamp_min(1e-300).unsqueeze(1)
    (scatter,) = total(moments.scatter_about(mean))
    return Moments(count, mean, scatter), extra


def each_rank(columns: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    """Every rank's table in turn, on the CPU. Sizes go first, so all ranks agree on the shapes."""
    rank, ranks = placement(True)
    (sizes,) = total((torch.arange(ranks) == rank) * len(columns[0]))
    for source, size in enumerate(sizes.tolist()):
        table = [c if source == rank else c.new_empty(size, *c.shape[1:]) for c in columns]
        yield [_broadcast(column, source) for column in table]


def adopt_first(module: nn.Module) -> None:
    """Take rank 0's state, since the same fit may round differently on another machine."""
    for tensor in module.state_dict().values():
        tensor.copy_(_broadcast(tensor, 0))


def _broadcast(tensor: Tensor, source: int) -> Tensor:
    sent = tensor.to(_wire(tensor)).contiguous()
    if sent.numel():
        dist.broadcast(sent, source)
    return sent.to(tensor.device)


def _wire(tensor: Tensor) -> torch.device:
    """NCCL carries only CUDA tensors."""
    if dist.get_backend() == "nccl" and not tensor.is_cuda:
        return torch.device("cuda", torch.cuda.current_device())
    return tensor.device
