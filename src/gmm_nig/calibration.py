"""Weights and biases that turn scores into probabilities that hold on unseen scans."""

import torch
from torch import Tensor

from .labels import check_labels, check_shapes, labelled
from .precision import FixedPrecision

__all__ = ["Calibration", "best_loss", "fit_scaling", "fit_temperature"]

_PULL = 1e-3
_MISLABELLED = 1e-3  # caps one point's loss, so that a few outliers cannot flatten the rest


class Calibration(FixedPrecision):
    """What was fitted on held-out data, kept apart from the optimiser's parameters.

    Attributes:
        weight, host_weight, bias: Per class, of the log-density and of a host's log-softmax, (C,).
        typical, spread: The median of held-out novelty, and its distance to the 90th percentile.
        active: 1 from a calibration until the next update, otherwise 0.
    """

    weight: Tensor
    host_weight: Tensor
    bias: Tensor
    typical: Tensor
    spread: Tensor
    active: Tensor

    def __init__(self, num_classes: int) -> None:
        super().__init__()
        for name in "weight", "host_weight", "bias":
            self.register_buffer(name, torch.zeros(num_classes, dtype=torch.float32))
        for name, value in ("typical", 0.0), ("spread", 1.0), ("active", 0.0):
            self.register_buffer(name, torch.tensor(value, dtype=torch.float32))

    def novelty_range(self, features: int) -> tuple[Tensor, Tensor]:
        """`typical` and `spread`, or with no calibration what whitened features roughly give."""
        active = self.active > 0.5
        return self.typical.where(active, 1.4), self.spread.where(active, 0.25 + features**-0.5)


def fit_temperature(
    logits: Tensor,
    labels: Tensor,
    *,
    bias: bool = False,
    ignore_index: int = -100,
    weights: Tensor | None = None,
) -> tuple[float, Tensor]:
    """Temperature scaling, the cheap baseline: T and b for softmax(logits / T + b).

    Args:
        logits: Logits, not probabilities, (N, C) or (B, C, *).
        labels: (N,) or (B, *).
        bias: Fit a bias per class too. Either way an ignored channel's bias rules it out.
        weights: Each point's weight, shaped as `labels`.

    Returns:
        T > 0, and b, (C,).
    """
    classes = logits.shape[1]
    labels = check_labels(labels, classes, ignore_index)
    check_shapes(logits, labels)
    keep = labelled(labels, classes, ignore_index) & ~logits.isnan().any(1)
    if not keep.any():
        raise ValueError("Expected labelled points, received none. Check ignore_index.")
    valid = torch.arange(classes) != ignore_index
    scores = logits.detach().movedim(1, -1)[keep].float().cpu().masked_fill(~valid, -torch.inf)
    scale, shift = fit_scaling(
        scores.log_softmax(1).nan_to_num(-1e4).clamp_min(-1e4).unsqueeze(0),
        labels[keep].cpu(),
        torch.ones(len(scores)) if weights is None else weights[keep].cpu(),
        valid.expand_as(scores),
        torch.zeros(classes),
        class_scales=False,
        class_biases=bias,
    )
    return 1 / scale[0, 0].item(), shift.masked_fill(~valid, -1e4).to(logits.device)


@torch.inference_mode(False)
@torch.enable_grad()
@torch.autocast("cpu", enabled=False)
def fit_scaling(
    terms: Tensor,
    labels: Tensor,
    weights: Tensor,
    allowed: Tensor,
    anchor: Tensor,
    *,
    class_scales: bool,
    class_biases: bool,
) -> tuple[Tensor, Tensor]:
    """Fit logit_c = Σ_t s[t, c]·terms[t, c] + b[c], with s > 0, by a bounded log loss.

        loss = −Σ w·log((1 − ε)·p(label) + ε/C) / Σ w + λ·(squared strays)

    Args:
        terms: T scores of each point and class, at most 0, (T, N, C).
        labels, weights: (N,).
        allowed: The classes that compete for each point, (N, C).
        anchor: What b is pulled towards, (C,).
        class_scales: Let each class's s stray from the shared one.
        class_biases: Let b stray from the anchor.

    Returns:
        s, (T, C), and b, (C,).
    """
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
    pull = _PULL + 1 / points  # a small sample is held nearer to the shared values

    def scale() -> Tensor:
        return (shared + deviation).clamp(-14, 7).exp()

    def loss(every: int = 1) -> Tensor:
        logits = barred[:, ::every] + shift.T
        for factor, term in zip(scale(), terms, strict=True):
            logits = logits.addcmul(factor.unsqueeze(1), term[:, ::every])
        fit = _bounded_loss(logits, labels[::every], mass[::every]) * every
        penalty = deviation.square().sum() + shift.square().sum()
        # The middle term stops a sample with no error from sharpening without end.
        return pull * penalty + shared.relu().square().sum() / points + fit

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


def _bounded_loss(logits: Tensor, labels: Tensor, mass: Tensor) -> Tensor:
    """For logits with the classes first, (C, N)."""
    own = logits.softmax(0).gather(0, labels.unsqueeze(0)).squeeze(0)
    return -(own * (1 - _MISLABELLED) + _MISLABELLED / len(logits)).log() @ mass
