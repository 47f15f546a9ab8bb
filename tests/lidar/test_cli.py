import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from click.testing import CliRunner

from gmm_nig.lidar import demo, tables, training
from gmm_nig.lidar.__main__ import main
from gmm_nig.lidar.cli import app
from gmm_nig.lidar.segmenter import Segmenter

COMMAND = [sys.executable, "-m", "gmm_nig.lidar"]
TINY = ["--backbone=small", "--width=64", "--crop=32", "--batch-size=2", "--accelerator=cpu"]


def run(*arguments):
    done = CliRunner().invoke(app, [*map(str, arguments), "--json"], catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return json.loads(done.stdout)


@pytest.mark.parametrize("command", ["demo", "train", "evaluate", "compare", "predict"])
def test_help_has_an_example(command):
    assert f"Example: gmm-nig {command}" in CliRunner().invoke(app, [command, "--help"]).output


def test_train_evaluate_predict(streets, tmp_path):
    train = ["train", "--data", streets, "--out", tmp_path, *TINY, "--epochs", 10]
    trained = run(*train, "--set", "components=2")
    assert trained["config"]["steps"] == 25
    assert "Held out 3 scans from 3 sequences" in trained["summary"]

    scored = run("evaluate", tmp_path, "--data", streets, "--knn")
    assert list(scored["worst"]) == ["08/000000"]
    assert scored["accuracy"] > 0.4
    assert run("evaluate", tmp_path, "--data", streets, "--knn")["report"] == scored["report"]

    scan = streets / "sequences/03/velodyne/000000.bin"
    done = run("predict", tmp_path / "model.pt", "--data", scan, "--out", tmp_path)
    arrays = np.load(*done["files"])
    assert len(arrays["trust"]) == scan.stat().st_size // 16
    assert done["drift"] == {"03/000000": arrays["drift"][0]}

    before = (tmp_path / "model.pt").read_bytes()
    with pytest.raises(ValueError, match="--overwrite"):
        run(*train)
    with pytest.raises(ValueError, match="--overwrite"):
        run("evaluate", tmp_path, "--data", streets, "--report", scored["report"])
    (tmp_path / "link.html").symlink_to("model.pt")
    for report in tmp_path / "model.pt", tmp_path / "link.html", scan:
        with pytest.raises(ValueError, match=r"end in \.html"):
            run("evaluate", tmp_path, "--data", streets, "--report", report, "--overwrite")
    with pytest.raises(ValueError, match="is a folder"):
        run("evaluate", tmp_path, "--data", streets, "--report", tmp_path, "--overwrite")
    assert (tmp_path / "model.pt").read_bytes() == before


def test_unlabelled_scans_get_an_expected_accuracy_and_a_drift(wrapped, streets, tmp_path):
    wrapped.save(tmp_path / "model.pt")
    data = shutil.copytree(streets / "sequences/08/velodyne", tmp_path / "08")
    labelled, bare = (run("evaluate", tmp_path, "--data", folder) for folder in (streets, data))
    assert "accuracy" not in bare
    assert bare["expected_accuracy"] == labelled["expected_accuracy"]
    line = f"{labelled['drift']['08/000000']:.1f}  08/000000\n"
    for command in ["evaluate"], ["predict", "--out", str(tmp_path / "out")]:
        assert line in CliRunner().invoke(app, [*command, str(tmp_path), f"--data={data}"]).stdout


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("train --method best", "method to be one of"),
        ("train --set colour=red", "does not take"),
        ("train --set components", "NAME=VALUE"),
        ("train --calibration none", "there are none"),
        ("train --calibration all", "no scans are left"),
        ("train --epochs 0", "steps above 0"),
        ("train --fov-up -30", "fov_down < fov_up"),
        ("train --height 0", "expected an image"),
        ("train --fov-up -10", "outside the field of view"),
        ("compare --split 00", "also used for training"),
        ("compare --table best", "table to be one of"),
    ],
)
def test_mistakes_are_refused_before_any_work(streets, tmp_path, flags, message):
    with pytest.raises(ValueError, match=message):
        run(*flags.split(), "--data", streets, "--out", tmp_path, *TINY)
    assert not list(tmp_path.iterdir())


def test_a_diverged_run_is_not_kept_as_finished(streets, tmp_path):
    flags = ["--method=softmax", "--lr=1e30", "--steps=4"]
    with pytest.raises(ValueError, match="diverged"):
        run("train", "--data", streets, "--out", tmp_path, *TINY, *flags)
    assert not list(tmp_path.rglob("*.pt"))


def test_an_error_is_one_line(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["gmm-nig", "evaluate", str(tmp_path), f"--data={tmp_path}"])
    with pytest.raises(SystemExit, match=r"^error: .* does not exist.*\Z"):
        main()


@pytest.mark.filterwarnings("default:using the scans")
def test_a_warning_is_one_line(segmenter, streets, tmp_path, monkeypatch, capsys):
    segmenter.save(tmp_path / "model.pt")
    data = shutil.copytree(streets / "sequences/08", tmp_path / "08")
    shutil.copy(data / "velodyne/000000.bin", data / "loose.bin")
    flags = [f"--data={data}", f"--out={tmp_path / 'out'}"]
    monkeypatch.setattr(sys, "argv", ["gmm-nig", "predict", str(tmp_path), *flags])
    with pytest.raises(SystemExit, match="0"):
        main()
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("warning: using the scans") and "loose.bin" in line


def test_compare_keeps_finished_runs(streets, tmp_path, monkeypatch):
    rows = {"plain": {"method": "softmax"}, "scaled": {"method": "temperature"}}
    monkeypatch.setitem(tables.TABLES, "methods", rows)
    compare = ["compare", "--data", streets, "--out", tmp_path, *TINY, "--steps", 4, "--seeds", 2]
    done = CliRunner().invoke(app, [*map(str, compare), "--json"], catch_exceptions=False)
    first = json.loads(done.stdout)
    assert "Network 2 of 2 (softmax, seed 1): step 4 of 4" in done.stderr
    assert "Row 2 of 2: scaled" in done.stderr
    assert "come from only 3 sequences" in first["summary"]
    plain, scaled = first["tables"]["methods"].values()
    assert len(list(tmp_path.glob("networks/*"))) == 2
    assert plain[0]["nll"] != plain[1]["nll"]
    assert plain[0]["nll"] != scaled[0]["nll"]
    assert plain[0]["accuracy"] == pytest.approx(scaled[0]["accuracy"], abs=1e-3)

    monkeypatch.setattr(training, "train_network", None)
    assert run(*compare, "--knn") != first
    monkeypatch.setattr(tables, "evaluate", None)
    assert run(*compare) == first


def test_a_broken_run_resumes_to_the_same_model(streets, tmp_path, monkeypatch):
    train = ["train", "--data", streets, *TINY, "--steps", "12", "--checkpoint-every", "5"]
    steps, step = [], training._Training.training_step

    def counted(module, *batch):
        steps.append(module.global_step)
        if len(steps) == 8:
            raise MemoryError
        return step(module, *batch)

    monkeypatch.setattr(training._Training, "training_step", counted)
    with pytest.raises(MemoryError):
        run(*train, "--out", tmp_path / "broken")
    resumed = run(*train, "--out", tmp_path / "broken")
    assert steps == [*range(8), *range(5, 12)]
    unbroken = run(*train, "--out", tmp_path / "unbroken")
    states = [Segmenter.load(result["model"]).state_dict() for result in (resumed, unbroken)]
    torch.testing.assert_close(*states)


def test_two_processes(streets, tmp_path):
    train = ["train", "--data", streets, "--out", tmp_path, *TINY, "--steps", "8", "--json"]
    done = subprocess.run([*COMMAND, *train, "--devices", "2"], capture_output=True, timeout=300)
    assert done.returncode == 0, done.stderr.decode()
    assert done.stderr.count(b"step 8 of 8") == 1  # only one process reports
    assert len(Segmenter.load(json.loads(done.stdout)["model"]).used) == 8


def test_the_demo_shows_clean_and_shifted_scans(tmp_path, monkeypatch):
    monkeypatch.setattr(demo, "_STREETS", 6)
    command = "demo", "--out", tmp_path, "--steps=30", "--width=64"
    first = run(*command)
    assert first["summary"].startswith("Simulated")
    assert (tmp_path / "picture.png").read_bytes().startswith(b"\x89PNG")
    assert "simulated faults" in (tmp_path / "report-shifted.html").read_text("utf-8")
    for title in "Softmax", "GMM-NIG":
        assert first["shifted"][title]["accuracy"] < first["results"][title]["accuracy"]
    monkeypatch.setattr(training, "train_network", None)
    assert run(*command)["results"]["GMM-NIG"]["nll"] == first["results"]["GMM-NIG"]["nll"]


def test_the_demo_takes_the_flags_that_its_errors_name(streets, tmp_path):
    command = "demo", "--data", streets, "--out", tmp_path, "--steps=2", "--width=32"
    with pytest.raises(ValueError, match="--fov-up 3 --fov-down -25"):
        run(*command, "--fov-up=-10")
    ids = {raw: f"class {raw}" for raw in range(100)}
    ground = {raw: 1 + (raw in (40, 48, 72)) for raw in ids}
    (path := tmp_path / "classes.yaml").write_text(f"labels: {ids}\nlearning_map: {ground}")
    done = run(*command, "--fov-up=4", "--fov-down=-26", "--height=32", "--classes", path)
    assert list(done["shifted"]["Softmax"]["classes"]) == ["class 0", "class 40"]
    assert Segmenter.load(done["model"]).config.sensor.height == 32
