"""Knowing again the data that a head was fitted on."""

import torch
from torch import Tensor

from ..support.collectives import Ranks
from ..support.points import rows

__all__ = ["WITNESSES", "Witnesses", "sketch", "sketch_at"]

WITNESSES = 64
_CHUNK = 1 << 12
_TOLERANCE = 3e-4  # of the sketches' deviation: another batch size rounds differently
_DECOYS, _REPEATS = 8, 4


def sketch(features: Tensor) -> Tensor:
    """Four fixed projections of points: (N, F) to (N, 4)."""
    waves = torch.arange(4 * features.shape[1], device=features.device).double().square().sin()
    return (features.double() @ waves.view(-1, 4)).float()


def sketch_at(features: Tensor, index: Tensor) -> Tensor:
    """The `sketch` of a batch's points at flat positions `index`, without a copy of them all."""
    return torch.cat([sketch(rows(features, part)) for part in index.split(_CHUNK)])


class Witnesses:
    """Looks for the sketches of a head's witnesses, and for decoys just beside them.

    Narrow features match by chance, which the decoys show. Constant ones, as of an empty region,
    match many times in a scan.

    Attributes:
        found: How often each sketch matched in a batch, and how often many times, (2, sketches).
    """

    def __init__(self, witnesses: Tensor) -> None:
        own = witnesses[witnesses.any(1)].cpu()
        own = own.unique(dim=0) if len(own) else own
        shifts = [(j + 1) * len(own) // (_DECOYS + 1) for j in range(_DECOYS)]
        sketches = torch.cat([own, *(own.lerp(own.roll(shift, 0), 0.03) for shift in shifts)])
        order = sketches[:, 0].argsort()
        self.sketches, self.true = sketches[order], order < len(own)
        self.tolerance = _TOLERANCE * (own - own.mean(0)).square().mean(0).sqrt()
        self.found = torch.zeros(2, len(sketches), dtype=torch.int64)

    def add(self, sketches: Tensor, scans: int) -> None:
        """Take the sketches of a batch's points, (N, 4)."""
        if len(known := self.sketches):
            nearest = torch.bucketize(
                sketches[:, 0].contiguous(), (known[1:, 0] + known[:-1, 0]) / 2
            )
            close = ((sketches - known[nearest]).abs() <= self.tolerance).all(1)
            hits = nearest[close].bincount(minlength=len(known))
            self.found += torch.stack([hits > 0, hits > _REPEATS * scans])

    def recognised(self, ranks: Ranks) -> bool:
        """Whether any rank's batches held scans that the head has read. Every rank must ask."""
        matched, constant = ranks.total(self.found)[0].cpu() > 0
        own = int((matched & self.true & ~constant).sum())
        return bool(own > 2 + (matched & ~self.true).sum() + 3 * constant.sum())
