"""Range-view networks. Each ends in 64 features and a 1×1 ``classifier``, and returns logits."""

from collections.abc import Callable

from torch import nn

from .small import SmallNet

__all__ = ["BACKBONES", "SmallNet"]

BACKBONES: dict[str, Callable[..., nn.Module]] = {"small": SmallNet}
