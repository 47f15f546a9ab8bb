"""From whatever path a user gives to the scans of a split."""

import warnings
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from gmm_nig.lidar.datasets.nuscenes import NUSCENES, scans_from_tables
from gmm_nig.lidar.datasets.scans import Benchmark, Scan, home_of
from gmm_nig.lidar.datasets.semantickitti import SEMANTICKITTI
from gmm_nig.lidar.io.reading import SUFFIXES, TEXT_SUFFIXES
from gmm_nig.lidar.io.text import begins_as_cloud

__all__ = ["find_scans"]

# A sequence, `sequences`, the root, the archive's root, loose sweeps, a plain folder.
_LAYOUTS = (
    "velodyne/*",
    "*/velodyne/*",
    "sequences/*/velodyne/*",
    "dataset/sequences/*/velodyne/*",
    "sweeps/*",
    "*",
)


def find_scans(
    path: Path | str,
    split: str | None = None,
    *,
    usual: str = "all",
    benchmark: Benchmark | None = None,
    classes: dict[str, Any] | None = None,
    intensity_scale: float | None = None,
) -> list[Scan]:
    """List the scans under a dataset's root, a sequence, a plain folder, or one file.

    Arguments:
        split: "all", or a comma-separated list of official splits (train, val, test), sequences,
            scenes or single scans: "train", "08,09", "scene-0103", "08/000004".
        usual: The split to take when none is asked for, if path has it; otherwise all scans.
        benchmark: The format, by default SemanticKITTI's. `.pcd.bin` files are always nuScenes'.
        classes: What ``read_classes`` returned, in place of the benchmark's own.
        intensity_scale: The stored intensity that means 1, if not the benchmark's: 255 for WADS.
    """
    path = Path(path).absolute()
    if not path.exists():
        raise ValueError(f"{path} does not exist")
    kinds = {kind.name: kind for kind in (SEMANTICKITTI, NUSCENES, benchmark) if kind}
    kinds = {name: kind.with_classes(classes) for name, kind in kinds.items()}
    found = list(scans_from_tables(path)) or [("all", s) for s in _from_files(path, benchmark)]
    splits = {
        (name, group.lstrip("0")): official  # a file of classes writes sequence 08 as 8
        for name, kind in kinds.items()
        for group, official in kind.splits
    }
    found = [(splits.get((s.benchmark.name, s.group.lstrip("0")), own), s) for own, s in found]
    if not found:
        raise ValueError(
            f"found no scans in {path}; expected a SemanticKITTI or nuScenes root, a sequence, "
            f"or a folder of {', '.join(SUFFIXES)} or text scans"
        )
    if len({scan.benchmark.name for _, scan in found}) > 1:
        raise ValueError(f"{path} mixes .pcd.bin sweeps with other scans; keep them apart")
    known = {"all"}.union(*({official, scan.group, scan.name} for official, scan in found))
    split = split or (usual if usual in known else "all")
    wanted = {word.strip() for word in split.split(",")}
    if missing := wanted - known:
        groups = sorted({scan.group for _, scan in found})
        raise ValueError(
            f"{path} has no scans for {', '.join(sorted(missing))!r}; choose 'all' or among "
            f"{', '.join(groups[:24])}{', …' if len(groups) > 24 else ''}, or single scans such "
            f"as {found[0][1].name}"
        )
    return [
        replace(scan, benchmark=kinds[scan.benchmark.name], intensity_scale=intensity_scale)
        for official, scan in found
        if wanted & {"all", official, scan.group, scan.name}
    ]


def _from_files(path: Path, benchmark: Benchmark | None) -> Iterator[Scan]:
    files = [path] if path.is_file() else _first_layout(path)
    stems = Counter((file.parent, _stem(file).casefold()) for file in files)
    for file in files:
        sweep = file.name.lower().endswith(".pcd.bin")
        kind, stem = NUSCENES if sweep else benchmark or SEMANTICKITTI, _stem(file)
        home = home_of(file)
        ending = "_lidarseg.bin" if kind.name == NUSCENES.name else ".label"
        places = (
            folder / (stem + spelling)
            for spelling in (ending, ending.upper())
            for folder in (home / "labels", home / "lidarseg", file.parent)
        )
        label = next(filter(Path.is_file, places), None)
        group = home.resolve().name if home.name == ".." else home.name
        # a.bin and a.pcd must not be written to one prediction file.
        key = stem if stems[file.parent, stem.casefold()] == 1 else file.name
        yield Scan(kind, file, label, group, key)


def _first_layout(root: Path) -> list[Path]:
    """The scans of one layout. The others may be maps or copies, so they are only named."""
    found = {layout: _scan_files(root, layout) for layout in _LAYOUTS}
    files = next(filter(None, found.values()), [])
    if files and files is found["*"]:
        found["*/*"] = _scan_files(root, "*/*")
    if others := sorted(set().union(*found.values()) - set(files)):
        warnings.warn(
            f"using the scans such as {files[0]}, and passing over {len(others):,} in other "
            f"folders, such as {others[0]}; to use those, move them beside the others",
            stacklevel=4,
        )
    return files


def _scan_files(root: Path, layout: str) -> list[Path]:
    """Pass over hidden files, such as the `._` twins that macOS adds, and nuScenes labels."""
    files = [
        path
        for path in sorted(root.glob(layout))
        if not path.name.startswith(".") and "_lidarseg" not in path.name.lower()
        if path.is_file()
    ]
    # Once one .txt is a scan they all are, so that a broken one is reported and not skipped.
    wanted = set(SUFFIXES)
    for path in files:
        suffix = path.suffix.lower()
        if suffix in TEXT_SUFFIXES and suffix not in wanted and begins_as_cloud(path):
            wanted.add(suffix)
    return [path for path in files if path.suffix.lower() in wanted]


def _stem(file: Path) -> str:
    return file.name[: -len(".pcd.bin")] if file.name.lower().endswith(".pcd.bin") else file.stem
