"""A numba type for one float32 of each of `WIDTH` sequences, held in two vector registers.

numba's own vectoriser keeps a product's sums in memory and stops at a call to exp. With LLVM's
vector type the sums stay in registers, and LLVM lowers it for any processor.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

WIDTH = 32 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 16
_FLOATS, _INTEGERS = (ir.VectorType(kind, WIDTH) for kind in (ir.FloatType(), ir.IntType(32)))
# Lets a product and a sum fuse. Nothing is reordered, and NaN stays NaN.
_FUSING = ("contract",)


class _Lanes(types.Type):
    pass


LANES = _Lanes("Lanes")
register_model(_Lanes)(lambda manager, kind: models.PrimitiveModel(manager, kind, _FLOATS))


def _spread(context: Any, builder: Any, value: Any, kind: Any) -> Any:
    """A plain number goes into every lane."""
    if kind == LANES:
        return value
    number = context.cast(builder, value, kind, types.float32)
    first = builder.insert_element(_FLOATS(ir.Undefined), number, ir.IntType(32)(0))
    return builder.shuffle_vector(first, first, _INTEGERS(None))


def _lanewise(emit: Callable[..., Any]) -> Any:
    """A function of two lanes or numbers, from the instructions that `emit` builds."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pairs = zip(values, signature.args, strict=True)
        return emit(builder, *(_spread(context, builder, *pair) for pair in pairs))

    return intrinsic(lambda _, first, second: (LANES(first, second), generate))


def _define(symbol: Any, instruction: str) -> None:
    apply = _lanewise(lambda builder, a, b: getattr(builder, instruction)(a, b, flags=_FUSING))
    overload(symbol)(lambda a, b: (lambda a, b: apply(a, b)) if LANES in (a, b) else None)


_define(operator.add, "fadd")
_define(operator.sub, "fsub")
_define(operator.mul, "fmul")
_define(operator.truediv, "fdiv")
greater = _lanewise(lambda builder, a, b: builder.select(builder.fcmp_ordered("<", a, b), b, a))
lesser = _lanewise(lambda builder, a, b: builder.select(builder.fcmp_ordered(">", a, b), b, a))
# 1 where it holds, and 0 elsewhere.
at_most = _lanewise(lambda builder, a, b: builder.uitofp(builder.fcmp_ordered("<=", a, b), _FLOATS))


def _times_two_to(builder: Any, value: Any, biased_power: Any) -> Any:
    """The power lies in the last bits of its float, from where a shift makes it an exponent."""
    bits = builder.shl(builder.bitcast(biased_power, _INTEGERS), _INTEGERS([23] * WIDTH))
    return builder.fmul(value, builder.bitcast(bits, _FLOATS), flags=_FUSING)


times_two_to = _lanewise(_times_two_to)


def _address(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    array = context.make_array(signature.args[0])(context, builder, values[0])
    row = context.cast(builder, values[1], signature.args[1], types.intp)
    return builder.gep(builder.bitcast(array.data, _FLOATS.as_pointer()), [row])


@intrinsic
def load(_: Any, rows: Any, row: Any) -> Any:
    """From a contiguous float32 array whose last axis is the lanes, by the flat row number."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load(_address(context, builder, signature, values), align=4)

    return LANES(rows, row), generate


@intrinsic
def store(_: Any, rows: Any, row: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        lanes = _spread(context, builder, values[2], signature.args[2])
        builder.store(lanes, _address(context, builder, signature, values), align=4)
        return context.get_dummy_value()

    return types.void(rows, row, value), generate


@intrinsic
def spread(_: Any, number: Any) -> Any:
    return LANES(number), lambda context, builder, _, x: _spread(context, builder, x[0], number)


@intrinsic
def total(_: Any, lanes: Any) -> Any:
    """The sum over the lanes."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        kind = ir.FunctionType(ir.FloatType(), [ir.FloatType(), _FLOATS])
        name = f"llvm.vector.reduce.fadd.v{WIDTH}f32"
        function = cgutils.get_or_insert_function(builder.module, kind, name)
        return builder.call(function, [ir.FloatType()(-0.0), values[0]], fastmath=("reassoc",))

    return types.float32(lanes), generate


# For the kernel's inner functions. They allocate nothing, so they need no reference counts.
inner: Any = njit(_nrt=False, forceinline=True, no_cpython_wrapper=True, error_model="numpy")

# Past this, exp leaves the normal numbers of float32.
FURTHEST = 87.0
# Adding this rounds a float32 to a whole number, and biases it as an exponent is.
_ROUNDING = 1.5 * 2**23 + 127


@inner
def exp(x: Any) -> Any:
    """As 2ⁿ·exp(r) with |r| < 0.35, where seven terms of the series are within 2e-7."""
    x = lesser(greater(x, -FURTHEST), FURTHEST)
    biased = x * (1 / math.log(2)) + _ROUNDING
    r = x - (biased - _ROUNDING) * math.log(2)
    series = 1 + r * (1 + r * (1 / 2 + r * (1 / 6 + r * (1 / 24 + r * (1 / 120 + r * (1 / 720))))))
    return times_two_to(series, biased)


@inner
def sigmoid(x: Any) -> Any:
    return 1 / (1 + exp(x * -1))


@inner
def tanh(x: Any) -> Any:
    return 2 / (1 + exp(x * -2)) - 1
