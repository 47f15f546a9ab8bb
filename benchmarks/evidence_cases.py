"""The four real models and their data, with every forward pass cached under runs/."""

import copy
import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property, partial
from pathlib import Path
from typing import NamedTuple

import real
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import gmm_nig
from gmm_nig.lidar.datasets import COMMON_CLASSES, FALLING_SNOW
from gmm_nig.lidar.shifts import SHIFTS

RUNS = Path(__file__).resolve().parents[1] / "runs"
UNKNOWN_OBJECTS = 52, 99
STRENGTHS = 0.3, 0.7


class _Given(nn.Conv2d):
    def forward(self, features, logits):
        return logits


class Cached(nn.Module):
    """A model whose classifier's input and output are kept, in float16, for each input."""

    def __init__(self, name: str, build: Callable[[], nn.Module], features: int, classes: int):
        super().__init__()
        self.folder, self.build = RUNS / "passes" / name, cache(build)
        self.classifier = _Given(features, classes, 1)

    def forward(self, image: Tensor) -> Tensor:
        return self.classifier(*self.parts(image))

    def parts(self, image: Tensor) -> list[Tensor]:
        path = self.folder / hashlib.sha1(image.flatten()[::7].numpy().tobytes()).hexdigest()
        if not path.exists():
            model, found = self.build(), []
            layer = [module for module in model.modules() if isinstance(module, nn.Conv2d)][-1]
            with (
                layer.register_forward_hook(lambda _, x, y: found.extend([x[0], y])),
                torch.no_grad(),
            ):
                model(image)
            self.folder.mkdir(parents=True, exist_ok=True)
            torch.save([part.half() for part in found], path.with_suffix(".partial"))
            path.with_suffix(".partial").replace(path)
        return [part.float() for part in torch.load(path, weights_only=True, mmap=True)]


class Pixels(NamedTuple):
    """Random real pixels of a frame at the classifier's resolution, and then its odd ones.

    Attributes:
        ordinary: True for the random ones, on which all but novelty is scored.
        odd: True for unknown objects, falling snow and stray returns.
    """

    frame: real.Frame
    index: Tensor
    features: Tensor
    logits: Tensor
    labels: Tensor
    ordinary: Tensor
    odd: Tensor


@dataclass
class Case:
    name: str
    data: Path
    model: Cached
    size: tuple[int, int] | None = None  # of a camera's frames

    @property
    def lidar(self) -> bool:
        return self.size is None

    @property
    def ignore_index(self) -> int:
        return 0 if self.lidar else real.VOID

    @property
    def common(self) -> list[int]:
        """The classes of the mIoU."""
        return list(COMMON_CLASSES if self.lidar else range(len(real.CAMVID_NAMES)))

    @cached_property
    def clean(self) -> list[Pixels]:
        return self.pixels(real.kitti(self.data) if self.lidar else self.camvid("test"))

    @cached_property
    def simulated(self) -> dict[str, list[Pixels]]:
        """Frames of every place under each shift, at two strengths in turn."""
        load = partial(real.kitti, self.data) if self.lidar else partial(self.camvid, "test")
        every = 6 if self.lidar else 16
        return {
            shift: self.pixels(
                frame
                for turn, strength in enumerate(STRENGTHS)
                for frame in load(shift=shift, strength=strength)[1 + turn * every // 2 :: every]
            )
            for shift in (SHIFTS if self.lidar else real.IMAGE_SHIFTS)
        }

    def camvid(self, split: str, **shift) -> list[real.Frame]:
        return real.camvid(self.data, split, self.size, **shift)

    def pixels(self, frames) -> list[Pixels]:
        return [self._pixels(frame) for frame in frames]

    def wrap(self, geometry: bool = True, **settings) -> gmm_nig.Handle:
        keys = {"coords": real.coords, "mask": real.mask} if self.lidar and geometry else {}
        logits = settings.pop("host_logits", True)
        config = gmm_nig.HeadConfig(**settings)
        return gmm_nig.wrap(
            copy.deepcopy(self.model).eval(),
            ignore_index=self.ignore_index,
            host_logits=logits,
            config=config,
            **keys,
        )

    def _pixels(self, frame: real.Frame) -> Pixels:
        features, logits = self.model.parts(frame.input[None])
        grid = F.interpolate(
            frame.labels[None, None].float(), logits.shape[2:], mode="nearest-exact"
        )
        labels = grid.flatten().long()
        filled, odd = torch.ones_like(labels) > 0, torch.zeros_like(labels) > 0
        if self.lidar:
            filled = real.mask(frame.input[None]).flatten()
            odd = torch.isin(frame.raw.flatten(), torch.tensor([*UNKNOWN_OBJECTS, FALLING_SNOW]))
        order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
        some = order[filled[order]][: 8000 if self.lidar else 1200]
        index = torch.cat([some, order[odd[order]][::8]])
        ordinary = torch.arange(len(index)) < len(some)
        columns = [part[0].flatten(1).T[index] for part in (features, logits)]
        return Pixels(frame, index, *columns, labels[index], ordinary, odd[index])


def resnet(data: Path, seed: int = 0, day_only: bool = False) -> Case:
    name = f"resnet-{seed}{'-day' * day_only}"
    build = partial(real.resnet.trained, data, seed, day_only=day_only)
    return Case("ResNet-18 net", data, Cached(name, build, 64, 11), real.resnet.SIZE)


def case(name: str, data: Path) -> Case:
    if name == "resnet":
        return resnet(data)
    title, features, classes, size = {
        "mininet": ("MiniNet", 48, 20, None),
        "squeezeseg": ("SqueezeSeg", 64, 20, None),
        "cgnet": ("CGNet", 256, 11, (480, 360)),
    }[name]
    build = partial(getattr(real, name).load, data / name)
    return Case(title, data, Cached(name, build, features, classes), size)
