"""The `ops` of `formulas` on lanes, and the formulas compiled with them."""

import math
import sys
from typing import Any

from numba import njit

from ... import formulas
from .lanes import maximum, minimum, power_of_two, splat, split, sqrt, where

__all__ = ["abs", "exp", "f", "log", "maximum", "minimum", "sigmoid", "sqrt", "where"]

# The kernels allocate nothing, so they need no reference counts, which threads would fight over.
OPTIONS: dict[str, Any] = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}
_INTERNAL: dict[str, Any] = OPTIONS | {"no_cpython_wrapper": True}
step, inline = njit(**_INTERNAL), njit(forceinline=True, **_INTERNAL)

LN2 = math.log(2)


@inline
def abs(x: Any) -> Any:
    return maximum(x, 0.0 - x)


@inline
def log1p_small(x: Any) -> Any:
    """log(1 + x) = 2·atanh(x / (2 + x)), for √½ ≤ 1 + x < √2."""
    s = x / (x + 2.0)
    t = s * s
    return s * ((((t * (2 / 9) + 2 / 7) * t + 2 / 5) * t + 2 / 3) * t + 2.0)


@inline
def log(x: Any) -> Any:
    """log x, for a positive normal x."""
    mantissa, twos = split(splat(x))
    return twos * LN2 + log1p_small(mantissa - 1.0)


@inline
def exp(x: Any) -> Any:
    """eˣ for x < 88; zero where it would be subnormal."""
    n = (x * (1 / LN2) + 1.5 * 2**23) - 1.5 * 2**23  # Rounds to a whole number.
    r = x - n * LN2
    tail = (((r * (1 / 5040) + 1 / 720) * r + 1 / 120) * r + 1 / 24) * r + 1 / 6
    return where(x < -87.0, 0.0, (((tail * r + 0.5) * r + 1.0) * r + 1.0) * power_of_two(n))


@inline
def sigmoid(x: Any) -> Any:
    small = exp(0.0 - abs(x))
    return where(x > 0.0, 1.0, small) / (small + 1.0)


f = formulas.bind(inline, ops=sys.modules[__name__])
