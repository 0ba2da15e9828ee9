"""Row filters: --where conditions, repeated headers, footers and duplicate files."""

import math
import operator
import unicodedata
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import polars as pl

from cpbatch.errors import InputError, Option
from cpbatch.formatting import format_truncated_list
from cpbatch.io.columns import (
    create_missing_column_error,
    find_column_by_name,
    find_role_column,
    has_thousands_format,
    is_empty,
    map_distinct_values,
    normalise_values,
    parse_label,
    parse_number,
    parse_text,
)
from cpbatch.io.dataset import WHERE_REASON_PREFIX, ColumnMapping
from cpbatch.io.files import InputSources
from cpbatch.io.hints import create_verbatim_option
from cpbatch.io.options import CONDITION_PATTERN
from cpbatch.io.roles import FITTED_POSITION, ROLES, normalise_name
from cpbatch.io.source_table import ORIGIN, RowCheck, SourceTable
from cpbatch.io.transforms.listener_identity import SECTION_COLUMN

_TOTAL_ROW_PATTERN = "^(grand )?(totals?|sum|mean|average):?$"


def exclude_rows(table: SourceTable, row_mask: pl.Expr, reason: str) -> SourceTable:
    """Return `table` without the rows in `row_mask`, recording their count under `reason`."""
    row_mask = row_mask.fill_null(False)
    row_count = table.count_rows(row_mask)
    return table.with_frame(table.frame.filter(~row_mask) if row_count else table.frame, {reason: row_count})


def find_repeated_headers(table: SourceTable) -> pl.Expr | None:
    """Return a mask of the header rows repeated by concatenating files, or None if there are none."""
    if set(table.schema.values()) != {pl.String} or len(table.schema) < 2:
        return None
    # Test the second column first: the comparison is cheap, and the first column may contain a byte-order mark.
    first_column, second_column = list(table.schema)[:2]
    is_repeated = map_distinct_values(table, second_column, parse_text(table, second_column) == second_column)
    return (
        is_repeated & parse_text(table, first_column).str.ends_with(first_column)
        if table.count_rows(is_repeated)
        else None
    )


def drop_footers(table: SourceTable) -> SourceTable:
    """Drop spreadsheet total rows and trailing comments, which would otherwise be read as listeners."""
    first_column, *other_columns = (column for column in table.schema if column != SECTION_COLUMN)
    if not other_columns or any(table.schema[column] != pl.String for column in table.schema):
        return table
    is_total = map_distinct_values(
        table, first_column, normalise_values(table, first_column).str.contains(_TOTAL_ROW_PATTERN)
    )
    is_comment = map_distinct_values(table, first_column, parse_text(table, first_column).str.contains(r"\s.*\s|^\W+$"))
    if not table.count_rows(is_total | is_comment):
        return table
    is_only_cell = pl.all_horizontal(parse_text(table, column).is_null() for column in other_columns)
    # A real listener named Sum has more than one row.
    return exclude_rows(
        table, (is_total | is_comment & is_only_cell) & (pl.len().over(ORIGIN, first_column) == 1), "total or remark"
    )


def drop_duplicate_files(
    tables: Sequence[SourceTable], digests: Mapping[str, str], skipped: dict[str, list[str]]
) -> list[SourceTable]:
    """Drop each file whose digest and listeners equal those of an earlier file, and record it in `skipped`."""
    if len(set(digests.values())) == len(digests):
        return list(tables)
    seen_identities, retained_tables = set(), []
    for table in tables:
        origin_minima = table.collect_query(table.frame.group_by(ORIGIN).agg(pl.col(table.scalar_columns).min())).sort(
            ORIGIN
        )
        duplicate_indices = []
        for origin_index, *values in origin_minima.iter_rows():
            origin = table.origins[origin_index]
            identity = digests[str(origin.path or origin.name)], origin.sheet, repr(values)
            if origin.path and identity in seen_identities:
                duplicate_indices.append(origin_index)
                skipped.setdefault("a copy of another file", []).append(origin.name)
            seen_identities.add(identity)
        if len(duplicate_indices) < len(table.origins):
            retained_tables.append(
                exclude_rows(table, pl.col(ORIGIN).is_in(duplicate_indices), "in a copy of another file")
            )
    retained_digests = {name: digests[name] for name in digests.keys() - set(skipped.get("a copy of another file", ()))}
    for digest, file_count in Counter(retained_digests.values()).most_common(1):
        if file_count > 1:
            duplicate_names = format_truncated_list(
                sorted(name for name in retained_digests if retained_digests[name] == digest), 4
            )
            retained_tables[0] = retained_tables[0].with_frame(
                retained_tables[0].frame, notes=(f"{duplicate_names} have the same contents, and are all used.",)
            )
    return retained_tables


_ORDERING_OPERATORS = {"<": operator.lt, ">": operator.gt, "<=": operator.le, ">=": operator.ge}


def apply_where_conditions(
    sources: InputSources,
    get_exempt_mask: Callable[[SourceTable, str], pl.Expr],
    map_columns: Callable[[SourceTable], ColumnMapping] | None = None,
) -> InputSources:
    """Return `sources` with only the rows that satisfy every --where condition.

    `get_exempt_mask(table, column)` masks the rows that are kept regardless of a condition on `column`. If
    `map_columns` is None, as before the experiment is detected, conditions on the fitted position are skipped.
    """
    tables, position_conditions = sources.tables, []
    for condition in tables[0].reading.where:
        column_name = _parse_condition(condition)[0]
        columns = [
            find_column_by_name(table, column_name)
            or (find_role_column(table, column_name.lower()) if column_name.lower() in ROLES else None)
            for table in tables
        ]
        if not any(columns) and normalise_name(column_name) in ("position", normalise_name(FITTED_POSITION)):
            position_conditions.append(condition)
            continue
        if not any(columns):
            raise create_missing_column_error(tables[0], f"'{column_name}'", t"Give {Option('where')} one of those.")
        tables = _filter_tables(tables, columns, condition, get_exempt_mask)
    if map_columns is None:
        return replace(sources, tables=tables)
    # Positions can be computed only after the non-trial rows are removed.
    for condition in position_conditions:
        tables = [
            _filter_by_position(table, condition, map_columns) if table.count_rows() else table for table in tables
        ]
    return replace(sources, tables=tables)


def _parse_condition(condition: str) -> list[str]:
    """Return the column name, operator and value of `condition`."""
    return [part.strip() for part in CONDITION_PATTERN.split(condition)[1:4]]


def _filter_by_position(
    table: SourceTable, condition: str, map_columns: Callable[[SourceTable], ColumnMapping]
) -> SourceTable:
    position = map_columns(table).values.get("position")
    if position is None:
        raise create_missing_column_error(
            table, f"'{_parse_condition(condition)[0]}'", t"Give {Option('where')} one of those."
        )
    table_with_position = table.with_frame(table.frame.with_columns(position.round_sig_figs(12).alias(FITTED_POSITION)))
    # Rows without a position are kept, to be counted as unanswered or reported by their own row check.
    (filtered_table,) = _filter_tables(
        [table_with_position], [FITTED_POSITION], condition, lambda _, column: pl.col(column).is_null()
    )
    return filtered_table.with_frame(filtered_table.frame.drop(FITTED_POSITION))


def _filter_tables(
    tables: list[SourceTable],
    columns: list[str | None],
    condition: str,
    get_exempt_mask: Callable[[SourceTable, str], pl.Expr],
) -> list[SourceTable]:
    _, operator_symbol, value = _parse_condition(condition)
    try:
        return [
            exclude_rows(
                table,
                ~_build_condition_mask(table, column, operator_symbol, value).fill_null(False)
                & (~get_exempt_mask(table, column) if column else True),
                WHERE_REASON_PREFIX + condition,
            )
            for table, column in zip(tables, columns, strict=True)
        ]
    except InputError:
        raise
    except pl.exceptions.ComputeError, pl.exceptions.InvalidOperationError, ValueError:
        expected = "a number" if operator_symbol in _ORDERING_OPERATORS else "a regular expression without look-around"
        raise InputError(t"{create_verbatim_option('where', condition)}: '{value}' is not {expected}.") from None


def _parse_threshold(value: str) -> float:
    if has_thousands_format(value, ","):
        as_integer, as_decimal = value.replace(",", ""), value.replace(",", ".").rstrip("0").rstrip(".")
        raise InputError(t"{Option('where')}: {value} could be {as_integer} or {as_decimal}. Write it as one of those.")
    threshold = float(value.replace(",", "."))
    if math.isnan(threshold):
        raise ValueError(value)
    return threshold


def _build_condition_mask(table: SourceTable, column: str | None, operator_symbol: str, value: str) -> pl.Expr:
    if operator_symbol.startswith("!"):
        return ~_build_condition_mask(table, column, operator_symbol[1:], value).fill_null(False)
    if column is None:  # A missing column is treated as empty.
        return pl.repeat(operator_symbol.startswith("=") and not value, pl.len())
    if column not in table.scalar_columns:
        raise InputError(
            t"{table.name}, column '{column}' holds {table.schema[column]}, which {Option('where')} can't compare."
        )
    value = unicodedata.normalize("NFC", value)
    if operator_symbol in _ORDERING_OPERATORS:
        threshold, cells = _parse_threshold(value), parse_number(table, column)
        message = t"is not a number, which {Option('where')} {operator_symbol} needs."
        table.validate_rows([RowCheck(cells.is_null() & ~is_empty(table, column), column, message)])
        comparison_mask: pl.Expr = _ORDERING_OPERATORS[operator_symbol](cells, threshold)
        return comparison_mask
    if operator_symbol == "~":
        return map_distinct_values(table, column, parse_label(table, column).str.contains(value))
    if not value:
        return is_empty(table, column)
    if column == find_role_column(table, "listener"):  # Listener IDs are compared as strings: 007 is not 7.
        return map_distinct_values(table, column, parse_label(table, column) == value)
    is_text_match = (parse_label(table, column).str.to_lowercase() == value.lower()) | (
        normalise_values(table, column) == value.lower()
    )
    numeric_operands = [
        cell.str.replace(",", ".").cast(pl.Float64, strict=False) for cell in (parse_text(table, column), pl.lit(value))
    ]
    return map_distinct_values(table, column, is_text_match | (numeric_operands[0] == numeric_operands[1]))
