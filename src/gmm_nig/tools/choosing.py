"""Which scans to label next."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from ..attach.handle import Step
from ..fitting.places import Signatures
from ..fitting.reader import Batch
from ..head import GMMNIGHead
from ..support.points import rows, some_positions
from ..support.precision import on_cpu
from .source import Source, head_of, in_order

_CLASSES, _POINTS = 32, 8192  # of a scan's signature
_HALF_WEIGHT = 16  # points of a class, with which a scan covers others by half
_TARGETS = 2048  # scans that stand for a larger pool
_TERMS = 1 << 21


@torch.no_grad()
def choose_scans(
    source: Source, loader: Iterable[Any], count: int, *, step: Step | None = None
) -> list[int]:
    """The positions of scans that are doubtful and unlike each other, the most useful first.

    With w_ic the errors that the head expects in predicted class c of scan i, as a share of the
    scan, the chosen scans S cover as much of that doubt as greedy facility location can:

        Σ_ic w_ic · max over j in S of  n_jc / (n_jc + 16) · exp(−‖μ_ic − μ_jc‖² / σ_c²)

    μ is the whitened mean of a scan's n points of a class, and σ² the mean squared distance
    between two scans' means. It takes one pass, and each rank chooses from its own loader.

    Args:
        source: A fitted head, or the handle of `wrap` or `replace_classifier`.
        loader, step: As for `Handle.fit`, and not shuffled. Labels are not used.
        count: How many to choose.
    """
    head = head_of(source)
    if not (isinstance(count, int) and count > 0):
        raise ValueError(f"Expected a whole count of at least 1, received {count}.")
    parts = [_summary(head, batch) for batch in in_order(source, loader, step)]
    if count > (scans := sum(len(part[0]) for part in parts)):
        raise ValueError(
            f"Expected at least {count} scans to choose from, received {scans}. Ask for fewer."
        )
    with on_cpu():
        means, points, doubt = (torch.cat(c).transpose(0, 1) for c in zip(*parts, strict=True))
        return _cover(means, points / (points + _HALF_WEIGHT), doubt, count)


def _summary(head: GMMNIGHead, batch: Batch) -> list[Tensor]:
    """μ, (G, C, D), and n and w, (G, C), of the commonest classes."""
    out, count = head._predict(batch.observed), batch.observed.layout.num_scans
    index = (out.novelty.flatten() < torch.inf).nonzero()[:, 0]
    index = index[some_positions(len(index), _POINTS * count, index.device)]
    scans = batch.observed.layout.scan_ids(index.device)[index]
    errors = (1 - out.confidence.flatten()[index]) / scans.bincount()[scans]
    # The rarer classes share the last row.
    classes = min(head.num_classes, _CLASSES)
    rank = head.mixture.points.argsort(descending=True, stable=True).argsort().to(index.device)
    labels = rank.clamp_max(classes - 1)[out.labels.flatten()[index]]
    z = head.mixture.whiten(rows(batch.observed.features, index)).float()
    means, points, _ = Signatures.of(z, labels, scans, count, classes)
    doubt = points.new_zeros(count, classes).index_put_((scans, labels), errors.float(), True)
    return [part.cpu() for part in (means, points, doubt)]


def _cover(means: Tensor, weight: Tensor, doubt: Tensor, count: int) -> list[int]:
    """Lazy greedy (Minoux), for μ, (C, G, D), and n / (n + 16) and w, (C, G)."""
    share = (weight / weight.sum(1, True).clamp_min(1e-12)).unsqueeze(2)
    means = means - (share * means).sum(1, True)
    means /= (2 * (share * means.square()).sum((1, 2), True)).sqrt().clamp_min(1e-6)
    targets = some_positions(doubt.shape[1], max(_TARGETS, 2 * count), doubt.device)
    others, doubt = means[:, targets], doubt[:, targets]

    def likeness(scans: Tensor) -> Tensor:
        apart = torch.cdist(means[:, scans], others).square_()
        return apart.clamp_max_(50).neg_().exp_().mul_(weight[:, scans, None])

    covered, gains = torch.zeros_like(doubt), torch.full_like(weight[0], torch.inf)
    chosen, block = list[int](), max(_TERMS // doubt.numel(), 1)
    for _ in range(count):
        # Gains only fall, so an old one is an upper bound.
        stale = gains >= 0
        while stale[best := int(gains.argmax())]:
            some = gains.where(stale, -1).topk(min(block, int(stale.sum()))).indices
            fresh = likeness(some).sub_(covered[:, None]).relu_()
            gains[some], stale[some] = (fresh @ doubt[..., None]).sum((0, 2)), False
        covered = covered.maximum(likeness(torch.tensor([best], device=covered.device))[:, 0])
        chosen.append(best)
        gains[best] = -1
    return chosen
