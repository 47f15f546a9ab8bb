"""The spherical projection from points to a range image, and the way back."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

__all__ = ["MAX_RANGE", "RangeImage", "Sensor", "project", "valid_range"]

MAX_RANGE = 1e4  # metres; beyond any LiDAR's reach, so such a row is a corrupt one
_MAX_PIXELS = 1 << 22
_NO_POINT = torch.iinfo(torch.int64).max


@dataclass(frozen=True)
class Sensor:
    """The image grid, its field of view in degrees, and the normalisation of its five channels.

    The channels are range, x, y, z and intensity. The defaults are SemanticKITTI's.
    """

    height: int = 64
    width: int = 1024
    fov_up: float = 3.0
    fov_down: float = -25.0
    mean: tuple[float, ...] = (12.12, 10.88, 0.23, -1.04, 0.21)
    std: tuple[float, ...] = (12.32, 11.47, 6.91, 0.86, 0.16)

    def __post_init__(self) -> None:
        if not -90 <= self.fov_down < self.fov_up <= 90:
            raise ValueError(
                f"expected −90 ≤ fov_down < fov_up ≤ 90, got {self.fov_down:g} and "
                f"{self.fov_up:g}; both are degrees above the horizon, such as -25 and 3"
            )
        if min(self.height, self.width) < 1 or self.height * self.width > _MAX_PIXELS:
            raise ValueError(
                f"expected an image of 1 to {_MAX_PIXELS:,} pixels, got {self.height} × "
                f"{self.width}; give the beams as its height and the firings a turn as its width"
            )

    def columns(self, x: Tensor, y: Tensor) -> Tensor:
        """The column of each direction, as a whole float."""
        return (
            (self.width * (1 - torch.atan2(y, x) / math.pi) / 2).clamp(0, self.width - 1).floor()
        )


@dataclass(frozen=True)
class RangeImage:
    """A projected scan.

    Attributes:
        image: Normalised range, x, y, z and intensity, zero where empty, (5, H, W).
        winner: The point that each pixel shows, −1 where empty, (H, W).
        pixel: Each point's flat pixel, row·W + column; −1 for an invalid point, (N,).
        range: Each point's distance in metres; 0 for an invalid point, (N,).
    """

    image: Tensor
    winner: Tensor
    pixel: Tensor
    range: Tensor

    @property
    def valid(self) -> Tensor:
        """The points that are finite and have a direction, (N,)."""
        return self.range > 0

    @property
    def filled(self) -> Tensor:
        """The pixels that show a point, (H, W)."""
        return self.winner >= 0

    def to_pixels(self, values: Tensor, empty: float = 0) -> Tensor:
        """Paint the points' values onto the grid: (N,) → (H, W), or (N, C) → (C, H, W)."""
        painted = torch.cat([values, values.new_full((1, *values.shape[1:]), empty)])[self.winner]
        return painted if values.ndim == 1 else painted.movedim(-1, 0)

    def to_points(self, values: Tensor, invalid: float = 0) -> Tensor:
        """Give every point its pixel's values: (H, W) → (N,), or (C, H, W) → (N, C)."""
        if values.shape[-2:] != self.winner.shape:
            raise ValueError(
                f"expected values on the {tuple(self.winner.shape)} grid, got shape "
                f"{tuple(values.shape)}; resize them first"
            )
        rows = values.flatten(-2).movedim(-1, 0).contiguous()
        taken = rows.index_select(0, self.pixel.clamp_min(0))
        taken[~self.valid] = invalid
        return taken


def valid_range(x: Tensor, y: Tensor, z: Tensor, intensity: Tensor) -> Tensor:
    """Each point's distance in metres, and 0 for an invalid point, (N,)."""
    distance = (x * x + y * y + z * z).sqrt()
    return distance.where((distance < MAX_RANGE) & intensity.isfinite(), 0)


def project(points: Tensor, sensor: Sensor) -> RangeImage:
    """Project points, (N, 4) as x, y, z and intensity in 0–1, onto the sensor's grid.

        column = ⌊W·(1 − atan2(y, x)/π) / 2⌋      row = ⌊H·(up − asin(z/r)) / (up − down)⌋

    Both are clamped to the grid, and the nearest point wins a pixel. A point that is non-finite,
    at zero range or beyond 10 km is invalid: it keeps its place among the N, and wins nothing.
    """
    points = torch.as_tensor(points, dtype=torch.float32)
    if points.ndim != 2 or points.shape[1] != 4:
        raise ValueError(f"expected (N, 4) x, y, z, intensity, got shape {tuple(points.shape)}")
    x, y, z, intensity = points.T.contiguous()
    distance = valid_range(x, y, z, intensity)
    valid = distance > 0

    height, width = sensor.height, sensor.width
    up, down = math.radians(sensor.fov_up), math.radians(sensor.fov_down)
    row = (height * (up - (z / distance).clamp(-1, 1).asin()) / (up - down)).clamp(0, height - 1)
    pixel = (row.floor() * width + sensor.columns(x, y)).where(valid, 0).long()

    # Positive floats order as their bits do, so one minimum finds the nearest point's index.
    key = distance.view(torch.int32).long() << 32 | torch.arange(len(points), device=x.device)
    nearest = key.new_full((height * width,), _NO_POINT)
    nearest.scatter_reduce_(0, pixel, key.where(valid, _NO_POINT), "amin")
    filled = nearest != _NO_POINT
    winner = (nearest & 0xFFFFFFFF).where(filled, -1)

    image = x.new_zeros(5, height * width)
    if len(points):
        shown = winner.clamp_min(0)
        image = torch.stack([c.index_select(0, shown) for c in (distance, x, y, z, intensity)])
        mean, std = x.new_tensor([sensor.mean, sensor.std]).unsqueeze(-1)
        image = ((image - mean) / std).where(filled, 0)
    pixel = pixel.where(valid, -1)
    return RangeImage(image.view(5, height, width), winner.view(height, width), pixel, distance)
