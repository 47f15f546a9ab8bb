"""Each format's columns, as stored. A file's first bytes say what it is, whatever its name.

Errors here go on from the file's name, which the caller puts before them.
"""

import io
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from gmm_nig.lidar.datasets.text import read_table

__all__ = ["MAX_POINTS", "READERS", "SUFFIXES", "TEXT_SUFFIXES", "count_raw", "identify", "raw"]

MAX_POINTS = 20_000_000
SUFFIXES = (".bin", ".pcd", ".ply", ".las", ".laz", ".npy", ".xyz")
TEXT_SUFFIXES = (".txt", ".csv", ".tsv", ".asc")

Columns = dict[str, np.ndarray]

_HEAD = 1 << 13  # bytes
_BOM = b"\xef\xbb\xbf"
_SIGNATURES = {
    "NPY": rb"\x93NUMPY",
    "LAS": rb"LASF",
    "PLY": rb"\s*ply\s*[\r\n]",
    "PCD": rb"(?:[ \t]*(?:#[^\n]*|\r)?\n)*(?:VERSION|FIELDS)\s",
}
_FOREIGN = {
    "a ZIP or NPZ archive": rb"PK\x03\x04",
    "compressed with gzip": rb"\x1f\x8b\x08[\x00\x08]",
    "a ROS recording": rb"#ROSBAG|\x89MCAP|SQLite format",
    "a packet capture": rb"\xd4\xc3\xb2\xa1|\x0a\x0d\x0d\x0a",
    "in the E57 format": rb"ASTM-E57",
    "in the HDF5 format": rb"\x89HDF",
    "in CloudCompare's own format": rb"CCB2",
    "a PNG picture": rb"\x89PNG",
    "a Git LFS pointer, with none of the data": rb"version https://git-lfs",
    "UTF-16 text, where UTF-8 is needed": rb"(?:\xff\xfe|\xfe\xff\x00)(?:[\t-~]\x00){8}",
}


def identify(path: Path) -> str:
    """A key of ``READERS``, or "raw" for bare float32 rows."""
    if not (head := _head(path)):
        raise ValueError("has 0 bytes of content: it is empty; copy or export it again")
    for kind, signature in _SIGNATURES.items():
        if re.match(signature, head):
            return kind
    for what, signature in _FOREIGN.items():
        if re.match(signature, head):
            raise ValueError(f"is {what}; save each scan as .bin, PCD, PLY, LAS, NPY or text")
    # Floats soon hold a control character or, at the least, many bytes that are not UTF-8.
    undecoded = head.decode(errors="replace").count("\ufffd") / len(head)
    if undecoded < 0.05 and not re.search(rb"[\x00-\x08\x0e-\x19]", head):
        return "text"
    if path.suffix.lower() in (*SUFFIXES[1:], *TEXT_SUFFIXES):
        raise ValueError(
            f"does not begin as a {path.suffix} file does; it is damaged, or holds bare "
            "floats and should be named .bin"
        )
    return "raw"


def count_raw(path: Path, columns: int) -> int:
    size = path.stat().st_size
    count, extra = divmod(size, 4 * columns)
    _check_count(count)
    if extra or not count:
        raise ValueError(
            f"has {size:,} bytes, expected a positive multiple of {4 * columns} "
            f"({columns} floats a point); it is truncated or in another format"
        )
    return count


def raw(path: Path, columns: int) -> Columns:
    count_raw(path, columns)
    values = np.fromfile(path, "<f4")
    if (np.isfinite(values) & (np.abs(values) > 1e12)).mean() > 0.02:
        raise ValueError(
            "does not hold little-endian float32 numbers; if they are float64, save them with "
            "astype('<f4').tofile, or as NPY"
        )
    if columns == 4 and len(values) % 5 == 0 and _are_rings(values[4::5]):
        raise ValueError(
            "has 5 floats a point, as a nuScenes sweep does, but 4 were expected; "
            "use it with the nuscenes dataset or a model trained on it"
        )
    if columns == 5 and not _are_rings(values[4::5], varied=False):
        raise ValueError(
            "has no ring number in its fifth column, so it is not a nuScenes sweep; "
            "a scan with 4 floats a point needs the semantickitti dataset or a model trained on it"
        )
    return _first_four(values.reshape(-1, columns))


def _pcd(path: Path) -> Columns:
    from pypcd4 import PointCloud

    count = _declared(path, rb"^POINTS\s+(\d+)")
    with _parsing("PCD"), _opened(path, rb"^DATA\s+ascii") as file:
        data = np.atleast_1d(PointCloud.from_fileobj(file).pc_data)
    return _complete({name: data[name] for name in data.dtype.names or ()}, count)


def _ply(path: Path) -> Columns:
    from trimesh.exchange.ply import load_ply

    count = _declared(path, rb"^element\s+vertex\s+(\d+)")
    with _parsing("PLY"), _opened(path, rb"^format\s+ascii") as file:
        vertex = load_ply(file, skip_materials=True)["metadata"]["_ply_raw"]["vertex"]
        columns = {name: np.asarray(vertex["data"][name]) for name in vertex["properties"]}
        if any(column.dtype == object for column in columns.values()):
            raise ValueError("its points have unequal numbers of values")
    return _complete({name: column.ravel() for name, column in columns.items()}, count)


def _las(path: Path) -> Columns:
    import laspy

    with _parsing("LAS"), laspy.open(path) as reader:
        count = reader.header.point_count
    _check_count(count)
    with _parsing("LAS"):
        las = laspy.read(path)
    # The format's way to delete a point is to mark it as withheld.
    xyz = np.where(np.asarray(las.withheld, bool), np.nan, las.xyz.T)
    return _complete({**dict(zip("xyz", xyz, strict=True)), "intensity": las.intensity}, count)


def _npy(path: Path) -> Columns:
    with _parsing("NPY"):
        array = np.load(path, mmap_mode="r", allow_pickle=False)
    if array.dtype.names:
        _check_count(array.size)
        return {name: array[name].ravel() for name in array.dtype.names}
    if array.ndim not in (2, 3) or array.dtype.kind not in "fiu":
        raise ValueError(
            f"holds {array.dtype} of shape {array.shape}, expected numbers of shape (N, 4) or "
            "(H, W, 4), as x, y, z and intensity"
        )
    _check_count(int(np.prod(array.shape[:-1])))
    return _unnamed(array)


def _text(path: Path) -> Columns:
    lines = 0
    with path.open("rb") as file:
        while chunk := file.read(1 << 24):
            _check_count(lines := lines + chunk.count(b"\n"))
    names, table = read_table(path)
    if names is None:
        return _unnamed(table)
    if twice := {name for name in names if name and names.count(name) > 1}:
        raise ValueError(f"has two columns named {min(twice)}; rename one")
    return dict(zip(names, table.T, strict=True))


READERS: dict[str, Callable[[Path], Columns]] = {
    "PCD": _pcd,
    "PLY": _ply,
    "LAS": _las,
    "NPY": _npy,
    "text": _text,
}


def _unnamed(array: np.ndarray) -> Columns:
    """Further columns must show that the first four are as expected, and not, say, a colour."""
    width = array.shape[-1]
    rows = array.reshape(-1, max(width, 1))
    if width == 4 or (width == 5 and _are_rings(rows[:, 4], varied=False) and _no_index(rows)):
        return _first_four(rows)
    if width > 4:
        distance = np.linalg.norm(rows[:, :3].astype(float), axis=1)
        if np.allclose(distance, rows[:, 4], atol=0.01, equal_nan=True):
            return _first_four(rows)
    raise ValueError(
        f"has unnamed columns in shape {array.shape}, expected x, y, z and intensity on the last "
        "axis, and after them at most a ring or a range; keep those four, or name the columns"
    )


def _no_index(rows: np.ndarray) -> bool:
    return len(rows) < 3 or not (np.diff(rows[:, 0]) == 1).all()


def _first_four(rows: np.ndarray) -> Columns:
    return dict(zip(("x", "y", "z", "intensity"), rows.T, strict=False))


def _are_rings(ring: np.ndarray, varied: bool = True) -> bool:
    """Whether the values are beams' numbers, and with `varied`, not always zero."""
    ring = ring[np.isfinite(ring)]
    whole = ((ring == ring.round()) & (ring >= 0) & (ring < 256)).all()
    return bool(whole and (ring.any() or not varied))


def _head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(_HEAD).removeprefix(_BOM)


def _declared(path: Path, pattern: bytes) -> int:
    if not (match := re.search(pattern, _head(path).replace(b"\r", b"\n"), re.MULTILINE)):
        raise ValueError("has a header that gives no number of points; export it again")
    _check_count(count := int(match[1]))
    if not count:
        raise ValueError("has no points")
    return count


def _opened(path: Path, is_text: bytes) -> io.BufferedReader:
    """Both libraries want text with single spaces and no blank line."""
    if not re.search(is_text, _head(path).replace(b"\r", b"\n"), re.MULTILINE):
        return path.open("rb")
    lines = map(bytes.split, path.read_bytes().removeprefix(_BOM).splitlines())
    return io.BufferedReader(io.BytesIO(b"\n".join(map(b" ".join, filter(None, lines)))))


@contextmanager
def _parsing(kind: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the libraries have no error type of their own for a bad file
        cause = " ".join(str(error).split())[:200]
        raise ValueError(
            f"is a truncated or malformed {kind} file ({type(error).__name__}: {cause}); "
            "copy or export it again"
        ) from error


def _complete(columns: Columns, count: int) -> Columns:
    if wrong := {len(column) for column in columns.values()} - {count}:
        raise ValueError(
            f"holds {min(wrong):,} points where its header says {count:,}; it is truncated or "
            "was edited, so copy or export it again"
        )
    return columns


def _check_count(count: int) -> None:
    if count > MAX_POINTS:
        raise ValueError(f"has {count:,} points or more, above the limit of {MAX_POINTS:,} a scan")
