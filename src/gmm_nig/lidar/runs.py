"""From recipes to finished models, training each distinct network once."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor, distributed
from torch.utils.data import DataLoader
from tqdm import tqdm

from gmm_nig.lidar.config import Config, Hardware, digest
from gmm_nig.lidar.datasets import Scan
from gmm_nig.lidar.methods import build, networks
from gmm_nig.lidar.samples import Images
from gmm_nig.lidar.segmenter import Segmenter

__all__ = ["Workspace", "describe", "fingerprint", "hold_out", "thin"]

_MOST_FITTED = 500  # scans; more add nothing to a fit after training


@dataclass(frozen=True)
class Workspace:
    """A folder of trained networks, and the scans that they are trained and calibrated on."""

    folder: Path
    training: Sequence[Scan]
    calibration: Sequence[Scan]
    hardware: Hardware

    def __post_init__(self) -> None:
        if not self.training:
            raise ValueError("no scans are left to train on; name fewer with --calibration")
        for scan in (*self.training, *self.calibration):
            scan.check_labels()

    @property
    def summary(self) -> str:
        held_out = f" Held out {describe(self.calibration)}." if self.calibration else ""
        return f"Trained on {describe(self.training)}.{held_out}"

    def train(self, configs: Iterable[Config]) -> bool:
        """Train the networks that these recipes still lack. True in the process that goes on."""
        needed = {}
        for config in configs:
            scaling = build(config).config.scaling  # a wrong option is reported now, too
            if scaling != "none" and not self.calibration:
                raise ValueError(
                    f"{config.method} is fitted on held-out scans and there are none; name some "
                    "with --calibration, or do without by --scaling none"
                )
            needed.update({self._weights(network): network for network in networks(config)})
        for path in _progress([path for path in needed if not path.exists()], "networks"):
            from gmm_nig.lidar.training import train_network  # Lightning takes seconds to load

            train_network(needed[path], self.training, path, self.hardware)
        if not distributed.is_initialized():
            return True
        leads = distributed.get_rank() == 0
        distributed.destroy_process_group()
        return leads

    @torch.no_grad()
    def finish(self, config: Config) -> Segmenter:
        """Assemble a recipe's trained networks, and fit and calibrate what it adds to them."""
        torch.manual_seed(config.seed)
        segmenter = Segmenter(config)
        paths = [self._weights(network) for network in networks(config)]
        segmenter.method.adopt([torch.load(path, "cpu", weights_only=True) for path in paths])
        method = segmenter.to(self.hardware.device).method
        parts = self.training, self.calibration
        method.fit(*(_Batches(scans, config, self.hardware) for scans in parts))
        return segmenter

    def key(self, config: Config, *context: object) -> str:
        """A name for a finished model, or for something computed from it and the context."""
        return config.name(*self._context, fingerprint(self.calibration), *context)

    @cached_property
    def _context(self) -> tuple[str, int]:
        return fingerprint(self.training), self.hardware.processes

    def _weights(self, network: Config) -> Path:
        return self.folder / "networks" / network.name(*self._context) / "weights.pt"


@dataclass(frozen=True)
class _Batches:
    """Whole scans on the device, read afresh by every pass."""

    scans: Sequence[Scan]
    config: Config
    hardware: Hardware

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        images = Images(thin(self.scans, _MOST_FITTED), self.config.sensor)
        loader = DataLoader(images, num_workers=self.hardware.workers)
        for image, labels in _progress(loader, f"fit {self.config.method}"):
            yield image.to(self.hardware.device), labels.to(self.hardware.device)


def hold_out(scans: Sequence[Scan]) -> list[Scan]:
    """Every tenth group from the last; of a single group, the last tenth of its scans."""
    groups = sorted({scan.group for scan in scans})
    if len(groups) == 1:
        return list(scans[max(1, len(scans) * 9 // 10) :])
    held = set(groups[::-10])
    return [scan for scan in scans if scan.group in held]


def thin(scans: Sequence[Scan], most: int) -> Sequence[Scan]:
    """At most this many scans, evenly spaced."""
    return scans[:: (len(scans) - 1) // most + 1 or 1]


def describe(scans: Sequence[Scan]) -> str:
    groups = sorted({scan.group for scan in scans})
    names = ", ".join(groups if len(groups) <= 6 else [groups[0], "…", groups[-1]])
    return f"{len(scans):,} scan{'s' * (len(scans) != 1)} of {names}"


def fingerprint(scans: Sequence[Scan]) -> str:
    """Changes with the scans' names and sizes, and not when the dataset is moved."""
    return digest([(s.name, s.path.stat().st_size, s.intensity_scale) for s in scans])


def _progress(items: Iterable, title: str) -> Iterable:
    return tqdm(items, title, disable=None, leave=False)
