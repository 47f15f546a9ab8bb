"""A bare head and a handle as one thing, for the tools that take either."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
from torch.utils import data

from ..attach.handle import Handle, Step
from ..fitting.reader import Groups, Pass, Reader
from ..head import GMMNIGHead
from ..support.checks import check_features, describe
from ..support.layout import Layout
from ..support.trees import map_tensors

__all__ = ["Groups", "Source", "Step", "head_of", "in_order", "observe", "reader_of"]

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
    if isinstance(source, Handle):
        observed = source.observe(*args, **kwargs)
    elif args or kwargs:
        head.check()
        observed = Pass(*_arguments(head, *args, **kwargs))
    else:
        raise ValueError("Expected features beside a bare head, received none. Pass them too.")
    return _beside(head, observed), observed.features.device


def reader_of(
    source: Source, loader: Iterable[Any], step: Step | None, groups: Groups | None
) -> Reader:
    """The batches of a loader, as the source's `fit` reads them."""
    head = head_of(source)
    source.check()
    if isinstance(source, Handle):
        return source.reader(loader, step, groups)
    if step is not None:
        raise ValueError("Expected no step beside a bare head, which has no model. Leave it out.")
    reader = head.reader(loader)

    def run(batch: Any, _: Any) -> tuple[Pass, Any, Any]:
        observed, labels, named = reader.run(batch, None)
        return _beside(head, observed), labels, named

    return replace(reader, run=run, groups=groups)


def in_order(source: Source, loader: Iterable[Any], step: Step | None) -> Reader:
    """`reader_of`, for results that name scans by their positions."""
    sampler = getattr(getattr(loader, "batch_sampler", None) or loader, "sampler", None)
    if isinstance(sampler, _SHUFFLING) or getattr(sampler, "shuffle", None) is True:
        raise ValueError(
            "Expected a loader in a fixed order, since scans are named by their positions, "
            "received one that shuffles. Pass shuffle=False."
        )
    return reader_of(source, loader, step, None)


def _arguments(
    head: GMMNIGHead, features: Any, host_logits: Any = None, layout: Any = None
) -> Any:
    features = check_features(features, head.in_features)
    return features, host_logits, layout or Layout.of(features)


def _beside(head: GMMNIGHead, observed: Pass) -> Pass:
    return map_tensors(lambda tensor: tensor.to(head.device), observed)
