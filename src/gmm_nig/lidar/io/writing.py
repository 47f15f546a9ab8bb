"""A prediction with its points, as a file that point cloud programs or NumPy open."""

import re
import warnings
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from gmm_nig import Prediction
from gmm_nig.lidar.colours import GREY, colour_of
from gmm_nig.lidar.io.cloud import RGB, Cloud, Columns
from gmm_nig.lidar.io.las import write_las
from gmm_nig.lidar.io.ply import write_ply
from gmm_nig.lidar.io.reading import read_cloud
from gmm_nig.support.files import replacing

__all__ = ["CLOUD_FORMATS", "write_prediction"]

CLOUD_FORMATS = ("npz", "ply", "las", "laz")
_SCORES = ("confidence", "entropy", "novelty", "trust", "drift")


def write_prediction(
    path: Path | str,
    points: Cloud | Tensor | np.ndarray,
    prediction: Prediction,
    classes: Sequence[str] = (),
    colours: Sequence[str] = (),
) -> None:
    """Write points with every field of their prediction, and with all that their cloud had.

    An existing file is replaced, unless it is the cloud's source or a cloud with no prediction.

    Arguments:
        path: Ends in .las, .laz, .ply or .npz. Only the last holds ``probs`` and ``classes``.
        points: What ``read_cloud`` returned. Or x, y, z and optionally intensity: (N, 3 or 4),
            or for a batch laid out as ``probs`` is, such as (B, 3 or 4, H, W).
        classes, colours: Each label's name, and its colour as "#rrggbb".
    """
    path = Path(path)
    if (kind := path.suffix.lower()[1:]) not in CLOUD_FORMATS:
        raise ValueError(f"expected a name that ends in .{', .'.join(CLOUD_FORMATS)}, got {path}")
    if odd := [colour for colour in colours if not re.fullmatch("#[0-9a-fA-F]{6}", str(colour))]:
        raise ValueError(f'expected colours as "#rrggbb", got {odd[0]!r}')
    if isinstance(points, Cloud):
        cloud, rows = _checked(points, prediction), points.coords
    else:
        rows = _point_rows(points, prediction)
        intensity = {"intensity": rows[:, 3]} if rows.shape[1] == 4 else {}
        cloud = Cloud(rows[:, :3].astype(float), intensity)
    _refuse_source(path, cloud)

    labels = prediction.labels.flatten().cpu().numpy()
    values = {name: getattr(prediction, name) for name in _SCORES}
    scores = {name: _floats(v.flatten()) for name, v in values.items() if v is not None}
    if kind == "npz":
        arrays = _npz_arrays(labels, prediction, classes) | scores
        fields = cloud.fields if isinstance(points, Cloud) else {}
        content: dict = fields | _renamed({"points": rows}, fields) | _renamed(arrays, fields)
        with replacing(path) as file:
            np.savez(file, **content)
        return

    fields = _numeric(cloud.fields)
    fields |= _renamed({"label": labels.astype("f4" if kind == "ply" else "i4"), **scores}, fields)
    present = {_plain(name) for name in fields}
    if not present & set(RGB) and (kind == "ply" or cloud.las_header is None):
        fields |= dict(zip(RGB, _paint(labels, colours).T, strict=True))
    if "classification" not in present and kind != "ply":
        fields["classification"] = np.where(labels < 256, labels.clip(0), 0).astype("u1")
    with replacing(path) as file:
        if kind == "ply":
            write_ply(file, replace(cloud, fields=fields))
        else:
            write_las(file, replace(cloud, fields=fields), compress=kind == "laz")


def _checked(cloud: Cloud, prediction: Prediction) -> Cloud:
    count = prediction.labels.numel()
    coords, fields = np.asarray(cloud.coords, float), cloud.fields
    if coords.shape != (count, 3):
        raise ValueError(
            f"expected coords of shape ({count}, 3), one row for each prediction, got "
            f"{coords.shape}; prediction.take(index) goes from voxels or pixels to points"
        )
    if wrong := [name for name, values in fields.items() if len(values) != count]:
        raise ValueError(
            f"expected {count:,} values in each field, got {len(fields[wrong[0]]):,} in "
            f"{wrong[0]}; select the same points from cloud.coords and from every field"
        )
    return replace(cloud, coords=coords, fields={k: np.asarray(v) for k, v in fields.items()})


def _point_rows(points: Tensor | np.ndarray, prediction: Prediction) -> np.ndarray:
    points = points if isinstance(points, Tensor) else torch.from_numpy(np.array(points))
    shape = prediction.labels.shape
    axis = prediction.class_axis % (len(shape) + 1)
    wanted = [(*shape[:axis], width, *shape[axis:]) for width in (3, 4)]
    if points.shape not in wanted:
        raise ValueError(
            f"expected points of shape {wanted[0]}, or with intensity as a fourth value, got "
            f"{tuple(points.shape)}; prediction.take(index) goes from voxels or pixels to points"
        )
    return _floats(points.movedim(axis, -1).flatten(0, -2))


def _refuse_source(path: Path, cloud: Cloud) -> None:
    if not path.is_file():
        return
    if cloud.path and cloud.path.exists() and path.samefile(cloud.path):
        raise ValueError(f"{path} is the file that the cloud was read from; choose another name")
    # Plain points do not know their file, so any cloud that we did not write may be it.
    try:
        existing = read_cloud(path)
    except ValueError:
        return
    if len(existing) and not {_plain(name) for name in existing.fields} >= set(_SCORES[:3]):
        raise ValueError(
            f"{path} is a cloud with no prediction in it, so it may be the source of these "
            "points; choose another name, or delete it first"
        )


def _npz_arrays(labels: np.ndarray, prediction: Prediction, classes: Sequence[str]) -> Columns:
    small = np.array_equal(labels, labels.astype("u1"))
    arrays = {"labels": labels.astype("u1" if small else "i4")}
    if len(classes):
        arrays["classes"] = np.array(list(classes), str)
    if prediction.probs.ndim > prediction.labels.ndim:
        probs = prediction.probs.movedim(prediction.class_axis, -1)
        arrays["probs"] = _floats(probs.flatten(0, -2))
    return arrays


def _numeric(fields: Columns) -> Columns:
    """PLY and LAS hold no text, no booleans and no half precision."""
    if text := [name for name, values in fields.items() if values.dtype.kind not in "biuf"]:
        message = f"PLY and LAS hold numbers only, so {', '.join(text)} is left out; NPZ holds it"
        warnings.warn(message, stacklevel=3)
    wider = {"|b1": "u1", "<f2": "f4"}
    return {
        name: values.astype(wider.get(values.dtype.str, values.dtype), copy=False)
        for name, values in fields.items()
        if name not in text
    }


def _renamed(new: Columns, old: Collection[str]) -> Columns:
    """The cloud's fields keep their names: if one is also ours, all of ours get a number."""
    taken, suffix, number = {_plain(name) for name in old}, "", 1
    while any(name + suffix in taken for name in new):
        suffix = f"_{(number := number + 1)}"
    if suffix:
        warnings.warn(
            f"the cloud already has {', '.join(name for name in new if name in taken)}, so the "
            f"prediction is written as {', '.join(name + suffix for name in new)}",
            stacklevel=3,
        )
    return {name + suffix: values for name, values in new.items()}


def _plain(name: str) -> str:
    return name.lower().removeprefix("scalar_")


def _floats(values: Tensor) -> np.ndarray:
    """Map coordinates need their float64, and NumPy has no bfloat16."""
    values = values.detach().cpu()
    return (values.double() if values.element_size() > 4 else values.float()).numpy()


def _paint(labels: np.ndarray, colours: Sequence[str]) -> np.ndarray:
    present, index = np.unique(labels, return_inverse=True)
    chosen = [
        GREY if label < 0 else colours[label] if label < len(colours) else colour_of(label)
        for label in present.tolist()
    ]
    palette = np.array([list(bytes.fromhex(colour[1:])) for colour in chosen], "u1")
    return palette.reshape(-1, 3)[index]
