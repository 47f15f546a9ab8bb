"""Arrays whose columns may have no names: NPY files, and bare floats in .bin files."""

from pathlib import Path

import numpy as np

from gmm_nig.lidar.io.cloud import Cloud, Columns, from_columns
from gmm_nig.lidar.io.errors import check_count, parsing

__all__ = ["count_bin", "name_columns", "read_bin", "read_npy"]

_FIRST = ("x", "y", "z", "intensity")
_NARROW = 16  # an axis of fields is shorter than this, and an axis of points longer


def read_npy(path: Path, limit: int | None) -> Cloud:
    with parsing("NPY"):
        array = np.load(path, mmap_mode="r", allow_pickle=False)
    if array.dtype.names:
        check_count(array.size, limit)
        return from_columns({name: array.ravel()[name] for name in array.dtype.names})
    transposed = array.ndim > 1 and 0 < array.shape[0] < _NARROW < array.shape[-1]
    if array.ndim not in (2, 3) or array.dtype.kind not in "fiu" or transposed:
        raise ValueError(
            f"holds {array.dtype} of shape {array.shape}, expected numbers of shape (N, F) or "
            "(H, W, F), with x, y and z first on the last axis"
        )
    check_count(count := int(np.prod(array.shape[:-1])), limit)
    return from_columns(name_columns(array.reshape(count, array.shape[-1])))


def count_bin(path: Path, columns: int) -> int:
    size = path.stat().st_size
    if size % (4 * columns):
        raise ValueError(
            f"has {size:,} bytes, expected a multiple of {4 * columns} ({columns} floats a "
            "point); it is truncated or in another format"
        )
    return size // (4 * columns)


def read_bin(path: Path, limit: int | None, columns: int) -> Cloud:
    check_count(count_bin(path, columns), limit)
    values = np.fromfile(path, "<f4")
    if (np.isfinite(values) & (np.abs(values) > 1e12)).mean() > 0.02:
        raise ValueError(
            "does not hold little-endian float32 numbers; if they are float64, save them with "
            "astype('<f4').tofile, or as NPY"
        )
    if columns == 4 and len(values) % 5 == 0 and _are_rings(values[4::5]) and values[4::5].any():
        raise ValueError(
            "has 5 floats a point, as a nuScenes sweep does, but 4 were expected; "
            "end its name in .pcd.bin, or pass columns=5"
        )
    rows = values.reshape(-1, columns)
    if columns == 5 and not _are_rings(rows[:, 4]):
        raise ValueError(
            "has no ring number in its fifth column, so it is not a nuScenes sweep; a scan with "
            "4 floats a point needs the semantickitti dataset, and any other can be saved as NPY"
        )
    return from_columns(name_columns(rows))


def name_columns(rows: np.ndarray) -> Columns:
    """The fourth column is an intensity only if what follows rules out, say, a colour."""
    width = rows.shape[1]
    if width < 3:
        raise ValueError(f"has {width} values a point, expected at least x, y and z")
    if width > 3 and len(rows) > 2 and rows[0, 0] in (0, 1) and (np.diff(rows[:, 0]) == 1).all():
        raise ValueError(
            "has unnamed columns, of which the first counts the rows; expected x, y and z first, "
            "so remove that column, or name the columns"
        )
    names: tuple[str, ...] = _FIRST if width == 4 else _FIRST[:3]
    if width == 5 and _are_rings(rows[:, 4]):
        names = (*_FIRST, "ring")
    elif width > 4:
        distance = np.linalg.norm(rows[:, :3].astype(float), axis=1)
        if np.allclose(distance, rows[:, 4], atol=0.01, equal_nan=True):
            names = (*_FIRST, "range")
    names += tuple(f"column_{index}" for index in range(len(names), width))
    return dict(zip(names, rows.T, strict=True))


def _are_rings(values: np.ndarray) -> bool:
    """Whether the values could be the numbers of a sensor's beams."""
    values = values[np.isfinite(values)]
    return bool(((values == values.round()) & (values >= 0) & (values < 256)).all())
