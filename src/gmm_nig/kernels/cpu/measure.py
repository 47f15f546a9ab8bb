"""The readout's first pass: each point's densities and softmax, and each scan's sums.

It leaves a record for each tile, whose rows are those of the header, k shortlisted classes, their
k densities, and then R·z or z. With no shortlist, the densities wait in the probabilities' memory.
"""

import math
from typing import Any

from numba import intp, uintp

from ..parameters import SUMS
from .functions import exp, f, inline, log, step
from .lanes import (
    LANES,
    across,
    claim,
    load,
    load_at,
    maximum,
    some,
    splat,
    store,
    store_at,
    where,
)
from .neighbourhoods import scan_of
from .passes import SPAN
from .tiles import NOTHING, extent, gather, multiply, score_classes, transfer, whiten

# A record's header: the largest density, the largest logit and log Σ exp(logit − largest).
TOP, LARGEST, LOG_TOTAL, HEADER = range(4)


@step
def _softmax(logits: Any, included: Any, out: Any, summary: Any) -> None:
    """Over the included rows; 0 in the others. summary gets the top and log Σ exp(row − top)."""
    top, total = splat(-math.inf), splat(0.0)
    for c in range(len(included)):
        if included[c]:
            top = maximum(load(logits, c), top)
    for c in range(len(included)):
        term = exp(load(logits, c) - top) if included[c] else splat(0.0)
        store(out, c, term)
        total += term
    scale = 1.0 / total
    for c in range(len(included)):
        store(out, c, load(out, c) * scale)
    store(summary, 0, top)
    store(summary, 1, log(total))


@step
def _read_logits(
    tile: Any, start: int, valid: Any, probs: Any, summary: Any, real: Any, values: Any
) -> None:
    """Take a tile's softmax. A point whose logits are not usable stops being real.

    values, if it has rows, gets what neighbourhoods sum: the probabilities, the energy and 1.
    """
    live, some_finite = load_at(real, start), splat(0.0)
    for c in range(len(tile)):
        live = where(load(tile, c) < math.inf, live, 0.0)
        if valid[c]:
            some_finite = where(load(tile, c) > -math.inf, 1.0, some_finite)
    live *= some_finite
    store_at(real, start, live)
    if some(live == 0.0):
        for c in range(len(tile)):
            store(tile, c, where(live > 0.0, load(tile, c), 0.0))
    _softmax(tile, valid, probs, summary)
    if len(values):
        for c in range(len(tile) if some(live == 0.0) else 0):
            store(probs, c, load(probs, c) * live)
        store(probs, len(tile), (0.0 - load(summary, 0) - load(summary, 1)) * live)
        store(probs, len(tile) + 1, live)
        transfer(values.T[None], start, probs, False)


def softmax_rows(
    counter: Any, tiles: Any, logits: Any, valid: Any, real: Any, values: Any
) -> None:
    """What neighbourhoods sum, for a caller that needs nothing else."""
    tile, probs, summary = tiles
    while True:
        first = claim(counter, SPAN)
        if first >= len(values):
            return
        for start in range(first, min(first + SPAN, len(values)), LANES):
            transfer(logits, start, tile, True)
            _read_logits(tile, start, valid, probs, summary, real, values)


@step
def _choose(logits: Any, present: Any, chosen: Any) -> None:
    """The classes with the largest logits, one for each row of chosen. It uses the logits up."""
    for c in range(len(logits)):
        store(logits, c, maximum(load(logits, c), -3e38) if present[c] else splat(-math.inf))
    for place in range(len(chosen)):
        best, label, number = splat(-math.inf), splat(0.0), splat(0.0)
        for c in range(len(logits)):
            label = where(load(logits, c) > best, number, label)
            best, number = maximum(load(logits, c), best), number + 1.0
        store(chosen, place, label)
        for lane in range(LANES):
            logits[uintp(intp(chosen[place, lane])), lane] = -math.inf


@step
def _score_shortlists(model: Any, tiles: Any, records: Any, real: Any, size: int) -> None:
    """Sort a span's (point, class) pairs by class, and score each class on its own points."""
    ends, pairs, index = tiles.ends, tiles.pairs, tiles.index
    ends[:] = 0
    for filling in range(2):  # A counting sort: count, then fill.
        for t in range(len(records)):
            for place in range(size if some(load_at(real, t * LANES) > 0.0) else 0):
                for lane in range(LANES):
                    if real[uintp(t * LANES + lane)]:
                        c = uintp(intp(records[t, HEADER + place, lane]) + 1 - filling)
                        if filling:
                            pairs[uintp(ends[c])] = place << 32 | (t * LANES + lane)
                        ends[c] += 1
        for k in range(0 if filling else len(ends) - 1):
            ends[k + 1] += ends[k]
    z, out = tiles.x[: tiles.z.shape[1]], tiles.density[:1]
    scores, begin = tiles.scores[: len(model.mean) // (len(ends) - 1)], 0
    for k in range(len(ends) - 1):
        for first in range(begin, ends[k], LANES):
            count = min(LANES, ends[k] - first)
            for lane in range(LANES):
                index[lane] = pairs[uintp(first + min(lane, count - 1))] & 0xFFFFFFFF
            gather(tiles.z_rows, index, tiles.x)
            score_classes(model, z, scores, out, k, NOTHING)
            for lane in range(count):
                t, at = uintp(index[lane] // LANES), uintp(index[lane] % LANES)
                row = uintp(HEADER + size + (pairs[uintp(first + lane)] >> 32))
                records[t, row, at] = out[0, lane]
        begin = ends[k]


@inline
def _disagreement(density: Any, probs: Any, record: Any, plan: Any) -> Any:
    """Σ p·(max d − d), with p = 0 for a class with no statistics. A shortlist uses density up."""
    size, top, total, rest = plan.shortlist, load(record, TOP), splat(0.0), splat(0.0)
    for c in range(len(plan.present)):
        rest += load(probs, c)
        if plan.present[c] and not size:
            total += load(probs, c) * (top - load(density, c))
    widest = splat(0.0)
    for place in range(size):
        for lane in range(LANES):
            density[0, lane] = probs[uintp(intp(record[HEADER + place, lane])), lane]
        share, gap = load(density, 0), top - load(record, HEADER + size + place)
        total, rest, widest = total + share * gap, rest - share, maximum(gap, widest)
    return total + maximum(rest, 0.0) * widest


@inline
def one_scan(scans: Any, start: int, count: int) -> int:
    """The scan that these points all belong to, or −1."""
    (ids, length), differs = scans, 0
    scan = scan_of(scans, start)
    for i in range(start, start + count if len(ids) else 0):
        differs |= ids[uintp(i)] ^ scan
    return scan if differs == 0 and (len(ids) > 0 or start + count <= (scan + 1) * length) else -1


@step
def _add_up(tile: Any, weights: Any, scans: Any, points: Any, sums: Any, first: int) -> None:
    """sums[scan, first + row] += tile[row]·weights, for each point's scan."""
    start, count, scan = points
    if scan >= 0:
        weight = load_at(weights, 0)
        for row in range(len(tile)):
            sums[uintp(scan), uintp(first + row)] += across(load(tile, row) * weight)
    else:
        for lane in range(count):
            total = sums[scan_of(scans, start + lane)]
            for row in range(len(tile)):
                total[uintp(first + row)] += tile[row, lane] * weights[lane]


def measure(
    counter: Any,
    tiles: Any,
    model: Any,
    weights: Any,
    plan: Any,
    features: Any,
    logits: Any,
    scans: Any,
    real: Any,
    density: Any,
    values: Any,
    out: Any,
) -> None:
    """Each scan's sums, in tiles.sums: z and p over its near points; then those of `verdict`."""
    points, records = features.shape[0] * features.shape[2], out[0]
    (span, dims, _), classes, size = tiles.z.shape, len(plan.present), plan.shortlist
    x, summary = tiles.x[: features.shape[1]], tiles.summary
    following = logits if len(logits) else density
    while True:
        first = claim(counter, span * LANES)
        if first >= points:
            return
        own = records[first // LANES : first // LANES + span]
        for t in range(len(own)):
            start, record, z, probs = first + t * LANES, own[t], tiles.z[t], tiles.probs[t]
            if not some(load_at(real, start) > 0.0):
                values[start : start + LANES] = 0
                continue
            transfer(features, start, x, True)
            upcoming = extent(features, start + LANES), extent(following, start)
            nan = whiten(model, x, z, upcoming if size else NOTHING)
            store_at(real, start, where(nan == 0.0, load_at(real, start), 0.0))
            if plan.corrected and classes <= dims:
                multiply(weights.correction, z, record[HEADER + 2 * size :], NOTHING)
            elif plan.corrected:
                for d in range(dims):
                    store(record, HEADER + 2 * size + d, load(z, d))
            if not size:
                score_classes(model, z, tiles.scores, tiles.density, 0, upcoming)
                top = splat(-math.inf)
                for c in range(classes):
                    if plan.present[c]:
                        top = maximum(load(tiles.density, c), top)
                store(record, TOP, top)
                transfer(density, start, tiles.density, False)
            tile = tiles.logits if len(logits) else tiles.density
            if len(logits):
                transfer(logits, start, tile, True)
            _read_logits(tile, start, plan.valid, probs, record[LARGEST:], real, values)
            if size:
                _choose(tile, plan.present, record[HEADER : HEADER + size])
                transfer(tiles.z_rows[:, :dims].T[None], t * LANES, z, False)
        if size:
            _score_shortlists(model, tiles, own, real[first:], size)
        for t in range(len(own)):
            start, record, live = first + t * LANES, own[t], load_at(real, first + t * LANES)
            top = splat(-math.inf) if size else load(record, TOP)
            for place in range(size):
                top = maximum(load(record, HEADER + size + place), top)
            store(record, TOP, top)
            if some(live > 0.0):
                covered = splat(0.0 if plan.incomplete else 1.0)
                for c in range(classes if plan.incomplete else 0):
                    if plan.present[c]:
                        covered += load(tiles.probs[t], c)
                    else:
                        store(tiles.probs[t], c, 0.0)
                disagreement = _disagreement(tiles.density, tiles.probs[t], record, plan)
                near, level, conflict = f.contributions(
                    weights.shared, f.surprise_of(top, dims), covered, disagreement
                )
                min_entropy = load(record, LOG_TOTAL)
                columns = near * covered, level, conflict, min_entropy, live, near
                for row, value in enumerate(columns):
                    store(summary, row, where(live > 0.0, value, 0.0))
                count, sums = min(LANES, points - start), tiles.sums
                run = start, count, one_scan(scans, start, count)
                _add_up(tiles.z[t], summary[0], scans, run, sums, 0)
                _add_up(tiles.probs[t, :classes], summary[SUMS], scans, run, sums, dims)
                _add_up(summary[:SUMS], summary[SUMS - 1], scans, run, sums, dims + classes)
