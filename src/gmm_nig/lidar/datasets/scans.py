"""A dataset's conventions, and one scan with its labels."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gmm_nig.lidar.io import Cloud, read_cloud, read_points
from gmm_nig.lidar.io.reading import count_points
from gmm_nig.lidar.projection import Sensor

__all__ = ["Benchmark", "Category", "Scan", "home_of"]


class Category(NamedTuple):
    """A class, its colour in pictures, and its raw ids, the first of which is written back."""

    name: str
    colour: str
    raw_ids: tuple[int, ...]


@dataclass(frozen=True)
class Benchmark:
    """What a dataset fixes: classes (class 0 is ignored), sensor, file format and conventions.

    Attributes:
        splits: Pairs of a sequence and its split.
    """

    name: str
    categories: tuple[Category, ...]
    sensor: Sensor
    columns: int
    intensity_scale: float
    label_dtype: str
    absent_scores_zero: bool
    epochs: int
    splits: tuple[tuple[str, str], ...] = ()

    def with_classes(self, classes: dict[str, Any] | None) -> "Benchmark":
        """The same files and sensor, with what ``read_classes`` returned."""
        if classes is None:
            return self
        rows = classes["categories"]
        return replace(
            self,
            categories=tuple(Category(name, colour, tuple(ids)) for name, colour, ids in rows),
            splits=tuple(classes["splits"].items()) or self.splits,
        )

    def with_ids(self, classes: dict[str, Any]) -> "Benchmark":
        """The same classes, under the raw ids that another dataset gives to their names."""
        other = self.with_classes(classes)
        if unknown := set(other.names[1:]) - set(self.names[1:]):
            raise ValueError(
                f"expected classes among the model's {', '.join(self.names[1:])}, got "
                f"{', '.join(sorted(unknown))}; rename them, or set them in learning_ignore"
            )
        ids = {c.name: c.raw_ids for c in other.categories[1:]}
        kept = (c._replace(raw_ids=ids.get(c.name, ())) for c in self.categories[1:])
        return replace(other, categories=(other.categories[0], *kept))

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
        return torch.tensor([(*category.raw_ids, 0)[0] for category in self.categories])[labels]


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

    def cloud(self) -> Cloud:
        """The file as it is stored, with all its fields."""
        return read_cloud(self.path, self.benchmark.columns)

    def points(self) -> Tensor:
        """x, y, z and intensity in 0–1, (N, 4)."""
        columns, usual = self.benchmark.columns, self.benchmark.intensity_scale
        return read_points(self.path, columns, self.intensity_scale, float_scale=usual)

    def check_labels(self) -> Path:
        """The label file, if there is one of the right length."""
        if self.label_path is None:
            raise ValueError(f"{self.path} has no label file; only prediction works without one")
        count = count_points(self.path, self.benchmark.columns)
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
                "no class has; labels must be the dataset's raw ids, or those of --classes"
            )
        return labels


def home_of(scan: Path) -> Path:
    """The folder of a scan's sequence, which also holds the folder of its labels."""
    return scan.parents[1] if scan.parent.name in ("velodyne", "sweeps") else scan.parent
