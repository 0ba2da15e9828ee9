"""Detection and parsing of aggregated rows: a response with its count, or k of n."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import polars as pl

from cpbatch.errors import InputError
from cpbatch.io.columns import (
    find_role_candidates,
    find_role_column,
    has_values,
    is_empty,
    parse_number,
)
from cpbatch.io.dataset import ColumnMapping
from cpbatch.io.hints import create_column_option
from cpbatch.io.roles import infer_role, normalise_name
from cpbatch.io.source_table import ORIGIN, RowCheck, SourceTable
from cpbatch.io.validation.missing_responses import is_time_name
from cpbatch.settings import MAX_TRIALS

# A frequency may be lexical or acoustic, so these columns are counts only if the data confirm it.
_AMBIGUOUS_COUNT_NAMES = ("freq", "frequency", "size")
_SMALL_TABLE_ROWS = 30
_ERROR_COUNT_PATTERN = re.compile("(n|num)?(incorr(ect)?|wrong|errors?)")
_STATISTIC_NAME_PATTERN = re.compile(r"prop.*|perc.*|pct|p|rate|mean.*|sd|se")


class CountColumn(NamedTuple):
    column: str
    trial_count: pl.Expr  # An integer, 0 where the cell is empty.
    row_checks: list[RowCheck]


def parse_count_column(table: SourceTable, column: str, is_required: pl.Expr) -> CountColumn:
    """Return `column` as trial counts with their row checks. `is_required` masks the rows that must have a count."""
    count = pl.col(column).cast(pl.Float64) if table.schema[column] == pl.Boolean else parse_number(table, column)
    is_valid_count = ((count >= 0) & (count == count.floor())).fill_null(False)
    row_checks = [
        RowCheck(count < 0, column, "is negative. A count is a whole number of 0 or more."),
        RowCheck(is_required & ~is_valid_count, column, "is not a count. Give a whole number of 0 or more."),
        RowCheck(count > MAX_TRIALS, column, f"is past the limit of {MAX_TRIALS:,} trials a listener."),
    ]
    return CountColumn(column, count.cast(pl.Int64, strict=False).fill_null(0), row_checks)


def create_count_mapping(counts: Mapping[str, CountColumn], *interpretations: str) -> ColumnMapping:
    """Return a mapping with one value for each of `counts`. A row is answered if any of them is positive."""
    return ColumnMapping(
        [count.column for count in counts.values()],
        {name: count.trial_count for name, count in counts.items()},
        pl.any_horizontal(count.trial_count > 0 for count in counts.values()),
        [row_check for count in counts.values() for row_check in count.row_checks],
        interpretations=interpretations,
        row_weight=None,
    )


def find_total_candidates(table: SourceTable) -> list[str]:
    """Return the columns that may hold the trial total n in k-of-n data."""
    return find_role_candidates(table, "total") or find_role_candidates(table, "n")


def parse_k_of_n(table: SourceTable, column: str) -> tuple[CountColumn, CountColumn] | None:
    """Return the counts k and n - k if `column` is a count or proportion of a total column, otherwise None."""
    if not (total_columns := find_total_candidates(table)):
        return None
    has_value, k = ~is_empty(table, column), parse_number(table, column)
    if table.count_rows(has_value & k.is_null()) >= table.count_rows(has_value):
        return None
    # A 0/1 column holds single trials or a response with its count, unless --column names a total.
    if not (table.count_rows(~k.is_in([0.0, 1.0])) or table.reading.columns.get("total")):
        return None
    total = parse_count_column(
        table, find_role_column(table, "total") or find_role_column(table, "n") or total_columns[0], has_value
    )
    if table.count_rows(k != k.floor()) and not table.count_rows(k > 1):
        # A proportion rounded to two decimals still determines the count for up to 100 trials.
        estimated_count = k * total.trial_count
        is_inconsistent = (estimated_count - estimated_count.round()).abs() > 0.0051 * total.trial_count
        proportion_check = RowCheck(
            has_value & (is_inconsistent | (k < 0)).fill_null(True),
            column,
            f"is no share of the trials in '{total.column}'.",
        )
        successes = CountColumn(
            column, estimated_count.round().cast(pl.Int64, strict=False).fill_null(0), [proportion_check]
        )
    else:
        successes = parse_count_column(table, column, has_value)
    excess_check = RowCheck(
        successes.trial_count > total.trial_count, column, f"is more than the trials in '{total.column}'. Give a count."
    )
    remaining_count = pl.when(has_value).then(total.trial_count - successes.trial_count).otherwise(0)
    return successes, CountColumn(total.column, remaining_count, [*total.row_checks, excess_check])


def parse_score_counts(table: SourceTable, correct_column: str) -> tuple[CountColumn, CountColumn] | None:
    """Return the correct and incorrect counts if another column counts the errors, otherwise None."""
    error_columns = [
        name
        for name in table.scalar_columns
        if _ERROR_COUNT_PATTERN.fullmatch(normalise_name(name)) and has_values(table, name)
    ]
    # If the score is 0 or 1, the error column is its complement or a cumulative count.
    if len(error_columns) != 1 or not table.count_rows(parse_number(table, correct_column) > 1):
        return None
    # Both columns are cumulative scores.
    if _is_running_index(table, parse_number(table, correct_column) + parse_number(table, error_columns[0])):
        return None
    has_value = ~(is_empty(table, correct_column) & is_empty(table, error_columns[0]))
    return parse_count_column(table, correct_column, has_value), parse_count_column(table, error_columns[0], has_value)


def find_row_weights(
    table: SourceTable, response_column: str, is_answered: pl.Expr, stimulus_columns: list[str]
) -> CountColumn | None:
    """Return the column that holds each row's trial count, or None. Raise InputError if the column is ambiguous."""
    if "n" in table.reading.columns:
        weight_column = find_role_column(table, "n")
        return parse_count_column(table, weight_column, is_answered) if weight_column else None
    listener_columns = [name for name in [find_role_column(table, "listener")] if name]
    for column in find_role_candidates(table, "n") or find_role_candidates(table, "total"):
        count = parse_number(table, column)
        if not table.count_rows(is_answered & (count != 1)) or _is_row_index(
            table, column, listener_columns, stimulus_columns
        ):
            continue
        is_constant_per_stimulus = _summarise_groups(table, column, is_answered, stimulus_columns)["values"].max() == 1
        group_stats = _summarise_groups(table, column, is_answered, [*listener_columns, *stimulus_columns])
        # Response counts would not be constant across three rows of one listener and pair.
        if (group_stats["values"] == 1).all() and (group_stats["rows"] > 2).any():
            continue
        if normalise_name(column) in _AMBIGUOUS_COUNT_NAMES or infer_role(column) == "total":
            is_setting = (
                is_constant_per_stimulus
                or _summarise_groups(table, column, is_answered, listener_columns)["values"].max() == 1
            )
            # In a small table with one row per pair, k of n may never exceed 1 by chance.
            is_small_table = group_stats["rows"].max() == 1 and group_stats.height < _SMALL_TABLE_ROWS
            may_be_total = (
                is_small_table and infer_role(column) == "total" and infer_role(response_column) != "response"
            )
            if (is_setting and not may_be_total) or table.count_rows(is_answered & (count != count.floor())):
                continue
        is_aggregated, is_trial_log = has_distinct_rows(table, [column], stimulus_columns), _is_trial_log(table)
        # An aggregated table has one row per stimulus and response, so some stimuli have two rows.
        if (
            is_aggregated
            and not is_trial_log
            and not has_distinct_rows(table, [column, response_column], stimulus_columns)
        ):
            return parse_count_column(table, column, is_answered)
        if (is_aggregated and not is_trial_log) or (
            not is_constant_per_stimulus and (is_aggregated or not is_trial_log)
        ):
            total_hint = (
                ""
                if infer_role(response_column) == "response"
                else t"if '{response_column}' counts out of it, add {create_column_option('total', column)}; "
            )
            raise InputError(
                t"{table.name}: the column '{column}' may say how many trials each row stands for. If it does, add "
                t"{create_column_option('n', column)}; {total_hint}if each row is one trial, add "
                t"{create_column_option('n')}."
            )
    return None


def apply_row_weights(column_mapping: ColumnMapping, weights: CountColumn) -> ColumnMapping:
    """Return `column_mapping` with each row's values multiplied by `weights`."""
    return replace(
        column_mapping,
        columns=[*column_mapping.columns, weights.column],
        values={name: value * weights.trial_count for name, value in column_mapping.values.items()},
        is_answered=column_mapping.is_answered & (weights.trial_count > 0),
        row_checks=column_mapping.row_checks + weights.row_checks,
        row_weight=weights.trial_count,
        interpretations=(
            *column_mapping.interpretations,
            f"trials: each row stands for as many as the column '{weights.column}' says",
        ),
    )


def _is_trial_log(table: SourceTable) -> bool:
    """Return whether `table` has a trial number or response time column, as single-trial data do."""
    return any(infer_role(name) == "trial" or is_time_name(name) for name in table.schema)


def _summarise_groups(table: SourceTable, column: str, row_mask: pl.Expr, keys: list[str]) -> pl.DataFrame:
    """Return `rows`, `values` (the distinct count), `minimum` and `maximum` of `column` per origin and `keys`."""
    count = parse_number(table, column)
    groups = table.frame.filter(row_mask).group_by(pl.struct(ORIGIN, *keys).alias("\0keys"))
    return table.collect_query(
        groups.agg(rows=pl.len(), values=count.n_unique(), minimum=count.min(), maximum=count.max())
    )


def _is_running_index(table: SourceTable, numbers: pl.Expr) -> bool:
    """Return whether `numbers` increases by 1 on at least 70% of the rows."""
    increment_count, row_count = table.collect_query(
        table.frame.select((numbers.diff() == 1).sum(), pl.len().alias("\0rows"))
    ).row(0)
    return bool(row_count > 3 and increment_count >= 0.7 * row_count)


def _is_row_index(table: SourceTable, column: str, listener_columns: list[str], stimulus_columns: list[str]) -> bool:
    """Return whether `column` increments by row, or numbers each listener's trials or repetitions in any order."""
    if _is_running_index(table, parse_number(table, column)):
        return True
    group_size, minimum = pl.col("rows"), pl.col("minimum")
    is_numbered = (pl.col("values") == group_size) & (minimum <= 1) & (pl.col("maximum") - minimum == group_size - 1)
    for keys, min_size in ((listener_columns, 5), ([*listener_columns, *stimulus_columns], 3)):
        groups = _summarise_groups(table, column, ~is_empty(table, column), keys)
        if groups.select(is_numbered.all() & (group_size >= min_size).any()).item():
            return True
    return False


def has_distinct_rows(table: SourceTable, ignored_columns: list[str], stimulus_columns: list[str]) -> bool:
    """Return whether all rows are distinct, disregarding `ignored_columns`, measurements and row indices."""
    rows = table.frame.filter(~is_empty(table, ignored_columns[0]))
    keys = [name for name in (find_role_column(table, "listener"), *stimulus_columns) if name]
    other_columns = [
        name
        for name in table.scalar_columns
        if name not in (*ignored_columns, *keys)
        and not (_STATISTIC_NAME_PATTERN.fullmatch(normalise_name(name)) or is_time_name(name))
    ]
    distinct_counts = table.collect_query(
        rows.select(pl.selectors.by_name(other_columns).n_unique(), pl.len().alias("\0rows"))
    )
    factor_columns = [
        name
        for name in other_columns
        if distinct_counts[name][0] <= max(2, distinct_counts["\0rows"][0] / 2) and infer_role(name) != "trial"
    ]
    group_sizes = rows.group_by(ORIGIN, *keys, *factor_columns).len(name="\0rows")
    return bool(table.collect_query(group_sizes.select(pl.col("\0rows").max())).item() == 1)
