"""What a forward pass leaves behind, for each thread."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from .arguments import Call

__all__ = ["PerThread", "Record", "ThreadState"]


@dataclass
class Record:
    """One run of the classifier, with channels on axis 1.

    Attributes:
        logits: The classifier's own, if there is one.
        scores: What the head gave in their place, if it is a part of the model.
        call: The whole model's arguments; None if only a part of it was called.
        classes_last: Whether the classes are on the last of several axes.
        noisy: Whether dropout or the like was on.
        training: Whether it is a training pass of a head that is a part of the model.
        learning: Whether a backward pass can follow, so that `loss` should update the head.
        originals: If the three tensors are copies, those that the model went on with.
        version: The count of writes to the logits so far.
        output: The whole model's, once it has returned.
    """

    features: Tensor
    logits: Tensor | None
    scores: Tensor | None
    call: Call | None
    classes_last: bool
    noisy: bool
    training: bool
    learning: bool
    originals: list[Tensor | None] | None = None
    version: int | None = None
    output: Any = None
    updated: bool = False


class ThreadState:
    """One thread's latest pass, and the call that is under way.

    Attributes:
        runs: How often the classifier ran for that pass.
        calls: How often the model was called while the handle was observing.
        observing: Whether the handle itself calls the model, which then needs no head.
        change: What rehearsal does to each tensor among the model's arguments.
    """

    def __init__(self) -> None:
        self.record: Record | None = None
        self.call: Call | None = None
        self.change: Callable[[Tensor], Tensor] | None = None
        self.runs, self.calls, self.observing = 0, 0, False


class PerThread(threading.local):
    """Compiled code can read a thread-local attribute but not set one, hence the inner object."""

    __slots__ = ()  # without which the compiler of torch 2.4 cannot read it

    def __init__(self) -> None:
        self.state = ThreadState()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return PerThread, ()
