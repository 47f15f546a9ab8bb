import os

import pytest
import torch

from gmm_nig.kernels import Components, Mixture, Readout, ops, reference

# Triton reads this when it is imported, so test_triton.py runs these tests in another process.
INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
BACKENDS = ["numba", "torch", pytest.param("cuda", marks=pytest.mark.cuda)]


@pytest.fixture(params=["triton"] if INTERPRETED else BACKENDS)
def device(request, monkeypatch):
    """Runs a test once on each backend, and gives the device for its tensors."""
    if request.param == "torch":
        monkeypatch.setattr(ops, "_fused", lambda _: reference)
    if request.param == "triton":
        from gmm_nig.kernels import gpu

        monkeypatch.setattr(ops, "_fused", lambda _: gpu)
    return "cuda" if request.param == "cuda" else "cpu"


@pytest.fixture
def make_mixture():
    def make(width=8, dims=8, classes=3, components=2, df=8.0, scale=1.0, device="cpu"):
        count = classes * components
        df = torch.as_tensor(df).expand(count)
        spread = scale * (0.5 + torch.rand(count, dims))
        parts = (
            scale * torch.randn(count, dims),
            1 / (spread * df.sqrt()[:, None]),
            (df + 1) / 2,
            torch.randn(count),
        )
        center, matrix = torch.randn(width), scale * torch.randn(dims, width) / width**0.5
        parts = Components(*(part.to(device) for part in parts))
        return Mixture(center.to(device), matrix.to(device), parts, classes)

    return make


@pytest.fixture
def make_readout():
    def make(classes, device="cpu"):
        """Class 0 is not valid and class 2 is borrowed, where there are enough classes."""
        index = torch.arange(classes)
        borrowed = index == 2
        seen = ~borrowed & ((index > 0) | (classes == 1))
        weights = 0.1 + torch.rand(classes) / 5, torch.rand(classes), torch.randn(classes)
        parts = seen, borrowed, *weights, torch.tensor([0.9, 2.0, 1.5])
        return Readout(*(part.to(device) for part in parts))

    return make


@pytest.fixture
def formula():
    """The class log-densities as written on paper, in float64, through the N×M×D tensor."""

    def evaluate(features, mixture):
        mean, inverse_scale, exponent, offset = (part.double() for part in mixture.components)
        z = (features.double().movedim(1, -1) - mixture.center) @ mixture.matrix.double().T
        terms = ((z.unsqueeze(-2) - mean) * inverse_scale).square().log1p()
        scores = offset - exponent * terms.sum(-1)
        return scores.unflatten(-1, (mixture.num_classes, -1)).logsumexp(-1).movedim(-1, 1)

    return evaluate
