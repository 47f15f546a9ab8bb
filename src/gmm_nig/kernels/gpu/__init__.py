"""The Triton back end: a few launches for each call, and no wait for the device."""

from .launch import backward, forward
from .readout import predict

__all__ = ["backward", "forward", "predict"]
