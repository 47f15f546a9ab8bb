"""Range-view networks. Each ends in 64 features and a 1×1 ``classifier``, and returns logits."""

from collections.abc import Callable

from torch import nn

from .rangeformer import RangeFormer
from .rangevit import RangeViT
from .salsanext import SalsaNext
from .small import SmallNet

__all__ = ["BACKBONES", "RangeFormer", "RangeViT", "SalsaNext", "SmallNet"]

BACKBONES: dict[str, Callable[..., nn.Module]] = {
    "small": SmallNet,
    "salsanext": SalsaNext,
    "rangevit": RangeViT,
    "rangeformer": RangeFormer,
}
