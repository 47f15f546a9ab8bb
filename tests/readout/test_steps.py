"""Evidence, trust and novelty against answers worked by hand."""

import math

import pytest
import torch
from torch.testing import assert_close

from gmm_nig.readout.evidence import Evidence
from gmm_nig.readout.novelty import NoveltyScore
from gmm_nig.readout.terms import Terms, shortlisted
from gmm_nig.readout.trust import LEAST_SHIFT, Signs, Trust
from gmm_nig.support.layout import Layout

ALL = torch.ones(3, dtype=torch.bool)


def terms(model=(0.5, 0.25, 0.25), density=(1.0, 4, 1), around=(1.0, 1, 3)):
    h, d, near = (torch.tensor([values]).log() for values in (model, density, around))
    context = near[:, None].expand(1, 3, 3)
    one = torch.ones(1)
    return Terms(torch.ones(1, 2), d - d.max(), one, one > 0, h, context, one)


def test_evidence_multiplies_its_terms_and_the_gate_goes_back_to_the_model():
    evidence = Evidence(2, 3, 1.0)
    evidence.model_weight.fill_(1), evidence.density_weight.fill_(0.5)
    evidence.context_weight[1], evidence.bias[0] = 1, math.log(2)
    evidence.correction[1] = math.log(3) / 2
    q = [evidence(terms(), ALL, torch.tensor([[share]])).exp()[0] for share in (1.0, 0.5, 0.0)]
    # 2·1·1·2·1 : 1·2·1·1·3 : 1·1·3·1·1
    assert_close(q[0], torch.tensor([4, 6, 3]) / 13)
    assert_close(q[2], torch.tensor([0.5, 0.25, 0.25]))
    assert_close(q[1], (q[0] * q[2]).sqrt() / (q[0] * q[2]).sqrt().sum())


def test_a_class_with_no_statistics_keeps_the_models_probability():
    evidence = Evidence(2, 3, 1.0)
    evidence.density_weight.fill_(1)
    q = evidence(terms(), torch.tensor([True, True, False]), torch.ones(1, 1)).exp()
    assert_close(q[0], torch.tensor([0.15, 0.6, 0.25]))


def test_classes_off_the_shortlist_get_its_least_density():
    density, model = torch.tensor([[-1.0, -5, 0, -9, -2]]), torch.tensor([[4.0, 3, 0, 1, 9]])
    present = torch.tensor([True] * 4 + [False])
    assert shortlisted(lambda c: density.gather(1, c), model, present, 2).tolist() == [
        [-1, -5, -5, -5, -5]
    ]


def test_the_fade_goes_to_the_prior_and_not_to_the_uniform_distribution():
    trust, surprise = Trust(2, 3, doubt=True), torch.tensor([-99.0, -99.0, 1e3])
    trust.prior.copy_(torch.tensor([1.0, 4, 0]))
    log_q = torch.tensor([[0.8, 0.2, 1e-30]] * 3).log()
    excess = torch.tensor([0.0, 1, 0])
    probs, left = trust(log_q, surprise, excess, torch.tensor([True, True, False]))
    assert_close(probs[:2], torch.tensor([[0.8, 0.2, 0], [0.5, 0.5, 0]]))
    assert_close(probs[2], torch.tensor([0.2, 0.8, 0]), atol=1e-3, rtol=0)
    assert_close(left, torch.tensor([1, 0.5, 0.001]))


def test_the_shift_follows_the_classes_and_not_their_mix():
    trust, means = Trust(2, 2, doubt=True), torch.tensor([[0.0, 0], [8, 0]])
    labels = torch.cat([torch.arange(2000) % 2, torch.ones(2000).long(), torch.arange(2000) % 2])
    z = means[labels] + torch.randn(6000, 2)
    z[4000:, 1] += 1
    density, ones = -torch.cdist(z, means).square() / 2, torch.ones(6000)
    points, layout = Terms(z, density, ones, ones > 0), Layout((3, 2000), 3)
    signs = trust.signs(points, trust.residuals(points, means, ALL[:2], layout), layout)
    assert signs.shift.tolist() == pytest.approx([LEAST_SHIFT, LEAST_SHIFT, 0.5], rel=0.1)


def test_a_scan_fades_by_the_sum_of_its_signs_and_one_point_says_nothing_of_a_scan():
    trust, layout = Trust(2, 3, doubt=True), Layout((2,), 2, torch.arange(2))
    trust.strengths.copy_(torch.tensor([0.5, 2, 1, 1])), trust.limits[1].fill_(1)
    point = Terms(*(None if t is None else torch.cat([t, t]) for t in terms()[:7]))
    signs = trust.signs(point, (torch.zeros(2, 2), torch.ones(2)), layout)
    assert signs.conflict.tolist() == pytest.approx([0.75 * math.log(4)] * 2)
    signs = Signs(*torch.tensor([[0.5, 0.5], [0.6, 0.6], [400, 1], [1.1, 1.1]]))
    surprise = trust.typical + trust.spread * torch.tensor([0, 3])
    assert_close(trust.excess(surprise, 1.0, signs, layout), torch.tensor([1.5, 1]))
    assert_close(trust.excess(surprise, 0.5, signs, layout), torch.tensor([1.5, 0.5]))


def test_the_gate_closes_soon_after_what_was_validated():
    trust, shifts = Trust(2, 2, doubt=True), torch.tensor([0.05, 0.1, 0.1 * math.exp(0.25), 0.2])
    signs = Signs(*[shifts] * 4)
    assert not trust.gate(signs).any()
    trust.validated.fill_(0.1)
    assert_close(trust.gate(signs), torch.tensor([1, 1, 0.5, 0]))


def test_novelty_rises_with_each_clue_and_large_logits_cannot_hide_far_features():
    n, score = 500, NoveltyScore()
    h = (3 * torch.randn(n, 3)).log_softmax(1)
    context = (h[:, None] + torch.randn(n, 3, 3)).log_softmax(2)
    usual = Terms(h, h, torch.randn(n), torch.ones(n) > 0, h, context, torch.randn(n))
    assert torch.equal(score(usual), usual.surprise)
    score.fit(usual)
    assert score(usual).mean() == pytest.approx(usual.surprise.mean().item(), abs=0.02)
    assert (score(usual._replace(energy=usual.energy + 1)) >= score(usual)).all()
    assert score(usual._replace(model=h.flip(0))).mean() > score(usual).mean() + 0.1
    far = usual._replace(surprise=usual.surprise + 20, energy=usual.energy - 1e3)
    assert score(far).min() > score(usual).max()
