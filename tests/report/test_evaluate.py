import copy
import gc
import math
import os
import subprocess
import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from sklearn import metrics
from torch import nn
from toys import C, D, blobs, convnet, images, mlp, train, unresolved

import gmm_nig
from gmm_nig.formulas import TEMPERATURE
from gmm_nig.metrics import Reliability


def scans(count, first=0, n=300):
    return [blobs(n, seed=seed) for seed in range(first, first + count)]


def wrapped():
    torch.manual_seed(0)
    uq = gmm_nig.wrap(train(mlp(), scans(1) * 60), sync=False)
    uq.fit(scans(4, 10), progress=False)
    return uq


@pytest.fixture(scope="module")
def uq():
    return wrapped()


class Coarse(nn.Module):
    """Its classifier runs at half the size of its input and output."""

    def __init__(self):
        super().__init__()
        self.net = convnet()

    def forward(self, x):
        return F.interpolate(self.net(F.avg_pool2d(x, 2)), x.shape[2:], mode="bilinear")


class Points(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = mlp()

    def forward(self, batch):
        return self.net(batch["feat"])


def test_a_report_on_the_scans_of_the_fit_says_that_it_is_optimistic(uq):
    assert not uq.evaluate(scans(5, 20)).notes
    assert "fitted on some of these scans" in str(uq.evaluate(scans(5, 20) + scans(1, 11)))


def test_scores_against_scikit_learn(uq):
    loader = scans(5, 20)
    report = uq.evaluate(loader)
    truth = torch.cat([labels for _, labels in loader])
    logits = torch.cat([uq.model(x) for x, _ in loader]).detach()
    outs = [uq.predict(x) for x, _ in loader]
    temperature = uq.head.readout.shared[TEMPERATURE]
    assert temperature > 1  # the model is overfitted
    expected = {
        "Softmax": (logits.softmax(1), logits.argmax(1)),
        "Temperature": ((logits / temperature).softmax(1), logits.argmax(1)),
        "GMM-NIG": (torch.cat([o.probs for o in outs]), torch.cat([o.labels for o in outs])),
    }
    assert list(report.scores) == list(expected)
    for title, (probs, labels) in expected.items():
        scores, confidence = report.scores[title], probs[range(len(labels)), labels]
        assert scores["nll"] == pytest.approx(F.nll_loss(probs.log(), truth).item(), 1e-5)
        assert scores["confusion"] == metrics.confusion_matrix(truth, labels).tolist()
        auroc = metrics.roc_auc_score(labels != truth, -confidence)
        assert scores["auroc"] == pytest.approx(
            auroc, abs=unresolved(confidence.logit(1e-7), labels != truth, 0.001)
        )
        stated = confidence[labels == 1].mean().item()
        assert scores["class_confidence"][1] == pytest.approx(stated, 1e-5)
        assert report.mean_confidence[title] == pytest.approx(confidence.mean().item(), 1e-5)
        assert f"{scores['nll']:.3f}" in str(report)
    drift = [out.drift[0].item() for out in outs]
    assert [row.drift for row in report.scans] == pytest.approx(drift)
    assert report.worst[0].row.accuracy == min(row.accuracy for row in report.scans)


def test_expected_accuracy_uses_no_labels(uq):
    loader = scans(6, 20)
    labelled, bare = uq.evaluate(loader), uq.evaluate([x for x, _ in loader])
    assert type(bare.expected_accuracy) is float
    assert bare.expected_accuracy == labelled.expected_accuracy
    assert bare.expected_accuracy == pytest.approx(
        labelled.scores["GMM-NIG"]["accuracy"], abs=0.04
    )
    assert not bare.scores
    assert not uq.evaluate([(x, torch.full_like(y, -100)) for x, y in loader]).scores
    mixed = uq.evaluate([loader[0][0], *loader[1:]])
    assert mixed.scores["Softmax"]["count"] == 1500
    assert math.isnan(mixed.scans[0].accuracy)


def test_a_shifted_scan_is_named(uq):
    loader = [x for x, _ in scans(6, 20)]
    loader[4] = loader[4] + 6
    text = str(uq.evaluate(loader))
    assert "alarm rang on 1 of 6 scans (scan 4)" in text
    assert "drifted" not in str(uq.evaluate(loader[:4]))
    assert "Most doubtful: scan 4 " in text


def test_broken_points_and_empty_scans(uq):
    (x, labels), *rest = scans(2, 20)
    x[:7] = math.nan
    report = uq.evaluate([(x, labels), (x[:7], labels[:7]), *rest])
    assert [row.points for row in report.scans] == [293, 0, 300]
    assert "Left out 14 points" in str(report)
    assert report.scores["Softmax"]["count"] == 593
    assert 0 < report.expected_accuracy < 1


def test_mistakes_are_named(uq):
    with pytest.raises(ValueError, match="used up"):
        uq.evaluate(iter([]))
    with pytest.raises(ValueError, match="3 class_names, received 2"):
        uq.evaluate(scans(1), class_names=["a", "b"])
    with pytest.raises(ValueError, match="3 class_names, received 2"):
        uq.evaluate(scans(1), class_names={1: "a", 2: "b", 3: "c"})
    assert uq.evaluate(scans(1), class_names={2: "c", 0: "a", 1: "b"}).class_names == list("abc")
    with pytest.raises(gmm_nig.NotFittedError):
        gmm_nig.wrap(mlp()).evaluate(scans(1))


def test_images_are_scored_at_their_own_size_and_within_the_mask():
    model, loader = Coarse(), [images(seed=seed) for seed in range(3)]
    mask = (torch.arange(24) < 19).expand(2, 16, 24)
    uq = gmm_nig.wrap(model, mask=lambda x: mask)
    uq.fit([x for x, _ in loader], progress=False)
    report = uq.evaluate(loader)
    assert list(report.scores) == ["Softmax", "GMM-NIG"]  # no labels, so no temperature
    points = report.scans[0].points
    assert len(report.scans) == 6
    assert points in (16 * 18, 16 * 19)  # the last column shares a cell with a masked one
    expected = Reliability(C)
    for x, labels in loader:
        expected.update(model(x).softmax(1)[..., : points // 16], labels[..., : points // 16])
    assert report.scores["Softmax"]["nll"] == pytest.approx(expected.compute()["nll"].item(), 1e-5)
    assert uq.evaluate([x for x, _ in loader]).expected_accuracy == report.expected_accuracy


def test_a_concatenated_batch_is_split_into_its_scans():
    def batch(parts):
        x, labels = map(torch.cat, zip(*parts, strict=True))
        ends = torch.tensor([len(labels) for _, labels in parts]).cumsum(0)
        return {"feat": x, "coord": 3 * x[:, :3], "offset": ends, "segment": labels}

    parts = [blobs(n, seed=n) for n in (200, 300, 400)]
    uq = gmm_nig.wrap(Points(), ignore_index=0)
    uq.fit([batch(parts)], progress=False)
    together, apart = uq.evaluate([batch(parts)]), uq.evaluate([batch([p]) for p in parts])
    assert [row.points for row in together.scans] == [200, 300, 400]
    for a, b in zip(together.scans, apart.scans, strict=True):
        assert (a.drift, a.accuracy) == pytest.approx((b.drift, b.accuracy), abs=1e-3)
    assert together.scores["Softmax"]["count"] == sum((labels > 0).sum() for _, labels in parts)
    assert not any(row[0] for row in together.scores["Softmax"]["confusion"])
    assert together.worst[0].views[0].metres > 1


def test_a_converted_model_is_left_as_it_was():
    model = mlp()
    uq = gmm_nig.replace_classifier(model)
    train(model, scans(20), lambda _, labels: uq.loss(labels))
    before = copy.deepcopy(model.state_dict())
    report = uq.evaluate(
        [{"x": x, "y": y} for x, y in scans(2)], lambda m, b: (m(b["x"]), b["y"])[1]
    )
    assert report.scores["GMM-NIG"]["accuracy"] > 0.8
    assert model.training
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_an_added_class_is_scored(uq):
    uq, (x, labels) = copy.deepcopy(uq), blobs(300, seed=30)
    gmm_nig.add_class(uq, [(x + 9, labels == 0)])
    report = uq.evaluate([(x, labels), (x[labels == 0] + 9, labels[labels == 0] + C)])
    assert report.scores["GMM-NIG"]["iou"][C] > 0.5
    assert "added classes" in str(report)


def test_a_model_with_no_logits_has_no_baseline():
    model = nn.Sequential(nn.Linear(D, D))
    uq = gmm_nig.wrap(model, "0", features=lambda out: out, in_features=D, num_classes=C)
    uq.fit(scans(2), progress=False)
    assert list(uq.evaluate(scans(2, 5)).scores) == ["GMM-NIG"]


def test_no_scan_is_kept(uq):
    held = []

    def loader():
        for index in range(12):
            if index in (3, 11):
                shapes = [o.shape[:1] for o in gc.get_objects() if type(o) is torch.Tensor]
                held.append(shapes.count((33_333,)))
            yield blobs(33_333, seed=index)

    uq.evaluate(loader())
    assert 0 < held[1] <= held[0]


def test_two_ranks_give_the_single_process_report(tmp_path):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, __file__, (tmp_path / "store").as_uri()]
    subprocess.run(command, env=environment, timeout=240, check=True)


def run_rank(rank, store, uq):
    loader = scans(5, 20)
    expected = uq.evaluate(loader, progress=False)
    dist.init_process_group("gloo", store, timedelta(seconds=60), world_size=2, rank=rank)
    uq.head.sync = True
    for cut in 2, 5:  # the second leaves a rank with nothing
        report = uq.evaluate(loader[cut:] if rank else loader[:cut], progress=False)
        assert [row[1:] for row in report.scans] == [row[1:] for row in expected.scans]
        assert report.worst[0].row[1:] == expected.worst[0].row[1:]
        torch.testing.assert_close(report.scores, expected.scores)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.set_num_threads(1)  # a pool of threads does not survive the fork
    torch.multiprocessing.start_processes(
        run_rank, (sys.argv[1], wrapped()), 2, start_method="fork"
    )


def test_scans_take_the_users_names_and_each_place_gets_one_picture(uq):
    loader, names = scans(6, 20), [f"drive {n // 3}/{n % 3}.bin" for n in range(6)]
    places = iter(name.split("/")[0] for name in names)
    report = uq.evaluate(loader, names=names, groups=lambda _: next(places))
    assert [row.name for row in report.scans] == names
    assert sorted(shown.row.name[:7] for shown in report.worst) == ["drive 0", "drive 1"]
    assert str(report).count("xpected") == 1
    assert uq.evaluate(loader, names=lambda batch: str(len(batch))).scans[0].name == "2"
    with pytest.raises(ValueError, match="none for scan 2"):
        uq.evaluate(loader, names=names[:2])
