"""95% profile-likelihood intervals for the height, location and width of each selected peak.

An interval holds the values whose profile log-likelihood is within a cutoff of the maximum. It therefore contains the
estimate, and ends at a parameter bound that is within the cutoff. Each peak is restricted to its own range of the
continuum, which prevents label switching. The six bounds of a peak's intervals are found in parallel, one per lane.
"""

import math

import numpy as np

from cpbatch.experiments.discrimination import calibration
from cpbatch.experiments.discrimination.fitting.arrays import DiscriminationArrays
from cpbatch.experiments.discrimination.fitting.estimates import write_point
from cpbatch.experiments.discrimination.fitting.likelihood import (
    SEARCH_PENALTY,
    SeriesWorkspace,
    compute_derivatives,
    evaluate_objective,
    load_series,
    refine_point,
)
from cpbatch.experiments.discrimination.fitting.scan import allocate_search_memory, remove_peak
from cpbatch.experiments.discrimination.inference.boundaries import BoundaryFits, constrain_locations
from cpbatch.experiments.discrimination.model import HEIGHT, LOCATION, LOG_LIKELIHOOD, WIDTH
from cpbatch.numeric.arrays import Floats, Integers
from cpbatch.numeric.bounds import MAX_PARAMETERS, Bounds, clip, clip_point, copy_rows, copy_rows_where, fill_zeros
from cpbatch.numeric.jit import jit_helper, jit_inline, jit_kernel
from cpbatch.numeric.memory import Scratch, VectorPointer, get_vector_pointer, offset_pointer, stack_alloc
from cpbatch.numeric.newton import StartQueue, get_packed_offset, newton_maximise
from cpbatch.numeric.parallel import ThreadPool
from cpbatch.numeric.simd import (
    LANES,
    Lanes,
    any_lane,
    broadcast,
    exp,
    get_lane,
    log,
    maximum,
    minimum,
    where,
    with_lane,
)

_HALF_CHI2 = 1.9207  # The asymptotic cutoff.
_MAX_BRACKET_STEPS = 20
_UNBRACKETED = 1e9

# The workspace, the offsets of the peak and of any trend in a point, the target height, and the weight of the height
# constraint (0 in the lanes that profile location or width).
type ConstrainedData = tuple[SeriesWorkspace, int, int, Lanes, Lanes]


def compute_profile_intervals(
    arrays: DiscriminationArrays, boundaries: BoundaryFits, thread_pool: ThreadPool
) -> Floats:
    """Return the interval bounds, indexed by series, peak, HEIGHT, LOCATION or WIDTH, and low or high.

    They are NaN where there is no selected peak.
    """
    selected_peaks = boundaries.peaks
    ci_bounds = np.full((*selected_peaks.shape, 2), np.nan)
    tasks = np.argwhere(np.arange(ci_bounds.shape[1]) < boundaries.counts[:, None]).copy()
    thread_pool.map_tasks(
        lambda task_rows: _profile_peaks(
            arrays, task_rows, boundaries, calibration.SELECTION_CORRECTION, allocate_search_memory(arrays), ci_bounds
        ),
        tasks,
    )
    first_position, last_position = arrays.first_position[:, None, None], arrays.last_position[:, None, None]
    ci_bounds[:, :, LOCATION] = np.clip(
        first_position + (last_position - first_position) * ci_bounds[:, :, LOCATION], first_position, last_position
    )
    width_bounds = arrays.min_width[:, None, None], arrays.max_width[:, None, None]
    ci_bounds[:, :, WIDTH] = np.clip((last_position - first_position) * np.exp(ci_bounds[:, :, WIDTH]), *width_bounds)
    ci_bounds[:, :, HEIGHT] = np.clip(ci_bounds[:, :, HEIGHT], arrays.chance, 1)
    return np.stack(
        [np.minimum(ci_bounds[..., 0], selected_peaks), np.maximum(ci_bounds[..., 1], selected_peaks)], axis=-1
    )


@jit_helper
def _compute_peak_height(
    point: VectorPointer, parameter_count: int, j: int, trend_offset: int, height_gradient: VectorPointer
) -> Lanes:
    """Return the height of the peak at offset `j`, including the trend, and write its `height_gradient`."""
    baseline_complement, peak_sum = 1.0 - point[0], point[j]
    fill_zeros(height_gradient, parameter_count)
    for k in range(trend_offset, parameter_count, 3):
        inverse_width = exp(-point[k + 2])
        z = (point[j + 1] - point[k + 1]) * inverse_width
        gaussian = exp(maximum(-0.5 * z * z, -20.0))
        peak_sum += point[k] * gaussian
        height_gradient[k] = baseline_complement * gaussian
        height_gradient[k + 1] = height_gradient[k] * point[k] * z * inverse_width
        height_gradient[k + 2] = height_gradient[k] * point[k] * z * z
        height_gradient[j + 1] -= height_gradient[k + 1]
    height_gradient[0], height_gradient[j] = 1.0 - peak_sum, baseline_complement
    return point[0] + baseline_complement * peak_sum


@jit_helper
def _evaluate_constrained_objective(data: ConstrainedData, point: VectorPointer, parameter_count: int) -> Lanes:
    workspace, j, trend_offset, target_height, constraint_weight = data
    height_error = (
        _compute_peak_height(point, parameter_count, j, trend_offset, stack_alloc(MAX_PARAMETERS)) - target_height
    )
    return (
        evaluate_objective((workspace, SEARCH_PENALTY), point, parameter_count)
        - 0.5 * constraint_weight * height_error * height_error
    )


@jit_helper
def _compute_constrained_derivatives(
    data: ConstrainedData, point: VectorPointer, parameter_count: int, derivatives: VectorPointer
) -> None:
    """Write the derivatives of the objective with the height constraint to `derivatives`.

    Height is not a search coordinate, so a quadratic penalty constrains it.
    """
    workspace, j, trend_offset, target_height, constraint_weight = data
    compute_derivatives((workspace, SEARCH_PENALTY), point, parameter_count, derivatives)
    height_gradient, curvature = stack_alloc(MAX_PARAMETERS), offset_pointer(derivatives, 2 * parameter_count)
    penalty_slope = constraint_weight * (
        _compute_peak_height(point, parameter_count, j, trend_offset, height_gradient) - target_height
    )
    for row in range(parameter_count):
        derivatives[row] -= penalty_slope * height_gradient[row]
        for column in range(row + 1):
            curvature[get_packed_offset(row) + column] += (
                constraint_weight * height_gradient[row] * height_gradient[column]
            )


@jit_inline
def _find_interval_bounds(
    workspace: SeriesWorkspace, optimum: VectorPointer, parameter_count: int, j: int, trend_offset: int, cutoff: float
) -> Lanes:
    """Return the interval bounds of the peak at offset `j`, by bracketing `cutoff` and interpolating.

    Lanes 2f and 2f + 1 hold the lower and the upper bound of field f.
    """
    point, inner_point, height_gradient = (
        stack_alloc(MAX_PARAMETERS),
        stack_alloc(MAX_PARAMETERS),
        stack_alloc(MAX_PARAMETERS),
    )
    lower, upper = stack_alloc(MAX_PARAMETERS), stack_alloc(MAX_PARAMETERS)
    field = direction = broadcast(0.0)
    for lane_index in range(LANES):
        field, direction = (
            with_lane(field, lane_index, lane_index // 2 % 3),
            with_lane(direction, lane_index, 2 * (lane_index % 2) - 1),
        )
    is_height, is_location, is_width = field < LOCATION, (field > HEIGHT) & (field < WIDTH), field > LOCATION
    copy_rows(workspace.bounds.lower, lower, parameter_count)
    copy_rows(workspace.bounds.upper, upper, parameter_count)
    for k in range(5, trend_offset, 3):
        midpoint = 0.5 * (optimum[k] + optimum[k - 3])
        lower[k], upper[k - 3] = minimum(midpoint, upper[k]), maximum(midpoint, lower[k - 3])
    max_value = refine_point(workspace, optimum, parameter_count, SEARCH_PENALTY, 20, 1e-4)
    copy_rows(optimum, inner_point, parameter_count)
    origin = where(
        is_height,
        _compute_peak_height(optimum, parameter_count, j, trend_offset, height_gradient),
        where(is_location, optimum[j + 1], optimum[j + 2]),
    )
    lower_limit = where(is_height, lower[0], where(is_location, lower[j + 1], lower[j + 2]))
    upper_limit = where(is_height, 1.0, where(is_location, upper[j + 1], upper[j + 2]))
    max_distance = maximum(where(direction < 0.0, origin - lower_limit, upper_limit - origin), 0.0)
    low_location, high_location, low_width, high_width = lower[j + 1], upper[j + 1], lower[j + 2], upper[j + 2]
    trial_count = workspace.mean_trials * workspace.position_count
    constraint_weight = where(is_height, 500.0 * trial_count, 0.0)
    # The root of the deviance is nearly linear in the distance, so interpolation converges quickly.
    target_root = math.sqrt(2 * cutoff)
    inner_distance, inner_root, outer_distance, outer_root = (
        broadcast(0.0),
        broadcast(0.0),
        broadcast(_UNBRACKETED),
        broadcast(_UNBRACKETED),
    )
    distance = minimum(where(is_location, exp(optimum[j + 2]), 1.0) * (1.5 / math.sqrt(trial_count)), max_distance)
    for _ in range(_MAX_BRACKET_STEPS):
        target = origin + direction * distance
        lower[j + 1], upper[j + 1] = where(is_location, target, low_location), where(is_location, target, high_location)
        lower[j + 2], upper[j + 2] = where(is_width, target, low_width), where(is_width, target, high_width)
        copy_rows(inner_point, point, parameter_count)
        height_error = target - _compute_peak_height(point, parameter_count, j, trend_offset, height_gradient)
        point[j] += where(is_height, height_error / height_gradient[j], 0.0)
        clip_point(point, parameter_count, Bounds(lower, upper))
        data, queue = (workspace, j, trend_offset, target, constraint_weight), StartQueue(point, stack_alloc(1), 1)
        value = newton_maximise(
            _evaluate_constrained_objective,
            _compute_constrained_derivatives,
            data,
            queue,
            parameter_count,
            Bounds(lower, upper),
            25,
            1e-4,
            workspace.rounding_error,
        )
        root = exp(0.5 * log(maximum(2.0 * (max_value - value), 1e-6)))
        is_inside = root < target_root
        copy_rows_where(is_inside, point, inner_point, parameter_count)
        inner_distance, inner_root = where(is_inside, distance, inner_distance), where(is_inside, root, inner_root)
        outer_distance, outer_root = where(is_inside, outer_distance, distance), where(is_inside, outer_root, root)
        interpolated_distance = inner_distance + (outer_distance - inner_distance) * clip(
            (target_root - inner_root) / (outer_root - inner_root), broadcast(0.1), broadcast(0.9)
        )
        extrapolated_distance = minimum(
            inner_distance * clip(1.05 * target_root / inner_root, broadcast(1.2), broadcast(2.0)), max_distance
        )
        distance = where(outer_distance < _UNBRACKETED, interpolated_distance, extrapolated_distance)
        if not any_lane((inner_distance < max_distance) & (outer_root - inner_root > 0.15)):
            break
    interpolated_distance = inner_distance + (outer_distance - inner_distance) * (target_root - inner_root) / (
        outer_root - inner_root
    )
    # An unbracketed bound is the parameter's limit. The caller clips the extra 1e-6, which makes it exact.
    return origin + direction * where(outer_distance < _UNBRACKETED, interpolated_distance, max_distance + 1e-6)


@jit_kernel
def _profile_peaks(
    arrays: DiscriminationArrays,
    tasks: Integers,
    boundaries: BoundaryFits,
    selection_correction: float,
    memory: Scratch,
    ci_bounds: Floats,
) -> None:
    optimum, reduced_point = stack_alloc(MAX_PARAMETERS), stack_alloc(MAX_PARAMETERS)
    for task_index in range(len(tasks)):
        index, peak_index = tasks[task_index, 0], tasks[task_index, 1]
        workspace, parameter_count = (
            load_series(arrays, index, get_vector_pointer(memory)),
            1 + 3 * boundaries.gaussian_counts[index],
        )
        write_point(
            arrays, index, boundaries.estimate[index], boundaries.gaussian_counts[index], workspace.bounds, optimum
        )
        remove_peak(optimum, parameter_count, peak_index, reduced_point)
        reduced_log_likelihood = (
            get_lane(refine_point(workspace, reduced_point, parameter_count - 3, SEARCH_PENALTY, 20, 0.01), 0)
            + workspace.offset
        )
        improvement = max(boundaries.estimate[index, LOG_LIKELIHOOD] - reduced_log_likelihood, selection_correction)
        if boundaries.is_refitted[index]:
            constrain_locations(workspace.bounds, boundaries, index)
        cutoff = _HALF_CHI2 * (1 + selection_correction / improvement)
        lane_bounds = _find_interval_bounds(
            workspace, optimum, parameter_count, 1 + 3 * peak_index, 1 + 3 * boundaries.counts[index], cutoff
        )
        for lane_index in range(6):
            ci_bounds[index, peak_index, lane_index // 2, lane_index % 2] = get_lane(lane_bounds, lane_index)
