"""Scans as (range image, labels) pairs, plain or augmented. Labels count from 0; −1 is ignored."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from gmm_nig.lidar.datasets import Scan
from gmm_nig.lidar.projection import Sensor, project

__all__ = ["IGNORE", "AugmentedImages", "Images"]

IGNORE = -1
_MAX_CACHED = 40  # scans; a dataset this small is read once


class Images(Dataset):
    """Each scan whole, as the network sees it in use."""

    def __init__(self, scans: Sequence[Scan], sensor: Sensor) -> None:
        self.scans, self.sensor = scans, sensor

    def __len__(self) -> int:
        return len(self.scans)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        scan = self.scans[index]
        view = project(scan.points(), self.sensor)
        return view.image, view.to_pixels(scan.labels()) - 1


class AugmentedImages(Dataset):
    """A stream of shuffled epochs of flipped, turned, moved, scaled, thinned and cropped scans.

    Sample i depends on the seed and i alone, so a resumed run sees what an unbroken one would.
    """

    def __init__(
        self, scans: Sequence[Scan], sensor: Sensor, crop: int, seed: int, augment: bool = True
    ) -> None:
        self.scans, self.sensor, self.crop, self.seed = scans, sensor, crop, seed
        self.augment = augment
        self._cached = [_load(scan) for scan in scans] if len(scans) <= _MAX_CACHED else []

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        epoch, position = divmod(index, len(self.scans))
        order = np.random.default_rng([self.seed, 0, epoch]).permutation(len(self.scans))
        rng = np.random.default_rng([self.seed, 1, index])
        chosen = order[position]
        points, labels = self._cached[chosen] if self._cached else _load(self.scans[chosen])
        dropped = 0.0
        if self.augment:
            linear, shift = _random_motion(rng)
            points, dropped = torch.addmm(shift, linear, points), rng.uniform(0, 0.1)

        # Cutting the sector out first spares projecting the points that the crop would lose.
        width, start = self.sensor.width, int(rng.integers(self.sensor.width))
        offset = self.sensor.columns(points[0], points[1]) - start
        inside = np.flatnonzero(offset.where(offset >= 0, offset + width) < self.crop)
        kept = torch.from_numpy(inside[rng.random(len(inside)) >= dropped])
        view = project(points[:, kept].T, self.sensor)
        columns = (start + torch.arange(self.crop)) % width
        return view.image[..., columns], view.to_pixels(labels[kept])[:, columns] - 1


def _load(scan: Scan) -> tuple[Tensor, Tensor]:
    """Points as (4, N) and labels, without zero-range points, which a shift would revive."""
    points = scan.points()
    real = points[:, :3].any(1)
    return points[real].T.contiguous(), scan.labels()[real]


def _random_motion(rng: np.random.Generator) -> tuple[Tensor, Tensor]:
    """An affine map of (x, y, z, intensity): a mirror, a turn about z, a scale and a shift."""
    angle, scale = rng.uniform(-math.pi, math.pi), rng.uniform(0.95, 1.05)
    cos, sin, mirror = scale * math.cos(angle), scale * math.sin(angle), rng.choice([-1, 1])
    linear = torch.diag(torch.tensor([1, 1, scale, 1]))
    linear[:2, :2] = torch.tensor([[cos, -sin * mirror], [sin, cos * mirror]])
    shift = rng.normal(size=4) * [0.1, 0.1, 0.02, 0]
    return linear, torch.tensor(shift, dtype=torch.float32).unsqueeze(1)
