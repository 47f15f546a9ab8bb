"""How many of the scans' points a range image drops or clamps, and a refusal if that is many."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from tqdm import tqdm

from gmm_nig.lidar.datasets import Scan
from gmm_nig.lidar.io.sweeps import LOW_INTENSITY
from gmm_nig.lidar.projection import MAX_RANGE, Sensor, valid_range

__all__ = ["MAX_LOST", "Coverage", "check_coverage"]

MAX_LOST = 0.1  # of a scan's returns; SemanticKITTI, nuScenes and WADS lose under 0.06
_MOUNT_RANGE = 1.0  # metres; nearer returns are from the sensor's mount, in any direction


class Coverage(NamedTuple):
    """Counts of points, over some scans.

    Attributes:
        empty: Rows with no return: zero range, or a non-finite coordinate.
        dropped: Returns that are out of reach or have no finite intensity.
        clamped: Returns above or below the field of view, which go to the top or bottom row.
        brightest: The highest intensity, as a share of its full scale.
    """

    scans: int
    points: int
    empty: int
    dropped: int
    clamped: int
    brightest: float

    def __str__(self) -> str:
        dim = (
            f" Intensity reaches only {self.brightest:.1%} of its scale; see --intensity-scale."
            if self.brightest < LOW_INTENSITY
            else ""
        )
        return (
            f"Of {self.points:,} points in {self.scans:,} scan{'s' * (self.scans != 1)}, "
            f"{self.empty:,} have no return, {self.dropped:,} are dropped and {self.clamped:,} "
            f"({self.clamped / self.points:.1%}) are clamped to the top or bottom row.{dim}"
        )


def check_coverage(scans: Sequence[Scan], sensor: Sensor, max_lost: float = MAX_LOST) -> Coverage:
    """Count over the scans, and refuse one that loses more than this share of its returns."""
    counts, brightest = torch.zeros(4, dtype=torch.int64), 0.0
    for scan in tqdm(scans, "check", disable=None, leave=False, delay=1):
        points = scan.points()
        x, y, z, intensity = points.T.contiguous()
        distance = valid_range(x, y, z, intensity)
        valid = distance > 0
        returns = x.isfinite() & y.isfinite() & z.isfinite() & ((x != 0) | (y != 0) | (z != 0))
        elevation = (z / distance).clamp(-1, 1).asin().rad2deg()
        clamped = valid & ((elevation > sensor.fov_up) | (elevation < sensor.fov_down))
        dropped, beyond = returns & ~valid, distance > _MOUNT_RANGE
        total, outside = int(returns.sum()), int((clamped & beyond).sum())
        if (lost := (outside + int(dropped.sum())) / total if total else 1) > max_lost:
            cause = _cause(sensor, elevation[beyond], outside, int(dropped.sum()), total)
            raise ValueError(
                f"{scan.path} {cause}, or accept the loss with --max-lost "
                f"{math.ceil(100 * lost) / 100:g}"
            )
        counts += torch.tensor([len(x), len(x) - total, int(dropped.sum()), int(clamped.sum())])
        brightest = max(brightest, float(intensity.where(valid, 0).max()))
    count, empty, lost_rows, outside = counts.tolist()
    return Coverage(len(scans), count, empty, lost_rows, outside, brightest)


def _cause(sensor: Sensor, elevation: Tensor, outside: int, dropped: int, total: int) -> str:
    if not total:
        return "has no return: every point is zero or not finite; leave the scan out"
    if dropped >= outside:
        return (
            f"has {dropped:,} of its {total:,} returns ({dropped / total:.0%}) beyond "
            f"{MAX_RANGE / 1000:g} km or without a finite intensity, and they would get no label; "
            "export it in metres around its sensor, with intensity"
        )
    spare = len(elevation) // 1000  # stray points need not stretch the image
    ordered = elevation.sort().values
    return (
        f"has {outside:,} of its {total:,} returns ({outside / total:.0%}) outside the field of "
        f"view, {sensor.fov_up:+g}° to {sensor.fov_down:+g}°, and they would be clamped to the "
        f"top or bottom row; pass --fov-up {math.ceil(ordered[-1 - spare])} --fov-down "
        f"{math.floor(ordered[spare])} and the number of beams as --height"
    )
