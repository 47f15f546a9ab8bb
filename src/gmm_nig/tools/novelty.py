"""Novelty on a scale that means the same for every model, for points and for whole scans."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import distributed
from .calibration import Calibration
from .drift import Drift, ScanSample
from .fitting import Fit
from .hosts.estimator import Estimator
from .hosts.sources import Groups, Step, Tool, batches, estimator_of, look
from .labels import labelled
from .sample import Reservoir

__all__ = ["Novelty", "NoveltyMeter"]

_POINTS = 1 << 16
_QUANTILES = 4096


class Novelty(NamedTuple):
    """How unfamiliar each point and each scan is.

    Attributes:
        rank: The share of held-out labelled points that looked more familiar, (N,) or (B, *).
        drift: How many standard deviations each scan lies above held-out scans, (B,). A list of
            points is one scan. Beyond ±3, suspect the weather or the sensor.
    """

    rank: Tensor
    drift: Tensor


class NoveltyMeter(Tool):
    """Compares points and scans with held-out ones.

    A point is unfamiliar if its features are improbable or if no class claims it. With u and v
    the held-out ranks of `Prediction.novelty` and of the classifier's energy, −log Σ exp(logit),
    points are ordered by (1 − u)·(1 − v), as in Fisher's method. The head's entropy stands in for
    the energy unless a wrapped classifier has a logit for every class.

    Args:
        source: A fitted head, or the handle of `wrap` or `replace_classifier`.
    """

    def fit(
        self, loader: Iterable[Any], *, step: Step | None = None, groups: Groups | None = None
    ) -> "NoveltyMeter":
        """Read ordinary scans that the head has not seen, in constant memory.

        The labels only say which points count. The arguments are those of `Abstention.fit`.
        """
        estimator = estimator_of(self.source)
        head, nothing = estimator.head, torch.empty(0, dtype=torch.int64)
        rank, ranks = distributed.placement(head.sync)
        points = Reservoir([nothing.double(), nothing, torch.empty(0, 2)], 1, _POINTS)
        scans, generator = ScanSample(head.in_features, head.sync), torch.Generator()
        generator.manual_seed(rank)
        for batch in batches(self.source, loader, step, groups):
            signs = _signs(estimator, batch.features, batch.host_logits).movedim(0, -1)
            keep = labelled(batch.labels, head.num_classes, head.ignore_index)
            signs = signs[keep & signs.isfinite().all(-1)].cpu()
            chances = torch.rand(len(signs), dtype=torch.float64, generator=generator)
            enters = chances < points.bar[0]
            points.add([chances[enters], nothing.new_zeros(int(enters.sum())), signs[enters]])
            scans.add(batch.features, batch.groups.flatten().cpu())
        if ranks > 1:
            points.share()
        signs = points.table()[2].T.contiguous()
        if signs.shape[1] < 100:
            raise ValueError(
                f"Expected at least 100 labelled points to compare with, received "
                f"{signs.shape[1]}. Check that not all labels are {head.ignore_index}."
            )
        marginals, drift = _quantiles(signs), Drift()
        projection = None if head.projection is None else head.projection.detach().cpu()
        fit = Fit(head.mixture, _range(estimator), projection, True, [head.mixture], nothing)
        drift.fit(fit, *scans.finish())
        joint = _quantiles(_combine(signs, marginals))
        self._keep(marginals=marginals, joint=joint, drift=drift.state_dict())
        return self

    def read(self, *args: Any, **kwargs: Any) -> Novelty:
        """Takes the arguments of `predict`. With none, reads the model's latest forward pass."""
        state, estimator = self._current(), estimator_of(self.source)
        seen = look(self.source, *args, **kwargs)
        signs = _signs(estimator, seen.features, seen.host_logits)
        marginals, joint = (state[key].to(signs.device) for key in ("marginals", "joint"))
        rank = torch.searchsorted(joint, _combine(signs.flatten(1), marginals)) / len(joint)
        drift = Drift()
        drift.load_state_dict(state["drift"])
        level, deviation = drift.score(signs[0], _range(estimator))
        return Novelty(rank.view_as(signs[0]).where(signs[0].isfinite(), 1), level / deviation)


@torch.no_grad()
def _signs(estimator: Estimator, features: Tensor, host_logits: Tensor | None) -> Tensor:
    """Each point's novelty, and its energy or entropy, (2, N) or (2, B, *)."""
    head, out = estimator.head, estimator.pointwise(features, host_logits)
    second = out.entropy
    frozen = estimator.has_host and not estimator.in_model
    if frozen and host_logits is not None and host_logits.shape[1] == head.num_classes:
        second = -host_logits[:, head.valid].float().logsumexp(1)
    return torch.stack([out.novelty.float(), second.float()])


def _range(estimator: Estimator) -> Calibration:
    """The head's range of novelty on the CPU, also if it was trained and never calibrated."""
    head = estimator.head
    calibration = Calibration(head.num_classes)
    typical, spread = head.calibration.novelty_range(head.width)
    calibration.typical, calibration.spread = typical.cpu(), spread.cpu()
    return calibration


def _quantiles(values: Tensor) -> Tensor:
    """Evenly spaced order statistics along the last axis."""
    size = min(values.shape[-1], _QUANTILES)
    return values.sort().values[..., (2 * torch.arange(size) + 1) * values.shape[-1] // (2 * size)]


def _combine(signs: Tensor, marginals: Tensor) -> Tensor:
    """−(1 − u)·(1 − v) of signs, (2, N), in whole numbers, which compare alike on any device."""
    return -(marginals.shape[1] + 1 - torch.searchsorted(marginals, signs)).prod(0)
