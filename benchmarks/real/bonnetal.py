"""Checkpoints in the layout of lidar-bonnetal (Milioto et al.): one state dict for each part."""

from pathlib import Path

import torch
from torch import Tensor

_FILES = {
    "encoder": "backbone",
    "decoder": "segmentation_decoder",
    "classifier": "segmentation_head",
}


def read(folder: Path | str) -> dict[str, Tensor]:
    """The three files as one state dict, under `encoder`, `decoder` and `classifier`."""
    return {
        f"{part}.{key}": value
        for part, name in _FILES.items()
        for key, value in torch.load(Path(folder, name), "cpu", weights_only=True).items()
    }
