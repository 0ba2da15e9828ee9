"""Parameter bounds, and clipping, filling and copying of parameter vectors."""

from typing import NamedTuple

from cpbatch.numeric.jit import jit_helper
from cpbatch.numeric.memory import VectorPointer
from cpbatch.numeric.simd import Lanes, Mask, broadcast, maximum, minimum, where

MAX_PARAMETERS = 48


class Bounds(NamedTuple):
    """The lower and upper bound of each parameter. Equal bounds fix the parameter."""

    lower: VectorPointer
    upper: VectorPointer


@jit_helper
def clip(value: Lanes, lower: Lanes, upper: Lanes) -> Lanes:
    return minimum(maximum(value, lower), upper)


@jit_helper
def clip_point(point: VectorPointer, size: int, bounds: Bounds) -> None:
    """Clip the first `size` parameters of `point` to `bounds`, in place."""
    for j in range(size):
        point[j] = clip(point[j], bounds.lower[j], bounds.upper[j])


@jit_helper
def fill_zeros(rows: VectorPointer, size: int) -> None:
    for j in range(size):
        rows[j] = broadcast(0.0)


@jit_helper
def copy_rows(source: VectorPointer, target: VectorPointer, size: int) -> None:
    for j in range(size):
        target[j] = source[j]


@jit_helper
def copy_rows_where(mask: Mask, source: VectorPointer, target: VectorPointer, size: int) -> None:
    for j in range(size):
        target[j] = where(mask, source[j], target[j])
