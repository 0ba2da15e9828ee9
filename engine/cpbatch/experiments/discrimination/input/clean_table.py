"""The clean table, with one row of counts per listener, distance and position, and its text description."""

from collections.abc import Iterator

import numpy as np
import polars as pl
from numpy.typing import NDArray

from cpbatch.errors import InputError, Option
from cpbatch.experiments.discrimination.fitting.series import get_series_keys
from cpbatch.formatting import format_count, format_truncated_list
from cpbatch.io.run_length import RUN_LENGTH, encode_key_runs
from cpbatch.numeric.arrays import Floats
from cpbatch.settings import Settings
from cpbatch.stats.counts import (
    KEY_INDEX,
    POSITION_TOLERANCE,
    aggregate_counts,
    build_count_table,
    encode_listener_keys,
)
from cpbatch.stats.gap_validation import iter_anchor_warnings
from cpbatch.stats.scales import get_common_scale
from cpbatch.stats.spacing import DISTANCE_TOLERANCE

_MIN_DISTANCE_TOLERANCE = 0.005  # Distances within this relative difference are always merged.
_MAX_ROUNDING_FRACTION = 0.2  # A rounding unit above this fraction of the distance is a stimulus step.


def merge_rounded_distances(position: Floats, distance: Floats, listener_id: str) -> Floats:
    """Replace each positive `distance` of one listener by the median of the distances equal to it up to rounding.

    Pooling distances that differ by more than rounding would create a peak at the pairs with the larger distance. Raise
    `InputError` if the distance varies gradually along the continuum.
    """
    lower_stimuli = position - distance / 2
    stimuli = np.concatenate([lower_stimuli, lower_stimuli + distance])
    rounding_unit = _detect_rounding_unit(stimuli)
    lower_steps = np.unique(np.round(lower_stimuli / rounding_unit)) if rounding_unit else np.empty(0)
    # Stimuli one rounding unit apart are step numbers, not rounded values.
    is_numbered = len(lower_steps) > 1 and np.median(np.diff(lower_steps)) < 1.5

    def compute_tolerance(value: Floats) -> Floats:
        if is_numbered and rounding_unit >= 1:
            return _MIN_DISTANCE_TOLERANCE * value
        rounding = np.where(
            (rounding_unit <= _MAX_ROUNDING_FRACTION * value) & (not is_numbered), 1.001 * rounding_unit, 0
        )
        return np.maximum(DISTANCE_TOLERANCE * value, rounding)

    merged_distances = np.empty_like(distance)
    for cluster in _cluster_by_gap(distance, compute_tolerance(distance)):
        subclusters = [
            cluster[indices]
            for indices in _cluster_by_gap(distance[cluster], _MIN_DISTANCE_TOLERANCE * distance[cluster])
        ]
        # Rounding cannot put the same lower stimulus in two different pairs.
        distinct_lower_stimuli = np.concatenate(
            [np.unique(np.round(lower_stimuli[indices] / np.ptp(stimuli), 9)) for indices in subclusters]
        )
        has_repeated_stimulus = len(np.unique(distinct_lower_stimuli)) < len(distinct_lower_stimuli)
        for indices in subclusters if has_repeated_stimulus else [cluster]:
            low, high = distance[indices].min(), distance[indices].max()
            if high - low > compute_tolerance(np.array(high)):
                raise _create_varying_distance_error(distance[indices], listener_id)
            merged_distances[indices] = float(f"{np.median(distance[indices]):.6g}")
    # Also reject a distance that rises or falls along the continuum in steps too large for rounding.
    change_signs = np.sign(np.diff(merged_distances[np.argsort(position, kind="stable")]))
    reversal_count = np.count_nonzero(np.diff(change_signs[change_signs != 0]))
    has_unique_stimuli = len(np.unique(np.round(lower_stimuli / np.ptp(stimuli), 9))) == len(lower_stimuli)
    distinct_count = len(np.unique(merged_distances))
    is_monotonic = has_unique_stimuli and distinct_count >= 4 and reversal_count <= len(merged_distances) // 10
    # Also reject several step sizes on an uneven continuum, where almost every distance is unique.
    if is_monotonic or (not is_numbered and distinct_count >= max(8, len(merged_distances) / 2)):
        raise _create_varying_distance_error(distance, listener_id)
    return merged_distances


def _create_varying_distance_error(distance: Floats, listener_id: str) -> InputError:
    return InputError(
        t"Listener {listener_id}: the distance within a pair varies gradually along the continuum, from "
        t"{distance.min():g} to {distance.max():g}, so a peak could come from the stimuli. If they are in Hz, add "
        t"{Option('hz_to', 'erb')} (or bark, mel, semitone). If they are merely numbered, give their values with "
        t"{Option('stimuli', 'FILE')}, or pick the right number out of their names with {Option('pattern')}. If the "
        t"pairs are even in Hz, run without {Option('hz_to')}."
    )


def _cluster_by_gap(values: Floats, max_gap: Floats) -> list[NDArray[np.intp]]:
    """Return the indices of each cluster of `values` whose sorted neighbours differ by at most `max_gap`."""
    order = np.argsort(values, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(values[order]) > max_gap[order][1:]) + 1)


def _detect_rounding_unit(values: Floats) -> float:
    """Return the unit of the last decimal digit of `values`, or 0 if they are not rounded."""
    for decimals in range(7):
        scaled = values * 10**decimals
        if np.abs(scaled - np.round(scaled)).max() < 1e-6:
            return 10.0**-decimals
    return 0.0


TRIALS = pl.col("different") + pl.col("same")
IS_CATCH = (pl.col("distance") == 0).fill_null(False)


def count_responses(rows: pl.DataFrame, keys: list[str]) -> pl.DataFrame:
    """Aggregate `rows` into the clean table. A listener without responses keeps one row with no position or counts."""
    listeners, rows = encode_listener_keys(rows, keys)
    rows = rows.filter(TRIALS > 0)
    if rows["distance"].null_count() < rows.height:
        # The difference of two stimulus values has floating-point error.
        distance = pl.col("distance")
        is_noise = distance <= POSITION_TOLERANCE * pl.col("position").abs()
        rows = rows.with_columns(pl.when(is_noise).then(0.0).otherwise(distance.round_sig_figs(9)).alias("distance"))
        rows = _merge_listener_distances(aggregate_counts(rows, TRIALS), listeners["listener"])
    return build_count_table(listeners, rows, ["different", "same"])


def _merge_listener_distances(counts: pl.DataFrame, listener_ids: pl.Series) -> pl.DataFrame:
    """Apply `merge_rounded_distances` to each listener's rows of `counts`, once per distinct design."""
    has_distance = (counts["distance"] > 0).fill_null(False)
    pairs = counts.filter(has_distance)
    position, distance = pairs["position"].to_numpy(), pairs["distance"].to_numpy()
    merged_distances, design_cache, start = distance.copy(), {}, 0
    for listener_index, row_count in encode_key_runs(pairs, [KEY_INDEX]).select(KEY_INDEX, RUN_LENGTH).iter_rows():
        rows = slice(start, start := start + row_count)
        if distance[rows.start] != distance[rows.stop - 1]:
            design = position[rows].tobytes(), distance[rows].tobytes()
            if design not in design_cache:
                design_cache[design] = merge_rounded_distances(
                    position[rows], distance[rows], listener_ids[listener_index]
                )
            merged_distances[rows] = design_cache[design]
    return pl.concat(
        [pairs.with_columns(pl.Series("distance", merged_distances).round_sig_figs(6)), counts.filter(~has_distance)]
    )


_MAX_LISTED_DISTANCES = 12


def describe_input(clean_table: pl.DataFrame, settings: Settings) -> Iterator[str]:
    """Yield sentences on the trials, positions and distances in `clean_table`, for `check`."""
    yield from _describe_outlying_positions(clean_table, settings)
    different, same = int(clean_table["different"].sum()), int(clean_table["same"].sum())
    yield f"{format_count(different + same, 'trial')}: {different:,} different and {same:,} same."
    position, response_rows = pl.col("position"), clean_table.lazy().filter(TRIALS > 0)
    aggregates = (
        TRIALS.sum(),
        position.n_unique().alias("position_count"),
        position.min().alias("first"),
        position.max(),
    )
    if clean_table["distance"].count():
        distance_summary = response_rows.group_by("distance").agg(aggregates).sort("distance")
    else:
        distance_summary = response_rows.select(None, *aggregates).drop_nulls("first")
    unit = f" {scale}" if (scale := get_common_scale(clean_table)) else ""
    rows = distance_summary.collect(engine="streaming").rows()
    for distance, trial_count, position_count, first_position, last_position in rows[:_MAX_LISTED_DISTANCES]:
        if distance is None:
            label = "Pairs"
        elif distance == 0:
            label = "Identical pairs"
        else:
            label = f"Pairs {distance:g}{unit} apart"
        yield (
            f"{label}: {format_count(trial_count, 'trial')} at {format_count(position_count, 'position')} from "
            f"{first_position:g} to {last_position:g}{unit}."
        )
    if len(rows) > _MAX_LISTED_DISTANCES:
        yield f"There are {format_count(len(rows) - _MAX_LISTED_DISTANCES, 'more distance')}."
    if any(distance == 0 for distance, *_ in rows):
        yield from describe_reversed_keys(
            clean_table.group_by("listener", *settings.by, maintain_order=True)
            .agg(
                false_alarm_rate=pl.col("different").filter(IS_CATCH).sum() / TRIALS.filter(IS_CATCH).sum(),
                trials=TRIALS.filter(~IS_CATCH).sum(),
                different=pl.col("different").filter(~IS_CATCH).sum(),
            )
            .fill_nan(None),
            settings,
        )


def _describe_outlying_positions(clean_table: pl.DataFrame, settings: Settings) -> Iterator[str]:
    counts = clean_table.filter((TRIALS > 0) & ~IS_CATCH)
    series = encode_key_runs(counts, get_series_keys(counts, settings))
    offsets = np.concatenate([[0], series[RUN_LENGTH].cum_sum()]).astype(np.int64)
    trials = counts.select(TRIALS).to_series().to_numpy()
    return iter_anchor_warnings(offsets, counts["position"].to_numpy(), trials, "Listener " + series["listener"])


def describe_reversed_keys(series: pl.DataFrame, settings: Settings) -> Iterator[str]:
    """Yield a warning if any listener responds "different" more often on identical pairs than on the others.

    `series` needs `false_alarm_rate`, and the `trials` and `different` counts of the non-identical pairs.
    """
    rates = series.group_by("listener", *settings.by, maintain_order=True).agg(
        pl.col("false_alarm_rate").first(), pl.col("different", "trials").sum()
    )
    reversed_listeners = rates.filter(pl.col("false_alarm_rate") * pl.col("trials") > pl.col("different") + 1e-9)
    if listener_ids := reversed_listeners["listener"].unique(maintain_order=True).to_list():
        yield (
            f"{format_count(len(listener_ids), 'listener')} answered different more often on identical pairs than on "
            f"others: {format_truncated_list(listener_ids, 8)}. Their keys may be the other way round; see --different."
        )
