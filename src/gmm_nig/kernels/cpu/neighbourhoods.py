"""Sums of values, (N, width), over voxels or windows: a table with a row for each of them."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from numpy import float32, int64, uint64

from ...formulas import SCALES, STAGGER, WINDOWS
from ...support.layout import Layout
from ..parameters import CELL_BITS
from ..plain.neighbourhoods import near_origin
from .functions import inline, step
from .lanes import BLOCK, LANES, add_block, claim, load_at, splat, store_at
from .launch import floats, fresh, run

_STRIP = 6144  # values along a row of an image; a window's rows of them stay in the cache
_GOLDEN = 0x9E3779B97F4A7C15  # Fibonacci hashing


def empty_rows(count: int, width: int) -> np.ndarray:
    """(count, width), with room behind it for a vector that starts at its last value."""
    memory = fresh(torch.empty(count * width + LANES, dtype=torch.float32, device="cpu"))
    memory[-LANES:] = 0
    return memory[:-LANES].reshape(count, width)


def sum_around(
    values: np.ndarray,
    real: np.ndarray,
    scans: Any,
    layout: Layout,
    cells: torch.Tensor,
    wanted: Iterable[int],
) -> tuple[np.ndarray, np.ndarray]:
    """The table, and each point's row in it at the wanted scales, (S, N).

    Values are zero where a point is not real, and its row is arbitrary.
    """
    (count, width), wanted = values.shape, list(wanted)
    slots = np.empty((SCALES, count), int64)
    if layout.coords is None:
        table = empty_rows(len(wanted) * count, width)
        for place, scale in enumerate(wanted):
            slots[scale] = np.arange(place * count, (place + 1) * count)
            radius = WINDOWS[scale] // 2
            _windows(values, table[place * count :], layout.shape, radius)
        return table, slots
    grids = np.array([floats(cells), STAGGER], float32)
    scales, counts = np.array(wanted, int64), np.zeros(len(wanted), int64)

    def scratch() -> tuple[np.ndarray, np.ndarray]:
        return np.empty(2 << count.bit_length(), np.int32), np.empty(count + 1, int64)

    coords = floats(near_origin(layout.coords, cells))[None]
    run(_number_voxels, count, scratch, coords, real, scans, grids, scales, slots, counts)
    table = np.zeros((counts.sum() + 1, width), float32)
    run(_sum_voxels, count, int, values, scales, slots, counts.cumsum() - counts, table)
    return table, slots


@inline
def scan_of(scans: Any, point: int) -> int:
    """From each point's scan, or else the length of a run."""
    ids, length = scans
    return ids[point] if len(ids) else point // length


def _number_voxels(
    counter: Any,
    scratch: Any,
    coords: Any,
    real: Any,
    scans: Any,
    grids: Any,
    scales: Any,
    slots: Any,
    counts: Any,
) -> None:
    """Number each scale's voxels from 1 as they appear, by open addressing."""
    (numbers, keys), (ids, length) = scratch, scans
    shift = uint64(64 - int(math.log2(len(numbers)) + 0.5))
    while True:
        job = claim(counter, 1)
        if job >= len(scales):
            return
        slot, inverse, offset = slots[scales[job]], grids[0, scales[job]], grids[1, scales[job]]
        for scan in range(-(-len(slot) // length)):
            slot[scan * length : (scan + 1) * length] = scan
        for i in range(len(ids)):
            slot[i] = ids[i]
        for axis in range(3):
            for i in range(len(slot)):
                x = coords[0, i, axis]
                cell = np.floor((x if abs(x) < math.inf else float32(0)) * inverse + offset)
                cell = min(max(cell, float32(-1e9)), float32(1e9))
                slot[i] = slot[i] << CELL_BITS | int64(cell) & (2**CELL_BITS - 1)
        numbers[:] = count = 0
        for i in range(len(slot)):
            key, number = slot[i], 0
            if real[i]:
                at = uint64(key) * uint64(_GOLDEN) >> shift
                while numbers[at] and keys[uint64(numbers[at])] != key:
                    at = (at + uint64(1)) & uint64(len(numbers) - 1)
                number = numbers[at]
                if not number:
                    count += 1
                    numbers[at], keys[count], number = count, key, count
            slot[i] = number
        counts[job] = count


def _sum_voxels(
    counter: Any, _: Any, values: Any, scales: Any, slots: Any, starts: Any, table: Any
) -> None:
    """One thread takes a whole scale, so the order of the sums is fixed. Row 0 stays empty."""
    while True:
        job = claim(counter, 1)
        if job >= len(scales):
            return
        slot = slots[scales[job]]
        for i in range(len(slot)):
            if slot[i]:
                slot[i] += starts[job]
                for at in range(0, values.shape[1], BLOCK):
                    add_block(values, i, table, slot[i], at)


def _windows(values: np.ndarray, out: np.ndarray, shape: Any, radius: int) -> None:
    count, width = values.shape

    def sweep(source: np.ndarray, target: np.ndarray, rows: int, columns: int, side: int) -> None:
        strip = max(_STRIP // width, 64)

        def scratch() -> tuple[np.ndarray, ...]:
            return tuple(np.zeros((2, (strip + 2 * side) * width + 2 * LANES), float32))

        sizes = count // (rows * columns), rows, columns, width, strip
        run(_sum_windows, count, scratch, source.ravel(), target.ravel(), sizes, radius, side)

    if len(shape) == 4:
        source, values = values, empty_rows(count, width)
        sweep(source, values, shape[1], shape[2] * shape[3], 0)
    sweep(values, out, shape[-2], shape[-1], radius)


@step
def _sum_shifted(source: Any, first: int, stride: int, terms: int, out: Any, size: int) -> None:
    """out[i] = Σ_k source[first + i + k·stride]. It reads and writes up to a vector too far."""
    for i in range(0, size, LANES):
        total = splat(0.0)
        for k in range(terms):
            total += load_at(source, first + i + k * stride)
        store_at(out, i, total)


def _sum_windows(
    counter: Any, scratch: Any, values: Any, out: Any, sizes: Any, radius: int, side: int
) -> None:
    """Sum `radius` rows up and down, then `side` columns left and right, a strip at a time.

    A running sum would carry the rounding of one huge energy along the rest of the image.
    """
    (images, rows, columns, width, strip), (line, sums) = sizes, scratch
    strips = -(-columns // strip)
    while True:
        job = claim(counter, 1)
        if job >= images * strips:
            return
        image, left = job // strips, job % strips * strip
        right = min(left + strip, columns)
        low, high = max(left - side, 0), min(right + side, columns)
        before, size = (low - left + side) * width, (high - low) * width
        line[:before] = 0
        for y in range(rows):
            top, bottom = max(y - radius, 0), min(y + radius + 1, rows)
            first = ((image * rows + top) * columns + low) * width
            _sum_shifted(values, first, columns * width, bottom - top, line[before:], size)
            line[before + size : before + size + side * width] = 0
            _sum_shifted(line, 0, width, 2 * side + 1, sums, (right - left) * width)
            target = out[((image * rows + y) * columns + left) * width :]
            for i in range((right - left) * width):
                target[i] = sums[i]
