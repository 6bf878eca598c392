"""Vector instructions for the kernel, in LLVM's portable types where that is as fast.

Numba does not vectorise a resize by itself. Each function here works on 16 pixels of four bytes,
which LLVM turns into whatever the host has. None of them checks an address: `kernel.py` does.
"""

import sys
from collections.abc import Callable
from typing import Any

from llvmlite import binding, ir
from numba import config, types
from numba.core import cgutils
from numba.extending import intrinsic

LANES = 16
FRACTION_BITS = 22
"""The precision of Pillow's weights."""

HAS_PERMUTES = bool(
    config.ENABLE_AVX
    and config.CPU_NAME is None
    and config.CPU_FEATURES is None
    and "+avx512f" in binding.get_host_cpu_features().flatten().split(",")
)
"""Whether `permute_channel` can be used. It alone needs AVX-512."""

_INT = ir.IntType(32)
_VECTOR = ir.VectorType(_INT, LANES)
_SHIFTS = (0, 8, 16, 24) if sys.byteorder == "little" else (24, 16, 8, 0)


def _instruction(count: int) -> Callable[[Callable[..., None]], Any]:
    """Make a function that emits code callable from Numba, with a tuple of `count` integers."""

    def decorate(emit: Callable[..., None]) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
            emit(builder, *cgutils.unpack_tuple(builder, arguments[0]))

        def typed(context: Any, integers: Any) -> Any:
            return types.void(types.UniTuple(types.int64, count)), generate

        return intrinsic(typed)

    return decorate


def _at(builder: Any, address: Any, kind: Any, index: Any = None) -> Any:
    pointer = builder.inttoptr(address, kind.as_pointer())
    if index is None:
        return pointer
    return builder.gep(pointer, [address.type(index) if isinstance(index, int) else index])


def _all(value: int) -> Any:
    return ir.Constant(_VECTOR, [value] * LANES)


def _shuffle(builder: Any, first: Any, second: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.Constant(_VECTOR, lanes))


def _spread(builder: Any, value: Any) -> Any:
    vector = builder.insert_element(_all(0), value, _INT(0))
    return _shuffle(builder, vector, vector, [0] * LANES)


def _pointer(context: Any, address: Any, kind: Any) -> Any:
    """An address as a pointer to elements of a NumPy type."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(signature.return_type))

    return types.CPointer(kind.dtype)(types.int64, kind), generate


pointer: Any = intrinsic(_pointer)


@_instruction(1)
def prefetch(builder: Any, address: Any) -> None:
    """Begin to read a cache line."""
    line = _at(builder, address, ir.IntType(8))
    kind = ir.FunctionType(ir.VoidType(), [line.type, _INT, _INT, _INT])
    function = builder.module.declare_intrinsic("llvm.prefetch", [line.type], kind)
    builder.call(function, [line, _INT(0), _INT(2), _INT(1)])


@_instruction(5)
def blend(builder: Any, target: Any, rows: Any, offset: Any, weights: Any, taps: Any) -> None:
    """Store the weighted sum of the pixels at `offset` in `taps` rows, rounded as Pillow does.

    `rows` points to the rows' addresses, and `weights` to as many 32-bit weights.
    """
    sums = [cgutils.alloca_once_value(builder, _all(1 << FRACTION_BITS - 1)) for _ in range(3)]
    with cgutils.for_range(builder, taps) as loop:
        row = builder.load(_at(builder, rows, rows.type, loop.index))
        pixels = builder.load(_at(builder, builder.add(row, offset), _VECTOR), align=1)
        weight = _spread(builder, builder.load(_at(builder, weights, _INT, loop.index)))
        for total, shift in zip(sums, _SHIFTS, strict=False):
            channel = builder.and_(builder.lshr(pixels, _all(shift)), _all(255))
            builder.store(builder.add(builder.load(total), builder.mul(channel, weight)), total)
    result = builder.shl(_all(255), _all(_SHIFTS[3]))
    for total, shift in zip(sums, _SHIFTS, strict=False):
        value = builder.ashr(builder.load(total), _all(FRACTION_BITS))
        value = builder.select(builder.icmp_signed("<", value, _all(0)), _all(0), value)
        value = builder.select(builder.icmp_signed(">", value, _all(255)), _all(255), value)
        result = builder.or_(result, builder.shl(value, _all(shift)))
    builder.store(result, _at(builder, target, _VECTOR), align=1)


@_instruction(4)
def transpose(builder: Any, targets: Any, target_offset: Any, rows: Any, offset: Any) -> None:
    """Transpose 16 by 16 pixels. `rows` and `targets` each point to the addresses of 16 rows."""

    def place(table: Any, number: int, start: Any) -> Any:
        row = builder.load(_at(builder, table, table.type, number))
        return _at(builder, builder.add(row, start), _VECTOR)

    vectors = [builder.load(place(rows, number, offset), align=1) for number in range(LANES)]
    for bit in (1, 2, 4, 8):  # exchange this bit of the row's number with that of the lane's
        low = [LANES + lane - bit if lane & bit else lane for lane in range(LANES)]
        high = [LANES + lane if lane & bit else lane + bit for lane in range(LANES)]
        for number in range(LANES):
            if not number & bit:
                pair = vectors[number], vectors[number + bit]
                vectors[number] = _shuffle(builder, *pair, low)
                vectors[number + bit] = _shuffle(builder, *pair, high)
    for number, vector in enumerate(vectors):
        builder.store(vector, place(targets, number, target_offset), align=1)


@_instruction(5)
def permute_channel(
    builder: Any, target: Any, row: Any, vectors: Any, shift: Any, table: Any
) -> None:
    """Put one channel of a row through a table of 256 four-byte values, held in registers."""
    if not HAS_PERMUTES:
        return
    kind = ir.FunctionType(_VECTOR, [_VECTOR] * 3)
    permute = cgutils.get_or_insert_function(
        builder.module, kind, "llvm.x86.avx512.vpermi2var.d.512"
    )
    parts = [builder.load(_at(builder, table, _VECTOR, part), align=1) for part in range(16)]
    shift = _spread(builder, builder.trunc(shift, _INT))
    with cgutils.for_range(builder, vectors) as loop:
        index = builder.lshr(builder.load(_at(builder, row, _VECTOR, loop.index), align=1), shift)
        # The low five bits choose within two registers, and the other three among the results.
        found = [builder.call(permute, [parts[at], index, parts[at + 1]]) for at in range(0, 16, 2)]
        for bit in (32, 64, 128):
            is_set = builder.icmp_unsigned("!=", builder.and_(index, _all(bit)), _all(0))
            found = [
                builder.select(is_set, found[at + 1], found[at]) for at in range(0, len(found), 2)
            ]
        builder.store(found[0], _at(builder, target, _VECTOR, loop.index), align=1)
