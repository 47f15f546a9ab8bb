"""Airborne tiles (IGN France), split by site, and a small point network trained on two sites.

A cloud's points are (N, 6) in float64: x, y and z in map coordinates, then `FIELDS`.
Not every site labels every class: `fr_792000` and `fr_870000` label no vegetation, and
`fr_stbarth` no low vegetation.
"""

import os
from collections.abc import Callable, Sequence
from itertools import count
from pathlib import Path

import laspy
import numpy as np
import torch
from scipy.spatial import KDTree
from torch import Tensor, nn
from torch.nn import functional as F

from .frame import Frame
from .scans import Cloud

NAMES = ["ground", "low vegetation", "high vegetation", "building"]
FIELDS = "intensity", "return_number", "number_of_returns"
# A site is the tiles whose names begin so.
TRAINING_SITES = "fr_770", "fr_0292"
HELD_OUT_SITES = "fr_0382", "fr_0906", "fr_792000", "fr_870000", "fr_stbarth"
BLOCK = 16384  # points, at most
STEPS = 1500
CACHE = Path(__file__).resolve().parents[2] / "runs" / "aerial"

_CLASSES = {2: 0, 3: 1, 4: 1, 5: 2, 6: 3}  # from ASPRS ids
_BLOCKS = 8  # of a site, at most
_LABELLED = 1000  # points in a block, at least
_NEIGHBOURS = 12
_COLUMNS = 1, 2, 4, 8, 16, 32  # metres
_PEAK_RATE = 0.005
_WIDTH = 32


def thinning(
    points: np.ndarray, labels: np.ndarray, strength: float, rng: np.random.Generator
) -> Cloud:
    """Keep each point with probability 0.1^strength."""
    keep = rng.random(len(points)) < 0.1**strength
    return points[keep], labels[keep]


def height_noise(
    points: np.ndarray, labels: np.ndarray, strength: float, rng: np.random.Generator
) -> Cloud:
    """Add Gaussian noise of 0.3 m × strength to each height."""
    moved = points.copy()
    moved[:, 2] += rng.normal(0, 0.3 * strength, len(points))
    return moved, labels


def strip_offset(
    points: np.ndarray, labels: np.ndarray, strength: float, rng: np.random.Generator
) -> Cloud:
    """Move a random half of the points, as a misaligned strip: (1, 0, 0.5) m × strength."""
    moved = points.copy()
    moved[rng.random(len(points)) < 0.5, :3] += strength * np.array([1, 0, 0.5])
    return moved, labels


SHIFTS: dict[str, Callable[[np.ndarray, np.ndarray, float, np.random.Generator], Cloud]] = {
    "thinning": thinning,
    "height noise": height_noise,
    "strip offset": strip_offset,
}


def read(data: Path | str, site: str) -> Cloud:
    """A whole site's points, and their labels, which index `NAMES` or are −1."""
    folder = Path(data, "aerial")
    tiles = [laspy.read(path) for path in sorted(folder.glob(f"{site}*.la[sz]"))]
    if not tiles:
        raise FileNotFoundError(f"Expected tiles of {site} in {folder}, found none.")
    points = np.vstack([np.column_stack([t.xyz, *(t[name] for name in FIELDS)]) for t in tiles])
    table = np.array([_CLASSES.get(raw, -1) for raw in range(256)])
    return points, table[np.concatenate([np.asarray(tile.classification) for tile in tiles])]


def to_input(coords: np.ndarray | Tensor, fields: np.ndarray | Tensor) -> dict[str, Tensor]:
    """One block's map coordinates (N, 3) in float64 and `FIELDS` (N, 3), as the model's dict.

    `coord` is in metres from the block's lowest corner. `feat` is the intensity over the block's
    median, as sensors differ in scale, and whether a return is its pulse's first and its last.
    """
    coords = torch.as_tensor(coords, dtype=torch.float64)
    intensity, number, returns = torch.as_tensor(fields, dtype=torch.float64).T
    relative = (intensity / intensity.median().clamp_min(1)).clamp_max(4)
    feat = torch.stack([relative, number <= 1, number >= returns], 1)
    return {"coord": (coords - coords.amin(0)).float(), "feat": feat.float()}


def blocks(data: Path | str, shift: str | None = None, strength: float = 0) -> list[Frame]:
    """Up to 8 square blocks from each held-out site. A shift acts on each block once it is cut."""
    frames = []
    for site in HELD_OUT_SITES:
        cloud, rng = read(data, site), np.random.default_rng(list(site.encode()))
        squares = [s for s in _squares(cloud[0]) if (cloud[1][s] >= 0).sum() >= _LABELLED]
        for i in sorted(rng.permutation(len(squares))[:_BLOCKS]):
            points, labels = (part[squares[i]] for part in cloud)
            if shift:
                points, labels = SHIFTS[shift](points, labels, strength, rng)
            block = to_input(points[:, :3], points[:, 3:])
            frames.append(Frame(block, torch.from_numpy(labels), site))
    return frames


def _squares(points: np.ndarray) -> list[np.ndarray]:
    """The indices in each cell of the coarsest grid that has at most `BLOCK` points in any."""
    xy = points[:, :2] - points[:, :2].min(0)
    grids = ((xy / xy.max() * n).astype(int).clip(max=n - 1) @ [n, 1] for n in count(1))
    cell = next(grid for grid in grids if np.bincount(grid).max() <= BLOCK)
    return [np.flatnonzero(cell == i) for i in np.unique(cell)]


def _cells(coord: Tensor, size: float | Tensor) -> Tensor:
    """Each point's cell in a grid on the given axes, numbered without gaps: (N,)."""
    index = ((coord - coord.amin(0)) / size).long()
    key = (index << 20 * torch.arange(index.shape[1], device=index.device)).sum(1)
    return key.unique(return_inverse=True)[1]


def _pool(x: Tensor, cell: Tensor, how: str) -> Tensor:
    """For each point, the reduction of x over its cell."""
    pooled = x.new_zeros(int(cell.max()) + 1, x.shape[1])
    pooled = pooled.scatter_reduce(0, cell[:, None].expand_as(x), x, how, include_self=False)
    return pooled.index_select(0, cell)


def _unit(inputs: int, outputs: int = _WIDTH) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, outputs), nn.LayerNorm(outputs), nn.ReLU())


class Neighbours(nn.Module):
    """Adds the maximum over each point's neighbours, given their features and offsets."""

    def __init__(self):
        super().__init__()
        self.point, self.edge = nn.Linear(_WIDTH, _WIDTH), nn.Linear(5, _WIDTH, bias=False)
        self.mix = _unit(2 * _WIDTH)

    def forward(self, x: Tensor, index: Tensor, edges: Tensor) -> Tensor:
        members = self.point(x).index_select(0, index.flatten()).unflatten(0, index.shape)
        return x + self.mix(torch.cat([x, (members + self.edge(edges)).max(1).values], 1))


class Voxels(nn.Module):
    """Adds the mean over each point's voxel."""

    def __init__(self):
        super().__init__()
        self.point, self.mix = _unit(_WIDTH + 3), _unit(2 * _WIDTH)

    def forward(self, x: Tensor, coord: Tensor, size: Tensor) -> Tensor:
        cell = _cells(coord, size)
        y = self.point(torch.cat([x, 4 * (coord - _pool(coord, cell, "mean")) / size], 1))
        return x + self.mix(torch.cat([y, _pool(y, cell, "mean")], 1))


class AerialNet(nn.Module):
    """One block as `to_input` gives it, to logits (N, 4). `classifier` reads 48 features.

    Sites have from 0.1 to 30 points/m², so neighbourhoods scale with the points' spacing.
    """

    def __init__(self):
        super().__init__()
        self.embed = _unit(len(FIELDS) + 2 * len(_COLUMNS) + 1)
        self.near = nn.ModuleList(Neighbours() for _ in range(2))
        self.far = nn.ModuleList(Voxels() for _ in range(2))
        self.fuse = _unit(_WIDTH, 48)
        self.classifier = nn.Linear(48, len(NAMES))

    def forward(self, block: dict[str, Tensor]) -> Tensor:
        coord = block["coord"]
        xyz = coord.detach().cpu().numpy()
        _, found = KDTree(xyz).query(xyz, range(1, min(_NEIGHBOURS, len(xyz)) + 1))
        index = torch.from_numpy(found).to(coord.device)
        offset = coord[index] - coord[:, None]
        distance = offset.norm(dim=2, keepdim=True)
        radius = distance[:, -1:].clamp_min(0.01)
        edges = torch.cat([offset / radius, distance / radius, (5 * offset[..., 2:]).asinh()], 2)

        z, heights = coord[:, 2:], []
        for size in _COLUMNS:
            cell = _cells(coord[:, :2], size)
            heights += [z - _pool(z, cell, "amin"), _pool(z, cell, "amax") - z]
        heights = (5 * torch.cat(heights, 1)).asinh() / 2 - 1
        x = self.embed(torch.cat([block["feat"], heights, radius[:, 0].log()], 1))

        for near, far, scale in zip(self.near, self.far, (3, 8), strict=True):
            x = far(near(x, index, edges), coord, scale * radius.median())
        return self.classifier(self.fuse(x))


def _crop(cloud: Cloud, rng: np.random.Generator) -> Cloud:
    """A random square: thinned, turned, scaled, on a slope, and with another contrast."""
    keep = np.flatnonzero(rng.random(len(cloud[0])) < 0.1 ** rng.random())
    xy = cloud[0][keep, :2]
    angle, size = rng.uniform(0, 2 * np.pi), int(BLOCK * 0.25 ** rng.random())
    cos, sin = np.cos(angle), np.sin(angle)
    xy = (xy - rng.choice(xy)) @ [[cos, sin], [-sin, cos]]
    near = np.argpartition(np.maximum(*np.abs(xy).T), min(size, len(xy) - 1))[:size]
    points, labels = (part[keep[near]] for part in cloud)
    points[:, :2] = xy[near] * rng.uniform(0.8, 1.25)
    points[:, 2] += points[:, :2] @ rng.normal(0, 0.03, 2)
    points[:, 3] **= rng.uniform(0.5, 1.5)
    return points, labels


@torch.enable_grad()  # a benchmark may first ask for the model while it scores
def train(clouds: Sequence[Cloud], seed: int, steps: int = STEPS) -> AerialNet:
    """Minimise cross-entropy on one crop of each cloud a step; return the model in eval mode."""
    torch.manual_seed(seed)
    model, rng = AerialNet(), np.random.default_rng(seed)
    optimiser = torch.optim.AdamW(model.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, _PEAK_RATE, total_steps=steps)
    for _ in range(steps):
        optimiser.zero_grad()
        for points, labels in (_crop(cloud, rng) for cloud in clouds):
            logits = model(to_input(points[:, :3], points[:, 3:]))
            F.cross_entropy(logits, torch.from_numpy(labels), ignore_index=-1).backward()
        optimiser.step()
        schedule.step()
    return model.eval()


def trained(data: Path | str, seed: int, steps: int = STEPS) -> AerialNet:
    """The model that `train` gives on `TRAINING_SITES`, from `CACHE` after the first call."""
    path = CACHE / f"seed{seed}-steps{steps}.pt"
    if not path.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(f".{os.getpid()}.partial")
        clouds = [read(data, site) for site in TRAINING_SITES]
        torch.save(train(clouds, seed, steps).state_dict(), partial)
        partial.replace(path)
    model = AerialNet()
    model.load_state_dict(torch.load(path, weights_only=True))
    return model.eval()
