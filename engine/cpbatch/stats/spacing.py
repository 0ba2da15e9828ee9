"""Spacing of stimuli: the gaps between positions, which set the default widths, and the distances within pairs."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import polars as pl

from cpbatch.numeric.arrays import Booleans, Floats, Integers

# The widest gaps are breaks in the continuum if there are at most `_MAX_BREAKS`, each exceeding `_MIN_BREAK_RATIO`
# times the next widest gap and `_MIN_BREAK_FRACTION` of the remaining span.
_MAX_BREAKS, _MIN_BREAK_RATIO, _MIN_BREAK_FRACTION = 3, 4.0, 1 / 6
# If breaks make up most of a range longer than this many median gaps, the search can miss a narrow peak.
_MAX_SPAN_STEPS = 25


class PositionGaps(NamedTuple):
    """Gap statistics that are robust to outlying positions, with one element per series."""

    spacing: Floats  # Median gap.
    span: Floats  # Range of the positions, with each break reduced to the widest other gap.
    is_disconnected: Booleans  # Whether the positions are too far apart to form one continuum.

    @property
    def min_width(self) -> Floats:
        """The default minimum curve width: the larger of `spacing` / 4 and `span` / 50."""
        return np.maximum(self.spacing / 4, self.span / 50)


def compute_position_gaps(offsets: Integers, position: Floats) -> PositionGaps:
    """Compute the gap statistics of each series i from its sorted `position[offsets[i]:offsets[i + 1]]`."""
    sizes, full_range = np.diff(offsets), position[offsets[1:] - 1] - position[offsets[:-1]]
    spacing, span = np.zeros(len(sizes)), full_range.copy()
    for size in np.unique(sizes[sizes > 1]):
        series_indices = np.flatnonzero(sizes == size)
        gaps = -np.sort(-np.diff(position[offsets[series_indices, None] + np.arange(size)]))
        spacing[series_indices] = (gaps[:, (size - 2) // 2] + gaps[:, (size - 1) // 2]) / 2
        for break_count in range(1, min(_MAX_BREAKS, (size - 2) // 2) + 1):
            remaining_span = gaps[:, break_count:].sum(axis=1)
            has_breaks = gaps[:, break_count - 1] > np.maximum(
                _MIN_BREAK_RATIO * gaps[:, break_count], _MIN_BREAK_FRACTION * remaining_span
            )
            span[series_indices[has_breaks]] = (remaining_span + break_count * gaps[:, break_count])[has_breaks]
    return PositionGaps(spacing, span, (full_range > 2 * span) & (full_range > _MAX_SPAN_STEPS * spacing))


# Relative variation in distance when stimuli are rounded in one unit and converted to another.
DISTANCE_TOLERANCE = 0.05


def canonicalise_distances(series: pl.DataFrame, by: Sequence[str]) -> pl.Expr:
    """Return an expression that maps distances differing only by rounding to one value.

    Two distances stay distinct if one listener has both within a `by` group.
    """
    listener_distances = (
        series.group_by("listener", *by).agg(pl.col("distance").drop_nulls().sort())["distance"].unique()
    )
    cooccurring_pairs = {
        pair for distances in listener_distances.to_list() for pair in itertools.combinations(distances, 2)
    }
    canonical_distances = {distance: distance for distance in series["distance"].drop_nulls().unique()}
    for lower_distance, upper_distance in itertools.pairwise(sorted(canonical_distances)):
        if (
            upper_distance - canonical_distances[lower_distance] < DISTANCE_TOLERANCE / 2 * upper_distance
            and (canonical_distances[lower_distance], upper_distance) not in cooccurring_pairs
        ):
            canonical_distances[upper_distance] = canonical_distances[lower_distance]
    return pl.col("distance").replace(canonical_distances)
