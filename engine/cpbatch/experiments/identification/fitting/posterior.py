"""The log posterior of model.py and its derivatives in float32 lanes, with positions scaled to [−½, ½]."""

import math
from typing import NamedTuple

import numpy as np

from cpbatch.experiments.identification.fitting.beta_binomial import (
    MAX_PRODUCT_TRIALS,
    approximate_log_probability,
    compute_factorial_derivatives,
    compute_rising_factorial,
)
from cpbatch.experiments.identification.fitting.curves import CurveArrays
from cpbatch.experiments.identification.model import (
    BETA_POWER,
    LAPSE_LEFT,
    LAPSE_RIGHT,
    LOCATION,
    MAX_LAPSE,
    OVERDISPERSION,
    PARAMETERS,
    STANDARD_WIDTH,
    WIDTH,
)
from cpbatch.numeric.arrays import Floats, Integers
from cpbatch.numeric.bounds import Bounds, copy_rows, fill_zeros
from cpbatch.numeric.jit import jit_helper
from cpbatch.numeric.memory import (
    ScalarPointer,
    Scratch,
    VectorPointer,
    get_vector_pointer,
    offset_pointer,
    stack_alloc,
    view_scalars,
)
from cpbatch.numeric.newton import get_packed_offset
from cpbatch.numeric.simd import (
    LN2,
    Lanes,
    any_lane,
    broadcast,
    exp,
    fabs,
    get_exponent,
    get_mantissa,
    log,
    minimum,
    sin_2pi,
    where,
)

PARAMETER_COUNT = len(PARAMETERS)
PACKED_SIZE = get_packed_offset(PARAMETER_COUNT)
HIGH_LAPSE_RATE = 0.22  # Above this, the posterior is often multimodal.
_MIN_RATE = 1e-9
_LOGISTIC_WIDTH, _NORMAL_WIDTH = STANDARD_WIDTH["logistic"], STANDARD_WIDTH["normal"]


class ScaledCurves(NamedTuple):
    """`CurveArrays` in the kernels' scaled units and float32. Counts are exact up to 2²⁴."""

    offsets: Integers
    position: Scratch
    upper: Scratch
    lower: Scratch
    min_width: Floats
    is_normal: bool


def scale_curves(curves: CurveArrays) -> ScaledCurves:
    """Return `curves` in float32, with each curve's positions scaled to [−½, ½]."""
    span = curves.last_position - curves.first_position
    position = (curves.position - curves.expand_to_rows(curves.first_position)) / curves.expand_to_rows(span) - 0.5
    x, upper, lower = (values.astype(np.float32) for values in (position, curves.upper, curves.lower))
    return ScaledCurves(curves.offsets, x, upper, lower, curves.min_width / span, curves.sigmoid == "normal")


def to_input_units(curves: CurveArrays, points: Floats) -> Floats:
    """Return `points`, with shape (curve, point, parameter), converted from scaled units to those of the input."""
    first_position, span = curves.first_position[:, None], (curves.last_position - curves.first_position)[:, None]
    points = points.copy()
    points[..., LOCATION] = first_position + (points[..., LOCATION] + 0.5) * span
    points[..., WIDTH] *= span
    return points


class CurveView(NamedTuple):
    """A view of one curve: rows `begin:end` of the arrays."""

    position: ScalarPointer
    upper: ScalarPointer
    lower: ScalarPointer
    begin: int
    end: int
    min_width: float
    flat_prior_end: float  # The width above which the prior density decreases.
    is_normal: bool


@jit_helper
def get_curve_view(curves: ScaledCurves, curve_index: int) -> CurveView:
    position, upper = view_scalars(get_vector_pointer(curves.position)), view_scalars(get_vector_pointer(curves.upper))
    lower, min_width = view_scalars(get_vector_pointer(curves.lower)), curves.min_width[curve_index]
    flat_prior_end = 2 * min_width if min_width > 0.5 else 1.0
    return CurveView(
        position,
        upper,
        lower,
        curves.offsets[curve_index],
        curves.offsets[curve_index + 1],
        min_width,
        flat_prior_end,
        curves.is_normal,
    )


@jit_helper
def count_curve_responses(curve: CurveView) -> tuple[float, float]:
    """Return the total counts of the upper and the lower label in `curve`."""
    upper = lower = 0.0
    for i in range(curve.begin, curve.end):
        upper, lower = upper + curve.upper[i], lower + curve.lower[i]
    return upper, lower


@jit_helper
def set_parameter_bounds(curve: CurveView, bounds: Bounds) -> None:
    """Set `bounds` to the support of the prior, reduced by a small margin."""
    bounds.lower[LOCATION], bounds.upper[LOCATION] = broadcast(-0.999), broadcast(0.999)
    bounds.lower[WIDTH], bounds.upper[WIDTH] = (
        broadcast(1.002 * curve.min_width),
        broadcast(2.998 * curve.flat_prior_end),
    )
    bounds.lower[LAPSE_LEFT] = bounds.lower[LAPSE_RIGHT] = bounds.lower[OVERDISPERSION] = broadcast(0.0)
    bounds.upper[LAPSE_LEFT] = bounds.upper[LAPSE_RIGHT] = broadcast(MAX_LAPSE)
    bounds.upper[OVERDISPERSION] = broadcast(0.995)


@jit_helper
def evaluate_sigmoid(z: Lanes, is_normal: bool) -> tuple[Lanes, Lanes, Lanes]:
    """Return S(`z`), 1 − S(`z`) and S′(`z`), each with a small relative error for values above 1e-12."""
    if is_normal:
        distance = minimum(fabs(z), 7.5)
        gaussian, t = exp(-0.5 * distance * distance), 1.0 / (1.0 + 0.3 * distance)
        # A least-squares fit to the ratio of the normal tail to `gaussian`, with relative error 5e-6.
        high_order_terms = -0.0354078557 + t * (0.231737386 - t * 0.0822116973)
        tail = gaussian * t * (0.120350753 + t * (0.110993189 + t * (0.154537826 + t * high_order_terms)))
        density = gaussian * (1 / math.sqrt(2 * math.pi))
    else:
        tail = 1.0 / (1.0 + exp(minimum(fabs(z), 30.0)))
        density = tail * (1.0 - tail)
    return where(z < 0.0, tail, 1.0 - tail), where(z < 0.0, 1.0 - tail, tail), density


@jit_helper
def _compute_prior_ramps(curve: CurveView, point: VectorPointer) -> tuple[Lanes, Lanes, Lanes]:
    """Return the arguments t of the prior's three factors sin²(π t / 2), capped at 1 where the prior is flat."""
    return (
        minimum(2.0 - 2.0 * fabs(point[LOCATION]), 1.0),
        minimum(point[WIDTH] * (1 / curve.min_width) - 1.0, 1.0),
        minimum(1.5 - point[WIDTH] * (0.5 / curve.flat_prior_end), 1.0),
    )


@jit_helper
def _compute_shape_parameters(curve: CurveView, point: VectorPointer) -> tuple[Lanes, Lanes, Lanes, Lanes, Lanes]:
    """Return the sigmoid's steepness, the two lapse rates, the height between the asymptotes, and theta."""
    steepness = (_NORMAL_WIDTH if curve.is_normal else _LOGISTIC_WIDTH) / point[WIDTH]
    lapse_left, lapse_right, overdispersion_squared = (
        point[LAPSE_LEFT],
        point[LAPSE_RIGHT],
        point[OVERDISPERSION] * point[OVERDISPERSION],
    )
    return (
        steepness,
        lapse_left + _MIN_RATE,
        lapse_right + _MIN_RATE,
        1.0 - lapse_left - lapse_right,
        overdispersion_squared / (1.0 - overdispersion_squared),
    )


@jit_helper
def evaluate_log_posterior(curve: CurveView, point: VectorPointer, parameter_count: int) -> Lanes:
    """Return the log posterior at `point`, up to a per-curve constant.

    `point` must be within the bounds from `set_parameter_bounds`.
    """
    steepness, lapse_left, lapse_right, height, theta = _compute_shape_parameters(curve, point)
    location, second_trial_scale, cached_trial_count = point[LOCATION], 1.0 / (1.0 + theta), 0
    product = inverse = broadcast(1.0)
    log_sum = binary_exponent = inverse_exponent = broadcast(0.0)
    for i in range(curve.begin, curve.end):
        cdf, survival, _ = evaluate_sigmoid((curve.position[i] - location) * steepness, curve.is_normal)
        p, q, upper, lower = (
            lapse_left + height * cdf,
            lapse_right + height * survival,
            int(curve.upper[i]),
            int(curve.lower[i]),
        )
        if upper + lower <= 2:  # Fast path: designs with many positions have this few trials at each.
            product *= p if upper else q
            if upper + lower == 2:
                product *= (p + theta if upper == 2 else q + theta if lower == 2 else q) * second_trial_scale
            product, binary_exponent = get_mantissa(product), binary_exponent + get_exponent(product)
            continue
        if upper + lower > MAX_PRODUCT_TRIALS:
            log_sum += approximate_log_probability(p, q, theta, upper, lower)
            continue
        if upper + lower != cached_trial_count:
            cached_trial_count = upper + lower
            denominator, denominator_exponent = compute_rising_factorial(broadcast(1.0), theta, cached_trial_count)
            inverse, inverse_exponent = 1.0 / denominator, -denominator_exponent
        (upper_factor, upper_exponent), (lower_factor, lower_exponent) = (
            compute_rising_factorial(p, theta, upper),
            compute_rising_factorial(q, theta, lower),
        )
        product *= upper_factor * lower_factor * inverse
        product, binary_exponent = (
            get_mantissa(product),
            binary_exponent + (get_exponent(product) + upper_exponent + lower_exponent + inverse_exponent),
        )
    location_ramp, min_width_ramp, max_width_ramp = _compute_prior_ramps(curve, point)
    sine_product = sin_2pi(0.25 * location_ramp) * sin_2pi(0.25 * min_width_ramp) * sin_2pi(0.25 * max_width_ramp)
    complement_product = (1.0 - lapse_left) * (1.0 - lapse_right) * (1.0 - point[OVERDISPERSION])
    return (
        log_sum
        + log(product * sine_product * sine_product)
        + BETA_POWER * log(complement_product)
        + LN2 * binary_exponent
    )


@jit_helper
def _add_ramp_derivatives(
    t: Lanes, ramp_slope: Lanes, parameter_index: int, gradient: VectorPointer, curvature: VectorPointer
) -> None:
    """Add the derivatives of the log prior factor ln sin²(π `t` / 2) to `gradient` and `curvature`."""
    cotangent = sin_2pi(0.25 - 0.25 * t) / sin_2pi(0.25 * t)
    ramp_curvature = where(t < 1.0, (0.5 * math.pi**2) * (1.0 + cotangent * cotangent), 0.0)
    gradient[parameter_index] += math.pi * cotangent * ramp_slope
    curvature[get_packed_offset(parameter_index) + parameter_index] += ramp_curvature * ramp_slope * ramp_slope


@jit_helper
def compute_posterior_derivatives(
    curve: CurveView, point: VectorPointer, parameter_count: int, quadratic: VectorPointer
) -> None:
    """Write the gradient, maximum step and negative Hessian at `point` to `quadratic`, for the Newton optimiser."""
    # Accumulate on the stack, so that the compiler can use registers.
    gradient, curvature, rate_gradient = (
        stack_alloc(PARAMETER_COUNT),
        stack_alloc(PACKED_SIZE),
        stack_alloc(PARAMETER_COUNT),
    )
    fill_zeros(gradient, PARAMETER_COUNT)
    fill_zeros(curvature, PACKED_SIZE)
    steepness, lapse_left, lapse_right, height, theta = _compute_shape_parameters(curve, point)
    inverse_width, theta_scale, is_overdispersed = (
        1.0 / point[WIDTH],
        (1.0 + theta) * (1.0 + theta),
        any_lane(theta > 0.0),
    )
    theta_slope, theta_curvature = 2.0 * point[OVERDISPERSION] * theta_scale, (2.0 + 8.0 * theta) * theta_scale
    cached_trial_count, total_terms = 0, compute_factorial_derivatives(broadcast(1.0), theta, 0)
    slope_sum = slope_z_sum = curvature_sum = curvature_z_sum = curvature_zz_sum = broadcast(0.0)
    for i in range(curve.begin, curve.end):
        z = (curve.position[i] - point[LOCATION]) * steepness
        cdf, survival, density = evaluate_sigmoid(z, curve.is_normal)
        p, q = lapse_left + height * cdf, lapse_right + height * survival
        rate_gradient[LOCATION], rate_gradient[WIDTH] = (
            -height * steepness * density,
            -height * inverse_width * density * z,
        )
        rate_gradient[LAPSE_LEFT], rate_gradient[LAPSE_RIGHT] = survival, -cdf
        if is_overdispersed:
            upper, lower = int(curve.upper[i]), int(curve.lower[i])
            if upper + lower != cached_trial_count:
                cached_trial_count = upper + lower
                total_terms = compute_factorial_derivatives(broadcast(1.0), theta, cached_trial_count)
            upper_terms, lower_terms = (
                compute_factorial_derivatives(p, theta, upper),
                compute_factorial_derivatives(q, theta, lower),
            )
            d_p, p_p = upper_terms.p - lower_terms.p, upper_terms.p_p + lower_terms.p_p
            d_theta = upper_terms.theta + lower_terms.theta - total_terms.theta
            theta_theta = upper_terms.theta_theta + lower_terms.theta_theta - total_terms.theta_theta
            gradient[OVERDISPERSION] += d_theta * theta_slope
            curvature[PACKED_SIZE - 1] += theta_theta * theta_slope * theta_slope - d_theta * theta_curvature
            for j in range(OVERDISPERSION):
                curvature[get_packed_offset(OVERDISPERSION) + j] += (
                    (upper_terms.p_theta - lower_terms.p_theta) * theta_slope * rate_gradient[j]
                )
        else:
            # An overdispersion of 0 is a local mode, so its likelihood derivatives are not needed.
            inverse_p, inverse_q = 1.0 / p, 1.0 / q
            d_p = curve.upper[i] * inverse_p - curve.lower[i] * inverse_q
            p_p = curve.upper[i] * inverse_p * inverse_p + curve.lower[i] * inverse_q * inverse_q
        for j in range(OVERDISPERSION):
            gradient[j] += d_p * rate_gradient[j]
            for k in range(OVERDISPERSION):
                if k <= j:
                    curvature[get_packed_offset(j) + k] += p_p * rate_gradient[j] * rate_gradient[k]
        # The second derivatives of the rate need the sums of `d_p` times S′ and S″.
        first_order = d_p * density
        second_order = first_order * (-z if curve.is_normal else survival - cdf)
        slope_sum, slope_z_sum = slope_sum + first_order, slope_z_sum + first_order * z
        curvature_sum, curvature_z_sum, curvature_zz_sum = (
            curvature_sum + second_order,
            curvature_z_sum + second_order * z,
            curvature_zz_sum + second_order * z * z,
        )

    curvature[0] -= height * steepness * steepness * curvature_sum
    curvature[get_packed_offset(WIDTH) + LOCATION] -= height * steepness * inverse_width * (slope_sum + curvature_z_sum)
    curvature[get_packed_offset(WIDTH) + WIDTH] -= (
        height * inverse_width * inverse_width * (2.0 * slope_z_sum + curvature_zz_sum)
    )
    for j in range(LAPSE_LEFT, OVERDISPERSION):
        curvature[get_packed_offset(j) + LOCATION] -= slope_sum * steepness
        curvature[get_packed_offset(j) + WIDTH] -= slope_z_sum * inverse_width
    copy_rows(gradient, quadratic, PARAMETER_COUNT)
    copy_rows(curvature, offset_pointer(quadratic, 2 * PARAMETER_COUNT), PACKED_SIZE)
    _add_prior_derivatives(curve, point, quadratic)


@jit_helper
def _add_prior_derivatives(curve: CurveView, point: VectorPointer, quadratic: VectorPointer) -> None:
    """Add the derivatives of the log prior to `quadratic`, and write its maximum steps."""
    gradient, max_step, curvature = (
        quadratic,
        offset_pointer(quadratic, PARAMETER_COUNT),
        offset_pointer(quadratic, 2 * PARAMETER_COUNT),
    )
    location_ramp, min_width_ramp, max_width_ramp = _compute_prior_ramps(curve, point)
    _add_ramp_derivatives(location_ramp, where(point[LOCATION] < 0.0, 2.0, -2.0), LOCATION, gradient, curvature)
    _add_ramp_derivatives(min_width_ramp, broadcast(1 / curve.min_width), WIDTH, gradient, curvature)
    _add_ramp_derivatives(max_width_ramp, broadcast(-0.5 / curve.flat_prior_end), WIDTH, gradient, curvature)
    max_step[LOCATION] = max_step[WIDTH] = 0.6 * point[WIDTH]
    for j in range(LAPSE_LEFT, PARAMETER_COUNT):
        inverse = 1.0 / (1.0 - point[j])
        gradient[j] -= BETA_POWER * inverse
        curvature[get_packed_offset(j) + j] += BETA_POWER * inverse * inverse
        max_step[j] = broadcast(0.15)
