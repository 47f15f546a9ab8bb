"""GMMSeg (Liang et al., 2022), as its published code behaves."""

import math
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.nn import functional as F

from gmm_nig.lidar.backbones.layers import FEATURES
from gmm_nig.lidar.config import Config
from gmm_nig.lidar.methods.base import Method
from gmm_nig.lidar.samples import IGNORE

__all__ = ["GMMSeg", "GMMSegHead"]

_PER_STEP = 20  # features that a component's queue takes in a step
_M_STEP_EVERY = 5


class GMMSeg(Method):
    """The options are those of ``GMMSegHead``."""

    def __init__(self, config: Config, **options: Any) -> None:
        super().__init__(config)
        self.net.classifier = GMMSegHead(self.classes, config.steps, **options)

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        _, density, logits = self.net(images)
        return logits, -density.amax((-2, -1)) / FEATURES

    def loss(self, images: Tensor, labels: Tensor, step: int) -> Tensor:
        outputs = self.net(images)
        contrast = self.net.classifier.learn(outputs, labels, step)
        return self.discriminative(outputs[2], labels) + contrast


class GMMSegHead(nn.Module):
    """Diagonal Gaussians on the unit sphere, fitted by hard Sinkhorn-EM from queues of features.

    A class scores its best component, and a layer norm across classes gives the logits. The
    original's queue of 32,000 would stay full of noise in a short run, so by default it shrinks
    below 40,000 steps. The momentum must not: training stalls if the means follow the features.
    """

    mean: Tensor
    variance: Tensor
    queue: Tensor
    written: Tensor

    def __init__(
        self,
        classes: int,
        steps: int,
        components: int = 5,
        memory: int | None = None,
        momentum: float = 0.999,
    ) -> None:
        super().__init__()
        memory = max(_PER_STEP, memory or min(32_000, steps * 4 // 5))
        self.components, self.momentum = components, momentum
        self.feature_norm, self.class_norm = nn.LayerNorm(FEATURES), nn.LayerNorm(classes)
        total = classes * components
        self.register_buffer("mean", F.normalize(torch.randn(total, FEATURES), dim=-1))
        self.register_buffer("variance", torch.ones(total, FEATURES))
        self.register_buffer("queue", F.normalize(torch.randn(total, memory, FEATURES), dim=-1))
        self.register_buffer("written", torch.zeros(total, dtype=torch.long))

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Unit features (B, H, W, D), log-densities (B, H, W, C, K) and logits (B, C, H, W)."""
        with torch.autocast(features.device.type, enabled=False):
            x = F.normalize(self.feature_norm(features.movedim(1, -1).float()), dim=-1)
            weight = torch.cat([self.mean, torch.full_like(self.mean, -0.5)], 1)
            bias = -(self.mean**2 / self.variance + (2 * math.pi * self.variance).log()).sum(1) / 2
            density = F.linear(
                torch.cat([x, x * x], -1), weight / self.variance.repeat(1, 2), bias
            )
            density = density.unflatten(-1, (-1, self.components))
            return x, density, self.class_norm(density.max(-1).values).movedim(-1, 1)

    def learn(self, outputs: tuple[Tensor, ...], labels: Tensor, step: int) -> Tensor:
        """Take a step of EM on what `forward` gave, and return the components' weighted loss."""
        (x, density, logits), flat = outputs, labels.flatten()
        density = density.flatten(0, 2)
        target = self.assign(density.detach(), flat)
        right = logits.argmax(1).flatten() == flat
        self.remember(x.detach().flatten(0, 2), target.where(right, IGNORE))
        if step % _M_STEP_EVERY == 0:
            self.maximise(flat)
        total = F.cross_entropy(density.flatten(1), target, ignore_index=IGNORE, reduction="sum")
        return 0.01 * total / (flat != IGNORE).sum().clamp_min(1)

    def assign(self, density: Tensor, labels: Tensor) -> Tensor:
        """Each point's component among all C·K, by three Sinkhorn rounds within its class."""
        target = torch.full_like(labels, IGNORE)
        for label in labels[labels != IGNORE].unique().tolist():
            members = (labels == label).nonzero().squeeze(1)
            scores = density[members, label]
            plan = (scores / (0.05 * scores.abs().max())).exp()
            for _ in range(3):
                plan = plan / plan.sum(0)
                plan = plan / plan.sum(1, keepdim=True)
            target[members] = label * self.components + plan.argmax(1)
        return target

    def remember(self, x: Tensor, target: Tensor) -> None:
        """Queue evenly spaced features of each component, from the batches of all processes."""
        x, target = _gathered(x), _gathered(target)
        counts = torch.bincount(target + 1, minlength=len(self.queue) + 1)
        starts, counts = counts.cumsum(0)[:-1], counts[1:]
        taken = counts.clamp_max(_PER_STEP)
        slots = torch.arange(_PER_STEP, device=x.device)
        component, slot = (slots < taken.unsqueeze(1)).nonzero().T
        rank = starts[component] + slot * counts[component] // taken[component]
        place = (self.written[component] + slot) % self.queue.shape[1]
        self.queue[component, place] = x[target.argsort(stable=True)[rank]]
        self.written += taken

    def maximise(self, labels: Tensor) -> None:
        """Move the components of the classes in this batch towards their queues."""
        classes = torch.arange(len(self.queue), device=labels.device) // self.components
        present = torch.isin(classes, _gathered(labels).unique())
        queue = self.queue[present]
        mean = F.normalize(queue.sum(1), dim=-1)
        moved = F.normalize(mean.lerp(self.mean[present], self.momentum), dim=-1)
        variance = (queue - mean.unsqueeze(1)).square().mean(1) + 0.01
        self.mean[present], self.variance[present] = moved, variance


def _gathered(local: Tensor) -> Tensor:
    if not distributed.is_initialized():
        return local
    parts = [torch.empty_like(local) for _ in range(distributed.get_world_size())]
    distributed.all_gather(parts, local.contiguous())
    return torch.cat(parts)
