"""What the back ends are given."""

from typing import NamedTuple

from torch import Tensor

CELL_BITS = 16  # of a voxel's number along each axis, which repeats after 19 km at 0.3 m
SUMS = 5  # of a scan, that `formulas.verdict` takes


class Components(NamedTuple):
    """M products of D univariate Student-t densities.

    Attributes:
        mean: μ, (M, D).
        inverse_scale: 1 / (scale·√ν), (M, D).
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

    def tensors(self) -> list[Tensor]:
        return [self.center, self.matrix, *self.components]

    @classmethod
    def of(cls, tensors: list[Tensor], num_classes: int) -> "Mixture":
        center, matrix, *components = tensors
        return cls(center, matrix, Components(*components), num_classes)


class Weights(NamedTuple):
    """The readout's own buffers. The back ends keep no copy that could go stale.

    Attributes:
        shared, classwise: `w`, and each class's `v`, of `formulas`.
        correction: R, (C, D).
        residual: The mean residual of the fit's scans, (D,).
        means: The whitened class means, (C, D).
    """

    shared: Tensor
    classwise: Tensor
    correction: Tensor
    residual: Tensor
    means: Tensor
