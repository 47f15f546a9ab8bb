"""Finding labels, scans, positions and a mask among a model's arguments."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..support.checks import can_read
from ..support.layout import Layout
from ..support.points import is_grid

__all__ = ["Call", "Key", "Keys", "parameter_names"]

Key = str | Callable[..., Any] | None
Call = tuple[tuple[Any, ...], dict[str, Any]]


def parameter_names(model: nn.Module) -> tuple[str, ...]:
    parameters = inspect.signature(model.forward).parameters.values()
    return tuple(p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD)


@dataclass
class Keys:
    """Each is the name of an argument, a key in one that is a mapping, or a function of them all.

    Attributes:
        names: Those of the model's positional arguments.
    """

    names: tuple[str, ...]
    labels: Key = None
    scans: Key = None
    coords: Key = None
    mask: Key = None

    def find(self, what: str, call: Call | None) -> Any:
        """The value of one of the four; None if it was not asked for."""
        if (key := getattr(self, what)) is None:
            return None
        if call is None:
            raise RuntimeError(
                f"Expected a call of the whole model, to find {what}= among its arguments, but only "
                "a part of it ran. Call model(...), not its forward, or wrap the part."
            )
        if callable(key):
            return key(*call[0], **call[1])
        if key not in (values := self._named(call)):
            raise ValueError(
                f"Expected {what} under {key!r} in the model's arguments, received keys "
                f"{list(values)}. Pass {what}= the right key, or a function of those arguments."
            )
        return values[key]

    def layout(self, features: Tensor, call: Call | None) -> Layout:
        """As the user asked, or else by Pointcept's keys, where they fit a list of points."""
        scans, coords, mask = (self.find(what, call) for what in ("scans", "coords", "mask"))
        named = {} if call is None or is_grid(features) else self._named(call)
        own = {key: value for key, value in named.items() if isinstance(value, Tensor)}
        size, device = features.shape[0], features.device
        placed = "coord" in own and own["coord"].shape == (size, 3)
        if coords is None and placed and own["coord"].is_floating_point():
            coords = own["coord"]
        ends = own.get("offset") if self.scans in (None, "offset") else None
        if ends is not None and ends.ndim == 1 and len(ends) and not ends.is_floating_point():
            fits = placed and not can_read(ends)  # then there is no need to wait for the device
            if fits or ends[-1] == size:
                ids = torch.bucketize(
                    torch.arange(size, device=device), ends.to(device), right=True
                )
                layout = Layout.of(features, None, coords, mask)
                return (
                    layout if len(ends) == 1 else layout._replace(num_scans=len(ends), scans=ids)
                )
        if scans is None and "batch" in own and own["batch"].shape == (size,):
            scans = None if own["batch"].is_floating_point() else own["batch"]
        return Layout.of(features, scans, coords, mask)

    def _named(self, call: Call) -> dict[str, Any]:
        args, kwargs = call
        values: dict[str, Any] = {}
        for value in (*kwargs.values(), *args):
            if isinstance(value, Mapping):
                values.update(value)
        given = dict(zip(self.names, args, strict=False)) | kwargs
        return values | {key: v for key, v in given.items() if not isinstance(v, Mapping)}
