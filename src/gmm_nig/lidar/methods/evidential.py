"""Evidential deep learning (Sensoy et al., 2018)."""

import math

from torch import Tensor
from torch.nn import functional as F

from gmm_nig.lidar.config import Config
from gmm_nig.lidar.methods.base import Method
from gmm_nig.lidar.samples import IGNORE

__all__ = ["Evidential"]

_MAX_LOG_EVIDENCE = 10.0  # beyond this, lgamma's differences cancel in float32


class Evidential(Method):
    """A Dirichlet over the classes, with α = 1 + exp(logits).

    Its mean α / Σα takes the shared loss. KL(Dir(α̃) ‖ Dir(1)), where α̃ has the true class's
    evidence removed, is added with a weight that grows to ``kl_weight`` over half of the run.
    Novelty is the log of the vacuity C / Σα.
    """

    def __init__(self, config: Config, kl_weight: float = 0.01) -> None:
        super().__init__(config)
        self.kl_weight = kl_weight

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        log_alpha = F.softplus(self.net(images).float())
        return log_alpha, math.log(self.classes) - log_alpha.logsumexp(1)

    def loss(self, images: Tensor, labels: Tensor, step: int) -> Tensor:
        log_alpha = F.softplus(self.net(images).float())
        known = labels != IGNORE
        misleading = log_alpha.movedim(1, -1)[known].scatter(1, labels[known].unsqueeze(1), 0)
        kl = _kl_to_uniform(misleading.clamp_max(_MAX_LOG_EVIDENCE).exp())
        weight = self.kl_weight * min(1, 2 * step / self.config.steps)
        return self.discriminative(log_alpha, labels) + weight * kl.sum() / max(len(kl), 1)


def _kl_to_uniform(alpha: Tensor) -> Tensor:
    """KL(Dir(α) ‖ Dir(1)) for each row of α, (N, C)."""
    total, classes = alpha.sum(1), alpha.shape[1]
    each = ((alpha - 1) * alpha.digamma() - alpha.lgamma()).sum(1)
    return each + total.lgamma() - (total - classes) * total.digamma() - math.lgamma(classes)
