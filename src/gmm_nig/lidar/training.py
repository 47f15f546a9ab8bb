"""Training one network on Lightning, resumably."""

import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import lightning
import torch
from lightning.pytorch import loggers
from lightning.pytorch.plugins import TorchCheckpointIO
from lightning.pytorch.strategies import DDPStrategy
from torch import Tensor
from torch.utils.data import DataLoader, Sampler
from tqdm import tqdm

from gmm_nig.lidar.config import Config, Hardware
from gmm_nig.lidar.datasets import Scan
from gmm_nig.lidar.files import save
from gmm_nig.lidar.methods import build
from gmm_nig.lidar.progress import announce
from gmm_nig.lidar.samples import AugmentedImages

__all__ = ["train_network"]

_LOGGERS: dict[str, Callable[[Path], Any]] = {
    "csv": lambda folder: loggers.CSVLogger(folder, "logs"),
    "tensorboard": lambda folder: loggers.TensorBoardLogger(folder, "logs"),
    "wandb": lambda folder: loggers.WandbLogger(folder.name, folder),
    "none": lambda folder: False,
}


def train_network(
    config: Config, scans: Sequence[Scan], weights: Path, hardware: Hardware, title: str
) -> None:
    """Train and write the weights, going on from a checkpoint beside them if there is one."""
    folder = weights.parent
    torch.manual_seed(config.seed)
    resume = folder / "last.ckpt"
    module = _Training(config, scans, resume, hardware, title)
    # Every head keeps its own statistics equal across processes, so buffers need no broadcast.
    strategy: Any = DDPStrategy(broadcast_buffers=False) if hardware.processes > 1 else "auto"
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    with warnings.catch_warnings():
        # Advice that does not apply: the sampler resumes by itself, and workers are a flag.
        for advice in ("You're resuming", ".*does not have many workers", ".*LeafSpec"):
            warnings.filterwarnings("ignore", advice)
        trainer = lightning.Trainer(
            accelerator=hardware.device.type,
            devices=hardware.devices,
            num_nodes=hardware.nodes,
            strategy=strategy,
            precision=config.precision,  # type: ignore[arg-type]
            max_steps=config.steps,
            gradient_clip_val=10.0,
            logger=_LOGGERS[hardware.logger](folder),
            log_every_n_steps=min(50, config.steps),
            plugins=_AtomicCheckpoints(),
            use_distributed_sampler=False,
            enable_checkpointing=False,
            enable_model_summary=False,
            enable_progress_bar=False,
        )
        trainer.fit(module, ckpt_path=resume if resume.exists() else None)
    if trainer.is_global_zero:
        save(module.method.net.state_dict(), weights)
        resume.unlink(missing_ok=True)
    trainer.strategy.barrier()


class _Training(lightning.LightningModule):
    def __init__(
        self,
        config: Config,
        scans: Sequence[Scan],
        checkpoint: Path,
        hardware: Hardware,
        title: str,
    ) -> None:
        super().__init__()
        self.config, self.scans, self.hardware = config, scans, hardware
        self.checkpoint, self.title = checkpoint, f"{title} ({config.method}, seed {config.seed})"
        self.method = build(config)

    def train_dataloader(self) -> DataLoader:
        config = self.config
        samples = AugmentedImages(
            self.scans, config.sensor, config.columns, config.seed, config.augment
        )
        batches = _Batches(self.trainer, config.batch_size)
        return DataLoader(samples, batch_sampler=batches, num_workers=self.hardware.workers)

    def configure_optimizers(self) -> Any:
        optimiser = torch.optim.AdamW(self.parameters(), self.config.lr, foreach=True)
        schedule = torch.optim.lr_scheduler.OneCycleLR(
            optimiser, self.config.lr, self.config.steps
        )
        return [optimiser], [{"scheduler": schedule, "interval": "step"}]

    def on_train_start(self) -> None:
        self.bar = tqdm(
            desc=self.title,
            initial=self.global_step,
            total=self.config.steps,
            disable=None if self.trainer.is_global_zero else True,
            leave=False,
        )

    def training_step(self, batch: tuple[Tensor, Tensor], _: int) -> Tensor:
        # Seeding each step makes dropout in a resumed run what it would have been.
        torch.manual_seed(hash((self.config.seed, self.global_step, self.global_rank)))
        loss = self.method.loss(*batch, self.global_step)
        self.log("loss", loss)
        return loss

    def on_train_batch_end(self, outputs: Any, *_: Any) -> None:
        self.bar.update()
        if self.global_step % 10 == 0:
            self.bar.set_postfix(loss=float(outputs["loss"]), refresh=False)
        due = self.global_step % self.hardware.checkpoint_every == 0
        last = self.global_step == self.config.steps
        if (due or last) and self.bar.disable and self.trainer.is_global_zero:
            done = f"step {self.global_step:,} of {self.config.steps:,}"
            announce(f"{self.title}: {done}, loss {float(outputs['loss']):.3f}")
        if (due or last) and not all(p.isfinite().all() for p in self.parameters()):
            raise ValueError(
                f"training diverged by step {self.global_step}; lower --lr from {self.config.lr:g}"
            )
        if due and not last:
            self.trainer.save_checkpoint(self.checkpoint, weights_only=False)

    def on_train_end(self) -> None:
        self.bar.close()


class _Batches(Sampler[list[int]]):
    """This process's share of every step that is still to do. The whole run is one epoch."""

    def __init__(self, trainer: lightning.Trainer, size: int) -> None:
        self.trainer, self.size = trainer, size

    def __len__(self) -> int:
        return self.trainer.max_steps

    def __iter__(self) -> Iterator[list[int]]:
        for step in range(self.trainer.global_step, len(self)):
            start = (step * self.trainer.world_size + self.trainer.global_rank) * self.size
            yield list(range(start, start + self.size))


class _AtomicCheckpoints(TorchCheckpointIO):
    """Lightning writes through the system's temporary folder, and a move from there can tear."""

    def save_checkpoint(self, checkpoint: Any, path: Any, storage_options: Any = None) -> None:
        save(checkpoint, Path(path))

    def load_checkpoint(self, path: Any, *_: Any, **__: Any) -> dict[str, Any]:
        return torch.load(path, map_location="cpu", weights_only=True)
