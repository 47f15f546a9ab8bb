"""From each scan's predictions to a `Report`, keeping one short row of each."""

import math
import pickle
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..prediction import Prediction
from ..support.collectives import Ranks
from ..support.precision import with_float64
from .report import Report, ScanRow, Shown
from .scorer import Scorer
from .views import UNLABELLED, View, from_above, on_grid

_PICTURES = 3
_NOVEL = 0.1  # the share of a scan's points that its picture of novelty shades
_ALIKE = 0.1  # total variation between the labels' shares, below which two scans show one place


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
        drift, coverage, alarm: See `Health`. The first two are NaN if the method has none.
        place: Its name, if it is known.
        grid: The point at each pixel, or −1, (H, W), if the scan is an image.
        image: The picture that the model was given, (1 or 3, H, W).
        coords: Positions in metres, (N, 3).
    """

    name: str
    answers: Iterable[tuple[str, Answer | Prediction]]
    real: Tensor
    truth: Tensor | None
    drift: float = math.nan
    coverage: float = math.nan
    alarm: bool = False
    place: Any = None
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
        home = with_float64(ranks.device)
        self.by_label = torch.zeros(2, len(self.names), dtype=torch.float64, device=home)

    def add(self, scan: Outcome) -> None:
        real, truth, confidence = scan.real, scan.truth, {}
        for title, answer in scan.answers:
            confidence[title] = answer.confidence.where(real, 0)
            if truth is not None:
                self.scorers[title].add(answer.probs, answer.labels, confidence[title], truth)
            if title == self.titles[-1]:
                ours = answer
        labels, accuracy, points = ours.labels, math.nan, int(real.sum())
        by_label, home = torch.zeros_like(self.by_label), self.by_label.device
        for total, values in zip(by_label, (real, confidence[self.titles[-1]]), strict=True):
            total.index_add_(0, labels.to(home), values.to(home).double())
        self.by_label += by_label
        if truth is not None:
            known = truth != self.ignore_index
            accuracy = float(((labels == truth) & known).sum().cpu().double() / known.sum().cpu())
            truth = truth.where(known, UNLABELLED)

        def mean(values: Tensor | None) -> float:
            return (
                math.nan if values is None else float(values.where(real, 0).sum().cpu() / points)
            )

        others = {name: getattr(ours, name, None) for name in ("trust", "novelty")}
        means, health = {t: mean(confidence[t]) for t in self.titles}, (scan.coverage, scan.alarm)
        row = ScanRow(
            scan.name, points, scan.drift, accuracy, means, *health, *map(mean, others.values())
        )
        self.rows.append(row)
        shown = Shown(row, [], scan.place, (by_label[0] / max(points, 1)).cpu())
        self.worst = _worst([*self.worst, *[shown] * (points > 0)])
        if any(each is shown for each in self.worst):
            ends = {f"{t}: confidence": confidence[t] for t in (self.titles[0], self.titles[-1])}
            if others["trust"] is not None:
                ends["Trust"] = others["trust"]
            if others["novelty"] is not None:
                novelty = others["novelty"].float()
                usual = novelty[real].sort().values
                above = 1 - torch.searchsorted(usual, novelty) / len(usual)
                ends["Novelty"] = (above / _NOVEL).clamp_max(1)
            shown.views.extend(_views(scan, labels, truth, ends))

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
    """The worst scan of each of the worst places."""

    def alike(a: Shown, b: Shown) -> bool:
        if a.place is not None and b.place is not None:
            return a.place == b.place
        return float((a.shares - b.shares).abs().sum()) / 2 < _ALIKE

    worst: list[Shown] = []
    for scan in sorted(scans, key=lambda shown: shown.row.standing):
        if len(worst) < _PICTURES and not any(alike(scan, other) for other in worst):
            worst.append(scan)
    return worst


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
