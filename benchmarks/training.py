"""Training with the head against softmax, over feature scales, widths and class counts.

    python benchmarks/training.py

The data is simulated: imbalanced classes of two modes each, bent by a fixed random network. Both
models start from the same weights and see the same batches under Lovász + focal.
"""

import argparse

import torch
from torch import nn

import gmm_nig
from gmm_nig.metrics import Reliability

INPUTS, BATCH, STEPS = 16, 1024, 300
# Feature scale, D, C.
CASES = [(1, 64, 20), (0.01, 64, 20), (100, 64, 20), (1, 16, 20), (1, 512, 20)]
CASES += [(1, 64, 2), (1, 64, 150)]


class Scale(nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.factor = factor

    def forward(self, x):
        return self.factor * x


def simulate(classes, count):
    modes = torch.randn(classes, 2, INPUTS) * (0.35 if classes == 2 else 0.8)
    labels = torch.multinomial(torch.logspace(0, -1, classes), count, replacement=True)
    x = modes[labels, torch.randint(2, (count,))] + torch.randn(count, INPUTS)
    return x + (x @ torch.randn(INPUTS, INPUTS) / 4).tanh(), labels


def run(scale, width, classes, seed, with_head):
    torch.manual_seed(seed)
    x, labels = simulate(classes, (STEPS + 30) * BATCH)
    model = nn.Sequential(
        *(nn.Linear(INPUTS, 64), nn.ReLU(), nn.Linear(64, width), nn.ReLU()),
        *(Scale(scale), nn.Linear(width, classes)),
    )
    uq = gmm_nig.replace_classifier(model) if with_head else None
    optimiser = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 0.01, total_steps=STEPS)
    for inputs, truth in zip(x.split(BATCH)[:STEPS], labels.split(BATCH), strict=False):
        logits = model(inputs)
        loss = uq.loss(truth) if uq else gmm_nig.discriminative_loss(logits, truth)
        optimiser.zero_grad(), loss.backward(), optimiser.step(), schedule.step()
    metric, held = Reliability(classes), slice(STEPS * BATCH, None)
    with torch.no_grad():
        metric.update(model.eval()(x[held]).softmax(1), labels[held])
    result = metric.compute()
    return torch.stack([100 * result["miou"], result["nll"], 100 * result["ace"]])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=int, default=3)
    seeds = range(parser.parse_args().seeds)
    print("Simulated data; means over seeds.   softmax: mIoU, NLL, ACE   head: mIoU, NLL, ACE")
    for case in CASES:
        line = "scale {:<5} D {:<4} C {:<4}".format(*case).ljust(36)
        for with_head in False, True:
            mean = torch.stack([run(*case, seed, with_head) for seed in seeds]).mean(0)
            line += "{:10.1f}{:7.3f}{:7.1f}".format(*mean)
        print(line, flush=True)
