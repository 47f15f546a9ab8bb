"""The one way in which a loader becomes checked features, labels, scans and groups."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from hashlib import sha256
from itertools import islice
from operator import length_hint
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from ..support.checks import check_labels, describe, labelled
from ..support.collectives import Ranks
from ..support.layout import Pass, match_labels, resample
from ..support.points import finite, is_grid
from ..support.trees import map_tensors

Change = Callable[[Tensor], Tensor]
Groups = Callable[[Any], Any] | Literal["scan"]

FEATURE_KEYS = "features", "labels", "groups", "host_logits", "coords", "scans", "mask"
_SUSPECT_BATCHES = 8


class Batch(NamedTuple):
    """One batch. Values of points are flat, (N,).

    Attributes:
        logits: The head's linear term, if it has one.
        real: Whether the point is unmasked and finite.
        labels: Its class, or C where it is ignored or not real. None if the batch has no labels.
        given: The labels as they were given, which on an image may be larger; C where ignored.
        scans: Its scan, by a number that no other batch or rank uses.
        groups: Its place as the user named it, if they did.
        raw: The loader's batch as it was before the model ran, if the reader keeps it.
    """

    observed: Pass
    logits: Tensor | None
    real: Tensor
    labels: Tensor | None
    given: Tensor | None
    scans: Tensor
    groups: Tensor | None
    raw: Any = None


@dataclass
class Reader:
    """Iterate over it for a `Batch` for each batch of the loader.

    Attributes:
        run: `run(batch, change)` gives a pass, its labels or None, and its groups or None. If
            `change` is not None, every tensor among the model's arguments goes through it first.
        linear: Gives a pass's linear term.
        has_model: Whether `run` calls a model, so that a batch can be run again, disturbed.
        keeps_raw: Whether to fill `Batch.raw`.
        title: That of the progress bar, if one is wanted.
    """

    loader: Iterable[Any]
    run: Callable[[Any, Change | None], tuple[Pass, Any, Any]]
    linear: Callable[[Pass], Tensor | None]
    num_classes: int
    ignore_index: int
    ranks: Ranks
    groups: Groups | None = None
    has_model: bool = False
    keeps_raw: bool = False
    max_batches: int | None = None
    title: str | None = None

    def __post_init__(self) -> None:
        if not (self.groups is None or callable(self.groups) or str(self.groups) == "scan"):
            raise ValueError(
                f"Expected groups= as a function of a batch, received {describe(self.groups)}. "
                'Pass one such as lambda batch: batch["sequence"]; or "scan" if no two scans '
                "show the same place."
            )
        self._scans = 0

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
            copy = map_tensors(Tensor.clone, raw) if self.keeps_raw else None
            yield (batch := self.read(raw))._replace(raw=copy)
            if len(restarts) < _SUSPECT_BATCHES:
                restarts.append(self.groups is not None and _counts_from_zero(batch.groups))
                if len(restarts) == _SUSPECT_BATCHES:
                    _refuse_batch_indices(restarts)
        _refuse_batch_indices(restarts)

    def read(self, raw: Any, change: Change | None = None) -> Batch:
        """Run and check one batch."""
        groups = self.groups(raw) if callable(self.groups) else None
        (features, host_logits, layout), given, own = self.run(raw, change)
        features, device, classes = features.detach(), features.device, self.num_classes
        if (groups := own if groups is None else groups) is not None:
            groups = layout.ids(_numbered(groups), device, "groups")
            if layout.scans is None and not is_grid(features):
                layout = layout.with_scans(groups)
        observed, labels = Pass(features, host_logits, layout), None
        with torch.no_grad():
            logits = self.linear(observed)
        scans = (layout.scan_ids(device) + self._scans) * self.ranks.size + self.ranks.rank
        self._scans += layout.num_scans
        real = finite(features) if logits is None else finite(features) & logits.amax(1).isfinite()
        real = real.flatten() if layout.mask is None else real.flatten() & layout.mask
        if given is not None:
            given = match_labels(given, features)
            if layout.mask is not None:
                filled = resample(layout.mask.view(layout.shape), given.shape)
                given = given.where(filled, self.ignore_index)
            check_labels(given, classes, self.ignore_index)
            given = given.where(labelled(given, classes, self.ignore_index), classes)
            labels = resample(given, layout.shape).flatten().where(real, classes)
        return Batch(observed, logits, real, labels, given, scans, groups)


def by_key(batch: Any) -> dict[str, Any]:
    """A bare head's batch: features, (features, labels[, groups]), or a dict of FEATURE_KEYS."""
    batch = (batch,) if isinstance(batch, Tensor) else batch
    if isinstance(batch, tuple | list) and 1 <= len(batch) <= 3:
        return dict(zip(FEATURE_KEYS, batch, strict=False))
    if isinstance(batch, Mapping) and "features" in batch and set(batch) <= set(FEATURE_KEYS):
        return dict(batch)
    received = f"the keys {list(batch)}" if isinstance(batch, Mapping) else describe(batch)
    raise ValueError(
        f"Expected each batch as (features, labels), or as a dict with keys among {FEATURE_KEYS}, "
        f"received {received}. Pass a generator that picks them out."
    )


def _numbered(groups: Any) -> Any:
    """Names as numbers, which are the same on every rank."""
    if isinstance(groups, str):
        return int.from_bytes(sha256(groups.encode()).digest()[:7], "big")
    if isinstance(groups, list | tuple):
        return torch.tensor([_numbered(name) for name in groups], device="cpu")
    return groups


def _counts_from_zero(groups: Any) -> bool | None:
    """Whether they run 0, 1, … as an index within a batch does. None if all are 0."""
    runs = [] if groups is None else groups.unique_consecutive().tolist()
    counts = runs == list(range(len(runs)))
    return None if counts and len(runs) < 2 else counts


def _refuse_batch_indices(restarts: list[bool | None]) -> None:
    if False not in restarts and restarts.count(True) > 1:
        raise ValueError(
            "Expected groups that name the same place in every batch, received 0, 1, … afresh in "
            "each, which would merge different scans. Pass an index within the batch to wrap as "
            "scans=. If these are places, number them from 1."
        )
