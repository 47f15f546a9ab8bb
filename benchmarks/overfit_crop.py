"""Can a backbone learn one real crop by heart? ``python benchmarks/overfit_crop.py DATA``."""

import argparse

import torch

from gmm_nig.lidar.config import Config
from gmm_nig.lidar.datasets import find_scans
from gmm_nig.lidar.methods import build
from gmm_nig.lidar.samples import IGNORE, Images


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--backbones", nargs="+", default=["rangevit", "rangeformer"])
    parser.add_argument("--steps", type=int, default=80)
    arguments = parser.parse_args()

    scans = find_scans(arguments.data)
    image, labels = Images(scans, scans[0].benchmark.sensor)[0]
    # The upper half of a sector, where the objects are.
    image, labels = image[None, :, :32, 576:640], labels[None, :32, 576:640]
    known = labels != IGNORE
    counts = labels[known].unique(return_counts=True)[1]
    largest = counts.max() / counts.sum()
    print(f"{counts.sum()} pixels, {len(counts)} classes, the largest {largest:.0%}")

    for backbone in arguments.backbones:
        torch.manual_seed(0)
        method = build(Config(arguments.steps, "gmm-nig", backbone, scans[0].benchmark.name))
        optimiser = torch.optim.AdamW(method.parameters(), fused=True)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 2e-3, arguments.steps)
        for step in range(arguments.steps):
            optimiser.zero_grad()
            method.loss(image, labels, step).backward()
            optimiser.step()
            schedule.step()
        predicted = method.eval().predict(image)[0].argmax(1)
        print(f"{backbone}: {(predicted == labels)[known].float().mean():.1%} right, in eval mode")


if __name__ == "__main__":
    main()
