import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from toys import C, D, K, Segmentor, assert_same_state, blobs, convnet, images, mlp, state, train

import gmm_nig
from gmm_nig import GMMNIGHead, NotFittedError, replace_classifier


def converted(model=None, steps=3, data=blobs, **options):
    model = model or mlp()
    uq = replace_classifier(model, **options)
    train(model, [data() for _ in range(steps)], lambda _, labels: uq.loss(labels))
    model.zero_grad()
    return model, uq


def twin(model):
    model = copy.deepcopy(model)
    return model, replace_classifier(model)


def gradients(model):
    return [p.grad for p in model.parameters()]


def accuracy(probs, labels):
    return (probs.argmax(1) == labels).float().mean()


@pytest.mark.parametrize("host_logits", [True, False])
@pytest.mark.parametrize("width", [16, 200])
def test_a_fresh_model_trains_with_every_gradient_from_step_one(width, host_logits):
    model, (x, labels) = mlp(width), blobs()
    uq = replace_classifier(model, host_logits=host_logits)
    assert uq.head.mixture.width == min(width, 64)
    model(x)
    uq.loss(labels).backward()
    assert all(
        p.grad.isfinite().all() and p.grad.any() for p in model.parameters() if p.requires_grad
    )
    converted(model, steps=25)
    assert accuracy(model.eval()(x), labels) > 0.87
    torch.testing.assert_close(model(x), uq.predict(x).logits(), atol=1e-3, rtol=0)


def test_classes_that_training_never_shows_are_no_likelier_in_prediction():
    model, uq = converted(mlp(classes=C + 5), steps=40)
    x, _ = blobs()
    trained = model(x).softmax(1)[:, C:].sum(1).mean()
    assert uq.predict(x).probs[:, C:].sum(1).mean() < 1.1 * trained < 0.1


def test_the_head_starts_from_the_old_classifier():
    model, (x, _) = train(mlp(), [blobs() for _ in range(30)]), blobs()
    before = model(x).softmax(1)
    replace_classifier(model)
    torch.testing.assert_close(model(x).softmax(1), before, atol=0.02, rtol=0)


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize("wrapper", [lambda m: m, nn.DataParallel])
def test_a_softmax_checkpoint_is_a_warm_start_but_never_a_fitted_head(strict, wrapper):
    teacher, (x, labels) = train(mlp(), [blobs() for _ in range(30)]), blobs()
    model, uq = converted(wrapper(mlp()))
    model.load_state_dict(wrapper(teacher).state_dict(), strict=strict)
    assert accuracy(model(x), labels) > 0.85
    for call in uq.predict, model.eval():
        with pytest.raises(NotFittedError, match="softmax checkpoint"):
            call(x)


def test_a_model_with_its_own_softmax_loss_and_ignored_channel():
    model = nn.Sequential(convnet(C + 1, kernel_size=3, padding=1), nn.Softmax(1))
    uq = replace_classifier(model, ignore_index=0)

    def loss(probs, labels):
        uq.update(labels)
        return F.nll_loss(probs.clamp_min(1e-8).log(), labels, ignore_index=0)

    train(model, [(x, labels + 1) for x, labels in (images() for _ in range(25))], loss)
    x, labels = images()
    assert accuracy(model.eval()(x), labels + 1) > 0.85
    assert not model(1e3 * x)[:, 0].any()


def test_loss_takes_class_weights_and_larger_labels():
    model, uq = converted(convnet(), data=images)
    x, labels = images()
    logits, weight = model.eval()(x), torch.tensor([1.0, 5.0, 0.0])
    large = labels.repeat_interleave(2, 1).repeat_interleave(2, 2)
    upsampled = F.interpolate(logits, scale_factor=2, mode="bilinear")
    expected = [gmm_nig.discriminative_loss(upsampled, large, weight=w) for w in (weight, None)]
    difference = uq.loss(large, weight=weight) - uq.loss(large)
    torch.testing.assert_close(difference, 0.99 * (expected[0] - expected[1]))


def test_update_is_the_same_before_or_after_backward_and_counts_once():
    (early, first), (x, labels) = converted(), blobs()
    late, second = twin(early)
    loss = F.cross_entropy(early(x), labels)
    first.update(labels), first.update(labels)
    loss.backward()
    F.cross_entropy(late(x), labels).backward()
    second.update(labels)
    torch.testing.assert_close(gradients(early), gradients(late))
    assert_same_state(early, late)


def test_two_forward_passes_before_one_backward_equal_accumulation():
    (joint, first), batches = converted(mlp(80)), [blobs(), blobs(77)]
    apart, second = twin(joint)
    sum((joint(x), first.loss(labels))[1] for x, labels in batches).backward()
    for x, labels in batches:
        apart(x)
        second.loss(labels).backward()
    torch.testing.assert_close(gradients(joint), gradients(apart))
    assert_same_state(joint, apart)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_changes_neither_gradients_nor_counts(reentrant):
    plain, (x, labels) = Segmentor(), blobs()
    uq = replace_classifier(plain, labels="segment")
    plain({"x": x, "segment": labels})
    saving = copy.deepcopy(plain)
    x, labels = blobs(apart=3)
    plain({"x": x, "segment": labels}).backward()
    checkpoint(
        lambda x: saving({"x": x, "segment": labels}), x.requires_grad_(), use_reentrant=reentrant
    ).backward()
    assert uq.head.mixture.points.sum() == 1200
    torch.testing.assert_close(gradients(saving), gradients(plain))
    assert_same_state(saving, plain)


def test_labels_by_function_and_a_missing_key():
    model, (x, labels) = Segmentor(), blobs()
    uq = replace_classifier(model, labels=lambda batch: batch["segment"])
    model({"x": x, "segment": labels})
    model.eval()({"x": x, "segment": labels})
    assert uq.head.mixture.points.sum() == 600
    replace_classifier(model := Segmentor(), labels="target")
    with pytest.raises(ValueError, match=r"'target'.*\['x', 'segment'"):
        model({"x": x, "segment": labels})


def test_training_on_with_no_update_is_an_error():
    model, _ = converted()
    with pytest.raises(RuntimeError, match=r"uq\.update"):
        train(model, [blobs(10)] * 40)


def test_a_training_replica_is_refused():
    model, _ = converted()
    replica = model[2]._replicate_for_data_parallel()
    replica.weight, replica.bias = model[2].weight.detach(), model[2].bias.detach()
    with pytest.raises(RuntimeError, match=r"DistributedDataParallel.*torchrun"):
        replica(torch.randn(4, 16))
    assert replica.eval()(torch.randn(4, 16)).shape == (4, C)


def test_a_backbone_with_no_classifier_trains():
    backbone, (x, labels) = nn.Sequential(nn.Linear(D, 16), nn.Tanh()), blobs()
    _, uq = converted(backbone, 20, features=lambda out: out, in_features=16, num_classes=C)
    assert backbone(x).shape == (600, 16)
    assert accuracy(uq.predict(x).probs, labels) > 0.87


def test_calibrate_reaches_the_models_own_output():
    (model, uq), (x, labels) = converted(steps=20), blobs(8000)
    labels = labels.where(torch.rand(8000) < 0.7, 0)  # which the training never showed
    before = F.cross_entropy(model.eval()(x[4000:]), labels[4000:])
    uq.calibrate([(x[:4000], labels[:4000])], progress=False)
    assert F.cross_entropy(model(x[4000:]), labels[4000:]) < 0.9 * before


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast_with_features_whose_squares_overflow(dtype):
    x, labels = blobs()
    x = (300 + 20 * x).to(dtype)
    exact = GMMNIGHead(D, C, K).fit(x, labels)
    mixed, narrow, wide = copy.deepcopy(exact), x.clone(), x.float()
    with torch.autocast("cpu", dtype):
        loss = mixed.loss(narrow.requires_grad_(), labels)
    (1024 * loss).backward()
    expected = exact.loss(wide.requires_grad_(), labels)
    (1024 * expected).backward()
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(narrow.grad.float(), wide.grad, rtol=0.01, atol=1e-5)
    assert_same_state(mixed, exact)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_a_cast_model_keeps_its_statistics_and_its_output_dtype(dtype):
    (model, uq), (x, labels) = converted(mlp(80)), blobs(70_000)
    model(x), uq.update(labels)
    before, expected = state(uq), uq.predict(x[:99]).probs
    logits = model.to(dtype).eval()(x[:99].to(dtype))
    assert_same_state(uq, before)
    assert logits.dtype == dtype
    torch.testing.assert_close(logits.float().softmax(1), expected, atol=0.05, rtol=0)


def test_an_overflowed_batch_leaves_no_trace():
    (model, uq), (x, labels) = converted(nn.Sequential(nn.Linear(D, 9), nn.Linear(9, C))), blobs()
    uq.calibrate([blobs()], progress=False)
    before = state(model)
    with torch.autocast("cpu", torch.float16):
        model(5e4 * x)
        uq.loss(labels)
    assert uq.last().novelty.isfinite().any()
    assert_same_state(model, before)
