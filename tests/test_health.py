"""Each scan's expected accuracy, drift, coverage and alarm, on simulated places."""

import pytest
import torch
from worlds import CLASSES, WIDTH, joined, model, scan, scans

import gmm_nig

X, LABELS = joined(scans(range(200, 300), 1))


@pytest.fixture(scope="module")
def uq():
    uq = gmm_nig.wrap(model(), mask=lambda x: (x != 0).any(1))
    uq.fit(scans(range(12)), progress=False)
    return uq


def health(uq, x, **options):
    uq.predict(x)
    return uq.health(**options)


def test_the_alarm_keeps_its_rate_on_clean_places_and_rings_on_harmed_ones(uq):
    rates = [health(uq, X, false_alarms=rate).alarm.float().mean() for rate in (0.01, 0.05, 0.3)]
    assert rates[0] <= rates[1] <= 0.1 < rates[2] < 0.45
    for harmed in X + torch.randn(len(X), WIDTH, 1, 1), X + 1.5 * torch.randn_like(X):
        assert health(uq, harmed).alarm.float().mean() > 0.85


def test_a_trained_head_rings_before_any_calibration():
    head = gmm_nig.GMMNIGHead(WIDTH, CLASSES)
    for x, labels in scans(range(12)):
        head.update(x, labels)
    assert head.health(30 * X).alarm.all() and head.health(X).alarm.float().mean() < 0.1


def test_the_expected_accuracy_is_over_real_points_and_near_the_truth(uq):
    x = X.clone()
    x[..., :16] = 0
    out, found = uq.predict(x), uq.health()
    torch.testing.assert_close(found.expected_accuracy, out.confidence[..., 16:].mean((1, 2)))
    accuracy = (out.labels == LABELS)[..., 16:].float().mean()
    assert found.expected_accuracy.mean().item() == pytest.approx(accuracy.item(), abs=0.03)


def test_a_blocked_sensor_shows_in_the_coverage_and_not_in_the_drift(uq):
    x = X[:1].repeat(3, 1, 1, 1)
    x[1, ..., :24], x[2] = 0, 0
    found = health(uq, x)
    assert found.coverage.tolist() == pytest.approx([1, 0.25, 0])
    assert found.alarm.tolist() == [False, False, True] and found.drift.max() < 3


def test_small_clean_blocks_neither_drift_nor_fade(uq):
    blocks = X[..., :8, :8]
    found = health(uq, blocks)
    assert found.alarm.float().mean() < 0.1 and found.drift.max() < 3
    assert uq.last().trust.mean() > 0.95


def test_it_is_of_the_latest_pass_whoever_made_it(uq):
    want = health(uq, X[:2])
    uq.predict(X[5:6])
    uq.model(X[:2])
    torch.testing.assert_close(uq.health(), want)
    with pytest.raises(ValueError, match=r"between 0 and 0\.5, received 5"):
        uq.health(5)


def test_it_needs_no_labels():
    uq = gmm_nig.wrap(model())
    uq.fit([x for x, _ in scans(range(12))], progress=False)
    assert health(uq, X).alarm.float().mean() < 0.1 < 0.85 < health(uq, X + 1).alarm.float().mean()


def test_a_bare_head_has_a_row_for_each_scan_in_the_order_of_their_numbers():
    def points(place):
        return [t.movedim(1, -1).flatten(0, -2) for t in (scan(place)[0], scan(place)[1][:, None])]

    head = gmm_nig.GMMNIGHead(WIDTH, CLASSES).fit(
        [(x, y[:, 0]) for x, y in map(points, range(12))]
    )
    x = torch.cat([points(50)[0] + 2, points(51)[0][:384]])
    found = head.health(x, scans=torch.tensor([9] * 768 + [4] * 384))
    assert found.alarm.tolist() == [False, True] and found.coverage.tolist() == [0.5, 1]
