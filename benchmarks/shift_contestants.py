"""The methods of shift.py. Each is fitted on cached scans, and returns a function of a scan and
some of its pixels, which gives their probabilities (or None) and their novelty."""

import importlib.util
import sys

import torch
from cached import CACHE, join, replay, wrapped
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import gmm_nig

sys.path.append(str(CACHE.with_name("peers")))
if not (spec := importlib.util.find_spec("pytorch_ood")):
    sys.exit("First run: pip install --no-deps --target runs/peers -r benchmarks/peers.txt")
# Its __init__ imports image datasets, and with them torchvision. The detectors need neither.
sys.modules["pytorch_ood"] = importlib.util.module_from_spec(spec)

POINTS = 130_000  # as many as the head keeps


class Training:
    """Labelled pixels as the peers want them: standardised, with classes 0 … n − 1."""

    def __init__(self, scans):
        self.scans, self.pixels = scans, join(scans).draw(POINTS)
        self.classes, self.y = self.pixels.labels.unique(return_inverse=True)
        self.std, self.mean = torch.std_mean(self.pixels.features, 0)
        self.x = self.standard(self.pixels.features)

    def standard(self, features):
        return (features - self.mean) / self.std.clamp_min(1e-6)

    def spread(self, probs):
        """Back to the 20 channels. A class that the fit lacks gets a small probability."""
        full = torch.full((len(probs), 20), 1e-6)
        return full.index_copy(1, self.classes, probs)

    def descend(self, module, loss, steps=3000):
        torch.manual_seed(0)
        optimiser = torch.optim.AdamW(module.parameters(), weight_decay=0)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 0.03, total_steps=steps)
        for index in torch.randint(len(self.y), (steps, 512)):
            optimiser.zero_grad()
            loss(self.x[index], self.y[index]).backward()
            optimiser.step()
            schedule.step()
        return module


def scaled(temperature, bias):
    def method(scan, index):
        probs = (scan.logits[index] / temperature + bias).softmax(1)
        return probs, gmm_nig.entropy(probs)

    return method


def softmax(_):
    return scaled(1.0, torch.tensor([-1e4] + [0.0] * 19))


def temperature(training, bias=False):
    logits, labels = training.pixels.logits, training.pixels.labels
    return scaled(*gmm_nig.fit_temperature(logits, labels, bias=bias, ignore_index=0))


def energy(_):
    from pytorch_ood.detector import EnergyBased

    return lambda scan, index: (None, EnergyBased(None).predict_logits(scan.logits[index, 1:]))


def mahalanobis(training):
    from pytorch_ood.detector import Mahalanobis

    detector = Mahalanobis(None).fit_features(training.pixels.features, training.y)
    return lambda scan, index: (None, detector.predict_features(scan.features[index]))


def variational(training):
    import vbll

    sizes = 64, len(training.classes), 1 / len(training.y)
    layer = vbll.DiscClassification(*sizes, parameterization="diagonal")
    training.descend(layer, lambda x, y: layer(x).train_loss_fn(y))

    def method(scan, index):
        probs = layer.predictive(training.standard(scan.features[index]))
        return training.spread(probs), -probs.amax(1)  # its own score is the top probability

    return method


def laplace(training):
    """The checkpoint ends in a 3×3 convolution, so this trains the Linear that Laplace needs."""
    from laplace import Laplace

    model = nn.Sequential(nn.Identity(), nn.Linear(64, len(training.classes)))
    training.descend(model, lambda x, y: nn.functional.cross_entropy(model(x), y))
    posterior = Laplace(model, "classification", "last_layer", hessian_structure="kron")
    posterior.fit(DataLoader(TensorDataset(training.x, training.y), batch_size=4096))
    posterior.optimize_prior_precision(pred_type="glm", method="marglik")

    def method(scan, index):
        chunks = training.standard(scan.features[index]).split(128)
        probs = torch.cat([posterior(x, pred_type="glm", link_approx="probit") for x in chunks])
        return training.spread(probs), gmm_nig.entropy(probs)

    return method


def ours(training):
    """The two scores of one handle."""
    uq = wrapped(training.scans)
    meter = gmm_nig.NoveltyMeter(uq).fit(training.scans, step=replay)

    def raw(scan, index):
        out = uq.predict(scan.features, scan.logits)
        return out.probs[index], out.novelty[index]

    def ranked(scan, index):
        return None, meter.read(scan.features[index], scan.logits[index]).rank

    return {"wrap, `novelty`": raw, "wrap, `NoveltyMeter`": ranked}


def contestants(scans):
    training = Training(scans)
    return {
        "softmax, entropy": softmax(training),
        "temperature": temperature(training),
        "temperature + class bias": temperature(training, bias=True),
        "energy": energy(training),
        "Mahalanobis": mahalanobis(training),
        "vbll": variational(training),
        "Laplace": laplace(training),
        **ours(training),
    }
