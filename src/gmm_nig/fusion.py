"""Several views of the same points as one prediction."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from . import pooling
from .prediction import Prediction
from .support.checks import as_ids, describe
from .support.points import mix
from .support.precision import with_float64

_EMPTY = -(2**63)
_ROWS = 1 << 20  # voxels after which a new table begins, so that no `add` copies a larger one
# A voxel's key is its cell times these, wrapping around. Two cells that share one lie a million
# voxels apart in every direction, height included.
_FACTORS = 0x2545F4914F6CDD1D, 0x5851F42D4C957F2D, 0x61C8864680B583EB


class Fusion:
    """Pools what several passes said of the same points: frames, fragments, blocks or flips.

        p ∝ exp(Σ w·log p_view / Σ w),        w = trust²

    The label is the views' vote with the same weights, and novelty, trust and drift are their
    weighted means. Views repeat each other's errors, so their product would be overconfident.

    Args:
        voxel: The side of the cubes within which points are pooled, in the unit of `where`. With
            none, `where` is each point's index in its cloud.
        memory: Remember at least this many of the latest `add`s, and fewer than twice as many, so
            that an endless drive takes bounded memory. With none, nothing is forgotten.

    Example:
        >>> probs = torch.tensor([[0.9, 0.1], [0.6, 0.4], [0.2, 0.8]])
        >>> out = Prediction(probs.argmax(1), probs, probs.amax(1), *torch.zeros(2, 3))
        >>> fusion = Fusion()
        >>> fusion.add(out, torch.tensor([5, 5, 9]))
        >>> fusion.read(torch.tensor([5, 9])).confidence.round(decimals=2)
        tensor([0.7900, 0.8000])
    """

    def __init__(self, voxel: float | None = None, memory: int | None = None) -> None:
        if voxel is not None and not 0 < voxel < math.inf:
            raise ValueError(f"Expected a finite voxel above 0, received {voxel}.")
        if memory is not None and not (isinstance(memory, int) and memory > 0):
            raise ValueError(f"Expected memory as a whole number of views, received {memory}.")
        self.voxel, self.memory, self._views = voxel, memory, 0
        self._tables: list[_Table] = []
        self._valid: Tensor | None = None
        self._fields = len(Prediction._fields)

    @torch.no_grad()
    def add(self, out: Prediction, where: Any) -> None:
        """Add one view, in time that follows its points and not the map.

        Args:
            out: A prediction for N points, in any layout. Invalid points add nothing.
            where: Their positions in a common frame, (N, 3), in float64 for map coordinates; or
                their indices, (N,). A point that is not finite, or has index −1, adds nothing.
        """
        if not isinstance(out, Prediction):
            raise ValueError(f"Expected a Prediction, received {describe(out)}. Pass out itself.")
        out = out.flat()
        keys, placed, box = self._keys(where, out.labels.device)
        classes = out.probs.shape[1] if self._valid is None else len(self._valid)
        if len(keys) != len(out.labels) or out.probs.shape[1] != classes:
            raise ValueError(
                f"Expected a prediction of {classes} classes for each of {len(keys)} places, "
                f"received probs of shape {tuple(out.probs.shape)}. If it is for voxels or "
                "pixels, call out.take(index) first."
            )
        if self._valid is None:
            self._valid = torch.zeros(classes, dtype=torch.bool, device=keys.device)
            self._fields = 5 if out.trust is None else self._fields
        if keys.device != self._valid.device:
            raise ValueError(
                f"Expected views on {self._valid.device}, as the first was, received one on "
                f"{keys.device}. Call out.to(device)."
            )
        self._make_room(classes, out.probs)
        table, kept = self._tables[-1], placed & (out.novelty < math.inf)
        table.box = table.box.maximum(box)
        rows = table.rows(keys.where(kept, _EMPTY), insert=True)
        pooling.add(table.sums, rows, out)
        if not self._valid.all():
            self._valid |= out.probs.sum(0) > 0

    @torch.no_grad()
    def read(self, where: Any) -> Prediction:
        """The fused prediction at N positions or indices. One that no view saw is invalid."""
        if self._valid is None:
            raise ValueError("Expected a view to read from, received none. Call add(...) first.")
        keys, placed, box = self._keys(where, self._valid.device)
        keys, totals = keys.where(placed, _EMPTY), list[Tensor]()
        for table in self._tables:
            if table is self._tables[-1] or (table.box + box.flip(0) >= 0).all():
                rows = table.rows(keys, insert=False)
                for sums in table.sums:
                    sums[0].zero_()  # what had no place went here
                found = [sums.index_select(0, rows) for sums in table.sums]
                totals = list(map(torch.add, totals, found)) or found
        return Prediction(*pooling.pooled(totals, self._valid)[: self._fields])

    def __len__(self) -> int:
        """The voxels or points that are held. Some are held twice."""
        return sum(table.count - 1 for table in self._tables)

    def _make_room(self, classes: int, like: Tensor) -> None:
        """Begin a table when the latest is full or has had its time, and drop the forgotten."""
        period = self._views // self.memory if self.memory else 0
        self._tables = [table for table in self._tables if table.period >= period - 1]
        latest = self._tables[-1] if self._tables else None
        if not latest or latest.period < period or (self.voxel and latest.count > _ROWS):
            self._tables.append(_Table(classes, like, period))
        self._views += 1

    def _keys(self, where: Any, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
        """A number for each point's voxel, (N,); whether it has one; and a box for `_Table`."""
        where = where if isinstance(where, Tensor) else torch.as_tensor(where, device="cpu")
        if self.voxel is None:
            if where.is_floating_point():
                raise ValueError(
                    f"Expected each point's index, received {where.dtype} of shape "
                    f"{tuple(where.shape)}. For positions, build Fusion(voxel=...)."
                )
            keys = as_ids(where, "where").flatten().to(device)
            return keys, keys >= 0, torch.zeros(2, 3, device="cpu")
        if where.ndim < 2 or where.shape[-1] != 3:
            raise ValueError(
                f"Expected positions of shape (N, 3), received {tuple(where.shape)}. For indices, "
                "build Fusion() with no voxel."
            )
        axes = where.to(with_float64(device)).reshape(-1, 3).T.contiguous()
        cells = axes.double().div(self.voxel).floor_()
        placed = cells.sum(0).isfinite()
        bounds = (
            F.pad(side.nan_to_num(-math.inf, -math.inf), (0, 1), value=-math.inf)
            for side in (cells, -cells)
        )
        box = torch.stack([side.amax(1) for side in bounds]).cpu()
        if where.is_floating_point() and box.max() * torch.finfo(where.dtype).eps > 1:
            raise ValueError(
                f"Expected positions finer than the voxel of {self.voxel:g}, received "
                f"{where.dtype} as far out as {box.max() * self.voxel:.3g}. Keep them in float64."
            )
        x, y, z = cells.nan_to_num_(0, 0, 0).long()
        keys = x * _FACTORS[0] + y * _FACTORS[1] + z * _FACTORS[2]
        return keys.to(device), placed.to(device), box


class _Table:
    """Sums by key, in a hash table with open addressing. Row 0 takes the key `_EMPTY`.

    Attributes:
        period: How many times `memory` views had been added when it began.
        box: Along each axis, the highest cell and minus the lowest, (2, 3).
    """

    def __init__(self, classes: int, like: Tensor, period: int) -> None:
        self.count, self.sums, self.period = 1, pooling.empty(1, classes, like), period
        self.box = torch.full((2, 3), -math.inf, device="cpu")
        self._keys = torch.full((2,), _EMPTY, device=like.device)
        self._rows = torch.zeros_like(self._keys)

    def rows(self, keys: Tensor, insert: bool) -> Tensor:
        """Each key's row. A missing one gets a new row if `insert`, and otherwise row 0."""
        keys, repeats = keys.unique_consecutive(return_inverse=True)  # as neighbours in a scan are
        if insert and 2 * (self.count + len(keys)) > len(self._keys):
            held = (self._keys != _EMPTY).nonzero()[:, 0]
            old, rows = self._keys[held], self._rows[held]
            self._keys = old.new_full((2 << (self.count + len(keys)).bit_length(),), _EMPTY)
            self._rows = torch.zeros_like(self._keys)
            self._rows[self._slots(old, True)] = rows
        slots, wanted = self._slots(keys, insert), keys != _EMPTY
        if insert:
            new = slots[((self._rows.take(slots) == 0) & wanted).nonzero()[:, 0]]
            # Of the points that share a new slot, the one whose number stays there gives it a row.
            numbers = torch.arange(len(new), device=new.device)
            new = new[self._rows.scatter_(0, new, numbers).take(new) == numbers]
            self._rows.scatter_(0, new, self.count + numbers[: len(new)])
            self.count += len(new)
        if self.count > len(self.sums[0]):
            more = pooling.empty(self.count, self.sums[0].shape[1], self.sums[0])
            self.sums = [torch.cat(pair) for pair in zip(self.sums, more, strict=True)]
        return (self._rows.take(slots) * wanted).take(repeats)

    def _slots(self, keys: Tensor, insert: bool) -> Tensor:
        """Where each key is, or else the empty slot at which the search for it ends."""
        last = len(self._keys) - 1
        slots = mix(keys) & last
        waiting = (keys != _EMPTY).nonzero()[:, 0]
        keys, at, step = keys.take(waiting), slots.take(waiting), 0
        while len(keys):
            held = self._keys.take(at)
            if insert:  # Of several keys that want an empty slot, one wins.
                held = self._keys.scatter_(0, at, held.where(held != _EMPTY, keys)).take(at)
            further, step = ((held != keys) & (held != _EMPTY)).nonzero()[:, 0], step + 1
            waiting, keys, at = (each.take(further) for each in (waiting, keys, at))
            slots.scatter_(0, waiting, at := (at + step) & last)
        return slots
