"""Values and gradients of every backend against the float64 formula."""

import pytest
import torch
from torch.testing import assert_close

from gmm_nig.kernels import Components, Mixture, class_log_density, log_density


def differentiate(function, features, upstream):
    features = features.detach().requires_grad_()
    out = function(features)
    return out.detach(), torch.autograd.grad(out, features, upstream.to(out))[0]


@pytest.fixture
def check(formula):
    def compare(features, mixture, function=None, tolerance=1e-4):
        function = function or (lambda x: class_log_density(x, mixture))
        upstream = torch.randn_like(formula(features, mixture)).float()
        out, gradient = differentiate(function, features, upstream)
        want, slope = differentiate(lambda x: formula(x, mixture), features.double(), upstream)
        assert out.dtype == torch.float32 and out.is_contiguous()
        assert gradient.dtype == features.dtype
        assert_close(out.double(), want, rtol=2e-6, atol=1e-5)
        # Relative to each point's own gradient, however small that is.
        assert ((gradient - slope).norm(dim=1) <= tolerance * slope.norm(dim=1)).all()

    return compare


@pytest.mark.parametrize(
    ("points", "width", "dims", "classes", "components"),
    [
        (1, 1, 1, 1, 1),
        (63, 7, 5, 3, 2),
        (65, 33, 33, 35, 1),
        (130, 64, 64, 20, 3),
        (9, 300, 17, 2, 5),
    ],
)
def test_awkward_sizes(device, make_mixture, check, points, width, dims, classes, components):
    mixture = make_mixture(width, dims, classes, components, device=device)
    check(torch.randn(points, width, device=device), mixture)


@pytest.mark.parametrize("scale", [1e-6, 0.05, 1.0, 3.0, 1e6])
def test_tails_from_cauchy_to_gaussian_at_any_scale(device, make_mixture, check, scale):
    df = [0.5, 1.0, 8.0, 32.0, 33.0, 1e3, 1e6, 1e10]
    mixture = make_mixture(40, 40, classes=8, components=1, df=df, scale=scale, device=device)
    check(torch.randn(20, 40, device=device), mixture)


@pytest.mark.parametrize("df", [3.0, 1e10])
@pytest.mark.parametrize("decades", [5, 30])
def test_far_points_are_not_clamped(device, make_mixture, check, df, decades):
    distance = torch.logspace(0, decades, 61, device=device)[:, None]
    # One component to a class: shares between huge, nearly equal scores are ill-conditioned.
    mixture = make_mixture(20, 20, components=1, df=df, device=device)
    mixture = mixture._replace(matrix=torch.eye(20, device=device))
    check(torch.randn(61, 20, device=device) * distance, mixture)


def test_a_point_on_the_mean_has_the_offset_and_no_gradient(device, make_mixture):
    components = make_mixture(classes=1, components=1, device=device).components
    upstream = torch.ones(1, 1, device=device)
    out, gradient = differentiate(lambda x: log_density(x, components), components.mean, upstream)
    assert_close(out[0], components.offset)
    assert not gradient.any()


def test_large_mean_with_small_spread(device, make_mixture, check):
    mixture = make_mixture(device=device)
    mixture = mixture._replace(center=mixture.center + 1e3, matrix=mixture.matrix * 1e2)
    check(mixture.center + 1e-2 * torch.randn(40, 8, device=device), mixture)


def test_components_alone(device, make_mixture, check):
    components = make_mixture(35, 35, scale=1e-2, device=device).components
    components = components._replace(mean=components.mean + 1e3)
    identity = Mixture(torch.zeros(35, device=device), torch.eye(35, device=device), components, 6)
    x = 1e3 + 1e-2 * torch.randn(70, 35, device=device)
    check(x, identity, lambda x: log_density(x, components))


LAYOUTS = {
    "transposed": lambda new: new(9, 70).T,
    "every other": lambda new: new(140, 18)[::2, ::2],
    "broadcast": lambda new: new(1, 9).expand(70, 9),
    "sequence": lambda new: new(3, 9, 5),
    "one pixel": lambda new: new(70, 9, 1, 1),
    "width equals channels": lambda new: new(2, 9, 15, 9),
    "channels last": lambda new: new(2, 9, 5, 9).contiguous(memory_format=torch.channels_last),
    "cropped": lambda new: new(2, 11, 6, 9)[:, 1:10, 1:, 2:],
    "volume": lambda new: new(1, 9, 3, 4, 5).transpose(2, 4),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(device, make_mixture, check, layout):
    features = LAYOUTS[layout](lambda *shape: torch.randn(shape, device=device))
    check(features, make_mixture(9, 8, classes=10, device=device))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_features_whose_squares_overflow_under_autocast(device, make_mixture, check, dtype):
    mixture = make_mixture(device=device)
    mixture = mixture._replace(center=mixture.center + 300, matrix=mixture.matrix / 10)
    with torch.autocast(device, dtype):
        check((300 + 10 * torch.randn(40, 8, device=device)).to(dtype), mixture, tolerance=1e-2)


@pytest.mark.parametrize("shape", [(0, 8), (0, 8, 4), (2, 8, 0, 3)])
def test_no_points(device, make_mixture, shape):
    features = torch.empty(shape, device=device, requires_grad=True)
    out = class_log_density(features, make_mixture(device=device))
    out.sum().backward()
    assert out.shape == (shape[0], 3, *shape[2:]) and features.grad.shape == shape


@pytest.mark.parametrize("whitened", [True, False])
def test_non_finite_points_spoil_only_themselves(device, make_mixture, whitened):
    mixture = make_mixture(classes=3 if whitened else 1, components=3, device=device)

    def function(x):
        return class_log_density(x, mixture) if whitened else log_density(x, mixture.components)

    clean, upstream = torch.randn(70, 8, device=device), torch.randn(70, 3, device=device)
    upstream[:3] = 0
    features = clean.clone()
    features[:4, 2] = torch.tensor([torch.nan, torch.inf, -torch.inf, torch.inf])
    out, gradient = differentiate(function, features, upstream)
    want, slope = differentiate(function, clean, upstream)
    assert out[:4].isnan().all() and torch.equal(out[4:], want[4:])
    assert not gradient[:3].any() and torch.equal(gradient[4:], slope[4:])
    assert gradient[3].isnan().all()  # A gradient scaler must see the overflow.


def test_gradient_uses_the_parameters_of_the_forward_pass(device, make_mixture):
    mixture = make_mixture(device=device)
    features = torch.randn(10, 8, device=device, requires_grad=True)
    (want,) = torch.autograd.grad(class_log_density(features, mixture).sum(), features)
    out = class_log_density(features, mixture)
    for tensor in (mixture.center, mixture.matrix, *mixture.components):
        tensor.mul_(2)
    assert torch.equal(torch.autograd.grad(out.sum(), features)[0], want)


def test_float64_in_several_chunks(make_mixture, formula):
    mixture = make_mixture(64, 64, 20, 3, df=torch.logspace(0, 10, 60))
    for shape in (300, 64), (70, 64, 3):
        features, upstream = torch.randn(shape).double(), torch.randn(shape)[:, :20]
        got = differentiate(lambda x: class_log_density(x, mixture), features, upstream)
        want = differentiate(lambda x: formula(x, mixture), features, upstream)
        assert_close(got, want, rtol=1e-11, atol=1e-11)


def test_wrong_shapes_are_refused(make_mixture):
    mixture = make_mixture()
    with pytest.raises(ValueError, match=r"\(N, 8\).*received \(2, 5, 8\)"):
        class_log_density(torch.randn(2, 5, 8), mixture)
    with pytest.raises(ValueError, match=r"\(N, 8\).*received \(8,\)"):
        log_density(torch.randn(8), mixture.components)
    with pytest.raises(ValueError, match="for 4 classes"):
        class_log_density(torch.randn(2, 8), mixture._replace(num_classes=4))
    with pytest.raises(ValueError, match=r"received.*\(5,\)"):
        log_density(torch.randn(2, 8), Components(*mixture.components[:3], torch.zeros(5)))


def test_more_tiles_than_workers(device, make_mixture, check):
    points = 300 if device == "cpu" else 200_000
    check(torch.randn(points, 8, device=device), make_mixture(device=device), tolerance=1e-3)
