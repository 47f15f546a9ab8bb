"""SqueezeSeg (Wu et al., 2018), laid out to load lidar-bonnetal's weights (Milioto et al.)."""

from pathlib import Path

import torch
from torch import Tensor, nn

from . import bonnetal


class Fire(nn.Module):
    def __init__(self, inputs: int, squeezed: int, outputs: int, upsample: bool = False):
        super().__init__()
        self.squeeze = nn.Conv2d(inputs, squeezed, 1)
        self.upconv = (
            nn.ConvTranspose2d(squeezed, squeezed, (1, 4), (1, 2), (0, 1))
            if upsample
            else nn.Identity()
        )
        self.expand1x1 = nn.Conv2d(squeezed, outputs // 2, 1)
        self.expand3x3 = nn.Conv2d(squeezed, outputs // 2, 3, padding=1)

    def forward(self, x: Tensor) -> Tensor:
        x = self.upconv(self.squeeze(x).relu()).relu()
        return torch.cat([self.expand1x1(x), self.expand3x3(x)], 1).relu()


def _stage(*blocks: tuple[int, int, int]) -> nn.Sequential:
    return nn.Sequential(nn.MaxPool2d(3, (1, 2), 1), *(Fire(*widths) for widths in blocks))


class SqueezeSeg(nn.Module):
    """Range images (B, 5, 64, W) to logits (B, 20, 64, W); channel 0 is the ignored class."""

    def __init__(self):
        super().__init__()
        self.encoder = nn.ModuleDict(
            {
                "conv1a": nn.Sequential(nn.Conv2d(5, 64, 3, (1, 2), 1), nn.ReLU()),
                "conv1b": nn.Conv2d(5, 64, 1),
                "fire23": _stage((64, 16, 128), (128, 16, 128)),
                "fire45": _stage((128, 32, 256), (256, 32, 256)),
                "fire6789": _stage((256, 48, 384), (384, 48, 384), (384, 64, 512), (512, 64, 512)),
            }
        )
        widths = [(512, 64, 256), (256, 32, 128), (128, 16, 64), (64, 16, 64)]
        self.decoder = nn.ModuleDict(
            {f"firedec{i}": Fire(*block, upsample=True) for i, block in enumerate(widths, 10)}
        )
        self.classifier = nn.Sequential(nn.Dropout2d(0.3), nn.Conv2d(64, 20, 3, padding=1))

    def forward(self, image: Tensor) -> Tensor:
        skips = [self.encoder["conv1b"](image)]
        x = self.encoder["conv1a"](image)
        for name in "fire23", "fire45", "fire6789":
            skips.append(x)
            x = self.encoder[name](x)
        for block in self.decoder.values():
            x = block(x) + skips.pop()
        return self.classifier(x)


def load(folder: Path | str) -> SqueezeSeg:
    """The model in eval mode, from a folder of its three state dicts."""
    model = SqueezeSeg()
    model.load_state_dict(bonnetal.read(folder))
    return model.eval()
