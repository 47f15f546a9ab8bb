"""Scans run again with their input disturbed, since clean scans cannot teach how far to fade."""

from collections.abc import Callable, Iterator
from itertools import cycle
from typing import Any

import torch
from torch import Tensor

from ..bayes.mixture import ClassMixture
from ..formulas import LOG_FLOOR, SMOOTHING, context_of
from ..support.points import rows as rows_at
from ..support.precision import on_cpu
from ..support.trees import map_tensors
from .reader import Change, Reader
from .sample import KEPT_SCANS, Kept, Rows, Sample, pick

Disturb = Callable[[Any], Any]

_STRONGEST = 1.5
_GAIN, _OFFSET, _NOISE, _DROPPED = 0.5, 0.6, 0.25, 0.4  # each at a strength of 1


def rehearse(
    sample: Sample, reader: Reader, mixture: ClassMixture, cells: Tensor, disturb: Disturb | None
) -> tuple[Rows, Tensor]:
    """Disturb the model's input, or the features where there is no model or it takes no floats.

    Returns:
        Disturbed points, with each pass of a scan as a scan of its own; and the model's
        log-probabilities of the same points undisturbed, (N, C) or (N, 0).
    """
    parts = list(_passes(sample, reader, cells, disturb)) if reader.has_model else []
    with on_cpu():
        empty = [column[:0] for column in (*sample.scans, sample.scans.model)]
        table = reader.ranks.joined(
            [torch.cat(column) for column in zip(empty, *parts, strict=True)]
        )
        if not len(table[0]):
            table = _with_disturbed_features(sample.scans, mixture)
    return Rows(*table[:-1]), table[-1]


def disturbance(seeds: Tensor, scans: Tensor) -> Change:
    """A function that disturbs any image or table of numbers, each scan in its own way.

    With a strength s from 0 to 1.5 and a channel's deviation σ, a scan gets some of: a gain
    exp(0.5·s·ε) and an offset 0.6·s·σ·ε for each channel; noise of up to 0.25·s·σ; and 0.4·s of
    its points set to zero. Half of the scans get only the gain and the offset, twice as strong and
    on one channel, as a faulty sensor would. A point that is all zeros is empty, and stays so.

    Args:
        seeds: One for each scan, (G,).
        scans: Each point's scan, (N,), for a tensor that lists those points.
    """

    @on_cpu()
    def change(tensor: Tensor) -> Tensor:
        pixels = tensor.dtype == torch.uint8 and tensor.ndim > 2
        measured = tensor.ndim > 1 and (tensor.is_floating_point() or pixels)
        if not measured or tensor.is_sparse or ((tensor == 0) | (tensor == 1)).all():
            return tensor
        last = tensor.shape[-1] < tensor.shape[1] and (tensor.ndim == 3 or tensor.shape[1] > 16)
        axis = -1 if last else 1
        x = tensor.movedim(axis, -1).to("cpu", torch.float32, copy=True)
        owner = torch.zeros(len(x), dtype=torch.int64)
        if len(x) in (len(scans), len(seeds)):
            owner = scans.cpu() if len(x) == len(scans) else torch.arange(len(x))
        for scan in owner.unique():
            part = x[owner == scan]
            x[owner == scan] = _disturbed(part.flatten(0, -2), int(seeds[scan])).view_as(part)
        x = x.round().clamp(0, 255) if pixels else x
        return torch.empty_like(tensor).copy_(x.movedim(-1, axis))

    return change


def _disturbed(x: Tensor, seed: int) -> Tensor:
    generator = torch.Generator().manual_seed(seed)

    def draw(sampler: Any, *shape: int) -> Tensor:
        return sampler(shape, generator=generator, dtype=torch.float32)

    strength, chances = _STRONGEST * draw(torch.rand), draw(torch.rand, 4)
    gain, offset, noise, dropped = strength * (chances <= chances.min().clamp_min(0.5))
    filled = (x != 0).any(1, keepdim=True)
    deviation = x[filled[:, 0]].nan_to_num(0, 0, 0).std(0, correction=0) if filled.any() else 0
    if draw(torch.rand) < 0.5:
        channel = torch.arange(x.shape[1]) == int(draw(torch.rand) * x.shape[1])
        gain = offset = 2 * strength * channel
        noise = dropped = 0 * strength
    x = x * (_GAIN * gain * draw(torch.randn, x.shape[1])).exp()
    x = x + _OFFSET * offset * deviation * draw(torch.randn, x.shape[1])
    x = x + _NOISE * noise * draw(torch.rand) * deviation * draw(torch.randn, *x.shape)
    return x * (filled & (draw(torch.rand, len(x), 1) >= _DROPPED * dropped))


def _passes(
    sample: Sample, reader: Reader, cells: Tensor, disturb: Disturb | None
) -> Iterator[list[Tensor]]:
    """Every other pass takes the user's own disturbance, if there is one."""
    scans = 0
    for turn, kept in enumerate(cycle(sample.kept)):
        if scans * reader.ranks.size >= KEPT_SCANS and turn > (disturb is not None):
            return
        raw = map_tensors(Tensor.clone, kept.raw)
        if disturb is not None and turn % 2:
            batch = reader.read(disturb(raw))
        elif (batch := _replayed(kept, raw, reader, turn // len(sample.kept))) is None:
            scans += len(kept.seeds)
            continue
        scans += len(kept.seeds)
        index, clean = kept.positions, kept.rows.model
        if len(batch.real) != len(kept.scans):
            if batch.labels is None:
                raise ValueError(
                    f"Expected disturb to keep the {len(kept.scans)} points of a batch with no "
                    f"labels, received {len(batch.real)}. Set points to zero; do not drop them."
                )
            index = torch.arange(
                0, len(batch.real), 1 + len(batch.real) // len(index), device="cpu"
            )
            clean = clean.new_zeros(len(index), clean.shape[1])
        real = batch.real.cpu()[index]
        with on_cpu():
            rows = pick(batch, reader, index[real], cells.to(batch.real.device))
        # A pass belongs to the place of the scan that it repeats.
        if len(batch.real) == len(kept.scans):
            rows = rows._replace(groups=kept.rows.groups[real])
        elif batch.groups is None:
            rows = rows._replace(groups=kept.rows.groups[:1].expand_as(rows.groups))
        yield [*rows, clean[real]]


def _replayed(kept: Kept, raw: Any, reader: Reader, repeat: int) -> Any:
    """The batch under our disturbance; None if the model cannot take it or does not notice."""
    try:
        batch = reader.read(raw, disturbance(kept.seeds + repeat, kept.scans))
    except (AssertionError, IndexError, RuntimeError, ValueError):
        return None  # such as coordinates outside the model's grid; the clean batch did run
    if len(batch.real) != len(kept.scans):
        return None
    features = rows_at(batch.observed.features, kept.positions.to(batch.real.device)).float().cpu()
    return None if torch.equal(features, kept.rows.features) else batch


def _with_disturbed_features(rows: Rows, mixture: ClassMixture) -> list[Tensor]:
    """Disturbed where they are whitened. The logits follow by their least-squares map."""
    names, scans = rows.scans.unique(return_inverse=True)
    per_scan = max(len(scans) // len(names), 1)
    source = torch.arange(KEPT_SCANS) % len(names)
    index = torch.cat([(scans == scan).nonzero()[: 2 * per_scan, 0] for scan in source])
    passes = torch.repeat_interleave(scans.bincount()[source].clamp_max(2 * per_scan))
    clean = rows.select(index)
    z = mixture.whiten(clean.features)
    change = disturbance(torch.arange(KEPT_SCANS), passes)(z) - z
    features = clean.features + change @ mixture.density().matrix.double().pinverse().float().T
    moved = clean._replace(features=features, scans=passes)
    if clean.model.shape[1]:
        h, x = clean.model.float(), clean.features - clean.features.mean(0)
        ruled_out = h <= LOG_FLOOR
        centred = h.masked_fill(ruled_out, 0)
        centred = centred - centred.sum(1, keepdim=True) / (~ruled_out).sum(1, keepdim=True)
        gram = (x.T @ x).double()
        ridge = (1e-6 * gram.trace() / len(gram) + 1e-30) * torch.eye(len(gram))
        step = (features - clean.features) @ torch.linalg.solve(
            gram + ridge, (x.T @ centred).double()
        ).float()
        model = (h + step).log_softmax(1).masked_fill(ruled_out, LOG_FLOOR).clamp_min(LOG_FLOOR)
        near = (clean.context.float().exp() - SMOOTHING).relu() - h.exp().unsqueeze(1)
        context = context_of((near + model.exp().unsqueeze(1)).clamp(0, 1))
        moved = moved._replace(model=model.half(), context=context.half())
    return [*moved, clean.model]
