"""Global maximisation of one model's likelihood for a series.

For fixed q, the log-likelihood has a single maximum in lapse and bias. The search profiles those out on a grid of noise
and preferred VOT, then takes Newton steps from the grid's eight best local maxima.
"""

import math

import numpy as np

from cpbatch.experiments.adaptation.fitting.intervals import LAPSE_ERROR_COLUMN, VALUE_COLUMN, compute_profile_intervals
from cpbatch.experiments.adaptation.fitting.likelihood import compute_log_likelihood, maximise_likelihood
from cpbatch.experiments.adaptation.fitting.workspace import (
    BIAS,
    COORDINATE_COUNT,
    LAPSE,
    NOISE,
    PREFERRED_VOT,
    AdaptationArrays,
    KernelModel,
    SeriesWorkspace,
    load_series,
    predict_choices,
)
from cpbatch.numeric.arrays import Floats, Integers
from cpbatch.numeric.bounds import clip_point
from cpbatch.numeric.hill_climb import draw_random_point
from cpbatch.numeric.jit import jit_helper, jit_kernel
from cpbatch.numeric.memory import Scratch, VectorPointer, get_vector_pointer, stack_alloc
from cpbatch.numeric.rng import RESTART_STREAM, get_stream_address
from cpbatch.numeric.simd import LANES, Lanes, broadcast, get_lane, maximum, sqrt, with_lane

# Preferred-VOT nodes: within the range of pair midpoints; on each side of it.
_INNER_NODE_COUNT, _OUTER_NODE_COUNT = 20, 4
_GRID_ROW_COUNT = _INNER_NODE_COUNT + 2 * _OUTER_NODE_COUNT


def allocate_visits(restarts: int) -> Floats:
    """Allocate a row per visited point: its coordinates, `VALUE_COLUMN` and `LAPSE_ERROR_COLUMN`."""
    return np.empty(((_GRID_ROW_COUNT + 1 + -(-restarts // LANES)) * LANES, LAPSE_ERROR_COLUMN + 1))


@jit_kernel
def fit_series(
    arrays: AdaptationArrays,
    model: KernelModel,
    series_indices: Integers,
    with_profile: bool,
    memory: Scratch,
    visits: Floats,
    log_likelihoods: Floats,
    estimates: Floats,
) -> None:
    """Fit each series in `series_indices`, writing to `log_likelihoods` and `estimates`.

    `estimates` has shape (series, coordinates, 3): the estimate and, if `with_profile`, its interval bounds.
    """
    point = stack_alloc(COORDINATE_COUNT)
    for series_index in series_indices:
        workspace = load_series(arrays, model, series_index, get_vector_pointer(memory))
        row_count = _GRID_ROW_COUNT if model.dimension > PREFERRED_VOT else 1
        _scan_grid(workspace, point, row_count, visits)
        _select_starts(workspace, point, row_count, visits)
        best_index, visit_count = row_count * LANES, _maximise_from_starts(workspace, point, row_count, visits)
        for visit_index in range(best_index, visit_count):
            best_index = (
                visit_index if visits[visit_index, VALUE_COLUMN] > visits[best_index, VALUE_COLUMN] else best_index
            )
        for j in range(COORDINATE_COUNT):
            point[j], estimates[series_index, j, 0] = broadcast(visits[best_index, j]), visits[best_index, j]
        log_likelihoods[series_index] = compute_log_likelihood(workspace, point)
        if with_profile:
            compute_profile_intervals(workspace, visits, visit_count, best_index, estimates)


# Separate from the kernel, because Numba compiles a function twice if both a kernel and a helper call it.
@jit_helper
def _maximise_from_starts(workspace: SeriesWorkspace, point: VectorPointer, row_count: int, visits: Floats) -> int:
    """Maximise from `point`, then from random starts up to the capacity of `visits`. Return its filled row count."""
    dimension, block_count = workspace.model.dimension, len(visits) // LANES - _GRID_ROW_COUNT
    for block in range(block_count):
        if block:
            draw_random_point(
                point,
                dimension,
                workspace.bounds,
                get_stream_address(workspace.arrays.seed[workspace.series_index], RESTART_STREAM, 0, block),
            )
        value = maximise_likelihood(workspace, point, dimension)
        predict_choices(workspace, point[NOISE], point[PREFERRED_VOT], workspace.buffers.q)
        _record_visits(workspace, point, value, row_count + block, visits)
    return (row_count + block_count) * LANES


@jit_helper
def _scan_grid(workspace: SeriesWorkspace, point: VectorPointer, row_count: int, visits: Floats) -> None:
    """Maximise over lapse and bias at each grid node. A row has one preferred VOT, and one noise per lane."""
    arrays, bounds = workspace.arrays, workspace.bounds
    within_sd = workspace.model.prior.within[arrays.stop[workspace.series_index]]
    lower_limit, upper_limit = get_lane(bounds.lower[PREFERRED_VOT], 0), get_lane(bounds.upper[PREFERRED_VOT], 0)
    low, high, first_rate = 1.0 * upper_limit, 1.0 * lower_limit, 0.0
    for n in range(workspace.pair_offset, workspace.pair_offset + workspace.pair_count):
        midpoint = min(max((arrays.vots[n, 0] + arrays.vots[n, 1]) / (2 * within_sd), lower_limit), upper_limit)
        low, high, first_rate = (
            min(low, midpoint),
            max(high, midpoint),
            first_rate + arrays.response_counts[n, 0] / workspace.trial_count,
        )
    fraction = broadcast(0.0)
    for lane_index in range(LANES):
        fraction = with_lane(fraction, lane_index, lane_index / (LANES - 1))
    for row in range(row_count):
        preferred_vot = low + (high - low) * min(max((row - _OUTER_NODE_COUNT) / (_INNER_NODE_COUNT - 1), 0.0), 1.0)
        preferred_vot += (lower_limit - low) * (max(_OUTER_NODE_COUNT - row, 0) / _OUTER_NODE_COUNT) ** 2
        preferred_vot += (upper_limit - high) * (
            max(row + 1 - _OUTER_NODE_COUNT - _INNER_NODE_COUNT, 0) / _OUTER_NODE_COUNT
        ) ** 2
        point[LAPSE], point[BIAS], point[PREFERRED_VOT] = (
            broadcast(0.7),
            broadcast(first_rate),
            broadcast(preferred_vot),
        )
        point[NOISE] = bounds.lower[NOISE] + fraction * (bounds.upper[NOISE] - bounds.lower[NOISE])
        clip_point(point, COORDINATE_COUNT, bounds)
        predict_choices(workspace, point[NOISE], point[PREFERRED_VOT], workspace.buffers.q)
        _record_visits(
            workspace, point, maximise_likelihood(workspace, point, min(workspace.model.dimension, 2)), row, visits
        )


@jit_helper
def _record_visits(workspace: SeriesWorkspace, point: VectorPointer, value: Lanes, row: int, visits: Floats) -> None:
    """Write each lane's point to `visits`, with a lapse standard error inversely proportional to the SD of q."""
    response_counts, total, sum_of_squares = workspace.arrays.response_counts, broadcast(0.0), broadcast(0.0)
    for n in range(workspace.pair_count):
        q, trial_count = (
            workspace.buffers.q[n] - 0.5,
            response_counts[workspace.pair_offset + n, 0] + response_counts[workspace.pair_offset + n, 1],
        )
        total, sum_of_squares = total + trial_count * q, sum_of_squares + trial_count * q * q
    lapse_error = 0.5 / sqrt(maximum(sum_of_squares - total * total / workspace.trial_count, 1e-6))
    offset = 1.0 * get_lane(workspace.offset[0], 0)  # In float64.
    for lane_index in range(LANES):
        for j in range(COORDINATE_COUNT):
            visits[row * LANES + lane_index, j] = get_lane(point[j], lane_index)
        visits[row * LANES + lane_index, VALUE_COLUMN] = offset + get_lane(value, lane_index)
        visits[row * LANES + lane_index, LAPSE_ERROR_COLUMN] = get_lane(lapse_error, lane_index)


@jit_helper
def _select_starts(workspace: SeriesWorkspace, point: VectorPointer, row_count: int, visits: Floats) -> None:
    """Set the lanes of `point` to the grid's best local maxima, followed by its best remaining nodes."""
    start_scores = broadcast(-math.inf)
    max_value = -math.inf
    for node in range(row_count * LANES):
        max_value = max(max_value, visits[node, VALUE_COLUMN])
    for node in range(row_count * LANES):
        row, lane_index, is_maximum = node // LANES, node % LANES, True
        for neighbour_row in range(max(row - 1, 0), min(row + 2, row_count)):
            for neighbour_lane in range(max(lane_index - 1, 0), min(lane_index + 2, LANES)):
                is_maximum &= visits[neighbour_row * LANES + neighbour_lane, VALUE_COLUMN] <= visits[node, VALUE_COLUMN]
        # At lapse 1 the likelihood is flat, so such a node is not counted as a maximum.
        is_maximum &= visits[node, LAPSE] < 1
        score, worst_lane = visits[node, VALUE_COLUMN] - max_value - (0.0 if is_maximum else 1e3), 0
        for other_lane in range(LANES):
            worst_lane = (
                other_lane if get_lane(start_scores, other_lane) < get_lane(start_scores, worst_lane) else worst_lane
            )
        if score > get_lane(start_scores, worst_lane):
            start_scores = with_lane(start_scores, worst_lane, score)
            for j in range(COORDINATE_COUNT):
                point[j] = with_lane(point[j], worst_lane, visits[node, j])
    workspace.offset[0] = broadcast(max_value)
