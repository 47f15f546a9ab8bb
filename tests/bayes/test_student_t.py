import math

import mpmath
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, stats

from gmm_nig import Prediction, entropy, student_t_logpdf

DFS = st.floats(math.log(0.5), math.log(1e10)).map(math.exp)


def exact(x, df):
    with mpmath.workdps(50):
        nu = mpmath.mpf(df)
        norm = mpmath.loggamma((nu + 1) / 2) - mpmath.loggamma(nu / 2)
        return float(
            norm - mpmath.log(nu * mpmath.pi) / 2 - (nu + 1) / 2 * mpmath.log1p(x * x / nu)
        )


@given(DFS, st.floats(-50, 50, width=32))
def test_matches_fifty_digits(df, x):
    for dtype, tolerance in (torch.float64, 1e-11), (torch.float32, 1e-6):
        value = student_t_logpdf(torch.tensor([x], dtype=dtype), df)
        assert value.dtype == dtype
        assert value.item() == pytest.approx(exact(x, df), rel=tolerance)


@pytest.mark.parametrize("df", [0.5, 3, 199.9, 200, 1e4])
def test_matches_scipy_and_integrates_to_one(df):
    x = torch.linspace(-30, 30, 61, dtype=torch.float64)
    expected = torch.from_numpy(stats.t.logpdf(x, df, 2.0, 0.5))
    torch.testing.assert_close(student_t_logpdf(x, df, 2.0, 0.5), expected)

    def density(value):
        return student_t_logpdf(torch.tensor(value, dtype=torch.float64), df, 2.0, 0.5).exp()

    assert integrate.quad(density, -math.inf, math.inf)[0] == pytest.approx(1, abs=1e-6)


@pytest.mark.parametrize("df", [1e8, 1e10, math.inf])
def test_tends_to_the_gaussian_in_float32(df):
    x = torch.linspace(-5, 5, 21)
    expected = torch.distributions.Normal(0, 1).log_prob(x)
    torch.testing.assert_close(student_t_logpdf(x, torch.full((21,), df)), expected)


def test_broadcasts_and_differentiates_every_argument():
    arguments = [torch.rand(s, dtype=torch.float64) + 0.5 for s in [(3, 1), (2,), (), (3, 2)]]
    arguments[1][1] = 500
    assert torch.autograd.gradcheck(student_t_logpdf, [a.requires_grad_() for a in arguments])


def test_refuses_a_negative_scale():
    with pytest.raises(ValueError, match=r"scale > 0, received -1"):
        student_t_logpdf(torch.zeros(1), 3.0, scale=-1.0)


def test_entropy_of_zeros_has_a_finite_gradient():
    probs = torch.tensor([[0.25, 0.75, 0.0]], requires_grad=True)
    entropy(probs).backward()
    assert entropy(probs).item() == pytest.approx(stats.entropy([0.25, 0.75]))
    assert probs.grad.isfinite().all()


def prediction(*shape):
    probs = torch.randn(shape).softmax(1)
    confidence, labels = probs.max(1)
    return Prediction(labels, probs, confidence, entropy(probs), torch.rand(labels.shape))


def test_take_goes_from_pixels_to_points():
    grid = prediction(2, 3, 4, 5)
    points = grid.take(torch.tensor([27, 0, 27]))
    assert torch.equal(points.probs[0], grid.probs[1, :, 1, 2])
    assert points.novelty[2] == grid.novelty[1, 1, 2]
    with pytest.raises(ValueError, match="received -2"):
        grid.take(torch.tensor([-2]))


def test_resize_keeps_the_fields_consistent():
    small = prediction(2, 3, 4, 5)
    small.novelty[0, 0, 0] = math.inf
    large = small.resize((12, 15))
    assert torch.equal(large.labels, large.probs.argmax(1))
    torch.testing.assert_close(large.confidence, large.probs.amax(1))
    torch.testing.assert_close(large.probs[..., 1::3, 1::3], small.probs)
    assert not large.novelty.isnan().any()
    with pytest.raises(ValueError, match="take"):
        prediction(6, 3).resize((2, 3))
