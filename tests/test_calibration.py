import math

import pytest
import torch
import torch.nn.functional as F

from gmm_nig import fit_temperature


def honest(n=20_000, classes=4):
    logits = 2 * torch.randn(n, classes)
    return logits, torch.distributions.Categorical(logits=logits).sample()


@pytest.mark.parametrize("scale", [0.01, 1, 100])
def test_recovers_the_temperature(scale):
    logits, labels = honest()
    assert fit_temperature(scale * logits, labels)[0] == pytest.approx(scale, rel=0.05)


def test_recovers_class_biases():
    logits, labels = honest()
    skew = torch.tensor([1.0, -1.0, 0.5, -0.5])
    _, bias = fit_temperature(logits + skew, labels, bias=True)
    torch.testing.assert_close(bias, -skew, atol=0.1, rtol=0)


@pytest.mark.parametrize("pick", [torch.argmax, torch.argmin])
def test_all_right_or_all_wrong_gives_a_finite_temperature(pick):
    logits = torch.randn(500, 3)
    labels = pick(logits, 1)
    temperature, bias = fit_temperature(logits, labels)
    scaled = logits / temperature + bias
    assert 0 < temperature < math.inf
    assert torch.equal(scaled.argmax(1), logits.argmax(1))
    assert F.cross_entropy(scaled, labels) <= F.cross_entropy(logits, labels)


def test_a_few_enormous_losses_do_not_flatten_the_rest():
    logits, labels = honest()
    logits[torch.arange(20), labels[:20]] = -1e4
    assert fit_temperature(logits, labels)[0] == pytest.approx(1, rel=0.05)


def test_a_class_that_the_data_lacks_is_not_pushed_down():
    logits, labels = honest()
    _, bias = fit_temperature(logits[labels < 3], labels[labels < 3], bias=True)
    assert bias[3] == 0
