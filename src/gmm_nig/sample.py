"""A bounded, class-stratified sample of a stream of points."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import distributed
from .points import rows, scan_ids, strata, tally

__all__ = ["Points", "Reservoir", "Sample", "describe"]

_POINTS = 1 << 17
_VALUES = 1 << 25  # 128 MB of float32


class Points(NamedTuple):
    """N sampled points on the CPU.

    Attributes:
        features: (N, F).
        host_logits: (N, C), or (N, 0) when there is no host.
        labels, groups: Each point's class and scan, (N,).
        weights: How many points of the stream each stands for, (N,).
    """

    features: Tensor
    host_logits: Tensor
    labels: Tensor
    groups: Tensor
    weights: Tensor

    def select(self, mask: Tensor) -> "Points":
        return Points(*(column[mask] for column in self))

    @property
    def host(self) -> Tensor | None:
        return self.host_logits if self.host_logits.shape[1] else None


class Reservoir:
    """Keeps the rows of lowest priority in each stratum, however they are batched or spread.

    A table is a list of columns, the first two of which are priority and stratum.
    """

    def __init__(self, empty: list[Tensor], strata: int, capacity: int) -> None:
        self.empty, self.tables, self.capacity = empty, [empty], capacity
        # A row at or above its stratum's bar cannot stay. The extra stratum takes nothing.
        self.bar = torch.tensor([2.0] * strata + [-1.0], dtype=torch.float64)
        self._waiting = 0

    def add(self, table: list[Tensor]) -> None:
        self.tables.append(table)
        self._waiting += len(table[0])
        if self._waiting > self.capacity * (len(self.bar) - 1) // 2 or len(self.tables) > 1024:
            self.table()

    def table(self) -> list[Tensor]:
        """All that is kept, by stratum and then by priority."""
        columns = [torch.cat(parts) for parts in zip(*self.tables, strict=True)]
        order = columns[0].argsort(stable=True)
        stratum, again = columns[1][order].sort(stable=True)
        order = order[again]
        place = torch.arange(len(order)) - torch.searchsorted(stratum, stratum)
        last = place == self.capacity - 1
        self.bar[stratum[last]] = columns[0][order[last]]
        self.tables = [[column[order[place < self.capacity]] for column in columns]]
        self._waiting = 0
        return self.tables[0]

    def share(self) -> None:
        """Give every rank the reservoir of all the ranks' rows."""
        own, self.tables = self.table(), [self.empty]
        for table in distributed.each_rank(own):
            self.add(table)


class Sample:
    """Reads batches once, and keeps at most about 130,000 points, equally many of each class.

    Attributes:
        tally: The whole stream's points and evidence of each class, (2, C).
        scans: The number of scans so far, where the user does not name them.
    """

    def __init__(
        self,
        features: int,
        num_classes: int,
        ignore_index: int,
        *,
        host: bool,
        correlation: float,
        sync: bool,
    ) -> None:
        self.num_classes, self.ignore_index = num_classes, ignore_index
        self.correlation = correlation
        self.rank, self.ranks = distributed.placement(sync)
        self.generator = torch.Generator().manual_seed(self.rank)
        self.tally = torch.zeros(2, num_classes, dtype=torch.float64)
        self.scans = 0
        ids = torch.empty(0, dtype=torch.int64)
        empty = [
            ids.double(),
            ids,
            ids,
            torch.empty(0, features),
            torch.empty(0, num_classes * host),
        ]
        budget = min(_POINTS, _VALUES // (features + num_classes))
        self.reservoir = Reservoir(empty, num_classes, max(budget // num_classes, 256))

    def read(
        self,
        features: Tensor | Iterable[Any],
        labels: Tensor | None,
        groups: Tensor | None,
        check: Callable[..., tuple[Tensor, Tensor | None]],
    ) -> "Sample":
        """Take tensors, or batches of (features, labels[, groups]), each passed by `check`."""
        if labels is None and (isinstance(features, Tensor) or groups is not None):
            raise ValueError(
                "Expected features with labels, received no labels. Pass (features, labels), or "
                "one iterable of (features, labels) or (features, labels, groups) batches."
            )
        for batch in features if labels is None else [(features, labels, groups)]:
            if not (isinstance(batch, tuple | list) and len(batch) in (2, 3)):
                raise ValueError(
                    f"Expected each batch as (features, labels), received {describe(batch)}. "
                    "Pass a generator that picks them out."
                )
            checked = check(*(*batch, None)[:3], wait=True)
            self.add(batch[0].detach(), *checked, None)
        return self

    def add(
        self, features: Tensor, labels: Tensor, groups: Tensor | None, host_logits: Tensor | None
    ) -> Tensor:
        """Take one checked batch, and return the scan of each of its points, flat."""
        stratum = strata(features, labels, self.num_classes, self.ignore_index, training=False)
        if host_logits is not None:
            stratum = stratum.where(host_logits.amax(1).isfinite().flatten(), self.num_classes)
        self.tally += tally(features, stratum, groups, self.num_classes, self.correlation).cpu()
        if groups is None:
            # Interleaved as a DistributedSampler deals them, so neighbours stay neighbours.
            ids = scan_ids(features)
            groups = (ids + self.scans) * self.ranks + self.rank
            self.scans += int(ids[-1]) + 1 if len(ids) else 0
        groups, stratum = groups.flatten().cpu(), stratum.cpu()
        index = (stratum < self.num_classes).nonzero()[:, 0]
        priority = torch.rand(len(index), dtype=torch.float64, generator=self.generator)
        # Slices keep the copies small when one batch is the whole data set.
        for at, chance in zip(index.split(_POINTS), priority.split(_POINTS), strict=True):
            enters = chance < self.reservoir.bar[stratum[at]]
            at = at[enters]
            values = [
                torch.empty(len(at), 0) if t is None else rows(t, at.to(t.device)).float().cpu()
                for t in (features, host_logits)
            ]
            self.reservoir.add([chance[enters], stratum[at], groups[at], *values])
        return groups

    def finish(self) -> Points:
        """The sample of all the ranks' streams, reweighted to their class frequencies."""
        if self.ranks > 1:
            self.reservoir.share()
            (self.tally,) = distributed.total(self.tally)
        _, labels, groups, features, host_logits = self.reservoir.table()
        if not len(labels):
            raise ValueError(
                "Expected labelled points with finite features, received none. Check that the "
                f"data is not empty or used up, and that not all labels are {self.ignore_index}."
            )
        weights = self.tally[0] / labels.bincount(minlength=self.num_classes).clamp_min(1)
        return Points(features, host_logits, labels, groups, weights[labels].float())


def describe(batch: Any) -> str:
    """A batch's type and length, for an error message."""
    length = f" of {len(batch)}" if isinstance(batch, tuple | list | dict) else ""
    return f"a {type(batch).__name__}{length}"
