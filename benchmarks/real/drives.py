"""Ten successive scans of each SemanticKITTI sequence, with their poses."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .scans import find, read

_MOVING = 252  # the lowest raw id of a moving object


class Sweep(NamedTuple):
    """One scan of a drive.

    Attributes:
        points: x, y and z in the sensor's frame, and intensity, (N, 4).
        classes: SemanticKITTI's, with 0 for ignored, (N,).
        moving: Whether a point lies on a moving object, (N,).
        pose: From the sensor's frame to the drive's, (4, 4) in float64.
    """

    points: Tensor
    classes: Tensor
    moving: Tensor
    pose: Tensor


def drives(data: Path | str) -> dict[str, list[Sweep]]:
    """Each sequence's scans in order of time, from `drives/` and `poses/`."""
    found: dict[str, list[Sweep]] = {}
    for scan in find(data, "drives"):
        points, classes, raw = read(scan)
        rows = np.loadtxt(Path(data, "poses", f"{scan.group}.txt"))[int(scan.key)]
        pose = torch.from_numpy(np.append(rows, [0, 0, 0, 1])).view(4, 4)
        found.setdefault(scan.group, []).append(Sweep(points, classes, raw >= _MOVING, pose))
    return found
