"""Column lookup by role, and cell parsing that is independent of the stored dtype."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence

import polars as pl

from cpbatch.errors import InputError, Message, Option
from cpbatch.formatting import format_truncated_list
from cpbatch.io.hints import create_column_option
from cpbatch.io.roles import ROLES, infer_role, normalise_name
from cpbatch.io.source_table import COUNT, RowCheck, SourceTable

NULL_STRINGS = ("", "na", "n/a", "#n/a", "#null!", "nan", "none", "null", "undefined", "--undefined--", "[]")
_THOUSANDS_PATTERNS = {mark: rf"^[-+]?[1-9][0-9]{{0,2}}(\{mark}[0-9]{{3}})+$" for mark in ".,"}
_NORMALISED = "\0normalised"


def find_role_column(table: SourceTable, role: str) -> str | None:
    """Return the column for `role`, or None.

    The precedence is: the column given by --column, the column named `role`, the only column with an alias of `role`.
    Raise InputError if the choice is ambiguous or the column is not scalar.
    """
    if role not in table.roles:
        candidates = find_role_candidates(table, role)
        if len(candidates) > 1:
            # Practice and instruction columns come first but are sparse, so suggest the column with the fewest empty
            # cells.
            least_sparse_column = min(
                candidates,
                key=lambda name: name in table.scalar_columns and table.count_rows(is_empty(table, name)),
            )
            hint = t"Add {create_column_option(role, least_sparse_column)}, or another of them."
            raise InputError(
                t"{table.name} has {len(candidates)} columns that could be the {role}: "
                t"{format_truncated_list(candidates)}. {hint if role in ROLES else 'Rename or remove one.'}"
            )
        column = candidates[0] if candidates else None
        if column and column not in table.scalar_columns:
            raise InputError(
                f"{table.name}, column '{column}' holds {table.schema[column]}. Give one number or text a row."
            )
        table.roles[role] = column
    return table.roles[role]


def find_role_candidates(table: SourceTable, role: str) -> list[str]:
    """Return the candidate columns for `role`. An all-empty column is dropped if a non-empty one exists."""
    user_columns = table.reading.columns
    if role in user_columns:
        if not user_columns[role]:
            return []
        column = find_column_by_name(table, user_columns[role])
        if column is None:
            raise create_missing_column_error(
                table, f"'{user_columns[role]}'", t"Name one of those, as in {create_column_option(role, 'NAME')}."
            )
        return [column]
    assigned_columns = {find_column_by_name(table, name) for name in user_columns.values() if name}
    matches = [
        name
        for name in table.schema
        if name not in assigned_columns and (infer_role(name) == role or normalise_name(name) == normalise_name(role))
    ]
    if len(matches) > 1:
        matches = [name for name in matches if name not in table.scalar_columns or has_values(table, name)] or matches
    return [name for name in matches if normalise_name(name) == normalise_name(role)] or matches


def find_column_by_name(table: SourceTable, name: str) -> str | None:
    """Return the column called `name`, falling back to a match that ignores case, spacing and punctuation."""
    if name in table.schema:
        return name
    matches = [column for column in table.schema if normalise_name(column) == normalise_name(name)]
    if len(matches) > 1:
        raise InputError(
            f"{table.name}: '{name}' could be any of the columns {format_truncated_list(matches)}. Write it exactly."
        )
    return matches[0] if matches else None


def create_missing_column_error(table: SourceTable, column_description: str, hint: Message) -> InputError:
    """Return an InputError for a missing column that lists the columns of `table` and ends with `hint`."""
    return InputError(
        t"{table.name} has no column {column_description}; its columns are "
        t"{format_truncated_list(list(table.schema), 60)}. {hint}"
    )


def parse_text(table: SourceTable, column: str) -> pl.Expr:
    """Return `column` as stripped strings, null where empty. Integer-valued floats have no '.0' suffix."""
    cells = pl.col(column)
    if table.schema[column].is_float():
        return cells.fill_nan(None).cast(pl.String).str.strip_suffix(".0")
    return cells.cast(pl.String).str.strip_chars().replace("", None)


def parse_label(table: SourceTable, column: str) -> pl.Expr:
    """Return `parse_text` of `column` in Unicode NFC form, because macOS decomposes accents in file names."""
    return parse_text(table, column).str.normalize("NFC")


def normalise_values(table: SourceTable, column: str) -> pl.Expr:
    """Return `column` as lower-case strings with canonical key names and numbers, and `NULL_STRINGS` as null."""
    lowercase = parse_label(table, column).str.to_lowercase().str.replace("^−([0-9])", "-$1")
    # PsychoPy writes a key as ['k'], and programs that store responses as floats write 1.0.
    lowercase = lowercase.str.replace(r"""^\[u?['"]([^'"]*)['"]\]$""", "$1").str.replace(r"^(-?[0-9]+)[.,]0+$", "$1")
    # NumPy and MATLAB write 1.0000000e+00.
    decimal_text = lowercase.cast(pl.Float64, strict=False).cast(pl.String).str.strip_suffix(".0")
    lowercase = pl.when(lowercase.str.contains(r"^-?[0-9]\.[0-9]+e[-+][0-9]+$")).then(decimal_text).otherwise(lowercase)
    return pl.when(~lowercase.is_in(NULL_STRINGS)).then(lowercase)


def map_distinct_values(table: SourceTable, column: str, expression: pl.Expr) -> pl.Expr:
    """Return an equivalent of `expression` that is evaluated once per distinct value of `column`.

    A column's distinct value count can be much smaller than its row count.
    """
    distinct_values = table.get_distinct_values(column).drop_nulls()
    mapped_values = distinct_values.select(expression).to_series()
    if mapped_values.equals(distinct_values[column], check_dtypes=True):
        return pl.col(column)
    if mapped_values.dtype == pl.Boolean:
        true_values = distinct_values[column].filter(mapped_values)
        if len(true_values) > 4:
            return pl.col(column).is_in(true_values.implode()).fill_null(False)
        return pl.any_horizontal(
            False, *(pl.col(column).eq_missing(pl.lit(cell, true_values.dtype)) for cell in true_values)
        )
    return pl.col(column).replace_strict(
        distinct_values[column], mapped_values, default=None, return_dtype=mapped_values.dtype
    )


def map_labels(table: SourceTable, column: str, mapping: Mapping[str, object], dtype: type[pl.DataType]) -> pl.Expr:
    """Return the `dtype` value in `mapping` for each label in `column`, or null for a label that is not a key."""
    mapped_value = parse_label(table, column).replace_strict(mapping, default=None, return_dtype=dtype)
    return map_distinct_values(table, column, mapped_value)


def parse_number(table: SourceTable, column: str) -> pl.Expr:
    """Return `column` as float64, null where a cell is not a finite number."""
    dtype, cells = table.schema[column], pl.col(column)
    if not (dtype.is_integer() or dtype == pl.Float64):
        # Casting through a string converts the float32 0.1 to the float64 0.1.
        cells = parse_text(table, column).str.replace("−", "-", literal=True)
        if not dtype.is_numeric():
            decimal_mark = _get_decimal_mark(table, column)
            # The thousands separator may be the other mark, an apostrophe or a space.
            thousands_pattern = rf"^[-+]?[1-9][0-9]{{0,2}}([^0-9{decimal_mark}][0-9]{{3}})+([{decimal_mark}][0-9]*)?$"
            without_separators = cells.str.replace_all(r"[\s'’" + ("," if decimal_mark == "." else ".") + "]", "")
            cells = (
                pl.when(cells.str.contains(thousands_pattern))
                .then(without_separators)
                .otherwise(cells)
                .str.replace(decimal_mark, ".", literal=True)
            )
    value = cells.cast(pl.Float64, strict=False)
    finite_value = pl.when(value.is_finite()).then(value)
    return finite_value if dtype.is_numeric() else map_distinct_values(table, column, finite_value)


def has_thousands_format(cell: str, separator: str) -> bool:
    """Return whether `separator` could be a thousands separator in `cell`, as in 1,250."""
    return bool(re.match(_THOUSANDS_PATTERNS[separator], cell))


def _get_decimal_mark(table: SourceTable, column: str) -> str:
    if column not in table.decimal_marks:
        table.decimal_marks[column] = _detect_decimal_mark(table, column)
    return table.decimal_marks[column]


def _detect_decimal_mark(table: SourceTable, column: str) -> str:
    """Return the decimal mark of the string `column`. Raise InputError if it is ambiguous, as with only 1,250."""
    cells = table.get_distinct_values(column).select(parse_text(table, column)).to_series()
    cells = cells.filter(cells.str.contains(r"^[-+−]?[0-9.,\s'’]*[0-9]$"))
    last_separators = cells.str.extract(r"([.,])[0-9]*$")
    is_ambiguous = cells.str.contains(_THOUSANDS_PATTERNS["."]) | cells.str.contains(_THOUSANDS_PATTERNS[","])
    confirmed_marks = set(last_separators.filter(~is_ambiguous).drop_nulls())
    ambiguous_marks = set(last_separators.filter(is_ambiguous))
    if table.reading.decimal:
        requested_mark, other_mark = (",", ".") if table.reading.decimal == "comma" else (".", ",")
        # --decimal applies to all inputs and may target another one: in a column with 7.38, 7.419 is not 7419.
        return (
            other_mark if confirmed_marks == {other_mark} and requested_mark not in ambiguous_marks else requested_mark
        )
    default_mark = "," if table.has_semicolon_separator else "."
    if confirmed_marks:
        decimal_mark = "," if "," in confirmed_marks else "."
        unresolved_marks = ambiguous_marks - {decimal_mark} if len(confirmed_marks) == 1 else ambiguous_marks
    else:
        # If the column also contains a value such as 950, even `default_mark` may be a thousands separator.
        has_hundreds = cells.str.contains("^[-+]?[1-9][0-9]{2}$").any() and table.has_semicolon_separator
        decimal_mark = default_mark
        unresolved_marks = ambiguous_marks if has_hundreds else ambiguous_marks - {default_mark}
    message = (
        t"could be a decimal or a number in the thousands. Add {Option('decimal', 'comma')} or "
        t"{Option('decimal', 'point')}."
    )
    text = parse_text(table, column)
    table.validate_rows(
        [RowCheck(text.str.contains(_THOUSANDS_PATTERNS[mark]), column, message) for mark in sorted(unresolved_marks)]
    )
    return decimal_mark


def get_normalised_values(table: SourceTable, column: str) -> pl.DataFrame:
    """Return the distinct values of `column` and, in `_NORMALISED`, their normalised forms.

    The result is cached, because the regular expressions of `normalise_values` take a millisecond to compile.
    """
    if column not in table.normalised_values:
        table.normalised_values[column] = (
            table.get_distinct_values(column)
            .drop_nulls()
            .select(column, normalise_values(table, column).alias(_NORMALISED))
        )
    return table.normalised_values[column]


def lookup_normalised_values(table: SourceTable, column: str) -> pl.Expr:
    """Return the equivalent of `normalise_values`, using a cached lookup table of distinct values."""
    lookup_table = get_normalised_values(table, column)
    return pl.col(column).replace_strict(
        lookup_table[column], lookup_table[_NORMALISED], default=None, return_dtype=pl.String
    )


def is_empty(table: SourceTable, column: str) -> pl.Expr:
    cells = pl.col(column)
    if table.schema[column].is_numeric():
        return cells.cast(pl.Float64).fill_nan(None).is_null()
    return cells.is_null() | map_distinct_values(table, column, lookup_normalised_values(table, column).is_null())


def has_values(table: SourceTable, column: str, row_mask: pl.Expr | None = None) -> bool:
    """Return whether `column` has a non-empty cell, optionally within `row_mask`."""
    has_value = ~is_empty(table, column)
    first_match = (
        table.frame.filter(has_value if row_mask is None else has_value & row_mask).select(pl.col(column)).head(1)
    )
    return not table.collect_query(first_match).is_empty()


def count_distinct_values(table: SourceTable, column: str, row_mask: pl.Expr | None) -> pl.DataFrame:
    """Return `SourceTable.get_distinct_values` for `column`, restricted to `row_mask`."""
    if row_mask is None:
        return table.get_distinct_values(column)
    if set(row_mask.meta.root_names()) == {column}:
        return table.get_distinct_values(column).filter(row_mask)
    return table.collect_query(table.frame.filter(row_mask).group_by(column).len(name=COUNT))


def count_values(table: SourceTable, column: str, row_mask: pl.Expr | None = None) -> dict[str, int]:
    """Return the count of each normalised value of `column`, optionally within `row_mask`, most frequent first."""
    distinct_values = count_distinct_values(table, column, row_mask).drop_nulls()
    counts = Counter[str]()
    for value, count in distinct_values.select(lookup_normalised_values(table, column), COUNT).drop_nulls().iter_rows():
        counts[value] += count
    return dict(sorted(counts.items(), key=lambda item: (-item[1], item[0])))


def is_in(table: SourceTable, column: str, values: Sequence[str]) -> pl.Expr:
    """Return a mask of the rows where the normalised value of `column` is in `values`."""
    return map_distinct_values(
        table, column, lookup_normalised_values(table, column).is_in(pl.Series(values, dtype=pl.String).implode())
    )


def infer_column_type(cells: pl.Series) -> pl.Series:
    """Cast the strings in `cells` to booleans or numbers if that is lossless: 23 is cast, 007 is not."""
    if cells.null_count() == len(cells):
        return cells
    if cells.str.to_lowercase().is_in(["true", "false"]).all():
        booleans = cells.str.to_lowercase() == "true"
        if booleans.n_unique() == cells.n_unique():
            return booleans
    for dtype in (pl.Int64, pl.Float64):
        numbers = cells.cast(dtype, strict=False)
        if numbers.cast(pl.String).str.strip_suffix(".0").equals(cells):
            return numbers
    return cells
