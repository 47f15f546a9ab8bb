"""Methods that average several passes: MC Dropout and the deep ensemble."""

from collections.abc import Iterable
from copy import deepcopy

import torch
from torch import Tensor, nn

from gmm_nig import entropy
from gmm_nig.lidar.config import Config
from gmm_nig.lidar.methods.base import Method

__all__ = ["MEMBERS", "Ensemble", "MCDropout"]

MEMBERS = 5


class MCDropout(Method):
    """Dropout left on at inference (Gal and Ghahramani, 2016); batch norm stays in eval mode."""

    def __init__(self, config: Config, passes: int = 10) -> None:
        super().__init__(config)
        self.passes = passes

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        dropouts = [m for m in self.net.modules() if isinstance(m, nn.Dropout | nn.Dropout2d)]
        for dropout in dropouts:
            dropout.train()
        # The same masks for every call: a scan's result does not depend on what came before it.
        with torch.random.fork_rng([images.device] if images.is_cuda else []):
            torch.manual_seed(self.config.seed)
            return _average(self.net(images) for _ in range(self.passes))


class Ensemble(Method):
    """Softmax networks trained from different seeds (Lakshminarayanan et al., 2017)."""

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.net = nn.ModuleList(deepcopy(self.net) for _ in range(MEMBERS))

    def adopt(self, states: list[dict[str, Tensor]]) -> None:
        for member, state in zip(self.net, states, strict=True):
            member.load_state_dict(state)

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        return _average(member(images) for member in self.net)


def _average(passes: Iterable[Tensor]) -> tuple[Tensor, Tensor]:
    """The log of the mean probability, and the mutual information H(mean) − mean(H)."""
    probs = torch.stack([logits.softmax(1) for logits in passes])
    mean = probs.mean(0)
    return mean.clamp_min(1e-30).log(), entropy(mean) - entropy(probs, dim=2).mean(0)
