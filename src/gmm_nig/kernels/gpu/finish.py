# mypy: allow-untyped-defs
# Triton gives annotations a meaning of its own, so only compile-time constants carry one.
"""The readout's second pass: from the first one's records to the prediction."""

import triton
import triton.language as tl

from ..scan import verdict_with
from .measure import HEADER, classes_of
from .neighbourhoods import scan_of
from .tiles import INFINITY, POINTS, ROWS, points_of, read, rows, write

__all__ = ["finish", "judge"]

_SMALLEST = tl.constexpr(2.0**-126)


@triton.jit
def _at(pointer, index):
    return tl.load(pointer + index)


_verdict = triton.jit(verdict_with(math=tl, at=_at))


@triton.jit
def judge(
    sums, judged, means, center, validated, limits, strengths, usual, deviation,
    least_shift: tl.constexpr, noise: tl.constexpr, gate_slope: tl.constexpr,
    D: tl.constexpr, C: tl.constexpr,
):  # fmt: skip
    """Each scan's verdict, (G, 3), from a program of its own."""
    scan = tl.program_id(0).to(tl.int64)
    sums += scan * (D + C + 4)
    near, squares = tl.load(sums + D + C).to(tl.float32), tl.zeros((ROWS,), tl.float32)
    for start in range(0, D, ROWS):
        d = start + tl.arange(0, ROWS)
        residual = tl.load(sums + d, d < D, 0.0)
        for first in range(0, C, ROWS):
            c = first + tl.arange(0, ROWS)
            block = read(means + d, D, c, C, d < D).to(tl.float64)
            residual -= tl.sum(tl.load(sums + D + c, c < C, 0.0)[:, None] * block, 0)
        gap = residual.to(tl.float32) / tl.maximum(near, 1.0) - tl.load(center + d, d < D, 0.0)
        squares += gap * gap
    level = tl.load(sums + D + C + 1).to(tl.float32)
    size = tl.load(sums + D + C + 2).to(tl.float32)
    conflict = tl.load(sums + D + C + 3).to(tl.float32)
    share, excess, drift = _verdict(
        tl.sum(squares) / D, near, level, size, conflict,
        tl.load(validated), limits, strengths, usual, deviation,
        least_shift, noise, gate_slope,
    )  # fmt: skip
    tl.store(judged + 3 * scan, share)
    tl.store(judged + 3 * scan + 1, excess)
    tl.store(judged + 3 * scan + 2, drift)


@triton.jit
def _column(vector, c, C: tl.constexpr):
    return tl.load(vector + c, c < C, 0.0)[:, None]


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


@triton.jit(do_not_specialize=["count", "size", "run", "num_scans"])
def finish(
    logits, logits_b, logits_r, logits_s,
    probs, probs_b, probs_r, probs_s,
    labels, confidence, entropy, novelty, trust, drift,
    records, judged, table, slots, scans,
    valid, known, model_weight, density_weight, context_weight, bias, base, log_frequency,
    typical, spread, far, ceiling, limits, strengths, prior, clues, clue_offset, margin,
    scratch, room, count, size, run, num_scans,
    alone: tl.constexpr, log_floor: tl.constexpr, smoothing: tl.constexpr,
    contrast_floor: tl.constexpr, far_slope: tl.constexpr,
    D: tl.constexpr, C: tl.constexpr, CLASSES: tl.constexpr, SCALES: tl.constexpr,
    MODELLED: tl.constexpr,
):  # fmt: skip
    """Three sweeps over the classes: the evidence, its fade, and the probabilities.

    CLASSES is C padded to a power of two.
    """
    kept, down = scratch + tl.program_id(0).to(tl.int64) * room, count.to(tl.int64)
    every = tl.arange(0, CLASSES)
    offered = classes_of(valid, known, every, C, MODELLED)[0]
    prior_scale = 1.0 / tl.sum(tl.load(prior + every, offered, 0.0))
    uniform, first_valid = (
        1.0 / tl.sum(offered.to(tl.float32)),
        tl.min(tl.where(offered, every, C)),
    )
    zero, lowest = tl.zeros((POINTS,), tl.float32), tl.full((POINTS,), -3e38, tl.float32)
    for tile in range(tl.program_id(0), tl.cdiv(count, POINTS), tl.num_programs(0)):
        b, s, inside = points_of(tile, count, size)
        n, out = b * size + s, probs + b * probs_b + s * probs_s
        live, surprise = (
            tl.load(records + n, inside, 0.0) > 0,
            tl.load(records + down + n, inside, 0.0),
        )
        largest = tl.load(records + 2 * down + n, inside, 0.0)
        log_total = tl.load(records + 3 * down + n, inside, 0.0)
        verdict = judged + 3 * scan_of(scans, n, inside, run, num_scans)
        share = tl.load(verdict)[None, :]

        top, total, mass, mixing, contrast = lowest, zero, zero, zero, zero
        for first in range(0, C, ROWS):
            c = first + tl.arange(0, ROWS)
            allowed, present = classes_of(valid, known, c, C, MODELLED)
            d = read(out, probs_r, c, C, live) + D * surprise[None, :]
            fitted = read(records + HEADER * down + n, down, c, C, live) + _column(bias, c, C)
            fitted += _column(density_weight, c, C) * d
            if MODELLED:
                h = read(logits + b * logits_b + s * logits_s, logits_r, c, C, live)
                h = tl.maximum(h - largest[None, :] - log_total[None, :], log_floor)
                h = tl.where(allowed[:, None], h, log_floor)
                own = tl.exp(h)
                mass += tl.sum(tl.where(present[:, None], own, 0.0), 0)
                fitted += _column(model_weight, c, C) * h
                rest = tl.load(base) * h + tl.load(base + 1) * d
                for scale in tl.static_range(SCALES):
                    average = own + smoothing
                    if table is not None:
                        row, inverse = _around(table, slots, scale, n, live, down, C)
                        average = read(row, 1, c, C, live) * inverse[None, :] + smoothing
                    context = tl.log(average)
                    fitted += tl.load(context_weight + scale) * context
                    rest += tl.load(base + 2 + scale) * context
                    if scale == SCALES // 2:
                        gap = tl.log(own + smoothing) - context
                        mixing -= tl.sum(tl.where((c < C)[:, None], average * context, 0.0), 0)
                        contrast += tl.sum(tl.where((c < C)[:, None], gap * gap, 0.0), 0)
                # A class with no statistics keeps the model's probability.
                evidence = tl.where(present[:, None], share * fitted + (1.0 - share) * rest, h)
            else:
                rest = alone * d + _column(log_frequency, c, C)
                evidence = share * fitted + (1.0 - share) * rest
            tl.store(rows(kept, c), evidence)
            top, total = _sum_exp(top, total, evidence, present)
        tl.debug_barrier()

        strangeness, log_mass = surprise, zero
        if MODELLED:
            energy, log_mass = -largest - log_total, tl.log(tl.maximum(mass, 1e-37))
            if table is not None:
                middle, scaling = _around(table, slots, SCALES // 2, n, live, down, C)
                energy = tl.load(middle + C, live, 0.0) * scaling
            weighed = (
                tl.load(clues) * surprise + tl.load(clues + 1) * energy + tl.load(clue_offset)
            )
            weighed += tl.load(clues + 2) * mixing
            weighed += tl.load(clues + 3) * tl.log(contrast / C + contrast_floor)
            strangeness = tl.maximum(weighed, surprise - tl.load(margin))
        u = (surprise - tl.load(typical)) / tl.load(spread)
        excess = tl.load(strengths) * tl.maximum(u - tl.load(limits), 0.0) * tl.exp(log_mass)
        excess += tl.load(verdict + 1)
        beta, lost = 1.0 / (1.0 + excess), tl.sigmoid(far_slope * (u - tl.load(far)))
        lost *= tl.load(ceiling)

        peak, weight, best, label = lowest, zero, lowest, tl.zeros((POINTS,), tl.int32)
        for first in range(0, C, ROWS):
            c = first + tl.arange(0, ROWS)
            allowed, present = classes_of(valid, known, c, C, MODELLED)
            evidence = tl.load(rows(kept, c))
            log_q = tl.maximum(evidence - top[None, :] - tl.log(total)[None, :], log_floor)
            log_q = tl.where(present[:, None], log_q + log_mass[None, :], evidence)
            high, where = tl.max(
                tl.where(allowed[:, None], log_q, -INFINITY), 0, return_indices=True
            )
            label, best = tl.where(high > best, first + where, label), tl.maximum(high, best)
            log_prior = tl.maximum(tl.log(_column(prior, c, C) * prior_scale), log_floor)
            faded = log_prior + beta[None, :] * (log_q - log_prior)
            tl.debug_barrier()
            tl.store(rows(kept, c), faded)
            peak, weight = _sum_exp(peak, weight, faded, allowed)
        tl.debug_barrier()

        label, sureness, doubt = tl.where(live, label, first_valid), zero, zero
        for first in range(0, C, ROWS):
            c = first + tl.arange(0, ROWS)
            p = tl.exp(tl.load(rows(kept, c)) - peak[None, :]) * ((1.0 - lost) / weight)[None, :]
            p = tl.where(
                live[None, :], p + lost[None, :] * _column(prior, c, C) * prior_scale, uniform
            )
            p = tl.where(classes_of(valid, known, c, C, MODELLED)[0][:, None], p, 0.0)
            write(out, probs_r, c, C, inside, p)
            sureness += tl.sum(tl.where(c[:, None] == label[None, :], p, 0.0), 0)
            doubt -= tl.sum(p * tl.log(tl.maximum(p, _SMALLEST)), 0)
        tl.store(labels + n, label.to(tl.int64), inside)
        tl.store(confidence + n, sureness, inside)
        tl.store(entropy + n, doubt, inside)
        tl.store(novelty + n, tl.where(live, strangeness, INFINITY), inside)
        tl.store(trust + n, tl.where(live, (1.0 - lost) * beta, 0.0), inside)
        tl.store(drift + n, tl.load(verdict + 2), inside)
        tl.debug_barrier()
