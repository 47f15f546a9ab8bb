"""nuScenes-lidarseg (Caesar et al., 2020; Fong et al., 2022), read from its JSON tables."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gmm_nig.lidar.datasets.scans import Benchmark, Category, Scan
from gmm_nig.lidar.projection import Sensor

__all__ = ["NUSCENES", "scans_from_tables"]

NUSCENES = Benchmark(
    name="nuscenes",
    categories=(
        Category("ignore", "#bbbbbb", (0, 1, 5, 7, 8, 10, 11, 13, 19, 20, 29, 31)),
        Category("barrier", "#f07f36", (9,)),
        Category("bicycle", "#39d0e0", (14,)),
        Category("bus", "#8fa8ff", (15, 16)),
        Category("car", "#2f7ed8", (17,)),
        Category("construction_vehicle", "#15b8a0", (18,)),
        Category("motorcycle", "#1b3a8c", (21,)),
        Category("pedestrian", "#e8202a", (2, 3, 4, 6)),
        Category("traffic_cone", "#ff4fc3", (12,)),
        Category("trailer", "#7a4312", (22,)),
        Category("truck", "#5b35b5", (23,)),
        Category("driveable_surface", "#8a6a9e", (24,)),
        Category("other_flat", "#b0476b", (25,)),
        Category("sidewalk", "#4b2a56", (26,)),
        Category("terrain", "#a3d86a", (27,)),
        Category("manmade", "#f2c12e", (28,)),
        Category("vegetation", "#2a9235", (30,)),
    ),
    sensor=Sensor(height=32, fov_up=10.0, fov_down=-30.0),
    columns=5,
    intensity_scale=255.0,
    label_dtype="u1",
    absent_scores_zero=False,
    epochs=80,
)

# The tables do not say which scenes are for validation; the devkit does.
_VAL_RANGES = (
    "3 12-18 35-36 38-39 92-110 221 268-278 329-332 344-346 519-524 552-565 625-627 629-630 "
    "632-638 770-771 775 777-778 780-784 794-800 802 904-917 919-931 962-963 966-969 971-972 "
    "1059-1073"
)
VAL_SCENES = frozenset(
    f"scene-{number:04d}"
    for ends in (span.split("-") for span in _VAL_RANGES.split())
    for number in range(int(ends[0]), int(ends[-1]) + 1)
)
_MINI_VAL_SCENES = frozenset({"scene-0103", "scene-0916"})


def scans_from_tables(root: Path) -> Iterator[tuple[str, Scan]]:
    """Yield the split and scan of every LIDAR_TOP key frame that the tables under root list."""
    versions = [path.parent for path in sorted(root.glob("v1.0-*/sample_data.json"))]
    if root / "v1.0-trainval" in versions:  # the mini set is a part of it
        versions = [version for version in versions if version.name != "v1.0-mini"]
    for version in versions:
        val = _MINI_VAL_SCENES if version.name == "v1.0-mini" else VAL_SCENES
        try:
            for scan in _key_frames(version):
                split = "val" if scan.group in val else "train"
                yield "test" if version.name == "v1.0-test" else split, scan
        except KeyError as error:
            raise ValueError(
                f"the tables in {version} lack {error}; unpack the metadata again"
            ) from None


def _key_frames(version: Path) -> Iterator[Scan]:
    root = version.parent
    names = {row["token"]: row["name"] for row in _table(version, "scene")}
    scenes = {row["token"]: names[row["scene_token"]] for row in _table(version, "sample")}
    labelled = _table(version, "lidarseg") if (version / "lidarseg.json").exists() else []
    labels = {row["sample_data_token"]: root / row["filename"] for row in labelled}
    for row in _table(version, "sample_data"):
        if row["is_key_frame"] and "LIDAR_TOP" in row["filename"]:
            token, scene = row["token"], scenes[row["sample_token"]]
            yield Scan(NUSCENES, root / row["filename"], labels.get(token), scene, token)


def _table(version: Path, name: str) -> list[dict[str, Any]]:
    path = version / f"{name}.json"
    try:
        return json.loads(path.read_bytes())
    except json.JSONDecodeError as error:
        raise ValueError(f"{path} is not valid JSON ({error}); unpack it again") from None
