"""The clean table, with one count per listener, position and observed label, and its description for `check`."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import polars as pl

from cpbatch.experiments.identification.estimation import build_label_counts
from cpbatch.experiments.identification.input.parsing import group_label_columns
from cpbatch.formatting import format_count
from cpbatch.reporting.components import MAX_REPORT_GROUPS
from cpbatch.settings import Settings
from cpbatch.stats.counts import KEY_INDEX, build_count_table, encode_listener_keys
from cpbatch.stats.gap_validation import iter_anchor_warnings
from cpbatch.stats.groups import partition_groups
from cpbatch.stats.scales import get_common_scale

_SERIES, _POSITION = "\0series\0", "\0position\0"  # Two NULs prevent a collision with a label's column.


def build_clean_table(rows: pl.DataFrame, key_columns: list[str]) -> pl.DataFrame:
    """Aggregate `rows` to counts by `key_columns`, the trial columns, position and label.

    The trial columns are all other columns of `rows`. A listener without responses keeps one row, with null position
    and response.
    """
    columns_by_label = group_label_columns(rows.columns)
    listeners, rows = encode_listener_keys(rows, key_columns)
    label_sums = {f"\0{name}": pl.sum_horizontal(columns) for name, columns in columns_by_label.items()}
    trial_columns = [name for name in rows.columns if name != "position" and "\0" not in name]
    rows = rows.select(KEY_INDEX, "position", *trial_columns, **label_sums)
    rows = rows.filter(pl.sum_horizontal(list(label_sums)) > 0)
    pooled_rows = rows.drop(trial_columns).with_columns(distance=pl.lit(None, pl.Float64))
    listeners = listeners.with_columns(pl.col(KEY_INDEX).alias(_SERIES))
    wide_counts = build_count_table(listeners, pooled_rows, list(label_sums))
    if trial_columns:
        wide_counts = _split_counts(wide_counts, rows, key_columns, trial_columns)
    counts = wide_counts.select(list(label_sums)).to_numpy()
    retained_mask = counts > 0
    retained_mask[:, 0] |= ~retained_mask.any(axis=1)
    row_index, label_index = np.nonzero(retained_mask)
    clean_table = wide_counts.select(*key_columns, *trial_columns, "position")[row_index].with_columns(
        response=pl.Series(list(columns_by_label)).gather(label_index), n=counts[row_index, label_index]
    )
    return clean_table.with_columns(response=pl.when(pl.col("n") > 0).then("response"))


def _split_counts(
    wide_counts: pl.DataFrame, rows: pl.DataFrame, key_columns: list[str], trial_columns: list[str]
) -> pl.DataFrame:
    """Return `wide_counts`, which sums `rows`, with a row for each combination of `trial_columns`."""
    label_columns = rows.drop(KEY_INDEX, "position", *trial_columns).columns
    # `wide_counts` represents positions that differ only by floating-point error by the lowest of them.
    positions = wide_counts.select(_SERIES, "position").drop_nulls().sort("position")
    rows = rows.rename({KEY_INDEX: _SERIES, "position": _POSITION}).sort(_POSITION)
    rows = rows.join_asof(positions, left_on=_POSITION, right_on="position", by=_SERIES, check_sortedness=False)
    cell_columns = [_SERIES, *trial_columns, "position"]
    counts = rows.group_by(cell_columns).agg(pl.selectors.by_name(label_columns).sum())
    series = wide_counts.select(*key_columns, _SERIES).unique(_SERIES)
    counts = series.join(counts, on=_SERIES, how="left").sort(cell_columns)
    return counts.with_columns(pl.selectors.by_name(label_columns).fill_null(0))


def describe_clean_table(clean_table: pl.DataFrame, settings: Settings) -> Iterator[str]:
    """Yield the lines that `check` prints about `clean_table`.

    Raise the same `InputError` as a run with `settings`, except for anchor positions (outlying by design), which a run
    accepts if --min-width is set.
    """
    series = build_label_counts(clean_table, replace(settings, min_width=1.0))
    nonempty_indices = np.flatnonzero(np.diff(series.offsets))
    offsets = np.append(series.offsets[nonempty_indices], series.offsets[-1])
    series_names = "Listener " + series.listeners["listener"][nonempty_indices]
    yield from iter_anchor_warnings(offsets, series.position, series.counts.sum(axis=1), series_names)
    unit, orders = f" {scale}" if (scale := get_common_scale(clean_table)) else "", dict(settings.label_orders)
    groups = partition_groups(clean_table.filter(pl.col("n") > 0), settings.by)
    for group in groups[:MAX_REPORT_GROUPS]:
        rows, position = group.members, group.members["position"].to_numpy()
        label_totals = dict(rows.group_by("response").agg(pl.col("n").sum()).iter_rows())
        label_text = ", ".join(f"{name} ({label_totals.get(name, 0):,})" for name in orders[group.title])
        yield (
            f"{group.title}{': ' if group.title else ''}{format_count(sum(label_totals.values()), 'trial')} at "
            f"{format_count(rows['position'].n_unique(), 'position')} from {position.min():g} to "
            f"{position.max():g}{unit}. The labels from low positions to high: {label_text}."
        )
    if len(groups) > MAX_REPORT_GROUPS:
        yield f"There are {format_count(len(groups) - MAX_REPORT_GROUPS, 'more group')}."
