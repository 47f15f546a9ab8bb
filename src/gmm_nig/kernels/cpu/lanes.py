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

_TARGET = config.CPU_FEATURES  # type: ignore[attr-defined]
if _TARGET is None:
    _TARGET = binding.get_host_cpu_features().flatten()
# Four independent registers hide an operation's latency and leave room for the operands.
LANES = 64 if "+avx512f" in _TARGET else 32 if "+avx" in _TARGET else 16
BLOCK, WIDE_BLOCK = 8, max(LANES // 4, 8)  # sides of the squares that are transposed in registers

intrinsic: Any = extending.intrinsic  # Its stubs count the typing context as an argument.
literal_intrinsic = intrinsic(prefer_literal=True)

_FLOATS = ir.VectorType(ir.FloatType(), LANES)
_INTS = ir.VectorType(ir.IntType(32), LANES)
_BITS = ir.VectorType(ir.IntType(1), LANES)
_BLOCK = ir.VectorType(ir.FloatType(), BLOCK)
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
def minimum(_: Any, a: Any, b: Any) -> Any:
    """The smaller of a and b; b if either is NaN."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.select(builder.fcmp_ordered("<", *args), *args)

    return _lanes(_lanes, _lanes), emit


@intrinsic
def sqrt(_: Any, x: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind, name = ir.FunctionType(_FLOATS, [_FLOATS]), f"llvm.sqrt.v{LANES}f32"
        return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), args)

    return _lanes(_lanes), emit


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
def across(_: Any, x: Any) -> Any:
    """The sum of all lanes."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        total, size = args[0], LANES
        while size := size // 2:
            order = ir.VectorType(ir.IntType(32), size)
            halves = (order(list(range(at, at + size))) for at in (0, size))
            total = builder.fadd(*(builder.shuffle_vector(total, total, half) for half in halves))
        return builder.extract_element(total, cgutils.int32_t(0))

    return types.float32(_lanes), emit


@intrinsic
def load_at(_: Any, line: Any, at: Any) -> Any:
    """line[at : at + LANES], which must be contiguous."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(_address(context, builder, line, args[0], args[1:], _FLOATS), align=4)

    return _lanes(line, types.intp), emit


@intrinsic
def store_at(_: Any, line: Any, at: Any, value: Any) -> Any:
    """line[at : at + LANES] = value, where that is contiguous."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[2], _address(context, builder, line, args[0], args[1:2], _FLOATS), 4)

    return types.void(line, types.intp, _lanes), emit


def _plus(builder: Any, at: Any, by: int) -> Any:
    return builder.add(at, at.type(by))


def _transpose(builder: Any, sources: list[Any], targets: list[Any]) -> None:
    side = len(sources)
    half, order = side // 2, ir.VectorType(ir.IntType(32), side)
    row = ir.VectorType(ir.FloatType(), side).as_pointer()
    zips = [order([at + k // 2 + k % 2 * side for k in range(side)]) for at in (0, half)]
    rows = [builder.load(builder.bitcast(source, row), align=4) for source in sources]
    for _ in range(side.bit_length() - 1):  # log₂(side) perfect shuffles make a transpose.
        rows = [builder.shuffle_vector(*rows[k::half], z) for k in range(half) for z in zips]
    for column, target in zip(rows, targets, strict=True):
        builder.store(column, builder.bitcast(target, row), align=4)


@literal_intrinsic
def transpose_block(_: Any, source: Any, target: Any, i: Any, j: Any, side: Any) -> Any:
    """Copy the square at (i, j) from contiguous rows to contiguous columns."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        down = [[_plus(builder, args[2], k), args[3]] for k in range(side.literal_value)]
        along = [[args[2], _plus(builder, args[3], k)] for k in range(side.literal_value)]
        sources = [_address(context, builder, source, args[0], at, _BLOCK) for at in down]
        targets = [_address(context, builder, target, args[1], at, _BLOCK) for at in along]
        _transpose(builder, sources, targets)

    return types.void(source, target, types.intp, types.intp, side), emit


@literal_intrinsic
def gather_block(_: Any, table: Any, index: Any, tile: Any, lane: Any, row: Any, side: Any) -> Any:
    """tile[row + j, lane + i] = table[index[lane + i], row + j], for i and j below `side`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        sources, targets = [], []
        for k in range(side.literal_value):
            at = [_plus(builder, args[3], k)]
            chosen = builder.load(_address(context, builder, index, args[1], at, cgutils.intp_t))
            sources.append(_address(context, builder, table, args[0], [chosen, args[4]], _BLOCK))
            at = [_plus(builder, args[4], k), args[3]]
            targets.append(_address(context, builder, tile, args[2], at, _BLOCK))
        _transpose(builder, sources, targets)

    return types.void(table, index, tile, types.intp, types.intp, side), emit


@intrinsic
def add_block(_: Any, source: Any, i: Any, target: Any, j: Any, at: Any) -> Any:
    """target[j, at : at + BLOCK] += source[i, at : at + BLOCK]."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        term = _address(context, builder, source, args[0], [args[1], args[4]], _BLOCK)
        total = _address(context, builder, target, args[2], [args[3], args[4]], _BLOCK)
        builder.store(builder.fadd(*(builder.load(p, align=4) for p in (term, total))), total, 4)

    return types.void(source, types.intp, target, types.intp, types.intp), emit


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
