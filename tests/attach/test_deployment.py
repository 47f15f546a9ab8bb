"""torch.compile, torch.export and ONNX."""

import copy
import math

import onnx
import onnxruntime
import pytest
import torch
from torch.export import Dim
from toys import (
    UNTRAINED,
    C,
    D,
    Segmentor,
    assert_same_state,
    blobs,
    convnet,
    fitted_head,
    images,
    mlp,
    train,
)

import gmm_nig

# Older compilers break the graph inside an update, and run that part eagerly.
WHOLE = torch.__version__ >= (2, 13)
pytestmark = UNTRAINED


def handle(kind, model, data):
    if kind == "wrap":
        uq = gmm_nig.wrap(model, coords=lambda x: x[:, :3])
        uq.fit([data() for _ in range(5)], progress=False)
    else:
        uq = gmm_nig.replace_classifier(model)
        train(model, [data() for _ in range(5)], lambda _, labels: uq.loss(labels))
        uq.calibrate([data() for _ in range(5)], progress=False)
    return uq


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def test_compiled_training_matches_eager_at_changing_sizes():
    eager = mlp(80)
    first = gmm_nig.replace_classifier(eager)
    model = copy.deepcopy(eager)
    second, compiled = gmm_nig.replace_classifier(model), torch.compile(model, fullgraph=True)
    for n in 300, 200, 77:
        x, labels = blobs(n)
        for net, uq in (eager, first), (compiled, second):
            net.zero_grad(), net(x), uq.loss(labels).backward()
        for ours, theirs in zip(model.parameters(), eager.parameters(), strict=True):
            torch.testing.assert_close(ours.grad, theirs.grad, atol=1e-4, rtol=1e-3)
    with torch.no_grad():
        torch.testing.assert_close(compiled.eval()(x), eager.eval()(x), atol=1e-3, rtol=1e-3)


def test_the_loss_and_its_update_compile_whole_and_report_bad_labels_later():
    eager, head = fitted_head(), fitted_head()
    for each in eager, head:  # compiled code counts the linear term as trained one step sooner
        each.loss(*blobs(seed=2)).backward()
    loss = torch.compile(head.loss, fullgraph=WHOLE, dynamic=True, backend="aot_eager")
    for n in 300, 200, 77:
        x, labels = blobs(n)
        losses = loss(x.requires_grad_(), labels), eager.loss(x, labels)
        torch.testing.assert_close(*losses)
        torch.testing.assert_close(*(torch.autograd.grad(value, x) for value in losses))
    head.status.set(updates=eager.status.updates)  # which only eager code counts
    head.digests.copy_(eager.digests)
    assert_same_state(head, eager, atol=1e-4, rtol=1e-4)
    loss(x, labels.index_fill(0, torch.tensor(3), 44))
    with pytest.raises(ValueError, match="received 44"):
        head.eval()


@pytest.mark.parametrize("kind", ["wrap", "replace"])
def test_the_whole_module_compiles_and_exports(kind):
    uq = handle(kind, convnet(), images)
    module, sizes = uq.as_module(), ({0: Dim("images", max=99), 3: Dim("width", max=999)},)
    program = torch.export.export(module, (images()[0],), dynamic_shapes={"args": sizes})
    assert "gmm_nig" not in {getattr(n.target, "namespace", None) for n in program.graph.nodes}
    for run in program.module(), torch.compile(module, fullgraph=True, backend="aot_eager"):
        for x in images(3, (16, 9))[0], 2.5 * images(2, (16, 40))[0]:
            out, expected = run(x), uq.predict(x)
            for name in out._fields:
                torch.testing.assert_close(
                    getattr(out, name), getattr(expected, name), atol=1e-4, rtol=1e-4
                )


def run_onnx(module, example, sizes, path):
    if torch.__version__ < (2, 5):
        pytest.skip("only export_onnx writes ONNX in torch 2.4")
    torch.onnx.export(module, (example,), path, dynamo=True, dynamic_shapes=sizes, verbose=False)
    graph = onnx.shape_inference.infer_shapes(onnx.load(path)).graph
    assert {node.domain for node in graph.node} == {""}
    assert "ReduceLogSumExp" not in {node.op_type for node in graph.node}  # unsafe in TensorRT
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    name = session.get_inputs()[0].name
    return graph, lambda x: list(map(torch.from_numpy, session.run(None, {name: x.numpy()})))


def test_onnx_matches_at_any_size_and_never_holds_every_term(tmp_path):
    uq = handle("replace", mlp(32), blobs)
    sizes = {"args": ({0: torch.export.Dim("points")},)}
    graph, run = run_onnx(uq.as_module(), blobs(9)[0], sizes, tmp_path / "model.onnx")
    shapes = [[d.dim_value for d in v.type.tensor_type.shape.dim] for v in graph.value_info]
    assert 32 <= max(math.prod(filter(None, s)) for s in shapes if 0 in s) < 3 * C * 32 / 2
    for n in 1, 1000:
        x, _ = blobs(n)
        x[5:6], x[6:7] = math.nan, 1e4
        out = uq.predict(x)
        expected = [out.labels, out.confidence, out.entropy, out.novelty]
        torch.testing.assert_close(run(x), expected, atol=1e-4, rtol=1e-4)


def test_a_bare_head_exports_to_onnx(tmp_path):
    head, sizes = fitted_head().eval(), ({0: torch.export.Dim("points")},)
    _, run = run_onnx(head, torch.randn(9, D), sizes, tmp_path / "head.onnx")
    x = torch.randn(1000, D)
    torch.testing.assert_close(run(x)[0], head(x), atol=1e-4, rtol=1e-4)


def test_a_model_that_is_given_its_labels_updates_inside_a_whole_graph():
    model = Segmentor()
    uq = gmm_nig.replace_classifier(model, labels="segment")
    compiled = torch.compile(model, fullgraph=WHOLE, dynamic=True, backend="eager")
    for n in 30, 20, 17:
        x, labels = blobs(n)
        compiled({"x": x, "segment": labels}).backward()
    assert uq.head.mixture.points.sum() == 67
