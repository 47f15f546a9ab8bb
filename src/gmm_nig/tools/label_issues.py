"""Scans and regions whose labels are likely wrong."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..attach.handle import Step
from ..fitting.reader import Batch
from ..head import GMMNIGHead
from ..support.points import positions_within, rows
from .source import Source, head_of, in_order

_MOST_LEAD = 10.0  # nats, so that no single point decides
_SMALL_SHARE, _SMALL = 0.0015, 4  # of a scan, and points: a region this small is half believed
_REGIONS = 8  # kept of each scan


class Region(NamedTuple):
    """The points of one scan that have one label, and that the model takes for one other class.

    Attributes:
        scan: Its position among the loader's scans.
        points: Their number, at the classifier's resolution.
        worst: The most suspect of them: its position in its scan, counted row by row on a grid.
    """

    score: float
    scan: int
    label: int
    suggested: int
    points: int
    worst: int


class LabelIssues(NamedTuple):
    """Where to check the labels first.

    Attributes:
        scan_scores: The score of each scan's worst region, or 0, in the loader's order, (G,).
        regions: The eight worst of each scan, the most suspect of all first.
    """

    scan_scores: Tensor
    regions: list[Region]


@torch.no_grad()
def label_issues(
    source: Source, loader: Iterable[Any], *, step: Step | None = None
) -> LabelIssues:
    """Rank scans and regions by how firmly the model disputes their labels, in one pass.

    A model errs narrowly and along borders, but disputes a wrong label firmly and all over. So a
    region of n points, in a scan of N labelled ones, scores its shrunk mean lead, in nats:

        Σ min(logit of the suggested class − logit of the label, 10) / (n + max(0.0015·N, 4))

    A model does not dispute what it has learnt by heart, so use one that never trained on the
    scans. With no logits, the head's log-probabilities stand in. Each rank reads its own loader.

    Args:
        source: A fitted head, or the handle of `wrap` or `replace_classifier`.
        loader, step: As for `Handle.fit`, with labels, and not shuffled.
    """
    head, regions, count = head_of(source), list[Region](), 0
    for batch in in_order(source, loader, step):
        regions += _regions(head, batch, count)
        count += batch.observed.layout.num_scans
    regions.sort(reverse=True)
    worst = {region.scan: region.score for region in reversed(regions)}
    return LabelIssues(
        torch.tensor([worst.get(scan, 0.0) for scan in range(count)], device="cpu"), regions
    )


def _regions(head: GMMNIGHead, batch: Batch, first: int) -> list[Region]:
    if (labels := batch.labels) is None:
        raise ValueError("Expected labels to check, received none. Pass (inputs, labels) batches.")
    layout, classes = batch.observed.layout, head.num_classes
    logits = head._predict(batch.observed).logits() if batch.logits is None else batch.logits
    # Most points agree with their labels, and only the others need an argmax.
    own = logits.gather(1, labels.clamp_max(classes - 1).view(layout.shape).unsqueeze(1))
    known = labels < classes
    index = ((own < logits.amax(1, True)).flatten() & known).nonzero()[:, 0]
    top, suggested = rows(logits, index).where(head.readout.valid, -torch.inf).max(1)
    lead = (top.float() - own.flatten()[index].float()).clamp_max(_MOST_LEAD)
    index, suggested, lead = (column[lead > 0] for column in (index, suggested, lead))

    scans = layout.scan_ids(index.device)
    keys = (scans[index] * classes + labels[index]) * classes + suggested
    keys, region, points = keys.unique(return_inverse=True, return_counts=True)
    scan, blank = keys // classes**2, lead.new_zeros(len(keys))
    small = (_SMALL_SHARE * layout.total(known.float())).clamp_min(_SMALL)
    score = blank.index_add(0, region, lead) / (points + small[scan])

    at_top = lead == blank.scatter_reduce(0, region, lead, "amax")[region]
    worst = torch.zeros_like(keys).scatter_reduce(0, region, index * at_top, "amax")
    if layout.scans is None:
        worst -= scan * (len(labels) // max(layout.num_scans, 1))
    else:
        worst = positions_within(scans)[worst]
    order = score.argsort(descending=True, stable=True)
    order = order[positions_within(scan[order]) < _REGIONS]
    columns = score, scan + first, keys // classes % classes, keys % classes, points, worst
    return list(map(Region, *(column[order].tolist() for column in columns)))
