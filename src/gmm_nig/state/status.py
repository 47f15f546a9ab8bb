"""The few whole numbers that steer a head."""

import torch
from torch import Tensor

from ..support.internals import FixedPrecision

__all__ = ["FIELDS", "Status"]

FIELDS = "calibrated", "trained", "updates", "shortlist", "coords", "mask"


class Status(FixedPrecision):
    """A buffer, which is saved and copied, and its twin in Python, which needs no device.

    Attributes:
        calibrated: 1 from a fit or a calibration until the next update.
        trained: Whether the head's own linear term has had gradients.
        updates: How many since the last calibration.
        shortlist: See `Readout`.
        coords, mask: Whether the calibration had them; −1 if either will do.
        revision: Changes with each fit, calibration or load, and when an update ends one.
    """

    values: Tensor

    def __init__(self, num_classes: int) -> None:
        super().__init__()
        self.calibrated = self.trained = self.updates = self.revision = 0
        self.shortlist, self.coords, self.mask = num_classes, -1, -1
        values = [getattr(self, name) for name in FIELDS]
        self.register_buffer("values", torch.tensor(values, dtype=torch.float32))

    def set(self, **values: int) -> None:
        for name, value in values.items():
            setattr(self, name, int(value))
            self.values[FIELDS.index(name)].fill_(value)

    def revise(self, **values: int) -> None:
        """`set` for a new calibration. An earlier state dict keeps its own tensor."""
        self.values, self.revision = self.values.clone(), self.revision + 1
        self.set(**values)

    def read(self) -> None:
        for name, value in zip(FIELDS, self.values.tolist(), strict=True):
            setattr(self, name, round(value))
