import pytest
import torch
import worlds
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from toys import C, D, Segmentor, blobs, fitted_head, train

import gmm_nig
from gmm_nig import label_issues


@pytest.fixture(scope="module")
def uq():
    uq = gmm_nig.wrap(worlds.model(), ignore_index=0)
    uq.fit(worlds.scans(range(3)), progress=False)
    return uq


def test_a_relabelled_object_and_a_swap_come_first_and_are_named(uq):
    x, labels = worlds.joined(worlds.scans(range(10, 22), 1))
    truth = labels.clone()
    patch = torch.zeros_like(labels[4], dtype=torch.bool)
    patch.view(-1)[(truth[4].flatten() == 1).nonzero()[:48, 0]] = True
    labels[4] = truth[4].masked_fill(patch, 3)
    labels[9] = torch.tensor([0, 1, 3, 2])[labels[9]]
    scores, regions = label_issues(uq, DataLoader(TensorDataset(x, labels), batch_size=5))
    assert scores.shape == (12,) and set(scores.topk(2).indices.tolist()) == {4, 9}
    assert {(9, 2, 3), (9, 3, 2)} <= {region[1:4] for region in regions[:3]}
    first = next(region for region in regions if region.scan == 4)
    assert (first.label, first.suggested) == (3, 1) and patch.flatten()[first.worst]


def test_regions_follow_their_definition(uq):
    x, labels = worlds.joined(worlds.scans([30, 31], 1))
    logits = uq.model(x).detach().double().flatten(2)
    top, suggested = logits[:, 1:].max(1)
    scores, regions = label_issues(uq, [(x, labels)])
    labels, suggested = labels.flatten(1), suggested + 1
    lead = (top - logits.gather(1, labels[:, None])[:, 0]).clamp_max(10)
    for score, scan, label, other, points, worst in regions:
        own = (labels[scan] == label) & (suggested[scan] == other)
        assert (points, worst) == (own.sum(), (lead[scan] * own).argmax())
        assert score == pytest.approx(lead[scan][own].sum().item() / (points + 4), rel=1e-4)
    assert sum(region.points for region in regions) == ((labels != suggested) & (labels > 0)).sum()
    assert scores.tolist() == [max(r.score for r in regions if r.scan == s) for s in (0, 1)]


def test_concatenated_scans_score_as_they_do_alone():
    def batch(*scans):
        x, labels = map(torch.cat, zip(*scans, strict=True))
        return {
            "x": x,
            "segment": labels,
            "offset": torch.tensor([len(y) for _, y in scans]).cumsum(0),
        }

    model, scans = Segmentor(), [blobs(300 + 50 * seed, seed=seed) for seed in range(6)]
    train(model.net, scans)
    (uq := gmm_nig.wrap(model)).fit([batch(*scans[:3])], progress=False)
    together = label_issues(uq, [batch(*scans[3:])])
    alone = label_issues(uq, map(batch, scans[3:]))
    torch.testing.assert_close(together.scan_scores, alone.scan_scores)
    assert [r[1:] for r in together.regions] == [r[1:] for r in alone.regions] != []


def test_a_bare_head_scores_agreeing_unlabelled_and_broken_scans_zero():
    head, (x, labels) = fitted_head(), blobs(500)
    others = [(x, head.predict(x).labels), (x, 0 * labels - 100), (x * torch.nan, labels)]
    scores = label_issues(head, [(x, labels), (x, (labels + 1) % C), *others]).scan_scores
    assert scores[1] > 2 * scores[0] > 0 and scores[2:].tolist() == [0, 0, 0]
    assert label_issues(head, []).scan_scores.shape == (0,)


def test_only_the_worst_regions_of_a_scan_are_kept():
    uq, x = gmm_nig.wrap(nn.Sequential(nn.Conv1d(D, 9, 1))), torch.randn(2, D, 900)
    uq.fit([x], progress=False)
    regions = label_issues(uq, [(x, torch.randint(9, (2, 900)))]).regions
    assert sorted(region.scan for region in regions) == [0] * 8 + [1] * 8


def test_no_labels_and_a_shuffled_loader_are_refused(uq):
    x, labels = worlds.joined(worlds.scans([1]))
    with pytest.raises(ValueError, match="Expected labels"):
        label_issues(uq, [x])
    for size in 1, None:
        with pytest.raises(ValueError, match="shuffle=False"):
            label_issues(uq, DataLoader(TensorDataset(x, labels), size, shuffle=True))
