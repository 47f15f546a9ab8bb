import math

import pytest
import torch
from torch import nn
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
from gmm_nig.attach.finding import per_point
from gmm_nig.metrics import Reliability

pytestmark = UNTRAINED


def scans(count=10, **options):
    return [blobs(500, **options) for _ in range(count)]


def fitted(model, batches, **options):
    uq = gmm_nig.wrap(model, **options)
    uq.fit(batches, progress=False)
    return uq


def test_the_model_is_untouched(capsys):
    model = nn.Sequential(nn.BatchNorm1d(D), nn.Dropout(), mlp())
    model[1].eval()
    x, before, calls = blobs()[0], state(model), []
    model.register_forward_hook(lambda m, *_: calls.append((m.training, torch.is_grad_enabled())))
    uq = gmm_nig.wrap(model)
    uq.fit(scans(), max_batches=6)
    assert "6/6" in capsys.readouterr().err
    uq.predict(x)
    assert calls == [(False, False)] * (6 + 32 + 1)  # the rehearsal has 32
    assert [model.training, model[0].training, model[1].training] == [True, True, False]
    assert_same_state(model, before)
    wrapped = model.eval()(x)
    torch.testing.assert_close(uq.last(), uq.predict(x), **EXACT)
    uq.remove()
    assert torch.equal(model(x), wrapped) and not model[2][2]._forward_hooks


def test_an_overfitted_model_gets_calibrated():
    torch.manual_seed(1)
    model = train(mlp(64), [blobs(150, apart=0.5)] * 300)
    uq, (x, labels) = fitted(model, scans(apart=0.5)), blobs(20_000, apart=0.5)
    before, after = Reliability(C), Reliability(C)
    before.update(model(x).softmax(1), labels)
    after.update(uq.predict(x).probs, labels)
    assert after.compute()["ace"] < 0.03 < 0.15 < before.compute()["ace"]


def test_the_summary_counts_the_scans_that_it_scores():
    uq = gmm_nig.wrap(train(mlp(), scans(40)))
    assert "held-out points" in str(uq.fit(scans(1), progress=False))
    assert uq.fit(scans(7), calibration=scans(5), progress=False).scans == 5
    assert uq.head.mixture.points.sum().item() == pytest.approx(3500, rel=1e-5)
    places = uq.fit(scans(1), groups=lambda batch: torch.arange(500) // 100, progress=False)
    assert places.scans == 5 and places.after["accuracy"] > 0.8


def test_the_label_is_the_models_with_its_probability():
    model, (x, _) = mlp(), blobs()
    out = fitted(model, scans()).predict(x)
    assert torch.equal(out.labels, model(x).argmax(1))
    assert torch.equal(out.confidence, out.probs[torch.arange(len(x)), out.labels])
    assert (out.labels != out.probs.argmax(1)).any()


def test_a_class_that_the_data_lacks_keeps_the_models_opinion():
    model, (x, _) = train(mlp(), scans(40)), blobs()
    out = fitted(model, [(f[y < 2], y[y < 2]) for f, y in scans()]).predict(x)
    near = out.novelty < out.novelty.quantile(0.7)
    torch.testing.assert_close(out.probs[near, 2], model(x).softmax(1)[near, 2], atol=0.02, rtol=0)
    assert (out.labels[model(x).softmax(1)[:, 2] > 0.5] == 2).all()


@pytest.mark.parametrize(
    "layer",
    [
        {"kernel_size": 3, "padding": 1},
        {"kernel_size": 3},
        {"kernel_size": (1, 5), "padding": "same"},
        {"kernel_size": 3, "stride": 2, "dilation": 2, "padding": 1},
    ],
)
def test_any_convolution_is_read_at_the_middle_of_its_kernel(layer):
    conv, x = nn.Conv2d(D, D, bias=False, **layer), images()[0]
    nn.init.dirac_(conv.weight)
    torch.testing.assert_close(*per_point(conv, x, conv(x))[:2])
    model = convnet(**layer)
    assert fitted(model, [images(6)]).predict(x).probs.shape == model(x).shape


def test_a_linear_on_tokens_keeps_its_classes_last():
    x, labels = blobs(800)
    uq = fitted(mlp(), [(x.view(8, 100, D), labels.view(8, 100))], scan_doubt=False)
    out = uq.predict(x.view(8, 100, D))
    assert out.probs.shape == (8, 100, C) and out.labels.shape == (8, 100)
    torch.testing.assert_close(out.probs[0], uq.predict(x[:100]).probs)


def test_only_image_labels_are_resized():
    x, labels = images(6)
    large = labels.repeat_interleave(2, 1).repeat_interleave(4, 2)
    model = convnet()
    assert_same_state(*(fitted(model, [(x, y)]).head.mixture for y in (large[:, None], labels)))
    for net, batch in (model, (x, labels.mT)), (mlp(), (blobs(50)[0], blobs(60)[1])):
        with pytest.raises(ValueError, match="only image grids are resized"):
            fitted(net, [batch])


def test_other_batches_need_a_step():
    uq, batches = gmm_nig.wrap(mlp()), [(x, None, labels) for x, labels in scans()]
    with pytest.raises(ValueError, match=r"a tuple of 3.*step="):
        uq.fit(batches, progress=False)
    uq.fit(batches, step=lambda model, batch: (model(batch[0]), batch[2])[1], progress=False)
    assert uq.head.fitted


def test_a_refused_fit_restores_the_mode_and_keeps_the_state():
    uq = fitted(mlp(), scans())
    before = state(uq)
    with pytest.raises(ValueError, match="received 7"):
        uq.fit([*scans(2), (torch.randn(1, D), torch.tensor([7]))], progress=False)
    assert uq.model.training
    assert_same_state(uq, before)


@pytest.mark.parametrize("where", ["feat", lambda point: point["feat"]])
def test_a_backbone_with_no_classifier(where):
    class Backbone(nn.Module):
        def forward(self, x):
            return {"feat": x}

    uq = fitted(Backbone(), scans(), features=where, in_features=D, num_classes=C)
    x, labels = blobs()
    assert (uq.predict(x).labels == labels).float().mean() > 0.85


def test_an_unfamiliar_image_is_softened_by_itself():
    model = train(convnet(), [images() for _ in range(40)])
    batches = [(x + 0.2 * torch.randn(2, D, 1, 1), y) for x, y in (images() for _ in range(8))]
    x = images(3)[0]
    soft, plain = fitted(model, batches), fitted(model, batches, scan_doubt=False)
    x[1] += 1.5 * torch.randn(D, 1, 1)
    x[2, :, 0, 0] = math.nan
    out, expected = soft.predict(x), plain.predict(x)
    assert (out.labels == expected.labels).float().mean() > 0.95
    assert (out.probs[::2] - expected.probs[::2]).abs().mean() < 0.01
    assert out.confidence[1].mean() < expected.confidence[1].mean() - 0.05
    torch.testing.assert_close(soft.predict(x[1:2]).probs, out.probs[1:2])


def test_without_scan_doubt_a_points_prediction_does_not_depend_on_its_batch():
    uq, (x, _) = fitted(mlp(), scans(), scan_doubt=False), blobs()
    mixed = uq.predict(torch.cat([x[:10], 3 * x]))
    torch.testing.assert_close(mixed.probs[:10], uq.predict(x[:10]).probs)


@pytest.mark.parametrize("wrapper", [nn.DataParallel, lambda m: torch.compile(m, backend="eager")])
def test_wrap_sees_through_wrappers(wrapper):
    model, batches, (x, _) = mlp().eval(), scans(), blobs(500)
    outer = wrapper(model)
    with torch.no_grad():
        outer(x)
    uq = fitted(outer, batches)
    outer(x)
    torch.testing.assert_close(uq.last(), fitted(model, batches).predict(x))


def test_a_loader_of_the_wrong_kind_is_told_about_step():
    uq, (x, labels) = gmm_nig.wrap(convnet()), images()
    for loader in [{"image": x, "mask": labels}], (x, labels), [(x[0, 0], labels[0, 0])]:
        with pytest.raises(ValueError, match=r"(?s)the model failed on .* pass step="):
            uq.fit(loader, progress=False)
