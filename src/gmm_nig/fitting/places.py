"""Which scans show the same place, and what the places agree on."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..bayes.mixture import ClassMixture
from ..bayes.nig import NIGPosterior
from ..bayes.student_t import student_t_quantile
from .sample import Rows, Sample

_FOLDS = 4
_PRIOR_PLACES = 0.5
_CLASSES = 32  # the commonest, which are enough to tell places apart
_RELIABLE = 16  # points of a class at which its mean gets half its full say
_PARTS = 16  # into which the points of a single place are dealt
_ONE_DRIVE = 3  # clusters, that the frames of a single place can make
_DRAWS = 3  # scans from which it can be told that they differ by chance alone


class Signatures(NamedTuple):
    """G groups' whitened class means, (G, C, D), their points, (G, C), and variances, (C,)."""

    means: Tensor
    counts: Tensor
    variance: Tensor

    @classmethod
    def of(
        cls, z: Tensor, labels: Tensor, groups: Tensor, count: int, classes: int
    ) -> "Signatures":
        """From points, (N, D), with labels below `classes` and groups below `count`."""
        cells = groups * classes + labels
        counts = cells.bincount(minlength=count * classes).float()
        means = z.new_zeros(len(counts), z.shape[1]).index_add_(0, cells, z)
        means /= counts.clamp_min(1).unsqueeze(1)
        squares = labels.bincount((z - means[cells]).square().mean(1), classes).float()
        counts = counts.view(count, classes)
        variance = (squares + 1) / ((counts - 1).relu().sum(0) + 1)
        return cls(means.view(count, classes, -1), counts, variance)

    def distances(self, other: "Signatures") -> tuple[Tensor, Tensor]:
        """Mean squared distances between class means, and the part due to sampling: (G, G′) each.

        Groups that share no class are NaN apart.
        """
        a, b = (s.counts / (s.counts + _RELIABLE) for s in (self, other))
        left, right = (s.means.square().mean(2) for s in (self, other))
        cross = (self.means * a[..., None]).flatten(1) @ (other.means * b[..., None]).flatten(1).T
        raw = (a * left) @ b.T + a @ (b * right).T - 2 * cross / self.means.shape[2]
        left, right = (s.variance / s.counts.clamp_min(1) for s in (self, other))
        return raw / (a @ b.T), ((a * left) @ b.T + a @ (b * right).T) / (a @ b.T)


class Places(NamedTuple):
    """The units that a fit holds out: places, or parts of the points if there is only one place.

    Attributes:
        names, units: The groups in rising order, and the place of each. Empty for one place.
        folds: Each unit's fold.
        number: Of the places. Clusters that could all be one place count as one.
    """

    names: Tensor
    units: Tensor
    folds: Tensor
    number: int

    @classmethod
    def one(cls) -> "Places":
        nothing = torch.empty(0, dtype=torch.int64)
        return cls(nothing, nothing, torch.arange(_PARTS) % _FOLDS, 1)

    def unit(self, groups: Tensor) -> Tensor:
        """Each point's unit, from its group."""
        if not len(self.names):
            return torch.arange(len(groups)) % _PARTS
        return self.units[torch.searchsorted(self.names, groups).clamp_max(len(self.names) - 1)]

    def fold(self, groups: Tensor) -> Tensor:
        return self.folds[self.unit(groups)]


def unit_means(values: Tensor, weights: Tensor, units: Tensor) -> Tensor:
    """The weighted means of values, (N, M), in each of the units that have any: (G, M)."""
    mass = units.bincount(weights.double())
    sums = values.new_zeros(len(mass), values.shape[1], dtype=torch.float64)
    sums.index_add_(0, units, (values * weights[:, None]).double())
    return (sums / mass[:, None])[mass > 0]


def mean_interval(
    changes: Tensor, level: float, places: int, prior: Tensor | float = 0.0
) -> tuple[Tensor, Tensor]:
    """The mean of each column of the units' changes, (G, M), and its margin at a one-sided level.

    The units weigh as much as `places` observations in an NIG posterior, whose prior is half a
    place more with the changes `prior`.
    """
    posterior = NIGPosterior(1, changes.shape[1], prior, _PRIOR_PLACES, 1e-9, 1e-30)
    posterior.update(changes, torch.full((len(changes), 1), places / max(len(changes), 1)))
    scale = (posterior.beta / (posterior.alpha * posterior.kappa)).sqrt()
    return posterior.mean[0], student_t_quantile(level, places) * scale[0]


def next_scan(values: Tensor, units: Tensor, least: Tensor) -> tuple[Tensor, Tensor]:
    """The location and scale of the Student-t for a new place's scan, from scans' values, (G, M).

    Each place weighs as one observation, and the prior is one more with the deviations `least`.
    """
    weights = 1 / units.bincount()[units].double()
    posterior = NIGPosterior(1, len(least), values.mean(0), 1e-9, 0.5, least.square() / 2)
    posterior.update(values, weights[:, None])
    location, inverse_scale, *_ = posterior.predictive()
    return location[0].float(), (1 / (inverse_scale[0] * (2 * posterior.alpha).sqrt())).float()


def find_places(sample: Sample, mixture: ClassMixture) -> Places:
    """The user's groups, or else clusters of scans with like features, dealt into folds."""
    points = sample.points
    names = torch.cat([sample.scans.groups, points.groups]).unique()
    units = torch.arange(len(names)) if sample.named else _clusters(sample, mixture, names)
    own = units[torch.searchsorted(names, points.groups)]
    mass, load = own.bincount(sample.weights, int(units.max()) + 1), torch.zeros(_FOLDS)
    # Ties go by the sample's order, which depends on the scans' contents alone.
    first = torch.full((len(mass),), len(own)).scatter_reduce(
        0, own, torch.arange(len(own)), "amin"
    )
    order, folds = first.argsort(), torch.zeros_like(first)
    for unit in order[mass[order].argsort(descending=True, stable=True)].tolist():
        folds[unit] = load.argmin()
        load[folds[unit]] += mass[unit]
    # If most points' classes lie in one fold each, no fold can be scored by the others.
    spans = F.one_hot(folds[own], _FOLDS)
    spans = spans.new_zeros(mixture.num_classes, _FOLDS).index_add(0, points.labels, spans)
    confined = sample.weights @ ((spans > 0).sum(1) < 2)[points.labels].float()
    if 2 * confined >= sample.weights.sum():
        return Places.one()
    return Places(
        names, units, folds, len(folds) if sample.named or len(folds) > _ONE_DRIVE else 1
    )


def _clusters(sample: Sample, mixture: ClassMixture, names: Tensor) -> Tensor:
    """Each scan's cluster. Their number is the participation ratio of the scans' distances."""
    common = sample.counts[0].sum(0).argsort(descending=True, stable=True)[:_CLASSES]
    renumbered = torch.full((mixture.num_classes + 1,), -1)
    renumbered[common] = torch.arange(len(common))

    def signatures(rows: Rows, names: Tensor) -> Signatures:
        labels = renumbered[rows.labels]
        z, groups = mixture.whiten(rows.features[labels >= 0]), rows.groups[labels >= 0]
        index = torch.searchsorted(names, groups)
        return Signatures.of(z, labels[labels >= 0], index, len(names), len(common))

    anchors = sample.scans.groups[renumbered[sample.scans.labels] >= 0].unique()[:256]
    if len(anchors) < 2:
        return torch.zeros_like(names)
    some = signatures(sample.scans.select(torch.isin(sample.scans.groups, anchors)), anchors)
    apart, count = _count(some)
    raw, noise = signatures(sample.points, names).distances(some)
    nearest = (raw - noise).nan_to_num(torch.inf).argmin(1)
    nearest[torch.searchsorted(names, anchors)] = torch.arange(len(anchors))
    return _ward(apart, min(round(count), len(anchors)))[nearest]


def _ward(apart: Tensor, clusters: int) -> Tensor:
    """Each group's cluster by Ward's linkage, from squared distances, (G, G)."""
    cost = apart.clone().fill_diagonal_(torch.inf)
    cluster, size = torch.arange(len(cost)), torch.ones_like(cost[0])
    for _ in range(len(cost) - clusters):
        a, b = divmod(int(cost.argmin()), len(cost))
        merged = (size + size[a]) * cost[a] + (size + size[b]) * cost[b] - size * cost[a, b]
        cost[a] = cost[:, a] = merged / (size + size[a] + size[b])
        cost[b] = cost[:, b] = torch.inf
        size[a] += size[b]
        cluster[cluster == b] = a
    return cluster.unique(return_inverse=True)[1]


def _count(scans: Signatures) -> tuple[Tensor, float]:
    """The scans' squared distances, and 1 + the participation ratio of their centred Gram matrix.

    Half of a distance is between the class means and half between the classes' shares (Hellinger),
    since either alone can part the frames of one place. Both are less their sampling noise.
    """
    (raw, noise), others = scans.distances(scans), ~torch.eye(len(scans.counts), dtype=torch.bool)
    ratio = float(raw[others].nanmean() / noise[others].nanmean())
    means = (raw - noise).nan_to_num((raw - noise).nan_to_num(0).max().item())
    sizes = scans.counts.sum(1, keepdim=True).clamp_min(1)
    roots = (scans.counts / sizes).sqrt()
    shares = torch.cdist(roots, roots).square()
    chance = ((scans.counts > 0).sum(1, keepdim=True) - 1) / (4 * sizes)
    apart = torch.zeros_like(raw)
    for signal, whole in (means, raw), (shares - chance - chance.T, shares):
        # Each counts as far as it is above its noise, so that one of pure noise adds none.
        part = (signal / whole[others].nanmean()).nan_to_num(0, 0, 0) * others
        apart += part * part[others].mean().relu()
    if not ratio > 1.25:
        # Copies of one scan differ by less than chance, and independent draws by just that.
        return apart.relu(), len(raw) if ratio > 0.75 and len(raw) >= _DRAWS else 1
    gram = apart - apart.mean(0) - apart.mean(1, keepdim=True) + apart.mean()
    return apart.relu(), 1 + float(gram.trace().square() / gram.square().sum())
