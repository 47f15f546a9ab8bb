"""Whatever a model does after its last layer is followed or refused."""

from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from second_device import REMOTE, SecondDevice
from torch import nn
from toys import UNTRAINED, C, D, blobs, images

import gmm_nig

SIZE = 14, 22
pytestmark = UNTRAINED


class After(nn.Module):
    """`work(logits, features)` comes after the classifier, and `pad` before it."""

    def __init__(self, work, pad=(0, 0, 0, 0), width=16):
        super().__init__()
        self.body, self.classifier = nn.Conv2d(D, width, 1), nn.Conv2d(width, C, 1)
        self.work, self.pad = work, pad

    def forward(self, x):
        features = self.body(F.pad(x, self.pad))
        return self.work(self.classifier(features), features)


@dataclass(slots=True, frozen=True)
class Output:
    features: torch.Tensor
    logits: torch.Tensor


def scan():
    """Classes lie in bands, so that a mirrored image is much like the image, as on a road."""
    x, labels = images(2, SIZE)
    return x + torch.linspace(-4, 4, SIZE[0]).view(-1, 1), labels


def fitted(model):
    uq = gmm_nig.wrap(model.eval(), "classifier")
    uq.fit([scan()[0] for _ in range(2)], progress=False)
    return uq


def up(y, mode="bilinear", **options):
    return F.interpolate(y, scale_factor=2, mode=mode, **options)


def first_class_masked(y, value):
    return y.index_fill(1, torch.tensor([0]), value)


HARMLESS = {
    "softmax": lambda y, _: y.softmax(1),
    "log-softmax": lambda y, _: y.log_softmax(1),
    "sigmoid in place": lambda y, _: y.sigmoid_(),
    "bilinear": lambda y, _: up(y),
    "aligned, then softmax": lambda y, _: up(y, align_corners=True).softmax(1),
    "softmax, then bicubic": lambda y, _: up(y.softmax(1), "bicubic"),
    "nearest": lambda y, _: up(y, "nearest"),
    "classes last": lambda y, _: y.permute(0, 2, 3, 1).contiguous(),
    "flattened": lambda y, _: y.movedim(1, -1).reshape(-1, C),
    "pixels to points": lambda y, _: y.movedim(1, -1).reshape(-1, C)[torch.arange(900) % 500],
    "dict": lambda y, x: {"features": x, "out": [up(y)]},
    "dataclass": lambda y, x: Output(x, y),
    "labels": lambda y, _: up(y).argmax(1),
    "labels and confidence": lambda y, _: y.softmax(1).max(1, keepdim=True),
    "a loss": lambda y, _: y.square().mean(),
    "features overwritten": lambda y, x: (x.zero_(), y)[1],
}
EDITED = {
    "temperature": lambda y, _: y / 3,
    "temperature in place": lambda y, _: y.div_(3),
    "temperature, then softmax": lambda y, _: (y / 3).softmax(1),
    "class biases": lambda y, _: y + torch.tensor([2.0, 0, -1]).view(-1, 1, 1),
    "classes reordered": lambda y, _: y.roll(1, 1),
    "a class at -inf": lambda y, _: first_class_masked(y, -torch.inf),
    "a class masked, then softmax": lambda y, _: first_class_masked(y, -1e9).softmax(1),
    "empty pixels blanked": lambda y, x: y * (x[:, :1] > 0),
    "a leaky ReLU": lambda y, _: F.leaky_relu(y, 0.1),
    "a residual connection": lambda y, x: y + x,
}
REFUSED = {
    "flip": lambda y, _: y.flip(-1),
    "flip in place": lambda y, _: y.copy_(y.flip(-1)),
    "flip and temperature": lambda y, _: y.flip(-1) / 2,
    "flip in a dataclass": lambda y, x: Output(x, y.flip(-1)),
    "roll": lambda y, _: y.roll(1, -1),
    "transposition": lambda y, _: y.mT,
    "batch reordered": lambda y, _: y.flip(0),
    "smoothing": lambda y, _: F.avg_pool2d(y, 3, 1, 1),
    "resize, then crop": lambda y, _: up(y)[..., :-3, :-5],
    "crop, then resize": lambda y, _: up(y[..., 2:, 2:]),
    "a class dropped": lambda y, _: y[:, 1:],
    "a class dropped, in a dict": lambda y, x: {"logits": up(y[:, 1:]), "features": x},
    "a class added": lambda y, _: F.pad(y, (0, 0, 0, 0, 1, 0)),
    "labels shifted": lambda y, _: y.argmax(1) + 1,
    "labels flipped": lambda y, _: (y.argmax(1).flip(-1), y.mean()),
}


@pytest.fixture(scope="module")
def reference():
    torch.manual_seed(0)
    return fitted(After(lambda y, _: y))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", HARMLESS)
def test_work_that_keeps_the_logits_changes_nothing(reference, name, mode):
    model, x = After(HARMLESS[name]), scan()[0]
    model.load_state_dict(reference.model.state_dict())
    uq, expected = gmm_nig.wrap(model), reference.predict(x)
    uq.load_state_dict(reference.state_dict())
    with mode():
        for _ in range(2):
            torch.testing.assert_close(uq.predict(x).flat(), expected.flat())


@pytest.mark.parametrize("name", EDITED)
def test_edited_logits_are_taken_from_the_output(name):
    model, x = After(EDITED[name], width=C), scan()[0]
    uq, output = fitted(model), model(x).detach()
    assert torch.equal(uq.last().labels, output.argmax(1))
    expected = output if "softmax" in name else output.softmax(1)
    torch.testing.assert_close(uq._observe(x).logits.softmax(1), expected)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", REFUSED)
def test_other_work_is_refused(name, mode):
    with mode(), pytest.raises(ValueError, match="features=lambda out: out"):
        fitted(After(REFUSED[name]))


def test_the_remedy_follows_a_refused_model():
    model, (x, labels) = After(REFUSED["flip"]), images(8, apart=3)
    uq = gmm_nig.wrap(model, features=lambda out: out, in_features=C, num_classes=C)
    uq.fit([(x, labels.flip(-1))], progress=False)
    assert (uq.predict(x).labels == labels.flip(-1)).float().mean() > 0.85


@pytest.mark.parametrize("activation", [lambda y: y, lambda y: y.softmax(1)])
@pytest.mark.parametrize(("left", "top"), [(0, 0), (3, 2)])
def test_a_model_that_pads_and_crops_equals_one_that_does_not(left, top, activation):
    def crop(y, _):
        return activation(y[..., top : y.shape[2] - 5, left : y.shape[3] - 4])

    plain, padded = After(lambda y, _: y), After(crop, (left, 4, top, 5))
    padded.load_state_dict(plain.state_dict())
    batches, handles = [images() for _ in range(3)], [gmm_nig.wrap(m) for m in (plain, padded)]
    for uq in handles:
        uq.fit(batches, progress=False)
    for x in batches[0][0], images(1, (9, 11))[0]:
        torch.testing.assert_close(*(uq.predict(x).probs for uq in handles), atol=0.01, rtol=0)


def test_a_crop_is_followed_in_training_and_an_edit_is_refused():
    model, (x, labels) = After(lambda y, _: y[..., 2:, :], (0, 0, 2, 0)), images()
    uq = gmm_nig.replace_classifier(model)
    for _ in range(2):
        logits = model(x)
        uq.loss(labels).backward()
    assert uq.head.mixture.points.sum() == 2 * labels.numel()
    assert uq._observe(x).logits.equal(logits)
    uq = gmm_nig.replace_classifier(model := After(EDITED["classes reordered"]))
    model(x)
    with pytest.raises(ValueError, match="only wrap can follow"):
        uq.loss(labels)


def test_a_loaded_head_knows_the_relation_without_a_pass():
    model, x = After(EDITED["classes reordered"]), scan()[0]
    state, uq = fitted(model).state_dict(), gmm_nig.wrap(model)
    uq.load_state_dict(state)
    assert torch.equal(uq.tap.follower.state_dict()["model_relation"], state["model_relation"])
    model.forward(x)
    with pytest.raises(ValueError, match="no output"):
        uq.last()


def test_work_that_starts_at_another_size_is_noticed():
    uq = fitted(After(lambda y, _: y if y.shape[2] < y.shape[3] else y.flip(-1)))
    with pytest.raises(ValueError, match="features="):
        uq.predict(scan()[0].mT)


def test_a_blank_first_batch_settles_nothing():
    uq, x = gmm_nig.wrap(After(REFUSED["flip"])), scan()[0]
    with pytest.raises(ValueError, match="features="):
        uq.fit([0 * x, x], progress=False)


def test_points_that_are_put_in_another_order_are_refused():
    class Sorting(nn.Sequential):
        def forward(self, x):
            order = x[:, 0].argsort()
            return super().forward(x[order])[order.argsort()]

    with pytest.raises(ValueError, match="features="):
        gmm_nig.wrap(Sorting(nn.Linear(D, C))).fit([blobs()], progress=False)


class Switching(After):
    def forward(self, x, later=False):
        logits = self.classifier(features := self.body(x))
        return self.work(logits, features) if later else logits


def test_every_call_is_compared_with_its_output():
    uq, x = fitted(Switching(REFUSED["flip"])), scan()[0]
    with pytest.raises(ValueError, match="features="):
        uq.predict(x, later=True)
    uq.model.work = EDITED["a class at -inf"]
    out = uq.predict(x, later=True)
    assert out.labels.all() and out.probs[:, 0].max() < 0.01
    assert torch.equal(uq.predict(x).labels, uq.model(x).argmax(1))


def test_on_a_device_a_changed_call_is_invalid_and_the_next_one_raises():
    uq, x = fitted(Switching(REFUSED["flip"])), scan()[0]
    with SecondDevice():
        uq.model.to(REMOTE)
        uq.predict(x := x.to(REMOTE))
        assert not uq.predict(x, later=True).trust.any()
        with pytest.raises(RuntimeError, match="alike in every call"):
            uq.predict(x, later=True)


def test_a_first_scan_that_was_already_sorted_settles_nothing():
    class Sorting(nn.Sequential):
        def forward(self, x):
            order = x[:, 0].argsort()
            return super().forward(x[order])[order.argsort()]

    uq, x = gmm_nig.wrap(Sorting(nn.Linear(D, C))), blobs()[0]
    uq.fit([x[x[:, 0].argsort()]], progress=False)
    with pytest.raises(ValueError, match="features="):
        uq.predict(x)


def test_a_voxel_model_may_have_a_voxel_for_each_point():
    class Voxels(nn.Sequential):
        def forward(self, x, index):
            return super().forward(x)[index]

    uq, x = gmm_nig.wrap(Voxels(nn.Linear(D, C))), blobs()[0]
    uq.fit([x], step=lambda model, x: (model(x, torch.arange(900) % 600), None)[1], progress=False)
    index = torch.randperm(600)
    assert torch.equal(uq.predict(x, index).take(index).labels, uq.model(x, index).argmax(1))


@pytest.mark.parametrize("attach", [gmm_nig.wrap, gmm_nig.replace_classifier])
def test_an_embedding_is_not_taken_for_a_classifier(attach):
    class Prompted(nn.Module):
        def __init__(self):
            super().__init__()
            self.proj_head, self.embeddings = nn.Linear(D, 12), torch.randn(C, 12)

        def forward(self, x):
            return F.normalize(self.proj_head(x)) @ self.embeddings.T

    with pytest.raises(ValueError, match="an embedding and not classes"):
        attach(Prompted().eval()).fit([blobs()], progress=False)


def test_the_remedy_for_a_padded_model_that_returns_a_list_runs():
    model = After(lambda y, _: list(up(y)[..., :-3, :-5]))
    with pytest.raises(ValueError, match=r"features=torch\.stack for a list"):
        fitted(model)
    uq = gmm_nig.wrap(model, features=torch.stack, in_features=C, num_classes=C)
    uq.fit([(x := scan()[0], torch.stack(model(x)).argmax(1))], progress=False)
    assert uq.predict(x).labels.shape == (2, 25, 39)


def test_a_classifier_of_queries_is_told_so():
    model = nn.Sequential(nn.Flatten(2), nn.Linear(SIZE[0] * SIZE[1], C))
    with pytest.raises(ValueError, match="as in Mask2Former"):
        gmm_nig.wrap(model).fit([scan()], progress=False)


def test_logits_that_the_caller_overwrites_are_not_used():
    model, x = After(lambda y, _: y), scan()[0]
    uq = fitted(model)
    model(x).detach().exp_()
    with pytest.raises(ValueError, match="overwritten"):
        uq.last()


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(("scale", "offset"), [(1, 0), (30, 0), (1, 20)])
def test_rounding_is_no_reason_to_refuse(dtype, autocast, scale, offset):
    for name in HARMLESS.keys() - {"sigmoid in place"}:
        model = After(HARMLESS[name]).eval()
        model.classifier.weight.data *= scale
        model.classifier.bias.data += offset
        uq, x = gmm_nig.wrap(model), scan()[0]
        with torch.autocast("cpu", dtype, enabled=autocast):
            model(x) if autocast else model.to(dtype)(x.to(dtype))
            uq.tap.latest()
        assert not uq.tap.follower.relation.needs_output(), name


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_segformer_is_not_refused(dtype):
    from transformers import SegformerConfig, SegformerForSemanticSegmentation

    sizes = {"hidden_sizes": [8, 16, 20, 32], "depths": [1] * 4, "decoder_hidden_size": 24}
    model = SegformerForSemanticSegmentation(SegformerConfig(num_labels=5, **sizes)).to(dtype)
    uq, x = gmm_nig.wrap(model), torch.randn(2, 3, 64, 64).to(dtype)
    uq.fit([x], progress=False)
    output = model.eval()(x, labels=torch.randint(5, (2, 64, 64)), output_hidden_states=True)
    assert torch.equal(uq.last().labels, output.logits.argmax(1))


@pytest.mark.parametrize("name", ["softmax", "dict"])
def test_a_compiled_model_trains_in_one_graph(name):
    torch.compiler.reset()
    uq = gmm_nig.replace_classifier(model := After(HARMLESS[name]))
    compiled, (x, labels) = torch.compile(model, backend="eager", fullgraph=True), images()
    for _ in range(3):
        compiled(x)
        uq.loss(labels).backward()
    assert uq.head.mixture.points.sum() == 3 * labels.numel()
