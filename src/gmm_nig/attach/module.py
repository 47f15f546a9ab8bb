"""A model and its head as one module, for `torch.export`, `torch.compile` and ONNX."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn

from ..support.layout import Pass
from .tap import Tap


class Outputs(NamedTuple):
    """What `as_module()` returns; see `Prediction`."""

    labels: Tensor
    confidence: Tensor
    entropy: Tensor
    novelty: Tensor


class WithUncertainty(nn.Module):
    """Takes the model's arguments, and returns labels, confidence, entropy and novelty.

    Args:
        owner: What must live for as long as the tap's hooks are to stay.
        read: Gives other outputs from a pass.
    """

    def __init__(
        self, model: nn.Module, tap: Tap, owner: Any, read: Callable[[Pass], Any] | None = None
    ) -> None:
        super().__init__()
        self.model, self.tap, self.owner, self.read = model, tap, owner, read
        self.head = None if tap.in_model else tap.head

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        thread = self.tap.thread
        thread.observing = True
        try:
            self.model(*args, **kwargs)
            observed = self.tap.latest()[1]
            if self.read is not None:
                return self.read(observed)
            out = self.tap.predict(observed)
            # Copies, since torch 2.4 cannot export outputs that come straight from `no_grad`.
            return Outputs(*[t.clone() for t in (out[0], out[2], out[3], out[4])])
        finally:
            thread.observing, thread.record = False, None
