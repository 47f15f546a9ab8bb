import copy
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from toys import blobs

import gmm_nig
from gmm_nig import PUBLISHED, GMMNIGHead, HeadConfig, discriminative_loss
from gmm_nig.fitting.training import OnlineWeights
from gmm_nig.readout import BASE
from gmm_nig.saving.state import TRAINED
from gmm_nig.support.collectives import Ranks


def blocks(size=2):
    """Noisy images of 8 × 8 blocks of one class each, so that neighbours tell a pixel's class."""
    labels = torch.randint(3, (size, 3, 3)).repeat_interleave(8, 1).repeat_interleave(8, 2)
    return F.one_hot(labels, 3).movedim(-1, 1) + 0.8 * torch.randn(size, 3, 24, 24), labels


def network():
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 8, 1), nn.BatchNorm2d(8), nn.ReLU(), nn.Dropout(0.1), nn.Conv2d(8, 3, 1)
    return nn.Sequential(*layers)


def train(model, criterion, steps, *others):
    optimiser = torch.optim.AdamW(nn.ModuleList([model, *others]).parameters(), 0.03)
    for _ in range(steps):
        images, labels = blocks()
        optimiser.zero_grad()
        criterion(model(images), labels).backward()
        optimiser.step()
    return model.eval()


def updating(uq):
    def criterion(logits, labels):
        uq.update(labels)
        return F.cross_entropy(logits, labels)

    return criterion


def test_with_its_own_loss_a_model_trains_bit_for_bit_as_under_softmax():
    expected = train(network(), F.cross_entropy, 12).state_dict()
    model = network()
    uq = gmm_nig.replace_classifier(model)
    state = train(model, updating(uq), 12).state_dict()
    assert uq.head.fitted
    assert all(torch.equal(state[key], value) for key, value in expected.items())


def test_a_bare_head_trains_as_a_replaced_classifier_does():
    bare = network()
    model, head = copy.deepcopy(bare), GMMNIGHead(8, 3)
    head.linear.layer.load_state_dict(
        {"weight": bare[-1].weight.flatten(1), "bias": bare[-1].bias}
    )
    head._end_calibration(TRAINED)  # as after its first backward pass
    bare[-1], uq = nn.Identity(), gmm_nig.replace_classifier(model)
    torch.manual_seed(1)
    train(model, lambda _, labels: uq.loss(labels), 3)
    torch.manual_seed(1)
    train(bare, head.loss, 3, head)
    images = blocks()[0]
    expected = uq.predict(images).probs
    torch.testing.assert_close(head.predict(bare(images)).probs, expected, atol=1e-3, rtol=0)


def test_the_discriminative_gradient_takes_the_linear_term_alone():
    torch.manual_seed(0)
    head = GMMNIGHead(3, 3, config=HeadConfig(generative_weight=0))
    head.loss(*blocks()).backward()
    head.readout.shared[BASE] = 1
    x, labels = blocks()
    logits = head.linear.layer(x.requires_grad_().movedim(1, -1)).movedim(-1, 1)
    expected = torch.autograd.grad(discriminative_loss(logits, labels), x)
    torch.testing.assert_close(torch.autograd.grad(head.loss(x, labels), x), expected)


def test_the_generative_loss_of_some_points_stands_for_all():
    torch.manual_seed(0)
    head = GMMNIGHead(3, 3, config=HeadConfig(generative_weight=1))
    head.update(*blocks())
    x, labels = blocks(32)
    x[16:] *= 3
    expected = -head.mixture.log_density(x).gather(1, labels[:, None]).mean() / 3
    torch.testing.assert_close(head.loss(x, labels), expected, atol=0, rtol=0.02)


@pytest.mark.parametrize("joint", [False, True])
def test_a_head_that_was_only_trained_beats_its_own_logits(joint):
    model = network()
    uq = gmm_nig.replace_classifier(model)
    train(model, (lambda _, labels: uq.loss(labels)) if joint else updating(uq), 30)
    images, labels = blocks(8)
    own, ours = uq._observe(images).logits, uq.predict(images).logits()
    assert F.cross_entropy(ours, labels) < 0.8 * F.cross_entropy(own, labels)


def test_terms_that_are_switched_off_get_no_weight():
    head = GMMNIGHead(3, 3, config=HeadConfig(neighbourhoods=False))
    for _ in range(4):
        head.loss(*blocks())
    assert not head.readout.shared[BASE][2:].any()


def test_online_weights_find_those_that_drew_the_labels():
    torch.manual_seed(0)
    online, ranks = OnlineWeights(), Ranks.of(False, torch.device("cpu"))
    truth = torch.tensor([0.7, 0.3, 0.5, 0.0, 0.2])
    for _ in range(40):
        x = torch.randn(4096, 5, 4)
        labels = (truth @ x).softmax(1).multinomial(1)[:, 0]
        weights = online(x, labels, torch.ones(4, dtype=torch.bool), ranks)
    torch.testing.assert_close(weights, truth, atol=0.05, rtol=0)


def test_a_batch_with_no_labels_changes_nothing():
    head = GMMNIGHead(3, 3)
    for _ in range(3):
        head.loss(*blocks())
    before = copy.deepcopy(head.state_dict())
    x, labels = blocks()
    head.loss(x, torch.full_like(labels, -100))
    for key, value in head.state_dict().items():
        if not key.startswith("status"):
            torch.testing.assert_close(value, before[key], msg=key)


def test_a_resumed_run_goes_on_as_an_unbroken_one():
    torch.manual_seed(0)
    batches, head, resumed = [blocks(1) for _ in range(76)], GMMNIGHead(3, 3), GMMNIGHead(3, 3)
    for batch in batches[:67]:
        head.loss(*batch)
    resumed.load_state_dict(head.state_dict())
    for batch in batches[67:]:
        assert head.loss(*batch) == resumed.loss(*batch)
    torch.testing.assert_close(resumed.state_dict(), head.state_dict(), atol=0, rtol=0)


def test_the_published_rule_learns_a_rare_class_only_with_a_fixed_prior():
    def batch(size):
        labels = (torch.rand(size) < 0.1).long()
        return torch.randn(size, 4) + 0.6 * labels[:, None], labels

    def loss_after_training(anchor):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 32), nn.BatchNorm1d(32), nn.ReLU())
        head = GMMNIGHead(32, 2, config=replace(PUBLISHED, anchor=anchor))
        optimiser = torch.optim.AdamW(model.parameters(), 0.02)
        for x, labels in (batch(256) for _ in range(100)):
            optimiser.zero_grad()
            head.loss(model(x), labels).backward()
            optimiser.step()
        x, labels = batch(4000)
        return F.cross_entropy(head.eval()(model.eval()(x)), labels)

    assert loss_after_training(PUBLISHED.anchor) < 0.8 * loss_after_training(0)


def test_an_anchor_holds_its_share_of_each_mean():
    head, (x, labels) = GMMNIGHead.as_published(8, 3, 1), blobs(3000)
    prior = head.mixture.posterior.prior_mean.clone()
    head.loss(x.requires_grad_(), labels)
    means = head.mixture.mean
    expected = means.lerp(prior, PUBLISHED.anchor)
    torch.testing.assert_close(head.mixture.posterior.mean, expected)
    torch.testing.assert_close(head.mixture.class_means(), means.float())


def test_features_that_do_not_learn_get_no_anchor():
    head, (x, labels) = GMMNIGHead.as_published(8, 3), blobs()
    free = GMMNIGHead(8, 3, config=replace(PUBLISHED, anchor=0))
    head.loss(x, labels), free.loss(x, labels)
    torch.testing.assert_close(head.predict(x).probs, free.predict(x).probs)


def test_updates_thin_out_but_never_stop():
    head, batch, taken = GMMNIGHead(8, 3), blobs(30), []
    for step in range(400):
        before = head.mixture.points.sum()
        head.update(*batch)
        taken += [step] * bool(head.mixture.points.sum() > before)
    gaps = torch.tensor(taken).diff()
    assert (gaps[:16] == 1).all() and gaps.max() < 2 * 31 and (gaps[-3:] == 31).all()
