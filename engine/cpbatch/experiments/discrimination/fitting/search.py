"""The global search for each model's maximum-likelihood fit.

It starts with the paper's random restarts, in independent blocks. The hybrid search shortens those hill climbs and
refines their results with Newton steps. It keeps each model's eight best distinct optima in a beam (a row of objective
values followed by the parameter rows, one optimum per lane), and improves them by adding a peak to the simpler model's
optima, splitting a peak or relocating one. Optima found on binned positions are refined on the original positions.
"""

import math
from typing import NamedTuple

import numpy as np

from cpbatch.experiments.discrimination.fitting.arrays import DiscriminationArrays, PositionBins
from cpbatch.experiments.discrimination.fitting.estimates import (
    sort_peaks,
    write_estimate,
    write_flat_estimate,
    write_nested_estimate,
)
from cpbatch.experiments.discrimination.fitting.likelihood import (
    SEARCH_PENALTY,
    SeriesWorkspace,
    evaluate_objective,
    load_series,
    refine_point,
    refine_points,
)
from cpbatch.experiments.discrimination.fitting.scan import (
    GaussianGrid,
    add_best_peak,
    allocate_search_memory,
    build_grid,
    propose_start,
    remove_peak,
    scan_residuals,
)
from cpbatch.experiments.discrimination.model import BASELINE, FIRST_PEAK, LOG_LIKELIHOOD
from cpbatch.numeric.arrays import Floats, Integers
from cpbatch.numeric.bounds import MAX_PARAMETERS, copy_rows
from cpbatch.numeric.hill_climb import StepSchedule, draw_random_point, hill_climb
from cpbatch.numeric.jit import jit_helper, jit_inline, jit_kernel
from cpbatch.numeric.memory import (
    Scratch,
    VectorPointer,
    allocate_scratch,
    get_vector_pointer,
    offset_pointer,
    stack_alloc,
    view_scalars,
)
from cpbatch.numeric.newton import StartQueue
from cpbatch.numeric.parallel import ThreadPool
from cpbatch.numeric.rng import RESTART_STREAM, get_stream_address
from cpbatch.numeric.simd import LANES, broadcast, get_lane
from cpbatch.settings import MAX_PEAKS, Settings

_DUPLICATE_TOLERANCE = 0.004  # Optima whose values differ by less are duplicates.


@jit_helper
def reset_beam(beam: VectorPointer, placeholder: VectorPointer, parameter_count: int) -> None:
    """Set the values of `beam` to −∞, and every lane's point to lane 0 of `placeholder` so that it is valid."""
    beam[0] = broadcast(-math.inf)
    for j in range(parameter_count):
        beam[1 + j] = broadcast(view_scalars(placeholder)[j * LANES])


@jit_helper
def update_beam(beam: VectorPointer, queue: StartQueue, candidate_count: int, parameter_count: int) -> None:
    """Insert the first `candidate_count` optima of `queue` into `beam`.

    An optimum is compared with its duplicate in `beam`, or with the lowest-valued entry if it has no duplicate, and
    replaces that entry if its objective value is higher.
    """
    beam_values, values, points = view_scalars(beam), view_scalars(queue.values), view_scalars(queue.points)
    for n in range(candidate_count):
        slot = 0
        for lane_index in range(LANES):
            if abs(beam_values[lane_index] - values[n]) < _DUPLICATE_TOLERANCE:
                slot = lane_index
                break
            if beam_values[lane_index] < beam_values[slot]:
                slot = lane_index
        if values[n] > beam_values[slot]:
            beam_values[slot] = values[n]
            for j in range(parameter_count):
                beam_values[(1 + j) * LANES + slot] = points[(n // LANES * parameter_count + j) * LANES + n % LANES]


class SearchConfig(NamedTuple):
    schedule: StepSchedule
    penalty_weight: float
    is_hybrid: bool


# Longer hill climbs before the Newton steps find fewer optima, because many starts converge to the same basin.
SEARCH_CONFIGS = {
    "climb": SearchConfig(StepSchedule(1000, 1.0, 0.02), 1e3, False),
    "hybrid": SearchConfig(StepSchedule(2, 1.0, 0.5), SEARCH_PENALTY, True),
}
_MAX_ITERATIONS, _TOLERANCE = 20, 3e-3
_ADD_CANDIDATES, _MOVE_CANDIDATES = 4, 2  # Candidate locations for an added and a moved peak.
_RESTARTS_PER_LANE = 4  # In one block.
_QUEUE_CAPACITY = max(_RESTARTS_PER_LANE, MAX_PEAKS + _ADD_CANDIDATES, MAX_PEAKS * _MOVE_CANDIDATES)
_QUEUE_ROWS = _QUEUE_CAPACITY * MAX_PARAMETERS
_CANDIDATE_MARGIN = 0.1  # An optimum further below the best cannot be the best in float64 either.


def fit_models(arrays: DiscriminationArrays, settings: Settings, thread_pool: ThreadPool) -> Floats:
    """Return the estimates, indexed by series and peak count; NaN for peak counts above `arrays.max_peaks`."""
    config, restart_count, max_peaks = SEARCH_CONFIGS[settings.search], settings.random_start_count, settings.max_peaks
    binned_arrays, block_count = (
        PositionBins(arrays).arrays if config.is_hybrid else arrays,
        -(-restart_count // (_RESTARTS_PER_LANE * LANES)),
    )
    shape = arrays.series_count, max_peaks + 1, block_count, (2 + 3 * max_peaks) * LANES
    beams = allocate_scratch(math.prod(shape) // LANES)[: math.prod(shape)].reshape(shape)
    thread_pool.map_tasks(
        lambda tasks: _run_restarts(
            binned_arrays, tasks, restart_count, config, allocate_search_memory(binned_arrays), beams
        ),
        arrays.build_tasks(block_count),
    )
    estimates = np.full((arrays.series_count, max_peaks + 1, FIRST_PEAK + 3 * max_peaks), np.nan)
    candidates = np.empty_like(estimates[:, 0])
    thread_pool.map_tasks(
        lambda tasks: _finalise_estimates(
            arrays, binned_arrays, tasks, beams, config.is_hybrid, allocate_search_memory(arrays), candidates, estimates
        ),
        np.arange(arrays.series_count),
    )
    return sort_peaks(estimates)


@jit_kernel
def _run_restarts(
    arrays: DiscriminationArrays,
    tasks: Integers,
    restart_count: int,
    config: SearchConfig,
    memory: Scratch,
    beams: Scratch,
) -> None:
    """Run the block of random restarts that each row of `tasks` names, and write its best optima to `beams`."""
    points, values = stack_alloc(_QUEUE_ROWS), stack_alloc(_QUEUE_CAPACITY)
    for task_index in range(len(tasks)):
        index, peak_count, block_index = tasks[task_index, 0], tasks[task_index, 1], tasks[task_index, 2]
        workspace, parameter_count = load_series(arrays, index, get_vector_pointer(memory)), 1 + 3 * peak_count
        block_size = min(restart_count - block_index * _RESTARTS_PER_LANE * LANES, _RESTARTS_PER_LANE * LANES)
        queue, data = StartQueue(points, values, -(-block_size // LANES)), (workspace, config.penalty_weight)
        for queue_index in range(queue.length):
            point, rng_address = (
                offset_pointer(points, queue_index * parameter_count),
                get_stream_address(
                    arrays.seed[index], RESTART_STREAM, peak_count, block_index * _RESTARTS_PER_LANE + queue_index
                ),
            )
            draw_random_point(point, parameter_count, workspace.bounds, rng_address)
            values[queue_index] = hill_climb(
                evaluate_objective,
                data,
                point,
                parameter_count,
                workspace.bounds,
                config.schedule,
                rng_address + parameter_count,
            )
        if config.is_hybrid:
            refine_points(workspace, queue, parameter_count, SEARCH_PENALTY, _MAX_ITERATIONS, _TOLERANCE)
        beam = get_vector_pointer(beams[index, peak_count, block_index])
        reset_beam(beam, points, parameter_count)
        update_beam(beam, queue, block_size, parameter_count)


@jit_inline
def _seed_one_peak_beam(workspace: SeriesWorkspace, grid: GaussianGrid, baseline: float, beam: VectorPointer) -> None:
    """Add one-peak optima to `beam`, starting each lane from the flat model plus a different peak of the scan."""
    flat_point, child, points, values = stack_alloc(1), stack_alloc(4), stack_alloc(4), stack_alloc(1)
    flat_point[0] = broadcast(baseline)
    scan_residuals(workspace, grid, flat_point, 1)
    for lane_index in range(LANES):
        add_best_peak(workspace, grid, flat_point, 1, child)
        for j in range(4):
            view_scalars(points)[j * LANES + lane_index] = get_lane(child[j], lane_index)
    values[0] = refine_point(workspace, points, 4, SEARCH_PENALTY, _MAX_ITERATIONS, _TOLERANCE)
    update_beam(beam, StartQueue(points, values, 1), LANES, 4)


@jit_inline
def _improve_beam(
    workspace: SeriesWorkspace, grid: GaussianGrid, simpler_beam: VectorPointer, beam: VectorPointer, peak_count: int
) -> None:
    """Improve `beam` by adding a peak to the optima of `simpler_beam`, and then by moving each of its own peaks."""
    parameter_count, parent = 1 + 3 * peak_count, stack_alloc(MAX_PARAMETERS)
    points, values, queue_length = stack_alloc(_QUEUE_ROWS), stack_alloc(_QUEUE_CAPACITY), 0
    for moved_peak_index in range(-1, peak_count):
        if moved_peak_index < 0:
            copy_rows(offset_pointer(simpler_beam, 1), parent, parameter_count - 3)
            move_indices = range(peak_count - 1 + _ADD_CANDIDATES)
        else:
            remove_peak(offset_pointer(beam, 1), parameter_count, moved_peak_index, parent)
            refine_point(workspace, parent, parameter_count - 3, SEARCH_PENALTY, 1, _TOLERANCE)
            move_indices = range(peak_count - 1, peak_count - 1 + _MOVE_CANDIDATES)
        scan_residuals(workspace, grid, parent, parameter_count - 3)
        for move_index in move_indices:
            propose_start(
                workspace,
                grid,
                parent,
                parameter_count - 3,
                move_index,
                offset_pointer(points, queue_length * parameter_count),
            )
            queue_length += 1
        if moved_peak_index < 0 or moved_peak_index == peak_count - 1:
            queue = StartQueue(points, values, queue_length)
            refine_points(workspace, queue, parameter_count, SEARCH_PENALTY, _MAX_ITERATIONS, _TOLERANCE)
            update_beam(beam, queue, queue_length * LANES, parameter_count)
            queue_length = 0


@jit_kernel
def _finalise_estimates(
    arrays: DiscriminationArrays,
    binned_arrays: DiscriminationArrays,
    indices: Integers,
    beams: Scratch,
    is_hybrid: bool,
    memory: Scratch,
    candidates: Floats,
    estimates: Floats,
) -> None:
    """Merge and refine the beams of each series in `indices`, and write the best fits to `estimates`."""
    for index in indices:
        write_flat_estimate(arrays, index, estimates[index, 0])
        if arrays.max_peaks[index] == 0:
            continue
        workspace = load_series(binned_arrays, index, get_vector_pointer(memory))
        grid = build_grid(workspace)
        for peak_count in range(1, arrays.max_peaks[index] + 1):
            beam = get_vector_pointer(beams[index, peak_count, 0])
            for block_index in range(1, beams.shape[2]):
                block_beam = get_vector_pointer(beams[index, peak_count, block_index])
                update_beam(beam, StartQueue(offset_pointer(block_beam, 1), block_beam, 1), LANES, 1 + 3 * peak_count)
            if is_hybrid and peak_count == 1:
                _seed_one_peak_beam(workspace, grid, estimates[index, 0, BASELINE], beam)
            elif is_hybrid:
                _improve_beam(workspace, grid, get_vector_pointer(beams[index, peak_count - 1, 0]), beam, peak_count)

        workspace = load_series(arrays, index, get_vector_pointer(memory))
        for peak_count in range(1, arrays.max_peaks[index] + 1):
            beam, parameter_count = get_vector_pointer(beams[index, peak_count, 0]), 1 + 3 * peak_count
            if is_hybrid:
                # Raise the penalty weight gradually, because Newton steps stall under a large one.
                for penalty_weight in (SEARCH_PENALTY, 1e3, 1e4, 1e5):
                    beam[0] = refine_point(
                        workspace, offset_pointer(beam, 1), parameter_count, penalty_weight, 2 * _MAX_ITERATIONS, 1e-7
                    )
            best_estimate, candidate, best_value = estimates[index, peak_count], candidates[index], -math.inf
            write_nested_estimate(arrays, index, estimates[index, peak_count - 1], peak_count, best_estimate)
            for lane_index in range(LANES):
                best_value = max(best_value, get_lane(beam[0], lane_index))
            for lane_index in range(LANES):
                if get_lane(beam[0], lane_index) >= best_value - _CANDIDATE_MARGIN - 2 * workspace.rounding_error:
                    write_estimate(
                        arrays, index, workspace.bounds, offset_pointer(beam, 1), lane_index, peak_count, candidate
                    )
                    if candidate[LOG_LIKELIHOOD] > best_estimate[LOG_LIKELIHOOD]:
                        for j in range(1 + parameter_count):
                            best_estimate[j] = candidate[j]
