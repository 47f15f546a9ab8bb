"""Attaching the head to a user's model."""

from .attach import replace_classifier, wrap
from .handle import Handle

__all__ = ["Handle", "replace_classifier", "wrap"]
