"""The proposal distribution of the importance sampler: an adaptive mixture of eight multivariate t components.

The method is population Monte Carlo (Cappé, Douc, Guillin, Marin & Robert 2008). Each lane of a `ProposalMixture` holds
one component. Points are stored eight at a time, as `PARAMETER_COUNT` consecutive rows of coordinates.
"""

import functools
import math
from typing import NamedTuple

import numpy as np
from scipy.special import gammaincinv, ndtri

from cpbatch.experiments.identification.fitting.posterior import (
    PACKED_SIZE,
    PARAMETER_COUNT,
    CurveView,
    count_curve_responses,
)
from cpbatch.experiments.identification.model import (
    BETA_POWER,
    LAPSE_LEFT,
    LAPSE_RIGHT,
    LOCATION,
    MAX_LAPSE,
    OVERDISPERSION,
    WIDTH,
)
from cpbatch.numeric.arrays import Floats
from cpbatch.numeric.bounds import fill_zeros
from cpbatch.numeric.jit import jit_helper
from cpbatch.numeric.memory import (
    ScalarPointer,
    Scratch,
    VectorPointer,
    allocate_scratch,
    offset_pointer,
    stack_alloc,
    view_scalars,
)
from cpbatch.numeric.newton import get_packed_offset
from cpbatch.numeric.simd import LANES, Lanes, broadcast, get_lane, maximum, sqrt, with_lane

MAX_SAMPLE_ROWS = 8192
_DEGREES_OF_FREEDOM = 5  # In five dimensions, the density is then a fifth power and needs no logarithm.
_UNIFORM_FRACTION = 0.3  # The fraction of points divided equally among components, regardless of mass.
_PSEUDO_COUNT = 4.0  # The weight of a component's current shape in an update, in points.
_MIN_WEIGHT = 0.05  # Adaptation skips points with a lower weight.
_VARIANCE_INFLATION = 1.15  # A proposal that is too narrow is much worse than one that is too wide.


class ProposalMixture(NamedTuple):
    mean: VectorPointer  # `PARAMETER_COUNT` rows.
    cholesky: VectorPointer  # The Cholesky factor of the scale matrix: `PACKED_SIZE` rows.
    weight: VectorPointer  # One row.


@functools.cache
def build_standard_points() -> Scratch:
    """Return `MAX_SAMPLE_ROWS` rows of standard multivariate t points.

    They come from a Halton sequence, so every contiguous range has low discrepancy.
    """
    point_count, uniforms = MAX_SAMPLE_ROWS * LANES, []
    for base in (2, 3, 5, 7, 11, 13):
        values = np.zeros(1)
        while len(values) <= point_count:
            values = ((values[:, None] + np.arange(base)) / base).ravel()
        uniforms.append(values[1 : point_count + 1])
    points = ndtri(uniforms[1:]) * np.sqrt(_DEGREES_OF_FREEDOM / 2 / gammaincinv(_DEGREES_OF_FREEDOM / 2, uniforms[0]))
    buffer = allocate_scratch(MAX_SAMPLE_ROWS * PARAMETER_COUNT)
    buffer[: points.size] = points.reshape(PARAMETER_COUNT, MAX_SAMPLE_ROWS, LANES).swapaxes(0, 1).ravel()
    return buffer


@jit_helper
def sum_lanes(values: Lanes) -> float:
    """Return the sum of the eight lanes of `values`."""
    even_lane_sum = (get_lane(values, 0) + get_lane(values, 4)) + (get_lane(values, 2) + get_lane(values, 6))
    return even_lane_sum + ((get_lane(values, 1) + get_lane(values, 5)) + (get_lane(values, 3) + get_lane(values, 7)))


@jit_helper
def _whiten_point(
    mixture: ProposalMixture, inverse_diagonal: VectorPointer, point: VectorPointer, whitened: VectorPointer
) -> Lanes:
    """Write `point` to `whitened` in each component's standard coordinates.

    Return 1 / (1 + distance² / degrees of freedom).
    """
    denominator = broadcast(_DEGREES_OF_FREEDOM)
    for j in range(PARAMETER_COUNT):
        residual = point[j] - mixture.mean[j]
        for k in range(PARAMETER_COUNT):
            if k < j:
                residual -= mixture.cholesky[get_packed_offset(j) + k] * whitened[k]
        whitened[j] = residual * inverse_diagonal[j]
        denominator += whitened[j] * whitened[j]
    return maximum(_DEGREES_OF_FREEDOM / denominator, 1e-7)  # The floor prevents float32 underflow in the fifth power.


@jit_helper
def _invert_diagonal(mixture: ProposalMixture, inverse_diagonal: VectorPointer) -> Lanes:
    """Write the reciprocals of the Cholesky diagonal to `inverse_diagonal`.

    Return each component's weight times its density at its mean.
    """
    peak_density = mixture.weight[0]
    for j in range(PARAMETER_COUNT):
        inverse_diagonal[j] = 1.0 / mixture.cholesky[get_packed_offset(j) + j]
        peak_density *= inverse_diagonal[j]
    return peak_density


@jit_helper
def _broadcast_component(mixture: ProposalMixture, component_index: int, component: ProposalMixture) -> None:
    """Copy component `component_index` of `mixture` to every lane of `component`."""
    for j in range(PARAMETER_COUNT):
        component.mean[j] = broadcast(get_lane(mixture.mean[j], component_index))
    for j in range(PACKED_SIZE):
        component.cholesky[j] = broadcast(get_lane(mixture.cholesky[j], component_index))
    component.weight[0] = broadcast(get_lane(mixture.weight[0], component_index))


@jit_helper
def draw_points(
    mixture: ProposalMixture,
    standard_points: VectorPointer,
    reflection_mask: int,
    row_count: int,
    points: VectorPointer,
    density: VectorPointer,
) -> None:
    """Write `row_count` rows of draws to `points`, and the unnormalised mixture density at each to `density`.

    The mixture weights are rounded in place to whole rows. Each bit of `reflection_mask` reflects one axis of
    `standard_points`, which gives different points with the same discrepancy.
    """
    component, inverse_diagonal, whitened = (
        ProposalMixture(stack_alloc(PARAMETER_COUNT), stack_alloc(PACKED_SIZE), stack_alloc(1)),
        stack_alloc(PARAMETER_COUNT),
        stack_alloc(PARAMETER_COUNT),
    )
    begin_row, cumulative_weight = 0, 0.0
    for n in range(LANES):
        _broadcast_component(mixture, n, component)
        for j in range(PARAMETER_COUNT):
            for k in range(j + 1):
                if reflection_mask >> k & 1:
                    component.cholesky[get_packed_offset(j) + k] = -component.cholesky[get_packed_offset(j) + k]
        cumulative_weight += get_lane(mixture.weight[0], n)
        end_row = (
            int(cumulative_weight * row_count + 0.5) if n < LANES - 1 and 0 <= cumulative_weight < 1 else row_count
        )
        for row in range(begin_row, end_row):
            density[row] = broadcast(0.0)
            for j in range(PARAMETER_COUNT):
                coordinate = component.mean[j]
                for k in range(PARAMETER_COUNT):
                    if k <= j:
                        coordinate += (
                            component.cholesky[get_packed_offset(j) + k] * standard_points[row * PARAMETER_COUNT + k]
                        )
                points[row * PARAMETER_COUNT + j] = coordinate
        mixture.weight[0] = with_lane(mixture.weight[0], n, (end_row - begin_row) / row_count)
        begin_row = end_row
    for n in range(LANES):
        _broadcast_component(mixture, n, component)
        peak_density = _invert_diagonal(component, inverse_diagonal)
        for row in range(row_count):
            t_kernel = _whiten_point(
                component, inverse_diagonal, offset_pointer(points, row * PARAMETER_COUNT), whitened
            )
            density[row] += peak_density * t_kernel * (t_kernel * t_kernel) * (t_kernel * t_kernel)


@jit_helper
def adapt_mixture(mixture: ProposalMixture, points: VectorPointer, weights: ScalarPointer, point_count: int) -> None:
    """Update `mixture` by one expectation-maximisation step on the weighted `points`.

    Component 0 is fixed, as a defensive component. `weights` must have a mean of about 1. Moments are computed in each
    component's standard coordinates, where float32 suffices however narrow the component is.
    """
    inverse_diagonal, point, whitened, first_moment, second_moment = (
        stack_alloc(PARAMETER_COUNT),
        stack_alloc(PARAMETER_COUNT),
        stack_alloc(PARAMETER_COUNT),
        stack_alloc(PARAMETER_COUNT),
        stack_alloc(PACKED_SIZE),
    )
    peak_density, coordinates = with_lane(_invert_diagonal(mixture, inverse_diagonal), 0, 0.0), view_scalars(points)
    mass = square_sum = weight_sum = broadcast(1e-12)
    fill_zeros(first_moment, PARAMETER_COUNT)
    fill_zeros(second_moment, PACKED_SIZE)
    for i in range(point_count):
        if weights[i] < _MIN_WEIGHT:
            continue
        for j in range(PARAMETER_COUNT):
            point[j] = broadcast(coordinates[(i // LANES * PARAMETER_COUNT + j) * LANES + i % LANES])
        t_kernel = _whiten_point(mixture, inverse_diagonal, point, whitened)
        density = peak_density * t_kernel * (t_kernel * t_kernel) * (t_kernel * t_kernel)
        responsibility = density * (weights[i] / sum_lanes(density))
        weight = responsibility * t_kernel * ((_DEGREES_OF_FREEDOM + PARAMETER_COUNT) / _DEGREES_OF_FREEDOM)
        mass, square_sum, weight_sum = (
            mass + responsibility,
            square_sum + responsibility * responsibility,
            weight_sum + weight,
        )
        for j in range(PARAMETER_COUNT):
            first_moment[j] += weight * whitened[j]
            for k in range(PARAMETER_COUNT):
                if k <= j:
                    second_moment[get_packed_offset(j) + k] += weight * whitened[j] * whitened[k]

    effective_size = with_lane(mass * mass / square_sum, 0, 0.0)
    step_size = effective_size / (effective_size + _PSEUDO_COUNT)
    for j in range(PARAMETER_COUNT):
        first_moment[j] = first_moment[j] / weight_sum
    for j in range(PARAMETER_COUNT):
        for k in range(j + 1):
            covariance = (
                second_moment[get_packed_offset(j) + k] - weight_sum * first_moment[j] * first_moment[k]
            ) / mass
            second_moment[get_packed_offset(j) + k] = step_size * (
                _VARIANCE_INFLATION * covariance + (1.0 - step_size) * first_moment[j] * first_moment[k]
            )
        second_moment[get_packed_offset(j) + j] += 1.0 - step_size
    _update_components(mixture, step_size, first_moment, second_moment)
    mixture.weight[0] = _UNIFORM_FRACTION / LANES + mass * ((1 - _UNIFORM_FRACTION) / sum_lanes(mass))


@jit_helper
def _update_components(
    mixture: ProposalMixture, step_size: Lanes, shift: VectorPointer, scale_matrix: VectorPointer
) -> None:
    """Apply `shift` and `scale_matrix`, both in standard coordinates, to `mixture`.

    `scale_matrix` is overwritten with its Cholesky factor.
    """
    for j in range(PARAMETER_COUNT):
        for k in range(j + 1):
            entry = scale_matrix[get_packed_offset(j) + k]
            for m in range(k):
                entry -= scale_matrix[get_packed_offset(j) + m] * scale_matrix[get_packed_offset(k) + m]
            scale_matrix[get_packed_offset(j) + k] = (
                entry / scale_matrix[get_packed_offset(k) + k] if k < j else sqrt(maximum(entry, 1e-3))
            )
    for j in range(PARAMETER_COUNT):
        for k in range(j + 1):
            mixture.mean[j] += step_size * mixture.cholesky[get_packed_offset(j) + k] * shift[k]
            entry = broadcast(0.0)
            for m in range(k, j + 1):
                entry += mixture.cholesky[get_packed_offset(j) + m] * scale_matrix[get_packed_offset(m) + k]
            mixture.cholesky[get_packed_offset(j) + k] = entry


# Component indices. The last three are used only if the listener appears to be guessing.
_PRIOR_COMPONENT, _BELOW_RANGE_COMPONENT, _ABOVE_RANGE_COMPONENT, _FLAT_COMPONENT = range(4)


@jit_helper
def _set_marginal(mixture: ProposalMixture, component_index: int, parameter_index: int, mean: float, sd: float) -> None:
    diagonal_index = get_packed_offset(parameter_index) + parameter_index
    view_scalars(mixture.mean)[parameter_index * LANES + component_index] = mean
    view_scalars(mixture.cholesky)[diagonal_index * LANES + component_index] = sd


@jit_helper
def _set_rate_marginal(
    mixture: ProposalMixture, component_index: int, parameter_index: int, rate: float, trial_count: float
) -> None:
    """Set a cube-root coordinate to approximate the posterior of `rate` after `trial_count` trials."""
    cube_root = (rate + 1 / (trial_count + BETA_POWER)) ** (1 / 3)
    _set_marginal(
        mixture, component_index, parameter_index, cube_root, 0.36 * cube_root / math.sqrt(1 + rate * trial_count)
    )


@jit_helper
def initialise_mixture(
    curve: CurveView, modes: Floats, curve_index: int, is_guessing: bool, mixture: ProposalMixture
) -> None:
    """Write the initial proposal to `mixture`, in the coordinates of `WeightedSample`.

    One component approximates the prior, and the others are centred near the mode, with decreasing scales. If
    `is_guessing`, the boundary may also lie beyond either end of the continuum, with all responses at one asymptote, or
    at any location if the two asymptotes are equal. With many trials these regions are too narrow to be sampled by
    chance, so each has its own component.
    """
    fill_zeros(mixture.cholesky, PACKED_SIZE)
    mixture.weight[0] = broadcast(1 / LANES)
    upper, lower = count_curve_responses(curve)
    position_count, overdispersion = curve.end - curve.begin, modes[curve_index, OVERDISPERSION]
    # The equivalent number of independent trials.
    effective_trials = (upper + lower) / (1 + (upper + lower) / position_count * overdispersion * overdispersion)
    shrinkage = effective_trials / (effective_trials + BETA_POWER) / (upper + lower)
    lapse_left, lapse_right = min(upper * shrinkage, MAX_LAPSE), min(lower * shrinkage, MAX_LAPSE)
    first_mode_component = (_FLAT_COMPONENT if is_guessing else _PRIOR_COMPONENT) + 1
    for n in range(LANES):
        _set_marginal(mixture, n, LOCATION, 0.0, 0.45)
        _set_marginal(mixture, n, WIDTH, 0.9 * curve.flat_prior_end, 0.6 * curve.flat_prior_end)
        for j in range(LAPSE_LEFT, PARAMETER_COUNT):
            _set_marginal(mixture, n, j, 0.48, 0.17)
        if n >= first_mode_component:
            scale_fraction = (n - first_mode_component) / (LANES - 1 - first_mode_component)
            component_scale = (0.5 * modes[curve_index, WIDTH] + 0.5 / position_count) ** (0.3 + 0.7 * scale_fraction)
            _set_marginal(mixture, n, LOCATION, modes[curve_index, LOCATION], 0.2 * component_scale)
            _set_marginal(mixture, n, WIDTH, 0.5 * (modes[curve_index, WIDTH] + component_scale), 0.4 * component_scale)
            for j in range(LAPSE_LEFT, OVERDISPERSION):
                _set_rate_marginal(
                    mixture, n, j, modes[curve_index, j], (effective_trials / 3) ** (0.5 + 0.5 * scale_fraction)
                )
            _set_rate_marginal(
                mixture,
                n,
                OVERDISPERSION,
                overdispersion,
                2 * (effective_trials / position_count) ** (0.5 * scale_fraction),
            )
        elif n != _PRIOR_COMPONENT:
            _set_rate_marginal(
                mixture, n, OVERDISPERSION, overdispersion, 2 * math.sqrt(effective_trials / position_count)
            )
            plateau_trials = effective_trials / 8 if n == _FLAT_COMPONENT else effective_trials
            if n != _FLAT_COMPONENT:
                _set_marginal(mixture, n, LOCATION, -0.7 if n == _BELOW_RANGE_COMPONENT else 0.7, 0.11)
                _set_marginal(mixture, n, WIDTH, curve.min_width + 0.15, 0.1)
            if n != _BELOW_RANGE_COMPONENT:
                _set_rate_marginal(mixture, n, LAPSE_LEFT, lapse_left, plateau_trials)
            if n != _ABOVE_RANGE_COMPONENT:
                _set_rate_marginal(mixture, n, LAPSE_RIGHT, lapse_right, plateau_trials)
