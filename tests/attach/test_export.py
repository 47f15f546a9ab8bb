"""`export_onnx`, run in onnxruntime and held to what TensorRT 10.1's importer takes."""

import math
from functools import partial

import onnx
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from toys import D, Points, blobs, convnet, images, mlp, train

import gmm_nig
from gmm_nig.support.points import group

# Left out: ReduceLogSumExp and LogSoftmax, which it lowers unsafely, and ScatterND, Unique and If.
TENSORRT = set(
    """
    Abs Add And ArgMax AveragePool Cast Clip Concat Constant ConstantOfShape Conv Div Equal Exp
    Expand Flatten Floor Gather GatherElements Gemm Greater GreaterOrEqual Identity Less Log
    MatMul Max Min Mod Mul Neg Not Or Pad Pow Range Reciprocal ReduceMax ReduceMean ReduceMin
    ReduceSum Relu Reshape Resize ScatterElements Shape Sigmoid Slice Softmax Split Sqrt Squeeze
    Sub Tanh Tile TopK Transpose Unsqueeze Where
    """.split()  # noqa: SIM905
)


def wrapped(model, data, **options):
    uq = gmm_nig.wrap(model, **options)
    uq.fit([data() for _ in range(4)], progress=False)
    return uq


def opened(path, others=()):
    """A function from named tensors to named tensors, for a graph that TensorRT can take."""
    model = onnx.load(path)
    onnx.checker.check_model(model, full_check=True)
    assert {node.op_type for node in model.graph.node} <= {*TENSORRT, *others}
    # It has no float64, which is harmless only in constants.
    casts = [node.attribute[0].i for node in model.graph.node if node.op_type == "Cast"]
    assert onnx.TensorProto.DOUBLE not in casts
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    names = [value.name for value in session.get_outputs()]

    def run(**inputs):
        outputs = session.run(None, {name: value.numpy() for name, value in inputs.items()})
        return dict(zip(names, map(torch.from_numpy, outputs), strict=True))

    return run


def assert_agree(got, out):
    torch.testing.assert_close(got, {k: getattr(out, k) for k in got}, atol=5e-4, rtol=5e-4)


def test_images_of_any_size_with_a_shortlist_bad_pixels_and_a_shifted_scan(tmp_path):
    def data(*sizes):
        return images(*sizes, classes=8)  # the ninth class is absent

    model = nn.Sequential(nn.Conv2d(D, 10, 1), nn.Conv2d(10, 9, 1))
    train(model, [data() for _ in range(30)], rate=0.05)
    uq, path = wrapped(model, data, ignore_index=0), tmp_path / "new" / "model.onnx"
    assert uq.head.status.shortlist == 2
    shapes = uq.export_onnx(path, data(1)[0])
    assert shapes == {"input": ("input_0", D, "input_2", "input_3")} and model.training
    x, run = data(3, (5, 37))[0], opened(path)
    x[1] += 3
    x[0, 0, 2, :8] = torch.tensor([math.nan, math.inf, 30, 1e3, 1e5, 1e8, 1e15, 1e25])
    got, out = run(input=x), uq.predict(x)
    assert list(got) == list(out._fields) and out.drift[1, 0, 0] > out.drift[2, 0, 0] + 1
    assert_agree(got, out)
    assert_agree(run(input=x[2:, :, :2, :2]), uq.predict(x[2:, :, :2, :2]))


def scans(key, *sizes):
    feat, labels = blobs(sum(sizes))
    counts = torch.tensor(sizes)
    split = counts.cumsum(0) if key == "offset" else torch.repeat_interleave(counts)
    coord = 2 * feat[:, :3] + torch.randn(len(feat), 3)
    return {"coord": coord, "feat": feat, "real": feat[:, 3] > -1.5, key: split}, labels


@pytest.mark.parametrize("key", ["offset", "batch"])
def test_voxels_masks_and_any_number_of_scans(key, tmp_path):
    uq = wrapped(Points(steps=20), lambda: scans(key, 300, 200), mask="real")
    example, labels = scans(key, 50)
    shapes = uq.export_onnx(tmp_path / "m.onnx", example | {"segment": labels, "name": "first"})
    assert set(shapes) == set(example) and shapes["coord"] == ("coord_0", 3)
    run = opened(tmp_path / "m.onnx")
    for sizes in [1], [700, 3, 4000]:
        batch = scans(key, *sizes)[0]
        batch["feat"][-100:] += 2
        batch["coord"][-1000:] += 4321
        assert_agree(run(**batch), uq.predict(batch))


@pytest.mark.parametrize("key", ["offset", "batch"])
def test_the_graph_gives_each_scans_health(key, tmp_path):
    uq, names = (
        wrapped(Points(steps=20), lambda: scans(key, 300, 200)),
        ["expected_accuracy", "coverage", "alarm"],
    )
    uq.export_onnx(tmp_path / "m.onnx", scans(key, 50)[0], names)
    batch = scans(key, 250, 100, 250)[0]
    batch["feat"][-250:] += 2
    uq.predict(batch)
    assert uq.health().alarm.tolist() == [False, False, True]
    del batch["real"]
    counting = ["NonZero", "GatherND"] * (key == "batch")  # its values decide the number of rows
    assert_agree(opened(tmp_path / "m.onnx", counting)(**batch), uq.health())


def test_tf32_is_off_for_the_comparison_and_on_again_after_it(tmp_path, request):
    if not hasattr(torch.backends, "fp32_precision"):
        pytest.skip("this way to ask for TF32 came with torch 2.9")
    owners, seen = (torch.backends.cudnn.conv, torch.backends.cuda.matmul), set()
    for owner in owners:
        request.addfinalizer(partial(setattr, owner, "fp32_precision", owner.fp32_precision))
        owner.fp32_precision = "tf32"
    uq = wrapped(Points(), lambda: scans("offset", 300))

    def note(*_):
        if not torch.jit.is_tracing():
            seen.update(owner.fp32_precision for owner in owners)

    uq.model.register_forward_hook(note)
    uq.export_onnx(tmp_path / "m.onnx", scans("offset", 50)[0], ["labels"])
    assert seen == {"ieee"} and {owner.fp32_precision for owner in owners} == {"tf32"}


@pytest.mark.filterwarnings("ignore:`torch.jit.trace` is deprecated")
@pytest.mark.parametrize(
    "box", [(1, 40, 40, 40), (1, 35, 7, 821), (2, 300, 1, 400), (9, 1, 663, 45)]
)
def test_hashing_groups_as_sorting_does(box):
    """On scans × cells, walls among them, and on scattered keys."""
    cells = torch.cartesian_prod(*map(torch.arange, box)) @ 2 ** torch.tensor([48, 32, 16, 0])
    for keys in cells.repeat(2), torch.randperm(200_000) << 18:
        names = torch.jit.trace(group, keys[:5], check_trace=False)(keys)
        assert torch.equal(keys[names], keys) and len(names.unique()) == len(keys.unique())


@pytest.mark.parametrize(
    "kind", ["tokens", "added class", "free labels", "density", "published", "replaced"]
)
def test_other_heads(kind, tmp_path):
    def data():
        x, labels = blobs()
        return (x.view(3, -1, D), labels.view(3, -1)) if kind == "tokens" else (x, labels)

    if kind == "replaced":
        uq = gmm_nig.replace_classifier(mlp(80))
        train(uq.model, [data() for _ in range(5)], lambda _, labels: uq.loss(labels))
    else:
        options = {
            "free labels": {"keep_labels": False},
            "density": {"host_logits": False},
            "published": {"host_logits": False, "config": gmm_nig.PUBLISHED},
        }
        uq = wrapped(train(mlp(), [blobs() for _ in range(20)]), data, **options.get(kind, {}))
    if kind == "added class":
        gmm_nig.add_class(uq, [(blobs(50)[0] + 3, torch.ones(50, dtype=torch.bool))])
    uq.export_onnx(tmp_path / "m.onnx", data()[0])
    x = 3 * data()[0][:2, :11]
    assert_agree(opened(tmp_path / "m.onnx")(input=x), uq.predict(x))


def test_outputs_are_chosen_and_accept_is_the_abstentions(tmp_path):
    model = train(mlp(), [blobs(apart=1.5) for _ in range(40)])
    uq, path, x = wrapped(model, lambda: blobs(apart=1.5)), tmp_path / "m.onnx", blobs()[0]
    x[0] = math.nan
    with pytest.raises(ValueError, match="Fit an Abstention"):
        uq.export_onnx(path, x, ["accept"])
    with pytest.raises(ValueError, match="received 'labels'"):
        uq.export_onnx(path, x, "labels")
    uq.export_onnx(path, x, ["drift", "accept"], threshold=0.0)
    got = opened(path)(input=x)
    assert list(got) == ["drift", "accept"] and got["accept"].tolist() == [False] + [True] * 599

    units = [blobs(100, apart=0.7) for _ in range(100)]
    tool = gmm_nig.Abstention(uq).fit(
        enumerate(units), 0.15, step=lambda m, b: (m(b[1][0]), b[1][1])[1], groups=lambda b: b[0]
    )
    uq.export_onnx(path, x)
    accepted = tool.accept(uq.predict(x))
    assert torch.equal(opened(path)(input=x)["accept"], accepted) and not accepted[1:].all()


class Frozen(nn.Module):
    """Its trace keeps the example's width."""

    def __init__(self):
        super().__init__()
        self.net = train(convnet(), [images() for _ in range(20)])

    def forward(self, image):
        return self.net(image * (24 / int(image.shape[3])))


def test_a_graph_that_differs_is_not_written(tmp_path):
    uq, path = wrapped(Frozen(), images), tmp_path / "m.onnx"
    path.write_bytes(b"earlier")
    with pytest.raises(RuntimeError, match=r"\(2, 8, 16, 48\).*differ.*dynamic="):
        uq.export_onnx(path, images()[0])
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == b"earlier"
    assert uq.export_onnx(path, images()[0], dynamic=(0,)) == {"image": ("image_0", D, 16, 24)}
    uq.model.net[0].bias.data += 1
    with pytest.raises(RuntimeError, match="weights"):
        uq.export_onnx(path, images()[0])


class Padded(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = train(convnet(), [images() for _ in range(20)])

    def forward(self, image, gain):
        return self.net(F.pad(gain * image, (2, 3, 1, 4)))[..., 1:-4, 2:-3]


def test_a_crop_and_several_arguments(tmp_path):
    uq = gmm_nig.wrap(Padded())
    uq.fit([images() for _ in range(4)], step=lambda m, b: (m(b[0], 1), b[1])[1], progress=False)
    shapes = uq.export_onnx(tmp_path / "m.onnx", (images()[0], torch.tensor(1.0)))
    assert shapes == {"image": ("image_0", D, "image_2", "image_3"), "gain": ()}
    x, gain = images(1, (7, 9))[0], torch.tensor(2.0)
    assert_agree(opened(tmp_path / "m.onnx")(image=x, gain=gain), uq.predict(x, gain))
