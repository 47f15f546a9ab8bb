"""Attaching the head to a user's model."""

from .attach import replace_classifier, wrap
from .handle import Handle
from .summary import Summary

__all__ = ["Handle", "Summary", "replace_classifier", "wrap"]
