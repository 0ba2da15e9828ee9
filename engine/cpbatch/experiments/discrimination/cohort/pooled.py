"""A group's pooled curve, for studies with too few trials per listener.

Its rates have three sources of error: binomial sampling, differences between listeners, and item effects. Each
position's mean rate p is given the number of independent trials with the same variance,

    1 / (design effect / trials + item SD² · p (1 − p))

and the curve is then analysed as a single listener's.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import expit, logit, ndtr, stdtrit

from cpbatch.experiments.discrimination import calibration
from cpbatch.experiments.discrimination.cohort.groups import CountMatrix, Matrix
from cpbatch.experiments.discrimination.fitting.arrays import MIN_POSITIONS, DiscriminationArrays, build_arrays
from cpbatch.experiments.discrimination.fitting.estimates import evaluate_curves, write_estimate, write_point
from cpbatch.experiments.discrimination.fitting.likelihood import (
    MAX_PRODUCT_TRIALS,
    SEARCH_PENALTY,
    load_series,
    refine_point,
)
from cpbatch.experiments.discrimination.fitting.scan import allocate_search_memory
from cpbatch.experiments.discrimination.inference.boundaries import BoundaryFits, constrain_locations
from cpbatch.experiments.discrimination.inference.intervals import compute_profile_intervals
from cpbatch.experiments.discrimination.inference.shape import MIN_BINS
from cpbatch.experiments.discrimination.model import FIRST_PEAK
from cpbatch.numeric.arrays import Floats, Integers
from cpbatch.numeric.bounds import MAX_PARAMETERS, Bounds, copy_rows
from cpbatch.numeric.jit import jit_kernel
from cpbatch.numeric.memory import Scratch, get_vector_pointer, stack_alloc, view_scalars
from cpbatch.numeric.parallel import ThreadPool
from cpbatch.numeric.simd import LANES
from cpbatch.settings import Settings

MIN_POOLED_LISTENERS = 8  # Fewer cannot estimate the variance between listeners.
MIN_POSITIONS_FOR_ITEM_SD = 30  # From this count, adjacent positions give an estimate of the item SD.
_MIN_ITEM_SD = 0.1
_MAX_RESAMPLING_UNITS = 1000  # More listeners are resampled in this many random clusters.
_RESAMPLE_COUNT = 999
_MIN_RATE = 0.02


class PooledSeries(NamedTuple):
    arrays: DiscriminationArrays  # One series, with the effective trial counts.
    rate: Floats  # Mean of the listeners' rates at each position.
    item_sd: float


def is_testable(count_matrix: CountMatrix) -> bool:
    """Return whether `count_matrix` has at least `MIN_POSITIONS` positions and both responses, as peak tests need."""
    has_both_responses = bool(0 < count_matrix.different.sum() < count_matrix.trials.sum())
    return has_both_responses and len(count_matrix.position) >= MIN_POSITIONS


def pool_listeners(count_matrix: CountMatrix, settings: Settings, rng: np.random.Generator) -> PooledSeries:
    """Pool `count_matrix` into one series, weighting listeners equally regardless of their trial counts."""
    rates, has_trials = _compute_listener_rates(count_matrix)
    listener_counts = has_trials.sum(axis=0, dtype=np.float64)
    rate = rates.sum(axis=0, dtype=np.float64) / listener_counts
    trials = listener_counts**2 / (has_trials / np.maximum(count_matrix.trials, 1)).sum(axis=0, dtype=np.float64)
    shrunk_rate = (rate * trials + 0.5) / (trials + 1)
    variance = shrunk_rate * (1 - shrunk_rate)
    trials /= _estimate_design_effect(
        has_trials * (rates - rate) / listener_counts, variance / trials, bool(has_trials.all())
    )
    item_sd = calibration.DEFAULT_ITEM_SD
    if len(rate) >= MIN_POSITIONS_FOR_ITEM_SD:
        item_sd = _estimate_item_sd(rate, variance, trials)
    effective_trials = np.maximum(np.rint(1 / (1 / trials + item_sd**2 * np.maximum(variance, _MIN_RATE))), 1)
    different_counts = _compute_different_counts(rate, effective_trials)
    seed = rng.integers(2**61, size=1)
    arrays = build_arrays(
        np.array([len(rate)]),
        count_matrix.position,
        different_counts,
        effective_trials - different_counts,
        seed,
        settings,
    )
    # Rounding may remove all responses of one kind, but the curve can still be fitted.
    arrays.max_peaks[0] = min((len(rate) - 1) // 3, settings.max_peaks)
    return PooledSeries(arrays, rate, item_sd)


def _compute_listener_rates(count_matrix: CountMatrix) -> tuple[Matrix, Matrix]:
    """Return the rates and a 0/1 indicator of having trials, each of shape (listeners, positions)."""
    return np.divide(count_matrix.different, np.maximum(count_matrix.trials, 1)), np.minimum(count_matrix.trials, 1)


def _compute_different_counts(rate: Floats, trials: Floats) -> Floats:
    """Convert `rate` to counts, which the likelihood requires to be integers up to `MAX_PRODUCT_TRIALS` trials."""
    # Multiples of 1/16 sum exactly in floating point.
    return np.where(trials > MAX_PRODUCT_TRIALS, np.rint(16 * rate * trials) / 16, np.rint(rate * trials))


def _estimate_design_effect(residuals: Floats, binomial_variance: Floats, is_complete: bool) -> float:
    """Return the ratio of the mean rate's variance to `binomial_variance`, with a lower bound of 1.

    `residuals` are summed in at most `MIN_BINS` bins of adjacent positions, as in the shape test.
    """
    listener_count, position_count = residuals.shape
    bin_count = min(position_count, MIN_BINS)
    bias_correction = (listener_count - 1) / listener_count
    if is_complete:
        # A listener's level shifts all positions equally, so it does not affect the shape.
        residuals = residuals - residuals.mean(axis=1, keepdims=True)
        bias_correction *= (bin_count - 1) / bin_count
    bin_sums = np.add.reduceat(residuals, np.arange(bin_count) * position_count // bin_count, axis=1)
    return max(float(np.square(bin_sums).sum() / bias_correction / binomial_variance.sum()), 1.0)


def _estimate_item_sd(rate: Floats, variance: Floats, trials: Floats) -> float:
    """Estimate the item SD, in logits, from the second differences of `rate` in excess of sampling variance."""
    weights = np.array([1.0, 4.0, 1.0])
    # Add one standard error, since an underestimate would produce false boundaries.
    excess_variance = (
        np.square(np.diff(rate, 2)).sum() * (1 + 2 / np.sqrt(len(rate)))
        - np.convolve(variance / trials, weights, "valid").sum()
    )
    return max(float(np.sqrt(max(excess_variance, 0) / np.convolve(variance**2, weights, "valid").sum())), _MIN_ITEM_SD)


def compute_baseline_offsets(pooled_series: PooledSeries, boundaries: BoundaryFits) -> Floats:
    """Return the pooled curve's trend and item effects as centred logit offsets for `SharedBaseline`."""
    arrays = pooled_series.arrays

    def compute_corrected_logit(rate: Floats) -> Floats:
        return np.asarray(logit(np.clip((rate - arrays.chance) / (1 - arrays.chance), _MIN_RATE, 1 - _MIN_RATE)))

    fitted_rate = evaluate_curves(arrays.position, boundaries.estimate, boundaries.gaussian_counts)[0]
    trend_estimate = np.delete(boundaries.estimate, np.s_[FIRST_PEAK : FIRST_PEAK + 3 * boundaries.counts[0]], axis=1)
    trend = evaluate_curves(arrays.position, trend_estimate, boundaries.gaussian_counts - boundaries.counts)[0]
    offsets = (
        compute_corrected_logit(trend)
        + compute_corrected_logit(pooled_series.rate)
        - compute_corrected_logit(fitted_rate)
    )
    return np.asarray(offsets - offsets.mean())


def compute_pooled_intervals(
    count_matrix: CountMatrix,
    pooled_series: PooledSeries,
    boundaries: BoundaryFits,
    rng: np.random.Generator,
    thread_pool: ThreadPool,
) -> Floats:
    """Return the pooled peaks' confidence intervals, in the same array layout as a listener's.

    Each spans the profile interval and a bootstrap interval over listeners and item effects. The first covers all
    values compatible with the curve; the second allows for peak locations that differ between listeners.
    """
    profile_bounds = compute_profile_intervals(pooled_series.arrays, boundaries, thread_pool)
    if boundaries.counts[0] <= 0:
        return profile_bounds
    order = rng.permutation(len(count_matrix.trials))
    rates, has_trials = (_sum_resampling_units(values, order) for values in _compute_listener_rates(count_matrix))
    unit_count = len(rates)
    unit_weights = rng.multinomial(unit_count, np.full(unit_count, 1 / unit_count), _RESAMPLE_COUNT)
    # A position without trials in a resample keeps the group's rate.
    resampled_rates = (unit_weights @ rates + 1e-9 * pooled_series.rate) / (unit_weights @ has_trials + 1e-9)
    resampled_rates = expit(
        logit(np.clip(resampled_rates, 0, 1)) + pooled_series.item_sd * rng.standard_normal(resampled_rates.shape)
    )
    different_counts = _compute_different_counts(
        resampled_rates, pooled_series.arrays.different + pooled_series.arrays.same
    )
    refits = BoundaryFits._make(np.repeat(field, _RESAMPLE_COUNT, axis=0) for field in boundaries)
    thread_pool.map_tasks(
        lambda block_starts: _refit_resamples(
            pooled_series.arrays,
            block_starts,
            boundaries,
            different_counts,
            allocate_search_memory(pooled_series.arrays),
            refits.estimate,
        ),
        np.arange(0, _RESAMPLE_COUNT, LANES),
    )
    # Widen the percentiles for small groups, as in a t interval.
    tail_probability = ndtr(np.sqrt(unit_count / (unit_count - 1)) * stdtrit(unit_count - 1, 0.025))
    low, high = np.quantile(refits.peaks, [tail_probability, 1 - tail_probability], axis=0)
    return np.stack([np.minimum(profile_bounds[..., 0], low), np.maximum(profile_bounds[..., 1], high)], axis=-1)


def _sum_resampling_units(values: Matrix, order: Integers) -> Floats:
    """Sum the rows of `values`, permuted by `order`, into at most `_MAX_RESAMPLING_UNITS` clusters."""
    starts = np.unique(np.arange(_MAX_RESAMPLING_UNITS) * len(order) // _MAX_RESAMPLING_UNITS)
    return np.add.reduceat(values[order], starts).astype(np.float64)


@jit_kernel
def _refit_resamples(
    arrays: DiscriminationArrays,
    block_starts: Integers,
    boundaries: BoundaryFits,
    different_counts: Floats,
    memory: Scratch,
    refits: Floats,
) -> None:
    """Refit the pooled model to each row of `different_counts`, one per lane, writing estimates to `refits`."""
    point, series, gaussian_count = (
        stack_alloc(MAX_PARAMETERS),
        load_series(arrays, 0, get_vector_pointer(memory)),
        boundaries.gaussian_counts[0],
    )
    original_bounds, different = (
        Bounds(stack_alloc(MAX_PARAMETERS), stack_alloc(MAX_PARAMETERS)),
        view_scalars(series.different),
    )
    copy_rows(series.bounds.lower, original_bounds.lower, 1 + 3 * gaussian_count)
    copy_rows(series.bounds.upper, original_bounds.upper, 1 + 3 * gaussian_count)
    constrain_locations(series.bounds, boundaries, 0)
    for block_start in block_starts:
        lane_count = min(LANES, len(different_counts) - block_start)
        for i in range(series.position_count):
            for lane in range(lane_count):
                different[i * LANES + lane] = different_counts[block_start + lane, i]
        write_point(arrays, 0, boundaries.estimate[0], gaussian_count, series.bounds, point)
        refine_point(series, point, 1 + 3 * gaussian_count, SEARCH_PENALTY, 30, 1e-3)
        for lane in range(lane_count):
            write_estimate(arrays, 0, original_bounds, point, lane, gaussian_count, refits[block_start + lane])
