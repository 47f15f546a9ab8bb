"""The Numba backend, on as many threads as torch uses."""

from .density import backward, forward
from .readout import neighbourhood_sums, predict

__all__ = ["backward", "forward", "neighbourhood_sums", "predict"]
