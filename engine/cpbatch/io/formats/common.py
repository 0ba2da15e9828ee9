"""Header detection and the result type shared by the format parsers."""

import functools
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import polars as pl

from cpbatch.errors import InputError
from cpbatch.io.roles import infer_role, normalise_name
from cpbatch.io.source_table import Origin

HEADER_SEARCH_ROWS = 100
MIN_HEADER_ROLES = 2  # A row that names this many roles is accepted as the header.
_NUMBER_PATTERN = re.compile(r"\s*[-+]?[0-9]+([.,][0-9]*)?\s*")


@functools.lru_cache(1024)
def score_header(cells: tuple[str, ...], user_columns: frozenset[str]) -> tuple[int, int]:
    """Return the number of known columns in `cells`, and the number of cells that contain a letter.

    A column is known if it has a role or its normalised name is in `user_columns`.
    """
    known_columns = {
        infer_role(cell) or normalise_name(cell)
        for cell in cells
        if infer_role(cell) or normalise_name(cell) in user_columns
    }
    # Rows of responses or of survey questions also contain 'same' and 'different', but alone or repeatedly.
    response_roles = [role for cell in cells if (role := infer_role(cell)) in ("same", "different")]
    if known_columns == set(response_roles) or len(response_roles) > len(set(response_roles)):
        known_columns -= {"same", "different"}
    return len(known_columns), sum(any(map(str.isalpha, cell)) for cell in cells)


def validate_header(
    header: Sequence[str], sample_rows: Sequence[Sequence[str]], user_columns: frozenset[str], file_name: str
) -> None:
    """Raise `InputError` if `header` is a data row: it names no known column and matches one of `sample_rows`.

    A row matches if it has an equal non-blank cell, or if both have numeric cells, in the same columns.
    """
    # 'same' and 'different' are both column names and response values.
    if any(
        infer_role(cell) not in (None, "same", "different") or normalise_name(cell) in user_columns for cell in header
    ):
        return
    # Qualtrics repeats some column names in a second header row.
    if "responseid" in map(normalise_name, header):
        return
    rows = [row for row in sample_rows if len(row) == len(header) and tuple(row) != tuple(header)]
    is_numeric = [bool(_NUMBER_PATTERN.fullmatch(cell)) for cell in header]
    has_matching_types = any(is_numeric) and any(
        is_numeric == [bool(_NUMBER_PATTERN.fullmatch(cell)) for cell in row] for row in rows
    )
    has_repeated_cell = any(
        cell.strip() and cell == heading for row in rows for cell, heading in zip(row, header, strict=True)
    )
    if has_matching_types or has_repeated_cell:
        raise InputError(
            f"{file_name} has no header: '{' '.join(header)[:80]}' is already data. Add a first line that names the "
            "columns, such as listener, stimulus1, stimulus2 and response, separated as the cells are."
        )


def make_unique_names(cells: Sequence[str], file_name: str) -> tuple[str, ...]:
    """Return `cells` as unique column names, numbering blank and duplicate ones.

    Raises `InputError` if a duplicate name has a role.
    """
    names: dict[str, None] = {}
    for column_number, cell in enumerate(cells, 1):
        name = cell.strip() or f"column {column_number}"
        if name in names:
            if infer_role(name):
                raise InputError(f"{file_name} has two columns named '{name}'. Rename or remove one.")
            name = f"{name} (column {column_number})"
        names[name] = None
    return tuple(names)


MAX_CELLS = 30_000_000  # A few outlying cells can widen every row.
RESULT_ID_COLUMN = "result id"  # Identifies the session in a file that contains several.


class ParsedFile(NamedTuple):
    """The rows that a format parser extracted from one file or sheet."""

    origin: Origin
    frame: pl.DataFrame
    line_numbers: Sequence[int] | None = None  # Source line or row of each row; None means 1, 2, 3 and so on.
    excluded_counts: Mapping[str, int] = {}
    notes: tuple[str, ...] = ()  # Each is displayed once, after the names of the affected files.


def build_string_frame(records: Sequence[Mapping[str, str | None]], file_name: str) -> pl.DataFrame:
    """Return a frame with one string column for each key that occurs in `records`.

    Raises `InputError` if sparse `records` would expand to more than `MAX_CELLS` cells.
    """
    keys = dict.fromkeys(key for record in records for key in record)
    if len(keys) * len(records) > max(MAX_CELLS, 4 * sum(map(len, records))):
        raise InputError(
            f"{file_name} has {len(keys):,} different fields, which makes a table past the limit of {MAX_CELLS:,} "
            "cells. Save only the fields of the trials."
        )
    columns: dict[str, list[str | None]] = {key: [None] * len(records) for key in keys}
    for row_index, record in enumerate(records):
        for key, cell in record.items():
            columns[key][row_index] = cell
    return pl.DataFrame(columns, dict.fromkeys(columns, pl.String))
