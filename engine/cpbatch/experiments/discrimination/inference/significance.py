"""The Monte Carlo likelihood-ratio test for one more peak.

The location and width of an absent peak are not identifiable, so twice the improvement is not χ² distributed, as the
paper assumes. The null distribution is simulated: by permuting the responses for the first peak, which is exact, and
from the fitted simpler model for later ones. The same short search gives the observed and the simulated improvements.

A screen skips the search for replicates that cannot approach the observed gain. A large gain implies a window of
positions whose count of "different" responses is far from its expectation, so a replicate is skipped if no window's own
log-likelihood ratio reaches a fraction of that gain.
"""

import math
from typing import NamedTuple

import numpy as np

from cpbatch.experiments.discrimination import calibration
from cpbatch.experiments.discrimination.fitting.arrays import DiscriminationArrays, PositionBins
from cpbatch.experiments.discrimination.fitting.estimates import compute_model_rates, write_point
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
    allocate_search_memory,
    build_grid,
    propose_start,
    scan_residuals,
)
from cpbatch.numeric.arrays import Booleans, Floats, Integers
from cpbatch.numeric.bounds import MAX_PARAMETERS, copy_rows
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
from cpbatch.numeric.rng import REPLICATE_STREAM, draw_binomial, draw_uniform, get_stream_address
from cpbatch.numeric.simd import LANES, Lanes, broadcast, get_lane, maximum, where
from cpbatch.settings import MAX_PEAKS, Settings, compute_stopping_count

_WINDOW_GROWTH = 1.4  # The ratio of successive window lengths.
_STRIDES_PER_WINDOW = 4
# Stop once at least `_MIN_EXCEEDANCES` replicates have reached the observed statistic, if that count is
# `_MIN_EXCESS_SDS` standard deviations above its expectation for p = level.
_MIN_EXCEEDANCES, _MIN_EXCESS_SDS = 12, 4.0


class StoppingRule(NamedTuple):
    """Early stopping of a Monte Carlo test whose p value exceeds `level` (Besag & Clifford 1991)."""

    level: float
    exceedance_limit: int  # With this many replicates at or above the observed statistic, p must exceed `level`.


def create_stopping_rule(level: float, replicate_count: int) -> StoppingRule:
    return StoppingRule(level, compute_stopping_count(level, replicate_count))


@jit_helper
def can_stop_early(rule: StoppingRule, exceedance_count: int, completed_count: int) -> bool:
    expected = rule.level * completed_count
    is_above_level = (
        exceedance_count >= _MIN_EXCEEDANCES and exceedance_count >= expected + _MIN_EXCESS_SDS * math.sqrt(expected)
    )
    return exceedance_count >= rule.exceedance_limit or is_above_level


class ReplicateScreen(NamedTuple):
    min_gain: float  # Up to this observed gain, every replicate is searched.
    gain_fraction: float
    windows: Integers  # The start and the exclusive end of each window, as position indices.
    limits: Scratch  # Per window, the range of counts for which a replicate is skipped.
    prefix_sums: Floats  # Of the trials, and of the count's mean and variance.
    cumulative_counts: Scratch  # Per lane, over positions.


def allocate_screen(position_count: int) -> ReplicateScreen:
    """Return an uninitialised screen for a series with up to `position_count` positions."""
    max_windows = position_count * (math.ceil(math.log(position_count, _WINDOW_GROWTH)) + 1)
    return ReplicateScreen(
        calibration.SCREENING_MIN_GAIN,
        calibration.SCREENING_GAIN_FRACTION,
        np.empty((max_windows, 2), np.int64),
        np.empty((max_windows, 2), np.float32),
        np.empty((position_count + 1, 3)),
        allocate_scratch(position_count + 1),
    )


@jit_helper
def _solve_upper_rate(rate: float, gain: float) -> float:
    """Return the rate above `rate` whose log-likelihood ratio per trial is `gain`, or the sentinel 2 if none exists."""
    if gain >= -math.log(rate):
        return 2.0
    observed_rate = min(rate + math.sqrt(2 * gain * rate * (1 - rate)), 0.5 + 0.5 * rate)
    for _ in range(3):
        different_log_ratio, same_log_ratio = math.log(observed_rate / rate), math.log((1 - observed_rate) / (1 - rate))
        observed_rate = min(
            observed_rate
            + (gain - observed_rate * different_log_ratio - (1 - observed_rate) * same_log_ratio)
            / (different_log_ratio - same_log_ratio),
            1 - 1e-9,
        )
    return observed_rate


@jit_helper
def set_screen_limits(screen: ReplicateScreen, workspace: SeriesWorkspace, rates: Floats, gain: float) -> int:
    """Write each window's count limits to `screen`, and return the number of windows.

    The limits are the two counts at which the window's log-likelihood ratio against `rates` equals `gain`.
    """
    n, prefix_sums = workspace.position_count, screen.prefix_sums
    prefix_sums[0, 0] = prefix_sums[0, 1] = prefix_sums[0, 2] = 0.0
    for i in range(n):
        trials, rate = workspace.trials[i], min(max(rates[i], 1e-6), 1 - 1e-6)
        prefix_sums[i + 1, 0], prefix_sums[i + 1, 1] = prefix_sums[i, 0] + trials, prefix_sums[i, 1] + trials * rate
        prefix_sums[i + 1, 2] = prefix_sums[i, 2] + trials * rate * (1 - rate)
    min_width, window_count, window_length = math.exp(get_lane(workspace.bounds.lower[3], 0)), 0, 1
    while window_length < n:
        stride = max(window_length // _STRIDES_PER_WINDOW, 1)
        for nominal_start in range(0, n - window_length + stride, stride):
            start = min(nominal_start, n - window_length)
            end = start + window_length
            is_inside = start > 0 and end < n
            if is_inside and workspace.x[end] - workspace.x[start - 1] < 1.5 * min_width:
                continue
            trials, variance = prefix_sums[end, 0] - prefix_sums[start, 0], prefix_sums[end, 2] - prefix_sums[start, 2]
            rate = (prefix_sums[end, 1] - prefix_sums[start, 1]) / trials
            # The baseline is refitted, so a long window is contrasted with the remaining positions.
            gain_per_trial = (
                gain * (1 - variance / prefix_sums[n, 2]) * variance / (trials * trials * rate * (1 - rate))
            )
            screen.windows[window_count, 0], screen.windows[window_count, 1] = start, end
            screen.limits[window_count, 0] = trials * (1 - _solve_upper_rate(1 - rate, gain_per_trial))
            screen.limits[window_count, 1] = trials * _solve_upper_rate(rate, gain_per_trial)
            window_count += 1
        window_length = max(int(window_length * _WINDOW_GROWTH + 0.999), window_length + 1)
    return window_count


@jit_helper
def compute_screen_excess(
    screen: ReplicateScreen, window_count: int, responses: VectorPointer, position_count: int
) -> Lanes:
    """Return each lane's largest excess of a window count over its limits. A lane below 0 can be skipped."""
    cumulative_counts = get_vector_pointer(screen.cumulative_counts)
    cumulative_counts[0] = total = broadcast(0.0)
    for i in range(position_count):
        total += responses[i]
        cumulative_counts[i + 1] = total
    lower_excess = upper_excess = broadcast(-1.0)
    for window_index in range(window_count):
        different_count = (
            cumulative_counts[screen.windows[window_index, 1]] - cumulative_counts[screen.windows[window_index, 0]]
        )
        lower_excess = maximum(screen.limits[window_index, 0] - different_count, lower_excess)
        upper_excess = maximum(different_count - screen.limits[window_index, 1], upper_excess)
    return maximum(lower_excess, upper_excess)


_ADD_CANDIDATES, _MAX_ITERATIONS, _TOLERANCE = 2, 8, 0.02
_MAX_MOVES = MAX_PEAKS - 1 + _ADD_CANDIDATES
_MAX_MOVE_ROWS = _MAX_MOVES * MAX_PARAMETERS
_TIE_TOLERANCE = 1e-3  # Absorbs the float32 rounding differences between mirror-image responses.


class PeakTests(NamedTuple):
    """Test results indexed by series and peak count; NaN and 0 where there is no test."""

    p_value: Floats
    replicate_counts: Integers


def compute_chi2_p_value(improvement: float) -> float:
    """Return the paper's p value: the upper tail of χ² with 3 degrees of freedom at twice `improvement`."""
    return math.erfc(math.sqrt(improvement)) + 2 * math.sqrt(improvement / math.pi) * math.exp(-improvement)


def run_peak_tests(
    arrays: DiscriminationArrays, estimates: Floats, settings: Settings, thread_pool: ThreadPool
) -> PeakTests:
    """Test each model against the one with one peak fewer, stopping early once p exceeds `settings.alpha`.

    With few tests, each test's replicates are split into segments for several threads. A segment stops only on its own
    exceedance count, so every replicate before the whole test's stopping point is evaluated.
    """
    stopping_rule = create_stopping_rule(settings.alpha, settings.replicates)
    exceedance_mask = np.zeros((*estimates.shape[:2], settings.replicates), np.bool_)
    segment_count = -(-thread_pool.partition_count // max(int(arrays.max_peaks.sum()), 1))
    bins, null_peak_counts = PositionBins(arrays), range(estimates.shape[1] - 1)
    rates = np.array(
        [
            bins.average_by_bin(compute_model_rates(arrays, estimates[:, peak_count], peak_count))
            for peak_count in null_peak_counts
        ],
        ndmin=2,
    )
    position_count = int(bins.arrays.sizes.max(initial=2))

    def simulate_tasks(tasks: Integers) -> None:
        memory = allocate_search_memory(bins.arrays), allocate_scratch(position_count), allocate_screen(position_count)
        _simulate_replicates(
            bins.arrays, tasks, segment_count, estimates, rates, stopping_rule, *memory, exceedance_mask
        )

    thread_pool.map_tasks(simulate_tasks, arrays.build_tasks(segment_count))
    tests = PeakTests(np.full(estimates.shape[:2], np.nan), np.zeros(estimates.shape[:2], np.int64))
    _compute_p_values(arrays.max_peaks, exceedance_mask, stopping_rule, tests)
    return tests


@jit_helper
def _should_stop(stopping_rule: StoppingRule, peak_count: int, exceedance_count: int, replicate_count: int) -> bool:
    """Return whether a test can stop, given `exceedance_count` exceedances in `replicate_count` replicates.

    The p value for `peak_count` 1 is reported, so that test runs until `stopping_rule.exceedance_limit`, which takes
    more replicates.
    """
    return (
        exceedance_count >= stopping_rule.exceedance_limit
        if peak_count == 1
        else can_stop_early(stopping_rule, exceedance_count, replicate_count)
    )


@jit_kernel
def _compute_p_values(
    max_peaks: Integers, exceedance_mask: Booleans, stopping_rule: StoppingRule, tests: PeakTests
) -> None:
    for index in range(len(max_peaks)):
        for peak_count in range(1, max_peaks[index] + 1):
            exceedance_count = replicate_count = 0
            while replicate_count < exceedance_mask.shape[2] and not _should_stop(
                stopping_rule, peak_count, exceedance_count, replicate_count
            ):
                exceedance_count += exceedance_mask[index, peak_count, replicate_count]
                replicate_count += 1
            tests.p_value[index, peak_count], tests.replicate_counts[index, peak_count] = (
                (exceedance_count + 1) / (replicate_count + 1),
                replicate_count,
            )


@jit_inline
def compute_improvement(
    workspace: SeriesWorkspace, grid: GaussianGrid, simpler_point: VectorPointer, peak_count: int
) -> Lanes:
    """Return each lane's LL gain from the last of `peak_count` peaks. The null fit starts at `simpler_point`."""
    parent, points, values = stack_alloc(MAX_PARAMETERS), stack_alloc(_MAX_MOVE_ROWS), stack_alloc(_MAX_MOVES)
    parameter_count, move_count = 3 * peak_count - 2, peak_count - 1 + _ADD_CANDIDATES
    copy_rows(simpler_point, parent, parameter_count)
    if peak_count == 1:  # The flat model is invariant under permutation.
        null_value = evaluate_objective((workspace, SEARCH_PENALTY), parent, parameter_count)
    else:
        null_value = refine_point(workspace, parent, parameter_count, SEARCH_PENALTY, _MAX_ITERATIONS, _TOLERANCE)
    scan_residuals(workspace, grid, parent, parameter_count)
    for move_index in range(move_count):
        propose_start(
            workspace,
            grid,
            parent,
            parameter_count,
            move_index,
            offset_pointer(points, move_index * (parameter_count + 3)),
        )
    refine_points(
        workspace,
        StartQueue(points, values, move_count),
        parameter_count + 3,
        SEARCH_PENALTY,
        _MAX_ITERATIONS,
        _TOLERANCE,
    )
    best_value = null_value
    for move_index in range(move_count):
        best_value = maximum(values[move_index], best_value)
    return best_value - null_value


@jit_helper
def _count_different(workspace: SeriesWorkspace) -> Lanes:
    total = broadcast(0.0)
    for i in range(workspace.position_count):
        total += workspace.different[i]
    return total


@jit_helper
def permute_responses(workspace: SeriesWorkspace, rng_address: int, responses: VectorPointer) -> None:
    """Write a random permutation of each lane's "different" responses over the trials to `responses`."""
    remaining_different, remaining_trials = (
        _count_different(workspace),
        float(round(workspace.mean_trials * workspace.position_count)),
    )
    for i in range(workspace.position_count):
        previous_remaining = remaining_different
        for _ in range(int(workspace.trials[i])):
            remaining_different -= where(draw_uniform(rng_address) * remaining_trials < remaining_different, 1.0, 0.0)
            remaining_trials -= 1.0
            rng_address += 1
        responses[i] = previous_remaining - remaining_different


@jit_helper
def sample_responses(workspace: SeriesWorkspace, rates: Floats, rng_address: int, responses: VectorPointer) -> None:
    """Write binomial counts with probabilities `rates` to `responses`, independently in each lane."""
    for i in range(workspace.position_count):
        responses[i] = draw_binomial(int(workspace.trials[i]), broadcast(rates[i]), rng_address)
        rng_address += int(workspace.trials[i])


@jit_kernel
def _simulate_replicates(
    arrays: DiscriminationArrays,
    tasks: Integers,
    segment_count: int,
    estimates: Floats,
    rates: Floats,
    stopping_rule: StoppingRule,
    memory: Scratch,
    sample_memory: Scratch,
    screen: ReplicateScreen,
    exceedance_mask: Booleans,
) -> None:
    """Mark the replicates whose gain reaches the observed one in `exceedance_mask`.

    Replicates that pass `screen` are buffered in the workspace's lanes, and searched when all lanes are full.
    """
    max_replicates, simpler_point, pending_indices = (
        exceedance_mask.shape[2],
        stack_alloc(MAX_PARAMETERS),
        view_scalars(stack_alloc(1)),
    )
    block_count, samples = -(-max_replicates // LANES), get_vector_pointer(sample_memory)
    for task_index in range(len(tasks)):
        index, peak_count, segment_index = tasks[task_index, 0], tasks[task_index, 1], tasks[task_index, 2]
        workspace, true_rates = (
            load_series(arrays, index, get_vector_pointer(memory)),
            rates[peak_count - 1, arrays.offsets[index] :],
        )
        grid = build_grid(workspace)
        write_point(arrays, index, estimates[index, peak_count - 1], peak_count - 1, workspace.bounds, simpler_point)
        observed_gain = (
            get_lane(compute_improvement(workspace, grid, simpler_point, peak_count), 0)
            - _TIE_TOLERANCE
            - 2 * workspace.rounding_error
        )
        is_screened = observed_gain > screen.min_gain
        window_count = (
            set_screen_limits(screen, workspace, true_rates, screen.gain_fraction * observed_gain) if is_screened else 0
        )
        start = block_count * segment_index // segment_count * LANES
        end = min(block_count * (segment_index + 1) // segment_count * LANES, max_replicates)
        exceedance_count, pending_count, screen_excess = 0, 0, broadcast(0.0)
        for replicate_index in range(start, end):
            if replicate_index % LANES == 0:
                rng_address = get_stream_address(
                    arrays.seed[index], REPLICATE_STREAM, peak_count, replicate_index // LANES
                )
                if peak_count == 1:
                    permute_responses(workspace, rng_address, samples)
                else:
                    sample_responses(workspace, true_rates, rng_address, samples)
                if is_screened:
                    screen_excess = compute_screen_excess(screen, window_count, samples, workspace.position_count)
            if get_lane(screen_excess, replicate_index % LANES) >= 0:
                for i in range(workspace.position_count):
                    count = view_scalars(samples)[i * LANES + replicate_index % LANES]
                    view_scalars(workspace.different)[i * LANES + pending_count] = count
                pending_indices[pending_count] = replicate_index
                pending_count += 1
            if pending_count == LANES or (pending_count and replicate_index == end - 1):
                simulated_gains = compute_improvement(workspace, grid, simpler_point, peak_count)
                for lane_index in range(pending_count):
                    if not get_lane(simulated_gains, lane_index) < observed_gain:
                        exceedance_mask[index, peak_count, int(pending_indices[lane_index])] = True
                        exceedance_count += 1
                pending_count = 0
                if _should_stop(stopping_rule, peak_count, exceedance_count, replicate_index + 1):
                    break
