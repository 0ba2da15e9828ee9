"""Start points for a model with one more peak.

A score test of a grid of fixed Gaussians against the residuals ranks the candidates for the new peak. Other starts
split or remove an existing peak.
"""

import math
from typing import NamedTuple

from cpbatch.experiments.discrimination.fitting.arrays import DiscriminationArrays
from cpbatch.experiments.discrimination.fitting.likelihood import (
    GAUSSIAN_SCALE,
    SeriesWorkspace,
    count_workspace_rows,
    evaluate_gaussian,
    evaluate_peaks,
)
from cpbatch.numeric.bounds import clip, copy_rows
from cpbatch.numeric.jit import jit_helper
from cpbatch.numeric.memory import (
    ScalarPointer,
    Scratch,
    VectorPointer,
    allocate_scratch,
    load_wide,
    offset_pointer,
    view_scalars,
    view_wide_rows,
)
from cpbatch.numeric.simd import (
    LANES,
    WIDE_FACTOR,
    Lanes,
    broadcast,
    exp,
    get_lane,
    maximum,
    minimum,
    sum_positions,
    where,
    widen,
)

_WIDTH_STEP = 0.55  # The grid's spacing in ln width.
_LOCATION_STEP = 0.9  # The grid's spacing in location, in widths.
_TRUNCATION_WIDTHS = 2.7  # A Gaussian is truncated this many widths from its centre.
# The grid covers widths from 1/200 of the span to twice the span; Newton steps can leave that range.
_MIN_LOG_WIDTH, _MAX_LOG_WIDTH = math.log(1 / 200), math.log(2.0)
_MAX_WIDTH_COUNT = math.ceil((_MAX_LOG_WIDTH - _MIN_LOG_WIDTH) / _WIDTH_STEP) + 1
_MAX_GRID_SIZE = _MAX_WIDTH_COUNT * (math.ceil(200 / _LOCATION_STEP) + 2)
# Steps are shortened by at most half to divide the span, which bounds the Gaussians that cover one position.
_MAX_VALUES_PER_POSITION = _MAX_WIDTH_COUNT * (math.ceil(4 * _TRUNCATION_WIDTHS / _LOCATION_STEP) + 1)
_FIELD_COUNT = 4


class GaussianGrid(NamedTuple):
    gaussian_count: int
    descriptors: ScalarPointer  # Per Gaussian: location, ln width, start wide row, end wide row (exclusive).
    values: ScalarPointer  # Each Gaussian's values over its own rows, concatenated.
    gain: VectorPointer
    amplitude: VectorPointer


def allocate_search_memory(arrays: DiscriminationArrays) -> Scratch:
    """Return scratch memory for the workspace and the grid of the largest series in `arrays`."""
    position_count = int(arrays.sizes.max())
    # Each Gaussian is padded to whole wide rows at both ends.
    value_count = _MAX_VALUES_PER_POSITION * position_count + 2 * WIDE_FACTOR * _MAX_GRID_SIZE
    return allocate_scratch(count_workspace_rows(position_count) + 3 * _MAX_GRID_SIZE + value_count // LANES + 1)


@jit_helper
def build_grid(workspace: SeriesWorkspace) -> GaussianGrid:
    """Return the grid of Gaussians for `workspace`, stored in its `free_memory`."""
    memory, x, n = workspace.free_memory, workspace.x, workspace.position_count
    descriptors, values = (
        view_scalars(offset_pointer(memory, 2 * _MAX_GRID_SIZE)),
        view_scalars(offset_pointer(memory, 3 * _MAX_GRID_SIZE)),
    )
    min_log_width = min(max(get_lane(workspace.bounds.lower[3], 0), _MIN_LOG_WIDTH), _MAX_LOG_WIDTH)
    max_log_width = min(max(get_lane(workspace.bounds.upper[3], 0), min_log_width), _MAX_LOG_WIDTH)
    step_count = math.ceil((max_log_width - min_log_width) / _WIDTH_STEP)
    gaussian_count = value_index = 0
    for step in range(step_count + 1):
        log_width = min_log_width + (max_log_width - min_log_width) * step / max(step_count, 1)
        width = math.exp(log_width)
        inverse_width = GAUSSIAN_SCALE / width
        interval_count = math.ceil(1 / (_LOCATION_STEP * width))
        start_index = end_index = 0
        for location_index in range(interval_count + 1):
            location = location_index / interval_count
            while start_index < n and x[start_index] < location - _TRUNCATION_WIDTHS * width:
                start_index += 1
            while end_index < n and x[end_index] <= location + _TRUNCATION_WIDTHS * width:
                end_index += 1
            offset, start_row, end_row = (
                gaussian_count * _FIELD_COUNT,
                start_index // WIDE_FACTOR,
                -(-end_index // WIDE_FACTOR),
            )
            descriptors[offset], descriptors[offset + 1], descriptors[offset + 2], descriptors[offset + 3] = (
                location,
                log_width,
                start_row,
                end_row,
            )
            gaussian_count += 1
            for i in range(start_row * WIDE_FACTOR, end_row * WIDE_FACTOR):
                z = (x[i] - location) * inverse_width
                values[value_index] = -z * z if start_index <= i < end_index else -math.inf
                value_index += 1
    rows = offset_pointer(memory, 3 * _MAX_GRID_SIZE)
    for row in range(-(-value_index // LANES)):
        rows[row] = evaluate_gaussian(rows[row])
    return GaussianGrid(gaussian_count, descriptors, values, memory, offset_pointer(memory, _MAX_GRID_SIZE))


@jit_helper
def scan_residuals(
    workspace: SeriesWorkspace, grid: GaussianGrid, parent: VectorPointer, parameter_count: int
) -> Lanes:
    """Write each Gaussian's estimated amplitude and LL gain over `parent` to `grid`, adjusted for the baseline.

    Return each lane's largest squared standardised score, of either sign.
    """
    evaluate_peaks(workspace, parent, parameter_count)
    b = parent[0]
    residual, weight, cross_derivative = (
        view_wide_rows(workspace.peak_sum),
        view_wide_rows(workspace.weight),
        view_wide_rows(workspace.cross_derivative),
    )
    baseline_score, baseline_weight = broadcast(0.0), broadcast(0.0)
    for i in range(workspace.wide_row_count):
        different, trials = view_wide_rows(workspace.different)[i], load_wide(workspace.trials, i)
        complement = maximum(1.0 - residual[i], 0.02)
        p = b + (1.0 - b) * residual[i]
        precision = 1.0 / (maximum(p, 0.02) * complement)
        residual[i] = (different - trials * p) * precision
        weight[i] = trials * (1.0 - b) * precision
        cross_derivative[i] = weight[i] * complement
        baseline_score += sum_positions(residual[i] * complement)
        baseline_weight += sum_positions(cross_derivative[i] * complement)
    inverse_baseline_weight = 1.0 / baseline_weight
    value_index, max_statistic = 0, broadcast(0.0)
    for gaussian_index in range(grid.gaussian_count):
        scores = informations = cross_terms = widen(0.0)
        for i in range(
            int(grid.descriptors[gaussian_index * _FIELD_COUNT + 2]),
            int(grid.descriptors[gaussian_index * _FIELD_COUNT + 3]),
        ):
            g = load_wide(grid.values, value_index)
            value_index += 1
            scores += residual[i] * g
            informations += weight[i] * (g * g)
            cross_terms += cross_derivative[i] * g
        cross_information = sum_positions(cross_terms)
        score = sum_positions(scores) - cross_information * inverse_baseline_weight * baseline_score
        information = maximum(
            sum_positions(informations) - cross_information * cross_information * inverse_baseline_weight, 1e-6
        )
        unconstrained_u = score / information
        max_statistic = maximum(score * unconstrained_u, max_statistic)
        u = minimum(maximum(unconstrained_u, 0.01), 1.0)
        grid.amplitude[gaussian_index] = u
        grid.gain[gaussian_index] = u * (score - 0.5 * u * information)
    return max_statistic


@jit_helper
def add_best_peak(
    workspace: SeriesWorkspace, grid: GaussianGrid, parent: VectorPointer, parameter_count: int, child: VectorPointer
) -> None:
    """Write `parent` plus the highest-gain Gaussian of `grid` to `child`.

    That Gaussian and its neighbours in location and width are excluded from later calls.
    """
    best_gain, u, location, log_width = grid.gain[0], grid.amplitude[0], broadcast(0.0), broadcast(grid.descriptors[1])
    for gaussian_index in range(1, grid.gaussian_count):
        is_better = grid.gain[gaussian_index] > best_gain
        best_gain = maximum(grid.gain[gaussian_index], best_gain)
        u = where(is_better, grid.amplitude[gaussian_index], u)
        location = where(is_better, grid.descriptors[gaussian_index * _FIELD_COUNT], location)
        log_width = where(is_better, grid.descriptors[gaussian_index * _FIELD_COUNT + 1], log_width)
    inverse_width = exp(-log_width)
    for gaussian_index in range(grid.gaussian_count):
        scaled_distance, log_width_ratio = (
            (grid.descriptors[gaussian_index * _FIELD_COUNT] - location) * inverse_width,
            grid.descriptors[gaussian_index * _FIELD_COUNT + 1] - log_width,
        )
        grid.gain[gaussian_index] = where(
            0.4 * scaled_distance * scaled_distance + log_width_ratio * log_width_ratio < 1.0,
            -1e30,
            grid.gain[gaussian_index],
        )
    copy_rows(parent, child, parameter_count)
    child[parameter_count], child[parameter_count + 1] = minimum(u, 0.9), location
    child[parameter_count + 2] = clip(log_width, workspace.bounds.lower[3], workspace.bounds.upper[3])


@jit_helper
def propose_start(
    workspace: SeriesWorkspace,
    grid: GaussianGrid,
    parent: VectorPointer,
    parameter_count: int,
    move_index: int,
    child: VectorPointer,
) -> None:
    """Write `parent` plus one peak to `child`. `scan_residuals` must have been called on `parent`.

    If `move_index` is less than the peak count of `parent`, peak `move_index` is split into two narrower peaks.
    Otherwise the highest-gain Gaussian remaining in `grid` is added.
    """
    j = 1 + 3 * move_index
    if j >= parameter_count:
        add_best_peak(workspace, grid, parent, parameter_count, child)
        return
    copy_rows(parent, child, parameter_count)
    shift = 0.8 * exp(parent[j + 2])
    child[j] = child[parameter_count] = 0.85 * parent[j]
    child[j + 1], child[parameter_count + 1] = maximum(parent[j + 1] - shift, 0.0), minimum(parent[j + 1] + shift, 1.0)
    child[j + 2] = child[parameter_count + 2] = clip(
        parent[j + 2] - 0.7, workspace.bounds.lower[3], workspace.bounds.upper[3]
    )


@jit_helper
def remove_peak(point: VectorPointer, parameter_count: int, peak_index: int, reduced_point: VectorPointer) -> None:
    """Write `point` without peak `peak_index` to `reduced_point`. The last peak is moved to index `peak_index`."""
    copy_rows(point, reduced_point, parameter_count)
    for m in range(3):
        reduced_point[1 + 3 * peak_index + m] = point[parameter_count - 3 + m]
