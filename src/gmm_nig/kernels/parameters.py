"""What the kernels are given."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

__all__ = ["CELL_BITS", "Components", "Constants", "Mixture", "Points", "Weights"]

CELL_BITS = 16  # of a voxel's number along each axis, which repeats after 19 km at 0.3 m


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


class Weights(NamedTuple):
    """The readout's own buffers, which define them. The kernels keep no copy that could go stale.

    Attributes:
        valid: False for an ignored class, (C,).
        known: Above 0 for the classes that have statistics, (C,).
        means: The whitened class means, (C, D).
        clues, clue_offset, margin: The novelty score's.
    """

    valid: Tensor
    known: Tensor
    means: Tensor
    model_weight: Tensor
    density_weight: Tensor
    context_weight: Tensor
    correction: Tensor
    bias: Tensor
    base: Tensor
    log_frequency: Tensor
    typical: Tensor
    spread: Tensor
    far: Tensor
    ceiling: Tensor
    limits: Tensor
    strengths: Tensor
    prior: Tensor
    center: Tensor
    validated: Tensor
    usual: Tensor
    deviation: Tensor
    clues: Tensor
    clue_offset: Tensor
    margin: Tensor


class Constants(NamedTuple):
    """The readout's constants, by the names that they have there."""

    alone: float
    log_floor: float
    smoothing: float
    contrast_floor: float
    least_shift: float
    noise: float
    far_slope: float
    gate_slope: float
    most_conflict: float


class Points(NamedTuple):
    """Where N points are, and which of them share a neighbourhood.

    Attributes:
        shape: (N,) or (B, *).
        num_scans: G.
        scans: Each point's scan, (N,). None for G equal runs.
        coords: (N, 3).
        mask: True for real points, (N,).
        scales: With coords, each scale's voxel size and then each one's offset. Without, each
            one's window. Empty if each point is its own neighbourhood.
    """

    shape: Sequence[int]
    num_scans: int
    scans: Tensor | None
    coords: Tensor | None
    mask: Tensor | None
    scales: Sequence[float]

    @property
    def num_scales(self) -> int:
        return len(self.scales) // (1 if self.coords is None else 2)

    @property
    def run(self) -> int:
        """The points of one scan, if they are equal runs."""
        return -(-math.prod(self.shape) // max(self.num_scans, 1))
