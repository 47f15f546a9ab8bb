"""The steps of the CPU kernels, each on a tile: a (rows, LANES) array, a point per column."""

from typing import Any

from numba import intp, uintp

from .functions import LN2, abs, exp, f, inline, log, log1p_small, step
from .lanes import (
    BLOCK,
    LANES,
    WIDE_BLOCK,
    gather_block,
    load,
    maximum,
    prefetch,
    some,
    splat,
    split,
    store,
    transpose_block,
    where,
)

GROUP = 16
"""Factors multiplied between two rescalings of the product."""
MODERATE = 2.0**20
"""Products of four lengths up to this size, or down to its inverse root, fit float32."""
NOTHING = (0, 0, 0, 0), (0, 0, 0, 0)
"""Two empty extents."""


@step
def _copy(source: Any, target: Any) -> None:
    rows, points = source.shape
    if source.strides[1] == target.strides[1] == 4 and points == LANES:
        for row in range(rows):
            store(target, row, load(source, row))
        return
    if source.strides[0] == 4 and target.strides[1] == 4:
        source, target, rows, points = source.T, target.T, points, rows
    turned = source.strides[1] == target.strides[0] == 4
    if turned and min(rows, points) >= WIDE_BLOCK:
        for i in range(0, rows, WIDE_BLOCK):
            for j in range(0, points, WIDE_BLOCK):  # The last block overlaps the one before it.
                down, along = min(i, rows - WIDE_BLOCK), min(j, points - WIDE_BLOCK)
                transpose_block(source, target, down, along, WIDE_BLOCK)
    elif turned and min(rows, points) >= BLOCK:
        for i in range(0, rows, BLOCK):
            for j in range(0, points, BLOCK):
                transpose_block(
                    source, target, min(i, rows - BLOCK), min(j, points - BLOCK), BLOCK
                )
    else:
        for i in range(rows):
            for j in range(points):
                target[i, j] = source[i, j]


@step
def transfer(array: Any, start: int, tile: Any, read: bool) -> None:
    """Move the points from ``start`` on between a strided (B, rows, S) array and a tile."""
    batch, at = divmod(start, array.shape[2])
    done = 0
    while done < LANES and batch < len(array):
        run = min(LANES - done, array.shape[2] - at)
        outer, inner = array[batch, :, at : at + run], tile[:, done : done + run]
        _copy(outer if read else inner, inner if read else outer)
        batch, at, done = batch + 1, 0, done + run
    # Spare lanes repeat a point, so that no result depends on what the tile held before.
    for lane in range(done, LANES if read else 0):
        for row in range(len(tile)):
            tile[row, lane] = tile[row, 0]


@step
def gather(table: Any, index: Any, tile: Any) -> None:
    """tile[:, lane] = table[index[lane]], for a table whose width is a multiple of BLOCK."""
    whole = table.shape[1] // WIDE_BLOCK * WIDE_BLOCK
    for lane in range(0, LANES, WIDE_BLOCK):
        for row in range(0, whole, WIDE_BLOCK):
            gather_block(table, index, tile, lane, row, WIDE_BLOCK)
    for lane in range(0, LANES if whole < table.shape[1] else 0, BLOCK):
        gather_block(table, index, tile, lane, whole, BLOCK)


@inline
def extent(array: Any, start: int) -> tuple[int, int, int, int]:
    """Where the tile at ``start`` lies: its address, and its runs' number, stride and bytes."""
    batch, at = divmod(start, max(array.shape[2], 1))
    image, down, across = array.strides
    address = intp(array.ctypes.data) + batch * image + at * across
    if down < across:
        return address, LANES, across, 4 * array.shape[1]
    return address, array.shape[1], down, 4 * LANES


@inline
def fetch(extent: Any, part: int, parts: int) -> None:
    """Prefetch one of several parts of an extent, so that the work between hides the wait."""
    address, runs, stride, length = extent
    while part < runs:
        for line in range(0, length, 64):
            prefetch(address + part * stride + line)
        part += parts


@step
def multiply(matrix: Any, source: Any, target: Any, upcoming: Any) -> None:
    """target = matrix @ source, for as many rows at a time as the registers hold."""
    last, rows = len(target) - 1, 4 if LANES == 64 else 2
    for i in range(0, len(target), rows):
        fetch(upcoming[0], i // rows, last // rows + 1)
        fetch(upcoming[1], i // rows, last // rows + 1)
        j, k, m = uintp(min(i + 1, last)), uintp(min(i + 2, last)), uintp(min(i + 3, last))
        a = b = c = d = splat(0.0)
        for row in range(len(source)):
            x = load(source, row)
            a += x * matrix[uintp(i), row]
            b += x * matrix[j, row]
            c += x * matrix[k, row]
            d += x * matrix[m, row]
        store(target, i, a)
        store(target, j, b)
        if rows == 4:
            store(target, k, c)
            store(target, m, d)


@inline
def whiten(model: Any, x: Any, z: Any, upcoming: Any) -> Any:
    """z = matrix·(x − center). With no matrix, x and z are one tile.

    Returns NaN for each non-finite point, whose z is set to zero, and 0 for the others.
    """
    if len(model.matrix):
        for row in range(len(x)):
            store(x, row, load(x, row) - model.center[row])
        multiply(model.matrix, x, z, upcoming)
    nan = splat(0.0)
    for d in range(len(z)):
        nan += load(z, d) * 0.0
    if some(nan != 0.0):
        for d in range(len(z)):
            store(z, d, where(nan != 0.0, 0.0, load(z, d)))
    return nan


@inline
def _factor(z: Any, mean: Any, variance: Any, d: int) -> Any:
    return f.scaled_factor(load(z, d), mean[d], variance[d])


@step
def score(model: Any, z: Any, scores: Any, begin: int, upcoming: Any) -> None:
    """offset − exponent·log Π(1 + t²), with t = (z − μ)·w, of the components from `begin` on.

    Meanwhile it prefetches two upcoming extents, a little with each component.
    """
    for row in range(len(scores)):
        fetch(upcoming[0], row, len(scores))
        fetch(upcoming[1], row, len(scores))
        m = uintp(begin + row)
        mean, inverse_scale, variance = model.mean[m], model.inverse_scale[m], model.variance[m]
        heavy_tailed = model.lead[m, 0] > 0
        product = splat(1.0)
        twos = peak = excess = splat(0.0)
        for group in range(model.lead.shape[1]):
            first = uintp(group * GROUP)  # Unsigned indices are not checked for wrapping around.
            dims = range(first, first + uintp(min(GROUP, len(z) - group * GROUP)))
            if heavy_tailed:  # Π(1 + t²) = Π w² · Π((z − μ)² + 1/w²): three operations a term.
                product *= model.lead[m, group]
                if (group + 1) * GROUP <= len(z):  # A loop of fixed length is unrolled.
                    for k in range(0, GROUP, 2):
                        one = _factor(z, mean, variance, first + uintp(k))
                        product *= one * _factor(z, mean, variance, first + uintp(k + 1))
                else:
                    for d in dims:
                        product *= _factor(z, mean, variance, d)
            else:  # q = Π(1 + t²) − 1 keeps the tiny t² that a large ν multiplies back up.
                q = splat(0.0)
                for d in dims:
                    q = f.times_factor(q, load(z, d), mean[d], inverse_scale[d])
                product *= q + 1.0
                excess += q * (excess + 1.0)
            peak += product
            product, more = split(product)
            twos += more
        fraction = product - 1.0 if heavy_tailed else where(twos == 0.0, excess, product - 1.0)
        total = twos * LN2 + log1p_small(fraction)
        overflowed = peak * 0.0 != 0.0
        if some(overflowed):
            far = splat(0.0)
            for d in range(len(z)):
                far += f.log_factor(load(z, d), mean[d], inverse_scale[d])
            total = where(overflowed, far, total)
        store(scores, row, f.score(model.offset[m], model.exponent[m], total))


@inline
def logsumexp(scores: Any, first: int, count: int) -> tuple[Any, Any]:
    """The largest of ``count`` rows and Σ exp(row − largest). Each row becomes its term."""
    top = load(scores, first)
    for row in range(first + 1, first + count):
        top = maximum(top, load(scores, row))
    total = splat(0.0)
    for row in range(first, first + count):
        term = exp(load(scores, row) - top)
        store(scores, row, term)
        total += term
    return top, total


@step
def score_classes(model: Any, z: Any, scores: Any, out: Any, begin: int, upcoming: Any) -> None:
    """out = the log-densities of the classes from `begin` on. scores has K rows for each."""
    components = len(scores) // len(out)
    score(model, z, scores, begin * components, upcoming)
    for c in range(len(out)):
        top, total = load(scores, c * components), splat(1.0)
        for row in range(c * components + 1, (c + 1) * components):  # One exp fewer than rows.
            other = load(scores, row)
            ratio = exp(0.0 - abs(other - top))
            top, total = (
                maximum(other, top),
                where(other > top, total * ratio + 1.0, total + ratio),
            )
        store(out, c, top + log(total) if components > 1 else top)


@inline
def _weight(model: Any, upstream: Any, m: int) -> Any:
    """−2·exponent·upstream, flushed to zero before it could make slow subnormal products."""
    weight = load(upstream, m) * (-2 * model.exponent[m])
    return where(abs(weight) < 1e-30, 0.0, weight)


@step
def pull_back(model: Any, z: Any, upstream: Any, gradient: Any) -> None:
    """gradient[d] = Σ_m −2·exponent·upstream[m]·a / (a² + 1/w²), with a = z − μ."""
    largest = splat(0.0)
    for d in range(len(z)):
        store(gradient, d, 0.0)
        largest = maximum(largest, abs(load(z, d)))
    paired = len(upstream) // 2 * 2 if model.moderate[0] and not some(largest > MODERATE) else 0
    for m in range(0, paired, 2):  # Division is the slow step, so two components share one.
        first, second = _weight(model, upstream, m), _weight(model, upstream, m + 1)
        for d in range(len(z)):
            a, b = load(z, d) - model.mean[uintp(m), d], load(z, d) - model.mean[uintp(m + 1), d]
            u, v = a * a + model.variance[uintp(m), d], b * b + model.variance[uintp(m + 1), d]
            store(gradient, d, load(gradient, d) + (first * a * v + second * b * u) / (u * v))
    for m in range(paired, len(upstream)):
        weight, mean = _weight(model, upstream, m), model.mean[m]
        for d in range(len(z)):
            slope = f.slope(load(z, d), mean[d], model.inverse_scale[m, d])
            store(gradient, d, load(gradient, d) + slope * weight)
