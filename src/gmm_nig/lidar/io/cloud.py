"""A point cloud in memory."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

__all__ = ["INTENSITY", "RGB", "Cloud", "Columns", "find_axes", "from_columns", "scalar_columns"]

Columns = dict[str, np.ndarray]

RGB = ("red", "green", "blue")
# In order of preference. Our LAS files keep an intensity of another type under the first.
INTENSITY = (
    "source_intensity", "intensity", "scalar_intensity", "intensities", "remission",
    "reflectance", "reflectivity", "i",
)  # fmt: skip
_AXES = ("x", "y", "z"), ("easting", "northing", "elevation"), ("easting", "northing", "height")


@dataclass(frozen=True, eq=False)
class Cloud:
    """Points and their fields as NumPy arrays, in the file's order, frame and units.

    Attributes:
        coords: x, y and z in float64, (N, 3).
        fields: Every other value of a point, by name and in its stored type, each (N,) or (N, K).
        path: The file that the cloud was read from.
        las_header: A LAS file's ``laspy.LasHeader``, which holds its coordinate system.
    """

    coords: np.ndarray
    fields: dict[str, np.ndarray] = field(default_factory=dict)
    path: Path | None = None
    las_header: Any = None

    def __len__(self) -> int:
        return len(self.coords)

    def __repr__(self) -> str:
        return f"Cloud({len(self):,} points, fields: {', '.join(self.fields) or 'none'})"

    @property
    def intensity(self) -> np.ndarray | None:
        """The stored intensity under any of its usual names, (N,), or None if there is none."""
        fields = {name.lower(): values for name, values in self.fields.items()}
        return next((fields[name] for name in INTENSITY if name in fields), None)


def find_axes(names: Iterable[str]) -> list[str]:
    """The three names that are coordinates, in any letter case; empty if one is missing."""
    spelt = {name.lower(): name for name in names}
    return next(([spelt[a] for a in axes] for axes in _AXES if set(axes) <= set(spelt)), [])


def from_columns(columns: Columns, count: int | None = None) -> Cloud:
    """Split named columns into coordinates and fields. `count` is what a header declared."""
    if not (axes := find_axes(columns)):
        raise ValueError(f"has the fields {', '.join(columns)}; expected x, y and z among them")
    if count is not None and count != (found := len(columns[axes[0]])):
        raise ValueError(
            f"holds {found:,} points where its header says {count:,}; it is truncated or was "
            "edited, so copy or export it again"
        )
    coords = np.stack([columns[axis] for axis in axes], 1, dtype=np.float64)
    # Copies in the machine's byte order, because torch takes no view of a file's records.
    fields = {
        name: np.array(values, values.dtype.newbyteorder("="), order="C")
        for name, values in columns.items()
        if name not in axes
    }
    return Cloud(coords, fields)


def scalar_columns(fields: Columns, whole: Collection[str] = ()) -> Columns:
    """The fields as columns, (N,): "normal", (N, 3), becomes "normal_0" to "normal_2"."""
    columns = {}
    for name, values in fields.items():
        if values.ndim == 1 or name in whole:
            columns[name] = values
        else:
            for index in np.ndindex(values.shape[1:]):
                columns["_".join([name, *map(str, index)])] = values[(..., *index)]
    return columns
