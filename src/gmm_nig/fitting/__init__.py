"""From a loader to a fitted mixture and readout."""

from .fit import Fit, calibrate, fit
from .reader import Batch, Pass, Reader
from .summary import Summary
from .temperature import fit_temperature

__all__ = ["Batch", "Fit", "Pass", "Reader", "Summary", "calibrate", "fit", "fit_temperature"]
