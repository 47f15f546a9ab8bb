import pytest
import torch
from scipy.stats import spearmanr
from toys import C, D, blobs, convnet, fitted_head, images, train

import gmm_nig
from gmm_nig import GMMNIGHead, HeadConfig, decompose
from gmm_nig import formulas as f

TEXTBOOK = HeadConfig(scaling=False, doubt=False, saturation=None)


def brute_force(head, x, draws=4000):
    """I(y; θ | x) from draws of the NIG posterior, weighted by p(x | θ); and the mean p(y | x)."""
    mixture, posterior = head.mixture, head.mixture.posterior
    z = ((x - mixture.center) @ mixture.matrix.T).double()
    gamma = torch.distributions.Gamma(posterior.alpha.unsqueeze(1), posterior.beta)
    spread = gamma.sample((draws,)).rsqrt()
    mean = torch.normal(posterior.mean, spread / posterior.kappa.sqrt().unsqueeze(1))
    density = torch.distributions.Normal(mean, spread).log_prob(z[:, None, None]).sum(-1)
    density = density.unflatten(-1, (head.num_classes, -1)).logsumexp(-1)
    weights, probs = density.logsumexp(-1).softmax(1), density.softmax(-1)
    average = (weights.unsqueeze(2) * probs).sum(1)
    return gmm_nig.entropy(average) - (weights * gmm_nig.entropy(probs, 2)).sum(1), average


def scans(count, **options):
    return [blobs(30, seed=seed, **options) for seed in range(count)]


@pytest.mark.parametrize(("count", "components"), [(1, 1), (2, 3), (20, 3)])
def test_it_agrees_with_weighted_draws_of_the_parameters(count, components):
    head = GMMNIGHead(3, C, components, config=TEXTBOOK).fit(scans(count, features=3))
    x = blobs(150, features=3)[0]
    expected, probs = brute_force(head, x)
    assert (probs - head.predict(x).probs).abs().mean() < 0.005
    epistemic = decompose(head, x).epistemic
    rank, ratio = spearmanr(epistemic, expected).statistic, epistemic.sum() / expected.sum()
    print(f"{count} scans, K = {components}: rank correlation {rank:.3f}, ratio {ratio:.2f}")
    assert rank > 0.9
    assert 0.7 < ratio < 1.4


def test_with_saturation_it_ranks_points_as_the_draws_do_but_leaves_out_the_lasting_tails():
    head = GMMNIGHead(3, C, config=HeadConfig(scaling=False, doubt=False))
    head.fit(scans(20, features=3))
    x = blobs(150, features=3)[0]
    epistemic, expected = decompose(head, x).epistemic, brute_force(head, x)[0]
    rank, ratio = spearmanr(epistemic, expected).statistic, epistemic.sum() / expected.sum()
    print(f"saturated: rank correlation {rank:.3f}, ratio {ratio:.2f}")
    assert rank > 0.85
    assert ratio < 0.5


def sources():
    data = [images(seed=seed) for seed in range(4)]
    wrapped = gmm_nig.wrap(train(convnet(), data * 4), ignore_index=0)
    replaced = gmm_nig.replace_classifier(train(convnet(), data * 4))
    lacking = gmm_nig.wrap(train(convnet(C + 1), data * 4))
    for handle in wrapped, replaced, lacking:
        handle.fit(data, progress=False)
    raw = HeadConfig(scaling=False, doubt=False, saturation=None, scan_correlation=0)
    bare = [fitted_head(config=c) for c in (HeadConfig(), raw, HeadConfig(max_features=4))]
    return wrapped, replaced, lacking, *bare


def test_what_is_familiar_is_mostly_aleatoric_and_what_is_far_or_broken_is_epistemic():
    x = images(4)[0] * torch.tensor([1, 3, 300, 1e20]).view(-1, 1, 1, 1)
    x[0, :, 0, 0] = torch.nan
    for source in sources():
        parts, out = decompose(source, x), source.predict(x)
        assert min(parts.aleatoric.min(), parts.epistemic.min()) >= 0
        assert parts.aleatoric[0, 0, 0] == 0 < parts.epistemic[0, 0, 0]
        assert parts.epistemic[0].mean() < parts.aleatoric[0].mean()
        if isinstance(source, GMMNIGHead) and source.config.doubt:  # a tanh hides what is far
            assert parts.aleatoric[2].mean() < 0.01 * out.entropy[2].mean()


def test_with_ample_data_the_aleatoric_part_is_the_entropy_of_the_true_posterior():
    means = torch.randn(C, D, generator=torch.Generator().manual_seed(99))
    head, x = GMMNIGHead(D, C).fit([blobs(100, seed=seed) for seed in range(100)]), blobs(2000)[0]
    truth = gmm_nig.entropy((-torch.cdist(x, means).square() / 2).softmax(1))
    parts = decompose(head, x)
    assert (parts.aleatoric - truth).abs().mean() < 0.3 * truth.mean()
    assert parts.epistemic.mean() < 0.1 * truth.mean()


def test_a_closed_gate_leaves_the_models_entropy_with_no_part_for_the_density():
    uq = gmm_nig.wrap(convnet(), config=HeadConfig(doubt=False))
    uq.fit([images(seed=1)[0]], progress=False)
    uq.head.readout.classwise[:, f.DENSITY] = 1
    x, epistemic = images()[0], []
    for validated in 1e6, 0:
        uq.head.readout.shared[f.VALIDATED] = validated
        epistemic.append((parts := decompose(uq, x)).epistemic.mean())
    assert epistemic[0] > 0.005 and epistemic[1] < 1e-6
    torch.testing.assert_close(parts.aleatoric, gmm_nig.entropy(uq.model(x).softmax(1)))


def test_epistemic_falls_with_more_scans_and_aleatoric_stays():
    x = blobs()[0]
    few, some, many = (decompose(GMMNIGHead(D, C).fit(scans(n)), x) for n in (2, 20, 200))
    assert few.epistemic.mean() > 2 * some.epistemic.mean() > 2 * many.epistemic.mean() > 0
    assert many.aleatoric.mean() > some.aleatoric.mean() / 2


def test_aleatoric_peaks_between_known_classes_and_epistemic_far_from_them():
    labels = torch.arange(20_000) % 2
    x = torch.randn(len(labels), 2) + torch.tensor([3.0, 0.0]) * labels.unsqueeze(1)
    head = GMMNIGHead(2, 2).fit(x, labels, torch.arange(len(x)) // 100)
    line = torch.linspace(-1, 4, 51)
    parts = decompose(head, torch.stack([line, 0 * line], 1))
    assert line[parts.aleatoric.argmax()] == pytest.approx(1.5, abs=0.2)
    assert parts.aleatoric.max() > 0.65
    far = decompose(head, torch.tensor([[1.5, 1e3]]))
    assert far.epistemic > 0.69 > 0.01 > far.aleatoric


def test_a_fade_to_a_prior_of_low_entropy_is_epistemic_all_the_same():
    labels = (torch.rand(12, 1000) < 0.03).long()
    head = GMMNIGHead(2, 2).fit(
        torch.randn(12, 2, 1000) + 3 * labels[:, None], labels, torch.arange(12) + 1
    )
    out, parts = head.predict(far := torch.full((5, 2), 1e3)), decompose(head, far)
    assert (out.entropy < 0.3).all() and (parts.epistemic > 0.99 * out.entropy).all()


def test_doubt_about_a_whole_scan_is_epistemic():
    head = GMMNIGHead(D, C).fit([images(seed=seed) for seed in range(8)])
    x, parts = images()[0] + 1.5, []
    for strength in 0, 1:
        head.readout.shared[f.POINT_STRENGTH : f.SCAN_LIMIT] = strength
        parts.append(decompose(head, x))
    assert (parts[1].aleatoric <= parts[0].aleatoric + 1e-6).all()
    assert parts[1].epistemic.mean() > parts[0].epistemic.mean() + 0.1


def test_the_latest_pass_is_split_without_running_the_model_again():
    model, calls = convnet(), []
    uq = gmm_nig.wrap(model)
    uq.fit([images()[0]], progress=False)
    expected = decompose(uq, x := images()[0])
    model.register_forward_hook(lambda *_: calls.append(1))
    model.eval()(x)
    torch.testing.assert_close(decompose(uq), expected)
    assert len(calls) == 1


def test_layouts_and_dtypes_agree():
    head, x = fitted_head(), images(1)[0].half()
    flat = decompose(head, x.movedim(1, -1).flatten(0, -2).float()).epistemic
    for grid in x, x.double(), x.float().contiguous(memory_format=torch.channels_last):
        with torch.autocast("cpu"):
            epistemic = decompose(head, grid).epistemic
        torch.testing.assert_close(epistemic.flatten().float(), flat, atol=1e-5, rtol=1e-3)
    assert decompose(head, torch.empty(0, D)).epistemic.shape == (0,)


def test_wrong_sources_are_named():
    with pytest.raises(ValueError, match="not the model"):
        decompose(convnet(), images()[0])
    with pytest.raises(ValueError, match="Expected features"):
        decompose(fitted_head())
    with pytest.raises(gmm_nig.NotFittedError):
        decompose(GMMNIGHead(D, C), blobs()[0])
