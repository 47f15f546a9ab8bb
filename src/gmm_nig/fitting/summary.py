"""What a fit found, measured on points that chose nothing."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from ..support.checks import class_list
from ..support.precision import on_cpu
from .places import mean_interval, unit_means

OURS = "ours"
_COLUMNS = {"miou": "mIoU %", "accuracy": "acc. %", "nll": "NLL", "ace": "ACE %", "aurc": "AURC %"}
_SMALLEST = 0.002  # a change in NLL that is worth the name


class HeldOut(NamedTuple):
    """Labelled points, (N,), with the answers of fits that left their places out.

    Attributes:
        answers: Probabilities, (N, C), and labels, (N,): ours, after "softmax" and "temperature"
            if there are logits.
    """

    labels: Tensor
    weights: Tensor
    units: Tensor
    answers: dict[str, tuple[Tensor, Tensor]]


@dataclass(repr=False)
class Summary:
    """What a fit found. Print it: a verdict, what was kept, and two tables.

    Attributes:
        scans: How many were read.
        places: How many distinct places they show.
        kept: How much of each fitted part the places agreed on, from 0 to 1.
        notes: What is to be kept in mind.
        unseen: The classes that the fit lacked, or after `calibrate` the head's training.
    """

    scans: int
    places: int
    _held_out: HeldOut | None = None
    kept: dict[str, float] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    unseen: list[int] = field(default_factory=list)
    _names: Sequence[str] | None = None

    @cached_property
    @on_cpu()
    def scores(self) -> dict[str, dict[str, Tensor]]:
        """For "softmax", "temperature" and "ours": `metrics.Reliability`'s results, held out."""
        from ..metrics import Reliability  # torchmetrics is slow to import

        if self._held_out is None:
            return {}
        (labels, weights, _, answers), results = self._held_out, {}
        for name, (probs, predicted) in answers.items():
            metric = Reliability(probs.shape[1], sync=False)
            metric.update(
                probs, labels, -probs.gather(1, predicted[:, None])[:, 0], predicted, weights
            )
            result = metric.compute()
            # Over the classes that the labels hold, so that all rows share a divisor.
            results[name] = result | {"miou": result["iou"][labels.unique()].mean()}
        return results

    @property
    def before(self) -> dict[str, Tensor] | None:
        """The softmax's `scores`."""
        return self.scores.get("softmax")

    @property
    def after(self) -> dict[str, Tensor] | None:
        """Our `scores`."""
        return self.scores.get(OURS)

    @on_cpu()
    def change(self, against: str = "softmax") -> tuple[float, float, float]:
        """Our NLL over that of "softmax" or "temperature", less 1; and its 95% interval.

        The interval is for the mean over new places. From a single place it includes 0. All three
        are NaN if there were no labels or no logits.
        """
        if self._held_out is None or against not in self._held_out.answers:
            return math.nan, math.nan, math.nan
        labels, weights, units, answers = self._held_out
        own = [answers[name][0].gather(1, labels[:, None]) for name in (OURS, against)]
        ours, theirs = unit_means(-torch.cat(own, 1).clamp_min(1e-30).log(), weights, units).T
        changes = ((ours - theirs) / theirs.mean().clamp_min(1e-30))[:, None]
        middle, margin = map(float, mean_interval(changes, 0.975, len(changes)))
        change, low, high = float(changes.mean()), middle - margin, middle + margin
        if self.places == 1:
            low, high = min(low, 0), max(high, 0)
        return change, min(low, change), max(high, change)

    def gain(self, over: str) -> tuple[float, float]:
        """The share by which our NLL is below that of a row, and half its interval's width."""
        change, low, high = self.change(over)
        return -change, (high - low) / 2

    @property
    def verdict(self) -> str:
        """The result in a sentence or two."""
        data = f"{_counted(self.scans, 'scan')} of {_counted(self.places, 'place')}"
        if self._held_out is None:
            return f"No labels in {data}: the model's probabilities stand, and trust is added."
        where = "held-out places" if self.places > 1 else "held-out points of that place"
        if "softmax" not in self._held_out.answers:
            return f"From {data}: the NLL is {self.scores[OURS]['nll']:.3f} on {where}."
        (change, low, high), beyond = self.change(), self.change("temperature")[0]
        opening = (
            "Better than the softmax" if high < 0 and change < -_SMALLEST else "No clear gain"
        )
        opening = "Worse than the softmax" if low > 0 and change > _SMALLEST else opening
        return (
            f"{opening}, from {data}. On {where}, the NLL changes by {change:+.1%} "
            f"(95% interval {low:+.1%} to {high:+.1%}), and by {beyond:+.1%} against a "
            "temperature."
        )

    def __repr__(self) -> str:
        lines, rows = [self.verdict], self.scores
        if self.kept:
            shares = ", ".join(f"{part} {share:.0%}" for part, share in self.kept.items())
            lines.append(f"Kept of each fitted part: {shares}.")
        lines += self.notes
        if not rows:
            return "\n".join(lines)
        names = class_list(self._names, len(rows[OURS]["iou"]))
        if self.unseen:
            fate = "keep the model's probability" if "softmax" in rows else "are never predicted"
            lines.append(
                f"The head has no data for: {', '.join(names[c] for c in self.unseen)}. These "
                f"{fate}, and their points are not scored here."
            )
        width = max(12, *(len(name) + 1 for name in names))
        lines += ["", " " * width + "".join(f"{title:>9}" for title in _COLUMNS.values())]
        for name, row in rows.items():
            cells = [f"{row[k]:9.3f}" if k == "nll" else f"{100 * row[k]:9.1f}" for k in _COLUMNS]
            lines.append(name.ljust(width) + "".join(cells))
        shown = [name for name in rows if name != "temperature"]
        if len(shown) > 1 and torch.equal(*(rows[name]["recall"].nan_to_num() for name in shown)):
            lines += ["", "The labels are the model's own, so no class's recall or IoU changes."]
            shown = [OURS]
        columns = {
            f"{n} " * (len(shown) > 1) + title: rows[n][k]
            for k, title in (("recall", "recall %"), ("iou", "IoU %"))
            for n in shown
        }
        lines += ["", " " * width + "".join(f"{title:>18}" for title in columns)]
        for name, values in zip(
            names, torch.stack(list(columns.values()), 1).tolist(), strict=True
        ):
            if not math.isnan(values[0]):
                lines.append(
                    name.ljust(width) + "".join(f"{100 * value:18.1f}" for value in values)
                )
        return "\n".join(lines)


def _counted(count: int, thing: str) -> str:
    return f"{count} {thing}{'s' * (count != 1)}"
