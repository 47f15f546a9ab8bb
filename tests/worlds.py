"""Simulated places, whose classes lie in patches and look a little different in each."""

import functools

import torch
import torch.nn.functional as F
from torch import nn
from toys import train

WIDTH, CLASSES, SIZE = 8, 4, (24, 32)
_MEANS = 0.8 * torch.randn(CLASSES, WIDTH, generator=torch.Generator().manual_seed(5))


def scan(place, frame=0):
    """An image, (1, 8, 24, 32), and its labels. A place has its own mix and look of classes."""
    own = torch.Generator().manual_seed(1000 + place)
    looks = _MEANS + 0.25 * torch.randn(CLASSES, WIDTH, generator=own)
    mix = torch.rand(CLASSES, generator=own) ** 2 + 0.15
    own.manual_seed(1000 * place + frame + 10**6)
    patches = mix.multinomial(48, True, generator=own).view(1, 1, 6, 8).float()
    labels = F.interpolate(patches, SIZE)[0].long()
    x = looks[labels] + torch.randn(1, *SIZE, WIDTH, generator=own)
    return x.movedim(-1, 1).contiguous(), labels


def scans(places, frames=2):
    return [scan(place, frame) for place in places for frame in range(frames)]


@functools.cache
def _weights():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return train(_network(), scans(range(100, 160)), rate=0.01).state_dict()


def _network():
    return nn.Sequential(nn.Conv2d(WIDTH, 16, 1), nn.ReLU(), nn.Conv2d(16, CLASSES, 1))


def model():
    """A network that sees one pixel at a time, trained on other places than the tests use."""
    network = _network()
    network.load_state_dict(_weights())
    return network.eval()


def nll(probs, labels):
    return F.nll_loss(probs.clamp_min(1e-30).log(), labels).item()


def joined(batches):
    return [torch.cat(column) for column in zip(*batches, strict=True)]
