"""Novelty on a scale that means the same for every model, for points and for whole scans."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..attach.handle import Handle
from ..fitting.reservoir import Reservoir
from ..fitting.trust import LEAST_DEVIATION
from ..readout.trust import NEVER
from .released import joint_score
from .source import Groups, Step, head_of, observe, reader_of
from .tool import Tool

__all__ = ["Novelty", "NoveltyMeter"]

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
        ids = torch.empty(0, dtype=torch.int64)
        points = Reservoir([ids.double(), ids, ids.float()], 1, _POINTS)
        generator = torch.Generator().manual_seed(reader.ranks.rank)
        scans, sized = [ids.float()], isinstance(self.source, Handle)
        for batch in reader:
            terms, _, signs, _ = head.readout.read(
                head.mixture, batch.features, batch.logits, batch.layout
            )
            keep = terms.real if batch.labels is None else batch.labels < head.num_classes
            novelty = head.readout.novelty(terms)[keep & terms.real].float().cpu()
            chances = torch.rand(len(novelty), dtype=torch.float64, generator=generator)
            enters = chances < points.bar[0]
            points.add([chances[enters], ids.new_zeros(int(enters.sum())), novelty[enters]])
            values = signs.stacked()[signs.size > 0].float().cpu()
            # The size of an image, or of a list that no model made, says nothing of the sensor.
            if batch.layout.mask is None and not (sized and len(batch.layout.shape) == 1):
                values[:, 2] = NEVER
            scans.append(values)
        novelty = points.shared(reader.ranks)[2].sort().values
        values = torch.cat([part for (part,) in reader.ranks.each([torch.cat(scans)])])
        if len(novelty) < _LEAST_POINTS:
            raise ValueError(
                f"Expected at least {_LEAST_POINTS} points to compare with, received "
                f"{len(novelty)}. Check the mask, and that not all labels are {head.ignore_index}."
            )
        size = min(len(novelty), _QUANTILES)
        deviation, usual = torch.std_mean(values.double(), 0, correction=0)
        self._keep(
            quantiles=novelty[(2 * torch.arange(size) + 1) * len(novelty) // (2 * size)],
            usual=usual.float(),
            deviation=deviation.float().maximum(values.new_tensor(LEAST_DEVIATION)),
        )
        return self

    @torch.no_grad()
    def read(self, *args: Any, **kwargs: Any) -> Novelty:
        """Takes the arguments of `predict`. With none, reads the model's latest forward pass."""
        state, head = self._current(), head_of(self.source)
        (features, host_logits, layout), device = observe(self.source, *args, **kwargs)
        logits = head.logits(features, host_logits)
        reading = head.readout.read(head.mixture, features, logits, layout)
        quantiles, usual, deviation = (
            self._constant(key, head.device) for key in ("quantiles", "usual", "deviation")
        )
        if "marginals" in state:
            score = joint_score(
                self.source, reading, logits, self._constant("marginals", head.device)
            )
        else:
            score = head.readout.novelty(reading.terms).float()
        rank = torch.searchsorted(quantiles, score.contiguous()) / len(quantiles)
        rank = rank.where(reading.terms.real, 1).view(layout.shape)
        return Novelty(rank.to(device), reading.signs.drift(usual, deviation).to(device))
