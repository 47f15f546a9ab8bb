"""The paper's two heads: Bayes' rule on the predictive densities, and nothing more."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

from gmm_nig.bayes.moments import Moments
from gmm_nig.bayes.niw import NIWPosterior
from gmm_nig.config import PUBLISHED
from gmm_nig.head import GMMNIGHead
from gmm_nig.lidar.backbones.layers import FEATURES
from gmm_nig.lidar.config import Config
from gmm_nig.lidar.methods.base import Method
from gmm_nig.lidar.samples import IGNORE
from gmm_nig.support.precision import full_precision

__all__ = ["NIWHead", "Published"]


class Published(Method):
    """GMM-NIG, or with a ``rank`` GMM-NIW. Further options are the fields of ``HeadConfig``."""

    def __init__(
        self, config: Config, components: int = 3, rank: int | None = None, **settings: Any
    ) -> None:
        super().__init__(config)
        self.rank = rank
        head: Any = GMMNIGHead if rank is None else partial(NIWHead, rank)
        chosen = replace(PUBLISHED, focal_gamma=config.focal_gamma, **settings)
        self.net.classifier = head(FEATURES, self.classes, components, IGNORE, config=chosen)

    def loss(self, images: Tensor, labels: Tensor, step: int) -> Tensor:
        return self.net.classifier.loss(self.net.features(images), labels)

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        head = self.net.classifier
        density = head.log_density(self.net.features(images))
        density = density.where(head.mixture.seen.view(-1, 1, 1), -torch.inf)
        return density, -density.amax(1) / FEATURES

    def flops(self) -> int:
        """Of one scan, at two for a multiply-add: the backbone's, counted, and the head's."""
        head, sensor = self.net.classifier, self.config.sensor
        image = self.bias.new_zeros(1, 5, sensor.height, sensor.width)
        with torch.no_grad(), FlopCounterMode(display=False) as counter:
            self.net.features(image)
        per_term = 6 if self.rank is None else 2 * (self.rank + 2)
        per_pixel = FEATURES * (2 * FEATURES + per_term * self.classes * head.components)
        return counter.get_total_flops() + per_pixel * sensor.height * sensor.width


class NIWHead(GMMNIGHead):
    """The same statistics and prior, read as NIW posteriors and truncated to diagonal + rank R.

    Each feature's marginal is the NIG head's Student-t, and the E-step uses those marginals.
    Only ``log_density`` and ``loss`` see the correlations.
    """

    def __init__(self, rank: int, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.rank = rank

    def posterior(self) -> NIWPosterior:
        mixture, nig = self.mixture, self.mixture.posterior
        evidence, mean, _ = nig.moments
        matrix = mixture.matrix.double()
        discount = (evidence / mixture.count.clamp_min(1e-300)).view(-1, 1, 1)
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
        niw.assume(Moments(evidence, mean, discount * matrix @ mixture.scatter @ matrix.T))
        return niw

    def log_density(self, x: Tensor) -> Tensor:
        points = x.movedim(1, -1)
        with full_precision(x):
            z = (
                points.flatten(0, -2).float() - self.mixture.center
            ) @ self.mixture.matrix.T.clone()
            each = self.posterior().predictive(self.rank).log_prob(z, torch.float32)
        density = each.unflatten(1, (self.num_classes, -1)).logsumexp(2) - math.log(
            self.components
        )
        return density.view(*points.shape[:-1], -1).movedim(-1, 1)
