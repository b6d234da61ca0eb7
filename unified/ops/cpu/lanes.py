"""Vectors for compiled kernels. Numba's own vectoriser keeps a running total in memory; these stay in registers.

A kernel is given `lanes`, a tuple of zeros. Its type is that of the elements, and it has one for every 4 of them.
"""

import operator
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

_GROUP, _WORD = 4, ir.IntType(32)


def lanes_for(element: np.dtype, width: int) -> tuple[Any, ...]:
    """Returns the `lanes` of a vector of 4, 16 or 64 elements, whichever suits rows of this width."""
    return (element.type(0),) * (16 if width > 32 else 4 if width > 4 else 1)


def round_down_to_lanes(width: int) -> int:
    """Returns the length of the longest such vector that a row fills, or else of the shortest."""
    return 64 if width >= 64 else 16 if width >= 16 else 4


class Vector(types.Type):
    def __init__(self, element: Any, count: int) -> None:
        super().__init__(f"Vector({element}, {count})")
        self.element, self.count = element, count

    @classmethod
    def of(cls, lanes: Any) -> "Vector":
        return cls(lanes.dtype, _GROUP * lanes.count)

    @property
    def suffix(self) -> str:
        return f"v{self.count}f{self.element.bitwidth}"


@register_model(Vector)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, ir.VectorType(manager.lookup(vector.element).get_value_type(), vector.count))


def _call(builder: Any, name: str, result: Any, *args: Any, **flags: Any) -> Any:
    signature = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args, **flags)


def _spread(builder: Any, value: Any, count: int) -> Any:
    first = builder.insert_element(ir.Constant(ir.VectorType(value.type, count), None), value, _WORD(0))
    return builder.shuffle_vector(first, first, ir.Constant(ir.VectorType(_WORD, count), None))


def _mask(builder: Any, count: Any, lanes: int) -> Any:
    indices = ir.Constant(ir.VectorType(_WORD, lanes), [_WORD(lane) for lane in range(lanes)])
    return builder.icmp_signed("<", indices, _spread(builder, builder.trunc(count, _WORD), lanes))


@intrinsic
def span(_context: Any, lanes: Any) -> Any:
    """Returns how many elements a vector has."""
    count = Vector.of(lanes).count
    return types.int64(lanes), lambda *_: ir.IntType(64)(count)


@intrinsic
def splat(_context: Any, lanes: Any, value: Any) -> Any:
    """Returns a vector with `value` in every element."""
    vector = Vector.of(lanes)
    return vector(lanes, vector.element), lambda _, builder, __, args: _spread(builder, args[1], vector.count)


@intrinsic
def load(_context: Any, lanes: Any, address: Any, count: Any) -> Any:
    """Loads at most `count` elements from an integer address, and then zeros. Nothing after them is touched."""
    vector = Vector.of(lanes)

    def build(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        vector_type = context.get_value_type(vector)
        at, result = builder.inttoptr(args[1], vector_type.as_pointer()), cgutils.alloca_once(builder, vector_type)
        with builder.if_else(builder.icmp_signed(">=", args[2], args[2].type(vector.count))) as (whole, part):
            with whole:
                builder.store(builder.load(at, align=1), result)
            with part:
                arguments = at, _WORD(1), _mask(builder, args[2], vector.count), ir.Constant(vector_type, None)
                builder.store(_call(builder, f"llvm.masked.load.{vector.suffix}.p0", vector_type, *arguments), result)
        return builder.load(result)

    return vector(lanes, types.int64, types.int64), build


@intrinsic
def prefetch_vector(_context: Any, lanes: Any, address: Any) -> Any:
    """Asks for as many cache lines as a vector fills, from an integer address on. Any address is safe."""
    vector = Vector.of(lanes)

    def build(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        for offset in range(0, vector.count * vector.element.bitwidth // 8, 64):
            line = builder.inttoptr(builder.add(args[1], args[1].type(offset)), cgutils.voidptr_t)
            _call(builder, "llvm.prefetch.p0", ir.VoidType(), line, _WORD(0), _WORD(3), _WORD(1))
        return context.get_dummy_value()

    return types.void(lanes, types.int64), build


@intrinsic
def store(_context: Any, address: Any, vector: Any, count: Any) -> Any:
    """Stores at most the vector's first `count` elements at an integer address."""

    def build(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        at = builder.inttoptr(args[0], args[1].type.as_pointer())
        with builder.if_else(builder.icmp_signed(">=", args[2], args[2].type(vector.count))) as (whole, part):
            with whole:
                builder.store(args[1], at, align=1)
            with part:
                arguments = args[1], at, _WORD(1), _mask(builder, args[2], vector.count)
                _call(builder, f"llvm.masked.store.{vector.suffix}.p0", ir.VoidType(), *arguments)
        return context.get_dummy_value()

    return types.void(types.int64, vector, types.int64), build


@intrinsic
def total(_context: Any, vector: Any) -> Any:
    """Returns the sum of a vector's elements."""

    def build(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        element, name = args[0].type.element, f"llvm.vector.reduce.fadd.{vector.suffix}"
        return _call(builder, name, element, element(-0.0), args[0], fastmath=("reassoc",))

    return vector.element(vector), build


@intrinsic
def if_positive(_context: Any, test: Any, chosen: Any, otherwise: Any) -> Any:
    """Returns `chosen` in the elements where `test` is positive, and `otherwise` in the rest."""

    def build(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        return builder.select(builder.fcmp_ordered(">", args[0], ir.Constant(args[0].type, None)), *args[1:])

    return test(test, test, test), build


@intrinsic
def nonzero_bits(_context: Any, vector: Any) -> Any:
    """Returns, for a vector of 64 elements, an integer whose bit k is set unless element k is zero."""

    def build(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        flags = builder.fcmp_unordered("!=", args[0], ir.Constant(args[0].type, None))
        return builder.bitcast(flags, ir.IntType(64))

    return types.int64(vector), build


@intrinsic
def lowest_bit(_context: Any, bits: Any) -> Any:
    """Returns the position of the lowest bit that is set. There must be one."""
    return types.int64(types.int64), lambda _, builder, __, args: builder.cttz(args[0], cgutils.true_bit)


def _define(symbol: Any, instruction: str) -> None:
    @type_callable(symbol)
    def find_type(_context: Any) -> Any:
        return lambda left, right: left if isinstance(left, Vector) and left == right else None

    @lower_builtin(symbol, Vector, Vector)
    def build(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        return getattr(builder, instruction)(*args, flags=("contract",))


_define(operator.add, "fadd")
_define(operator.sub, "fsub")
_define(operator.mul, "fmul")
_define(operator.truediv, "fdiv")
