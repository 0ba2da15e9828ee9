"""Scratch memory for kernels, accessed through raw pointers.

Arrays pass a shape and a reference count through every call, which costs compile time and run time in small kernels.
Pointers are not bounds-checked: code that partitions a `Scratch` buffer must also compute its size.
"""

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from numpy.typing import NDArray

from cpbatch.numeric.numba_internals import emit_data_pointer, emit_stack_allocation
from cpbatch.numeric.simd import (
    FLOAT_VECTOR,
    LANES,
    WIDE_FACTOR,
    Lanes,
    Wide,
    define_primitive,
    emit_shuffle,
    lanes_type,
    wide_type,
)

type Scratch = NDArray[np.float32]


class VectorPointer(Protocol):
    """A pointer to contiguous `Lanes` values, called rows."""

    def __getitem__(self, index: int) -> Lanes: ...
    def __setitem__(self, index: int, value: Lanes) -> None: ...


class ScalarPointer(Protocol):
    """A pointer to contiguous float32 values."""

    def __getitem__(self, index: int) -> float: ...
    def __setitem__(self, index: int, value: float) -> None: ...


def allocate_scratch(row_count: int) -> Scratch:
    """Allocate `row_count` rows, aligned for vector loads. Each thread needs its own buffer."""
    buffer = allocate_buffer((row_count + WIDE_FACTOR) * LANES)
    return buffer[-buffer.ctypes.data % (4 * LANES * WIDE_FACTOR) // 4 :]


def allocate_buffer(size: int) -> Scratch:
    """Allocate `size` float32 values. Tests patch this function to detect buffer overruns."""
    return np.empty(size, np.float32)


_vector_pointer_type = types.CPointer(lanes_type)


def _define_array_pointer(_: Any, array: Any) -> Any:
    def emit_pointer(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        return builder.bitcast(emit_data_pointer(context, builder, array, arguments[0]), FLOAT_VECTOR.as_pointer())

    return _vector_pointer_type(array), emit_pointer


def _define_stack_alloc(_: Any, row_count: Any) -> Any:
    if not isinstance(row_count, types.IntegerLiteral):
        return None
    count = row_count.literal_value
    return _vector_pointer_type(row_count), lambda _, builder, *__: emit_stack_allocation(builder, FLOAT_VECTOR, count)


# Returns a pointer to the first row of a `Scratch` buffer.
get_vector_pointer: Callable[[Scratch], VectorPointer] = intrinsic(_define_array_pointer)
# Allocates a constant number of rows on the stack, valid until the calling function returns.
stack_alloc: Callable[[int], VectorPointer] = intrinsic(prefer_literal=True)(_define_stack_alloc)
# Advances a pointer by a number of rows.
offset_pointer: Callable[[VectorPointer, int], VectorPointer] = define_primitive(
    _vector_pointer_type(_vector_pointer_type, types.intp), lambda builder, rows, index: builder.gep(rows, [index])
)
# Reinterprets rows as float32 values, `LANES` per row.
view_scalars: Callable[[VectorPointer], ScalarPointer] = define_primitive(
    types.CPointer(types.float32)(_vector_pointer_type),
    lambda builder, rows: builder.bitcast(rows, FLOAT_VECTOR.element.as_pointer()),
)
# Reinterprets each `WIDE_FACTOR` rows as one wide row. The pointer's row offset in its `Scratch` buffer must be a
# multiple of `WIDE_FACTOR`.
view_wide_rows: Callable[[VectorPointer], VectorPointer] = define_primitive(
    types.CPointer(wide_type)(_vector_pointer_type),
    lambda builder, rows: builder.bitcast(rows, ir.VectorType(FLOAT_VECTOR.element, wide_type.width).as_pointer()),
)


def _emit_wide_load(builder: Any, values: Any, index: Any) -> Any:
    address = builder.gep(values, [builder.mul(index, index.type(WIDE_FACTOR))])
    scalars = builder.load(
        builder.bitcast(address, ir.VectorType(FLOAT_VECTOR.element, WIDE_FACTOR).as_pointer()), align=4
    )
    return emit_shuffle(builder, scalars, [n // LANES for n in range(wide_type.width)])


# Loads the scalars for the wide row at an index, broadcasting each to its position's lanes.
load_wide: Callable[[ScalarPointer, int], Wide] = define_primitive(
    wide_type(types.CPointer(types.float32), types.intp), _emit_wide_load
)
