"""Simulated sensor faults, for choosing defaults and for testing calibration under shift.

Each takes points (N, 4) as x, y, z and intensity in 0–1, their labels (N,), a strength from 0
(no change) to 1 (severe) and a random generator, and returns new points and labels.
"""

from collections.abc import Callable

import numpy as np

__all__ = ["SHIFTS", "beam_loss", "intensity_drift", "range_noise", "stray_returns"]

Cloud = tuple[np.ndarray, np.ndarray]

_BEAM_SPACING = np.deg2rad(28 / 64)


def beam_loss(
    points: np.ndarray, labels: np.ndarray, strength: float, rng: np.random.Generator
) -> Cloud:
    """Drop whole bands of elevation, each with probability 0.6 × strength."""
    elevation = np.arctan2(points[:, 2], np.hypot(points[:, 0], points[:, 1]))
    bands, band = np.unique(np.floor(elevation / _BEAM_SPACING), return_inverse=True)
    keep = (rng.random(len(bands)) >= 0.6 * strength)[band]
    return points[keep], labels[keep]


def range_noise(
    points: np.ndarray, labels: np.ndarray, strength: float, rng: np.random.Generator
) -> Cloud:
    """Move each point along its ray by Gaussian noise of 0.3 m × strength."""
    distance = np.linalg.norm(points[:, :3], axis=1).clip(1e-6)
    factor = 1 + rng.normal(0, 0.3 * strength, len(points)) / distance
    moved = points.copy()
    moved[:, :3] *= factor.clip(0.1)[:, None]
    return moved, labels


def intensity_drift(
    points: np.ndarray, labels: np.ndarray, strength: float, rng: np.random.Generator
) -> Cloud:
    """Brighten or dim the whole scan, by a factor of 4 at full strength."""
    drifted = points.copy()
    drifted[:, 3] = (points[:, 3] * 4.0 ** (strength * rng.choice([-1, 1]))).clip(0, 1)
    return drifted, labels


def stray_returns(
    points: np.ndarray,
    labels: np.ndarray,
    strength: float,
    rng: np.random.Generator,
    label: int = 0,
) -> Cloud:
    """End 20% × strength of the rays early, in a weak echo that gets the given label."""
    stray = rng.random(len(points)) < 0.2 * strength
    points, labels = points.copy(), labels.copy()
    points[stray, :3] *= rng.uniform(0.1, 0.9, (stray.sum(), 1))
    points[stray, 3] *= rng.random(stray.sum())
    labels[stray] = label
    return points, labels


SHIFTS: dict[str, Callable[[np.ndarray, np.ndarray, float, np.random.Generator], Cloud]] = {
    "beam loss": beam_loss,
    "range noise": range_noise,
    "intensity drift": intensity_drift,
    "stray returns": stray_returns,
}
