# mypy: allow-untyped-defs
# Triton gives annotations a meaning of its own, so only compile-time constants carry one.
"""Sums of values, (N, width), over voxels or windows, at three scales in each launch."""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...formulas import STAGGER, WINDOWS
from ...support.layout import Layout
from ..parameters import CELL_BITS
from ..plain.neighbourhoods import near_origin
from .launch import launch
from .tiles import INFINITY

# At least one for each thread: threads that shared a point would not share its atomic's result.
_BLOCK = tl.constexpr(256)
_COLUMNS = tl.constexpr(8)
_CELLS = tl.constexpr(2**CELL_BITS)
_GOLDEN = tl.constexpr(0x61C8864680B583EB)  # Fibonacci hashing


def sum_around(
    given: dict[str, Any], layout: Layout, cells: Tensor
) -> tuple[Tensor, Tensor | None]:
    """A table of sums of given["values"], (3, N, width), and each point's row in it, (3, N).

    A voxel has the row of the point that claimed it. A window has that of its own pixel: None.
    """
    values = given["values"]
    count, width = values.shape
    if layout.coords is None:
        radii = dict(zip(("a", "b", "c"), (side // 2 for side in WINDOWS), strict=True))
        for axis in range(1, len(layout.shape)):
            table, stride = values.new_empty(3, count, width), math.prod(layout.shape[axis + 1 :])
            sweep = {"values": values, "table": table, "SHARED": axis == 1, "total": count * width}
            sweep |= {"stride": stride * width, "length": layout.shape[axis]}
            launch(sum_windows, (-(-count * width // _BLOCK.value), 3), sweep | radii)
            values = table
        return values, None
    coords = near_origin(layout.coords, cells)
    voxels: dict[str, Any] = dict(zip("abc", STAGGER, strict=True), cells=cells)
    voxels["coords_n"], voxels["coords_r"] = coords.stride()
    bits = count.bit_length() + 1  # The hash table is at most half full.
    voxels |= {
        "coords": coords,
        "bits": bits,
        "owners": values.new_zeros(3, 1 << bits, dtype=torch.int32),
        "slots": values.new_empty(3, count, dtype=torch.int32),
        "table": values.new_zeros(3, count, width),
    }
    launch(sum_voxels, (-(-count // _BLOCK.value), 3), given | voxels, fuse=False)
    return voxels["table"], voxels["slots"]


@triton.jit
def scan_of(scans, n, inside, run, num_scans):
    """From each point's scan, or else the length of a run. A wrong number cannot leave memory."""
    scan = n // run if scans is None else tl.load(scans + n, inside, 0).to(tl.int64)
    return tl.minimum(tl.maximum(scan, 0), num_scans - 1)


@triton.jit
def _of_scale(a, b, c):
    return tl.where(tl.program_id(1) == 0, a, tl.where(tl.program_id(1) == 1, b, c))


@triton.jit
def _key(scan, coords, stride, inside, inverse, offset):
    """A voxel's number, from its scan's and from pointers to x."""
    for axis in tl.static_range(3):
        x = tl.load(coords + axis * stride.to(tl.int64), inside, 0.0).to(tl.float32)
        cell = tl.floor(tl.where(tl.abs(x) < INFINITY, x, 0.0) * inverse + offset)
        cell = tl.minimum(tl.maximum(cell, -1e9), 1e9).to(tl.int64)
        scan = scan * _CELLS + (cell & (_CELLS - 1))
    return scan


@triton.jit(do_not_specialize=["coords_r", "count", "run", "num_scans", "bits"])
def sum_voxels(
    values, table, slots, owners, coords, coords_n, coords_r, scans,
    count, run, num_scans, bits, cells, a, b, c, C: tl.constexpr,
):  # fmt: skip
    """Open addressing. An entry holds its owner's number plus one, from which its key follows."""
    scale = tl.program_id(1).to(tl.int64)
    inverse, offset = tl.load(cells + scale), _of_scale(a, b, c)
    n = tl.program_id(0).to(tl.int64) * _BLOCK + tl.arange(0, _BLOCK)
    live = tl.load(values + n * (C + 2) + C + 1, n < count, 0.0) > 0
    scan = scan_of(scans, n, live, run, num_scans)
    key = _key(scan, coords + n * coords_n, coords_r, live, inverse, offset)
    last = (tl.full((), 1, tl.int64) << bits) - 1
    at, owner, pending = tl.where(live, (key * _GOLDEN) >> (64 - bits), n), n, live
    while tl.max(pending.to(tl.int32)) > 0:
        # The swap takes no mask, so points that are done expect a value that no entry has.
        entry, empty = owners + scale * (last + 1) + (at & last), tl.where(pending, 0, -1)
        held = tl.atomic_cas(entry, empty, (n + 1).to(tl.int32), sem="relaxed")
        owner = tl.where(pending, tl.where(held == 0, n, held - 1), owner)
        scan = scan_of(scans, owner, pending, run, num_scans)
        theirs = _key(scan, coords + owner * coords_n, coords_r, pending, inverse, offset)
        pending = pending & (theirs != key)
        at += 1
    tl.store(slots + scale * count + n, owner.to(tl.int32), n < count)
    for first in range(0, C + 2, _COLUMNS):
        column = first + tl.arange(0, _COLUMNS)[None, :]
        wanted = live[:, None] & (column < C + 2)
        terms = tl.load(values + n[:, None] * (C + 2) + column, wanted, 0.0)
        sums = table + (scale * count + owner[:, None]) * (C + 2) + column
        tl.atomic_add(sums, terms, wanted, sem="relaxed")


@triton.jit(do_not_specialize=["total", "stride", "length", "a", "b", "c"])
def sum_windows(values, table, total, stride, length, a, b, c, SHARED: tl.constexpr):
    """Along one axis. The first sweep has one source for all scales."""
    scale, radius = tl.program_id(1).to(tl.int64), _of_scale(a, b, c)
    i = tl.program_id(0).to(tl.int64) * _BLOCK + tl.arange(0, _BLOCK)
    if not SHARED:
        values += scale * total
    place, sums = i // stride % length, tl.zeros((_BLOCK,), tl.float32)
    for step in range(-radius, radius + 1):
        inside = (i < total) & (place + step >= 0) & (place + step < length)
        sums += tl.load(values + i + stride.to(tl.int64) * step, inside, 0.0)
    tl.store(table + scale * total + i, sums, i < total)
