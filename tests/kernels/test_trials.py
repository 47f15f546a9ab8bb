"""A kernel that is wrong, or does not compile, gives way to plain torch with one warning."""

import pytest
import torch
from torch.testing import assert_close

from gmm_nig.kernels import backends, class_log_density, cpu, plain

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def afresh(monkeypatch):
    monkeypatch.setattr(backends, "chosen", {})
    monkeypatch.setattr(backends, "proven", set())


def wrong_voxels(monkeypatch):
    def shuffled(*given, right=cpu.readout.sum_around):
        table, slots = right(*given)
        return table, slots[:, ::-1].copy()

    monkeypatch.setattr(cpu.readout, "sum_around", shuffled)


def no_correction(monkeypatch):
    plan = cpu.readout._plan
    monkeypatch.setattr(cpu.readout, "_plan", lambda *a: plan(*a)._replace(corrected=False))


def one_scale_short(monkeypatch):
    plan = cpu.readout._plan
    monkeypatch.setattr(
        cpu.readout, "_plan", lambda *a: plan(*a)._replace(scales=(False, True, True))
    )


def no_compiler(monkeypatch):
    def refuse(*_):
        raise RuntimeError("Failed to find C compiler.")

    monkeypatch.setattr(cpu.readout, "run", refuse)


@pytest.mark.parametrize("spoil", [wrong_voxels, no_correction, one_scale_short, no_compiler])
def test_a_broken_readout_is_replaced(make_head, monkeypatch, spoil):
    head, x = make_head(), torch.randn(300, 8)
    head.readout.correction.zero_()  # The trial has weights of its own, which all count.
    want = head.predict(x.double(), x[:, :6].double(), coords=x[:, :3]).to(torch.float32)
    spoil(monkeypatch)
    with pytest.warns(UserWarning, match="plain torch.*(differ|C compiler)") as caught:
        for _ in range(2):
            assert_close(head.predict(x, x[:, :6], coords=x[:, :3]), want, rtol=2e-4, atol=2e-5)
    assert len(caught) == 1 and backends.chosen[CPU] is plain


@pytest.mark.parametrize("name", ["forward", "backward"])
def test_a_broken_density_is_replaced(make_mixture, formula, monkeypatch, name):
    right = getattr(cpu, name)

    def slightly_wrong(*given):
        right(*given)
        given[-1].mul_(1.05)

    monkeypatch.setattr(cpu, name, slightly_wrong)
    mixture, x = make_mixture(), torch.randn(50, 8, requires_grad=True)
    with pytest.warns(UserWarning, match="differ from torch"):
        density = class_log_density(x, mixture)
        (gradient,) = torch.autograd.grad(density.sum(), x)
    assert_close(density, formula(x, mixture).float())
    assert_close(
        gradient, torch.autograd.grad(formula(x, mixture).sum(), x)[0], rtol=1e-4, atol=1e-4
    )


def test_each_configuration_is_tried_once_and_draws_no_global_random_number(make_head):
    head = make_head()
    backends.proven.clear()
    x, state = torch.ones(300, 8), torch.get_rng_state()
    for points in 300, 20:
        head.predict(x[:points], x[:points, :6])
        assert len(backends.proven) == 1
    head.predict(x, x[:, :6], coords=x[:, :3])
    assert len(backends.proven) == 2 and backends.chosen[CPU] is cpu
    assert torch.equal(torch.get_rng_state(), state)


def test_the_environment_turns_kernels_off(make_mixture, monkeypatch):
    monkeypatch.setenv("GMM_NIG_KERNELS", "0")
    class_log_density(torch.randn(3, 8), make_mixture())
    assert backends.chosen == {CPU: plain}
