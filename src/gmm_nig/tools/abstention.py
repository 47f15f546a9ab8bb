"""Accepting only the points whose error rate can be guaranteed."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..attach.handle import Step
from ..fitting.reader import Groups
from ..prediction import Prediction, confident
from ..support.checks import class_ids
from ..support.precision import on_cpu
from .source import Source, head_of
from .tool import Tool
from .units import count

_STEPS = 16  # candidates for each doubling of 1 − confidence
_START = 10 * _STEPS  # the index of the candidate 1 − risk


class Abstention(Tool):
    """A confidence threshold above which the error rate is at most `risk`, by Learn-then-Test.

    With a and e the shares of a unit's labelled points that are accepted, and accepted but wrong:

        P( E[e] / E[a] ≤ risk ) ≥ probability

    E is over new units, and P over those of `fit`. All must be independent draws of one kind, on
    which neither model nor head was fitted. A change to either ends the guarantee, and `accept`
    then raises.

    Args:
        source: A fitted head, or the handle of `wrap` or `replace_classifier`.
    """

    def fit(
        self,
        loader: Iterable[Any],
        risk: float = 0.05,
        probability: float = 0.95,
        *,
        classes: Sequence[int | str] | None = None,
        step: Step | None = None,
        groups: Groups | None = None,
    ) -> "Abstention":
        """Find the threshold, or raise a ValueError that says how many units are needed.

        Args:
            loader, step: As for `Handle.fit`; for a bare head, (features, labels) batches.
            classes: Bound the share of these classes' points that are accepted as another class,
                such as missed pedestrians. Names or numbers. Only the units that have them count.
            groups: Required. `groups(batch)` names the unit of the batch, of each scan or of each
                point, such as its drive. "scan" says that the scans are independent.
        """
        _check_level("probability", probability)
        classes = None if classes is None else class_ids(classes, head_of(self.source).class_names)
        table = shares(self.source, loader, risk, classes, step, groups)
        try:
            best = certify(table.accepted, table.wrong, risk, probability, classes is not None)
        except ValueError as refusal:
            raise ValueError(
                f"{refusal} unguaranteed_threshold(loader, risk) gives what this data suggests."
            ) from None
        self._keep(
            risk=float(risk),
            probability=float(probability),
            classes=classes,
            threshold=candidates(risk)[best].item(),
            accepted=table.kept[best].item(),
            units=len(table.wrong),
        )
        return self

    def unguaranteed_threshold(
        self,
        loader: Iterable[Any],
        risk: float = 0.05,
        *,
        classes: Sequence[int | str] | None = None,
        step: Step | None = None,
        groups: Groups | None = None,
    ) -> float:
        """The lowest confidence that meets the risk on this data. New data often exceeds it.

        It is inf if none does. Nothing is kept, and `accept` does not use it. See `fit`;
        `groups` may be left out.
        """
        classes = None if classes is None else class_ids(classes, head_of(self.source).class_names)
        table = shares(self.source, loader, risk, classes, step, groups or "scan")
        if not len(table.wrong):
            raise ValueError("Expected labelled points whose risk to measure, received none.")
        meets = (table.wrong.sum(0) <= risk * table.accepted.sum(0)) & (table.kept > 0)
        return min(candidates(risk)[meets].tolist(), default=math.inf)

    @property
    def threshold(self) -> float:
        """The lowest confidence that is accepted."""
        return self._current()["threshold"]

    @property
    def accepted(self) -> float:
        """The share of the held-out points that it accepts."""
        return self._current()["accepted"]

    @property
    def units(self) -> int | None:
        """How many independent units the guarantee rests on. A state of format 1 does not say."""
        return self._current()["units"]

    def accept(self, out: Prediction) -> Tensor:
        """The mask of the points to trust, shaped as `out.labels`. Invalid ones are not in it."""
        return confident(out, self._current(out)["threshold"])

    def __repr__(self) -> str:
        if not (state := self._state):
            return "Abstention(not fitted)"
        chosen = state.get("classes")
        errors = f"classes {chosen} are missed" if chosen else "accepted points are wrong"
        return (
            f"Abstention(confidence ≥ {state['threshold']:.4g} accepts {state['accepted']:.0%}; "
            f"with probability {state['probability']:g}, at most {100 * state['risk']:.3g}% of "
            f"{errors}{self._basis()})"
        )


class Shares(NamedTuple):
    """For G units and the T `candidates`.

    Attributes:
        accepted, wrong: a and e, (G, T). For chosen classes a is 1, and e is the share missed.
        kept: The mean share of all labelled points that is accepted, (T,).
    """

    accepted: Tensor
    wrong: Tensor
    kept: Tensor


@on_cpu()
def candidates(risk: float) -> Tensor:
    """The thresholds to test, from strict to 0, (T,). They depend on no data."""
    powers = torch.arange(-_START, math.ceil(-_STEPS * math.log2(risk)) + 1, dtype=torch.float64)
    return (1 - risk * 2 ** (powers / _STEPS)).clamp_min(0).float()


def shares(
    source: Source,
    loader: Iterable[Any],
    risk: float,
    classes: Sequence[Any] | None = None,
    step: Step | None = None,
    groups: Groups | None = None,
) -> Shares:
    """Read the loader once."""
    _check_level("risk", risk)
    head, thresholds = head_of(source), candidates(risk)
    valid = head.readout.valid.nonzero()[:, 0].tolist()
    if classes is not None and not set() < {int(label) for label in classes} < set(valid):
        raise ValueError(
            f"Expected some but not all of the classes {valid[0]} to {valid[-1]}, received "
            f"{classes}. Pass a list of labels, without ignore_index."
        )

    def cell(out: Prediction, labels: Tensor) -> Tensor:
        """Within a threshold: 0 for a point that does not count, 1 for right and 2 for wrong."""
        first = 3 * torch.bucketize(-out.confidence, -thresholds.to(out.confidence))
        if classes is None:
            return first + 1 + (out.labels != labels)
        chosen = labels.new_tensor(list(classes))
        return first + torch.isin(labels, chosen) * (1 + ~torch.isin(out.labels, chosen))

    counts = count(source, loader, step, groups, cell)
    table = torch.zeros(counts.units, 3 * len(thresholds), dtype=torch.float64, device="cpu")
    table.index_put_((counts.unit, counts.cell), counts.points.double(), accumulate=True)
    table = table.view(counts.units, len(thresholds), 3).cumsum_(1)
    accepted, total = table.sum(2), table[:, -1:, 1:].sum(2)
    accepted /= accepted[:, -1:].clone()
    wrong = (table[..., 2] / total)[total[:, 0] > 0]
    return Shares(accepted if classes is None else torch.ones_like(wrong), wrong, accepted.mean(0))


@on_cpu()
def certify(
    accepted: Tensor, wrong: Tensor, risk: float, probability: float, rising: bool = False
) -> int:
    """The index of the laxest of `candidates(risk)` that a and e, (G, T), prove safe.

    If the risk is `rising` with the threshold's laxness, the whole level starts at the strictest.
    """
    units, level = len(accepted), 1 - probability
    promise = f"an error rate of at most {risk:.3g} with probability {probability:.4g}"
    # With fewer, a share `risk` of wholly wrong units could have been missed by chance.
    if units < (least := math.ceil(math.log(level) / math.log1p(-risk))):
        raise ValueError(
            f"Expected at least {least} independent units to guarantee {promise}, "
            f"received {units}. Pass more, or ask for a higher risk or a lower probability."
        )
    wealth = _log_wealth(wrong - risk * accepted, risk, level)
    # The error rate need not rise with the threshold's laxness, so each is tested, in turn. A
    # success hands its level on, and a failure loses it. Most starts at 1 − risk, where a
    # calibrated model has the widest margin; the rest is spread for those that are not.
    budget = torch.zeros(len(wealth), dtype=torch.float64)
    budget[::_STEPS] = budget[-1] = 1
    budget *= 0.4 * level / budget.sum()
    budget[_START] += 0.6 * level
    if rising:
        budget.zero_()[0] = level
    best, held = None, 0.0
    for index, (won, fresh) in enumerate(zip(wealth.tolist(), budget.tolist(), strict=True)):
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
        remedy = f"It would take about {max(math.ceil(needed), units + 1)} or more like these."
    raise ValueError(f"No threshold can guarantee {promise} from {units} units. {remedy}")


def _check_level(name: str, value: float) -> None:
    if not 0 < value < 1:
        raise ValueError(f"Expected a {name} between 0 and 1, received {value}.")


def _log_wealth(excess: Tensor, risk: float, level: float) -> Tensor:
    """The most that betting against each column of e − risk·a, (G, T), ever wins, (T,).

    If its mean is not negative, the wealth reaches 1/δ with probability at most δ (Ville's
    inequality). Each stake depends on earlier units alone, and is higher where they agree.
    """
    units = len(excess)
    # A loader may be sorted by place or by weather.
    excess = excess[torch.randperm(units, generator=torch.Generator().manual_seed(0))]
    earlier = torch.cat([torch.full_like(excess[:1], risk), excess[:-1]]).square().cumsum(0)
    variance = earlier / torch.arange(1, units + 1).unsqueeze(1)
    stake = (-2 * math.log(level) / (units * variance)).sqrt().clamp_max(0.99 / (1 - risk))
    return (-stake * excess).log1p().cumsum(0).amax(0)
