"""Point Transformer V3 at its full size, from torch-pointcloud. `# +` marks the added lines.

A few steps on coarse voxels, so that it runs on a CPU. It shows the calls, not the accuracy.
"""

import sys

import spconv.pytorch as spconv
import streets
import torch
from torch_pointcloud.models.point_transformer_v3 import PointTransformerV3Segmentation

import gmm_nig  # +


def repair_cpu_spconv(model):
    """Work around three faults of spconv's CPU wheel. With a CUDA build, leave this out."""
    torch.set_num_threads(1)  # with more, some voxels come out wrong
    spconv.ops.get_current_stream = lambda: 0  # backward asks for a CUDA stream
    for module in model.modules():
        if isinstance(module, spconv.SubMConv3d):  # its bias fails an assertion in eval mode
            module.register_forward_pre_hook(lambda conv, _: setattr(conv, "training", True))


def prepare(points, labels):
    """The model's arguments and labels for the 1 m voxels within 15 m, and the way back."""
    near = points[:, :2].norm(dim=1) < 15
    points, labels = points[near], labels[near]
    grid, chosen, inverse = streets.voxelise(points, 1.0)
    inputs = points[chosen], grid, torch.zeros_like(chosen)
    return {"inputs": inputs, "voxel_labels": labels[chosen], "inverse": inverse, "labels": labels}


def step(model, scan):
    model(*scan["inputs"])
    return scan["voxel_labels"]


def main(folder=None):
    scans = [prepare(*scan) for scan in streets.read(folder, ignore=-1)]
    model = PointTransformerV3Segmentation(4, streets.CLASSES, use_flash_attn=False)
    repair_cpu_spconv(model)
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm1d):
            module.momentum = 0.5  # the default of 0.01 needs hundreds of steps
    uq = gmm_nig.replace_classifier(model, ignore_index=-1)  # +
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, fused=True)

    for scan in 3 * scans[:4]:
        loss = uq.loss(step(model, scan))  # +
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    uq.calibrate(scans[4:7], step)  # +
    out = uq.predict(*scans[7]["inputs"]).take(scans[7]["inverse"])  # +
    return out, scans[7]["labels"]


if __name__ == "__main__":
    streets.show(*main(*sys.argv[1:]))
