"""The interface that every uncertainty method implements."""

from collections import OrderedDict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from gmm_nig import Prediction, discriminative_loss, entropy, fit_temperature
from gmm_nig.lidar.backbones import BACKBONES
from gmm_nig.lidar.config import Config
from gmm_nig.lidar.samples import IGNORE

__all__ = ["Batches", "Method", "some_pixels"]

Batches = Iterable[tuple[Tensor, Tensor]]

_VARIANTS = {("rangevit", "nuscenes"): {"width": 256, "window": (32, 384)}}


class Method(nn.Module):
    """A backbone with a classifier. As it stands, this is the softmax baseline.

    Images are (B, 5, H, W), and labels (B, H, W) from 0 to C − 1, or ``IGNORE``. Training changes
    ``net`` alone, whose two parts are ``features`` and ``classifier``.
    """

    temperature: Tensor
    bias: Tensor

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        self.classes = len(config.benchmark.categories) - 1
        variant = _VARIANTS.get((config.backbone, config.dataset), {})
        backbone: Any = BACKBONES[config.backbone](5, self.classes, **variant)
        classifier, backbone.classifier = backbone.classifier, nn.Identity()
        self.net: Any = nn.Sequential(OrderedDict(features=backbone, classifier=classifier))
        self.register_buffer("temperature", torch.ones(()))
        self.register_buffer("bias", torch.zeros(self.classes, 1, 1))

    def loss(self, images: Tensor, labels: Tensor, step: int) -> Tensor:
        """The training objective."""
        return self.discriminative(self.net(images), labels)

    def adopt(self, states: list[dict[str, Tensor]]) -> None:
        """Take the weights of trained networks."""
        self.net.load_state_dict(states[0])

    def fit(self, training: Batches, held_out: Batches) -> None:
        """Estimate what the method adds to its trained networks: here, the run's scaling."""
        if self.config.scaling == "none":
            return
        samples = [some_pixels(self(images)[0], labels) for images, labels in held_out]
        logits, labels = (torch.cat(column).cpu() for column in zip(*samples, strict=True))
        scans = torch.repeat_interleave(torch.tensor([len(part) for _, part in samples]))
        biased = self.config.scaling == "bias"
        temperature, bias = fit_temperature(logits, labels, bias=biased, groups=scans)
        self.temperature.fill_(temperature)
        self.bias.copy_(bias.view_as(self.bias))

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Logits, (B, C, H, W), and novelty, (B, H, W): here the energy, −logsumexp(logits)."""
        logits = self.net(images)
        return logits, -logits.logsumexp(1)

    def predict(self, images: Tensor) -> Prediction:
        """For each pixel. `trust` and `drift` are None unless the method has them."""
        logits, novelty = self(images)
        probs = (logits / self.temperature + self.bias).softmax(1)
        confidence, labels = probs.max(1)
        return Prediction(labels, probs, confidence, entropy(probs), novelty)

    def discriminative(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Lovász-Softmax + focal, which all methods share so that only their heads differ."""
        gamma = self.config.focal_gamma
        return discriminative_loss(logits, labels, gamma=gamma, ignore_index=IGNORE)


def some_pixels(values: Tensor, labels: Tensor, most: int = 4096) -> tuple[Tensor, Tensor]:
    """Random labelled pixels of values, (B, F, H, W), as (N, F), and their labels."""
    known = (labels != IGNORE).nonzero()
    image, row, column = known[torch.randperm(len(known))[:most]].T
    return values[image, :, row, column], labels[image, row, column]
