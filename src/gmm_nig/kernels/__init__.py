"""Student-t mixture densities that never build the N×M×D tensor."""

from gmm_nig.kernels.ops import class_log_density, log_density
from gmm_nig.kernels.parameters import Components, Mixture

__all__ = ["Components", "Mixture", "class_log_density", "log_density"]
