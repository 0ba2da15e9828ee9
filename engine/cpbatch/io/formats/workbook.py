"""Parser for Excel workbooks, in which every sheet with a recognised header is read as data."""

import io
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import openpyxl
import polars as pl

from cpbatch.errors import InputError
from cpbatch.io.columns import has_thousands_format
from cpbatch.io.formats import unsupported
from cpbatch.io.formats.common import (
    HEADER_SEARCH_ROWS,
    MAX_CELLS,
    MIN_HEADER_ROLES,
    make_unique_names,
    score_header,
    validate_header,
)
from cpbatch.io.options import DecimalMark
from cpbatch.io.source_table import create_corrupt_file_error
from cpbatch.settings import MAX_UNPACKED_BYTES

# Maps the namespaces of Strict Open XML, in which openpyxl finds no sheets, to the transitional ones.
_STRICT_NAMESPACES = {
    b"http://purl.oclc.org/ooxml/spreadsheetml/main": b"http://schemas.openxmlformats.org/spreadsheetml/2006/main",
    b"http://purl.oclc.org/ooxml/officeDocument/relationships": (
        b"http://schemas.openxmlformats.org/officeDocument/2006/relationships"
    ),
}


class Sheet(NamedTuple):
    title: str
    header_index: int  # Zero-based row index of the header.
    header: tuple[str, ...]
    frame: pl.DataFrame
    role_count: int  # Number of columns that have a role.


def read_workbook(
    data: bytes, file_name: str, user_columns: frozenset[str], decimal: DecimalMark | None
) -> tuple[list[Sheet], list[str]]:
    """Return the data sheets of the workbook `data`, and the titles of the other non-empty sheets."""
    try:
        grids = _read_cell_grids(_normalise_workbook(data, file_name), file_name, decimal)
        sheets = [_parse_sheet(title, rows, file_name, user_columns) for title, rows in grids if any(map(any, rows))]
    except InputError:
        raise
    except Exception as error:  # openpyxl propagates any exception from its zip and XML readers.
        raise create_corrupt_file_error(file_name, error) from None
    min_role_count = min(MIN_HEADER_ROLES, max((sheet.role_count for sheet in sheets), default=0))
    for sheet in sheets:
        if min_role_count <= sheet.role_count < MIN_HEADER_ROLES:
            validate_header(sheet.header, sheet.frame.head(HEADER_SEARCH_ROWS).rows(), user_columns, file_name)
    skipped_titles = [sheet.title for sheet in sheets if sheet.role_count < min_role_count]
    return [sheet for sheet in sheets if sheet.role_count >= min_role_count], skipped_titles


def _normalise_workbook(data: bytes, file_name: str) -> bytes:
    """Validate the format and uncompressed size of `data`, and return it with transitional XML namespaces."""
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        members = archive.namelist()
        unpacked_bytes = sum(member.file_size for member in archive.infolist())
        if unpacked_bytes > MAX_UNPACKED_BYTES and any(member.startswith("xl/") for member in members):
            raise InputError(
                f"{file_name} unpacks to {unpacked_bytes >> 20:,} MB, past the limit of {MAX_UNPACKED_BYTES >> 20} MB. "
                "Save it as CSV."
            )
        if not any(member.startswith("xl/") and member.endswith(".xml") for member in members):
            unsupported.validate_suffix(Path(file_name), fallback_suffix=".ods" if "content.xml" in members else ".zip")
        if "xl/workbook.bin" in members:
            unsupported.validate_suffix(Path(file_name), fallback_suffix=".xlsb")
        relationships = archive.read("_rels/.rels") if "_rels/.rels" in members else b""
        if not any(strict in relationships for strict in _STRICT_NAMESPACES):
            return data
        buffer = io.BytesIO()
        with zipfile.ZipFile(buffer, "w") as output_archive:
            for member in members:
                content = archive.read(member)
                for strict, transitional in _STRICT_NAMESPACES.items():
                    content = content.replace(strict, transitional)
                output_archive.writestr(member, content)
    return buffer.getvalue()


def _read_cell_grids(
    data: bytes, file_name: str, decimal: DecimalMark | None
) -> Iterator[tuple[str, list[tuple[str, ...]]]]:
    """Yield the title and rows of each worksheet in `data`, with cells as strings."""
    with warnings.catch_warnings(action="ignore"):  # The warnings concern styles and extensions.
        workbook = openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=True)
        # A valid workbook has at least one sheet, so this file is corrupt and must not be skipped as empty.
        if not workbook.sheetnames:
            raise ValueError("its sheets were not found")
        for sheet in workbook.worksheets:
            sheet.reset_dimensions()
            rows, max_width = [], 1
            for row in sheet.iter_rows(values_only=True):
                cells = [_format_cell(cell, decimal) for cell in row]
                while cells and not cells[-1]:
                    cells.pop()
                rows.append(tuple(cells))
                max_width = max(max_width, len(cells))
                if max_width * len(rows) > MAX_CELLS:
                    raise InputError(
                        f"{file_name}, sheet '{sheet.title}' is past the limit of {MAX_CELLS:,} cells. Save it as CSV."
                    )
            yield sheet.title, rows


def _format_cell(cell: object, decimal: DecimalMark | None) -> str:
    text = "" if cell is None else str(cell)
    # With decimal commas, the string 1.125 is parsed as 1125. A trailing zero preserves a numeric cell's value.
    return text + "0" if decimal == "comma" and isinstance(cell, float) and has_thousands_format(text, ".") else text


def _parse_sheet(title: str, rows: list[tuple[str, ...]], file_name: str, user_columns: frozenset[str]) -> Sheet:
    """Locate the header in `rows`, and return the sheet with the rows below it as a frame."""
    scores = [score_header(row, user_columns) for row in rows[:HEADER_SEARCH_ROWS]]
    header_index = next(
        (n for n, score in enumerate(scores) if score[0] >= MIN_HEADER_ROLES), scores.index(max(scores))
    )
    column_count = max(map(len, rows[header_index:]))
    header, *body = (row + ("",) * (column_count - len(row)) for row in rows[header_index:])
    frame = pl.DataFrame(body, dict.fromkeys(make_unique_names(header, file_name), pl.String), orient="row")
    return Sheet(title, header_index, header, frame, scores[header_index][0])
