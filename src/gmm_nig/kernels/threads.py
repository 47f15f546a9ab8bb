"""Run a function on all of torch's threads at once."""

import ctypes
import os
from collections.abc import Callable
from threading import Thread

import torch

from ..support.internals import LIBRARY

_PROCESS = os.getpid()
_Callback = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


def on_each_thread(work: Callable[[], None]) -> None:
    """Call ``work``, which should release the GIL, on ``torch.get_num_threads()`` threads.

    Torch's OpenMP threads spin for milliseconds after each of its operations, and would take the
    cores from threads of our own, so they are given the work. They do not survive a fork, and
    Windows has no such entry point: there, plain threads serve.
    """
    errors: list[BaseException] = []

    def guarded(_: object = None) -> None:
        try:
            work()
        except BaseException as error:  # Neither ctypes nor a thread would pass it on.
            errors.append(error)

    count = torch.get_num_threads()
    if _parallel and os.getpid() == _PROCESS:
        _parallel(_Callback(guarded), None, count, 0)
    else:
        helpers = [Thread(target=guarded) for _ in range(count - 1)]
        for helper in helpers:
            helper.start()
        guarded()
        for helper in helpers:
            helper.join()
    if errors:
        raise errors[0]


# Looked up through torch's own library, so that it is the runtime that torch itself uses.
_parallel = getattr(ctypes.CDLL(LIBRARY), "GOMP_parallel", None)
