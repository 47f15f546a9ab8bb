"""Every use of a private torch name, so that a new version of torch has one file to break."""

import sys
from collections import OrderedDict
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch._guards import TracingContext

LIBRARY = torch._C.__file__

EXPORTED: dict[str, Callable[..., Any]] = {}  # see `replaceable`

_Function = TypeVar("_Function", bound=Callable[..., Any])


class FixedPrecision(nn.Module):
    """Base for modules whose tensors must survive ``.half()`` and ``.to(dtype)`` unrounded."""

    def _apply(self, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Any:
        def move(tensor: Tensor) -> Tensor:
            target = fn(tensor.new_empty(0, dtype=torch.float32))
            if target.device.type == "mps" and tensor.dtype == torch.float64:
                return tensor  # Apple's GPUs have no float64, so the statistics stay behind.
            if target.dtype == torch.float32 == tensor.dtype:
                return fn(tensor)
            if tensor.is_meta:
                return torch.empty_like(tensor, device=target.device)
            return tensor.to(target.device)

        return super()._apply(move, *args, **kwargs)


def in_backward() -> bool:
    """Whether activation checkpointing is replaying a forward pass."""
    return not torch.compiler.is_compiling() and torch._C._current_graph_task_id() != -1


def is_learning() -> bool:
    """Whether a backward pass can follow: gradients are on, or a reentrant checkpoint has them."""
    if torch.is_grad_enabled() or torch.compiler.is_compiling():
        return torch.is_grad_enabled()
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def constant_result(function: _Function) -> _Function:
    """`torch.compiler.assume_constant_result`, without the second that its import takes."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@constant_result
def _is_exporting() -> bool:
    """Whether a graph of standard operators is being made. Under `torch.compile` it is not."""
    if torch.jit.is_tracing():
        return True
    if hasattr(torch.compiler, "_is_exporting_flag"):
        return torch.compiler._is_exporting_flag
    # Before torch 2.7 only the call stack tells.
    tracing = torch.compiler.is_compiling() or TracingContext.try_get() is not None
    frame: Any = sys._getframe() if tracing else None
    while frame and not frame.f_globals.get("__name__", "").startswith("torch.export"):
        frame = frame.f_back
    return frame is not None


def replaceable(function: _Function) -> _Function:
    """While a graph is exported, the function of the same name in `export.primitives` runs."""
    name = function.__name__

    @wraps(function)
    def call(*args: Any) -> Any:
        return (EXPORTED[name] if _is_exporting() else function)(*args)

    return call  # type: ignore[return-value]


def is_replica(module: nn.Module) -> bool:
    """Whether `nn.DataParallel` made this copy."""
    return getattr(module, "_is_replica", False)


def compiled_original(module: nn.Module) -> nn.Module | None:
    """The module that `torch.compile` wrapped in this one."""
    return dict(module._modules.items()).get("_orig_mod")


def is_compiled(module: nn.Module) -> bool:
    return compiled_original(module) is not None or module._compiled_call_impl is not None


def submodules(model: nn.Module, without: nn.Module | None = None) -> list[nn.Module]:
    """`model.modules()` by breadth and with repeats, which is several times faster."""
    found = [model]
    for module in found:
        if module._modules:
            found += [m for m in module._modules.values() if m is not None and m is not without]
    return found


def own_tensors(modules: list[nn.Module]) -> list[Tensor]:
    """The modules' parameters, and the buffers that they save. The others may be caches."""
    found: list[Any] = []
    for module in modules:
        found += module._parameters.values()
        if buffers := module._buffers:
            unsaved = module._non_persistent_buffers_set
            found += [buffer for name, buffer in buffers.items() if name not in unsaved]
    return [tensor for tensor in found if tensor is not None and not tensor.is_sparse]


def own_state(module: nn.Module) -> dict[str, Any]:
    """The module's part of a state dict, without its children's."""
    module._save_to_state_dict(state := OrderedDict[str, Any](), "", False)
    return state


def forward_hooks(module: nn.Module) -> list[Any]:
    return list(module._forward_hooks.values())


def hook_tables(module: nn.Module) -> list[Any]:
    """Every dict in which a module notes a forward hook, by its id."""
    return [table for name, table in vars(module).items() if name.startswith("_forward_")]


def before_loading(module: nn.Module, hook: Callable[..., None]) -> None:
    """Call hook(module, state, prefix, …) before the module takes its part of a state."""
    module._register_load_state_dict_pre_hook(hook, with_module=True)


def version(tensor: Tensor) -> int:
    """How often the tensor has been written to in place."""
    return 0 if tensor.is_inference() else tensor._version
