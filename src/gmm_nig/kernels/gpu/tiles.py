# mypy: allow-untyped-defs
# Triton gives annotations a meaning of its own, so only compile-time constants carry one.
"""The steps of the GPU kernels, each on one tile: (rows, POINTS) floats with a point per column.

Triton cannot index a row of a tensor held in registers, so each program owns a few tiles of global
scratch, which stay in cache. A step that writes a tile ends with a barrier.
"""

import triton
import triton.language as tl

from ... import formulas

POINTS = tl.constexpr(64)
ROWS = tl.constexpr(32)
"""Rows held in registers at once. Every tile is padded to a multiple of it."""
_GROUP = tl.constexpr(16)
INFINITY = tl.constexpr(float("inf"))


@triton.jit
def at(weights, index):
    return tl.load(weights + index)


f = formulas.bind(triton.jit, tl.constexpr, ops=tl, at=at)


@triton.jit
def class_weights(classwise, c, C: tl.constexpr):
    """`v` of the formulas for classes c, which broadcasts over a tile."""
    return classwise + tl.minimum(c, C - 1)[:, None] * f.ROW


@triton.jit
def classes_with(classwise, row: tl.constexpr, c, C: tl.constexpr):
    """Which of classes c are VALID, or PRESENT."""
    return tl.load(classwise + c * f.ROW + row, c < C, 0.0) > 0


@triton.jit
def tiles_of(scratch, room, D: tl.constexpr):
    """This program's tiles for z and for the scores."""
    z = scratch + tl.program_id(0).to(tl.int64) * room
    return z, z + (D + ROWS - 1) // ROWS * ROWS * POINTS


@triton.jit
def points_of(tile, count, size):
    """Each point's image and place in it, as 64-bit numbers, and whether it exists."""
    n = tl.arange(0, POINTS) + tl.cast(tile, tl.int64) * POINTS
    return n // size, n % size, n < count


@triton.jit
def rows(tile, index):
    """Pointers to the given rows of a tile, (ROWS, POINTS)."""
    return tile + index[:, None] * POINTS + tl.arange(0, POINTS)[None, :]


@triton.jit
def _repeated(tile, row):
    """One row, ROWS times. A full-size load makes Triton give each thread four points, not one."""
    return tl.load(rows(tile + row * POINTS, tl.zeros((ROWS,), tl.int32)))


@triton.jit
def read(columns, stride, index, count, live):
    """Some rows of a strided tensor, as float32; ``columns`` points to each point's row 0."""
    pointers = columns[None, :] + index.to(tl.int64)[:, None] * stride
    return tl.load(pointers, (index < count)[:, None] & live[None, :], 0.0).to(tl.float32)


@triton.jit
def write(columns, stride, index, count, live, values):
    """The converse of :func:`read`."""
    pointers = columns[None, :] + index.to(tl.int64)[:, None] * stride
    tl.store(pointers, values, (index < count)[:, None] & live[None, :])


@triton.jit
def multiply(matrix, i, j, height, width, down, across, x, total):
    """total + matrix[i, j] @ x, in full float32."""
    inside = (i < height)[:, None] & (j < width)[None, :]
    block = tl.load(matrix + i[:, None] * down + j[None, :] * across, inside, 0.0)
    return tl.dot(block, x, total, input_precision="ieee")


@triton.jit
def whiten(columns, stride, live, center, matrix, z, F: tl.constexpr, D: tl.constexpr):
    """z = matrix·(x − center), or x if F is 0.

    Returns NaN for each non-finite point, whose z is made finite, and 0 for the others.
    """
    nan = tl.zeros((POINTS,), tl.float32)
    for first in range(0, D, ROWS):
        d = first + tl.arange(0, ROWS)
        if F == 0:
            block = read(columns, stride, d, D, live)
        else:
            block = tl.zeros((ROWS, POINTS), tl.float32)
            for start in range(0, F, ROWS):
                j = start + tl.arange(0, ROWS)
                x = read(columns, stride, j, F, live) - tl.load(center + j, j < F, 0.0)[:, None]
                block = multiply(matrix, d, j, D, F, F, 1, x, block)
        nan += tl.sum(block * 0.0, 0)
        tl.store(rows(z, d), tl.where(tl.abs(block) < INFINITY, block, 0.0))
    tl.debug_barrier()
    return nan


@triton.jit
def _group_sum(z, mean, inverse_scale, m, first, COUNT: tl.constexpr, D: tl.constexpr):
    """Σ log(1 + t²) over COUNT dimensions, for components m, (ROWS, 1) or (ROWS, POINTS)."""
    q = tl.zeros((ROWS, POINTS), tl.float32)
    for d in tl.static_range(COUNT):
        own = m * D + first + d
        q = f.times_factor(q, _repeated(z, first + d), at(mean, own), at(inverse_scale, own))
    return f.log1p(q)


@triton.jit
def score(
    z, mean, inverse_scale, exponent, offset, scores, chosen,
    M: tl.constexpr, D: tl.constexpr, K: tl.constexpr, SPARSE: tl.constexpr,
):  # fmt: skip
    """scores[m] = offset − exponent·Σ_d log(1 + t²); if SPARSE, of each point's chosen classes."""
    WHOLE: tl.constexpr = D // _GROUP * _GROUP
    for first in range(0, M, ROWS):
        index = first + tl.arange(0, ROWS)
        row = tl.minimum(index, M - 1)
        if SPARSE:
            m = tl.load(rows(chosen, row // K)).to(tl.int32) * K + (row % K)[:, None]
        else:
            m = row[:, None]
        total = tl.zeros((ROWS, POINTS), tl.float32)
        for start in range(0, WHOLE, _GROUP):
            total += _group_sum(z, mean, inverse_scale, m, start, _GROUP, D)
        if WHOLE < D:
            total += _group_sum(z, mean, inverse_scale, m, WHOLE, D - WHOLE, D)
        if tl.max(tl.where(total < INFINITY, 0, 1)) > 0:  # A far point overflowed the product.
            far = tl.zeros((ROWS, POINTS), tl.float32)
            for d in range(D):
                own = m * D + d
                far += f.log_factor(_repeated(z, d), at(mean, own), at(inverse_scale, own))
            total = tl.where(total < INFINITY, total, far)
        tl.store(rows(scores, index), f.score(at(offset, m), at(exponent, m), total))
    tl.debug_barrier()


@triton.jit
def class_rows(scores, c, C: tl.constexpr, K: tl.constexpr):
    """Pointers to the first of the K scores of classes c."""
    return rows(scores, tl.minimum(c, C - 1) * K)


@triton.jit
def logsumexp(first, K: tl.constexpr):
    """The largest of the K scores from `first` down, and Σ exp(score − largest)."""
    top = tl.load(first)
    for k in range(1, K):
        top = tl.maximum(top, tl.load(first + k * POINTS))
    total = tl.zeros_like(top)
    for k in range(K):
        total += tl.exp(tl.load(first + k * POINTS) - top)
    return top, total


@triton.jit
def pull_back(z, upstream, mean, inverse_scale, exponent, d, M: tl.constexpr, D: tl.constexpr):
    """Σ_m upstream[m]·(−2·exponent)·w·t / (1 + t²) in dimensions d: (ROWS, POINTS)."""
    x = tl.load(rows(z, d))
    gradient = tl.zeros((ROWS, POINTS), tl.float32)
    for m in range(M):
        own = m * D + tl.minimum(d, D - 1)[:, None]
        slope = f.slope(x, at(mean, own), at(inverse_scale, own))
        gradient += slope * (-2.0 * at(exponent, m)) * _repeated(upstream, m)
    return gradient
