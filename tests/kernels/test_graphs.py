"""The kernels under torch.compile, torch.export and ONNX."""

import onnxruntime
import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from gmm_nig.kernels import Components, Mixture, class_log_density, ops

NAMES = ("center", "matrix", *Components._fields)


class Density(torch.nn.Module):
    def __init__(self, mixture):
        super().__init__()
        self.classes = mixture.num_classes
        for name, tensor in zip(NAMES, (*mixture[:2], *mixture.components), strict=True):
            self.register_buffer(name, tensor)

    def forward(self, features):
        center, matrix, *components = (getattr(self, name) for name in NAMES)
        return class_log_density(
            features, Mixture(center, matrix, Components(*components), self.classes)
        )


@pytest.mark.parametrize("shape", [(5, 8), (2, 8, 3, 4)])
def test_operator_contract(make_mixture, shape):
    mixture = make_mixture()
    features = torch.randn(shape).movedim(1, -1).contiguous().movedim(-1, 1)
    parameters = [*mixture[:2], *mixture.components]
    torch.library.opcheck(
        ops.gradient, (features, parameters, class_log_density(features, mixture))
    )
    torch.library.opcheck(ops.density, (features.requires_grad_(), parameters, 3))


def test_one_compiled_graph_serves_every_size_and_an_update_in_place(make_mixture):
    module = Density(make_mixture())

    def step(features):
        out = module(features)
        module.mean.add_(0.5)
        return out

    compiled = torch.compile(step, fullgraph=True, dynamic=True, backend="aot_eager")
    with torch._dynamo.config.patch(error_on_recompile=True):
        for points in 50, 7, 1000:
            features = torch.randn(points, 8, requires_grad=True)
            want, got = module(features), compiled(features)
            assert torch.equal(got, want)
            assert_close(*(torch.autograd.grad(out.sum(), features) for out in (got, want)))


def test_compiling_keeps_the_fused_operator(make_mixture):
    def backend(graph, _):
        assert ops.density in [node.target for node in graph.graph.nodes]
        return graph

    torch.compile(Density(make_mixture()), fullgraph=True, backend=backend)(torch.randn(4, 8))


def test_second_derivatives_are_refused(make_mixture):
    features = torch.randn(4, 8, requires_grad=True)
    out = class_log_density(features, make_mixture()).sum()
    (gradient,) = torch.autograd.grad(out, features, create_graph=True)
    with pytest.raises(NotImplementedError, match="second derivative"):
        gradient.sum().backward()


@pytest.mark.parametrize("strict", [False, True])
def test_export_has_standard_operators_and_no_n_m_d_tensor(make_mixture, strict):
    module = Density(make_mixture())
    shapes = [{0: torch.export.Dim("images"), 2: torch.export.Dim("points")}]
    program = torch.export.export(
        module, (torch.randn(2, 8, 5),), dynamic_shapes=shapes, strict=strict
    )
    for node in program.graph.nodes:
        assert "gmm_nig" not in str(node.target)
        if isinstance(value := node.meta.get("val"), torch.Tensor):
            assert int(value.numel()) <= 2 * 5 * 8
    features = torch.randn(3, 8, 100)
    assert_close(program.module()(features), module(features))


def test_prediction_compiles_whole(make_head):
    head = make_head(shortlist=3)

    def run(features, logits):
        return tuple(
            head.predict(features, logits, coords=features[:, :3], mask=features[:, 0] > -1)
        )

    compiled = torch.compile(run, fullgraph=True, dynamic=True, backend="aot_eager")
    with torch._dynamo.config.patch(error_on_recompile=True):
        for points in 50, 9:
            inputs = torch.randn(2, 8, points), torch.randn(2, 6, points)
            assert_close(compiled(*inputs), run(*inputs), rtol=0, atol=0)


def test_prediction_is_a_handful_of_operators(make_head):
    head, calls = make_head(), []

    class Spy(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            calls.extend([] if function.is_view else [(function, args)])
            return function(*args, **(kwargs or {}))

    inputs = torch.randn(2, 8, 5, 4), torch.randn(2, 6, 5, 4)
    head.predict(*inputs)
    with Spy():
        head.predict(*inputs)
    assert len(calls) <= 5
    torch.library.opcheck(ops.predict, dict(calls)[ops.predict])


def test_onnx_keeps_far_points_light_tails_and_bad_rows(make_mixture, formula):
    mixture = make_mixture(classes=4, components=1, df=[1e4, 3.0, 8.0, 1e10])
    shapes = [{0: torch.export.Dim.DYNAMIC}]
    program = torch.onnx.export(
        Density(mixture).eval(), (torch.randn(5, 8),), dynamic_shapes=shapes, verbose=False
    )
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())
    far = torch.randn(31, 8) * torch.logspace(0, 30, 31)[:, None]
    far[1, 0], far[2, 3] = torch.nan, torch.inf
    for features in torch.randn(1, 8), torch.randn(1000, 8), far:
        finite = features.isfinite().all(1)
        density = torch.tensor(session.run(None, {"features": features.numpy()})[0])
        want = formula(features, mixture).float()
        assert_close(density[finite], want[finite], rtol=1e-5, atol=1e-5)
        assert not density[~finite].isfinite().any()
