"""A narrow PTv3, trained on sequences 00–07 of SemanticKITTI and scored on 08–10."""

import sys
from functools import partial
from pathlib import Path
from types import ModuleType

import torch
from torch import nn
from training_scores import CACHE, ROWS, cached, criterion, score, softmax

import gmm_nig
from gmm_nig.lidar.datasets import find_scans

TRAINING, TEST, IGNORE = "00,01,02,03,04,05,06,07", "08,09,10", -1
VOXEL, CROP, STEPS = 0.3, 1024, 300  # metres; voxels
PACKAGES = CACHE.parent / "ptv3-packages"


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
        return self.net(batch["feat"], batch["grid_coord"], batch["batch"])


class Replaced:
    def __init__(self, joint):
        self.uq = gmm_nig.replace_classifier(PTv3(), "net.head", ignore_index=IGNORE)
        self.model, self.criterion = self.uq.model, criterion(self.uq, joint)

    def loss(self, batch, labels):
        return self.criterion(self.model(batch), labels)

    def answers(self, batch):
        return self.uq._observe(batch).logits, self.uq.last()


class Bare(nn.Module):
    """A `GMMNIGHead` where the `Linear` was."""

    def __init__(self):
        super().__init__()
        self.backbone = PTv3()
        width, self.backbone.net.head = self.backbone.net.head.in_features, nn.Identity()
        self.head = gmm_nig.GMMNIGHead(width, 19, ignore_index=IGNORE)

    @property
    def model(self):
        return self

    def loss(self, batch, labels):
        where = {"coords": batch["coord"], "scans": batch["batch"]}
        return self.head.loss(self.backbone(batch), labels, **where)

    def answers(self, batch):
        features, where = self.backbone(batch), {"coords": batch["coord"], "scans": batch["batch"]}
        return self.head.logits(features), self.head.predict(features, **where)


def voxels(points, labels):
    """One point of each voxel, its label and its cell."""
    cells = (points[:, :3] / VOXEL).floor().long()
    keys, voxel = (cells @ torch.tensor([1 << 32, 1 << 16, 1])).unique(return_inverse=True)
    chosen = torch.zeros_like(keys).scatter_reduce(0, voxel, torch.arange(len(points)), "amax")
    return points[chosen], labels[chosen], cells[chosen]


def collate(clouds):
    points, labels, cells = zip(*clouds, strict=True)
    sizes, points = torch.tensor([len(part) for part in points]), torch.cat(points)
    grid, feat = torch.cat([c - c.amin(0) for c in cells]), points / torch.tensor([20, 20, 1, 0.2])
    batch = {"coord": points[:, :3], "grid_coord": grid, "feat": feat}
    batch["batch"] = torch.repeat_interleave(sizes)
    return batch, torch.cat(labels)


def compared(data, seed):
    """Four turned scans a step, each cut to the voxels nearest to a random one."""
    training, test = (
        [
            voxels(scan.points(), scan.labels() - 1)
            for scan in find_scans(Path(data, "semantickitti"), sequences)
        ]
        for sequences in (TRAINING, TEST)
    )

    def crop():
        points, labels, _ = training[torch.randint(len(training), ())]
        centre, angle = points[torch.randint(len(points), ()), :2], 2 * torch.pi * torch.rand(())
        near = (points[:, :2] - centre).norm(dim=1).topk(CROP, largest=False).indices
        points, cos, sin = points[near], angle.cos(), angle.sin()
        points[:, :2] = points[:, :2] @ torch.tensor([[cos, sin], [-sin, cos]])
        return voxels(points, labels[near])

    def train(run):
        optimiser = torch.optim.AdamW(run.model.train().parameters(), fused=True)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 0.01, total_steps=STEPS)
        for step in range(STEPS):
            torch.manual_seed(hash((seed, step)))
            optimiser.zero_grad()
            run.loss(*collate([crop() for _ in range(4)])).backward()
            optimiser.step()
            schedule.step()
        return run.model

    rows, truth = {}, torch.cat([labels for _, labels, _ in test])
    for name, build, titles in [
        ("own", partial(Replaced, False), ROWS[False]),
        ("head", partial(Replaced, True), ROWS[True]),
        ("bare", Bare, ("Bare head, its linear term", "Bare head")),
    ]:
        torch.manual_seed(seed)
        run = build()
        cached(f"ptv3-{name}-seed{seed}-steps{STEPS}", run.model, partial(train, run))
        torch.manual_seed(seed)  # PTv3 shuffles its curves in eval mode too
        with torch.no_grad():
            logits, outs = zip(*(run.answers(collate([scan])[0]) for scan in test), strict=True)
        labels, probs, *_ = map(torch.cat, zip(*outs, strict=True))
        rows[titles[0]] = score(*softmax(torch.cat(logits)), truth, IGNORE)
        rows[titles[1]] = score(probs, labels, truth, IGNORE)
    return rows
