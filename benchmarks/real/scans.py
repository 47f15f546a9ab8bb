"""SemanticKITTI, WADS and nuScenes as range images, all on SemanticKITTI's grid and classes."""

from collections.abc import Callable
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

Cloud = tuple[np.ndarray, np.ndarray]

_RENAMED = {"driveable_surface": "road", "pedestrian": "person"}


def raised_mount(
    points: np.ndarray, labels: np.ndarray, strength: float, rng: np.random.Generator
) -> Cloud:
    """Raise the sensor by 1 m × strength."""
    return _remount(points, labels, points[:, :3] - [0, 0, strength])


def tilted_mount(
    points: np.ndarray, labels: np.ndarray, strength: float, rng: np.random.Generator
) -> Cloud:
    """Pitch the sensor's front down by 6° × strength."""
    angle = np.deg2rad(6 * strength)
    cos, sin = np.cos(angle), np.sin(angle)
    return _remount(points, labels, points[:, :3] @ [[cos, 0, sin], [0, 1, 0], [-sin, 0, cos]])


def fog(
    points: np.ndarray,
    labels: np.ndarray,
    strength: float,
    rng: np.random.Generator,
    label: int = 0,
) -> Cloud:
    """Dim each echo by t = exp(−2 × 0.03 / m × strength × range): at worst, 100 m of visibility.

    20% × (1 − t) of the rays end within 10 m, in a weak echo that gets the given label.
    The others are lost with probability 1 − 4t.
    """
    distance = np.linalg.norm(points[:, :3], axis=1).clip(1e-6)
    passed = np.exp(-0.06 * strength * distance)
    early = rng.random(len(points)) < 0.2 * (1 - passed)
    keep = early | (rng.random(len(points)) < 4 * passed)
    points, labels = points.copy(), labels.copy()
    points[:, 3] *= passed
    share = np.minimum(10 / distance[early], 1) * rng.uniform(0.2, 0.9, early.sum())
    points[early, :3] *= share[:, None]
    points[early, 3] = rng.uniform(0, 0.1, early.sum())
    labels[early] = label
    return points[keep], labels[keep]


UNSEEN_SHIFTS: dict[str, Callable[[np.ndarray, np.ndarray, float, np.random.Generator], Cloud]] = {
    "raised mount": raised_mount,
    "tilted mount": tilted_mount,
    "fog": fog,
}

# Early returns take snow's raw id: it is no class, and tells them from empty pixels.
_SHIFTS = {
    **SHIFTS,
    **UNSEEN_SHIFTS,
    "stray returns": partial(stray_returns, label=FALLING_SNOW),
    "fog": partial(fog, label=FALLING_SNOW),
}


def kitti(data: Path | str, shift: str | None = None, strength: float = 0) -> list[Frame]:
    """The labelled scans in order of sequence, with one of `SHIFTS` or `UNSEEN_SHIFTS` applied."""
    return [_frame(scan, shift, strength) for scan in find(data, "semantickitti")]


def wads(data: Path | str) -> list[Frame]:
    """Scans in falling snow, from another sensor."""
    return [_frame(scan) for scan in find(data, "wads")]


def nuscenes(data: Path | str) -> list[Frame]:
    """Key frames, in which a class without exactly one counterpart is ignored.

    The raw ids stay nuScenes' own.
    """
    return [_frame(scan) for scan in find(data, "nuscenes")]


def find(data: Path | str, name: str) -> list[Scan]:
    """The scans of "semantickitti", "drives", "wads" or "nuscenes"."""
    root = Path(data, name)
    if name in ("wads", "nuscenes"):
        return find_scans(root, intensity_scale=255 if name == "wads" else None)
    scans = [scan for split in ("train", "val") for scan in find_scans(root, split)]
    return sorted(scans, key=lambda scan: scan.name)


def read(
    scan: Scan, shift: str | None = None, strength: float = 0
) -> tuple[Tensor, Tensor, Tensor]:
    """Points (N, 4), their classes among SemanticKITTI's, and their raw ids."""
    points, raw = scan.points(), scan.raw_labels()
    if shift:
        rng = np.random.default_rng(list(scan.name.encode()))
        shifted = _SHIFTS[shift](points.numpy(), raw.numpy(), strength, rng)
        points, raw = map(torch.from_numpy, shifted)
    classes = scan.benchmark.to_classes(raw)
    if scan.benchmark.name == NUSCENES.name:
        names = [_RENAMED.get(name, name) for name in NUSCENES.names]
        classes = torch.tensor([NAMES.index(n) if n in NAMES else 0 for n in names])[classes]
    return points, classes, raw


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
    points, classes, raw = read(scan, shift, strength)
    view = project(points, SENSOR)
    return Frame(view.image, view.to_pixels(classes), scan.group, view.to_pixels(raw))


def _remount(points: np.ndarray, labels: np.ndarray, xyz: np.ndarray) -> Cloud:
    """Move the points to xyz, and drop those that leave the field of view. No ray is cast anew."""
    moved = points.copy()
    moved[:, :3] = xyz
    old, new = (np.rad2deg(np.arctan2(p[:, 2], np.hypot(*p.T[:2]))) for p in (points, moved))
    keep = (new >= np.minimum(old, SENSOR.fov_down)) & (new <= np.maximum(old, SENSOR.fov_up))
    return moved[keep], labels[keep]
