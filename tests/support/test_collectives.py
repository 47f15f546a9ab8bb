"""Where tensors go for each of torch's backend configurations. Real ranks are in tests/attach."""

import pytest
import torch
import torch.distributed as dist

from gmm_nig.support.collectives import Ranks


@pytest.mark.parametrize(
    ("backend", "head", "carrier"),
    [
        (None, "cuda:1", "cuda:1"),
        ("nccl", "cuda:1", "cuda:1"),
        ("nccl", "cpu", "cuda"),
        ("cpu:gloo,cuda:nccl", "cuda:1", "cuda:1"),
        ("cpu:gloo,cuda:nccl", "cpu", "cpu"),
        ("gloo", "mps", "cpu"),
    ],
)
def test_tensors_travel_on_a_device_that_the_backend_serves(backend, head, carrier, monkeypatch):
    # A plain init_process_group() has the backend "undefined", and takes the accelerator's.
    monkeypatch.setattr(torch._C, "_get_accelerator", lambda *_: torch.device("cuda"), False)
    # Older versions take every backend that they have.
    monkeypatch.setattr(dist.distributed_c10d, "is_backend_available", lambda _: True)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    config, sent = str(dist.BackendConfig(dist.Backend(backend or "undefined"))), []
    monkeypatch.setattr(dist, "get_backend_config", lambda: config)
    moves = []
    monkeypatch.setattr(torch.Tensor, "to", lambda self, to: moves.append(str(to)) or self)
    for name in "all_reduce", "broadcast":
        monkeypatch.setattr(dist, name, lambda *_: sent.append(moves[-1]))
    ranks = Ranks(0, 2, torch.device(head))
    ranks.total(torch.ones(3))
    ranks.adopt_first(torch.nn.Linear(2, 2, bias=False))
    assert sent == [carrier] * 2 and moves[1::2] == ["cpu"] * 2
