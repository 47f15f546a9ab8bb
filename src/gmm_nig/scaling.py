"""Fitting the weights and biases that combine class scores into logits."""

from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

__all__ = ["Scores", "best_loss", "fit_across_scans", "fit_scaling", "scarcity", "usual_mix"]

_ENOUGH_SCANS = 24
_PULL = 1e-3
_MISLABELLED = 1e-3  # caps one point's loss, so that a few outliers cannot flatten the rest
_SHARES = 1.0, 0.8, 0.6, 0.4, 0.2, 0.0


class Scores(NamedTuple):
    """Labelled points, scored.

    Attributes:
        terms: T scores of each point and class, at most 0, (T, N, C).
        labels, weights: (N,).
        allowed: The classes that compete for each point, (N, C).
    """

    terms: Tensor
    labels: Tensor
    weights: Tensor
    allowed: Tensor

    def select(self, index: Tensor) -> "Scores":
        return Scores(self.terms[:, index], *(column[index] for column in self[1:]))


def scarcity(scans: int) -> float:
    """24 / scans, from 1 to 8: a few scans show fewer places still, and mislead about the rest."""
    return min(max(_ENOUGH_SCANS / scans, 1), 8)


def usual_mix(labels: Tensor, weights: Tensor, groups: Tensor, counts: Tensor) -> Tensor:
    """Weights, (N,), that move a few scans' mix of classes towards the training counts, (C,).

        mix = own + (1 − 1/scarcity)·(training − own),   within 4 times of their own

    One group is left as it is, since it may be a whole data set in one tensor.
    """
    scans = len(groups.unique())
    own = labels.bincount(weights.double(), len(counts)) / weights.sum()
    mix = own.lerp(counts.cpu().double() / counts.sum().item(), 1 - 1 / scarcity(scans))
    return weights if scans == 1 else weights * (mix / own).clamp(1 / 4, 4).to(weights)[labels]


@torch.autocast("cpu", enabled=False)
def fit_across_scans(
    scores: Scores, groups: Tensor, anchor: Tensor, usual: Tensor, *, class_biases: bool
) -> tuple[Tensor, Tensor]:
    """`fit_scaling`, less what is only true of these scans, such as their mix of classes.

        s = usual + j·(ŝ − usual),   b = anchor + k·(b̂ − anchor)

    j and k are the shares of one half's fit that serve the other half best. All scans are twice
    the evidence, so a half's share h becomes 2h / (1 + h).

    Args:
        groups: Each point's scan, in recording order, (N,).
        usual: s with no calibration, (T, C).
    """
    scans, scan = groups.unique(return_inverse=True)
    # Both halves may show one place and so agree; only the number of scans can warn of that.
    stiffness = scarcity(len(scans)) ** 2

    def fit(part: Scores) -> tuple[Tensor, Tensor]:
        return fit_scaling(part, anchor, class_biases=class_biases, stiffness=stiffness)

    def shrunk(scale: Tensor, bias: Tensor, j: float, k: float) -> tuple[Tensor, Tensor]:
        return usual.lerp(scale, j), anchor.lerp(bias, k)

    if len(scans) < 2:
        return fit(scores)
    early = scan < len(scans) // 2
    indices = early.nonzero()[:, 0], (~early).nonzero()[:, 0]
    halves = [scores.select(index[:: 1 + len(index) // 10_000]) for index in indices]
    trials = list(zip(map(fit, halves), reversed(halves), strict=True))

    def loss(shares: tuple[float, float]) -> float:
        return sum(_loss(other, *shrunk(*fitted, *shares)) for fitted, other in trials)

    j, k = (2 * share / (1 + share) for share in min(product(_SHARES, _SHARES), key=loss))
    return shrunk(*fit(scores), j, k)


@torch.inference_mode(False)
@torch.enable_grad()
@torch.autocast("cpu", enabled=False)
def fit_scaling(
    scores: Scores,
    anchor: Tensor,
    *,
    class_biases: bool,
    class_scales: bool = False,
    stiffness: float = 1,
) -> tuple[Tensor, Tensor]:
    """Fit logit_c = Σ_t s[t, c]·terms[t, c] + b[c], with s > 0, by a bounded log loss.

        loss = −Σ w·log((1 − ε)·p(label) + ε/C) / Σ w + λ·(squared strays)

    Args:
        anchor: What b is pulled towards, (C,).
        class_biases: Let b stray from the anchor.
        class_scales: Let each class's s stray from the shared one.
        stiffness: How many times the usual pull holds b.

    Returns:
        s, (T, C), and b, (C,).
    """
    terms, labels, weights, allowed = scores
    count, points, classes = terms.shape
    # A class with no point here could only be pushed down, so it sits out at the shared values.
    present = labels.bincount(minlength=classes) > 0
    if class_biases and present.sum() > 1:
        allowed = allowed & present
    # Clones, since autograd cannot keep tensors made in inference mode.
    terms = terms.mT.masked_fill(~allowed.T, 0).contiguous()
    barred = torch.where(allowed.T, anchor.unsqueeze(1), -torch.inf).contiguous()
    labels, mass = labels.clone(), (weights / weights.sum()).float()
    shared = torch.zeros(count, 1, requires_grad=True)
    deviation = torch.zeros(count, classes, requires_grad=class_scales)
    shift = torch.zeros(1, classes, requires_grad=class_biases)
    # A small sample is held nearer to the shared values.
    pull, bias_pull = _PULL + 1 / points, _PULL * stiffness + 1 / points

    def scale() -> Tensor:
        return (shared + deviation).clamp(-14, 7).exp()

    def loss(every: int = 1) -> Tensor:
        logits = barred[:, ::every] + shift.T
        for factor, term in zip(scale(), terms, strict=True):
            logits = logits.addcmul(factor.unsqueeze(1), term[:, ::every])
        fit = _bounded_loss(logits, labels[::every], mass[::every]) * every
        penalty = pull * deviation.square().sum() + bias_pull * shift.square().sum()
        # The middle term stops a sample with no error from sharpening without end.
        return penalty + shared.relu().square().sum() / points + fit

    # The bounded loss is flat where the scale is far too large, so find its order first.
    with torch.no_grad():
        shared.fill_(-9)
        for term in reversed(range(count)):
            tried = {}
            for order in range(-9, 6):
                shared[term] = order
                tried[order] = loss(1 + points // 10_000).item()
            shared[term] = min(tried, key=tried.__getitem__)
        shared.copy_(shared.maximum(shared.max() - 4))  # a term at zero could not come back

    parameters = [value for value in (shared, deviation, shift) if value.requires_grad]
    optimiser = torch.optim.LBFGS(
        parameters, max_iter=60, tolerance_change=1e-6, line_search_fn="strong_wolfe"
    )

    def closure() -> Tensor:
        optimiser.zero_grad()
        value = loss()
        value.backward()
        return value.detach()

    optimiser.step(closure)
    return scale().detach(), anchor + shift.detach()[0]


def best_loss(scores: Tensor, labels: Tensor, weights: Tensor, anchor: Tensor) -> float:
    """Roughly the least loss of s·scores + anchor over s ≤ 1, to rank scores, (N, C), quickly."""
    scores, mass = scores.T.contiguous(), weights / weights.sum()
    trials = (scale * scores + anchor.unsqueeze(1) for scale in torch.logspace(-1.2, 0, 13))
    return min(_bounded_loss(logits, labels, mass).item() for logits in trials)


def _loss(scores: Scores, scale: Tensor, bias: Tensor) -> float:
    logits = (scale.unsqueeze(1) * scores.terms).sum(0) + bias
    logits = logits.where(scores.allowed, -torch.inf)
    mass = (scores.weights / scores.weights.sum()).float()
    return _bounded_loss(logits.T, scores.labels, mass).item()


def _bounded_loss(logits: Tensor, labels: Tensor, mass: Tensor) -> Tensor:
    """For logits with the classes first, (C, N)."""
    own = logits.softmax(0).gather(0, labels.unsqueeze(0)).squeeze(0)
    return -(own * (1 - _MISLABELLED) + _MISLABELLED / len(logits)).log() @ mass
