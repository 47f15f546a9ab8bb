"""The readout on a GPU. No step reads a value or sizes a tensor by one, so it can be captured."""

from typing import Any

import torch
from torch import Tensor

from ..parameters import Constants, Mixture, Points, Weights
from .finish import finish, judge
from .launch import launch, launch_tiles, mixture_arguments, strided
from .measure import HEADER, measure, softmax_rows
from .neighbourhoods import sum_around

__all__ = ["neighbourhood_sums", "predict"]

# Parameters that are gathered for each point cost several loads where shared ones cost one.
_SPARSE = 8  # classes for each shortlisted one, from which the others are skipped


def predict(
    features: Tensor,
    logits: Tensor | None,
    points: Points,
    mixture: Mixture,
    weights: Weights,
    constants: Constants,
    shortlist: int,
    out: list[Tensor],
) -> None:
    """Fill out with probabilities, (B, C, S), then contiguous labels and five summaries."""
    (classes, dims), probs, count = weights.means.shape, out[0], out[1].numel()
    modelled, surrounded = logits is not None, logits is not None and bool(points.scales)
    short = shortlist if modelled and 0 < shortlist < classes else 0
    sparse = 0 < _SPARSE * short <= classes
    # Until the second pass, the densities wait in the probabilities' memory.
    given = strided(x=features, logits=probs if logits is None else logits, probs=probs)
    given |= mixture_arguments(mixture) | constants._asdict() | _layout(points)
    given |= {name: tensor.contiguous() for name, tensor in weights._asdict().items()}
    given |= dict(
        zip(
            ("labels", "confidence", "entropy", "novelty", "trust", "drift"), out[1:], strict=True
        ),
        records=probs.new_empty(HEADER.value + classes, count),
        values=probs.new_empty(count, classes + 2) if surrounded else None,
        sums=probs.new_zeros(points.num_scans, dims + classes + 4, dtype=torch.float64),
        judged=probs.new_empty(points.num_scans, 3),
        SCALES=len(weights.context_weight),
        CLASSES=1 << (classes - 1).bit_length(),
        MODELLED=modelled,
        SHORT=short,
        SPARSE=sparse,
    )
    launch_tiles(measure, given, dims, (short if sparse else classes) * given["K"], short)
    launch(judge, (points.num_scans,), given)
    given["table"], given["slots"] = sum_around(given, points) if surrounded else (None, None)
    launch_tiles(finish, given, classes)


def neighbourhood_sums(
    logits: Tensor, valid: Tensor, index: Tensor, points: Points, out: Tensor
) -> None:
    """Fill out, (n, S, C + 2), for the points at `index`."""
    given, classes = strided(logits=logits) | _layout(points), logits.shape[1]
    given |= {"valid": valid.expand(classes).contiguous(), "C": classes}
    given["values"] = out.new_empty(given["count"], classes + 2)
    launch_tiles(softmax_rows, given)
    table, slots = sum_around(given, points)
    rows = index[:, None] if slots is None else slots[:, index].T.long()
    out.copy_(table[torch.arange(len(table), device=table.device), rows])


def _layout(points: Points) -> dict[str, Any]:
    scans, mask = (t if t is None else t.contiguous() for t in (points.scans, points.mask))
    return {"scans": scans, "mask": mask, "run": points.run, "num_scans": points.num_scans}
