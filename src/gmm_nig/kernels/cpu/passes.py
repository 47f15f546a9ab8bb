"""The density's CPU kernels. Each thread claims spans of points until none is left."""

from typing import Any

from .lanes import LANES, claim, load, splat, store, where
from .tiles import (
    NOTHING,
    extent,
    logsumexp,
    multiply,
    pull_back,
    score,
    score_classes,
    transfer,
    whiten,
)

SPAN = 512


def forward(counter: Any, tiles: Any, model: Any, features: Any, out: Any) -> None:
    """Class log-densities: (B, F, S) → (B, C, S)."""
    points = features.shape[0] * features.shape[2]
    while True:
        first = claim(counter, SPAN)
        if first >= points:
            return
        for start in range(first, min(first + SPAN, points), LANES):
            transfer(features, start, tiles.x, True)
            nan = whiten(model, tiles.x, tiles.z, NOTHING)
            upcoming = extent(features, start + LANES), extent(out, start)
            score_classes(model, tiles.z, tiles.scores, tiles.classes, 0, upcoming)
            for c in range(len(tiles.classes)):
                store(tiles.classes, c, load(tiles.classes, c) + nan)
            transfer(out, start, tiles.classes, False)


def backward(counter: Any, tiles: Any, model: Any, features: Any, upstream: Any, out: Any) -> None:
    """The features' gradient, (B, F, S), from that of the class log-densities, (B, C, S)."""
    points = features.shape[0] * features.shape[2]
    components = len(tiles.scores) // len(tiles.classes)
    while True:
        first = claim(counter, SPAN)
        if first >= points:
            return
        for start in range(first, min(first + SPAN, points), LANES):
            transfer(features, start, tiles.x, True)
            transfer(upstream, start, tiles.classes, True)
            nan = whiten(model, tiles.x, tiles.z, NOTHING)
            upcoming = extent(features, start + LANES), extent(out, start)
            score(model, tiles.z, tiles.scores, 0, upcoming)
            undefined = splat(0.0)
            for c in range(len(tiles.classes)):
                _, total = logsumexp(tiles.scores, c * components, components)
                weight = load(tiles.classes, c)
                undefined = where(weight != 0.0, nan, undefined)
                weight = weight / total + undefined
                for m in range(c * components, (c + 1) * components):
                    store(tiles.scores, m, load(tiles.scores, m) * weight)
            pull_back(model, tiles.z, tiles.scores, tiles.gradient)
            if len(model.matrix):
                multiply(model.matrix.T, tiles.gradient, tiles.x, NOTHING)
            transfer(out, start, tiles.x if len(model.matrix) else tiles.gradient, False)
