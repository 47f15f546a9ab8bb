"""SqueezeSeg's features for real scans, computed once and replayed to any number of heads."""

import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

import gmm_nig
from gmm_nig.lidar.projection import Sensor, project
from gmm_nig.lidar.shifts import SHIFTS

sys.path.append(str(Path(__file__).parents[1] / "examples"))
from squeezeseg import load_squeezeseg

CACHE = Path("runs/features")
PIXELS = 16_000


class Pixels(NamedTuple):
    """A uniform sample of one range image, empty pixels included."""

    features: torch.Tensor
    logits: torch.Tensor
    labels: torch.Tensor
    raw_labels: torch.Tensor


class Replay(torch.nn.Linear):
    """Stands in for the model: `Replay()(features, logits)` is its classifier's forward pass."""

    def __init__(self):
        super().__init__(64, 20)

    def forward(self, features, logits):
        return logits


def replay(model, pixels):
    """The `step` that feeds cached pixels to `fit`."""
    model(pixels.features, pixels.logits)
    return pixels.labels


def pixels(checkpoint, scan, shift=None, strength=0.0):
    """The cached sample of a scan, clean or under one of the simulated shifts."""
    name = f"{Path(checkpoint).name}-{scan.benchmark.name}-{scan.group}-{scan.key}"
    path = CACHE / f"{name}-{shift}-{strength}.pt"
    if not path.exists():
        rng = np.random.default_rng(list(name.encode()))
        points, raw = scan.points(), scan.raw_labels()
        if shift:
            shifted = SHIFTS[shift](points.numpy(), raw.numpy(), strength, rng)
            points, raw = map(torch.from_numpy, shifted)
        view = project(points, Sensor(width=2048))
        seen = gmm_nig.wrap(load_squeezeseg(checkpoint)).observe(view.image[None])
        raw = view.to_pixels(raw).flatten()
        index = rng.permutation(len(raw))[:PIXELS]
        columns = [t[0].flatten(1).T[index] for t in (seen.features, seen.host_logits)]
        CACHE.mkdir(parents=True, exist_ok=True)
        torch.save([*columns, scan.benchmark.to_classes(raw[index]), raw[index]], path)
    return Pixels(*torch.load(path, weights_only=True))
