"""The beta-binomial probability of one position's responses and its derivatives, on SIMD lanes.

With p and q the mean rates of the two labels, and theta = 1 / (a + b), the probability is

    rising(p, upper) · rising(q, lower) / rising(1, upper + lower)
    rising(p, k) = p (p + theta) … (p + (k − 1) theta)

It is binomial at theta = 0. Small trial counts use the product; large ones use a constant-time approximation.
"""

from typing import NamedTuple

from cpbatch.numeric.jit import jit_helper
from cpbatch.numeric.simd import Lanes, any_lane, broadcast, fabs, get_exponent, get_mantissa, log, maximum, sqrt, where

MAX_PRODUCT_TRIALS = 64  # Up to this trial count, the product is faster than the approximation.
_MAX_EXACT_TERMS = 12  # Up to this count, the derivatives are summed term by term.


@jit_helper
def compute_rising_factorial(p: Lanes, theta: Lanes, count: int) -> tuple[Lanes, Lanes]:
    """Return rising(`p`, `count`) as a multiplier and a base-2 exponent. `p` must be at least 1e-9.

    The cost is linear in `count`.
    """
    product, binary_exponent = broadcast(1.0), broadcast(0.0)
    while count > 3:
        four_factors = (p * (p + theta)) * ((p + 2.0 * theta) * (p + 3.0 * theta))
        product, binary_exponent = product * get_mantissa(four_factors), binary_exponent + get_exponent(four_factors)
        p, count = p + 4.0 * theta, count - 4
    if count > 0:
        last_factors = p
        if count > 1:
            last_factors *= p + theta
        if count > 2:
            last_factors *= p + 2.0 * theta
        product, binary_exponent = product * get_mantissa(last_factors), binary_exponent + get_exponent(last_factors)
    return product, binary_exponent


@jit_helper
def _compute_log_ratio(numerator: Lanes, denominator: Lanes, difference: Lanes) -> Lanes:
    """Return ln(`numerator` / `denominator`), using their `difference` for accuracy at ratios near 1."""
    inverse = 1.0 / denominator
    ratio, excess = numerator * inverse, difference * inverse
    return log(ratio) + where(fabs(excess) < 0.25, excess - (ratio - 1.0), 0.0)


@jit_helper
def _compute_stirling_factor(x: Lanes) -> Lanes:
    """Return (Γ(x) eˣ / xˣ)² / 2π with relative error 1e-4: Gosper's (x + ⅙) / x² plus a fitted correction."""
    r = sqrt(x)
    numerator = -0.00751631417 + r * (-0.0901054015 + r * 1.48781089)
    denominator = 1.0 + r * (13.0083446 + r * (26.7249157 + r * (18.018338 + r * 89.5818435)))
    return (x + 1 / 6 + numerator / denominator) / (x * x)


@jit_helper
def approximate_log_probability(p: Lanes, q: Lanes, theta: Lanes, upper: int, lower: int) -> Lanes:
    """Return the log probability of large counts `upper` and `lower`, minus its maximum over all rates.

    Log-gamma values of large arguments cancel catastrophically in float32. Stirling's formula replaces them with logs
    of ratios near 1 between the curve's rate, the observed rate and the posterior mean rate.
    """
    if upper > lower:  # The less frequent label's rate has the smaller rounding error.
        p, q, upper, lower = q, p, lower, upper
    trial_count = upper + lower
    if not any_lane(theta > 0.0):
        residual = p - upper / trial_count
        log_probability = lower * _compute_log_ratio(q, broadcast(lower / trial_count), -residual)
        return (
            log_probability + upper * _compute_log_ratio(p, broadcast(upper / trial_count), residual)
            if upper > 0
            else log_probability
        )
    concentration = 1.0 / maximum(theta, 1e-12)
    a, b, inverse = concentration * p, concentration * q, 1.0 / (concentration + trial_count)
    posterior_p, posterior_q = (a + upper) * inverse, (b + lower) * inverse
    residual = (p - upper / trial_count) * inverse
    log_probability = a * _compute_log_ratio(posterior_p, p, -trial_count * residual) + b * _compute_log_ratio(
        posterior_q, q, trial_count * residual
    )
    log_probability += lower * _compute_log_ratio(
        posterior_q, broadcast(lower / trial_count), -concentration * residual
    )
    stirling_ratio = (
        _compute_stirling_factor(b + lower)
        / _compute_stirling_factor(b)
        * (_compute_stirling_factor(concentration) / _compute_stirling_factor(concentration + trial_count))
    )
    if upper > 0:
        log_probability += upper * _compute_log_ratio(
            posterior_p, broadcast(upper / trial_count), concentration * residual
        )
        stirling_ratio *= _compute_stirling_factor(a + upper) / _compute_stirling_factor(a)
    return log_probability + 0.5 * log(stirling_ratio)


class FactorialDerivatives(NamedTuple):
    """The gradient and negative Hessian of ln rising(p, count)."""

    p: Lanes
    theta: Lanes
    p_p: Lanes
    p_theta: Lanes
    theta_theta: Lanes


@jit_helper
def compute_factorial_derivatives(p: Lanes, theta: Lanes, count: int) -> FactorialDerivatives:
    d_p = d_theta = p_p = p_theta = theta_theta = j = broadcast(0.0)
    exact_term_count = count if count <= _MAX_EXACT_TERMS else 4
    for _ in range(exact_term_count):
        inverse = 1.0 / (p + j * theta)
        weighted_inverse = j * inverse
        d_p, d_theta = d_p + inverse, d_theta + weighted_inverse
        p_p, p_theta, theta_theta = (
            p_p + inverse * inverse,
            p_theta + inverse * weighted_inverse,
            theta_theta + weighted_inverse * weighted_inverse,
        )
        j += 1.0
    if exact_term_count < count:
        # Approximate the remaining terms by an integral from j − ½, with the first Euler–Maclaurin correction for the
        # gradient.
        j -= 0.5
        tail_term_count, tail_inverse = broadcast(count - exact_term_count), 1.0 / (p + j * theta)
        tail_scale = tail_term_count * tail_inverse
        t = tail_scale * theta
        shrinkage = 1.0 / (1.0 + t)
        integral_0, integral_1, integral_2 = _compute_moment_integrals(t, shrinkage)
        correction = tail_inverse * tail_inverse * t * shrinkage * (1.0 + shrinkage) * (1 / 24)
        square_sum, moment = tail_scale * tail_inverse * shrinkage, tail_scale * tail_scale * (shrinkage - integral_1)
        d_p += tail_scale * integral_0 - theta * correction
        d_theta += tail_scale * (j * integral_0 + tail_term_count * integral_1) + p * correction
        p_p += square_sum
        p_theta += j * square_sum + moment
        theta_theta += j * (j * square_sum + 2.0 * moment) + tail_term_count * tail_scale * tail_scale * integral_2
    return FactorialDerivatives(d_p, d_theta, p_p, p_theta, theta_theta)


@jit_helper
def _compute_moment_integrals(t: Lanes, shrinkage: Lanes) -> tuple[Lanes, Lanes, Lanes]:
    """Return the integrals over u in [0, 1] of 1 / (1 + tu), u / (1 + tu) and u² / (1 + tu)².

    `shrinkage` is 1 / (1 + `t`).
    """
    # The closed forms cancel at small t, so use ln(1 + t) = 2 atanh s = 2s + 2s³ · series, with s = t / (2 + t).
    s_over_t, series = 1.0 / (2.0 + t), broadcast(0.0)
    s_squared = (t * s_over_t) * (t * s_over_t)
    for divisor in range(21, 1, -2):
        series = series * s_squared + 1 / divisor
    remainder, is_small, inverse = 2.0 * series * s_over_t * s_over_t * s_over_t, t < 2.0, 1.0 / maximum(t, 2.0)
    integral_0 = where(is_small, 1.0 - t * (s_over_t - t * remainder), log(1.0 + t) * inverse)
    integral_1 = where(is_small, s_over_t - t * remainder, (1.0 - integral_0) * inverse)
    return (
        integral_0,
        integral_1,
        where(is_small, shrinkage - s_over_t - 2.0 * remainder, (2.0 * integral_1 - shrinkage) * inverse),
    )
