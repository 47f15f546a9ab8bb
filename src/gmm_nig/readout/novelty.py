"""One score for the points that are unlike anything in the data."""

import torch
from torch import Tensor

from .fitted import Fitted
from .neighbourhoods import SCALES
from .terms import SMOOTHING, Terms

__all__ = ["CONTRAST_FLOOR", "NoveltyScore"]

CONTRAST_FLOOR = 0.05
_SHARES = 1 / 6, 3 / 6, 1 / 6, 1 / 6  # of the four clues, each in its own deviations
_MARGIN = 3.0  # deviations


class NoveltyScore(Fitted):
    """A weighted sum of four clues, in the units of the first:

        surprise    −max d / D: the features are improbable
        energy      no class claims the neighbourhood
        mixing      the entropy of p̄: the neighbourhood holds many classes
        contrast    log(0.05 + mean_c (log(p + 10⁻⁴) − log(p̄ + 10⁻⁴))²): the point stands out

    Logits grow with the features, so the sum may not fall more than `margin` below the surprise.
    Until it is fitted, or with no logits, the score is the surprise.
    """

    weights: Tensor
    offset: Tensor
    margin: Tensor

    def __init__(self) -> None:
        super().__init__({"weights": [1.0, 0, 0, 0], "offset": 0.0, "margin": 0.0})

    def forward(self, terms: Terms) -> Tensor:
        """(N,)."""
        if terms.model is None:
            return terms.surprise
        total = (_clues(terms) * self.weights).sum(1) + self.offset
        return total.maximum(terms.surprise - self.margin)

    def fit(self, terms: Terms) -> None:
        """Put the clues on one scale, from ordinary points."""
        if terms.model is not None and len(terms.surprise) > 1:
            deviation, mean = torch.std_mean(_clues(terms), 0)
            shares = mean.new_tensor(_SHARES) * (deviation > 1e-4)
            self.weights.copy_(shares * deviation[0] / deviation.clamp_min(1e-4))
            self.offset.copy_(mean[0] - self.weights @ mean)
            self.margin.copy_(_MARGIN * deviation[0])


def _clues(terms: Terms) -> Tensor:
    assert terms.model is not None and terms.context is not None and terms.energy is not None
    around = terms.context[:, SCALES // 2]
    mixing = -(around.exp() * around).sum(1)
    contrast = ((terms.model.exp() + SMOOTHING).log() - around).square().mean(1) + CONTRAST_FLOOR
    return torch.stack([terms.surprise, terms.energy, mixing, contrast.log()], 1)
