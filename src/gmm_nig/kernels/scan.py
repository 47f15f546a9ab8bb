# mypy: allow-untyped-defs
# Triton gives annotations a meaning of its own.
"""What `Trust` makes of one scan's sums: scalar code that Numba and Triton both compile."""

import math
from operator import getitem as at
from types import FunctionType
from typing import Any

__all__ = ["verdict_with"]


def verdict_with(**names: Any) -> FunctionType:
    """The formula, with a compiler's own `math` module or its own way to read `at` an index."""
    return FunctionType(_verdict.__code__, globals() | names)


def _verdict(
    square, near, level, size, conflict,
    validated, limits, strengths, usual, deviation,
    least_shift, noise, gate_slope,
):  # fmt: skip
    """The scan's share of the fitted evidence, its part of 1/β − 1, and its drift.

    It has `size` real points, over which `level` and `conflict` are sums. Of them, `near` count in
    the mean residual, whose mean square about the centre is `square`.
    """
    shift = max(square - noise * noise / max(near, 1e-6), 0.0) + least_shift
    chance = 1.0 / max(size, 1.0)
    level = level * chance
    gate = 1.0 + gate_slope * math.log(validated / shift + 1e-30)
    excess = at(strengths, 1) * shift - at(limits, 1)
    excess += at(strengths, 2) * (level - noise * math.sqrt(chance))
    excess += at(strengths, 3) * (conflict * chance - noise * math.sqrt(chance))
    moved = (math.log(shift) - at(usual, 0)) / at(deviation, 0)
    risen = (level - at(usual, 1)) / math.sqrt(at(deviation, 1) * at(deviation, 1) + chance)
    thinned = (-math.log(size + 1.0) - at(usual, 2)) / at(deviation, 2)
    return min(max(gate, 0.0), 1.0), max(excess, 0.0), max(max(moved, risen), thinned)
