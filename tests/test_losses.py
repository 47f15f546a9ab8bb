import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F
from torch.testing import assert_close

from gmm_nig import losses
from gmm_nig.losses import discriminative_loss, focal_loss, generative_loss, lovasz_softmax


def density_loss(scores, labels, **options):
    return generative_loss(scores, labels, 8, **options)


every_loss = pytest.mark.parametrize(
    "loss", [lovasz_softmax, focal_loss, discriminative_loss, density_loss]
)


def lovasz_by_definition(probs, labels, weight):
    """Errors from the largest down, each times the growth of |mistakes| / |class ∪ mistakes|."""
    total, present = 0, labels.unique()
    for c in present:
        members = set((labels == c).nonzero().flatten().tolist())
        errors, order = ((labels == c).double() - probs[:, c]).abs().sort(descending=True)
        mistakes = [set(order[:i].tolist()) for i in range(len(order) + 1)]
        jaccard = errors.new_tensor([len(m) / len(m | members) for m in mistakes])
        total = total + weight[c] * errors @ jaccard.diff()
    return total / weight[present].sum()


def with_gradient(loss, scores, *args, **options):
    scores = scores.detach().requires_grad_()
    value = loss(scores, *args, **options)
    return value.detach(), torch.autograd.grad(3 * value, scores)[0]


def problem(points=60, classes=4, skill=2.0):
    labels = torch.randint(classes, (points,))
    return (torch.randn(points, classes) + skill * F.one_hot(labels, classes)).softmax(1), labels


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@given(st.integers(1, 80), st.integers(2, 9), st.floats(-2, 5), st.integers(0, 99))
def test_lovasz_equals_its_definition(dtype, points, classes, skill, seed):
    torch.manual_seed(seed)
    probs, labels = problem(points, classes, skill)
    weight = torch.rand(classes).double() + 0.1
    expected = with_gradient(lovasz_by_definition, probs.double(), labels, weight)
    actual = with_gradient(lovasz_softmax, probs.to(dtype), labels, weight=weight)
    assert_close(actual, expected, check_dtype=False, rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_lovasz_of_hard_predictions_is_one_minus_the_iou_of_present_classes(dtype):
    labels, predicted = torch.tensor([0, 0, 0, 1, 1, -100]), torch.tensor([0, 0, 1, 1, 2, 0])
    loss = lovasz_softmax(F.one_hot(predicted, 4).to(dtype), labels)
    assert loss.item() == pytest.approx(1 - (2 / 3 + 1 / 3) / 2)


def test_both_lovasz_paths_agree_on_a_scan_with_ties(monkeypatch):
    probs, labels = problem(20_000, 6, skill=5)
    probs, labels[::5] = probs.bfloat16().float(), -100
    fast, slopes = with_gradient(lovasz_softmax, probs, labels)
    monkeypatch.setattr(losses, "can_read", lambda x: False)
    assert_close(fast, lovasz_softmax(probs, labels))
    # Ties leave a choice of subgradient, and any of them bounds the convex loss from below.
    moved = probs.lerp(problem(20_000, 6)[0], 1e-3)
    assert lovasz_softmax(moved, labels) >= fast + (slopes / 3 * (moved - probs)).sum() - 1e-7


@pytest.mark.parametrize("gamma", [0, 0.5, 2])
def test_focal_equals_its_definition(gamma):
    logits, labels, weight = 3 * torch.randn(50, 4), torch.randint(4, (50,)), torch.rand(4)

    def definition(x):
        nll = F.cross_entropy(x, labels, reduction="none")
        return (weight[labels] * (1 - (-nll).exp()) ** gamma * nll).sum() / weight[labels].sum()

    actual = with_gradient(focal_loss, logits, labels, gamma=gamma, weight=weight)
    assert_close(actual, with_gradient(definition, logits.double()), check_dtype=False)


def test_certain_and_impossible_classes_have_finite_gradients():
    logits = torch.tensor([[-torch.inf, 1e4, 0], [-torch.inf, 1e4, 0], [-torch.inf, 0, 0]])
    labels = torch.tensor([1, 2, 0])
    results = with_gradient(discriminative_loss, logits, labels, gamma=0.5, ignore_index=0)
    assert all(result.isfinite().all() for result in results)


def test_discriminative_loss_is_the_sum():
    logits, labels, weight = torch.randn(50, 4), torch.randint(4, (50,)), torch.rand(4)

    def parts(x):
        lovasz = lovasz_softmax(x.softmax(1), labels, weight=weight)
        return lovasz + focal_loss(x, labels, gamma=1, weight=weight)

    actual = with_gradient(discriminative_loss, logits, labels, gamma=1, weight=weight)
    assert_close(actual, with_gradient(parts, logits))


def test_generative_loss_is_per_dimension():
    density = torch.tensor([[-8.0, -1.0], [-3.0, -16.0]])
    assert generative_loss(density, torch.tensor([0, 1]), 4).item() == 3


@every_loss
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("ignore_index", [-100, -1, 0, 3, 4, 255])
def test_ignored_rows_are_as_good_as_deleted(loss, dtype, ignore_index):
    probs, labels = problem()
    labels[:9] = ignore_index
    keep = labels != ignore_index
    probs = probs.to(dtype)
    probs[:3], probs[3:6] = torch.nan, torch.inf
    value, gradient = with_gradient(loss, probs, labels, ignore_index=ignore_index)
    assert_close((value, gradient[keep]), with_gradient(loss, probs[keep], labels[keep]))
    assert (gradient[~keep] == 0).all()


@every_loss
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("shape", [(0,), (5,), (0, 2, 2), (2, 0)])
def test_nothing_labelled_gives_an_attached_zero(loss, dtype, shape):
    scores = torch.full((shape[0], 3, *shape[1:]), torch.nan, dtype=dtype)
    value, gradient = with_gradient(loss, scores, torch.full(shape, -100))
    assert value.shape == () and value == 0 and (gradient == 0).all()


@every_loss
def test_an_overflow_in_a_labelled_row_reaches_the_gradient_scaler(loss):
    probs, labels = problem()
    probs[0] = torch.nan
    assert loss(probs, labels).isnan()


@every_loss
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_images_match_rows_in_any_precision(loss, layout, dtype):
    probs, labels = problem(48)
    probs = probs.to(dtype)
    image = probs.view(2, 6, 4, 4).movedim(3, 1).contiguous(memory_format=layout)
    with torch.autocast("cpu"):
        value = loss(image, labels.view(2, 6, 4).byte())
    assert_close(value, loss(probs.float(), labels))


@every_loss
def test_bad_labels_are_refused_on_the_cpu_and_masked_elsewhere(loss, monkeypatch):
    probs, labels = problem()
    labels[0] = 131076
    with pytest.raises(ValueError, match="131076"):
        loss(probs, labels)
    with pytest.raises(ValueError, match=r"received \(60, 4\) with \(59,\)"):
        loss(probs, labels[1:])
    # The meta device has no values, so any wait on one would raise.
    assert with_gradient(loss, probs.to("meta"), labels.to("meta"))[1].shape == probs.shape
    monkeypatch.setattr(losses, "can_read", lambda x: False)
    assert_close(loss(probs, labels), loss(probs[1:], labels[1:]))


def test_bad_settings_are_refused():
    probs, labels = problem()
    with pytest.raises(ValueError, match="logits"):
        lovasz_softmax(probs.log(), labels)
    with pytest.raises(ValueError, match="each of 4 classes"):
        focal_loss(probs, labels, weight=torch.ones(3))
    with pytest.raises(ValueError, match="finite class weights"):
        focal_loss(probs, labels, weight=1 / torch.arange(4))
    with pytest.raises(ValueError, match="gamma"):
        focal_loss(probs, labels, gamma=-1)


def test_compiles_as_one_graph():
    compiled = torch.compile(discriminative_loss, fullgraph=True, dynamic=True, backend="eager")
    for points in (30, 70):
        batch = problem(points)
        assert_close(with_gradient(compiled, *batch), with_gradient(discriminative_loss, *batch))
