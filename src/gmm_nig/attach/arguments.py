"""Finding labels, scans, positions and a mask among a model's arguments."""

import inspect
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeGuard

import torch
from torch import Tensor, nn

from ..support.checks import can_read, plain
from ..support.layout import Layout
from ..support.points import is_grid, runs
from ..support.trees import parts_of

Key = str | Callable[..., Any] | None


class Call(NamedTuple):
    """A model's arguments. `named` is taken before it runs, since it may pop keys."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    named: dict[str, Any]


def parameter_names(model: nn.Module) -> tuple[str, ...]:
    parameters = inspect.signature(model.forward).parameters.values()
    return tuple(p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD)


@dataclass
class Keys:
    """Each is the name of an argument, a key or an attribute of one, or a function of them all.

    Attributes:
        names: Those of the model's positional arguments.
    """

    names: tuple[str, ...]
    labels: Key = None
    scans: Key = None
    coords: Key = None
    mask: Key = None

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        named: dict[str, Any] = {}
        pairs = *zip(self.names, args, strict=False), *kwargs.items()
        for value in (*kwargs.values(), *args):
            if not isinstance(value, (Tensor, tuple, list)):
                named.update(parts_of(value))
        for name, value in pairs:
            if isinstance(value, Tensor) or name not in named:
                named[name] = value
        return Call(args, kwargs, named)

    def find(self, what: str, call: Call | None) -> Any:
        """The value of one of the four; None if it was not asked for."""
        if (key := getattr(self, what)) is None:
            return None
        if call is None:
            raise RuntimeError(
                f"Expected a call of the whole model, to find {what}= among its arguments, but "
                "only a part of it ran. Call model(...), not its forward, or wrap the part."
            )
        if callable(key):
            return key(*call.args, **call.kwargs)
        values = call.named if key in call.named else self.bind(call.args, call.kwargs).named
        if key not in values:
            raise ValueError(
                f"Expected {what} under {key!r} in the model's arguments, received keys "
                f"{list(values)}. Pass {what}= the right key, or a function of those arguments."
            )
        return values[key]

    def layout(self, features: Tensor, call: Call | None, find_coords: bool) -> Layout:
        """As the user asked, or else by Pointcept's or PyTorch Geometric's keys, if they fit."""
        scans, coords, mask = (self.find(what, call) for what in ("scans", "coords", "mask"))
        if call is None or is_grid(features):
            return Layout.of(features, scans, coords, mask)
        size, device, named = features.shape[0], features.device, call.named
        coord, batch, ends = (
            named.get("coord", named.get("pos")),
            named.get("batch"),
            named.get("offset"),
        )
        fits = torch.compiler.is_compiling()
        if isinstance(coord, Tensor):
            fits = coord.shape == (size, 3)
            if coords is None and find_coords and fits and coord.is_floating_point():
                coords = coord
        if self.scans in (None, "offset") and _is_index(ends) and ends.shape[0] > 0:
            # Positions that fit show that the offsets do, with no wait for the device.
            if can_read(ends) or not (fits or torch.compiler.is_compiling()):
                fits = bool(ends[-1] == size)
            if fits:
                layout, ids = (
                    Layout.of(features, None, coords, mask),
                    runs(plain(ends).to(device), size),
                )
                return Layout(layout.shape, ends.shape[0], ids, layout.coords, layout.mask)
        if scans is None and _is_index(batch) and batch.shape[0] == size:
            scans = batch
        if scans is None and _is_index(ends) and len(ends) > 1:
            warnings.warn(
                "The batch's offset does not fit the classifier's points, so they count as one "
                "scan. Pass scans= a function that gives the scan of each.",
                stacklevel=2,
            )
        return Layout.of(features, scans, coords, mask)


def _is_index(value: Any) -> TypeGuard[Tensor]:
    return isinstance(value, Tensor) and value.ndim == 1 and not value.is_floating_point()
