"""Single machine operations that Numba does not expose."""

import sys
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

I8, I32, I64 = ir.IntType(8), ir.IntType(32), ir.IntType(64)
CACHE_LINE_BYTES = 64


def operation(result: Any, *parameters: Any) -> Callable[[Callable[..., Any]], Any]:
    """Make an intrinsic from a function of (IR builder, *IR values).

    A parameter of type `None` is an array, and arrives as the pointer to its data.
    """

    def decorate(emit: Callable[..., Any]) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            operands = [
                context.make_array(actual)(context, builder, value).data if declared is None else value
                for declared, actual, value in zip(parameters, signature.args, values, strict=True)
            ]
            value = emit(builder, *operands)
            return context.get_dummy_value() if result is types.void else value

        def typed(*actual: Any) -> Any:
            return result(*(declared or each for declared, each in zip(parameters, actual, strict=True))), generate

        # Numba reads the number of arguments from the Python signature.
        by_arity: list[Callable[..., Any]] = [
            lambda _, a: typed(a),
            lambda _, a, b: typed(a, b),
            lambda _, a, b, c: typed(a, b, c),
        ]
        definition = by_arity[len(parameters) - 1]
        definition.__name__, definition.__module__, definition.__doc__ = emit.__name__, emit.__module__, emit.__doc__
        return intrinsic(definition)

    return decorate


def call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    """Call a function of LLVM or of the C library."""
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(builder.module.globals.get(name) or ir.Function(builder.module, kind, name), arguments)


def broadcast(builder: Any, value: Any, lanes: int) -> Any:
    first = builder.insert_element(ir.Constant(ir.VectorType(value.type, lanes), ir.Undefined), value, I32(0))
    return builder.shuffle_vector(first, first, ir.Constant(ir.VectorType(I32, lanes), [0] * lanes))


@operation(types.uint64, types.uint64, types.uint64)
def multiply_high(builder: Any, a: Any, b: Any) -> Any:
    """The upper 64 bits of a product."""
    wide = ir.IntType(128)
    return builder.trunc(builder.lshr(builder.mul(builder.zext(a, wide), builder.zext(b, wide)), wide(64)), I64)


@operation(types.int64, types.uint64)
def trailing_zeros(builder: Any, value: Any) -> Any:
    return builder.cttz(value, ir.IntType(1)(0))


@operation(types.uint32, types.float32)
def float_bits(builder: Any, value: Any) -> Any:
    return builder.bitcast(value, I32)


@operation(types.int64, None, types.int64, types.int64)
def synchronize(builder: Any, counters: Any, index: Any, amount: Any) -> Any:
    """Add to an element atomically, and return its old value. Who observes the sum also sees earlier writes."""
    return builder.atomic_rmw("add", builder.gep(counters, [index]), amount, "seq_cst")


@operation(types.int64, None, types.int64)
def observe(builder: Any, counters: Any, index: Any) -> Any:
    return builder.load_atomic(builder.gep(counters, [index]), "acquire", 8)


@operation(types.int64, None, types.int64, types.int64)
def exchange(builder: Any, counters: Any, index: Any, value: Any) -> Any:
    """Replace an element atomically, and return its old value."""
    return builder.atomic_rmw("xchg", builder.gep(counters, [index]), value, "acquire")


@operation(types.void, None, types.int64, types.int64)
def publish(builder: Any, counters: Any, index: Any, value: Any) -> None:
    """Set an element. Who observes the value also sees earlier writes."""
    builder.store_atomic(value, builder.gep(counters, [index]), "release", 8)


@operation(types.void, types.boolean)
def give_way(builder: Any, wanted: Any) -> None:
    """Let another thread have this core."""
    name = "SwitchToThread" if sys.platform == "win32" else "sched_yield"
    with builder.if_then(wanted):
        call(builder, name, I32)


@operation(types.uint64, None, types.int64)
def load_word(builder: Any, data: Any, index: Any) -> Any:
    """Eight bytes from any position of a byte array. They must all lie inside it."""
    return builder.load(builder.bitcast(builder.gep(data, [index]), I64.as_pointer()), align=1)


@operation(types.uint64, None, types.int64, types.uint8)
def equal_bytes(builder: Any, data: Any, index: Any, byte: Any) -> Any:
    """A bit for each of the 64 bytes from `index` on that equals `byte`. They must all lie inside the array."""
    block = builder.load(builder.bitcast(builder.gep(data, [index]), ir.VectorType(I8, 64).as_pointer()), align=1)
    return builder.bitcast(builder.icmp_unsigned("==", block, broadcast(builder, byte, 64)), I64)


@operation(types.void, None, types.int64, types.uint64)
def store_word(builder: Any, data: Any, index: Any, word: Any) -> None:
    builder.store(word, builder.bitcast(builder.gep(data, [index]), I64.as_pointer()), align=1)


def _emit_prefetch(builder: Any, data: Any, index: Any, for_writing: bool) -> None:
    address = builder.bitcast(builder.gep(data, [index]), I8.as_pointer())
    call(builder, "llvm.prefetch.p0", ir.VoidType(), address, I32(int(for_writing)), I32(3), I32(1))


@operation(types.void, None, types.int64)
def prefetch(builder: Any, data: Any, index: Any) -> None:
    """Start loading an element's cache line. Any index is safe."""
    _emit_prefetch(builder, data, index, for_writing=False)


@operation(types.void, None, types.int64)
def prefetch_to_write(builder: Any, data: Any, index: Any) -> None:
    """Like `prefetch`, and also start taking the line from the other cores, so that a store need not wait."""
    _emit_prefetch(builder, data, index, for_writing=True)


@operation(types.void, None, None, types.int64)
def copy_cache_line(builder: Any, source: Any, target: Any, index: Any) -> None:
    """Fill the cache line that starts at target[index] from source[index] on, without reading it or caching it.

    Other cores see it after this thread's next atomic operation, such as taking the GIL.
    """
    line = ir.VectorType(I32, CACHE_LINE_BYTES // 4).as_pointer()
    origin, destination = (builder.bitcast(builder.gep(data, [index]), line) for data in (source, target))
    store = builder.store(builder.load(origin, align=1), destination, align=CACHE_LINE_BYTES)
    store.set_metadata("nontemporal", builder.module.add_metadata([I32(1)]))
