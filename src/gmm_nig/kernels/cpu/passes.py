"""The CPU kernels. Each thread runs one, and claims spans of points until none is left."""

from typing import Any

from .lanes import LANES, claim, load, splat, store, where
from .readout import read_out
from .tiles import extent, inline, log, logsumexp, multiply, pull_back, score, transfer, whiten

__all__ = ["SPAN", "backward", "forward", "predict"]

SPAN = 512


@inline
def _class_density(tiles: Any, model: Any, features: Any, out: Any, start: int) -> None:
    transfer(features, start, tiles.x, True)
    poison = whiten(model, tiles.x, tiles.z)
    score(model, tiles.z, tiles.scores, (extent(features, start + LANES), extent(out, start)))
    components = len(tiles.scores) // len(tiles.classes)
    for c in range(len(tiles.classes)):
        if components == 1:
            store(tiles.classes, c, load(tiles.scores, c) + poison)
        else:
            top, total = logsumexp(tiles.scores, c * components, components)
            store(tiles.classes, c, top + log(total) + poison)


def forward(counter: Any, tiles: Any, model: Any, features: Any, out: Any) -> None:
    """Class log-densities: (B, F, S) → (B, C, S)."""
    points = features.shape[0] * features.shape[2]
    first = claim(counter, SPAN)
    while first < points:
        for start in range(first, min(first + SPAN, points), LANES):
            _class_density(tiles, model, features, out, start)
            transfer(out, start, tiles.classes, False)
        first = claim(counter, SPAN)


def predict(
    counter: Any,
    tiles: Any,
    model: Any,
    features: Any,
    host: Any,
    probs: Any,
    readout: Any,
    valid: Any,
    labels: Any,
    summaries: Any,
) -> None:
    """The whole of inference. host is empty if there is none; labels and summaries are flat."""
    points = features.shape[0] * features.shape[2]
    first = claim(counter, SPAN)
    while first < points:
        for start in range(first, min(first + SPAN, points), LANES):
            _class_density(tiles, model, features, probs, start)
            if len(host):
                transfer(host, start, tiles.host, True)
            read_out(readout, valid, len(tiles.z), len(host) > 0, tiles)
            transfer(probs, start, tiles.classes, False)
            for lane in range(min(LANES, points - start)):
                labels[start + lane] = tiles.summary[0, lane]
                for row in range(len(summaries)):
                    summaries[row][start + lane] = tiles.summary[row + 1, lane]
        first = claim(counter, SPAN)


def backward(counter: Any, tiles: Any, model: Any, features: Any, upstream: Any, out: Any) -> None:
    """The features' gradient, (B, F, S), from that of the class log-densities, (B, C, S)."""
    points = features.shape[0] * features.shape[2]
    components = len(tiles.scores) // len(tiles.classes)
    first = claim(counter, SPAN)
    while first < points:
        for start in range(first, min(first + SPAN, points), LANES):
            transfer(features, start, tiles.x, True)
            transfer(upstream, start, tiles.classes, True)
            poison = whiten(model, tiles.x, tiles.z)
            upcoming = extent(features, start + LANES), extent(out, start)
            score(model, tiles.z, tiles.scores, upcoming)
            spoiled = splat(0.0)
            for c in range(len(tiles.classes)):
                _, total = logsumexp(tiles.scores, c * components, components)
                weight = load(tiles.classes, c)
                spoiled = where(weight != 0.0, poison, spoiled)
                weight = weight / total + spoiled
                for m in range(c * components, (c + 1) * components):
                    store(tiles.scores, m, load(tiles.scores, m) * weight)
            pull_back(model, tiles.z, tiles.scores, tiles.gradient)
            if len(model.matrix):
                multiply(model.matrix.T, tiles.gradient, tiles.x)
            transfer(out, start, tiles.x if len(model.matrix) else tiles.gradient, False)
        first = claim(counter, SPAN)
