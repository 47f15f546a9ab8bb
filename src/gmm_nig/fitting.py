"""From a sample to a fitted mixture and a calibration, each point scored as if it were new."""

import copy
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor

from . import kernels
from .calibration import Calibration
from .config import HeadConfig
from .mixture import ClassMixture
from .moments import Moments
from .points import project
from .sample import Points
from .scaling import Scores, best_loss, fit_across_scans, fit_scaling, usual_mix
from .whitening import discriminant_projection

__all__ = ["Fit", "Learned", "as_usual", "fit", "recalibrate", "split", "weighted_quantile"]

_EM_STEPS = 6
_FOLDS = 4

Learned = tuple[Tensor, Tensor] | None  # the density's weight, and the biases, (C,)


class Fit(NamedTuple):
    """A finished fit, not yet in a head.

    Attributes:
        by_scan: Whether calibration had whole scans that its statistics had not seen.
        others: For each run of scans, the mixture of all the others.
        starts: The first scan of each run but the first.
    """

    mixture: ClassMixture
    calibration: Calibration
    projection: Tensor | None
    by_scan: bool
    others: list[ClassMixture]
    starts: Tensor

    def novelty(self, features: Tensor, groups: Tensor) -> Tensor:
        """The novelty of points, (N, F), under statistics that have not seen their scans."""
        fold = torch.searchsorted(self.starts, groups, right=True)
        density = _log_density(project(features, self.projection), fold, self.others)
        return -density.amax(1) / len(self.mixture.matrix)


@torch.autocast("cpu", enabled=False)
def fit(
    points: Points,
    tally: Tensor,
    components: int,
    config: HeadConfig,
    valid: Tensor,
    calibration: Points | None = None,
    learned: Learned = None,
) -> Fit:
    """Fit on a sample, and calibrate on another or else by cross-fitting.

    Args:
        tally: Points and evidence, (2, C), of the stream that the sample is a part of.
        valid: False for an ignored class's channel, (C,).
        learned: What a head learned beside its host, if the two were trained together.
    """
    projection = None
    if points.features.shape[1] > config.max_features:
        projection = discriminant_projection(points.features, points.labels, config.max_features)
        points = points._replace(features=project(points.features, projection))
    # More runs than two would cut through the few places that a few scans show.
    few = len(points.groups.unique()) < 3 * _FOLDS
    fold, by_scan = split(points, 2 if few and points.host is not None else _FOLDS, least=2)
    mixture, others = _fit_mixture(points, fold, tally, components, config)
    if points.host is None and config.scaling and by_scan:
        share = _best_shrinkage(points, fold, others)
        mixture, *others = (_shrunk(each, share) for each in (mixture, *others))
    if calibration is not None:
        return recalibrate(as_usual(calibration, mixture), mixture, projection, valid, learned)
    density = _log_density(points.features, fold, others)
    fitted = _fit_calibration(points, density, mixture, valid.cpu(), learned)
    starts = [points.groups[fold == j].min() for j in range(1, len(others))] if by_scan else []
    return Fit(mixture, fitted, projection, by_scan, others, torch.tensor(starts).long())


@torch.no_grad()
@torch.autocast("cpu", enabled=False)
def recalibrate(
    points: Points,
    mixture: ClassMixture,
    projection: Tensor | None,
    valid: Tensor,
    learned: Learned,
) -> Fit:
    """Calibrate a fitted mixture on a sample that it has not seen."""
    projection = None if projection is None else projection.detach().cpu()
    fold = torch.zeros_like(points.labels)
    density = _log_density(project(points.features, projection), fold, [mixture])
    fitted = _fit_calibration(points, density, mixture, valid.cpu(), learned)
    return Fit(mixture, fitted, projection, True, [mixture], fold[:0])


def as_usual(points: Points, mixture: ClassMixture) -> Points:
    """Held-out points, weighted towards the mix of classes that the mixture has seen."""
    weights = usual_mix(points.labels, points.weights, points.groups, mixture.points)
    return points._replace(weights=weights)


def split(points: Points, parts: int, least: int) -> tuple[Tensor, bool]:
    """Cut the scans into up to `parts` runs: neighbours are near copies, so they stay together.

    With fewer than `least` scans, or if most points' classes lie in one run each, deal out points.

    Returns:
        Each point's run, (N,), and whether scans stayed whole.
    """
    scans, scan = points.groups.unique(return_inverse=True)
    fold = scan * min(parts, len(scans)) // len(scans)
    runs = (points.labels * parts + fold).unique() // parts
    confined = runs.bincount()[points.labels] == 1
    if len(scans) >= least and points.weights[confined].sum() < points.weights.sum() / 2:
        return fold, True
    # The sample lists each class in a random order.
    return torch.arange(len(fold)) % parts, False


def _fit_mixture(
    points: Points, fold: Tensor, tally: Tensor, components: int, config: HeadConfig
) -> tuple[ClassMixture, list[ClassMixture]]:
    """Sinkhorn-EM on a sample that is sorted by class.

    Returns:
        The mixture of all the points, and for each fold the mixture of all the others.
    """
    classes = tally.shape[1]
    mixture = ClassMixture(points.features.shape[1], classes, components, config)
    sizes = points.labels.bincount(minlength=classes).tolist()
    xs, ws, folds = (column.split(sizes) for column in (points.features, points.weights, fold))

    def summarise(shares: list[Tensor], masks: Sequence[Tensor | slice]) -> Moments:
        parts = [
            Moments.of(x[m], r[m], full=True) for x, r, m in zip(xs, shares, masks, strict=True)
        ]
        return Moments(*(torch.cat(column) for column in zip(*parts, strict=True)))

    def settle(target: ClassMixture, moments: Moments) -> ClassMixture:
        kept = moments.count.view(classes, -1).sum(1) / tally[0].clamp_min(1)
        target.assume(moments, tally * kept)
        target.rewhiten()
        return target

    def assign(most: int | None) -> list[Tensor]:
        return [
            mixture.assign(x[None, :most], w[None, :most], slice(c, c + 1))[0]
            * (len(w) / max(len(w[:most]), 1))
            for c, (x, w) in enumerate(zip(xs, ws, strict=True))
        ]

    # One Gaussian a class gives the first whitening, in which every class is then cut in K.
    early = 500 * components
    first = [slice(early)] * classes
    evenly = [w.unsqueeze(1).expand(-1, components) / components for w in ws]
    settle(mixture, summarise(evenly, first)).known.zero_()
    for _ in range(_EM_STEPS):
        settle(mixture, summarise(assign(early), first))
    shares = assign(None)
    parts = [summarise(shares, [f == j for f in folds]) for j in range(int(fold.max()) + 1)]
    others = [parts[:j] + parts[j + 1 :] or parts for j in range(len(parts))]
    without = [settle(copy.deepcopy(mixture), reduce(Moments.merge, rest)) for rest in others]
    return settle(mixture, reduce(Moments.merge, parts)), without


def _best_shrinkage(points: Points, fold: Tensor, others: list[ClassMixture]) -> float:
    """With few places, components learn places, and classify new ones better drawn together."""
    x, labels, weights = points.features[::3], points.labels[::3], points.weights[::3]

    def loss(share: float) -> float:
        density = _log_density(x, fold[::3], [_shrunk(mixture, share) for mixture in others])
        return best_loss(density, labels, weights, _log_share(labels.bincount(weights, classes)))

    classes = others[0].num_classes
    return min((0.0, 0.4, 0.8), key=loss)


def _shrunk(mixture: ClassMixture, share: float) -> ClassMixture:
    """A copy whose components have moved this share of the way to their class's mean."""
    mixture = copy.deepcopy(mixture)
    mean = mixture.mean.lerp(mixture.classes()[1], share)
    mixture.scatter.copy_(mixture.moments.scatter_about(mean))
    mixture.mean.copy_(mean)
    mixture.rewhiten()
    return mixture


def _log_share(counts: Tensor) -> Tensor:
    return (counts.clamp_min(1) / counts.max()).log().float()


def _log_density(features: Tensor, fold: Tensor, mixtures: list[ClassMixture]) -> Tensor:
    """Score each point, (N, D), by its fold's mixture: (N, C), −inf for a class that it lacks."""
    scores = torch.empty(len(features), mixtures[0].num_classes)
    for j, mixture in enumerate(mixtures):
        x = features[fold == j].to(mixture.center.device)
        density = kernels.class_log_density(x, mixture.density())
        scores[fold == j] = density.masked_fill(~mixture.seen, -torch.inf).cpu()
    return scores


def _fit_calibration(
    points: Points, density: Tensor, mixture: ClassMixture, valid: Tensor, learned: Learned
) -> Calibration:
    """Fit weights, biases and the range of novelty, from held-out log-densities (N, C)."""
    classes, config, host = mixture.num_classes, mixture.config, points.host
    usable = density.gather(1, points.labels.unsqueeze(1)).squeeze(1).isfinite()
    if not usable.any():
        raise ValueError(
            f"Expected calibration points of the fitted classes, received classes "
            f"{points.labels.unique().tolist()}. Fit on data that has several points of each."
        )
    labels, weights, density = points.labels[usable], points.weights[usable], density[usable]
    top = density.amax(1, keepdim=True)
    calibration = Calibration(classes)
    novelty = -top.squeeze(1) / len(mixture.matrix)
    median, high = weighted_quantile(novelty, weights, torch.tensor([0.5, 0.9]))
    calibration.typical.copy_(median)
    calibration.spread.copy_((high - median).clamp_min(0.1))
    calibration.active.fill_(1)
    if not config.scaling:
        calibration.weight.fill_(1)
        calibration.host_weight.fill_(1)
        return calibration

    terms = [density - top] if config.density else []
    if host is not None:
        terms.append(host[usable].masked_fill(~valid, -torch.inf).log_softmax(1).clamp_min(-1e4))
    scores = Scores(torch.stack(terms), labels, weights, density.isfinite())
    if host is None:
        anchor = _log_share(mixture.points.cpu())
        scale, bias = fit_scaling(scores, anchor, class_biases=True, class_scales=True)
    else:
        # Start from the model as it was trained, whose logits already hold the class frequencies.
        weight, anchor = learned or (torch.zeros(()), torch.zeros(classes))
        usual = torch.tensor([[weight.item()], [1.0]])[-len(terms) :].expand(-1, classes)
        anchor, groups = anchor.detach().cpu(), points.groups[usable]
        scale, bias = fit_across_scans(scores, groups, anchor, usual, class_biases=True)
    calibration.weight.copy_(scale[0] * config.density)
    calibration.host_weight.copy_(scale[-1] * (host is not None))
    calibration.bias.copy_(bias)
    return calibration


def weighted_quantile(values: Tensor, weights: Tensor, levels: Tensor) -> Tensor:
    """The values, (N,), below which the given shares of the weight lie."""
    values, order = values.sort()
    below = weights[order].double().cumsum(0)
    return values[torch.searchsorted(below, levels * below[-1]).clamp_max(len(values) - 1)]
