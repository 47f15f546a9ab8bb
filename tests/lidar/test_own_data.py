"""The commands on a user's own sensor, classes and folder, and on files that change."""

import json
import shutil

import numpy as np
import pytest
import torch
from click.testing import CliRunner

from gmm_nig.lidar import fingerprints, runs, tables
from gmm_nig.lidar.cli import app
from gmm_nig.lidar.datasets import SEMANTICKITTI, find_scans, read_classes
from gmm_nig.lidar.segmenter import Segmenter

TINY = ["--backbone=small", "--width=64", "--crop=32", "--batch-size=2", "--logger=none"]
CLASSES = r"""
labels: {0: void, 10: car, 30: person, 40: road, 48: sidewalk, 50: $\wall$, 51: no, 70: plant}
color_map: {40: [255, 0, 16]}
learning_map: {0: 0, 10: 1, 30: 1, 40: 2, 48: 2, 72: 2, 50: 3, 51: 3, 80: 3, 81: 3, 70: 4, 71: 4}
learning_map_inv: {1: 10, 2: 40, 3: 50, 4: 70}
learning_ignore: {0: True, 1: True, 2: False}
split: {train: [0, 1, 2, 010], valid: [3]}
"""


def run(*arguments):
    done = CliRunner().invoke(app, [*map(str, arguments), "--json"], catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return json.loads(done.stdout)


def classes(folder, text=CLASSES):
    (folder / "classes.yaml").write_text(text)
    return folder / "classes.yaml"


@pytest.fixture
def flat(streets, tmp_path):
    (folder := tmp_path / "flat").mkdir()
    for scan in find_scans(streets, "00,01,02"):
        shutil.copy(scan.path, folder / f"{scan.group}.bin")
        shutil.copy(scan.label_path, folder / f"{scan.group}.label")
    return folder


def test_a_file_of_classes(tmp_path):
    own = SEMANTICKITTI.with_classes(read_classes(classes(tmp_path)))
    assert own.names == ["unlabeled", "road", r"$\wall$", "plant"]
    assert own.to_classes(torch.tensor([0, 30, 72, 81, 71, 11])).tolist() == [0, 0, 1, 2, 3, -1]
    assert own.to_raw(torch.arange(4)).tolist() == [0, 40, 50, 70]
    assert own.categories[1].colour == "#1000ff"

    bare = SEMANTICKITTI.with_classes(read_classes(classes(tmp_path, "labels: {0: floor, 5: no}")))
    assert bare.names == ["unlabeled", "floor", "no"]
    assert bare.to_classes(torch.tensor([0, 5])).tolist() == [1, 2]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("- car", "expected `labels:`"),
        ("labels: {0: a", "line 1"),
        ("labels: [a, b]", "key: value"),
        ("labels: {car: 1, road: 2}", "whole numbers"),
        ("labels: {1: a, 2: a}", "distinct names"),
        ("labels: {1: a}\nlearning_map: {1: 1, 2: 2}", "name for id 2"),
        ("labels: {1: a, 2: b}\ncolor_map: {1: red}", "blue, green, red"),
        ("labels: {1: a, 2: b}\nlearning_ignore: {1: maybe}", "True or False"),
        ("labels:\n  1: a\n  2: b\n  1: c", "got 1 again on line 4"),
        ("labels: {10: a, 2: b, 010: c}", "got 010 again"),
        ("labels: {1: a, 2: b}\nlabels: {3: c, 4: d}", "got labels again"),
        ("labels: {1: a, 2: b}\nlearning_ingore: {1: True}", "the key learning_ignore"),
        ("labels: {1: a, 2: b}\nColour_map: {}", "the key color_map"),
        ("labels: {1: a, 2: b}\nlearning_ignore: {7: True}", "not raw ids"),
        ("labels: {1: a, 2: b}\nlearning_map_inv: {1: 2}", "class 1's ids"),
        ("", "expected `labels:`"),
        ("labels: {1: a, 2: b}\nsplit: {train: [1], valid: [1]}", "one split"),
    ],
)
def test_a_bad_file_of_classes(tmp_path, text, cause):
    with pytest.raises(ValueError, match=rf"classes\.yaml .*{cause}"):
        read_classes(classes(tmp_path, text))


def test_an_unknown_key_is_named(tmp_path):
    with pytest.warns(UserWarning, match="'void' is not read"):
        own = read_classes(classes(tmp_path, "name: mine\nlabels: {1: a, 2: b}\nvoid: [1]"))
    assert len(own["categories"]) == 3


def test_the_model_keeps_its_sensor_and_classes(streets, tmp_path):
    sensor = ["--height=32", "--fov-up=5", "--fov-down=-27", "--classes", classes(tmp_path)]
    trained = run("train", "--data", streets, "--out", tmp_path, *TINY, "--steps=25", *sensor)
    assert trained["summary"].startswith("Trained on 2 scans from 2 sequences (00, 01).")
    (tmp_path / "classes.yaml").unlink()
    grid = Segmenter.load(tmp_path).config.sensor
    assert (grid.height, grid.fov_up, grid.fov_down) == (32, 5, -27)

    scored = run("evaluate", tmp_path, "--data", streets)
    assert list(scored["classes"]) == ["road", r"$\wall$", "plant"]
    assert list(scored["worst"]) == ["03/000000"]
    assert scored["accuracy"] > 0.7

    predict = ["predict", tmp_path, "--data", streets, "--split=08", "--out", tmp_path / "out"]
    with pytest.raises(ValueError, match="--fov-up 3 "):
        run(*predict, "--fov-up=-10")
    assert not (tmp_path / "out").exists()
    done = run(*predict, "--fov-up=-10", "--max-lost=1", "--width=16", "--format=submission")
    assert done["coverage"]["clamped"] > 1000
    assert set(np.fromfile(done["files"][0], "<u4")) <= {40, 50, 70}


def test_scoring_on_another_datasets_ids(segmenter, streets, tmp_path):
    segmenter.save(tmp_path / "model.pt")
    (scan,) = find_scans(shutil.copytree(streets / "sequences/08", tmp_path / "08"))
    evaluate = ["evaluate", tmp_path, "--data", tmp_path / "08"]
    expected = run(*evaluate)
    (119 - scan.labels().numpy()).astype("<u4").tofile(scan.label_path)
    ids = json.dumps({"labels": {119 - n: name for n, name in enumerate(SEMANTICKITTI.names)}})
    assert run(*evaluate, "--classes", classes(tmp_path, ids))["classes"] == expected["classes"]
    with pytest.raises(ValueError, match="among the model's"):
        run(*evaluate, "--classes", classes(tmp_path))


def test_evaluate_leaves_out_what_the_model_was_fitted_on(flat, streets, tmp_path):
    run("train", "--data", flat, "--out", tmp_path, *TINY, "--steps=2", "--method=temperature")
    moved = flat.rename(tmp_path / "moved")
    with pytest.raises(ValueError, match="all 3 scans from folder moved"):
        run("evaluate", tmp_path, "--data", moved)
    forced = run("evaluate", tmp_path, "--data", moved, "--split=all")
    assert "trained or calibrated on 3 of them" in forced["summary"]
    (new,) = find_scans(streets, "08")
    shutil.copy(new.path, moved), shutil.copy(new.label_path, moved)
    scored = run("evaluate", tmp_path, "--data", moved)
    assert scored["scans"] == 1
    assert "Left out 3" in scored["summary"]


def test_corrected_labels_train_a_new_network(flat, tmp_path):
    train = ["train", "--data", flat, "--out", tmp_path, *TINY, "--steps=2", "--method=softmax"]
    before = Segmenter.load(run(*train)["model"]).method.net.classifier.weight
    np.full_like(np.fromfile(flat / "00.label", "<u4"), 10).tofile(flat / "00.label")
    after = Segmenter.load(run(*train, "--overwrite")["model"]).method.net.classifier.weight
    assert not torch.equal(before, after)


def test_a_fingerprint_follows_contents_and_not_the_folder(flat, tmp_path):
    scans = find_scans(flat)
    first = fingerprints.fingerprint(scans)
    copy = find_scans(shutil.copytree(flat, tmp_path / "elsewhere/flat"))
    assert fingerprints.fingerprint(copy) == first
    content = bytearray(scans[1].path.read_bytes())
    content[len(content) // 2] ^= 1
    scans[1].path.write_bytes(content)
    assert fingerprints.fingerprint(scans) != first


def test_a_files_hash_is_the_one_that_saved_models_hold(tmp_path):
    (tmp_path / "a.bin").write_bytes(b"abc")
    assert fingerprints.hash_files([tmp_path / "a.bin"]) == ["ba7816bf8f01cfea"]  # SHA-256


def test_compare_follows_the_source(streets, tmp_path, monkeypatch):
    (source := tmp_path / "package/lidar").mkdir(parents=True)
    monkeypatch.setattr(fingerprints, "_PACKAGE", source.parent)
    monkeypatch.setattr(runs, "source_fingerprint", fingerprints.source_fingerprint.__wrapped__)
    monkeypatch.setitem(tables.TABLES, "methods", {"plain": {"method": "softmax"}})

    def kept_after_editing(name):
        (source / name).write_text("changed = True")
        run("compare", "--data", streets, "--out", tmp_path, *TINY, "--steps=2", "--seeds=1")
        return [len(list(tmp_path.glob(f"{part}/*"))) for part in ("networks", "results")]

    assert kept_after_editing("cli.py") == [1, 1]
    assert kept_after_editing("notes.md") == [1, 1]
    assert kept_after_editing("../losses.py") == [2, 2]
