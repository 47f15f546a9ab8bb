"""The six real models and their data, with every forward pass cached under runs/."""

import argparse
import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial
from pathlib import Path
from typing import NamedTuple

import real
import torch
import torch.nn.functional as F
from common import keep_freed_memory
from torch import Tensor, nn

import gmm_nig
from gmm_nig.lidar.datasets import COMMON_CLASSES, FALLING_SNOW
from gmm_nig.lidar.shifts import SHIFTS

RUNS = Path(__file__).resolve().parents[1] / "runs"
MODELS = "mininet", "squeezeseg", "cgnet", "resnet", "pointnet2", "aerial"
UNKNOWN_OBJECTS = 52, 99
STRENGTHS = 0.3, 0.7
ALARM_STRENGTHS = 0.3, 0.5, 0.7, 1.0
FOLDS = 3
MOST_FRAMES = 60  # to fit on


class _GivenConv(nn.Conv2d):
    def forward(self, features, logits):
        return logits


class _GivenLinear(nn.Linear):
    forward = _GivenConv.forward


class Cached(nn.Module):
    """A model whose classifier's input and output are kept, in float16, for each input."""

    def __init__(self, name: str, build: Callable[[], nn.Module], sizes, points: bool = False):
        super().__init__()
        self.folder, self.build = RUNS / "passes" / name, build
        self.classifier = _GivenLinear(*sizes) if points else _GivenConv(*sizes, 1)
        for parameter in self.parameters():
            nn.init.zeros_(parameter)

    def forward(self, inputs) -> Tensor:
        return self.classifier(*self.parts(inputs))

    def parts(self, inputs) -> list[Tensor]:
        values = inputs["feat"] if isinstance(inputs, dict) else inputs
        path = self.folder / hashlib.sha1(values.flatten()[::7].numpy().tobytes()).hexdigest()
        if not path.exists():
            model, found, kind = self.build(), [], type(self.classifier).__base__
            layer = [module for module in model.modules() if isinstance(module, kind)][-1]
            with (
                layer.register_forward_hook(lambda _, x, y: found.extend([x[0], y])),
                torch.no_grad(),
            ):
                model(inputs)
            self.folder.mkdir(parents=True, exist_ok=True)
            partial_path = path.with_suffix(f".{id(found)}")
            torch.save([part.half() for part in found], partial_path)
            partial_path.replace(path)
        return [part.float() for part in torch.load(path, weights_only=True, mmap=True)]


class Points(NamedTuple):
    """Random real points of a frame at the size of its labels, and then its odd ones.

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
    """A model and its frames.

    Attributes:
        kind: "range" for range images, "image" for a camera's, or "points".
        load: `load(shift=…, strength=…)` gives the frames.
        common: The classes of the mIoU.
    """

    name: str
    kind: str
    data: Path
    build: Callable[[], Cached]
    load: Callable[..., list[real.Frame]]
    shifts: Sequence[str]
    ignore_index: int
    common: Sequence[int]

    @cached_property
    def model(self) -> Cached:
        return self.build().eval()

    @cached_property
    def clean(self) -> list[Points]:
        return self.points(self.frames())

    @cached_property
    def simulated(self) -> dict[str, list[Points]]:
        return {shift: self.shifted(shift) for shift in self.shifts}

    def shifted(self, shift: str, strengths: Sequence[float] = STRENGTHS) -> list[Points]:
        """Frames of every place under a shift, at each of the strengths in turn."""
        every = 16 if self.kind == "image" else 6
        return self.points(
            frame
            for turn, strength in enumerate(strengths)
            for frame in self.frames(shift, strength)[
                (1 + turn * every // len(strengths)) % every :: every
            ]
        )

    def frames(self, shift: str | None = None, strength: float = 0) -> list[real.Frame]:
        """Each named by its position, which is that of the same frame when clean."""
        return [
            f._replace(name=n) for n, f in enumerate(self.load(shift=shift, strength=strength))
        ]

    def once(self, name: str, fit: Callable, frames):
        """The method of that name, fitted at the first call."""
        fitted = vars(self).setdefault("_fitted", {})
        return fitted[name] if name in fitted else fitted.setdefault(name, fit(self, frames))

    def folds(self, places: Sequence[str] | None = None):
        """Each third of the places in turn, with frames of the others to fit on."""
        places = places or sorted({f.frame.place for f in self.clean})
        for fold in range(FOLDS):
            held = places[fold::FOLDS]
            yield held, thinned([f for f in self.clean if f.frame.place not in held])

    def batch(self, frame: real.Frame):
        if self.kind == "points":
            return frame.input, frame.labels
        return frame.input[None], frame.labels[None]

    def wrap(self, **settings) -> gmm_nig.Handle:
        keys = {"coords": real.coords, "mask": real.mask} if self.kind == "range" else {}
        keys |= {
            k: settings.pop(k) for k in ("host_logits", "coords", "components") if k in settings
        }
        config = gmm_nig.HeadConfig(**settings)
        return gmm_nig.wrap(
            self.build().eval(), ignore_index=self.ignore_index, config=config, **keys
        )

    def points(self, frames) -> list[Points]:
        return [self._points(frame) for frame in frames]

    def at(self, values: Tensor, frame: real.Frame, index: Tensor) -> Tensor:
        """The classifier's features or logits at some of the labels' positions."""
        if self.kind == "points":
            return values[index]
        if values.shape[2:] == frame.labels.shape:
            return values[0].flatten(1).T[index]
        height, width = frame.labels.shape
        place = torch.stack([(index % width + 0.5) / width, (index // width + 0.5) / height], 1)
        return F.grid_sample(values, 2 * place[None, None] - 1, "bilinear", "border", False)[
            0, :, 0
        ].T

    def _points(self, frame: real.Frame) -> Points:
        labels = frame.labels.flatten()
        filled, odd = torch.ones_like(labels) > 0, torch.zeros_like(labels) > 0
        if self.kind == "range":
            filled = real.mask(frame.input[None]).flatten()
            odd = torch.isin(frame.raw.flatten(), torch.tensor([*UNKNOWN_OBJECTS, FALLING_SNOW]))
        order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
        some = order[filled[order]][: 2000 if self.kind == "image" else 8000]
        index = torch.cat([some, order[odd[order]][::8]])
        columns = [self.at(part, frame, index) for part in self.model.parts(self.batch(frame)[0])]
        ordinary = torch.arange(len(index)) < len(some)
        return Points(frame, index, *columns, labels[index], ordinary, odd[index])


def thinned(frames):
    return frames[:: -(-len(frames) // MOST_FRAMES)]


def resnet(data: Path, seed: int = 0, day_only: bool = False) -> Case:
    build = cache(partial(real.resnet.trained, data, seed, day_only=day_only))
    model = partial(Cached, f"resnet-{seed}{'-day' * day_only}", build, (64, 11))
    load = partial(real.camvid, data, "test", real.resnet.SIZE)
    return Case(
        "ResNet-18 net", "image", data, model, load, real.IMAGE_SHIFTS, real.VOID, range(11)
    )


def case(name: str, data: Path) -> Case:
    if name == "resnet":
        return resnet(data)
    build = partial(real.aerial.trained, data, 0)
    build = cache(build if name == "aerial" else partial(getattr(real, name).load, data / name))
    kitti = partial(real.kitti, data), SHIFTS, 0, COMMON_CLASSES
    title, kind, sizes, *rest = {
        "mininet": ("MiniNet", "range", (48, 20), *kitti),
        "squeezeseg": ("SqueezeSeg", "range", (64, 20), *kitti),
        "cgnet": (
            *("CGNet", "image", (256, 11), partial(real.camvid, data, "test")),
            *(real.IMAGE_SHIFTS, real.VOID, range(11)),
        ),
        "pointnet2": (
            *("PointNet++", "points", (128, 19), partial(real.front, data)),
            *(SHIFTS, -1, [c - 1 for c in COMMON_CLASSES]),
        ),
        "aerial": (
            *("Aerial net", "points", (48, 4), partial(real.aerial.blocks, data)),
            *(real.aerial.SHIFTS, -1, range(4)),
        ),
    }[name]
    return Case(title, kind, data, partial(Cached, name, build, sizes, kind == "points"), *rest)


def main(description: str, parts: dict[str, Callable]) -> None:
    """Run `part(case, kinds of rows)` for each chosen part and model."""
    parser = argparse.ArgumentParser(description=description.splitlines()[0])
    parser.add_argument("data", type=Path, help="holds the data sets and the models' weights")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    kinds = "peers", "ablations", "all"
    parser.add_argument("--rows", nargs="*", choices=kinds, default=kinds, help="further rows")
    args = parser.parse_args()
    keep_freed_memory()
    torch.set_grad_enabled(False)
    for model in args.models:
        own = case(model, args.data)
        for part in args.parts:
            parts[part](own, args.rows)
