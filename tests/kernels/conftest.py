import os

import pytest
import torch

from gmm_nig import GMMNIGHead
from gmm_nig import formulas as f
from gmm_nig.kernels import Components, Mixture, backends, plain
from gmm_nig.kernels.trials import busy_weights

# Triton reads this when it is imported, so test_triton.py runs these tests in another process.
INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
BACKENDS = ["numba", "torch", pytest.param("cuda", marks=pytest.mark.cuda)]


class Everything(set):
    def __contains__(self, _):
        return True


@pytest.fixture
def no_trials(monkeypatch):
    monkeypatch.setattr(backends, "proven", Everything())


@pytest.fixture(params=["triton"] if INTERPRETED else BACKENDS)
def device(request, monkeypatch):
    """Runs a test once on each backend, and gives the device for its tensors."""
    if request.param == "torch":
        monkeypatch.setitem(backends.chosen, torch.device("cpu"), plain)
    if request.param == "triton":
        from gmm_nig.kernels import gpu

        monkeypatch.setitem(backends.chosen, torch.device("cpu"), gpu)
        request.getfixturevalue("no_trials")  # the interpreter is slow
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
    def make(width=8, classes=6, components=2, shortlist=0, unknown=(), device="cpu"):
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
        busy = busy_weights(classes, head.mixture.width, torch.randn)
        for name in "shared", "classwise", "correction", "residual":
            getattr(readout, name).copy_(getattr(busy, name))
        readout.classwise[:, f.LABEL_OFFSET] -= 1e30 * ~readout.valid
        readout.restrict(head.mixture.present, True)
        head.status.set(shortlist=shortlist)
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
