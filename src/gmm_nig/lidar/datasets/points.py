"""A scan's points, from a file of any format, in the frame and units that the models take."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from gmm_nig.lidar.datasets.formats import READERS, count_raw, identify, raw
from gmm_nig.lidar.datasets.text import INTENSITY

__all__ = ["DIM", "count_points", "read_points"]

DIM = 0.1  # of the full scale; the brightest point of a street is far above it
_FARTHEST_MEDIAN = 200.0  # metres; the median range of a street scan is 4 to 25


def read_points(
    path: Path | str,
    columns: int = 4,
    intensity_scale: float | None = None,
    *,
    float_scale: float = 1.0,
) -> Tensor:
    """Read a .bin, PCD, PLY, LAS, LAZ, NPY or text scan as x, y, z and intensity in 0–1, (N, 4).

    Arguments:
        columns: The floats a point of a bare .bin: 4, or 5 with nuScenes' ring.
        intensity_scale: The stored intensity that means 1. By default 255 for a field of 8 bits,
            65535 for one of 16, and otherwise ``float_scale``.
    """
    if intensity_scale is not None and not 0 < intensity_scale < np.inf:
        raise ValueError(f"expected a positive intensity scale, got {intensity_scale}")
    with _naming(path := Path(path)):
        kind = identify(path)
        stored = raw(path, columns) if kind == "raw" else READERS[kind](path)
        fields = {name.lower(): column for name, column in stored.items()}
        fourth = next((name for name in INTENSITY if name in fields), "intensity")
        if missing := [name for name in ("x", "y", "z", fourth) if name not in fields]:
            raise ValueError(
                f"has the fields {', '.join(stored)}, and lacks {', '.join(missing)}; "
                "export it with x, y, z and intensity"
            )
        points = np.stack([fields[name] for name in ("x", "y", "z", fourth)], 1).astype("f4")
        if not len(points):
            raise ValueError("has no points")
        _check_frame(points[:, :3])
        points[:, 3] /= _full_scale(np.asarray(fields[fourth]), intensity_scale, float_scale)
    return torch.from_numpy(points)


def count_points(path: Path, columns: int) -> int:
    """The number of points, which for a bare .bin follows from its size."""
    with _naming(path):
        kind = identify(path)
        if kind == "raw":
            return count_raw(path, columns)
        return len(next(iter(READERS[kind](path).values())))


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{path} {error}") from error.__cause__


def _check_frame(xyz: np.ndarray) -> None:
    distance = np.linalg.norm(xyz[:: len(xyz) // 2000 + 1].astype(float), axis=1)
    distance = distance[np.isfinite(distance) & (distance > 0)]
    if len(distance) and (median := np.median(distance)) > _FARTHEST_MEDIAN:
        raise ValueError(
            f"has points at a median distance of {median:,.0f} from the origin, expected one "
            "sweep in metres around its sensor; it is in map coordinates or another unit, so "
            "subtract the sensor's position, or convert it to metres"
        )


def _full_scale(intensity: np.ndarray, stated: float | None, float_scale: float) -> float:
    by_type = stated is None and intensity.dtype.kind == "u" and intensity.itemsize <= 2
    scale = stated or (np.iinfo(intensity.dtype).max if by_type else float_scale)
    finite = intensity[np.isfinite(intensity)]
    low, high = finite.min(initial=0), finite.max(initial=0)
    already_scaled = scale > 2 and high <= 1 and (finite != finite.round()).any()
    fewer_bits = by_type and high < DIM * scale  # as when 0–255 is stored in 16 bits
    if low < 0:
        raise ValueError(
            f"has intensity from {low:g} to {high:g}, expected 0 to {scale:g}; check that the "
            "columns are x, y, z and intensity, and shift a signed intensity to start at 0"
        )
    if high > scale * 1.001 or already_scaled or fewer_bits:
        raise ValueError(
            f"has intensity from {low:g} to {high:g}, expected 0 to {scale:g}; "
            "state the sensor's full scale with --intensity-scale (such as 1 or 255)"
        )
    return scale
