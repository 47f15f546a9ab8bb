"""The paper's heads and GMMSeg's on the ResNet-18 net, with its loss, steps and batches."""

from dataclasses import replace
from functools import partial

import training_camvid as camvid
from real import CAMVID_NAMES, VOID, resnet
from torch import nn
from training_scores import cached, softmax

from gmm_nig import PUBLISHED, GMMNIGHead
from gmm_nig.lidar.methods.gmmseg import GMMSegHead
from gmm_nig.lidar.methods.published import PUBLISHED_NIW, NIWMixture
from gmm_nig.lidar.samples import IGNORE

WIDTH, CLASSES, STEPS = 64, len(CAMVID_NAMES), 300


class Bayes(nn.Module):
    """GMM-NIG, or with a rank GMM-NIW, as a classifier that has its own loss."""

    def __init__(self, components=3, rank=None, **settings):
        super().__init__()
        config = replace(PUBLISHED if rank is None else PUBLISHED_NIW, **settings)
        self.head = GMMNIGHead(WIDTH, CLASSES, components, VOID, config=config)
        if rank is not None:
            self.head.mixture = NIWMixture(WIDTH, CLASSES, components, config, rank)

    def forward(self, features):
        self.features = features
        return (self.head if self.training else self.head.mixture.log_density)(features)

    def loss(self, logits, labels):
        loss = self.head.objective(self.features, logits, labels)
        self.head.update(self.features, labels)
        return loss


class GMMSeg(nn.Module):
    def __init__(self):
        super().__init__()
        self.head, self.step = GMMSegHead(CLASSES, STEPS), 0

    def forward(self, features):
        self.outputs = self.head(features)
        return self.outputs[2]

    def loss(self, logits, labels):
        coarse, self.step = labels[:, 2::4, 2::4], self.step + 1
        own = self.head.learn(self.outputs, coarse.where(coarse != VOID, IGNORE), self.step - 1)
        return resnet.loss(logits, labels) + own


HEADS = {
    "published": ("`as_published`", Bayes),
    "k1": ("… with 1 component", partial(Bayes, 1)),
    "k5": ("… with 5", partial(Bayes, 5)),
    "niw8": ("GMM-NIW, R = 8", partial(Bayes, rank=8)),
    "gmmseg": ("GMMSeg", GMMSeg),
}


def scored(data, seed, name):
    def attach(model):
        model.classifier = HEADS[name][1]()
        return model.classifier.loss

    attach(model := resnet.ResNet())
    train = partial(resnet.train, data, seed, STEPS, attach=attach)
    cached(f"{name}-seed{seed}-steps{STEPS}", model, train)
    return camvid.scored(data, lambda image: softmax(model(image)))


def compared(data, seed):
    rows = {"Softmax": camvid.both(data, seed, STEPS, joint=False)["Softmax"]}
    return rows | {title: scored(data, seed, name) for name, (title, _) in HEADS.items()}
