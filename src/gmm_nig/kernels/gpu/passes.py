# mypy: allow-untyped-defs
# Triton gives annotations a meaning of its own, so only compile-time constants carry one.
"""The density's kernels. A program takes every n-th tile, so its scratch does not grow with N.

A strided (B, rows, S) tensor arrives as a pointer and its three strides. F is 0 with no whitening.
"""

import triton
import triton.language as tl

from .tiles import (
    POINTS,
    ROWS,
    class_rows,
    logsumexp,
    multiply,
    points_of,
    pull_back,
    read,
    rows,
    score,
    tiles_of,
    whiten,
    write,
)


@triton.jit(do_not_specialize=["count", "size"])
def forward(
    x, x_b, x_r, x_s,
    out, out_b, out_r, out_s,
    origin, matrix, mean, inverse_scale, exponent, offset,
    scratch, room, count, size,
    F: tl.constexpr, D: tl.constexpr, C: tl.constexpr, K: tl.constexpr,
):  # fmt: skip
    """Class log-densities: (B, F, S) → (B, C, S)."""
    z, scores = tiles_of(scratch, room, D)
    for tile in range(tl.program_id(0), tl.cdiv(count, POINTS), tl.num_programs(0)):
        b, s, live = points_of(tile, count, size)
        nan = whiten(x + b * x_b + s * x_s, x_r, live, origin, matrix, z, F, D)
        score(z, mean, inverse_scale, exponent, offset, scores, None, C * K, D, K, False)
        for first in range(0, C, ROWS):
            c = first + tl.arange(0, ROWS)
            top, total = logsumexp(class_rows(scores, c, C, K), K)
            write(
                out + b * out_b + s * out_s, out_r, c, C, live, top + tl.log(total) + nan[None, :]
            )


@triton.jit(do_not_specialize=["count", "size"])
def backward(
    x, x_b, x_r, x_s,
    up, up_b, up_r, up_s,
    out, out_b, out_r, out_s,
    origin, matrix, mean, inverse_scale, exponent, offset,
    scratch, room, count, size,
    F: tl.constexpr, D: tl.constexpr, C: tl.constexpr, K: tl.constexpr,
):  # fmt: skip
    """The features' gradient, (B, F, S), from that of the class log-densities, (B, C, S)."""
    z, scores = tiles_of(scratch, room, D)
    for tile in range(tl.program_id(0), tl.cdiv(count, POINTS), tl.num_programs(0)):
        b, s, live = points_of(tile, count, size)
        nan = whiten(x + b * x_b + s * x_s, x_r, live, origin, matrix, z, F, D)
        score(z, mean, inverse_scale, exponent, offset, scores, None, C * K, D, K, False)
        for first in range(0, C, ROWS):  # Each score gives way to its own upstream gradient.
            c = first + tl.arange(0, ROWS)
            top, total = logsumexp(class_rows(scores, c, C, K), K)
            weight = read(up + b * up_b + s * up_s, up_r, c, C, live)
            tl.debug_barrier()
            for k in range(K):
                own, real = rows(scores, c * K + k), (c < C)[:, None]
                share = tl.exp(tl.load(own, real, 0.0) - top) / total + nan[None, :]
                tl.store(own, tl.where(weight == 0.0, 0.0, share * weight), real)
        tl.debug_barrier()
        columns = out + b * out_b + s * out_s
        for first in range(0, D, ROWS):  # And z gives way to its gradient.
            d = first + tl.arange(0, ROWS)
            gradient = pull_back(z, scores, mean, inverse_scale, exponent, d, C * K, D)
            tl.debug_barrier()
            if F == 0:
                write(columns, out_r, d, D, live, gradient)
            else:
                tl.store(rows(z, d), gradient)
        tl.debug_barrier()
        for first in range(0, F, ROWS):
            f = first + tl.arange(0, ROWS)
            block = tl.zeros((ROWS, POINTS), tl.float32)
            for start in range(0, D, ROWS):
                d = start + tl.arange(0, ROWS)
                block = multiply(matrix, f, d, F, D, 1, F, tl.load(rows(z, d)), block)
            write(columns, out_r, f, F, live, block)
        tl.debug_barrier()
