"""One method's running scores, with errors ranked by its confidence."""

from typing import Any

import torch
from torch import Tensor

from ..support.collectives import Ranks
from ..support.precision import on_cpu, with_float64


class Scorer:
    """Points are flat, and their truth is `ignore_index` where there is none."""

    def __init__(self, num_classes: int, ignore_index: int, ranks: Ranks) -> None:
        from ..metrics import Reliability  # takes seconds, which `gmm-nig predict` can spare

        self.ranks, home = ranks, with_float64(ranks.device)
        with on_cpu():
            self.metric = Reliability(
                num_classes, ignore_index, sync=ranks.size > 1, rank="confidence"
            )
        self.metric.to(home)
        self.stated = torch.zeros(num_classes, dtype=torch.float64, device=home)
        nothing = torch.zeros(0, dtype=torch.int64, device=home)
        self.metric.update(self.stated.new_zeros(0, num_classes), nothing)  # a rank may get none

    def add(self, probs: Tensor, labels: Tensor, confidence: Tensor, truth: Tensor) -> None:
        self.metric.update(probs, truth, predicted=labels)
        known, home = truth != self.metric.ignore_index, self.stated.device
        self.stated.index_add_(0, labels.to(home), (confidence * known).to(home).double())

    def result(self) -> dict[str, Any]:
        """`Reliability`'s scores and curves over all ranks, as numbers and lists.

        Besides: `miou_present`, over the classes in the truth; the mean `confidence`; the
        `confusion`, truth by label; and the mean `class_confidence` of each predicted label.
        """
        scores = self.metric.compute()
        confusion, stated = self.ranks.total(self.metric.confusion, self.stated)
        scores |= {
            "miou_present": scores["iou"][confusion.sum(1) > 0].mean(),
            "confidence": stated.sum() / confusion.sum(),
            "class_confidence": stated / confusion.sum(0),
            "confusion": confusion.long(),
        }
        curves: dict[str, Any] = {
            "diagram": self.metric.reliability_diagram(),
            "risk": self.metric.risk_coverage(),
        }
        return _lists(scores) | {name: _lists(curve._asdict()) for name, curve in curves.items()}


def _lists(values: dict[str, Tensor]) -> dict[str, Any]:
    return {name: value.tolist() for name, value in values.items()}
