"""The options that commands share."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import click

from gmm_nig.lidar.backbones import BACKBONES
from gmm_nig.lidar.coverage import MAX_LOST

__all__ = [
    "ACCELERATOR",
    "CLASSES",
    "DATA",
    "JSON",
    "KNN",
    "OVERWRITE",
    "PATH",
    "RUN",
    "SENSOR",
    "SPLIT",
    "TRAINING",
    "option",
    "parse_settings",
]

PATH = click.Path(path_type=Path)
_COUNT = click.IntRange(min=1)
_SPLITS = "train, val, test, all, or a list such as 08,09."


def option(names: str, text: str, **settings: Any) -> click.Option:
    return click.Option(names.split(), help=text, **{"show_default": True, **settings})


RUN = click.Argument(["run"], type=PATH)
DATA = option(
    "--data",
    "A dataset's root, a sequence, a folder of scans or one scan.",
    type=PATH,
    required=True,
)
SPLIT = option("--split", f"Scans to score: {_SPLITS}", show_default="val, or all")
CLASSES = option("--classes", "Your label ids, in the style of semantic-kitti.yaml.", type=PATH)
KNN = option("--knn", "Average each point's nearest pixels in range.", is_flag=True)
JSON = option("--json as_json", "Print the result as JSON.", is_flag=True)
OVERWRITE = option("--overwrite", "Replace finished output.", is_flag=True)
ACCELERATOR = option("--accelerator", "auto, cpu or gpu.", default="auto")

SENSOR = [
    option("--height", "Rows of the range image: the sensor's beams.", type=int),
    option("--width", "Columns of the range image.", type=int),
    option("--fov-up", "The top beam's elevation in degrees, such as 3.", type=float),
    option("--fov-down", "The bottom beam's elevation, such as -25.", type=float),
    option(
        "--intensity-scale",
        "The stored intensity that means 1.",
        type=float,
        show_default="by format",
    ),
    option(
        "--max-lost",
        "The share of a scan's returns that may be dropped or clamped.",
        type=click.FloatRange(0, 1),
        default=MAX_LOST,
    ),
]

TRAINING = [
    DATA,
    option("--out", "The run's folder. Give it again to resume.", type=PATH, required=True),
    option("--training", f"Scans to train on: {_SPLITS}", show_default="train, or all"),
    option(
        "--calibration", "Scans held out of training, or none.", show_default="a few sequences"
    ),
    option("--backbone", ", ".join(BACKBONES), default="salsanext"),
    option("--epochs", "By default 50; 80 for nuScenes.", type=int),
    option("--steps", "Optimiser steps, in place of --epochs.", type=int),
    option("--batch-size", "Scans a step in each process.", default=4),
    option("--lr", "AdamW's rate at the peak of the cycle.", default=0.01),
    option("--crop", "Train on sectors of this many columns.", type=int),
    option("--augment/--no-augment", "Flip, turn, move, scale and thin the scans.", default=True),
    option("--focal-gamma", "0 makes the focal loss a cross-entropy.", default=2.0),
    option("--seed", "Seeds weights, order and augmentation.", default=0),
    *SENSOR,
    CLASSES,
    ACCELERATOR,
    option("--precision", "32-true, bf16-mixed or 16-mixed.", default="32-true"),
    option("--devices", "Processes on each node.", type=_COUNT, default=1),
    option("--nodes", "Nodes, which must share --out.", type=_COUNT, default=1),
    option(
        "--workers", "Data-loading workers in each process.", type=click.IntRange(0), default=0
    ),
    option("--logger", "csv, tensorboard, wandb or none.", default="csv"),
    option("--checkpoint-every", "Steps between checkpoints.", type=_COUNT, default=500),
]


def parse_settings(settings: tuple[str, ...]) -> dict[str, Any]:
    """("components=5", "whiten=False") as keyword arguments."""
    options = {}
    for setting in settings:
        name, equals, text = setting.partition("=")
        if not equals:
            raise ValueError(f"expected --set NAME=VALUE, got {setting!r}")
        value: Any = text
        with suppress(json.JSONDecodeError):
            value = json.loads(text.lower().replace("none", "null"))
        options[name.replace("-", "_")] = value
    return options
