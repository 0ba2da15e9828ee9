"""SIMD types and maths for kernels: eight float32 lanes, so that a scalar formula compiles to vector code.

A lane holds one restart or one simulated listener. Lanes are independent, so results do not depend on how work is
grouped. Numba does not auto-vectorise these loops; LLVM maps this type to the processor's vector registers.

With 16-element registers, a loop can process two positions per iteration. A `Wide` value holds the lanes of
`WIDE_FACTOR` adjacent positions. It supports the same operations, and `Lanes` operands are broadcast to each position.

LLVM has no vector exp, log or sine, so these are implemented with float32 bit operations and polynomials.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from llvmlite import binding, ir
from numba import types
from numba.extending import intrinsic, lower_builtin, lower_cast, models, register_model, type_callable

from cpbatch.numeric.jit import jit_helper
from cpbatch.numeric.numba_internals import UNSAFE_CONVERSION, emit_function_call

LANES = 8
WIDE_FACTOR = 2 if binding.get_host_cpu_features().get("avx512f") else 1


class Mask(Protocol):
    """One boolean per lane."""

    def __and__(self, other: Mask) -> Mask: ...
    def __or__(self, other: Mask) -> Mask: ...
    def __invert__(self) -> Mask: ...


class Lanes(Protocol):
    """One float32 per lane. Scalar operands are broadcast to all lanes."""

    def __add__(self, other: Value) -> Lanes: ...
    def __radd__(self, other: Value) -> Lanes: ...
    def __sub__(self, other: Value) -> Lanes: ...
    def __rsub__(self, other: Value) -> Lanes: ...
    def __mul__(self, other: Value) -> Lanes: ...
    def __rmul__(self, other: Value) -> Lanes: ...
    def __truediv__(self, other: Value) -> Lanes: ...
    def __rtruediv__(self, other: Value) -> Lanes: ...
    def __neg__(self) -> Lanes: ...
    def __lt__(self, other: Value) -> Mask: ...
    def __le__(self, other: Value) -> Mask: ...
    def __gt__(self, other: Value) -> Mask: ...
    def __ge__(self, other: Value) -> Mask: ...


type Wide = Lanes
type Value = Lanes | float
type Emitter = Callable[..., Any]

FLOAT_VECTOR = ir.VectorType(ir.FloatType(), LANES)
INTEGER_VECTOR = ir.VectorType(ir.IntType(32), LANES)


class LanesType(types.Type):  # type: ignore[misc]
    """Numba's type for `Lanes` or `Wide`."""

    def __init__(self, width: int) -> None:
        self.width = width
        super().__init__(f"lanes{width}")

    def can_convert_from(self, context: Any, other: Any) -> Any:
        is_narrower = isinstance(other, LanesType) and other.width < self.width
        return UNSAFE_CONVERSION if is_narrower or isinstance(other, types.Number) else None


class MaskType(types.Type):  # type: ignore[misc]
    """Numba's type for `Mask`."""

    def __init__(self, width: int) -> None:
        self.width = width
        super().__init__(f"mask{width}")


lanes_type, wide_type = LanesType(LANES), LanesType(WIDE_FACTOR * LANES)
for _type_class, _element_type in ((LanesType, ir.FloatType()), (MaskType, ir.IntType(1))):
    register_model(_type_class)(
        lambda manager, argument_type, element=_element_type: models.PrimitiveModel(
            manager, argument_type, ir.VectorType(element, argument_type.width)
        )
    )


def emit_shuffle(builder: Any, vector: Any, indices: Sequence[int]) -> Any:
    """Emit a vector of the elements of `vector` at `indices`."""
    return builder.shuffle_vector(vector, vector, ir.VectorType(ir.IntType(32), len(indices))(list(indices)))


def emit_splat(builder: Any, scalar: Any, count: int) -> Any:
    """Emit a vector of `count` copies of `scalar`."""
    undefined_vector = ir.VectorType(scalar.type, count)(ir.Undefined)
    initial_vector = builder.insert_element(undefined_vector, scalar, ir.IntType(32)(0))
    return builder.shuffle_vector(initial_vector, undefined_vector, ir.VectorType(ir.IntType(32), count)(None))


def _cast_scalar_to_lanes(context: Any, builder: Any, source: Any, target: Any, value: Any) -> Any:
    return emit_splat(builder, context.cast(builder, value, source, types.float32), target.width)


def _cast_lanes_to_wide(context: Any, builder: Any, source: Any, target: Any, value: Any) -> Any:
    return emit_shuffle(builder, value, [n % LANES for n in range(target.width)])


lower_cast(types.Number, LanesType)(_cast_scalar_to_lanes)
lower_cast(LanesType, LanesType)(_cast_lanes_to_wide)


def define_primitive(signature: Any, emit: Emitter) -> Any:
    """Define a kernel-callable function whose body is the LLVM IR written by `emit(builder, *arguments)`."""
    return _create_intrinsic(len(signature.args), lambda *_: signature, emit)


def define_elementwise_primitive(type_codes: str, emit: Emitter) -> Any:
    """Define a primitive for vectors of either width.

    `type_codes` has one letter for the result and one per argument: n for numbers, m for a mask, b for a boolean.
    """
    return _create_intrinsic(
        len(type_codes) - 1, lambda *argument_types: _build_signature(type_codes, argument_types), emit
    )


def _build_signature(type_codes: str, argument_types: Sequence[Any]) -> Any:
    width = max(getattr(argument_type, "width", LANES) for argument_type in argument_types)
    result_type, *parameter_types = (
        {"n": LanesType(width), "m": MaskType(width), "b": types.boolean}[type_code] for type_code in type_codes
    )
    return result_type(*parameter_types)


def _create_intrinsic(argument_count: int, get_signature: Callable[..., Any], emit: Emitter) -> Any:
    def resolve_overload(*argument_types: Any) -> Any:
        return get_signature(*argument_types), lambda context, builder, _, arguments: emit(builder, *arguments)

    # Numba infers the argument count from the function's signature, so *args cannot be used.
    return intrinsic(
        (
            lambda _, a: resolve_overload(a),
            lambda _, a, b: resolve_overload(a, b),
            lambda _, a, b, c: resolve_overload(a, b, c),
        )[argument_count - 1]
    )


def _register_operator(function: Any, type_codes: str, emit: Emitter) -> None:
    vector_class = LanesType if type_codes[1] == "n" else MaskType

    def infer_signature(*argument_types: Any) -> Any:
        is_supported = all(isinstance(argument_type, vector_class | types.Number) for argument_type in argument_types)
        return (
            _build_signature(type_codes, argument_types)
            if is_supported and any(isinstance(argument_type, vector_class) for argument_type in argument_types)
            else None
        )

    typer = (lambda a: infer_signature(a), lambda a, b: infer_signature(a, b))[len(type_codes) - 2]
    type_callable(function)(lambda context: typer)
    lower_builtin(function, *[vector_class] * (len(type_codes) - 1))(
        lambda context, builder, _, arguments: emit(builder, *arguments)
    )


def _create_arithmetic_emitter(instruction: str) -> Emitter:
    return lambda builder, a, b: getattr(builder, instruction)(a, b, flags=["contract"])


def _create_comparison_emitter(predicate: str) -> Emitter:
    return lambda builder, a, b: builder.fcmp_ordered(predicate, a, b)


def _create_select_emitter(predicate: str) -> Emitter:
    return lambda builder, a, b: builder.select(builder.fcmp_ordered(predicate, a, b), a, b)


def _create_llvm_call_emitter(name: str) -> Emitter:
    return lambda builder, a: emit_function_call(
        builder, ir.FunctionType(a.type, [a.type]), f"llvm.{name}.v{a.type.count}f32", a
    )


def _emit_blend(builder: Any, mask: Any, a: Any, b: Any) -> Any:
    # Without the fence, LLVM compiles x[i] = where(mask, y, x[i]) to a masked store, which is ten times slower on AMD.
    return _create_llvm_call_emitter("arithmetic.fence")(builder, builder.select(mask, a, b))


def _emit_any(builder: Any, mask: Any) -> Any:
    bits = builder.bitcast(mask, ir.IntType(mask.type.count))
    return builder.icmp_unsigned("!=", bits, bits.type(0))


def _emit_position_sum(builder: Any, wide_vector: Any) -> Any:
    position_vectors = (
        emit_shuffle(builder, wide_vector, range(n * LANES, (n + 1) * LANES)) for n in range(WIDE_FACTOR)
    )
    return functools.reduce(builder.fadd, position_vectors)


for _name, _instruction in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    for _prefix in ("", "i"):
        _register_operator(getattr(operator, _prefix + _name), "nnn", _create_arithmetic_emitter(_instruction))
for _name, _predicate in {"lt": "<", "le": "<=", "gt": ">", "ge": ">="}.items():
    _register_operator(getattr(operator, _name), "mnn", _create_comparison_emitter(_predicate))
_register_operator(operator.neg, "nn", ir.IRBuilder.fneg)
_register_operator(operator.and_, "mmm", ir.IRBuilder.and_)
_register_operator(operator.or_, "mmm", ir.IRBuilder.or_)
_register_operator(operator.invert, "mm", ir.IRBuilder.not_)

broadcast: Callable[[float], Lanes] = define_primitive(lanes_type(lanes_type), lambda builder, a: a)
widen: Callable[[Value], Wide] = define_primitive(wide_type(wide_type), lambda builder, a: a)
# Sums a wide value over its positions, per lane.
sum_positions: Callable[[Wide], Lanes] = define_primitive(lanes_type(wide_type), _emit_position_sum)
fabs: Callable[[Lanes], Lanes] = define_elementwise_primitive("nn", _create_llvm_call_emitter("fabs"))
sqrt: Callable[[Lanes], Lanes] = define_elementwise_primitive("nn", _create_llvm_call_emitter("sqrt"))
# Both return their second argument where the first is NaN.
minimum: Callable[[Value, Value], Lanes] = define_elementwise_primitive("nnn", _create_select_emitter("<"))
maximum: Callable[[Value, Value], Lanes] = define_elementwise_primitive("nnn", _create_select_emitter(">"))
where: Callable[[Mask, Value, Value], Lanes] = define_elementwise_primitive("nmnn", _emit_blend)
any_lane: Callable[[Mask], bool] = define_elementwise_primitive("bm", _emit_any)
get_lane: Callable[[Lanes, int], float] = define_primitive(
    types.float32(lanes_type, types.intp), ir.IRBuilder.extract_element
)
with_lane: Callable[[Lanes, int, float], Lanes] = define_primitive(
    lanes_type(lanes_type, types.intp, types.float32),
    lambda builder, vector, index, value: builder.insert_element(vector, value, index),
)


LN2 = math.log(2)
_ROUNDING_BIAS = 1.5 * 2**23  # Adding this rounds a float32 to an integer, held in the low mantissa bits.
_SQRT_HALF_BITS = 0x3F3504F3  # The float32 bit pattern of √½.


def _emit_int_bitcast(builder: Any, value: Any) -> Any:
    return builder.bitcast(value, ir.VectorType(ir.IntType(32), value.type.count))


def _emit_ldexp(builder: Any, value: Any, biased_exponent: Any) -> Any:
    bits = _emit_int_bitcast(builder, value)
    return builder.bitcast(
        builder.add(bits, builder.shl(_emit_int_bitcast(builder, biased_exponent), bits.type(23))), value.type
    )


def _emit_exponent(builder: Any, value: Any) -> Any:
    bits = _emit_int_bitcast(builder, value)
    return builder.sitofp(builder.ashr(builder.sub(bits, bits.type(_SQRT_HALF_BITS)), bits.type(23)), value.type)


def _emit_mantissa(builder: Any, value: Any) -> Any:
    bits = _emit_int_bitcast(builder, value)
    fraction = builder.and_(builder.sub(bits, bits.type(_SQRT_HALF_BITS)), bits.type(2**23 - 1))
    return builder.bitcast(builder.add(fraction, bits.type(_SQRT_HALF_BITS)), value.type)


_ldexp: Callable[[Lanes, Lanes], Lanes] = define_elementwise_primitive("nnn", _emit_ldexp)
# For positive x, x = get_mantissa(x) · 2^get_exponent(x), with the mantissa between √½ and √2.
get_exponent: Callable[[Lanes], Lanes] = define_elementwise_primitive("nn", _emit_exponent)
get_mantissa: Callable[[Lanes], Lanes] = define_elementwise_primitive("nn", _emit_mantissa)


@jit_helper
def find_best_lane(values: Lanes) -> int:
    """Return the index of the first lane with the largest of `values`."""
    best_index = 0
    for n in range(1, LANES):
        if get_lane(values, n) > get_lane(values, best_index):
            best_index = n
    return best_index


@jit_helper
def exp2(x: Lanes) -> Lanes:
    """Return 2^x for |x| ≤ 125, with a relative error of at most 3e-7."""
    biased_exponent = x + _ROUNDING_BIAS
    f = x - (biased_exponent - _ROUNDING_BIAS)
    square = f * f
    # This grouping shortens the dependency chain.
    high_order_terms = (0.24022242 + f * 0.0555073376) + square * (0.00967151798 + f * 0.00132647423)
    return _ldexp((1.0 + f * 0.693146978) + square * high_order_terms, biased_exponent)


@jit_helper
def exp(x: Lanes) -> Lanes:
    """Return e^x for |x| ≤ 86."""
    return exp2(x * (1 / LN2))


@jit_helper
def log(x: Lanes) -> Lanes:
    """Return ln x for normal positive x, with a relative error of at most 3e-7."""
    m = get_mantissa(x)
    t = (m - 1.0) / (m + 1.0)
    square = t * t
    return get_exponent(x) * LN2 + t * (2.0 + square * (0.666667761 + square * (0.399775678 + square * 0.298711189)))


@jit_helper
def sin_2pi(x: Lanes) -> Lanes:
    """Return sin 2πx for |x| < 2²², with an absolute error of at most 1e-6."""
    f = x - ((x + _ROUNDING_BIAS) - _ROUNDING_BIAS)
    square = f * f
    fourth_power = square * square
    high_order_terms = (81.5961374 - square * 76.579674) + fourth_power * (41.2036821 - square * 12.2687614)
    return f * ((6.28318279 - square * 41.3414193) + fourth_power * high_order_terms)
