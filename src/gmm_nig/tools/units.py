"""Labelled points, counted by the independent units that a guarantee rests on."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.data import DataLoader, default_collate

from ..fitting.places import Signatures
from ..fitting.reader import Batch, Reader
from ..fitting.witnesses import Witnesses, sketch_at
from ..head import GMMNIGHead
from ..prediction import Prediction
from ..support.points import is_grid, rows, some_positions
from .copies import least_hashes, near_copies

__all__ = ["Counts", "count"]

_CLASSES, _POINTS = 16, 8192  # of a scan's signature
_TINY = 32  # points in a list that is taken for a scan


class Counts(NamedTuple):
    """A sparse table, in which a pair of a unit and a cell may recur.

    Attributes:
        unit, cell, points: Its columns, (R,). Units are numbered from 0.
        units: Their number.
        meaning: What was taken as the unit, in words.
    """

    unit: Tensor
    cell: Tensor
    points: Tensor
    units: int
    meaning: str


def count(
    head: GMMNIGHead,
    reader: Reader,
    cell: Callable[[Prediction, Tensor], Tensor],
    pieces: bool = False,
) -> Counts:
    """Count all ranks' labelled points by unit, and by `cell(flat prediction, labels)`.

    A unit is a group that the user named, or else a scan with its near copies.

    Args:
        pieces: Whether batches that are evidently no whole scans may pass for them.
    """
    ids, reals = torch.empty(0, dtype=torch.int64), torch.empty(0, dtype=torch.float32)
    tables, scans = [[ids, ids.int(), ids.int()]], []
    witnesses, (named, lists, tiny, single) = Witnesses(head.witnesses), (0, 0, 0, 0)
    for batch in reader:
        if batch.labels is None:
            raise ValueError("Expected labels, received none. Pass (inputs, labels) batches.")
        unnamed, layout = batch.groups is batch.scans, batch.layout
        if unnamed and layout.scans is None and not is_grid(batch.features) and len(batch.real):
            single = not (pieces or lists) and _batches_points(reader.loader, len(batch.real))
            lists, tiny = lists + 1, tiny + (len(batch.real) < _TINY)
            if single:
                break
        if not len(index := (batch.labels < head.num_classes).nonzero()[:, 0]):
            continue
        out = head.predict(*batch.observed).flat()
        cells = cell(out, batch.labels.clamp_max(head.num_classes - 1))[index]
        names, local = batch.groups[index].unique(return_inverse=True)
        size = int(cells.max()) + 1
        pairs, points = (local * size + cells).unique(return_counts=True)
        tables.append(
            [t.cpu() for t in (names[pairs // size], (pairs % size).int(), points.int())]
        )
        sketches = sketch_at(batch.features, index)
        witnesses.add(sketches.cpu(), layout.num_scans)
        named += not unnamed
        if unnamed:
            hashes = least_hashes(sketches, local, len(names))
            scans.append(
                [t.cpu() for t in (names, hashes, *_signatures(head, batch, index, local))]
            )

    ranks = reader.ranks
    (flags,) = ranks.total(torch.tensor([named, lists, tiny, single]))
    named, lists, tiny, single = flags.tolist()
    if single or (2 * tiny > lists and not pieces):
        received = "a DataLoader of single points" if single else f"under {_TINY} points a batch"
        raise ValueError(
            f"Expected whole scans, whose points fail together, received {received}. Pass a scan "
            "in each batch, or name each point's scan or place with groups=."
        )
    if witnesses.recognised(ranks):
        raise ValueError(
            "Expected scans that the head has never read, received some that fit, calibrate "
            "or adapt did, on which it errs too seldom. Keep other scans apart for this."
        )

    def pooled(parts: list[list[Tensor]], empty: list[Tensor]) -> list[Tensor]:
        own = [torch.cat(column) for column in zip(*parts, strict=True)] or empty
        parts.clear()
        return [torch.cat(column) for column in zip(*ranks.each(own), strict=True)]

    groups, cells, points = pooled(tables, [])
    names, hashes, means, counts, variance = pooled(scans, [ids, ids, reals, reals, reals])
    known, unit = groups.unique(return_inverse=True)
    if named and len(names):
        raise ValueError("Expected groups in every batch or in none, received them in some.")
    if not len(names):
        return Counts(unit, cells, points, len(known), "the groups that were named")
    signatures = Signatures(means, counts, (variance * counts).sum(0) / counts.sum(0).clamp_min(1))
    units, merged = near_copies(signatures, hashes).unique(return_inverse=True)
    meaning = f"{len(names)} " + ("batches of points, each taken as a scan" if lists else "scans")
    meaning += ", whose near copies count once" * (len(units) < len(names))
    return Counts(merged[names.argsort()][unit], cells, points, len(units), meaning)


def _batches_points(loader: object, points: int) -> bool:
    """Whether a DataLoader stacked as many items as its first batch has points."""
    if not (isinstance(loader, DataLoader) and loader.collate_fn is default_collate):
        return False
    return getattr(loader.batch_sampler, "batch_size", None) == points


def _signatures(head: GMMNIGHead, batch: Batch, index: Tensor, scans: Tensor) -> list[Tensor]:
    """The `Signatures` of the commonest classes, with the variances repeated for each scan."""
    assert batch.labels is not None
    common = head.mixture.points.argsort(descending=True, stable=True).to(index.device)
    size, count = min(len(common), _CLASSES), int(scans.max()) + 1
    some = some_positions(len(index), _POINTS * count, index.device)
    labels = common.argsort()[batch.labels[index[some]]]
    some, labels = some[labels < size], labels[labels < size]
    z = head.mixture.whiten(rows(batch.features, index[some])).float()
    with torch.autocast(z.device.type, enabled=False):
        means, counts, variance = Signatures.of(z, labels, scans[some], count, size)
    return [means, counts, variance.expand(count, -1)]
