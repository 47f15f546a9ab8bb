"""The fused readout on every backend, against its definition in float64."""

import copy

import pytest
import torch
from torch.testing import assert_close

from gmm_nig.readout.terms import surroundings_at
from gmm_nig.support.layout import Layout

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


def run(head, features, logits, layout):
    return head.readout(head.mixture, features, logits, layout)


def check(head, features, logits, layout):
    got = run(head, features, logits, layout)
    exact = None if logits is None else logits.double()
    want = head.readout.unfused(head.mixture, features.double(), exact, layout)
    assert torch.equal(got.labels, want.labels)
    for name in got._fields[1:]:
        ours, theirs = getattr(got, name), getattr(want, name).float()
        assert_close(ours, theirs, rtol=2e-4, atol=2e-5, msg=lambda text, n=name: f"{n}: {text}")
    return got


@pytest.mark.parametrize("kind", SHAPES)
@pytest.mark.parametrize(("shortlist", "unknown"), [(None, ()), (3, (2,))])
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
    shift = head.readout.read(head.mixture, features, logits, layout).signs.shift
    head.readout.trust.validated.copy_(validated * shift[0])
    check(head, features, logits, layout)
    check(head, features, None, layout)


@pytest.mark.parametrize("kind", ["list", "voxels", "image"])
@pytest.mark.parametrize("kept", [None, "density", "first scale", "correction", "novelty"])
def test_terms_of_no_weight(device, make_head, kind, kept):
    head = make_head(shortlist=3, device=device)
    evidence, novelty = head.readout.evidence, head.readout.novelty
    parts = {
        "density": evidence.density_weight,
        "first scale": evidence.context_weight[0],
        "correction": evidence.correction,
        "novelty": novelty.weights[1:],
    }
    others = evidence.context_weight[1:], evidence.base[1:], head.readout.trust.strengths
    for part in *others, *(part for name, part in parts.items() if name != kept):
        part.zero_()
    head.readout.trust.validated.fill_(100)
    check(head, *scene(head, kind))


@pytest.mark.parametrize("kind", ["list", "voxels", "image"])
@pytest.mark.parametrize("shortlist", [None, 3])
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
    alone = run(
        head, features[own], logits[own], Layout.of(features[own], coords=layout.coords[own])
    )
    assert_close(list(alone), [field[own] for field in together], rtol=1e-4, atol=1e-5)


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
        lambda: head.readout.evidence.bias.normal_(),
        lambda: head.mixture.loc.data.add_(0.3),
        lambda: setattr(head.readout, "trust", copy.deepcopy(other.readout.trust)),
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
    head.readout.trust.validated.fill_(100)
    head.readout.evidence.density_weight.fill_(0.5)
    whole = head.readout.read(head.mixture, features, logits, layout)
    head.readout.shortlist = 4
    short = head.readout.read(head.mixture, features, logits, layout)
    listed = whole.terms.model.topk(4).indices
    gaps = (short.log_q - whole.log_q).gather(1, listed)
    assert_close(gaps, gaps[:, :1].expand_as(gaps))  # The odds within it stay.
    outside = 1 - torch.minimum(*(r.log_q.exp().gather(1, listed).sum(1) for r in (short, whole)))
    moved = (short.log_q.exp() - whole.log_q.exp()).abs().sum(1) / 2
    assert moved.max() > 0.01 and (moved <= outside + 1e-6).all()
    assert (short.terms.surprise >= whole.terms.surprise).all()


def test_gradients_take_the_definition(make_head):
    head = make_head()
    features, logits, layout = scene(head, "image")
    out = run(head, features, logits.requires_grad_(), layout)
    assert torch.autograd.grad(out.entropy.sum(), logits)[0].any()


@pytest.mark.parametrize("kind", [kind for kind in SHAPES if kind not in ("list", "tokens")])
def test_the_surroundings_of_some_points(device, make_head, kind):
    head = make_head(device=device)
    _, logits, layout = scene(head, kind)
    logits.movedim(1, -1)[0].flatten()[:1].fill_(torch.nan)
    index = layout.mask.nonzero()[1::3, 0]
    got, want = (
        surroundings_at(values, head.readout.valid, layout.mask, layout, index)
        for values in (logits, logits.double())
    )
    assert_close(got, want, rtol=1e-5, atol=1e-5)


def test_wrong_shapes_are_refused(make_head):
    head = make_head()
    features, logits, layout = scene(head, "voxels")
    with pytest.raises(ValueError, match=r"\(200, 6\).*received \(199, 6\)"):
        run(head, features, logits[1:], layout)
    with pytest.raises(ValueError, match=r"coords of shape \(200, 3\)"):
        run(head, features, logits, layout._replace(coords=layout.coords[1:]))
    with pytest.raises(ValueError, match="scans from 0 to 2, received 1 to 3"):
        run(head, features, logits, layout._replace(scans=layout.scans + 1))
    with pytest.raises(ValueError, match="readout for 6 classes"):
        make_head(classes=7).readout(head.mixture, features, logits, layout)
