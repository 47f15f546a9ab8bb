"""Hands the readout's buffers and constants to the kernels, which repeat its formulas."""

from torch import Tensor

from .. import kernels
from ..bayes.mixture import ClassMixture
from ..prediction import Prediction
from ..support.layout import Layout
from .evidence import Evidence
from .neighbourhoods import kernel_points
from .novelty import CONTRAST_FLOOR, NoveltyScore
from .terms import LOG_FLOOR, SMOOTHING
from .trust import FAR_SLOPE, GATE_SLOPE, LEAST_SHIFT, MOST_CONFLICT, NOISE, Trust

__all__ = ["predict"]


def predict(
    parts: tuple[ClassMixture, Evidence, Trust, NoveltyScore],
    valid: Tensor,
    shortlist: int,
    features: Tensor,
    logits: Tensor | None,
    layout: Layout,
) -> Prediction:
    """`Readout.forward` with no gradient, where `kernels.is_fused`."""
    mixture, evidence, trust, novelty = parts
    weights = kernels.Weights(
        valid=valid,
        known=mixture.known,
        means=mixture.class_means(),
        model_weight=evidence.model_weight,
        density_weight=evidence.density_weight,
        context_weight=evidence.context_weight,
        correction=evidence.correction,
        bias=evidence.bias,
        base=evidence.base,
        log_frequency=evidence.log_frequency,
        typical=trust.typical,
        spread=trust.spread,
        far=trust.far,
        ceiling=trust.ceiling,
        limits=trust.limits,
        strengths=trust.strengths,
        prior=trust.prior,
        center=trust.center,
        validated=trust.validated,
        usual=trust.usual,
        deviation=trust.deviation,
        clues=novelty.weights,
        clue_offset=novelty.offset,
        margin=novelty.margin,
    )
    constants = kernels.Constants(
        *(evidence.alone, LOG_FLOOR, SMOOTHING, CONTRAST_FLOOR),
        *(LEAST_SHIFT, NOISE, FAR_SLOPE, GATE_SLOPE, MOST_CONFLICT),
    )
    points, density = kernel_points(layout), mixture.density()
    return Prediction(
        *kernels.predict(features, logits, points, density, weights, constants, shortlist)
    )
