"""The vertices of PLY files, read by trimesh."""

import io
import re
from itertools import takewhile
from pathlib import Path
from typing import IO

import numpy as np

from gmm_nig.lidar.io.cloud import RGB, Cloud, from_columns, scalar_columns
from gmm_nig.lidar.io.errors import check_count, parsing
from gmm_nig.lidar.io.text import single_spaced

__all__ = ["read_ply", "write_ply"]

_TYPES = {
    "i1": "char", "u1": "uchar", "i2": "short", "u2": "ushort", "i4": "int", "u4": "uint",
    "f4": "float", "f8": "double",
}  # fmt: skip
_UNPREFIXED = (*RGB, "alpha", "nx", "ny", "nz")
# trimesh fails on an element with no entries, which PCL writes, and on some comments.
_UNUSED = re.compile(rb"^(element \w+ 0\n(property .*\n)*|(comment|obj_info)\b.*\n)", re.MULTILINE)


def read_ply(path: Path, limit: int | None) -> Cloud:
    from trimesh.exchange.ply import load_ply

    with path.open("rb") as file:
        lines = takewhile(lambda line: line.strip() != b"end_header", file)
        header = single_spaced(b"".join(lines))
        if not (declared := re.search(rb"^element vertex (\d+)$", header, re.MULTILINE)):
            raise ValueError("has no vertex element in its header; export it with its points")
        check_count(count := int(declared[1]), limit)
        body = single_spaced(file.read()) if b"\nformat ascii" in header else file.read()
    if not count:
        return Cloud(np.empty((0, 3)))
    with parsing("PLY"):
        stream = io.BytesIO(_UNUSED.sub(b"", header) + b"end_header\n" + body)
        vertex = load_ply(stream, skip_materials=True)["metadata"]["_ply_raw"]["vertex"]
        columns = {name: np.asarray(vertex["data"][name]) for name in vertex["properties"]}
        if any(values.dtype.kind in "OV" for values in columns.values()):
            raise ValueError("its points have lists, or unequal numbers of values")
    columns = {name: v[:, 0] if v.shape[1:] == (1,) else v for name, v in columns.items()}
    return from_columns(columns, count)


def write_ply(file: IO[bytes], cloud: Cloud) -> None:
    """CloudCompare loads every property that starts with "scalar_" as a scalar field."""
    single = np.array_equal(cloud.coords, cloud.coords.astype("f4"), equal_nan=True)
    columns = dict(zip("xyz", cloud.coords.astype("f4" if single else "f8").T, strict=True))
    for name, values in scalar_columns(cloud.fields).items():
        name = "_".join(name.split())
        if not (name in _UNPREFIXED or name.startswith("scalar_")):
            name = f"scalar_{name}"
        while name in columns:
            name += "_"
        columns[name] = values if values.dtype.str[1:] in _TYPES else values.astype("f8")
    header = ["ply", "format binary_little_endian 1.0", f"element vertex {len(cloud)}"]
    header += [f"property {_TYPES[v.dtype.str[1:]]} {name}" for name, v in columns.items()]
    file.write("\n".join([*header, "end_header\n"]).encode())
    file.write(np.rec.fromarrays(list(columns.values())).data)
