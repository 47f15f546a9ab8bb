"""Small labelled data for the examples: a folder of SemanticKITTI scans, or simulated streets."""

import tempfile
from pathlib import Path

import torch

from gmm_nig.lidar.datasets import find_scans
from gmm_nig.lidar.projection import Sensor, project
from gmm_nig.lidar.simulate import write_simulated

CLASSES = 19


def read(folder=None, ignore=255):
    """One scan of each of 8 places: (x, y, z, intensity), (N, 4), and labels from 0, (N,)."""
    with tempfile.TemporaryDirectory() as scratch:
        if folder is None:
            write_simulated(Path(scratch), streets=8, columns=256)
        places = {scan.group: scan for scan in find_scans(folder or scratch, "all")}
        scans = [(scan.points(), scan.labels()) for scan in list(places.values())[:8]]
    return [(points, (labels - 1).where(labels > 0, ignore)) for points, labels in scans]


def images(folder=None, ignore=255):
    """Range, height and intensity as three colours, (3, 64, 128), with labels, (64, 128)."""
    pairs = []
    for points, labels in read(folder, ignore=-1):
        view = project(points, Sensor(width=128))
        labels = view.to_pixels(labels + 1) - 1
        pairs.append((view.image[[0, 3, 4]], labels.where(labels >= 0, ignore)))
    return pairs


def voxelise(points, size):
    """The voxels' integer coordinates, (V, 3), a point of each, (V,), and each point's voxel."""
    cells = (points[:, :3] / size).floor().long()
    cells -= cells.amin(0)
    keys, inverse = (cells @ torch.tensor([1 << 32, 1 << 16, 1])).unique(return_inverse=True)
    order = torch.arange(len(points))
    chosen = torch.zeros_like(keys).scatter_reduce(0, inverse, order, "amax")
    return cells[chosen], chosen, inverse


def show(out, labels):
    """Print how a prediction did on a scan's labelled points."""
    known = (labels >= 0) & (labels < CLASSES)
    accuracy = (out.labels == labels)[known].float().mean()
    print(f"New scan: accuracy {accuracy:.2f}, mean confidence {out.confidence[known].mean():.2f}")
