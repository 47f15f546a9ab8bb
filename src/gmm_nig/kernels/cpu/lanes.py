"""A Numba type that holds one float32 for each point of a tile, in four vector registers.

Arithmetic on it is emitted as LLVM vector instructions. The kernels therefore read as scalar code,
keep their accumulators in registers, and depend on no auto-vectoriser or global LLVM option.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import binding, ir
from numba import config, extending, types
from numba.core import cgutils
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin, lower_cast, models, register_model

__all__ = [
    "BLOCK",
    "LANES",
    "claim",
    "load",
    "maximum",
    "power_of_two",
    "prefetch",
    "some",
    "splat",
    "split",
    "store",
    "transpose_block",
    "where",
]

_TARGET = config.CPU_FEATURES  # type: ignore[attr-defined]
if _TARGET is None:
    _TARGET = binding.get_host_cpu_features().flatten()
# Four independent registers hide an operation's latency and leave room for the operands.
LANES = 64 if "+avx512f" in _TARGET else 32 if "+avx" in _TARGET else 16
BLOCK = 8

intrinsic: Any = extending.intrinsic  # Its stubs count the typing context as an argument.

_FLOATS = ir.VectorType(ir.FloatType(), LANES)
_INTS = ir.VectorType(ir.IntType(32), LANES)
_BITS = ir.VectorType(ir.IntType(1), LANES)
_SQRT_HALF_BITS = 0x3F3504F3


class _Vector(types.Type):
    def __init__(self, name: str, llvm: ir.Type) -> None:
        super().__init__(f"gmm_nig.{name}")
        self.llvm = llvm


_lanes, _mask = _Vector("lanes", _FLOATS), _Vector("mask", _BITS)


@register_model(_Vector)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: _Vector) -> None:
        super().__init__(manager, vector, vector.llvm)


@lower_cast(types.Number, _lanes)
def _broadcast(context: Any, builder: Any, source: Any, _: Any, value: Any) -> Any:
    value = context.cast(builder, value, source, types.float32)
    first = builder.insert_element(_FLOATS(None), value, cgutils.int32_t(0))
    return builder.shuffle_vector(first, first, _INTS(None))


def _define(functions: list[Any], result: _Vector, emit: Callable[..., Any]) -> None:
    """Give Python's binary operators a meaning where one operand is a vector."""
    for function in functions:

        @infer_global(function)
        class Typing(AbstractTemplate):
            def generic(self, args: Any, _: Any) -> Any:
                return result(_lanes, _lanes) if _lanes in args else None

        lower_builtin(function, _lanes, _lanes)(lambda _, builder, __, args: emit(builder, *args))


def _arithmetic(name: str) -> Callable[..., Any]:
    # "contract" fuses a·b + c. No other fast-math flag is set: infinities and NaN must survive.
    return lambda builder, a, b: getattr(builder, name)(a, b, flags=["contract"])


_define([operator.add, operator.iadd], _lanes, _arithmetic("fadd"))
_define([operator.sub, operator.isub], _lanes, _arithmetic("fsub"))
_define([operator.mul, operator.imul], _lanes, _arithmetic("fmul"))
_define([operator.truediv], _lanes, _arithmetic("fdiv"))
_define([operator.gt], _mask, lambda builder, a, b: builder.fcmp_ordered(">", a, b))
_define([operator.lt], _mask, lambda builder, a, b: builder.fcmp_ordered("<", a, b))
_define([operator.eq], _mask, lambda builder, a, b: builder.fcmp_ordered("==", a, b))
_define([operator.ne], _mask, lambda builder, a, b: builder.fcmp_unordered("!=", a, b))


def _ints(value: int) -> ir.Constant:
    return _INTS([value] * LANES)


def _address(context: Any, builder: Any, kind: Any, array: Any, index: Any, vector: Any) -> Any:
    array = context.make_array(kind)(context, builder, array)
    pointer = cgutils.get_item_pointer(context, builder, kind, array, index)
    return builder.bitcast(pointer, vector.as_pointer())


@intrinsic
def splat(_: Any, value: Any) -> Any:
    """The same number in every lane."""
    return _lanes(_lanes), lambda _, builder, __, args: args[0]


@intrinsic
def where(_: Any, condition: Any, a: Any, b: Any) -> Any:
    """a where the condition holds, b elsewhere."""
    return _lanes(_mask, _lanes, _lanes), lambda _, builder, __, args: builder.select(*args)


@intrinsic
def maximum(_: Any, a: Any, b: Any) -> Any:
    """The larger of a and b; b if either is NaN."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.select(builder.fcmp_ordered(">", *args), *args)

    return _lanes(_lanes, _lanes), emit


@intrinsic
def some(_: Any, condition: Any) -> Any:
    """Whether the condition holds in any lane."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return cgutils.is_not_null(builder, builder.bitcast(args[0], ir.IntType(LANES)))

    return types.boolean(_mask), emit


@intrinsic
def split(_: Any, x: Any) -> Any:
    """(m, e) with x = m·2ᵉ exactly and √½ ≤ m < √2, for a positive normal x."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        bits = builder.bitcast(args[0], _INTS)
        twos = builder.ashr(builder.sub(bits, _ints(_SQRT_HALF_BITS)), _ints(23))
        mantissa = builder.bitcast(builder.sub(bits, builder.shl(twos, _ints(23))), _FLOATS)
        pair = mantissa, builder.sitofp(twos, _FLOATS)
        return context.make_tuple(builder, signature.return_type, pair)

    return types.UniTuple(_lanes, 2)(_lanes), emit


@intrinsic
def power_of_two(_: Any, n: Any) -> Any:
    """2ⁿ for a whole number n from −126 to 127."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        biased = builder.add(builder.fptosi(args[0], _INTS), _ints(127))
        return builder.bitcast(builder.shl(biased, _ints(23)), _FLOATS)

    return _lanes(_lanes), emit


@intrinsic
def load(_: Any, tile: Any, row: Any) -> Any:
    """tile[row, :LANES], which must be contiguous."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        index = [args[1], cgutils.intp_t(0)]
        return builder.load(_address(context, builder, tile, args[0], index, _FLOATS), align=4)

    return _lanes(tile, types.intp), emit


@intrinsic
def store(_: Any, tile: Any, row: Any, value: Any) -> Any:
    """tile[row, :LANES] = value, where that is contiguous."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        index = [args[1], cgutils.intp_t(0)]
        builder.store(args[2], _address(context, builder, tile, args[0], index, _FLOATS), align=4)

    return types.void(tile, types.intp, _lanes), emit


@intrinsic
def transpose_block(_: Any, source: Any, target: Any, i: Any, j: Any) -> Any:
    """Copy the BLOCK × BLOCK square at (i, j) from contiguous rows to contiguous columns."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        def line(side: int, down: int, across: int) -> Any:
            index = [
                builder.add(at, at.type(by)) for at, by in ((args[2], down), (args[3], across))
            ]
            vector = ir.VectorType(ir.FloatType(), BLOCK)
            return _address(context, builder, signature.args[side], args[side], index, vector)

        half, order = BLOCK // 2, ir.VectorType(ir.IntType(32), BLOCK)
        zips = [order([at + k // 2 + k % 2 * BLOCK for k in range(BLOCK)]) for at in (0, half)]
        rows = [builder.load(line(0, k, 0), align=4) for k in range(BLOCK)]
        for _ in range(BLOCK.bit_length() - 1):  # log₂(BLOCK) perfect shuffles make a transpose.
            rows = [builder.shuffle_vector(*rows[k::half], z) for k in range(half) for z in zips]
        for k, column in enumerate(rows):
            builder.store(column, line(1, 0, k), align=4)

    return types.void(source, target, types.intp, types.intp), emit


@intrinsic
def prefetch(_: Any, address: Any) -> Any:
    """Ask for an address's line in the second-level cache. Any address is safe."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        pointer, word = cgutils.voidptr_t, cgutils.int32_t
        kind = ir.FunctionType(ir.VoidType(), [pointer, word, word, word])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [builder.inttoptr(args[0], pointer), word(0), word(2), word(1)])

    return types.void(types.intp), emit


@intrinsic
def claim(_: Any, counter: Any, count: Any) -> Any:
    """Add count to counter[0] atomically, and return what it held before."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointer = context.make_array(counter)(context, builder, args[0]).data
        return builder.atomic_rmw("add", pointer, args[1], "monotonic")

    return types.int64(counter, types.int64), emit
