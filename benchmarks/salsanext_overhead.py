"""What the head adds to SalsaNext at 64×1024: ``python benchmarks/salsanext_overhead.py``.

The backbone's time swings by more than the head costs. So each round times the backbone once and
the two endings on the same features, and the overhead is their difference over softmax's total.
"""

import argparse
import time
from copy import deepcopy
from statistics import median

import numpy as np
import torch
from torch import nn

import gmm_nig
from gmm_nig.lidar.backbones import SalsaNext
from gmm_nig.lidar.datasets import SEMANTICKITTI
from gmm_nig.lidar.projection import project
from gmm_nig.lidar.simulate import simulate_scan
from gmm_nig.losses import discriminative_loss


def timed(call, *arguments):
    start = time.perf_counter()
    result = call(*arguments)
    return time.perf_counter() - start, result


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    rounds = parser.parse_args().rounds

    torch.manual_seed(0)
    points, raw = simulate_scan(np.random.default_rng(0))
    view = project(torch.from_numpy(points), SEMANTICKITTI.sensor)
    labels = view.to_pixels(SEMANTICKITTI.to_classes(torch.from_numpy(raw.astype(int))))[None]
    image, backbone = view.image[None], SalsaNext()
    linear, backbone.classifier = backbone.classifier, nn.Identity()
    ours = nn.Sequential(deepcopy(linear))
    uq = gmm_nig.replace_classifier(ours, ignore_index=0)

    def softmax_step(features):
        loss = discriminative_loss(linear(features), labels, ignore_index=0)
        loss.backward()
        return features.grad

    def our_step(features):
        ours(features)
        uq.loss(labels).backward()  # updates the statistics too

    def training():
        forward, features = timed(backbone, image)
        softmax, gradient = timed(softmax_step, features.detach().requires_grad_())
        head, _ = timed(our_step, features.detach().requires_grad_())
        return forward + timed(features.backward, gradient)[0], softmax, head

    def softmax_predict(features):
        probs = linear(features).softmax(1)
        return probs.max(1), gmm_nig.entropy(probs)

    @torch.no_grad()
    def inference():
        shared, features = timed(backbone, image)
        return shared, timed(softmax_predict, features)[0], timed(uq.predict, features)[0]

    print(f"Median ms of {rounds} rounds, one scan, {torch.get_num_threads()} threads")
    print(f"{'':10}{'backbone':>10}{'softmax':>10}{'GMM-NIG':>10}{'added':>10}")
    for task in training, inference:
        for module in backbone, ours:
            module.train(task is training)
        task()  # compiles the kernels
        times = zip(*(task() for _ in range(rounds)), strict=True)
        shared, softmax, head = (1000 * median(column) for column in times)
        added = (head - softmax) / (shared + softmax)
        print(f"{task.__name__:10}{shared:10.0f}{softmax:10.1f}{head:10.1f}{added:10.1%}")


if __name__ == "__main__":
    main()
