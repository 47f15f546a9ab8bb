"""Student-t mixture densities that never build the N×M×D tensor, and the fused readout."""

from .functional import class_log_density, is_fused, log_density, neighbourhood_sums, predict
from .parameters import CELL_BITS, Components, Constants, Mixture, Points, Weights

__all__ = [
    "CELL_BITS",
    "Components",
    "Constants",
    "Mixture",
    "Points",
    "Weights",
    "class_log_density",
    "is_fused",
    "log_density",
    "neighbourhood_sums",
    "predict",
]
