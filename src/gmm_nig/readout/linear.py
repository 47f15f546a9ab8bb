"""The linear term: a model's logits, or the head's own, with one more for each added class."""

import torch
from torch import Tensor, nn

from ..bayes.mixture import ClassMixture
from ..support.checks import plain
from ..support.internals import FixedPrecision
from ..support.precision import at_least_float32, full_precision
from .evidence import tempering

__all__ = ["LinearTerm"]


class LinearTerm(FixedPrecision):
    """An added class's logit is log Σ exp(logit) + 2/√D·(d_c − max d) + its log-odds.

    The sum and the maximum are over the other classes, whose odds among themselves stay the same.

    Attributes:
        layer: The head's own classifier, if it has one.
        odds: The log-odds of each added class against a known one.
    """

    odds: Tensor

    def __init__(self, inputs: int, outputs: int, own: bool) -> None:
        super().__init__()
        self.outputs = outputs
        self.layer = nn.Linear(inputs, outputs, dtype=torch.float32) if own else None
        self.register_buffer("odds", torch.zeros(0, dtype=torch.float32))

    def forward(
        self, features: Tensor, given: Tensor | None, mixture: ClassMixture, valid: Tensor
    ) -> Tensor:
        """Logits for all classes, (N, C) or (B, C, *), from the layer or else from `given`."""
        own = self.outputs
        if self.layer is not None:
            logits = self.layer(features.movedim(1, -1).float()).movedim(-1, 1)
        elif given is not None and given.shape == (features.shape[0], own, *features.shape[2:]):
            logits = plain(given).to(features.device)
        else:
            received = given if given is None else tuple(given.shape)
            raise ValueError(
                f"Expected the model's logits as host_logits, {own} for each point of features "
                f"{tuple(features.shape)}, received {received}. For a loader, wrap the "
                "classifier; for no logits, build the head with hosted=False."
            )
        if not len(self.odds):
            return logits
        logits = at_least_float32(logits).movedim(1, -1)
        density = mixture.log_density(features.detach()).detach().movedim(1, -1)
        density = density.where(mixture.present, -torch.inf)
        lead = (density[..., own:] - density[..., :own].amax(-1, True)).nan_to_num(-1e4, 1e4, -1e4)
        known = logits.where(valid[:own], -torch.inf)
        total = known.amax(-1, True) - known.log_softmax(-1).amax(-1, True)
        added = total + tempering(mixture.width) * lead + self.odds
        return torch.cat([logits, added], -1).movedim(-1, 1)

    def start(self, mixture: ClassMixture, log_frequency: Tensor) -> None:
        """Set the layer to the classes' linear discriminant, for training to resume from."""
        if self.layer is not None:
            (center, matrix, *_), means = mixture.density(), mixture.class_means()[: self.outputs]
            with full_precision(means):
                self.layer.weight.copy_(means @ matrix)
                offset = means.square().sum(1) / 2 + self.layer.weight @ center
                self.layer.bias.copy_(log_frequency[: self.outputs] - offset)
