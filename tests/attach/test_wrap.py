import math

import pytest
import torch
from torch import nn
from toys import EXACT, C, D, assert_same_state, blobs, convnet, images, mlp, state, train

import gmm_nig
from gmm_nig.attach.following import per_point
from gmm_nig.metrics import Reliability


def scans(count=10, **options):
    return [blobs(500, **options) for _ in range(count)]


def fitted(model, batches, **options):
    uq = gmm_nig.wrap(model, **options)
    uq.fit(batches, progress=False)
    return uq


def test_the_model_is_untouched_and_runs_once_a_batch(capsys):
    model = nn.Sequential(nn.BatchNorm1d(D), nn.Dropout(), mlp())
    model[1].eval()
    x, before, calls = blobs()[0], state(model), []
    model.register_forward_hook(lambda m, *_: calls.append((m.training, torch.is_grad_enabled())))
    uq = gmm_nig.wrap(model)
    uq.fit(scans(), max_batches=6)
    assert "6/6" in capsys.readouterr().err
    uq.predict(x)
    assert calls == [(False, False)] * 7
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


def test_the_summary_scores_scans_that_the_fit_never_saw():
    model, batches = train(mlp(), scans(40)), scans()
    honest = gmm_nig.wrap(model)
    summary = honest.fit(batches, progress=False)
    assert "Statistics: 8 scans" in str(summary) and "2 scans held out" in str(summary)
    assert summary.after["accuracy"] > 0.8
    batches[8:] = [(x, labels.roll(1)) for x, labels in batches[8:]]
    spoilt = gmm_nig.wrap(model)
    after = spoilt.fit(batches, progress=False).after
    # A fit that had seen the shuffled labels would have lost its confidence.
    assert after["accuracy"] < 0.45 and after["ace"] > summary.after["accuracy"] - 0.4
    assert honest.head.mixture.points.sum().item() == pytest.approx(5000, rel=1e-5)


def test_the_summary_shows_a_class_that_got_worse():
    model, batches = train(mlp(), scans(40)), scans()
    batches[:8] = [
        (x, labels.where(torch.rand(500) < 0.2, labels % 2)) for x, labels in batches[:8]
    ]
    summary = gmm_nig.wrap(model).fit(batches, progress=False)
    assert summary.after["iou"][2] < summary.before["iou"][2]
    assert next(line for line in str(summary).splitlines() if "class 2" in line).endswith("worse")


def test_the_summary_says_which_data_served():
    uq = gmm_nig.wrap(mlp())
    assert "held-out points" in str(uq.fit(scans(1), progress=False))
    text = str(uq.fit(scans(7), calibration=scans(5), progress=False))
    assert "Statistics: 7 scans. Calibration: 4 scans" in text
    places = uq.fit(scans(1), groups=lambda batch: torch.arange(500) // 100, progress=False)
    assert "Statistics: 4 scans" in str(places)


def test_keep_labels_reports_the_models_label_with_its_probability():
    model, (x, _) = mlp(), blobs()
    out = fitted(model, scans(), keep_labels=True).predict(x)
    assert torch.equal(out.labels, model(x).argmax(1))
    assert torch.equal(out.confidence, out.probs[torch.arange(len(x)), out.labels])
    assert (out.labels != out.probs.argmax(1)).any()


def test_a_class_that_the_data_lacks_keeps_the_models_opinion():
    model, (x, _) = train(mlp(), scans(40)), blobs()
    out = fitted(model, [(f[y < 2], y[y < 2]) for f, y in scans()]).predict(x)
    near = out.novelty < out.novelty.quantile(0.7)
    torch.testing.assert_close(out.probs[near, 2], model(x).softmax(1)[near, 2], atol=0.01, rtol=0)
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
    torch.testing.assert_close(*per_point(conv, x, conv(x)))
    model = convnet(**layer)
    assert fitted(model, [images(6)]).predict(x).probs.shape == model(x).shape


def test_a_linear_on_tokens_has_its_classes_moved_to_axis_one():
    x, labels = blobs(800)
    uq = fitted(mlp(), [(x.view(8, 100, D), labels.view(8, 100))], scan_doubt=False)
    torch.testing.assert_close(uq.predict(x.view(8, 100, D)).probs[0].T, uq.predict(x[:100]).probs)


def test_only_image_labels_are_resized():
    x, labels = images(6)
    large = labels.repeat_interleave(2, 1).repeat_interleave(4, 2)
    model = convnet()
    assert_same_state(fitted(model, [(x, large[:, None])]), fitted(model, [(x, labels)]))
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


def test_a_classifier_that_runs_twice_is_refused():
    class Windows(nn.Sequential):
        def forward(self, x):
            return torch.cat([nn.Sequential.forward(self, half) for half in x.chunk(2)])

    with pytest.raises(RuntimeError, match="several times"):
        fitted(Windows(*mlp()), scans())


@pytest.mark.parametrize("where", ["feat", lambda point: point["feat"]])
def test_a_backbone_with_no_classifier(where):
    class Backbone(nn.Module):
        def forward(self, x):
            return {"feat": x}

    uq = fitted(Backbone(), scans(), features=where, in_features=D, num_classes=C)
    x, labels = blobs()
    assert (uq.predict(x).labels == labels).float().mean() > 0.85


def test_an_unfamiliar_image_is_softened_by_itself_and_keeps_its_labels():
    model = train(convnet(), [images() for _ in range(40)])
    batches, x = [images() for _ in range(8)], images(3)[0]
    soft, plain = fitted(model, batches), fitted(model, batches, scan_doubt=False)
    x[1] += 1.5 * torch.randn_like(x[1])
    x[2, :, 0, 0] = math.nan
    out, expected = soft.predict(x), plain.predict(x)
    assert torch.equal(out.labels, expected.labels)
    torch.testing.assert_close(out.probs[::2], expected.probs[::2])
    assert out.confidence[1].mean() < expected.confidence[1].mean() - 0.05
    torch.testing.assert_close(soft.predict(x[1:2]).probs, out.probs[1:2])


def test_a_points_prediction_does_not_depend_on_its_batch():
    uq, (x, _) = fitted(mlp(), scans()), blobs()
    mixed = uq.predict(torch.cat([x[:10], 3 * x]))
    torch.testing.assert_close(mixed.probs[:10], uq.predict(x[:10]).probs)


@pytest.mark.parametrize("shell", [nn.DataParallel, lambda m: torch.compile(m, backend="eager")])
def test_wrap_sees_through_shells(shell):
    model, batches, (x, _) = mlp().eval(), scans(), blobs(500)
    outer = shell(model)
    with torch.no_grad():
        outer(x)
    uq = fitted(outer, batches)
    outer(x)
    torch.testing.assert_close(uq.last(), fitted(model, batches).predict(x))
