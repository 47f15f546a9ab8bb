"""PointNet++ (Qi et al., 2017), laid out to load Jiang-Muyun's weights, and the sector it sees."""

from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from scipy.spatial import KDTree
from torch import Tensor, nn
from torch.nn import functional as F

from . import scans
from .frame import Frame

NAMES = scans.NAMES[1:]

_SCALE = 70, 70, 3
_GROUP = 32
_CHUNK = 2048
_NEGLIGIBLE = 1e-12


def _farthest(xyz: Tensor, count: int) -> Tensor:
    """Farthest-point sampling from the first point: indices, (count,)."""
    axes = xyz.detach().cpu().numpy().T.copy()
    nearest, chosen = np.full(len(xyz), np.inf, axes.dtype), [0]
    for _ in range(count - 1):
        offset = axes - axes[:, chosen[-1], None]
        np.minimum(nearest, np.einsum("ij,ij->j", offset, offset), out=nearest)
        chosen.append(int(nearest.argmax()))
    return torch.tensor(chosen, device=xyz.device)


@torch.no_grad()
def _groups(xyz: Tensor, centres: Tensor, radius: float) -> Tensor:
    """The first 32 points near each of the indexed centres, which fill any gaps: (S, 32)."""
    groups = centres[:, None].repeat(1, _GROUP)
    filled = torch.zeros_like(centres)
    # Most groups fill from the first chunk of a shuffled scan.
    for start in range(0, len(xyz), _CHUNK):
        short = (filled < _GROUP).nonzero()[:, 0]
        near = torch.cdist(xyz[centres[short]], xyz[start : start + _CHUNK]) <= radius
        seen = near.cumsum(1) + filled[short, None]
        row, column = (near & (seen <= _GROUP)).nonzero().T
        groups[short[row], seen[row, column] - 1] = start + column
        filled[short] = seen[:, -1]
    return groups


class Layers(nn.Module):
    """Linear layers on rows, each with batch norm and ReLU."""

    def __init__(self, *widths: int):
        super().__init__()
        self.mlp_convs = nn.ModuleList(nn.Linear(*pair) for pair in pairwise(widths))
        self.mlp_bns = nn.ModuleList(nn.BatchNorm1d(width) for width in widths[1:])

    def run(self, x: Tensor) -> Tensor:
        for linear, norm in zip(self.mlp_convs, self.mlp_bns, strict=True):
            x = norm(linear(x)).relu_()
        return x


class Down(Layers):
    """Picks centres, and gives each the maximum over its group."""

    def __init__(self, count: int, radius: float, inputs: int, *widths: int):
        super().__init__(3 + inputs, *widths)
        self.count, self.radius = count, radius

    def forward(self, xyz: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        centres = _farthest(xyz, self.count)
        groups = _groups(xyz, centres, self.radius)
        members = torch.cat([xyz[groups] - xyz[centres, None], x[groups]], 2)
        return xyz[centres], self.run(members.flatten(0, 1)).unflatten(0, groups.shape).amax(1)


class Up(Layers):
    """Gives each finer point the features of its 3 nearest coarser ones."""

    def forward(self, fine: Tensor, coarse: Tensor, x: Tensor, skip: Tensor | None) -> Tensor:
        _, index = KDTree(coarse.detach().cpu()).query(fine.detach().cpu(), 3)
        index = torch.from_numpy(index).to(x.device)
        weights = 1 / (coarse[index] - fine[:, None]).square().sum(2).clamp_min(1e-10)
        x = F.embedding_bag(index, x, mode="sum", per_sample_weights=F.normalize(weights, 1))
        return self.run(x if skip is None else torch.cat([skip, x], 1))


class PointNet2(nn.Module):
    """One scan as `front` gives it, to logits (N, 19). `conv2` is linear, on 128 features."""

    def __init__(self):
        super().__init__()
        self.sa1 = Down(1024, 0.1, 1, 32, 32, 64)
        self.sa2 = Down(256, 0.2, 64, 64, 64, 128)
        self.sa3 = Down(64, 0.4, 128, 128, 128, 256)
        self.sa4 = Down(16, 0.8, 256, 256, 256, 512)
        self.fp4 = Up(768, 256, 256)
        self.fp3 = Up(384, 256, 256)
        self.fp2 = Up(320, 256, 128)
        self.fp1 = Up(128, 128, 128, 128)
        self.conv1, self.bn1 = nn.Linear(128, 128), nn.BatchNorm1d(128)
        self.dropout = nn.Dropout(0.5)
        self.conv2 = nn.Linear(128, len(NAMES))

    def forward(self, scan: dict[str, Tensor]) -> Tensor:
        xyz = (scan["coord"] / scan["coord"].new_tensor(_SCALE)).clamp(-1, 1)
        x = (2 * scan["feat"][:, 3:] - 1).clamp(-1, 1)
        levels: list[tuple[Tensor, Tensor | None]] = []
        for down in self.sa1, self.sa2, self.sa3, self.sa4:
            levels.append((xyz, x if levels else None))
            xyz, x = down(xyz, x)
        for up in self.fp4, self.fp3, self.fp2, self.fp1:
            fine, skip = levels.pop()
            xyz, x = fine, up(fine, xyz, x, skip)
        return self.conv2(self.dropout(self.bn1(self.conv1(x)).relu_()))


def load(folder: Path | str) -> PointNet2:
    """The model in eval mode, from the folder that holds `pointnet2-inview-0.55884-0001.pth`."""
    state = torch.load(Path(folder, "pointnet2-inview-0.55884-0001.pth"), "cpu", weights_only=True)
    model = PointNet2()
    # Some weights have decayed to denormals, on which a CPU is many times slower.
    model.load_state_dict(
        {
            key.removeprefix("module."): (value * (value.abs() > _NEGLIGIBLE)).squeeze()
            for key, value in state.items()
        }
    )
    return model.eval()


def front(data: Path | str, shift: str | None = None, strength: float = 0) -> list[Frame]:
    """The scans of `kitti`, shifted, then cut to the front sector and shuffled.

    `coord` is in metres, and `feat` is x, y, z and intensity. Labels index `NAMES`, or are −1.
    """
    return front_of(data, "semantickitti", shift, strength)


def front_of(
    data: Path | str, name: str, shift: str | None = None, strength: float = 0
) -> list[Frame]:
    """As `front`, for "wads" or "nuscenes". The latter is turned so that x points ahead."""
    frames = []
    for scan in scans.find(data, name):
        points, classes, raw = scans.read(scan, shift, strength)
        if name == "nuscenes":
            points = points[:, [1, 0, 2, 3]] * points.new_tensor([1, -1, 1, 1])
        x, y, z, _ = points.T
        azimuth, elevation = y.atan2(x).rad2deg(), z.atan2(points[:, :3].norm(dim=1)).rad2deg()
        inside = ((azimuth.abs() < 40) & (elevation.abs() < 20)).numpy()
        order = np.random.default_rng(0).permutation(len(points))
        keep = torch.from_numpy(order[inside[order]])
        cloud = {"coord": points[keep, :3], "feat": points[keep]}
        frames.append(Frame(cloud, (classes[keep] - 1).clamp_min(-1), scan.group, raw[keep]))
    return frames
