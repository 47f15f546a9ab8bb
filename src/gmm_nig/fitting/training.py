"""The head's two parts of a training step: the loss, and the update of what has no gradient."""

import torch.nn.functional as F
from torch import Tensor

from ..bayes.mixture import ClassMixture
from ..losses import discriminative_term, generative_term
from ..readout import Readout
from ..support.collectives import Ranks
from ..support.points import by_class, rows, some_positions
from ..support.precision import full_precision
from .online import OnlineWeights
from .reader import Pass

__all__ = ["due", "joint_loss", "learn"]

_LONGEST_GAP = 31  # between updates; a prime, so that a cycling loader shows every batch
_POINTS = 4096  # of a batch, for the generative loss and for the base evidence


def due(updates: int) -> bool:
    """Whether this update takes its batch: the first 16, then 8 for each doubling."""
    return updates % min(2 ** max(updates.bit_length() - 4, 0), _LONGEST_GAP) == 0


def joint_loss(
    mixture: ClassMixture,
    features: Tensor,
    logits: Tensor,
    fine: Tensor,
    coarse: Tensor,
    weight: Tensor | None,
) -> Tensor:
    """λ·generative + (1 − λ)·(Lovász + focal), for the two results of `Targets`."""
    config, ignore = mixture.config, mixture.num_classes
    some = some_positions(len(coarse), _POINTS, coarse.device)
    density = mixture.log_density(rows(features, some))
    own = coarse[some]
    generative = generative_term(density, own, own == ignore) / mixture.width
    if fine.shape[1:] != logits.shape[2:]:
        logits = F.interpolate(logits, fine.shape[1:], mode="bilinear", align_corners=False)
    rest = discriminative_term(logits, fine, fine == ignore, config.focal_gamma, weight)
    return rest.lerp(generative, config.generative_weight)


def learn(
    mixture: ClassMixture,
    readout: Readout,
    online: OnlineWeights,
    batch: Pass,
    labels: Tensor,
    counts: Tensor,
    ranks: Ranks,
) -> None:
    """A step on the base evidence's weights while the batch is new, and then one of EM.

    Args:
        labels: Flat, with C for the points to pass over.
        counts: The batch's points and evidence of each class, (2, C).
    """
    (features, logits, layout), config, evidence = batch, mixture.config, readout.evidence
    with full_precision(features):
        if config.scaling and logits is not None:
            some = some_positions(len(labels), _POINTS, labels.device)
            terms = readout.terms_at(mixture, features, logits.detach(), layout, some)
            used = readout.used_terms(layout)
            evidence.base.copy_(online(terms, labels[some], readout.valid, used, ranks))
        mixture.step(*by_class(features, labels, counts[0], config.update_points), counts, ranks)
        if config.scaling:
            points = mixture.points.clamp_min(1)
            evidence.log_frequency.copy_((points / points.max()).log())
