# mypy: allow-untyped-defs
# Triton gives annotations a meaning of its own, so only compile-time constants carry one.
"""The readout's second pass: from the first one's records to the prediction."""

import triton
import triton.language as tl

from .measure import HEADER, SUMS
from .neighbourhoods import scan_of
from .tiles import (
    INFINITY,
    POINTS,
    ROWS,
    class_weights,
    classes_with,
    f,
    points_of,
    read,
    rows,
    write,
)


@triton.jit
def judge(sums, judged, shared, classwise, means, residual, D: tl.constexpr, C: tl.constexpr):
    """Each scan's `formulas.verdict`, and then its `formulas.scan_prior`: (G, 3 + C)."""
    scan = tl.program_id(0).to(tl.int64)
    sums += scan * (D + C + SUMS)
    near, squares = tl.load(sums + D + C).to(tl.float32), tl.zeros((ROWS,), tl.float32)
    for start in range(0, D, ROWS):
        d = start + tl.arange(0, ROWS)
        total = tl.load(sums + d, d < D, 0.0)
        for first in range(0, C, ROWS):
            c = first + tl.arange(0, ROWS)
            block = read(means + d, D, c, C, d < D).to(tl.float64)
            total -= tl.sum(tl.load(sums + D + c, c < C, 0.0)[:, None] * block, 0)
        gap = total.to(tl.float32) / tl.maximum(near, 1.0) - tl.load(residual + d, d < D, 0.0)
        squares += gap * gap
    level = tl.load(sums + D + C + 1).to(tl.float32)
    conflict = tl.load(sums + D + C + 2).to(tl.float32)
    min_entropy = tl.load(sums + D + C + 3).to(tl.float32)
    size = tl.load(sums + D + C + 4).to(tl.float32)
    share, excess, drift = f.verdict(
        shared, tl.sum(squares) / D, near, level, conflict, min_entropy, size
    )
    judged += scan * (3 + C)
    tl.store(judged, share)
    tl.store(judged + 1, excess)
    tl.store(judged + 2, drift)
    for first in range(0, C, ROWS):
        c = first + tl.arange(0, ROWS)
        own = c[:, None] < C
        mix = tl.load(sums + D + c[:, None], own, 0.0).to(tl.float32) / tl.maximum(size, 1.0)
        prior = f.scan_prior(shared, class_weights(classwise, c, C), excess, mix)
        tl.store(judged + 3 + c[:, None], prior, own)


@triton.jit
def _sum_exp(top, total, block, included):
    """One more block of a running largest row and Σ exp(row − largest)."""
    block = tl.where(included[:, None], block, -INFINITY)
    higher = tl.maximum(top, tl.max(block, 0))
    return higher, total * tl.exp(top - higher) + tl.sum(tl.exp(block - higher[None, :]), 0)


@triton.jit
def _around(table, slots, scale, n, live, count, C: tl.constexpr):
    """Pointers to each point's sums at one scale, and 1 over their number of points."""
    if slots is not None:
        n = tl.load(slots + scale * count + n, live, 0).to(tl.int64)
    row = table + (scale * count + n) * (C + 2)
    return row, 1.0 / tl.load(row + C + 1, live, 1.0)


@triton.jit
def _model(block, largest, log_total, valid):
    """h, from a block of logits."""
    h = tl.maximum(block - largest[None, :] - log_total[None, :], f.LOG_FLOOR)
    return tl.where(valid[:, None], h, f.LOG_FLOOR)


@triton.jit(do_not_specialize=["count", "size", "run", "num_scans"])
def finish(
    logits, logits_b, logits_r, logits_s,
    probs, probs_b, probs_r, probs_s,
    labels, confidence, entropy, novelty, trust, drift,
    records, judged, table, slots, scans, shared, classwise, corrected,
    scratch, room, count, size, run, num_scans,
    D: tl.constexpr, C: tl.constexpr, CLASSES: tl.constexpr,
):  # fmt: skip
    """Three sweeps over the classes: the evidence, its fade, and the probabilities.

    CLASSES is C padded to a power of two.
    """
    kept, down = scratch + tl.program_id(0).to(tl.int64) * room, count.to(tl.int64)
    every = tl.arange(0, CLASSES)
    offered = classes_with(classwise, f.VALID, every, C)
    uniform = 1.0 / tl.sum(offered.to(tl.float32))
    first_valid = tl.min(tl.where(offered, every, C))
    zero, lowest = tl.zeros((POINTS,), tl.float32), tl.full((POINTS,), -3e38, tl.float32)
    for tile in range(tl.program_id(0), tl.cdiv(count, POINTS), tl.num_programs(0)):
        b, s, inside = points_of(tile, count, size)
        n, out = b * size + s, probs + b * probs_b + s * probs_s
        own = logits + b * logits_b + s * logits_s
        live, best = (
            tl.load(records + n, inside, 0.0) > 0,
            tl.load(records + down + n, inside, 0.0),
        )
        largest = tl.load(records + 2 * down + n, inside, 0.0)
        log_total = tl.load(records + 3 * down + n, inside, 0.0)
        verdict = judged + (3 + C) * scan_of(scans, n, inside, run, num_scans)
        share, surprise = tl.load(verdict)[None, :], f.surprise_of(best, D)

        top, total, covered, mixing, contrast = lowest, zero, zero, zero, zero
        for first in range(0, C, ROWS):
            c = first + tl.arange(0, ROWS)
            valid = classes_with(classwise, f.VALID, c, C)
            present = classes_with(classwise, f.PRESENT, c, C)
            h = _model(read(own, logits_r, c, C, live), largest, log_total, valid)
            d = tl.where(present[:, None], read(out, probs_r, c, C, live) - best[None, :], 0.0)
            correction = read(records + HEADER * down + n, down, c, C * tl.load(corrected), live)
            logit = f.own_logit(shared, class_weights(classwise, c, C), share, h, d, correction)
            p = tl.exp(h)
            covered += tl.sum(tl.where(present[:, None], p, 0.0), 0)
            for scale in tl.static_range(f.SCALES):
                mean = p
                if table is not None:
                    row, inverse = _around(table, slots, scale, n, live, down, C)
                    mean = read(row, 1, c, C, live) * inverse[None, :]
                context = f.context_of(mean)
                logit += f.context_logit(shared, scale, share, context)
                if scale == f.SCALES // 2:
                    mixed, apart = f.novelty_terms(p, mean, context)
                    mixing += tl.sum(tl.where((c < C)[:, None], mixed, 0.0), 0)
                    contrast += tl.sum(tl.where((c < C)[:, None], apart, 0.0), 0)
            tl.store(rows(kept, c), logit)
            top, total = _sum_exp(top, total, logit, present)
        tl.debug_barrier()

        energy = -largest - log_total
        if table is not None:
            middle, scaling = _around(table, slots, f.SCALES // 2, n, live, down, C)
            energy = tl.load(middle + C, live, 0.0) * scaling
        strangeness = f.novelty(shared, surprise, energy, mixing, f.log_contrast(contrast, C))
        beta, lost, trusted = f.fade(shared, surprise, covered, tl.load(verdict + 1))
        normaliser, log_covered = tl.log(total)[None, :], tl.log(tl.maximum(covered, 1e-37))

        peak, weight = lowest, zero
        leader, label = tl.full((POINTS,), -INFINITY, tl.float32), tl.zeros((POINTS,), tl.int32)
        for first in range(0, C, ROWS):
            c = first + tl.arange(0, ROWS)
            v, valid = class_weights(classwise, c, C), classes_with(classwise, f.VALID, c, C)
            block, logit = read(own, logits_r, c, C, live), tl.load(rows(kept, c)) - top[None, :]
            h = _model(block, largest, log_total, valid)
            log_q = f.log_evidence(v, logit, normaliser, log_covered[None, :], h)
            preference = tl.where(
                (c < C)[:, None], f.preference(shared, v, block, log_q), -INFINITY
            )
            high, place = tl.max(preference, 0, return_indices=True)
            label, leader = tl.where(high > leader, first + place, label), tl.maximum(high, leader)
            faded = f.faded_logit(beta[None, :], read(verdict + 3, 1, c, C, inside), log_q)
            tl.debug_barrier()
            tl.store(rows(kept, c), faded)
            peak, weight = _sum_exp(peak, weight, faded, valid)
        tl.debug_barrier()

        label, sureness, doubt = tl.where(live, label, first_valid), zero, zero
        for first in range(0, C, ROWS):
            c = first + tl.arange(0, ROWS)
            p = tl.exp(tl.load(rows(kept, c)) - peak[None, :]) / weight[None, :]
            p = f.probability(class_weights(classwise, c, C), lost[None, :], p)
            p = tl.where(live[None, :], p, uniform)
            p = tl.where(classes_with(classwise, f.VALID, c, C)[:, None], p, 0.0)
            write(out, probs_r, c, C, inside, p)
            sureness += tl.sum(tl.where(c[:, None] == label[None, :], p, 0.0), 0)
            doubt += tl.sum(f.entropy_term(p), 0)
        tl.store(labels + n, label.to(tl.int64), inside)
        tl.store(confidence + n, sureness, inside)
        tl.store(entropy + n, doubt, inside)
        tl.store(novelty + n, tl.where(live, strangeness, INFINITY), inside)
        tl.store(trust + n, tl.where(live, trusted, 0.0), inside)
        tl.store(drift + n, tl.load(verdict + 2), inside)
        tl.debug_barrier()
