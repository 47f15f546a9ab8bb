"""An aerial tile through overlapping blocks, to a LAZ with labels and their uncertainty.

python examples/survey_tile.py LABELLED.laz TILE.laz OUT.laz
"""

import sys

import torch

import gmm_nig
from gmm_nig.lidar import read_cloud, write_prediction


def blocks(cloud, side=16.0, stride=16.0):
    """Each block's points in the cloud, the model's input for them, and their ASPRS classes."""
    xyz, classes = torch.tensor(cloud.coords), torch.tensor(cloud.fields["classification"]).long()
    starts = (
        torch.arange(v.min() - side + stride, v.max(), stride, dtype=v.dtype) for v in xyz.T[:2]
    )
    for corner in torch.cartesian_prod(*starts):
        index = ((xyz[:, :2] >= corner) & (xyz[:, :2] < corner + side)).all(1).nonzero()[:, 0]
        if len(index):
            local = (xyz[index] - xyz[index].amin(0)).float()  # float32 is too coarse for a map
            yield index, local, classes[index].where(classes[index] < 7, 1)


def trained(batches):
    """A stand-in for your own model, which knows only each point's place in its block."""
    model = torch.nn.Sequential(torch.nn.Linear(3, 32), torch.nn.ReLU(), torch.nn.Linear(32, 7))
    optimiser = torch.optim.Adam(model.parameters(), 0.01)
    for x, labels in (batches * 400)[:400]:
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(model(x[::4]), labels[::4]).backward()
        optimiser.step()
    return model


def main(labelled, tile, output):
    batches = [(x, labels) for _, x, labels in blocks(read_cloud(labelled))]
    uq = gmm_nig.wrap(trained(batches[::2]), coords=lambda x: x)
    print(uq.fit(batches[1::2]))

    cloud, fusion = read_cloud(tile), gmm_nig.Fusion()
    for index, x, _ in blocks(cloud, stride=8.0):
        fusion.add(uq.predict(x), index)
    write_prediction(output, cloud, fusion.read(torch.arange(len(cloud.coords))))


if __name__ == "__main__":
    main(*sys.argv[1:])
