"""The paper's two heads: Bayes' rule on the predictive densities, and nothing more."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

from gmm_nig import PUBLISHED, GMMNIGHead, HeadConfig, NIWPosterior
from gmm_nig.bayes.mixture import ClassMixture
from gmm_nig.bayes.moments import Moments
from gmm_nig.lidar.backbones.layers import FEATURES
from gmm_nig.lidar.config import Config
from gmm_nig.lidar.methods.base import Method
from gmm_nig.lidar.samples import IGNORE
from gmm_nig.support.points import flat, unflat
from gmm_nig.support.precision import TINY, full_precision

__all__ = ["PUBLISHED_NIW", "NIWMixture", "Published"]

# Correlations that follow the features slow the training, and a wider prior shrinks them.
PUBLISHED_NIW = replace(PUBLISHED, prior_scale=80.0)


class Published(Method):
    """GMM-NIG, or with a ``rank`` GMM-NIW. Further options are the fields of ``HeadConfig``."""

    def __init__(
        self, config: Config, components: int = 3, rank: int | None = None, **settings: Any
    ) -> None:
        super().__init__(config)
        self.rank = rank
        usual = PUBLISHED if rank is None else PUBLISHED_NIW
        chosen = replace(usual, focal_gamma=config.focal_gamma, **settings)
        head = GMMNIGHead(FEATURES, self.classes, components, IGNORE, config=chosen)
        if rank is not None:
            head.mixture = NIWMixture(FEATURES, self.classes, components, chosen, rank)
        self.net.classifier = head

    def loss(self, images: Tensor, labels: Tensor, step: int) -> Tensor:
        return self.net.classifier.loss(self.net.features(images), labels)

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        mixture = self.net.classifier.mixture
        density = mixture.log_density(self.net.features(images))
        density = density.where(mixture.present.view(-1, 1, 1), -torch.inf)
        return density, -density.amax(1) / FEATURES

    def flops(self) -> int:
        """Of one scan, at two for a multiply-add: the backbone's, counted, and the head's."""
        head, sensor = self.net.classifier, self.config.sensor
        image = self.bias.new_zeros(1, 5, sensor.height, sensor.width)
        with torch.no_grad(), FlopCounterMode(display=False) as counter:
            self.net.features(image)
        per_term = 6 if self.rank is None else 2 * (self.rank + 2)
        per_pixel = FEATURES * (2 * FEATURES + per_term * self.classes * head.mixture.components)
        return counter.get_total_flops() + per_pixel * sensor.height * sensor.width


class NIWMixture(ClassMixture):
    """The same statistics and prior, read as NIW posteriors and truncated to diagonal + rank R.

    Each feature's marginal is the NIG's Student-t, and the E-step uses those marginals. Both
    losses and the prediction come from `log_density`, which has the correlations.
    """

    def __init__(
        self, features: int, num_classes: int, components: int, config: HeadConfig, rank: int
    ) -> None:
        super().__init__(features, num_classes, components, config)
        self.rank = rank

    def niw(self) -> NIWPosterior:
        nig, matrix = self.posterior, self.matrix.double()
        effective, mean, _ = nig.moments
        discount = (effective / self.count.clamp_min(TINY)).view(-1, 1, 1)
        with torch.device(matrix.device):
            niw = NIWPosterior(
                len(mean),
                self.width,
                nig.prior_mean,
                nig.prior_kappa,
                df=2 * nig.prior_alpha + self.width - 1,
                scale=(2 * nig.prior_beta).diag_embed(),
                saturation=self.config.saturation,
            )
        niw.moments.copy_(Moments(effective, mean, discount * matrix @ self.scatter @ matrix.T))
        return niw

    def log_density(self, features: Tensor) -> Tensor:
        with full_precision(features):
            # The update writes to the matrix before backward reads it.
            z = (flat(features).float() - self.center) @ self.matrix.T.clone()
            each = self.niw().predictive(self.rank).log_prob(z, torch.float32)
        density = each.unflatten(1, (-1, self.components)).logsumexp(2) - math.log(self.components)
        return unflat(density, features.shape[:1] + features.shape[2:])
