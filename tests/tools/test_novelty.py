import pytest
import torch
from toys import C, D, Segmentor, blobs, convnet, fitted_head, images, train

import gmm_nig
from gmm_nig import GMMNIGHead, HeadConfig, NoveltyMeter

SCANS = [images(seed=seed) for seed in range(12)]


def wrapped():
    uq = gmm_nig.wrap(train(convnet(), SCANS))
    uq.fit(SCANS[:4], progress=False)
    return uq


def trained_only():
    uq = gmm_nig.replace_classifier(model := convnet())
    train(model, SCANS, lambda _, labels: uq.loss(labels))
    return uq


def projected():
    return fitted_head(config=HeadConfig(max_features=4))


@pytest.mark.parametrize("build", [fitted_head, projected, wrapped, trained_only])
def test_ranks_are_uniform_on_ordinary_scans_and_a_changed_scan_stands_out(build):
    meter = NoveltyMeter(build()).fit([images(24, seed=50)])
    x = images(16, seed=51)[0]
    rank, drift = meter.read(x)
    for level in 0.1, 0.5, 0.9, 0.99:
        assert (rank < level).float().mean() == pytest.approx(level, abs=0.02)
    assert drift.abs().max() < 3
    x[3] += 3 * torch.randn_like(x[3])
    rank, drift = meter.read(x)
    assert (drift > 3).nonzero().tolist() == [[3]]
    assert rank[3].median() > 0.8


def test_with_no_labels_and_no_mask_a_dead_or_half_blocked_sensor_drifts():
    uq = gmm_nig.wrap(train(convnet(), SCANS))
    uq.fit(SCANS[:4], progress=False)
    meter, x = NoveltyMeter(uq).fit([images(24, seed=50)[0]]), images(3, (16, 24), seed=51)[0]
    x[1], x[2, ..., :12] = 0, 0
    assert (meter.read(x).drift > 3).tolist() == [False, True, True]


def test_each_scan_of_a_concatenated_batch_has_the_drift_that_it_has_alone():
    def batch(*scans):
        x, labels = map(torch.cat, zip(*scans, strict=True))
        ends = torch.tensor([len(scan[1]) for scan in scans]).cumsum(0)
        return {"x": x, "segment": labels, "offset": ends}

    model, scans = Segmentor(), [blobs(500 + seed, seed=seed) for seed in range(19)]
    train(model.net, scans[:8] * 2)
    uq = gmm_nig.wrap(model)
    uq.fit([batch(*scans[:8])], progress=False)
    meter, scans[17] = (
        NoveltyMeter(uq).fit([batch(*scans[8:16])]),
        (scans[17][0] + 3, scans[17][1]),
    )
    drift = meter.read(batch(*scans[16:])).drift
    assert (drift > 3).tolist() == [False, True, False]
    alone = torch.cat([meter.read(batch(scan)).drift for scan in scans[16:]])
    torch.testing.assert_close(drift, alone, atol=1e-3, rtol=1e-3)


def test_unlabelled_points_are_no_reference_and_broken_points_rank_last():
    head, (x, labels) = fitted_head(), blobs(4000)
    x[:2000], labels[:2000], x[-1] = 50 * x[:2000], -100, torch.nan
    rank, drift = NoveltyMeter(head).fit([(x, labels)]).read(x)
    assert rank[2000:].mean() == pytest.approx(0.5, abs=0.01)
    assert rank[:2000].mean() > 0.99 and rank[-1] == 1
    assert drift.shape == (1,) and drift.isfinite()
    with pytest.raises(ValueError, match="at least 100"):
        NoveltyMeter(head).fit([(x[:2050], labels[:2050])])


def test_the_state_does_not_grow_with_the_data():
    head = GMMNIGHead(D, C).fit(*blobs())
    small, large = (NoveltyMeter(head).fit(blobs(10_000) for _ in range(n)) for n in (1, 20))
    assert small.state_dict()["quantiles"].shape == large.state_dict()["quantiles"].shape
    x = blobs()[0]
    torch.testing.assert_close(small.read(x).rank, large.read(x).rank, atol=0.03, rtol=0)
