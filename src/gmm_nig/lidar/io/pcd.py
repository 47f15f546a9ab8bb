"""The Point Cloud Library's PCD files, read by pypcd4."""

import io
from itertools import compress
from pathlib import Path

import numpy as np

from gmm_nig.lidar.io.cloud import RGB, Cloud, from_columns
from gmm_nig.lidar.io.errors import check_count, parsing
from gmm_nig.lidar.io.text import single_spaced

__all__ = ["read_pcd"]


def read_pcd(path: Path, limit: int | None) -> Cloud:
    from pypcd4 import PointCloud

    with path.open("rb") as file:
        with parsing("PCD"):
            header = _read_header(file)
            count = int(header["POINTS"][0])
        check_count(count, limit)
        body = file.read()
    if header["DATA"] == ["ascii"]:
        body = single_spaced(body.replace(b",", b" "))
    lines = "".join(f"{key} {' '.join(values)}\n" for key, values in header.items())
    with parsing("PCD"):
        stream: io.BufferedReader = io.BufferedReader(io.BytesIO(lines.encode() + body))
        records = np.atleast_1d(PointCloud.from_fileobj(stream).pc_data)
    # pypcd4 gives padding a random name that begins with "#".
    columns = {name: records[name] for name in records.dtype.names or () if name[0] != "#"}
    for name in "rgb", "rgba":  # PCL packs a colour into four bytes
        if name in columns and columns[name].itemsize == 4:
            blue, green, red, alpha = columns.pop(name).copy().view("u1").reshape(-1, 4).T
            columns |= dict(zip(RGB, (red, green, blue), strict=True))
            columns |= {"alpha": alpha} if name == "rgba" else {}
    return from_columns(columns, count)


def _read_header(file: io.BufferedReader) -> dict[str, list[str]]:
    """As pypcd4 wants it: with no older version, and without ROS's fields of no values."""
    header = {}
    while "DATA" not in header:
        if not (line := file.readline()):
            raise ValueError("its header has no DATA line")
        key, *values = line.decode("utf-8-sig", "replace").split() or ["#"]
        if not key.startswith("#") and key != "VERSION":
            header[key] = values
    counts = header.get("COUNT") or ["1"] * len(header["FIELDS"])
    header = {"COUNT": counts, "WIDTH": header["POINTS"]} | header
    for key in "FIELDS", "SIZE", "TYPE", "COUNT":
        header[key] = list(compress(header[key], map(int, counts)))
    return header
