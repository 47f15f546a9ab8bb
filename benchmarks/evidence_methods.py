"""The rows of evidence.py. Each is fitted on a case's frames, and returns a function that gives
the probabilities, labels and novelty of a frame's sampled points."""

import importlib.util
import sys
from functools import cache, partial
from itertools import cycle

import torch
from evidence_cases import RUNS, resnet
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import gmm_nig

POINTS = 60_000


def joined(case, frames, values):
    """Up to POINTS labelled points' values, and their labels."""
    keep = torch.cat([f.ordinary & (f.labels != case.ignore_index) for f in frames]).nonzero()[
        :, 0
    ]
    keep = keep[:: 1 + len(keep) // POINTS]
    return torch.cat([values(f) for f in frames])[keep], torch.cat([f.labels for f in frames])[
        keep
    ]


def result(probs, novelty=None):
    return probs, probs.argmax(1), gmm_nig.entropy(probs) if novelty is None else novelty


def own_logits(case, points):
    ignored = torch.arange(points.logits.shape[1]) == case.ignore_index
    return points.logits.masked_fill(ignored, -1e4)


@cache
def _members(data):
    return [resnet(data, seed).model for seed in range(5)]


def ensemble_logits(case, points):
    each = [member.parts(points.frame.input[None])[1] for member in _members(case.data)]
    return (
        torch.stack([case.at(x, points.frame, points.index).softmax(1) for x in each])
        .mean(0)
        .log()
    )


def scaled(case, frames, logits=own_logits, fit=False, bias=False):
    logits, (temperature, shift) = partial(logits, case), (1, 0)
    if fit:
        data = joined(case, frames, logits)
        temperature, shift = gmm_nig.fit_temperature(
            *data, bias=bias, ignore_index=case.ignore_index
        )
    return lambda points: result((logits(points) / temperature + shift).softmax(1))


def prior(case, frames):
    logits, labels = joined(case, frames, lambda f: f.logits)
    counts = labels.bincount(minlength=logits.shape[1]) + 1.0
    return lambda points: result((counts / counts.sum()).expand_as(points.logits))


def ours(case, frames, relabel=lambda labels: labels, named=False, **settings):
    uq = case.wrap(**settings)
    batches = [(x, relabel(labels)) for x, labels in (case.batch(f.frame) for f in frames)]
    places = cycle([f.frame.place for f in frames])  # A rehearsed scan keeps its first place.
    summary = uq.fit(batches, groups=(lambda _: next(places)) if named else None, progress=False)

    def method(points):
        out = uq.predict(case.batch(points.frame)[0])
        out = (out.resize(points.frame.labels.shape) if case.kind == "image" else out).take(
            points.index
        )
        return out.probs, out.labels, out.novelty

    method.handle, method.summary = uq, summary
    return method


def _peers():
    """pytorch-ood's __init__ imports image data sets, and with them torchvision: skip it."""
    sys.path.append(str(RUNS / "peers"))
    if "pytorch_ood" not in sys.modules:
        if not (spec := importlib.util.find_spec("pytorch_ood")):
            sys.exit(
                "First run: pip install --no-deps --target runs/peers -r benchmarks/peers.txt"
            )
        sys.modules["pytorch_ood"] = importlib.util.module_from_spec(spec)


def energy(case, frames):
    _peers()
    from pytorch_ood.detector import EnergyBased

    def method(points):
        logits = own_logits(case, points)
        return result(logits.softmax(1), EnergyBased(None).predict_logits(logits))

    return method


def mahalanobis(case, frames):
    _peers()
    from pytorch_ood.detector import Mahalanobis

    features, labels = joined(case, frames, lambda f: f.features)
    detector = Mahalanobis(None).fit_features(features, labels.unique(return_inverse=True)[1])
    return lambda p: result(own_logits(case, p).softmax(1), detector.predict_features(p.features))


class _LastLayer:
    """The peers train a layer of their own, on standardised features and classes 0 … n − 1."""

    def __init__(self, case, frames):
        features, labels = joined(case, frames, lambda f: f.features)
        self.classes, self.y = labels.unique(return_inverse=True)
        self.std, self.mean = torch.std_mean(features, 0)
        self.x, self.width = self.standard(features), frames[0].logits.shape[1]

    def standard(self, features):
        return (features - self.mean) / self.std.clamp_min(1e-6)

    def result(self, probs):
        full = torch.full((len(probs), self.width), 1e-6).index_copy(
            1, self.classes, probs.detach()
        )
        return result(full / full.sum(1, keepdim=True))

    @torch.enable_grad()
    def descend(self, module, loss, steps=1500):
        torch.manual_seed(0)
        optimiser = torch.optim.AdamW(module.parameters(), weight_decay=0)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 0.03, total_steps=steps)
        for index in torch.randint(len(self.y), (steps, 512)):
            optimiser.zero_grad()
            loss(self.x[index], self.y[index]).backward()
            optimiser.step()
            schedule.step()


def variational(case, frames):
    import vbll

    data = _LastLayer(case, frames)
    sizes = data.x.shape[1], len(data.classes), 1 / len(data.y)
    layer = vbll.DiscClassification(*sizes, parameterization="diagonal")
    data.descend(layer, lambda x, y: layer(x).train_loss_fn(y))
    return lambda points: data.result(layer.predictive(data.standard(points.features)))


@torch.enable_grad()
def laplace(case, frames):
    _peers()
    from laplace import Laplace

    data = _LastLayer(case, frames)
    model = nn.Sequential(nn.Identity(), nn.Linear(data.x.shape[1], len(data.classes)))
    data.descend(model, lambda x, y: nn.functional.cross_entropy(model(x), y))
    posterior = Laplace(model, "classification", "last_layer", hessian_structure="diag")
    posterior.fit(DataLoader(TensorDataset(data.x[::8], data.y[::8]), batch_size=256))
    posterior.optimize_prior_precision(pred_type="glm", method="marglik")
    predict = partial(posterior, pred_type="glm", link_approx="probit", diagonal_output=True)
    return lambda points: data.result(predict(data.standard(points.features)))


BASELINES = {
    "Softmax": scaled,
    "Temperature": partial(scaled, fit=True),
    "Temperature + class bias": partial(scaled, fit=True, bias=True),
    "The class prior alone": prior,
}
ENSEMBLES = {
    "Ensemble of 5": partial(scaled, logits=ensemble_logits),
    "Ensemble of 5, temperature + bias": partial(
        scaled, logits=ensemble_logits, fit=True, bias=True
    ),
}
PEERS = {"vbll": variational, "Last-layer Laplace": laplace}
DETECTORS = {"Energy": energy, "Mahalanobis": mahalanobis}
OURS = {"Ours": ours}
VARIANTS = {
    "… `keep_labels=False`": partial(ours, keep_labels=False),
    "… places named": partial(ours, named=True),
    "… no labels": partial(ours, relabel=lambda _: None),
}
ABLATIONS = {
    "… no density": partial(ours, density=False),
    "… no neighbourhoods": partial(ours, neighbourhoods=False),
    "… no class biases": partial(ours, class_biases=False),
    "… no correction": partial(ours, correction=False),
    "… no trust": partial(ours, doubt=False),
    "… one component": partial(ours, components=1),
    "… no logits": partial(ours, host_logits=False),
}
