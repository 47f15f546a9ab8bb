"""Which scans are near copies of one another, in time that is about linear in their number."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from ..fitting.places import Signatures

__all__ = ["least_hashes", "near_copies"]

_HASHES = 16
_BLOCK, _TREES = 512, 3
_FALSE_PAIRS = 0.01  # the false discovery rate


def least_hashes(values: Tensor, scans: Tensor, count: int) -> Tensor:
    """Each scan's least hashes of points, (N, *), that it has just once: (G, 16), padded with −1.

    Subsets of one scan share some of them (MinHash). A repeated point, such as sky, says nothing.
    """
    bits, keys = values.float().contiguous().view(torch.int32).long(), torch.zeros_like(scans)
    for column in bits.unbind(1):
        keys = (keys + column) * 0x2545F4914F6CDD1D
        keys = keys ^ keys >> 31
    keys, repeats = (scans << 44 | keys & 2**44 - 1).unique(return_counts=True)
    keys = keys[repeats == 1]
    scans = keys >> 44
    place = torch.arange(len(keys), device=keys.device) - torch.searchsorted(scans, scans)
    table, first = keys.new_full((count, _HASHES), -1), place < _HASHES
    return table.index_put_((scans[first], place[first]), keys[first] & 2**44 - 1)


def near_copies(signatures: Signatures, hashes: Tensor) -> Tensor:
    """For each of G scans, the first scan of its set of near copies, (G,).

    Two scans are joined if they share points, or if their class means are closer than those of
    independent scans come by chance. With r their squared distance over that of a usual pair,
    ∛r is about normal (Wilson and Hilferty), with a spread that the far pairs show. The pairs
    in its lower tail are chosen by Benjamini and Hochberg's rule.
    """
    count = len(hashes)
    first = torch.arange(count)
    keys, order = hashes.flatten().sort()
    shared = (keys[1:] == keys[:-1]) & (keys[1:] >= 0)
    first = _join(first, order[1:][shared] // _HASHES, order[:-1][shared] // _HASHES)

    generator = torch.Generator().manual_seed(0)
    some = torch.randperm(count, generator=generator)[:_BLOCK]
    _, raw, noise, least = _pairs(signatures, some)
    if not len(raw):
        return first
    usual = (raw - noise).median().relu()
    roots = (raw / (noise + usual)) ** (1 / 3)
    middle, *high = roots.quantile(roots.new_tensor([0.5, 0.75, 0.9]))
    spread = max((high[0] - middle) / 0.674, (high[1] - middle) / 1.282 * (count < 20))

    def chance(raw: Tensor, noise: Tensor, least: Tensor) -> Tensor:
        roots = (raw / (noise + usual)) ** (1 / 3)
        return torch.special.ndtr(((roots - 1 + least**2) / least.clamp_min(spread)).double())

    ranked = chance(raw, noise, least).sort().values
    bars = _FALSE_PAIRS * torch.arange(1, len(ranked) + 1) / len(ranked)
    bar = max([_FALSE_PAIRS / math.comb(count, 2), *bars[ranked <= bars][-1:].tolist()])
    for _ in range(_TREES if count > _BLOCK else 1):
        for block in _blocks(signatures, torch.arange(count), generator):
            pairs, *measures = _pairs(signatures, block)
            first = _join(first, *pairs[chance(*measures) <= bar].T)
    return first


def _pairs(signatures: Signatures, index: Tensor) -> tuple[Tensor, ...]:
    """Pairs that share a class, (P, 2); their distance, its noise, and the least spread of ∛r."""
    some = signatures._replace(means=signatures.means[index], counts=signatures.counts[index])
    present = (some.counts > 0).float()
    freedom = (present @ present.T).triu(1) * some.means.shape[2]
    pairs = freedom.nonzero()
    raw, noise, freedom = (t[pairs[:, 0], pairs[:, 1]] for t in (*some.distances(some), freedom))
    return index[pairs], raw.relu(), noise, (2 / (9 * freedom)).sqrt()


def _blocks(signatures: Signatures, index: Tensor, generator: torch.Generator) -> Iterator[Tensor]:
    """The leaves of a random projection tree, which seldom parts close scans."""
    if len(index) <= _BLOCK:
        yield index
        return
    ends = signatures.means[index[torch.randperm(len(index), generator=generator)[:2]]]
    along = signatures.means[index].flatten(1) @ (ends[0] - ends[1]).flatten()
    for half in index[along.argsort(stable=True)].chunk(2):
        yield from _blocks(signatures, half, generator)


def _join(first: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """Connected components, after adding these edges."""
    while not torch.equal(a := first[left], b := first[right]):
        first = first.scatter_reduce(0, a.maximum(b), a.minimum(b), "amin")
        while not torch.equal(first[first], first):
            first = first[first]
    return first
