"""Accepting only the points whose error rate can be guaranteed."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from .hosts.sources import Groups, Source, Step, Tool, batches, count
from .uncertainty import Prediction

__all__ = ["Abstention", "candidates", "certify", "shares"]

_STEPS = 16  # candidates for each doubling of 1 − confidence
_START = 10 * _STEPS  # the index of the candidate 1 − risk


class Abstention(Tool):
    """A confidence threshold above which the error rate is at most `risk`, by Learn-then-Test.

    With a and e the shares of a group's labelled points that are accepted, and accepted but wrong:

        P( E[e] / E[a] ≤ risk ) ≥ probability

    E is over new groups, and P over the groups of `fit`. All must be independent draws of one
    kind, which the model and head have not seen. A change to either ends the guarantee, and
    `accept` then raises.

    Args:
        source: A fitted head, or the handle of `wrap` or `replace_classifier`.
    """

    def fit(
        self,
        loader: Iterable[Any],
        risk: float = 0.05,
        probability: float = 0.95,
        *,
        step: Step | None = None,
        groups: Groups | None = None,
    ) -> "Abstention":
        """Find the threshold, or raise a ValueError that says how many groups are needed.

        Args:
            loader, step: As for `Handle.fit`; for a bare head, (features, labels) batches.
            groups: `groups(batch)` names each scan's or point's place. By default each image, or
                each batch of points, is a group, which is too hopeful for neighbouring frames.
        """
        for name, value in ("risk", risk), ("probability", probability):
            if not 0 < value < 1:
                raise ValueError(f"Expected a {name} between 0 and 1, received {value}.")
        thresholds = candidates(risk)
        accepted, wrong = shares(self.source, loader, thresholds, step, groups)
        best = certify(accepted, wrong, risk, probability)
        self._keep(
            risk=float(risk),
            probability=float(probability),
            threshold=thresholds[best].item(),
            accepted=accepted[:, best].mean().item(),
        )
        return self

    @property
    def threshold(self) -> float:
        """The lowest confidence that is accepted."""
        return self._current()["threshold"]

    @property
    def accepted(self) -> float:
        """The share of the held-out points that it accepts."""
        return self._current()["accepted"]

    def accept(self, out: Prediction) -> Tensor:
        """The mask of the points to trust, shaped as `out.labels`."""
        return out.confidence >= self.threshold


def candidates(risk: float) -> Tensor:
    """The thresholds to test, from strict to 0, (T,). They depend on no data."""
    powers = torch.arange(-_START, math.ceil(-_STEPS * math.log2(risk)) + 1, dtype=torch.float64)
    return (1 - risk * 2 ** (powers / _STEPS)).clamp_min(0).float()


def shares(
    source: Source,
    loader: Iterable[Any],
    thresholds: Tensor,
    step: Step | None = None,
    groups: Groups | None = None,
) -> tuple[Tensor, Tensor]:
    """a and e of each group at each threshold, (G, T)."""

    def cell(out: Prediction, labels: Tensor) -> Tensor:
        first = torch.bucketize(-out.confidence, -thresholds.to(out.confidence))
        return 2 * first + (out.labels != labels)

    group, cells, counts = count(source, batches(source, loader, step, groups), cell)
    table = counts.new_zeros(len(group.unique()), 2 * len(thresholds))
    table = table.index_put_((group, cells), counts, accumulate=True).unflatten(1, (-1, 2))
    table = table.cumsum(1).double() / table.sum((1, 2), keepdim=True)
    return table.sum(2), table[..., 1]


def certify(accepted: Tensor, wrong: Tensor, risk: float, probability: float) -> int:
    """The index of the laxest of `candidates(risk)` that a and e, (G, T), prove safe."""
    groups, level = len(accepted), 1 - probability
    promise = f"an error rate of at most {risk:.3g} with probability {probability:.4g}"
    # With fewer, a share `risk` of wholly wrong groups could have been missed by chance.
    if groups < (least := math.ceil(math.log(level) / math.log1p(-risk))):
        raise ValueError(
            f"Expected at least {least} independent scans or groups to guarantee {promise}, "
            f"received {groups}. Pass more, or ask for a higher risk or a lower probability."
        )
    evidence = _log_wealth(wrong - risk * accepted, risk, level)
    # The error rate need not rise with the threshold's laxness, so each is tested, in turn. A
    # success hands its level on, and a failure loses it. Most starts at 1 − risk, where a
    # calibrated model has the widest margin; the rest is spread for those that are not.
    budget = torch.zeros(len(evidence), dtype=torch.float64)
    budget[::_STEPS] = budget[-1] = 1
    budget *= 0.4 * level / budget.sum()
    budget[_START] += 0.6 * level
    best, held = None, 0.0
    for index, (won, fresh) in enumerate(zip(evidence.tolist(), budget.tolist(), strict=True)):
        held += fresh
        if held > 0 and won >= -math.log(held):
            best = index
        else:
            held = 0.0
    if best is not None:
        return best
    margin = (risk * accepted - wrong).mean(0)
    needed = (-budget.log() * (1 - risk) / margin).where(margin > 0, math.inf).min().item()
    remedy = "Even the most confident points err too often: ask for a higher risk."
    if needed < math.inf:
        remedy = f"It would take about {max(math.ceil(needed), groups + 1)} or more like these."
    raise ValueError(f"No threshold can guarantee {promise} from {groups} groups. {remedy}")


def _log_wealth(excess: Tensor, risk: float, level: float) -> Tensor:
    """The most that betting against each column of e − risk·a, (G, T), ever wins, (T,).

    If its mean is not negative, the wealth reaches 1/δ with probability at most δ (Ville's
    inequality). Each stake depends on earlier groups alone, and is higher where they agree.
    """
    groups = len(excess)
    # A loader may be sorted by place or by weather.
    excess = excess[torch.randperm(groups, generator=torch.Generator().manual_seed(0))]
    earlier = torch.cat([torch.full_like(excess[:1], risk), excess[:-1]]).square().cumsum(0)
    variance = earlier / torch.arange(1, groups + 1).unsqueeze(1)
    stake = (-2 * math.log(level) / (groups * variance)).sqrt().clamp_max(0.99 / (1 - risk))
    return (-stake * excess).log1p().cumsum(0).amax(0)
