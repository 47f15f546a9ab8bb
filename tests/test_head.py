"""The head on bare tensors: what it computes, and what it refuses."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from toys import EXACT, C, D, K, assert_same_state, blobs, fitted_head, state

from gmm_nig import GMMNIGHead, HeadConfig, NotFittedError
from gmm_nig.bayes.whitening import whitening_matrix
from gmm_nig.fitting.fit import read
from gmm_nig.metrics import Reliability
from gmm_nig.saving.state import CALIBRATED, TRAINED


def metrics(probs, labels):
    metric = Reliability(probs.shape[1])
    metric.update(probs, labels)
    return metric.compute()


def test_as_published_is_bayes_rule_over_student_t_mixtures():
    head = GMMNIGHead.as_published(D, C, K).fit(*blobs()).eval()
    x, _ = blobs(50)
    mixture, nig = head.mixture, head.mixture.posterior
    assert torch.equal(mixture.matrix, mixture.matrix.diag().diag())
    z = ((x - mixture.center) @ mixture.matrix.T).double()[:, None]
    scale = (nig.beta * ((nig.kappa + 1) / (nig.alpha * nig.kappa))[:, None]).sqrt()
    density = torch.from_numpy(stats.t.pdf(z, 2 * nig.alpha[:, None], nig.mean, scale))
    by_class = density.prod(2).view(50, C, K).mean(2)
    torch.testing.assert_close(head(x).softmax(1), F.normalize(by_class, 1).float())
    torch.testing.assert_close(head.predict(x).novelty, -by_class.amax(1).log().float() / D)


@given(st.integers(0, 999), st.integers(1, 3), st.floats(0.01, 100), st.booleans())
def test_each_classs_predictive_mixture_integrates_to_one(seed, components, scale, whiten):
    """Over z = tan(θ), where the midpoint rule converges as n⁻² at worst, since ν > 2."""
    x, labels = blobs(60, 2, seed=seed)
    head, n = GMMNIGHead(2, C, components, config=HeadConfig(whiten=whiten)), 300
    head.update(scale * x, labels)
    angles = (torch.arange(n).double() + 0.5 - n / 2) * math.pi / n
    z, mixture = 3 * torch.cartesian_prod(angles, angles).tan(), head.mixture
    points = torch.linalg.solve(mixture.matrix.double(), z.T).T + mixture.center
    areas = ((3 + z.square() / 3) * math.pi / n).prod(1)
    mass = areas @ mixture.log_density(points).exp()
    torch.testing.assert_close(mass, torch.ones_like(mass), rtol=0, atol=10 / n**2)


@pytest.mark.parametrize(
    ("scale", "shift", "width"), [(1, 0, D), (0.01, 1e3, D), (100, 0, D), (1, 0, 200)]
)
def test_fit_comes_near_the_bayes_optimum_on_correlated_features(scale, shift, width):
    mixing = torch.randn(width, width) / width**0.5 + 1.5 * torch.eye(width)
    options = {"features": width, "apart": 1.5 / width**0.5}
    (x, labels), (test, truth) = blobs(20_000, **options), blobs(10_000, **options)
    means = torch.stack([x[labels == c].mean(0) for c in range(C)])
    best = F.cross_entropy(-torch.cdist(test, means).square() / 2, truth)
    head = GMMNIGHead(width, C).fit(x @ mixing * scale + shift, labels)
    result = metrics(head.predict(test @ mixing * scale + shift).probs, truth)
    assert result["nll"] < best + 0.05
    assert result["ace"] < 0.03


def test_components_find_the_modes_of_a_class():
    x = torch.randn(4000, 2) + 8 * torch.randint(2, (4000, 2))
    labels = ((x[:, 0] > 4) ^ (x[:, 1] > 4)).long()
    for head in GMMNIGHead(2, 2, 2).fit(x, labels), updated(GMMNIGHead(2, 2, 2), x, labels):
        assert (head.predict(x).labels == labels).float().mean() > 0.99


def updated(head, x, labels):
    for batch in zip(x.split(400), labels.split(400), strict=True):
        head.update(*batch)
    return head


@pytest.mark.parametrize("width", [3, 64])
def test_whitening_gives_unit_covariance(width):
    root = torch.randn(width, width, dtype=torch.float64) * torch.logspace(-1, 0, width)
    covariance = root @ root.T + 0.5 * torch.eye(width)
    matrix = whitening_matrix(covariance, torch.zeros(width), torch.tensor(1e9), True)
    identity = torch.eye(width, dtype=torch.float64)
    torch.testing.assert_close(matrix @ covariance @ matrix.T, identity, atol=0.05, rtol=0)


def test_more_scans_give_more_evidence_but_tails_stay_heavy():
    x, labels = blobs(6000)
    few, many = (
        GMMNIGHead(D, C, K).fit(x, labels, torch.arange(6000) % scans).mixture.posterior
        for scans in (3, 3000)
    )
    assert (many.kappa > 5 * few.kappa).all()
    assert (2 * many.alpha < 10).all()


@pytest.mark.parametrize("classes", [2, 19, 150])
@pytest.mark.parametrize("how", [GMMNIGHead.fit, updated])
def test_far_points_get_no_confidence(classes, how):
    x, labels = blobs(4000, 16, classes)
    head = how(GMMNIGHead(16, classes), x, labels).eval()
    near, far = head.predict(x), head.predict(30 * x)
    assert far.confidence.mean() < min(2 / classes, 0.6)
    assert far.novelty.min() > near.novelty.max()
    assert (head(30 * x).argmax(1) == far.labels).float().mean() > 0.995


def test_non_finite_rows_are_never_confident_and_touch_no_other_row():
    head, (x, _) = fitted_head().eval(), blobs(9)
    clean = head.predict(x)
    x[0, 0], x[1, 3], x[2] = math.nan, math.inf, -math.inf
    out = head.predict(x)
    for probs in out.probs, head(x).softmax(1):
        torch.testing.assert_close(probs[:3], torch.full((3, C), 1 / C))
    assert (out.novelty[:3] == math.inf).all()
    torch.testing.assert_close(out.probs[3:], clean.probs[3:], **EXACT)


@pytest.mark.parametrize("call", ["update", "fit", "loss"])
def test_non_finite_rows_never_enter_the_statistics(call):
    (x, labels), after = blobs(64), blobs(64)
    x[0, 2], x[1, 5] = math.inf, math.nan
    dirty, clean = GMMNIGHead(D, C, K), GMMNIGHead(D, C, K)
    for head, first in (dirty, 0), (clean, 2):
        getattr(head, call)(x[first:], labels[first:])
        head.update(*after)
    assert_same_state(dirty.mixture, clean.mixture)
    assert_same_state(dirty.readout, clean.readout)


@pytest.mark.parametrize("call", ["update", "fit"])
@pytest.mark.parametrize("case", ["tiny classes", "constant channel", "identical", "one point"])
def test_degenerate_data_gives_finite_predictions(case, call):
    x, labels = blobs(100)
    if case == "tiny classes":
        x, labels = x[:3], torch.tensor([1, 2, 2])
    elif case == "constant channel":
        x[:, 3] = 7
    elif case == "identical":
        x[:] = x[0].clone()
    else:
        x, labels = x[:1], labels[:1]
    head = GMMNIGHead(D, C, K)
    getattr(head, call)(x, labels)
    assert all(field.isfinite().all() for field in head.predict(torch.cat([x, blobs(9)[0]])))
    assert all(tensor.isfinite().all() for tensor in head.state_dict().values())


@pytest.mark.parametrize("n", [0, 5])
def test_a_batch_with_no_labels_gives_zero_loss_and_changes_nothing(n):
    head, x = fitted_head(), torch.randn(n, D, requires_grad=True)
    before = state(head)
    loss = head.loss(x, torch.full((n,), -100))
    loss.backward()
    assert loss.shape == () and loss == 0
    assert all(p.grad is not None and not p.grad.any() for p in (x, *head.parameters()))
    assert head.status.updates == CALIBRATED
    assert_same_state(head, before | {"status.values": head.status.values})


def test_absent_classes_neither_drift_nor_decay():
    head, (x, labels) = fitted_head(), blobs(3000)
    before = [t[K:].clone() for t in head.mixture.moments]
    accuracy = (head.mixture.log_density(x).argmax(1) == labels).float().mean()
    for batch in torch.randint(int((labels == 0).sum()), (1000, 16)):
        head.update(x[labels == 0][batch], torch.zeros(16, dtype=torch.int64))
    torch.testing.assert_close([t[K:] for t in head.mixture.moments], before, **EXACT)
    assert (head.mixture.log_density(x).argmax(1) == labels).float().mean() > accuracy - 0.03


@pytest.mark.parametrize("ignore", [-100, -1, 0, C - 1, C, 255])
def test_ignored_rows_count_as_deleted(ignore):
    x, labels = blobs()
    labels[::4] = ignore
    keep = labels != ignore
    whole, cut = (GMMNIGHead(D, C, K, ignore) for _ in range(2))
    whole.fit(x, labels), cut.fit(x[keep], labels[keep])
    # Unlabelled points still show what a scan is like, so the readout may differ.
    assert_same_state(whole.mixture, cut.mixture, rtol=1e-4, atol=1e-5)
    torch.testing.assert_close(whole.loss(x, labels), cut.loss(x[keep], labels[keep]))
    assert_same_state(whole.mixture, cut.mixture, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("make", [GMMNIGHead, GMMNIGHead.as_published])
def test_an_ignored_or_absent_class_never_wins(make):
    x, labels = blobs(classes=3)
    head = make(D, 4, K, ignore_index=0).fit(x, labels).eval()
    queries = torch.cat([x, 1e3 * x])
    assert set(head.predict(queries).labels.tolist()) == {1, 2}
    assert not head(queries).softmax(1)[:, [0, 3]].any()


def test_streamed_fit_equals_one_shot_and_keeps_a_bounded_sample():
    batches = [blobs(2000) for _ in range(200)]
    x, labels = (torch.cat(column) for column in zip(*batches, strict=True))
    streamed = GMMNIGHead(D, C, 1).fit(iter(batches))
    one_shot = GMMNIGHead(D, C, 1).fit(x, labels, torch.arange(200).repeat_interleave(2000))
    assert_same_state(streamed.mixture, one_shot.mixture, rtol=1e-4, atol=1e-4)
    assert streamed.mixture.points.sum().item() == pytest.approx(400_000, rel=1e-5)
    assert len(read(streamed._reader(batches), streamed.mixture, False).points.labels) < 200_000


def test_fit_takes_one_class_a_batch():
    x, labels = blobs(3000)
    head = GMMNIGHead(D, C).fit((x[labels == c], labels[labels == c]) for c in range(C))
    assert metrics(head.predict(x).probs, labels)["ace"] < 0.03


@pytest.mark.parametrize("shape", [(2, D, 5), (2, D, 4, D), (2, D, 2, 3, 2), (6, D, 1, 1)])
@pytest.mark.parametrize("training", [False, True])
def test_every_layout_matches_the_flat_one(shape, training):
    head, x = fitted_head().train(training), torch.randn(shape)
    expected = head(x.movedim(1, -1).reshape(-1, D))
    for layout in x, x.movedim(1, -1).contiguous().movedim(-1, 1):
        torch.testing.assert_close(head(layout).movedim(1, -1).reshape(-1, C), expected)


def test_eval_logits_agree_with_predict_with_and_without_gradients():
    head, (x, _) = fitted_head().eval(), blobs()
    torch.testing.assert_close(head(x).softmax(1), head.predict(x).probs)
    logits = head(x.requires_grad_())
    torch.testing.assert_close(logits.softmax(1), head.predict(x).probs)
    logits[:, 0].sum().backward()
    assert x.grad.isfinite().all() and x.grad.any()


def test_calibration_is_apart_from_the_parameters_and_ends_with_training():
    head, (x, labels) = fitted_head(), blobs(4000)
    parameters = [p.clone() for p in head.parameters()]
    harder, truth = blobs(4000, apart=0.3)
    assert metrics(head.predict(harder).probs, truth)["ace"] > 0.15
    head.calibrate(harder, truth)
    assert metrics(head.predict(harder).probs, truth)["ace"] < 0.04
    torch.testing.assert_close(list(head.parameters()), parameters, **EXACT)
    head.update(*blobs())
    assert head.status.updates != CALIBRATED
    assert metrics(head.predict(x).probs, labels)["ace"] < 0.08


def test_a_forward_pass_with_no_backward_changes_no_prediction():
    head, (x, labels) = fitted_head(), blobs()
    before = state(head)
    loss = F.cross_entropy(head(x), labels)
    assert_same_state(head, before)
    head.update(x, labels)
    assert head.status.logits != TRAINED
    loss.backward()
    assert head.status.logits == TRAINED


def test_loss_updates_only_in_train_mode():
    head = fitted_head().eval()
    before = state(head)
    head.loss(*blobs())
    assert_same_state(head, before)
    head.train().loss(*blobs())
    assert not torch.equal(head.mixture.mean, before["mixture.mean"])


@pytest.mark.parametrize("call", ["update", "fit", "calibrate", "loss"])
@pytest.mark.parametrize(
    ("x", "labels", "message"),
    [
        (torch.randn(3, 5), [0, 1, 2], r"width 8.*\(3, 5\)"),
        (torch.randn(3, D), [0, 1, 131076], r"0 to 2.*131076"),
        (torch.randn(3, D), [0, 1, -1], "ignore_index=-1"),
        (torch.randn(3, D), [0, 1], r"\(3,\).*\(2,\)"),
        (torch.randn(3, D), [0.0, 1.0, 2.0], "float32"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(call, x, labels, message):
    head = fitted_head()
    before, bad = state(head), (x, torch.tensor(labels))
    with pytest.raises(ValueError, match=message):
        getattr(head, call)(*([[blobs(), bad]] if call in ("fit", "calibrate") else bad))
    assert_same_state(head, before)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int32])
def test_narrow_labels_work(dtype):
    x, labels = blobs(seed=1)
    assert_same_state(GMMNIGHead(D, C, K).fit(x, labels.to(dtype)), fitted_head())


def test_an_unfitted_head_refuses_to_predict():
    head, x = GMMNIGHead(D, C), torch.randn(4, D)
    head.update(x, torch.full((4,), -100))
    for call in head.predict, head.eval():
        with pytest.raises(NotFittedError, match="fit"):
            call(x)
    with pytest.raises(ValueError, match="received none"):
        head.fit([])


def test_fit_works_in_inference_mode_and_under_autocast():
    head = GMMNIGHead(D, C, K)
    with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16):
        head.fit(*blobs(seed=1))
    assert_same_state(head, fitted_head())
    head.loss(*blobs()).backward()


def test_settings_are_checked():
    with pytest.raises(ValueError, match="momentum from 0 to 1, received 2"):
        HeadConfig(momentum=2)


def test_a_softmax_checkpoint_and_offsets_are_each_told_their_remedy():
    with pytest.raises(RuntimeError, match="replace_classifier"):
        GMMNIGHead(D, C).load_state_dict(torch.nn.Linear(D, C).state_dict())
    with pytest.raises(ValueError, match="offset2batch"):
        fitted_head().predict(torch.randn(10, D), scans=torch.tensor([4, 10]))
