"""The CPU kernel's last step: class log-densities to a prediction, as ``read_out`` defines it."""

import math
from typing import Any

from ..readout import HOST_FLOOR
from .lanes import load, maximum, splat, store, where
from .tiles import absolute, exp, inline, log

__all__ = ["read_out"]

_SMALLEST = 2.0**-126


@inline
def _softmax(tile: Any, included: Any, out: Any) -> tuple[Any, Any]:
    """out = exp(row − largest) for the included rows; returns the largest and their sum."""
    top, total = splat(-math.inf), splat(0.0)
    for c in range(len(tile)):
        if included[c]:
            top = maximum(top, load(tile, c))
    for c in range(len(tile)):
        term = exp(load(tile, c) - top) if included[c] else splat(0.0)
        store(out, c, term)
        total += term
    return top, total


@inline
def read_out(readout: Any, valid: Any, dims: int, hosted: bool, tiles: Any) -> None:
    """Turn tiles.classes into probabilities, and put the four other results in tiles.summary.

    If hosted, tiles.host holds the host's logits. tiles.scores is free for scratch.
    """
    seen, probs, host, spare = readout.seen, tiles.classes, tiles.host, tiles.scores
    top, poison, count, first_valid = splat(-math.inf), splat(0.0), 0, 0
    for c in range(len(probs)):
        first_valid = first_valid if count else c
        count += valid[c]
        if seen[c]:
            top = maximum(top, load(probs, c))
            poison += load(probs, c) * 0.0
    for c in range(len(probs)):
        store(probs, c, (load(probs, c) - top) * readout.weight[c] + readout.bias[c])

    share = host_scale = splat(1.0)
    if hosted:
        host_top, host_total = _softmax(host, valid, spare)
        log_total, host_scale, share = log(host_total), 1.0 / host_total, splat(0.0)
        for c in range(len(probs)):
            logit = load(host, c)
            poison += where(logit < math.inf, 0.0, math.nan)
            h = maximum(logit - host_top - log_total, HOST_FLOOR)
            store(probs, c, load(probs, c) + h * readout.host_weight[c])
            if seen[c]:
                share += load(spare, c) * host_scale
    share = share / _softmax(probs, seen, probs)[1]

    novelty = top * (-1 / dims)
    ceiling, slope, threshold = readout.gate[0], readout.gate[1], readout.gate[2]
    odds = (novelty - threshold) * slope
    small = exp(0.0 - absolute(odds))
    doubt = where(odds > 0.0, 1.0, small) * ceiling / (small + 1.0)
    good = (share + doubt) * 0.0 + poison == 0.0
    doubt = where(good, doubt, 1.0)

    best, label, entropy = splat(0.0), splat(first_valid), splat(0.0)
    for c in range(len(probs)):
        if valid[c]:  # The softmax left the other rows at zero.
            q = load(probs, c) * share if seen[c] else load(spare, c) * host_scale
            q = where(good, q, 0.0)
            label, best = where(q > best, c, label), maximum(q, best)
            p = q * (1.0 - doubt) + doubt * (1 / count)
            entropy -= p * log(maximum(p, _SMALLEST))
            store(probs, c, p)
    store(tiles.summary, 0, label)
    store(tiles.summary, 1, best * (1.0 - doubt) + doubt * (1 / count))
    store(tiles.summary, 2, entropy)
    store(tiles.summary, 3, where(good, novelty, math.inf))
