"""Parser for PCIbex and Ibex results: variable-length rows whose columns are named in interleaved comments."""

import re
from collections.abc import Iterator

from cpbatch.errors import InputError
from cpbatch.io.formats.common import RESULT_ID_COLUMN, ParsedFile, build_string_frame, make_unique_names
from cpbatch.io.roles import infer_role, normalise_name
from cpbatch.io.source_table import Origin

_SIGNATURE_PATTERN = re.compile(
    r"^# (Columns below this comment|The lines below this comment|1\. Results reception time)", re.M
)
_COLUMN_PATTERN = re.compile(r"#\s+(?:([0-9]{1,5})\.|Col\. ([0-9]{1,5}):) (.*?)\.?")
_ESCAPES = {"%2C": ",", "%0A": "\n", "%22": '"'}
_SUBMISSION_ID_NOTE = "the listener is the time and address of each submission, since no column says who answered."
_POOLED_SUBMISSIONS_NOTE = (
    "some listeners have several submissions, which are pooled. People in one lab have the same hash; "
    f'to keep them apart, give --column "listener={RESULT_ID_COLUMN}".'
)


def is_pcibex_results(text: str) -> bool:
    return text.lstrip().startswith("#") and bool(_SIGNATURE_PATTERN.search(text, 0, 10_000))


def parse_pcibex_results(text: str, origin: Origin, listener_column: str | None) -> ParsedFile:
    """Parse the results in `text`. `listener_column` is the listener column that the user named, if any."""
    records, line_numbers, submissions = [], [], []
    for line_number, names, cells in _parse_lines(text, origin.name):
        line_numbers.append(line_number)
        records.append(dict(zip(names, map(_unescape_cell, cells), strict=True)))
        # The IP address hash alone is not unique: listeners in one lab or household share it.
        submissions.append("-".join(cell[:10] for cell in cells[:2]))
    keys = {key for record in records for key in record}
    has_listener = listener_column or any(infer_role(key) == "listener" for key in keys)
    if not has_listener or len(set(submissions)) > 1:
        for record, submission in zip(records, submissions, strict=True):
            record[RESULT_ID_COLUMN if has_listener else "listener"] = submission
    frame, notes = build_string_frame(records, origin.name), [] if has_listener else [_SUBMISSION_ID_NOTE]
    if listener_column and RESULT_ID_COLUMN in frame.columns:
        notes += [
            _POOLED_SUBMISSIONS_NOTE
            for key in keys
            if normalise_name(key) == normalise_name(listener_column)
            and frame.select(key, RESULT_ID_COLUMN).drop_nulls().unique()[key].is_duplicated().any()
        ]
    return ParsedFile(origin, frame, line_numbers, notes=tuple(notes))


def _parse_lines(text: str, file_name: str) -> Iterator[tuple[int, tuple[str, ...], list[str]]]:
    """Yield the line number, column names and cells of each data row in `text`."""
    # Ibex can declare a repeating group of lines. PCIbex redeclares only the columns that change.
    schemas: list[dict[int, str]] = [{}]
    names_cache: dict[tuple[int, int, int], tuple[str, ...]] = {}
    row_index = 0
    for line_number, line in enumerate(map(str.strip, text.split("\n")), 1):
        if line.startswith("#"):
            comment = line.rstrip(",")  # Spreadsheet programs pad comments with commas.
            if "below this comment" in comment:
                schemas, row_index = [{}], 0
            elif re.fullmatch("# Line [0-9]+:", comment) and schemas[-1]:
                schemas.append({})
            elif column := _COLUMN_PATTERN.fullmatch(comment):
                schemas[-1][int(column[1] or column[2])] = column[3]
            names_cache.clear()
        elif line.strip(","):
            cells, schema_index = line.split(","), row_index % len(schemas)
            filled_count = len(line.rstrip(",").split(","))
            cache_key = schema_index, filled_count, len(cells)
            if cache_key not in names_cache:
                names_cache[cache_key] = _resolve_column_names(
                    schemas[schema_index], filled_count, len(cells), f"{file_name}, line {line_number}"
                )
            names = names_cache[cache_key]
            yield line_number, names, cells[: len(names)]
            row_index += 1


def _resolve_column_names(schema: dict[int, str], filled_count: int, cell_count: int, location: str) -> tuple[str, ...]:
    """Return the column names in `schema` that apply to a row of `cell_count` cells.

    `filled_count` excludes trailing empty cells. Raises `InputError`, naming `location`, if the counts do not match.
    """
    names = [schema[column_number] for column_number in sorted(schema)]
    # Comments is the last column, so later names are stale entries from a longer row.
    if "Comments" in names[filled_count - 1 :]:
        names = names[: names.index("Comments", filled_count - 1) + 1]
    if not filled_count <= len(names) <= cell_count:
        raise InputError(
            f"{location}: {filled_count} cells, where the comments above name {len(names)} columns. "
            "The file may be truncated; download it again, or correct that line."
        )
    return make_unique_names(names, location)


def _unescape_cell(cell: str) -> str:
    return re.sub("|".join(_ESCAPES), lambda match: _ESCAPES[match[0]], cell) if "%" in cell else cell
