"""Deep deterministic uncertainty (Mukhoti et al., 2023)."""

import math
from functools import reduce

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.parametrizations import spectral_norm

from gmm_nig.bayes.moments import Moments
from gmm_nig.lidar.backbones.layers import FEATURES
from gmm_nig.lidar.config import Config
from gmm_nig.lidar.methods.base import Batches, Method, some_pixels

__all__ = ["DDU"]


class DDU(Method):
    """A spectrally normalised softmax network, and one full Gaussian per class on its features.

    Probabilities are the softmax's. Novelty is −log Σ_c π_c·N(x; μ_c, Σ_c) per feature.
    """

    mean: Tensor
    whitener: Tensor
    offset: Tensor

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        for module in list(self.net.features.modules()):
            if isinstance(module, nn.Conv2d):
                spectral_norm(module)
        self.register_buffer("mean", torch.zeros(self.classes, FEATURES))
        self.register_buffer("whitener", torch.zeros(self.classes, FEATURES, FEATURES))
        self.register_buffer("offset", torch.zeros(self.classes))

    def fit(self, training: Batches, held_out: Batches) -> None:
        count, mean, scatter = reduce(Moments.merge, (self._moments(*pair) for pair in training))
        eye = torch.eye(FEATURES).to(scatter)
        jitter = 1e-4 * scatter.sum(0).trace() / (count.sum() * FEATURES) + 1e-12
        root = torch.linalg.cholesky(scatter / count.clamp_min(1)[:, None, None] + jitter * eye)
        normaliser = root.diagonal(0, 1, 2).log().sum(1) + FEATURES / 2 * math.log(2 * math.pi)
        self.mean.copy_(mean)
        self.whitener.copy_(torch.linalg.inv(root).mT)
        self.offset.copy_((count / count.sum()).log() - normaliser)
        super().fit(training, held_out)

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        features = self.net.features(images)
        x = features.movedim(1, -1)
        pairs = zip(self.mean, self.whitener, strict=True)
        distance = torch.stack([((x - mean) @ w).square_().sum(-1) for mean, w in pairs], -1)
        return self.net.classifier(features), -(self.offset - distance / 2).logsumexp(
            -1
        ) / FEATURES

    def _moments(self, images: Tensor, labels: Tensor) -> Moments:
        x, labels = some_pixels(self.net.features(images), labels)
        return Moments.of(x, F.one_hot(labels, self.classes), full=True)
