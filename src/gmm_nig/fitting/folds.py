"""Scoring each point by statistics that were fitted without its fold."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from .. import formulas as f
from .. import kernels
from ..bayes.mixture import ClassMixture
from ..kernels.plain import readout as steps
from ..readout import Readout
from ..support.layout import Layout
from ..support.trees import map_tensors
from .places import Places
from .sample import Rows, Sample


class Scans(NamedTuple):
    """Some points of each of G scans, and the sums that all their points would give.

    Attributes:
        places, folds: Each scan's, (G,).
    """

    rows: Rows
    terms: steps.Terms
    layout: Layout
    sums: steps.Sums
    places: Tensor
    folds: Tensor


class Folds:
    """A mixture, and for each fold the one that scores it. A single one scores every fold."""

    def __init__(self, mixture: ClassMixture, places: Places, folds: Iterable[ClassMixture]):
        self.mixture, self.places, self.shortlist = mixture, places, mixture.num_classes
        parts = zip(*map(self._frozen, folds), strict=True)
        self.densities, self.means, self.whitenings, self.discriminants = parts

    def fold(self, groups: Tensor) -> Tensor:
        return self.places.fold(groups) % len(self.densities)

    def logits(self, features: Tensor, groups: Tensor) -> Tensor:
        """Of points, (N, F), by the linear discriminant of the other folds: (N, C)."""
        fold, logits = self.fold(groups.cpu()), features.new_empty(len(groups), len(self.means[0]))
        for j, (weight, bias) in enumerate(self.discriminants):
            held = (fold == j).to(features.device)
            logits[held] = torch.addmm(bias.to(features), features[held], weight.T.to(features))
        return logits

    def with_logits(self, sample: Sample, valid: Tensor) -> Sample:
        """With those `logits` for its points, each of which is then its own neighbourhood."""
        points, scans = (
            rows.with_logits(self.logits(rows.features, rows.groups), valid)
            for rows in (sample.points, sample.scans)
        )
        return sample._replace(points=points, scans=scans, kept=[], has_neighbourhoods=False)

    def terms(self, rows: Rows, fold: Tensor, readout: Readout) -> steps.Terms:
        """Of points whose folds are given. On an image they are at the labels' size."""
        fold = fold % len(self.densities)
        valid, present = (readout.classwise[:, row] > 0 for row in (f.VALID, f.PRESENT))
        density = rows.features.new_empty(len(fold), len(present))
        for j, each in enumerate(self.densities):
            density[fold == j] = kernels.class_log_density(rows.features[fold == j], each)
        shortlist = self.shortlist if rows.model.shape[1] else 0
        rows = rows if rows.model.shape[1] else rows.with_logits(density, valid)
        z = self.mixture.whiten(
            rows.features + rows.resizing if rows.resizing.numel() else rows.features
        )
        model, real = rows.model.float(), torch.ones_like(fold, dtype=torch.bool)
        relative, surprise = steps.relative_density(density, model, present, shortlist, z.shape[1])
        around = (rows.context.float().exp() - f.SMOOTHING).relu().unbind(1)
        model = model.log_softmax(1).clamp_min(f.LOG_FLOOR)
        return steps.Terms(real, z, relative, surprise, model, model, around, rows.energy)

    def scans(self, rows: Rows, readout: Readout) -> Scans:
        layout = Layout(rows.scans.shape, 1).with_scans(rows.scans)
        ids, weights = layout.scan_ids(rows.scans.device), readout.weights(self.mixture)
        groups, sizes = (
            column.new_zeros(layout.num_scans).scatter_reduce(
                0, ids, column, "amax", include_self=False
            )
            for column in (rows.groups, rows.sizes)
        )
        terms, folds = self.terms(rows, self.fold(rows.groups), readout), self.fold(groups)
        each = [steps.scan_sums(terms, weights._replace(means=m), layout) for m in self.means]
        residual = torch.stack([sums.residual for sums in each])[folds, torch.arange(len(folds))]
        _, mix, near, *totals = each[0]
        whole = sizes[:, None] / each[0].size
        sums = steps.Sums(residual, mix, near, *(total * whole for total in totals))
        return Scans(
            rows, terms, layout, sums, self.places.unit(groups) * (self.places.number > 1), folds
        )

    def statistics(self, scans: Scans, w: Tensor, usual: Tensor) -> steps.Statistics:
        """See `Sums.statistics`. Each scan is measured in the whitening of the other folds.

        A whitening has shrunk the directions in which its own places differ, so a new place lies
        further out.
        """
        apart = (scans.sums.residual - usual)[:, None] @ torch.stack(self.whitenings)[
            scans.folds
        ].mT
        return scans.sums._replace(residual=apart[:, 0]).statistics(w, torch.zeros(()))

    def _frozen(
        self, fold: ClassMixture
    ) -> tuple[kernels.Mixture, Tensor, Tensor, tuple[Tensor, Tensor]]:
        center, matrix = self.mixture.center.double(), self.mixture.matrix.double()
        means = torch.linalg.solve(fold.matrix.double(), fold.class_means().double().T).T
        means = (means + fold.center - center) @ matrix.T
        whitening = torch.linalg.solve(matrix, fold.matrix.double(), left=False)
        density = map_tensors(Tensor.clone, fold.density())
        return density, means.float(), whitening.float(), fold.discriminant()
