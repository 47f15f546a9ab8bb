"""A bare head and a handle as one thing, for the tools that work with either."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import distributed
from ..head import GMMNIGHead
from ..labels import labelled
from ..points import scan_ids
from ..sample import describe
from ..state import NotFittedError
from ..uncertainty import Prediction
from .alignment import match_labels, shrink_labels
from .estimator import Estimator
from .handle import Handle, Step, _step
from .taps import Pass

__all__ = ["Batch", "Groups", "Source", "Step", "Tool", "batches", "count", "estimator_of", "look"]

Source = GMMNIGHead | Handle
Groups = Callable[[Any], Tensor | int]
_FORMAT = 1


class Batch(NamedTuple):
    """A forward pass, with each point's label and group at its resolution."""

    features: Tensor
    host_logits: Tensor | None
    labels: Tensor
    groups: Tensor


def estimator_of(source: Source) -> Estimator:
    """What predicts for a fitted source. A bare head has no temperature for scans."""
    if not isinstance(source, Source):
        raise ValueError(
            f"Expected a GMMNIGHead or a handle, received {describe(source)}. Pass what wrap or "
            "replace_classifier returned, not the model."
        )
    if isinstance(source, Handle):
        source.head.require_fitted()
        return source.estimator
    source.require_fitted()
    return Estimator(source, scan_doubt=False)


def look(source: Source, *args: Any, **kwargs: Any) -> Pass:
    """The pass for the arguments of `predict`; with none, the latest of a handle's model."""
    if isinstance(source, Handle):
        if args or kwargs:
            return source.observe(*args, **kwargs)
        return source._follow(source._tap.last())
    if not (args or kwargs):
        raise ValueError("Expected features beside a bare head, received none. Pass them too.")
    return _given(*args, **kwargs)


def batches(
    source: Source,
    loader: Iterable[Any],
    step: Step | None,
    groups: Groups | None,
    mask: bool = False,
) -> Iterator[Batch]:
    """Run the source over a loader. With `mask` the labels are booleans, which become 0 and 1."""
    head, scans = estimator_of(source).head, 0
    rank, ranks = distributed.placement(head.sync)
    for batch in loader:
        named = None if groups is None else groups(batch)
        if isinstance(source, Handle):
            with source._observing():
                seen, labels = source._once(partial(step or _step, source.model, batch))
        elif isinstance(batch, tuple | list) and len(batch) in (2, 3) and step is None:
            seen, labels = _given(batch[0]), batch[1]
            named = batch[2] if named is None and len(batch) == 3 else named
        else:
            raise ValueError(
                f"Expected batches of (features, labels) and no step for a bare head, received "
                f"{describe(batch)}. For one batch pass [(features, labels)]."
            )
        if mask and getattr(labels, "dtype", None) != torch.bool:
            raise ValueError(
                f"Expected a boolean mask, received {getattr(labels, 'dtype', describe(labels))}. "
                "Pass labels == the new class's id."
            )
        head.check_features(features := seen.features.detach())
        labels = shrink_labels(match_labels(labels, features), features)
        if named is None:
            ids = scan_ids(features)
            named = ((ids + scans) * ranks + rank).view_as(labels)
            scans += int(ids[-1]) + 1 if len(ids) else 0
        elif isinstance(named, int):
            named = torch.full_like(labels, named)
        elif not isinstance(named, Tensor):
            raise ValueError(
                f"Expected groups as an int or a tensor, received {describe(named)}. "
                "Number the places."
            )
        labels, named = head.check_batch(features, labels, named, wait=True)
        yield Batch(features, seen.host_logits, labels, named)  # type: ignore[arg-type]


def count(
    source: Source, data: Iterable[Batch], cell: Callable[[Prediction, Tensor], Tensor]
) -> list[Tensor]:
    """Count all ranks' labelled points by group and by `cell(prediction, labels)`.

    Returns:
        Three columns: the group, from 0, the cell, and the count. A pair may recur.
    """
    estimator = estimator_of(source)
    head, tables = estimator.head, [[torch.empty(0, dtype=torch.int64)] * 3]
    for batch in data:
        keep = labelled(batch.labels, head.num_classes, head.ignore_index)
        if keep.any():
            out = estimator(batch.features, batch.host_logits)
            cells = cell(out, batch.labels.where(keep, 0))[keep].cpu()
            names, group = batch.groups[keep].cpu().unique(return_inverse=True)
            size = int(cells.max()) + 1
            pairs, counts = (group * size + cells).unique(return_counts=True)
            tables.append([names[pairs // size], pairs % size, counts])
    table = [torch.cat(column) for column in zip(*tables, strict=True)]
    if distributed.placement(head.sync)[1] > 1:
        table = [torch.cat(column) for column in zip(*distributed.each_rank(table), strict=True)]
    return [table[0].unique(return_inverse=True)[1], *table[1:]]


class Tool:
    """Something fitted for a source as it is now, which refuses to serve once that changes."""

    def __init__(self, source: Source) -> None:
        self.source, self._state = source, dict[str, Any]()
        if not isinstance(source, Source):
            estimator_of(source)

    def state_dict(self) -> dict[str, Any]:
        """Everything fitted, for `torch.save`. It loads with `weights_only=True`."""
        return dict(self._current())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take over a saved fit, with its settings. The source needs its own saved state too."""
        expected = type(self).__name__, _FORMAT
        if (received := (state.get("tool"), state.get("format"))) != expected:
            raise ValueError(
                f"Expected the state and format {expected}, received {received}. Pass what the "
                "same tool's state_dict() returned, in the gmm-nig version that saved it."
            )
        self._state = dict(state)

    def _keep(self, **state: Any) -> None:
        self._state = state | {"tool": type(self).__name__, "format": _FORMAT}
        self._state["source"] = _fingerprint(self.source)

    def _current(self) -> dict[str, Any]:
        name = type(self).__name__
        if not self._state:
            raise NotFittedError(f"Expected a fitted {name}. Call its fit or load_state_dict.")
        if self._state["source"] != _fingerprint(self.source):
            raise RuntimeError(
                f"Expected the model and head that this {name} was fitted for, but their state "
                "differs, so it no longer holds. Fit it again, or load their state of that time."
            )
        return self._state


def _given(features: Tensor, host_logits: Tensor | None = None) -> Pass:
    return Pass(features, host_logits)


def _fingerprint(source: Source) -> str:
    """A hash of every vector in the state, and of a few hundred values of each larger tensor."""
    estimator = estimator_of(source)
    modules = [estimator, source.model] if isinstance(source, Handle) else [source]
    samples = [
        tensor.flatten()[:: 1 if tensor.ndim < 2 else tensor.numel() // 256 | 1]
        for module in modules
        for tensor in module.state_dict().values()
        if isinstance(tensor, Tensor) and tensor.is_floating_point()
    ]
    values = torch.cat([sample.float().to(estimator.head.bias.device) for sample in samples])
    options = f"{estimator.keep_labels, estimator.scan_doubt, estimator.head.config.doubt}"
    return hashlib.sha256(values.cpu().numpy().tobytes() + options.encode()).hexdigest()
