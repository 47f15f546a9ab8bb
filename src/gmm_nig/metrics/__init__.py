"""Accuracy, calibration and failure detection, streamed in constant memory."""

from .reliability import Diagram, Reliability, RiskCoverage, auroc

__all__ = ["Diagram", "Reliability", "RiskCoverage", "auroc"]
