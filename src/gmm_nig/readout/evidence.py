"""The class probabilities that the model, the density and the neighbourhoods give together."""

import math

import torch
from torch import Tensor

from ..support.internals import FixedPrecision
from .neighbourhoods import SCALES
from .terms import LOG_FLOOR, Terms

__all__ = ["Evidence", "tempering"]


def tempering(width: int) -> float:
    """The weight that a log-density over this many correlated features roughly deserves."""
    return min(1.0, 2 / math.sqrt(width))


class Evidence(FixedPrecision):
    """q = softmax(s·fitted + (1 − s)·base), for each point's share s from `Trust.gate`.

        fitted = a·h + w·(d − max d) + Σ_s c_s·log(p̄_s + 10⁻⁴) + R·z + b

    The base is the same sum with no R or b, and with the weights that training learned: for a
    wrapped model, h alone. With no logits it is `alone`·(d − max d) + `log_frequency`. A class
    with no statistics keeps the model's probability, and the others share the rest.

    Attributes:
        model_weight, density_weight, bias: a, w and b, (C,).
        context_weight: c, (S,).
        correction: R, (C, D).
        base: The base's a, w and c, (2 + S,).
        temperature: The T that the same data gave softmax(h / T), the baseline of a report.
    """

    model_weight: Tensor
    density_weight: Tensor
    context_weight: Tensor
    correction: Tensor
    bias: Tensor
    base: Tensor
    log_frequency: Tensor
    temperature: Tensor

    def __init__(self, features: int, num_classes: int, alone: float) -> None:
        super().__init__()
        self.alone, c = alone, num_classes
        shapes = {"model_weight": [c], "density_weight": [c], "context_weight": [SCALES]}
        shapes |= {"correction": [c, features], "bias": [c], "log_frequency": [c]}
        for name, shape in (shapes | {"base": [2 + SCALES]}).items():
            self.register_buffer(name, torch.zeros(shape, dtype=torch.float32))
        self.base[0] = 1
        self.register_buffer("temperature", torch.ones((), dtype=torch.float32))

    def forward(self, terms: Terms, present: Tensor, share: Tensor) -> Tensor:
        """log q, (N, C), given the classes that have statistics, (C,), and s, (N, 1)."""
        z, rest = terms.z, 1 - share
        logits = share * (z @ self.correction.T.to(z) + self.bias)
        if terms.model is None or terms.context is None:
            weight = share * self.density_weight + rest * self.alone
            logits = logits + weight * terms.density + rest * self.log_frequency
            return logits.where(present, -math.inf).log_softmax(1).clamp_min(LOG_FLOOR)
        logits = logits + (share * self.model_weight + rest * self.base[0]) * terms.model
        logits = logits + (share * self.density_weight + rest * self.base[1]) * terms.density
        weights = share * self.context_weight + rest * self.base[2:]
        logits = logits + (weights.unsqueeze(2) * terms.context).sum(1)
        mass = (terms.model.exp() * present).sum(1, keepdim=True).clamp_min(1e-37).log()
        log_q = logits.where(present, -math.inf).log_softmax(1).clamp_min(LOG_FLOOR) + mass
        return log_q.where(present, terms.model)
