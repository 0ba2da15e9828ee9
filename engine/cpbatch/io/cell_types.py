"""Typing of columns that have no role, with the decimal mark of each source file."""

from collections.abc import Sequence

import polars as pl

from cpbatch.errors import InputError
from cpbatch.io.columns import infer_column_type, parse_number, parse_text
from cpbatch.io.source_table import SourceTable

# Missing-value markers of R, Excel and SPSS. Not applied to listener IDs, which may be the initials NA.
MISSING_VALUES = ["NA", "NaN", "#N/A", "#NULL!"]
# A leading zero, as in 007, marks an identifier.
_NUMBER_PATTERN = r"^[-+−]?(0|[1-9][0-9]*([.,\s'’][0-9]{3})*)?([.,][0-9]+)?([eE][-+]?[0-9]+)?$"

type SourceColumns = Sequence[tuple[SourceTable, str]]  # Each table that has a column, and its name there.


def parse_cell_text(table: SourceTable, column: str) -> pl.Expr:
    """Return `parse_text` of `column`, with `MISSING_VALUES` as null."""
    return parse_text(table, column).replace(MISSING_VALUES, None)


def parse_cell_numbers(cells: pl.Series, source_columns: SourceColumns) -> pl.Series:
    """Return the strings `cells`, which are from `source_columns`, as float64; null where one is no finite number.

    Raise `InputError` if a decimal mark is ambiguous.
    """
    parsed_tables = (
        table.get_distinct_values(column).select(cell=parse_text(table, column), value=parse_number(table, column))
        for table, column in source_columns
    )
    lookup_table = pl.concat(parsed_tables).drop_nulls().sort("value").unique("cell", keep="first")
    numbers = cells.replace_strict(lookup_table["cell"], lookup_table["value"], default=None, return_dtype=pl.Float64)
    numbers = numbers.fill_null(cells.cast(pl.Float64, strict=False))
    return numbers.set(~numbers.is_finite().fill_null(True), None)


def infer_cell_type(cells: pl.Series, source_columns: SourceColumns) -> pl.Series:
    """Return `infer_column_type` of `cells`, which are from `source_columns`, or their values if all are decimals.

    Decimals such as 20,5 and 7.50 stay strings if their mark is ambiguous, or if two would merge, as 1.1 and 1.10.
    """
    typed_cells = infer_column_type(cells)
    if typed_cells.dtype != pl.String or not (
        cells.str.contains(_NUMBER_PATTERN).all() and cells.str.contains("[.,−]").any()
    ):
        return typed_cells
    try:
        numbers = parse_cell_numbers(cells, source_columns)
    except InputError:
        return cells
    spellings = cells.str.replace("[.,]0{1,2}$", "").str.replace_all(",", ".")
    return (
        numbers if numbers.null_count() == cells.null_count() and numbers.n_unique() == spellings.n_unique() else cells
    )
