"""The report's figures."""

from collections.abc import Mapping

import numpy as np
from matplotlib import colormaps
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize, to_rgba, to_rgba_array
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from gmm_nig.lidar.datasets import Scan
from gmm_nig.lidar.evaluation import Result
from gmm_nig.lidar.projection import project
from gmm_nig.lidar.segmenter import Segmenter

__all__ = ["draw_curves", "draw_scan"]

_RIGHT, _WRONG, _UNSCORED = (to_rgba(colour) for colour in ("#c9ced4", "#d7191c", "#f1f1f1"))
_AHEAD = 30.0  # metres shown from above, on each side of the sensor


def draw_curves(results: Mapping[str, Result]) -> Figure:
    """Each method's reliability diagram and risk–coverage curve."""
    figure = Figure((11, 4.2), layout="constrained")
    diagram, risk = figure.subplots(1, 2)
    diagram.axline((1, 1), slope=1, color="0.6", linestyle=":", label="perfect calibration")
    for title, result in results.items():
        bins, curve = result["diagram"], result["risk"]
        diagram.plot(bins["confidence"], bins["accuracy"], "o-", markersize=4, label=title)
        risk.plot(curve["coverage"], curve["risk"])
    diagram.set(title="Reliability, in bins of equal mass", xlabel="confidence", ylabel="accuracy")
    risk.set(
        title="Risk and coverage", xlabel="share kept, by lowest entropy", ylabel="error rate"
    )
    diagram.legend(frameon=False)
    for axes in diagram, risk:
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    return figure


def draw_scan(segmenter: Segmenter, scan: Scan, refine: bool = False) -> Figure:
    """Truth, prediction, errors and entropy, as range images and from above."""
    points, truth = scan.points(), scan.labels().numpy()
    prediction = segmenter.predict(points, refine)
    labels, entropy = prediction.labels.cpu().numpy(), prediction.entropy.cpu().numpy()
    categories = scan.benchmark.categories
    palette = to_rgba_array([category.colour for category in categories])
    shades = ScalarMappable(
        Normalize(0, np.log(len(categories) - 1) * 2 / 3), colormaps["magma_r"]
    )
    verdict = np.where(truth == 0, 0, 1 + (labels != truth))
    layers = {
        "Truth": palette[truth],
        "Prediction": palette[labels],
        "Errors": np.array([_UNSCORED, _RIGHT, _WRONG])[verdict],
        "Entropy": shades.to_rgba(entropy),
    }

    view = project(points, segmenter.config.sensor)
    winner, (x, y, z, _) = view.winner.numpy(), points.numpy().T
    upwards = np.flatnonzero(view.valid)[z[view.valid.numpy()].argsort()]
    figure = Figure((11, 7.4), layout="constrained")
    grid = figure.add_gridspec(2, height_ratios=(4, 3.4))
    strips, plans = figure.add_subfigure(grid[0]), figure.add_subfigure(grid[1])
    rows = zip(layers.items(), strips.subplots(4), plans.subplots(1, 4), strict=True)
    for (title, colours), strip, plan in rows:
        image = np.where(winner[..., None] >= 0, colours[winner], 1.0)
        strip.imshow(image, aspect="auto", interpolation="nearest")
        strip.set(ylabel=title, xticks=[], yticks=[])
        plan.imshow(_from_above(x[upwards], y[upwards], colours[upwards]), interpolation="nearest")
        plan.set(xlabel=title, xticks=[], yticks=[])
    plans.colorbar(shades, ax=plan, label="nats", extend="max", shrink=0.8)
    shown = [categories[label] for label in np.union1d(truth, labels)]
    patches = [
        Patch(color=category.colour, label=category.name.replace("$", r"\$")) for category in shown
    ]
    plans.legend(handles=patches, loc="outside lower center", ncols=8, frameon=False, fontsize=9)
    return figure


def _from_above(x: np.ndarray, y: np.ndarray, colours: np.ndarray, size: int = 240) -> np.ndarray:
    """A picture with the sensor in the middle, facing up; later points cover earlier ones."""
    cells = np.floor((1 - np.stack([x, y]) / _AHEAD) * size / 2).astype(int)
    inside = ((cells >= 0) & (cells < size)).all(0)
    image = np.ones((size, size, 4))
    image[tuple(cells[:, inside])] = colours[inside]
    return image
