"""The lines for SphereFormer's train.py, marked `# +`, in a loop with the same contract.

SphereFormer's attention runs only on CUDA, so `StandIn` takes the network's place here.
"""

import sys

import streets
import torch
from torch import nn

import gmm_nig  # +

IGNORE = 255


class StandIn(nn.Module):
    """Called and ending as SphereFormer's `Semantic` is: 32 features a voxel, then `linear`."""

    def __init__(self):
        super().__init__()
        self.unet = nn.Sequential(nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, 32))
        self.output_layer = nn.Sequential(nn.BatchNorm1d(32, momentum=0.5), nn.ReLU())
        self.linear = nn.Linear(32, streets.CLASSES)

    def forward(self, feat, xyz, batch):
        return self.linear(self.output_layer(self.unet(feat)))


def prepare(points, labels):
    """The model's arguments, a label for each voxel, one for each point, and its voxel."""
    _, chosen, inds_reconstruct = streets.voxelise(points, 0.5)
    feat = points[chosen] / torch.tensor([20, 20, 1, 0.2])
    inputs = feat, points[chosen, :3], torch.zeros_like(chosen)
    return inputs, labels[chosen], labels, inds_reconstruct


def main(folder=None):
    scans = [prepare(*scan) for scan in streets.read(folder, IGNORE)]
    model = StandIn()
    uq = gmm_nig.replace_classifier(model, ignore_index=IGNORE)  # +
    optimizer = torch.optim.AdamW(model.parameters(), 6e-3)
    criterion = nn.CrossEntropyLoss(ignore_index=IGNORE)

    for inputs, target, _, _ in 3 * scans[:7]:
        loss = criterion(model(*inputs), target)
        uq.update(target)  # +
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    inputs, _, target, inds_reconstruct = scans[7]
    with torch.no_grad():
        model.eval()(*inputs)
        out = uq.last().take(inds_reconstruct)  # +
    return out, target


if __name__ == "__main__":
    streets.show(*main(*sys.argv[1:]))
