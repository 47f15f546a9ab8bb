"""The head's settings: one field for each thing that it adds to the published method."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class HeadConfig:
    """Settings of a `GMMNIGHead`. None but `anchor` depends on the features' scale or width.

    Attributes:
        whiten: Decorrelate the features by their pooled within-class covariance.
        prior_strength: 2α₀, the degrees of freedom that the variance prior is worth.
        prior_scale: The prior's variance, as a multiple of the pooled within-component one.
        saturation: The most degrees of freedom that data can add. None lets ν grow without end.
        scan_correlation: ρ. A scan's n points of one class count as n / (1 + ρ(n − 1)).
        scaling: Fit the evidence's weights. Off is plain Bayes' rule, with no linear term.
        linear: Give a head that gets no logits from a model a linear term of its own.
        density, neighbourhoods, class_biases, correction: The other terms of the evidence.
        doubt: Fade to the class prior far from the data.
        scan_doubt: Judge each scan as a whole too. Off leaves each point's trust to itself.
        keep_labels: Report the labels of the model's logits, with their calibrated probability.
            Off gives the evidence's labels, with as many points for each class as the model gave.
        momentum: The share of a class's statistics that survives one update with that class.
        anchor: While gradients pass through the density, keep the prior fixed, and give it this
            share of each mean. At 0 the prior follows the data.
        update_points: The most points of one class that an update reads.
        max_features: Wider features are projected to this width first.
        generative_weight: λ, the generative loss's share; the rest is Lovász + focal.
        focal_gamma: γ of the focal loss. At 0 it is the cross-entropy.
    """

    whiten: bool = True
    prior_strength: float = 2.5
    prior_scale: float = 1.0
    saturation: float | None = 2.5
    scan_correlation: float = 0.02
    scaling: bool = True
    doubt: bool = True
    density: bool = True
    momentum: float = 0.7
    update_points: int = 256
    max_features: int = 64
    generative_weight: float = 0.01
    focal_gamma: float = 2.0
    linear: bool = True
    neighbourhoods: bool = True
    class_biases: bool = True
    correction: bool = True
    scan_doubt: bool = True
    keep_labels: bool = True
    anchor: float = 0.0

    def __post_init__(self) -> None:
        for name in "prior_strength", "prior_scale", "saturation", "update_points", "max_features":
            value = getattr(self, name)
            if value is not None and not 0 < value < math.inf:
                raise ValueError(f"Expected a finite {name} above 0, received {value}.")
        for name in "scan_correlation", "momentum", "generative_weight":
            if not 0 <= getattr(self, name) <= 1:
                raise ValueError(f"Expected {name} from 0 to 1, received {getattr(self, name)}.")
        if not 0 <= self.anchor < 1:
            raise ValueError(f"Expected anchor from 0 to below 1, received {self.anchor}.")


# Plain Bayes' rule with uniform class priors. The paper gives no prior; this one trains best.
PUBLISHED = HeadConfig(
    whiten=False, scaling=False, doubt=False, prior_scale=20.0, anchor=0.7, generative_weight=0.1
)
