"""The readout on the CPU: decides which terms count, and runs the passes in order."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ... import formulas as f
from ...support.layout import Layout, Pass
from ...support.points import planes
from ..parameters import SUMS, Mixture, Weights
from ..plain.readout import cells_of
from .density import prepare
from .finish import STATE, finish, judge
from .lanes import BLOCK, LANES
from .launch import allocate, floats, fresh, run
from .measure import HEADER, measure, softmax_rows
from .neighbourhoods import empty_rows, sum_around

_SPANS = 512, 1536  # points that are sorted by class together: enough to fill tiles, yet in cache


class _Plan(NamedTuple):
    valid: np.ndarray  # the classes that get a probability
    present: np.ndarray  # those of them that have statistics
    scales: tuple[bool, ...]  # whether each is needed
    uniform: float
    first_valid: int
    shortlist: int  # 0 if all classes are scored
    incomplete: bool  # whether a valid class has no statistics
    corrected: bool  # whether R is not zero
    novelty: bool  # whether the novelty needs the middle scale
    surrounded: bool  # whether any scale is needed


class _MeasureTiles(NamedTuple):
    x: np.ndarray
    scores: np.ndarray
    density: np.ndarray
    logits: np.ndarray
    summary: np.ndarray
    z: np.ndarray  # a span's tiles
    probs: np.ndarray
    z_rows: np.ndarray  # a span's z, a row for each point
    pairs: np.ndarray
    ends: np.ndarray
    index: np.ndarray  # type: ignore[assignment]
    sums: np.ndarray


class _FinishTiles(NamedTuple):
    density: np.ndarray
    logits: np.ndarray
    model: np.ndarray
    evidence: np.ndarray
    around: np.ndarray
    state: np.ndarray
    index: np.ndarray  # type: ignore[assignment]


def predict(
    observed: Pass, mixture: Mixture, buffers: Weights, shortlist: int, out: list[Tensor]
) -> None:
    """Fill out, which is contiguous, with the fields of a prediction."""
    features, logits, layout = observed
    weights: Any = Weights._make(floats(tensor.contiguous()) for tensor in buffers)
    plan, model = _plan(weights, 0 if logits is None else shortlist), prepare(mixture)
    (classes, dims), count, size = weights.means.shape, out[0].numel(), plan.shortlist
    real, scans, width = _real(layout, count), _scans(layout), _whole_blocks(classes + 2)
    x, probs = floats(planes(features)), fresh(planes(out[1]))
    given = np.empty((0, 0, 0), np.float32) if logits is None else floats(planes(logits))
    values = empty_rows(count if plan.surrounded and layout.has_neighbourhoods() else 0, width)
    rows = HEADER + 2 * size + plan.corrected * min(classes, dims)
    records = empty_rows(len(real) // LANES * rows, LANES).reshape(-1, rows, LANES)
    span = min(max(8 * classes, _SPANS[0]), _SPANS[1], len(real)) // LANES if size else 1
    sums: list[np.ndarray] = []

    def first_tiles() -> _MeasureTiles:
        padded, scores = _whole_blocks(dims), len(model.mean) // (classes if size else 1)
        *tiles, z, p, z_rows = allocate(
            *(max(x.shape[1], padded), scores, classes, classes, SUMS + 1),
            *(span * dims, span * width, span * padded),
        )
        spans = z.reshape(span, -1, LANES), p.reshape(span, -1, LANES), z_rows.reshape(-1, padded)
        numbers = (np.empty(n, np.int64) for n in (span * LANES * size, classes + 1, LANES))
        sums.append(total := np.zeros((layout.num_scans, dims + classes + SUMS)))
        return _MeasureTiles._make([*tiles, *spans, *numbers, total])

    def second_tiles() -> _FinishTiles:
        tiles = allocate(classes, classes, classes, classes, width, STATE + classes)
        return _FinishTiles._make([*tiles, np.empty(LANES, np.int64)])

    known = weights, plan
    inputs = x, given, scans, real
    run(measure, count, first_tiles, model, *known, *inputs, probs, values, (records,))
    judged = np.empty((layout.num_scans, 3 + classes), np.float32)
    run(judge, len(judged), int, weights, plan, sum(sums[1:], sums[0]), judged)
    around = values, np.empty((0, 0), np.int64)
    if len(values):
        wanted = np.flatnonzero(plan.scales)
        around = sum_around(values, real, scans, layout, cells_of(buffers), wanted)
    labels, *summaries = (tensor.numpy().reshape(-1) for tensor in (out[0], *out[2:]))
    results = records, labels, tuple(summaries)
    run(finish, count, second_tiles, *known, given, scans, real, judged, around, probs, results)


def means_at(
    logits: Tensor, valid: Tensor, index: Tensor, layout: Layout, cells: Tensor
) -> Tensor:
    """See `plain.neighbourhoods.means_at`."""
    classes, count = logits.shape[1], logits.numel() // logits.shape[1]
    real, values = _real(layout, count), empty_rows(count, _whole_blocks(classes + 2))

    def tiles() -> tuple[np.ndarray, ...]:
        return tuple(allocate(classes, values.shape[1], 2))

    included = valid.expand(classes).numpy().astype(bool)
    run(softmax_rows, count, tiles, floats(planes(logits)), included, real, values)
    table, slots = sum_around(values, real, _scans(layout), layout, cells, range(f.SCALES))
    sums = torch.from_numpy(table[slots[:, index.numpy()].T, : classes + 2])
    return sums[..., :-1] / sums[..., -1:].clamp_min(1)


def _plan(weights: Any, shortlist: int) -> _Plan:
    w, v = weights.shared.tolist(), weights.classwise.T
    valid, present = v[f.VALID] > 0, v[f.PRESENT] > 0
    offered, scored = int(np.count_nonzero(valid)), int(np.count_nonzero(present))
    novelty = any(w[f.ENERGY_WEIGHT : f.CONTRAST_WEIGHT + 1])
    scales = tuple(
        bool(w[f.CONTEXT + s] or w[f.BASE_CONTEXT + s] or (novelty and s == f.SCALES // 2))
        for s in range(f.SCALES)
    )
    return _Plan(
        *(valid, present, scales),
        uniform=1 / max(offered, 1),
        first_valid=int(valid.argmax()),
        shortlist=shortlist if shortlist < scored else 0,
        incomplete=scored < offered,
        corrected=bool(np.count_nonzero(weights.correction)),
        novelty=novelty,
        surrounded=any(scales),
    )


def _whole_blocks(size: int) -> int:
    return size + -size % BLOCK


def _real(layout: Layout, count: int) -> np.ndarray:
    """1 or 0 for each lane of each tile."""
    real = np.zeros(count + -count % LANES, np.float32)
    real[:count] = 1 if layout.mask is None else layout.mask.numpy()
    return real


def _scans(layout: Layout) -> tuple[np.ndarray, int]:
    if layout.scans is None:
        return np.empty(0, np.int64), max(layout.run(), 1)
    ids = np.ascontiguousarray(layout.scans.numpy(), np.int64)
    if not 0 <= ids.min() <= ids.max() < layout.num_scans:
        raise IndexError(
            f"Expected scans from 0 to {layout.num_scans - 1}, received {ids.min()} to "
            f"{ids.max()}. Build the layout with Layout.of."
        )
    return ids, len(ids)
