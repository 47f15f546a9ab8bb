"""Everything that is fitted for one model: the head, and the reference for whole scans."""

from typing import Any

import torch
from torch import Tensor, nn

from ..drift import Drift
from ..head import GMMNIGHead
from ..points import is_grid
from ..uncertainty import Prediction

__all__ = ["Estimator"]


class Estimator(nn.Module):
    """The head, with the choices that need a model: whose labels, and what counts as a scan.

    Args:
        has_host: Whether the model has a classifier of its own.
        in_model: Whether the head is a part of the model, and is trained and saved with it.
        keep_labels: Report the host's own labels, with their calibrated probability.
        scan_doubt: Soften unfamiliar scans. None does so where the batch axis tells scans apart.
    """

    def __init__(
        self,
        head: GMMNIGHead,
        *,
        has_host: bool = False,
        in_model: bool = False,
        keep_labels: bool = False,
        scan_doubt: bool | None = None,
    ) -> None:
        super().__init__()
        self.head, self.drift = head, Drift()
        self.has_host, self.in_model = has_host, in_model
        self.keep_labels, self.scan_doubt = keep_labels, scan_doubt

    def forward(self, features: Tensor, host_logits: Tensor | None) -> Prediction:
        out = self.pointwise(features, host_logits)
        return self.drift.soften(out, self.head.calibration) if self.softens(features) else out

    def pointwise(self, features: Tensor, host_logits: Tensor | None) -> Prediction:
        """The prediction for each point by itself, whatever its scan."""
        out = self.head.predict(features, host_logits if self.head.hosted else None)
        if self.keep_labels and host_logits is not None:
            labels = host_logits.argmax(1)
            if self.head.added:
                labels = labels.where(out.labels < host_logits.shape[1], out.labels)
            confidence = out.probs.gather(1, labels.unsqueeze(1)).squeeze(1)
            out = out._replace(labels=labels, confidence=confidence)
        return out

    def softens(self, features: Tensor) -> bool:
        """Whether these features get a temperature for each scan."""
        config = self.head.config
        wanted = is_grid(features) if self.scan_doubt is None else self.scan_doubt
        return wanted and config.doubt and config.density

    def blank_state(self, prefix: str) -> dict[str, Any]:
        """The state of a twin that has seen no data."""
        head = self.head
        sizes = head.in_features, head.num_classes, head.components, head.ignore_index
        with torch.device("cpu"):
            blank = GMMNIGHead(*sizes, config=head.config, hosted=head.hosted)
            return Estimator(blank).state_dict(prefix=prefix)
