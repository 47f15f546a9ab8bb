"""A wrapped model stays the user's own."""

import copy
import gc
import io
import pickle

import pytest
import torch
from torch import nn
from toys import EXACT, blobs, mlp, train

import gmm_nig

pytestmark = pytest.mark.filterwarnings("ignore:.*(torch.jit|quantiz)")


@pytest.fixture
def uq():
    uq = gmm_nig.wrap(
        train(mlp(), [blobs() for _ in range(15)]).eval(), mask=lambda x: x[:, 0] > -9
    )
    uq.fit([blobs()], progress=False)
    return uq


def test_a_saved_model_holds_nothing_of_ours(uq):
    x = blobs()[0]
    expected = uq.model(x)
    torch.save(uq.model, file := io.BytesIO())
    assert b"gmm_nig" not in file.getvalue()
    for other in pickle.loads(pickle.dumps(uq.model)), copy.deepcopy(uq.model):
        assert torch.equal(other(x), expected)
        assert not any(m._forward_hooks or m._forward_pre_hooks for m in other.modules())


def test_the_users_own_hooks_stay_in_a_copy(uq):
    uq.model.register_forward_hook(lambda *given: 0 * given[2])
    assert not copy.deepcopy(uq.model)(blobs()[0]).any()


def test_quantising_a_copy_works_and_scripting_names_the_remedy(uq):
    x = blobs()[0]
    assert torch.ao.quantization.quantize_dynamic(uq.model)(x).shape == (600, 3)
    with pytest.raises(AttributeError, match=r"uq\.remove\(\)"):
        torch.jit.script(uq.model)
    uq.remove()
    assert torch.equal(torch.jit.script(uq.model)(x), uq.model(x))


def test_a_scripted_part_is_no_obstacle(uq):
    first, activation, last = copy.deepcopy(uq.model)
    model, x = nn.Sequential(torch.jit.script(nn.Sequential(first, activation)), last), blobs()[0]
    other = gmm_nig.wrap(model)
    other.fit([blobs()], progress=False)
    assert torch.equal(other.predict(x).labels, uq.predict(x).labels)


def test_a_handle_that_is_dropped_stops_working():
    model = mlp()
    for _ in range(20):
        uq = gmm_nig.wrap(model)
    assert len(model._forward_hooks) == 1
    del uq
    gc.collect()
    assert not model._forward_hooks


def test_a_copy_of_a_handle_watches_its_own_model(uq):
    other, x = copy.deepcopy(uq), blobs()[0]
    expected = uq.predict(x)
    torch.testing.assert_close(other.predict(x), expected, **EXACT)
    other.predict(x[:5])
    torch.testing.assert_close(uq.last(), expected, **EXACT)
