"""The goodness-of-fit test of the selected model (`p_fit`).

It combines two statistics. The largest score of an added Gaussian of either sign detects misfit that neighbouring
positions share, the only kind detectable with two trials per position. Tarone's overdispersion score detects item
effects, given more trials. Both are ranked against refitted parametric-bootstrap replicates, and the smaller of the two
p values is calibrated on the same replicates.
"""

import numpy as np

from cpbatch.experiments.discrimination.fitting.arrays import DiscriminationArrays
from cpbatch.experiments.discrimination.fitting.estimates import compute_model_rates, write_point
from cpbatch.experiments.discrimination.fitting.likelihood import (
    SEARCH_PENALTY,
    SeriesWorkspace,
    evaluate_peaks,
    load_series,
    refine_point,
)
from cpbatch.experiments.discrimination.fitting.scan import allocate_search_memory, build_grid, scan_residuals
from cpbatch.experiments.discrimination.inference.boundaries import BoundaryFits, constrain_locations
from cpbatch.experiments.discrimination.inference.significance import sample_responses
from cpbatch.numeric.arrays import Floats, Integers
from cpbatch.numeric.bounds import MAX_PARAMETERS
from cpbatch.numeric.jit import jit_helper, jit_kernel
from cpbatch.numeric.memory import Scratch, VectorPointer, get_vector_pointer, stack_alloc
from cpbatch.numeric.parallel import ThreadPool
from cpbatch.numeric.rng import GOODNESS_STREAM, get_stream_address
from cpbatch.numeric.simd import LANES, Lanes, broadcast, get_lane, maximum
from cpbatch.settings import Settings

_MAX_REPLICATES = 199
# A series whose p value exceeds this after the initial replicates gets no more: it is unlikely to fall to 0.05.
_INITIAL_REPLICATES, _EARLY_STOP_P_VALUE = 39, 0.25


def compute_goodness_of_fit(
    arrays: DiscriminationArrays, boundaries: BoundaryFits, settings: Settings, thread_pool: ThreadPool
) -> Floats:
    """Return `p_fit` for each series, or NaN if it has no selected model."""
    rates = compute_model_rates(arrays, boundaries.estimate, boundaries.gaussian_counts)
    p_fit, pending_indices = np.full(arrays.series_count, np.nan), np.flatnonzero(boundaries.counts >= 0)

    def simulate_tasks(indices: Integers) -> None:
        _simulate_statistics(arrays, indices, boundaries, rates, allocate_search_memory(arrays), scores)

    for replicate_limit in (_INITIAL_REPLICATES, _MAX_REPLICATES):
        # Indexed by series and statistic: the observed value, then the replicates' values.
        scores = np.zeros((arrays.series_count, 2, 1 + min(settings.replicates, replicate_limit)))
        thread_pool.map_tasks(simulate_tasks, pending_indices)
        p_fit[pending_indices] = [_compute_joint_p_value(scores[index]) for index in pending_indices]
        pending_indices = np.flatnonzero(p_fit <= max(_EARLY_STOP_P_VALUE, 5 * settings.alpha))
    return p_fit


def _compute_joint_p_value(scores: Floats) -> float:
    """Return the proportion of columns of `scores` whose maximum rank is at least that of column 0 (observed).

    Each row holds one statistic and is ranked separately; the maximum is over the rows.
    """
    max_ranks = np.maximum(*(np.sort(values).searchsorted(values - 1e-4) for values in scores))
    return float(np.count_nonzero(max_ranks >= max_ranks[0]) / len(max_ranks))


@jit_helper
def _compute_overdispersion(workspace: SeriesWorkspace, point: VectorPointer, parameter_count: int) -> Lanes:
    """Return Tarone's overdispersion score at `point` for each lane's counts."""
    evaluate_peaks(workspace, point, parameter_count)
    total = broadcast(0.0)
    for i in range(workspace.position_count):
        trials, p = workspace.trials[i], point[0] + (1.0 - point[0]) * workspace.peak_sum[i]
        if trials > 1:
            residual, variance = workspace.different[i] - trials * p, p * (1.0 - p)
            total += (residual * (residual - (1.0 - 2.0 * p)) - trials * variance) / maximum(variance, 0.02)
    return total


@jit_kernel
def _simulate_statistics(
    arrays: DiscriminationArrays,
    indices: Integers,
    boundaries: BoundaryFits,
    rates: Floats,
    memory: Scratch,
    scores: Floats,
) -> None:
    """Write the observed and the simulated statistics of each series in `indices` to `scores`."""
    point = stack_alloc(MAX_PARAMETERS)
    for index in indices:
        workspace, gaussian_count = (
            load_series(arrays, index, get_vector_pointer(memory)),
            boundaries.gaussian_counts[index],
        )
        grid, estimate, parameter_count = build_grid(workspace), boundaries.estimate[index], 1 + 3 * gaussian_count
        if boundaries.is_refitted[index]:
            constrain_locations(workspace.bounds, boundaries, index)
        fitted_rates = rates[arrays.offsets[index] :]
        for block_start in range(1 - LANES, scores.shape[2], LANES):
            if block_start > 0:
                rng_address = get_stream_address(
                    arrays.seed[index], GOODNESS_STREAM, gaussian_count, block_start // LANES
                )
                sample_responses(workspace, fitted_rates, rng_address, workspace.different)
            write_point(arrays, index, estimate, gaussian_count, workspace.bounds, point)
            refine_point(workspace, point, parameter_count, SEARCH_PENALTY, 10, 0.003)
            overdispersion, local_misfit = (
                _compute_overdispersion(workspace, point, parameter_count),
                scan_residuals(workspace, grid, point, parameter_count),
            )
            for replicate_index in range(max(block_start, 0), min(block_start + LANES, scores.shape[2])):
                scores[index, 0, replicate_index], scores[index, 1, replicate_index] = (
                    get_lane(overdispersion, replicate_index - block_start),
                    get_lane(local_misfit, replicate_index - block_start),
                )
