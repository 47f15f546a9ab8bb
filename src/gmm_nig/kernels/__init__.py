"""The density, which never builds the N×M×D tensor, and the readout, on the best back end."""

from .functional import class_log_density, log_density, means_at, predict, terms_of
from .parameters import Components, Mixture, Weights

__all__ = [
    "Components",
    "Mixture",
    "Weights",
    "class_log_density",
    "log_density",
    "means_at",
    "predict",
    "terms_of",
]
