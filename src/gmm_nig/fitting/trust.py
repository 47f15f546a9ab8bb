"""Fitting the trust: what ordinary scans look like, and how far to fade in disturbed ones."""

import copy
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ..readout import Readout
from ..readout.trust import NEVER, Signs, Trust
from ..support.layout import Layout
from .crossfit import Scored
from .weights import minimise

__all__ = ["LEAST_DEVIATION", "fit_range", "fit_reference", "fit_strengths", "quantile"]

_ORDINARY = 0.9  # the quantile of held-out points and scans that counts as high
_GATE_MARGIN = 0.5  # with enough places, the evidence holds this many times further again
_FAR_MARGIN = 2.5  # nats a feature, by which one place may understate the surprise of the next
LEAST_DEVIATION = 0.5, 0.05, 0.1  # of the signs: scans of a few places differ less than places do
_RIDGE = 3e-3  # on θ, with each sign in its own deviations
_VALUES = 1 << 18  # points × classes, of the clean scans and of the disturbed ones


def quantile(values: Tensor, weights: Tensor, *levels: float) -> Tensor:
    """The values, (N,), below which the given shares of the weight lie."""
    values, order = values.sort()
    below = weights[order].double().cumsum(0)
    at = torch.searchsorted(below, below.new_tensor(levels) * below[-1])
    return values[at.clamp_max(len(values) - 1)]


def fit_range(
    trust: Trust, surprise: Tensor, weights: Tensor, counts: Tensor, reach: float
) -> None:
    """The range of held-out points' surprise, and the class prior from the counts, (C,)."""
    median, high, top = quantile(surprise, weights, 0.5, _ORDINARY, 0.999)
    trust.typical.copy_(median)
    trust.spread.copy_((high - median).clamp_min(0.1))
    beyond = trust.unfamiliarity(top + _FAR_MARGIN * (1 - reach)) + 2
    trust.far.copy_(beyond.clamp_min(trust.far))
    # A few places show their own mix of classes, so the prior is then shrunk to the uniform one.
    trust.prior.copy_((counts / counts.mean()).lerp(torch.ones_like(counts), 1 - 0.99 * reach))


def fit_reference(trust: Trust, clean: Scored, reach: float, sized: bool) -> Signs:
    """The usual signs of a scan, and the gate. Returns those of the held-out scans."""
    mean, count = clean.residuals
    trust.center.copy_(count @ mean / count.sum().clamp_min(1))
    others = (clean.folds[:, None] != clean.folds) * count
    total = others.sum(1, keepdim=True)
    signs = clean.signs(trust, (others @ mean / total).where(total > 0, trust.center))
    values, weights = signs.stacked(), clean.layout.total(torch.ones_like(clean.terms.surprise))
    usual, high = torch.stack([quantile(v, weights, 0.5, _ORDINARY) for v in values.T], 1)
    least = values.new_tensor(LEAST_DEVIATION) * (3 - 2 * reach)
    trust.deviation.copy_(((high - usual) / 1.28).maximum(least))
    trust.usual.copy_(usual)
    if not sized:
        trust.usual[2] = NEVER
    trust.validated.copy_(high[0].exp() * (1 + _GATE_MARGIN * reach))
    return signs


def fit_strengths(
    readout: Readout,
    present: Tensor,
    parts: Sequence[tuple[Scored, Signs, Tensor]],
    reach: float,
) -> None:
    """θ and t₂, by the log loss on clean and disturbed scans. The median scan never fades.

    Args:
        parts: Scans, their signs, and the model's log-probabilities of their points undisturbed,
            which are the targets of points that have no label. The clean scans come first.
    """
    classes, config, columns, scans = len(present), readout.config, [], 0
    for scored, signs, clean in parts:
        rows, terms = scored.rows, scored.terms
        index = ((rows.labels < classes) & terms.real).nonzero()[:, 0]
        index = index[:: 1 + len(index) * classes // _VALUES]
        ids = scored.layout.scan_ids(index.device)[index]
        reading = readout.weigh(terms.select(index), signs, present, _listed(ids, signs))
        target = F.one_hot(rows.labels[index], classes).float()
        if clean.shape[1]:
            target = target.where(rows.known[index, None] > 0, clean[index].float().exp())
        surprise = reading.terms.surprise
        covered = torch.ones_like(surprise) * reading.terms.covered
        columns.append((reading.log_q, surprise, covered, target, ids + scans, *signs))
        scans += len(signs.size)
    log_q, surprise, covered, target, ids, *rest = map(torch.cat, zip(*columns, strict=True))
    if not len(target):
        return
    signs, trial, held_out = Signs(*rest), copy.deepcopy(readout.trust), parts[0][1]
    # With no allowance for chance, which a larger scan than these would not get.
    ordinary = held_out._replace(size=held_out.size + torch.inf).harmful()
    usual = ordinary.median(0).values
    least = torch.stack([usual[0] * LEAST_DEVIATION[0], *[0 * usual[0] + LEAST_DEVIATION[1]] * 2])
    unit = F.pad(1 / ordinary.std(0, correction=0).maximum(least), (1, 0), value=1)
    of_density = config.density and config.scan_doubt
    unit *= unit.new_tensor([config.density, config.scan_doubt, of_density, of_density])
    valid = readout.valid if terms.model is not None else present

    def install(trust: Trust, strengths: Tensor, margin: Tensor) -> None:
        limit = strengths[1:] @ usual + margin.square()
        trust.strengths, trust.limits = strengths, torch.stack([trust.limits[0].detach(), limit])

    def loss(roots: Tensor, margin: Tensor) -> Tensor:
        install(trial, unit * roots.square(), margin)
        excess = trial.excess(surprise, covered, signs, _listed(ids, signs))
        probs = trial(log_q, surprise, excess, valid)[0]
        return _RIDGE * roots.pow(4).sum() - (target * (probs + 1e-5).log()).sum(1).mean()

    roots, margin = minimise(loss, torch.full_like(unit, 0.5), unit.new_tensor(0.5), steps=25)
    install(readout.trust, reach * unit * roots.square(), margin)


def _listed(ids: Tensor, signs: Signs) -> Layout:
    return Layout(ids.shape, len(signs.size), ids)
