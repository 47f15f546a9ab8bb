"""The demo: an ordinary network, wrapped, beside its softmax on clean and on shifted scans."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gmm_nig import Report
from gmm_nig.lidar.config import Config, Hardware
from gmm_nig.lidar.datasets import Scan
from gmm_nig.lidar.evaluation import assess
from gmm_nig.lidar.projection import Sensor
from gmm_nig.lidar.runs import Workspace, describe, thin
from gmm_nig.lidar.segmenter import CHECKPOINT
from gmm_nig.lidar.shifts import SHIFTS
from gmm_nig.lidar.simulate import write_simulated
from gmm_nig.support.files import replacing

__all__ = ["recipe", "run_demo", "simulate"]

_STREETS = 48
_MOST_SCANS = 16, 16, 8  # to train on, to fit on and to score
_STRENGTH = 0.5


@dataclass(frozen=True)
class _Shifted(Scan):
    """A scan with every one of the simulated faults."""

    def points(self) -> Tensor:
        return self._cloud()[0]

    def labels(self) -> Tensor:
        return self._cloud()[1]

    def _cloud(self) -> list[Tensor]:
        cloud = super().points().numpy(), super().labels().numpy()
        rng = np.random.default_rng(list(self.name.encode(errors="replace")))
        for shift in SHIFTS.values():
            cloud = shift(*cloud, _STRENGTH, rng)
        return [torch.from_numpy(array) for array in cloud]


def simulate(out: Path, seed: int, columns: int) -> Path:
    """Write the streets under out, and return their folder."""
    Sensor(width=columns)  # which refuses an impossible width
    write_simulated(folder := out / f"streets-{seed}", _STREETS, seed, columns)
    return folder


def recipe(steps: int, dataset: str, seed: int, width: int, **settings: Any) -> Config:
    """A small network, trained with cross-entropy and Lovász, then wrapped."""
    settings |= {"width": width, "crop": min(64, width), "augment": False, "focal_gamma": 0}
    return Config(steps, "wrap", "small", dataset, seed, **settings)


def run_demo(
    scans: Sequence[Scan], config: Config, out: Path
) -> tuple[str, dict[str, Report], dict[str, Path]]:
    """Return what was done, the clean and the shifted report, and the files written under out."""
    from gmm_nig.report.pictures import draw_views  # other commands need not wait for matplotlib

    training, held_out, test = _thirds([scan for scan in scans if scan.label_path])
    workspace = Workspace(out, training, held_out, Hardware(logger="none"))
    workspace.train([config])
    segmenter = workspace.finish(config)
    summary = f"{workspace.summary} Scored on {describe(test)}."

    cases = {"Clean scans": test, "Shifted scans": [_Shifted(**vars(scan)) for scan in test]}
    reports = {title: assess(segmenter, part)[0] for title, part in cases.items()}
    clean, shifted = reports.values()
    shifted.notes.append(f"The same scans with simulated faults: {', '.join(SHIFTS)}.")
    names = {"picture": "picture.png", "report": "report.html", "model": f"wrapped-{CHECKPOINT}"}
    names["shifted_report"] = "report-shifted.html"
    files = {name: out / file for name, file in names.items()}
    clean.save(files["report"])
    shifted.save(files["shifted_report"])
    segmenter.save(files["model"])
    first = [assess(segmenter, part[:1], by_range=False)[0].worst[0] for part in cases.values()]
    shown = dict(zip(("A clean scan", "With simulated faults"), first, strict=True))
    with replacing(files["picture"]) as file:
        draw_views(shown, clean).savefig(file, format="png", dpi=110)
    return summary, reports, files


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
