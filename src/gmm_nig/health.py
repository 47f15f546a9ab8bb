"""How each scan is doing as a whole, with no labels."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from . import formulas as f
from .bayes.student_t import student_t_quantile
from .prediction import Prediction
from .support.internals import replaceable
from .support.layout import Layout

_USUAL_LIMIT = 3.0  # of the drift, for a head that no calibration has shown clean scans


class Health(NamedTuple):
    """One row for each scan, (G,), over its real points.

    Attributes:
        expected_accuracy: The mean confidence; 0 for a scan with no points.
        drift: How many deviations its features lie from those of the fit's scans.
        coverage: Its number of real points, as a share of the usual number in the fit's scans.
        alarm: Whether it is more doubtful, or has drifted further, than clean scans do. Before a
            calibration it has no stated rate, and rings at a drift above 3.
    """

    expected_accuracy: Tensor
    drift: Tensor
    coverage: Tensor
    alarm: Tensor


def health(out: Prediction, layout: Layout, w: Tensor, places: int, false_alarms: float) -> Health:
    """From a prediction, and the weights that a fit on so many places left."""
    if not 0 < false_alarms < 0.5:
        raise ValueError(f"Expected false_alarms between 0 and 0.5, received {false_alarms}.")
    real = (out.novelty < math.inf).to(out.confidence)
    columns = torch.stack([real, real * out.confidence, real * out.drift], -1).reshape(-1, 3)
    size, confidence, drift = scan_rows(layout.total(columns), layout).unbind(1)
    accuracy, drift = confidence / size.clamp_min(1), drift / size.clamp_min(1)
    limit = student_t_quantile(1 - false_alarms, places) if places else _USUAL_LIMIT
    alarm = (f.alarm_score(w, accuracy, drift, size) > limit) | (size < 1)
    return Health(
        accuracy, drift, size / w[f.USUAL_SIZE].where(w[f.USUAL_SIZE] > 0, math.nan), alarm
    )


@replaceable
def scan_rows(totals: Tensor, layout: Layout) -> Tensor:
    """Those rows of a layout's totals that stand for a scan. Outside a graph, all do."""
    return totals
