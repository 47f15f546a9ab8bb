"""Noticing that a whole scan is unfamiliar, and lowering its confidence.

One point's novelty says little about weather or a changed sensor, because familiar points vary
so much among themselves. The mean over a scan says a great deal.
"""

import torch
from torch import Tensor

from . import distributed
from .calibration import Calibration
from .fitting import Fit
from .points import is_grid, rows
from .precision import FixedPrecision
from .sample import Reservoir
from .scaling import scarcity
from .uncertainty import Prediction, entropy

__all__ = ["Drift", "ScanSample"]

_SCANS, _POINTS = 48, 1024
_STRENGTH, _CREDIT = 6.0, 1.5  # chosen on simulated shifts
_LEAST_DEVIATION = 0.05  # scans of one place differ less than places do


class ScanSample:
    """Up to 1,024 points of each of 48 random scans, labelled or not, as prediction meets them."""

    def __init__(self, features: int, sync: bool) -> None:
        rank, self.ranks = distributed.placement(sync)
        self.generator = torch.Generator().manual_seed(rank)
        ids = torch.empty(0, dtype=torch.int64)
        empty = [ids.double(), ids, ids, torch.empty(0, features, dtype=torch.float32)]
        self.reservoir = Reservoir(empty, 1, _SCANS * _POINTS)

    def add(self, features: Tensor, groups: Tensor, host_logits: Tensor | None = None) -> None:
        """Take a batch and its points' scans, flat and on the CPU. Logits follow the features."""
        parts = [features] if host_logits is None else [features, host_logits]
        scans = groups.unique()
        chances = torch.rand(len(scans), dtype=torch.float64, generator=self.generator)
        # One priority for a whole scan keeps its points together.
        for at in chances.argsort()[:_SCANS]:
            if chances[at] < self.reservoir.bar[0]:
                index = (groups == scans[at]).nonzero()[:, 0]
                index = index[torch.randperm(len(index), generator=self.generator)[:_POINTS]]
                x = torch.cat([rows(t, index.to(t.device)).float().cpu() for t in parts], 1)
                stratum = torch.zeros_like(index)
                self.reservoir.add([chances[at].expand(len(x)), stratum, groups[index], x])

    def finish(self) -> tuple[Tensor, Tensor]:
        """Features, (N, F), and scans, (N,), from all ranks."""
        if self.ranks > 1:
            self.reservoir.share()
        *_, groups, features = self.reservoir.table()
        return features, groups


class Drift(FixedPrecision):
    """The level of held-out scans, and a temperature for scans above it.

        level = mean over the scan of clamp((novelty − typical) / spread, −1, 1)
        T     = 1 + 6·max(0, level − usual − 2·deviation − 1.5·lost)

    `lost` is how far the scan's mean confidence is already below that of held-out scans: a shift
    that the model has noticed by itself is not held against it twice.

    Attributes:
        usual, deviation: The mean and standard deviation of held-out scans' levels.
        confidence: Their mean confidence.
    """

    usual: Tensor
    deviation: Tensor
    confidence: Tensor

    def __init__(self) -> None:
        super().__init__()
        # No level is above 1, so an unfitted reference softens nothing.
        for name in "usual", "deviation", "confidence":
            self.register_buffer(name, torch.ones((), dtype=torch.float32))

    def fit(self, fit: Fit, features: Tensor, groups: Tensor) -> None:
        """Set the reference from points, (N, F), and their scans, (N,)."""
        novelty = fit.novelty(features, groups)
        finite = novelty.isfinite()
        _, scan, sizes = groups[finite].unique(return_inverse=True, return_counts=True)
        if len(sizes):
            levels = scan.bincount(_excess(novelty[finite], fit.calibration)) / sizes
            mass = sizes / sizes.sum()
            self.usual.copy_(usual := mass @ levels)
            self.deviation.copy_((mass @ (levels - usual).square()).sqrt())

    def widen(self, scans: int) -> None:
        """Allow for the ordinary places that a reference of few scans does not show."""
        self.deviation += _LEAST_DEVIATION * (scarcity(scans) - 1)

    def score(self, novelty: Tensor, calibration: Calibration) -> tuple[Tensor, Tensor]:
        """Each scan's level above the usual one, and the deviation that chance gives it, (B,).

        `novelty` is (B, *) for B scans, or flat for one.
        """
        scans = _by_scan(novelty)
        finite = scans < torch.inf
        count = finite.sum(1).clamp_min(1)
        level = _excess(scans, calibration).where(finite, 0).sum(1) / count
        deviation = (self.deviation.clamp_min(_LEAST_DEVIATION).square() + 1 / count).sqrt()
        return level - self.usual, deviation

    def temperature(self, out: Prediction, calibration: Calibration) -> Tensor:
        """T for each scan, (B,). It is 1 for a familiar scan, and with no calibration."""
        level, deviation = self.score(out.novelty, calibration)
        lost = (self.confidence - _by_scan(out.confidence).mean(1)).nan_to_num(0.0).relu()
        return 1 + _STRENGTH * (level - 2 * deviation - _CREDIT * lost).relu() * calibration.active

    def soften(self, out: Prediction, calibration: Calibration) -> Prediction:
        """p ∝ p^(1/T), which changes no label."""
        temperature = self.temperature(out, calibration)
        eager = not (torch.compiler.is_compiling() or torch.jit.is_tracing())
        if eager and temperature.device.type == "cpu" and (temperature == 1).all():
            return out
        powers = out.probs ** (1 / temperature).view(-1, *[1] * (out.probs.ndim - 1))
        probs = powers / powers.sum(1, keepdim=True)
        confidence = probs.gather(1, out.labels.unsqueeze(1)).squeeze(1)
        return out._replace(probs=probs, confidence=confidence, entropy=entropy(probs))


def _by_scan(values: Tensor) -> Tensor:
    return values.flatten(1) if is_grid(values.unsqueeze(1)) else values.reshape(1, -1)


def _excess(novelty: Tensor, calibration: Calibration) -> Tensor:
    """Clamped, so that a few strange points do not speak for the scan."""
    return ((novelty - calibration.typical) / calibration.spread).clamp(-1, 1)
