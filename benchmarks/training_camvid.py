"""The ResNet-18 net on CamVid, scored on every seventh pixel of the test frames."""

from functools import cache, partial

import torch
from real import VOID, camvid, resnet
from torch.nn import functional as F
from training_scores import ROWS, cached, criterion, score

import gmm_nig

STRIDE = 7
FOLDS = 2
SHORT, LONG = 300, 2700
WEIGHTS = 0.0, 0.01, 0.03, 0.1  # of the generative loss
DEFAULT = gmm_nig.HeadConfig.generative_weight


@cache
def frames(data, split="test"):
    return camvid(data, split, resnet.SIZE)


def sampled(logits):
    """One frame's logits, at any size, as (P, C)."""
    logits = F.interpolate(logits, resnet.SIZE[::-1], mode="bilinear")
    return logits[0].flatten(1).T[::STRIDE].clone()


def labels(data, split="test"):
    return torch.stack([frame.labels.flatten()[::STRIDE] for frame in frames(data, split)])


def scored(data, rows, split="test"):
    truth = labels(data, split).flatten()
    return {row: score(logits.flatten(0, 1), truth, VOID) for row, logits in rows.items()}


@torch.no_grad()
def outputs(data, model):
    return torch.stack([sampled(model(frame.input[None])) for frame in frames(data)])


@cache
def softmax(data, seed, steps=resnet.STEPS):
    return outputs(data, resnet.trained(data, seed, steps))


def trained(data, seed, steps, weight=DEFAULT):
    """With `uq.loss` at this generative weight; at 0, with the net's own loss and `uq.update`."""
    config = gmm_nig.HeadConfig(generative_weight=weight)
    replace = partial(gmm_nig.replace_classifier, ignore_index=VOID, config=config)

    def train():
        return resnet.train(data, seed, steps, attach=lambda m: criterion(replace(m), weight > 0))

    uq = replace(resnet.ResNet())
    cached(f"camvid-weight{weight:g}-seed{seed}-steps{steps}", uq.model, train)
    return uq


def both(data, seed, steps, weight, split="test"):
    """The logits of a run's linear term, and those of its head."""
    uq, pairs = trained(data, seed, steps, weight), []
    for frame in frames(data, split):
        observed = uq.observe(frame.input[None])
        pairs.append([sampled(observed.logits), sampled(uq.last().logits())])
    return dict(zip(ROWS[weight > 0], map(torch.stack, zip(*pairs, strict=True)), strict=True))


def uncalibrated(data, seed, steps=resnet.STEPS):
    return scored(data, both(data, seed, steps, 0) | both(data, seed, steps, DEFAULT))


def weights(data, seed, steps=resnet.STEPS):
    """The softmax, and the head at each generative weight, on the validation frames."""
    rows = {}
    for weight in WEIGHTS:
        linear, head = both(data, seed, steps, weight, "val").values()
        rows |= ({} if weight else {"Softmax": linear}) | {f"{weight:g}": head}
    return scored(data, rows, "val")


def calibrated(data, seed):
    """Each fold of whole places is scored by a fit on the others."""
    places = sorted({frame.place for frame in frames(data)})
    fold = torch.tensor([places.index(frame.place) % FOLDS for frame in frames(data)])
    truth, uq = labels(data), trained(data, seed, resnet.STEPS)

    def scaled(logits, bias):
        result = torch.empty_like(logits)
        for held in (fold == j for j in range(FOLDS)):
            known = (x[~held].flatten(0, 1)[::11] for x in (logits, truth))
            temperature, shift = gmm_nig.fit_temperature(*known, bias=bias, ignore_index=VOID)
            result[held] = logits[held] / temperature + shift
        return result

    own = softmax(data, seed)
    ensemble = (sum(softmax(data, member).softmax(2) for member in range(5)) / 5).log()
    ours = torch.empty_like(own)
    for j in range(FOLDS):
        known = [f for f, other in zip(frames(data), fold, strict=True) if other != j]
        uq.calibrate([(f.input[None], f.labels[None]) for f in known], progress=False)
        for index in (fold == j).nonzero()[:, 0].tolist():
            ours[index] = sampled(uq.predict(frames(data)[index].input[None]).logits())
    rows = {
        "Softmax, temperature": scaled(own, False),
        "Softmax, temperature + class bias": scaled(own, True),
        "uq.loss, calibrate": ours,
    }
    if seed == 0:  # there is only one ensemble
        rows |= {"Ensemble of 5": ensemble, "… temperature + class bias": scaled(ensemble, True)}
    return scored(data, rows)
