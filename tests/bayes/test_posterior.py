import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from toys import assert_same_state, state

from gmm_nig import NIGPosterior, SinkhornEM

PRIOR = {"mean": 0.3, "kappa": 0.7, "alpha": 1.5, "beta": 2.0}


def textbook(x, r, mean, kappa, alpha, beta):
    n = r.sum(0).unsqueeze(1)
    average = r.T @ x / n
    squares = (r.unsqueeze(2) * (x.unsqueeze(1) - average) ** 2).sum(0)
    return (
        (kappa * mean + n * average) / (kappa + n),
        kappa + n[:, 0],
        alpha + n[:, 0] / 2,
        beta + squares / 2 + kappa * n * (average - mean) ** 2 / (2 * (kappa + n)),
    )


def parameters(posterior):
    return posterior.mean, posterior.kappa, posterior.alpha, posterior.beta


@given(st.integers(1, 60), st.integers(1, 7), st.sampled_from([(0.0, 1.0), (1e3, 1e-2)]))
def test_update_is_the_textbooks_in_any_order_batching_or_merge(n, batches, place):
    prior = {**PRIOR, "mean": place[0], "beta": place[1] ** 2}
    x, r = (place[0] + place[1] * torch.randn(n, 4)), torch.rand(n, 3) + 0.01
    streamed, merged = NIGPosterior(3, 4, **prior), NIGPosterior(3, 4, **prior)
    for index in torch.randperm(n).tensor_split(batches):
        streamed.update(x[index], r[index])
        part = NIGPosterior(3, 4)
        part.update(x[index], r[index])
        merged.merge(part)
    expected = textbook(x.double(), r.double(), **prior)
    for posterior in streamed, merged:
        torch.testing.assert_close(parameters(posterior), expected, rtol=1e-8, atol=1e-12)


def log_marginal(posterior):
    """Up to (2π)^(−nD/2) and the prior's own term."""
    _, kappa, alpha, beta = parameters(posterior)
    return (alpha.lgamma() - alpha * beta[0].log() - kappa.log() / 2).sum()


@given(st.integers(0, 40))
def test_predictive_is_the_ratio_of_marginal_likelihoods(n):
    posterior, point = NIGPosterior(1, 3, **PRIOR), 3 * torch.randn(1, 3, dtype=torch.float64)
    posterior.update(torch.randn(n, 3), torch.rand(n, 1))
    predicted, before = posterior.log_prob(point), log_marginal(posterior)
    posterior.update(point, torch.ones(1, 1))
    ratio = log_marginal(posterior) - before - 1.5 * math.log(2 * math.pi)
    assert predicted.item() == pytest.approx(ratio.item(), rel=1e-9)


@pytest.mark.parametrize("place", [(0.0, 1.0), (1e3, 1e-2)])
@pytest.mark.parametrize("weight", [1e-3, 1, 1e8])
def test_float32_predictive_matches_scipy(place, weight):
    posterior = NIGPosterior(2, 5, place[0], 1.0, 0.25, place[1] ** 2)
    x = place[0] + place[1] * torch.randn(100, 5)
    posterior.update(x, weight * torch.rand(100, 2))
    mean, kappa, alpha, beta = parameters(posterior)
    scale = (beta * ((kappa + 1) / (alpha * kappa))[:, None]).sqrt()
    expected = stats.t.logpdf(x.double()[:, None], 2 * alpha[:, None], mean, scale).sum(2)
    torch.testing.assert_close(
        posterior.log_prob(x).double(), torch.from_numpy(expected), rtol=1e-5, atol=1e-4
    )


def test_saturation_bounds_the_tails_but_not_kappa():
    posterior = NIGPosterior(1, 1, saturation=4.0)
    posterior.update(3 * torch.randn(100_000, 1), torch.ones(100_000, 1))
    assert posterior.kappa.item() == 100_001
    assert 2 * posterior.alpha.item() == pytest.approx(6, abs=1e-3)
    assert posterior.beta.item() == pytest.approx(1 + 2 * 9, rel=0.02)


def test_non_finite_rows_and_refused_calls_leave_no_trace():
    posterior, clean = NIGPosterior(2, 3), NIGPosterior(2, 3)
    x, r = torch.randn(10, 3), torch.rand(10, 2)
    x[0, 1], r[1, 0] = math.inf, math.nan
    posterior.update(x, r)
    clean.update(x[2:], r[2:])
    for bad, message in ((x[:, :2], r), r"\(N, 3\)"), ((x, -r), "≥ 0"), ((x, r.T), "shape"):
        with pytest.raises(ValueError, match=message):
            posterior.update(*bad)
    assert_same_state(posterior, clean)


def test_half_does_not_round_the_statistics():
    posterior = NIGPosterior(1, 2)
    posterior.update(torch.randn(9, 2), torch.full((9, 1), 1e5))
    before = state(posterior)
    assert_same_state(posterior.half().to(torch.bfloat16).float(), before)


@given(st.integers(50, 300), st.integers(2, 5), st.sampled_from([0.1, 3, 30]))
def test_sinkhorn_marginals(n, k, spread):
    r = SinkhornEM().assign(spread * (torch.randn(n, k) + 2 * torch.randn(k)))
    torch.testing.assert_close(r.sum(1), torch.ones(n))
    torch.testing.assert_close(r.sum(0), torch.full((k,), n / k), rtol=0.08, atol=1)


def test_sinkhorn_is_plain_em_when_already_balanced():
    scores = torch.randn(40, 2)
    scores = torch.cat([scores, scores.flip(1)])
    torch.testing.assert_close(SinkhornEM().assign(scores), scores.softmax(1))


@pytest.mark.parametrize(
    "scores",
    [
        1e4 * torch.randn(64, 3).sign(),
        torch.randn(64, 3) - torch.tensor([0, 0, 1e4]),
        torch.randn(2, 5),
        torch.full((4, 2), -math.inf),
        torch.randn(0, 3),
    ],
)
def test_sinkhorn_survives_extreme_scores(scores):
    torch.testing.assert_close(SinkhornEM().assign(scores).sum(1), torch.ones(len(scores)))


def test_sinkhorn_feeds_a_starved_component():
    r = SinkhornEM().assign(torch.randn(300, 3) - torch.tensor([0, 0, 1e4]))
    torch.testing.assert_close(r.sum(0), torch.full((3,), 100.0), rtol=0.05, atol=0)


def test_em_steps_find_two_clusters():
    x = torch.cat([torch.randn(300, 1) - 4, torch.randn(300, 1) + 4])
    means = torch.tensor([[9.0], [10.0]])
    for _ in range(3):
        means = SinkhornEM().step(x, -(x - means.T).square() / 2).mean.float()
    torch.testing.assert_close(means, torch.tensor([[-4.0], [4.0]]), atol=0.2, rtol=0)
