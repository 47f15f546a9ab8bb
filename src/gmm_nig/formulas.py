# mypy: allow-untyped-defs
# Triton gives annotations a meaning of its own, so the formulas carry none.
"""The weights and the formulas of the density and the readout, for one point and one class.

Torch, Numba and Triton all run this code: each back end `bind`s it to its own `ops`, and then only
moves data. `w` holds the weights that all classes share, and `v` those of one class.

    d  the class's log-density, less the point's largest     h  the model's log-probability
    u  the point's surprise, in units of the fit's           π  the class prior
"""

import math
from collections.abc import Callable
from operator import getitem as at
from types import FunctionType, ModuleType
from typing import Any

import torch

ops: Any = None  # log, exp, sqrt, abs, sigmoid, maximum, minimum and where

NEVER = 1e6  # a limit that nothing reaches
LOG_FLOOR = -1e4  # stands in for log 0
HUGE = 2.0**60  # its square still fits float32
SMOOTHING = 1e-4  # keeps a neighbourhood from ruling a class out
SCALES = 3  # of the neighbourhoods
WINDOWS = 3, 7, 21  # pixels
VOXELS = 0.3, 1.0, 3.0  # as multiples of the middle one
STAGGER = 0.0, 0.5, 0.0  # in cells, so that the voxels' faces do not coincide
LEAST_SHIFT = 0.01  # a tenth of a class's deviation, squared
EXTRAPOLATED = 0.1  # the slope of the fade beyond its knee
STANDARD_ERRORS = 2.0  # by which a mean over a scan's points may differ by chance

# Each weight's value before a fit. Saved states hold them in this order, so only ever append.
SHARED: list[float] = []
CLASSWISE: list[float] = []


def _weight(table: list[float], *values: float) -> int:
    table += values
    return len(table) - len(values)


# The evidence. The base is what a scan gets when it is too far from the fit's for the rest.
MODEL = _weight(CLASSWISE, 1)
DENSITY = _weight(CLASSWISE, 0)
BIAS = _weight(CLASSWISE, 0)
CONTEXT = _weight(SHARED, 0, 0, 0)
BASE_MODEL = _weight(SHARED, 1)
BASE_DENSITY = _weight(SHARED, 0)
BASE_CONTEXT = _weight(SHARED, 0, 0, 0)
BASE_BIAS = _weight(CLASSWISE, 0)
VALIDATED = _weight(SHARED, 0)  # the shift up to which the fitted weights were checked
CELLS = _weight(SHARED, *(1 / size for size in VOXELS))  # 1 / each voxel's side

# The labels.
KEEP_LABELS = _weight(SHARED, 0)
LABEL_OFFSET = _weight(CLASSWISE, 0)

# The classes, which `Readout.restrict` keeps in step.
VALID = _weight(CLASSWISE, 1)  # gets a probability
PRESENT = _weight(CLASSWISE, 0)  # is valid and has statistics
FREQUENCY = _weight(CLASSWISE, 1)
PRIOR = _weight(CLASSWISE, 0)  # the frequency, normalised over the valid classes

# The fade.
TYPICAL = _weight(SHARED, 1.4)  # the median surprise
SPREAD = _weight(SHARED, 1)  # from there to its 90th percentile
FAR = _weight(SHARED, 4)  # the u beyond which only the prior is left
CEILING = _weight(SHARED, 0.999)
CONFLICT_CAP = _weight(SHARED, 5)  # nats, so that a few points cannot speak for a scan
POINT_STRENGTH = _weight(SHARED, 0)
SHIFT_STRENGTH = _weight(SHARED, 0)
LEVEL_STRENGTH = _weight(SHARED, 0)
CONFLICT_STRENGTH = _weight(SHARED, 0)
MIN_ENTROPY_STRENGTH = _weight(SHARED, 0)
SCAN_LIMIT = _weight(SHARED, 0)

# The fit's own scans.
USUAL_SHIFT = _weight(SHARED, NEVER)  # its logarithm
SHIFT_DEVIATION = _weight(SHARED, 1)
USUAL_LEVEL = _weight(SHARED, 0)
LEVEL_DEVIATION = _weight(SHARED, 0.25)
USUAL_CONFLICT = _weight(SHARED, 0)
USUAL_MIN_ENTROPY = _weight(SHARED, 0)
WHOLE_SIZE = _weight(SHARED, 0)  # real points, below which a scan counts as a block of one

# The novelty.
SURPRISE_WEIGHT = _weight(SHARED, 1)
ENERGY_WEIGHT = _weight(SHARED, 0)
MIXING_WEIGHT = _weight(SHARED, 0)
CONTRAST_WEIGHT = _weight(SHARED, 0)
NOVELTY_OFFSET = _weight(SHARED, 0)
NOVELTY_MARGIN = _weight(SHARED, 0)

# For the report and the alarm.
TEMPERATURE = _weight(SHARED, 1)  # what the same data gave softmax(h / T)
USUAL_SIZE = _weight(SHARED, 0)  # real points; 0 if it is not known
USUAL_DOUBT = _weight(SHARED, NEVER)
DOUBT_DEVIATION = _weight(SHARED, 1)
USUAL_ALARM = _weight(SHARED, 0)
ALARM_DEVIATION = _weight(SHARED, 1)

KNEE = _weight(SHARED, NEVER)  # the severity beyond which the fade is extrapolated
MIX_WEIGHT = _weight(SHARED, 0)  # of a trusted scan's own mix of classes, in its prior

ROW = len(CLASSWISE)


# The density: log p = offset − exponent·Σ log(1 + t²), with t = (z − μ)·inverse_scale.


def score(offset, exponent, total):
    return offset - exponent * total


def log1p(q):
    """log(1 + q), with the part of q that the sum rounds away added back."""
    rounded = 1.0 + q
    return ops.log(rounded) + (q - (rounded - 1.0)) / rounded


def log_factor(z, mean, inverse_scale):
    """log(1 + t²), for any finite t."""
    t = ops.abs((z - mean) * inverse_scale)
    bounded = ops.minimum(t, HUGE)
    return log1p(bounded * bounded) + 2.0 * ops.log(ops.maximum(t * (1.0 / HUGE), 1.0))


def times_factor(q, z, mean, inverse_scale):
    """(1 + q)(1 + t²) − 1, so that many factors share one logarithm. It can overflow."""
    t = (z - mean) * inverse_scale
    return q + (t * t) * (q + 1.0)


def scaled_factor(z, mean, variance):
    """(1 + t²)·variance, for variance = inverse_scale⁻². The quickest, but only for a small ν."""
    gap = z - mean
    return gap * gap + variance


def slope(z, mean, inverse_scale):
    """∂ log(1 + t²) / ∂z, halved. It squares nothing, so it cannot overflow."""
    t = (z - mean) * inverse_scale
    return inverse_scale / (t + 1.0 / t)


# What each point adds to its scan's sums. `covered` is the share of exp(h) on present classes.


def surprise_of(top, width):
    """From the point's largest log-density."""
    return top * (-1.0 / width)


def unfamiliarity(w, surprise):
    return (surprise - at(w, TYPICAL)) / at(w, SPREAD)


def contributions(w, surprise, covered, disagreement):
    """Whether the point counts in the mean residual; its level; and its conflict.

    `disagreement` is −Σ_c exp(h)·d: how far the density is from agreeing with the model.
    """
    u = unfamiliarity(w, surprise)
    level = ops.minimum(ops.maximum(u, -1.0), 1.0) * covered
    return (
        ops.where(u < at(w, FAR), 1.0, 0.0),
        level,
        ops.minimum(disagreement, at(w, CONFLICT_CAP)),
    )


# The scan as a whole.


def whole_variance(w, size):
    """The variance of the means of one of the fit's scans, as a share of that of a smaller one.

    Nearby points resemble each other, so it falls only as 1/√size (Fairfield Smith's law).
    """
    points = ops.maximum(size, 1.0)
    return ops.sqrt(points / ops.maximum(points, at(w, WHOLE_SIZE)))


def statistics(w, square, near, level, conflict, min_entropy, size):
    """A scan's shift and its three means, on the scale of the fit's scans.

    `square` is the mean square of its mean residual z − Σ_c exp(h)·μ_c over `near` points. The
    next three are sums over its `size` points; the min-entropy of a point is −max h.
    """
    variance, points = whole_variance(w, size), ops.maximum(size, 1.0)
    chance = STANDARD_ERRORS * STANDARD_ERRORS / ops.maximum(near, 1e-6)
    shift = ops.maximum(square - chance, 0.0) * variance + LEAST_SHIFT
    own, rest = ops.sqrt(variance) / points, 1.0 - ops.sqrt(variance)
    level = own * level + rest * at(w, USUAL_LEVEL)
    conflict = own * conflict + rest * at(w, USUAL_CONFLICT)
    return shift, level, conflict, own * min_entropy + rest * at(w, USUAL_MIN_ENTROPY)


def gate(w, shift):
    """The share of the fitted weights in the evidence; the base has the rest."""
    return ops.minimum(
        ops.maximum(1.0 + 2.0 * ops.log(at(w, VALIDATED) / shift + 1e-30), 0.0), 1.0
    )


def severity(w, shift, level, conflict, min_entropy, size):
    """How far the weighted sum of the scan's statistics is above its limit."""
    chance = STANDARD_ERRORS / ops.sqrt(ops.maximum(size, 1.0))
    total = at(w, SHIFT_STRENGTH) * shift + at(w, LEVEL_STRENGTH) * (level - chance)
    total += at(w, CONFLICT_STRENGTH) * (conflict - chance)
    total += at(w, MIN_ENTROPY_STRENGTH) * (min_entropy - chance)
    return ops.maximum(total - at(w, SCAN_LIMIT), 0.0)


def scan_excess(w, shift, level, conflict, min_entropy, size):
    """The scan's part of 1/β − 1."""
    own = severity(w, shift, level, conflict, min_entropy, size)
    return own - (1.0 - EXTRAPOLATED) * ops.maximum(own - at(w, KNEE), 0.0)


def drift(w, shift, level, size):
    """The most deviations by which log shift or the level is above that of the fit's scans."""
    variance = at(w, LEVEL_DEVIATION) * at(w, LEVEL_DEVIATION) + 1.0 / ops.maximum(size, 1.0)
    moved = (ops.log(shift) - at(w, USUAL_SHIFT)) / at(w, SHIFT_DEVIATION)
    return ops.maximum(moved, (level - at(w, USUAL_LEVEL)) / ops.sqrt(variance))


def verdict(w, square, near, level, conflict, min_entropy, size):
    """The scan's `gate`, `scan_excess` and `drift`, from its sums."""
    shift, level, conflict, min_entropy = statistics(
        w, square, near, level, conflict, min_entropy, size
    )
    excess = scan_excess(w, shift, level, conflict, min_entropy, size)
    return gate(w, shift), excess, drift(w, shift, level, size)


def doubt(accuracy):
    """The log-odds of an error, from a scan's mean confidence."""
    return ops.log((1.001 - accuracy) / (accuracy + 0.001))


def alarm_score(w, accuracy, drift, size):
    """The greater of a scan's doubt and drift, in the deviations of the fit's places."""
    doubted = (doubt(accuracy) - at(w, USUAL_DOUBT)) / at(w, DOUBT_DEVIATION)
    greater = ops.maximum(doubted * ops.sqrt(whole_variance(w, size)), drift)
    return (greater - at(w, USUAL_ALARM)) / at(w, ALARM_DEVIATION)


# The evidence: q = softmax(`own_logit` + Σ over the scales of `context_logit`).


def own_logit(w, v, share, h, d, correction):
    """`share` is the scan's `gate`, and `correction` is the class's row of R·z."""
    fitted = at(v, MODEL) * h + at(v, DENSITY) * d + correction + at(v, BIAS)
    base = at(w, BASE_MODEL) * h + at(w, BASE_DENSITY) * d + at(v, BASE_BIAS)
    return share * fitted + (1.0 - share) * base


def context_of(mean):
    """From the mean of exp(h) over a neighbourhood."""
    return ops.log(mean + SMOOTHING)


def context_logit(w, scale, share, context):
    return (share * at(w, CONTEXT + scale) + (1.0 - share) * at(w, BASE_CONTEXT + scale)) * context


def log_evidence(v, logit, normaliser, log_covered, h):
    """log q. A class with no statistics keeps the model's probability; the others share the rest.

    `normaliser` is log Σ exp(logit) over the present classes.
    """
    own = ops.maximum(logit - normaliser, LOG_FLOOR) + log_covered
    return at(v, PRESENT) * own + (1.0 - at(v, PRESENT)) * h


def preference(w, v, model_logit, log_q):
    """The label is the class for which this is largest."""
    kept = at(w, KEEP_LABELS) * ops.maximum(model_logit, -3e38)
    return kept + (1.0 - at(w, KEEP_LABELS)) * log_q + at(v, LABEL_OFFSET)


# The fade: p = (1 − g)·softmax(`faded_logit`) + g·π.


def fade(w, surprise, covered, excess):
    """β, g and the trust of a point, given its `scan_excess`."""
    u = unfamiliarity(w, surprise)
    beta = 1.0 / (1.0 + at(w, POINT_STRENGTH) * ops.maximum(u - 1.0, 0.0) * covered + excess)
    lost = at(w, CEILING) * ops.sigmoid(2.0 * (u - at(w, FAR)))
    return beta, lost, (1.0 - lost) * beta


def scan_prior(w, v, excess, mix):
    """log π′ = log(π + β²·mix), with the scan's β and its mean of exp(h) over near points.

    π alone would pull a forest towards the classes of the fit's towns. The scan's own mix weighs
    as its trust squared, as a view does in `Fusion`.
    """
    weight = at(w, MIX_WEIGHT) / ((1.0 + excess) * (1.0 + excess))
    return ops.log(ops.maximum(at(v, PRIOR) + weight * mix, 1e-37))


def faded_logit(beta, log_prior, log_q):
    """log of π′·(q/π′)^β."""
    return log_prior + beta * (log_q - log_prior)


def probability(v, lost, faded):
    return (1.0 - lost) * faded + lost * at(v, PRIOR)


def entropy_term(p):
    return p * (0.0 - ops.log(ops.maximum(p, 2e-38)))


# The novelty, from the middle scale's neighbourhood.


def novelty_terms(own, mean, context):
    """A class's part of the entropy of the neighbourhood, and of the point's contrast with it."""
    gap = context_of(own) - context
    return (mean + SMOOTHING) * (0.0 - context), gap * gap


def log_contrast(contrast, classes):
    return ops.log(contrast * (1.0 / classes) + 0.05)


def novelty(w, surprise, energy, mixing, contrast):
    """Logits grow with the features, so the sum may not fall far below the surprise alone."""
    total = at(w, SURPRISE_WEIGHT) * surprise + at(w, ENERGY_WEIGHT) * energy
    total += at(w, MIXING_WEIGHT) * mixing + at(w, CONTRAST_WEIGHT) * contrast
    return ops.maximum(total + at(w, NOVELTY_OFFSET), surprise - at(w, NOVELTY_MARGIN))


def tempering(width: int) -> float:
    """The weight that a log-density over this many correlated features roughly deserves."""
    return min(1.0, 2 / math.sqrt(width))


def bind(
    compile: Callable[[Any], Any] = lambda formula: formula,
    constant: Callable[[Any], Any] = lambda value: value,
    **names: Any,
) -> Any:
    """This module for one back end, with its own `ops` and any other `names` replaced."""
    bound = ModuleType(__name__)
    for name, value in globals().items():
        if isinstance(value, FunctionType) and not value.__annotations__:
            value = compile(FunctionType(value.__code__, vars(bound)))
        vars(bound)[name] = constant(value) if isinstance(value, int | float) else value
    vars(bound).update(names)
    return bound


class _Torch:
    log, exp, sqrt, abs, sigmoid = torch.log, torch.exp, torch.sqrt, torch.abs, torch.sigmoid
    maximum, minimum, where = torch.clamp_min, torch.clamp_max, torch.where


# As it stands, the module takes tensors.
ops = _Torch
