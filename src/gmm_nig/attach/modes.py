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
    """The parts that may give another output in train mode, each with the module to ask for it.

    For a class whose own code reads `training` that is the whole model, since some libraries'
    layers are left in train mode on purpose.
    """
    found = []
    for name, module in model.named_modules():
        bases = type(module).__mro__
        own = [
            base for base in bases if not base.__module__.startswith(("torch.", "gmm_nig.head"))
        ]
        if any(word in base.__name__ for base in bases if base not in own for word in _KINDS):
            found.append((f"{bases[0].__name__} {name}".strip(), module))
        elif any(map(_reads_mode, own)):
            found.append((f"{bases[0].__name__} {name}".strip(), model))
    return found


@cache
def _reads_mode(kind: type) -> bool:
    code = (getattr(unwrap(m), "__code__", None) for m in vars(kind).values() if isfunction(m))
    return any(each is not None and "training" in each.co_names for each in code)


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
