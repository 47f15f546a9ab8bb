"""MiniNet as a point model, with Pointcept's input and output."""

from collections.abc import Sequence
from itertools import product
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from gmm_nig.lidar.projection import project

from . import mininet
from .scans import SENSOR


class PointMiniNet(nn.Module):
    """The dict that `collate` makes, to {"seg_logits": (N, 20)}.

    `seg_head` is the 3×3 classifier, as a linear layer on the 9 × 48 features around a point's
    pixel. So every point gets the logits of its pixel. The given model loses its classifier.
    """

    def __init__(self, model: mininet.MiniNet):
        super().__init__()
        conv = model.classifier[0]
        del model.classifier
        weight = conv.weight.permute(0, 2, 3, 1).flatten(1)
        self.backbone = model
        self.seg_head = nn.Linear(weight.shape[1], len(weight))
        self.seg_head.load_state_dict({"weight": weight, "bias": conv.bias})

    def forward(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        scans = batch["feat"].tensor_split(batch["offset"][:-1].tolist())
        return {"seg_logits": self.seg_head(torch.cat([self._windows(scan) for scan in scans]))}

    def _windows(self, points: Tensor) -> Tensor:
        view = project(points, SENSOR)
        padded = F.pad(self.backbone.features(view.image[None])[0], [1] * 4).permute(1, 2, 0)
        down, right = view.pixel.new_tensor(list(product(range(3), repeat=2))).T
        pixel = view.pixel.unsqueeze(1)
        index = (pixel // SENSOR.width + down) * padded.shape[1] + pixel % SENSOR.width + right
        return F.embedding(index, padded.flatten(0, 1).contiguous()).flatten(1)


def collate(scans: Sequence[Tensor]) -> dict[str, Tensor]:
    """Join scans of x, y, z and intensity: `coord` (N, 3), `feat` (N, 4), their ends `offset`."""
    feat = torch.cat(list(scans))
    offset = torch.tensor([len(scan) for scan in scans]).cumsum(0)
    return {"coord": feat[:, :3], "feat": feat, "offset": offset}


def load(folder: Path | str) -> PointMiniNet:
    """The model in eval mode, from the folder of MiniNet's three state dicts."""
    return PointMiniNet(mininet.load(folder)).eval()
