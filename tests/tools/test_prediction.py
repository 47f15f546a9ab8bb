import math

import pytest
import torch
from torch.testing import assert_close
from toys import C, D, blobs, fitted_head, images

import gmm_nig
from gmm_nig import GMMNIGHead, Prediction, entropy
from gmm_nig.prediction import ClassesLast


def prediction(*shape):
    probs = (2 * torch.randn(shape)).softmax(1)
    confidence, labels = probs.max(1)
    return Prediction(labels, probs, confidence, entropy(probs), *torch.rand(3, *labels.shape))


def tokens(out):
    return ClassesLast._make(out._replace(probs=out.probs.movedim(1, -1)))


@pytest.mark.parametrize("form", [lambda out: out, tokens, lambda out: Prediction(*out[:5])])
def test_to_moves_every_field_and_keeps_the_labels_whole(form):
    out = form(prediction(2, 300, 5))
    half = out.to(torch.bfloat16)
    assert type(half) is type(out) and half.labels.dtype == torch.int64
    assert torch.equal(half.labels, out.labels)
    assert {field.dtype for field in half[1:] if field is not None} == {torch.bfloat16}
    assert all(field is None or field.is_meta for field in out.to("meta"))
    assert_close(out.cpu(), out)


@pytest.mark.parametrize("form", [lambda out: out, tokens])
def test_a_mask_and_flat_list_points_row_by_row(form):
    grid, mask = prediction(2, 3, 4, 5), torch.rand(2, 4, 5) < 0.4
    some, every = form(grid).take(mask), form(grid).flat()
    assert torch.equal(some.probs, grid.probs.movedim(1, -1)[mask])
    for name in set(grid._fields) - {"probs"}:
        assert torch.equal(getattr(some, name), getattr(grid, name)[mask]), name
    assert_close(every.take(mask.flatten()), some)
    assert form(grid).take(mask & False).probs.shape == (0, 3)
    with pytest.raises(ValueError, match=r"mask of shape \(2, 4, 5\)"):
        grid.take(mask[0])


def test_a_point_with_no_pixel_is_invalid_and_leaves_the_source_alone():
    out = GMMNIGHead(D, C, ignore_index=0).fit(*blobs()).predict(blobs(9)[0])
    before = [field.clone() for field in out]
    points = out.take(torch.tensor([8, -1]))
    assert points.probs[1].tolist() == [0, 0.5, 0.5] and points.labels[1] == 1
    assert (points.novelty[1], points.trust[1]) == (math.inf, 0)
    assert_close(list(out), before)


@pytest.mark.parametrize("form", [lambda out: out, tokens])
def test_resize_keeps_a_label_that_the_fade_overtook(form):
    out = prediction(2, 3, 4, 5)
    out.labels[0, 1, 1] = label = out.probs[0, :, 1, 1].argmin()
    out.confidence[0, 1, 1] = out.probs[0, label, 1, 1]
    large = form(out).resize((12, 15))
    assert type(large) is type(form(out)) and large.labels[0, 4, 4] == label
    centres = torch.zeros(2, 12, 15, dtype=torch.bool)
    centres[:, 1::3, 1::3] = True
    assert_close(large.take(centres), out.flat())


@pytest.mark.parametrize("form", [lambda out: out, tokens])
def test_objects_follow_their_definition_in_the_order_of_their_ids(form):
    out = prediction(2, 4, 20, 10)
    ids = torch.randint(-2, 5, (2, 20, 10)) * 10**12
    ids[1] += 1
    found = form(out).objects(ids)
    assert len(found.labels) == 10
    for row, name in enumerate(ids[ids >= 0].unique()):
        own = out.take(ids == name).to(torch.float64)
        weights = (own.trust**2 + 1e-6) / (own.trust**2 + 1e-6).sum()
        power = 1 + weights @ own.trust * ((len(own.labels) / 32) ** 0.1 - 1)
        probs = (power * weights @ own.probs.clamp_min(1e-5).log()).softmax(0)
        label = own.labels.bincount(weights).argmax()
        assert found.labels[row] == label
        expected = [
            probs,
            probs[label],
            entropy(probs, 0),
            *(weights @ field for field in own[4:]),
        ]
        assert_close([field[row].double() for field in found[1:]], expected, atol=1e-5, rtol=0)


def test_a_faded_object_keeps_its_label_and_its_size_earns_no_confidence():
    probs, zeros = torch.tensor([0.7, 0.2, 0.1]).expand(50_000, 3), torch.zeros(50_000)
    out = Prediction(zeros.long() + 2, probs, probs[:, 2], entropy(probs), zeros, zeros, zeros)
    found = out.objects(zeros.long())
    assert found.labels == 2
    assert_close(found.probs, probs[:1], atol=50_000 * 2**-24, rtol=0)  # a float32 sum


def test_invalid_points_and_an_ignored_class_have_no_say_in_an_object():
    head, x = GMMNIGHead(D, C, ignore_index=0).fit(*blobs()), blobs(30)[0]
    x[10:] = torch.nan
    out, ids = head.predict(x), torch.arange(30) // 25
    found = out.objects(ids)
    assert_close(found.take(torch.tensor([0])), out.objects(ids.where(x[:, 0].isfinite(), -1)))
    assert found.probs[1].tolist() == [0, 0.5, 0.5] and found.probs[0, 0] == 0
    assert (found.novelty[1], found.trust[1]) == (math.inf, 0)


def test_objects_of_none_of_half_precision_and_of_five_fields():
    out, ids = prediction(4000, 3), torch.arange(4000) % 2
    assert out.objects(ids - 2).probs.shape == (0, 3)
    assert_close(out.to(torch.half).objects(ids), out.objects(ids).to(torch.half))
    plain = Prediction(*out[:5]).objects(ids.numpy())
    assert_close(plain[:5], out._replace(trust=torch.ones(4000)).objects(ids)[:5])


def test_bad_ids_are_refused():
    out, ids = prediction(2, 3, 4, 5), torch.zeros(2, 4, 5).long()
    for wrong, message in (ids[0], "shape"), (ids.float(), "integers"), (ids + 7, "id 7 in"):
        with pytest.raises(ValueError, match=message):
            out.objects(wrong)
    assert len(out.flat().objects(ids.flatten()).labels) == 1


def test_a_guarantee_for_points_is_not_applied_to_objects():
    head, (x, labels) = fitted_head(), images(200, (4, 8), seed=7)
    guard = gmm_nig.Abstention(head).fit([(x, labels)], groups="scan")
    with pytest.raises(ValueError, match="for objects"):
        guard.accept(head.predict(x[:1]).objects(labels[:1]).cpu())
