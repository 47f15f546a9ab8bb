"""The readout's second pass: from the first one's records to the prediction."""

import math
from typing import Any

from numba import intp, uintp

from .functions import exp, f, inline, log, step
from .lanes import (
    LANES,
    across,
    claim,
    load,
    load_at,
    maximum,
    minimum,
    some,
    splat,
    store,
    store_at,
    where,
)
from .measure import HEADER, LARGEST, LOG_TOTAL, TOP, one_scan
from .neighbourhoods import scan_of
from .passes import SPAN
from .tiles import NOTHING, extent, fetch, gather, multiply, transfer

# The rows of a tile's state. The first five are the prediction's, and those from _SHARE on are
# its scan's: the `verdict`, and then log π′ of each class.
_CONFIDENCE, _ENTROPY, _NOVELTY, _TRUST, _DRIFT = range(5)
_LABEL, _LIVE, _SURPRISE, _SHARE, _EXCESS, _SCAN_DRIFT, STATE = range(5, 12)


def judge(counter: Any, _: Any, weights: Any, plan: Any, sums: Any, out: Any) -> None:
    """Each scan's `formulas.verdict`, and then its `formulas.scan_prior`: (G, 3 + C)."""
    classes, dims = weights.means.shape
    while True:
        scan = claim(counter, 1)
        if scan >= len(sums):
            return
        total, square = sums[scan], 0.0
        near, level, conflict, min_entropy, size = total[dims + classes :]
        for c in range(classes):
            for d in range(dims if plan.present[c] else 0):
                total[d] -= total[dims + c] * weights.means[c, d]
        for d in range(dims):
            square += (total[d] / max(near, 1.0) - weights.residual[d]) ** 2 / dims
        verdict = f.verdict(
            weights.shared, splat(square), near, level, conflict, min_entropy, size
        )
        for column in range(3):
            out[scan, column] = across(verdict[column]) / LANES
        for c in range(classes):
            mix = splat(total[dims + c] / max(size, 1.0))
            prior = f.scan_prior(weights.shared, weights.classwise[c], verdict[1], mix)
            out[scan, 3 + c] = across(prior) / LANES


@step
def _own_terms(tiles: Any, weights: Any, plan: Any, record: Any) -> None:
    """The evidence, but for the neighbourhoods' terms, and h."""
    state, evidence, density, size = tiles.state, tiles.evidence, tiles.density, plan.shortlist
    stored, live = record[HEADER + 2 * size :], load(state, _LIVE)
    if size:
        least = splat(math.inf)
        for place in range(size):
            least = minimum(load(record, HEADER + size + place), least)
        for c in range(len(density)):
            store(density, c, least)
        for place in range(size):
            for lane in range(LANES):
                c = uintp(intp(record[HEADER + place, lane]))
                density[c, lane] = record[HEADER + size + place, lane]
    if plan.corrected and len(stored) < len(evidence):
        multiply(weights.correction, stored, evidence, NOTHING)
        stored = evidence
    for c in range(len(evidence)):
        h = load(tiles.logits, c) - load(record, LARGEST) - load(record, LOG_TOTAL)
        h = where(live > 0.0, maximum(h if plan.valid[c] else splat(-math.inf), f.LOG_FLOOR), 0.0)
        d = load(density, c) - load(record, TOP) if plan.present[c] else splat(0.0)
        correction = load(stored, c) if plan.corrected else splat(0.0)
        share, v = load(state, _SHARE), weights.classwise[c]
        logit = f.own_logit(weights.shared, v, share, h, d, correction)
        store(tiles.model, c, h)
        store(evidence, c, where(live > 0.0, logit, 0.0))


@step
def _context(
    tiles: Any, weights: Any, plan: Any, record: Any, around: Any, start: int, upcoming: Any
) -> None:
    """Add the neighbourhoods' terms to the evidence, and leave the novelty in the state."""
    (table, slots), state, evidence, sums = around, tiles.state, tiles.evidence, tiles.around
    w, classes, share = weights.shared, len(evidence), load(state, _SHARE)
    energy = 0.0 - load(record, LARGEST) - load(record, LOG_TOTAL)
    mixing = contrast = splat(0.0)
    if len(table):
        for scale in range(f.SCALES):
            if not plan.scales[scale]:
                continue
            for lane in range(LANES):
                tiles.index[lane] = slots[scale, uintp(min(start + lane, slots.shape[1] - 1))]
            gather(table, tiles.index, sums)
            inverse = 1.0 / maximum(load(sums, classes + 1), 1.0)
            middle = plan.novelty and scale == f.SCALES // 2
            energy = load(sums, classes) * inverse if middle else energy
            for c in range(classes):
                mean = load(sums, c) * inverse
                context = f.context_of(mean)
                store(evidence, c, load(evidence, c) + f.context_logit(w, scale, share, context))
                if middle:
                    fetch(upcoming, c, classes)
                    mixed, apart = f.novelty_terms(exp(load(tiles.model, c)), mean, context)
                    mixing, contrast = mixing + mixed, contrast + apart
    elif plan.surrounded:  # Each point is its own neighbourhood, at every scale.
        weight = splat(0.0)
        for scale in range(f.SCALES):
            weight += f.context_logit(w, scale, share, 1.0)
        for c in range(classes):
            fetch(upcoming, c, classes)
            mean = exp(load(tiles.model, c))
            context = f.context_of(mean)
            store(evidence, c, load(evidence, c) + weight * context)
            mixing += f.novelty_terms(mean, mean, context)[0]
    contrast = f.log_contrast(contrast, classes)
    store(state, _NOVELTY, f.novelty(w, load(state, _SURPRISE), energy, mixing, contrast))


@inline
def _exponentials(logits: Any, included: Any, out: Any, upcoming: Any) -> tuple[Any, Any]:
    """out = exp(row − largest) for the included rows, else 0. Returns the largest and the sum."""
    top, total = splat(-math.inf), splat(0.0)
    for c in range(len(logits)):
        if included[c]:
            top = maximum(load(logits, c), top)
    for c in range(len(logits)):
        fetch(upcoming, c, len(logits))
        term = exp(load(logits, c) - top) if included[c] else splat(0.0)
        store(out, c, term)
        total += term
    return top, total


@step
def _fade(tiles: Any, weights: Any, plan: Any, upcoming: Any) -> None:
    """From the evidence to the probabilities, in tiles.density, and the state's summaries."""
    state, evidence, probs, w = tiles.state, tiles.evidence, tiles.density, weights.shared
    live, covered = load(state, _LIVE), splat(0.0 if plan.incomplete else 1.0)
    for c in range(len(probs) if plan.incomplete else 0):
        if plan.present[c]:
            covered += exp(load(tiles.model, c))
    beta, lost, trust = f.fade(w, load(state, _SURPRISE), covered, load(state, _EXCESS))
    top, total = _exponentials(evidence, plan.present, probs, upcoming)
    log_total, log_covered = log(total), log(maximum(covered, 1e-37))
    label, best = splat(0.0), splat(-math.inf)
    for c in range(len(probs)):
        v = weights.classwise[c]
        log_q = f.log_evidence(
            v, load(evidence, c) - top, log_total, log_covered, load(tiles.model, c)
        )
        preference = f.preference(w, v, load(tiles.logits, c), log_q)
        label, best = where(preference > best, c, label), maximum(preference, best)
        store(evidence, c, f.faded_logit(beta, load(state, STATE + c), log_q))
    if plan.incomplete or some(beta < 1.0):  # Otherwise the exponentials are the same again.
        total = _exponentials(evidence, plan.valid, probs, NOTHING[0])[1]
    label = where(live > 0.0, label, plan.first_valid)
    inverse, confidence, entropy = 1.0 / total, splat(0.0), splat(0.0)
    for c in range(len(probs)):
        if plan.valid[c]:  # The other rows are zero.
            p = f.probability(weights.classwise[c], lost, load(probs, c) * inverse)
            p = where(live > 0.0, p, plan.uniform)
            confidence, entropy = where(label == c, p, confidence), entropy + f.entropy_term(p)
            store(probs, c, p)
    store(state, _LABEL, label)
    store(state, _CONFIDENCE, confidence)
    store(state, _ENTROPY, entropy)
    store(state, _TRUST, where(live > 0.0, trust, 0.0))
    store(state, _NOVELTY, where(live > 0.0, load(state, _NOVELTY), math.inf))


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
    (records, labels, summaries), state = out, tiles.state
    while True:
        first = claim(counter, SPAN)
        if first >= len(labels):
            return
        for start in range(first, min(first + SPAN, len(labels)), LANES):
            record, count = records[start // LANES], min(LANES, len(labels) - start)
            live, scan = load_at(real, start), one_scan(scans, start, count)
            for column in range(judged.shape[1]):
                store(state, _SHARE + column, judged[max(scan, 0), column])
                for lane in range(count if scan < 0 else 0):
                    state[_SHARE + column, lane] = judged[scan_of(scans, start + lane), column]
            store(state, _DRIFT, load(state, _SCAN_DRIFT))
            surprise = f.surprise_of(load(record, TOP), len(weights.residual))
            store(state, _LIVE, live)
            store(state, _SURPRISE, where(live > 0.0, surprise, 0.0))
            if some(live > 0.0):  # Otherwise the fade ignores what the tiles hold.
                if not plan.shortlist:
                    transfer(probs, start, tiles.density, True)
                transfer(logits if len(logits) else probs, start, tiles.logits, True)
                _own_terms(tiles, weights, plan, record)
                upcoming = extent(logits, start + LANES)
                _context(tiles, weights, plan, record, around, start, upcoming)
            _fade(tiles, weights, plan, extent(probs, start + LANES))
            transfer(probs, start, tiles.density, False)
            chosen, own = state[_LABEL], labels[start : start + count]
            for lane in range(len(own)):
                own[lane] = chosen[lane]
            for row in range(len(summaries)):
                if count == LANES:
                    store_at(summaries[row], start, load(state, _CONFIDENCE + row))
                for lane in range(count % LANES):
                    summaries[row][start + lane] = state[_CONFIDENCE + row, lane]
