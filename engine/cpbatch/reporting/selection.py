"""Selection of the listeners and the key columns that the report displays."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import polars as pl

from cpbatch.errors import InputError, Option
from cpbatch.formatting import format_truncated_list, join_with_and
from cpbatch.reporting.components import Row
from cpbatch.stats.curve_index import LISTENER_ROW_INDEX

MAX_DETAILED_LISTENERS, MAX_LISTED_LISTENERS = 120, 1000


class ListenerSelection(NamedTuple):
    """The rows of the `listeners` table that the report displays."""

    listeners: pl.DataFrame  # All rows, with the column `LISTENER_ROW_INDEX`.
    listed_rows: list[int]
    detailed_rows: list[int]
    exported_rows: list[int]  # The rows with a figure file: the requested ones or, by default, the detailed ones.
    description: str = ""  # States which listeners are displayed, if not all.

    def join_rows(self, table: pl.DataFrame | pl.LazyFrame, keys: list[str], row_indices: list[int]) -> pl.DataFrame:
        """Return the rows of `table` whose `keys` match the listeners at `row_indices`, with `LISTENER_ROW_INDEX`."""
        indexed_keys = self.listeners[row_indices].select(LISTENER_ROW_INDEX, *keys)
        rows = table.lazy().filter(pl.col("listener").is_in(indexed_keys["listener"].implode()))
        return rows.collect(engine="streaming").join(indexed_keys, on=keys, nulls_equal=True, maintain_order="left")

    def group_listed_rows(self, table: pl.DataFrame, keys: list[str]) -> Mapping[int, Sequence[Row]]:
        """Map the index of each listed row to its rows of `table`. Other indices map to an empty list."""
        return self.join_rows(table, keys, self.listed_rows).rows_by_key(LISTENER_ROW_INDEX, named=True)


def list_listener_ids(rows: pl.DataFrame) -> list[str]:
    """Return the distinct listener IDs of `rows`, in order of first appearance."""
    return rows["listener"].unique(maintain_order=True).to_list()


def find_varying_keys(table: pl.DataFrame, first_value_column: str) -> list[str]:
    """Return the columns of `table` before `first_value_column` that have more than one value."""
    return [key for key in table.columns[: table.columns.index(first_value_column)] if table[key].n_unique() > 1]


def sample_indices_evenly(count: int, max_count: int) -> list[int]:
    """Return at most `max_count` evenly spaced indices below `count`.

    Each is the midpoint of its interval, since the extremes of a sorted list are outliers.
    """
    sample_size = min(count, max_count)
    return [(2 * step + 1) * count // (2 * sample_size) for step in range(sample_size)]


def find_listener_rows(listeners: pl.DataFrame, listener_ids: Sequence[str]) -> list[int]:
    """Return the row indices of `listener_ids` in `listeners`, or raise `InputError` for an unknown ID."""
    column = listeners["listener"]
    if unknown_ids := [listener_id for listener_id in listener_ids if listener_id not in column]:
        option = Option("listeners", unknown_ids[0], argument=unknown_ids[0], flag="--listener")
        known_ids = format_truncated_list(list_listener_ids(listeners))
        raise InputError(t"{option}: there is no such listener. The results have {known_ids}.")
    return [row for listener_id in dict.fromkeys(listener_ids) for row in (column == listener_id).arg_true()]


def select_listeners(
    listeners: pl.DataFrame, listener_ids: Sequence[str], is_flagged: pl.Expr, max_count: int = MAX_DETAILED_LISTENERS
) -> ListenerSelection:
    """Select the rows of `listener_ids`, a sample of the `is_flagged` rows, and evenly spaced other rows.

    Flagged rows are limited to a sixth of `max_count`, so that atypical listeners do not appear typical.
    """
    listeners = listeners.with_row_index(LISTENER_ROW_INDEX)
    named_rows, all_rows = find_listener_rows(listeners, listener_ids), range(listeners.height)
    ordered_rows = list(dict.fromkeys([*named_rows, *all_rows]))
    if len(all_rows) <= max_count:
        return ListenerSelection(listeners, ordered_rows, ordered_rows, named_rows or ordered_rows)
    flagged_rows = listeners.filter(is_flagged)[LISTENER_ROW_INDEX].to_list()
    flagged_sample = [row for row in flagged_rows if row not in named_rows]
    flagged_sample = [flagged_sample[index] for index in sample_indices_evenly(len(flagged_sample), max_count // 6)]
    remaining_rows = np.setdiff1d(all_rows, [*named_rows, *flagged_sample])
    even_sample = remaining_rows[sample_indices_evenly(len(remaining_rows), max_count - len(flagged_sample))].tolist()
    detailed_rows = [*named_rows, *sorted([*flagged_sample, *even_sample])]
    clauses = []
    if named_rows:
        clauses.append(f"{len(named_rows)} on request")
    if flagged_sample:
        clauses.append(f"{len(flagged_sample)} of the {len(flagged_rows):,} with a note")
    clauses.append(f"{len(even_sample)} at even steps through the list")
    noun = "listeners" if listeners["listener"].n_unique() == len(all_rows) else "analyses of a listener"
    is_fully_listed = len(all_rows) <= MAX_LISTED_LISTENERS
    predicate = "shown in detail" if is_fully_listed else "shown"
    description = (
        f"{len(detailed_rows)} of the {len(all_rows):,} {noun} are {predicate}: {join_with_and(clauses)}. "
        "For any other, run: cpbatch report DIR --listener NAME"
    )
    listed_rows = ordered_rows if is_fully_listed else detailed_rows
    return ListenerSelection(listeners, listed_rows, detailed_rows, named_rows or detailed_rows, description)
