"""The whole head on a card. Without one, the meta device shows that no step reads a value."""

import copy
from contextlib import contextmanager

import pytest
import torch
from torch.testing import assert_close

from gmm_nig import GMMNIGHead

cuda = pytest.mark.cuda


def scans(width=16, points=2000, device="cuda"):
    centers = torch.randn(5, width, generator=torch.Generator().manual_seed(1))
    labels = torch.randint(5, (points,))
    return (centers[labels] + torch.randn(points, width)).to(device), labels.to(device)


def step(head, features, labels):
    features = features.detach().requires_grad_()
    loss = head.loss(features, labels)
    loss.backward()
    return loss.detach(), features.grad


@contextmanager
def no_waiting():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("width", [16, 80])
def test_a_training_step_needs_no_value_on_the_host(width):
    features, labels = scans(width, device="meta")
    loss, gradient = step(GMMNIGHead(width, 5).to("meta"), features, labels)
    assert loss.shape == () and gradient.shape == features.shape


@cuda
def test_triton_is_the_default():
    pytest.importorskip("triton")
    from gmm_nig.kernels import backends, gpu

    assert backends.of(torch.empty(1, device="cuda")) is gpu


@cuda
@pytest.mark.parametrize("width", [16, 80])
def test_predicts_and_trains_as_on_the_cpu(width):
    head = GMMNIGHead(width, 5).fit(*scans(width, device="cpu"))
    twin = copy.deepcopy(head).cuda()
    close = {"rtol": 1e-3, "atol": 1e-4, "check_device": False}
    for _ in range(3):
        features, labels = scans(width)
        assert_close(twin.predict(features)[1:], head.predict(features.cpu())[1:], **close)
        got, want = step(twin, features, labels), step(head, features.cpu(), labels.cpu())
        assert_close(got[0], want[0], **close)
        assert (got[1].cpu() - want[1]).norm() < 1e-2 * want[1].norm()


@cuda
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_fits_and_trains_under_autocast(dtype):
    features, labels = scans()
    with torch.autocast("cuda", dtype):
        head = GMMNIGHead(16, 5).cuda().fit(features.to(dtype), labels)
        assert step(head, features.to(dtype), labels)[1].isfinite().all()
        assert (head.predict(features.to(dtype)).labels == labels).float().mean() > 0.9


@cuda
def test_no_step_waits_and_a_bad_label_is_reported_later():
    features, labels = scans()
    head = GMMNIGHead(16, 5).cuda().fit(features, labels)
    step(head, features, labels)
    head.predict(features)
    labels[0] = 77
    with no_waiting():
        head(features)
        head.update(features, labels)
        step(head, features, labels)
        head.predict(features)
    with pytest.raises(ValueError, match="77"):
        head.eval()


@cuda
def test_inference_replays_from_a_cuda_graph():
    features, labels = scans()
    head = GMMNIGHead(16, 5).cuda().fit(features, labels).eval()
    head.predict(features)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = head.predict(features)
    features.copy_(scans()[0])
    graph.replay()
    assert_close(captured, head.predict(features), rtol=0, atol=0)


@cuda
def test_more_than_two_billion_features():
    points = 2**25 + 1000
    if torch.cuda.mem_get_info()[0] < 8e9:
        pytest.skip("needs 8 GB on the card")
    features, labels = scans(64)
    head = GMMNIGHead(64, 5).cuda().fit(features, labels).eval()
    many = torch.zeros(points, 64, dtype=torch.float16, device="cuda")
    many[-2000:] = features
    assert_close(head.predict(many).probs[-2000:], head.predict(features.half()).probs)
