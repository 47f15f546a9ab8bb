"""The whole head on a card. Without one, the meta device shows that no step reads a value."""

import copy
import weakref
from contextlib import contextmanager

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from gmm_nig import GMMNIGHead
from gmm_nig.support.trees import tensors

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


class Peak(TorchDispatchMode):
    """The most bytes that the operators' new results hold at once."""

    def __init__(self, *given):
        super().__init__()
        self.live, self.most = {id(t.untyped_storage()): 0 for t in given}, 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        for storage in (t.untyped_storage() for t in tensors(result)):
            if id(storage) not in self.live:
                self.live[id(storage)] = storage.nbytes()
                weakref.finalize(storage, self.live.pop, id(storage))
        self.most = max(self.most, sum(self.live.values()))
        return result


@pytest.mark.parametrize(("shape", "classes"), [((8, 512, 512), 150), ((500_000,), 200)])
def test_an_update_off_the_cpu_takes_less_memory_than_the_logits(shape, classes):
    head = GMMNIGHead(64, classes, hosted=True).to("meta")
    x, logits, coords = (
        torch.empty(shape[0], n, *shape[1:], device="meta") for n in (64, classes, 3)
    )
    labels, where = x[:, 0].long(), {"coords": coords} if len(shape) == 1 else {}
    with Peak(x, logits, coords, labels, *head.buffers()) as peak:
        head.update(x, labels, host_logits=logits, **where)
    assert 0 < peak.most < logits.nbytes


@cuda
def test_triton_is_the_default():
    pytest.importorskip("triton")
    from gmm_nig.kernels import backends, gpu

    features, labels = scans()
    step(GMMNIGHead(16, 5).cuda().fit(features, labels), features, labels)
    assert backends.chosen[features.device] is gpu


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
@pytest.mark.parametrize("placed", [False, True])
@pytest.mark.parametrize("classes", [20, 100])
def test_whole_scans_replay_from_a_cuda_graph_as_on_the_cpu(make_head, placed, classes):
    """Many programs contend for the same voxels here, which the interpreter cannot show."""
    head = make_head(64, classes, 3, shortlist=4)
    twin = copy.deepcopy(head).cuda()

    def predict(head, x):
        where = {"coords": 4 * x[:, :3] if placed else None, "mask": x[:, 3] > -1}
        return head.predict(x[:, :64], 3 * x[:, 64:], **where)

    first, second = torch.randn(2, 2, 64 + classes, 64, 1024)
    given, graph = first.cuda(), torch.cuda.CUDAGraph()
    predict(twin, given)
    with torch.cuda.graph(graph):
        captured = predict(twin, given)
    given.copy_(second)
    graph.replay()
    want = predict(head, second)
    assert (captured.labels.cpu() == want.labels).float().mean() > 0.9999
    assert_close(captured[1], want.probs, rtol=1e-3, atol=1e-4, check_device=False)
    assert_close(captured[3:], want[3:], rtol=1e-3, atol=1e-3, check_device=False)


@cuda
def test_deterministic_algorithms_repeat_to_the_bit(make_head, monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    head, x = make_head(device="cuda"), torch.randn(100_000, 8, device="cuda")
    torch.use_deterministic_algorithms(True)
    try:
        assert_close(*(head.predict(x, x[:, :6], coords=x[:, :3]) for _ in "ab"), rtol=0, atol=0)
    finally:
        torch.use_deterministic_algorithms(False)


@cuda
def test_more_than_two_billion_features():
    points = 2**25 + 1000
    if torch.cuda.mem_get_info()[0] < 12e9:
        pytest.skip("needs 12 GB on the card")
    features, labels = scans(64)
    real = torch.arange(points, device="cuda") >= points - 2000
    head = GMMNIGHead(64, 5).cuda().fit(features, labels, mask=real[-2000:]).eval()
    many = torch.zeros(points, 64, dtype=torch.float16, device="cuda")
    many[-2000:] = features
    got, want = head.predict(many, mask=real), head.predict(features.half(), mask=real[-2000:])
    assert_close(got.probs[-2000:], want.probs, rtol=1e-4, atol=1e-5)
