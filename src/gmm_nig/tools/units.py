"""Labelled points, counted by the independent units that a guarantee rests on."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..attach.handle import Step
from ..fitting.reader import Groups
from ..prediction import Prediction
from ..support.identity import digests, recognises
from ..support.precision import on_cpu
from .source import Source, head_of, reader_of


class Counts(NamedTuple):
    """A sparse table on the CPU, in which a pair of a unit and a cell may recur.

    Attributes:
        unit, cell, points: Its columns, (R,). Units are numbered from 0.
        units: Their number.
    """

    unit: Tensor
    cell: Tensor
    points: Tensor
    units: int


def count(
    source: Source,
    loader: Iterable[Any],
    step: Step | None,
    groups: Groups | None,
    cell: Callable[[Prediction, Tensor], Tensor],
) -> Counts:
    """Count all ranks' labelled points by unit, and by `cell(flat prediction, labels)`."""
    if groups is None:
        raise ValueError(
            "Expected groups= to name the independent units of the guarantee, received "
            "None. Pass a function that gives a batch's drive, room or site, such as "
            'lambda batch: batch["sequence"]; or "scan" if no two scans show the same place.'
        )
    head = head_of(source)
    reader = reader_of(source, loader, step, groups)
    nothing = torch.empty(0, dtype=torch.int64, device="cpu")
    tables, seen = [[nothing] * 3], [nothing]
    for batch in reader:
        if batch.labels is None:
            raise ValueError("Expected labels, received none. Pass (inputs, labels) batches.")
        if callable(groups) and batch.groups is None:
            raise ValueError("Expected groups(batch) to name the batch's units, received None.")
        if not len(index := (batch.labels < head.num_classes).nonzero()[:, 0]):
            continue
        with torch.no_grad():
            out = head._predict(batch.observed).flat()
        cells = cell(out, batch.labels.clamp_max(head.num_classes - 1))[index]
        units = batch.scans if batch.groups is None else batch.groups
        names, local = units[index].unique(return_inverse=True)
        size = int(cells.max()) + 1
        pairs, points = (local * size + cells).unique(return_counts=True)
        tables.append([t.cpu() for t in (names[pairs // size], pairs % size, points)])
        seen.append(digests(batch.labels, batch.observed.layout).cpu())
    with on_cpu():
        if recognises(head.digests, *reader.ranks.joined([torch.cat(seen)])):
            raise ValueError(
                "Expected scans that the head has never read, received some that it was fitted, "
                "calibrated or trained on, where it errs too seldom. Keep other scans for this."
            )
        units, cells, points = reader.ranks.joined(
            [torch.cat(c) for c in zip(*tables, strict=True)]
        )
        names, unit = units.unique(return_inverse=True)
    return Counts(unit, cells, points, len(names))
