"""Parser for delimited text: CSV, TSV, whitespace-separated files and their dialects.

Files with the same header are parsed in one call, which is several times faster for many small files.
"""

import csv
import functools
import io
import re
from collections.abc import Sequence
from typing import NamedTuple, NoReturn

import polars as pl

from cpbatch.errors import InputError
from cpbatch.io.formats.common import (
    HEADER_SEARCH_ROWS,
    MIN_HEADER_ROLES,
    make_unique_names,
    score_header,
    validate_header,
)
from cpbatch.io.source_table import ORIGIN, ROW, Origin

_CELL_PATTERN = re.compile(r'"[^"\t]*"(?![^ \t])|[^ \t]+')
_HORIZONTAL_RULE_PATTERN = re.compile("[-=]{2,}")
_WHITESPACE_PATTERN = re.compile("[ \t]")


def _split_on_whitespace(line: str) -> list[str]:
    return _CELL_PATTERN.findall(line)


def _has_row_name(row: Sequence[str], header: Sequence[str], must_be_number: bool) -> bool:
    """Return whether `row` starts with a row name that has no cell in `header`, as R's write.table writes it."""
    return len(row) == len(header) + 1 and (not must_be_number or row[0].strip('"').isdecimal())


def _parse_whitespace_header(line: str, sample_lines: Sequence[str]) -> tuple[str, ...] | None:
    """Return the cells of `line` if over half of `sample_lines` have the same cell count, or else None.

    The comparison prevents a title from being accepted as a header.
    """
    if re.search("[,;|]", line):
        return None
    # NumPy writes its header as a comment.
    cells = tuple(cell.strip('"') for cell in _split_on_whitespace(line.lstrip("#% ")))
    rows = [row for row in map(_split_on_whitespace, sample_lines) if row]
    if len(cells) < 2 or not rows:
        return None
    if all(_has_row_name(row, cells, must_be_number=True) for row in rows) and len({row[0] for row in rows}) == len(
        rows
    ):
        return ("", *cells)
    matching_count = sum(
        len(cells) in (len(_split_on_whitespace(row)), len(_WHITESPACE_PATTERN.split(row))) for row in sample_lines
    )
    return cells if 2 * matching_count > len(rows) else None


def _convert_to_tabs(body: str, column_count: int, first_line: int, file_name: str) -> str:
    """Convert the whitespace-separated `body` to tab-separated rows of `column_count` cells.

    The line count is preserved, so that error messages can give line numbers, counted from `first_line`.
    """
    lines = body.split("\n")
    rows = list(map(_split_on_whitespace, lines))
    # Two consecutive spaces denote an empty cell, unless the columns are aligned with spaces.
    is_aligned = any(
        len(cells) == column_count and "  " in "_".join(line.split('"')[::2])
        for line, cells in zip(lines, rows, strict=True)
    )
    for index, cells in enumerate(rows):
        is_rule = all(_HORIZONTAL_RULE_PATTERN.fullmatch(cell) for cell in cells)
        if len(cells) == column_count and not is_rule:
            continue
        if is_rule or cells[0].startswith("#"):
            rows[index] = []
        elif not is_aligned and len(split_cells := _WHITESPACE_PATTERN.split(lines[index])) == column_count:
            rows[index] = split_cells
        else:
            raise InputError(
                f"{file_name}, line {first_line + index}: {len(cells)} cells, where the header has {column_count}. "
                "Between spaces, write an empty cell as NA, and put quotes around a cell that has a space."
            )
    return "\n".join(map("\t".join, rows))


_SEPARATORS = ",;\t|"
_FILE_MARKER = "\x1e"  # Inserted as a separate line before each file's rows.
_OVERFLOW_COLUMN = "\0overflow"
_GORILLA_FOOTER = "END OF FILE"  # The last line of a Gorilla export.
_SAMPLE_ROW_COUNT = 10  # Rows sampled below a candidate header.


class DelimitedHeader(NamedTuple):
    columns: tuple[str, ...]
    separator: str


class DelimitedFile(NamedTuple):
    origin: Origin
    header: DelimitedHeader
    header_index: int  # Zero-based line index of the header.
    body: str


def _split_line(line: str, delimiter: str) -> tuple[str, ...]:
    if delimiter not in line and '"' not in line:
        return (line,)
    try:
        return tuple(next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), ()))
    except csv.Error:  # A cell exceeds the csv module's size limit, as when `delimiter` is wrong.
        return ("",)


@functools.lru_cache(1024)
def _detect_separator(line: str, user_columns: frozenset[str]) -> tuple[tuple[int, int], tuple[str, ...], str]:
    """Return the header score, cells and separator of the highest-scoring split of `line`."""
    # R quotes its cells. Unquoted spaces must be confirmed by the rows below; see `_find_whitespace_header`.
    delimiters = f"{_SEPARATORS} " if '" "' in line else _SEPARATORS
    splits = [(_split_line(line, delimiter), delimiter) for delimiter in delimiters]
    return max(
        ((score_header(cells, user_columns), cells, delimiter) for cells, delimiter in splits),
        key=lambda split: split[0],
    )


def find_header(text: str, origin: Origin, user_columns: frozenset[str]) -> DelimitedFile:
    """Locate the header and separator in `text`, and return them with the unparsed body.

    `text` must be non-empty, with LF line endings. `user_columns` holds the normalised column names given in options.
    """
    start, candidates = 0, []
    for line_index in range(HEADER_SEARCH_ROWS):
        end = text.find("\n", start) + 1 or len(text)
        score, cells, separator = _detect_separator(text[start:end].rstrip("\n"), user_columns)
        candidates.append((score, -line_index, cells, separator, end))
        if score[0] >= MIN_HEADER_ROLES or end == len(text):
            break
        start = end
    score, negated_index, cells, separator, end = max(candidates)
    if score[0] < MIN_HEADER_ROLES:
        lines = text.split("\n", HEADER_SEARCH_ROWS + _SAMPLE_ROW_COUNT)[: HEADER_SEARCH_ROWS + _SAMPLE_ROW_COUNT]
        if file := _find_whitespace_header(text, lines, origin, user_columns, score[0] if len(cells) > 1 else -1):
            return file
        validate_header(cells, [_split_line(line, separator) for line in lines], user_columns, origin.name)
    first_line = text[end : text.find("\n", end)]
    if first_line.startswith('"') and text[end - 2 : end] == '"\n':
        first_row = _split_line(first_line, separator)
        if _has_row_name(first_row, cells, must_be_number=separator != " ") and first_row[-1].strip():
            cells = ("", *cells)
    delimited_file = DelimitedFile(
        origin, DelimitedHeader(make_unique_names(cells or ("",), origin.name), separator), -negated_index, text[end:]
    )
    # Polars pads a short row with nulls, so a truncated file would be read as one missing response.
    last_line = text[text.rfind("\n") + 1 :] if delimited_file.body else ""
    if last_line.strip() not in ("", _GORILLA_FOOTER) and (
        last_line.count(separator) < len(cells) - 1 or '"' in last_line
    ):
        _read_validated_rows(delimited_file, check_last_row=True)
    return delimited_file


def _find_whitespace_header(
    text: str, lines: list[str], origin: Origin, user_columns: frozenset[str], score_threshold: int
) -> DelimitedFile | None:
    """Parse `text` as whitespace-separated cells, and return it with tab separators.

    Returns None unless a header names more than `score_threshold` known columns.
    """
    candidates = []
    for header_index, line in enumerate(lines[:HEADER_SEARCH_ROWS]):
        if cells := _parse_whitespace_header(line, lines[header_index + 1 : header_index + 1 + _SAMPLE_ROW_COUNT]):
            candidates.append((score_header(cells, user_columns), -header_index, cells))
            if candidates[-1][0][0] >= MIN_HEADER_ROLES:
                break
    if not candidates or max(candidates)[0][0] <= score_threshold:
        return None
    _, negated_index, cells = max(candidates)
    header_index = -negated_index
    validate_header(cells, list(map(_split_on_whitespace, lines)), user_columns, origin.name)
    body = _convert_to_tabs(text.split("\n", header_index + 1)[-1], len(cells), header_index + 2, origin.name)
    return DelimitedFile(origin, DelimitedHeader(make_unique_names(cells, origin.name), "\t"), header_index, body)


def parse_delimited_files(files: Sequence[DelimitedFile]) -> pl.DataFrame:
    """Parse `files`, which share a header, into one frame with `ORIGIN` and `ROW` columns.

    Cells remain strings, so that the listener ID 007 is not converted to 7.
    """
    columns, separator = files[0].header
    names = [*columns, _OVERFLOW_COLUMN]
    lines = [separator.join(map(str, range(len(names)))) + "\n"]
    for file in files:
        lines += [_FILE_MARKER + "\n", file.body, "" if file.body.endswith("\n") else "\n"]
    try:
        frame = pl.read_csv(
            "".join(lines).encode(), separator=separator, infer_schema=False, truncate_ragged_lines=True
        )
    except pl.exceptions.PolarsError:
        return _parse_with_csv_module(files)
    frame.columns = names
    is_marker = frame[:, 0].eq_missing(_FILE_MARKER)
    if (
        is_marker.sum() != len(files)
        or (frame[_OVERFLOW_COLUMN].str.strip_chars() != "").any()
        # Polars reads a quote that follows a separator and a space as cell content.
        or any(f'{separator} "' in file.body for file in files)
    ):
        return _parse_with_csv_module(files)
    file_index = is_marker.cum_sum() - 1
    line_counts = pl.repeat(1, frame.height, dtype=pl.UInt32, eager=True)
    if sum(line.count("\n") for line in lines) > frame.height + 1:
        line_counts += frame.select(pl.sum_horizontal(pl.all().str.count_matches("\n", literal=True))).to_series()
    line = line_counts.cum_sum() - line_counts
    header_lines = pl.Series([file.header_index + 1 for file in files], dtype=pl.UInt32).gather(file_index)
    source_lines = line - line.filter(is_marker).gather(file_index) + header_lines
    return (
        frame.drop(_OVERFLOW_COLUMN).with_columns(file_index.alias(ORIGIN), source_lines.alias(ROW)).filter(~is_marker)
    )


def _parse_with_csv_module(files: Sequence[DelimitedFile]) -> pl.DataFrame:
    """Parse `files` with the csv module, which is more lenient than Polars and reports line numbers."""
    rows = [
        (*cells, file_index, line_number)
        for file_index, file in enumerate(files)
        for line_number, cells in _read_validated_rows(file)
    ]
    schema = {**dict.fromkeys(files[0].header.columns, pl.String), ORIGIN: pl.UInt32, ROW: pl.UInt32}
    return pl.DataFrame(rows, schema, orient="row")


def _read_validated_rows(file: DelimitedFile, check_last_row: bool = False) -> list[tuple[int, list[str]]]:
    """Return the line number and cells of each row of `file`, padded to the header's width.

    Raises `InputError` for surplus cells or unbalanced quotes, and with `check_last_row` for a short last row.
    """
    reader = csv.reader(io.StringIO(file.body), delimiter=file.header.separator, skipinitialspace=True, strict=True)
    column_count, rows, line_number, cells = len(file.header.columns), [], file.header_index + 2, []

    def raise_line_error(problem: str) -> NoReturn:
        raise InputError(
            f"{file.origin.name}, line {line_number}: {problem}; correct that line or save the file again."
        )

    try:
        for cells in reader:
            if "".join(cells[column_count:]).strip():
                raise_line_error(
                    f"{len(cells)} cells, where the header has {column_count}. A separator in a cell needs quotes"
                )
            rows.append((line_number, (cells + [""] * column_count)[:column_count]))
            line_number = file.header_index + 2 + reader.line_num
    except csv.Error as error:
        raise_line_error(f"{error}. The file may be truncated, or a quotation mark unpaired")
    named_count = sum(not re.fullmatch(r"column \d+", name) for name in file.header.columns)
    if check_last_row and len(cells) < named_count:
        line_number = rows[-1][0]
        raise_line_error(f"{len(cells)} cells, where the header has {column_count}. The file may be truncated")
    return rows
