"""What the kernels are given: small tensors, derived once per update."""

from typing import NamedTuple

from torch import Tensor

__all__ = ["Components", "Mixture", "Readout"]


class Components(NamedTuple):
    """M products of D univariate Student-t densities.

    Attributes:
        mean: μ, (M, D).
        inverse_scale: w = 1 / (scale·√ν), (M, D).
        exponent: (ν + 1) / 2, (M,).
        offset: the log normaliser plus any log mixture weight, (M,); finite.
    """

    mean: Tensor
    inverse_scale: Tensor
    exponent: Tensor
    offset: Tensor


class Mixture(NamedTuple):
    """C classes of K components each, in the coordinates z = matrix·(x − center).

    Attributes:
        center: (F,).
        matrix: (D, F).
        components: M = C·K of them, class by class.
        num_classes: C.
    """

    center: Tensor
    matrix: Tensor
    components: Components
    num_classes: int


class Readout(NamedTuple):
    """How class log-densities, and a host classifier's logits, become probabilities.

    Attributes:
        seen: The classes that have statistics, (C,) bool; at least one.
        borrowed: Other classes, which keep the host's probability where there is one, (C,) bool.
        weight: Of each class's log-density, (C,).
        host_weight: Of each class's host log-probability, (C,).
        bias: (C,).
        gate: Ceiling, slope and threshold of the doubt that grows with novelty, (3,).
    """

    seen: Tensor
    borrowed: Tensor
    weight: Tensor
    host_weight: Tensor
    bias: Tensor
    gate: Tensor
