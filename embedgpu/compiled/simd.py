"""A vector of 16 floats for compiled code. LLVM maps it to the processor's own registers.

Rows are padded to whole vectors, so loops over a row need neither a tail nor Numba's auto-vectoriser,
whose set-up costs more than a row of 100 floats does.
"""

import math
import operator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core.codegen import get_host_cpu_features
from numba.extending import lower_builtin, models, register_model, type_callable

from embedgpu.compiled.intrinsics import I32, broadcast, call, operation

LANES = 16
FITS_A_REGISTER = "+avx512f" in get_host_cpu_features()  # And there are 32 of those.
_VECTOR = ir.VectorType(ir.FloatType(), LANES)
_FUSABLE = ("contract",)
_ROUNDER = 1.5 * 2**23
_LOG_2_HIGH = 355 / 512  # Few enough bits that its multiples are exact.


class VectorType(types.Type):
    def __init__(self) -> None:
        super().__init__(name=f"embedgpu.float32x{LANES}")


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _VECTOR)


vector = VectorType()


def _address(builder: Any, data: Any, index: Any) -> Any:
    return builder.bitcast(builder.gep(data, [index]), _VECTOR.as_pointer())


def _shuffle(builder: Any, a: Any, b: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(a, b, ir.Constant(ir.VectorType(I32, len(lanes)), lanes))


def _fold(builder: Any, a: Any, b: Any, run: int, count: int) -> Any:
    """Lay `a` and `b` end to end, and add each of the first `count` lanes in even runs to its twin in the next."""
    lanes = [i // run * 2 * run + i % run for i in range(count)]
    return builder.fadd(_shuffle(builder, a, b, lanes), _shuffle(builder, a, b, [lane + run for lane in lanes]))


@operation(vector, None, types.int64)
def load(builder: Any, data: Any, index: Any) -> Any:
    """The vector that starts at a flat index of a contiguous float32 array."""
    return builder.load(_address(builder, data, index), align=4)


@operation(vector, None, types.int64, types.int64)
def load_some(builder: Any, data: Any, index: Any, count: Any) -> Any:
    """Like `load`, for a row that is not padded. It touches at most `count` floats, and the other lanes are 0."""
    lanes = ir.Constant(ir.VectorType(I32, LANES), list(range(LANES)))
    wanted = builder.icmp_signed("<", lanes, broadcast(builder, builder.trunc(count, I32), LANES))
    name, zeros = f"llvm.masked.load.v{LANES}f32.p0", ir.Constant(_VECTOR, None)
    return call(builder, name, _VECTOR, _address(builder, data, index), I32(1), wanted, zeros)


@operation(types.void, None, types.int64, vector)
def store(builder: Any, data: Any, index: Any, value: Any) -> None:
    builder.store(value, _address(builder, data, index), align=4)


@operation(vector, types.float32)
def splat(builder: Any, value: Any) -> Any:
    return broadcast(builder, value, LANES)


@operation(types.float32, vector)
def total(builder: Any, value: Any) -> Any:
    for run in (8, 4, 2, 1):
        value = _fold(builder, value, value, run, run)
    return builder.extract_element(value, I32(0))


@operation(types.void, None, types.int64, types.UniTuple(vector, 4))
def store_totals(builder: Any, data: Any, index: Any, values: Any) -> None:
    """Store the totals of four vectors side by side, at a third of the cost of four `total` calls."""
    a, b, c, d = (builder.extract_value(values, place) for place in range(4))
    sums = _fold(builder, _fold(builder, a, b, 8, 16), _fold(builder, c, d, 8, 16), 4, 16)
    sums = _fold(builder, sums, sums, 2, 8)
    sums = _fold(builder, sums, sums, 1, 4)
    builder.store(sums, builder.bitcast(builder.gep(data, [index]), sums.type.as_pointer()), align=4)


@operation(types.uint64, vector, vector)
def at_least(builder: Any, a: Any, b: Any) -> Any:
    """A bit for each lane in which a >= b."""
    return builder.zext(builder.bitcast(builder.fcmp_ordered(">=", a, b), ir.IntType(LANES)), ir.IntType(64))


@operation(vector, vector, vector, vector)
def multiply_add(builder: Any, a: Any, b: Any, c: Any) -> Any:
    """a * b + c, rounded the same way everywhere. The operators fuse only where LLVM sees fit."""
    return call(builder, f"llvm.fmuladd.v{LANES}f32", _VECTOR, a, b, c)


def _lesser(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered("<", a, b), a, b)


@operation(vector, vector, vector)
def lesser(builder: Any, a: Any, b: Any) -> Any:
    """In each lane."""
    return _lesser(builder, a, b)


@operation(types.float32, vector)
def least(builder: Any, value: Any) -> Any:
    for run in (8, 4, 2, 1):
        value = _lesser(builder, *(_shuffle(builder, value, value, list(range(at, at + run))) for at in (0, run)))
    return builder.extract_element(value, I32(0))


@operation(vector, vector)
def magnitude(builder: Any, value: Any) -> Any:
    return call(builder, f"llvm.fabs.v{LANES}f32", _VECTOR, value)


def _each_pair(builder: Any, value: Any, first: int, second: int) -> Any:
    """Rearrange each two neighbouring lanes, which hold the real and the imaginary part of a complex number."""
    return _shuffle(builder, value, value, [pair + part for pair in range(0, LANES, 2) for part in (first, second)])


@operation(vector, vector)
def conjugate(builder: Any, value: Any) -> Any:
    return builder.fmul(value, ir.Constant(_VECTOR, [1.0, -1.0] * (LANES // 2)))


@operation(vector, vector, vector)
def complex_product(builder: Any, a: Any, b: Any) -> Any:
    times_i = builder.fmul(_each_pair(builder, b, 1, 0), ir.Constant(_VECTOR, [-1.0, 1.0] * (LANES // 2)))
    return builder.fadd(
        builder.fmul(_each_pair(builder, a, 0, 0), b), builder.fmul(_each_pair(builder, a, 1, 1), times_i)
    )


@operation(vector, vector, vector)
def over_root(builder: Any, a: Any, b: Any) -> Any:
    """a / sqrt(b)."""
    return builder.fdiv(a, call(builder, f"llvm.sqrt.v{LANES}f32", _VECTOR, b))


@operation(vector, vector)
def modulus(builder: Any, value: Any) -> Any:
    """Of each complex number, in both of its lanes."""
    squares = builder.fmul(value, value)
    return call(builder, f"llvm.sqrt.v{LANES}f32", _VECTOR, builder.fadd(squares, _each_pair(builder, squares, 1, 0)))


@operation(vector, vector)
def exp(builder: Any, x: Any) -> Any:
    """To about 3e-7, with arguments held between -60 and 60. NaN stays NaN."""
    integers = ir.VectorType(I32, LANES)

    def each(value: float, kind: Any = _VECTOR) -> Any:
        return ir.Constant(kind, [value] * LANES)

    for comparison, limit in (("<", -60.0), (">", 60.0)):
        x = builder.select(builder.fcmp_ordered(comparison, x, each(limit)), each(limit), x)
    # Adding 1.5 * 2^23 leaves the nearest integer in the lowest bits.
    shifted = builder.fadd(builder.fmul(x, each(math.log2(math.e))), each(_ROUNDER))
    power = builder.fsub(shifted, each(_ROUNDER))
    for part in (_LOG_2_HIGH, math.log(2) - _LOG_2_HIGH):
        x = builder.fsub(x, builder.fmul(power, each(part), flags=_FUSABLE), flags=_FUSABLE)
    series = each(1 / math.factorial(6))
    for term in range(5, -1, -1):
        series = builder.fadd(builder.fmul(series, x, flags=_FUSABLE), each(1 / math.factorial(term)), flags=_FUSABLE)
    exponent = builder.shl(builder.add(builder.bitcast(shifted, integers), each(127, integers)), each(23, integers))
    return builder.fmul(series, builder.bitcast(exponent, _VECTOR))


@type_callable(operator.add)
@type_callable(operator.iadd)
@type_callable(operator.mul)
def _type_arithmetic(context: Any) -> Any:
    return lambda a, b: vector if a == b == vector else None


@lower_builtin(operator.add, vector, vector)
@lower_builtin(operator.iadd, vector, vector)
def _add(context: Any, builder: Any, signature: Any, operands: Any) -> Any:
    return builder.fadd(*operands, flags=_FUSABLE)


@lower_builtin(operator.mul, vector, vector)
def _multiply(context: Any, builder: Any, signature: Any, operands: Any) -> Any:
    return builder.fmul(*operands, flags=_FUSABLE)
