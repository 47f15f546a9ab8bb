"""Conformal label sets that cover each class, however rare."""

import math
from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..attach.handle import Step
from ..fitting.reader import Groups
from ..prediction import Prediction
from .source import head_of
from .tool import Tool
from .units import count


class LabelSets(Tool):
    """For each point, the classes that cannot be ruled out, by conformal risk control.

    Class c is in the set where p_c ≥ t_c. With m_g(t) the share of unit g's points of class c
    that t misses, in the n units that have the class, t_c is the highest threshold with

        (1 + Σ_g m_g(t)) / (1 + n) ≤ 1 − coverage

    In a new unit that has the class, the expected share of its points covered is then at least
    `coverage`. A class in too few units cannot be ruled out anywhere: see `unproven`.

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
        head = head_of(self.source)
        grid = F.pad(torch.arange(-20, 12, 1 / 16, device="cpu").sigmoid().float(), (1, 0))
        classes, size = head.num_classes, len(grid)

        def cell(out: Prediction, labels: Tensor) -> Tensor:
            own = out.probs.gather(1, labels.unsqueeze(1)).squeeze(1).contiguous()
            return labels * size + torch.bucketize(own, grid.to(own), right=True) - 1

        counts = count(self.source, loader, step, groups, cell)
        pairs, pair = (counts.unit * classes + counts.cell // size).unique(return_inverse=True)
        present = (pairs % classes).bincount(minlength=classes)
        least = math.ceil(coverage / (1 - coverage) - 1e-9)
        if present.max() < least:
            raise ValueError(
                f"Expected a class in at least {least} independent units for a coverage of "
                f"{coverage:.4g}, received at most {int(present.max())}. Pass more, or ask for "
                "less."
            )
        mass = counts.points / pair.bincount(counts.points.double())[pair]
        mass = counts.cell.bincount(mass, minlength=classes * size).view(classes, size)
        # The points in cell j are missed by every threshold after j.
        allowed = (1 - coverage) * (1 + present) - 1 + 1e-9
        thresholds = grid[(mass.cumsum(1)[:, :-1] <= allowed.unsqueeze(1)).sum(1)]
        valid = head.readout.valid.cpu()
        self._keep(
            coverage=float(coverage),
            thresholds=thresholds.where(valid, math.inf),
            unproven=(valid & (present < least)).nonzero()[:, 0].tolist(),
            units=counts.units,
        )
        return self

    @property
    def unproven(self) -> list[int]:
        """The classes that were in too few units, and so are in every set."""
        return self._current()["unproven"]

    @property
    def units(self) -> int | None:
        """How many independent units were read. A class rests on those that have it."""
        return self._current()["units"]

    def contain(self, out: Prediction) -> Tensor:
        """Whether each class is in each point's set, shaped as `out.probs`.

        At an invalid point no class can be ruled out.
        """
        self._current(out)
        probs = out.probs.movedim(out.class_axis, -1)
        probs = probs.where(out.novelty.unsqueeze(-1) < math.inf, 1)
        return (probs >= self._constant("thresholds", probs.device)).movedim(-1, out.class_axis)

    def __repr__(self) -> str:
        if not (state := self._state):
            return "LabelSets(not fitted)"
        unproven = f"; unproven: {state['unproven']}" if state["unproven"] else ""
        return f"LabelSets({100 * state['coverage']:.4g}% of each class{unproven}{self._basis()})"
