import math

import pytest
import torch
from scipy.stats import binom
from torch import nn
from toys import C, D, blobs, fitted_head

from gmm_nig import Abstention, GMMNIGHead, HeadConfig, LabelSets, wrap
from gmm_nig.tools.abstention import candidates, certify, shares


def places(count, points=100, frequencies=(1, 1, 1)):
    """One batch of scans, (B, D, S), each with an offset that all of its points share."""
    means = torch.randn(C, D, generator=torch.Generator().manual_seed(99))
    labels = torch.tensor(frequencies).float().multinomial(count * points, True).view(count, -1)
    x = means[labels] + torch.randn(count, points, D) + 0.7 * torch.randn(count, 1, D)
    return x.mT, labels


def test_the_guarantee_holds_over_many_calibrations_and_is_not_timid():
    head, risk = GMMNIGHead(D, C).fit(*places(50)), 0.05
    accepted, wrong, *_ = shares(head, [places(3000)], risk, groups="scan")
    true_risk, coverage = wrong.mean(0) / accepted.mean(0), accepted.mean(0)
    draws = torch.randint(len(wrong), (150, 500))
    chosen = [certify(accepted[draw], wrong[draw], risk, 0.95) for draw in draws]
    assert (true_risk[chosen] > risk).sum() <= binom.ppf(0.99, len(draws), 0.05)
    assert coverage[chosen].mean() > 0.8 * coverage[true_risk <= risk].max()


def test_the_level_is_kept_in_the_worst_case_of_rare_wholly_wrong_scans():
    """Every threshold is just unsafe, and each has failures of its own, so none is monotone."""
    size, passed = len(candidates(0.2)), 0
    for _ in range(400):
        wrong = (torch.rand(100, size) < 0.201).double()
        try:
            certify(torch.ones_like(wrong), wrong, 0.2, 0.7)
            passed += 1
        except ValueError:
            pass
    assert 10 < passed <= 0.3 * 400


def test_accept_marks_exactly_the_points_that_were_counted():
    head, (x, labels) = GMMNIGHead(D, C).fit(*places(50)), places(400)
    guard, out = Abstention(head).fit([(x, labels)], groups="scan"), head.predict(x)
    mask = guard.accept(out)
    assert mask.float().mean() == pytest.approx(guard.accepted)
    wrong = (out.labels != labels).float()
    assert wrong[mask].mean() < 0.05 < wrong.mean()
    assert guard.units == 400 and "rests on 400 units)" in repr(guard)


def test_too_few_scans_are_refused_with_the_number_needed():
    head, data = fitted_head(), [blobs(50, seed=seed) for seed in range(100, 220)]
    perfect = [(x, head.predict(x).labels) for x, _ in data]
    with pytest.raises(ValueError, match=r"at least 59 .* received 58.*unguaranteed_threshold"):
        Abstention(head).fit(perfect[:58], groups="scan")
    assert Abstention(head).fit(perfect, groups="scan").accepted == 1
    with pytest.raises(ValueError, match=r"about \d+ or more"):
        Abstention(head).fit([places(70)], groups="scan")
    with pytest.raises(ValueError, match="err too often"):
        Abstention(head).fit([(x, (labels + 1) % C) for x, labels in perfect], groups="scan")
    with pytest.raises(ValueError, match="received 0"):
        Abstention(head).fit([], groups="scan")


def test_named_groups_are_the_unit_however_they_are_batched():
    head, (x, labels), place = fitted_head(), places(40), torch.arange(40) % 8 * 1000
    whole = shares(head, [(x, labels, place)], 0.1, groups="scan")[:3]
    parts = list(zip(x.split(1), labels.split(1), place.tolist(), strict=True))
    torch.testing.assert_close(shares(head, parts, 0.1, groups=lambda b: b[2])[:3], whole)
    with pytest.raises(ValueError, match=r"received 8"):
        Abstention(head).fit([(x, labels, place)], risk=0.1, groups="scan")


def test_unlabelled_points_and_scans_do_not_count():
    head, (x, labels) = fitted_head(config=HeadConfig(scan_doubt=False)), places(10)
    expected = shares(head, [(x[1:, :, 30:], labels[1:, 30:])], 0.1, groups="scan")[:3]
    labels[0] = labels[:, :30] = -100
    torch.testing.assert_close(shares(head, [(x, labels)], 0.1, groups="scan")[:3], expected)


def test_sets_cover_a_rare_class_as_well_as_a_common_one():
    skewed = {"frequencies": (90, 8, 2), "points": 60}
    head = GMMNIGHead(D, C).fit(*places(200, **skewed))
    x, labels = places(1500, **skewed)
    out, covered = head.predict(x), []
    member = torch.nn.functional.one_hot(labels).mT.bool()
    for _ in range(30):
        inside = LabelSets(head).fit([places(80, **skewed)], groups="scan").contain(out)
        covered.append(((inside & member).sum(2) / member.sum(2)).nanmean(0))
    coverage = torch.stack(covered).mean(0)
    assert ((coverage > 0.89) & (coverage < 0.95)).all(), coverage
    assert (out.labels[labels == 2] == 2).float().mean() < 0.8
    assert inside.sum(1).float().mean() < 1.8


def test_a_class_in_too_few_scans_is_never_ruled_out_and_an_ignored_one_always():
    head, (x, labels) = GMMNIGHead(D, C, ignore_index=0).fit(*places(20)), places(30)
    labels[8:][labels[8:] == 2] = 0
    sets = LabelSets(head).fit([(x, labels)], groups="scan")
    inside = sets.contain(head.predict(x))
    assert sets.unproven == [2]
    assert inside[:, 2].all() and not inside[:, 1].all() and not inside[:, 0].any()
    with pytest.raises(ValueError, match=r"at least 9 .* at most 8"):
        LabelSets(head).fit([(x[:8], labels[:8])], groups="scan")


@pytest.mark.parametrize("value", [0, 1, 5, float("nan")])
def test_levels_outside_the_unit_interval_are_refused(value):
    head = fitted_head()
    for tool, name in (Abstention, "risk"), (Abstention, "probability"), (LabelSets, "coverage"):
        with pytest.raises(ValueError, match=name):
            tool(head).fit([], **{name: value})


def test_the_risk_of_chosen_classes_bounds_their_misses_which_the_overall_risk_does_not():
    skewed = {"frequencies": (90, 7, 3), "points": 150}
    head, held_out = GMMNIGHead(D, C).fit(*places(100, **skewed)), [places(400, **skewed)]
    x, labels = places(1500, **skewed)
    out = head.predict(x)

    def missed(guard):
        wrong = guard.accept(out) & (out.labels != 2) & (labels == 2)
        return (wrong.sum(1) / (labels == 2).sum(1)).nanmean()

    guard = Abstention(head).fit(held_out, risk=0.1, classes=[2], groups="scan")
    assert (
        0.04
        < missed(guard)
        < 0.1
        < 0.2
        < missed(Abstention(head).fit(held_out, risk=0.1, groups="scan"))
    )
    assert guard.units == (held_out[0][1] == 2).any(1).sum() < 400
    assert guard.accepted == pytest.approx(guard.accept(out).float().mean().item(), abs=0.04)
    assert "10% of classes [2] are missed" in repr(guard)
    for classes in [], [C], range(C):
        with pytest.raises(ValueError, match="some but not all"):
            Abstention(head).fit(held_out, classes=classes, groups="scan")


def test_the_unguaranteed_threshold_just_meets_the_risk_on_few_scans_and_is_not_kept():
    head, (x, labels) = GMMNIGHead(D, C).fit(*places(50)), places(8, 500)
    guard, out = Abstention(head), head.predict(x)
    threshold = guard.unguaranteed_threshold([(x, labels)], 0.05)
    assert 0.045 < (out.labels != labels)[out.confidence >= threshold].float().mean() <= 0.05
    assert guard.unguaranteed_threshold([(x, (out.labels + 1) % C)]) == math.inf
    with pytest.raises(ValueError, match="Expected a fitted"):
        guard.accept(out)


def test_tokens_keep_their_class_axis_and_masked_points_are_neither_counted_nor_accepted():
    uq = wrap(nn.Sequential(nn.Linear(D, C)), mask=lambda x: x[..., 0] < 1)
    x = torch.randn(160, 60, D)
    labels, real = uq.model(x).argmax(2), x[..., 0] < 1
    uq.fit([x[:8]], progress=False)
    loader, out = [(x[8:], labels.where(real, (labels + 1) % C)[8:])], uq.predict(x)
    guard, inside = (
        Abstention(uq).fit(loader, groups="scan"),
        LabelSets(uq).fit(loader, groups="scan").contain(out),
    )
    assert guard.threshold == 0 and torch.equal(guard.accept(out), real)
    assert inside.shape == (160, 60, C) and inside[~real].all()
    assert 0.89 < inside.gather(2, labels[..., None])[real].float().mean() < 0.95
