"""Which back end serves a device. `GMM_NIG_KERNELS=0` in the environment leaves all to torch."""

import os
import warnings
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from typing import Any, TypeVar

import torch
from torch import Tensor

from ..support.internals import constant_result
from . import plain

_Result = TypeVar("_Result")

chosen: dict[torch.device, Any] = {}
proven: set[tuple[Any, ...]] = set()


def run(
    values: Tensor,
    configuration: tuple[Any, ...],
    trial: Callable[[Any], None],
    call: Callable[[Any], _Result],
) -> _Result:
    """`call` with the back end for these values, once it has passed `trial` in this configuration.

    A back end that fails the trial, or cannot compile a kernel, is replaced by plain torch.
    """
    device = values.device
    backend = plain if values.dtype == torch.float64 else _of(device)
    if backend is plain:
        return call(plain)
    try:
        key = (backend, device, values.dtype, *configuration)
        capturing = values.is_cuda and torch.cuda.is_current_stream_capturing()
        if key not in proven and not capturing:
            trial(backend)
            proven.add(key)
        return call(backend)
    except (torch.cuda.OutOfMemoryError, MemoryError, IndexError):
        raise  # the input's fault, not the kernel's
    except Exception as error:  # No C compiler, too old a card, a wrong result: each its own.
        _give_up(device, error)
    return call(plain)


@constant_result
def has_kernels(kind: str, index: int | None) -> bool:
    """Whether the device has kernels for the readout."""
    if kind == "cuda" and torch.are_deterministic_algorithms_enabled():
        return False  # They sum by atomic additions, in no fixed order.
    return _of(torch.device(kind if index is None else f"{kind}:{index}")) is not plain


def _of(device: torch.device) -> Any:
    if device not in chosen:
        has_triton = device.type == "cuda" and torch.cuda.is_available() and find_spec("triton")
        name = "cpu" if device.type == "cpu" else "gpu" if has_triton else "plain"
        name = "plain" if os.environ.get("GMM_NIG_KERNELS") == "0" else name
        try:
            chosen[device] = import_module(f".{name}", __package__)
        except Exception as error:
            _give_up(device, error)
    return chosen[device]


def _give_up(device: torch.device, error: Exception) -> None:
    chosen[device] = plain
    warnings.warn(
        f"The head's kernels failed on {device}, so it runs in plain torch, which gives the same "
        "results but is slower and takes more memory. GMM_NIG_KERNELS=0 asks for that, and "
        f"silences this. Triton needs a C compiler. {type(error).__name__}: {error}",
        stacklevel=2,
    )
