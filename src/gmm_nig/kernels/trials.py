"""A back end's results beside plain torch's, on a few hundred made-up points.

The points have the dtypes and widths of a real call, so the same kernels are compiled. Every
weight counts, so no term can be wrong unseen.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import formulas as f
from ..support.layout import Layout, Pass
from ..support.points import planes
from . import plain
from .parameters import Components, Mixture, Weights

_SHAPES = {1: (320,), 2: (2, 160), 3: (2, 10, 16), 4: (2, 2, 5, 16)}
_TOLERANCE = 0.01
_STRAYS = 0.02  # the share of points at which rounding may decide a label or a voxel


def density(backend: Any, features: Tensor, like: Mixture, gradient: bool) -> None:
    """Raise unless `forward`, or `backward`, agrees."""
    draw = _drawing(features.device)
    mixture, x = _mixture(like, draw), _values(features, draw)
    upstream = planes(draw(len(x), like.num_classes, *x.shape[2:]))
    results = []
    for each in backend, plain:
        out = torch.empty_like(planes(x) if gradient else upstream)
        if gradient:
            each.backward(planes(x), mixture, upstream, out)
        else:
            each.forward(planes(x), mixture, out)
        results.append(out)
    _compare("gradient" if gradient else "density", *results)


def predict(backend: Any, observed: Pass, like: Mixture, shortlist: int) -> None:
    """Raise unless `predict` agrees."""
    draw, given = _drawing(observed.features.device), observed.layout
    mixture, x = _mixture(like, draw), _values(observed.features, draw)
    logits = None if observed.logits is None else 3 * _values(observed.logits, draw)
    count, layout = x.numel() // x.shape[1], Layout.of(x)
    if given.scans is not None:
        layout = layout._replace(num_scans=2, scans=(draw(count) > 0).long())
    coords = None if given.coords is None else draw(count, 3).to(given.coords.dtype)
    mask = None if given.mask is None else draw(count) < 1
    observed = Pass(x, logits, layout._replace(coords=coords, mask=mask))

    def log_density(points: Tensor, mixture: Mixture) -> Tensor:
        out = points.new_empty(len(points), mixture.num_classes)
        plain.forward(planes(points), mixture, planes(out))
        return out

    weights = busy_weights(like.num_classes, like.components.mean.shape[1], draw)
    terms = plain.readout.terms_of(observed, mixture, weights, shortlist, log_density)
    sums = plain.readout.scan_sums(terms, weights, observed.layout)
    shift = sums.statistics(weights.shared, weights.residual).shift
    weights.shared[f.VALIDATED] = 0.85 * shift.min()  # so that the gate is partly open
    expected = plain.predict(observed, mixture, weights, shortlist, log_density)
    got = [torch.empty_like(field, memory_format=torch.contiguous_format) for field in expected]
    backend.predict(observed, mixture, weights, shortlist, got)
    names = "labels", "probs", "confidence", "entropy", "novelty", "trust", "drift"
    for name, ours, theirs in zip(names, got, expected, strict=True):
        _compare(name, ours, theirs)


def busy_weights(classes: int, width: int, draw: Callable[..., Tensor]) -> Weights:
    """Weights that all count, with which ordinary scans are somewhat faded."""
    w, v = 0.1 + draw(len(f.SHARED)).abs() / 4, 0.1 + draw(f.ROW, classes).abs() / 4
    values = {f.KEEP_LABELS: 0, f.TYPICAL: 1, f.SPREAD: 1, f.FAR: 2, f.VALIDATED: 0.2}
    values |= {f.CELLS + scale: 1 / size for scale, size in enumerate(f.VOXELS)}
    for index, value in (values | {f.CONFLICT_CAP: 5, f.WHOLE_SIZE: 400}).items():
        w[index].fill_(value)
    v[f.VALID].fill_(1)
    v[f.PRESENT].fill_(1)
    v[f.PRIOR] /= v[f.PRIOR].sum()
    correction, means = draw(2, classes, width) / 10
    return Weights(w, v.T.contiguous(), correction, draw(width) / 3, means)


def _drawing(device: torch.device) -> Callable[..., Tensor]:
    options: Any = {"generator": torch.Generator().manual_seed(0), "dtype": torch.float32}
    return lambda *shape: torch.randn(shape, device="cpu", **options).to(device)


def _values(like: Tensor, draw: Callable[..., Tensor]) -> Tensor:
    batch, *grid = _SHAPES[min(like.ndim - 1, 4)]
    return draw(batch, like.shape[1], *grid).to(like.dtype)


def _mixture(like: Mixture, draw: Callable[..., Tensor]) -> Mixture:
    center, matrix, mean, scale, exponent, offset = (draw(*t.shape) for t in like.tensors())
    offset -= mean.shape[1] / 2
    components = Components(mean / 3, 0.3 + scale.abs() / 9, 2 + exponent.abs(), offset)
    return Mixture(center, matrix / matrix.shape[1] ** 0.5, components, like.num_classes)


def _compare(name: str, got: Tensor, expected: Tensor) -> None:
    got, expected = got.float().cpu(), expected.float().cpu()
    wrong = ~torch.isclose(got, expected, _TOLERANCE, _TOLERANCE / 10)
    if wrong.float().mean() > _STRAYS:
        raise ArithmeticError(f"{wrong.float().mean():.0%} of its {name} differ from torch's.")
