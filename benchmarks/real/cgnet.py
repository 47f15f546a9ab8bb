"""CGNet (Wu et al., 2018), laid out to load its authors' CamVid weights."""

from collections import OrderedDict
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional as F

_MEAN = 105.658, 103.330, 99.625
_EPS = 1e-3
_GATE_WIDTH = 8
_NEGLIGIBLE = 1e-12


def _chain(**modules: nn.Module) -> nn.Sequential:
    return nn.Sequential(OrderedDict(modules))


def _activation(width: int) -> nn.Sequential:
    return _chain(bn=nn.BatchNorm2d(width, _EPS), act=nn.PReLU(width))


def _unit(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Sequential:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    return _chain(conv=conv, **dict(_activation(outputs).named_children()))


def _depthwise(width: int, dilation: int) -> nn.Sequential:
    return _chain(conv=nn.Conv2d(width, width, 3, 1, dilation, dilation, width, bias=False))


class Gate(nn.Module):
    def __init__(self, width: int):
        super().__init__()
        self.fc = nn.Sequential(
            nn.Linear(width, _GATE_WIDTH), nn.ReLU(), nn.Linear(_GATE_WIDTH, width), nn.Sigmoid()
        )

    def forward(self, x: Tensor) -> Tensor:
        return x * self.fc(x.mean((2, 3)))[..., None, None]


class Down(nn.Module):
    """A stage's first block, which halves the size."""

    def __init__(self, inputs: int, width: int, dilation: int):
        super().__init__()
        self.conv1x1 = _unit(inputs, width, 3, 2)
        self.F_loc, self.F_sur = _depthwise(width, 1), _depthwise(width, dilation)
        self.bn, self.act = _activation(2 * width)
        self.reduce = _chain(conv=nn.Conv2d(2 * width, width, 1, bias=False))
        self.F_glo = Gate(width)

    def forward(self, x: Tensor) -> Tensor:
        x = self.conv1x1(x)
        x = self.act(self.bn(torch.cat([self.F_loc(x), self.F_sur(x)], 1)))
        return self.F_glo(self.reduce(x))


class Block(nn.Module):
    def __init__(self, width: int, dilation: int):
        super().__init__()
        self.conv1x1 = _unit(width, width // 2, 1)
        self.F_loc, self.F_sur = _depthwise(width // 2, 1), _depthwise(width // 2, dilation)
        self.bn_prelu = _activation(width)
        self.F_glo = Gate(width)

    def forward(self, x: Tensor) -> Tensor:
        y = self.conv1x1(x)
        return x + self.F_glo(self.bn_prelu(torch.cat([self.F_loc(y), self.F_sur(y)], 1)))


class CGNet(nn.Module):
    """RGB from 0 to 255, (B, 3, H, W), to logits (B, 11, H, W).

    The classifier reads 256 features at an eighth of the size, and its logits are resized.
    """

    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.tensor(_MEAN).view(3, 1, 1), persistent=False)
        self.level1_0 = _unit(3, 32, 3, 2)
        self.level1_1 = _unit(32, 32, 3)
        self.level1_2 = _unit(32, 32, 3)
        self.b1 = _activation(35)
        self.level2_0 = Down(35, 64, 2)
        self.level2 = nn.Sequential(*(Block(64, 2) for _ in range(2)))
        self.bn_prelu_2 = _activation(131)
        self.level3_0 = Down(131, 128, 4)
        self.level3 = nn.Sequential(*(Block(128, 4) for _ in range(20)))
        self.bn_prelu_3 = _activation(256)
        self.classifier = nn.Conv2d(256, 11, 1, bias=False)
        self.to(memory_format=torch.channels_last)

    def forward(self, image: Tensor) -> Tensor:
        image = (image - self.mean).contiguous(memory_format=torch.channels_last)
        half = F.avg_pool2d(image, 3, 2, 1)
        quarter = F.avg_pool2d(half, 3, 2, 1)
        x = self.level1_2(self.level1_1(self.level1_0(image)))
        x = self.level2_0(self.b1(torch.cat([x, half], 1)))
        x = self.level3_0(self.bn_prelu_2(torch.cat([self.level2(x), x, quarter], 1)))
        logits = self.classifier(self.bn_prelu_3(torch.cat([x, self.level3(x)], 1)))
        return F.interpolate(logits, image.shape[2:], mode="bilinear")


def load(folder: Path | str) -> CGNet:
    """The model in eval mode, from the folder that holds `model_800.pth`."""
    state = torch.load(Path(folder, "model_800.pth"), "cpu", weights_only=True)["model"]
    state["classifier.weight"] = state.pop("classifier.0.conv.weight")
    # Half of the weights have decayed to denormals, on which a CPU is many times slower.
    state = {key: value * (value.abs() > _NEGLIGIBLE) for key, value in state.items()}
    model = CGNet()
    model.load_state_dict(state)
    return model.eval()
