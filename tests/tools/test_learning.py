import copy
import functools
import math

import pytest
import torch
from toys import C, D, K, assert_same_state, blobs, fitted_head, mlp, state, train

import gmm_nig
from gmm_nig import GMMNIGHead, HeadConfig, adapt, add_class
from gmm_nig import formulas as f
from gmm_nig.bayes.moments import Moments

SCANS = [blobs(300, seed=seed) for seed in range(20)]


def strangers(n, side=1):
    return torch.randn(n, D) + 3 * side


def everything(x):
    return [(x, torch.ones(len(x), dtype=torch.bool))]


def bare(**options):
    return GMMNIGHead(D, C, K, **options).fit(SCANS)


def attached(attach, **options):
    torch.manual_seed(0)
    uq = attach(train(mlp(32), SCANS, rate=0.01), **options)
    uq.fit(SCANS, progress=False)
    return uq


def trained():
    torch.manual_seed(0)
    uq = gmm_nig.replace_classifier(model := mlp(32))
    train(model, SCANS * 2, lambda _, labels: uq.loss(labels), rate=0.01).eval()
    return uq


def copies_of(build):
    cached = functools.cache(build)
    return lambda: copy.deepcopy(cached())


BUILDS = {
    "bare": bare,
    "projected": lambda: bare(config=HeadConfig(max_features=7)),
    "wrap": lambda: attached(gmm_nig.wrap),
    "free labels": lambda: attached(gmm_nig.wrap, keep_labels=False),
    "no logits": lambda: attached(gmm_nig.wrap, host_logits=False),
    "replace": lambda: attached(gmm_nig.replace_classifier),
    "not calibrated": trained,
}
BUILDS = {name: copies_of(build) for name, build in BUILDS.items()}


@pytest.mark.parametrize("build", BUILDS.values(), ids=BUILDS)
def test_added_classes_are_found_leave_the_rest_alone_and_reload(build, tmp_path):
    source, x = build(), blobs(2000)[0]
    fresh, original = copy.deepcopy(source), source.state_dict()
    before, old = source.predict(x), state(getattr(source, "head", source))
    assert add_class(source, everything(strangers(20))) == C
    assert add_class(source, everything(strangers(20, -1))) == C + 1
    for label, side in (C, 1), (C + 1, -1):
        out = source.predict(strangers(300, side))
        assert (out.labels == label).float().mean() > 0.85
        assert out.probs[:, label].mean() > 0.6
    after = source.predict(x)
    assert after.probs.shape == (len(x), C + 2)
    assert (after.labels == before.labels).float().mean() > 0.98
    new = getattr(source, "head", source).state_dict()
    for key, value in old.items():
        if key == "status.values":
            continue
        kept = new[key][: len(value)] if value.ndim else new[key]
        if key == "readout.classwise":  # The prior is spread over more classes.
            kept, value = kept[:, : f.PRIOR], value[:, : f.PRIOR]
        torch.testing.assert_close(kept, value, rtol=1e-12, atol=1e-12, msg=key)

    torch.save(source.state_dict(), tmp_path / "grown.pt")
    fresh.load_state_dict(torch.load(tmp_path / "grown.pt", weights_only=True))
    torch.testing.assert_close(fresh.predict(x), after, rtol=0, atol=0)
    source.load_state_dict(original)
    torch.testing.assert_close(source.predict(x), before, rtol=0, atol=0)


def test_a_grown_model_trains_calibrates_refits_exports_and_loads_strictly():
    uq = BUILDS["replace"]()
    add_class(uq, everything(strangers(20)))
    data = [(torch.cat([x, strangers(50)]), torch.cat([y, torch.full([50], C)])) for x, y in SCANS]
    x, labels = data.pop()
    for change in (
        lambda: train(uq.model.train(), data[:5], lambda _, y: uq.loss(y), rate=0.002),
        lambda: uq.calibrate(data, progress=False),
        lambda: uq.fit(data, progress=False),
    ):
        change()
        assert (uq.predict(x).labels[labels == C] == C).float().mean() > 0.9
    gmm_nig.replace_classifier(twin := mlp(32))
    twin.load_state_dict(uq.model.state_dict())
    with torch.no_grad():
        torch.testing.assert_close(twin.eval()(x), uq.predict(x).logits())
    exported = torch.export.export(uq.as_module(), (x,)).module()(x)
    torch.testing.assert_close(exported.confidence, uq.predict(x).confidence, atol=1e-4, rtol=0)


@pytest.mark.parametrize("points", [1, 2, 5])
def test_a_handful_of_points_is_enough(points):
    head = BUILDS["bare"]()
    label = add_class(head, strangers(points))
    assert (head.predict(strangers(300)).labels == label).float().mean() > 0.8


@pytest.mark.parametrize("name", ["bare", "wrap", "no logits"])
def test_an_added_class_keeps_its_odds_behind_a_closed_gate_and_in_a_calibration_without_it(name):
    examples, x = everything(strangers(20, 0.5)), strangers(500, 0.3)
    x, found = torch.cat([x, blobs(20_000)[0]]), torch.zeros(2, 3, len(x))
    for row, odds in zip(found, (0.01, 1), strict=True):
        label = add_class(source := BUILDS[name](), examples, odds=odds)
        row[0] = source.predict(x).probs[:500, label]
        source.calibrate(SCANS[:8])
        row[1] = source.predict(x).probs[:500, label]
        getattr(source, "head", source).readout.shared[f.VALIDATED] = 0
        row[2] = source.predict(x).probs[:500, label]
    # The fitted weights temper the logits, which hold the odds.
    lift = (found[1].logit(1e-7) - found[0].logit(1e-7)).median(1).values / math.log(100)
    assert lift.tolist() == [pytest.approx(1, abs=allowed) for allowed in (0.35, 0.35, 0.05)]
    assert (found[:, 1] - found[:, 0]).mean(1).abs().max() < 0.12


def test_higher_odds_find_more():
    examples, x, found = torch.randn(50, D), torch.randn(500, D), []
    for odds in 0.01, 1, 100:
        head = fitted_head()
        label = add_class(head, examples, odds=odds)
        found.append((head.predict(x).labels == label).float().mean())
    assert found[0] < 0.1 < found[1] < 0.9 < found[2]


def test_the_new_label_steps_over_ignore_index():
    for source in bare(ignore_index=C), attached(gmm_nig.wrap, ignore_index=C):
        assert add_class(source, everything(strangers(20))) == C + 1
        out = source.predict(strangers(100))
        assert out.labels.mode().values == C + 1 and not out.probs[:, C].any()


def test_a_grown_state_loads_into_a_head_built_that_large_and_no_other():
    config = HeadConfig(linear=False)
    head, x = fitted_head(config=config), strangers(9)
    add_class(head, x)
    (large := GMMNIGHead(D, C + 1, K, config=config)).load_state_dict(head.state_dict())
    torch.testing.assert_close(large.predict(x), head.predict(x))
    for other in GMMNIGHead(D, C + 2, K, config=config), GMMNIGHead(D, C, K + 1, config=config):
        before = state(other)
        with pytest.raises(RuntimeError, match="arguments it was saved with"):
            other.load_state_dict(head.state_dict())
        assert_same_state(other, before)


def test_bad_examples_are_refused_and_change_nothing():
    head, x = fitted_head(), strangers(9)
    before = state(head)
    for examples, options, message in [
        ([(x, torch.ones(9).long())], {}, "boolean mask"),
        ([(x, torch.zeros(9).bool())], {}, "received none"),
        (x * torch.nan, {}, "received none"),
        (x[:, :3], {}, "width"),
        (x[0], {}, "tensor of shape"),
        (x, {"odds": 0}, "odds"),
    ]:
        with pytest.raises(ValueError, match=message):
            add_class(head, examples, **options)
    with pytest.raises(ValueError, match="memory"):
        adapt(head, SCANS, memory=0)
    assert_same_state(head, before)


@pytest.mark.parametrize(
    "call",
    [lambda h: add_class(h, strangers(9)), lambda h: adapt(h, [(x + 1, y) for x, y in SCANS])],
)
def test_a_late_failure_changes_nothing_and_an_earlier_state_dict_undoes_a_success(
    call, monkeypatch
):
    head = fitted_head()
    before, aliased = state(head), head.state_dict()
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Moments, "merge_", lambda *_: 1 / 0)
        call(head)
    assert_same_state(head, before)
    call(head)
    assert head.mixture.points.sum() > before["mixture.points"].sum()
    head.load_state_dict(aliased)
    assert_same_state(head, before)


def test_adapting_needs_labels():
    with pytest.raises(ValueError, match="Expected labels"):
        adapt(BUILDS["wrap"](), [blobs()[0]])


@pytest.mark.parametrize("name", ["bare", "no logits", "wrap", "replace", "not calibrated"])
def test_adapting_follows_a_new_place(name):
    source, (x, labels) = BUILDS[name](), blobs(2000)
    offset = (x[labels == 0].mean(0) - x[labels == 1].mean(0)) / 2
    before = source.predict(x + offset)
    adapt(source, [(x + offset, labels) for x, labels in SCANS[:3]])
    after = source.predict(x + offset)
    assert (after.labels != labels).sum() < 0.7 * (before.labels != labels).sum()
    assert after.drift.max() < 2 and after.trust.mean() > 0.9
    assert name == "not calibrated" or before.drift.min() > 3


@pytest.mark.parametrize("scans", [1, 2, 3])
def test_adapting_outvotes_a_model_that_is_wrong_in_the_new_place(scans):
    adapt(uq := BUILDS["wrap"](), [(x, (labels + 1) % C) for x, labels in SCANS[:scans]])
    x, labels = blobs(2000)
    assert (uq.predict(x).labels == (labels + 1) % C).float().mean() > 0.85


def test_adapting_on_a_few_points_that_teach_nothing_leaves_the_head_as_it_was():
    uq, (x, labels) = BUILDS["wrap"](), blobs(40, seed=77)
    before = state(uq)
    with pytest.warns(UserWarning, match="left as it was"):
        adapt(uq, [(x, labels)])
    assert_same_state(uq, before)


def test_adapting_works_beside_a_model_that_left_the_density_no_weight():
    uq, (x, labels) = BUILDS["wrap"](), blobs(2000)
    added = add_class(uq, everything(strangers(50)))
    uq.head.readout.classwise[:, f.DENSITY] = 0
    offset = (x[labels == 0].mean(0) - x[labels == 1].mean(0)) / 2
    before = (uq.predict(x + offset).labels != labels).float().mean()
    adapt(uq, [(x + offset, labels) for x, labels in SCANS[:5]])
    assert (uq.predict(x + offset).labels != labels).float().mean() < 0.7 * before
    assert (uq.predict(strangers(300)).labels == added).float().mean() > 0.85


def test_with_full_memory_it_is_the_textbook_update_of_that_class_alone():
    config = HeadConfig(scan_correlation=0, saturation=None)
    head, x = GMMNIGHead(D, C, 1, config=config).fit(SCANS), strangers(40)
    expected, before = copy.deepcopy(head.mixture.posterior), state(head)
    expected.update((x - head.mixture.center) @ head.mixture.matrix.T, torch.eye(C)[[1] * 40])
    adapt(head, [(x, torch.ones(40).long())], memory=math.inf)
    torch.testing.assert_close(
        head.mixture.posterior.moments, expected.moments, rtol=1e-4, atol=1e-5
    )
    for key, value in head.state_dict().items():
        rows = [0, 2] if value.shape[:1] == (C,) else ...
        assert not key.startswith("mixture") or torch.equal(value[rows], before[key][rows]), key


def test_adapting_teaches_a_class_that_the_fit_lacked():
    head = GMMNIGHead(D, C + 1).fit(SCANS)
    adapt(head, [(strangers(20), torch.full([20], C))])
    assert (head.predict(strangers(300)).labels == C).float().mean() > 0.9
