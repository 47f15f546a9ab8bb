"""Whether this is the same model, by a fingerprint, and whether these are the same scans."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from .checks import Pending, plain
from .collectives import Ranks
from .internals import own_state, own_tensors, submodules, version
from .layout import Layout
from .points import mix, positions_within
from .trees import tensors

CASTS = torch.float32, torch.float16, torch.bfloat16
_SAMPLES = 32  # values of each tensor that are compared at every call
_CHUNK = 1 << 20

DIGESTS = 4096, 2  # the shape of a table of them
_BORDERS = 32  # changes of label along a scan, below which two scans could agree by chance


class Fingerprint:
    """Holds a module to checksums of its parameters and buffers. A cast or a move is no change.

    The checksums are taken again after any write that torch counts. It does not count those
    through `.data`, so a few values of each tensor are compared as well.

    Attributes:
        checksums: A row for each tensor: as it is, and after each cast. None accepts any module.
        earlier: In their place, the test of a module that a state of an earlier format holds.
    """

    def __init__(
        self, checksums: Tensor | None = None, earlier: Callable[..., bool] | None = None
    ) -> None:
        self.checksums, self.earlier = checksums, earlier
        self.forget()

    def forget(self) -> None:
        """Make the next check read every value."""
        self._stamp: Any = None
        self._samples: list[tuple[list[Tensor], Tensor]] = []
        self._pending = Pending()

    def __reduce__(self) -> tuple[Any, ...]:
        return Fingerprint, (self.checksums, self.earlier)

    def matches(self, module: nn.Module, without: nn.Module | None = None) -> bool:
        """Whether the module, less one of its parts, is as it was."""
        modules = submodules(module, without)
        own = own_tensors(modules)
        stamp = len(modules), [(tensor.data_ptr(), version(tensor)) for tensor in own]
        if stamp == self._stamp and all(
            self._pending.holds((_sampled(views) == values).all())
            for views, values in self._samples
        ):
            return True
        require_whole(module)
        rows = [_checksums(tensor) for part in modules for tensor in _weights(part)]
        checksums = torch.tensor(rows, dtype=torch.int64, device="cpu").view(-1, len(CASTS))
        if self.earlier is not None and not self.earlier(module, without):
            return False
        if self.checksums is not None and not same_checksums(checksums, self.checksums):
            return False
        if self.checksums is None or len(checksums) != len(self.checksums):
            self.checksums, self.earlier = checksums, None
        self.forget()
        kinds: dict[Any, list[Tensor]] = {}
        for tensor in own:
            if tensor.is_floating_point() and tensor.numel() and not tensor.is_meta:
                kinds.setdefault((tensor.device, tensor.dtype), []).append(_view(tensor))
        self._stamp, self._samples = stamp, [(views, _sampled(views)) for views in kinds.values()]
        return True

    def accept_first(self, ranks: Ranks) -> None:
        """Accept rank 0's weights too, since DDP's next call sends its buffers to every rank."""
        assert self.checksums is not None
        (first,) = next(ranks.each([self.checksums]))
        if ranks.size > 1 and first.shape == self.checksums.shape:
            self.checksums = torch.cat([self.checksums, first], 1)


def same_checksums(current: Tensor, saved: Tensor) -> bool:
    """Whether each tensor is the saved one, or one of the two is a cast of the other."""
    if 0 < len(saved) <= 2 < len(current):  # fitted on saved features, with the classifier alone
        return any(same_checksums(part.T, saved) for part in current.unfold(0, len(saved), 1))
    if len(current) != len(saved):
        return False
    return bool(torch.cat([current[:, :1] == saved, saved[:, :1] == current], 1).any(1).all())


def require_whole(model: nn.Module) -> None:
    """Each call of a sharded model is a collective, but ranks read unequal numbers of scans."""
    kinds = {kind.__name__ for module in model.modules() for kind in type(module).__mro__}
    if kinds & {"FSDPModule", "FullyShardedDataParallel"}:
        raise RuntimeError(
            "Expected a model with all its weights, received one that FSDP has sharded. Load its "
            "full state dict into a plain model with the same head, and use that one's handle."
        )


def digests(labels: Tensor, layout: Layout) -> Tensor:
    """A hash of each scan's labels, (N,), which training leaves alone: (G,), or 0 if too plain."""
    if layout.scans is None:
        place = torch.arange(len(labels), device=labels.device) % max(layout.run(), 1)
    else:
        place = positions_within(layout.scans)
    borders = layout.total((labels != labels.roll(1)).long())
    return (layout.total(mix(place << 16 | labels)) >> 4).abs() * (borders >= _BORDERS)


def remember(table: Tensor, digests: Tensor, ranks: Ranks) -> None:
    """Put every rank's digests in a table of fixed size, where later ones replace earlier ones."""
    fresh = digests.new_zeros(len(table)).scatter_reduce(0, digests % len(table), digests, "amax")
    fresh = ranks.largest(fresh).to(table.device)
    table.copy_(_halves(fresh).where(fresh[:, None] > 0, table))


def recognises(table: Tensor, digests: Tensor) -> bool:
    """Whether the table holds one of them. Labels that recur among them identify no scan."""
    digests, repeats = digests.cpu().unique(return_counts=True)
    digests = digests[(repeats == 1) & (digests > 0)]
    return bool((table.cpu()[digests % len(table)] == _halves(digests)).all(1).any())


def _halves(digests: Tensor) -> Tensor:
    """In float32, which an average of two equal states leaves as it is."""
    return (torch.stack([digests >> 12, digests >> 35], 1) & 2**23 - 1).float()


def _weights(module: nn.Module) -> Iterator[Tensor]:
    """What the module computes with, however it is pruned or packed."""
    state = own_state(module)
    for name in [name.removesuffix("_mask") for name in state if name.endswith("_mask")]:
        if f"{name}_orig" in state:
            state[name] = state.pop(f"{name}_orig") * state.pop(f"{name}_mask")
    for tensor in tensors(sorted(state.items())):
        tensor = tensor.dequantize() if tensor.is_quantized else tensor
        if tensor.numel() and not tensor.is_meta:
            yield tensor.to_dense()


def _checksums(weight: Tensor) -> list[int]:
    """Sums of bit patterns, each times a hash of its place: exact, so the same on any device."""
    values, sums = plain(weight).detach().flatten(), []
    for start in range(0, len(values), _CHUNK):
        part = values[start : start + _CHUNK].float()
        factors = mix(torch.arange(start, start + len(part), device=part.device))
        # Adding zero turns −0, which pruning leaves, into 0.
        bits = [(part.to(dtype).float() + 0).view(torch.int32) for dtype in CASTS]
        sums.append((torch.stack(bits) * factors).sum(1))
    return torch.stack(sums).sum(0).tolist()


def _view(tensor: Tensor) -> Tensor:
    """Some values from all over the tensor, in its own memory."""
    span = 1 + sum(
        (side - 1) * step for side, step in zip(tensor.shape, tensor.stride(), strict=True)
    )
    step = span // _SAMPLES | 1
    return plain(tensor).detach().as_strided((-(-span // step),), (step,))


def _sampled(views: list[Tensor]) -> Tensor:
    return torch.cat(views).nan_to_num_()
