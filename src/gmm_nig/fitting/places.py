"""How many distinct places some scans show, and folds that keep near copies together."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..bayes.mixture import ClassMixture
from .sample import Rows, Sample

__all__ = ["Places", "Signatures", "find_places"]

_FOLDS = 4
_CLASSES = 32  # the commonest, which are enough to tell places apart
_RELIABLE = 16  # points of a class at which its mean gets half its full say
_FEW, _ENOUGH = 3.5, 6.0  # places; the scans of a single one count as up to three
_DRAWS = 8  # scans from which it can be told that they differ by chance alone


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
    """The effective number of places, and each group's fold.

    Attributes:
        names, folds: The groups in rising order, and their folds. Empty if there is one fold.
    """

    count: float  # type: ignore[assignment]  # shadows tuple.count
    names: Tensor
    folds: Tensor

    @property
    def reach(self) -> float:
        """How well the scans show how ordinary places differ, from 0 to 1."""
        return min(max((self.count - _FEW) / (_ENOUGH - _FEW), 0), 1)

    @property
    def by_scan(self) -> bool:
        return len(self.names) > 0

    def fold(self, rows: Rows) -> Tensor:
        """Each point's fold. Where scans cannot be held out, points are dealt out in turn."""
        if not self.by_scan:
            return torch.arange(len(rows.groups)) % _FOLDS
        return self.folds[
            torch.searchsorted(self.names, rows.groups).clamp_max(len(self.names) - 1)
        ]


def find_places(sample: Sample, mixture: ClassMixture) -> Places:
    """Count places by the participation ratio of the scans' distances, and cluster the scans."""
    common = sample.counts[0].argsort(descending=True, stable=True)[:_CLASSES]
    renumbered = torch.full((mixture.num_classes + 1,), -1).index_put(
        (common,), torch.arange(len(common))
    )

    def signatures(rows: Rows, names: Tensor) -> Signatures:
        labels = renumbered[rows.labels]
        z, groups = mixture.whiten(rows.features[labels >= 0]), rows.groups[labels >= 0]
        index = torch.searchsorted(names, groups)
        return Signatures.of(z, labels[labels >= 0], index, len(names), len(common))

    nothing = torch.empty(0, dtype=torch.int64)
    anchors = sample.scans.groups[renumbered[sample.scans.labels] >= 0].unique()[:256]
    if len(anchors) < 2:
        return Places(1, nothing, nothing)
    some = signatures(sample.scans.select(torch.isin(sample.scans.groups, anchors)), anchors)
    apart, count = _count(*some.distances(some))

    clusters = min(max(round(count), 2), len(anchors))
    names = torch.cat([anchors, sample.points.groups]).unique()
    raw, noise = signatures(sample.points, names).distances(some)
    nearest = (raw - noise).nan_to_num(torch.inf).argmin(1)
    nearest[torch.searchsorted(names, anchors)] = torch.arange(len(anchors))
    cluster = _ward(apart, clusters)[nearest]

    index = torch.searchsorted(names, sample.points.groups)
    mass, load = cluster[index].bincount(sample.weights, clusters), torch.zeros(_FOLDS)
    folds = torch.zeros(clusters, dtype=torch.int64)
    # Ties go by the sample's order, which depends on the scans' contents alone.
    first = torch.full_like(folds, len(index))
    order = first.scatter_reduce(0, cluster[index], torch.arange(len(index)), "amin").argsort()
    for each in order[mass[order].argsort(descending=True, stable=True)]:
        folds[each] = load.argmin()
        load[folds[each]] += mass[each]
    places = Places(count, names, folds[cluster])
    # If most points' classes lie in one fold each, no fold can be scored by the others.
    spans = F.one_hot(places.fold(sample.points), _FOLDS)
    spans = spans.new_zeros(mixture.num_classes, _FOLDS).index_add(0, sample.points.labels, spans)
    confined = sample.counts[0] @ ((spans > 0).sum(1) < 2).double()
    return places if 2 * confined < sample.counts[0].sum() else Places(1, nothing, nothing)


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


def _count(raw: Tensor, noise: Tensor) -> tuple[Tensor, float]:
    """Distances less their noise, and 1 + the participation ratio of their centred Gram matrix."""
    others = ~torch.eye(len(raw), dtype=torch.bool)
    apart = (raw - noise).nan_to_num((raw - noise).nan_to_num(0).max().item()) * others
    ratio = float(raw[others].nanmean() / noise[others].nanmean())
    if not ratio > 1.25:
        # Copies of one scan differ by less than chance, and independent draws by just that.
        return apart.relu(), len(raw) if ratio > 0.75 and len(raw) >= _DRAWS else 1
    gram = apart - apart.mean(0) - apart.mean(1, keepdim=True) + apart.mean()
    return apart.relu(), 1 + float(gram.trace().square() / gram.square().sum())
