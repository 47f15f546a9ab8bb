"""A part of the readout that a calibration fits, and that an update sets back."""

from collections.abc import Mapping
from typing import Any

import torch

from ..support.internals import FixedPrecision

__all__ = ["Fitted"]


class Fitted(FixedPrecision):
    """Holds float32 buffers, given by the values that they have with no calibration."""

    def __init__(self, unfitted: Mapping[str, Any]) -> None:
        super().__init__()
        self.unfitted = dict(unfitted)
        for name, value in unfitted.items():
            self.register_buffer(name, torch.tensor(value, dtype=torch.float32))

    def reset(self) -> None:
        for name, value in self.unfitted.items():
            getattr(self, name).copy_(torch.tensor(value, dtype=torch.float32))
