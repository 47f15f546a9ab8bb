"""What a fit changed, measured on data that it held out."""

import math
from dataclasses import dataclass

from torch import Tensor

from ..sample import Points

__all__ = ["Summary", "score"]

_COLUMNS = {
    "miou": "mIoU %",
    "accuracy": "acc. %",
    "nll": "NLL",
    "ace": "ACE %",
    "auroc": "AUROC %",
}


@dataclass(frozen=True, repr=False)
class Summary:
    """Print it. `before` and `after` are results of `metrics.Reliability`, with per-class `iou`.

    Attributes:
        before: The model as it was; None if it could not classify.
        after: The fitted estimate.
        data: Which data served for what.
        density_weight, host_weight: The fitted weights, averaged over the classes' points.
        unseen: The classes that the fitting data lacks.
    """

    before: dict[str, Tensor] | None
    after: dict[str, Tensor]
    data: str
    density_weight: float
    host_weight: float
    unseen: list[int]

    def __repr__(self) -> str:
        rows = {name: row for name, row in [("before", self.before), ("after", self.after)] if row}
        lines = [self.data, "", " " * 8 + "".join(f"{title:>9}" for title in _COLUMNS.values())]
        for name, row in rows.items():
            cells = [f"{row[k]:9.3f}" if k == "nll" else f"{100 * row[k]:9.1f}" for k in _COLUMNS]
            lines.append(f"{name:8}" + "".join(cells))
        lines += ["", "IoU %   " + "".join(f"{name:>9}" for name in rows)]
        for label, ious in enumerate(
            zip(*(r["iou"].tolist() for r in rows.values()), strict=True)
        ):
            if not all(map(math.isnan, ious)):
                cells = [f"{'-':>9}" if math.isnan(iou) else f"{100 * iou:9.1f}" for iou in ious]
                worse = "  worse" if ious[-1] < ious[0] - 0.005 else ""
                lines.append(f"class {label:<2}" + "".join(cells) + worse)
        lines += [
            "",
            f"Weights: density {self.density_weight:.3g}, logits {self.host_weight:.3g}.",
        ]
        if self.unseen:
            fate = "keep the model's opinion" if self.host_weight else "are never predicted"
            lines.append(f"Classes {self.unseen} were not in the fitting data, and {fate}.")
        return "\n".join(lines)


def score(points: Points, probs: Tensor, predicted: Tensor) -> dict[str, Tensor]:
    """The metrics of a prediction for a weighted sample.

    The mIoU is over the classes that the sample holds, so that two predictions share a divisor.
    """
    from ..metrics import Reliability  # torchmetrics is slow to import

    metric = Reliability(probs.shape[1], sync=False)
    metric.update(probs.cpu(), points.labels, predicted=predicted.cpu(), weight=points.weights)
    result = metric.compute()
    return {**result, "miou": result["iou"][points.labels.unique()].mean()}
