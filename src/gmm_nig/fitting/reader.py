"""The one way in which a loader becomes checked features, labels, scans and groups."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from operator import length_hint
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..support.checks import check_labels, describe, labelled
from ..support.collectives import Ranks
from ..support.layout import Layout, match_labels, resample
from ..support.points import finite, is_grid
from ..support.trees import map_tensors

__all__ = ["Batch", "Change", "Groups", "Pass", "Reader", "feature_reader"]

Change = Callable[[Tensor], Tensor]
Groups = Callable[[Any], Tensor | int]
_SUSPECT_BATCHES = 8


class Pass(NamedTuple):
    """What a forward pass gives the head: (N, F) or (B, F, *), and (N, C) or (B, C, *)."""

    features: Tensor
    logits: Tensor | None
    layout: Layout


class Batch(NamedTuple):
    """One batch. `head.predict(*batch.observed)` is its prediction. Values of points are flat.

    Attributes:
        logits: The head's linear term, if it has one.
        real: Whether it is unmasked and finite.
        labels: Its class, or C where it is ignored or not real. None if the batch has no labels.
        scans: Its scan, by a number that no other batch or rank uses.
        groups: Its group as the user named it, or else its scan.
        copy: The loader's batch as it was before the model ran, if the reader keeps copies.
    """

    observed: Pass
    logits: Tensor | None
    real: Tensor
    labels: Tensor | None
    scans: Tensor
    groups: Tensor
    copy: Any = None

    @property
    def features(self) -> Tensor:
        return self.observed.features

    @property
    def layout(self) -> Layout:
        return self.observed.layout


@dataclass
class Reader:
    """Iterate over it for a `Batch` for each batch of the loader.

    Attributes:
        run: `run(batch, change)` gives a pass, its labels or None, and its groups or None. If
            `change` is not None, every tensor among the model's arguments goes through it first.
        linear: The head's `logits`.
        has_model: Whether `run` calls a model, so that a batch can be run again, disturbed.
        keeps_copies: Whether to fill `Batch.copy`.
        title: That of the progress bar, if one is wanted.
    """

    loader: Iterable[Any]
    run: Callable[[Any, Change | None], tuple[Pass, Any, Any]]
    linear: Callable[[Tensor, Tensor | None], Tensor | None]
    num_classes: int
    ignore_index: int
    ranks: Ranks
    groups: Groups | None = None
    has_model: bool = False
    keeps_copies: bool = False
    max_batches: int | None = None
    title: str | None = None
    _scans: int = 0
    _autocast: bool = field(default_factory=lambda: torch.is_autocast_enabled("cpu"))

    def __iter__(self) -> Iterator[Batch]:
        from tqdm.auto import tqdm

        if isinstance(self.loader, Tensor):
            raise ValueError(
                f"Expected a loader of batches, received {describe(self.loader)}. For one batch "
                "pass [(features, labels)]."
            )
        total = min(filter(None, [length_hint(self.loader), self.max_batches]), default=None)
        silent = self.title is None or self.ranks.rank > 0
        restarts: list[bool | None] = []
        for raw in tqdm(islice(self.loader, self.max_batches), self.title, total, disable=silent):
            copy = map_tensors(Tensor.clone, raw) if self.keeps_copies else None
            yield (batch := self.read(raw))._replace(copy=copy)
            if len(restarts) < _SUSPECT_BATCHES:
                restarts.append(self.groups is not None and _counts_from_zero(batch.groups))
                if len(restarts) == _SUSPECT_BATCHES:
                    _refuse_batch_indices(restarts)
        _refuse_batch_indices(restarts)

    def read(self, raw: Any, change: Change | None = None) -> Batch:
        """Run and check one batch."""
        named = None if self.groups is None else self.groups(raw)
        (features, host_logits, layout), labels, own = self._run(raw, change)
        with torch.no_grad():
            features, logits = features.detach(), self.linear(features, host_logits)
        named, device = own if named is None else named, features.device
        if named is not None:
            named = layout.ids(named, device, "groups")
            if layout.scans is None and not is_grid(features):
                layout = layout.with_scans(named)
        scans = (layout.scan_ids(device) + self._scans) * self.ranks.size + self.ranks.rank
        self._scans += layout.num_scans
        real = finite(features) if logits is None else finite(features) & logits.amax(1).isfinite()
        real = real.flatten() if layout.mask is None else real.flatten() & layout.mask
        if labels is not None:
            labels = resample(match_labels(labels, features), layout.shape).flatten()
            labels = (
                labels if layout.mask is None else labels.where(layout.mask, self.ignore_index)
            )
            check_labels(labels, self.num_classes, self.ignore_index)
            usable = real & labelled(labels, self.num_classes, self.ignore_index)
            labels = labels.where(usable, self.num_classes)
        groups = scans if named is None else named
        return Batch(Pass(features, host_logits, layout), logits, real, labels, scans, groups)

    def _run(self, raw: Any, change: Change | None) -> tuple[Pass, Any, Any]:
        """A fit switches the CPU's autocast off, but the model runs as its user set it up."""
        with torch.autocast("cpu", torch.get_autocast_dtype("cpu"), self._autocast):
            return self.run(raw, change)


def feature_reader(
    loader: Any, labels: Any, groups: Any, forward: Callable[[Tensor], Pass], *rest: Any
) -> Reader:
    """For tensors, or for batches of (features, labels[, groups]). `rest` is for the `Reader`."""
    if labels is not None or isinstance(loader, Tensor):
        loader = [(loader, labels, groups)]
    elif groups is not None:
        raise ValueError("Expected groups in each batch of a loader, received one tensor of them.")

    def run(batch: Any, _: Change | None) -> tuple[Pass, Any, Any]:
        batch = (batch,) if isinstance(batch, Tensor) else batch
        if not (isinstance(batch, tuple | list) and 1 <= len(batch) <= 3):
            raise ValueError(
                f"Expected each batch as (features, labels), received {describe(batch)}. "
                "Pass a generator that picks them out."
            )
        labels, groups = (*batch[1:], None, None)[:2]
        return forward(batch[0]), labels, groups

    return Reader(loader, run, *rest)


def _counts_from_zero(groups: Tensor) -> bool | None:
    """Whether they run 0, 1, … as an index within a batch does. None if all are 0."""
    runs = groups.unique_consecutive()
    counts = torch.equal(runs, torch.arange(len(runs), device=runs.device))
    return None if counts and len(runs) < 2 else counts


def _refuse_batch_indices(restarts: list[bool | None]) -> None:
    if False not in restarts and restarts.count(True) > 1:
        raise ValueError(
            "Expected groups that name the same place in every batch, received 0, 1, … afresh in "
            "each, which would merge different scans. Pass an index within the batch to wrap as "
            "scans=. If these are places, number them from 1."
        )
