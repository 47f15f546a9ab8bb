"""The Numba backend, on as many threads as torch uses."""

from .density import backward, forward
from .readout import means_at, predict

__all__ = ["backward", "forward", "means_at", "predict"]
