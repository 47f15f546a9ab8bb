"""Any prediction with its points, as a file that point cloud viewers or NumPy open."""

import re
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gmm_nig import Prediction
from gmm_nig.lidar.datasets.classes import GREY, colour_of
from gmm_nig.support.files import replacing

__all__ = ["CLOUD_FORMATS", "write_prediction"]

_LAS_STEP = 1e-4  # metres; 32 bits then reach 214 km either way


class _Cloud(NamedTuple):
    points: np.ndarray  # (N, 3) or (N, 4)
    labels: np.ndarray
    scores: dict[str, np.ndarray]  # each (N,)
    vectors: dict[str, np.ndarray]  # each (N, C)
    rgb: np.ndarray
    classes: Sequence[str]


def write_prediction(
    path: Path | str,
    points: Tensor | np.ndarray,
    prediction: Prediction,
    classes: Sequence[str] = (),
    colours: Sequence[str] = (),
) -> None:
    """Write points, in class colours, with every field of their prediction.

    Arguments:
        path: Ends in .ply, .las, .laz or .npz. Only the last holds ``probs`` and ``classes``.
        points: x, y, z and optionally intensity: (N, 3 or 4), or for a batch laid out as
            ``probs`` is, such as (B, 3 or 4, H, W).
        classes, colours: Each label's name, and its colour as "#rrggbb".
    """
    path = Path(path)
    if (kind := path.suffix.lower()[1:]) not in CLOUD_FORMATS:
        raise ValueError(f"expected a name that ends in .{', .'.join(CLOUD_FORMATS)}, got {path}")
    points = points if isinstance(points, Tensor) else torch.from_numpy(np.array(points))
    if odd := [colour for colour in colours if not re.fullmatch("#[0-9a-fA-F]{6}", str(colour))]:
        raise ValueError(f'expected colours as "#rrggbb", got {odd[0]!r}')
    shape = prediction.labels.shape
    axis = prediction.class_axis % (len(shape) + 1)
    wanted = [(*shape[:axis], width, *shape[axis:]) for width in (3, 4)]
    if points.shape not in wanted:
        raise ValueError(
            f"expected points of shape {wanted[0]}, or with intensity as a fourth value, got "
            f"{tuple(points.shape)}; prediction.take(index) goes from voxels or pixels to points"
        )
    scores, vectors = {}, {}
    for name, field in prediction._asdict().items():
        if isinstance(field, Tensor) and name != "labels":
            if field.shape == shape:
                scores[name] = _floats(field.flatten())
            elif field.ndim == len(shape) + 1:
                vectors[name] = _rows(field, axis)
    labels = prediction.labels.flatten().cpu().numpy()
    cloud = _Cloud(_rows(points, axis), labels, scores, vectors, _paint(labels, colours), classes)
    with replacing(path) as file:
        CLOUD_FORMATS[kind](file, cloud)


def _floats(values: Tensor) -> np.ndarray:
    """Map coordinates need their float64, and NumPy has no bfloat16."""
    values = values.detach().cpu()
    return (values.double() if values.element_size() > 4 else values.float()).numpy()


def _rows(values: Tensor, axis: int) -> np.ndarray:
    return _floats(values.movedim(axis, -1).flatten(0, -2))


def _paint(labels: np.ndarray, colours: Sequence[str]) -> np.ndarray:
    present, index = np.unique(labels, return_inverse=True)
    chosen = [
        GREY if label < 0 else colours[label] if label < len(colours) else colour_of(label)
        for label in present.tolist()
    ]
    palette = np.array([list(bytes.fromhex(colour[1:])) for colour in chosen], "u1")
    return palette.reshape(-1, 3)[index]


def _npz(file: IO[bytes], cloud: _Cloud) -> None:
    small = np.array_equal(cloud.labels, cloud.labels.astype("u1"))
    arrays: dict = {"points": cloud.points, "labels": cloud.labels.astype("u1" if small else "i4")}
    if len(cloud.classes):
        arrays["classes"] = np.array(list(cloud.classes), str)
    arrays.update(cloud.scores | cloud.vectors)
    np.savez(file, **arrays)


def _ply(file: IO[bytes], cloud: _Cloud) -> None:
    """CloudCompare loads every property that starts with "scalar_" as a scalar field."""
    columns = {
        **dict(zip(("x", "y", "z", "scalar_intensity"), cloud.points.T, strict=False)),
        **dict(zip(("red", "green", "blue"), cloud.rgb.T, strict=True)),
        "scalar_label": cloud.labels.astype("f4"),
        **{f"scalar_{name}": score for name, score in cloud.scores.items()},
    }
    types = {1: "uchar", 4: "float", 8: "double"}
    header = ["ply", "format binary_little_endian 1.0", f"element vertex {len(cloud.points)}"]
    header += [f"property {types[column.itemsize]} {name}" for name, column in columns.items()]
    file.write("\n".join([*header, "end_header\n"]).encode())
    file.write(np.rec.fromarrays(list(columns.values())).tobytes())


def _las(file: IO[bytes], cloud: _Cloud, compress: bool = False) -> None:
    """LAS 1.4. It has no NaN, so such a point keeps its place and is marked as withheld."""
    import laspy

    xyz = cloud.points[:, :3].astype(float)
    finite = np.isfinite(xyz).all(1)
    offset = np.median(xyz[finite], 0).round(-3) if finite.any() else np.zeros(3)
    stored = (np.abs(xyz - offset) < _LAS_STEP * np.iinfo("i4").max).all(1)
    if far := int((finite & ~stored).sum()):
        message = f"{far:,} points lie over 214 km from the rest, and are withheld; PLY holds them"
        warnings.warn(message, stacklevel=3)

    header = laspy.LasHeader(point_format=7, version="1.4")
    header.scales, header.offsets = np.full(3, _LAS_STEP), offset
    extra = {"label": cloud.labels.astype("i4"), **cloud.scores}
    header.add_extra_dims([laspy.ExtraBytesParams(n, v.dtype) for n, v in extra.items()])
    las = laspy.LasData(header, laspy.ScaleAwarePointRecord.zeros(len(xyz), header=header))
    columns = {
        **dict(zip("xyz", np.where(stored[:, None], xyz, offset).T, strict=True)),
        **dict(zip(("red", "green", "blue"), cloud.rgb.T.astype("u2") * 257, strict=True)),
        "withheld": (~stored).astype("u1"),
        "classification": np.where(cloud.labels < 256, cloud.labels.clip(0), 0).astype("u1"),
        **extra,
    }
    if cloud.points.shape[1] == 4:
        intensity, most = np.nan_to_num(cloud.points[:, 3], posinf=0), np.iinfo("u2").max
        scale = most if intensity.max(initial=0) <= 1.001 else 1
        columns["intensity"] = (intensity * scale).round().clip(0, most).astype("u2")
    for name, column in columns.items() if len(xyz) else ():
        setattr(las, name, column)
    las.write(file, do_compress=compress)


CLOUD_FORMATS: dict[str, Callable[[IO[bytes], _Cloud], None]] = {
    "npz": _npz,
    "ply": _ply,
    "las": _las,
    "laz": partial(_las, compress=True),
}
