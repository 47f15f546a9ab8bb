import math
from dataclasses import replace
from itertools import combinations

import pytest
import torch
from scipy import stats
from torch.distributions import Dirichlet, Normal, kl_divergence
from torch.nn import functional as F

from gmm_nig.lidar.datasets import find_scans
from gmm_nig.lidar.evaluation import evaluate
from gmm_nig.lidar.methods import METHODS, build, networks
from gmm_nig.lidar.methods.evidential import _kl_to_uniform
from gmm_nig.lidar.projection import project
from gmm_nig.lidar.samples import IGNORE, Images
from gmm_nig.lidar.segmenter import Segmenter
from gmm_nig.lidar.tables import TABLES
from gmm_nig.losses import discriminative_loss


@pytest.mark.parametrize("method", METHODS)
def test_each_method_learns_and_survives_its_checkpoint(
    workspace, tiny, streets, tmp_path, method
):
    config, scans = replace(tiny, method=method), find_scans(streets, "08")
    workspace.train([config])
    segmenter = workspace.finish(config)
    result = evaluate(segmenter, scans, by_range=False)
    commonest = max(row["count"] for row in result["classes"].values()) / result["count"]
    assert result["accuracy"] > commonest

    segmenter.save(tmp_path / "model.pt")
    points = scans[0].points()
    prediction = segmenter.predict(points)
    assert prediction.novelty.isfinite().all()
    assert prediction.novelty.std() > 0
    torch.testing.assert_close(Segmenter.load(tmp_path).predict(points), prediction)


@pytest.mark.parametrize("method", [m for m in METHODS if not METHODS[m].softmax_networks])
def test_an_unlabelled_batch_in_mixed_precision_is_harmless(tiny, method):
    model = build(replace(tiny, method=method))
    with torch.autocast("cpu"):
        loss = model.loss(torch.randn(2, 5, 16, 16), torch.full((2, 16, 16), IGNORE), 0)
    loss.backward()
    assert loss == 0
    assert all(p.grad.isfinite().all() for p in model.parameters() if p.grad is not None)


def test_every_row_of_every_table_can_be_built(tiny):
    for rows in TABLES.values():
        configs = [replace(tiny, **changes) for changes in rows.values()]
        assert len({config.name() for config in configs}) == len(rows)
        assert all(build(config).classes == 19 for config in configs)


def test_ensembles_of_different_seeds_share_no_member(tiny):
    ensembles = [networks(replace(tiny, method="ensemble", seed=seed)) for seed in range(3)]
    assert len({member.seed for members in ensembles for member in members}) == 15
    assert ensembles[0][:1] == networks(replace(tiny, method="mc-dropout"))


def test_mc_dropout_leaves_batch_norm_alone(tiny):
    model = build(replace(tiny, method="mc-dropout")).eval()
    before = {name: value.clone() for name, value in model.state_dict().items()}
    assert model.predict(torch.randn(1, 5, 16, 16)).novelty.max() > 0
    torch.testing.assert_close(model.state_dict(), before)


def test_evidential_kl():
    alpha = 1 + 50 * torch.rand(9, 5, dtype=torch.float64)
    expected = kl_divergence(Dirichlet(alpha), Dirichlet(torch.ones_like(alpha)))
    torch.testing.assert_close(_kl_to_uniform(alpha), expected)


@torch.no_grad()
def test_ddu_density_against_scipy(tiny):
    model = build(replace(tiny, method="ddu", scaling="none"))
    model.net.features = torch.nn.Identity()
    labels = (torch.rand(1, 40, 40) < 0.3).long()
    x = (torch.randn(1, 40, 40, 64) @ (torch.eye(64) + 0.1) + labels[..., None]).movedim(-1, 1)
    model.fit([(x, labels)], [])
    rows = x[0].flatten(1).T.double()
    expected = sum(
        len(own)
        / len(rows)
        * stats.multivariate_normal(own.mean(0), own.T.cov(correction=0)).pdf(rows)
        for own in (rows[labels.flatten() == label] for label in (0, 1))
    )
    novelty = model(x)[1].flatten().double()
    torch.testing.assert_close(novelty, -torch.tensor(expected).log() / 64, atol=1e-3, rtol=0)


@torch.no_grad()
def test_gmmseg_splits_a_class_between_its_clusters(tiny):
    options = {"components": 2, "memory": 20, "momentum": 0}
    mixture = build(replace(tiny, method="gmmseg", options=options)).net.classifier
    centres, labels = torch.randn(2, 64), torch.full((200,), 3)
    features = (centres.repeat(100, 1) + 0.1 * torch.randn(200, 64)).T[None, :, None]
    untouched = mixture.mean[:6].clone()
    for _ in range(3):
        x, density, _ = (part.flatten(0, 2) for part in mixture(features))
        gaussian = Normal(mixture.mean, mixture.variance.sqrt()).log_prob(x[:, None]).sum(2)
        torch.testing.assert_close(density.flatten(1), gaussian, atol=1e-3, rtol=1e-4)
        mixture.remember(x, mixture.assign(density, labels))
        mixture.maximise(labels)
    assert (F.normalize(centres) @ mixture.mean[6:8].T).amax(1).min() > 0.95
    assert torch.equal(mixture.mean[:6], untouched)


def test_niw_marginals_are_the_nig_posterior(workspace, tiny):
    config = replace(tiny, method="gmm-niw")
    workspace.train([config])
    method = workspace.finish(config).method
    mixture = method.net.classifier.mixture
    nig, niw = mixture.posterior, mixture.niw()
    torch.testing.assert_close(niw.mean, nig.mean)
    torch.testing.assert_close(niw.df - 63, 2 * nig.alpha)
    torch.testing.assert_close(niw.scale.diagonal(0, 1, 2), 2 * nig.beta, rtol=1e-5, atol=1e-8)

    x = method.net.features(Images(workspace.calibration, tiny.sensor)[0][0][None]).detach()
    z = (x[0].flatten(1).T - mixture.center) @ mixture.matrix.T
    expected = niw.log_prob(z, rank=8).view(-1, 19, 3).logsumexp(2) - math.log(3)
    torch.testing.assert_close(
        mixture.log_density(x)[0].flatten(1).T, expected, atol=1e-2, rtol=1e-4
    )


def warmed(tiny, method, **options):
    """A method with no backbone, after a few batches of correlated features; and one more."""
    torch.manual_seed(0)
    model = build(replace(tiny, method=method, options=options))
    model.net.features = torch.nn.Identity()
    labels = (torch.arange(2 * 16 * 32) % 19).view(2, 16, 32)
    means, mixing = 0.3 * torch.randn(19, 64), torch.randn(4, 64)
    for step in range(4):
        x = means[labels] + torch.randn(2, 16, 32, 4) @ mixing + 0.3 * torch.randn(2, 16, 32, 64)
        x = x.movedim(-1, 1).requires_grad_()
        if step < 3:
            model.loss(x, labels, step)
    return model, x, labels


def own(scores, labels):
    return scores.gather(1, labels[:, None]).mean()


def generative_objective(model, x, labels):
    density = model(x)[0]
    return 0.9 * discriminative_loss(density, labels) - 0.1 * own(density, labels) / 64


def linear_objective(model, x, labels):
    layer = model.net.classifier
    logits, density = F.conv2d(x, layer.weight, layer.bias), model.uq.head.mixture.log_density(x)
    return 0.99 * discriminative_loss(logits, labels) - 0.01 * own(density, labels) / 64


def softmax_objective(model, x, labels):
    return discriminative_loss(model(x)[0], labels)


def evidential_objective(model, x, labels):
    alpha = 1 + model.net(x).exp().movedim(1, -1)
    wrong = alpha.where(F.one_hot(labels, 19) == 0, 1)
    kl = kl_divergence(Dirichlet(wrong), Dirichlet(torch.ones(19))).mean()
    return discriminative_loss(alpha.log().movedim(-1, 1), labels) + 0.01 * kl


def gmmseg_objective(model, x, labels):
    density = model.net(x)[1].flatten(0, 2)
    target = model.net.classifier.assign(density.detach(), labels.flatten())
    return softmax_objective(model, x, labels) + 0.01 * F.cross_entropy(density.flatten(1), target)


OBJECTIVES = {
    "softmax": softmax_objective,
    "ddu": softmax_objective,
    "evidential": evidential_objective,
    "gmmseg": gmmseg_objective,
    "gmm-nig-published": generative_objective,
    "gmm-niw": generative_objective,
    "gmm-nig": linear_objective,
}


@pytest.mark.parametrize(
    "method", ["softmax", *(m for m in METHODS if not METHODS[m].softmax_networks)]
)
def test_each_method_optimises_its_own_objective(tiny, method):
    model, x, labels = warmed(tiny, method)
    expected = OBJECTIVES[method](model, x, labels)
    slope = torch.autograd.grad(expected, x)[0]
    loss = model.loss(x, labels, tiny.steps)
    torch.testing.assert_close(loss, expected, rtol=1e-4, atol=0)
    assert (torch.autograd.grad(loss, x)[0] - slope).norm() < 1e-3 * slope.norm()


def test_niw_trains_on_its_correlations(tiny):
    slopes = []
    for rank in None, 0, 8:
        model, x, labels = warmed(tiny, "gmm-nig-published", rank=rank)
        slopes.append(torch.autograd.grad(model.loss(x, labels, 3), x)[0])
    for a, b in combinations(slopes, 2):
        assert (a - b).norm() > 0.05 * a.norm()


@pytest.mark.parametrize("method", ["gmm-nig", "wrap"])
def test_our_methods_get_metres_and_pass_over_empty_pixels(workspace, tiny, streets, method):
    config = replace(tiny, method=method)
    workspace.train([config])
    model, points = workspace.finish(config).method, find_scans(streets, "08")[0].points()
    view = project(points, tiny.sensor)
    layout, out = model.uq._observe(view.image[None]).layout, model.predict(view.image[None])
    assert 0 < layout.mask.sum() == len(view.pixel.unique()) < len(layout.mask)
    assert (layout.coords[layout.mask][:200, None] - points[:, :3]).norm(dim=2).amin(
        1
    ).max() < 1e-3
    assert torch.equal(out.trust.flatten() > 0, layout.mask)
    assert out.drift.isfinite().all()
