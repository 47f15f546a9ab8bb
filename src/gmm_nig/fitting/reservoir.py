"""A bounded sample of a stream of rows."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..support.collectives import Ranks


class Reservoir:
    """Keeps the rows of lowest priority in each stratum, however they are batched or spread.

    A table is a list of columns on the CPU. The first two are priority, below 1, and stratum.

    Attributes:
        bar: A row at or above its stratum's bar cannot stay. One extra stratum takes nothing.
    """

    def __init__(self, empty: Sequence[Tensor], strata: int, capacity: int) -> None:
        self.tables, self.capacity = [list(empty)], capacity
        self.bar = torch.tensor([2.0] * strata + [-1.0], dtype=torch.float64)
        self._waiting = 0

    def add(self, table: Sequence[Tensor]) -> None:
        self.tables.append(list(table))
        self._waiting += len(table[0])
        if self._waiting > self.capacity * (len(self.bar) - 1) // 2 or len(self.tables) > 1024:
            self.table()

    def table(self) -> list[Tensor]:
        """All that is kept, by stratum and then by priority."""
        filled = [table for table in self.tables if len(table[0])] or self.tables[:1]
        columns = list(zip(*filled, strict=True))
        del filled, self.tables  # so that each column is freed as soon as it is copied
        priority, order = torch.cat(columns[0]).sort(stable=True)
        stratum, again = torch.cat(columns[1])[order].sort(stable=True)
        place = torch.arange(len(order)) - torch.searchsorted(stratum, stratum)
        last = place == self.capacity - 1
        self.bar[stratum[last]] = priority[again[last]]
        kept = order[again[place < self.capacity]]
        self.tables = [[torch.cat(columns.pop(0))[kept] for _ in range(len(columns))]]
        self._waiting = 0
        return self.tables[0]

    def shared(self, ranks: Ranks) -> list[Tensor]:
        """The table of all the ranks' rows."""
        own = self.table()
        if ranks.size > 1:
            self.tables = [[column[:0] for column in own]]
            for table in ranks.each(own):
                self.add(table)
        return self.table() if ranks.size > 1 else own
