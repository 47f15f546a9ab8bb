"""CamVid (Brostow et al.) in its 11-class form (Badrinarayanan et al.), clean or shifted."""

import io
import math
from collections.abc import Callable
from itertools import groupby
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageFilter

from .frame import Frame

NAMES = [
    "sky",
    "building",
    "pole",
    "road",
    "sidewalk",
    "tree",
    "sign",
    "fence",
    "car",
    "pedestrian",
    "bicyclist",
]
VOID = 11
DUSK = "0001TP"
SIZE = 480, 360

_RUN = 15  # test frames in the shortest place
_AIRLIGHT = 220, 220, 220


def haze(image: Image.Image, strength: float) -> Image.Image:
    """Blend in uniform light grey, with weight 0.8 × strength."""
    return Image.blend(image, Image.new("RGB", image.size, _AIRLIGHT), 0.8 * strength)


def blur(image: Image.Image, strength: float) -> Image.Image:
    """Gaussian blur with σ = 1% of the width × strength."""
    return image.filter(ImageFilter.GaussianBlur(0.01 * image.width * strength))


def jpeg(image: Image.Image, strength: float) -> Image.Image:
    """Compress at quality 100 × 0.05^strength."""
    file = io.BytesIO()
    image.save(file, "JPEG", quality=round(100 * 0.05**strength))
    return Image.open(file)


def darkness(image: Image.Image, strength: float) -> Image.Image:
    """Raise values in 0–1 to the power 1 + 2 × strength."""
    return image.point(lambda value: round(255 * math.pow(value / 255, 1 + 2 * strength)))


SHIFTS: dict[str, Callable[[Image.Image, float], Image.Image]] = {
    shift.__name__: shift for shift in (haze, blur, jpeg, darkness)
}


def camvid(
    data: Path | str,
    split: str,
    size: tuple[int, int] = SIZE,
    shift: str | None = None,
    strength: float = 0,
) -> list[Frame]:
    """The frames of "train", "val" or "test" at size = (width, height), in order of time.

    A place is a drive, or in the test split a run of 15 or more successive frames of one drive.
    The shift is applied after resizing, with a strength from 0 (no change) to 1 (severe).
    """
    folder = Path(data, "camvid", split)
    paths = sorted(folder.glob("*.jpg"))
    if not paths:
        raise FileNotFoundError(f"Expected JPEG frames in {folder}, found none. Check the path.")
    places = _runs(paths) if split == "test" else map(_drive, paths)
    frames = []
    for path, place in zip(paths, places, strict=True):
        image = Image.open(path).convert("RGB").resize(size, Image.Resampling.BILINEAR)
        if shift and strength:
            image = SHIFTS[shift](image, strength)
        labels = Image.open(folder.with_name(f"{split}annot") / f"{path.stem}.png")
        labels = labels.resize(size, Image.Resampling.NEAREST)
        rgb = torch.from_numpy(np.array(image)).permute(2, 0, 1).contiguous().float()
        frames.append(Frame(rgb, torch.from_numpy(np.array(labels)).long(), place))
    return frames


def _drive(path: Path) -> str:
    return path.stem.split("_")[0]


def _runs(paths: list[Path]) -> list[str]:
    """Cut each drive into as many even runs as it can hold."""
    places: list[str] = []
    for drive, group in groupby(paths, _drive):
        count = len(list(group))
        places += [f"{drive}/{i * max(count // _RUN, 1) // count}" for i in range(count)]
    return places
