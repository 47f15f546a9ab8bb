"""Everything that decides what a run learns, and where it runs."""

from dataclasses import asdict, dataclass, field, replace
from typing import Any

import torch

from gmm_nig.lidar.backbones import BACKBONES
from gmm_nig.lidar.datasets import BENCHMARKS, Benchmark
from gmm_nig.lidar.fingerprints import digest
from gmm_nig.lidar.projection import Sensor

__all__ = ["SCALINGS", "Config", "Hardware", "check_choice"]

SCALINGS = ("none", "temperature", "bias")


@dataclass(frozen=True)
class Config:
    """A run's recipe, which its checkpoint carries. The defaults are the paper's.

    Attributes:
        steps: Optimiser steps of the whole one-cycle schedule.
        crop: The columns of a training sample; by default all, or RangeViT's window of 384.
        focal_gamma: The focal loss's γ; 0 makes it the cross-entropy.
        scaling: What is fitted on held-out scans: "none", a "temperature", or a temperature
            and a "bias" per class. By default, what the method prescribes.
        options: Keyword arguments of the method, such as ``components``.
        height, fov_up, fov_down: The sensor's rows and field of view, if not the dataset's.
        classes: What ``read_classes`` returned, in place of the dataset's own.
    """

    steps: int
    method: str = "gmm-nig"
    backbone: str = "salsanext"
    dataset: str = "semantickitti"
    seed: int = 0
    batch_size: int = 4
    lr: float = 0.01
    width: int = 1024
    crop: int | None = None
    augment: bool = True
    focal_gamma: float = 2.0
    precision: str = "32-true"
    scaling: str | None = None
    options: dict[str, Any] = field(default_factory=dict)
    height: int | None = None
    fov_up: float | None = None
    fov_down: float | None = None
    classes: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        check_choice("backbone", self.backbone, BACKBONES)
        check_choice("dataset", self.dataset, BENCHMARKS)
        check_choice("scaling", self.scaling or "none", SCALINGS)
        check_choice("precision", self.precision, ("32-true", "bf16-mixed", "16-mixed"))
        if self.seed < 0:
            raise ValueError(f"expected a seed of 0 or more, got {self.seed}")
        for name in ("steps", "batch_size", "lr", "width"):
            if not getattr(self, name) > 0:
                raise ValueError(f"expected {name} above 0, got {getattr(self, name)}")
        if self.crop is not None and not 16 <= self.crop <= self.width:
            raise ValueError(f"expected a crop of 16 to {self.width} columns, got {self.crop}")
        _ = self.sensor  # which checks itself

    @property
    def benchmark(self) -> Benchmark:
        return BENCHMARKS[self.dataset].with_classes(self.classes)

    @property
    def sensor(self) -> Sensor:
        given = {name: getattr(self, name) for name in ("height", "width", "fov_up", "fov_down")}
        changes = {name: value for name, value in given.items() if value is not None}
        return replace(BENCHMARKS[self.dataset].sensor, **changes)

    @property
    def columns(self) -> int:
        return self.crop or (min(384, self.width) if self.backbone == "rangevit" else self.width)

    def name(self, *context: Any) -> str:
        """A folder name that changes whenever this recipe or its context, such as data, does."""
        return f"{self.backbone}-{self.method}-seed{self.seed}-{digest(asdict(self), *context)}"


@dataclass(frozen=True)
class Hardware:
    """Where training runs and what it records. The first three are Lightning's own flags."""

    accelerator: str = "auto"
    devices: int = 1
    nodes: int = 1
    workers: int = 0
    logger: str = "csv"
    checkpoint_every: int = 500

    def __post_init__(self) -> None:
        check_choice("accelerator", self.accelerator, ("auto", "cpu", "gpu"))
        check_choice("logger", self.logger, ("csv", "tensorboard", "wandb", "none"))
        if self.accelerator == "gpu" and not torch.cuda.is_available():
            raise ValueError("torch sees no CUDA device here; use --accelerator cpu")

    @property
    def processes(self) -> int:
        return self.devices * self.nodes

    @property
    def device(self) -> torch.device:
        use_cuda = self.accelerator != "cpu" and torch.cuda.is_available()
        return torch.device("cuda" if use_cuda else "cpu")


def check_choice(what: str, value: str, choices: Any) -> None:
    if value not in choices:
        raise ValueError(f"expected the {what} to be one of {', '.join(choices)}, got {value!r}")
