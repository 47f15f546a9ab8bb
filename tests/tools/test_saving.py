import copy

import pytest
import torch
from torch import nn
from toys import EXACT, C, D, assert_same_state, convnet, images, state, train

import gmm_nig
from gmm_nig import Abstention, HeadConfig, LabelSets, NoveltyMeter, replace_classifier, wrap

X, LABELS = images(200, (4, 8), seed=7)


class Net(nn.Module):
    """Two layers could be its classifier, and it takes a mask."""

    def __init__(self):
        super().__init__()
        self.main, self.auxiliary = convnet(), nn.Conv2d(16, C, 1)

    def forward(self, x, filled=None):
        return self.main(x)


@pytest.fixture
def model():
    return train(Net(), [images(seed=seed) for seed in range(30)]).eval()


def saved(attach, model, path, **options):
    uq = attach(copy.deepcopy(model), options.pop("classifier", "main.2"), **options)
    uq.fit([images(4, seed=3)], progress=False)
    uq.save(path)
    return uq


def assert_untouched(model, before):
    assert_same_state(model, before)
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in model.modules())
    assert all(parameter.requires_grad for parameter in model.parameters())


@pytest.mark.parametrize(
    ("attach", "options"),
    [
        (wrap, {"keep_labels": False, "ignore_index": 255, "components": 2}),
        (wrap, {"host_logits": False, "config": HeadConfig(max_features=6, saturation=None)}),
        (replace_classifier, {"scan_doubt": False}),
        (replace_classifier, {"host_logits": False}),
    ],
)
def test_one_file_gives_back_a_grown_head_and_its_tools(attach, options, model, tmp_path):
    uq = saved(attach, model, path := tmp_path / "uq.pt", **options)
    gmm_nig.add_class(uq, [(images(1)[0] + 5, torch.ones(1, 16, 24, dtype=torch.bool))])
    guard = Abstention(uq).fit([(X, LABELS)], risk=0.1, groups="scan")
    sets, meter = LabelSets(uq).fit([(X, LABELS)], groups="scan"), NoveltyMeter(uq).fit([X])
    uq.save(path)
    assert list(tmp_path.iterdir()) == [path]
    assert "tools" in torch.load(path, weights_only=True)
    for target in model, *[copy.deepcopy(uq.model)] * (attach is replace_classifier):
        again = gmm_nig.load(str(path), target)
        out = again.predict(X)
        torch.testing.assert_close(out, uq.predict(X), **EXACT)
        torch.testing.assert_close(target(X), uq.model(X), **EXACT)
        assert again.head.config == uq.head.config and out.probs.shape[1] == C + 1
        assert torch.equal(again.tools["Abstention"].accept(out), guard.accept(out))
        assert torch.equal(again.tools["LabelSets"].contain(out), sets.contain(out))
        torch.testing.assert_close(again.tools["NoveltyMeter"].read(X), meter.read(X))


def test_a_key_is_saved(model, tmp_path):
    uq = wrap(copy.deepcopy(model), "main.2", mask="filled")
    uq.fit([images(4)], step=lambda net, b: (net(b[0], b[0][:, 0] > 0), b[1])[1], progress=False)
    uq.save(tmp_path / "uq.pt")
    out = gmm_nig.load(tmp_path / "uq.pt", model).predict(X, filled=X[:, 0] > 0)
    assert torch.equal(out.novelty.isfinite(), X[:, 0] > 0)


@pytest.mark.parametrize("attach", [wrap, replace_classifier])
def test_functions_are_asked_for_by_name(attach, model, tmp_path):
    functions = {"mask": lambda x: x[:, 0] > -1, "features": lambda out: out}
    sizes, before = {"classifier": "main.1", "in_features": 16, "num_classes": C}, state(model)
    uq = saved(attach, model, path := tmp_path / "uq.pt", **functions, **sizes)
    for given, message in [
        ({}, "mask= and features= again"),
        ({"mask": functions["mask"]}, "Expected features= again"),
        (functions | {"ignore_index": 0}, "received ignore_index="),
    ]:
        with pytest.raises(ValueError, match=message):
            gmm_nig.load(path, model, **given)
    assert_untouched(model, before)
    torch.testing.assert_close(gmm_nig.load(path, model, **functions).predict(X), uq.predict(X))


@pytest.mark.parametrize("attach", [wrap, replace_classifier])
def test_a_wrong_model_or_file_is_named_and_leaves_the_model_alone(attach, model, tmp_path):
    uq, bad = saved(attach, model, path := tmp_path / "uq.pt"), tmp_path / "bad.pt"
    for other in Net(), nn.Sequential(nn.Linear(D, C)):
        before = state(other)
        with pytest.raises(ValueError, match="other weights"):
            gmm_nig.load(path, other)
        assert_untouched(other, before)
    with pytest.raises(ValueError, match=r"load\(path, model\)"):
        gmm_nig.load(model, path)
    whole, before = path.read_bytes(), state(model)
    flipped = bytearray(whole)
    flipped[whole.index(uq.head.mixture.loc.numpy().tobytes())] ^= 1
    for content in b"", b"text", whole[: len(whole) // 2], flipped:
        bad.write_bytes(content)
        with pytest.raises(ValueError, match="damaged"):
            gmm_nig.load(bad, model)
    later = torch.load(path, weights_only=True) | {"gmm_nig_format": 3}
    for content, message in (uq.state_dict(), "load_state_dict"), (later, "Upgrade"):
        torch.save(content, bad)
        with pytest.raises(ValueError, match=message):
            gmm_nig.load(bad, model)
    assert_untouched(model, before)


def test_a_failed_save_keeps_the_old_file_and_an_ended_guarantee_is_left_out(
    model, tmp_path, monkeypatch
):
    uq = saved(wrap, model, path := tmp_path / "uq.pt")
    LabelSets(uq).fit([(X, LABELS)], groups="scan")
    old = path.read_bytes()
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(torch, "save", lambda _, file: file.write(b"half") / 0)
        uq.save(path)
    assert path.read_bytes() == old and list(tmp_path.iterdir()) == [path]
    uq.calibrate([images(4, seed=4)], progress=False)
    with pytest.warns(UserWarning, match="LabelSets is not saved"):
        uq.save(path)
    assert not gmm_nig.load(path, model).tools


def test_saving_keeps_a_files_mode_and_a_link_to_it(model, tmp_path):
    (target := tmp_path / "private.pt").touch(0o600)
    (link := tmp_path / "latest.pt").symlink_to(target)
    saved(wrap, model, link)
    assert link.is_symlink() and target.stat().st_mode & 0o777 == 0o600
    assert gmm_nig.load(target, model).head.fitted
