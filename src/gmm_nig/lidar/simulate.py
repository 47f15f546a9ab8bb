"""Simulated streets, ray-cast by a 64-beam sensor, for trying things with no download."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from gmm_nig.lidar.datasets import SEMANTICKITTI

__all__ = ["simulate_scan", "write_simulated"]

_GROUND = -1.73  # the sensor's height, as on the KITTI car
_MOST_RANGE = 70.0
_RAW_ID = {category.name: category.raw_ids[0] for category in SEMANTICKITTI.categories}
_INTENSITY = {
    "road": 0.2, "sidewalk": 0.27, "terrain": 0.33, "building": 0.28, "fence": 0.3, "car": 0.15,
    "vegetation": 0.36, "trunk": 0.3, "pole": 0.28, "traffic-sign": 0.8, "person": 0.25,
}  # fmt: skip


class _Solid(NamedTuple):
    name: str
    centre: tuple[float, float, float]  # z is counted from the ground
    half_size: tuple[float, float, float]
    rounded: bool = False  # an ellipsoid, not a box


def write_simulated(root: Path, streets: int, seed: int = 0, columns: int = 1024) -> None:
    """Write one scan of each street in SemanticKITTI's layout, as sequences 00, 01 and so on."""
    for street in range(streets):
        points, raw = simulate_scan(np.random.default_rng([seed, street]), columns)
        for array, name in ((points, "velodyne/000000.bin"), (raw, "labels/000000.label")):
            path = root / "sequences" / f"{street:02d}" / name
            path.parent.mkdir(parents=True, exist_ok=True)
            array.tofile(path)


def simulate_scan(rng: np.random.Generator, columns: int = 1024) -> tuple[np.ndarray, np.ndarray]:
    """Invent a street and scan it: float32 points, (N, 4), and SemanticKITTI's raw ids, (N,)."""
    sensor = SEMANTICKITTI.sensor
    rows = (np.arange(sensor.height) + 0.5) / sensor.height
    pitch = np.deg2rad(sensor.fov_up + rows * (sensor.fov_down - sensor.fov_up))[:, None]
    yaw = np.pi * (1 - 2 * (np.arange(columns) + 0.5) / columns)

    def directions(turn: float) -> np.ndarray:
        x, y = np.cos(pitch) * np.cos(yaw + turn), np.cos(pitch) * np.sin(yaw + turn)
        return np.stack(np.broadcast_arrays(x, y, np.sin(pitch))).reshape(3, -1).astype("f4")

    # Each street has its own materials and sensor gain: what is learnt on one half fits the next.
    gain = rng.uniform(0.75, 1.25)
    shade = {name: gain * rng.normal(mean, 0.05) for name, mean in _INTENSITY.items()}
    kerbs, pavement = rng.uniform(2.5, 7, 2), rng.uniform(1.5, 3.5)
    rays = directions(rng.normal(0, 0.15))
    distance = np.full(rays.shape[1], _MOST_RANGE)
    raw, intensity = np.zeros(len(distance), "<u4"), np.zeros(len(distance))
    for solid in _street(rng, kerbs, pavement):
        depth = _intersect(rays, solid)
        hit = np.flatnonzero(depth < distance)
        roughness = {"vegetation": 0.2, "terrain": 0.04}.get(solid.name, 0.0)
        distance[hit] = depth[hit] + rng.exponential(roughness, len(hit))
        raw[hit], intensity[hit] = _RAW_ID[solid.name], rng.normal(shade[solid.name], 0.03)

    seen = (raw > 0) & (rng.random(len(raw)) > 0.02 + 0.1 * distance / _MOST_RANGE)
    xyz = directions(0) * rng.normal(distance, 0.02)
    points = np.vstack([xyz, rng.normal(intensity, 0.06).clip(0, 0.99)])
    return points.T[seen].astype("<f4"), raw[seen]


def _street(rng: np.random.Generator, kerbs: np.ndarray, pavement: float) -> Iterator[_Solid]:
    """A road along x, with a pavement, a verge and a row of plots on either side."""
    between = rng.uniform
    yield _Solid("road", (0, 0, -1), (_MOST_RANGE, _MOST_RANGE, 1))
    for side, kerb in zip((1, -1), kerbs, strict=True):
        verge = kerb + pavement
        yield _Solid(
            "sidewalk", (0, side * (kerb + 40), 0), (_MOST_RANGE, 40, between(0.03, 0.14))
        )
        yield _Solid("terrain", (0, side * (verge + 40), 0), (_MOST_RANGE, 40, between(0.14, 0.2)))
        for x in np.arange(-48, 49, 12) + between(-3, 3, 9):
            depth, height = between(3, 6), between(1.5, 5)
            if rng.random() < 0.7:
                y = side * (verge + between(1, 8) + depth)
                yield _Solid("building", (x, y, height), (between(3, 6), depth, height))
            if rng.random() < 0.5:
                name, thick = ("fence", 0.05) if rng.random() < 0.6 else ("vegetation", 0.4)
                yield _Solid(name, (x, side * (verge + 0.5), 0), (5, thick, between(0.9, 2)))
            if rng.random() < 0.6:
                at, y, half = x + between(-3, 3), side * (kerb - 1), between(1.8, 2.4)
                if abs(at) > 4 or abs(y) > 2.5:
                    yield _Solid("car", (at, y, 0.6), (half, 0.88, 0.35))
                    yield _Solid("car", (at, y, 0.9), (0.75 * half, 0.85, 0.65), True)
            if rng.random() < 0.6:
                at, y, size = x + between(-6, 6), side * (verge + between(1, 5)), between(1, 2.5)
                yield _Solid("trunk", (at, y, 0), (size / 8, size / 8, 4), True)
                yield _Solid("vegetation", (at, y, between(1, 2.5) + size), (size,) * 3, True)
            if rng.random() < 0.5:
                at, y, size = x + between(-6, 6), side * (verge + between(1, 9)), between(0.6, 2)
                yield _Solid("vegetation", (at, y, 0.3), (1.5 * size, size, size), True)
            if rng.random() < 0.4:
                at, y = x + between(-6, 6), side * (kerb + 0.4)
                yield _Solid("pole", (at, y, 0), (0.08, 0.08, between(2.5, 6)))
                if rng.random() < 0.6:
                    yield _Solid("traffic-sign", (at, y, 2.1), (0.1, 0.35, 0.35))
            if rng.random() < 0.3:
                at, y = x + between(-6, 6), side * between(kerb + 0.5, verge)
                yield _Solid("person", (at, y, 0.9), (0.25, 0.3, 0.9), True)


def _intersect(rays: np.ndarray, solid: _Solid) -> np.ndarray:
    """The distance along each unit ray, (3, N), at which it enters the solid, or infinity."""
    half = np.array(solid.half_size, "f4")[:, None]
    centre = np.add(solid.centre, (0, 0, _GROUND), dtype="f4")[:, None] / half
    rays = rays / half  # the solid is now the unit cube or ball
    with np.errstate(divide="ignore", invalid="ignore"):
        if solid.rounded:
            a, b = (rays * rays).sum(0), (rays * centre).sum(0)
            enter = (b - np.sqrt(b * b - a * ((centre**2).sum() - 1))) / a
            return np.where(enter > 0, enter, np.inf)
        low, high = (centre - 1) / rays, (centre + 1) / rays
        enter, leave = np.minimum(low, high).max(0), np.maximum(low, high).min(0)
        return np.where((enter > 0) & (enter < leave), enter, np.inf)
