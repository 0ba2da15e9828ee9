"""Estimates in the user's units: conversion to and from search points, and their fitted and smoothed curves."""

import math

import numpy as np

from cpbatch.experiments.discrimination.fitting.arrays import DiscriminationArrays
from cpbatch.experiments.discrimination.fitting.likelihood import MAX_BASELINE
from cpbatch.experiments.discrimination.model import (
    BASELINE,
    FIRST_PEAK,
    HEIGHT,
    LOCATION,
    LOG_LIKELIHOOD,
    WIDTH,
    compute_log_likelihood,
    compute_probability,
)
from cpbatch.numeric.arrays import Floats, Integers
from cpbatch.numeric.bounds import Bounds, clip_point
from cpbatch.numeric.jit import jit_helper, jit_kernel
from cpbatch.numeric.memory import VectorPointer
from cpbatch.numeric.simd import broadcast, get_lane
from cpbatch.stats.smoothing import compute_gaussian_sums

_PAPER_SMOOTHING_SD = 10 / 129  # 10 steps, as a proportion of the paper's span.


def evaluate_curves(x: Floats, estimates: Floats, peak_counts: Integers) -> Floats:
    """Return each estimate's curve at `x`, with shape (estimates, positions).

    Rates are clipped to 1, which a sum of peaks can exceed between tested positions.
    """
    start_indices = np.zeros(len(estimates), np.int64)
    rates = _evaluate_ranges(x, start_indices, start_indices + len(x), estimates, peak_counts)
    return np.minimum(rates, 1).reshape(len(estimates), len(x))


def compute_model_rates(arrays: DiscriminationArrays, estimates: Floats, peak_counts: Integers | int) -> Floats:
    """Return the model rate for each row of `arrays`, given one estimate per series. NaN propagates."""
    return _evaluate_ranges(
        arrays.position, arrays.offsets[:-1], arrays.offsets[1:], estimates, np.full(arrays.series_count, peak_counts)
    )


def _evaluate_ranges(
    x: Floats, start_indices: Integers, end_indices: Integers, estimates: Floats, peak_counts: Integers
) -> Floats:
    """Return the concatenated curves of `estimates`, each on its own index range of `x`."""
    rates = np.empty((end_indices - start_indices).sum())
    x, estimates = np.array(x, np.float64), np.array(estimates, np.float64, order="C")
    _write_rates(x, start_indices, end_indices, estimates, np.array(peak_counts, np.int64), rates)
    return rates


@jit_kernel
def _write_rates(
    x: Floats, start_indices: Integers, end_indices: Integers, estimates: Floats, peak_counts: Integers, rates: Floats
) -> None:
    output_index = 0
    for index in range(len(estimates)):
        for i in range(start_indices[index], end_indices[index]):
            rates[output_index] = compute_probability(x[i], estimates[index], peak_counts[index])
            output_index += 1


def compute_smoothed_curves(
    arrays: DiscriminationArrays, estimates: Floats, peak_counts: Integers, smoothing_sd: float | None
) -> Floats:
    """Return the smoothed data, the fit and the smoothed fit, with shape (3, rows of `arrays`).

    `estimates` has one row per series. Smoothing is a trial-weighted Gaussian average, with the paper's SD if
    `smoothing_sd` is None. Dividing by the smoothed trial counts is the edge correction.
    """
    smoothing_sds = (
        (arrays.last_position - arrays.first_position) * _PAPER_SMOOTHING_SD
        if smoothing_sd is None
        else np.full(arrays.series_count, smoothing_sd)
    )
    fitted_rates, trials = compute_model_rates(arrays, estimates, peak_counts), arrays.different + arrays.same
    smoothed_trials, smoothed_different, smoothed_expected = compute_gaussian_sums(
        arrays.offsets, arrays.position, smoothing_sds, trials, arrays.different, trials * fitted_rates
    )
    return np.stack([smoothed_different / smoothed_trials, fitted_rates, smoothed_expected / smoothed_trials])


# The margin keeps a sum of peaks at or below 1 in any order of summation.
_MAX_PROBABILITY = 1 - 1e-13


@jit_helper
def _snap_to_bounds(
    value: float, point: VectorPointer, bounds: Bounds, j: int, lane_index: int, low: float, high: float
) -> float:
    """Return `value` clipped to [`low`, `high`], or exactly the bound that `point[j]` reaches in float32."""
    if get_lane(point[j], lane_index) <= get_lane(bounds.lower[j], lane_index):
        return low
    if get_lane(point[j], lane_index) >= get_lane(bounds.upper[j], lane_index):
        return high
    return min(max(value, low), high)


@jit_helper
def write_flat_estimate(arrays: DiscriminationArrays, index: int, estimate: Floats) -> None:
    """Write the closed-form fit of the zero-peak model for series `index` to `estimate`."""
    different = trials = 0.0
    for n in range(arrays.offsets[index], arrays.offsets[index + 1]):
        different += arrays.different[n]
        trials += arrays.different[n] + arrays.same[n]
    estimate[BASELINE] = max(different / trials, arrays.chance)
    estimate[LOG_LIKELIHOOD] = compute_log_likelihood(arrays, index, estimate, 0)


@jit_helper
def write_estimate(
    arrays: DiscriminationArrays,
    index: int,
    bounds: Bounds,
    point: VectorPointer,
    lane_index: int,
    peak_count: int,
    estimate: Floats,
) -> None:
    """Convert lane `lane_index` of `point` to the user's units, and write it and its log-likelihood to `estimate`.

    The parameters are within their bounds, and the curve is at most 1 at every tested position.
    """
    start_row, end_row = arrays.offsets[index], arrays.offsets[index + 1]
    first_position, last_position = arrays.position[start_row], arrays.position[end_row - 1]
    b = _snap_to_bounds(get_lane(point[0], lane_index), point, bounds, 0, lane_index, arrays.chance, MAX_BASELINE)
    estimate[BASELINE] = b
    for j in range(1, 3 * peak_count, 3):
        peak_offset = FIRST_PEAK + j - 1
        height = b + (1.0 - b) * get_lane(point[j], lane_index)
        location = first_position + (last_position - first_position) * get_lane(point[j + 1], lane_index)
        width = (last_position - first_position) * math.exp(1.0 * get_lane(point[j + 2], lane_index))
        estimate[peak_offset + HEIGHT] = _snap_to_bounds(height, point, bounds, j, lane_index, b, 1.0)
        estimate[peak_offset + LOCATION] = _snap_to_bounds(
            location, point, bounds, j + 1, lane_index, first_position, last_position
        )
        estimate[peak_offset + WIDTH] = _snap_to_bounds(
            width, point, bounds, j + 2, lane_index, arrays.min_width[index], arrays.max_width[index]
        )
    if peak_count > 1:
        max_probability = 0.0
        for n in range(start_row, end_row):
            max_probability = max(max_probability, compute_probability(arrays.position[n], estimate, peak_count))
        if max_probability > _MAX_PROBABILITY:
            for peak_offset in range(FIRST_PEAK, FIRST_PEAK + 3 * peak_count, 3):
                amplitude = estimate[peak_offset + HEIGHT] - b
                estimate[peak_offset + HEIGHT] = b + amplitude * (_MAX_PROBABILITY - b) / (max_probability - b)
    estimate[LOG_LIKELIHOOD] = compute_log_likelihood(arrays, index, estimate, peak_count)


@jit_helper
def write_nested_estimate(
    arrays: DiscriminationArrays, index: int, simpler_estimate: Floats, peak_count: int, estimate: Floats
) -> None:
    """Write `simpler_estimate` plus one peak of zero amplitude to `estimate`.

    Its log-likelihood is a lower bound for the model with `peak_count` peaks.
    """
    peak_offset = FIRST_PEAK + 3 * (peak_count - 1)
    for j in range(peak_offset):
        estimate[j] = simpler_estimate[j]
    estimate[peak_offset + HEIGHT] = simpler_estimate[BASELINE]
    estimate[peak_offset + LOCATION] = arrays.position[arrays.offsets[index]]
    estimate[peak_offset + WIDTH] = arrays.min_width[index]


def sort_peaks(estimates: Floats) -> Floats:
    """Sort each estimate's peaks by location in place, and return `estimates`."""
    peak_parameters = estimates[..., FIRST_PEAK:].reshape(
        *estimates.shape[:-1], (estimates.shape[-1] - FIRST_PEAK) // 3, 3
    )
    order = np.argsort(peak_parameters[..., LOCATION, None], axis=-2, kind="stable")
    estimates[..., FIRST_PEAK:] = np.take_along_axis(peak_parameters, order, axis=-2).reshape(
        estimates[..., FIRST_PEAK:].shape
    )
    return estimates


@jit_helper
def write_point(
    arrays: DiscriminationArrays, index: int, estimate: Floats, peak_count: int, bounds: Bounds, point: VectorPointer
) -> None:
    """Convert `estimate` to search coordinates, and write it to every lane of `point`, clipped to `bounds`."""
    first_position = arrays.position[arrays.offsets[index]]
    span, b = arrays.position[arrays.offsets[index + 1] - 1] - first_position, estimate[BASELINE]
    point[0] = broadcast(b)
    for j in range(1, 3 * peak_count, 3):
        peak_offset = FIRST_PEAK + j - 1
        point[j] = broadcast((estimate[peak_offset + HEIGHT] - b) / (1.0 - b))
        point[j + 1] = broadcast((estimate[peak_offset + LOCATION] - first_position) / span)
        point[j + 2] = broadcast(math.log(estimate[peak_offset + WIDTH] / span))
    clip_point(point, 1 + 3 * peak_count, bounds)
