"""One point network, behind each way in which users pack their points."""

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn
from toys import C, D, blobs, mlp, train

SCANS, POINTS = 2, 192


class Layout(NamedTuple):
    """`pack(x, coords, labels)` takes (B, N, ·) tensors, and gives the input and the labels."""

    layer: Callable
    pack: Callable
    take: Callable = lambda given: given
    keys: dict = {}  # noqa: RUF012
    classes: int = C


def _conv(kind):
    return lambda inputs, outputs: kind(inputs, outputs, 1)


def _listed(x, coords, labels):
    batch = torch.arange(len(x)).repeat_interleave(x.shape[1])
    return x.flatten(0, 1), coords.flatten(0, 1), labels.flatten(), batch


def _pointcept(*scans):
    x, coords, labels, batch = _listed(*scans)
    return {"feat": x, "coord": coords, "offset": batch.bincount().cumsum(0)}, labels


def _geometric(*scans):
    x, pos, y, batch = _listed(*scans)
    return SimpleNamespace(x=x, pos=pos, batch=batch, y=y), y


def _grid(*shape):
    return lambda x, _, labels: (x.mT.unflatten(2, shape), labels.unflatten(1, shape))


def _range_image(x, coords, labels):
    image, labels = _grid(12, -1)(torch.cat([x, coords], 2), None, labels)
    return image, labels


def _larger_labels(*scans):
    image, labels = _grid(12, -1)(*scans)
    return image, labels.repeat_interleave(2, 1).repeat_interleave(2, 2)


def _with_coords(change):
    return lambda x, coords, labels: ({"x": change(x), "xyz": coords}, labels)


_X, _XYZ = (lambda given: given["x"]), {"coords": "xyz"}
PLACED = {  # which all have the same neighbourhoods
    "Pointcept": Layout(nn.Linear, _pointcept, lambda given: given["feat"]),
    "PyTorch Geometric": Layout(nn.Linear, _geometric, lambda given: given.x),
    "(B, N, D)": Layout(nn.Linear, _with_coords(lambda x: x), _X, _XYZ),
    "(B, D, N)": Layout(_conv(nn.Conv1d), _with_coords(lambda x: x.mT), _X, _XYZ),
    "(B, D, N, 1)": Layout(_conv(nn.Conv2d), _with_coords(lambda x: x.mT[..., None]), _X, _XYZ),
    "range image": Layout(
        _conv(nn.Conv2d),
        _range_image,
        lambda image: image[:, :D],
        {"coords": lambda image: image[:, D:], "mask": lambda image: image[:, 0] > -99},
    ),
}
LAYOUTS = PLACED | {
    "bare list": Layout(nn.Linear, lambda x, _, labels: (x.flatten(0, 1), labels.flatten())),
    "image, larger labels": Layout(_conv(nn.Conv2d), _larger_labels),
    "volume": Layout(_conv(nn.Conv3d), _grid(4, 6, -1)),
    "one channel": Layout(_conv(nn.Conv2d), _grid(12, -1), classes=2),
}


class Network(nn.Module):
    def __init__(self, layout):
        super().__init__()
        outputs = 1 if layout.classes == 2 else C
        self.body, self.classifier = layout.layer(D, 16), layout.layer(16, outputs)
        self.take, weights = layout.take, list(_weights(layout.classes))
        if outputs == 1:
            weights[2:] = (each[1:] - each[:1] for each in weights[2:])
        for own, given in zip(self.parameters(), weights, strict=True):
            own.data = given.view_as(own).clone()

    def forward(self, given):
        return self.classifier(F.tanh(self.body(self.take(given))))


@functools.cache
def _weights(classes):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        batches = [blobs(classes=classes, apart=0.5) for _ in range(30)]
        return [p.detach() for p in train(mlp(classes=classes), batches).parameters()]


def scans(seed, classes=C, count=SCANS):
    """Features, coords and labels, (B, N, ·). Each class lies in a patch of its own."""
    x, labels = blobs(count * POINTS, classes=classes, apart=0.5, seed=seed)
    coords = torch.rand(len(x), 3, generator=torch.Generator().manual_seed(seed))
    coords[:, 0] += 8 * labels
    return [t.unflatten(0, (count, -1)) for t in (x, coords, labels)]


def batches(layout, seeds):
    return [layout.pack(*scans(seed, layout.classes)) for seed in seeds]
