"""What a fit found, measured on points that it held out."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

__all__ = ["HeldOut", "Summary"]

_COLUMNS = {"miou": "mIoU %", "accuracy": "acc. %", "nll": "NLL", "ace": "ACE %", "aurc": "AURC %"}


class HeldOut(NamedTuple):
    """Labelled points, (N,), with probabilities, (N, C), from fits that left their folds out."""

    labels: Tensor
    weights: Tensor
    folds: Tensor
    probs: dict[str, Tensor]  # "softmax" and "temperature" if there are logits, and "after"


@dataclass(repr=False)
class Summary:
    """Print it: a verdict, then the table.

    Attributes:
        places: The effective number of distinct places among the scans.
        notes: What was left off, or is to be kept in mind.
        density_weight, host_weight: The fitted weights of the density and of the model's logits.
        unseen: The classes that the data lacks.
    """

    scans: int
    places: float
    by_scan: bool
    held_out: HeldOut | None
    density_weight: float = 0.0
    host_weight: float = 1.0
    unseen: list[int] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    class_names: Sequence[str] | None = None

    @cached_property
    def scores(self) -> dict[str, dict[str, Tensor]]:
        """The results of `metrics.Reliability` for each row of the table."""
        from ..metrics import Reliability  # torchmetrics is slow to import

        if self.held_out is None:
            return {}
        (labels, weights, _, rows), results = self.held_out, {}
        for name, probs in rows.items():
            metric = Reliability(probs.shape[1], sync=False)
            metric.update(probs, labels, -probs.amax(1), weight=weights)
            result = metric.compute()
            # Over the classes that the labels hold, so that all rows share a divisor.
            results[name] = result | {"miou": result["iou"][labels.unique()].mean()}
        return results

    @property
    def before(self) -> dict[str, Tensor] | None:
        return self.scores.get("softmax")

    @property
    def after(self) -> dict[str, Tensor] | None:
        return self.scores.get("after")

    def gain(self, over: str) -> tuple[float, float]:
        """The share by which the NLL is below that of a row, and its deviation among the folds."""
        assert self.held_out is not None
        labels, weights, folds, rows = self.held_out
        own = [rows[name].gather(1, labels[:, None])[:, 0] for name in ("after", over)]
        ours, theirs = (folds.bincount(-p.clamp_min(1e-30).log().double() * weights) for p in own)
        each = (1 - ours / theirs)[theirs > 0]
        spread = float(each.std()) if len(each) > 1 else math.nan
        return float(1 - ours.sum() / theirs.sum()), spread

    @property
    def verdict(self) -> str:
        count = round(self.places)
        where = (
            "too few places to tell from one" if count < 4 else f"about {count} distinct places"
        )
        data = f"{self.scans} scan{'s' * (self.scans != 1)}, {where}."
        if self.held_out is None:
            return f"No labels, so the model's probabilities stand, and trust is added. {data}"
        scope = "points of the same scans, which flatters"
        if self.by_scan:
            scope = "places" if count >= 4 else "scans, which may not carry over to other places"
        if "softmax" not in self.held_out.probs:
            return f"NLL {self.scores['after']['nll']:.3f} on held-out {scope}. {data}"
        (gain, spread), (beyond, more) = self.gain("softmax"), self.gain("temperature")
        opening = "No clear gain"
        if gain > max(spread, 0.005):
            opening = (
                "Better than the softmax" if count >= 4 else "Better on scans like these only"
            )
        return (
            f"{opening}: the NLL changes by {-gain:+.1%} ± {spread:.1%} against the softmax, and "
            f"by {-beyond:+.1%} ± {more:.1%} against a temperature, on held-out {scope}. {data}"
        )

    def __repr__(self) -> str:
        lines, rows = [self.verdict, *self.notes], self.scores
        if self.unseen:
            fate = "keep the model's opinion" if self.host_weight else "are never predicted"
            lines.append(
                f"Not in the data: {', '.join(map(self._name, self.unseen))}. These {fate}."
            )
        if rows:
            width = max(12, *(len(self._name(c)) + 1 for c in range(len(rows["after"]["iou"]))))
            lines += ["", " " * width + "".join(f"{title:>9}" for title in _COLUMNS.values())]
            for name, row in rows.items():
                cells = [
                    f"{row[k]:9.3f}" if k == "nll" else f"{100 * row[k]:9.1f}" for k in _COLUMNS
                ]
                lines.append(name.ljust(width) + "".join(cells))
            shown = {name: row["iou"] for name, row in rows.items() if name != "temperature"}
            lines += ["", "IoU %".ljust(width) + "".join(f"{name:>9}" for name in shown)]
            for label, ious in enumerate(torch.stack(list(shown.values()), 1).tolist()):
                if not all(map(math.isnan, ious)):
                    cells = [
                        f"{'-':>9}" if math.isnan(iou) else f"{100 * iou:9.1f}" for iou in ious
                    ]
                    worse = "  worse" if ious[-1] < ious[0] - 0.005 else ""
                    lines.append(self._name(label).ljust(width) + "".join(cells) + worse)
            lines += [
                "",
                f"Weights: density {self.density_weight:.3g}, logits {self.host_weight:.3g}.",
            ]
        return "\n".join(lines)

    def _name(self, label: int) -> str:
        named = self.class_names is not None and label < len(self.class_names)
        return str(self.class_names[label]) if self.class_names and named else f"class {label}"
