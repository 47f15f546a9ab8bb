"""Scan and label files, read so that a file of another kind is never taken for the right one."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gmm_nig.lidar.projection import Sensor

__all__ = ["MAX_POINTS", "Benchmark", "Category", "Scan", "read_points"]

MAX_POINTS = 20_000_000


class Category(NamedTuple):
    """A class, its colour in pictures, and its raw ids, the first of which is written back."""

    name: str
    colour: str
    raw_ids: tuple[int, ...]


@dataclass(frozen=True)
class Benchmark:
    """What a dataset fixes: classes (class 0 is ignored), sensor, file format and conventions."""

    name: str
    categories: tuple[Category, ...]
    sensor: Sensor
    columns: int
    intensity_scale: float
    label_dtype: str
    absent_scores_zero: bool
    epochs: int

    @property
    def names(self) -> list[str]:
        return [category.name for category in self.categories]

    def to_classes(self, raw: Tensor) -> Tensor:
        """Map raw ids to classes; an id that the benchmark does not define becomes −1."""
        table = torch.full((1 << 16,), -1)
        for label, category in enumerate(self.categories):
            table[list(category.raw_ids)] = label
        return table[raw]

    def to_raw(self, labels: Tensor) -> Tensor:
        return torch.tensor([category.raw_ids[0] for category in self.categories])[labels]


@dataclass(frozen=True)
class Scan:
    """One scan on disk. Nothing is read until it is asked for.

    Attributes:
        group: Its sequence or scene. Scans of one group are near copies: never split a group.
        key: Its name within the group: the frame number, or nuScenes' sample_data token.
        intensity_scale: The stored intensity that means 1, if not the benchmark's.
    """

    benchmark: Benchmark
    path: Path
    label_path: Path | None
    group: str
    key: str
    intensity_scale: float | None = None

    @property
    def name(self) -> str:
        return f"{self.group}/{self.key}"

    def points(self) -> Tensor:
        """x, y, z and intensity in 0–1, (N, 4)."""
        scale = self.intensity_scale or self.benchmark.intensity_scale
        return read_points(self.path, self.benchmark.columns, scale)

    def check_labels(self) -> Path:
        """The label file, if there is one of the right length. Reads neither file."""
        if self.label_path is None:
            raise ValueError(f"{self.path} has no label file; only prediction works without one")
        count = _count_points(self.path, self.benchmark.columns)
        expected = count * np.dtype(self.benchmark.label_dtype).itemsize
        if (size := self.label_path.stat().st_size) != expected:
            raise ValueError(
                f"{self.label_path} has {size:,} bytes, expected {expected:,} for the {count:,} "
                f"points of {self.path.name}; it is truncated or belongs to another scan"
            )
        return self.label_path

    def raw_labels(self) -> Tensor:
        """The dataset's own class ids, without instance ids, (N,)."""
        raw = np.fromfile(self.check_labels(), self.benchmark.label_dtype)
        return torch.from_numpy(raw.astype(np.int64) & 0xFFFF)

    def labels(self) -> Tensor:
        """Classes, with 0 for ignored points, (N,)."""
        raw = self.raw_labels()
        labels = self.benchmark.to_classes(raw)
        if (labels < 0).any():
            raise ValueError(
                f"{self.label_path} holds ids {raw[labels < 0].unique().tolist()[:8]}, which "
                f"{self.benchmark.name} does not define; labels must be the dataset's raw ids"
            )
        return labels


def read_points(path: Path, columns: int = 4, intensity_scale: float = 1.0) -> Tensor:
    """Read float32 rows of x, y, z, intensity (and ring) as (N, 4), with intensity in 0–1."""
    _count_points(path, columns)
    values = np.fromfile(path, "<f4")
    if columns == 4 and _has_rings(values):
        raise ValueError(
            f"{path} has 5 floats a point, as a nuScenes sweep does, but 4 were expected; "
            "use it with the nuscenes dataset or a model trained on it"
        )
    if columns == 5 and not _has_rings(values, varied=False):
        raise ValueError(
            f"{path} has no ring number in its fifth column, so it is not a nuScenes sweep; "
            "a scan with 4 floats a point needs the semantickitti dataset or a model trained on it"
        )
    points = values.reshape(-1, columns)[:, :4].copy()
    _check_intensity(path, points[:, 3], intensity_scale)
    points[:, 3] /= intensity_scale
    return torch.from_numpy(points)


def _count_points(path: Path, columns: int) -> int:
    size = Path(path).stat().st_size
    count, extra = divmod(size, 4 * columns)
    if count > MAX_POINTS:
        raise ValueError(f"{path} has {count:,} points, above the limit of {MAX_POINTS:,} a scan")
    if extra or not count:
        raise ValueError(
            f"{path} has {size:,} bytes, expected a positive multiple of {4 * columns} "
            f"({columns} floats a point); it is truncated or in another format"
        )
    return count


def _has_rings(values: np.ndarray, varied: bool = True) -> bool:
    """Whether every fifth value is a beam's number, and with `varied`, not always zero."""
    if len(values) % 5:
        return False
    ring = values[4::5]
    ring = ring[np.isfinite(ring)]
    whole = ((ring == ring.round()) & (ring >= 0) & (ring < 256)).all()
    return bool(whole and (ring.any() or not varied))


def _check_intensity(path: Path, intensity: np.ndarray, scale: float) -> None:
    if not scale > 0:
        raise ValueError(f"expected a positive intensity scale, got {scale}")
    finite = intensity[np.isfinite(intensity)]
    low, high = finite.min(initial=0), finite.max(initial=0)
    already_scaled = scale > 2 and high <= 1 and (finite != finite.round()).any()
    if low < 0 or high > scale * 1.001 or already_scaled:
        raise ValueError(
            f"{path} has intensity from {low:g} to {high:g}, expected 0 to {scale:g}; "
            "state the sensor's full scale with --intensity-scale (such as 1 or 255)"
        )
