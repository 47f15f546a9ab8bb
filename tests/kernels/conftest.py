import os

import pytest
import torch

from gmm_nig import GMMNIGHead
from gmm_nig.kernels import Components, Mixture, backends, reference

# Triton reads this when it is imported, so test_triton.py runs these tests in another process.
INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
BACKENDS = ["numba", "torch", pytest.param("cuda", marks=pytest.mark.cuda)]


@pytest.fixture(params=["triton"] if INTERPRETED else BACKENDS)
def device(request, monkeypatch):
    """Runs a test once on each backend, and gives the device for its tensors."""
    if request.param == "torch":
        monkeypatch.setattr(backends, "_fused", lambda _: reference)
    if request.param == "triton":
        from gmm_nig.kernels import gpu

        monkeypatch.setattr(backends, "_fused", lambda _: gpu)
        monkeypatch.setattr(gpu.launch, "_MAX_PROGRAMS", 2)  # so that scratch is used again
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
def make_head():
    def make(width=8, classes=6, components=2, shortlist=None, unknown=(), device="cpu"):
        """Every weight counts, and ordinary scans fall on both sides of the gate and the limits.

        Class 0 is ignored where there are more than two, and the unknown have no statistics.
        """
        head = GMMNIGHead(width, classes, components, 0 if classes > 2 else -100, hosted=True)
        labels = torch.arange(40 * classes) % classes
        features = torch.randn(len(labels), width) + torch.randn(classes, width)[labels] / 2
        for label in unknown:
            labels[labels == label] = head.ignore_index
        head.update(features, labels, host_logits=torch.randn(len(labels), classes))
        readout = head.eval().readout
        evidence, trust = readout.evidence, readout.trust
        for buffer in *evidence.buffers(), *readout.novelty.buffers(), trust.prior:
            buffer.uniform_(0.1, 0.6)
        evidence.correction.normal_(0, 0.1)
        trust.center.normal_(0, 0.3)
        trust.validated.fill_(0.06)
        trust.limits.copy_(torch.tensor([0.5, 0.1]))
        trust.strengths.copy_(torch.tensor([0.5, 3.0, 0.3, 0.4]))
        trust.usual.copy_(torch.tensor([-3.0, -0.5, -5.0]))
        trust.far.fill_(1.0)
        readout.shortlist = shortlist or classes
        return head.to(device)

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
