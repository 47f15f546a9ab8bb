"""What the head is timed against. Each turns (N, F) features into probabilities and entropy."""

import torch
import vbll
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


def plain_density(x, mixture):
    mean, inverse_scale, exponent, offset = mixture.components
    z = ((x - mixture.center) @ mixture.matrix.T).unsqueeze(1)
    scores = offset - exponent * ((z - mean) * inverse_scale).square().log1p().sum(2)
    return scores.unflatten(1, (mixture.num_classes, -1)).logsumexp(2)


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


def peers(head):
    width, classes, mixture = head.in_features, head.num_classes, head.mixture.density()
    linear = nn.Linear(width, classes, device=head.device)
    bayesian = vbll.DiscClassification(width, classes, 1e-4, parameterization="diagonal")
    bayesian.to(head.device)
    return {
        "`Linear`, softmax and entropy": lambda x: finish(linear(x)),
        "GMMSeg-style Gaussians": gmmseg(width, classes, head.mixture.components, head.device),
        "DDU-style Gaussians": ddu(linear),
        "`vbll`, diagonal": lambda x: with_entropy(bayesian.predictive(x)),
        "Our density under `torch.compile`": torch.compile(
            lambda x: finish(plain_density(x, mixture))
        ),
    }
