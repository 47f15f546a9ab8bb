"""The readout against known answers, and fused inference on every backend against the readout."""

import math

import pytest
import torch
from torch.testing import assert_close

from gmm_nig.kernels import Readout, predict, read_out


@pytest.fixture
def check(formula):
    def compare(features, mixture, readout, host):
        got = predict(features, mixture, readout, host)
        want = read_out(formula(features, mixture), len(mixture.matrix), readout, host)
        assert torch.equal(got[0], want[0])
        assert_close(got[1:], [part.float() for part in want[1:]], rtol=1e-4, atol=2e-6)
        assert torch.equal(got[1] == 0, want[1] == 0)
        return got

    return compare


def test_readout_worked_by_hand():
    seen, borrowed = torch.tensor([[False, True, True, False], [False, False, False, True]])
    gate = torch.tensor([0.5, 1.0, 2.0])
    readout = Readout(seen, borrowed, torch.full((4,), 0.5), torch.ones(4), torch.zeros(4), gate)
    density = torch.tensor([[99.0, -8.0, -8.0 - 2 * math.log(3), 99.0]])
    # Novelty is 8 / 4 = 2, so the doubt is 0.5·sigmoid(0) = 0.25, and q is 3 to 1.
    labels, probs, confidence, entropy, novelty = read_out(density, 4, readout)
    assert_close(probs[0], torch.tensor([0, 11 / 16, 5 / 16, 0]))
    assert (labels.item(), novelty.item(), confidence.item()) == (1, 2, probs[0, 1])
    assert entropy.item() == pytest.approx(0.621086, abs=1e-6)
    # The host's 1 to 3 evens the seen classes out, and they share what it leaves of the third.
    labels, probs, *_ = read_out(density, 4, readout, torch.tensor([[9.0, 1, 3, 4]]).log())
    assert_close(probs[0], torch.tensor([0, 1 / 4, 1 / 4, 1 / 2]) * 0.75 + (seen | borrowed) / 12)
    assert labels.item() == 3


def test_bad_points_put_no_nan_in_the_readout_gradient(make_readout):
    readout, density, host = make_readout(5), torch.randn(4, 5), torch.randn(4, 5)
    density[0], host[1, 3], host[2, 3] = torch.nan, torch.inf, -torch.inf
    learned = [tensor.requires_grad_() for tensor in (density, host, *readout[2:])]
    entropy = read_out(density, 8, readout, host)[3]
    for gradient in torch.autograd.grad(entropy.sum(), learned):
        assert gradient.isfinite().all() and gradient.any()


@pytest.mark.parametrize("hosted", [False, True])
@pytest.mark.parametrize(
    ("shape", "classes", "components"), [((1, 3), 1, 1), ((70, 20), 20, 3), ((2, 9, 5, 7), 40, 1)]
)
def test_equals_the_readout_of_the_density(
    device, make_mixture, make_readout, check, shape, classes, components, hosted
):
    mixture = make_mixture(shape[1], min(shape[1], 17), classes, components, device=device)
    features = torch.randn(shape, device=device, requires_grad=True)
    host = 3 * torch.randn(classes, shape[0], *shape[2:], device=device).transpose(0, 1)
    got = check(features, mixture, make_readout(classes, device), host.half() if hosted else None)
    assert not any(part.requires_grad for part in got)


@pytest.mark.parametrize("hosted", [False, True])
def test_far_and_bad_points(device, make_mixture, make_readout, check, hosted):
    features, host = torch.randn(12, 8, device=device), torch.randn(12, 5, device=device)
    features[0, 1], features[1, 2] = torch.nan, -torch.inf
    host[2, 3], host[3, 0], host[4, 1:] = torch.nan, torch.inf, -torch.inf
    host[5, 3], host[6, 2] = -torch.inf, 200
    features[7] *= 30
    features[8] *= 1e30
    arguments = make_mixture(classes=5, device=device), make_readout(5, device)
    labels, probs, _, _, novelty = check(features, *arguments, host if hosted else None)
    bad, valid = (5, 4) if hosted else (2, 3)
    assert (labels[:bad] == 1).all() and (novelty[:bad] == torch.inf).all()
    assert_close(probs[:bad, 1], torch.full((bad,), 1 / valid, device=device))
    assert novelty[bad:].isfinite().all()


def test_labels_are_taken_before_total_doubt(device, make_mixture, make_readout):
    features = torch.randn(50, 8, device=device)
    mixture, readout = make_mixture(classes=6, device=device), make_readout(6, device)
    gate = torch.tensor([1.0, 100.0, -50.0], device=device)
    labels, _, confidence, *_ = predict(features, mixture, readout._replace(gate=gate))
    assert (confidence == 1 / 4).all()
    assert torch.equal(labels, predict(features, mixture, readout)[0]) and len(labels.unique()) > 1


def test_no_points(device, make_mixture, make_readout):
    features = torch.empty(2, 8, 0, device=device)
    out = predict(features, make_mixture(device=device), make_readout(3, device))
    assert [part.shape for part in out] == [(2, 0), (2, 3, 0), (2, 0), (2, 0), (2, 0)]


def test_wrong_shapes_are_refused(make_mixture, make_readout):
    features, mixture = torch.randn(4, 8), make_mixture()
    with pytest.raises(ValueError, match="readout for 3 classes"):
        predict(features, mixture, make_readout(4))
    with pytest.raises(ValueError, match=r"\(4, 3\).*received \(5, 3\)"):
        predict(features, mixture, make_readout(3), torch.randn(5, 3))
