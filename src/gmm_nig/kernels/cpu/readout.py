"""The readout on the CPU: decides which terms count, and runs the passes in order."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..parameters import Constants, Mixture, Points, Weights
from .density import prepare
from .finish import STATE, finish, judge
from .lanes import BLOCK, LANES
from .launch import allocate, floats, fresh, run
from .measure import HEADER, measure, softmax_rows
from .neighbourhoods import empty_rows, sum_around

__all__ = ["neighbourhood_sums", "predict"]

_SPANS = 512, 1536  # points that are sorted by class together: enough to fill tiles, yet in cache


class _Plan(NamedTuple):
    constants: Constants
    valid: np.ndarray  # the classes that get a probability
    present: np.ndarray  # those of them that have statistics
    prior: np.ndarray
    log_prior: np.ndarray
    scales: np.ndarray  # whether each is needed
    uniform: float
    first_valid: int
    shortlist: int  # 0 if all classes are scored
    borrows: bool  # whether a class keeps the model's probability
    weighted: bool  # whether the densities have a weight
    corrected: bool  # whether R is not zero
    clues: bool  # whether the novelty needs the middle scale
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
    evidence: np.ndarray
    around: np.ndarray
    state: np.ndarray
    index: np.ndarray  # type: ignore[assignment]


def predict(
    features: Tensor,
    logits: Tensor | None,
    points: Points,
    mixture: Mixture,
    buffers: Weights,
    constants: Constants,
    shortlist: int,
    out: list[Tensor],
) -> None:
    """Fill out with probabilities, (B, C, S), then contiguous labels and five summaries."""
    weights: Any = Weights._make(floats(t.contiguous()) if t.ndim else float(t) for t in buffers)
    plan, model = _plan(weights, constants, shortlist, logits is not None), prepare(mixture)
    (classes, dims), count, size = weights.means.shape, out[1].numel(), plan.shortlist
    real, scans, width = _real(points, count), _scans(points), _whole_blocks(classes + 2)
    x, probs = floats(features), fresh(out[0])
    given = np.empty((0, 0, 0), np.float32) if logits is None else floats(logits)
    values = empty_rows(count if plan.surrounded and points.scales else 0, width)
    rows = HEADER + 2 * size + plan.corrected * min(classes, dims)
    records = empty_rows(len(real) // LANES * rows, LANES).reshape(-1, rows, LANES)
    span = min(max(8 * classes, _SPANS[0]), _SPANS[1], len(real)) // LANES if size else 1
    sums: list[np.ndarray] = []

    def first_tiles() -> _MeasureTiles:
        padded, scores = _whole_blocks(dims), len(model.mean) // (classes if size else 1)
        *tiles, z, p, z_rows = allocate(
            *(max(x.shape[1], padded), scores, classes, classes, 5),
            *(span * dims, span * width, span * padded),
        )
        spans = z.reshape(span, -1, LANES), p.reshape(span, -1, LANES), z_rows.reshape(-1, padded)
        numbers = (np.empty(n, np.int64) for n in (span * LANES * size, classes + 1, LANES))
        sums.append(total := np.zeros((points.num_scans, dims + classes + 4)))
        return _MeasureTiles._make([*tiles, *spans, *numbers, total])

    def second_tiles() -> _FinishTiles:
        tiles = allocate(classes, classes, classes, width, STATE)
        return _FinishTiles._make([*tiles, np.empty(LANES, np.int64)])

    known = weights, plan
    inputs = x, given, scans, real
    run(measure, count, first_tiles, model, *known, *inputs, probs, values, (records,))
    judged = np.empty((points.num_scans, 3), np.float32)
    run(judge, len(judged), int, weights, constants, sum(sums[1:], sums[0]), judged)
    around = values, np.empty((0, 0), np.int64)
    if len(values):
        around = sum_around(values, real, scans, points, np.flatnonzero(plan.scales))
    labels, *summaries = (tensor.numpy().reshape(-1) for tensor in out[1:])
    results = records, labels, tuple(summaries)
    run(finish, count, second_tiles, *known, given, scans, real, judged, around, probs, results)


def neighbourhood_sums(
    logits: Tensor, valid: Tensor, index: Tensor, points: Points, out: Tensor
) -> None:
    """Fill out, (n, S, C + 2), for the points at `index`."""
    classes, count = logits.shape[1], logits.shape[0] * logits.shape[2]
    real, values = _real(points, count), empty_rows(count, _whole_blocks(classes + 2))

    def tiles() -> tuple[np.ndarray, ...]:
        return tuple(allocate(classes, values.shape[1], 2))

    included = valid.expand(classes).numpy().astype(bool)
    run(softmax_rows, count, tiles, floats(logits), included, real, values)
    table, slots = sum_around(values, real, _scans(points), points, range(points.num_scales))
    out.copy_(torch.from_numpy(table[slots[:, index.numpy()].T, : classes + 2]))


def _plan(weights: Any, constants: Constants, shortlist: int, modelled: bool) -> _Plan:
    present = (weights.valid > 0) & (weights.known > 0)
    valid = weights.valid > 0 if modelled else present
    with np.errstate(all="ignore"):
        prior = weights.prior * valid / (weights.prior @ valid)
        log_prior = np.maximum(np.log(prior), np.float32(constants.log_floor))
    clues, scored = any(weights.clues[1:]), np.count_nonzero(present)
    scales = (weights.context_weight != 0) | (weights.base[2:] != 0)
    scales[len(scales) // 2] |= clues
    return _Plan(
        *(constants, valid, present, prior, log_prior, scales),
        uniform=1 / max(int(np.count_nonzero(valid)), 1),
        first_valid=int(valid.argmax()),
        shortlist=shortlist if modelled and 0 < shortlist < scored else 0,
        borrows=bool(scored < np.count_nonzero(valid)),
        weighted=bool(not modelled or weights.base[1] or weights.density_weight.any()),
        corrected=bool(weights.correction.any()),
        clues=clues,
        surrounded=modelled and any(scales),
    )


def _whole_blocks(size: int) -> int:
    return size + -size % BLOCK


def _real(points: Points, count: int) -> np.ndarray:
    """1 or 0 for each lane of each tile."""
    real = np.zeros(count + -count % LANES, np.float32)
    real[:count] = 1 if points.mask is None else points.mask.numpy()
    return real


def _scans(points: Points) -> tuple[np.ndarray, int]:
    if points.scans is None:
        return np.empty(0, np.int64), points.run
    ids = np.ascontiguousarray(points.scans.numpy(), np.int64)
    if not 0 <= ids.min() <= ids.max() < points.num_scans:
        raise ValueError(
            f"expected scans from 0 to {points.num_scans - 1}, received {ids.min()} to "
            f"{ids.max()}; build the layout with Layout.of"
        )
    return ids, len(ids)
