"""Central 95% posterior intervals by adaptive importance sampling on fixed quasi-random points.

The initial proposal mixture has about the variance of the prior. Small samples adapt it to the posterior, with tempered
weights while the effective sample size is too low. A large sample then gives the intervals and their standard error. If
the standard error exceeds its target, the proposal is adapted to this sample too and a larger one is drawn; the bounds
from the largest samples are averaged. The procedure is deterministic and needs no seed.
"""

import math
from typing import NamedTuple

import numpy as np

from cpbatch.experiments.identification.fitting.curves import CurveArrays
from cpbatch.experiments.identification.fitting.mixture import (
    MAX_SAMPLE_ROWS,
    ProposalMixture,
    adapt_mixture,
    build_standard_points,
    draw_points,
    initialise_mixture,
    sum_lanes,
)
from cpbatch.experiments.identification.fitting.posterior import (
    HIGH_LAPSE_RATE,
    PACKED_SIZE,
    PARAMETER_COUNT,
    CurveView,
    ScaledCurves,
    evaluate_log_posterior,
    get_curve_view,
    scale_curves,
    set_parameter_bounds,
)
from cpbatch.experiments.identification.model import LAPSE_LEFT, LAPSE_RIGHT, OVERDISPERSION
from cpbatch.numeric.arrays import Floats
from cpbatch.numeric.bounds import Bounds, clip
from cpbatch.numeric.jit import jit_helper, jit_kernel
from cpbatch.numeric.memory import (
    ScalarPointer,
    Scratch,
    VectorPointer,
    allocate_scratch,
    get_vector_pointer,
    stack_alloc,
    view_scalars,
)
from cpbatch.numeric.simd import LANES, Lanes, broadcast, exp, get_lane, log, maximum, where

_TAIL_PROBABILITY = 0.025
_BIN_COUNT = 512
_BIN_ROWS = _BIN_COUNT // LANES
# In SDs. By Cantelli's inequality, both interval bounds are within this distance of the mean.
_HISTOGRAM_HALF_WIDTH = 6.5


class WeightedSample(NamedTuple):
    """Weighted points that approximate a posterior.

    The coordinates are location, width, and the cube roots of the lapse rates and the overdispersion, whose skewed
    posteriors are nearly normal on that scale. Location and width are not transformed: if only one position lies on the
    slope of the curve, the posterior is a narrow ridge that is linear in location and width.
    """

    points: VectorPointer  # `PARAMETER_COUNT` rows per row of weights.
    log_weights: VectorPointer
    weights: VectorPointer


@jit_helper
def _get_parameter(sample: WeightedSample, row: int, j: int) -> Lanes:
    """Return parameter `j` of the eight points in `row`, inverting the cube-root transform."""
    coordinate = sample.points[row * PARAMETER_COUNT + j]
    return coordinate if j < LAPSE_LEFT else coordinate * coordinate * coordinate


@jit_helper
def _normalise_weights(sample: WeightedSample, row_count: int, inverse_temperature: float) -> float:
    """Write the weights raised to `inverse_temperature`, scaled to mean 1. Return the effective sample size."""
    max_log_weight = broadcast(-math.inf)
    for row in range(row_count):
        max_log_weight = maximum(sample.log_weights[row], max_log_weight)
    for n in range(LANES):
        max_log_weight = maximum(get_lane(max_log_weight, n), max_log_weight)
    weight_sum = square_sum = broadcast(0.0)
    for row in range(row_count):
        log_weight = (sample.log_weights[row] - max_log_weight) * inverse_temperature
        weight = where(log_weight > -25.0, exp(maximum(log_weight, -25.0)), 0.0)
        sample.weights[row], weight_sum, square_sum = weight, weight_sum + weight, square_sum + weight * weight
    normaliser = row_count * LANES / sum_lanes(weight_sum)
    for row in range(row_count):
        sample.weights[row] *= normaliser
    return sum_lanes(weight_sum) * sum_lanes(weight_sum) / sum_lanes(square_sum)


@jit_helper
def _compute_mean_and_sd(sample: WeightedSample, row_count: int, j: int) -> tuple[float, float]:
    weighted_sum = square_sum = broadcast(0.0)
    for row in range(row_count):
        weighted_sum += sample.weights[row] * _get_parameter(sample, row, j)
    mean = sum_lanes(weighted_sum) / (row_count * LANES)
    for row in range(row_count):
        deviation = _get_parameter(sample, row, j) - mean
        square_sum += sample.weights[row] * deviation * deviation
    return mean, math.sqrt(sum_lanes(square_sum) / (row_count * LANES)) + 1e-12


@jit_helper
def _upweight_tails(sample: WeightedSample, row_count: int) -> None:
    """Increase the weights of outlying points, so that the proposal covers the tails that determine the bounds."""
    means, inverse_sds = stack_alloc(PARAMETER_COUNT), stack_alloc(PARAMETER_COUNT)
    for j in range(PARAMETER_COUNT):
        mean, sd = _compute_mean_and_sd(sample, row_count, j)
        means[j], inverse_sds[j] = broadcast(mean), broadcast(1 / sd)
    for row in range(row_count):
        tail_factor = broadcast(0.3)
        for j in range(PARAMETER_COUNT):
            z = clip((_get_parameter(sample, row, j) - means[j]) * inverse_sds[j], broadcast(-4.0), broadcast(4.0))
            tail_factor += 0.15 * z * z
        sample.weights[row] *= tail_factor


@jit_helper
def _find_quantile(masses: ScalarPointer, mass: float) -> float:
    """Return the fractional bin index at which the cumulative sum of `masses` reaches `mass`."""
    mass = max(mass, 0.0)
    for n in range(_BIN_COUNT):
        if masses[n] > mass:
            return n + mass / masses[n]
        mass -= masses[n]
    return float(_BIN_COUNT)


@jit_helper
def _fill_histograms(
    sample: WeightedSample,
    row_count: int,
    j: int,
    origin: float,
    bin_width: float,
    masses: VectorPointer,
    squared_masses: VectorPointer,
) -> None:
    """Bin `sample` by parameter `j`, summing the weights in `masses` and the squared weights in `squared_masses`.

    Values outside the histogram's range are counted in the first or last bin.
    """
    for row in range(_BIN_ROWS):
        masses[row] = squared_masses[row] = broadcast(0.0)
    mass_bins, square_bins, weights, bin_indices = (
        view_scalars(masses),
        view_scalars(squared_masses),
        view_scalars(sample.weights),
        stack_alloc(1),
    )
    for row in range(row_count):
        bin_indices[0] = clip(
            (_get_parameter(sample, row, j) - origin) * (1 / bin_width), broadcast(0.0), broadcast(_BIN_COUNT - 1.0)
        )
        for n in range(LANES):
            bin_index, weight = int(view_scalars(bin_indices)[n]), weights[row * LANES + n]
            mass_bins[bin_index] += weight
            square_bins[bin_index] += weight * weight


@jit_helper
def _estimate_interval(sample: WeightedSample, row_count: int, j: int) -> tuple[float, float, float]:
    """Return the central 95% interval of parameter `j`, and the larger relative standard error of its bounds.

    The error is relative to the interval's length. It assumes independent points, so it is conservative for Halton
    points.
    """
    masses, squared_masses, point_count = stack_alloc(_BIN_ROWS), stack_alloc(_BIN_ROWS), row_count * LANES
    mean, sd = _compute_mean_and_sd(sample, row_count, j)
    origin, bin_width = mean - _HISTOGRAM_HALF_WIDTH * sd, 2 * _HISTOGRAM_HALF_WIDTH * sd / _BIN_COUNT
    for attempt in range(4):
        _fill_histograms(sample, row_count, j, origin, bin_width, masses, squared_masses)
        low, high = (
            _find_quantile(view_scalars(masses), _TAIL_PROBABILITY * point_count),
            _find_quantile(view_scalars(masses), (1 - _TAIL_PROBABILITY) * point_count),
        )
        if high - low > 60 or attempt == 3:
            break
        # A long tail has made the bins too wide.
        margin = 0.5 * (high - low) + 2
        origin, bin_width = origin + (low - margin) * bin_width, bin_width * 4 * margin / _BIN_COUNT
    lower_tail_sum = upper_tail_sum = total_sum = 0.0
    for n in range(_BIN_COUNT):
        total_sum += view_scalars(squared_masses)[n]
        if n <= low:
            lower_tail_sum += view_scalars(squared_masses)[n]
        if n + 1 >= high:
            upper_tail_sum += view_scalars(squared_masses)[n]
    error = 0.0
    for probability, tail_sum in ((_TAIL_PROBABILITY, lower_tail_sum), (1 - _TAIL_PROBABILITY, upper_tail_sum)):
        mass_error = math.sqrt(
            (1 - 2 * _TAIL_PROBABILITY) * tail_sum + _TAIL_PROBABILITY * _TAIL_PROBABILITY * total_sum
        )
        upper_quantile = _find_quantile(view_scalars(masses), probability * point_count + mass_error)
        lower_quantile = _find_quantile(view_scalars(masses), probability * point_count - mass_error)
        error = max(error, upper_quantile - lower_quantile)
    return origin + low * bin_width, origin + high * bin_width, 0.5 * error / (high - low)


@jit_helper
def _resample_points(sample: WeightedSample, row_count: int, draws: Floats, curve_index: int) -> None:
    """Write equally weighted points to `draws[curve_index]` by systematic resampling."""
    weights, draw_count = view_scalars(sample.weights), draws.shape[1]
    i, cumulative_weight = 0, weights[0] + 0.0
    for n in range(draw_count):
        while cumulative_weight < (n + 0.5) / draw_count * row_count * LANES and i + 1 < row_count * LANES:
            i += 1
            cumulative_weight += weights[i]
        for j in range(PARAMETER_COUNT):
            draws[curve_index, n, j] = get_lane(_get_parameter(sample, i // LANES, j), i % LANES)


# Tuned by simulation against the reference implementation. `size_factor` multiplies the first three.
_ADAPTATION_ROWS = 128
_ESTIMATION_ROWS = 1536
_MIN_EFFECTIVE_SIZE = 128  # Weights are tempered until the effective sample size reaches this.
_GUESSING_SIZE_FACTOR, _MAX_SIZE_FACTOR = 4, 8
_UNTEMPERED_ROUNDS = 2  # Adaptation ends after this many samples that needed no tempering.
_MAX_ADAPTATION_ROUNDS, _MAX_ATTEMPTS = 40, 16
# The target standard error, relative to interval length. The actual error is about half of it, except for a guessing
# listener, whose posterior is too irregular for quasi-random points to reduce it much.
_TARGET_ERROR, _GUESSING_TARGET_ERROR = 0.015, 0.009
_RESTART_ERROR = 0.06  # A sample with a larger error is discarded, and adaptation restarts.


class CredibleIntervals(NamedTuple):
    """Posterior intervals and draws, in scaled units."""

    ci_bounds: Floats  # Shape (curve, 2, parameter): lower, then upper bound.
    draws: Floats  # Shape (curve, draw, parameter).


def find_intervals(curves: CurveArrays, modes: Floats, draw_count: int) -> CredibleIntervals:
    """Return the 95% intervals and `draw_count` posterior draws of each curve. `modes` are in scaled units."""
    curve_count = len(modes)
    intervals = CredibleIntervals(
        np.empty((curve_count, 2, PARAMETER_COUNT)),
        np.empty((curve_count, draw_count, PARAMETER_COUNT)),
    )
    buffers = (
        allocate_scratch(PARAMETER_COUNT * MAX_SAMPLE_ROWS),
        allocate_scratch(MAX_SAMPLE_ROWS),
        allocate_scratch(MAX_SAMPLE_ROWS),
    )
    _find_intervals_kernel(scale_curves(curves), modes, build_standard_points(), buffers, intervals)
    return intervals


@jit_helper
def _compute_log_weights(curve: CurveView, bounds: Bounds, sample: WeightedSample, row_count: int) -> None:
    """Replace the proposal densities stored in `sample.log_weights` with log importance weights."""
    point = stack_alloc(PARAMETER_COUNT)
    for row in range(row_count):
        is_in_bounds = broadcast(0.0) < 1.0
        for j in range(PARAMETER_COUNT):
            value = _get_parameter(sample, row, j)
            is_in_bounds = is_in_bounds & (value > bounds.lower[j]) & (value < bounds.upper[j])
            point[j] = clip(value, bounds.lower[j], bounds.upper[j])
        root_product = (
            sample.points[row * PARAMETER_COUNT + LAPSE_LEFT] * sample.points[row * PARAMETER_COUNT + LAPSE_RIGHT]
        )
        root_product *= sample.points[row * PARAMETER_COUNT + OVERDISPERSION]
        # The Jacobian of the cube-root transform, divided by the proposal density.
        log_correction = log(maximum(root_product * root_product / sample.log_weights[row], 1e-37))
        sample.log_weights[row] = where(
            is_in_bounds, evaluate_log_posterior(curve, point, PARAMETER_COUNT) + log_correction, -math.inf
        )


@jit_helper
def _adapt_proposal(
    mixture: ProposalMixture, sample: WeightedSample, row_count: int, step_count: int, size_factor: int
) -> bool:
    """Adapt `mixture` to `sample` in `step_count` steps. Return whether the weights needed no tempering."""
    inverse_temperature = 1.0
    while (
        _normalise_weights(sample, row_count, inverse_temperature) < size_factor * _MIN_EFFECTIVE_SIZE
        and inverse_temperature > 1e-7
    ):
        inverse_temperature *= 0.6
    _upweight_tails(sample, row_count)
    for _ in range(step_count):
        adapt_mixture(mixture, sample.points, view_scalars(sample.weights), row_count * LANES)
    return inverse_temperature == 1


@jit_helper
def _pool_intervals(
    sample: WeightedSample, row_count: int, pooled_count: int, ci_bounds: Floats, curve_index: int
) -> float:
    """Set `ci_bounds[curve_index]` to the mean of the bounds from `sample` and `pooled_count` earlier samples.

    Return the largest relative standard error in `sample`.
    """
    _normalise_weights(sample, row_count, 1.0)
    max_error = 0.0
    for j in range(PARAMETER_COUNT):
        low, high, error = _estimate_interval(sample, row_count, j)
        if pooled_count:
            low = (low + pooled_count * ci_bounds[curve_index, 0, j]) / (pooled_count + 1)
            high = (high + pooled_count * ci_bounds[curve_index, 1, j]) / (pooled_count + 1)
        ci_bounds[curve_index, 0, j], ci_bounds[curve_index, 1, j], max_error = low, high, max(max_error, error)
    return max_error


@jit_kernel
def _find_intervals_kernel(
    curves: ScaledCurves,
    modes: Floats,
    standard_points: Scratch,
    buffers: tuple[Scratch, Scratch, Scratch],
    intervals: CredibleIntervals,
) -> None:
    bounds, mixture = (
        Bounds(stack_alloc(PARAMETER_COUNT), stack_alloc(PARAMETER_COUNT)),
        ProposalMixture(stack_alloc(PARAMETER_COUNT), stack_alloc(PACKED_SIZE), stack_alloc(1)),
    )
    sample = WeightedSample(
        get_vector_pointer(buffers[0]), get_vector_pointer(buffers[1]), get_vector_pointer(buffers[2])
    )
    for curve_index in range(len(modes)):
        curve = get_curve_view(curves, curve_index)
        set_parameter_bounds(curve, bounds)
        is_guessing = (
            modes[curve_index, LAPSE_LEFT] > HIGH_LAPSE_RATE or modes[curve_index, LAPSE_RIGHT] > HIGH_LAPSE_RATE
        )
        initialise_mixture(curve, modes, curve_index, is_guessing, mixture)
        size_factor, target_error = (
            (_GUESSING_SIZE_FACTOR, _GUESSING_TARGET_ERROR) if is_guessing else (1, _TARGET_ERROR)
        )
        round_count = attempt_count = pooled_count = 0
        remaining_rounds, variance_sum = _UNTEMPERED_ROUNDS, 0.0
        while True:
            row_count = min(size_factor * (_ADAPTATION_ROWS if remaining_rounds else _ESTIMATION_ROWS), MAX_SAMPLE_ROWS)
            draw_points(
                mixture,
                get_vector_pointer(standard_points),
                round_count + attempt_count,
                row_count,
                sample.points,
                sample.log_weights,
            )
            _compute_log_weights(curve, bounds, sample, row_count)
            if remaining_rounds:
                round_count += 1
                if _adapt_proposal(mixture, sample, row_count, 2, size_factor) or round_count > _MAX_ADAPTATION_ROUNDS:
                    remaining_rounds -= 1
                continue
            error = _pool_intervals(sample, row_count, pooled_count, intervals.ci_bounds, curve_index)
            attempt_count, pooled_count, variance_sum = (
                attempt_count + 1,
                pooled_count + 1,
                variance_sum + error * error,
            )
            if math.sqrt(variance_sum) / pooled_count < target_error or attempt_count == _MAX_ATTEMPTS:
                break
            if not _adapt_proposal(mixture, sample, row_count, 1, 1) or error > _RESTART_ERROR:
                remaining_rounds = _UNTEMPERED_ROUNDS
            if remaining_rounds or size_factor < _GUESSING_SIZE_FACTOR:
                pooled_count, variance_sum = 0, 0.0
            size_factor = min(2 * size_factor, _MAX_SIZE_FACTOR)
        _resample_points(sample, row_count, intervals.draws, curve_index)
