"""Other hardware without a card: a simulated second device, and TF32."""

import pytest
import torch
from second_device import REMOTE, SecondDevice
from torch.utils._python_dispatch import TorchDispatchMode
from toys import C, Points, blobs, convnet, fitted_head, images, mlp, train

import gmm_nig
from gmm_nig import GMMNIGHead
from gmm_nig.kernels import reference
from gmm_nig.metrics import Reliability


def assert_close(got, expected, tolerance=1e-3):
    got = [tensor.cpu() for tensor in got]
    torch.testing.assert_close(got, list(expected), atol=tolerance, rtol=tolerance)


def test_the_simulation_refuses_a_mix_and_counts_waits():
    with SecondDevice() as device:
        x = torch.ones(3).to(REMOTE, non_blocking=True)
        assert (x[1:] * torch.tensor(2) + x.new_ones(2)).device == REMOTE and not device.waits
        with pytest.raises(RuntimeError, match="one device"):
            x + torch.ones(3)
        assert x.sum() == 3 and x.cpu().is_cpu and device.waits == ["__bool__", "to"]


@pytest.mark.parametrize("home", ["cpu", REMOTE])
def test_metrics_take_probabilities_and_labels_from_anywhere(home):
    probs, labels, expected = torch.randn(99, C).softmax(1), blobs(99)[1], Reliability(C)
    expected.update(probs, labels)
    with SecondDevice():
        metric = Reliability(C).to(home)
        metric.update(probs.to(REMOTE), labels)
        metric.update(probs, labels.to(REMOTE))
        got = {name: value.cpu() for name, value in metric.compute().items()}
    for name in "nll", "ace", "auroc", "miou":
        torch.testing.assert_close(got[name], expected.compute()[name])


def test_a_head_on_the_cpu_decomposes_features_from_a_device():
    head, (x, _) = fitted_head(), blobs()
    with SecondDevice():
        parts = gmm_nig.decompose(head, x.to(REMOTE))
        assert parts.epistemic.device == REMOTE
        parts = [part.cpu() for part in parts]
    assert_close(parts, gmm_nig.decompose(head, x))


def test_a_model_on_a_device_is_fitted_from_a_cpu_loader_and_no_call_waits():
    model, x = train(convnet(), [images() for _ in range(20)]), images()[0]
    loader, keys = [images(1) for _ in range(6)], {"coords": lambda x: x[:, :3]}
    keys["mask"] = lambda x: x[:, 4] > -1
    uq = gmm_nig.wrap(model, **keys)
    uq.fit(loader, progress=False)
    expected = uq.predict(x)
    with SecondDevice() as device:
        model.to(REMOTE)
        x = x.to(REMOTE)
        moved = uq.predict(x).cpu()
        uq.fit(loader, progress=False)
        report = uq.evaluate(loader, progress=False)
        units = [images(1, (4, 8)) for _ in range(12)]
        abstention = gmm_nig.Abstention(uq).fit(units, 0.5, 0.5, groups=counter())
        sets = gmm_nig.LabelSets(uq).fit(units, 0.7, groups=counter())
        meter = gmm_nig.NoveltyMeter(uq).fit(units, groups=counter())
        for _ in range(2):
            device.waits.clear()
            out = uq.predict(x)
            results = abstention.accept(out), sets.contain(out), *meter.read(), *out
        # The fused kernels find voxels by hashing.
        assert set(device.waits) <= {"unique"}
        assert {result.device for result in results} == {REMOTE}
        out = out.cpu()
        gmm_nig.adapt(uq, loader)
        assert gmm_nig.add_class(uq, [(x + 4, y >= 0) for x, y in loader]) == C
        assert uq.predict(x).probs.shape[1] == C + 1
    assert_close(moved[1:], expected[1:])
    assert_close([out.probs], [expected.probs], 0.05)
    assert 0.5 < report.expected_accuracy < 1


@pytest.mark.parametrize("key", ["offset", "batch", "groups"])
def test_concatenated_scans_are_fitted_on_a_device(key):
    def batch(number):
        x, labels = blobs(400)
        ids = {"offset": torch.tensor([150, 400]), "batch": torch.arange(400) // 200}
        ids["groups"] = ids["batch"] + 2 * number + 1
        return {"feat": x, "coord": x[:, :3], "segment": labels, key: ids[key]}

    loader, model = [batch(number) for number in range(5)], Points()
    uq, options = gmm_nig.wrap(model), {"progress": False}
    options["groups"] = (lambda batch: batch["groups"]) if key == "groups" else None
    uq.fit(loader, **options)
    expected = uq.predict(loader[0])
    with SecondDevice():
        model.to(REMOTE)
        uq.fit(loader, **options)
        out = uq.predict({name: value.to(REMOTE) for name, value in loader[0].items()}).cpu()
        uq.calibrate(loader, **options)
    assert_close([out.probs], [expected.probs], 0.05)


def counter():
    count = iter(range(1000))
    return lambda _: next(count)


@pytest.mark.parametrize("width", [16, 80])
def test_a_training_step_with_class_weights_on_the_cpu_never_waits(width):
    model, weight = mlp(width), torch.tensor([1.0, 2.0, 3.0])
    uq = gmm_nig.replace_classifier(model)
    with SecondDevice() as device:
        model.to(REMOTE)
        for _ in range(3):
            x, labels = (part.to(REMOTE) for part in blobs())
            device.waits.clear()
            model(x)
            loss = uq.loss(labels, weight=weight)
        assert loss.device == REMOTE and not device.waits
        uq.calibrate([blobs() for _ in range(3)], progress=False)
        assert uq.predict(x).confidence.device == REMOTE


class TF32(TorchDispatchMode):
    """Rounds the factors of float32 matrix products to 10 bits, as a tensor core does."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name = function.overloadpacket.__name__
        if name in ("mm", "bmm", "addmm", "baddbmm") and args[1].dtype == torch.float32:
            bits = [(factor.contiguous().view(torch.int32) + 4096) & -8192 for factor in args[-2:]]
            args = *args[:-2], *(factor.view(torch.float32) for factor in bits)
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("width", [32, 96])
@pytest.mark.parametrize("learn", ["fit", "update"])
def test_tf32_does_not_reach_features_with_an_offset(width, learn):
    def learned():
        head, density = GMMNIGHead(width, C, 1), torch.empty(1, C, len(x))
        getattr(head, learn)(x, labels)
        reference.forward(x.T[None], head.mixture.density(), density)
        return head.predict(x).probs, head.mixture.whiten(x).norm(dim=1), density.softmax(1)

    x, labels = blobs(600, width, apart=0.2)
    x += 1000
    expected = learned()
    with TF32():
        assert ((x @ x.T[:, :9]) - (x.double() @ x.T[:, :9].double())).abs().max() > 1000
        assert_close(learned(), expected, 0.01)
