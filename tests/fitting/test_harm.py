"""Default settings keep the model's labels, claim no gain that is not there, and do no harm."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from worlds import CLASSES, joined, model, nll, scan, scans

import gmm_nig
from gmm_nig import HeadConfig, formulas
from gmm_nig.fitting.evidence import label_offsets
from gmm_nig.fitting.places import mean_interval
from gmm_nig.fitting.weights import best_share

X, LABELS = joined(scans(range(50, 62), 1))
POINTWISE = HeadConfig(neighbourhoods=False)  # with which there is next to nothing to gain


def fitted(batches, network=None, groups=None, **options):
    uq = gmm_nig.wrap(network or model(), **options)
    return uq, uq.fit(batches, groups=groups, progress=False)


class Coarse(nn.Module):
    """Classifies at half the size, and returns the logits resized."""

    def __init__(self, resizes):
        super().__init__()
        self.net, self.resizes = model(), resizes

    def forward(self, x):
        logits = self.net(F.avg_pool2d(x, 2))
        return F.interpolate(logits, x.shape[2:], mode="bilinear") if self.resizes else logits


@pytest.mark.parametrize("resizes", [False, True])
def test_the_models_labels_survive_resize_take_and_evaluate(resizes):
    uq, summary = fitted(scans(range(8)), Coarse(resizes))
    own, out = Coarse(True)(X).argmax(1), uq.predict(X).resize(LABELS.shape[1:])
    assert torch.equal(out.labels, own) and not torch.equal(out.probs.argmax(1), own)
    assert torch.equal(out.logits().argmax(1), own)
    assert torch.equal(out.take(own > 0).labels, own[own > 0])
    assert torch.equal(out.confidence, out.probs.gather(1, own[:, None])[:, 0])
    scores = uq.evaluate([(X, LABELS)], progress=False).scores
    assert scores["GMM-NIG"]["accuracy"] == scores["Softmax"]["accuracy"]
    # The summary is at the labels' size too.
    x, labels = joined(scans(range(8)))
    assert summary.before["nll"] == pytest.approx(
        nll(Coarse(True)(x).softmax(1), labels), rel=0.05
    )


def test_free_labels_are_better_and_keep_a_favoured_classs_share():
    network = model()
    with torch.no_grad():
        network[2].bias[3] += 2
    uq, summary = fitted(scans(range(12)), network, keep_labels=False)
    x = joined(scans(range(12)))[0]
    shares = [t.flatten().bincount() for t in (uq.predict(x).labels, network(x).argmax(1))]
    torch.testing.assert_close(*(count / count.sum() for count in shares), rtol=0.05, atol=0)
    out, own = uq.predict(X), network(X).argmax(1)
    recall = [(t == 3)[LABELS == 3].float().mean() for t in (out.probs.argmax(1), own, out.labels)]
    assert recall[2] >= recall[1] and recall[2] > recall[0]
    assert (out.labels == LABELS).float().mean() > (own == LABELS).float().mean() + 0.03
    assert "softmax recall" in str(summary)


def away_from_borders(labels):
    high, low = (sign * F.max_pool2d(sign * labels.float(), 3, 1, 1) for sign in (1, -1))
    return labels.where(high == low, -100)


def dabs(labels):
    within = F.one_hot(labels.flatten(), CLASSES).cumsum(0).gather(1, labels.view(-1, 1))
    return labels.where(within.view_as(labels) <= 10, -100)


@pytest.mark.parametrize("relabel", [away_from_borders, dabs, lambda y: y.where(y < 2, -100)])
def test_poor_labels_do_no_harm(relabel):
    uq, _ = fitted([(x, relabel(labels)) for x, labels in scans(range(12))], config=POINTWISE)
    assert nll(uq.predict(X).probs, LABELS) < 1.01 * nll(model()(X).softmax(1), LABELS)


def test_a_calibrated_model_gets_no_claim_of_a_gain():
    batches = [(x, model()(x).movedim(1, -1).softmax(-1)) for x, _ in scans(range(8))]
    batches = [(x, torch.distributions.Categorical(probs).sample()) for x, probs in batches]
    summary = fitted(batches)[1]
    assert summary.verdict.startswith("No clear gain") and abs(summary.change()[0]) < 0.01


def test_what_each_place_has_for_itself_is_not_kept():
    """Each place's labels favour a class of its own, and the features tell the places apart."""
    batches = []
    for place in range(4):
        for x, labels in scans([place], 4):
            batches.append((x, labels.where(torch.rand(labels.shape) < 0.7, place), place))
    step, groups = lambda net, batch: (net(batch[0]), batch[1])[1], lambda batch: batch[2]
    summary = gmm_nig.wrap(model()).fit(batches, step=step, groups=groups, progress=False)
    assert summary.kept["temperature"] > 0
    assert summary.kept["class biases"] == 0


def test_named_groups_are_believed():
    rooms = iter(f"room {number}" for number in range(1000))
    summary = fitted([scan(0, frame) for frame in range(12)], groups=lambda _: next(rooms))[1]
    assert summary.places == 12 and "of 12 places" in summary.verdict


def test_each_scan_can_be_named_a_place():
    frames = scans(range(2), 6)
    assert fitted(frames, groups="scan")[1].places == 12 > fitted(frames)[1].places


@pytest.mark.parametrize("groups", ["sequence", [1, 2], torch.arange(2)])
def test_groups_of_another_kind_are_refused(groups):
    with pytest.raises(ValueError, match="groups= as a function of a batch"):
        fitted(scans(range(2)), groups=groups)


def test_the_interval_is_students():
    from scipy import stats

    changes = torch.randn(7, 1).double()
    mean, margin = mean_interval(changes, 0.975, 7)
    # The prior is half a place with no change.
    squares = (changes - mean).square().sum() + 0.5 * mean.square()
    assert mean.item() == pytest.approx(changes.sum().item() / 7.5)
    assert margin.item() == pytest.approx(
        stats.t.ppf(0.975, 7) * (squares / 7 / 7.5).sqrt().item()
    )


def test_the_same_evidence_from_more_places_moves_further():
    labels, units = torch.arange(1600) // 16 % 10 == 0, torch.arange(1600) % 16
    candidates = [torch.tensor([[1 - p], [p]]).expand(2, 1600) for p in (0.5, 0.4, 0.3, 0.2, 0.1)]
    best = [best_share(candidates, labels.long(), torch.ones(1600), units, n) for n in (1, 4, 99)]
    assert best[0] < best[1] < best[2] == 4


def test_a_class_that_the_model_never_predicted_in_the_fit_gets_no_offset():
    model = (torch.randn(2000, 4) + torch.tensor([0, 0, 0, -9.0])).log_softmax(1)
    log_q = (model + torch.tensor([1.0, 0, 0, 8])).log_softmax(1)
    offsets = label_offsets(log_q, model, torch.ones(2000))
    assert offsets[3] == 0 and (offsets[1] - offsets[0]).item() == pytest.approx(1, abs=0.15)


def test_a_faded_scan_of_a_rare_class_is_not_pulled_to_the_fits_common_ones():
    def points(shares, offset=0.0):
        labels = torch.multinomial(torch.tensor(shares), 2000, True)
        x = torch.randn(2000, 3) + 2.5 * torch.eye(3)[labels]
        return F.pad(x, (0, 1)) + F.pad(torch.randn(2000, 1) + offset, (3, 0)), labels

    network = nn.Sequential(nn.Linear(4, 3))  # Bayes' rule, which has no use for the last input
    network[0].load_state_dict({"weight": 2.5 * torch.eye(3, 4), "bias": torch.zeros(3)})
    batches = [points([0.6, 0.37, 0.03]) for _ in range(12)]
    uq, _ = fitted(batches, network, "scan", config=POINTWISE)
    x, labels = points([0.05, 0.05, 0.9], offset=2.5)
    out = uq.predict(x)
    uq.head.readout.shared[formulas.MIX_WEIGHT] = 0
    assert out.trust.mean() < 0.9
    assert nll(out.probs, labels) < 0.75 * nll(uq.predict(x).probs, labels)
