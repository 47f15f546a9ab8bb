"""Torch functions that an ONNX trace replaces by equal ones, for TensorRT and for onnxruntime."""

import math
from collections.abc import Callable
from functools import reduce
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

# Stand for weights of exactly 0 and 1, whose products and sums need not be computed.
ZERO, ONE = torch.zeros(()), torch.ones(())


class Replacing(TorchFunctionMode):
    """Calls a function's replacement, which returns None for arguments that it leaves alone."""

    def __init__(self, rules: dict[Any, Callable[..., Tensor | None]]) -> None:
        super().__init__()
        self.rules = rules

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        rule, kwargs = self.rules.get(function), kwargs or {}
        result = None if rule is None else rule(*args, **kwargs)
        return function(*args, **kwargs) if result is None else result


def _log_softmax(input: Tensor, dim: int | None = None, **others: Any) -> Tensor | None:
    """TensorRT takes the logarithm of the softmax, which underflows."""
    if dim is None or others.get("dtype"):
        return None
    below = input - input.amax(dim, keepdim=True)
    return below - below.exp().sum(dim, keepdim=True).log()


def _movedim(input: Tensor, source: Any, destination: Any) -> Tensor | None:
    """The tracer would write a negative axis into the permutation."""
    if not isinstance(source, int):
        return None
    return input.movedim(source % input.ndim, destination % input.ndim)


def _unflatten(input: Tensor, dim: int, sizes: Any) -> Tensor:
    """The tracer would take the example's shape for that of every result."""
    dim %= input.ndim
    return input.reshape(*input.shape[:dim], *sizes, *input.shape[dim + 1 :])


def _nan_to_num(values: Tensor, nan: float, high: float = 3.4e38, low: float = -3.4e38) -> Tensor:
    """With no test for infinity, which the tracer makes in float64."""
    values = torch.where(values < math.inf, values, torch.where(values > 0, high, nan))
    return torch.where(values > -math.inf, values, low)


def _where(values: Tensor, keep: Tensor, other: Tensor | float) -> Tensor | None:
    """For values, (N, C), and whole rows or columns to keep. Where is slow in onnxruntime."""
    if values.ndim != 2 or keep.ndim not in (1, 2) or not values.is_floating_point():
        return None
    if keep.ndim == 2:
        if keep.shape[1] != 1 or getattr(other, "ndim", 0) > 1:
            return None
        size = values.shape[0]
        index = torch.arange(size, device=values.device).where(keep[:, 0], size)
        return torch.cat([values, values.new_zeros(1, values.shape[1]) + other]).index_select(
            0, index
        )
    if isinstance(other, Tensor):
        return _columns(values, keep, 0.0) + _columns(other, ~keep, 0.0)
    return _columns(values, keep, other)


def _columns(values: Tensor, keep: Tensor, fill: float) -> Tensor:
    """A NaN outside them may stay. The readout has those only in rows that it then replaces."""
    bound = torch.full_like(keep, math.inf, dtype=values.dtype)
    values = values.minimum(bound.where(keep, fill))
    return values if fill == -math.inf else values.maximum((-bound).where(keep, fill))


def _sum(
    values: Tensor, dim: int | None = None, keepdim: bool = False, **options: Any
) -> Tensor | None:
    """Onnxruntime is quick only along the last axis."""
    if dim != 1 or values.ndim < 3 or keepdim:
        return None
    if values.shape[1] <= 4:
        return reduce(torch.add, values.unbind(1))
    return values.movedim(1, values.ndim - 1).sum(values.ndim - 1, **options)


def _pool(grid: Tensor, kernel: list[int], stride: int, padding: list[int]) -> Tensor:
    """As a convolution, whose channels onnxruntime can count and so vectorise."""
    channels = int(grid.shape[1])
    weight = torch.full((channels, 1, *kernel), 1 / math.prod(kernel), device=grid.device)
    return F.conv2d(grid, weight, None, stride, padding, groups=channels)


def _on_rows(function: Callable[..., Tensor]) -> Callable[..., Tensor | None]:
    """For columns, (N, 1), and numbers. Onnxruntime would start afresh at each of the N rows."""

    def rule(*args: Any) -> Tensor | None:
        tables = [arg for arg in args if getattr(arg, "ndim", 0)]
        if not tables or any(table.ndim != 2 or int(table.shape[1]) != 1 for table in tables):
            return None
        return function(*(a.reshape(-1) if getattr(a, "ndim", 0) else a for a in args))[:, None]

    return rule


def _times(a: Any, b: Any) -> Tensor | None:
    if a is ZERO or b is ZERO:
        return ZERO
    return b if a is ONE and isinstance(b, Tensor) else a if b is ONE else None


def _plus(a: Any, b: Any) -> Tensor | None:
    return b if a is ZERO and isinstance(b, Tensor) else a if b is ZERO else None


def _taken_from(a: Tensor, b: Any) -> Tensor | None:
    if (a is ZERO or a is ONE) and isinstance(b, float) and b == 1:
        return ZERO if a is ONE else ONE
    return None


SAFE: dict[Any, Any] = dict.fromkeys([Tensor.movedim, torch.movedim], _movedim)
SAFE |= dict.fromkeys([Tensor.log_softmax, torch.log_softmax, F.log_softmax], _log_softmax)
SAFE |= dict.fromkeys([Tensor.unflatten, torch.unflatten], _unflatten)
# For the readout alone, in which axis 1 has a fixed size.
FAST: dict[Any, Any] = {
    Tensor.mul: _times,
    Tensor.add: _plus,
    Tensor.__rsub__: _taken_from,
    Tensor.where: _where,
    Tensor.sum: _sum,
    Tensor.isfinite: lambda values: values.abs() < math.inf,
    Tensor.nan_to_num: _nan_to_num,
    F.avg_pool2d: _pool,
    Tensor.all: lambda mask, *axes: mask.float().amin(*axes) > 0,
    Tensor.any: lambda mask, *axes: mask.float().amax(*axes) > 0,
}
_ELEMENTWISE = "add", "sub", "mul", "div", "__rsub__", "__rdiv__", "lt", "gt", "where"
COLUMNS: dict[Any, Any] = {
    function: _on_rows(function)
    for function in (*(getattr(Tensor, name) for name in _ELEMENTWISE), torch.where)
}
