"""Counter-based random numbers, whose counter encodes the seed, listener, purpose, model, block and draw index.

The generator is SplitMix64 (Steele, Lea & Flood 2014), whose n-th output can be computed directly.
"""

import hashlib
import json
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types

from cpbatch.numeric.jit import jit_helper
from cpbatch.numeric.simd import (
    FLOAT_VECTOR,
    INTEGER_VECTOR,
    LANES,
    Lanes,
    broadcast,
    define_primitive,
    emit_splat,
    lanes_type,
    where,
)

RESTART_STREAM, REPLICATE_STREAM, SHAPE_STREAM, GOODNESS_STREAM = range(4)  # Values of `purpose`.
_WORD_COUNT = LANES // 2  # Each 64-bit output supplies two lanes.


def derive_listener_seed(seed: int, key: Sequence[str | None]) -> int:
    """Hash `seed` and `key` to a listener's base counter: a signed 63-bit integer, so offsets cannot overflow int64."""
    digest = hashlib.blake2b(json.dumps([seed, *key]).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True) >> 1


@jit_helper
def get_stream_address(seed: int, purpose: int, model: int, block: int) -> int:
    """Return the first counter of a stream of 2^30 draws. Requires `purpose` < 8, `model` < 16 and `block` < 2^24."""
    return seed + ((((purpose << 4 | model) << 24) | block) << 30)


def _emit_uniform(builder: Any, address: Any) -> Any:
    word_vector = ir.VectorType(ir.IntType(64), _WORD_COUNT)

    def splat_constant(value: int) -> Any:
        return word_vector([value] * _WORD_COUNT)

    gamma = 0x9E3779B97F4A7C15
    initial_state = builder.mul(address, address.type(gamma * _WORD_COUNT % 2**64))
    z = builder.add(
        emit_splat(builder, initial_state, _WORD_COUNT),
        word_vector([gamma * (n + 1) % 2**64 for n in range(_WORD_COUNT)]),
    )
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        z = builder.mul(builder.xor(z, builder.lshr(z, splat_constant(shift))), splat_constant(factor))
    z = builder.xor(z, builder.lshr(z, splat_constant(31)))
    bits = builder.lshr(builder.bitcast(z, INTEGER_VECTOR), INTEGER_VECTOR([8] * LANES))
    return builder.fmul(builder.sitofp(bits, FLOAT_VECTOR), FLOAT_VECTOR([2.0**-24] * LANES))


# Returns the draw for a counter value: one number in [0, 1) per lane.
draw_uniform: Callable[[int], Lanes] = define_primitive(lanes_type(types.int64), _emit_uniform)


@jit_helper
def draw_binomial(trial_count: int, rate: Lanes, address: int) -> Lanes:
    """Return one binomial count per lane, using `trial_count` draws starting at the counter `address`."""
    count = broadcast(0.0)
    for n in range(trial_count):
        count += where(draw_uniform(address + n) < rate, 1.0, 0.0)
    return count
