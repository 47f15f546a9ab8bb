"""One sweep of a sensor, in the frame and units that the range-image models take."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from gmm_nig.lidar.io.errors import naming
from gmm_nig.lidar.io.reading import read_cloud

__all__ = ["LOW_INTENSITY", "MAX_POINTS", "read_points"]

MAX_POINTS = 20_000_000
LOW_INTENSITY = 0.1  # of the full scale; the brightest point of a street is far above it
_MAX_MEDIAN_RANGE = 200.0  # metres; that of a street scan is 4 to 25
_MIN_WIDTH = 0.02  # of the median range: about one degree, as seen from the sensor


def read_points(
    path: Path | str,
    columns: int | None = None,
    intensity_scale: float | None = None,
    *,
    float_scale: float = 1.0,
) -> Tensor:
    """Read one sweep, in metres around its sensor, as x, y, z and intensity in 0–1, (N, 4).

    This is ``read_cloud`` with the checks of a sweep. A LAS file's withheld points become NaN.

    Arguments:
        columns: The floats a point of a bare .bin. By default 4, or 5 if it is a .pcd.bin.
        intensity_scale: The stored intensity that means 1. By default 255 for a field of 8 bits,
            65535 for one of 16, and otherwise ``float_scale``.
    """
    if intensity_scale is not None and not 0 < intensity_scale < np.inf:
        raise ValueError(f"expected a positive intensity scale, got {intensity_scale}")
    cloud = read_cloud(path, columns, max_points=MAX_POINTS)
    with naming(Path(path)):
        if not len(cloud):
            raise ValueError("has no points")
        if cloud.las_header is not None:
            cloud.coords[cloud.fields["withheld"] > 0] = np.nan
        _check_frame(cloud.coords)
        if (intensity := cloud.intensity) is None:
            raise ValueError(
                f"has the fields {', '.join([*'xyz', *cloud.fields])}, and lacks intensity; "
                "export it with a field of that name, or use read_cloud, which needs none"
            )
        points = np.empty((len(cloud), 4), "f4")
        points[:, :3], points[:, 3] = cloud.coords, intensity
        points[:, 3] /= _full_scale(intensity, intensity_scale, float_scale)
    return torch.from_numpy(points)


def _check_frame(coords: np.ndarray) -> None:
    coords = coords[:: len(coords) // 2000 + 1]
    coords = coords[np.isfinite(coords).all(1) & coords.any(1)]
    if not len(coords):
        return
    expected = "expected one sweep in metres around its sensor (read_cloud takes any cloud)"
    if (median := np.median(np.linalg.norm(coords, axis=1))) > _MAX_MEDIAN_RANGE:
        raise ValueError(
            f"has points at a median distance of {median:,.0f} from the origin, {expected}; it "
            "is in map coordinates or another unit, so subtract the sensor's position, or "
            "convert it to metres"
        )
    if 0 < (width := np.ptp(coords[:, :2], axis=0).max()) < _MIN_WIDTH * median:
        raise ValueError(
            f"spans only {width:.2g} in x and y, at a distance of {median:.3g} from the origin, "
            f"{expected}; if those are degrees of longitude and latitude, project it to metres "
            "and subtract the sensor's position"
        )


def _full_scale(intensity: np.ndarray, stated: float | None, float_scale: float) -> float:
    by_type = stated is None and intensity.dtype.kind == "u" and intensity.itemsize <= 2
    scale = stated or (np.iinfo(intensity.dtype).max if by_type else float_scale)
    finite = intensity[np.isfinite(intensity)]
    low, high = finite.min(initial=0), finite.max(initial=0)
    already_scaled = scale > 2 and high <= 1 and (finite != finite.round()).any()
    fewer_bits = by_type and 0 < high < LOW_INTENSITY * scale  # as when 0–255 is stored in 16 bits
    if low < 0:
        raise ValueError(
            f"has intensity from {low:g} to {high:g}, expected 0 to {scale:g}; check that the "
            "columns are x, y, z and intensity, and shift a signed intensity to start at 0"
        )
    if high > scale * 1.001 or already_scaled or fewer_bits:
        raise ValueError(
            f"has intensity from {low:g} to {high:g}, expected 0 to {scale:g}; state the "
            "sensor's full scale, such as 1 or 255, with --intensity-scale or intensity_scale="
        )
    return scale
