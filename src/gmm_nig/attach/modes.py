"""A model's train and eval modes."""

import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from ..support.internals import submodules

__all__ = ["evaluating", "mode_dependent"]

_KINDS = "Dropout", "DropPath", "BatchNorm", "InstanceNorm", "RReLU", "Attention", "GRU", "LSTM"

_lock = threading.Lock()
_users: Counter[int] = Counter()
_modes: dict[int, list[tuple[nn.Module, bool]]] = {}


def mode_dependent(model: nn.Module) -> list[nn.Module]:
    """The modules that may give another output in train mode."""
    kinds = {module: type(module) for module in model.modules()}
    found = [m for m, kind in kinds.items() if any(word in kind.__name__ for word in _KINDS)]
    # A module that is not torch's own may call dropout as a function.
    custom = any(not kind.__module__.startswith("torch.nn") for kind in kinds.values())
    return [model, *found] if custom else found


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
