import math

import mpmath
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import multivariate_t
from torch.testing import assert_close

from gmm_nig.bayes import multivariate_t as module
from gmm_nig.bayes.multivariate_t import LowRankStudentT, truncate
from gmm_nig.bayes.nig import NIGPosterior
from gmm_nig.bayes.niw import NIWPosterior


def normal(*shape):
    return torch.randn(*shape, dtype=torch.float64)


def matrices(count, size):
    root = normal(count, size, size + 2)
    return root @ root.mT


def fitted(features=4):
    posterior = NIWPosterior(3, features, normal(features), 0.5, scale=matrices(3, features))
    posterior.update(normal(30, features) @ normal(features, features), torch.rand(30, 3))
    return posterior


@given(st.integers(1, 6), st.integers(1, 40), st.integers(1, 5), st.sampled_from([0, 1e3]))
def test_update_is_the_textbook_in_any_order_and_batching(features, points, batches, centre):
    torch.manual_seed(points)
    x, weights = centre + 1e-2 * normal(points, features), normal(points, 2).abs()
    mean, scale = centre + 1e-2 * normal(features), 1e-4 * matrices(1, features)[0]
    halves = [NIWPosterior(2, features, mean, 0.3, features + 2, scale) for _ in range(2)]
    for i, index in enumerate(torch.randperm(points).tensor_split(batches)):
        halves[i % 2].update(x[index], weights[index])
    posterior = halves[0]
    posterior.merge(halves[1])
    for m, r in enumerate(weights.T):
        n, average = r.sum(), r @ x / r.sum()
        shift = average - mean
        scatter = (x - average).T * r @ (x - average) + 0.3 * n / (0.3 + n) * shift.outer(shift)
        assert_close((posterior.kappa[m], posterior.df[m]), (0.3 + n, features + 2 + n))
        assert_close(posterior.mean[m], (0.3 * mean + r @ x) / (0.3 + n), rtol=0, atol=1e-10)
        assert_close(posterior.scale[m], scale + scatter, rtol=0, atol=1e-11)


def test_predictive_is_the_ratio_of_marginal_likelihoods():
    def evidence(p):
        half = p.df / 2
        return half.mvlgamma(4) - half * p.scale.logdet() - 2 * p.kappa.log()

    posterior, x = fitted(), normal(1, 4)
    predicted, before = posterior.log_prob(x)[0], evidence(posterior)
    posterior.update(x, torch.ones(1, 3))
    assert_close(predicted, evidence(posterior) - before - 2 * math.log(math.pi))


@pytest.mark.parametrize("saturation", [None, 5.0])
def test_one_feature_gives_the_nig_posterior(saturation):
    x, weights = normal(20, 1) + 3, torch.rand(20, 2)
    both = [kind(2, 1, saturation=saturation) for kind in (NIWPosterior, NIGPosterior)]
    for posterior in both:
        posterior.update(x, weights)
    assert_close(*(posterior.log_prob(x) for posterior in both))


@pytest.mark.parametrize("rank", [0, 2, 5, 9, None])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_density_is_scipys_and_exact_at_full_rank(rank, dtype, monkeypatch):
    monkeypatch.setattr(module, "_CPU_TILE", 50)
    mean, scale, df = normal(3, 5), matrices(3, 5), torch.tensor([0.5, 4, 300])
    x = (3 * normal(23, 5)).float()
    x[0] *= 1e6
    with torch.autocast("cpu"):
        actual = LowRankStudentT.of(mean, scale, df, rank).log_prob(x, dtype)
    if rank in (0, 2):
        diagonal, factor = truncate(scale, rank)
        scale = diagonal.diag_embed() + factor @ factor.mT
    for m in range(3):
        expected = multivariate_t(mean[m], scale[m], df[m].item()).logpdf(x)
        assert_close(actual[:, m], torch.tensor(expected).float(), rtol=2e-5, atol=0)


@pytest.mark.parametrize("rank", [0, 1, 3, 6])
def test_truncation_keeps_the_variances_in_any_units(rank):
    scale, units = matrices(2, 6), 10 ** (3 * normal(6))
    diagonal, factor = truncate(scale, rank)
    assert factor.shape == (2, 6, rank) and (diagonal > 0).all()
    assert_close(diagonal + factor.square().sum(2), scale.diagonal(dim1=1, dim2=2))
    assert_close(truncate(scale * units.outer(units), rank)[0] / units**2, diagonal)


def test_truncation_recovers_one_common_factor():
    scale = (torch.eye(6) + 3).double()
    diagonal, factor = truncate(scale, 1)
    assert_close(diagonal.diag() + factor @ factor.T, scale)


@pytest.mark.parametrize("df", [0.5, 3, 199, 1e4, 1e8, 1e10])
def test_density_is_accurate_up_to_the_gaussian_limit(df):
    with mpmath.workdps(50):
        nu = mpmath.mpf(df)
        peak = mpmath.loggamma(nu / 2 + 32) - mpmath.loggamma(nu / 2)
        expected = peak - 32 * mpmath.log(nu * mpmath.pi) - (nu / 2 + 32) * mpmath.log1p(64 / nu)
    density = LowRankStudentT.of(torch.zeros(1, 64), torch.eye(64)[None], torch.tensor([df]), 8)
    for dtype, tolerance in (torch.float64, 1e-10), (torch.float32, 1e-4):
        actual = density.log_prob(torch.ones(1, 64, dtype=dtype), dtype)
        assert actual.item() == pytest.approx(float(expected), abs=tolerance)


@pytest.mark.parametrize("rank", [0, 2, None])
def test_gradient_matches_finite_differences(rank, monkeypatch):
    monkeypatch.setattr(module, "_CPU_TILE", 30)
    density = fitted().predictive(rank)
    assert torch.autograd.gradcheck(density.log_prob, normal(7, 4).requires_grad_())


def test_backward_keeps_nothing_as_large_as_points_by_components_by_features():
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()), id):
        fitted(8).log_prob(normal(500, 8).requires_grad_())
    assert max(sizes) == 500 * 8


def test_tight_distant_and_degenerate_components_in_float32():
    x = torch.cat([1e3 + 1e-2 * torch.randn(100, 3), torch.ones(100, 3)])
    x[:, 2] = x[:, 1]
    posterior = NIWPosterior(3, 3, kappa=1e-12, scale=1e-4)
    posterior.update(x, torch.eye(3)[:2].repeat_interleave(100, 0))
    actual, df = posterior.log_prob(x), posterior.df[0].item() - 2
    expected = multivariate_t(posterior.mean[0], posterior.scale[0] * 1.01 / df, df).logpdf(x)
    assert actual.isfinite().all()
    assert_close(actual[:, 0], torch.tensor(expected).float(), rtol=1e-5, atol=1e-3)


def test_non_finite_rows_never_enter_and_state_survives_half():
    x, weights = normal(9, 4), 1e5 * torch.rand(9, 3)
    x[0, 0], x[1, 1], weights[2, 2] = torch.inf, torch.nan, torch.nan
    dirty, clean, loaded = (NIWPosterior(3, 4) for _ in range(3))
    dirty.update(x, weights)
    clean.update(x[3:], weights[3:])
    loaded.load_state_dict(dirty.half().state_dict())
    assert_close(loaded.state_dict(), clean.state_dict(), rtol=0, atol=0)
    assert loaded.log_prob(x).isfinite().all(1).tolist() == [False] * 2 + [True] * 7
    assert loaded.log_prob(x[:0]).shape == (0, 3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda p: p.update(normal(2, 5), torch.ones(2, 3)), r"\(N, 4\), received \(2, 5\)"),
        (lambda p: p.update(normal(2, 4), torch.ones(2, 2)), r"shape \(2, 3\)"),
        (lambda p: p.update(normal(2, 4), -torch.ones(2, 3)), "6 negative"),
        (lambda p: p.log_prob(normal(2, 4), rank=-1), "rank"),
        (lambda p: NIWPosterior(1, 4, df=3), "df > 3"),
        (lambda p: NIWPosterior(1, 2, scale=torch.ones(2, 2)), "positive-definite"),
    ],
)
def test_bad_input_is_refused(call, message):
    posterior = NIWPosterior(3, 4)
    with pytest.raises(ValueError, match=message):
        call(posterior)
    assert not posterior.count.any()
