"""The options that commands share."""

import inspect
import json
import math
from collections.abc import Callable
from contextlib import suppress
from functools import partial, wraps
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from gmm_nig.lidar.backbones import BACKBONES
from gmm_nig.lidar.config import Config, Hardware
from gmm_nig.lidar.coverage import MAX_LOST, Coverage, check_coverage
from gmm_nig.lidar.datasets import find_scans, read_classes
from gmm_nig.lidar.runs import Workspace, hold_out, thin

__all__ = [
    "Accelerator",
    "Classes",
    "Data",
    "FovDown",
    "FovUp",
    "Height",
    "IntensityScale",
    "Json",
    "Knn",
    "MaxLost",
    "Overwrite",
    "Split",
    "Width",
    "parse_settings",
    "trains",
]

_MOST_CHECKED = 500  # training scans; one sensor made them all
_SPLIT = "train, val, test, all, or a list such as 08,09."


def _recipe(text: str) -> Any:
    return Option(help=text, rich_help_panel="Recipe")


def _sensor(text: str, **limits: Any) -> Any:
    return Option(help=text, rich_help_panel="Sensor and classes", **limits)


def _hardware(text: str, **limits: Any) -> Any:
    return Option(help=text, rich_help_panel="Hardware", **limits)


Data = Annotated[Path, Option(help="A dataset's root, a sequence, a folder of scans or one scan.")]
Split = Annotated[str | None, Option(help=f"Scans to use: {_SPLIT}", show_default="val, or all")]
IntensityScale = Annotated[
    float | None,
    Option(help="The stored intensity that means 1.", show_default="by format"),
]
Knn = Annotated[bool, Option("--knn", help="Average each point's nearest pixels in range.")]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace finished output.")]
Accelerator = Annotated[str, _hardware("auto, cpu or gpu.")]
Height = Annotated[int | None, _sensor("Rows of the range image: the sensor's beams.")]
Width = Annotated[int | None, _sensor("Columns of the range image.")]
FovUp = Annotated[float | None, _sensor("The top beam's elevation in degrees, such as 3.")]
FovDown = Annotated[float | None, _sensor("The bottom beam's elevation, such as -25.")]
Classes = Annotated[Path | None, _sensor("Your label ids, in the style of semantic-kitti.yaml.")]
MaxLost = Annotated[
    float, _sensor("The share of a scan's returns that may be dropped or clamped.", min=0, max=1)
]


def _setup(
    data: Data,
    out: Annotated[Path, Option(help="The run's folder. Give it again to resume.")],
    training: Annotated[
        str | None, Option(help=f"Scans to train on: {_SPLIT}", show_default="train, or all")
    ] = None,
    calibration: Annotated[
        str | None,
        Option(help="Scans held out of training, or none.", show_default="every tenth sequence"),
    ] = None,
    intensity_scale: IntensityScale = None,
    backbone: Annotated[str, _recipe(", ".join(BACKBONES))] = "salsanext",
    epochs: Annotated[int | None, _recipe("By default 50; 80 for nuScenes.")] = None,
    steps: Annotated[int | None, _recipe("Optimiser steps, in place of --epochs.")] = None,
    batch_size: Annotated[int, _recipe("Scans a step in each process.")] = 4,
    lr: Annotated[float, _recipe("AdamW's rate at the peak of the cycle.")] = 0.01,
    height: Height = None,
    width: Annotated[int, _sensor("Columns of the range image.")] = 1024,
    fov_up: FovUp = None,
    fov_down: FovDown = None,
    classes: Classes = None,
    max_lost: MaxLost = MAX_LOST,
    crop: Annotated[int | None, _recipe("Train on sectors of this many columns.")] = None,
    augment: Annotated[bool, _recipe("Flip, turn, move, scale and thin the scans.")] = True,
    focal_gamma: Annotated[float, _recipe("0 makes the focal loss a cross-entropy.")] = 2.0,
    seed: Annotated[int, _recipe("Seeds weights, order and augmentation.")] = 0,
    precision: Annotated[str, _hardware("32-true, bf16-mixed or 16-mixed.")] = "32-true",
    accelerator: Accelerator = "auto",
    devices: Annotated[int, _hardware("Processes on each node.", min=1)] = 1,
    nodes: Annotated[int, _hardware("Nodes, which must share --out.", min=1)] = 1,
    workers: Annotated[int, _hardware("Data-loading workers in each process.", min=0)] = 0,
    logger: Annotated[str, _hardware("csv, tensorboard, wandb or none.")] = "csv",
    checkpoint_every: Annotated[int, _hardware("Steps between checkpoints.", min=1)] = 500,
) -> tuple[Config, Workspace, Coverage]:
    own = read_classes(classes) if classes else None
    find = partial(find_scans, data, classes=own, intensity_scale=intensity_scale)
    scans = find(training, usual="train")
    held = [] if calibration == "none" else find(calibration) if calibration else hold_out(scans)
    hardware = Hardware(accelerator, devices, nodes, workers, logger, checkpoint_every)
    apart = set(held)
    workspace = Workspace(out, [scan for scan in scans if scan not in apart], held, hardware)
    benchmark = scans[0].benchmark
    if steps is None:
        samples = len(workspace.training) * (benchmark.epochs if epochs is None else epochs)
        steps = math.ceil(samples / max(batch_size * hardware.processes, 1))
    elif epochs is not None:
        raise ValueError("expected --epochs or --steps, got both")
    config = Config(
        steps,
        backbone=backbone,
        dataset=benchmark.name,
        seed=seed,
        batch_size=batch_size,
        lr=lr,
        width=width,
        crop=crop,
        augment=augment,
        focal_gamma=focal_gamma,
        precision=precision,
        height=height,
        fov_up=fov_up,
        fov_down=fov_down,
        classes=own,
    )
    checked = thin([*workspace.training, *held], _MOST_CHECKED)
    return config, workspace, check_coverage(checked, config.sensor, max_lost)


def trains(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command the options of training; its first three arguments come from them."""
    shared = inspect.signature(_setup).parameters
    own = dict(list(inspect.signature(command).parameters.items())[3:])

    @wraps(command)
    def run(**values: Any) -> None:
        setup = _setup(**{name: values[name] for name in shared})
        command(*setup, **{name: values[name] for name in own})

    merged = [p.replace(kind=p.KEYWORD_ONLY) for p in {**shared, **own}.values()]
    run.__signature__ = inspect.Signature(merged)  # type: ignore[attr-defined]
    run.__annotations__ = {p.name: p.annotation for p in merged}
    return run


def parse_settings(settings: list[str]) -> dict[str, Any]:
    """["components=5", "whiten=False"] as keyword arguments."""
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
