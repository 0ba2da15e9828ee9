"""Labelling curves as flat arrays, each with a minimum width derived from its positions."""

from typing import NamedTuple

import numpy as np

from cpbatch.numeric.arrays import Floats, Integers, concatenate_ranges
from cpbatch.settings import Sigmoid

# The default minimum width, in steps. Chosen from the coverage that identification_validation.py prints.
MIN_WIDTH_IN_STEPS = 1 / 8
_MIN_STEP_FRACTION = 1 / 8  # Of the mean gap, so that two nearly equal positions do not determine the step.
_MIN_WIDTH_FRACTION = 1e-6  # Of the span. The float32 kernels cannot resolve smaller distances.


class CurveArrays(NamedTuple):
    """The counts of several curves as flat arrays.

    Curve i has rows `offsets[i]:offsets[i + 1]`: at least two, in ascending position, each with at least one trial.
    """

    offsets: Integers
    position: Floats
    upper: Floats
    lower: Floats
    min_width: Floats
    sigmoid: Sigmoid

    @property
    def position_counts(self) -> Integers:
        return np.diff(self.offsets)

    @property
    def first_position(self) -> Floats:
        return self.position[self.offsets[:-1]]

    @property
    def last_position(self) -> Floats:
        return self.position[self.offsets[1:] - 1]

    @property
    def trial_counts(self) -> Floats:
        return self.upper + self.lower

    def sum_by_curve(self, values: Floats) -> Floats:
        """Sum per-row `values` within each curve, along the last axis."""
        return np.add.reduceat(values, self.offsets[:-1], axis=-1)

    def expand_to_rows(self, values: Floats) -> Floats:
        """Repeat each curve's entry of `values` for each of its rows."""
        return np.repeat(values, self.position_counts, axis=0)

    def count_preceding_trials(self) -> Floats:
        """Return, for each row, the number of its curve's trials at lower positions."""
        preceding_counts = np.cumsum(self.trial_counts) - self.trial_counts
        return preceding_counts - self.expand_to_rows(preceding_counts[self.offsets[:-1]])

    def swap_labels(self, curve_indices: Integers) -> CurveArrays:
        """Return the curves at `curve_indices` with `upper` and `lower` exchanged."""
        offsets, row_indices = select_curve_rows(self.offsets, curve_indices)
        return CurveArrays(
            offsets,
            self.position[row_indices],
            self.lower[row_indices],
            self.upper[row_indices],
            self.min_width[curve_indices],
            self.sigmoid,
        )


def select_curve_rows(offsets: Integers, curve_indices: Integers) -> tuple[Integers, Integers]:
    """Return the offsets of the subset `curve_indices`, and the indices of its rows in the full arrays."""
    row_counts = offsets[curve_indices + 1] - offsets[curve_indices]
    return np.append(0, np.cumsum(row_counts)), concatenate_ranges(offsets[curve_indices], row_counts)


def build_curves(
    offsets: Integers, position: Floats, upper: Floats, lower: Floats, min_width: float | None, sigmoid: Sigmoid
) -> CurveArrays:
    """Validate the arrays and return `CurveArrays`. `min_width` defaults to a value from each curve's position gaps."""
    offsets = np.array(offsets, np.int64)
    position, upper, lower = (np.array(values, np.float64) for values in (position, upper, lower))
    gaps = np.diff(position, append=np.inf)
    gaps[offsets[1:] - 1] = np.inf
    if not (np.all(np.isfinite(position)) and np.all(gaps > 0)):
        raise ValueError("`position` must be finite and strictly increasing within each curve.")
    counts = np.array([upper, lower])
    if not np.all(np.isfinite(counts) & (counts >= 0) & (counts == np.floor(counts)) & (upper + lower > 0)):
        raise ValueError("`upper` and `lower` must be non-negative integers with a positive sum at each position.")
    span = position[offsets[1:] - 1] - position[offsets[:-1]]
    if min_width is None:
        step = np.maximum(np.minimum.reduceat(gaps, offsets[:-1]), _MIN_STEP_FRACTION * span / (np.diff(offsets) - 1))
        min_widths = MIN_WIDTH_IN_STEPS * step
    else:
        min_widths = np.full_like(span, min_width)
    return CurveArrays(offsets, position, upper, lower, np.maximum(min_widths, _MIN_WIDTH_FRACTION * span), sigmoid)
