"""How a model and its uncertainty do on some scans, as text and as a page."""

from .collector import Collector, Outcome
from .evaluation import evaluate
from .report import Report

__all__ = ["Collector", "Outcome", "Report", "evaluate"]
