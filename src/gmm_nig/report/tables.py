"""Scores as tables of text."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from statistics import mean, stdev
from typing import Any

Scores = Mapping[str, Any]

COMPARED = "accuracy", "confidence", "miou", "miou_present", "nll", "ace", "aurc", "auroc"
# A score's key: its heading, its factor and its decimals.
COLUMNS = {
    "accuracy": ("Accuracy", 100, 1),
    "confidence": ("Confidence", 100, 1),
    "miou": ("mIoU", 100, 1),
    "miou_present": ("mIoU, present", 100, 1),
    "nll": ("NLL", 1, 3),
    "ace": ("ACE", 100, 2),
    "aurc": ("AURC", 100, 2),
    "auroc": ("AUROC", 100, 1),
    "aupr": ("AUPR", 100, 1),
    "seconds": ("s / scan", 1, 2),
    "gflops": ("GFLOPs", 1, 2),
}


def markdown_table(rows: Mapping[str, Sequence[Scores]], keys: Iterable[str] = COLUMNS) -> str:
    """A row for each title: the mean of its runs, ± their standard deviation if several."""
    keys = [key for key in keys if all(key in runs[0] for runs in rows.values())]
    lines = [["", *(COLUMNS[key][0] for key in keys)]]
    lines += [[title, *(cell(key, runs) for key in keys)] for title, runs in rows.items()]
    first, *widths = (max(map(len, column)) for column in zip(*lines, strict=True))
    lines.insert(1, ["-" * first, *("-" * (width - 1) + ":" for width in widths)])
    return "\n".join(
        f"| {' | '.join([title.ljust(first), *map(str.rjust, cells, widths)])} |"
        for title, *cells in lines
    )


def number(value: float, form: str = ".1f") -> str:
    """With a dash for NaN, and no sign on a zero."""
    return "–" if math.isnan(value) else re.sub(r"^-(?=[0.]*$)", "", format(value, form))


def cell(key: str, runs: Sequence[Scores]) -> str:
    _, factor, decimals = COLUMNS[key]
    if any(run[key] is None or math.isnan(run[key]) for run in runs):
        return "-"
    values = [factor * run[key] for run in runs]
    spread = f" ± {stdev(values):.{decimals}f}" if len(runs) > 1 and key != "gflops" else ""
    return f"{mean(values):.{decimals}f}{spread}"
