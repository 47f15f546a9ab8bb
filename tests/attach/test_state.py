import copy
import io
import pickle

import pytest
import torch
from safetensors.torch import load, save
from toys import EXACT, UNTRAINED, C, D, K, assert_same_state, blobs, fitted_head, mlp, state

import gmm_nig
from gmm_nig import GMMNIGHead


def through_a_file(module):
    file = io.BytesIO()
    torch.save(module.state_dict(), file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True, map_location="cpu")


@pytest.mark.parametrize("stored", [through_a_file, lambda m: load(save(m.state_dict()))])
@pytest.mark.parametrize("width", [D, 100])
def test_a_loaded_head_gives_the_same_outputs_and_next_update(stored, width):
    head = GMMNIGHead(width, C, K).fit(*blobs(features=width)).calibrate(*blobs(features=width))
    fresh, (x, labels) = GMMNIGHead(width, C, K).eval(), blobs(features=width)
    fresh.load_state_dict(stored(head))
    torch.testing.assert_close(fresh.predict(x), head.predict(x), **EXACT)
    head.update(x, labels), fresh.update(x, labels)
    assert_same_state(fresh, head)


def test_the_default_state_is_under_four_megabytes():
    assert len(save(GMMNIGHead(64, 20).state_dict())) < 4e6


@UNTRAINED
def test_a_wrapping_handle_saves_its_own_state():
    model, (x, _) = mlp(), blobs()
    uq, fresh = gmm_nig.wrap(model), gmm_nig.wrap(copy.deepcopy(model))
    uq.fit([blobs() for _ in range(5)], progress=False)
    fresh.load_state_dict(through_a_file(uq))
    torch.testing.assert_close(fresh.predict(x), uq.predict(x), **EXACT)
    with pytest.raises(ValueError, match=r"uq\.state_dict"):
        fresh.load_state_dict(model.state_dict())


@pytest.mark.parametrize("flaw", ["newer", "other size", "partial"])
def test_a_state_that_cannot_load_whole_is_refused_and_changes_nothing(flaw):
    head, other = fitted_head(), GMMNIGHead(D, C, K + (flaw == "other size")).fit(*blobs())
    before, saved = state(head), state(other)
    if flaw == "newer":
        saved["format_version"] += 1
    if flaw == "partial":
        del saved["mixture.scatter"]
    with pytest.raises((ValueError, RuntimeError), match=r"format 3|mixture\."):
        head.load_state_dict(saved, strict=False)
    assert_same_state(head, before)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_in_the_middle_of_training_is_independent(clone):
    model, (x, labels) = mlp(), blobs()
    uq = gmm_nig.replace_classifier(model)
    model(x)
    loss = uq.loss(labels)
    copied, before = clone(model), state(model)
    loss.backward()
    own = gmm_nig.replace_classifier(copied)
    copied(x), own.update(labels)
    assert own.head is not uq.head
    assert_same_state(model, before)
    model(x), uq.update(labels)
    assert_same_state(copied, model)
    copied.load_state_dict(mlp().state_dict())
    assert uq.head.fitted and not own.head.fitted


def test_an_averaged_copy_made_before_training_predicts():
    model, (x, labels) = mlp(), blobs()
    uq = gmm_nig.replace_classifier(model)
    ema = torch.optim.swa_utils.AveragedModel(model, use_buffers=True)
    for _ in range(10):  # the average lags behind the online weights' first steps
        model(x), uq.update(labels)
        ema.update_parameters(model)
    assert (gmm_nig.wrap(ema).predict(x).labels == uq.predict(x).labels).float().mean() > 0.9
    gmm_nig.replace_classifier(fresh := mlp())
    fresh.load_state_dict(ema.module.state_dict())
