import pytest
import torch
import worlds
from second_device import REMOTE, SecondDevice
from torch.utils.data import DataLoader, TensorDataset
from toys import C, D, blobs, fitted_head

import gmm_nig
from gmm_nig import choose_scans
from gmm_nig.tools import choosing


@pytest.fixture(scope="module")
def head():
    return fitted_head()


def test_each_place_is_chosen_once_however_many_frames_it_has_and_however_they_are_batched():
    pool = worlds.scans([1], 20) + worlds.scans([2, 3, 4, 5], 3)
    places, (x, labels) = [1] * 20 + sorted([2, 3, 4, 5] * 3), worlds.joined(pool)
    (uq := gmm_nig.wrap(worlds.model())).fit([x], progress=False)
    chosen = choose_scans(uq, x.split(1), 5)
    assert sorted(places[scan] for scan in chosen) == [1, 2, 3, 4, 5]
    assert choose_scans(uq, DataLoader(TensorDataset(x, labels), 7), 3) == chosen[:3]


def test_a_doubtful_scan_comes_before_a_sure_one_and_a_copy_or_a_broken_one_last(head):
    x = blobs(3000)[0]
    order = head.predict(x).confidence.argsort()
    doubtful, sure = x[order[:500]], x[order[1000:1500]]
    chosen = choose_scans(head, [x * torch.nan, sure, doubtful, doubtful, x[:0]], 5)
    assert chosen[:2] in ([2, 1], [3, 1]) and sorted(chosen) == [0, 1, 2, 3, 4]


def test_the_lazy_search_is_the_plain_greedy_one(monkeypatch):
    means, say, doubt = 5 + torch.randn(C, 60, D), *torch.rand(2, C, 60)
    apart = torch.cdist(means.double(), means.double()).square()
    pairs = say[:, :, None] * say[:, None]
    usual = (pairs * apart).sum((1, 2), True) / pairs.sum((1, 2), True)
    likeness, expected = (-apart / usual).exp() * say[..., None], []
    for _ in range(12):
        rest = [scan for scan in range(60) if scan not in expected]
        expected += [max(rest, key=lambda j: (likeness[:, [*expected, j]].amax(1) * doubt).sum())]
    monkeypatch.setattr(choosing, "_TERMS", 4 * doubt.numel())
    assert choosing._cover(means, say, doubt, 12) == expected


def test_a_pool_larger_than_its_sample_and_more_classes_than_a_signature_holds(monkeypatch):
    monkeypatch.setattr(choosing, "_TARGETS", 20)
    monkeypatch.setattr(choosing, "_CLASSES", 2)
    offsets = torch.randn(4, D).repeat_interleave(30, 0)
    chosen = choose_scans(fitted_head(), [blobs(200)[0] + offset for offset in offsets], 4)
    assert sorted(scan // 30 for scan in chosen) == [0, 1, 2, 3]


def test_bad_counts_and_a_shuffled_loader_are_refused(head):
    x = torch.randn(3, D, 50)
    for loader, count, message in [
        ([x], 4, "received 3"),
        ([], 1, "received 0"),
        ([x], 0, "at least 1"),
        ([x], 0.1, "whole count"),
        (DataLoader(x, shuffle=True), 1, "shuffle=False"),
    ]:
        with pytest.raises(ValueError, match=message):
            choose_scans(head, loader, count)


def test_the_decisions_are_the_same_for_a_model_on_another_device():
    def decide(x):
        objects = uq.predict(x).objects(pool[0][1]).cpu()
        return choose_scans(uq, pool, 3), gmm_nig.label_issues(uq, pool).scan_scores, objects.probs

    pool, uq = worlds.scans(range(6), 1), gmm_nig.wrap(worlds.model())
    uq.fit(pool[:3], progress=False)
    expected = decide(pool[0][0])
    with SecondDevice():
        uq.model.to(REMOTE)
        found = decide(pool[0][0].to(REMOTE))
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-3)
