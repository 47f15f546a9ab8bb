# mypy: allow-untyped-defs
"""The GPU kernel's last step: class log-densities to a prediction, as ``read_out`` defines it."""

import triton
import triton.language as tl

from ..readout import HOST_FLOOR
from .tiles import INFINITY

__all__ = ["read_out"]

_HOST_FLOOR = tl.constexpr(HOST_FLOOR)


@triton.jit
def _column(vector, c, C: tl.constexpr):
    return tl.load(vector + c, c < C, 0)[:, None]


@triton.jit
def _log_softmax(logits, included):
    logits = tl.where(included, logits, -INFINITY)
    logits -= tl.max(logits, 0)[None, :]
    return logits - tl.log(tl.sum(tl.exp(logits), 0))[None, :]


@triton.jit
def read_out(
    density, host, c,
    seen, borrowed, weight, host_weight, bias, gate,
    HOSTED: tl.constexpr, D: tl.constexpr, C: tl.constexpr,
):  # fmt: skip
    """Probabilities, label, confidence, entropy and novelty, from (classes, points) tensors."""
    fitted = _column(seen, c, C) != 0
    valid = fitted
    top = tl.max(tl.where(fitted, density, -INFINITY), 0)
    poison = tl.where(fitted, density * 0.0, 0.0)
    logits = _column(weight, c, C) * (density - top[None, :]) + _column(bias, c, C)
    if HOSTED:
        valid |= _column(borrowed, c, C) != 0
        h = _log_softmax(host, valid)
        poison += tl.where((host < INFINITY) & (h <= 0.0), 0.0, 1.0)
        logits += _column(host_weight, c, C) * tl.maximum(h, _HOST_FLOOR)
    q = tl.exp(_log_softmax(logits, fitted))
    if HOSTED:
        share = tl.sum(tl.where(fitted, tl.exp(h), 0.0), 0)
        q = tl.where(fitted, q * share[None, :], tl.exp(h))

    novelty = -top / D
    doubt = tl.load(gate) * tl.sigmoid(tl.load(gate + 1) * (novelty - tl.load(gate + 2)))
    good = tl.sum(poison + q * 0.0, 0) + doubt * 0.0 == 0.0
    doubt = tl.where(good, doubt, 1.0)
    q = tl.where(valid, tl.where(good[None, :], q, 0.0), -1.0)
    best, label = tl.max(q, 0, return_indices=True)
    floor = doubt / tl.sum(valid.to(tl.float32))
    probs = tl.where(valid, (1.0 - doubt)[None, :] * q + floor[None, :], 0.0)
    entropy = -tl.sum(probs * tl.log(tl.where(probs > 0.0, probs, 1.0)), 0)
    return probs, label, (1.0 - doubt) * best + floor, entropy, tl.where(good, novelty, INFINITY)
