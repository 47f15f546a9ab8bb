"""Evidence, trust and novelty against answers worked by hand."""

import math

import pytest
import torch
from torch.testing import assert_close

from gmm_nig import HeadConfig
from gmm_nig import formulas as f
from gmm_nig.fitting.trust import fit_novelty
from gmm_nig.kernels import Weights
from gmm_nig.kernels.plain import readout as steps
from gmm_nig.readout import Readout
from gmm_nig.support.layout import Layout

ONE = torch.ones(())


def unfitted(present=(True, True, True), ignored=-100, frequency=1.0):
    readout = Readout(2, len(present), ignored, HeadConfig())
    readout.reset(has_logits=True, keep_labels=False)
    readout.classwise[:, f.FREQUENCY] = torch.as_tensor(frequency)
    readout.restrict(torch.tensor(present), trained=True)
    own = readout.shared, readout.classwise, readout.correction, readout.residual
    return Weights(*own, torch.zeros(len(present), 2)), readout.shared, readout.classwise.T


def point(model=(0.5, 0.25, 0.25), density=(1.0, 4, 1), around=(1.0, 1, 3), surprise=1.0):
    h, d = (torch.tensor([values]).log() for values in (model, density))
    near, one = torch.tensor([around]) - f.SMOOTHING, torch.ones(1, 1)
    z = torch.ones(1, 2)
    return steps.Terms(one[0] > 0, z, d - d.max(), surprise * one, h, h, [near] * 3, one)


def test_evidence_multiplies_its_terms_and_the_gate_goes_back_to_the_model():
    weights, w, v = unfitted()
    v[f.DENSITY], w[f.CONTEXT + 1], v[f.BIAS, 0] = 0.5, 1, math.log(2)
    weights.correction[1] = math.log(3) / 2
    q = [steps.evidence(point(), weights, share * ONE).exp()[0] for share in (1.0, 0.5, 0.0)]
    # 2·1·1·2·1 : 1·2·1·1·3 : 1·1·3·1·1
    assert_close(q[0], torch.tensor([4, 6, 3]) / 13)
    assert_close(q[2], torch.tensor([0.5, 0.25, 0.25]))
    assert_close(q[1], (q[0] * q[2]).sqrt() / (q[0] * q[2]).sqrt().sum())


def test_a_class_with_no_statistics_keeps_the_models_probability():
    weights, _, v = unfitted((True, True, False))
    v[f.DENSITY] = 1
    assert_close(steps.evidence(point(), weights, ONE).exp()[0], torch.tensor([0.25, 0.5, 0.25]))


def test_classes_off_the_shortlist_get_its_least_density():
    density, logits = torch.tensor([[-1.0, -5, 0, -9, -2]]), torch.tensor([[4.0, 3, 0, 1, 9]])
    relative, surprise = steps.relative_density(density, logits, torch.arange(5) < 4, 2, 4)
    assert relative.tolist() == [[0, -4, -4, -4, 0]] and surprise == 0.25


@pytest.mark.parametrize(
    ("surprise", "excess", "probs", "trust"),
    [
        (-99, 0, [0.8, 0.2, 0], 1),
        (-99, 1, [0.5, 0.5, 0], 0.5),
        (1e3, 0, [0.2006, 0.7994, 0], 1e-3),
    ],
)
def test_the_fade_goes_to_the_prior_and_not_to_the_uniform(surprise, excess, probs, trust):
    weights = unfitted(ignored=2, frequency=[1.0, 4, 1])[0]
    log_q = torch.tensor([[0.8, 0.2, 1e-30]]).log()
    got = steps.faded(point(surprise=surprise), weights, log_q, excess * ONE)
    assert_close(got, (torch.tensor([probs]), trust * ONE.view(1, 1)))


@pytest.mark.parametrize(("excess", "prior"), [(1, [0.45, 0.8]), (9, [0.21, 0.8])])
def test_a_scan_fades_to_its_own_classes_as_far_as_it_is_trusted(excess, prior):
    weights, w, _ = unfitted(ignored=2, frequency=[1.0, 4, 1])
    w[f.MIX_WEIGHT], q, beta = 1, torch.tensor([[0.8, 0.2, 1e-30]]), 1 / (1 + excess)
    got = steps.faded(point(surprise=-99), weights, q.log(), excess * ONE, torch.eye(3)[:1])[0]
    want = torch.tensor([[*prior, 0]]) ** (1 - beta) * q**beta
    assert_close(got, want / want.sum())


def test_the_shift_follows_the_classes_and_not_their_mix():
    weights, w, _ = unfitted((True, True))
    weights.means[1, 0] = 8
    labels = torch.cat([torch.arange(2000) % 2, torch.ones(2000).long(), torch.arange(2000) % 2])
    z, ones = weights.means[labels] + torch.randn(6000, 2), torch.ones(6000, 1)
    z[4000:, 1] += 1
    h = (-torch.cdist(z, weights.means).square() / 2).log_softmax(1)
    terms = steps.Terms(ones[:, 0] > 0, z, h, ones, h, h, [], ones)
    scans = steps.scan_sums(terms, weights, Layout((3, 2000), 3)).statistics(w, weights.residual)
    assert scans.shift[:, 0].tolist() == pytest.approx(
        [f.LEAST_SHIFT, f.LEAST_SHIFT, 0.5], rel=0.1
    )


def test_a_scan_fades_by_the_sum_of_its_statistics_and_one_point_says_nothing_of_a_scan():
    weights, w, _ = unfitted()
    scans = steps.scan_sums(point(), weights, Layout((1,), 1)).statistics(w, weights.residual)
    assert scans.conflict.item() == pytest.approx(0.75 * math.log(4))
    assert scans.min_entropy.item() == pytest.approx(math.log(2))
    w[f.SHIFT_STRENGTH : f.SCAN_LIMIT + 1] = torch.tensor([2.0, 1, 1, 1, 1])
    excess = f.scan_excess(w, 0.5, 0.6, 1.1, 0.3, torch.tensor([400.0, 1]))
    assert_close(excess, torch.tensor([1 + 0.5 + 1 + 0.2 - 1, 0]))
    w[f.KNEE] = 0.7
    assert f.scan_excess(w, 0.5, 0.6, 1.1, 0.3, torch.tensor(400.0)) == pytest.approx(0.7 + 0.1)


def test_the_gate_closes_soon_after_what_was_validated():
    w, shifts = unfitted()[1], torch.tensor([0.05, 0.1, 0.1 * math.exp(0.25), 0.2])
    assert not f.gate(w, shifts).any()
    w[f.VALIDATED] = 0.1
    assert_close(f.gate(w, shifts), torch.tensor([1, 1, 0.5, 0]))


def test_novelty_rises_with_each_part_and_large_logits_cannot_hide_far_features():
    w, h = unfitted()[1], (3 * torch.randn(500, 3)).log_softmax(1)
    around, (surprise, energy) = [(h + torch.randn(500, 3)).softmax(1)] * 3, torch.randn(2, 500, 1)
    usual = steps.Terms(torch.ones(500) > 0, h, h, surprise, h, h, around, energy)

    def novelty(**changes):
        return f.novelty(w, *steps.novelty_parts(usual._replace(**changes)))

    assert torch.equal(novelty(), surprise)
    fit_novelty(w, usual, usual.real)
    assert novelty().mean() == pytest.approx(surprise.mean().item(), abs=0.02)
    assert (novelty(energy=energy + 1) >= novelty()).all()
    assert novelty(model=h.flip(0)).mean() > novelty().mean() + 0.1
    assert novelty(surprise=surprise + 20, energy=energy - 1e3).min() > novelty().max()
