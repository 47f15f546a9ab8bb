"""3D-MiniNet-tiny (Alonso et al., 2020), laid out to load its authors' weights."""

from collections import OrderedDict
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from . import bonnetal
from .scans import mask, readings

_CELL = 4
_WIDTH = 96
_EPS = 1e-3

Dilation = tuple[int, int]


def _leaky(x: Tensor) -> Tensor:
    return F.leaky_relu_(x, 0.1)


def _double(x: Tensor) -> Tensor:
    return F.interpolate(x, scale_factor=2, mode="bilinear", align_corners=True)


def _depthwise(width: int, stride: int = 1, dilation: Dilation = (1, 1)) -> nn.Conv2d:
    return nn.Conv2d(width, width, 3, stride, dilation, dilation, groups=width, bias=False)


def _pointwise(inputs: int, outputs: int) -> tuple[nn.Conv2d, nn.BatchNorm2d]:
    return nn.Conv2d(inputs, outputs, 1, bias=False), nn.BatchNorm2d(outputs, _EPS)


def _groups(image: Tensor) -> Tensor:
    """The 4×4 cells, with each pixel's offset from its cell's mean: (B, 11, 16, cells)."""

    def cells(x: Tensor) -> Tensor:
        return F.pixel_unshuffle(x, _CELL).unflatten(1, (-1, _CELL**2)).flatten(3)

    raw, filled = cells(readings(image)), cells(mask(image).unsqueeze(1).to(image.dtype))
    mean = raw.sum(2, keepdim=True) / filled.sum(2, keepdim=True).clamp_min(1)
    offset = (raw - mean) * filled
    length = offset[:, 1:4].square().sum(1, keepdim=True).sqrt()
    return torch.cat([cells(image), offset, length], 1)


class Projection(nn.Module):
    """Learns one vector for each cell: (B, 5, H, W) → (B, 96, H/4, W/4)."""

    def __init__(self):
        super().__init__()
        self.conv_fc1, self.bn1 = _pointwise(11, 12)
        self.conv_fc2, self.bn2 = _pointwise(12, 24)
        self.conv_fc3, self.bn3 = _pointwise(24, 48)
        self.conv_fc4, self.bn4 = _pointwise(48, _WIDTH)
        self.conv_fc_context_1, self.bn_context_1 = _pointwise(24, 48)
        self.conv_fc_context_2, self.bn_context_2 = _pointwise(24, 24)
        self.conv_fc_context_3, self.bn_context_3 = _pointwise(24, 24)
        self.conv = nn.Conv2d(11, _WIDTH, (_CELL**2, 1), bias=False)
        self.bn_conv = nn.BatchNorm2d(_WIDTH, _EPS)
        self.conv_atten = nn.Conv2d(3 * _WIDTH, 3 * _WIDTH, 1)
        self.conv_out, self.bn_out = _pointwise(3 * _WIDTH, _WIDTH)

    def forward(self, image: Tensor) -> Tensor:
        grid = [side // _CELL for side in image.shape[2:]]

        def pool(x: Tensor) -> Tensor:
            return x.amax(2).unflatten(2, grid)

        groups = _groups(image).contiguous(memory_format=torch.channels_last)
        embedded = self.bn2(self.conv_fc2(self.bn1(self.conv_fc1(groups)).relu_())).relu_()
        local = self.bn4(self.conv_fc4(self.bn3(self.conv_fc3(embedded)).relu_()))
        parts, pooled = [pool(local), pool(self.bn_conv(self.conv(groups)))], pool(embedded)
        for i in 1, 2, 3:
            conv, norm = getattr(self, f"conv_fc_context_{i}"), getattr(self, f"bn_context_{i}")
            # A 1×1 layer commutes with gathering neighbours, so it runs once for each cell.
            context = norm(conv(F.pad(pooled, [i] * 4)))
            parts.append(F.max_pool2d(context, 3, 1, dilation=i))
        x = torch.cat(parts, 1).relu_()
        x = x * self.conv_atten(x.mean((2, 3), keepdim=True)).sigmoid()
        return self.bn_out(self.conv_out(x)).relu_()


class Separable(nn.Module):
    """A depthwise convolution, plus a dilated one if asked for, then a pointwise one."""

    def __init__(self, outputs: int = _WIDTH, dilation: Dilation | None = None):
        super().__init__()
        self.conv1, self.bn1 = _depthwise(_WIDTH), nn.BatchNorm2d(_WIDTH, _EPS)
        self.dilated = dilation is not None
        if dilation is not None:
            self.conv2, self.bn2 = _depthwise(_WIDTH, 1, dilation), nn.BatchNorm2d(_WIDTH, _EPS)
        self.pointwise, self.bn = _pointwise(_WIDTH, outputs)

    def forward(self, x: Tensor) -> Tensor:
        y = _leaky(self.bn1(self.conv1(x)))
        if self.dilated:
            y = y + _leaky(self.bn2(self.conv2(x)))
        y = _leaky(self.bn(self.pointwise(y)))
        return y + x if y.shape == x.shape else y


def _chain(**modules: nn.Module) -> nn.Sequential:
    return nn.Sequential(OrderedDict(modules))


def _halve(inputs: int, suffix: str) -> dict[str, nn.Module]:
    return {
        f"conv{suffix}": _depthwise(inputs, 2),
        f"bn{suffix}": nn.BatchNorm2d(inputs),
        f"act{suffix}": nn.LeakyReLU(0.1, inplace=True),
        "conv01": nn.Conv2d(inputs, _WIDTH, 1, bias=False),
        "bn01": nn.BatchNorm2d(_WIDTH),
        "act01": nn.LeakyReLU(0.1, inplace=True),
    }


def _residuals(count: int, dilated: bool) -> dict[str, nn.Module]:
    def block(i: int, j: int) -> Separable:
        return Separable(dilation=(j, 4 * j if i % 2 else j) if dilated else None)

    return {f"residual_{i}": _chain(conv1=block(i, 1), conv2=block(i, 2)) for i in range(count)}


class MiniNet(nn.Module):
    """Range images (B, 5, 64, W) to logits (B, 20, 64, W); channel 0 is the ignored class."""

    def __init__(self):
        super().__init__()
        self.encoder = nn.ModuleDict(
            {
                "proj": Projection(),
                "enc1": _chain(**_halve(5, "0")),
                "enc2": _chain(**_residuals(6, dilated=False)),
                "enc3": _chain(**_halve(_WIDTH, "00"), **_residuals(5, dilated=True)),
            }
        )
        self.decoder = nn.ModuleDict(
            {
                "dec4": _chain(
                    residual=_chain(conv1=Separable()), residual0=_chain(conv1=Separable())
                ),
                "dec3": _chain(residual=_chain(conv1=Separable(48))),
            }
        )
        self.classifier = nn.Sequential(nn.Conv2d(48, 20, 3, padding=1))
        self.to(memory_format=torch.channels_last)

    def features(self, image: Tensor) -> Tensor:
        """The classifier's input, (B, 48, 64, W)."""
        quarter = self.encoder["enc2"](self.encoder["proj"](image))
        x = self.decoder["dec4"](_double(self.encoder["enc3"](quarter)) + quarter)
        return _double(self.decoder["dec3"](_double(x) + self.encoder["enc1"](image)))

    def forward(self, image: Tensor) -> Tensor:
        return self.classifier(self.features(image))


def load(folder: Path | str) -> MiniNet:
    """The model in eval mode, from a folder of its three state dicts."""
    model, state = MiniNet(), bonnetal.read(folder)
    # The checkpoint stores a seventh residual that its configuration leaves out.
    model.load_state_dict({key: state[key] for key in state if ".residual_6." not in key})
    return model.eval()
