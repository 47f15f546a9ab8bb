import json
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch

from gmm_nig.lidar import read_points
from gmm_nig.lidar.datasets import (
    BENCHMARKS,
    FALLING_SNOW,
    NUSCENES,
    SEMANTICKITTI,
    find_scans,
)
from gmm_nig.lidar.datasets.nuscenes import VAL_SCENES
from gmm_nig.lidar.io.sweeps import MAX_POINTS
from gmm_nig.lidar.runs import hold_out


def sweep(count=64):
    rng = np.random.default_rng(0)
    xyz, intensity = rng.normal(0, 10, (count, 3)), rng.integers(0, 256, count)
    return np.column_stack([xyz, intensity, np.arange(count) % 32]).astype("f4")


def write_nuscenes(root, version, scenes):
    """A key frame, a sweep between key frames and a camera image for each scene."""
    tables = {"scene": [], "sample": [], "sample_data": [], "lidarseg": []}
    for name in scenes:
        tables["scene"].append({"token": f"t{name}", "name": name})
        tables["sample"].append({"token": f"s{name}", "scene_token": f"t{name}"})
        for token, folder, key in [("d", "LIDAR_TOP", 1), ("e", "LIDAR_TOP", 0), ("f", "CAM", 1)]:
            row = {"token": token + name, "sample_token": f"s{name}", "is_key_frame": bool(key)}
            tables["sample_data"].append(row | {"filename": f"{folder}/{token}{name}.pcd.bin"})
        tables["lidarseg"].append({"sample_data_token": f"d{name}", "filename": f"{name}.bin"})
        (root / "LIDAR_TOP").mkdir(exist_ok=True)
        sweep().tofile(root / f"LIDAR_TOP/d{name}.pcd.bin")
        np.full(64, 17, "u1").tofile(root / f"{name}.bin")
    if version == "v1.0-test":
        del tables["lidarseg"]
    (root / version).mkdir()
    for name, rows in tables.items():
        (root / version / f"{name}.json").write_text(json.dumps(rows))


@pytest.fixture
def sequence(streets, tmp_path):
    return shutil.copytree(streets / "sequences/08", tmp_path / "08")


def test_readers_need_no_extra():
    code = (
        "import sys;"
        "sys.modules.update(dict.fromkeys('lightning click matplotlib laspy'.split()));"
        "import gmm_nig.lidar.datasets, gmm_nig.lidar.segmenter, gmm_nig.lidar.evaluation;"
        "assert 'torchmetrics' not in sys.modules;"
        "from gmm_nig.lidar.__main__ import main; main()"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 1
    assert done.stderr.strip().endswith("pip install '.[lidar]'")


def test_class_maps():
    raw = torch.tensor([0, 52, 252, 255, 60, 259, 81, 7])
    assert SEMANTICKITTI.to_classes(raw).tolist() == [0, 0, 1, 8, 9, 5, 19, -1]
    assert (NUSCENES.to_classes(torch.arange(32)) >= 0).all()
    for benchmark in BENCHMARKS.values():
        labels = torch.arange(len(benchmark.categories))
        assert torch.equal(benchmark.to_classes(benchmark.to_raw(labels)), labels)


@pytest.mark.parametrize(
    "inside", ["", "sequences", "sequences/08", "sequences/08/velodyne", "sequences/08/labels/.."]
)
def test_every_level_of_the_layout_finds_the_scan(streets, inside):
    (scan,) = find_scans(streets / inside, "val")
    assert scan.name == "08/000000"
    assert len(scan.labels()) == len(scan.points())


def test_splits(streets):
    assert len(find_scans(streets)) == 9
    assert [scan.group for scan in find_scans(streets, "01, val,03/000000")] == ["01", "03", "08"]
    assert len(find_scans(streets, usual="train")) == 8
    assert len(find_scans(streets / "sequences/03", usual="val")) == 1
    with pytest.raises(ValueError, match="no scans for '42'"):
        find_scans(streets, "00,42")


@pytest.mark.parametrize(
    ("sizes", "held"),
    [
        ([45, 11, 46, 8, 3, 27, 11, 11, 16, 12], [3, 4, 6, 7]),  # as SemanticKITTI's, in hundreds
        ([1] * 40, [9, 19, 29, 39]),
        ([1] * 5, [3, 4]),
        ([1, 2], [0]),
        ([20], [0]),
    ],
)
def test_several_small_sequences_are_held_out(streets, sizes, held):
    scan = find_scans(streets)[0]
    scans = [replace(scan, group=f"{g:02}") for g, size in enumerate(sizes) for _ in range(size)]
    chosen = hold_out(scans)
    assert sorted({int(scan.group) for scan in chosen}) == held
    assert len(chosen) == (sum(sizes[group] for group in held) if len(sizes) > 1 else 2)


@pytest.mark.parametrize(
    ("used", "other"),
    [("velodyne/a.bin", "b.bin"), ("a.bin", "more/b.bin"), ("0/velodyne/a.bin", "b.bin")],
)
def test_scans_that_are_passed_over_are_named(tmp_path, used, other):
    for path in tmp_path / used, tmp_path / other:
        path.parent.mkdir(parents=True, exist_ok=True)
        sweep()[:, :4].tofile(path)
    with pytest.warns(UserWarning, match=rf"passing over 1 .*{other}"):
        assert [scan.key for scan in find_scans(tmp_path)] == ["a"]


def test_stray_files_are_passed_over(sequence):
    for name in "velodyne/._000000.bin", "velodyne/notes.txt", "calib.txt", "poses.txt":
        (sequence / name).write_text("stray")
    (sequence / "velodyne/folder.bin").mkdir()
    assert [scan.key for scan in find_scans(sequence)] == ["000000"]


def test_instance_ids_are_dropped_and_unknown_ids_refused(sequence):
    (scan,) = find_scans(sequence)
    labels, raw = scan.labels(), np.fromfile(scan.label_path, "u4")
    (raw | np.uint32(0xFFFF0000)).tofile(scan.label_path)
    assert torch.equal(scan.labels(), labels)
    np.full_like(raw, 7).tofile(scan.label_path)
    with pytest.raises(ValueError, match=r"holds ids \[7\]"):
        scan.labels()


@pytest.mark.parametrize("name", ["velodyne/000000.bin", "labels/000000.label"])
@pytest.mark.parametrize("kept", [0, -4])
def test_a_truncated_file_is_named(sequence, name, kept):
    path = sequence / name
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(ValueError, match=f"{name} has .* bytes"):
        find_scans(sequence)[0].labels()


def test_a_huge_scan_is_refused_unread(tmp_path):
    with open(tmp_path / "huge.bin", "wb") as file:
        file.truncate(16 * (MAX_POINTS + 1))
    with pytest.raises(ValueError, match="above the limit"):
        read_points(tmp_path / "huge.bin")


@pytest.mark.parametrize(
    ("array", "columns", "scale", "message"),
    [
        (sweep(), 4, 1, "5 floats a point"),
        (sweep(), 4, 255, "5 floats a point"),
        (sweep(65)[:, :4], 5, 255, "not a nuScenes sweep"),
        (sweep()[:, :4], 4, 1, "--intensity-scale"),
        (sweep()[:, :4] / 255, 4, 255, "--intensity-scale"),
    ],
)
def test_another_format_is_never_misread(tmp_path, array, columns, scale, message):
    array.tofile(tmp_path / "scan.bin")
    with pytest.raises(ValueError, match=message):
        read_points(tmp_path / "scan.bin", columns, scale)


def test_a_folder_of_two_formats_is_refused(tmp_path):
    for name in "a.bin", "b.pcd.bin":
        sweep().tofile(tmp_path / name)
    with pytest.raises(ValueError, match="mixes"):
        find_scans(tmp_path)


def test_nuscenes_tables(tmp_path):
    write_nuscenes(tmp_path, "v1.0-mini", ["scene-0553", "scene-0103"])
    assert [scan.group for scan in find_scans(tmp_path, "val")] == ["scene-0103"]

    write_nuscenes(tmp_path, "v1.0-trainval", ["scene-0001", "scene-0553", "scene-0103"])
    write_nuscenes(tmp_path, "v1.0-test", ["scene-0077"])
    assert len(VAL_SCENES) == 150
    assert [scan.key for scan in find_scans(tmp_path, "val")] == ["dscene-0553", "dscene-0103"]
    (train,), (test,) = find_scans(tmp_path, "train"), find_scans(tmp_path, "test")
    assert {NUSCENES.names[label] for label in train.labels()} == {"car"}
    assert np.array_equal(test.points()[:, 3], sweep()[:, 3] / 255)
    with pytest.raises(ValueError, match="no label file"):
        test.labels()

    (tmp_path / "v1.0-test/scene.json").write_text('[{"token"')
    with pytest.raises(ValueError, match=r"scene\.json is not valid JSON"):
        find_scans(tmp_path)


def test_real_files(real_data):
    kitti = find_scans(real_data / "semantickitti")
    sweeps = find_scans(real_data / "nuscenes")
    snow = find_scans(real_data / "wads", intensity_scale=255)
    assert (len(kitti), len(sweeps), len(snow)) == (33, 10, 2)
    for scan in *kitti, *sweeps, *snow:
        assert len(scan.points()) == len(scan.labels())
    assert (snow[0].raw_labels() == FALLING_SNOW).sum() > 1000
    with pytest.raises(ValueError, match="0 to 255, expected 0 to 1"):
        find_scans(real_data / "wads")[0].points()
    with pytest.raises(ValueError, match="5 floats a point"):
        read_points(sweeps[0].path, 4)
