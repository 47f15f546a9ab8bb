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

_EM_STEPS = 6
_EM_POINTS = 500  # a component, until the last step
_UPDATE_STEPS = 4
_FEW = 20  # points of a new class, at which its components share half of each


def members(sample: Sample) -> tuple[Tensor, Tensor, Tensor]:
    """The points that the mixture is to rest on, by class; their weights; and the counts, (2, C).

    Where there are labels, a point without one counts as far as its class goes unlabelled.
    """
    points, (unlabelled, labelled) = sample.points, sample.counts[0]
    share = unlabelled / (unlabelled + labelled).clamp_min(1)
    share = share * ((labelled > 0) & (share > 0.5)) if labelled.any() else torch.ones_like(share)
    weights = sample.weights * share[points.labels].float().where(points.known == 0, 1)
    index = weights.nonzero()[:, 0]
    order = torch.randperm(len(index), generator=torch.Generator().manual_seed(0))
    index = index[order][points.labels[index[order]].argsort(stable=True)]
    return index, weights[index], sample.counts[:, 1] + sample.counts[:, 0] * share


def fit_mixture(
    features: Tensor,
    labels: Tensor,
    weights: Tensor,
    counts: Tensor,
    components: int,
    config: HeadConfig,
) -> tuple[ClassMixture, Tensor]:
    """A new mixture of points that are sorted by class, and their components' shares, (N, K)."""
    mixture = ClassMixture(features.shape[1], counts.shape[1], components, config).eval()
    if mixture.projection is not None:
        some = slice(None, None, 1 + features.numel() // 2**23)
        mixture.projection.copy_(
            discriminant_projection(features[some], labels[some], mixture.width)
        )
    xs, ws = _by_class(features, labels, mixture, weights)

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
    mixture.restart(_summarise(xs, evenly), counts)
    mixture.known.zero_()
    for most in [_EM_POINTS * components] * _EM_STEPS + [None]:
        shares = assign(most)
        mixture.restart(_summarise(xs, shares), counts)
    return mixture, torch.cat(shares)


def held_out_mixtures(
    features: Tensor, labels: Tensor, shares: Tensor, fold: Tensor, mixture: ClassMixture
) -> Iterator[ClassMixture]:
    """For each fold in turn, the mixture of the others, with a whitening of its own.

    A class that lies in that fold alone keeps its points. The same object is reused.
    """
    other, counts = copy.deepcopy(mixture), torch.stack([mixture.points, mixture.effective])
    for held in range(int(fold.max()) + 1):
        elsewhere = labels[fold != held].bincount(minlength=mixture.num_classes) > 0
        kept = shares * ((fold != held) | ~elsewhere[labels]).unsqueeze(1)
        moments = _summarise(*_by_class(features, labels, mixture, kept))
        share = moments.count.view(mixture.num_classes, -1).sum(1) / mixture.points.clamp_min(1)
        other.restart(moments, counts * share)
        yield other


def conjugate_update(
    mixture: ClassMixture, features: Tensor, labels: Tensor, counts: Tensor, memory: float
) -> ClassMixture:
    """A copy after EM on new points, which are sorted by class. The whitening stays.

    Each class's past, up to `memory`, and its new points weigh as their effective numbers do.
    """
    old, mixture = mixture.moments, copy.deepcopy(mixture)
    k, past = mixture.components, mixture.effective.clamp_max(memory).tolist()
    classes, sizes = labels.unique_consecutive(return_counts=True)
    xs = mixture.project(features).split(sizes.tolist())
    mixture.points[classes] += counts[0, classes]
    for step in range(_UPDATE_STEPS, 0, -1):
        for c, x in zip(classes.tolist(), xs, strict=True):
            rows, (points, effective) = slice(c * k, (c + 1) * k), counts[:, c].tolist()
            own, ones = Moments(*(part[rows].clone() for part in old)), x.new_ones(1, len(x))
            # The counts go on summing to a number of points, as streaming updates expect.
            unit = (own.count.sum() + points) / (past[c] + effective)
            own.scale_((unit * past[c] / own.count.sum().clamp_min(1e-300)).expand(k))
            shares = mixture.em.assign(mixture.score(x[None], ones, slice(c, c + 1)), ones)[0]
            if step == 1 and not past[c]:
                # A few points cannot place K means, so at first the components share them all.
                shares = shares.lerp(shares.new_tensor(1 / k), _FEW / (_FEW + len(x)))
            own.merge_(Moments.of(x, shares * (unit * effective / len(x)), full=True))
            Moments(*(part[rows] for part in mixture.moments)).copy_(own)
            # A point that is shared tells each component its all: Kish's effective sample size.
            sharing = 1 if past[c] else shares.square().sum(1).mean()
            mixture.effective[c] = past[c] + effective / sharing
        mixture.infer()
    return mixture


def _by_class(
    features: Tensor, labels: Tensor, mixture: ClassMixture, values: Tensor
) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
    sizes = labels.bincount(minlength=mixture.num_classes).tolist()
    return [mixture.project(x) for x in features.split(sizes)], values.split(sizes)


def _summarise(xs: Sequence[Tensor], shares: Sequence[Tensor]) -> Moments:
    parts = [Moments.of(x[: len(r)], r, full=True) for x, r in zip(xs, shares, strict=True)]
    return Moments(*(torch.cat(column) for column in zip(*parts, strict=True)))
