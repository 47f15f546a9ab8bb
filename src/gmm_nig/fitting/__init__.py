"""From a loader to a fitted mixture and readout. `fit.py` has the steps in order."""
