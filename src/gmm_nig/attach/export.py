"""The model and its head as one module, for `torch.export` and ONNX."""

from typing import Any, NamedTuple

from torch import Tensor, nn

from .tap import Tap

__all__ = ["Outputs", "WithUncertainty"]


class Outputs(NamedTuple):
    """What an exported model returns; see `Prediction`."""

    labels: Tensor
    confidence: Tensor
    entropy: Tensor
    novelty: Tensor


class WithUncertainty(nn.Module):
    """Takes the model's arguments, and returns labels, confidence, entropy and novelty."""

    def __init__(self, model: nn.Module, tap: Tap) -> None:
        super().__init__()
        self.model, self.tap = model, tap
        self.head = None if tap.in_model else tap.head

    def forward(self, *args: Any, **kwargs: Any) -> Outputs:
        thread = self.tap.thread
        thread.observing = True
        try:
            self.model(*args, **kwargs)
            observed = self.tap.latest()[1]
        finally:
            thread.observing, thread.record = False, None
        out = self.tap.head.predict(*observed)
        return Outputs(out.labels, out.confidence, out.entropy, out.novelty)
