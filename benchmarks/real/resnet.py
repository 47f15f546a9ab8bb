"""A small CamVid model on ImageNet's ResNet-18 (He et al.; weights by Wightman et al.)."""

import os
from collections.abc import Callable
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional as F

from gmm_nig import discriminative_loss

from .camvid import DUSK, NAMES, VOID, camvid

Loss = Callable[[Tensor, Tensor], Tensor]

SIZE = 256, 192
STEPS = 900
CACHE = Path(__file__).resolve().parents[2] / "runs" / "resnet"

_BATCH = 8
_CROP = 160, 128
_PEAK_RATE = 0.003
_WIDTH = 64


def _unit(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Sequential:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs))


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int):
        super().__init__()
        stride = outputs // inputs
        self.conv1, self.bn1 = _unit(inputs, outputs, 3, stride)
        self.conv2, self.bn2 = _unit(outputs, outputs, 3)
        self.downsample = _unit(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        y = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu_()))
        return (y + self.downsample(x)).relu_()


class Encoder(nn.Module):
    """ResNet-18 up to its third stage, under timm's names."""

    def __init__(self):
        super().__init__()
        self.conv1, self.bn1 = _unit(3, 64, 7, 2)
        self.layer1 = nn.Sequential(Block(64, 64), Block(64, 64))
        self.layer2 = nn.Sequential(Block(64, 128), Block(128, 128))
        self.layer3 = nn.Sequential(Block(128, 256), Block(256, 256))

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        quarter = self.layer1(F.max_pool2d(self.bn1(self.conv1(x)), 3, 2, 1).relu())
        eighth = self.layer2(quarter)
        return quarter, eighth, self.layer3(eighth)


class ResNet(nn.Module):
    """RGB from 0 to 255, (B, 3, H, W), to logits (B, 11, H, W).

    The classifier reads 64 features at a quarter of the size, and its logits are resized.
    """

    def __init__(self):
        super().__init__()
        self.register_buffer("mean", 255 * torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1))
        self.register_buffer("std", 255 * torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1))
        self.encoder = Encoder()
        self.lateral = nn.ModuleList(_unit(width, _WIDTH, 1) for width in (64, 128, 256))
        self.fuse = _unit(_WIDTH, _WIDTH, 3)
        self.classifier = nn.Conv2d(_WIDTH, len(NAMES), 1)
        self.to(memory_format=torch.channels_last)

    def forward(self, image: Tensor) -> Tensor:
        x = ((image - self.mean) / self.std).contiguous(memory_format=torch.channels_last)
        *skips, x = (unit(y) for unit, y in zip(self.lateral, self.encoder(x), strict=True))
        for skip in reversed(skips):
            x = skip + F.interpolate(x, skip.shape[2:], mode="bilinear")
        logits = self.classifier(self.fuse(x.relu()).relu_())
        return F.interpolate(logits, image.shape[2:], mode="bilinear")


def loss(logits: Tensor, labels: Tensor) -> Tensor:
    """Lovász + focal."""
    return discriminative_loss(logits, labels, ignore_index=VOID)


@torch.enable_grad()  # a benchmark may first ask for the model while it scores
def train(
    data: Path | str,
    seed: int,
    steps: int = STEPS,
    day_only: bool = False,
    attach: Callable[[ResNet], Loss] | None = None,
) -> ResNet:
    """Train on CamVid in bfloat16, and return the model in eval mode.

    Arguments:
        seed: Alone fixes the initial weights and the batches.
        day_only: Leave out the drive at dusk.
        attach: Takes the model before the optimiser collects its parameters, and returns the
            function of (output, labels) that replaces `loss`.
    """
    frames = [f for f in camvid(data, "train", SIZE) if not (day_only and f.place == DUSK)]
    torch.manual_seed(seed)
    model = ResNet()
    weights = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    model.encoder.load_state_dict({key: weights[key] for key in model.encoder.state_dict()})
    criterion = attach(model) if attach else loss
    optimiser = torch.optim.AdamW(model.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, _PEAK_RATE, total_steps=steps)
    generator = torch.Generator().manual_seed(seed)

    def draw(count: int) -> int:
        return int(torch.randint(count, (), generator=generator))

    def crop() -> list[Tensor]:
        frame, flip = frames[draw(len(frames))], draw(2)
        left, top = (draw(whole - part + 1) for whole, part in zip(SIZE, _CROP, strict=True))
        window = ..., slice(top, top + _CROP[1]), slice(left, left + _CROP[0])
        return [x[window].flip(-1) if flip else x[window] for x in (frame.input, frame.labels)]

    model.train()
    for _ in range(steps):
        images, labels = map(torch.stack, zip(*(crop() for _ in range(_BATCH)), strict=True))
        optimiser.zero_grad()
        with torch.autocast("cpu", torch.bfloat16):
            output = model(images)
        criterion(output, labels).backward()
        optimiser.step()
        schedule.step()
    return model.eval()


def trained(data: Path | str, seed: int, steps: int = STEPS, day_only: bool = False) -> ResNet:
    """The model that `train` gives, from `CACHE` after the first call."""
    path = CACHE / f"seed{seed}-steps{steps}-{'day' if day_only else 'all'}.pt"
    if not path.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(f".{os.getpid()}.partial")
        torch.save(train(data, seed, steps, day_only).state_dict(), partial)
        partial.replace(path)
    model = ResNet()
    model.load_state_dict(torch.load(path, weights_only=True))
    return model.eval()
