"""Errors and warnings for series with outlying positions, as flagged by `PositionGaps.is_disconnected`."""

from collections.abc import Iterator

import numpy as np
import polars as pl

from cpbatch.errors import InputError, Message, Option, format_message
from cpbatch.io.roles import FITTED_POSITION
from cpbatch.numeric.arrays import Floats, Integers
from cpbatch.stats.spacing import compute_position_gaps


def validate_position_gaps(
    offsets: Integers, position: Floats, series_names: pl.Series, min_width: float | None
) -> None:
    """Raise `InputError` if a series is disconnected, unless `min_width` is set, which marks it as intended.

    `series_names` identifies each series in the message, such as "Listener 3".
    """
    if min_width is None and (message := _format_gap_message(offsets, position, series_names)):
        raise InputError(message)


def iter_anchor_warnings(
    offsets: Integers, position: Floats, trial_counts: Integers, series_names: pl.Series
) -> Iterator[str]:
    """Yield a warning about the first disconnected series. Used by the `check` command, which has no `min_width`.

    Raise `InputError` instead if one of its positions has fewer than 2 trials or less than half the series' median of
    `trial_counts`.
    """
    if message := _format_gap_message(offsets, position, series_names):
        series_index = compute_position_gaps(offsets, position).is_disconnected.argmax()
        series_trial_counts = trial_counts[offsets[series_index] : offsets[series_index + 1]]
        if series_trial_counts.min() < 2 or 2 * series_trial_counts.min() < np.median(series_trial_counts):
            raise InputError(message)
        yield format_message(message, for_command=True)


def _format_gap_message(offsets: Integers, position: Floats, series_names: pl.Series) -> Message | None:
    """Return a message about the first disconnected series, or None if there is none."""
    gaps = compute_position_gaps(offsets, position)
    if not gaps.is_disconnected.any():
        return None
    series_index = int(gaps.is_disconnected.argmax())
    x = position[offsets[series_index] : offsets[series_index + 1]]
    split_index = int(np.diff(x).argmax()) + 1
    if 2 * split_index >= len(x):
        outlier, neighbour, comparison_operator = x[split_index], x[split_index - 1], "<"
    else:
        outlier, neighbour, comparison_operator = x[split_index - 1], x[split_index], ">"
    where = Option("where", f"{FITTED_POSITION}{comparison_operator}{(outlier + neighbour) / 2:g}")
    min_width = f"{gaps.min_width[series_index]:.3g}"
    return (
        t"{series_names[series_index]} has position {outlier:g}, far from the others, which end at {neighbour:g}. If "
        t"it is a slip or a code for a missing value, leave it out, with {where}. If these are two continua, analyse "
        t"them apart, with {Option('by')} and a column that tells them apart. If it is an anchor of the design, give "
        t"`run` the narrowest width to look for, as in {Option('min_width', float(min_width), min_width)}."
    )
