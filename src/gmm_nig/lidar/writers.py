"""A model's predictions for many scans, as point clouds or as a benchmark's submission."""

import json
from collections.abc import Sequence
from pathlib import Path
from zipfile import ZIP_DEFLATED, ZipFile

from torch import Tensor
from tqdm import tqdm

from gmm_nig.lidar.config import check_choice
from gmm_nig.lidar.datasets import NUSCENES, Benchmark, Scan
from gmm_nig.lidar.datasets.scans import home_of
from gmm_nig.lidar.files import refuse_existing
from gmm_nig.lidar.io.writing import CLOUD_FORMATS, write_prediction
from gmm_nig.lidar.segmenter import Segmenter
from gmm_nig.support.files import replacing

__all__ = ["FORMATS", "write_predictions"]

FORMATS = (*CLOUD_FORMATS, "submission")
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
) -> tuple[list[Path], dict[str, float]]:
    """Write each scan's prediction, point for point, in each format.

    Arguments:
        split: The name under which nuScenes files a submission.

    Returns:
        The files, and each scan's drift by name, if the method has one.
    """
    for kind in formats:
        check_choice("format", kind, FORMATS)
    benchmark = segmenter.config.benchmark
    if "submission" in formats and scans[0].benchmark.name != benchmark.name:
        raise ValueError(
            f"a {scans[0].benchmark.name} submission needs a model trained on that dataset, "
            f"got one for {benchmark.name}"
        )
    plan = [{kind: out / _relative_path(kind, scan, split) for kind in formats} for scan in scans]
    files = [path for targets in plan for path in targets.values()]
    archive = [out / "submission.zip"] if "submission" in formats else []
    _refuse_inputs([*files, *archive], scans)
    colours = [category.colour for category in benchmark.categories]
    if not overwrite:
        refuse_existing(*files, *archive)
    drift = {}
    for scan, targets in zip(tqdm(scans, "predict", disable=None, leave=False), plan, strict=True):
        points = scan.points()
        prediction = segmenter.predict(points, refine)
        if prediction.drift is not None:
            drift[scan.name] = float(prediction.drift[0])
        # Each class's probability would make an archive four times as large.
        prediction = prediction._replace(probs=prediction.probs.new_empty(0))
        cloud = scan.cloud() if set(targets) - {"npz", "submission"} else points
        for kind, path in targets.items():
            if kind == "submission":
                _submit(path, benchmark, prediction.labels.cpu())
            else:
                source = points if kind == "npz" else cloud
                write_prediction(path, source, prediction, benchmark.names, colours)
    for path in archive:
        members = [targets["submission"] for targets in plan]
        if benchmark.name == NUSCENES.name:
            members.append(out / split / "submission.json")
            meta = {f"use_{name}": name == "lidar" for name in _INPUTS}
            with replacing(members[-1]) as file:
                file.write(json.dumps({"meta": meta}).encode())
        _zip(path, [member.relative_to(out) for member in members])
    return files + archive, drift


def _refuse_inputs(files: list[Path], scans: Sequence[Scan]) -> None:
    """A prediction must not replace an input, nor lie where it would be taken for a scan."""
    targets = {path.resolve() for path in files}
    inputs = {path.resolve() for scan in scans for path in (scan.path, scan.label_path) if path}
    if replaced := targets & inputs:
        raise ValueError(f"a prediction would replace the input {min(replaced)}; change --out")
    folders = {path.parent for path in targets if path.suffix[1:] in CLOUD_FORMATS}
    homes = {folder for scan in scans for folder in (scan.path.parent, home_of(scan.path))}
    if shared := folders & {folder.resolve() for folder in homes}:
        raise ValueError(
            f"the predictions would be written among the scans, in {min(shared)}; give --out a "
            "folder of its own"
        )


def _relative_path(kind: str, scan: Scan, split: str) -> Path:
    if kind != "submission":
        return Path(scan.group, f"{scan.key}.{kind}")
    if scan.benchmark.name == NUSCENES.name:
        return Path("lidarseg", split, f"{scan.key}_lidarseg.bin")
    return Path("sequences", scan.group, "predictions", f"{scan.key}.label")


def _zip(path: Path, members: list[Path]) -> None:
    # SemanticKITTI's validator wants an entry for every folder too.
    folders = {folder for member in members for folder in member.parents[:-1]}
    with replacing(path) as file, ZipFile(file, "w", ZIP_DEFLATED) as archive:
        for member in sorted([*folders, *members]):
            archive.write(path.parent / member, member)


def _submit(path: Path, benchmark: Benchmark, labels: Tensor) -> None:
    """nuScenes takes classes and SemanticKITTI raw ids. Class 0 is an error in the first."""
    ids = labels.clamp_min(1) if benchmark.name == NUSCENES.name else benchmark.to_raw(labels)
    with replacing(path) as file:
        file.write(ids.numpy().astype(benchmark.label_dtype).tobytes())
