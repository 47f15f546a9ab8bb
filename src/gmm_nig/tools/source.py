"""A bare head and a handle as one thing, for the tools that take either."""

from collections.abc import Iterable
from typing import Any

import torch
from torch.utils import data

from .. import kernels
from ..attach.handle import Handle, Step
from ..fitting.reader import Groups, Reader
from ..head import GMMNIGHead
from ..kernels.plain import readout as steps
from ..support.checks import describe
from ..support.layout import Pass
from ..support.precision import full_precision
from ..support.trees import map_tensors

Source = GMMNIGHead | Handle
_SHUFFLING = data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler


def head_of(source: Source) -> GMMNIGHead:
    if not isinstance(source, Source):
        raise ValueError(
            f"Expected a GMMNIGHead or a handle, received {describe(source)}. Pass what wrap or "
            "replace_classifier returned, not the model."
        )
    return source.head if isinstance(source, Handle) else source


def observe(source: Source, *args: Any, **kwargs: Any) -> tuple[Pass, torch.device]:
    """The pass for the arguments of `predict`, on the head's device; and the features' device.

    With no arguments, it is the latest pass of a handle's model.
    """
    head = head_of(source)
    if source is head and not (args or kwargs):
        raise ValueError("Expected features beside a bare head, received none. Pass them too.")
    head.check()
    observed = source._observe(*args, **kwargs)
    return map_tensors(lambda tensor: tensor.to(head.device), observed), observed.features.device


def shape_of(source: Source, observed: Pass) -> tuple[int, ...]:
    """That of the labels in the source's prediction for a pass."""
    return (
        source.tap.output_layout(observed)[0]
        if isinstance(source, Handle)
        else observed.layout.shape
    )


def terms_of(head: GMMNIGHead, observed: Pass) -> tuple[kernels.Weights, steps.Terms, steps.Sums]:
    """The readout's first steps, for a tool that needs more than a prediction."""
    weights, (features, _, layout) = head.readout.weights(head.mixture), observed
    with full_precision(features):
        own = Pass(features, head._logits(observed), layout)
        terms = kernels.terms_of(own, head.mixture.density(), weights, head.status.shortlist)
        return weights, terms, steps.scan_sums(terms, weights, layout)


def reader_of(
    source: Source, loader: Iterable[Any], step: Step | None, groups: Groups | None
) -> Reader:
    """The batches of a loader, as the source's `fit` reads them."""
    head_of(source)
    source.check()
    return source._reader(loader, step, groups)


def in_order(source: Source, loader: Iterable[Any], step: Step | None) -> Reader:
    """`reader_of`, for results that name scans by their positions."""
    sampler = getattr(getattr(loader, "batch_sampler", None) or loader, "sampler", None)
    if isinstance(sampler, _SHUFFLING) or getattr(sampler, "shuffle", None) is True:
        raise ValueError(
            "Expected a loader in a fixed order, since scans are named by their positions, "
            "received one that shuffles. Pass shuffle=False."
        )
    return reader_of(source, loader, step, None)
