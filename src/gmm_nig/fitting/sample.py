"""What one pass over a loader leaves behind, in bounded memory and whatever the loader's order."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import formulas as f
from .. import kernels
from ..kernels.plain.readout import softmax_terms
from ..support.identity import DIGESTS, digests, remember
from ..support.layout import Layout
from ..support.points import class_counts, mix, positions_within, rows, some_positions
from ..support.precision import on_cpu
from ..support.trees import tensors
from .reader import Batch, Reader
from .reservoir import Reservoir

_POINTS, _CLASS_POINTS, _SCANS, _SCAN_POINTS = 1 << 17, 20, 64, 2048
_VALUES = 1 << 25  # of each sample: 128 MB of float32
KEPT_SCANS = 32  # that can be read again
_KEPT_BYTES = {True: 1 << 27, False: 1 << 29}  # of a model's inputs, and of features
_GOLDEN = (5**0.5 - 1) / 2
_QUERIES, _STRIDE, _NEIGHBOUR = 96, 8, 4  # the 4th nearest of every 8th point is about the 32nd
VOXEL_RADII = 4.0  # the middle voxel's side, in median distances to that neighbour


class Rows(NamedTuple):
    """N points on the CPU.

    Attributes:
        labels: The user's where `known` is 1, and else the model's own; C if there is neither.
        groups: The point's place as the user named it, or else its scan.
        sizes: The number of real points in the point's scan.
        features: (N, F).
        resizing: On an image, what resizing to the labels' size adds to the features.
        model, context, energy: h, (N, C); `formulas.context_of` at each scale, (N, S, C); and the
            middle scale's energy, (N, 1). All have a width of 0 if there are no logits.
    """

    labels: Tensor
    known: Tensor
    scans: Tensor
    groups: Tensor
    sizes: Tensor
    features: Tensor
    resizing: Tensor
    model: Tensor
    context: Tensor
    energy: Tensor

    def select(self, index: Tensor) -> "Rows":
        return Rows._make(column[index] for column in self)

    def with_logits(self, logits: Tensor, valid: Tensor) -> "Rows":
        """With these logits, (N, C), and each point as its own neighbourhood."""
        _, model, energy, _ = softmax_terms(logits, valid)
        context = f.context_of(model.exp()).half()[:, None].expand(-1, f.SCALES, -1)
        return self._replace(model=model.half(), context=context, energy=energy)


class Kept(NamedTuple):
    """A batch that can be read again.

    Attributes:
        seeds: One for each of its scans, from their contents, (G,).
        first: The number of its first scan.
        scans: Each point's scan within the batch, (N,).
        positions, rows: Some points of each scan.
    """

    raw: Any
    seeds: Tensor
    first: int
    scans: Tensor
    positions: Tensor
    rows: Rows


class Sample(NamedTuple):
    """All ranks' data, but only this rank's `kept` batches.

    Attributes:
        points: Equally many of each class, in a random order. On an image each stands for one of
            the labels' pixels.
        weights: How many points of the stream each of those stands for.
        counts: The stream's points and effective points, without and with labels: (2, 2, C).
        scans: Evenly spread points of some scans, as prediction meets them.
        digests: A table of the labelled scans.
        voxel: The side of the middle voxel; NaN with no coordinates.
        named: Whether the user named the places.
    """

    points: Rows
    weights: Tensor
    counts: Tensor
    scans: Rows
    kept: list[Kept]
    digests: Tensor
    voxel: float
    num_scans: int
    has_coords: bool
    has_mask: bool
    has_neighbourhoods: bool
    named: bool


def collect(batches: Iterable[Batch], reader: Reader, width: int, correlation: float) -> Sample:
    """Read the batches once. A point with no label takes the model's."""
    classes, ranks, kept = reader.num_classes, reader.ranks, list[Kept]()
    budget = min(_POINTS, _VALUES // (width + 2 * classes))
    per_scan = max(min(_SCAN_POINTS, budget // _SCANS), 64)
    with on_cpu():
        ids, half = torch.empty(0, dtype=torch.int64), torch.empty(0, 0, dtype=torch.float16)
        empty = [ids.double(), *[ids] * 6, half.float(), half.bfloat16(), half, half, half.float()]
        points = Reservoir(empty, 2 * classes, max(budget // classes, _CLASS_POINTS))
        scans = Reservoir(empty, 1, _SCANS * per_scan)
        counts, totals = (torch.zeros(s, dtype=torch.float64) for s in ((2, 2 * classes), 7))
        seen = [ids]
    for batch in batches:
        with on_cpu():
            layout, device = batch.observed.layout, batch.real.device
            voxel = (
                float(voxel_size(layout, batch.real)) if layout.coords is not None else math.nan
            )
            cells = cells_of(torch.tensor(voxel, dtype=torch.float32).nan_to_num(1).to(device))
            local, real = layout.scan_ids(device).cpu(), batch.real.cpu()
            index = real.nonzero()[:, 0]
            local, rank = local[index], positions_within(local[index])
            sizes = local.bincount(minlength=layout.num_scans)
            strata = _strata(batch, batch.labels, reader).cpu()[index]
            # Seeds come from contents, so that the sample depends on no order, batch size or rank.
            seeds = torch.zeros_like(sizes).index_add(0, local, mix(rank << 16 | strata))
            draws, first = seeds[local] + rank, _uniform(seeds)

            # The same positions in every scan, so that copies of a scan give the same points.
            spread = (rank.double() * _GOLDEN).frac() * sizes[local] < per_scan
            spread = (spread & (first[local] < scans.bar[0])).nonzero()[:, 0]

            given, offsets = batch.given, None
            if given is not None and given.shape != layout.shape:
                chances = torch.stack([_uniform(mix(draws) + axis) for axis in (0, 1)]).float()
                labels, offsets = _pixels(
                    given, layout.shape, index.to(device), chances.to(device)
                )
                fine = _strata(batch, labels, reader).cpu()[index]
            else:
                fine = strata
            counts += class_counts(fine, local, layout.num_scans, 2 * classes, correlation)
            priority = _uniform(draws)
            enters = (priority < points.bar[fine]).nonzero()[:, 0]

            if offsets is not None:
                offsets = torch.cat([offsets[enters], offsets.new_full((len(spread), 2), 0.5)])
            chosen = index[torch.cat([enters, spread])]
            table = pick(
                batch, reader, chosen, cells, offsets, torch.cat([fine[enters], strata[spread]])
            )
            points.add(
                [priority[enters], fine[enters], *(column[: len(enters)] for column in table)]
            )
            table = Rows._make(column[len(enters) :].clone() for column in table)
            scans.add([first[local[spread]], 0 * table.labels, *table])
            if (
                batch.raw is not None
                and len(spread)
                and (reader.has_model or layout.has_neighbourhoods())
            ):
                start, within = int(batch.scans.min()), layout.scan_ids(device).cpu()
                kept.append(Kept(batch.raw, seeds, start, within, index[spread], table))
                kept = _first(kept, -(-KEPT_SCANS // ranks.size), _KEPT_BYTES[reader.has_model])
            if batch.labels is not None:
                seen = [torch.cat([*seen, digests(batch.labels, layout).cpu()])[-DIGESTS[0] :]]
            count, sized = int((sizes > 0).sum()), not math.isnan(voxel)
            flags = [part is not None for part in (layout.coords, layout.mask)]
            flags.append(batch.groups is not None or reader.groups == "scan")
            sums = count * sized, count * math.log(voxel) if sized else 0
            totals += torch.tensor([count, *sums, layout.has_neighbourhoods(), *flags]).double()
    with on_cpu():
        stratified, even = (Rows(*reservoir.shared(ranks)[2:]) for reservoir in (points, scans))
        counts, totals = ranks.total(counts, totals)
        if not len(stratified.labels):
            raise ValueError(
                "Expected labelled points with finite features, received none. Check that the "
                "data is not empty, masked or used up, and that not all labels are "
                f"{reader.ignore_index}."
            )
        strata = stratified.known * classes + stratified.labels
        weights = (counts[0] / strata.bincount(minlength=2 * classes).clamp_min(1)).float()
        remember(seen_table := torch.zeros(DIGESTS, dtype=torch.float32), seen[0], ranks)
        count, sized, logs, around, coords, mask, named = totals.tolist()
        return Sample(
            *(stratified, weights[strata], counts.view(2, 2, classes), even, kept, seen_table),
            voxel=math.exp(logs / sized) if sized else math.nan,
            num_scans=int(count),
            has_coords=coords > 0,
            has_mask=mask > 0,
            has_neighbourhoods=around > 0,
            named=named > 0,
        )


def voxel_size(layout: Layout, real: Tensor) -> Tensor:
    """The side of the middle voxel, from the spacing of the points; NaN if they are too few."""
    assert layout.coords is not None
    coords, scans, count = layout.coords, layout.scan_ids(real.device), real.shape[0]
    queries, others = (
        some_positions(count, n, real.device) for n in (_QUERIES, count // _STRIDE + 1)
    )
    apart = torch.where(real[others] & (scans[queries, None] == scans[others]), 0.0, math.inf)
    for axis in (coords - coords[queries[:1]].nan_to_num(0, 0, 0)).float().unbind(1):
        apart = apart + (axis[queries, None] - axis[others]).square()
    apart = F.pad(apart.where(apart > 0, math.inf), (0, _NEIGHBOUR), value=math.inf)
    radii = apart.topk(_NEIGHBOUR, largest=False).values[:, -1].sqrt()
    return VOXEL_RADII * radii.where(real[queries] & (radii < math.inf), math.nan).nanmedian()


def cells_of(voxel: Tensor) -> Tensor:
    """1 / each scale's voxel size, from the middle one's."""
    return torch.stack([1 / (size * voxel) for size in f.VOXELS])


def pick(
    batch: Batch,
    reader: Reader,
    index: Tensor,
    cells: Tensor,
    offsets: Tensor | None = None,
    strata: Tensor | None = None,
) -> Rows:
    """The real points at flat positions `index`.

    Args:
        offsets: Where in its cell of an image each point is to stand, from 0 to 1, (n, 2).
    """
    (features, _, layout), classes = batch.observed, reader.num_classes
    index = index.to(device := batch.real.device)
    strata = _strata(batch, batch.labels, reader)[index] if strata is None else strata
    labels, known = (strata % classes).where(strata < 2 * classes, classes), strata // classes == 1
    groups = batch.scans if batch.groups is None else batch.groups
    sizes = layout.spread(layout.total(batch.real.long()))
    ids = labels, known.long(), *(column[index] for column in (batch.scans, groups, sizes))
    x = rows(features, index).float()
    corners, shares = index[None], x.new_ones(1, len(index), 1)
    if offsets is not None:
        corners, shares = _corners(layout.shape, index, offsets.to(device), batch.real)

    def blended(values: Tensor) -> Tensor:
        if offsets is None:
            return values
        return (
            (values.unflatten(0, corners.shape).flatten(2) * shares)
            .sum(0)
            .view(-1, *values.shape[1:])
        )

    at, resizing = corners.flatten(), x[:, :0]
    if len(layout.shape) == 3 and layout.has_windows():
        resizing = blended(rows(features, at).float()) - x
    model, context, energy = x[:, :0], x[:, None, :0].expand(-1, f.SCALES, 0), x[:, :0]
    if batch.logits is not None:
        valid = torch.arange(classes, device=device) != reader.ignore_index
        model, around = surroundings(
            batch.logits, valid, at, layout._replace(mask=batch.real), cells
        )
        model = blended(model).log_softmax(1).clamp_min(f.LOG_FLOOR)
        context = blended(f.context_of(around[..., :-1]))
        energy = blended(around[:, f.SCALES // 2, -1:])
    columns = *ids, x, resizing.bfloat16(), model.half(), context.half(), energy
    return Rows(*(column.cpu() for column in columns))


def surroundings(
    logits: Tensor, valid: Tensor, index: Tensor, layout: Layout, cells: Tensor
) -> tuple[Tensor, Tensor]:
    """h of the points at `index`, (n, C), and `kernels.means_at` around them, (n, S, C + 1)."""
    _, model, energy, _ = softmax_terms(rows(logits, index).float(), valid)
    if layout.has_neighbourhoods():
        return model, kernels.means_at(logits, valid, index, layout, cells)
    return model, torch.cat([model.exp(), energy], 1)[:, None].expand(-1, f.SCALES, -1)


def _strata(batch: Batch, labels: Tensor | None, reader: Reader) -> Tensor:
    """For each point: the model's label, or C + the user's, or 2·C if there is neither."""
    classes, logits = reader.num_classes, batch.logits
    if labels is None and logits is None:
        raise ValueError(
            "Expected labels, or a model's logits to stand in for them, received neither. Pass "
            "(features, labels) batches, or wrap a model that has a classifier."
        )
    strata = torch.full_like(batch.scans, 2 * classes) if labels is None else labels + classes
    if logits is not None:
        index = ((strata == 2 * classes) & batch.real).nonzero()[:, 0]
        ignored = torch.arange(classes, device=index.device) == reader.ignore_index
        strata[index] = rows(logits, index).masked_fill(ignored, -math.inf).max(1).indices
    return strata


def _pixels(
    given: Tensor, shape: tuple[int, ...], index: Tensor, chances: Tensor
) -> tuple[Tensor, Tensor]:
    """A pixel of a larger image of labels for each of the cells `index`, by chances, (2, n).

    Returns:
        Flat labels for the whole grid, and where in its cell each pixel's centre is, (n, 2).
    """
    (image, *cell), pixel, offsets = torch.unravel_index(index, shape), [], []
    for axis, side in enumerate(given.shape[1:]):
        scale = side / shape[1 + axis]
        pixel.append(((cell[axis] + chances[axis]) * scale).long().clamp_max(side - 1))
        offsets.append(((pixel[-1] + 0.5) / scale - cell[axis]).clamp(0, 1).float())
    labels = given.new_zeros(math.prod(shape)).index_put_((index,), given[(image, *pixel)])
    return labels, torch.stack(offsets, 1).cpu()


def _corners(
    shape: tuple[int, ...], index: Tensor, offsets: Tensor, real: Tensor
) -> tuple[Tensor, Tensor]:
    """The four cells, (4, n), and their shares, (4, n, 1), that bilinear resizing blends."""
    image, *cell = torch.unravel_index(index, shape)
    ends, shares = [], []
    for axis, away in enumerate((offsets - 0.5).T):
        other = (cell[axis] + away.sign().long()).clamp(0, shape[1 + axis] - 1)
        ends.append(torch.stack([cell[axis], other]))
        shares.append(torch.stack([1 - away.abs(), away.abs()]))
    corners = ((image * shape[1] + ends[0][:, None]) * shape[2] + ends[1]).flatten(0, 1)
    return corners.where(real[corners], index), (shares[0][:, None] * shares[1]).view(4, -1, 1)


def _uniform(keys: Tensor) -> Tensor:
    return (mix(keys) & 2**52 - 1).double() / 2**52


def _first(batches: list[Kept], scans: int, room: int) -> list[Kept]:
    """The batches with the first scans in a random order, as far as their memory allows."""
    kept: list[Kept] = []
    for batch in sorted(batches, key=lambda batch: float(_uniform(batch.seeds).min())):
        room -= sum(tensor.numel() * tensor.element_size() for tensor in tensors(batch.raw))
        if scans <= 0 or (kept and room < 0):
            break
        kept.append(batch)
        scans -= len(batch.seeds)
    return kept
