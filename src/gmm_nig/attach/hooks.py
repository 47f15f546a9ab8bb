"""Putting a tap's hooks on a model."""

from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import ref

from torch import nn
from torch.utils.hooks import RemovableHandle

from ..support.internals import hook_tables
from .tap import Tap

_unsaved: set[int] = set()  # the ids of the hooks of `wrap`


class _Watching:
    """A hook of `wrap`."""

    def __init__(self, method: Callable[..., Any]) -> None:
        self.method = method

    def __call__(self, *args: Any) -> Any:
        return self.method(*args)

    @property
    def __name__(self) -> str:
        raise AttributeError(  # which TorchScript shows, since it asks every hook for its name
            "Expected a model without hooks, received one that gmm_nig.wrap is watching. Call "
            "uq.remove() first, or use copy.deepcopy(model), which has none of them."
        )


def hook(model: nn.Module, module: nn.Module, tap: Tap) -> list[RemovableHandle]:
    """Those of `replace_classifier` are part of the model. Those of `wrap` stay out of copies."""
    kind: Any = (lambda method: method) if tap.in_model else _Watching
    handles = [
        model.register_forward_pre_hook(kind(tap.before), with_kwargs=True, prepend=True),
        module.register_forward_hook(kind(tap.at), with_kwargs=True, prepend=tap.in_model),
        model.register_forward_hook(kind(tap.after), with_kwargs=True, always_call=True),
    ]
    if not tap.in_model:
        _unsaved.update(handle.id for handle in handles)
        for table in hook_tables(model) + hook_tables(module):
            table.__reduce_ex__ = partial(_reduce_without_ours, ref(table))
    return handles


def unhook(handles: list[RemovableHandle]) -> None:
    for handle in handles:
        handle.remove()
        _unsaved.discard(handle.id)


def _reduce_without_ours(table: Any, _: int) -> tuple[Any, ...]:
    kept = [item for item in table().items() if item[0] not in _unsaved]
    return OrderedDict, (), None, None, iter(kept)
