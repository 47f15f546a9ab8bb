"""What the kernels are given: small tensors, derived once per update."""

from typing import NamedTuple

from torch import Tensor

__all__ = ["Components", "Mixture"]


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
