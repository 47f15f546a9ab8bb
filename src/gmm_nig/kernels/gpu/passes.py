# mypy: allow-untyped-defs
# Triton gives annotations a meaning of its own, so only compile-time constants carry one.
"""The GPU kernels. A program takes every n-th tile of points, so its scratch does not grow with N.

A strided (B, rows, S) tensor arrives as a pointer and its three strides. F is 0 with no whitening.
"""

import triton
import triton.language as tl

from .tiles import POINTS, ROWS, logsumexp, multiply, pull_back, read, rows, score, whiten, write

__all__ = ["backward", "forward"]


@triton.jit
def _tiles(scratch, room, D: tl.constexpr):
    """This program's tiles for z and for the scores."""
    z = scratch + tl.program_id(0).to(tl.int64) * room
    return z, z + (D + ROWS - 1) // ROWS * ROWS * POINTS


@triton.jit
def _points(tile, lanes, count, size):
    """Each point's image and place in it, as 64-bit numbers, and whether it exists."""
    n = lanes + tl.cast(tile, tl.int64) * POINTS
    return n // size, n % size, n < count


@triton.jit(do_not_specialize=["count", "size"])
def forward(
    x, x_b, x_f, x_s,
    out, out_b, out_c, out_s,
    center, matrix, mean, inverse_scale, exponent, offset,
    scratch, room, count, size,
    F: tl.constexpr, D: tl.constexpr, C: tl.constexpr, K: tl.constexpr,
):  # fmt: skip
    """Class log-densities: (B, F, S) → (B, C, S)."""
    z, scores = _tiles(scratch, room, D)
    for tile in range(tl.program_id(0), tl.cdiv(count, POINTS), tl.num_programs(0)):
        b, s, live = _points(tile, tl.arange(0, POINTS), count, size)
        nan = whiten(x + b * x_b + s * x_s, x_f, live, center, matrix, z, F, D)
        score(z, nan, mean, inverse_scale, exponent, offset, scores, C * K, D)
        for first in range(0, C, ROWS):
            c = first + tl.arange(0, ROWS)
            top, total = logsumexp(scores, c, tl.arange(0, POINTS), C, K)
            write(out + b * out_b + s * out_s, out_c, c, C, live, top + tl.log(total))


@triton.jit(do_not_specialize=["count", "size"])
def backward(
    x, x_b, x_f, x_s,
    upstream, up_b, up_c, up_s,
    out, out_b, out_f, out_s,
    center, matrix, mean, inverse_scale, exponent, offset,
    scratch, room, count, size,
    F: tl.constexpr, D: tl.constexpr, C: tl.constexpr, K: tl.constexpr,
):  # fmt: skip
    """The features' gradient, (B, F, S), from that of the class log-densities, (B, C, S)."""
    z, scores = _tiles(scratch, room, D)
    for tile in range(tl.program_id(0), tl.cdiv(count, POINTS), tl.num_programs(0)):
        b, s, live = _points(tile, tl.arange(0, POINTS), count, size)
        nan = whiten(x + b * x_b + s * x_s, x_f, live, center, matrix, z, F, D)
        score(z, nan, mean, inverse_scale, exponent, offset, scores, C * K, D)
        for first in range(0, C, ROWS):  # Each score gives way to its own upstream gradient.
            c = first + tl.arange(0, ROWS)
            top, total = logsumexp(scores, c, tl.arange(0, POINTS), C, K)
            weight = read(upstream + b * up_b + s * up_s, up_c, c, C, live)
            tl.debug_barrier()
            for k in range(K):
                own, real = rows(scores, c * K + k), (c < C)[:, None]
                share = tl.exp(tl.load(own, real, 0.0) - top) / total
                tl.store(own, tl.where(weight == 0.0, 0.0, share * weight), real)
        tl.debug_barrier()
        columns = out + b * out_b + s * out_s
        for first in range(0, D, ROWS):  # And z gives way to its gradient.
            d = first + tl.arange(0, ROWS)
            gradient = pull_back(z, scores, mean, inverse_scale, exponent, d, C * K, D)
            tl.debug_barrier()
            if F == 0:
                write(columns, out_f, d, D, live, gradient)
            else:
                tl.store(rows(z, d), gradient)
        tl.debug_barrier()
        for first in range(0, F, ROWS):
            f = first + tl.arange(0, ROWS)
            block = tl.zeros((ROWS, POINTS), tl.float32)
            for start in range(0, D, ROWS):
                d = start + tl.arange(0, ROWS)
                block = multiply(matrix, f, d, F, D, 1, F, tl.load(rows(z, d)), block)
            write(columns, out_f, f, F, live, block)
        tl.debug_barrier()
