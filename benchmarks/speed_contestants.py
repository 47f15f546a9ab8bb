"""What the head is timed against. Each returns class probabilities and their entropy."""

import math

import onnxruntime
import torch
import vbll
from torch import nn
from torch.nn import functional as F

import gmm_nig

OURS, SOFTMAX, FUSED_SOFTMAX = (
    "`head.predict`",
    "`Linear` + softmax + entropy",
    "the same by `log_softmax`",
)
GAUSSIAN, COMPILED = "GMMSeg-style Gaussian head", "`torch.compile`, plain formula"
DISTRIBUTIONS, VBLL, ONNX = (
    "`torch.distributions`",
    "`vbll`, diagonal",
    "ONNX export, onnxruntime (CPU)",
)
SLOW = DISTRIBUTIONS, VBLL, ONNX


def finish(logits):
    """The quicker of the two ways to write softmax and entropy; the rivals all end with it."""
    log_probs = logits.log_softmax(1)
    probs = log_probs.exp()
    return probs, -(probs * log_probs).sum(1)


def linear(x, weight, bias):
    """A `Linear`, or on images a 1 × 1 convolution, as one matrix product."""
    if x.ndim == 2:
        return F.linear(x, weight, bias)
    return torch.baddbmm(bias[:, None], weight.expand(len(x), -1, -1), x.flatten(2))


def whitened(x, mixture):
    """(N, F) to (N, 1, D)."""
    return ((x - mixture.center) @ mixture.matrix.T).unsqueeze(1)


def plain_density(x, mixture):
    mean, inverse_scale, exponent, offset = mixture.components
    scores = offset - exponent * (
        (whitened(x, mixture) - mean) * inverse_scale
    ).square().log1p().sum(2)
    return scores.unflatten(1, (mixture.num_classes, -1)).logsumexp(2)


def distributions_density(x, mixture):
    mean, inverse_scale, exponent, _ = mixture.components
    df = 2 * exponent.unsqueeze(1) - 1
    student = torch.distributions.StudentT(
        df, mean, 1 / (inverse_scale * df.sqrt()), validate_args=False
    )
    scores = student.log_prob(whitened(x, mixture)).sum(2).unflatten(1, (mixture.num_classes, -1))
    return scores.logsumexp(2) - math.log(scores.shape[2])


def gaussian_head(width, classes, components, device):
    """Layer norm, unit length, Gaussians as two matrix products, best component, layer norm."""
    first, second = torch.randn(2, classes * components, width, device=device)
    bias = torch.randn(classes * components, device=device)

    def run(x):
        x = F.normalize(F.layer_norm(x, (width,)))
        scores = F.linear(x, first, bias).addmm_(x * x, second.T)
        return finish(F.layer_norm(scores.view(len(x), components, classes).amax(1), (classes,)))

    return run


class Predict(nn.Module):
    def __init__(self, head):
        super().__init__()
        self.head = head

    def forward(self, features):
        return tuple(self.head.predict(features))


def onnx_sessions(head, device):
    """Exports the head; each call of the result opens a new session and returns its runner."""
    example, shapes = torch.randn(7, head.in_features, device=device), [{0: torch.export.Dim("n")}]
    program = torch.onnx.export(
        Predict(head).eval(), (example,), dynamic_shapes=shapes, verbose=False
    )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Idle threads must not spin while the next contestant runs.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")

    def open_session():
        session = onnxruntime.InferenceSession(program.model_proto.SerializeToString(), options)
        return lambda x: session.run(None, {"features": x.cpu().numpy()})

    return open_session


def contestants(head, device):
    """Two dicts of functions of the features: for any layout, and for (N, F) rows only."""
    width, classes = head.in_features, head.num_classes
    mixture = head.mixture.density(head.projection)
    weights = tuple(nn.Linear(width, classes, device=device).parameters())
    bayesian = vbll.DiscClassification(width, classes, 1e-4, parameterization="diagonal").to(
        device
    )

    def with_entropy(probs):
        return probs, gmm_nig.entropy(probs)

    any_layout = {
        OURS: head.predict,
        SOFTMAX: lambda x: with_entropy(linear(x, *weights).softmax(1)),
        FUSED_SOFTMAX: lambda x: finish(linear(x, *weights)),
    }
    torch.compiler.reset()
    rows_only = {
        GAUSSIAN: gaussian_head(width, classes, head.components, device),
        COMPILED: torch.compile(lambda x: finish(plain_density(x, mixture))),
        DISTRIBUTIONS: lambda x: finish(distributions_density(x, mixture)),
        VBLL: lambda x: with_entropy(bayesian.predictive(x)),
        ONNX: onnx_sessions(head, device),
    }
    return any_layout, rows_only
