"""Predictions as NumPy archives, as PLY, and as the benchmarks want them submitted."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import IO
from zipfile import ZIP_DEFLATED, ZipFile

import numpy as np
from torch import Tensor
from tqdm import tqdm

from gmm_nig.lidar.config import check_choice
from gmm_nig.lidar.datasets import NUSCENES, Scan
from gmm_nig.lidar.files import refuse_existing, replacing
from gmm_nig.lidar.segmenter import Segmenter
from gmm_nig.uncertainty import Prediction

__all__ = ["FORMATS", "write_predictions"]

_SCORES = ("confidence", "entropy", "novelty")
_INPUTS = ("camera", "lidar", "radar", "map", "external")


def write_predictions(
    segmenter: Segmenter,
    scans: Sequence[Scan],
    out: Path,
    formats: Sequence[str],
    *,
    split: str = "test",
    refine: bool = False,
    overwrite: bool = False,
) -> list[Path]:
    """Write each scan's prediction, point for point, in each format; return the files.

    Arguments:
        split: The name under which nuScenes files a submission.
    """
    for kind in formats:
        check_choice("format", kind, FORMATS)
    plan = [{kind: out / _relative_path(kind, scan, split) for kind in formats} for scan in scans]
    files = [path for targets in plan for path in targets.values()]
    archive = [out / "submission.zip"] if "submission" in formats else []
    if not overwrite:
        refuse_existing(*files, *archive)
    for scan, targets in zip(tqdm(scans, "predict", disable=None, leave=False), plan, strict=True):
        points = scan.points()
        prediction = Prediction(*(field.cpu() for field in segmenter.predict(points, refine)))
        for kind, path in targets.items():
            with replacing(path) as file:
                FORMATS[kind](file, scan, points, prediction)
    for path in archive:
        members = [targets["submission"] for targets in plan]
        if scans[0].benchmark is NUSCENES:
            members.append(out / split / "submission.json")
            meta = {f"use_{name}": name == "lidar" for name in _INPUTS}
            with replacing(members[-1]) as file:
                file.write(json.dumps({"meta": meta}).encode())
        _zip(path, [member.relative_to(out) for member in members])
    return files + archive


def _relative_path(kind: str, scan: Scan, split: str) -> Path:
    if kind != "submission":
        return Path(scan.group, f"{scan.key}.{kind}")
    if scan.benchmark is NUSCENES:
        return Path("lidarseg", split, f"{scan.key}_lidarseg.bin")
    return Path("sequences", scan.group, "predictions", f"{scan.key}.label")


def _zip(path: Path, members: list[Path]) -> None:
    # SemanticKITTI's validator wants an entry for every folder too.
    folders = {folder for member in members for folder in member.parents[:-1]}
    with replacing(path) as file, ZipFile(file, "w", ZIP_DEFLATED) as archive:
        for member in sorted([*folders, *members]):
            archive.write(path.parent / member, member)


def _npz(file: IO[bytes], scan: Scan, points: Tensor, prediction: Prediction) -> None:
    scores = {name: getattr(prediction, name) for name in _SCORES}
    np.savez(file, labels=prediction.labels.byte(), classes=scan.benchmark.names, **scores)


def _ply(file: IO[bytes], scan: Scan, points: Tensor, prediction: Prediction) -> None:
    """CloudCompare loads every property that starts with "scalar_" as a scalar field."""
    palette = np.array(
        [list(bytes.fromhex(c.colour[1:])) for c in scan.benchmark.categories], "u1"
    )
    columns = {
        **dict(zip(("x", "y", "z", "scalar_intensity"), points.numpy().T, strict=True)),
        **dict(zip(("red", "green", "blue"), palette[prediction.labels.numpy()].T, strict=True)),
        "scalar_label": prediction.labels.float().numpy(),
        **{f"scalar_{name}": getattr(prediction, name).numpy() for name in _SCORES},
    }
    header = ["ply", "format binary_little_endian 1.0", f"element vertex {len(points)}"]
    for name, column in columns.items():
        header.append(f"property {'uchar' if column.dtype == np.uint8 else 'float'} {name}")
    file.write("\n".join([*header, "end_header\n"]).encode())
    file.write(np.rec.fromarrays(list(columns.values())).tobytes())


def _submission(file: IO[bytes], scan: Scan, points: Tensor, prediction: Prediction) -> None:
    """nuScenes takes classes and SemanticKITTI raw ids. Class 0 is an error in the first."""
    labels = prediction.labels.clamp_min(1)
    ids = labels if scan.benchmark is NUSCENES else scan.benchmark.to_raw(labels)
    file.write(ids.numpy().astype(scan.benchmark.label_dtype).tobytes())


FORMATS: dict[str, Callable[[IO[bytes], Scan, Tensor, Prediction], None]] = {
    "npz": _npz,
    "ply": _ply,
    "submission": _submission,
}
