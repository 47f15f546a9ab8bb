"""The demo: an overfitted network, wrapped, beside the usual ways to calibrate it."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from pathlib import Path

import numpy as np

from gmm_nig.lidar.config import Config, Hardware
from gmm_nig.lidar.datasets import Scan, find_scans
from gmm_nig.lidar.evaluation import Result, evaluate
from gmm_nig.lidar.methods import METHODS
from gmm_nig.lidar.pictures import draw_scan
from gmm_nig.lidar.report import write_report
from gmm_nig.lidar.runs import Workspace, describe, thin
from gmm_nig.lidar.segmenter import CHECKPOINT
from gmm_nig.lidar.simulate import write_simulated

__all__ = ["run_demo"]

_STREETS = 72
_MOST_SCANS = 4, 24, 12  # to train on, to fit on and to score


def run_demo(
    data: Path | None, out: Path, steps: int, seed: int, intensity_scale: float | None = None
) -> tuple[str, dict[str, Result], dict[str, Path]]:
    """Return what was done, each method's result, and the files written under out."""
    kind = "Real scans." if data else "Simulated streets, not real scans."
    if data is None:
        data = out / f"simulated-{seed}"
        write_simulated(data, _STREETS, seed)
    scans = find_scans(data, intensity_scale=intensity_scale)
    training, held_out, test = _thirds([scan for scan in scans if scan.label_path])
    # An ordinary network: cross-entropy, and no augmentation to keep it from overfitting.
    base = Config(
        steps,
        "softmax",
        "small",
        test[0].benchmark.name,
        seed,
        crop=64,
        augment=False,
        focal_gamma=0,
    )
    workspace = Workspace(out, training, held_out, Hardware(logger="none"))
    workspace.train([base])

    own = evaluate(workspace.finish(base), training, by_range=False)
    results = {}
    for method in "softmax", "temperature", "temperature-bias", "wrap":
        segmenter = workspace.finish(replace(base, method=method))
        results[METHODS[method].title] = evaluate(segmenter, test, by_range=method == "wrap")

    new = results[METHODS["softmax"].title]
    summary = (
        f"{kind} {workspace.summary} Scored on {describe(test)}.\nThe network is right on "
        f"{own['accuracy']:.0%} of its training points, and {new['accuracy']:.0%} of these."
    )
    files = {"picture": out / "picture.png", "report": out / "report.html"}
    draw_scan(segmenter, test[0]).savefig(files["picture"], dpi=110)
    write_report(files["report"], results, segmenter, test, summary=summary)
    files["model"] = out / f"wrapped-{CHECKPOINT}"
    segmenter.save(files["model"])
    return summary, results, files


def _thirds(scans: list[Scan]) -> list[Sequence[Scan]]:
    """Three parts of a few scans each, from different sequences if there are enough of them."""
    ordered = sorted(scans, key=lambda scan: scan.group)
    groups = [list(group) for _, group in groupby(ordered, lambda scan: scan.group)]
    if len(groups) < 3:
        groups = [[scan] for scan in scans]
    if len(groups) < 3:
        raise ValueError(f"the demo needs at least 3 labelled scans, found {len(scans)}")
    thirds = np.array_split(np.arange(len(groups)), 3)
    parts = [[scan for index in third for scan in groups[index]] for third in thirds]
    return list(map(thin, parts, _MOST_SCANS))
