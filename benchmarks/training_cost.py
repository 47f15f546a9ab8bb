"""The cost of a classifier's training step, with both losses, forward and backward."""

import time

import torch
from speed_meters import Calls
from torch import nn

import gmm_nig

POINTS, WIDTH, CLASSES = 65_536, 64, 20
WARM_UP, CYCLE, ROUNDS = 256, 31, 2  # from then on, a cycle has one update


def contestants():
    linear, head = nn.Linear(WIDTH, CLASSES), gmm_nig.GMMNIGHead(WIDTH, CLASSES)
    beside = gmm_nig.GMMNIGHead(WIDTH, CLASSES)

    def own(x, labels):
        loss = gmm_nig.discriminative_loss(beside(x), labels)
        beside.update(x, labels)
        return loss

    return {
        "Linear": lambda x, labels: gmm_nig.discriminative_loss(linear(x), labels),
        "Own loss + update": own,
        "head.loss": head.loss,
    }


def main():
    torch.manual_seed(0)
    labels = torch.randint(CLASSES, (POINTS,))
    x = (torch.randn(CLASSES, WIDTH)[labels] + torch.randn(POINTS, WIDTH)).requires_grad_()

    def run(loss, steps, x=x, labels=labels):
        start = time.process_time()
        for _ in range(steps):
            x.grad = None
            loss(x, labels).backward()
        return (time.process_time() - start) / steps

    losses, few = contestants(), (x[:512].detach().requires_grad_(), labels[:512])
    for loss in losses.values():
        run(loss, WARM_UP, *few)
    times = torch.tensor([[run(loss, CYCLE) for loss in losses.values()] for _ in range(ROUNDS)])
    times = times.amin(0)
    print(
        "\n| A step | ms | × Linear | Operator calls | … that are not views |\n" + "|---" * 5 + "|"
    )
    for (name, loss), seconds in zip(losses.items(), times, strict=True):
        with Calls() as calls:
            run(loss, CYCLE, *few)
        counts = f"{calls.views.total() / CYCLE:.0f} | {calls.views[False] / CYCLE:.0f}"
        print(f"| {name} | {1000 * seconds:.0f} | {seconds / times[0]:.2f} | {counts} |")
