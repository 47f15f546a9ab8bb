"""Other hardware without a card: a simulated second device, and TF32."""

from contextlib import nullcontext

import pytest
import torch
from layouts import LAYOUTS, Network, batches
from second_device import APPLE, REMOTE, SecondDevice
from torch.utils._python_dispatch import TorchDispatchMode
from toys import UNTRAINED, C, blobs, fitted_head, mlp

import gmm_nig
from gmm_nig import GMMNIGHead, HeadConfig
from gmm_nig.kernels import plain
from gmm_nig.metrics import Reliability
from gmm_nig.support.trees import map_tensors, tensors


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


def every_call(name, device, path, waits=(), elsewhere=nullcontext):
    """The results of each public call, by name, for a model on the device and a loader on the CPU.

    `waits` is the list in which a simulated device notes them, and the calls run in `elsewhere`.
    """
    layout, found, quiet = LAYOUTS[name], {}, {"progress": False}
    seeds = range(3), range(3, 6), range(6, 12), [20]
    fit, held_out, more, ((x, labels),) = (batches(layout, each) for each in seeds)
    x, labels = map_tensors(lambda tensor: tensor.to(device), (x, labels))
    moved = map_tensors(lambda t: t + 1.5 if t.is_floating_point() else t, fit)
    marked = [(given, y == 0) for given, y in moved]
    model, trained = (Network(layout).to(device) for _ in range(2))
    uq, own = (
        gmm_nig.wrap(model, **layout.keys),
        gmm_nig.replace_classifier(trained, **layout.keys),
    )
    torch.manual_seed(0)
    bare = GMMNIGHead(16, layout.classes).to(device)
    rows, places = labels.new_tensor(range(50)), iter(range(1, 999))
    with elsewhere():
        found["fit"] = uq.fit(fit, groups=lambda _: next(places), **quiet).after["nll"]
        found["calibrate"] = uq.calibrate(held_out, **quiet).after["nll"]
        found["evaluate"] = uq.evaluate(fit, **quiet).expected_accuracy
        guard = gmm_nig.Abstention(uq).fit(more, 0.5, 0.5, groups="scan")
        sets = gmm_nig.LabelSets(uq).fit(more, 0.6, groups=lambda _: next(places))
        meter = gmm_nig.NoveltyMeter(uq).fit(more)
        for _ in range(2):
            before, out = len(waits), uq.predict(x)
            each = *out, *uq.last(), *uq.health(), *meter.read()
            found["each frame"] = *each, guard.accept(out), sets.contain(out)
            trained(x)
            found["loss"] = own.loss(labels)
        # Scans that are named by a number for each point have to be counted.
        assert device == APPLE or set(waits[before:]) <= (
            {"unique"} if name == "PyTorch Geometric" else set()
        )
        assert {t.device.type for t in found["each frame"]} == {torch.device(device).type}
        found["loss"].backward()
        found["trained"] = own.predict(x).probs
        found["module"] = uq.as_module()(x)
        found["decompose"] = gmm_nig.decompose(uq, x)
        found["label_issues"] = len(gmm_nig.label_issues(uq, fit).regions)
        found["choose_scans"] = len(gmm_nig.choose_scans(uq, more, 2))
        some = out.flat().take(rows)
        found["objects"] = some.objects(rows // 7)
        if out.probs.ndim == 4:
            found["resize"] = out.resize((30, 40)).probs
        for fusion, where in (
            (gmm_nig.Fusion(), rows // 2),
            (gmm_nig.Fusion(4), rows.expand(3, -1).T),
        ):
            fusion.add(some, where)
            found[f"fusion {fusion.voxel}"] = fusion.read(where)
        features, _, where = uq._observe(x)
        given = {"coords": where.coords, "scans": where.scans, "mask": where.mask}
        found["bare loss"] = bare.loss(features, labels, **given)
        found["bare"] = bare.fit(features, labels, **given).predict(features, **given).probs
        uq.save(path)
        gmm_nig.adapt(uq, moved)
        gmm_nig.add_class(uq, marked)
        found["learning"] = uq.predict(x).probs
    found["load"] = gmm_nig.load(path, model, **functions(layout)).predict(x).probs
    return {
        call: [t.detach().cpu().float() for t in tensors(v)] or [torch.tensor(float(v))]
        for call, v in found.items()
    }


def functions(layout):
    return {name: key for name, key in layout.keys.items() if callable(key)}


def assert_alike(got, expected):
    """On average, since a fit's choices and a point's voxel or label can turn on rounding."""
    for call, results in expected.items():
        for ours, theirs in zip(got[call], results, strict=True):
            assert ours.shape == theirs.shape, call
            assert (ours - theirs).nan_to_num().abs().mean() <= 0.02 * (1 + theirs.abs().mean()), (
                call
            )


CASES = [(name, REMOTE) for name in LAYOUTS] + [("Pointcept", APPLE), ("range image", APPLE)]
CASES += [pytest.param(name, torch.device("cuda"), marks=pytest.mark.cuda) for name in LAYOUTS]


@pytest.mark.parametrize(("name", "device"), CASES, ids=str)
def test_every_call_on_every_layout(name, device, tmp_path):
    expected = every_call(name, "cpu", tmp_path / "uq.pt")
    with nullcontext() if device.type == "cuda" else SecondDevice(device) as simulated:
        got = every_call(name, device, tmp_path / "uq.pt", getattr(simulated, "waits", ()))
    assert_alike(got, expected)


@pytest.mark.parametrize("name", ["Pointcept", "image, larger labels"])
def test_every_call_under_another_default_device(name, tmp_path):
    """A tensor that was made on the meta device would have no values."""
    got = every_call(name, "cpu", tmp_path / "uq.pt", elsewhere=lambda: torch.device("meta"))
    assert_alike(got, every_call(name, "cpu", tmp_path / "uq.pt"))


@pytest.mark.parametrize("width", [16, 80])
@UNTRAINED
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
        head, density = (
            GMMNIGHead(width, C, 1, config=HeadConfig(linear=False)),
            torch.empty(1, C, len(x)),
        )
        getattr(head, learn)(x, labels)
        plain.forward(x.T[None], head.mixture.density(), density)
        return head.predict(x).probs, head.mixture.whiten(x).norm(dim=1), density.softmax(1)

    x, labels = blobs(600, width, apart=0.2)
    x += 1000
    expected = learned()
    with TF32():
        assert ((x @ x.T[:, :9]) - (x.double() @ x.T[:, :9].double())).abs().max() > 1000
        assert_close(learned(), expected, 0.01)
