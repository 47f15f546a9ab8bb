"""What `evaluate` returns."""

import math
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from ..support.files import replacing
from .tables import COMPARED, markdown_table
from .views import View


class ScanRow(NamedTuple):
    """One scan.

    Attributes:
        points: How many are real.
        drift: Its deviations from the scans of the fit; NaN if the method has no drift.
        accuracy: NaN with no labelled point.
        confidence: Each method's mean over the real points.
        coverage, alarm: See `Health`.
        trust, novelty: Their means over the real points.
    """

    name: str
    points: int
    drift: float
    accuracy: float
    confidence: dict[str, float]
    coverage: float
    alarm: bool
    trust: float
    novelty: float

    @property
    def expected_accuracy(self) -> float:
        return next(reversed(self.confidence.values()))

    @property
    def standing(self) -> tuple[bool, float]:
        """Lowest for the least accurate scan; with no labels, for the most doubtful."""
        unlabelled = math.isnan(self.accuracy)
        return unlabelled, self.expected_accuracy if unlabelled else self.accuracy


class Shown(NamedTuple):
    """A scan that gets pictures, with its place if that is known, and its labels' shares, (C,)."""

    row: ScanRow
    views: list[View]
    place: Any
    shares: Tensor


@dataclass(repr=False)
class Report:
    """Print it, or `save` it as a page.

    Attributes:
        scans: A row for each scan, in the loader's order, rank by rank.
        scores: Over the labelled points, by method, with ours last; empty if there are none. Each
            holds the keys of `metrics.Reliability`, with errors ranked by confidence.
        class_points, class_confidence: The real points that we gave each label, and their mean.
        worst: The least accurate scans of different places, or else the most doubtful.
        notes: Lines to show above the results.
        false_alarms: The share of clean scans on which the alarm may ring; None with no alarm.
        parts: Further tables of scores for the page, by heading.
    """

    scans: list[ScanRow]
    scores: dict[str, dict[str, Any]]
    class_names: list[str]
    class_points: list[float]
    class_confidence: list[float]
    worst: list[Shown]
    notes: list[str] = field(default_factory=list)
    false_alarms: float | None = None
    parts: dict[str, dict[str, dict[str, Any]]] = field(default_factory=dict)

    @property
    def mean_confidence(self) -> dict[str, float]:
        """Each method's, over all real points, labelled or not."""
        rows = [row for row in self.scans if row.points]
        points = sum(row.points for row in rows)
        titles = rows[0].confidence
        return {t: sum(row.points * row.confidence[t] for row in rows) / points for t in titles}

    @property
    def expected_accuracy(self) -> float:
        """Our mean confidence, from 0 to 1. It uses no labels."""
        return next(reversed(self.mean_confidence.values()))

    @property
    def drifting(self) -> list[ScanRow]:
        """The scans that have a drift, highest first."""
        rows = [row for row in self.scans if row.points and not math.isnan(row.drift)]
        return sorted(rows, key=lambda row: -row.drift)

    @property
    def alarms(self) -> list[ScanRow]:
        """The scans on which the alarm rang, most doubtful first."""
        return sorted(
            (row for row in self.scans if row.alarm), key=lambda row: row.expected_accuracy
        )

    @property
    def verdict(self) -> list[str]:
        """The result in a few sentences."""
        count, points = len(self.scans), sum(row.points for row in self.scans)
        scans = f"{count:,} scan{'s' * (count != 1)}"
        if self.scores:
            own = next(reversed(self.scores.values()))
            lines = [
                f"Accuracy {own['accuracy']:.1%} on the {own['count']:,} labelled points of "
                f"{scans}, where the head expected {own['confidence']:.1%}."
            ]
        else:
            lines = [
                f"Expected accuracy {self.expected_accuracy:.1%} on the {points:,} points of "
                f"{scans}. No point has a label, so this estimate is not checked."
            ]
        if self.false_alarms is not None:
            rang = self.alarms
            listed = ", ".join([row.name for row in rang[:3]] + ["…"] * (len(rang) > 3))
            lines.append(
                f"The alarm rang on {len(rang):,} of {scans}{f' ({listed})' * bool(rang)}; it is "
                f"set to ring on {self.false_alarms:.0%} of clean ones."
            )
        return lines

    def save(self, path: Path | str) -> None:
        """Write one self-contained HTML page, atomically. It needs the `report` extra."""
        if missing := [name for name in ("jinja2", "matplotlib") if not find_spec(name)]:
            raise ImportError(
                f"Expected {' and '.join(missing)} for the page, but found none. In gmm-nig's "
                "clone, pip install '.[report]'. Printing the report needs neither."
            )
        from .page import render

        page = render(self).encode(errors="replace")
        with replacing(Path(path)) as file:
            file.write(page)

    def __repr__(self) -> str:
        lines = [*self.notes, *self.verdict]
        if self.scores:
            rows = {title: [scores] for title, scores in self.scores.items()}
            lines += ["", markdown_table(rows, COMPARED), ""]
        listed = [f"{row.name} ({row.standing[1]:.1%})" for row, *_ in self.worst]
        lines.append(
            f"{'Least accurate' if self.scores else 'Most doubtful'}: {', '.join(listed)}."
        )
        return "\n".join(lines)
