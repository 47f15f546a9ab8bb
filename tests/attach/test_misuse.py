"""Ways to mislead a handle. Each gives the right answer or an error."""

import copy
import warnings
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest
import torch
from torch import nn
from torch.nn.utils import prune
from torch.testing import assert_close
from toys import (
    EXACT,
    UNTRAINED,
    C,
    D,
    assert_same_state,
    blobs,
    convnet,
    images,
    mlp,
    state,
    train,
)

import gmm_nig
from gmm_nig import GMMNIGHead


def scans(count=3):
    return [blobs(300) for _ in range(count)]


def fitted(model=None, batches=None, **options):
    model = train(mlp(), scans(15)) if model is None else model
    uq = gmm_nig.wrap(model, **options)
    uq.fit(batches or scans(), progress=False)
    return uq


def normed():
    layers = nn.Linear(D, D), nn.BatchNorm1d(D), nn.Dropout(), nn.Linear(D, D), nn.Linear(D, C)
    model = train(nn.Sequential(*layers), scans(15)).eval()
    model.register_buffer("mean", torch.zeros(D))
    return model


class Repeating(nn.Module):
    def __init__(self):
        super().__init__()
        self.net, self.work = train(mlp(), scans(15)), lambda net, x: net(x)

    def forward(self, x):
        return self.work(self.net, x)


@pytest.mark.parametrize(
    "work",
    [
        lambda net, x: (net(x) + net(x.flip(0)).flip(0)) / 2,
        lambda net, x: torch.cat([net(half) for half in x.chunk(2)]),
        lambda net, x: (net(x), net[2](torch.ones(5, 16))),
    ],
    ids=["flip averaging", "sliding window", "shared classifier"],
)
def test_a_classifier_that_runs_twice_is_refused_at_every_entry(work):
    model, (x, labels) = Repeating().eval(), blobs()
    uq = fitted(model)
    model.work = work
    for call in (
        lambda: uq.predict(x),
        lambda: (model(x), uq.last()),
        lambda: (model.forward(x), uq.last()),
        lambda: uq.as_module()(x),
        lambda: uq.fit([(x, labels)], progress=False),
        lambda: uq.calibrate([(x, labels)], progress=False),
    ):
        with pytest.raises(RuntimeError, match="several times"):
            call()


def test_a_step_that_calls_the_model_twice_is_refused():
    def step(model, batch):
        model(batch[0]), model(batch[0].flip(0))
        return batch[1]

    with pytest.raises(RuntimeError, match="several times"):
        gmm_nig.wrap(mlp()).fit(scans(), step=step, progress=False)


def test_last_takes_a_pass_in_train_mode_where_that_changes_nothing():
    uq, (x, _) = fitted(), blobs()
    uq.model.train()(x)
    assert_close(uq.last(), uq.predict(x), **EXACT)


def test_a_layer_that_reads_its_own_mode_goes_by_the_models():
    class Noise(nn.Module):
        def forward(self, x):
            return nn.functional.dropout(x, 1e-9, self.training)

    model, (x, _) = nn.Sequential(Noise(), train(mlp(), scans(15))), blobs()
    model[0].register_forward_pre_hook(lambda own, _: setattr(own, "training", True))
    uq = fitted(model)
    model(x)
    with pytest.raises(RuntimeError, match="Noise 0 in train mode"):
        uq.last()
    model.eval()(x)
    assert_close(uq.last(), uq.predict(x))


def test_last_refuses_a_pass_with_dropout_on():
    model, (x, _) = normed(), blobs()
    uq = fitted(model)
    model[2].train()
    model(x)
    model.eval()
    with pytest.raises(RuntimeError, match="Dropout 2 in train mode"):
        uq.last()


@pytest.mark.parametrize("before_classifier", [False, True])
def test_a_pass_that_raised_leaves_nothing_behind(before_classifier):
    model, (x, _) = Repeating(), blobs()
    uq = fitted(model)
    expected, usual = uq.predict(x), model.work
    model.work = lambda net, x: (before_classifier or net(x), 1 / 0)
    for call in uq.predict, model:
        with pytest.raises(ZeroDivisionError):
            call(x)
        with pytest.raises(RuntimeError, match="there was none"):
            uq.last()
    model.work = usual
    assert model.training
    assert_close(uq.predict(x), expected, **EXACT)


@pytest.mark.parametrize("attach", [gmm_nig.wrap, gmm_nig.replace_classifier])
@pytest.mark.parametrize("training", [False, True])
def test_threads_get_their_own_answers(attach, training):
    model, inputs, barrier = normed(), [blobs(50 + n)[0] for n in range(4)], Barrier(4, timeout=30)
    uq = attach(model)
    uq.fit(scans(), progress=False)
    expected = [uq.predict(x) for x in inputs]

    def meet(*_):
        barrier.wait()  # so that all four passes overlap

    def answers(x):
        return [uq.predict(x) for _ in range(10)] + (
            [] if training else [(model(x), uq.last())[1]]
        )

    model.train(training).register_forward_hook(meet)
    with ThreadPoolExecutor(4) as pool:
        for outs, out in zip(pool.map(answers, inputs), expected, strict=True):
            assert_close(outs, [out] * len(outs))
    assert all(module.training == training for module in model)


def test_two_handles_on_one_model_do_not_meet():
    model, (x, _) = normed(), blobs()
    first = fitted(model)
    expected, second = first.predict(x), fitted(model, components=1)
    model(x)
    assert_close(first.last(), expected, **EXACT)
    first.remove()
    assert torch.equal(second.predict(x).labels, model(x).argmax(1))


def swap(model):
    model[0], model[3] = model[3], model[0]


@torch.no_grad()
def nudge_one_weight(model):
    model[3].weight[5, 6] += 1e-3


@torch.no_grad()
def reorder_classes(model):
    model[4].weight.copy_(model[4].weight.roll(1, 0))


@torch.no_grad()
def swap_input_channels(model):
    model[0].weight.copy_(model[0].weight.flip(1))


def quantise(model):
    model[0] = torch.ao.quantization.quantize_dynamic(nn.Sequential(model[0]))[0]


CHANGES = {
    "swapped input channels": swap_input_channels,
    "another normalisation": lambda model: model.mean.add_(1),
    "a quantised body": quantise,
    "pruning": lambda model: prune.l1_unstructured(model[0], "weight", 0.3),
    "a write through .data": lambda model: model[3].weight.data[2:4].zero_(),
    "fine-tuning": lambda model: train(model, scans(1), rate=1e-5),
    "another checkpoint": lambda model: model.load_state_dict(normed().state_dict()),
    "a pass in train mode": lambda model: model.train()(blobs()[0]),
    "an average through .data": lambda model: [p.data.mul_(0.999) for p in model.parameters()],
    "one weight": nudge_one_weight,
    "reordered classes": reorder_classes,
    "swapped layers": swap,
    "a new classifier": lambda model: model.__setitem__(4, nn.Linear(D, C)),
    "an adapter": lambda model: model.insert(1, nn.Linear(D, D)),
}


@pytest.mark.filterwarnings("ignore:.*quantiz")
@pytest.mark.parametrize("attach", [gmm_nig.wrap, gmm_nig.replace_classifier])
@pytest.mark.parametrize("name", CHANGES)
def test_a_stale_head_refuses(name, attach):
    model, (x, _) = normed(), blobs()
    uq = attach(model)
    uq.fit(scans(), progress=False)
    if attach is gmm_nig.replace_classifier and name == "another checkpoint":
        model[0].load_state_dict(nn.Linear(D, D).state_dict())
    else:
        CHANGES[name](model)
    for call in lambda: uq.predict(x), uq.last, uq.as_module:
        with pytest.raises(RuntimeError, match="Fit it again"):
            call()


def test_making_a_pruning_permanent_is_no_change_but_a_second_pruning_is():
    model, (x, _) = normed(), blobs()
    prune.l1_unstructured(model[0], "weight", 0.3)
    uq = fitted(model)
    expected = uq.predict(x)
    prune.remove(model[0], "weight")
    assert_close(uq.predict(x), expected, **EXACT)
    prune.l1_unstructured(model[0], "weight", 0.6)
    with pytest.raises(RuntimeError, match="Fit it again"):
        uq.predict(x)


def test_a_state_holds_only_for_its_checkpoint_and_a_new_fit_for_any():
    uq, other, (x, _) = fitted(normed()), gmm_nig.wrap(normed()), blobs()
    other.load_state_dict(uq.state_dict())
    with pytest.raises(RuntimeError, match="Fit it again"):
        other.predict(x)
    other.model.load_state_dict(uq.model.state_dict())
    assert_close(other.predict(x), uq.predict(x), **EXACT)
    train(other.model, scans(1))
    other.fit(scans(), progress=False)
    assert other.predict(x).probs.isfinite().all()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_a_cast_is_no_change(dtype):
    model, (x, _) = normed(), blobs()
    uq, weights = fitted(model), state(model)
    expected = uq.predict(x).probs
    model.to(dtype)
    assert (uq.predict(x.to(dtype)).probs - expected).abs().mean() < 0.01
    uq.fit([(x.to(dtype), labels) for x, labels in scans()], progress=False)
    model.float().load_state_dict(weights)
    uq.check()


def test_an_ordinary_call_reads_no_whole_weight(monkeypatch):
    uq, (x, _) = fitted(normed()), blobs()
    monkeypatch.setattr("gmm_nig.support.identity._checksums", lambda _: pytest.fail("read"))
    uq.predict(x), uq.model(x), uq.last()


def test_a_copy_of_a_wrapped_model_does_not_feed_the_handle():
    uq, (x, _) = fitted(), blobs()
    expected = uq.predict(x)
    train(copy.deepcopy(uq.model), scans(1))
    assert_close(uq.last(), expected, **EXACT)


@pytest.mark.parametrize(
    "option",
    [{"host_logits": False}, {"ignore_index": 0}, {"scan_doubt": False}],
)
def test_options_are_saved_and_checked(option):
    uq, (name,) = fitted(), option
    with pytest.raises(ValueError, match=name):
        gmm_nig.wrap(uq.model, **option).load_state_dict(uq.state_dict())
    gmm_nig.replace_classifier(model := mlp())
    with pytest.raises(ValueError, match=name):
        gmm_nig.wrap(model, **option)


def test_a_state_brings_its_own_keep_labels():
    uq, (x, _) = fitted(keep_labels=0, scan_doubt=0), blobs()
    assert uq.head.config.scan_doubt is False
    fresh = gmm_nig.wrap(uq.model, scan_doubt=False)
    fresh.load_state_dict(uq.state_dict())
    assert not fresh.head.config.keep_labels
    assert_close(fresh.predict(x), uq.predict(x), **EXACT)


def test_a_bare_head_does_not_discard_a_models_logits():
    model, (x, labels) = train(mlp(), scans(15)), blobs(2000)
    head, noise, logits = GMMNIGHead(D, C, hosted=True), torch.randn_like(x), model(x).detach()
    with pytest.raises(ValueError, match="host_logits"):
        head.fit(noise, labels)
    head.fit(noise, labels, host_logits=logits)
    assert (head.predict(noise, logits).labels == labels).float().mean() > 0.85
    with pytest.raises(ValueError, match="hosted=True"):
        GMMNIGHead(D, C).fit(noise, labels, host_logits=logits)


@pytest.mark.parametrize("change", ["fit", "calibrate", "adapt", "load"])
def test_an_earlier_state_undoes_a_change(change):
    uq, (x, _) = fitted(), blobs()
    before, expected = uq.state_dict(), uq.predict(x)
    moved = [(x + 0.5, labels) for x, labels in scans()]
    if change == "load":
        uq.load_state_dict(fitted(uq.model, moved).state_dict())
    elif change == "adapt":
        gmm_nig.adapt(uq, moved)
    else:
        getattr(uq, change)(moved, progress=False)
    assert not torch.equal(uq.predict(x).probs, expected.probs)
    uq.load_state_dict(before)
    assert_close(uq.predict(x), expected, **EXACT)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_loss_without_gradients_keeps_the_calibration(mode):
    model, (x, labels) = train(mlp(), scans(15)), blobs()
    uq = gmm_nig.replace_classifier(model)
    uq.fit(scans(), progress=False)
    before = state(model)
    with mode():
        model(x)
        assert uq.loss(labels) > 0
    assert_same_state(model, before)


@pytest.mark.parametrize("call", ["fit", "calibrate"])
def test_an_interrupt_at_the_last_step_of_a_fit_changes_nothing(call, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    uq, (x, _) = fitted(), blobs()
    before, expected = state(uq), uq.predict(x)
    monkeypatch.setattr("gmm_nig.support.collectives.Ranks.adopt_first", interrupt)
    with pytest.raises(KeyboardInterrupt):
        getattr(uq, call)(scans(), progress=False)
    assert_same_state(uq, before)
    assert_close(uq.predict(x), expected, **EXACT)


def test_an_absurd_fit_names_its_likely_cause():
    model = train(mlp(classes=C + 1), scans(30))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        fitted(model)
    with pytest.warns(UserWarning, match="shifted by one"):
        fitted(model, [(x, labels + 1) for x, labels in scans()])
    with pytest.warns(UserWarning, match="no better than chance"):
        fitted(model, [(x, labels.roll(1)) for x, labels in scans()])
    memorised = [blobs(100, apart=0.5)]
    with pytest.warns(UserWarning, match="training set"):
        fitted(train(mlp(64), memorised * 200), memorised)


class Tagged(torch.Tensor):
    """As MONAI's MetaTensor, it passes its metadata on to every result."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        result = super().__torch_function__(function, types, args, kwargs)
        if isinstance(result, Tagged):
            result.file = "patient.nii"
        return result


@pytest.mark.parametrize("attach", [gmm_nig.wrap, gmm_nig.replace_classifier])
@UNTRAINED
def test_a_tensor_subclass_stays_out_of_the_state(attach, tmp_path):
    model = convnet()
    batches = [[part.as_subclass(Tagged) for part in images()] for _ in range(3)]
    uq = attach(model, mask=lambda x: x[:, 0] > -2)
    if attach is gmm_nig.replace_classifier:
        train(model, batches, lambda _, labels: uq.loss(labels))
        assert {type(tensor) for tensor in uq.head.buffers()} == {torch.Tensor}
    uq.fit(batches, progress=False)
    torch.save(uq.state_dict(), tmp_path / "uq.pt")
    assert b"patient" not in (tmp_path / "uq.pt").read_bytes()
    uq.load_state_dict(torch.load(tmp_path / "uq.pt", weights_only=True))
    assert type(model.eval()(batches[0][0])) is Tagged
    assert {type(field) for field in uq.last()} == {torch.Tensor}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bool, torch.uint8])
def test_overlapping_masks_are_not_sent_to_argmax(dtype):
    x, labels = images()
    masks = torch.stack([labels >= c for c in range(C)], 1).to(dtype)
    with pytest.raises(ValueError, match=r"^(?!.*argmax).*where they overlap"):
        fitted(convnet(), [(x, masks)])


@pytest.mark.parametrize("attach", [gmm_nig.wrap, gmm_nig.replace_classifier])
@pytest.mark.parametrize(("build", "draw"), [(convnet, images), (lambda: mlp(80), blobs)])
def test_float64_as_the_default_dtype(attach, build, draw):
    torch.set_default_dtype(torch.float64)
    try:
        model, (x, labels) = build(), blobs()
        batches = [draw() for _ in range(12)]
        uq = attach(model)
        own = attach is gmm_nig.replace_classifier
        train(model, batches, (lambda _, labels: uq.loss(labels)) if own else None)
        assert uq.fit(batches[:8], progress=False).after["accuracy"] > 0.85
        uq.load_state_dict(uq.state_dict())
        assert (uq.predict(batches[9][0]).labels == batches[9][1]).float().mean() > 0.85
        assert (GMMNIGHead(D, C).fit(x, labels).predict(x).labels == labels).float().mean() > 0.85
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("attach", [gmm_nig.wrap, gmm_nig.replace_classifier])
def test_a_head_from_inference_mode_works_outside_it(attach):
    model, (x, labels) = train(mlp(80), scans(15)), blobs()
    with torch.inference_mode():
        uq = attach(model)
        uq.fit(scans(), progress=False)
        uq.load_state_dict(uq.state_dict())
    uq.calibrate(scans(), progress=False)
    uq.load_state_dict(uq.state_dict())
    if attach is gmm_nig.replace_classifier:
        train(model, scans(1), lambda _, labels: uq.loss(labels))
    assert (uq.predict(x).labels == labels).float().mean() > 0.85
