"""The head's two parts of a training step: the loss, and the update of what has no gradient."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import formulas as f
from .. import kernels
from ..bayes.mixture import ClassMixture
from ..kernels.plain.readout import relative_density
from ..losses import discriminative_term, generative_term
from ..readout import BASE, CELLS, Readout
from ..support.collectives import Ranks
from ..support.internals import FixedPrecision
from ..support.layout import Pass
from ..support.points import by_class, finite, rows, some_positions
from ..support.precision import full_precision
from .sample import cells_of, surroundings, voxel_size

_LONGEST_GAP = 31  # between updates; a prime, so that a cycling loader shows every batch
_POINTS = 4096  # of a batch, for the generative loss and for the base's weights
_MEMORY = 0.9  # the share of the curvature that survives a step
_PULL = 1e-2  # towards the model's own logits
_LONGEST = 0.25  # step, since Newton's overshoots where a softmax is saturated
_TERMS = 2 + f.SCALES


def due(updates: int) -> bool:
    """Whether this update takes its batch: the first 16, then 8 for each doubling."""
    return updates % min(2 ** max(updates.bit_length() - 4, 0), _LONGEST_GAP) == 0


def joint_loss(
    mixture: ClassMixture,
    features: Tensor,
    logits: Tensor,
    fine: Tensor,
    coarse: Tensor,
    weight: Tensor | None,
) -> Tensor:
    """λ·generative + (1 − λ)·(Lovász + focal), for the two results of `Targets`."""
    config, ignore = mixture.config, mixture.num_classes
    some = some_positions(len(coarse), _POINTS, coarse.device)
    density = mixture.log_density(rows(features, some))
    own = coarse[some]
    generative = generative_term(density, own, own == ignore) / mixture.width
    if fine.shape[1:] != logits.shape[2:]:
        logits = F.interpolate(logits, fine.shape[1:], mode="bilinear", align_corners=False)
    rest = discriminative_term(logits, fine, fine == ignore, config.focal_gamma, weight)
    return rest.lerp(generative, config.generative_weight)


def learn(
    mixture: ClassMixture,
    readout: Readout,
    online: "OnlineWeights",
    batch: Pass,
    labels: Tensor,
    counts: Tensor,
    ranks: Ranks,
) -> None:
    """A step on the base's weights while the batch is new, and then one of EM.

    Args:
        batch: With the head's linear term as its logits.
        labels: Flat, with C for the points to pass over.
        counts: The batch's points and effective points of each class, (2, C).
    """
    features, config = batch.features, mixture.config
    with full_precision(features):
        if config.scaling and batch.logits is not None:
            some = some_positions(len(labels), _POINTS, labels.device)
            terms, real = _terms(mixture, readout, batch, some, ranks)
            own = labels[some].where(real, mixture.num_classes)
            readout.shared[BASE] = online(terms, own, readout.valid, ranks)
        mixture.step(*by_class(features, labels, counts[0], config.update_points), counts, ranks)
    readout.follow(mixture, batch.logits is not None)


def _terms(
    mixture: ClassMixture, readout: Readout, batch: Pass, index: Tensor, ranks: Ranks
) -> tuple[Tensor, Tensor]:
    """h, d and each scale's context at some points, (n, 2 + S, C), and which points are real."""
    (features, logits, layout), valid, cells = batch, readout.valid, readout.shared[CELLS]
    assert logits is not None
    real = (finite(features) & logits.amax(1).isfinite()).flatten()
    real = real if layout.mask is None else real & layout.mask
    if layout.coords is not None:  # The voxels follow the batches' spacing.
        logs = cells_of(voxel_size(layout, real)).log()
        total, count = ranks.total(logs.nan_to_num(0, 0, 0), logs.isfinite().to(logs))
        cells.copy_(((total + cells.log()) / (count + 1)).exp())
    model, around = surroundings(logits.detach(), valid, index, layout._replace(mask=real), cells)
    density = kernels.class_log_density(rows(features, index), mixture.density()).float()
    relative, surprise = relative_density(density, model, valid, 0, mixture.width)
    context = f.context_of(around[..., :-1])
    context = context * (mixture.config.neighbourhoods and layout.has_neighbourhoods())
    terms = torch.cat([model[:, None], relative[:, None] * mixture.config.density, context], 1)
    real = real[index] & surprise[:, 0].isfinite()
    return terms.clamp_min(-100).where(real[:, None, None], 0) * valid, real


class OnlineWeights(FixedPrecision):
    """Online Newton steps on the log loss of the weighted terms, and on that of τ·h alone.

    Training data shows which terms help, but not how sure to be, since the model overfits it. τ
    measures that overfitting, and the weights are divided by it.

    Attributes:
        values: The weights of h, d and each scale, then τ, (3 + S,).
    """

    values: Tensor
    curvature: Tensor
    start: Tensor

    def __init__(self) -> None:
        super().__init__()
        start = torch.tensor([1.0, *[0] * (_TERMS - 1), 1], dtype=torch.float32)
        self.register_buffer("start", start, persistent=False)
        self.register_buffer("values", start.clone())
        self.register_buffer("curvature", start.diag() * 0)

    def forward(self, terms: Tensor, labels: Tensor, valid: Tensor, ranks: Ranks) -> Tensor:
        """Step on terms, (N, 2 + S, C), and return their weights. A label of C is skipped."""
        mass = (labels < len(valid)).float()
        own = labels.clamp_max(len(valid) - 1)[:, None, None].expand(-1, _TERMS, 1)
        slopes, curvatures = [], []
        for part, values in (terms, self.values[:-1]), (terms[:, :1], self.values[-1:]):
            probs = (values @ part).where(valid, -torch.inf).softmax(1).unsqueeze(1)
            centred = part - (part * probs).sum(2, keepdim=True)
            slopes.append(-mass @ centred.gather(2, own[:, : len(values)])[..., 0])
            weighted = centred * probs * mass[:, None, None]
            curvatures.append(torch.einsum("nsc,ntc->st", weighted, centred))
        slope, curvature, count = ranks.total(
            torch.cat(slopes), torch.block_diag(*curvatures), mass.sum()
        )
        weight, count = count.clamp_max(1), count.clamp_min(1)
        pull = _PULL * torch.eye(len(slope), dtype=slope.dtype, device=slope.device)
        self.curvature.lerp_(_MEMORY * self.curvature + curvature / count + pull, weight)
        slope = slope / count + _PULL * (self.values - self.start)
        step = torch.linalg.solve_ex(self.curvature + pull, slope).result.nan_to_num(0, 0, 0)
        self.values.sub_(step * weight * (_LONGEST / step.norm().clamp_min(_LONGEST)))
        self.values[:2].clamp_min_(0)
        return self.values[:-1] / self.values[-1].clamp_min(1)
