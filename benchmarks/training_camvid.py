"""The ResNet-18 net on CamVid, scored on every seventh pixel of the test frames."""

from functools import cache

import torch
from real import VOID, camvid, resnet
from torch.nn import functional as F
from training_scores import ROWS, cached, criterion, score

import gmm_nig

STRIDE = 7
FOLDS = 2
SHORT, LONG = 300, 2700


@cache
def frames(data):
    return camvid(data, "test", resnet.SIZE)


def sampled(logits):
    """One frame's logits, at any size, as (P, C)."""
    logits = F.interpolate(logits, resnet.SIZE[::-1], mode="bilinear")
    return logits[0].flatten(1).T[::STRIDE].clone()


def labels(data):
    return torch.stack([frame.labels.flatten()[::STRIDE] for frame in frames(data)])


def scored(data, rows):
    truth = labels(data).flatten()
    return {row: score(logits.flatten(0, 1), truth, VOID) for row, logits in rows.items()}


@torch.no_grad()
def outputs(data, model):
    return torch.stack([sampled(model(frame.input[None])) for frame in frames(data)])


@cache
def softmax(data, seed, steps=resnet.STEPS):
    return outputs(data, resnet.trained(data, seed, steps))


def trained(data, seed, steps, joint):
    def attach(model):
        return criterion(gmm_nig.replace_classifier(model, ignore_index=VOID), joint)

    uq = gmm_nig.replace_classifier(resnet.ResNet(), ignore_index=VOID)
    name = f"{'head' if joint else 'own'}-seed{seed}-steps{steps}"
    cached(name, uq.model, lambda: resnet.train(data, seed, steps, attach=attach))
    return uq


@cache
def both(data, seed, steps, joint):
    """The logits of a run's linear term, and those of its head."""
    uq, pairs = trained(data, seed, steps, joint), []
    for frame in frames(data):
        observed = uq.observe(frame.input[None])
        pairs.append([sampled(observed.logits), sampled(uq.last().logits())])
    return dict(zip(ROWS[joint], map(torch.stack, zip(*pairs, strict=True)), strict=True))


def uncalibrated(data, seed, steps=resnet.STEPS):
    return scored(data, both(data, seed, steps, False) | both(data, seed, steps, True))


def calibrated(data, seed):
    """Each fold of whole places is scored by a fit on the others."""
    places = sorted({frame.place for frame in frames(data)})
    fold = torch.tensor([places.index(frame.place) % FOLDS for frame in frames(data)])
    truth, uq = labels(data), trained(data, seed, resnet.STEPS, True)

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
