"""SemanticKITTI, WADS and nuScenes as range images, all on SemanticKITTI's grid and classes."""

from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from gmm_nig.lidar.datasets import FALLING_SNOW, NUSCENES, SEMANTICKITTI, Scan, find_scans
from gmm_nig.lidar.projection import Sensor, project
from gmm_nig.lidar.shifts import SHIFTS, stray_returns

from .frame import Frame

NAMES = SEMANTICKITTI.names
SENSOR = Sensor(width=2048)

# Stray returns take snow's raw id: it is no class, and tells them from empty pixels.
_SHIFTS = SHIFTS | {"stray returns": partial(stray_returns, label=FALLING_SNOW)}
_RENAMED = {"driveable_surface": "road", "pedestrian": "person"}


def kitti(data: Path | str, shift: str | None = None, strength: float = 0) -> list[Frame]:
    """The labelled scans in order of sequence, with one of `SHIFTS` applied to their points."""
    root = Path(data, "semantickitti")
    scans = [scan for split in ("train", "val") for scan in find_scans(root, split)]
    return [_frame(scan, shift, strength) for scan in sorted(scans, key=lambda scan: scan.name)]


def wads(data: Path | str) -> list[Frame]:
    """Scans in falling snow, from another sensor."""
    return [_frame(scan) for scan in find_scans(Path(data, "wads"), intensity_scale=255)]


def nuscenes(data: Path | str) -> list[Frame]:
    """Key frames, in which a class without exactly one counterpart is ignored.

    The raw ids stay nuScenes' own.
    """
    names = [_RENAMED.get(name, name) for name in NUSCENES.names]
    shared = torch.tensor([NAMES.index(name) if name in NAMES else 0 for name in names])
    frames = map(_frame, find_scans(Path(data, "nuscenes")))
    return [frame._replace(labels=shared[frame.labels]) for frame in frames]


def mask(image: Tensor) -> Tensor:
    """The filled pixels of normalised range images: (B, 5, H, W) → (B, H, W)."""
    return (image != 0).any(1)


def readings(image: Tensor) -> Tensor:
    """Range, x, y and z in metres, and intensity; zero where empty, (B, 5, H, W)."""
    mean, std = image.new_tensor([SENSOR.mean, SENSOR.std])[..., None, None]
    return (image * std + mean) * mask(image).unsqueeze(1)


def coords(image: Tensor) -> Tensor:
    """x, y and z in metres, zero where empty: (B, 5, H, W) → (B, 3, H, W)."""
    return readings(image)[:, 1:4]


def _frame(scan: Scan, shift: str | None = None, strength: float = 0) -> Frame:
    points, raw = scan.points(), scan.raw_labels()
    if shift:
        rng = np.random.default_rng(list(scan.name.encode()))
        shifted = _SHIFTS[shift](points.numpy(), raw.numpy(), strength, rng)
        points, raw = map(torch.from_numpy, shifted)
    view = project(points, SENSOR)
    labels = view.to_pixels(scan.benchmark.to_classes(raw))
    return Frame(view.image, labels, scan.group, view.to_pixels(raw))
