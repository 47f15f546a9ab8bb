"""The readout's second pass: from the first one's records to the prediction."""

import math
from typing import Any

from numba import intp, uintp

from ..scan import verdict_with
from .lanes import LANES, claim, load, load_at, maximum, some, splat, store, store_at, where
from .measure import HEADER, one_scan
from .neighbourhoods import scan_of
from .passes import SPAN
from .tiles import (
    NOTHING,
    absolute,
    exp,
    extent,
    fetch,
    gather,
    inline,
    log,
    multiply,
    step,
    transfer,
)

__all__ = ["STATE", "finish", "judge"]

# The rows of a tile's state. Those from _CONFIDENCE to _DRIFT are the prediction's.
_SHARE, _EXCESS, _LABEL, _CONFIDENCE, _ENTROPY, _NOVELTY, _TRUST, _DRIFT, _LIVE = range(9)
STATE = _LIVE + 1
_SMALLEST = 2.0**-126
_verdict = inline(verdict_with())


def judge(counter: Any, _: Any, weights: Any, constants: Any, sums: Any, out: Any) -> None:
    """Each scan's verdict, (G, 3)."""
    classes, dims = weights.means.shape
    while True:
        scan = claim(counter, 1)
        if scan >= len(sums):
            return
        total, square = sums[scan], 0.0
        near = total[-4]
        for c in range(classes):
            for d in range(dims):
                total[d] -= total[dims + c] * weights.means[c, d]
        for d in range(dims):
            square += (total[d] / max(near, 1.0) - weights.center[d]) ** 2 / dims
        out[scan, 0], out[scan, 1], out[scan, 2] = _verdict(
            square, near, total[-3], total[-2], total[-1],
            weights.validated, weights.limits, weights.strengths, weights.usual, weights.deviation,
            constants.least_shift, constants.noise, constants.gate_slope,
        )  # fmt: skip


@inline
def _mix(state: Any, fitted: Any, base: Any) -> Any:
    return load(state, _SHARE) * fitted + (1.0 - load(state, _SHARE)) * base


@step
def _own_terms(tiles: Any, weights: Any, plan: Any, record: Any, modelled: bool) -> None:
    """evidence = all terms but the neighbourhoods'. tiles.logits becomes h."""
    state, evidence, density, size = tiles.state, tiles.evidence, tiles.density, plan.shortlist
    stored, live = record[HEADER + 2 * size :], load(state, _LIVE)
    if size and plan.weighted:
        least = splat(math.inf)
        for place in range(size):
            kept = load(record, HEADER + size + place)
            least = where(kept < least, kept, least)
        for c in range(len(density)):
            store(density, c, least)
        for place in range(size):
            for lane in range(LANES):
                c = uintp(intp(record[HEADER + place, lane]))
                density[c, lane] = record[HEADER + size + place, lane]
    if plan.corrected and len(stored) < len(evidence):
        multiply(weights.correction, stored, evidence, NOTHING)
        stored = evidence
    base = weights.base[1] if modelled else plan.constants.alone
    for c in range(len(evidence)):
        fitted, rest = splat(weights.bias[c]), splat(0.0 if modelled else weights.log_frequency[c])
        if plan.corrected:
            fitted += load(stored, c)
        if plan.weighted:
            d = load(density, c) - load(record, 0)
            fitted, rest = fitted + d * weights.density_weight[c], rest + d * base
        if modelled:
            h = load(tiles.logits, c) - load(record, 1) - load(record, 2)
            h = maximum(h if plan.valid[c] else splat(-math.inf), plan.constants.log_floor)
            store(tiles.logits, c, where(live > 0.0, h, 0.0))
            fitted, rest = fitted + h * weights.model_weight[c], rest + h * weights.base[0]
        store(evidence, c, where(live > 0.0, _mix(state, fitted, rest), 0.0))


@step
def _context(
    tiles: Any, weights: Any, plan: Any, record: Any, around: Any, start: int, upcoming: Any
) -> None:
    """Add the neighbourhoods' terms to the evidence, and leave the novelty in the state."""
    (table, slots), state, evidence, sums = around, tiles.state, tiles.evidence, tiles.around
    classes, smoothing, scales = len(evidence), plan.constants.smoothing, len(plan.scales)
    energy, mixing, contrast = 0.0 - load(record, 1) - load(record, 2), splat(0.0), splat(0.0)
    if len(table):
        for scale in range(scales):
            if not plan.scales[scale]:
                continue
            for lane in range(LANES):
                tiles.index[lane] = slots[scale, uintp(min(start + lane, slots.shape[1] - 1))]
            gather(table, tiles.index, sums)
            inverse = 1.0 / maximum(load(sums, classes + 1), 1.0)
            weight = _mix(state, weights.context_weight[scale], weights.base[2 + scale])
            middle = plan.clues and scale == scales // 2
            energy = load(sums, classes) * inverse if middle else energy
            for c in range(classes):
                mean = load(sums, c) * inverse + smoothing
                context = log(mean)
                store(evidence, c, load(evidence, c) + weight * context)
                if middle:
                    fetch(upcoming, c, classes)
                    gap = log(exp(load(tiles.logits, c)) + smoothing) - context
                    mixing, contrast = mixing - mean * context, contrast + gap * gap
    elif plan.surrounded:
        weight = splat(0.0)
        for scale in range(scales):
            weight += _mix(state, weights.context_weight[scale], weights.base[2 + scale])
        for c in range(classes):
            fetch(upcoming, c, classes)
            mean = exp(load(tiles.logits, c)) + smoothing
            context = log(mean)
            store(evidence, c, load(evidence, c) + weight * context)
            mixing -= mean * context
    surprise, clues = load(state, _NOVELTY), weights.clues
    contrast = log(contrast * (1 / classes) + plan.constants.contrast_floor)
    total = surprise * clues[0] + energy * clues[1] + mixing * clues[2] + contrast * clues[3]
    store(state, _NOVELTY, maximum(total + weights.clue_offset, surprise - weights.margin))


@inline
def _exponentials(logits: Any, included: Any, out: Any, upcoming: Any) -> tuple[Any, Any, Any]:
    """out = exp(row − largest) for the included rows; returns the largest, its row and the sum."""
    top, label, total = splat(-math.inf), splat(0.0), splat(0.0)
    for c in range(len(logits)):
        if included[c]:
            label, top = where(load(logits, c) > top, c, label), maximum(load(logits, c), top)
    for c in range(len(logits)):
        fetch(upcoming, c, len(logits))
        term = exp(load(logits, c) - top) if included[c] else splat(0.0)
        store(out, c, term)
        total += term
    return top, label, total


@step
def _fade(tiles: Any, weights: Any, plan: Any, upcoming: Any) -> None:
    """From the evidence to the probabilities, in tiles.density, and the state's summaries."""
    state, evidence, probs = tiles.state, tiles.evidence, tiles.density
    floor = plan.constants.log_floor
    u = (load(state, _NOVELTY) - weights.typical) / weights.spread
    covered = splat(0.0 if plan.borrows else 1.0)
    for c in range(len(probs) if plan.borrows else 0):
        if plan.present[c]:
            covered += exp(load(tiles.logits, c))
    excess = maximum(u - weights.limits[0], 0.0) * weights.strengths[0] * covered
    excess += load(state, _EXCESS)
    live, beta = load(state, _LIVE), 1.0 / (excess + 1.0)
    odds = (u - weights.far) * plan.constants.far_slope
    small = exp(0.0 - absolute(odds))
    far = where(odds > 0.0, 1.0, small) * weights.ceiling / (small + 1.0)
    top, label, total = _exponentials(evidence, plan.present, probs, upcoming)
    if plan.borrows or some(beta < 1.0):
        log_total, mass, best = log(total), log(maximum(covered, 1e-37)), splat(-math.inf)
        for c in range(len(probs)):
            log_q = load(tiles.logits, c)
            if plan.present[c]:
                log_q = maximum(load(evidence, c) - top - log_total, floor) + mass
            if plan.borrows and plan.valid[c]:
                label, best = where(log_q > best, c, label), maximum(log_q, best)
            store(evidence, c, (log_q - plan.log_prior[c]) * beta + plan.log_prior[c])
        total = _exponentials(evidence, plan.valid, probs, NOTHING[0])[2]
    label = where(live > 0.0, label, plan.first_valid)
    scale, confidence, entropy = (1.0 - far) / total, splat(0.0), splat(0.0)
    for c in range(len(probs)):
        if plan.valid[c]:  # The other rows are zero.
            p = where(live > 0.0, load(probs, c) * scale + far * plan.prior[c], plan.uniform)
            confidence = where(label == c, p, confidence)
            entropy -= p * log(maximum(p, _SMALLEST))
            store(probs, c, p)
    store(state, _LABEL, label)
    store(state, _CONFIDENCE, confidence)
    store(state, _ENTROPY, entropy)
    store(state, _TRUST, where(live > 0.0, (1.0 - far) * beta, 0.0))


def finish(
    counter: Any,
    tiles: Any,
    weights: Any,
    plan: Any,
    logits: Any,
    scans: Any,
    real: Any,
    judged: Any,
    around: Any,
    probs: Any,
    out: Any,
) -> None:
    """Fill probs, (B, C, S), and out's flat labels and summaries."""
    (records, labels, summaries), state, modelled = out, tiles.state, len(logits) > 0
    while True:
        first = claim(counter, SPAN)
        if first >= len(labels):
            return
        for start in range(first, min(first + SPAN, len(labels)), LANES):
            record, count = records[start // LANES], min(LANES, len(labels) - start)
            live, scan = load_at(real, start), one_scan(scans, start, count)
            for column, row in enumerate((_SHARE, _EXCESS, _DRIFT)):
                store(state, row, judged[max(scan, 0), column])
                for lane in range(count if scan < 0 else 0):
                    state[row, lane] = judged[scan_of(scans, start + lane), column]
            surprise = where(live > 0.0, load(record, 0) * (-1 / len(weights.center)), 0.0)
            store(state, _LIVE, live)
            store(state, _NOVELTY, surprise)
            novelty = surprise
            if some(live > 0.0):  # Otherwise the fade ignores what the tiles hold.
                if plan.weighted and not plan.shortlist:
                    transfer(probs, start, tiles.density, True)
                if modelled:
                    transfer(logits, start, tiles.logits, True)
                _own_terms(tiles, weights, plan, record, modelled)
                if modelled:
                    upcoming = extent(logits, start + LANES)
                    _context(tiles, weights, plan, record, around, start, upcoming)
                    novelty = load(state, _NOVELTY)
                    store(state, _NOVELTY, surprise)
            _fade(tiles, weights, plan, extent(probs, start + LANES))
            store(state, _NOVELTY, where(live > 0.0, novelty, math.inf))
            transfer(probs, start, tiles.density, False)
            chosen, own = state[_LABEL], labels[start : start + count]
            for lane in range(len(own)):
                own[lane] = chosen[lane]
            for row in range(len(summaries)):
                if count == LANES:
                    store_at(summaries[row], start, load(state, _CONFIDENCE + row))
                for lane in range(count % LANES):
                    summaries[row][start + lane] = state[_CONFIDENCE + row, lane]
