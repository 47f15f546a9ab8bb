"""The Triton backend: a few launches for each call, and no wait for the device."""

from .density import backward, forward
from .launch import probe
from .readout import neighbourhood_sums, predict

__all__ = ["backward", "forward", "neighbourhood_sums", "predict", "probe"]
