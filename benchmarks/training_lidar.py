"""Two LiDAR nets, trained on sequences 00–07 of SemanticKITTI and scored on 08–10."""

import sys
from dataclasses import replace
from pathlib import Path
from types import ModuleType

import torch
from torch import nn
from training_scores import CACHE, ROWS, cached, criterion, score

import gmm_nig
from gmm_nig.lidar.config import Config
from gmm_nig.lidar.datasets import find_scans
from gmm_nig.lidar.methods import build
from gmm_nig.lidar.samples import IGNORE, AugmentedImages, Images

TRAINING, TEST = "00,01,02,03,04,05,06,07", "08,09,10"
SMALL = Config(500, "gmm-nig", "small", crop=128, scaling="none")
VOXEL, CROP, PTV3_STEPS = 0.3, 1024, 300  # metres; voxels
PACKAGES = CACHE.parent / "ptv3-packages"


def scans(data, sequences):
    return find_scans(Path(data, "semantickitti"), sequences)


def compared(name, seed, steps, attached, batch, test):
    """Train with either loss on `batch(step)`, and score both runs on the pairs in `test`."""

    def train(uq, joint):
        model, loss = uq.model.train(), criterion(uq, joint)
        optimiser = torch.optim.AdamW(model.parameters(), fused=True)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 0.01, total_steps=steps)
        for step in range(steps):
            torch.manual_seed(hash((seed, step)))
            inputs, labels = batch(step)
            optimiser.zero_grad()
            loss(model(inputs), labels).backward()
            optimiser.step()
            schedule.step()
        return model

    rows = {}
    for joint, titles in ROWS.items():
        torch.manual_seed(seed)
        uq, columns = attached(), []
        key = f"{name}-{'head' if joint else 'own'}-seed{seed}-steps{steps}"
        cached(key, uq.model, lambda: train(uq, joint))  # noqa: B023
        torch.manual_seed(seed)  # PTv3 shuffles its curves in eval mode too
        for inputs, labels in test:
            pair = uq.observe(inputs).logits, uq.last().logits()
            columns.append([x.movedim(1, -1)[labels != IGNORE] for x in pair])
        truth = torch.cat([labels[labels != IGNORE] for _, labels in test])
        for title, logits in zip(titles, zip(*columns, strict=True), strict=True):
            rows[title] = score(torch.cat(logits), truth, IGNORE)
    return rows


def small(data, seed, training=TRAINING, test=TEST):
    """The range-view U-Net, on four crops of 64 × 128 a step."""
    config, size = replace(SMALL, seed=seed), SMALL.batch_size
    samples = AugmentedImages(scans(data, training), config.sensor, config.columns, seed)

    def batch(step):
        return torch.utils.data.default_collate([samples[size * step + n] for n in range(size)])

    images = Images(scans(data, test), config.sensor)
    pairs = [[x[None] for x in images[n]] for n in range(len(images))]
    return compared("small", seed, config.steps, lambda: build(config).uq, batch, pairs)


class PTv3(nn.Module):
    """torch-pointcloud's Point Transformer V3, narrow, behind Pointcept's keys."""

    def __init__(self):
        super().__init__()
        sys.path.append(str(PACKAGES))
        # ocnn gives the z-order. Its models, which are not used, would import torchvision.
        sys.modules["ocnn.models"] = ModuleType("ocnn.models")
        import spconv.pytorch as spconv
        from torch_pointcloud.models.point_transformer_v3 import PointTransformerV3Segmentation

        self.net = PointTransformerV3Segmentation(
            *(4, 19, ("z", "z-trans"), (2, 2, 2)),
            *((1,) * 4, (16, 32, 48, 64), (1, 2, 3, 4), (48,) * 4),
            *((1,) * 3, (48, 32, 32), (3, 2, 2), (48,) * 3),
            mlp_ratio=2,
            drop_path=0.0,
            use_flash_attn=False,
        )
        # spconv's CPU wheel is wrong on several threads, asks for a CUDA stream in backward, and
        # refuses a bias in eval mode.
        torch.set_num_threads(1)
        spconv.ops.get_current_stream = lambda: 0
        for module in self.modules():
            if isinstance(module, spconv.SubMConv3d):
                module.register_forward_pre_hook(lambda conv, _: setattr(conv, "training", True))
            elif isinstance(module, nn.BatchNorm1d):
                module.momentum = 0.1  # 0.01 suits a long run

    def forward(self, batch):
        scan = torch.bucketize(torch.arange(len(batch["feat"])), batch["offset"], right=True)
        return self.net(batch["feat"], batch["grid_coord"], scan)


def voxels(points, labels):
    """One point of each voxel, its label and its cell."""
    cells = (points[:, :3] / VOXEL).floor().long()
    keys, voxel = (cells @ torch.tensor([1 << 32, 1 << 16, 1])).unique(return_inverse=True)
    chosen = torch.zeros_like(keys).scatter_reduce(0, voxel, torch.arange(len(points)), "amax")
    return points[chosen], labels[chosen], cells[chosen]


def collate(clouds):
    points, labels, cells = zip(*clouds, strict=True)
    offset, points = torch.tensor([len(part) for part in points]).cumsum(0), torch.cat(points)
    grid, feat = torch.cat([c - c.amin(0) for c in cells]), points / torch.tensor([20, 20, 1, 0.2])
    batch = {"coord": points[:, :3], "grid_coord": grid, "feat": feat, "offset": offset}
    return batch, torch.cat(labels)


def ptv3(data, seed):
    """Four turned scans a step, each cut to the voxels nearest to a random one."""
    training, test = (
        [voxels(scan.points(), scan.labels() - 1) for scan in scans(data, sequences)]
        for sequences in (TRAINING, TEST)
    )

    def crop():
        points, labels, _ = training[torch.randint(len(training), ())]
        centre, angle = points[torch.randint(len(points), ()), :2], 2 * torch.pi * torch.rand(())
        near = (points[:, :2] - centre).norm(dim=1).topk(CROP, largest=False).indices
        points, cos, sin = points[near], angle.cos(), angle.sin()
        points[:, :2] = points[:, :2] @ torch.tensor([[cos, sin], [-sin, cos]])
        return voxels(points, labels[near])

    def attached():
        return gmm_nig.replace_classifier(PTv3(), "net.head", ignore_index=IGNORE)

    def batch(step):
        return collate([crop() for _ in range(4)])

    return compared("ptv3", seed, PTV3_STEPS, attached, batch, [collate([c]) for c in test])
