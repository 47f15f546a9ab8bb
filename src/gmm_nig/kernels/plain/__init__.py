"""The back end in plain torch: for gradients, float64, export, and devices with no kernels."""

from .density import backward, forward
from .readout import predict

__all__ = ["backward", "forward", "predict"]
