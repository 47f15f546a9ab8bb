"""The ResNet-18 net on CamVid, scored on every seventh pixel of the test frames."""

from functools import cache, partial

import torch
from real import VOID, camvid, resnet
from training_scores import ROWS, cached, criterion, score, softmax

import gmm_nig

STRIDE = 7


@cache
def frames(data):
    return camvid(data, "test", resnet.SIZE)


@torch.no_grad()
def scored(data, answer):
    """`answer(image)` gives probabilities, (1, C, H, W), and labels, (1, H, W)."""
    columns = []
    for frame in frames(data):
        probs, predicted = answer(frame.input[None])
        each = probs[0].flatten(1).T, predicted.flatten(), frame.labels.flatten()
        columns.append([values[::STRIDE].clone() for values in each])
    return score(*map(torch.cat, zip(*columns, strict=True)), VOID)


def both(data, seed, steps, joint):
    """The scores of a run's linear term, and those of its head."""
    replace = partial(gmm_nig.replace_classifier, ignore_index=VOID)

    def train():
        return resnet.train(data, seed, steps, attach=lambda m: criterion(replace(m), joint))

    uq, plain = replace(resnet.ResNet()), resnet.ResNet().eval()
    cached(f"camvid-{'head' if joint else 'own'}-seed{seed}-steps{steps}", uq.model, train)
    plain.load_state_dict(uq.model.state_dict(), strict=False)

    def head(image):
        out = uq.predict(image).resize(image.shape[2:])
        return out.probs, out.labels

    answers = (lambda image: softmax(plain(image))), head
    return {row: scored(data, each) for row, each in zip(ROWS[joint], answers, strict=True)}


def compared(data, seed):
    return both(data, seed, resnet.STEPS, False) | both(data, seed, resnet.STEPS, True)
