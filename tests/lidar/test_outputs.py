import copy
import json
import math
import shutil
from dataclasses import replace
from zipfile import ZipFile

import laspy
import numpy as np
import pytest
import torch
from sklearn import metrics
from toys import unresolved

from gmm_nig import formulas as f
from gmm_nig.lidar import tables
from gmm_nig.lidar.datasets import SEMANTICKITTI, find_scans
from gmm_nig.lidar.evaluation import assess, evaluate
from gmm_nig.lidar.segmenter import Segmenter
from gmm_nig.lidar.writers import write_predictions


@pytest.fixture
def sweeps(tmp_path):
    points = np.column_stack([np.random.default_rng(0).normal(0, 9, (99, 3)), np.ones((99, 2))])
    points[0] = 0
    points.astype("f4").tofile(tmp_path / "token.pcd.bin")
    np.array([17, 24, 0] * 33, "u1").tofile(tmp_path / "token_lidarseg.bin")
    return find_scans(tmp_path)


@pytest.mark.parametrize("refine", [False, True])
def test_bad_points_keep_their_place_with_no_confidence(segmenter, streets, refine):
    points = find_scans(streets)[0].points()
    bad = torch.tensor([[0, 0, 0, 0.5], [math.nan, 1, 1, 0.5]])
    clean = segmenter.predict(points, refine)
    dirty = segmenter.predict(torch.cat([bad, points, points[:9]]), refine)
    for field in "labels", "probs", "confidence", "entropy", "novelty":
        got, expected = getattr(dirty, field), getattr(clean, field)
        torch.testing.assert_close(got[2:], torch.cat([expected, expected[:9]]))
    assert dirty.labels[:2].tolist() == [0, 0]
    assert dirty.confidence[:2].tolist() == pytest.approx([1 / 19] * 2)
    assert dirty.novelty[:2].isposinf().all()
    assert (clean.labels > 0).all()


def test_scores_against_scikit_learn(segmenter, streets):
    scans = find_scans(streets, "06,07,08")
    result = evaluate(segmenter, scans)
    pairs = [(segmenter.predict(scan.points()), scan.labels()) for scan in scans]
    outputs = [(out.labels, out.probs, out.confidence, truth) for out, truth in pairs]
    labels, probs, confidence, truth = map(torch.cat, zip(*outputs, strict=True))
    iou = metrics.jaccard_score(truth, labels, labels=range(1, 20), average=None, zero_division=0)
    assert result["miou"] == pytest.approx(iou.mean())
    assert result["miou_present"] == pytest.approx(iou[truth.unique() - 1].mean())
    exact = metrics.roc_auc_score(labels != truth, -confidence)
    bound = unresolved(confidence.logit(1e-7), labels != truth, 0.001)
    assert result["auroc"] == pytest.approx(exact, abs=bound) and bound < 0.01
    own = probs[range(len(truth)), truth].numpy()
    assert result["nll"] == pytest.approx(-np.log(own).mean(), rel=1e-5)
    assert sum(band["count"] for band in result["ranges"].values()) == len(truth)
    assert list(result["worst"].values()) == sorted(result["worst"].values(), reverse=True)
    json.dumps(result, allow_nan=False)


def test_the_papers_tables_rank_errors_by_entropy(
    segmenter, workspace, tiny, streets, monkeypatch
):
    monkeypatch.setitem(tables.TABLES, "methods", {"plain": {"method": "softmax"}})
    (scan,) = scans = find_scans(streets, "08")
    (result,) = tables.compare(["methods"], tiny, workspace, scans, 1)["methods"]["plain"]
    out = segmenter.predict(scan.points())
    wrong = out.labels != scan.labels()
    for key, score in ("auroc", metrics.roc_auc_score), ("aupr", metrics.average_precision_score):
        assert result[key] == pytest.approx(score(wrong, out.entropy), abs=1e-5)


def test_nuscenes_skips_absent_classes(tiny, sweeps):
    result = evaluate(Segmenter(replace(tiny, dataset="nuscenes")), sweeps)
    defined = [row["iou"] for row in result["classes"].values() if row["iou"] is not None]
    assert len(defined) < 16
    assert result["miou"] == pytest.approx(np.mean(defined))
    assert result["count"] == 66


def test_a_model_predicts_the_sweeps_of_another_dataset(segmenter, sweeps, tmp_path):
    (scan,) = find_scans(tmp_path, benchmark=segmenter.config.benchmark)
    assert torch.equal(scan.points(), sweeps[0].points())
    (file,), _ = write_predictions(segmenter, [scan], tmp_path / "out", ["npz"])
    assert len(np.load(file)["labels"]) == 99


def test_every_format_holds_the_prediction(segmenter, streets, tmp_path):
    (scan,) = find_scans(streets, "08")
    write_predictions(segmenter, [scan], tmp_path, ["npz", "ply", "submission"])
    expected = segmenter.predict(scan.points())

    header, body = (tmp_path / "08/000000.ply").read_bytes().split(b"end_header\n")
    fields = [line.split()[1:] for line in header.decode().splitlines() if "property" in line]
    ply = np.frombuffer(body, [(name, {"float": "<f4", "uchar": "u1"}[t]) for t, name in fields])
    npz = np.load(tmp_path / "08/000000.npz")
    assert f"element vertex {len(ply)}\n" in header.decode()
    assert np.array_equal(ply["z"], scan.points()[:, 2])
    assert np.array_equal(ply["scalar_label"], expected.labels)
    assert np.array_equal(npz["labels"], expected.labels)
    for name in "confidence", "entropy", "novelty":
        assert np.array_equal(npz[name], getattr(expected, name))
        assert np.array_equal(ply[f"scalar_{name}"], npz[name])

    with ZipFile(tmp_path / "submission.zip") as archive:
        *folders, file = archive.namelist()
        raw = np.frombuffer(archive.read(file), "<u4")
    assert folders == ["sequences/", "sequences/08/", "sequences/08/predictions/"]
    assert torch.equal(SEMANTICKITTI.to_classes(torch.tensor(raw.astype(int))), expected.labels)

    with pytest.raises(ValueError, match="--overwrite"):
        write_predictions(segmenter, find_scans(streets), tmp_path, ["npz"])
    assert not (tmp_path / "00").exists()


def test_a_submission_does_not_call_invalid_points_cars(segmenter, tmp_path):
    np.array([[0, 0, 0, 0], [9, 1, -1, 0.5]], "f4").tofile(tmp_path / "a.bin")
    (file, _), _ = write_predictions(segmenter, find_scans(tmp_path), tmp_path, ["submission"])
    assert (np.fromfile(file, "<u4") > 0).tolist() == [False, True]


def test_a_prediction_never_replaces_or_joins_the_scans(segmenter, streets, tmp_path):
    write_predictions(segmenter, find_scans(streets, "08"), tmp_path, ["ply"])
    shutil.copytree(streets / "sequences/07", tmp_path / "07")
    before = sorted(tmp_path.rglob("*"))
    cases = ("08", "ply", "replace the input"), ("08", "laz", "among"), ("07", "npz", "among")
    for folder, kind, message in cases:
        scans = find_scans(tmp_path / folder)
        with pytest.raises(ValueError, match=message):
            write_predictions(segmenter, scans, tmp_path, [kind], overwrite=True)
    assert sorted(tmp_path.rglob("*")) == before


def test_a_scans_own_fields_reach_its_prediction(segmenter, sweeps, tmp_path):
    (file,), _ = write_predictions(segmenter, sweeps, tmp_path / "out", ["laz"])
    las = laspy.read(file)
    assert np.array_equal(las.ring, sweeps[0].cloud().fields["ring"])
    assert np.array_equal(las.label, segmenter.predict(sweeps[0].points()).labels)


def test_nuscenes_submission(tiny, sweeps, tmp_path):
    segmenter = Segmenter(replace(tiny, dataset="nuscenes"))
    write_predictions(segmenter, sweeps, tmp_path / "out", ["submission"], split="val")
    with ZipFile(tmp_path / "out/submission.zip") as archive:
        labels = np.frombuffer(archive.read("lidarseg/val/token_lidarseg.bin"), "u1")
        meta = json.loads(archive.read("val/submission.json"))["meta"]
    assert len(labels) == 99
    assert 1 <= labels.min() <= labels.max() <= 16
    assert [name for name in meta if meta[name]] == ["use_lidar"]
    assert len(meta) == 5


def test_names_stay_text_in_the_report(segmenter, streets, tmp_path):
    name = "<img src=x onerror=a()> $\\oops$ {{ 7 }}"
    scans = find_scans(shutil.copytree(streets / "sequences/08", tmp_path / name))
    assess(segmenter, scans)[0].save(tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text("utf-8")
    assert "<h3>&lt;img src=x onerror=a()&gt; $\\oops$ {{ 7 }}/000000" in page
    assert page.count("<img") == page.count('<img src="data:image/png') == 12


@pytest.mark.parametrize("refine", [False, True])
def test_a_wrapped_model_is_shown_beside_its_own_softmax(segmenter, wrapped, streets, refine):
    scans = find_scans(streets, "08")
    baselines = assess(wrapped, scans, refine=refine)[1]["baselines"]
    expected = evaluate(segmenter, scans, refine=refine)
    assert list(baselines) == ["Softmax", "Temperature"]
    for key in "miou", "nll", "aurc", "expected_accuracy":
        assert baselines["Softmax"][key] == pytest.approx(expected[key], 1e-4)


def test_points_get_their_pixels_label_trust_and_drift(wrapped, streets):
    wrapped = copy.deepcopy(wrapped)
    readout = wrapped.method.uq.head.readout
    readout.shared[f.FAR], readout.classwise[0, f.FREQUENCY] = (
        0,
        50,
    )  # many fade, to the first class
    readout.restrict(readout.classwise[:, f.PRESENT] > 0, True)
    points = find_scans(streets, "08")[0].points()
    points[0] = 0
    view, out = wrapped.project(points), wrapped.predict(points)
    grid = wrapped.method.predict(view.image[None]).take(view.pixel[1:])
    assert (out.labels != out.probs.argmax(1))[1:].any()  # the fade has lifted other classes
    assert torch.equal(out.labels[1:], grid.labels + 1)
    for field in "confidence", "novelty", "trust", "drift":
        torch.testing.assert_close(getattr(out, field)[1:], getattr(grid, field))
    assert (out.labels[0], out.trust[0], out.drift[0]) == (0, 0, grid.drift[0])


def test_a_wrong_checkpoint_is_named(segmenter, tmp_path):
    path = tmp_path / "model.pt"
    with pytest.raises(ValueError, match="does not exist"):
        Segmenter.load(tmp_path)
    segmenter.save(path)
    whole = path.read_bytes()
    for content in b"", b"text", whole[: len(whole) // 2]:
        path.write_bytes(content)
        with pytest.raises(ValueError, match="is damaged"):
            Segmenter.load(path)
    torch.save({"format": 99}, path)
    with pytest.raises(ValueError, match="format 99"):
        Segmenter.load(path)
