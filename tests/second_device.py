"""A simulated accelerator: CPU tensors that name another device, and keep CUDA's rules."""

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

REMOTE = torch.device("xla", 0)  # a name that torch parses, and that no kernel of ours serves
APPLE = torch.device("mps", 0)  # which has no float64
READS = {"item", "tolist", "nonzero", "unique", "equal", "allclose", "masked_select", "bincount"}
READS |= {"__bool__", "__int__", "__float__", "__index__", "__format__"}
MAY_MIX = {"copy_", "view_as", "expand_as", "_has_compatible_shallow_copy_type", "__set__"}
MAY_MIX |= {"__deepcopy__"}


def is_remote(value):
    with torch._C.DisableTorchFunction():
        return isinstance(value, Tensor) and hasattr(value.untyped_storage(), "remote")


class SecondDevice(TorchFunctionMode):
    """Mixing devices raises, and `waits` lists the calls at which a stream would be drained."""

    def __init__(self, device=REMOTE):
        super().__init__()
        self.device, self.waits = device, []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), dict(kwargs or {})
        if name == "__get__" and is_remote(args[0]):
            answers = {"device": self.device, "is_cpu": False, "is_mps": self.device == APPLE}
            if (attribute := function.__self__.__name__) in answers:
                return answers[attribute]
        if name in ("to", "cpu", "type_as"):
            return self.move(*args, *["cpu"] * (name == "cpu"), **kwargs)
        if name == "_parse_to":
            return function(*args, **kwargs)
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        tensors = tensors[:1] if name == "__deepcopy__" else tensors  # the rest is its memo
        remote = any(map(is_remote, tensors))
        local = [tensor for tensor in tensors if tensor.ndim and not is_remote(tensor)]
        if remote and name in ("numpy", "__array__") and not kwargs.get("force"):
            raise TypeError("A tensor on another device cannot become an array.")
        if name in ("__getitem__", "__setitem__") and is_remote(args[0]):
            index = [leaf for leaf in tree_leaves(args[1]) if isinstance(leaf, Tensor)]
            if any(part.dtype == torch.bool or not is_remote(part) for part in index):
                self.waits.append(name)
        elif remote and local and name not in MAY_MIX and "device" not in kwargs:
            raise RuntimeError(f"Expected all tensors on one device, in {name}.")
        if name == "__setitem__" and is_remote(args[0]) and not isinstance(args[2], Tensor):
            self.waits.append(name)  # a blocking copy of the number
        if remote and (name in READS or (name == "copy_" and local)):
            self.waits.append(name)
        if kwargs.get("device") is not None:
            remote, kwargs["device"] = (
                torch.device(kwargs["device"]).type == self.device.type,
                "cpu",
            )
            if name in ("tensor", "as_tensor") and isinstance(args[0], Tensor):
                return self.move(
                    args[0], self.device if remote else "cpu", dtype=kwargs.get("dtype")
                )
        if remote and name in ("tensor", "as_tensor", "new_tensor") and len(tensors) < len(args):
            self.waits.append(name)
        result = function(*args, **kwargs)
        for leaf in tree_leaves(result) if remote and name != "copy_" else ():
            self.mark(leaf)
        return result

    def move(self, tensor, *args, non_blocking=False, copy=False, **kwargs):
        remote, dtype = is_remote(tensor), tensor.dtype
        for value in *args, *kwargs.values():
            if isinstance(value, Tensor):
                remote, dtype = is_remote(value), value.dtype
            elif isinstance(value, torch.dtype):
                dtype = value
            elif isinstance(value, str | torch.device):
                remote = torch.device(value).type == self.device.type
        moves = remote != is_remote(tensor)
        if moves and not non_blocking:
            self.waits.append("to")
        result = tensor.to(dtype, copy=copy or moves)
        return self.mark(result) if remote else result

    def mark(self, value):
        if isinstance(value, Tensor):
            if self.device == APPLE and value.dtype == torch.float64:
                raise TypeError("This device has no float64.")
            value.untyped_storage().remote = True
        return value
