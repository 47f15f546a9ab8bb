"""A report on any model that has a head, from the batches of a loader."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..fitting.reader import Batch, Reader
from ..fitting.witnesses import Witnesses, sketch_at
from ..head import GMMNIGHead
from ..prediction import Prediction
from ..support.checks import check_labels
from ..support.layout import match_labels, resample
from ..support.points import flat, is_grid
from ..support.trees import tensors
from .collector import Answer, Collector, Outcome
from .report import Report

if TYPE_CHECKING:
    from ..attach import Handle

__all__ = ["OURS", "baselines", "evaluate", "temperatures"]

OURS = "GMM-NIG"


@torch.no_grad()
def evaluate(uq: "Handle", reader: Reader, class_names: Sequence[str] | None = None) -> Report:
    """See `Handle.evaluate`."""
    uq.check()
    head, ranks, given = uq.head, reader.ranks, [None]
    names = [f"class {c}" for c in range(head.num_classes)] if class_names is None else class_names
    if isinstance(names, Mapping):  # such as a Hugging Face config's id2label
        names = [names[c] for c in range(head.num_classes) if c in names]
    if isinstance(names, str) or len(names) != head.num_classes:
        raise ValueError(
            f"Expected a list of {head.num_classes} class_names, received {len(names)}. Name "
            "every channel of the logits, also an ignored one."
        )

    def run(*arguments: Any) -> Any:
        """The reader brings labels down to the classifier's grid, and a score needs them whole."""
        result = reader.run(*arguments)
        given[0] = result[1]
        return result

    titles = [*temperatures(head), OURS]
    collector = Collector(titles, names, head.ignore_index, ranks)
    rank, broken, added = f" of rank {ranks.rank}" * (ranks.size > 1), 0, False
    witnesses = Witnesses(head.witnesses)
    for batch in replace(reader, run=run):
        sketches = sketch_at(batch.features, batch.real.nonzero()[:, 0])
        witnesses.add(sketches.cpu(), batch.layout.num_scans)
        mask, own = batch.layout.mask, batch.observed.logits
        added = own is not None and own.shape[1] < head.num_classes
        broken += int((~batch.real if mask is None else mask & ~batch.real).sum())
        scans = _images(uq, batch, given[0]) if _is_image(batch) else _lists(head, batch)
        for scan in scans:
            collector.add(scan._replace(name=f"scan {len(collector.rows)}{rank}"))
    report = collector.report()
    if witnesses.recognised(ranks):
        report.notes.append(
            "The head was fitted on some of these scans, so its figures and the temperature's "
            "are optimistic. Evaluate on others for a fair comparison."
        )
    if broken := int(ranks.total(torch.tensor([broken]))[0]):
        report.notes.append(f"Left out {broken:,} points whose features or logits are not finite.")
    if added:
        report.notes.append("The baselines take the added classes' logits from our density.")
    return report


def temperatures(head: GMMNIGHead) -> dict[str, float]:
    """The baselines that a head has, by title. A fit without labels leaves no temperature."""
    if not (head.hosted or head.status.trained):
        return {}
    fitted = float(head.readout.evidence.temperature)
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


def _is_image(batch: Batch) -> bool:
    return batch.features.ndim == 4 and is_grid(batch.features) and batch.layout.scans is None


def _answers(head: GMMNIGHead, logits: Tensor | None, ours: Any) -> Iterator[tuple[str, Any]]:
    yield OURS, ours
    yield from baselines(head, logits)


def _lists(head: GMMNIGHead, batch: Batch) -> Iterator[Outcome]:
    """Each scan of a batch that is not one of images."""
    out, layout = head.predict(*batch.observed).flat(), batch.layout
    logits = None if batch.logits is None else flat(batch.logits)
    truth = batch.labels
    truth = truth if truth is None else truth.where(truth < head.num_classes, head.ignore_index)
    ids = layout.scan_ids(head.device)
    for index in ids.argsort(stable=True).split(ids.bincount(minlength=layout.num_scans).tolist()):
        part = slice(None) if layout.num_scans == 1 else index
        ours = Answer(out.probs[part], out.labels[part], out.confidence[part])
        yield Outcome(
            "",
            _answers(head, None if logits is None else logits[part], ours),
            batch.real[part],
            None if truth is None else truth[part],
            float(out.drift[index[:1]].mean()),
            coords=None if layout.coords is None else layout.coords[part],
        )


def _images(uq: "Handle", batch: Batch, labels: Tensor | None) -> Iterator[Outcome]:
    """Each image, at the size of its labels, or else at that of the model's input."""
    head, layout, record = uq.head, batch.layout, uq.tap.thread.record
    call, count = record.call if record else None, layout.num_scans
    inputs = [t for t in tensors(call) if t.ndim == 4 and len(t) == count]
    inputs = [
        t for t in inputs if min(t.shape[2] - layout.shape[1], t.shape[3] - layout.shape[2]) >= 0
    ]
    labels = labels if labels is None else match_labels(labels, batch.features)
    size = (labels if labels is not None else inputs[0] if inputs else batch.features).shape[-2:]
    shape = (count, *size)

    real = resample(batch.real.view(layout.shape), shape)
    if layout.mask is not None and shape != layout.shape:
        mask = match_labels(uq.tap.keys.find("mask", call), batch.features)
        real = real & resample(mask, shape).bool()
    if labels is not None:
        labels = check_labels(
            labels.where(real, head.ignore_index), head.num_classes, head.ignore_index
        )
    out = head.predict(*batch.observed)
    grid = torch.arange(size.numel(), device=real.device).view(size)
    for item in range(count):
        one = Prediction._make(field[item, None] for field in out)
        ours = Prediction(*one[:5]).resize((size[0], size[1])).flat()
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
        truth = None if labels is None else labels[item].flatten()
        answers, drift = _answers(head, logits, ours), float(one.drift[0, 0, 0])
        yield Outcome("", answers, real[item].flatten(), truth, drift, grid, image, coords)


def _resized(planes: Tensor, size: torch.Size, mode: str) -> Tensor:
    return planes if planes.shape[2:] == size else F.interpolate(planes, size, mode=mode)
