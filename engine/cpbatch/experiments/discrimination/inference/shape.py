"""The nonparametric test for the number of boundaries, which are interior maxima of the discrimination rate.

Gaussians also fit slopes, plateaus and endpoint effects, so the test assumes no parametric shape. Its statistic for k
boundaries is

    gain = max LL(at most k maxima) − max LL(at most k − 1 maxima)

and its null distribution is simulated from the second curve. Each maximiser is a piecewise isotonic step function whose
steps equal their mean rates, so dynamic programming over the steps finds it exactly. The phase counts changes of
direction: the function is non-increasing in even phases and non-decreasing in odd phases, and a function that ends in
phase 2k + 1 has at most k interior maxima.
"""

import math
from typing import NamedTuple

import numpy as np

from cpbatch.experiments.discrimination import calibration
from cpbatch.experiments.discrimination.fitting.arrays import UNTESTED, DiscriminationArrays
from cpbatch.experiments.discrimination.inference.significance import StoppingRule, can_stop_early, create_stopping_rule
from cpbatch.numeric.arrays import Floats, Integers
from cpbatch.numeric.jit import jit_helper, jit_kernel
from cpbatch.numeric.memory import (
    Scratch,
    VectorPointer,
    allocate_scratch,
    get_vector_pointer,
    offset_pointer,
    stack_alloc,
)
from cpbatch.numeric.newton import get_packed_offset
from cpbatch.numeric.parallel import ThreadPool
from cpbatch.numeric.rng import SHAPE_STREAM, draw_binomial, get_stream_address
from cpbatch.numeric.simd import LANES, Lanes, broadcast, get_lane, log, maximum, where
from cpbatch.settings import MAX_PEAKS, Settings

# Neighbouring positions are binned, because a step function on single trials would mostly fit noise.
MIN_BINS, _TRIALS_AT_MIN_BINS, _BINS_PER_PEAK = 13, 260, 5
_MAX_BINS = _BINS_PER_PEAK * MAX_PEAKS
_MAX_STEPS = _MAX_BINS * (_MAX_BINS + 1) // 2
_MAX_TABLE_ROWS = _MAX_STEPS * (2 * MAX_PEAKS + 2)
_INFEASIBLE = -1e30
_TIE_TOLERANCE = 1e-3


class ShapeTests(NamedTuple):
    counts: Integers  # Per series; UNTESTED where no model with a peak can be fitted.
    p_value: Floats  # Indexed by series and boundary count; NaN where there is no test.
    # Indexed by series and boundary count, on positions scaled to [0, 1]: the first minimum, then each maximum and the
    # minimum after it.
    extrema: Floats


class IsotonicFits(NamedTuple):
    """Each lane's binned counts, and the dynamic-programming tables of their step functions.

    The step over bins i to j has the index j (j + 1) / 2 + i.
    """

    bin_count: int
    chance: float  # The lower bound of every step, so a maximum below chance does not count.
    different: VectorPointer
    trials: VectorPointer
    rate: VectorPointer  # Indexed by step.
    best_values: VectorPointer  # By phase and step: the maximum LL of a step function that ends with that step.


def count_boundaries(arrays: DiscriminationArrays, settings: Settings, thread_pool: ThreadPool) -> ShapeTests:
    """Run the shape tests. A series' boundary count is the largest number of maxima whose test is significant."""
    level, max_peaks = min(calibration.SHAPE_ALPHA_FACTOR * settings.alpha, 1.0), settings.max_peaks
    stopping_rule = create_stopping_rule(level, settings.replicates)
    p_value = np.full((arrays.series_count, max_peaks + 1), np.nan)
    extrema = np.full((arrays.series_count, max_peaks + 1, 2 * max_peaks + 1), np.nan)
    thread_pool.map_tasks(
        lambda tasks: _run_shape_tests(
            arrays, tasks, settings.replicates, stopping_rule, allocate_scratch(_MAX_TABLE_ROWS), p_value, extrema
        ),
        arrays.build_tasks(1),
    )
    # p is 1 if the data lack that many maxima, which is not significant even at level 1.
    is_significant = (p_value <= level) & (p_value < 1)
    boundary_counts = (is_significant * np.arange(max_peaks + 1)).max(axis=1)
    return ShapeTests(np.where(arrays.max_peaks > 0, boundary_counts, UNTESTED), p_value, extrema)


@jit_helper
def _compute_bin_count(position_count: int, trial_count: float, peak_count: int) -> int:
    """Return the number of bins, which grows with `trial_count` and `peak_count`."""
    target_count = max(int(MIN_BINS * math.sqrt(trial_count / _TRIALS_AT_MIN_BINS)), MIN_BINS)
    target_count = max(min(target_count, 2 * MIN_BINS), _BINS_PER_PEAK * peak_count)
    if 2 * position_count <= 3 * target_count and position_count <= _MAX_BINS:
        return position_count
    return target_count


@jit_helper
def _get_bin_start(position_count: int, bin_count: int, bin_index: int) -> int:
    """Return the index of the first position in bin `bin_index`."""
    return (2 * bin_index * position_count + bin_count) // (2 * bin_count)


@jit_helper
def _fit_step_functions(fits: IsotonicFits, peak_count: int) -> Lanes:
    """Fill `fits.rate` and `fits.best_values`, and return each lane's LL gain.

    The gain is that of at most `peak_count` maxima over at most `peak_count` − 1 maxima.
    """
    step_count, phase_count = get_packed_offset(fits.bin_count), 2 * peak_count + 2
    falling_penalty, rising_penalty = stack_alloc(_MAX_BINS), stack_alloc(_MAX_BINS)
    for last_bin in range(fits.bin_count):
        different = trials = broadcast(0.0)
        for first_bin in range(last_bin, -1, -1):
            step_index, previous_offset = get_packed_offset(last_bin) + first_bin, get_packed_offset(first_bin - 1)
            different, trials = different + fits.different[first_bin], trials + fits.trials[first_bin]
            fits.rate[step_index] = rate = maximum(different / trials, fits.chance)
            step_value = different * log(maximum(rate, 1e-9)) + (trials - different) * log(maximum(1.0 - rate, 1e-9))
            for previous_first_bin in range(first_bin):
                falling_penalty[previous_first_bin] = where(
                    fits.rate[previous_offset + previous_first_bin] >= rate, 0.0, _INFEASIBLE
                )
                rising_penalty[previous_first_bin] = where(
                    fits.rate[previous_offset + previous_first_bin] <= rate, 0.0, _INFEASIBLE
                )
            # A step function may enter a later phase without changing direction, so `best_prefix` is never reset.
            best_prefix = broadcast(_INFEASIBLE if first_bin else 0.0)
            for phase in range(phase_count):
                best_values = offset_pointer(fits.best_values, phase * step_count)
                order_penalty = rising_penalty if phase % 2 else falling_penalty
                for previous_first_bin in range(first_bin):
                    best_prefix = maximum(
                        best_values[previous_offset + previous_first_bin] + order_penalty[previous_first_bin],
                        best_prefix,
                    )
                best_values[step_index] = best_prefix + step_value
    null_value = alternative_value = broadcast(_INFEASIBLE)
    for step_index in range(get_packed_offset(fits.bin_count - 1), step_count):
        null_value = maximum(fits.best_values[(phase_count - 3) * step_count + step_index], null_value)
        alternative_value = maximum(fits.best_values[(phase_count - 1) * step_count + step_index], alternative_value)
    return alternative_value - null_value


@jit_helper
def _backtrack_rates(fits: IsotonicFits, peak_count: int, rates: VectorPointer) -> None:
    """Write the bin rates of lane 0's best step function with at most `peak_count` maxima to `rates`."""
    step_count, phase, last_bin, next_rate = (
        get_packed_offset(fits.bin_count),
        2 * peak_count + 1,
        fits.bin_count - 1,
        math.nan,
    )
    while last_bin >= 0:
        best_value, best_first_bin, best_phase = -math.inf, 0, 0
        for earlier_phase in range(phase + 1):
            for first_bin in range(last_bin + 1):
                rate = get_lane(fits.rate[get_packed_offset(last_bin) + first_bin], 0)
                # Comparisons with NaN are false, so the last step is unconstrained.
                violates_order = rate > next_rate if earlier_phase % 2 else rate < next_rate
                value = get_lane(
                    fits.best_values[earlier_phase * step_count + get_packed_offset(last_bin) + first_bin], 0
                )
                if value > best_value and not violates_order:
                    best_value, best_first_bin, best_phase = value, first_bin, earlier_phase
        next_rate = get_lane(fits.rate[get_packed_offset(last_bin) + best_first_bin], 0)
        for bin_index in range(best_first_bin, last_bin + 1):
            rates[bin_index] = broadcast(next_rate)
        phase, last_bin = best_phase, best_first_bin - 1


@jit_helper
def _write_extrema(position: Floats, bin_count: int, rates: VectorPointer, extrema: Floats) -> None:
    """Write the midpoints of the minima and maxima of the step function `rates` to `extrema`, scaled to [0, 1]."""
    extremum_count = first_bin = 0
    for end_bin in range(1, bin_count + 1):
        rate, left_rate = get_lane(rates[first_bin], 0), get_lane(rates[first_bin - 1], 0) if first_bin else math.inf
        right_rate = get_lane(rates[end_bin], 0) if end_bin < bin_count else math.inf
        if right_rate == rate:
            continue
        if (left_rate < rate) == (right_rate < rate):
            first_index, last_index = (
                _get_bin_start(len(position), bin_count, first_bin),
                _get_bin_start(len(position), bin_count, end_bin) - 1,
            )
            extrema[extremum_count] = (0.5 * (position[first_index] + position[last_index]) - position[0]) / (
                position[-1] - position[0]
            )
            extremum_count += 1
        first_bin = end_bin


@jit_kernel
def _run_shape_tests(
    arrays: DiscriminationArrays,
    tasks: Integers,
    max_replicates: int,
    stopping_rule: StoppingRule,
    memory: Scratch,
    p_value: Floats,
    extrema: Floats,
) -> None:
    different, trials, rates = stack_alloc(_MAX_BINS), stack_alloc(_MAX_BINS), stack_alloc(_MAX_BINS)
    step_rates, best_values = stack_alloc(_MAX_STEPS), get_vector_pointer(memory)
    for task_index in range(len(tasks)):
        index, peak_count = tasks[task_index, 0], tasks[task_index, 1]
        start_row, end_row, trial_count = arrays.offsets[index], arrays.offsets[index + 1], 0.0
        for n in range(start_row, end_row):
            trial_count += arrays.different[n] + arrays.same[n]
        bin_count = _compute_bin_count(end_row - start_row, trial_count, peak_count)
        for bin_index in range(bin_count):
            bin_different = bin_trials = 0.0
            for n in range(
                start_row + _get_bin_start(end_row - start_row, bin_count, bin_index),
                start_row + _get_bin_start(end_row - start_row, bin_count, bin_index + 1),
            ):
                bin_different, bin_trials = (
                    bin_different + arrays.different[n],
                    bin_trials + arrays.different[n] + arrays.same[n],
                )
            different[bin_index], trials[bin_index] = broadcast(bin_different), broadcast(bin_trials)
        fits = IsotonicFits(bin_count, arrays.chance, different, trials, step_rates, best_values)
        # The last term allows for the float32 rounding error of a large log-likelihood.
        observed_gain = get_lane(_fit_step_functions(fits, peak_count), 0) - _TIE_TOLERANCE - 2e-7 * trial_count
        p_value[index, peak_count] = 1.0
        if observed_gain <= 0:
            continue
        _backtrack_rates(fits, peak_count, rates)
        _write_extrema(arrays.position[start_row:end_row], bin_count, rates, extrema[index, peak_count])
        _backtrack_rates(fits, peak_count - 1, rates)
        replicate_count = exceedance_count = 0
        while replicate_count < max_replicates and not can_stop_early(stopping_rule, exceedance_count, replicate_count):
            rng_address = get_stream_address(arrays.seed[index], SHAPE_STREAM, peak_count, replicate_count // LANES)
            for bin_index in range(bin_count):
                draw_count = int(get_lane(trials[bin_index], 0))
                different[bin_index] = draw_binomial(draw_count, rates[bin_index], rng_address)
                rng_address += draw_count
            simulated_gains = _fit_step_functions(fits, peak_count)
            for lane_index in range(min(LANES, max_replicates - replicate_count)):
                if not can_stop_early(stopping_rule, exceedance_count, replicate_count):
                    exceedance_count += get_lane(simulated_gains, lane_index) >= observed_gain
                    replicate_count += 1
        p_value[index, peak_count] = (exceedance_count + 1) / (replicate_count + 1)
