"""From class log-densities to a prediction, in plain torch: the definition the kernels follow."""

import math

import torch
from torch import Tensor

from .parameters import Readout

__all__ = ["HOST_FLOOR", "Outputs", "read_out"]

HOST_FLOOR = -1e4
Outputs = tuple[Tensor, Tensor, Tensor, Tensor, Tensor]


def read_out(
    class_log_density: Tensor, features: int, readout: Readout, host_logits: Tensor | None = None
) -> Outputs:
    """Labels, probabilities, confidence, entropy and novelty, differentiably.

    With d the class log-densities, h the host's log-probabilities and V valid classes:

        novelty = −max d / D
        q = softmax(weight·(d − max d) + host_weight·h + bias), over the seen classes
        g = ceiling·sigmoid(slope·(novelty − threshold))
        p = (1 − g)·q + g / V

    A borrowed class has q = exp(h), and the seen classes share the rest. The label is argmax q.
    A point with no finite answer gets uniform p, the first valid label and infinite novelty.

    Args:
        class_log_density: d, (N, C) or (B, C, *).
        features: D, the number of dimensions that d sums over.
        readout: The weights and the gate.
        host_logits: The host classifier's logits, shaped as d.
    """
    d = class_log_density
    shape = (-1, *[1] * (d.ndim - 2))
    seen, borrowed, weight, host_weight, bias = (t.reshape(shape) for t in readout[:5])
    valid = seen if host_logits is None else seen | borrowed

    # Bad points are given harmless values first, so that they put no NaN in a gradient.
    good = (d.where(seen, 0).abs() < math.inf).all(1, keepdim=True)
    d = d.where(good & seen, 0)
    top = d.where(seen, -math.inf).amax(1, keepdim=True)
    logits = weight * (d - top) + bias
    if host_logits is None:
        q = logits.where(seen, -math.inf).softmax(1)
    else:
        h = host_logits.to(d.dtype)
        good = good & (h < math.inf).all(1, keepdim=True)
        good = good & (valid & (h > -math.inf)).any(1, keepdim=True)
        h = h.where(good, 0).where(valid, -math.inf).log_softmax(1).clamp_min(HOST_FLOOR)
        q, host = (logits + host_weight * h).where(seen, -math.inf).softmax(1), h.exp()
        q = host.where(borrowed, q * (host * seen).sum(1, keepdim=True))

    novelty = -top / features
    doubt = readout.gate[0] * torch.sigmoid(readout.gate[1] * (novelty - readout.gate[2]))
    uniform = valid.to(d.dtype) / valid.sum()
    probs = (1 - doubt) * q + doubt * uniform
    good = good & (probs.sum(1, keepdim=True) < math.inf)
    probs = probs.where(good, uniform)
    labels = q.where(good, uniform).argmax(1, keepdim=True)
    entropy = (probs * -probs.where(probs > 0, 1).log()).sum(1)
    confidence, novelty = probs.gather(1, labels), novelty.where(good, math.inf)
    return labels.squeeze(1), probs, confidence.squeeze(1), entropy, novelty.squeeze(1)
