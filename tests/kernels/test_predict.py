"""The fused readout on every backend, against its definition in float64."""

import copy

import pytest
import torch
from torch.testing import assert_close

from gmm_nig import Prediction, kernels
from gmm_nig import formulas as f
from gmm_nig.kernels.plain import readout as steps
from gmm_nig.support.layout import Layout, Pass

SHAPES = {
    "list": (150,),
    "tokens": (3, 50),
    "voxels": (200,),
    "mixed scans": (200,),
    "image": (2, 5, 27),
    "range image": (2, 4, 35),
    "volume": (1, 5, 4, 9),
}


def scene(head, kind, masked=True):
    """Features, logits and a layout. The mask hides scattered points and two whole tiles."""
    batch, *grid = shape = SHAPES.get(kind, kind)
    features = torch.randn(batch, head.in_features, *grid, device=head.device)
    logits = 3 * torch.randn(batch, head.num_classes, *grid, device=head.device)
    where = {}
    if kind in ("voxels", "mixed scans", "range image"):
        where["coords"] = torch.randn(batch, 3, *grid) / 2
    if kind in ("voxels", "mixed scans"):
        where["scans"] = torch.arange(batch) // 90 if kind == "voxels" else torch.arange(batch) % 3
    if masked:
        where["mask"] = torch.rand(shape) < 0.8
        where["mask"].view(-1)[64:128] = False
    return features, logits, Layout.of(features, **where)


def fitted(head):
    return head.mixture.density(), head.readout.weights(head.mixture), head.status.shortlist


def run(head, *observed):
    return Prediction(*kernels.predict(Pass(*observed), *fitted(head)))


def check(head, features, logits, layout):
    got = run(head, features, logits, layout)
    want = run(head, features.double(), None if logits is None else logits.double(), layout)
    assert torch.equal(got.labels, want.labels)
    for name in got._fields[1:]:
        ours, theirs = getattr(got, name), getattr(want, name).float()
        assert_close(ours, theirs, rtol=2e-4, atol=2e-5, msg=lambda text, n=name: f"{n}: {text}")
    return got


@pytest.mark.parametrize("kind", SHAPES)
@pytest.mark.parametrize(("shortlist", "unknown"), [(0, ()), (3, (2,))])
def test_equals_the_definition(device, make_head, kind, shortlist, unknown):
    head = make_head(shortlist=shortlist, unknown=unknown, device=device)
    check(head, *scene(head, kind))


@pytest.mark.parametrize("modelled", [False, True])
@pytest.mark.parametrize(
    ("width", "classes", "components"), [(1, 2, 1), (13, 40, 2), (20, 20, 3), (70, 5, 2)]
)
def test_sizes(device, make_head, width, classes, components, modelled):
    head = make_head(width, classes, components, 4, [3] * (classes > 3), device)
    features, logits, layout = scene(head, "voxels", masked=False)
    check(head, features, logits if modelled else None, layout)


@pytest.mark.parametrize("validated", [0.0, 0.75, 100.0])
def test_the_gate_shut_half_open_and_open(device, make_head, validated):
    head = make_head(device=device)
    features, logits, layout = scene(head, "list")
    terms, weights = (
        kernels.terms_of(Pass(features, logits, layout), *fitted(head)),
        fitted(head)[1],
    )
    scans = steps.scan_sums(terms, weights, layout).statistics(weights.shared, weights.residual)
    weights.shared[f.VALIDATED] = validated * scans.shift.item()
    check(head, features, logits, layout)
    check(head, features, None, layout)


@pytest.mark.parametrize("kind", ["list", "voxels", "image"])
@pytest.mark.parametrize("kept", [None, "density", "first scale", "correction", "novelty"])
def test_terms_of_no_weight(device, make_head, kind, kept):
    head = make_head(shortlist=3, device=device)
    w, v = head.readout.shared, head.readout.classwise.T
    parts = {
        "density": v[f.DENSITY],
        "first scale": w[f.CONTEXT],
        "correction": head.readout.correction,
        "novelty": w[f.ENERGY_WEIGHT : f.CONTRAST_WEIGHT + 1],
    }
    others = w[f.CONTEXT + 1 : f.CONTEXT + 3], w[f.BASE_DENSITY : f.BASE_CONTEXT + 3]
    for part in *others, *(part for name, part in parts.items() if name != kept):
        part.zero_()
    w[f.POINT_STRENGTH : f.SCAN_LIMIT], w[f.VALIDATED] = 0, 100
    check(head, *scene(head, kind))


@pytest.mark.parametrize("unknown", [(), (2,)])
def test_kept_labels_are_the_models(device, make_head, unknown):
    head = make_head(shortlist=3, unknown=unknown, device=device)
    head.readout.shared[f.KEEP_LABELS] = 1
    head.readout.classwise[1:, f.LABEL_OFFSET] = 0
    features, logits, layout = scene(head, "voxels", masked=False)
    assert torch.equal(check(head, features, logits, layout).labels, 1 + logits[:, 1:].argmax(1))


@pytest.mark.parametrize("classes", [6, 40])
def test_equal_logits_at_the_shortlists_edge_go_to_the_first_class(device, make_head, classes):
    head = make_head(classes=classes, shortlist=4, device=device)
    features, logits, layout = scene(head, "list")
    check(head, features, (logits / 3).round().bfloat16(), layout)


@pytest.mark.parametrize("kind", ["list", "voxels", "image"])
@pytest.mark.parametrize("shortlist", [0, 3])
def test_far_and_bad_points(device, make_head, kind, shortlist):
    head = make_head(shortlist=shortlist, unknown=[2], device=device)
    features, logits, layout = scene(head, kind, masked=False)
    x, h = (t if t.ndim == 2 else t[0, :, 0].T for t in (features, logits))
    x[0, 1], x[1, 2] = torch.nan, -torch.inf
    h[2, 3], h[3, 0], h[4, 1:] = torch.nan, torch.inf, -torch.inf
    h[5, 3], h[6, 2] = -torch.inf, 200
    x[7] *= 30
    x[8] *= 1e30
    h[9, 1] = 1e30
    if layout.coords is not None:
        layout.coords[10:13, 0] = torch.tensor([torch.nan, torch.inf, 1e30])
    out = check(head, features, logits, layout)
    assert (out.novelty.flatten() == torch.inf).nonzero().flatten().tolist() == [0, 1, 2, 3, 4]
    assert (out.labels.flatten()[:5] == 1).all() and not out.trust.flatten()[:5].any()
    check(head, features, None, layout)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("memory", ["channels last", "sliced"])
def test_any_strides_and_precision(device, make_head, dtype, memory):
    head = make_head(12, 9, device=device)
    *inputs, layout = scene(head, "range image")
    if memory == "sliced":
        inputs = [t.to(dtype).repeat_interleave(2, 3)[..., ::2] for t in inputs]
    else:
        inputs = [t.to(dtype, memory_format=torch.channels_last) for t in inputs]
    check(head, *inputs, layout)


def test_batching_and_masked_padding_change_nothing(device, make_head):
    head = make_head(shortlist=3, device=device)
    features, logits, layout = scene(head, "voxels")
    together = run(head, features, logits, layout)
    own = (layout.scans == 1) & layout.mask
    apart = run(
        head, features[own], logits[own], Layout.of(features[own], coords=layout.coords[own])
    )
    assert_close(list(apart), [field[own] for field in together], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("shape", [(0,), (2, 0), (1,)])
def test_no_points_or_one(device, make_head, shape):
    head = make_head(device=device)
    out = run(head, *scene(head, shape, masked=False))
    assert out.labels.shape == out.drift.shape == shape
    assert out.probs.shape == (shape[0], 6, *shape[1:])


def test_a_scan_with_every_point_masked(device, make_head):
    head = make_head(shortlist=3, device=device)
    features, logits, layout = scene(head, "voxels")
    check(head, features, logits, layout._replace(mask=layout.scans == 1))
    check(head, features, logits, layout._replace(mask=layout.scans < 0))


def test_every_change_to_the_head_is_noticed(device, make_head):
    head, other = make_head(device=device), make_head(device=device)
    inputs = scene(head, "list")
    changes = [
        lambda: head.readout.classwise[:, f.BIAS].normal_(),
        lambda: head.mixture.loc.data.add_(0.3),
        lambda: setattr(head, "readout", copy.deepcopy(other.readout)),
        lambda: head.load_state_dict(other.state_dict()),
    ]
    before = check(head, *inputs)
    for change in changes:
        change()
        after = check(head, *inputs)
        assert not torch.allclose(after.probs, before.probs)
        before = after


def test_the_shortlist_moves_no_more_than_the_mass_outside_it(make_head):
    head = make_head(classes=12)
    features, logits, layout = scene(head, "list", masked=False)
    mixture, weights, _ = fitted(head)
    weights.classwise[:, f.DENSITY] = 0.5
    whole, short = (
        kernels.terms_of(Pass(features, logits, layout), mixture, weights, size) for size in (0, 4)
    )
    a, b = (steps.evidence(terms, weights, torch.ones(())) for terms in (whole, short))
    listed = whole.model.topk(4).indices
    gaps = (b - a).gather(1, listed)
    assert_close(gaps, gaps[:, :1].expand_as(gaps))  # The odds within it stay.
    outside = 1 - torch.minimum(*(log_q.exp().gather(1, listed).sum(1) for log_q in (a, b)))
    moved = (b.exp() - a.exp()).abs().sum(1) / 2
    assert moved.max() > 0.01 and (moved <= outside + 1e-6).all()
    assert (short.surprise >= whole.surprise).all()


def test_gradients_take_the_definition(make_head):
    head = make_head()
    features, logits, layout = scene(head, "image")
    out = run(head, features, logits.requires_grad_(), layout)
    assert torch.autograd.grad(out.entropy.sum(), logits)[0].any()


@pytest.mark.parametrize("kind", [kind for kind in SHAPES if kind not in ("list", "tokens")])
def test_the_surroundings_of_some_points(device, make_head, kind):
    head = make_head(device=device)
    features, logits, layout = scene(head, kind)
    index, cells = layout.mask.nonzero()[1::3, 0], steps.cells_of(fitted(head)[1])
    terms = kernels.terms_of(Pass(features.double(), logits.double(), layout), *fitted(head))
    got = kernels.means_at(logits, head.readout.valid, index, layout, cells).double()
    assert_close(got[..., :-1], torch.stack(terms.around, 1)[index], rtol=1e-5, atol=1e-5)
    assert_close(got[:, 1, -1:], terms.energy[index], rtol=1e-5, atol=1e-5)


def test_wrong_shapes_are_refused(make_head):
    head = make_head()
    features, logits, layout = scene(head, "voxels")
    with pytest.raises(ValueError, match=r"\(200, 6\).*received \(199, 6\)"):
        run(head, features, logits[1:], layout)
    with pytest.raises(ValueError, match=r"coords of shape \(200, 3\)"):
        run(head, features, logits, layout._replace(coords=layout.coords[1:]))
    with pytest.raises(IndexError, match="scans from 0 to 2, received 1 to 3"):
        run(head, features, logits, layout._replace(scans=layout.scans + 1))
    with pytest.raises(ValueError, match="readout for 6 classes"):
        kernels.predict(
            Pass(features, logits, layout), fitted(head)[0], *fitted(make_head(classes=7))[1:]
        )
