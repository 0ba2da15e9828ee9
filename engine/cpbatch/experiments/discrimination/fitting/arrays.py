"""The flat arrays that the kernels take, with each series' parameter bounds, and their binning by position."""

from typing import NamedTuple

import numpy as np

from cpbatch.numeric.arrays import Booleans, Floats, Integers
from cpbatch.settings import Settings
from cpbatch.stats.spacing import compute_position_gaps

MIN_POSITIONS = 4  # The parameter count of the one-peak model.
UNTESTED = -1  # Sentinel for the peak count of a series that was not tested.


class DiscriminationArrays(NamedTuple):
    """Response counts and parameter bounds of several series.

    Series i has the rows `offsets[i]:offsets[i + 1]`, at least one, in ascending order of position.
    """

    offsets: Integers
    position: Floats
    different: Floats
    same: Floats
    seed: Integers
    min_width: Floats
    max_width: Floats
    max_peaks: Integers  # The largest peak count that the series' data can support.
    chance: float

    @property
    def series_count(self) -> int:
        return len(self.seed)

    @property
    def sizes(self) -> Integers:
        return np.diff(self.offsets)

    @property
    def first_position(self) -> Floats:
        return self.position[self.offsets[:-1]]

    @property
    def last_position(self) -> Floats:
        return self.position[self.offsets[1:] - 1]

    def build_tasks(self, part_count: int) -> Integers:
        """Return rows of (series index, peak count, part index), `part_count` for each supported model with peaks."""
        is_supported = np.arange(self.max_peaks.max(initial=0)) < self.max_peaks[:, None]
        series_index, simpler_peak_count, part_index = np.nonzero(
            np.repeat(is_supported[:, :, None], part_count, axis=2)
        )
        return np.stack([series_index, simpler_peak_count + 1, part_index], axis=1).copy()

    def sum_by_series(self, values: Floats) -> Floats:
        """Return the sum of `values` over each series' rows."""
        return np.add.reduceat(values, self.offsets[:-1])


def build_arrays(
    sizes: Integers, position: Floats, different: Floats, same: Floats, seed: Integers, settings: Settings
) -> DiscriminationArrays:
    """Return the arrays for series of `sizes` rows, with width bounds from `settings` or the position gaps."""
    offsets = np.concatenate([[0], np.cumsum(sizes)]).astype(np.int64)
    # Copy, because Numba gives a read-only array a different type.
    position, different, same = (np.array(values, np.float64) for values in (position, different, same))
    gaps = compute_position_gaps(offsets, position)
    span, min_width = gaps.span, gaps.min_width
    max_width = span / 2
    # A width bound in `settings` overrides the opposite default bound if they conflict.
    if settings.min_width is not None:
        min_width = np.full_like(span, settings.min_width)
        max_width = np.maximum(max_width, min_width)
    if settings.max_width is not None:
        max_width = np.full_like(span, settings.max_width)
        min_width = np.minimum(min_width, max_width)
    has_both_responses = (np.add.reduceat(different, offsets[:-1]) > 0) & (np.add.reduceat(same, offsets[:-1]) > 0)
    max_peaks = np.minimum((np.diff(offsets) - 1) // 3, settings.max_peaks) * has_both_responses
    seed = np.array(seed, np.int64)
    return DiscriminationArrays(
        offsets, position, different, same, seed, min_width, max_width, max_peaks, float(settings.chance)
    )


MAX_UNBINNED_POSITIONS = 300  # A series with more positions is binned.
_BINS_PER_WIDTH, _MAX_BIN_HALVINGS = 5, 12


def _find_bin_starts(arrays: DiscriminationArrays) -> Booleans:
    """Return a mask of the rows that start a bin.

    Clustered positions leave most bins empty, so the bin width is halved while the number of occupied bins stays within
    `MAX_UNBINNED_POSITIONS`.
    """
    is_dense = arrays.sizes > MAX_UNBINNED_POSITIONS
    is_bin_start = np.repeat(~is_dense, arrays.sizes)
    if is_dense.any():
        bin_width = np.repeat(np.where(is_dense, arrays.min_width / _BINS_PER_WIDTH, 1), arrays.sizes)
        scaled_position = (arrays.position - np.repeat(arrays.first_position, arrays.sizes)) / bin_width
        for halving_count in range(_MAX_BIN_HALVINGS):
            is_finer_start = np.diff(np.floor(scaled_position * 2**halving_count), prepend=-1) != 0
            is_finer_start[arrays.offsets[:-1]] = True
            is_within_limit = is_dense & (
                (np.add.reduceat(is_finer_start, arrays.offsets[:-1]) <= MAX_UNBINNED_POSITIONS) | (halving_count == 0)
            )
            if not is_within_limit.any():
                break
            is_bin_start |= is_finer_start & np.repeat(is_within_limit, arrays.sizes)
        is_bin_start[arrays.offsets[:-1][is_dense] + 1] = is_bin_start[arrays.offsets[1:] - 1] = True
    return is_bin_start


class PositionBins:
    """Bins of positions too close for the narrowest peak to resolve well. Binning reduces the search time.

    `self.arrays` has the same series as the input, with each bin's responses at its trial-weighted mean position. The
    first and last positions are unchanged, so the binned and the input arrays have the same search coordinates.
    """

    def __init__(self, arrays: DiscriminationArrays) -> None:
        self._starts, self._trials = np.flatnonzero(_find_bin_starts(arrays)), arrays.different + arrays.same
        self.arrays = arrays._replace(
            offsets=np.searchsorted(self._starts, arrays.offsets),
            position=self.average_by_bin(arrays.position),
            different=np.add.reduceat(arrays.different, self._starts),
            same=np.add.reduceat(arrays.same, self._starts),
        )

    def average_by_bin(self, values: Floats) -> Floats:
        """Return the trial-weighted mean of `values` in each bin. A single-position bin keeps its exact value."""
        first_values = values[self._starts]
        deviations = values - np.repeat(first_values, np.diff(self._starts, append=len(values)))
        weighted_sums = np.add.reduceat(deviations * self._trials, self._starts)
        return first_values + weighted_sums / np.add.reduceat(self._trials, self._starts)
