# mypy: allow-untyped-defs
# Triton gives annotations a meaning of its own, so only compile-time constants carry one.
"""The readout's first pass: each point's densities and softmax, and each scan's sums.

It leaves records, (HEADER + C, N), whose rows are 1 for a real point, the largest density, the
largest logit, log Σ exp(logit − largest), and then R·z.
"""

import triton
import triton.language as tl

from .. import parameters
from .neighbourhoods import scan_of
from .tiles import (
    INFINITY,
    POINTS,
    ROWS,
    class_rows,
    classes_with,
    f,
    logsumexp,
    multiply,
    points_of,
    read,
    rows,
    score,
    tiles_of,
    whiten,
    write,
)

HEADER, SUMS = tl.constexpr(4), tl.constexpr(parameters.SUMS)


@triton.jit
def _normalise(logits, stride, live, classwise, C: tl.constexpr):
    """The points whose logits are usable, their largest, and log Σ exp(logit − largest)."""
    top, bad = tl.full((POINTS,), -INFINITY, tl.float32), tl.zeros((POINTS,), tl.int32)
    for first in range(0, C, ROWS):
        c = first + tl.arange(0, ROWS)
        block, valid = read(logits, stride, c, C, live), classes_with(classwise, f.VALID, c, C)
        bad += tl.sum(tl.where(block < INFINITY, 0, 1), 0)
        top = tl.maximum(top, tl.max(tl.where(valid[:, None], block, -INFINITY), 0))
    live = live & (bad == 0) & (top > -INFINITY)
    top, total = tl.where(live, top, 0.0), tl.zeros((POINTS,), tl.float32)
    for first in range(0, C, ROWS):
        c = first + tl.arange(0, ROWS)
        block, valid = read(logits, stride, c, C, live), classes_with(classwise, f.VALID, c, C)
        total += tl.sum(tl.where(valid[:, None], tl.exp(block - top[None, :]), 0.0), 0)
    return live, top, tl.log(total)


@triton.jit
def _softmax(logits, stride, live, top, log_total, c, included, C: tl.constexpr):
    """For classes c; 0 for those that are not included, and for points that are not live."""
    h = read(logits, stride, c, C, live) - top[None, :] - log_total[None, :]
    return tl.where(included[:, None] & live[None, :], tl.exp(h), 0.0)


@triton.jit
def _write_values(row, inside, logits, stride, live, top, log_total, classwise, C: tl.constexpr):
    """What neighbourhoods sum: the probabilities, the energy and 1."""
    for first in range(0, C, ROWS):
        c = first + tl.arange(0, ROWS)
        valid = classes_with(classwise, f.VALID, c, C)
        write(row, 1, c, C, inside, _softmax(logits, stride, live, top, log_total, c, valid, C))
    tl.store(row + C, tl.where(live, -top - log_total, 0.0), inside)
    tl.store(row + C + 1, live.to(tl.float32), inside)


@triton.jit
def _choose(logits, stride, live, classwise, chosen, C: tl.constexpr, SHORT: tl.constexpr):
    """The classes with the largest logits, a row each. If too few are left, the last repeats."""
    limit, label = tl.full((POINTS,), INFINITY, tl.float32), tl.zeros((POINTS,), tl.int32)
    for place in range(SHORT):
        best, choice = tl.full((POINTS,), -INFINITY, tl.float32), label
        for first in range(0, C, ROWS):
            c = first + tl.arange(0, ROWS)
            block = tl.maximum(read(logits, stride, c, C, live), -3e38)
            tied = (block == limit[None, :]) & (c[:, None] > label[None, :])
            left = classes_with(classwise, f.PRESENT, c, C)[:, None]
            left = left & (tied | (block < limit[None, :]))
            top, row = tl.max(tl.where(left, block, -INFINITY), 0, return_indices=True)
            choice, best = tl.where(top > best, first + row, choice), tl.maximum(top, best)
        limit, label = best, choice
        tl.store(chosen + place * POINTS + tl.arange(0, POINTS), label.to(tl.float32))
    tl.debug_barrier()


@triton.jit
def _shortlisted(scores, chosen, place, K: tl.constexpr, SPARSE: tl.constexpr):
    """Each point's class at this place of its shortlist, and that class's density."""
    lanes = tl.arange(0, POINTS)
    label = tl.load(chosen + place * POINTS + lanes).to(tl.int32)
    top, total = logsumexp(scores + (place if SPARSE else label) * K * POINTS + lanes, K)
    return label, top + tl.log(total)


@triton.jit
def _write_shortlisted(
    out, stride, inside, scores, chosen,
    C: tl.constexpr, K: tl.constexpr, SHORT: tl.constexpr, SPARSE: tl.constexpr,
):  # fmt: skip
    """The other classes get the least of these densities. Returns the largest."""
    top, least = (
        tl.full((POINTS,), -INFINITY, tl.float32),
        tl.full((POINTS,), INFINITY, tl.float32),
    )
    for place in range(SHORT):
        density = _shortlisted(scores, chosen, place, K, SPARSE)[1]
        top, least = tl.maximum(top, density), tl.minimum(least, density)
    for first in range(0, C, ROWS):
        write(out, stride, first + tl.arange(0, ROWS), C, inside, least[None, :])
    tl.debug_barrier()
    for place in range(SHORT):
        label, density = _shortlisted(scores, chosen, place, K, SPARSE)
        tl.store(out + label.to(tl.int64) * stride, density, inside)
    tl.debug_barrier()
    return top


@triton.jit
def _write_densities(out, stride, inside, scores, classwise, C: tl.constexpr, K: tl.constexpr):
    """Returns the largest."""
    largest = tl.full((POINTS,), -INFINITY, tl.float32)
    for first in range(0, C, ROWS):
        c = first + tl.arange(0, ROWS)
        top, total = logsumexp(class_rows(scores, c, C, K), K)
        density, present = top + tl.log(total), classes_with(classwise, f.PRESENT, c, C)
        write(out, stride, c, C, inside, density)
        largest = tl.maximum(largest, tl.max(tl.where(present[:, None], density, -INFINITY), 0))
    tl.debug_barrier()
    return largest


@triton.jit
def _add_up(sums, scan, live, index, limit, block, WIDTH: tl.constexpr):
    """sums[scan, index] += block, which is 0 where a point is not live. In float64."""
    low, wanted = tl.min(scan), index < limit
    if low == tl.max(scan):
        total = tl.sum(block, 1).to(tl.float64)
        tl.atomic_add(sums + low * WIDTH + index, total, wanted, sem="relaxed")
    else:
        each, counts = (
            sums + scan[None, :] * WIDTH + index[:, None],
            wanted[:, None] & live[None, :],
        )
        tl.atomic_add(each, block.to(tl.float64), counts, sem="relaxed")


@triton.jit(do_not_specialize=["count", "size", "run", "num_scans"])
def measure(
    x, x_b, x_r, x_s,
    logits, logits_b, logits_r, logits_s,
    probs, probs_b, probs_r, probs_s,
    records, values, sums, scans, mask,
    origin, matrix, mean, inverse_scale, exponent, offset,
    shared, classwise, correction, corrected,
    scratch, room, count, size, run, num_scans,
    F: tl.constexpr, D: tl.constexpr, C: tl.constexpr, K: tl.constexpr,
    SHORT: tl.constexpr, SPARSE: tl.constexpr,
):  # fmt: skip
    """Each scan's sums, (G, D + C + SUMS): z and p over near points; then those of `verdict`."""
    M: tl.constexpr = SHORT * K if SPARSE else C * K
    WIDTH: tl.constexpr = D + C + SUMS
    z, scores = tiles_of(scratch, room, D)
    chosen, down = scores + (M + ROWS - 1) // ROWS * ROWS * POINTS, count.to(tl.int64)
    for tile in range(tl.program_id(0), tl.cdiv(count, POINTS), tl.num_programs(0)):
        b, s, inside = points_of(tile, count, size)
        n, own = b * size + s, logits + b * logits_b + s * logits_s
        live, out = inside, probs + b * probs_b + s * probs_s
        if mask is not None:
            live = live & (tl.load(mask + n, inside, 0) != 0)
        live = live & (whiten(x + b * x_b + s * x_s, x_r, live, origin, matrix, z, F, D) == 0.0)
        if SHORT > 0:
            _choose(own, logits_r, live, classwise, chosen, C, SHORT)
        score(z, mean, inverse_scale, exponent, offset, scores, chosen, M, D, K, SPARSE)
        if SHORT > 0:
            best = _write_shortlisted(out, probs_r, inside, scores, chosen, C, K, SHORT, SPARSE)
        else:
            best = _write_densities(out, probs_r, inside, scores, classwise, C, K)
        live, top, log_total = _normalise(own, logits_r, live, classwise, C)
        best = tl.where(live, best, 0.0)
        tl.store(records + n, live.to(tl.float32), inside)
        tl.store(records + down + n, best, inside)
        tl.store(records + 2 * down + n, top, inside)
        tl.store(records + 3 * down + n, log_total, inside)
        if values is not None:
            row = values + n * (C + 2)
            _write_values(row, inside, own, logits_r, live, top, log_total, classwise, C)

        covered, disagreement = tl.zeros((POINTS,), tl.float32), tl.zeros((POINTS,), tl.float32)
        near = f.contributions(shared, f.surprise_of(best, D), covered, disagreement)[0]
        scan = scan_of(scans, tl.minimum(n, count - 1), n >= 0, run, num_scans)
        for first in range(0, C, ROWS):
            c = first + tl.arange(0, ROWS)
            if tl.load(corrected) > 0:
                block = tl.zeros((ROWS, POINTS), tl.float32)
                for start in range(0, D, ROWS):
                    d = start + tl.arange(0, ROWS)
                    block = multiply(correction, c, d, C, D, D, 1, tl.load(rows(z, d)), block)
                write(records + HEADER * down + n, down, c, C, inside, block)
            present = classes_with(classwise, f.PRESENT, c, C)
            p = _softmax(own, logits_r, live, top, log_total, c, present, C)
            covered += tl.sum(p, 0)
            disagreement += tl.sum(p * (best[None, :] - read(out, probs_r, c, C, live)), 0)
            _add_up(sums + D, scan, live, c, C, p * near[None, :], WIDTH)
        near, level, conflict = f.contributions(
            shared, f.surprise_of(best, D), covered, disagreement
        )
        weight = (near * covered)[None, :]  # 0 for a point that is not live, as the others are
        for first in range(0, D, ROWS):
            d = first + tl.arange(0, ROWS)
            _add_up(sums, scan, live, d, D, tl.load(rows(z, d)) * weight, WIDTH)
        i = tl.arange(0, 8)
        counts = tl.where(i[:, None] == 1, level[None, :], live.to(tl.float32)[None, :])
        counts = tl.where(i[:, None] == 2, conflict[None, :], counts)
        counts = tl.where(i[:, None] == 3, tl.where(live, log_total, 0.0)[None, :], counts)
        _add_up(
            sums + D + C, scan, live, i, SUMS, tl.where(i[:, None] == 0, weight, counts), WIDTH
        )
        tl.debug_barrier()
