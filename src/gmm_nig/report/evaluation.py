"""A report on any model that has a head, from the batches of a loader."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..fitting.reader import Batch, Reader
from ..formulas import TEMPERATURE
from ..head import GMMNIGHead
from ..prediction import Prediction, with_origin
from ..saving.state import TRAINED
from ..support.checks import class_list
from ..support.identity import digests, recognises
from ..support.layout import match_labels, resample
from ..support.points import flat
from .collector import Answer, Collector, Outcome
from .report import Report

OURS = "GMM-NIG"

# Of the latest pass: the model's arguments, the mask as it was given, and the head's prediction.
Seen = Callable[[], tuple[list[Tensor], Tensor | None, Callable[..., Prediction]]]


@torch.no_grad()
def evaluate(
    head: GMMNIGHead,
    reader: Reader,
    seen: Seen,
    class_names: Sequence[str] | None,
    names: Iterable[str] | Callable[[Any], Any] | None,
    false_alarms: float,
) -> Report:
    """See `Handle.evaluate`."""
    classes, ranks = class_list(class_names or head.class_names, head.num_classes), reader.ranks
    collector = Collector([*temperatures(head), OURS], classes, head.ignore_index, ranks)
    rank, broken, added = f" of rank {ranks.rank}" * (ranks.size > 1), 0, False
    found = [torch.empty(0, dtype=torch.int64, device="cpu")]
    titles: Iterator[Any] | None = None if names is None or callable(names) else iter(names)

    def run(raw: Any, change: Any) -> Any:
        nonlocal titles
        if callable(names):
            own = names(raw)
            titles = iter([own] if isinstance(own, str) else own)
        return reader.run(raw, change)

    for batch in replace(reader, run=run):
        (_, own, layout), (inputs, mask, predict) = batch.observed, seen()
        out = predict(batch.observed)
        health = zip(
            *(part.tolist() for part in head._health(out, layout, false_alarms)), strict=True
        )
        if batch.labels is not None:
            found.append(digests(batch.labels, layout).cpu())
        added = own is not None and own.shape[1] < head.num_classes
        broken += int((~batch.real if layout.mask is None else layout.mask & ~batch.real).sum())
        is_image = len(layout.shape) == 3 and layout.has_windows() and layout.scans is None
        scans = _images(head, batch, out, inputs, mask) if is_image else _lists(head, batch, out)
        for scan, (_, drift, coverage, alarm) in zip(scans, health, strict=True):
            name = f"scan {len(collector.rows)}{rank}" if titles is None else next(titles, None)
            if name is None:
                raise ValueError(
                    f"Expected a name for each scan, received none for scan "
                    f"{len(collector.rows)}. Pass one for each, also in a batch of several."
                )
            collector.add(
                scan._replace(name=str(name), drift=drift, coverage=coverage, alarm=alarm)
            )
    report = collector.report()
    report.false_alarms = false_alarms
    if recognises(head.digests, *ranks.joined([torch.cat(found)])):
        report.notes.append(
            "The head was fitted on some of these scans, so its figures and the temperature's "
            "are optimistic. Evaluate on others for a fair comparison."
        )
    if broken := int(ranks.total(torch.tensor([broken], device="cpu"))[0]):
        report.notes.append(f"Left out {broken:,} points whose features or logits are not finite.")
    if added:
        report.notes.append("The baselines take the added classes' logits from our density.")
    return report


def temperatures(head: GMMNIGHead) -> dict[str, float]:
    """The baselines that a head has, by title. A fit without labels leaves no temperature."""
    if head.status.logits != TRAINED:
        return {}
    fitted = float(head.readout.shared[TEMPERATURE])
    return {"Softmax": 1.0} | ({} if fitted == 1 else {"Temperature": fitted})


def baselines(head: GMMNIGHead, logits: Tensor | None) -> Iterator[tuple[str, Answer]]:
    """softmax(logits / T) over the valid classes, for logits (N, C)."""
    if logits is None:
        return
    logits = logits.contiguous().float().masked_fill(~head.readout.valid, -torch.inf)
    labels = logits.max(1).indices
    for title, temperature in temperatures(head).items():
        probs = (logits if temperature == 1 else logits / temperature).softmax(1)
        yield title, Answer(probs, labels, probs.gather(1, labels[:, None])[:, 0])


def _lists(head: GMMNIGHead, batch: Batch, out: Prediction) -> Iterator[Outcome]:
    """Each scan of a batch that is not one of images."""
    out, layout, truth = out.flat(), batch.observed.layout, batch.labels
    logits = None if batch.logits is None else flat(batch.logits)
    truth = truth if truth is None else truth.where(truth < head.num_classes, head.ignore_index)
    ids = layout.scan_ids(head.device)
    for index in ids.argsort(stable=True).split(ids.bincount(minlength=layout.num_scans).tolist()):
        part = slice(None) if layout.num_scans == 1 else index
        own, given, coords = (t if t is None else t[part] for t in (logits, truth, layout.coords))
        answers = _answers(head, Prediction._make(field[part] for field in out), own)
        outcome = Outcome("", answers, batch.real[part], given)
        yield outcome._replace(place=_place(batch, index), coords=coords)


def _images(
    head: GMMNIGHead, batch: Batch, out: Prediction, inputs: list[Tensor], mask: Tensor | None
) -> Iterator[Outcome]:
    """Each image, at the size of its labels, or else at that of the model's input."""
    (features, _, layout), labels = batch.observed, batch.given
    count, height, width = layout.shape
    inputs = [t for t in inputs if t.ndim == 4 and len(t) == count]
    inputs = [t for t in inputs if t.shape[2] >= height and t.shape[3] >= width]
    size = (labels if labels is not None else inputs[0] if inputs else features).shape[-2:]
    real = resample(batch.real.view(layout.shape), (count, *size))
    if mask is not None and size != (height, width):
        real = real & resample(match_labels(mask, features), (count, *size)).bool()
    if labels is not None:
        labels = labels.where(real & (labels < head.num_classes), head.ignore_index)
    grid, origin = torch.arange(size.numel(), device=real.device).view(size), out._origin
    for item in range(count):
        one = with_origin(type(out)._make(field[item, None] for field in out), origin)
        if origin is not None and origin.scores is not None:
            with_origin(one, origin._replace(scores=origin.scores[item, None]))
        logits = image = coords = None
        if batch.logits is not None:
            logits = flat(
                _resized(batch.logits[item, None].float().nan_to_num(), size, "bilinear")
            )
        if inputs and inputs[0].shape[1] in (1, 3):
            image = _resized(inputs[0][item, None].float(), size, "nearest-exact")[0]
        if layout.coords is not None:
            coords = layout.coords.view(*layout.shape, 3)[item, None].movedim(-1, 1)
            coords = flat(_resized(coords, size, "nearest-exact"))
        answers = _answers(head, one.resize((size[0], size[1])).flat(), logits)
        truth = None if labels is None else labels[item].flatten()
        place = _place(batch, grid[0, :1] + item * layout.run())
        outcome = Outcome("", answers, real[item].flatten(), truth)
        yield outcome._replace(place=place, grid=grid, image=image, coords=coords)


def _answers(
    head: GMMNIGHead, ours: Prediction, logits: Tensor | None
) -> Iterator[tuple[str, Answer | Prediction]]:
    yield OURS, ours
    yield from baselines(head, logits)


def _place(batch: Batch, index: Tensor) -> int | None:
    return None if batch.groups is None or not len(index) else int(batch.groups[index[0]])


def _resized(planes: Tensor, size: torch.Size, mode: str) -> Tensor:
    return planes if planes.shape[2:] == size else F.interpolate(planes, size, mode=mode)
