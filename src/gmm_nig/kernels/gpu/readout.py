"""The readout on a GPU. No step reads a value or sizes a tensor by one, so it can be captured."""

import torch
from torch import Tensor

from ...support.layout import Layout, Pass
from ...support.points import planes
from ..parameters import SUMS, Mixture, Weights
from ..plain.readout import cells_of
from .finish import finish, judge
from .launch import launch, launch_tiles, mixture_arguments, strided
from .measure import HEADER, measure
from .neighbourhoods import sum_around

# Parameters that are gathered for each point cost several loads where shared ones cost one.
_SPARSE = 8  # classes for each shortlisted one, from which the others are skipped
_VALUES = 1 << 25  # logits at a time, where a batch can be split: its tables take 8 times as much
_FIELDS = "labels", "confidence", "entropy", "novelty", "trust", "drift"


def predict(
    observed: Pass, mixture: Mixture, weights: Weights, shortlist: int, out: list[Tensor]
) -> None:
    """Fill out, which is contiguous, with the fields of a prediction."""
    features, logits, layout = observed
    items = max(_VALUES // out[1][0].numel(), 1)
    if layout.scans is not None or layout.num_scans <= items:
        return _predict(observed, mixture, weights, shortlist, out)
    for first in range(0, layout.num_scans, items):
        some = slice(first, first + items)
        points, x = slice(first * layout.run(), (first + items) * layout.run()), features[some]
        coords, mask = (t if t is None else t[points] for t in (layout.coords, layout.mask))
        where = Layout((len(x), *layout.shape[1:]), len(x), None, coords, mask)
        part = Pass(x, logits if logits is None else logits[some], where)
        _predict(part, mixture, weights, shortlist, [field[some] for field in out])


def _predict(
    observed: Pass, mixture: Mixture, weights: Weights, shortlist: int, out: list[Tensor]
) -> None:
    (features, logits, layout), (classes, dims) = observed, weights.means.shape
    probs, count = planes(out[1]), out[0].numel()
    short = shortlist if logits is not None and shortlist < classes else 0
    sparse, surrounded = 0 < _SPARSE * short <= classes, layout.has_neighbourhoods()
    scans, mask = (t if t is None else t.contiguous() for t in (layout.scans, layout.mask))
    # Until the second pass, the densities wait in the memory of probs, and stand in for logits.
    given = strided(
        x=planes(features), logits=probs if logits is None else planes(logits), probs=probs
    )
    given |= mixture_arguments(mixture) | dict(zip(_FIELDS, (out[0], *out[2:]), strict=True))
    given |= {name: tensor.contiguous() for name, tensor in weights._asdict().items()}
    given |= {"scans": scans, "mask": mask, "run": layout.run(), "num_scans": layout.num_scans}
    given |= {
        "corrected": weights.correction.any().int(),
        "records": probs.new_empty(HEADER.value + classes, count),
        "values": probs.new_empty(count, classes + 2) if surrounded else None,
        "sums": probs.new_zeros(layout.num_scans, dims + classes + SUMS, dtype=torch.float64),
        "judged": probs.new_empty(layout.num_scans, 3 + classes),
        "CLASSES": 1 << (classes - 1).bit_length(),
        "SHORT": short,
        "SPARSE": sparse,
    }
    launch_tiles(measure, given, dims, (short if sparse else classes) * given["K"], short)
    launch(judge, (layout.num_scans,), given)
    around = sum_around(given, layout, cells_of(weights)) if surrounded else (None, None)
    given["table"], given["slots"] = around
    launch_tiles(finish, given, classes)
