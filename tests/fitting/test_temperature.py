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


def places(mixes, scans_each, skew=0.0):
    """Logits that are right for equally frequent classes, at places with other frequencies."""
    mixes = torch.tensor(mixes).repeat_interleave(scans_each, 0)
    labels = torch.multinomial(mixes, 2000, replacement=True)
    logits = F.one_hot(labels, mixes.shape[1]) + torch.randn(*labels.shape, mixes.shape[1])
    return (logits + skew).mT, labels, torch.arange(len(labels)).unsqueeze(1).expand_as(labels)


def test_with_scans_the_class_mix_of_two_places_is_not_taken_for_a_bias():
    logits, labels, scans = places([[8.0, 1, 1, 1], [1, 8, 1, 1]], 3)
    assert fit_temperature(logits, labels, bias=True)[1].abs().max() > 0.5
    assert fit_temperature(logits, labels, bias=True, groups=scans)[1].abs().max() < 0.15


def test_with_scans_a_fault_that_all_places_share_is_still_mended():
    skew = torch.tensor([1.0, -1.0, 0.5, -0.5])
    logits, labels, scans = places([[3.0, 2, 3, 2], [2, 3, 2, 3]], 12, skew)
    temperature, bias = fit_temperature(5 * logits, labels, bias=True, groups=scans)
    assert temperature == pytest.approx(5, rel=0.15)
    torch.testing.assert_close(bias, -skew, atol=0.3, rtol=0)


def test_groups_of_another_shape_are_refused():
    logits, labels = honest(100)
    with pytest.raises(ValueError, match=r"groups of shape \(100,\), received \(5,\)"):
        fit_temperature(logits, labels, groups=torch.arange(5))
