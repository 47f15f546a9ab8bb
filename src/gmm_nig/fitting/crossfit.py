"""Scoring each point by statistics that were fitted without its fold."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from .. import kernels
from ..bayes.mixture import ClassMixture
from ..readout import Readout, Terms
from ..readout.trust import Signs, Trust
from ..support.layout import Layout
from ..support.trees import map_tensors
from .places import Places
from .sample import Rows

__all__ = ["CrossFit", "Scored"]


class Scored(NamedTuple):
    """Points of G whole scans.

    Attributes:
        residuals: Each scan's mean residual, (G, D), and the number of points in it, (G,).
        folds: Each scan's fold, (G,).
        maps: For each fold, from the whitening of all the data to its own, (D, D). A whitening has
            shrunk the directions in which its own places differ, so a new place lies further out.
    """

    rows: Rows
    terms: Terms
    layout: Layout
    residuals: tuple[Tensor, Tensor]
    folds: Tensor
    maps: tuple[Tensor, ...] = ()

    def signs(self, trust: Trust, centers: Tensor | None = None) -> Signs:
        """As the whole scans would give them; about each scan's own centre if those are given."""
        mean, count = self.residuals
        apart = mean - (trust.center if centers is None else centers)
        for j, matrix in enumerate(self.maps):
            held = self.folds % len(self.maps) == j
            apart[held] = apart[held] @ matrix.T
        signs = trust.signs(self.terms, (apart + trust.center, count), self.layout)
        sizes = self.layout.total(self.rows.sizes.float()) / signs.size.clamp_min(1)
        return signs._replace(size=sizes)


class CrossFit:
    """A mixture, and for each fold the one that scores it. A single one scores every fold."""

    def __init__(self, mixture: ClassMixture, places: Places, folds: Iterable[ClassMixture]):
        self.mixture, self.places = mixture, places
        self.densities, self.means, self.maps = zip(*map(self._frozen, folds), strict=True)

    def terms(self, rows: Rows, fold: Tensor, readout: Readout) -> Terms:
        present = self.mixture.present & readout.valid
        density = rows.features.new_empty(len(fold), len(present))
        for j, each in enumerate(self.densities):
            held = fold % len(self.densities) == j
            density[held] = kernels.class_log_density(rows.features[held], each)
        z, real = self.mixture.whiten(rows.features), torch.ones_like(fold, dtype=torch.bool)
        return Terms.of(z, density, present, real, rows.around, readout.shortlist)

    def scans(self, rows: Rows, readout: Readout) -> Scored:
        fold, present = self.places.fold(rows), self.mixture.present & readout.valid
        terms, layout = (
            self.terms(rows, fold, readout),
            Layout(fold.shape, 1).with_scans(rows.scans),
        )
        folds = fold.new_zeros(layout.num_scans)
        if self.places.by_scan:
            folds[layout.scan_ids(fold.device)] = fold
        each = [readout.trust.residuals(terms, means, present, layout) for means in self.means]
        mean = torch.stack([mean for mean, _ in each])[folds % len(each), torch.arange(len(folds))]
        return Scored(rows, terms, layout, (mean, each[0][1]), folds, self.maps)

    def _frozen(self, fold: ClassMixture) -> tuple[kernels.Mixture, Tensor, Tensor]:
        center, matrix = self.mixture.center.double(), self.mixture.matrix.double()
        means = (fold.classes()[1][:: fold.components] - center) @ matrix.T
        whitening = torch.linalg.solve(matrix, fold.matrix.double(), left=False)
        return map_tensors(Tensor.clone, fold.density()), means.float(), whitening.float()
