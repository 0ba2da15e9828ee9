"""Boundary estimates, and the significant peaks that are not counted as boundaries.

Each boundary is a Gaussian between the adjacent minima of the shape test's step function. Usually these are the peaks
of the paper's model with that peak count. They are refitted if that model has a peak elsewhere, omits a trend, or has a
tall, narrow peak between two positions.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cpbatch.experiments.discrimination.fitting.arrays import DiscriminationArrays
from cpbatch.experiments.discrimination.fitting.estimates import write_estimate, write_point
from cpbatch.experiments.discrimination.fitting.likelihood import (
    SEARCH_PENALTY,
    SeriesWorkspace,
    load_series,
    refine_point,
)
from cpbatch.experiments.discrimination.fitting.scan import allocate_search_memory
from cpbatch.experiments.discrimination.inference.shape import ShapeTests
from cpbatch.experiments.discrimination.model import (
    BASELINE,
    FIRST_PEAK,
    HEIGHT,
    LOCATION,
    LOG_LIKELIHOOD,
    TREND_GAUSSIANS,
    WIDTH,
)
from cpbatch.numeric.arrays import Booleans, Floats, Integers
from cpbatch.numeric.bounds import MAX_PARAMETERS, Bounds, clip_point, copy_rows, fill_zeros
from cpbatch.numeric.jit import jit_helper, jit_inline, jit_kernel
from cpbatch.numeric.memory import Scratch, VectorPointer, get_vector_pointer, stack_alloc
from cpbatch.numeric.parallel import ThreadPool
from cpbatch.numeric.simd import LANES, broadcast, find_best_lane, minimum, with_lane

# A peak is unsupported if no position lies within this many widths, where a Gaussian has 70% of its height.
_MAX_SUPPORT_DISTANCE = 0.85
_WIDENING_FACTOR, _MAX_WIDENINGS = 1.12, 12
# The log-likelihood gain that a trend needs: half the 95% quantile of χ² for 1 to 4 degrees of freedom. These are the
# residual degrees of freedom of the peak model, up to the trend's two heights and two widths.
_MIN_TREND_GAINS = (1.92, 3.0, 3.91, 4.74)


class BoundaryFits(NamedTuple):
    """Per series, the fitted curve whose peaks are the boundaries."""

    counts: Integers
    extrema: Floats  # `ShapeTests.extrema` for that count.
    gaussian_counts: Integers  # The boundaries, plus the Gaussians of any trend.
    estimate: Floats  # NaN for a series that was not tested.
    is_refitted: Booleans  # False where `estimate` is the paper's model.

    @property
    def baselines(self) -> Floats:
        """The baseline plus the trend at each peak's location, with shape (series, boundaries)."""
        gaussians, constant_baseline = self._gaussians, self.estimate[:, BASELINE, None]
        gaussian_indices = np.arange(gaussians.shape[1])
        is_trend = (self.counts[:, None] <= gaussian_indices) & (gaussian_indices < self.gaussian_counts[:, None])
        trend = gaussians[:, None]
        z = (gaussians[:, :-TREND_GAUSSIANS, None, LOCATION] - trend[..., LOCATION]) / trend[..., WIDTH]
        trend_offsets = (trend[..., HEIGHT] - constant_baseline[..., None]) * np.exp(-0.5 * z * z)
        return np.asarray(constant_baseline + trend_offsets.sum(axis=2, where=is_trend[:, None]))

    @property
    def peaks(self) -> Floats:
        """The peak parameters, indexed by series, boundary and HEIGHT, LOCATION or WIDTH. Heights include the trend."""
        peak_parameters = self._gaussians[:, :-TREND_GAUSSIANS].copy()
        peak_parameters[..., HEIGHT] = np.minimum(
            peak_parameters[..., HEIGHT] + (self.baselines - self.estimate[:, BASELINE, None]), 1
        )
        peak_parameters[np.arange(peak_parameters.shape[1]) >= self.counts[:, None]] = np.nan
        return peak_parameters

    @property
    def _gaussians(self) -> Floats:
        return self.estimate[:, FIRST_PEAK:].reshape(len(self.counts), (self.estimate.shape[1] - FIRST_PEAK) // 3, 3)


def select_model_boundaries(shape_tests: ShapeTests, estimates: Floats) -> BoundaryFits:
    """Return, for each series, the paper's model whose peak count is `shape_tests.counts`."""
    tested_indices, boundary_counts = np.flatnonzero(shape_tests.counts >= 0), shape_tests.counts
    estimate = np.full((len(boundary_counts), estimates.shape[2] + 3 * TREND_GAUSSIANS), np.nan)
    estimate[tested_indices, : estimates.shape[2]] = estimates[tested_indices, boundary_counts[tested_indices]]
    extrema = shape_tests.extrema[np.arange(len(boundary_counts)), boundary_counts]
    return BoundaryFits(
        boundary_counts, extrema, np.maximum(boundary_counts, 0), estimate, np.zeros(len(boundary_counts), np.bool_)
    )


def locate_boundaries(
    arrays: DiscriminationArrays, shape_tests: ShapeTests, estimates: Floats, thread_pool: ThreadPool
) -> BoundaryFits:
    """Return each series' boundaries, refitted where the paper's model does not describe them."""
    boundaries = select_model_boundaries(shape_tests, estimates)
    trend_estimates = np.empty_like(boundaries.estimate)
    thread_pool.map_tasks(
        lambda indices: _refit_boundaries(arrays, indices, boundaries, allocate_search_memory(arrays), trend_estimates),
        np.flatnonzero(boundaries.counts > 0),
    )
    return boundaries


@jit_helper
def constrain_locations(bounds: Bounds, boundaries: BoundaryFits, index: int) -> None:
    """Narrow the location `bounds` for series `index`.

    Each peak lies between its adjacent minima, and each trend Gaussian between an endpoint and the nearest minimum.
    """
    extrema, peak_count = boundaries.extrema[index], boundaries.counts[index]
    for peak_index in range(peak_count):
        bounds.lower[2 + 3 * peak_index], bounds.upper[2 + 3 * peak_index] = (
            broadcast(extrema[2 * peak_index]),
            broadcast(extrema[2 * peak_index + 2]),
        )
    bounds.upper[2 + 3 * peak_count], bounds.lower[5 + 3 * peak_count] = (
        broadcast(extrema[0]),
        broadcast(extrema[2 * peak_count]),
    )


@jit_helper
def _initialise_starts(
    workspace: SeriesWorkspace, extrema: Floats, peak_count: int, mean_rate: float, point: VectorPointer
) -> None:
    """Write a start to each lane of `point`: peaks at the maxima of `extrema`, with varied widths and trends."""
    parameter_count = 1 + 3 * (peak_count + TREND_GAUSSIANS)
    fill_zeros(point, parameter_count)
    point[0] = broadcast(0.6 * mean_rate)
    for lane_index in range(LANES):
        for peak_index in range(peak_count):
            j, width = (
                1 + 3 * peak_index,
                (extrema[2 * peak_index + 2] - extrema[2 * peak_index]) / (5 + 6 * (lane_index % 2)),
            )
            point[j], point[j + 1] = broadcast(0.5), broadcast(extrema[2 * peak_index + 1])
            point[j + 2] = with_lane(point[j + 2], lane_index, math.log(width))
        for side_index in range(TREND_GAUSSIANS):
            j, minimum_position = 1 + 3 * (peak_count + side_index), extrema[2 * peak_count * side_index]
            variant_index = (lane_index // 2 + 2 * side_index * (lane_index % 2)) % 4
            inward_fraction = 0.5 if variant_index == 3 else 0.0
            point[j] = broadcast(0.25)
            point[j + 1] = with_lane(
                point[j + 1], lane_index, side_index + inward_fraction * (minimum_position - side_index)
            )
            point[j + 2] = with_lane(point[j + 2], lane_index, math.log((0.05, 0.15, 0.4, 0.07)[variant_index]))
    clip_point(point, parameter_count, workspace.bounds)


@jit_inline
def _refit_estimate(
    arrays: DiscriminationArrays,
    index: int,
    workspace: SeriesWorkspace,
    original_bounds: Bounds,
    point: VectorPointer,
    gaussian_count: int,
    estimate: Floats,
) -> None:
    """Refine `point` and write the best lane's optimum to `estimate`.

    `original_bounds` are the workspace's bounds before they were narrowed.
    """
    value = broadcast(0.0)
    for penalty_weight in (SEARCH_PENALTY, 1e4):
        value = refine_point(workspace, point, 1 + 3 * gaussian_count, penalty_weight, 25, 3e-3)
    write_estimate(arrays, index, original_bounds, point, find_best_lane(value), gaussian_count, estimate)


@jit_helper
def _has_peaks_between_minima(arrays: DiscriminationArrays, boundaries: BoundaryFits, index: int) -> bool:
    first_position, last_position = (
        arrays.position[arrays.offsets[index]],
        arrays.position[arrays.offsets[index + 1] - 1],
    )
    estimate, extrema = boundaries.estimate[index], boundaries.extrema[index]
    for peak_index in range(boundaries.counts[index]):
        peak_offset = FIRST_PEAK + 3 * peak_index
        location = (estimate[peak_offset + LOCATION] - first_position) / (last_position - first_position)
        is_inside = extrema[2 * peak_index] < location < extrema[2 * peak_index + 2]
        if not is_inside or estimate[peak_offset + HEIGHT] <= estimate[BASELINE]:
            return False
    return True


@jit_helper
def _widen_unsupported_peaks(
    arrays: DiscriminationArrays, index: int, estimate: Floats, peak_count: int, bounds: Bounds
) -> bool:
    """Raise the lower width bound of each unsupported peak in `bounds`, and return whether any peak is unsupported.

    A peak is unsupported if no position is within `_MAX_SUPPORT_DISTANCE` widths of its location and its width is below
    `arrays.max_width[index]`.
    """
    start_row, end_row = arrays.offsets[index], arrays.offsets[index + 1]
    span, has_unsupported_peak = arrays.position[end_row - 1] - arrays.position[start_row], False
    for peak_index in range(peak_count):
        location, width = (
            estimate[FIRST_PEAK + 3 * peak_index + LOCATION],
            estimate[FIRST_PEAK + 3 * peak_index + WIDTH],
        )
        nearest_distance = math.inf
        for n in range(start_row, end_row):
            nearest_distance = min(nearest_distance, abs(arrays.position[n] - location))
        if nearest_distance > _MAX_SUPPORT_DISTANCE * width and width < arrays.max_width[index]:
            min_width = max(_WIDENING_FACTOR * width, 0.8 * nearest_distance / _MAX_SUPPORT_DISTANCE)
            bounds.lower[3 + 3 * peak_index] = minimum(math.log(min_width / span), bounds.upper[3 + 3 * peak_index])
            has_unsupported_peak = True
    return has_unsupported_peak


@jit_kernel
def _refit_boundaries(
    arrays: DiscriminationArrays, indices: Integers, boundaries: BoundaryFits, memory: Scratch, trend_estimates: Floats
) -> None:
    point, original_bounds = (
        stack_alloc(MAX_PARAMETERS),
        Bounds(stack_alloc(MAX_PARAMETERS), stack_alloc(MAX_PARAMETERS)),
    )
    for index in indices:
        workspace, peak_count, estimate = (
            load_series(arrays, index, get_vector_pointer(memory)),
            boundaries.counts[index],
            boundaries.estimate[index],
        )
        parameter_count, mean_rate = 1 + 3 * (peak_count + TREND_GAUSSIANS), 0.0
        for n in range(arrays.offsets[index], arrays.offsets[index + 1]):
            mean_rate += arrays.different[n] / (workspace.mean_trials * workspace.position_count)
        copy_rows(workspace.bounds.lower, original_bounds.lower, parameter_count)
        copy_rows(workspace.bounds.upper, original_bounds.upper, parameter_count)
        constrain_locations(workspace.bounds, boundaries, index)

        if not _has_peaks_between_minima(arrays, boundaries, index):
            _initialise_starts(workspace, boundaries.extrema[index], peak_count, mean_rate, point)
            _refit_estimate(arrays, index, workspace, original_bounds, point, peak_count, estimate)
            boundaries.is_refitted[index] = True

        _initialise_starts(workspace, boundaries.extrema[index], peak_count, mean_rate, point)
        _refit_estimate(
            arrays, index, workspace, original_bounds, point, peak_count + TREND_GAUSSIANS, trend_estimates[index]
        )
        # A peak of the paper's model outside its minima is already evidence of a trend.
        degrees_of_freedom = min(max(workspace.position_count - 1 - 3 * peak_count, 1), len(_MIN_TREND_GAINS))
        min_gain = 0.0 if boundaries.is_refitted[index] else _MIN_TREND_GAINS[degrees_of_freedom - 1]
        if trend_estimates[index, LOG_LIKELIHOOD] > estimate[LOG_LIKELIHOOD] + min_gain:
            for j in range(1 + parameter_count):
                estimate[j] = trend_estimates[index, j]
            boundaries.gaussian_counts[index], boundaries.is_refitted[index] = peak_count + TREND_GAUSSIANS, True

        for _ in range(_MAX_WIDENINGS):
            if not _widen_unsupported_peaks(arrays, index, estimate, peak_count, workspace.bounds):
                break
            write_point(arrays, index, estimate, boundaries.gaussian_counts[index], workspace.bounds, point)
            _refit_estimate(
                arrays, index, workspace, original_bounds, point, boundaries.gaussian_counts[index], estimate
            )
            boundaries.is_refitted[index] = True


_MAX_MATCH_DISTANCE = 2.0  # In widths: a Gaussian this close to a boundary may be the same peak.


class UndecidedPeaks(NamedTuple):
    mask: Booleans  # Indexed by series, peak count and peak.
    shape: NDArray[np.object_]  # Per series: "broad" if all lie on boundaries, "slope" if not, None if none.


def find_undecided_peaks(estimates: Floats, is_significant: Booleans, boundaries: BoundaryFits) -> UndecidedPeaks:
    """Return the peaks of the largest significant model that are not matched to one of `boundaries`.

    Each boundary is matched to at most one peak. `is_significant` is indexed by series and peak count. A model with
    more peaks than `boundaries.counts` is eligible only if every test above that count, up to its own, is significant.
    """
    series_indices, peak_counts = np.arange(len(estimates)), np.arange(estimates.shape[1])
    is_consecutive = np.logical_and.accumulate(is_significant | (peak_counts <= boundaries.counts[:, None]), axis=1)
    largest_peak_count = (peak_counts * (is_consecutive & is_significant)).max(axis=1)
    largest_estimates = estimates[series_indices, largest_peak_count]
    height, location = largest_estimates[:, FIRST_PEAK + HEIGHT :: 3], largest_estimates[:, FIRST_PEAK + LOCATION :: 3]
    is_unmatched = (peak_counts[:-1] < largest_peak_count[:, None]) & (height > largest_estimates[:, BASELINE, None])
    is_on_boundary = np.zeros_like(is_unmatched)
    for boundary in boundaries.peaks.transpose(1, 0, 2):
        distance = np.abs(location - boundary[:, LOCATION, None])
        is_near = is_unmatched & (distance <= _MAX_MATCH_DISTANCE * boundary[:, WIDTH, None])
        matched_indices = np.flatnonzero(is_near.any(axis=1))
        is_unmatched[matched_indices, np.where(is_near, distance, np.inf)[matched_indices].argmin(axis=1)] = False
        is_on_boundary |= is_near
    undecided_mask = np.zeros((*estimates.shape[:2], len(peak_counts) - 1), np.bool_)
    undecided_mask[series_indices, largest_peak_count] = is_unmatched
    shape = np.full(len(estimates), None)
    shape[is_unmatched.any(axis=1)] = "broad"
    shape[(is_unmatched & ~is_on_boundary).any(axis=1)] = "slope"
    return UndecidedPeaks(undecided_mask, shape)
