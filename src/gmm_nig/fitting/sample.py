"""What one pass over a loader leaves behind, in bounded memory and whatever the loader's order."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..readout.neighbourhoods import SCALES, has_neighbourhoods
from ..readout.terms import Around, surroundings_at
from ..support.points import class_counts, flat, rows
from ..support.trees import tensors
from .reader import Batch, Reader
from .reservoir import Reservoir

__all__ = ["REHEARSED_SCANS", "Replay", "Rows", "Sample", "collect", "pick"]

_POINTS, _CLASS_POINTS, _SCANS, _SCAN_POINTS = 1 << 17, 20, 64, 2048
_VALUES = 1 << 25  # of each sample: 128 MB of float32
REHEARSED_SCANS, _REPLAY_BYTES = 32, 1 << 27
_GOLDEN = (5**0.5 - 1) / 2


class Rows(NamedTuple):
    """N points on the CPU.

    Attributes:
        labels: C for a point that has none.
        known: 1 where the label is the user's, and 0 where it is the model's own.
        sizes: The number of real points in the point's scan.
        features: (N, F).
        model, context, energy: As in `Terms`; all of width 0 if there are no logits.
    """

    labels: Tensor
    known: Tensor
    scans: Tensor
    groups: Tensor
    sizes: Tensor
    features: Tensor
    model: Tensor
    context: Tensor
    energy: Tensor

    def select(self, index: Tensor) -> "Rows":
        return Rows._make(column[index] for column in self)

    @property
    def around(self) -> Around | None:
        if not self.model.shape[1]:
            return None
        return self.model.float(), self.context.float(), self.energy[:, 0]


class Replay(NamedTuple):
    """A batch that is kept for rehearsal.

    Attributes:
        seeds: One for each of its scans, from their contents, (G,).
        scans: Each point's scan within the batch, (N,).
        positions, rows: Some points of each scan.
    """

    raw: Any
    seeds: Tensor
    scans: Tensor
    positions: Tensor
    rows: Rows


class Sample(NamedTuple):
    """All ranks' data, but only this rank's replays.

    Attributes:
        points: Equally many of each class, by class and then in a random order.
        weights: How many points of the stream each of those stands for.
        counts: The stream's points and evidence of each class, (2, C).
        scans: Evenly spread points of some scans, labelled or not, as prediction meets them.
        traits: Whether the scans have coordinates, a mask, neighbourhoods, and any size.
    """

    points: Rows
    weights: Tensor
    counts: Tensor
    scans: Rows
    num_scans: int
    replays: list[Replay]
    traits: tuple[bool, ...]


def collect(reader: Reader, width: int, correlation: float) -> Sample:
    """Read the loader once. A batch with no labels takes those of the model."""
    classes, ranks = reader.num_classes, reader.ranks
    budget = min(_POINTS, _VALUES // (width + 2 * classes))
    ids, half = torch.empty(0, dtype=torch.int64), torch.empty(0, 0, dtype=torch.float16)
    empty = [ids.double(), *[ids] * 6, half.float(), half, half, half.float()]
    per_scan = max(min(_SCAN_POINTS, budget // _SCANS), 64)
    points = Reservoir(empty, classes, max(budget // classes, _CLASS_POINTS))
    scans = Reservoir(empty, 1, _SCANS * per_scan)
    counts, totals = torch.zeros(2, classes, dtype=torch.float64), torch.zeros(5).long()
    replays: list[Replay] = []
    for batch in reader:
        layout, labels = batch.layout, _labels(batch, reader)
        local = layout.scan_ids(labels.device)
        counts += class_counts(labels, local, layout.num_scans, classes, correlation).cpu()
        local, labels, real = local.cpu(), labels.cpu(), batch.real.cpu()
        index, rank, sizes = _ranked(local, real, layout.num_scans)
        local, labels = local[index], labels[index]
        # Seeds come from contents, so that the sample depends on no order, batch size or rank.
        seeds = torch.zeros_like(sizes).index_add(0, local, _mix(rank * (classes + 1) + labels))
        priority, first = _uniform(seeds[local] + rank), _uniform(seeds)
        enters = priority < points.bar[labels]
        # The same positions in every scan, so that copies of a scan give the same points.
        spread = (rank.double() * _GOLDEN).frac() * sizes[local] < per_scan
        sampled = spread & (first[local] < scans.bar[0])
        chosen = enters | sampled
        table = pick(batch, reader, index[chosen])
        points.add([priority[enters], labels[enters], *table.select(enters[chosen])])
        table = table.select(sampled[chosen])
        scans.add([first[local[sampled]], 0 * table.labels, *table])
        if batch.copy is not None and sampled.any():
            ids = layout.scan_ids(batch.real.device).cpu()
            replays.append(Replay(batch.copy, seeds, ids, index[sampled], table))
            replays = _first(replays, -(-REHEARSED_SCANS // ranks.size))
        sized = layout.mask is not None or len(layout.shape) == 1
        traits = layout.coords is not None, layout.mask is not None, has_neighbourhoods(layout)
        totals += torch.tensor([int((sizes > 0).sum()), *traits, sized and reader.has_model])
    kept, whole = (Rows(*reservoir.shared(ranks)[2:]) for reservoir in (points, scans))
    (counts,), (totals,) = ranks.total(counts), ranks.total(totals)
    if not len(kept.labels):
        raise ValueError(
            "Expected labelled points with finite features, received none. Check that the data is "
            f"not empty, masked or used up, and that not all labels are {reader.ignore_index}."
        )
    weights = (counts[0] / kept.labels.bincount(minlength=classes).clamp_min(1)).float()
    traits_of_all = tuple((totals[1:] > 0).tolist())
    return Sample(
        kept, weights[kept.labels], counts, whole, int(totals[0]), replays, traits_of_all
    )


def pick(batch: Batch, reader: Reader, index: Tensor) -> Rows:
    """The real points at flat positions `index`."""
    index, layout = index.to(batch.real.device), batch.layout
    sizes = layout.spread(layout.total(batch.real.long()))
    ids = [column[index] for column in (_labels(batch, reader), batch.scans, batch.groups, sizes)]
    ids.insert(1, torch.full_like(index, batch.labels is not None))
    features = rows(batch.features, index).float()
    model, context, energy = features[:, :0], features[:, None, :0].expand(-1, SCALES, 0), None
    if batch.logits is not None:
        valid = torch.arange(reader.num_classes, device=index.device) != reader.ignore_index
        model, context, energy = surroundings_at(batch.logits, valid, batch.real, layout, index)
    energy = features[:, :0] if energy is None else energy[:, None]
    return Rows(*(t.cpu() for t in (*ids, features, model.half(), context.half(), energy)))


def _labels(batch: Batch, reader: Reader) -> Tensor:
    if batch.labels is not None:
        return batch.labels
    if batch.logits is None:
        raise ValueError(
            "Expected labels, or a model's logits to stand in for them, received neither. Pass "
            "(features, labels) batches, or wrap a model that has a classifier."
        )
    ignored = torch.arange(reader.num_classes, device=batch.real.device) == reader.ignore_index
    own = flat(batch.logits).masked_fill(ignored, -torch.inf).argmax(1)
    return own.where(batch.real, reader.num_classes)


def _ranked(scans: Tensor, real: Tensor, num_scans: int) -> tuple[Tensor, Tensor, Tensor]:
    """The real points scan by scan, each one's place in its scan, and the scans' sizes."""
    index = real.nonzero()[:, 0]
    if (scans[1:] < scans[:-1]).any():
        index = index[scans[index].argsort(stable=True)]
    sizes = scans[index].bincount(minlength=num_scans)
    return index, torch.arange(len(index)) - (sizes.cumsum(0) - sizes)[scans[index]], sizes


def _mix(keys: Tensor) -> Tensor:
    """A hash of int64 keys, by multiplications that wrap around and shifts."""
    keys = (keys + 1) * 0x2545F4914F6CDD1D
    keys = (keys ^ keys >> 31) * 0x5851F42D4C957F2D
    return keys ^ keys >> 29


def _uniform(keys: Tensor) -> Tensor:
    return (_mix(keys) & 2**52 - 1).double() / 2**52


def _first(replays: list[Replay], scans: int) -> list[Replay]:
    """The batches with the first scans in a random order, as far as their memory allows."""
    kept: list[Replay] = []
    memory = 0
    for replay in sorted(replays, key=lambda replay: float(_uniform(replay.seeds).min())):
        memory += sum(tensor.numel() * tensor.element_size() for tensor in tensors(replay.raw))
        if scans <= 0 or (kept and memory > _REPLAY_BYTES):
            break
        kept.append(replay)
        scans -= len(replay.seeds)
    return kept
