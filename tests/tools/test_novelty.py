import pytest
import torch
from toys import C, D, blobs, convnet, fitted_head, images, train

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


def test_a_point_that_no_class_claims_outranks_an_equally_probable_one():
    head = fitted_head()
    x = blobs(5000)[0]
    out, rank = head.predict(x), NoveltyMeter(head).fit([blobs(5000)]).read(x).rank
    alike = (out.novelty - out.novelty.median()).abs() < 0.02
    assert rank[alike & (out.entropy > 0.5)].min() > rank[alike & (out.entropy < 0.1)].max()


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
    assert small.state_dict()["joint"].shape == large.state_dict()["joint"].shape
    x = blobs()[0]
    torch.testing.assert_close(small.read(x).rank, large.read(x).rank, atol=0.03, rtol=0)
