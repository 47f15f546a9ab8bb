"""From a file of any format to a cloud."""

import re
from dataclasses import replace
from pathlib import Path

from gmm_nig.lidar.io.arrays import count_bin, read_bin, read_npy
from gmm_nig.lidar.io.cloud import Cloud
from gmm_nig.lidar.io.errors import naming
from gmm_nig.lidar.io.las import read_las
from gmm_nig.lidar.io.pcd import read_pcd
from gmm_nig.lidar.io.ply import read_ply
from gmm_nig.lidar.io.text import read_text

__all__ = ["SUFFIXES", "TEXT_SUFFIXES", "count_points", "read_cloud"]

SUFFIXES = (".bin", ".pcd", ".ply", ".las", ".laz", ".npy", ".xyz", ".pts")
TEXT_SUFFIXES = (".txt", ".csv", ".tsv", ".asc")  # which other files of a dataset have too

_READERS = {"npy": read_npy, "las": read_las, "ply": read_ply, "pcd": read_pcd, "text": read_text}
_SIGNATURES = {
    "npy": rb"\x93NUMPY",
    "las": rb"LASF",
    "ply": rb"\s*ply\s*[\r\n]",
    "pcd": rb"(?:[ \t]*(?:#[^\n]*|\r)?\n)*(?:VERSION|FIELDS)\s",
    "text": rb"[\t\n\r -~]{256}|[\t\n\r -~]+\Z",
}
_UNSUPPORTED = {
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


def read_cloud(
    path: Path | str, columns: int | None = None, *, max_points: int | None = None
) -> Cloud:
    """Read a LAS, LAZ, PLY, PCD, NPY, text or .bin file with all its fields, as they are stored.

    Arguments:
        columns: The floats a point of a bare .bin. By default 4, or 5 if it is a .pcd.bin.
        max_points: Refuse a larger cloud before it fills the memory.
    """
    path = Path(path)
    if columns is None:
        columns = 5 if path.name.lower().endswith(".pcd.bin") else 4
    if columns < 3:
        raise ValueError(f"expected at least 3 columns, for x, y and z, got {columns}")
    with naming(path):
        if (kind := _identify(path)) == "bin":
            cloud = read_bin(path, max_points, columns)
        else:
            cloud = _READERS[kind](path, max_points)
    return replace(cloud, path=path.resolve())


def count_points(path: Path, columns: int) -> int:
    """The number of points, which for a bare .bin follows from its size."""
    with naming(path):
        if _identify(path) == "bin":
            return count_bin(path, columns)
    return len(read_cloud(path))


def _identify(path: Path) -> str:
    """By the first bytes, and for text and bare floats, which have no signature, by the name."""
    with path.open("rb") as file:
        head = file.read(1 << 13).removeprefix(b"\xef\xbb\xbf")
    if not head:
        raise ValueError("has 0 bytes of content: it is empty; copy or export it again")
    for what, signature in _UNSUPPORTED.items():
        if re.match(signature, head):
            raise ValueError(f"is {what}; save each cloud as LAS, PLY, PCD, NPY, text or .bin")
    for kind, signature in _SIGNATURES.items():
        if re.match(signature, head):
            return kind
    suffix = path.suffix.lower()
    if suffix in (".xyz", ".pts", *TEXT_SUFFIXES) and b"\0" not in head:
        return "text"
    if suffix in (*SUFFIXES[1:], *TEXT_SUFFIXES):
        raise ValueError(
            f"does not begin as a {path.suffix} file does; it is damaged, or holds bare "
            "floats and should be named .bin"
        )
    return "bin"
