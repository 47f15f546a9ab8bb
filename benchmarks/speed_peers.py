"""What the head is timed against. Each turns (N, F) features into probabilities and entropy."""

from functools import partial

import torch
import vbll
from common import DEVICE, peak_megabytes, print_table, processor, timed
from torch import nn
from torch.nn import functional as F

import gmm_nig


def finish(logits):
    """The quicker way to write softmax and entropy."""
    log_probs = logits.log_softmax(1)
    probs = log_probs.exp()
    return probs, -(probs * log_probs).sum(1)


def with_entropy(probs):
    return probs, gmm_nig.entropy(probs)


def clusters(points, width, classes):
    """Features, labels, and an overconfident `Linear` for them."""
    centers = torch.randn(classes, width) * 4 / width**0.5
    labels, linear = torch.randint(classes, (points,)), nn.Linear(width, classes)
    linear.load_state_dict({"weight": 1.3 * centers, "bias": -0.65 * centers.square().sum(1)})
    features = centers[labels] + torch.randn(points, width)
    return features.to(DEVICE), labels.to(DEVICE), linear.to(DEVICE)


def gmmseg(width, classes, components, device):
    """Layer norm, unit length, Gaussians as two matrix products, best component, layer norm."""
    first, second = torch.randn(2, classes * components, width, device=device)
    bias = torch.randn(classes * components, device=device)

    def run(x):
        x = F.normalize(F.layer_norm(x, (width,)))
        scores = F.linear(x, first, bias).addmm_(x * x, second.T)
        return finish(F.layer_norm(scores.view(len(x), components, classes).amax(1), (classes,)))

    return run


def ddu(linear):
    """The softmax, and a full Gaussian for each class as one matrix product, in cached pieces."""
    classes, width = linear.weight.shape
    roots = nn.Linear(width, classes * width, device=linear.weight.device)

    def density(x):
        return (roots(x).view(len(x), classes, width).norm(dim=2).square() / -2).logsumexp(1)

    return lambda x: (
        finish(linear(x)),
        torch.cat([*map(density, x.split(512 if x.is_cpu else 2**16))]),
    )


@torch.no_grad()
def compare(points=65_536, width=64, classes=20):
    x, labels, linear = clusters(points, width, classes)
    head = gmm_nig.GMMNIGHead(width, classes).to(DEVICE).fit(x, labels).eval()
    bayesian = vbll.DiscClassification(width, classes, 1e-4, parameterization="diagonal")
    bayesian.to(DEVICE)
    calls = {
        "`Linear`, softmax and entropy": lambda x: finish(linear(x)),
        "`head.predict`": head.predict,
        "GMMSeg-style Gaussians": gmmseg(width, classes, head.mixture.components, DEVICE),
        "DDU-style Gaussians": ddu(linear),
        "`vbll`, diagonal": lambda x: with_entropy(bayesian.predictive(x)),
    }
    calls = {name: partial(call, x) for name, call in calls.items()}
    if DEVICE == "cuda":
        head.predict(x)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            head.predict(x)
        calls["`head.predict`, from a CUDA graph"] = graph.replay
    ms = timed(calls, least=9)
    rows = {
        name: {
            "ms": f"{ms[name]:.3g}",
            "÷ `Linear`": f"{ms[name] / next(iter(ms.values())):.2f}",
            "Peak MB": f"{peak_megabytes(call):.0f}",
        }
        for name, call in calls.items()
    }
    print_table(f"{points:,} × {width}, {classes} classes, {processor()}", rows)
