"""Sinkhorn-EM on a sample, and the statistics that each fold leaves when it is held out."""

import copy
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from ..bayes.mixture import ClassMixture
from ..bayes.moments import Moments
from ..bayes.whitening import discriminant_projection
from ..config import HeadConfig
from .sample import Sample

__all__ = ["fit_mixture", "held_out_mixtures"]

_EM_STEPS = 6
_EM_POINTS = 500  # a component, until the last step


def fit_mixture(
    sample: Sample, components: int, config: HeadConfig
) -> tuple[ClassMixture, Tensor]:
    """A new mixture, and each point's weight as its class's components share it, (N, K)."""
    features, labels = sample.points.features, sample.points.labels
    mixture = ClassMixture(features.shape[1], sample.counts.shape[1], components, config).eval()
    if mixture.projection is not None:
        some = slice(None, None, 1 + features.numel() // 2**23)
        mixture.projection.copy_(
            discriminant_projection(features[some], labels[some], mixture.width)
        )
    xs, ws = _by_class(sample, mixture, sample.weights)

    def assign(most: int | None) -> list[Tensor]:
        shares = []
        for c, (x, w) in enumerate(zip(xs, ws, strict=True)):
            x, part = x[None, :most], w[None, :most]
            scores = mixture.score(x, part, slice(c, c + 1))
            shares.append(
                mixture.em.assign(scores, part)[0] * part.T * (len(w) / max(part.shape[1], 1))
            )
        return shares

    # One Gaussian a class gives the first whitening, in which every class is then cut in K.
    evenly = [w.unsqueeze(1).expand(-1, components) / components for w in ws]
    mixture.restart(_summarise(xs, evenly), sample.counts)
    mixture.known.zero_()
    for most in [_EM_POINTS * components] * _EM_STEPS + [None]:
        shares = assign(most)
        mixture.restart(_summarise(xs, shares), sample.counts)
    return mixture, torch.cat(shares)


def held_out_mixtures(
    sample: Sample, mixture: ClassMixture, shares: Tensor, fold: Tensor
) -> Iterator[ClassMixture]:
    """For each fold in turn, the mixture of the others, with a whitening of its own.

    A class that lies in that fold alone keeps its points. The same object is reused.
    """
    other, labels = copy.deepcopy(mixture), sample.points.labels
    for held in range(int(fold.max()) + 1):
        elsewhere = labels[fold != held].bincount(minlength=mixture.num_classes) > 0
        kept = shares * ((fold != held) | ~elsewhere[labels]).unsqueeze(1)
        moments = _summarise(*_by_class(sample, mixture, kept))
        share = moments.count.view(mixture.num_classes, -1).sum(1) / mixture.points.clamp_min(1)
        other.restart(moments, sample.counts * share)
        yield other


def _by_class(
    sample: Sample, mixture: ClassMixture, values: Tensor
) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
    sizes = sample.points.labels.bincount(minlength=mixture.num_classes).tolist()
    return [mixture.project(x) for x in sample.points.features.split(sizes)], values.split(sizes)


def _summarise(xs: Sequence[Tensor], shares: Sequence[Tensor]) -> Moments:
    parts = [Moments.of(x[: len(r)], r, full=True) for x, r in zip(xs, shares, strict=True)]
    return Moments(*(torch.cat(column) for column in zip(*parts, strict=True)))
