"""SqueezeSeg's features for real scans, computed once and replayed to any number of heads."""

import argparse
import sys
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

import gmm_nig
from gmm_nig.lidar.datasets import FALLING_SNOW
from gmm_nig.lidar.projection import Sensor, project
from gmm_nig.lidar.shifts import SHIFTS, stray_returns

sys.path.append(str(Path(__file__).parents[1] / "examples"))
from squeezeseg import load_squeezeseg

CACHE = Path("runs/features")
PIXELS = 16_000
# Stray returns take snow's raw id: it is no class, and tells them from empty pixels.
_SHIFTS = SHIFTS | {"stray returns": partial(stray_returns, label=FALLING_SNOW)}


class Pixels(NamedTuple):
    """A uniform sample of one range image, empty pixels included."""

    features: torch.Tensor
    logits: torch.Tensor
    labels: torch.Tensor
    raw_labels: torch.Tensor

    def choose(self, count, mask=None, seed=0):
        """The places of up to `count` random pixels of a mask, by default of the labelled ones."""
        index = (self.labels > 0 if mask is None else mask).nonzero()[:, 0]
        order = torch.randperm(len(index), generator=torch.Generator().manual_seed(seed))
        return index[order[:count]]

    def draw(self, *args, **kwargs):
        """The pixels that `choose` picks."""
        index = self.choose(*args, **kwargs)
        return Pixels(*(column[index] for column in self))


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


def join(samples):
    return Pixels(*map(torch.cat, zip(*samples, strict=True)))


def wrapped(samples, **options):
    """A handle that is fitted on cached scans, and takes each call as one scan."""
    uq = gmm_nig.wrap(Replay(), ignore_index=0, **{"scan_doubt": True, **options})
    uq.fit(samples, step=replay, progress=False)
    return uq


def arguments(description):
    """The parser of a benchmark's command line."""
    parser = argparse.ArgumentParser(description=description.splitlines()[0])
    parser.add_argument("data", type=Path, help="holds semantickitti/, wads/ and nuscenes/")
    parser.add_argument("checkpoint", type=Path, help="lidar-bonnetal's SqueezeSeg weights")
    return parser


def print_table(title, rows):
    """Print {row: {column: number or text}} as Markdown."""
    columns = list(next(iter(rows.values())))
    print(f"\n{title}\n\n| | {' | '.join(map(str, columns))} |\n|---|{'---:|' * len(columns)}")
    for name, row in rows.items():
        cells = (cell if isinstance(cell, str) else f"{cell:.1f}" for cell in row.values())
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


def pixels(checkpoint, scan, shift=None, strength=0.0, whole=False):
    """A scan's cached sample, or its `whole` image row by row, clean or under a shift."""
    name = f"{Path(checkpoint).name}-{scan.benchmark.name}-{scan.group}-{scan.key}"
    path = CACHE / f"{name}-{shift}-{strength}{'-whole' * whole}.pt"
    if not path.exists():
        rng = np.random.default_rng(list(name.encode()))
        points, raw = scan.points(), scan.raw_labels()
        if shift:
            shifted = _SHIFTS[shift](points.numpy(), raw.numpy(), strength, rng)
            points, raw = map(torch.from_numpy, shifted)
        view = project(points, Sensor(width=2048))
        seen = gmm_nig.wrap(load_squeezeseg(checkpoint)).observe(view.image[None])
        raw = view.to_pixels(raw).flatten()
        index = np.arange(len(raw)) if whole else rng.permutation(len(raw))[:PIXELS]
        columns = [t[0].flatten(1).T[index] for t in (seen.features, seen.host_logits)]
        CACHE.mkdir(parents=True, exist_ok=True)
        torch.save([*columns, scan.benchmark.to_classes(raw[index]), raw[index]], path)
    return Pixels(*torch.load(path, weights_only=True))
