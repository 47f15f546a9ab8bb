"""Where each point is: its scan, its position, and whether it is there at all."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .checks import OVERLAP, as_ids, describe, plain
from .points import group_sums, is_grid, renumber, run_sums
from .precision import at_least_float32


class Layout(NamedTuple):
    """The N points of a batch, in the order of `points.flat`.

    It has methods and no properties, which torch 2.4 cannot trace on a named tuple.

    Attributes:
        shape: That of one value a point: (N,) or (B, *).
        num_scans: G.
        scans: Each point's scan, from 0 to G − 1, (N,). None if the scans are G equal runs.
        coords: Positions, (N, 3), in float32 or float64.
        mask: True for real points, (N,).
    """

    shape: tuple[int, ...]
    num_scans: int
    scans: Tensor | None = None
    coords: Tensor | None = None
    mask: Tensor | None = None

    @classmethod
    def of(
        cls, features: Tensor, scans: Any = None, coords: Any = None, mask: Any = None
    ) -> "Layout":
        """Check what a user says about features, (N, D) or (B, D, *), and bring it to their grid.

        With no `scans`, each item of a batch of grids is a scan, and so is a whole list of points.
        """
        shape = (features.shape[0], *features.shape[2:])
        layout = cls(shape, features.shape[0] if is_grid(features) else 1)
        if scans is not None:
            layout = layout.with_scans(layout.ids(scans, features.device, "scans"))
        if coords is not None:
            coords = _coords(coords, features)
        if mask is not None:
            if not isinstance(mask, Tensor) or mask.dtype != torch.bool:
                raise ValueError(
                    f"Expected mask as a boolean tensor, received "
                    f"{getattr(mask, 'dtype', describe(mask))}. Pass True for the real points."
                )
            mask = resample(match_labels(mask, features, "mask"), shape).flatten() > 0
        # Torch 2.4 cannot compile `_replace`.
        return cls(shape, layout.num_scans, layout.scans, coords, mask)

    def with_scans(self, ids: Tensor) -> "Layout":
        """With each point's scan, (N,), by any numbers."""
        scans, count = renumber(ids)
        return Layout(self.shape, count, scans, self.coords, self.mask)

    def has_windows(self) -> bool:
        """Whether the points lie in an image or a volume. (B, N, 1) is a batch of lists."""
        return len(self.shape) in (3, 4) and sum([side > 1 for side in self.shape[1:]]) > 1

    def has_neighbourhoods(self) -> bool:
        return self.coords is not None or self.has_windows()

    def run(self) -> int:
        """The points of one scan, if the scans are equal runs."""
        rest = math.prod(self.shape[1:])
        return self.shape[0] if rest == 1 else rest

    def ids(self, ids: Tensor | int, device: torch.device, name: str) -> Tensor:
        """One id for each point, (N,), from one for the batch, for each scan or for each point."""
        ids = as_ids(torch.tensor(ids, device=device) if isinstance(ids, int) else ids, name).to(
            device
        )
        if _squeezed(ids.shape) == _squeezed(self.shape):
            return ids.flatten()
        if ids.shape in ((), self.shape[:1]):
            return ids.view(-1, *[1] * (len(self.shape) - 1)).expand(self.shape).flatten()
        if ids.shape == (self.num_scans,):
            return self.spread(ids)
        raise ValueError(
            f"Expected {name} of shape {tuple(self.shape)}, or ({self.num_scans},) for the scans, "
            f"received {tuple(ids.shape)}. Give each of the classifier's points one. From "
            "Pointcept's offset, that is offset2batch(offset)."
        )

    def scan_ids(self, device: torch.device) -> Tensor:
        """Each point's scan, (N,)."""
        return self.spread(torch.arange(self.num_scans, device=device))

    def total(self, values: Tensor) -> Tensor:
        """Sum over each scan: (N, *) to (G, *)."""
        if self.scans is None:
            return run_sums(values.reshape(self.num_scans, self.run(), *values.shape[1:]))
        return group_sums(values, self.scans, self.num_scans)

    def spread(self, values: Tensor) -> Tensor:
        """Give each point its scan's value: (G, *) to (N, *)."""
        if self.scans is None:
            return values.unsqueeze(1).expand(-1, self.run(), *values.shape[1:]).flatten(0, 1)
        return values.index_select(0, self.scans)


class Pass(NamedTuple):
    """What a forward pass gives the head.

    Attributes:
        features: (N, F) or (B, F, *).
        logits: The model's own, if it has any, (N, C) or (B, C, *).
    """

    features: Tensor
    logits: Tensor | None
    layout: Layout


def match_labels(labels: Tensor, features: Tensor, name: str = "labels") -> Tensor:
    """Labels beside the features: one for each point, or an image of them at any size."""
    labels = as_ids(labels, name).to(features.device)
    shape = features.shape[:1] + features.shape[2:]
    if _squeezed(labels.shape) == _squeezed(shape) or labels.shape == (shape.numel(),):
        return labels.reshape(shape)
    if labels.ndim == features.ndim and labels.shape[1] == 1:
        labels = labels.squeeze(1)
    if features.ndim == 4 and min(shape[1:]) > 1 and labels.ndim == 3 and len(labels) == shape[0]:
        taller, wider = (labels.shape[axis] - shape[axis] for axis in (1, 2))
        if taller * wider >= 0:
            return labels
    remedy = (
        f"Pass the {name} of the voxels or pixels that the model had in its latest forward pass; "
        "only image grids are resized."
    )
    if labels.ndim == features.ndim == 3 and labels.shape[2] != shape[1]:
        remedy = (
            "A classifier of queries or patches, as in Mask2Former, has no output for each pixel: "
            "pass features=, a function that takes (B, D, H, W) from the model's output."
        )
    elif labels.ndim == features.ndim:
        remedy = OVERLAP
    raise ValueError(
        f"Expected {name} of shape {tuple(shape)}, one for each of the classifier's outputs, "
        f"received {tuple(labels.shape)}. {remedy}"
    )


def resample(values: Tensor, shape: tuple[int, ...]) -> Tensor:
    """An image of values, (B, H, W), on the grid `shape`, by nearest neighbour."""
    if values.shape[1:] == shape[1:]:
        return values
    grid = F.interpolate(values.unsqueeze(1).float(), shape[1:], mode="nearest-exact")
    return grid.squeeze(1).to(values.dtype)


def _coords(coords: Any, features: Tensor) -> Tensor:
    shape = (features.shape[0], *features.shape[2:])
    if isinstance(coords, Tensor) and coords.is_floating_point():
        coords = plain(coords).detach().to(features.device)
        if coords.ndim == features.ndim == 4 and coords.shape[:2] == (shape[0], 3):
            coords = torch.stack([resample(axis, shape) for axis in coords.unbind(1)], 1)
        for axis in (1, -1) if coords.ndim > 1 else ():
            last = coords.movedim(axis, -1)
            fits = _squeezed(last.shape[:-1]) in (_squeezed(shape), [math.prod(shape)])
            if fits and last.shape[-1] == 3:
                return at_least_float32(last.reshape(-1, 3))
    raise ValueError(
        f"Expected floating-point coords of shape {(*shape, 3)} or {(shape[0], 3, *shape[1:])}, "
        f"received {describe(coords)}. Pass x, y and z for each of the classifier's points."
    )


def _squeezed(shape: Sequence[int]) -> list[int]:
    return [side for side in shape if side != 1]
