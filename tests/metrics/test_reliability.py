import copy
import pickle
import subprocess
import sys
from datetime import timedelta

import numpy as np
import pytest
import torch
import torch.distributed as dist
from sklearn import metrics as sklearn
from torch.nn import functional as F
from torch.testing import assert_close

from gmm_nig.metrics import Reliability, auroc, reliability
from gmm_nig.prediction import entropy


def problem(points=1000, sharpness=1.0, skill=2.0, classes=4):
    labels = torch.randint(classes, (points,))
    logits = torch.randn(points, classes) + skill * F.one_hot(labels, classes)
    return (sharpness * logits).softmax(1), labels


def fed(probs, labels, batches=1, ignore_index=-100, **extras):
    metric = Reliability(probs.shape[1], ignore_index)
    for index in torch.arange(len(labels)).tensor_split(batches):
        metric.update(probs[index], labels[index], **{k: v[index] for k, v in extras.items()})
    return metric


def assert_same(actual, expected, atol=1e-9):
    assert_close(actual, expected, rtol=0, atol=atol, equal_nan=True)


def in_order(key, values):
    """The values sorted by key, with those that tie replaced by their mean."""
    _, group, counts = np.unique(key, return_inverse=True, return_counts=True)
    return np.repeat(np.bincount(group, values) / counts, counts)


def rank_metrics(probs, labels, score):
    confidence, guess = probs.double().max(1)
    wrong = (guess != labels).double().numpy()
    gaps = in_order(confidence, confidence.numpy() - 1 + wrong)
    return {
        "ace": np.abs(gaps.reshape(10, -1).mean(1)).mean(),
        "auroc": sklearn.roc_auc_score(wrong, score),
        "aupr": sklearn.average_precision_score(wrong, score),
        "aurc": (in_order(score, wrong).cumsum() / np.arange(1, len(wrong) + 1)).mean(),
    }


@pytest.mark.filterwarnings("ignore:The y_prob values")
def test_every_metric_equals_its_reference():
    probs, labels = problem()
    confidence, guess = probs.double().max(1)
    cell = (confidence * 10).ceil()
    gaps = [(confidence - (guess == labels).double())[cell == c] for c in cell.unique()]
    expected = rank_metrics(probs, labels, entropy(probs)) | {
        "miou": sklearn.jaccard_score(labels, guess, average="macro"),
        "iou": sklearn.jaccard_score(labels, guess, average=None),
        "recall": sklearn.recall_score(labels, guess, average=None),
        "accuracy": sklearn.accuracy_score(labels, guess),
        "nll": sklearn.log_loss(labels, probs),
        "brier": sklearn.brier_score_loss(labels, probs),
        "ece": sum(gap.sum().abs() for gap in gaps) / 1000,
        "ace_equal_width": np.mean([gap.mean().abs() for gap in gaps]),
        "count": 1000,
    }
    result = fed(probs, labels, 3).compute()
    assert result.keys() == expected.keys()
    for name, value in expected.items():
        # The reference's AURC is a sum over points, where ours is the integral.
        np.testing.assert_allclose(result[name], value, atol=2e-4 if name == "aurc" else 1e-6)


SCORES = {
    "entropy": entropy,
    "piled up at -1": lambda p: -p.amax(1),
    "far from zero": lambda p: 1e9 + entropy(p).double(),
    "huge, either sign": lambda p: 1e30 * (entropy(p) - 1e-3),
    "few values": lambda p: entropy(p).add(1e-9).log10().round(),
}


@pytest.mark.parametrize(
    ("name", "sharpness", "skill", "drifting"),
    [(name, 12, 2, False) for name in SCORES]
    + [("entropy", 1, 5, False), ("entropy", 1, 1, True)],
)
def test_rank_metrics_stay_right_past_the_resolution(name, sharpness, skill, drifting):
    probs, labels = problem(150_000, sharpness, skill)
    score = SCORES[name](probs)
    order = score.argsort() if drifting else torch.arange(len(score))
    result = fed(probs[order], labels[order], 15, failure_score=score[order]).compute()
    for key, value in rank_metrics(probs, labels, score).items():
        assert result[key].item() == pytest.approx(value, abs=1e-4), key


def test_weights_are_repeats_on_any_scale():
    probs, labels = problem()
    repeats = torch.randint(4, (1000,))
    expected = fed(*(x.repeat_interleave(repeats, 0) for x in (probs, labels))).compute()
    result = fed(probs, labels, weight=repeats / 1024).compute()
    assert_same(result, expected | {"count": torch.tensor(1000)}, atol=1e-6)


def test_predicted_overrides_the_most_probable_class():
    probs, labels = torch.tensor([[0.75, 0.25]]), torch.tensor([1])
    result = fed(probs, labels, predicted=labels.byte()).compute()
    assert (result["accuracy"], result["ece"]) == (1, 0.75)


@pytest.mark.parametrize("ignore_index", [-100, -1, 0, 3, 4, 255])
def test_ignored_rows_are_as_good_as_deleted(ignore_index):
    probs, labels = problem()
    probs[:50], labels[:100] = torch.nan, ignore_index
    keep = labels != ignore_index
    result = fed(probs, labels, ignore_index=ignore_index).compute()
    expected = fed(probs[keep], labels[keep]).compute()
    if ignore_index in range(4):
        # Predicting the ignored class is an error, but adds no class to the mean.
        expected["iou"][ignore_index] = torch.nan
        expected["miou"] = expected["iou"].nansum() / 3
    assert_same(result, expected)


def test_undefined_values_are_nan():
    labels = torch.tensor([0, 1])
    result = fed(F.one_hot(labels, 3), labels).compute()
    assert result["miou"] == 1 and result["aurc"] == 0
    assert all(value.isnan() for value in (result["iou"][2], result["auroc"], result["aupr"]))
    empty = fed(torch.zeros(0, 3), labels[:0])
    assert all(v == 0 if k == "count" else v.isnan().all() for k, v in empty.compute().items())
    assert empty.risk_coverage().risk.isnan().all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_bins_are_closed_on_the_right(dtype):
    edges, zeros = torch.arange(11, dtype=dtype) / 10, torch.zeros(11, dtype=torch.long)
    metric = fed(torch.stack([edges, 1 - edges], 1), zeros, predicted=zeros)
    assert (metric.reliability_diagram(False).share * 11).round().tolist() == [2] + [1] * 9
    result = fed(torch.tensor([[0.95, 0.05], [1, 0]], dtype=dtype), torch.tensor([0, 1])).compute()
    assert result["ece"].item() == pytest.approx(0.475) and result["nll"].isfinite()


def test_curves_of_a_perfect_ranking():
    probs = torch.tensor([[0.9, 0.1]] * 3 + [[0.6, 0.4]])
    metric = fed(probs, torch.tensor([0, 0, 0, 1]), failure_score=1 / torch.arange(3, -1, -1))
    coverage, risk = metric.risk_coverage(4)
    assert (coverage.tolist(), risk.tolist()) == ([0.25, 0.5, 0.75, 1], [0, 0, 0, 0.25])
    assert metric.compute()["aurc"].item() == pytest.approx(0.25 - 0.75 * np.log(4 / 3))
    diagram = metric.reliability_diagram()
    assert diagram.accuracy.tolist() == pytest.approx([0, 0, 0.5] + [1] * 7)
    assert diagram.confidence.tolist() == pytest.approx([0.6, 0.6, 0.75] + [0.9] * 7)


def test_layout_and_batching_do_not_matter():
    probs, labels = problem(24)
    probs = probs.bfloat16()
    metric = Reliability(4)
    metric.update(probs.view(2, 3, 4, 4).movedim(3, 1), labels.view(2, 3, 4).byte())
    assert_same(metric.compute(), fed(probs.float(), labels, 24).compute(), atol=1e-6)


def test_counts_stay_exact_past_float32_and_through_casts():
    labels = (torch.arange(1_000_000) % 10 == 0).long()
    metric = fed(torch.tensor([0.99, 0.01]).expand(len(labels), 2), labels)
    # The state after 1,024 such batches.
    for state in metric.count, metric.confusion, metric.by_width, metric.by_confidence[1:]:
        state *= 1024
    metric = pickle.loads(pickle.dumps(torch.nn.Sequential(metric).half().to(torch.bfloat16)))[0]
    metric.update(torch.tensor([[0.99, 0.01]]), labels[:1])
    result = metric.compute()
    assert result["count"].item() == metric.confusion.sum().item() == 1_024_000_001
    assert [result["ece"], result["ace"]] == pytest.approx([0.09, 0.09], abs=1e-7)
    for name, fresh in Reliability(2).metric_state.items():
        state = getattr(metric, name)
        assert (state.shape, state.dtype) == (fresh.shape, fresh.dtype)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"probs": torch.tensor([[2.0, -1, 0, 0]])}, "logits"),
        ({"probs": torch.tensor([[0.1, 0.9, 0.5, 0.2]])}, "logits"),
        ({"probs": torch.full((1, 4), torch.nan)}, "NaN at labelled"),
        ({"probs": torch.eye(5)[:1]}, "4 classes.*received 5"),
        ({"probs": torch.eye(4)}, r"\(4, 4\) with \(1,\)"),
        ({"labels": torch.tensor([131076])}, "131076"),
        ({"predicted": torch.tensor([4])}, "predicted"),
        ({"failure_score": torch.tensor([torch.nan])}, "NaN"),
        ({"failure_score": torch.zeros(2)}, "one failure_score for each label"),
        ({"weight": torch.tensor([-1.0])}, "weights"),
    ],
)
def test_a_refused_batch_loses_nothing(change, message):
    metric = fed(*problem())
    before = copy.deepcopy(metric.metric_state)
    with pytest.raises(ValueError, match=message):
        metric(**{"probs": torch.eye(4)[:1], "labels": torch.tensor([0])} | change)
    assert_same(metric.metric_state, before, atol=0)


def test_a_large_batch_goes_in_chunks_and_is_refused_whole(monkeypatch):
    probs, labels = problem()
    extras = {"predicted": labels.roll(1), "weight": torch.rand(1000)}
    expected = fed(probs, labels, **extras).compute()
    monkeypatch.setattr(reliability, "_CHUNK", 300)
    metric = fed(probs, labels, **extras)
    probs[-1] = 1
    with pytest.raises(ValueError, match="sum to 1"):
        metric.update(probs, labels)
    assert_same(metric.compute(), expected)


def test_calling_scores_the_batch_and_keeps_the_total():
    probs, labels = problem()
    metric = fed(probs[:500], labels[:500])
    assert_same(metric(probs[500:], labels[500:]), fed(probs[500:], labels[500:]).compute())
    assert_same(metric.compute(), fed(probs, labels).compute())


def test_auroc_of_two_sets():
    scores, positive = torch.randn(300).round(decimals=1), torch.rand(300) < 0.3
    expected = sklearn.roc_auc_score(positive, scores + positive)
    assert auroc(scores[positive] + 1, scores[~positive]).item() == pytest.approx(expected)


def test_two_ranks_give_the_single_process_result(tmp_path):
    command = [sys.executable, __file__, (tmp_path / "store").as_uri()]
    assert subprocess.run(command, timeout=240).returncode == 0


def run_rank(rank, store):
    torch.manual_seed(0)
    probs, labels = problem()
    whole = fed(probs, labels)
    expected = whole.compute(), whole.reliability_diagram(), whole.risk_coverage()
    dist.init_process_group("gloo", store, timedelta(seconds=30), world_size=2, rank=rank)
    for cut in 1000, 7:
        mine = slice(cut, None) if rank else slice(cut)
        metric = fed(probs[mine], labels[mine], 5) if len(labels[mine]) else Reliability(4)
        assert_same(
            (metric.compute(), metric.reliability_diagram(), metric.risk_coverage()), expected
        )
    if rank == 0:
        alone = Reliability(4, sync=False)
        alone.update(probs, labels)
        assert_same(
            (alone.compute(), alone.reliability_diagram(), alone.risk_coverage()), expected
        )
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    # Forking from a fresh process pays for the imports once.
    torch.multiprocessing.start_processes(run_rank, (sys.argv[1],), 2, start_method="fork")
