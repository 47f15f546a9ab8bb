"""From each scan's predictions to a `Report`, keeping one short row of each."""

import heapq
import math
import pickle
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..prediction import Prediction
from ..support.collectives import Ranks
from .report import Report, ScanRow, Shown
from .scorer import Scorer
from .views import UNLABELLED, View, from_above, on_grid

__all__ = ["Answer", "Collector", "Outcome"]

_PICTURES = 3


class Answer(NamedTuple):
    """A baseline's probabilities, (N, C), with its labels and their confidence, (N,)."""

    probs: Tensor
    labels: Tensor
    confidence: Tensor


class Outcome(NamedTuple):
    """One scan of N points, flat.

    Attributes:
        answers: Each method's title and answer, in the collector's order. They are read in turn.
        real: The points that are there, (N,).
        truth: (N,), with `ignore_index` where there is none. None if the scan has no labels.
        drift: NaN if the method has none.
        grid: The point at each pixel, or −1, (H, W), if the scan is an image.
        image: The picture that the model was given, (1 or 3, H, W).
        coords: Positions in metres, (N, 3).
    """

    name: str
    answers: Iterable[tuple[str, Answer | Prediction]]
    real: Tensor
    truth: Tensor | None
    drift: float
    grid: Tensor | None = None
    image: Tensor | None = None
    coords: Tensor | None = None


class Collector:
    """`add` each scan, then ask for the `report`; with several ranks, all must ask.

    Args:
        titles: Of the methods. The report is about the last, and the others are its baselines.
        class_names: One for each class.
    """

    def __init__(
        self, titles: Sequence[str], class_names: Sequence[str], ignore_index: int, ranks: Ranks
    ) -> None:
        self.titles, self.names = list(titles), [str(name) for name in class_names]
        self.ignore_index, self.ranks = ignore_index, ranks
        self.scorers = {title: Scorer(len(self.names), ignore_index, ranks) for title in titles}
        self.rows: list[ScanRow] = []
        self.worst: list[Shown] = []
        self.by_label = torch.zeros(2, len(self.names), dtype=torch.float64, device=ranks.device)

    def add(self, scan: Outcome) -> None:
        real, truth, confidence = scan.real, scan.truth, {}
        for title, answer in scan.answers:
            confidence[title] = answer.confidence.where(real, 0)
            if truth is not None:
                self.scorers[title].add(answer.probs, answer.labels, confidence[title], truth)
            if title == self.titles[-1]:
                labels = answer.labels
        for total, values in zip(self.by_label, (real, confidence[self.titles[-1]]), strict=True):
            total.index_add_(0, labels, values.double())

        accuracy, points = math.nan, int(real.sum())
        if truth is not None:
            known = truth != self.ignore_index
            accuracy = float(((labels == truth) & known).sum().double() / known.sum())
            truth = truth.where(known, UNLABELLED)
        means = {t: float(confidence[t].sum().double() / points) for t in self.titles}
        self.rows.append(row := ScanRow(scan.name, points, scan.drift, accuracy, means))
        if points and (len(self.worst) < _PICTURES or row.standing < self.worst[-1].row.standing):
            ends = {title: confidence[title] for title in (self.titles[0], self.titles[-1])}
            self.worst = _worst([*self.worst, Shown(row, _views(scan, labels, truth, ends))])

    def report(self) -> Report:
        parts = _gathered((self.rows, self.worst), self.ranks)
        rows = [row for rows, _ in parts for row in rows]
        if not any(row.points for row in rows):
            raise ValueError(
                f"Expected points to evaluate, received {len(rows)} scans with none. Check the "
                "mask, that the model's output is finite, and that the loader is not a generator "
                "that has been used up."
            )
        labelled = any(not math.isnan(row.accuracy) for row in rows)
        scores = {title: scorer.result() for title, scorer in self.scorers.items() if labelled}
        counts, stated = self.ranks.total(self.by_label)[0]
        worst = _worst([shown for _, worst in parts for shown in worst])
        return Report(rows, scores, self.names, counts.tolist(), (stated / counts).tolist(), worst)


def _worst(scans: list[Shown]) -> list[Shown]:
    return heapq.nsmallest(_PICTURES, scans, lambda shown: shown.row.standing)


def _views(
    scan: Outcome, labels: Tensor, truth: Tensor | None, confidence: dict[str, Tensor]
) -> list[View]:
    views = []
    if scan.grid is not None:
        index = on_grid(scan.grid)
        view = View.of(index.where(scan.real[index], -1), labels, truth, confidence)
        image = None if scan.image is None else on_grid(scan.image).float().cpu().clone()
        views.append(view._replace(image=image))
    if scan.coords is not None:
        index, metres = from_above(scan.coords, scan.real)
        views.append(View.of(index, labels, truth, confidence)._replace(metres=metres))
    return views


def _gathered(value: Any, ranks: Ranks) -> list[Any]:
    """Every rank's value."""
    if ranks.size == 1:
        return [value]
    own = torch.frombuffer(bytearray(pickle.dumps(value)), dtype=torch.uint8)
    return [pickle.loads(part.numpy().tobytes()) for (part,) in ranks.each([own])]
