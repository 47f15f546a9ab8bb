"""Novelty on a scale that means the same for every model, for points and for whole scans."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import formulas as f
from ..attach.handle import Handle, Step
from ..fitting.reader import Groups
from ..fitting.reservoir import Reservoir
from ..fitting.trust import LEAST_DEVIATION
from ..kernels.plain import readout as steps
from ..saving.migration import joint_rank
from ..support.layout import Pass
from ..support.precision import on_cpu
from .source import head_of, observe, reader_of, shape_of, terms_of
from .tool import Tool

_POINTS, _LEAST_POINTS, _QUANTILES = 1 << 16, 100, 4096


class Novelty(NamedTuple):
    """How unfamiliar each point and each scan is.

    Attributes:
        rank: The share of the reference's points that were less novel, (N,) or (B, *). It is 1
            for an invalid point.
        drift: How many deviations each scan lies above the reference's scans, (G,). Beyond 3,
            suspect the weather or the sensor.
    """

    rank: Tensor
    drift: Tensor


class NoveltyMeter(Tool):
    """`Prediction.novelty` as a rank, and `drift` for each scan, against scans of your choice.

    Args:
        source: A fitted head, or the handle of `wrap` or `replace_classifier`.
    """

    @torch.no_grad()
    def fit(
        self, loader: Iterable[Any], *, step: Step | None = None, groups: Groups | None = None
    ) -> "NoveltyMeter":
        """Read ordinary scans that the head was not fitted on, as `Handle.fit` reads them.

        They need no labels. If they have some, only the labelled points are ranked against.
        """
        head, reader = head_of(self.source), reader_of(self.source, loader, step, groups)
        with on_cpu():
            ids = torch.empty(0, dtype=torch.int64)
            points, scans = Reservoir([ids.double(), ids, ids.float()], 1, _POINTS), [ids.float()]
        generator = torch.Generator().manual_seed(reader.ranks.rank)
        for batch in reader:
            weights, terms, sums = terms_of(head, batch.observed)
            keep = terms.real if batch.labels is None else batch.labels < head.num_classes
            novelty = f.novelty(weights.shared, *steps.novelty_parts(terms))[keep & terms.real, 0]
            shift, level, *_, size = sums.statistics(weights.shared, weights.residual)
            scans.append(torch.cat([shift.log(), level], 1)[size[:, 0] > 0].float().cpu())
            with on_cpu():
                chances = torch.rand(len(novelty), dtype=torch.float64, generator=generator)
                enters = (chances < points.bar[0]).nonzero()[:, 0]
                points.add([chances[enters], 0 * enters, novelty.float().cpu()[enters]])
        with on_cpu():
            novelty = points.shared(reader.ranks)[2].sort().values
            (values,) = reader.ranks.joined([torch.cat(scans)])
        if len(novelty) < _LEAST_POINTS:
            raise ValueError(
                f"Expected at least {_LEAST_POINTS} points to compare with, received "
                f"{len(novelty)}. Check the mask, and that not all labels are {head.ignore_index}."
            )
        count = min(len(novelty), _QUANTILES)
        middles = (2 * torch.arange(count, device="cpu") + 1) * len(novelty) // (2 * count)
        deviation, usual = torch.std_mean(values.double(), 0, correction=0)
        self._keep(
            quantiles=novelty[middles],
            usual=usual.float(),
            deviation=deviation.float().maximum(values.new_tensor(LEAST_DEVIATION)),
        )
        return self

    @torch.no_grad()
    def read(self, *args: Any, **kwargs: Any) -> Novelty:
        """Takes the arguments of `predict`. With none, reads the model's latest forward pass."""
        state, head = self._current(), head_of(self.source)
        observed, device = observe(self.source, *args, **kwargs)
        quantiles, usual, deviation = (
            self._constant(key, head.device) for key in ("quantiles", "usual", "deviation")
        )
        w, layout = head.readout.shared.clone(), observed.layout
        w[f.USUAL_SHIFT], w[f.USUAL_LEVEL] = usual[0], usual[1]
        w[f.SHIFT_DEVIATION], w[f.LEVEL_DEVIATION] = deviation[0], deviation[1]
        out = head._predict(observed, w).flat()
        score = self._joint_rank(observed) if "marginals" in state else out.novelty.float()
        rank = torch.searchsorted(quantiles, score.contiguous()) / len(quantiles)
        rank = rank.where(out.novelty < torch.inf, 1).view(shape_of(self.source, observed))
        drift = layout.total(out.drift) / layout.total(torch.ones_like(out.drift))
        return Novelty(rank.to(device), drift.to(device))

    def _joint_rank(self, observed: Pass) -> Tensor:
        """A meter of format 1 ranks the surprise with the energy, or else with the entropy."""
        head = head_of(self.source)
        weights, terms, sums = terms_of(head, observed)
        wrapped = isinstance(self.source, Handle) and not self.source.tap.in_model
        if wrapped and head.hosted and not len(head.linear.odds):
            second = steps.softmax_terms(terms.logits, head.readout.valid)[2][:, 0]
        else:
            share = f.gate(weights.shared, sums.statistics(weights.shared, weights.residual).shift)
            log_q = steps.evidence(terms, weights, observed.layout.spread(share))
            second = f.entropy_term(steps.faded(terms, weights, log_q, 0 * terms.surprise)[0]).sum(
                1
            )
        return joint_rank(self._constant("marginals", head.device), terms.surprise[:, 0], second)
