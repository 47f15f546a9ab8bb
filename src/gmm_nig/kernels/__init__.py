"""Student-t mixture densities that never build the N×M×D tensor."""

from .functional import class_log_density, log_density, predict
from .ops import snapshot
from .parameters import Components, Mixture, Readout
from .readout import read_out

__all__ = [
    "Components",
    "Mixture",
    "Readout",
    "class_log_density",
    "log_density",
    "predict",
    "read_out",
    "snapshot",
]
