"""Diagnostics of fitted labelling curves: status, limit flags and goodness of fit."""

from typing import NamedTuple

import numpy as np
from scipy.special import gammaincc

from cpbatch.experiments.identification.fitting.curves import CurveArrays
from cpbatch.experiments.identification.fitting.mode import find_modes
from cpbatch.experiments.identification.model import (
    LAPSE_LEFT,
    LOCATION,
    OVERDISPERSION,
    WIDTH,
    compute_label_rates,
    compute_rate_gradient,
)
from cpbatch.numeric.arrays import Booleans, Floats, Integers

# A bin holds 1 / `_BIN_COUNT` of a curve's trials, or `_MAX_BIN_TRIALS` if that is fewer.
_BIN_COUNT, _MAX_BIN_TRIALS = 12, 20
_ADDED_VARIANCE = 0.5


def compute_fit_p_values(curves: CurveArrays, estimates: Floats) -> Floats:
    """Return `p_fit` for each curve: a test of the curve at `estimates` under binomial noise.

    Overdispersion is excluded because it would account for any lack of fit, so a small p-value indicates a misspecified
    sigmoid or outlying positions. The statistic is Pearson's, with two changes: adjacent positions with few trials are
    binned, and half a trial is added to each variance so that one lapse near an asymptote is not significant. The null
    distribution is the gamma with the statistic's mean and variance, corrected for the fitted parameters.
    """
    parameters, trial_counts = curves.expand_to_rows(estimates), curves.trial_counts
    p, q = compute_label_rates(curves.position, parameters, curves.sigmoid)
    gradient = compute_rate_gradient(curves.position, parameters, curves.sigmoid)
    # Location and width are in units of the span. A lapse rate of 0 is treated as fixed, so it absorbs no misfit.
    gradient[:LAPSE_LEFT] *= curves.expand_to_rows(curves.last_position - curves.first_position)
    gradient[LAPSE_LEFT:] *= parameters[:, LAPSE_LEFT:OVERDISPERSION].T > 0
    information = _sum_outer_products(gradient, trial_counts / np.maximum(p * q, 1e-9), curves.offsets[:-1])
    # The added precision approximates the prior and keeps the matrix invertible.
    diagonal = np.diagonal(information, axis1=1, axis2=2)
    covariance = np.linalg.inv(information + np.eye(OVERDISPERSION) * (1 + 1e-9 * diagonal[:, None]))

    bin_starts = _find_bin_starts(curves)
    first_bins = np.searchsorted(bin_starts, curves.offsets[:-1])
    residual, variance, kurtosis = np.add.reduceat(
        [curves.upper - trial_counts * p, trial_counts * p * q, trial_counts * p * q * (1 - 6 * p * q)],
        bin_starts,
        axis=1,
    )
    bin_gradients, weight = (
        np.add.reduceat(gradient * trial_counts, bin_starts, axis=1),
        1 / (variance + _ADDED_VARIANCE),
    )
    covariances = np.repeat(covariance, np.diff(first_bins, append=len(bin_starts)), axis=0)
    fitted_variance = sum(
        bin_gradients[j] * covariances[:, j, k] * bin_gradients[k] for j, k in np.ndindex(covariance.shape[1:])
    )
    residual_variance = np.maximum(variance - fitted_variance, 0)
    # The residual covariance, diag(variance) − bin_gradientsᵀ · covariance · bin_gradients, gives these two moments.
    projection = covariance @ _sum_outer_products(bin_gradients, weight, first_bins)
    statistic_variance = (
        2 * (residual_variance**2 - fitted_variance**2)
        + kurtosis * (residual_variance / np.maximum(variance, 1e-9)) ** 4
    )
    statistic, mean, statistic_variance = np.add.reduceat(
        [weight * residual**2, weight * residual_variance, weight**2 * statistic_variance], first_bins, axis=1
    )
    statistic_variance += 2 * (projection * projection.swapaxes(1, 2)).reshape(len(first_bins), -1).sum(axis=1)
    # The priors leave a small residual even in a saturated fit, so use at least one degree of freedom.
    mean, statistic_variance = np.maximum(mean, 1), np.maximum(statistic_variance, 2)
    return np.asarray(gammaincc(mean**2 / statistic_variance, statistic * mean / statistic_variance))


def _find_bin_starts(curves: CurveArrays) -> Integers:
    """Return the index of the first row of each bin of adjacent positions."""
    trials_per_bin = np.minimum(curves.sum_by_curve(curves.trial_counts) / _BIN_COUNT, _MAX_BIN_TRIALS)
    is_bin_start = (
        np.diff(
            (curves.count_preceding_trials() + curves.trial_counts / 2) // curves.expand_to_rows(trials_per_bin),
            prepend=-1,
        )
        != 0
    )
    is_bin_start[curves.offsets[:-1]] = True
    return np.flatnonzero(is_bin_start)


def _sum_outer_products(vectors: Floats, weight: Floats, offsets: Integers) -> Floats:
    """Return, for each curve starting at `offsets`, the weighted sum of outer products of the columns of `vectors`."""
    return np.add.reduceat(vectors[:, None] * (vectors * weight), offsets, axis=2).transpose(2, 0, 1)


STATUSES = ("ok", "one label", "flat", "reversed", "too few positions", "no usable trials")
OK, ONE_LABEL, FLAT, REVERSED, TOO_FEW_POSITIONS, NO_USABLE_TRIALS = range(len(STATUSES))
MIN_POSITIONS = 3  # With two positions, all locations between them fit equally well.
_CRITICAL_Z = 1.959964  # A guessing listener is `ok` in at most 2.5% of cases, and `reversed` equally often.
# Few positions cannot exclude this much overdispersion. It is about the 80th percentile of the prior.
_MIN_OVERDISPERSION = 0.15


def get_prefit_status(
    position_counts: Integers, upper_position_counts: Integers, lower_position_counts: Integers
) -> Integers:
    """Return each curve's status before fitting.

    The arguments count its positions with any response, with the upper label and with the lower label.

    `OK` means that the curve can be fitted.
    """
    conditions = [
        position_counts == 0,
        position_counts < MIN_POSITIONS,
        (upper_position_counts == 0) | (lower_position_counts == 0),
    ]
    return np.select(conditions, [NO_USABLE_TRIALS, TOO_FEW_POSITIONS, ONE_LABEL], OK)


def compute_trend_status(curves: CurveArrays, estimates: Floats) -> Integers:
    """Return `OK`, `FLAT` or `REVERSED` per curve, by Wilcoxon's rank-sum test on the positions of the two labels.

    The variance includes overdispersion, since unordered differences between positions are not evidence of a trend.
    """
    trial_counts = curves.trial_counts
    total_trials, total_upper = curves.sum_by_curve(trial_counts), curves.sum_by_curve(curves.upper)
    rank = curves.count_preceding_trials() + (trial_counts - curves.expand_to_rows(total_trials)) / 2
    squared_ranks, scale = (
        trial_counts * rank**2,
        total_upper * (total_trials - total_upper) / (total_trials * (total_trials - 1)),
    )
    score = curves.sum_by_curve(rank * curves.upper)
    variance, excess_variance = (
        scale * curves.sum_by_curve(squared_ranks),
        scale * curves.sum_by_curve(squared_ranks * (trial_counts - 1)),
    )
    # An increasing curve attributes a decreasing trend to overdispersion, so refit those curves with swapped labels.
    overdispersion = estimates[:, OVERDISPERSION].copy()
    decreasing_indices = np.flatnonzero(score < -_CRITICAL_Z * np.sqrt(variance))
    if len(decreasing_indices):
        overdispersion[decreasing_indices] = find_modes(curves.swap_labels(decreasing_indices))[:, OVERDISPERSION]
    # The fit uses about three degrees of freedom, so the estimate understates the overdispersion.
    residual_fraction = np.maximum(1 - 3 / curves.position_counts, 0.4)
    z = score / np.sqrt(
        variance + excess_variance * np.maximum(overdispersion**2 / residual_fraction, _MIN_OVERDISPERSION**2)
    )
    return np.select([z > _CRITICAL_Z, z < -_CRITICAL_Z], [OK, REVERSED], FLAT)


class LimitFlags(NamedTuple):
    """Per-curve flags for estimates that are determined more by the prior than by the responses."""

    outside: Booleans  # The location is beyond an end of the continuum.
    steep: Booleans  # The width is below the gap that contains the location, or below twice `min_width`.
    shallow: Booleans  # The width exceeds the span of the continuum.


def compute_limit_flags(curves: CurveArrays, estimates: Floats) -> LimitFlags:
    location, width = estimates[:, LOCATION], estimates[:, WIDTH]
    lower_position_counts = np.add.reduceat(
        curves.position < curves.expand_to_rows(location), curves.offsets[:-1], dtype=np.int64
    )
    next_row = curves.offsets[:-1] + np.clip(lower_position_counts, 1, curves.position_counts - 1)
    gap = curves.position[next_row] - curves.position[next_row - 1]
    is_outside = (location < curves.first_position) | (location > curves.last_position)
    return LimitFlags(
        is_outside, width < np.maximum(gap, 2 * curves.min_width), width > curves.last_position - curves.first_position
    )
