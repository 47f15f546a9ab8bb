"""From whatever path a user gives to the scans of a split."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from gmm_nig.lidar.datasets.nuscenes import NUSCENES, scans_from_tables
from gmm_nig.lidar.datasets.scans import Benchmark, Scan
from gmm_nig.lidar.datasets.semantickitti import SEMANTICKITTI, SPLITS

__all__ = ["find_scans"]

# A sequence, `sequences`, the root, the archive's root, loose sweeps, a plain folder.
_LAYOUTS = (
    "velodyne/*.bin",
    "*/velodyne/*.bin",
    "sequences/*/velodyne/*.bin",
    "dataset/sequences/*/velodyne/*.bin",
    "sweeps/*.bin",
    "*.bin",
)


def find_scans(
    path: Path | str,
    split: str | None = None,
    *,
    usual: str = "all",
    benchmark: Benchmark | None = None,
    intensity_scale: float | None = None,
) -> list[Scan]:
    """List the scans under a dataset's root, a sequence, a plain folder, or one file.

    Arguments:
        split: "all", or a comma-separated list of official splits (train, val, test), sequences,
            scenes or single scans: "train", "08,09", "scene-0103", "08/000004".
        usual: The split to take when none is asked for, if path has it; otherwise all scans.
        benchmark: The format. By default `.pcd.bin` files are nuScenes and others SemanticKITTI.
        intensity_scale: The stored intensity that means 1, if not the benchmark's: 255 for WADS.
    """
    path = Path(path).absolute()
    if not path.exists():
        raise ValueError(f"{path} does not exist")
    found = list(scans_from_tables(path)) or list(_scans_from_files(path, benchmark))
    if not found:
        raise ValueError(
            f"found no scans in {path}; expected a SemanticKITTI or nuScenes root, a sequence, "
            "or a folder of .bin files"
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
        replace(scan, intensity_scale=intensity_scale)
        for official, scan in found
        if wanted & {"all", official, scan.group, scan.name}
    ]


def _scans_from_files(path: Path, benchmark: Benchmark | None) -> Iterator[tuple[str, Scan]]:
    layouts = (sorted(filter(_is_scan, path.glob(layout))) for layout in _LAYOUTS)
    files = [path] if path.is_file() else next(filter(None, layouts), [])
    splits = {sequence: split for split, sequences in SPLITS.items() for sequence in sequences}
    for file in files:
        kind = benchmark or (NUSCENES if file.name.endswith(".pcd.bin") else SEMANTICKITTI)
        key = file.name.removesuffix(".bin").removesuffix(".pcd")
        home = file.parents[1] if file.parent.name in ("velodyne", "sweeps") else file.parent
        name = f"{key}_lidarseg.bin" if kind is NUSCENES else f"{key}.label"
        places = (folder / name for folder in (home / "labels", home / "lidarseg", file.parent))
        label = next(filter(Path.is_file, places), None)
        group = home.resolve().name if home.name == ".." else home.name
        yield splits.get(group, "all"), Scan(kind, file, label, group, key)


def _is_scan(path: Path) -> bool:
    """Pass over hidden files, such as the `._` twins that macOS adds, and nuScenes labels."""
    return path.is_file() and not path.name.startswith(".") and "_lidarseg" not in path.name
