"""The report's curves, and scans in colour."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import LinearSegmentedColormap, Normalize, to_rgb
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator, PercentFormatter

from .views import EMPTY, View

_RIGHT, _WRONG, _UNLABELLED, _RARE = "#c9ced4", "#d7191c", "#eeeeee", "#444444"
_OURS, _BASELINES = "#0b62a4", ("#d95f02", "#8a8f98")
# No red, which means wrong, and no grey. The commonest classes get the first, the most distinct.
_PALETTE = (
    *("#1f77b4", "#2ca02c", "#f2d00c", "#7b3fb5", "#17e0e0", "#8c5a2b", "#0a1f66", "#f5a9e1"),
    *("#b5f06a", "#005c4b", "#000000", "#a9c8ff", "#808000", "#e020ff", "#ffe9b0", "#4b5bff"),
)

# Confidence in the colours of the errors, which it should resemble. The scale is fixed, so that
# methods and scans compare, and a shifted scan does not saturate it.
_STOPS = [(0, "#67000d"), (0.3, _WRONG), (0.7, "#f2a17c"), (1, _RIGHT)]
SHADES = ScalarMappable(Normalize(0, 1), LinearSegmentedColormap.from_list("doubt", _STOPS))


def legend(views: Sequence[View], classes: int) -> dict[int, str]:
    """The colours of the commonest classes in some views. Any others share one."""
    grids = [g.numpy() for view in views for g in (view.labels, view.truth) if g is not None]
    counts = sum((np.bincount(g[g >= 0], minlength=classes) for g in grids), np.zeros(classes))
    common = [c for c in np.argsort(-counts, kind="stable").tolist() if counts[c]]
    return dict(zip(common, _PALETTE, strict=False))


def paint(view: View, colours: Mapping[int, str], classes: int) -> dict[str, np.ndarray]:
    """A view's panels by title, as RGB bytes, (h, w, 3)."""
    labels, panels = view.labels.numpy(), {}
    # EMPTY and UNLABELLED index from the end.
    palette = _rgb([*(colours.get(c, _RARE) for c in range(classes)), "white", _UNLABELLED])
    if view.image is not None:
        image = np.nan_to_num(
            view.image.expand(3, -1, -1).permute(1, 2, 0).numpy(), False, 0, 0, 0
        )
        low, high = np.quantile(image, [0.005, 0.995])  # its normalisation is not known
        panels["Input"] = (255 * ((image - low) / (high - low or 1)).clip(0, 1)).astype("u1")
    if view.truth is not None:
        panels["Truth"] = palette[view.truth.numpy()]
    panels["Labels"] = palette[labels]
    if view.truth is not None:
        truth = view.truth.numpy()
        verdicts = _rgb([_RIGHT, _WRONG, "white", _UNLABELLED])
        panels["Errors"] = verdicts[np.where(truth < 0, truth, truth != labels)]
    for title, values in view.shades.items():
        shades = SHADES.to_rgba(values.float().numpy(), bytes=True)[..., :3]
        panels[title] = np.where((labels == EMPTY)[..., None], 255, shades)
    return panels


def draw_curves(report: Any) -> Figure:
    """Each method's reliability diagram and risk–coverage curve."""
    figure = Figure((11, 3.9), layout="constrained")
    diagram, risk = figure.subplots(1, 2)
    diagram.axline((1, 1), slope=1, color="0.3", linestyle=":", label="Perfect calibration")
    for title, colour in _colours(report).items():
        bins, curve = report.scores[title]["diagram"], report.scores[title]["risk"]
        line = {"c": colour, "ls": "--" if colour == _BASELINES[1] else "-"}  # they often coincide
        diagram.plot(bins["confidence"], bins["accuracy"], marker="o", ms=4, label=title, **line)
        risk.plot(curve["coverage"], curve["risk"], **line)
    diagram.set(title="Reliability, in bins of equal mass", xlabel="Confidence", ylabel="Accuracy")
    risk.set(title="Risk and coverage", xlabel="Most confident points kept", ylabel="Error rate")
    diagram.legend(frameon=False)
    for axes in diagram, risk:
        _tidy(axes)
        axes.xaxis.set_major_formatter(PercentFormatter(1))
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    return figure


def draw_scans(report: Any) -> Figure:
    """Each scan's mean confidence and accuracy, above its drift."""
    rows, panels = report.scans, 1 + bool(report.drifting)
    figure = Figure((11, 0.6 + 2.1 * panels), layout="constrained")
    top, *bottom = figure.subplots(panels, sharex=True, squeeze=False)[:, 0]
    size = float(np.clip(50 / np.sqrt(len(rows)), 1.5, 6))
    colours = list(_colours(report).items())
    for title, colour in dict([colours[0], colours[-1]]).items():
        values = [row.confidence[title] for row in rows]
        top.plot(values, "o", ms=size, mew=0, c=colour, label=f"{title}: mean confidence")
    if report.scores:
        top.plot([row.accuracy for row in rows], "kx", ms=size, mew=size / 5, label="Accuracy")
    if rang := [(at, row.expected_accuracy) for at, row in enumerate(rows) if row.alarm]:
        top.plot(*zip(*rang, strict=True), "o", ms=2 * size, mfc="none", c=_WRONG, label="Alarm")
    top.set_ylim(top.get_ylim()[0] - 0.02, 1.02)
    top.yaxis.set_major_formatter(PercentFormatter(1))
    figure.legend(loc="outside upper center", ncols=4, frameon=False, markerscale=6 / size)
    for axes in bottom:
        axes.plot([row.drift for row in rows], "o", ms=size, mew=0, c=_OURS)
        axes.set(ylabel="Drift")
    for axes in top, *bottom:
        _tidy(axes)
    axes.set(xlabel="Scan, in order")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    return figure


def draw_views(scans: Mapping[str, Any], report: Any) -> Figure:
    """Range images side by side, a column for each title, in the classes of the report."""
    classes, views = len(report.class_names), {}
    for title, (row, (view, *_), *_) in scans.items():
        shown = {name: view.shades.get(f"{name}: confidence") for name in row.confidence}
        shades = {f"{name}: confidence": each for name, each in shown.items() if each is not None}
        means = ", ".join(f"{n} {row.confidence[n]:.0%}" for n in shown if shown[n] is not None)
        heading = f"{title}\nAccuracy {row.accuracy:.0%}\nConfidence: {means}"
        views[heading] = view._replace(shades=shades)
    colours = legend(list(views.values()), classes)
    columns = {title: paint(view, colours, classes) for title, view in views.items()}
    rows = len(next(iter(columns.values())))
    figure = Figure((12, 1.3 + 0.85 * rows), layout="constrained")
    grid = figure.subplots(rows, len(columns), squeeze=False)
    for column, (title, panels) in zip(grid.T, columns.items(), strict=True):
        column[0].set_title(title, fontsize=11)
        for axes, first, (name, image) in zip(column, grid[:, 0], panels.items(), strict=True):
            axes.imshow(image, aspect="auto", interpolation="nearest")
            axes.set(xticks=[], yticks=[])
            first.set_ylabel(name.replace(": ", "\n"), rotation=0, ha="right", va="center")
    shaded = grid[-len(next(iter(views.values())).shades) :]
    figure.colorbar(SHADES, ax=shaded, pad=0.01, aspect=12, format=PercentFormatter(1))
    names = [name.replace("$", r"\$") for name in report.class_names]
    patches = [Patch(color=colour, label=names[c]) for c, colour in colours.items()]
    figure.legend(handles=patches, loc="outside lower center", ncols=8, frameon=False, fontsize=9)
    return figure


def _colours(report: Any) -> dict[str, str]:
    *others, ours = report.scans[0].confidence
    return dict(zip(others, _BASELINES, strict=False)) | {ours: _OURS}


def _rgb(colours: Sequence[str]) -> np.ndarray:
    return (255 * np.array([to_rgb(colour) for colour in colours])).round().astype("u1")


def _tidy(axes: Axes) -> None:
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
