"""From features and a model's logits to a prediction, in plain torch."""

from .readout import Reading, Readout
from .terms import Terms

__all__ = ["Reading", "Readout", "Terms"]
