"""Small models and data that many tests share."""

import copy

import pytest
import torch
from torch import nn

from gmm_nig import GMMNIGHead

D, C, K = 8, 3, 2


def blobs(n=600, features=D, classes=C, apart=1.0, seed=None):
    """Points around class means that are the same in every call."""
    means = apart * torch.randn(classes, features, generator=torch.Generator().manual_seed(99))
    generator = None if seed is None else torch.Generator().manual_seed(seed)
    labels = torch.randint(classes, (n,), generator=generator)
    return means[labels] + torch.randn(n, features, generator=generator), labels


def images(batch=2, size=(16, 24), **options):
    x, labels = blobs(batch * size[0] * size[1], **options)
    return x.view(batch, *size, -1).movedim(-1, 1).contiguous(), labels.view(batch, *size)


def fitted_head(**options):
    return GMMNIGHead(D, C, K, **options).fit(*blobs(seed=1))


def mlp(width=16, classes=C):
    return nn.Sequential(nn.Linear(D, width), nn.Tanh(), nn.Linear(width, classes))


def convnet(classes=C, **last):
    last = {"kernel_size": 1, **last}
    return nn.Sequential(nn.Conv2d(D, 16, 1), nn.Tanh(), nn.Conv2d(16, classes, **last))


class Segmentor(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = mlp()

    def forward(self, batch):
        return nn.functional.cross_entropy(self.net(batch["x"]), batch["segment"])


class Points(nn.Module):
    def __init__(self, steps=15):
        super().__init__()
        self.net = train(mlp(), [blobs() for _ in range(steps)])

    def forward(self, batch):
        return {"seg_logits": self.net(batch["feat"])}


def train(model, batches, loss=None, rate=0.02):
    """A few Adam steps; `loss(output, labels)` is the cross-entropy by default."""
    optimiser = torch.optim.Adam(model.parameters(), rate)
    for x, labels in batches:
        optimiser.zero_grad()
        (loss or nn.functional.cross_entropy)(model(x), labels).backward()
        optimiser.step()
    return model


def unresolved(score, positive, width):
    """A bound on a binned AUROC's error: the share of its pairs that can lie in one bin."""
    others = score[~positive].sort().values
    low, high = (torch.searchsorted(others, score[positive] + w) for w in (-width, width))
    return (high - low).sum().item() / (len(others) * len(low)) + 1e-9


def state(module):
    return copy.deepcopy(module.state_dict())


def assert_same_state(module, expected, **tolerance):
    expected = expected if isinstance(expected, dict) else expected.state_dict()
    torch.testing.assert_close(module.state_dict(), expected, **(tolerance or EXACT))


EXACT = {"rtol": 0, "atol": 0}
# For tests of plumbing, whose models have not been trained.
UNTRAINED = pytest.mark.filterwarnings("ignore:The model is right on")
