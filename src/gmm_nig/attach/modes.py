"""A model's train and eval modes."""

import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from inspect import isfunction, unwrap

from torch import nn

from ..support.internals import submodules

_KINDS = "Dropout", "BatchNorm", "InstanceNorm", "RReLU", "Attention", "GRU", "LSTM"

_lock = threading.Lock()
_users: Counter[int] = Counter()
_modes: dict[int, list[tuple[nn.Module, bool]]] = {}


def mode_dependent(model: nn.Module) -> list[tuple[str, nn.Module]]:
    """The modules that may give another output in train mode, each with a description."""
    return [
        (f"{type(module).__name__} {name}".strip(), module)
        for name, module in model.named_modules()
        if _depends_on_mode(type(module))  # type: ignore[arg-type]
    ]


@cache
def _depends_on_mode(kind: type) -> bool:
    """One of torch's own such layers, or a class whose code reads `training`."""
    own = [
        base for base in kind.__mro__ if not base.__module__.startswith(("torch.", "gmm_nig.head"))
    ]
    code = [
        getattr(unwrap(m), "__code__", None)
        for base in own
        for m in vars(base).values()
        if isfunction(m)
    ]
    reads = any(each is not None and "training" in each.co_names for each in code)
    return reads or any(
        word in base.__name__ for base in kind.__mro__ for word in _KINDS if base not in own
    )


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Eval mode, from when the first thread enters until the last one leaves."""
    key = id(model)
    with _lock:
        if not _users[key] and any(module.training for module in submodules(model)):
            _modes[key] = [(module, module.training) for module in submodules(model)]
            model.eval()
        _users[key] += 1
    try:
        yield
    finally:
        with _lock:
            _users[key] -= 1
            if not _users[key]:
                del _users[key]
                if modes := _modes.pop(key, None):
                    model.train(modes[0][1])  # which a model may override
                    for module, mode in modes:
                        if module.training != mode:
                            module.training = mode
