"""Fitting the trust: what ordinary scans look like, and how far to fade in disturbed ones."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import formulas as f
from ..bayes.student_t import student_t_quantile
from ..kernels import Weights
from ..kernels.plain import readout as steps
from ..readout import Readout
from ..support.trees import map_tensors
from .evidence import Targets, quantile
from .folds import Folds, Scans
from .places import next_scan
from .sample import Rows
from .weights import SHARES, best_share, minimise

LEAST_DEVIATION = 0.5, 0.05  # among places: of log shift, and of a scan's other statistics
_LEAST_DOUBT_DEVIATION = 0.2
_FAR_MARGIN = 2.5  # nats a feature, by which one place may understate the surprise of the next
_GATE_MARGIN = 1.5  # on the largest shift of the fit's scans
_MOST_POINT_STRENGTH = 0.4
TOLERATED = 0.005, 0.03  # the least and most by which the fade may raise a clean place's NLL
_COVERED = 0.9  # the share of the model's probability that the mixture's classes must have
_RIDGE = 0.3  # on the strengths, with each statistic in its own deviations
BELOW_KNEE = 2 / 3  # the share of the disturbed scans that are faded in full
MIX_WEIGHT = 1.0  # a trusted scan's own mix of classes counts as much as the fit's
_BETAS = 17  # from 0 to 1, at which each scan's loss is tabulated
_VALUES = 1 << 19  # points × classes, of the clean scans and of the disturbed ones
_NOVELTY_SHARES = 1 / 6, 3 / 6, 1 / 6, 1 / 6  # of its four parts, each in its own deviations
_NOVELTY_MARGIN = 3.0  # deviations
_STRENGTHS = slice(f.SHIFT_STRENGTH, f.MIN_ENTROPY_STRENGTH + 1)


def fit_range(w: Tensor, surprise: Tensor, weights: Tensor, places: float) -> None:
    """The range of held-out points' surprise, (N,), from so many places that have every class."""
    median, high, top = quantile(surprise, weights, 0.5, 0.9, 0.999)
    w[f.TYPICAL], w[f.SPREAD] = median, (high - median).clamp_min(0.1)
    w[f.FAR].clamp_(min=f.unfamiliarity(w, top + _FAR_MARGIN / places) + 2)


def fit_novelty(w: Tensor, terms: steps.Terms, ordinary: Tensor) -> None:
    """Put the parts of the novelty on the scale of the surprise, from the ordinary points."""
    if len(parts := torch.cat(steps.novelty_parts(terms), 1)[ordinary]) > 1:
        deviation, mean = torch.std_mean(parts, 0)
        shares = mean.new_tensor(_NOVELTY_SHARES) * (deviation > 1e-4)
        weights = shares * deviation[0] / deviation.clamp_min(1e-4)
        w[f.SURPRISE_WEIGHT : f.CONTRAST_WEIGHT + 1] = weights
        w[f.NOVELTY_OFFSET] = mean[0] - weights @ mean
        w[f.NOVELTY_MARGIN] = _NOVELTY_MARGIN * deviation[0]


def fit_reference(weights: Weights, folds: Folds, clean: Scans) -> steps.Statistics:
    """The usual scan. Returns the statistics of the fit's own, each held out."""
    w, (residual, _, near, *_) = weights.shared, clean.sums
    weights.residual.copy_(near.T[0] @ residual / near.sum().clamp_min(1))
    others = (clean.folds[:, None] != clean.folds) * near.T
    total = others.sum(1, keepdim=True)
    found = folds.statistics(
        clean, w, (others @ residual / total).where(total > 0, weights.residual)
    )
    values = torch.cat([found.shift.log(), found.level], 1)
    usual, deviation = next_scan(values, clean.places, w.new_tensor(LEAST_DEVIATION))
    w[f.USUAL_SHIFT], w[f.USUAL_LEVEL] = usual
    w[f.SHIFT_DEVIATION], w[f.LEVEL_DEVIATION] = deviation
    w[f.USUAL_CONFLICT], w[f.USUAL_MIN_ENTROPY] = found.conflict.mean(), found.min_entropy.mean()
    w[f.USUAL_SIZE], w[f.WHOLE_SIZE] = found.size.median(), found.size.min()
    w[f.VALIDATED] = found.shift.max() * _GATE_MARGIN ** (folds.places.number > 1)
    return found


def fit_point_fade(
    weights: Weights, terms: steps.Terms, log_q: Tensor, points: Targets, places: int
) -> None:
    """How far to fade surprising points in an ordinary scan: as far as the places agree on it."""

    def faded(share: float) -> Tensor:
        weights.shared[f.POINT_STRENGTH] = share * _MOST_POINT_STRENGTH
        return steps.faded(terms, weights, log_q, torch.zeros(()))[0].T

    faded(SHARES[best_share(map(faded, SHARES), *points[1:], places)])


def fit_scan_fade(
    weights: Weights,
    clean: tuple[Scans, steps.Statistics, Tensor],
    disturbed: tuple[Scans, steps.Statistics, Tensor],
    has_density: bool,
    has_logits: bool,
    gain: float,
) -> None:
    """The strengths and the limit, by the log loss on clean and disturbed scans.

    The limit then rises until the fade costs no clean place more than the evidence gained: neither
    one of the fit's, nor on average the next, whose statistics are Student-t. Beyond most
    disturbed scans the fade flattens, since a new place can look as unusual and do little harm.

    Args:
        clean, disturbed: Scans, their statistics, and the model's log-probabilities of their
            points undisturbed, which are the targets of points with no label.
        gain: The share by which the evidence lowered the held-out NLL.
    """
    w, places = weights.shared, clean[0].places
    w[f.MIX_WEIGHT] = MIX_WEIGHT
    # A mixture that lacks common classes mistakes a new mix of classes for a shift.
    whole = bool(steps.covered_by(clean[0].terms, weights).mean() > _COVERED)
    # The conflict varies too much among clean places. Only heads of format 2 weigh it.
    wanted = torch.tensor([whole, whole and has_density, False, has_logits])
    curves = [_curves(weights, *part) for part in (clean, disturbed)]
    values = [torch.cat(part[1][:-1], 1) for part in (clean, disturbed)]
    least = w.new_full((4,), LEAST_DEVIATION[1])
    least[0] = LEAST_DEVIATION[0] * values[0][:, 0].mean()
    usual, deviation = next_scan(values[0], places, least)
    values = [(each - usual) / deviation * wanted for each in values]

    # The strengths start where a typical disturbed scan is half faded.
    scale = values[1].abs().mean(0).clamp_min(1)

    def loss(roots: Tensor, root: Tensor) -> Tensor:
        strengths, pairs = roots.square() / scale, zip(curves, values, strict=True)
        each = [_at(curve, x @ strengths - root.square()).mean() for curve, x in pairs]
        return sum(each) / 2 + _RIDGE * strengths.square().sum()

    roots, root = minimise(loss, torch.full_like(usual, 0.5), w.new_tensor(0.5), steps=40)
    strengths, limit = roots.square() / scale * wanted, root.square()
    own, count = values[0] @ strengths, len(places.unique())
    spread = next_scan(own[:, None], places, strengths.norm()[None] + 1e-6)[1]
    drawn = spread * w.new_tensor([student_t_quantile((n + 0.5) / 32, count) for n in range(32)])
    mean = curves[0].mean(0, keepdim=True).expand(len(drawn), -1)

    def harm(limit: Tensor) -> Tensor:
        faded = places.bincount(_at(curves[0], own - limit)), _at(mean, drawn - limit).mean()[None]
        before = places.bincount(curves[0][:, -1]), mean[0, -1:]
        return (torch.cat(faded) / torch.cat(before).clamp_min(1e-9)).max() - 1

    while harm(limit) > min(max(gain, TOLERATED[0]), TOLERATED[1]):
        limit = limit + spread[0] / 16
    w[_STRENGTHS] = strengths / deviation
    w[f.SCAN_LIMIT] = w[_STRENGTHS] @ usual + limit
    w[f.KNEE] = (values[1] @ strengths - limit).quantile(BELOW_KNEE).relu()


def fit_alarm(w: Tensor, accuracy: Tensor, statistics: steps.Statistics, places: Tensor) -> None:
    """From the expected accuracy of held-out scans, (G, 1)."""
    usual, deviation = next_scan(f.doubt(accuracy), places, w.new_tensor([_LEAST_DOUBT_DEVIATION]))
    w[f.USUAL_DOUBT], w[f.DOUBT_DEVIATION] = usual[0], deviation[0]
    scores = f.alarm_score(w, accuracy, statistics.drift(w), statistics.size)
    usual, deviation = next_scan(scores, places, w.new_ones(1))
    w[f.USUAL_ALARM], w[f.ALARM_DEVIATION] = usual[0], deviation[0]


def recentre(weights: Weights, folds: Folds, rows: Rows, readout: Readout) -> None:
    """Make these scans the ordinary ones, to which the fitted weights apply unfaded."""
    w, surprise = weights.shared, folds.scans(rows, readout).terms.surprise
    median, high = surprise.quantile(w.new_tensor([0.5, 0.9]))
    w[f.TYPICAL].clamp_(min=median)
    w[f.SPREAD].clamp_(min=high - median)
    sums = folds.scans(rows, readout).sums  # again, since fewer points are now far
    total = sums.near.sum().clamp_min(1)
    step = sums.near.T[0] @ sums.residual / total - weights.residual
    # James and Stein: a mean over few points moves the centre only as far as it beats chance.
    step *= (1 - 1 / (total * step.square().mean())).relu()
    weights.residual.add_(step)
    found = sums.statistics(w, weights.residual)
    shift, level, *_, size = found
    # So is every scan that is nearer to the new centre than to the old.
    widest = shift.max().maximum(step.square().mean() / 4)
    w[f.VALIDATED].clamp_(min=widest if rows.model.shape[1] else f.NEVER)
    w[f.SCAN_LIMIT] += f.severity(w, widest, *found[1:]).max()
    w[f.USUAL_SHIFT].clamp_(min=shift.log().median())
    w[f.USUAL_LEVEL].clamp_(min=level.median())
    w[f.USUAL_SIZE] = size.median()


def _curves(
    weights: Weights, scans: Scans, statistics: steps.Statistics, undisturbed: Tensor
) -> Tensor:
    """Each scan's mean loss as its 1 / (1 + excess) goes from 0 to 1, (G, _BETAS)."""
    classes, rows, count = len(weights.classwise), scans.rows, scans.layout.num_scans
    index = (rows.labels < classes).nonzero()[:, 0]
    index = index[:: 1 + len(index) * classes // _VALUES]
    terms = map_tensors(lambda values: values[index], scans.terms)
    ids = scans.layout.scan_ids(index.device)[index]
    log_q = steps.evidence(terms, weights, f.gate(weights.shared, statistics.shift)[ids])
    target = F.one_hot(rows.labels[index], classes).float()
    if undisturbed.shape[1]:
        target = target.where(rows.known[index, None] > 0, undisturbed[index].float().exp())
    sums, mix = [], scans.sums.mix[ids]
    for beta in torch.linspace(1e-3, 1, _BETAS):
        probs = steps.faded(terms, weights, log_q, 1 / beta - 1, mix)[0]
        sums.append(ids.bincount(-(target * (probs + 1e-5).log()).sum(1), count))
    return (torch.stack(sums, 1) / ids.bincount(minlength=count).clamp_min(1)[:, None]).float()


def _at(curves: Tensor, excess: Tensor) -> Tensor:
    """Each curve at an excess, (G,), which counts from 0 up."""
    place = (_BETAS - 1) / (1 + excess.relu()[:, None])
    below = place.long().clamp_max(_BETAS - 2)
    return curves.gather(1, below).lerp(curves.gather(1, below + 1), place - below)[:, 0]
