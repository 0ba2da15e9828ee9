"""Aggregation of trials into response counts by listener, distance and position."""

import numpy as np
import polars as pl

from cpbatch.errors import InputError, Option
from cpbatch.io.run_length import RUN_LENGTH, encode_key_runs, find_first_row
from cpbatch.settings import MAX_POSITIONS, MAX_TRIALS

KEY_INDEX = "\0key index"
POSITION_TOLERANCE = 1e-12


def encode_listener_keys(rows: pl.DataFrame, keys: list[str]) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Return the distinct `keys`, and `rows` with an integer `KEY_INDEX` instead of them.

    Sorting string keys would dominate the run time.
    """
    runs = encode_key_runs(rows, keys)
    distinct_keys = runs.select(keys).unique(maintain_order=True).with_row_index(KEY_INDEX)
    key_indices = runs.join(distinct_keys, on=keys, nulls_equal=True, maintain_order="left")[KEY_INDEX].to_numpy()
    return distinct_keys, rows.drop(keys).with_columns(
        pl.Series(KEY_INDEX, np.repeat(key_indices, runs[RUN_LENGTH].to_numpy()))
    )


def build_count_table(distinct_keys: pl.DataFrame, rows: pl.DataFrame, response_columns: list[str]) -> pl.DataFrame:
    """Aggregate `rows` into counts and restore their keys from `distinct_keys`.

    `response_columns` (at least one) sum to a row's trial count. `distance` is null for single-stimulus trials. A
    listener without responses keeps one row, with a null position.
    """
    keys, trial_count = distinct_keys.drop(KEY_INDEX).columns, pl.sum_horizontal(response_columns)
    counts = aggregate_counts(rows, trial_count)
    _validate_size_limits(counts, distinct_keys["listener"], trial_count)
    # A key with a null --by value and no responses forms a group only if the listener has no complete key.
    has_all_keys = pl.all_horizontal(pl.col(keys).is_not_null())
    has_no_responses = pl.Series(np.bincount(counts[KEY_INDEX].to_numpy(), minlength=distinct_keys.height) == 0)
    if has_no_responses.any():
        empty_series = distinct_keys.filter(has_all_keys | ~has_all_keys.any().over("listener"), has_no_responses)
        zero_columns = (pl.lit(0, pl.Int64).alias(name) for name in response_columns)
        counts = pl.concat([counts, empty_series.select(KEY_INDEX, *zero_columns)], how="diagonal")
    return distinct_keys.select(keys)[counts[KEY_INDEX]].hstack(
        counts.select("distance", "position", pl.exclude(KEY_INDEX, "distance", "position"))
    )


def aggregate_counts(rows: pl.DataFrame, trial_count: pl.Expr) -> pl.DataFrame:
    """Sum the count columns into one row per key index, distance and position, sorted in that order."""
    distance, position = rows["distance"].fill_null(-1), rows["position"]
    distances = distance.unique().sort()
    positions = pl.Series("position", position.unique().sort().to_numpy() + 0.0)  # In NumPy, + 0.0 normalises -0.0.
    # Encode the three columns as one integer with the same sort order.
    cell_indices = rows[KEY_INDEX].to_numpy().astype(np.int64)
    for values, distinct_values in ((distance, distances), (position, positions)):
        if len(distinct_values) > 1:
            cell_indices *= len(distinct_values)
            cell_indices += values.replace_strict(distinct_values, np.arange(len(distinct_values))).to_numpy()
    # When listeners share their positions the indices are dense, so counting needs no sort.
    if cell_indices.max(initial=0) < 4 * len(cell_indices):
        distinct_cells = np.arange(cell_indices.max() + 1)
    else:
        distinct_cells, cell_indices = np.unique(cell_indices, return_inverse=True)
    # A null count in any row makes its cell's sum null.
    count_columns = rows.drop(KEY_INDEX, "distance", "position")
    sums = {
        column.name: pl.Series(np.bincount(cell_indices, column.to_numpy())).cast(pl.Int64, strict=False)
        for column in count_columns
    }
    series_index, position_index = (pl.col(KEY_INDEX) // len(positions)), pl.col(KEY_INDEX) % len(positions)
    counts = (
        pl.DataFrame({KEY_INDEX: distinct_cells, **sums})
        .filter(trial_count > 0)
        .with_columns(
            (series_index // len(distances)).cast(pl.UInt32),
            distance=pl.lit(distances.replace(-1, None)).gather(series_index % len(distances)),
            position=pl.lit(positions).gather(position_index),
        )
    )
    # Merge positions that differ only by floating-point error, such as 0.1 + 0.2 and 0.3.
    is_distinct = pl.col("position").diff() > POSITION_TOLERANCE * pl.col("position").abs()
    if positions.to_frame().select(is_distinct.all()).item():
        return counts
    canonical_position = (
        pl.when(is_distinct.over(KEY_INDEX, "distance").fill_null(True)).then("position").forward_fill()
    )
    return counts.group_by(KEY_INDEX, "distance", canonical_position, maintain_order=True).agg(
        pl.when(pl.col(name).is_not_null().all()).then(pl.col(name).sum()) for name in sums
    )


def _validate_size_limits(counts: pl.DataFrame, listener_ids: pl.Series, trial_count: pl.Expr) -> None:
    """Raise `InputError` if a series exceeds `MAX_POSITIONS` or `MAX_TRIALS`."""
    key_indices, row_trial_counts = counts[KEY_INDEX].to_numpy(), counts.select(trial_count).to_series().to_numpy()
    if (
        np.bincount(key_indices).max(initial=0) <= MAX_POSITIONS
        and np.bincount(key_indices, row_trial_counts).max(initial=0) <= MAX_TRIALS
    ):
        return
    sizes = counts.group_by(KEY_INDEX, "distance").agg(positions=pl.len(), trials=trial_count.sum()).sort(KEY_INDEX)
    for quantity, limit in (("positions", MAX_POSITIONS), ("trials", MAX_TRIALS)):
        if row := find_first_row(sizes, pl.col(quantity) > limit):
            raise InputError(
                t"Listener {listener_ids[row[KEY_INDEX]]} has {row[quantity]:,} {quantity}, past the limit of "
                t"{limit:,}. Check the listener and position columns, or divide the data with {Option('by')}."
            )
