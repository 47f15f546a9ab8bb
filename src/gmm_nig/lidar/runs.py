"""From recipes to finished models, training each distinct network once."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor, distributed
from torch.utils.data import DataLoader
from tqdm import tqdm

from gmm_nig.lidar.config import Config, Hardware
from gmm_nig.lidar.datasets import Scan
from gmm_nig.lidar.fingerprints import fingerprint, hash_files, source_fingerprint
from gmm_nig.lidar.methods import build, networks
from gmm_nig.lidar.samples import Images
from gmm_nig.lidar.segmenter import Segmenter

__all__ = ["Workspace", "describe", "hold_out", "leave_out_used", "thin"]

_MAX_FITTED = 500  # scans; more add nothing to a fit after training
_MIN_HELD_OUT = 4  # groups; fewer say too little about how places differ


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
        missing = [path for path in needed if not path.exists()]
        for number, path in enumerate(missing, 1):
            from gmm_nig.lidar.training import train_network  # Lightning takes seconds to load

            title = f"Network {number} of {len(missing)}"
            train_network(needed[path], self.training, path, self.hardware, title)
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
        calibrated = method.config.scaling != "none"
        segmenter.used = self._hashes[: None if calibrated else len(self.training)]
        return segmenter

    def key(self, config: Config, *context: object) -> str:
        """A name for a finished model, or for something computed from it and the context."""
        return config.name(*self._context, self._held_out, *context)

    @cached_property
    def _context(self) -> tuple[str, int, str]:
        data = fingerprint(self.training, self._hashes[: len(self.training)])
        return data, self.hardware.processes, source_fingerprint()

    @cached_property
    def _held_out(self) -> str:
        return fingerprint(self.calibration, self._hashes[len(self.training) :])

    @cached_property
    def _hashes(self) -> list[str]:
        return hash_files(scan.path for scan in (*self.training, *self.calibration))

    def _weights(self, network: Config) -> Path:
        return self.folder / "networks" / network.name(*self._context) / "weights.pt"


@dataclass(frozen=True)
class _Batches:
    """Whole scans on the device, read afresh by every pass."""

    scans: Sequence[Scan]
    config: Config
    hardware: Hardware

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        images = Images(thin(self.scans, _MAX_FITTED), self.config.sensor)
        loader = DataLoader(images, num_workers=self.hardware.workers)
        for image, labels in tqdm(loader, f"fit {self.config.method}", disable=None, leave=False):
            yield image.to(self.hardware.device), labels.to(self.hardware.device)


def hold_out(scans: Sequence[Scan]) -> list[Scan]:
    """Every tenth group, or if those are under four, the four smallest, but fewer than half.

    Of a single group, it is the last tenth of its scans.
    """
    sizes = Counter(scan.group for scan in scans)
    if len(sizes) == 1:
        return list(scans[max(1, len(scans) * 9 // 10) :])
    groups = sorted(sizes, reverse=True)
    held = set(groups[::10])
    if len(held) < _MIN_HELD_OUT:
        count = min(_MIN_HELD_OUT, max(1, (len(groups) - 1) // 2))
        held = set(sorted(groups, key=sizes.__getitem__)[:count])
    return [scan for scan in scans if scan.group in held]


def thin(scans: Sequence[Scan], most: int) -> Sequence[Scan]:
    """At most this many scans, evenly spaced."""
    return scans[:: (len(scans) - 1) // most + 1 or 1]


def describe(scans: Sequence[Scan]) -> str:
    groups = sorted({scan.group for scan in scans})
    names = ", ".join(groups if len(groups) <= 6 else [groups[0], "…", groups[-1]])
    kind = "sequence" if scans[0].path.parent.name == "velodyne" else "folder"
    kind = "scene" if groups[0].startswith("scene-") else kind
    places = f"{kind} {names}" if len(groups) == 1 else f"{len(groups)} {kind}s ({names})"
    return f"{len(scans):,} scan{'s' * (len(scans) != 1)} from {places}"


def leave_out_used(
    segmenter: Segmenter, scans: Sequence[Scan], keep: bool = False
) -> tuple[Sequence[Scan], str]:
    """The scans that are new to the model, or with `keep` all, and a remark on the others."""
    if segmenter.used is None:
        return scans, " This model does not record its training scans, which may be among them."
    used, hashes = set(segmenter.used), hash_files(scan.path for scan in scans)
    new = [scan for scan, content in zip(scans, hashes, strict=True) if content not in used]
    if not (count := len(scans) - len(new)):
        return scans, ""
    if keep:
        return scans, (
            f" The model was trained or calibrated on {count:,} of them, so these scores are "
            "better than new scans would give."
        )
    if not new:
        raise ValueError(
            f"the model was trained or calibrated on all {describe(scans)}; give other scans as "
            "--data, or score these anyway with --split all"
        )
    return new, f" Left out {count:,} that the model was trained or calibrated on."
