"""Conformal label sets that cover each class, however rare."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from .hosts.sources import Groups, Step, Tool, batches, count, estimator_of
from .uncertainty import Prediction

__all__ = ["LabelSets"]


class LabelSets(Tool):
    """For each point, the classes that cannot be ruled out, by conformal risk control.

    Class c is in the set where p_c ≥ t_c. With m_g(t) the share of group g's points of class c
    that t misses, in the n groups that have the class, t_c is the highest threshold with

        (1 + Σ_g m_g(t)) / (1 + n) ≤ 1 − coverage

    In a new group that has the class, the expected share of its points covered is then at least
    `coverage`. A class in too few groups cannot be ruled out anywhere: see `unproven`.

    Args:
        source: A fitted head, or the handle of `wrap` or `replace_classifier`.
    """

    def fit(
        self,
        loader: Iterable[Any],
        coverage: float = 0.9,
        *,
        step: Step | None = None,
        groups: Groups | None = None,
    ) -> "LabelSets":
        """Find the thresholds. The other arguments are those of `Abstention.fit`."""
        if not 0 < coverage < 1:
            raise ValueError(f"Expected a coverage between 0 and 1, received {coverage}.")
        head = estimator_of(self.source).head
        grid = torch.cat([torch.zeros(1), torch.arange(-20, 12, 1 / 16).sigmoid()]).float()
        classes, size = head.num_classes, len(grid)

        def cell(out: Prediction, labels: Tensor) -> Tensor:
            own = out.probs.gather(1, labels.unsqueeze(1)).squeeze(1).contiguous()
            return labels * size + torch.bucketize(own, grid.to(own), right=True) - 1

        group, cells, counts = count(self.source, batches(self.source, loader, step, groups), cell)
        pairs, pair = (group * classes + cells // size).unique(return_inverse=True)
        present = (pairs % classes).bincount(minlength=classes)
        least = math.ceil(coverage / (1 - coverage) - 1e-9)
        if present.max() < least:
            raise ValueError(
                f"Expected a class in at least {least} independent scans or groups for a coverage "
                f"of {coverage:.4g}, received at most {int(present.max())}. Pass more, or ask for "
                "less."
            )
        mass = counts / pair.bincount(counts.double())[pair]
        mass = cells.bincount(mass, minlength=classes * size).view(classes, size)
        # The points in cell j are missed by every threshold after j.
        allowed = (1 - coverage) * (1 + present) - 1 + 1e-9
        thresholds = grid[(mass.cumsum(1)[:, :-1] <= allowed.unsqueeze(1)).sum(1)]
        valid = head.valid.cpu()
        self._keep(
            coverage=float(coverage),
            thresholds=thresholds.where(valid, math.inf),
            unproven=(valid & (present < least)).nonzero()[:, 0].tolist(),
        )
        return self

    @property
    def unproven(self) -> list[int]:
        """The classes that were in too few groups, and so are in every set."""
        return self._current()["unproven"]

    def contain(self, out: Prediction) -> Tensor:
        """Whether each class is in each point's set, shaped as `out.probs`."""
        thresholds = self._current()["thresholds"].to(out.probs.device)
        return out.probs >= thresholds.view(-1, *[1] * (out.probs.ndim - 2))
