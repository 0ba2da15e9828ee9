"""Parsing of continuum positions from numeric columns or stimulus names.

Names have forms such as `step4,step6`, `snd/v04.wav` and `pair_4_6.mp3`.
"""

import re
from collections.abc import Sequence
from pathlib import PurePosixPath
from typing import NamedTuple

import polars as pl

from cpbatch.errors import InputError, Option
from cpbatch.formatting import format_truncated_list
from cpbatch.io.columns import (
    find_role_column,
    has_values,
    is_empty,
    map_labels,
    parse_label,
    parse_number,
)
from cpbatch.io.files import open_sources
from cpbatch.io.hints import create_verbatim_option
from cpbatch.io.options import Reading
from cpbatch.io.patterns import match_pattern
from cpbatch.io.source_table import RowCheck, SourceTable
from cpbatch.stats.scales import SCALES

_EXAMPLE_PATTERN_OPTION = Option("pattern", r"step(\d+)")
_EXTENSION_PATTERN = re.compile(r"\.[a-z][a-z0-9]{1,3}$")
_UNSIGNED_PATTERN, _SIGNED_PATTERN = re.compile(r"([0-9]+(?:\.[0-9]+)?)"), re.compile(r"([-+]?[0-9]+(?:\.[0-9]+)?)")


class AmbiguousNamesError(InputError):
    """Stimulus names that do not determine positions. The message gives the reason."""


def _normalise_stimulus_name(name: str) -> str:
    """Return `name` in lower case, without its extension and with ASCII slashes and minus signs."""
    return _EXTENSION_PATTERN.sub("", name.strip().lower().replace("\\", "/").replace("−", "-"))


def _get_stimulus_stem(name: str) -> str:
    return PurePosixPath(_normalise_stimulus_name(name)).name


def _strip_list_syntax(cell: str) -> str:
    """Remove list brackets and quotes from `cell`: jsPsych writes ["a.wav","b.wav"], PsychoPy ['a.wav', 'b.wav']."""
    return re.sub(r"""["']""", "", cell[1:-1]) if cell[:1] + cell[-1:] in ("[]", "()") else cell


def extract_continuum_name(cell: str) -> str | None:
    """Return the letters of the first stimulus name in `cell`, which identify its continuum, or None."""
    return "".join(filter(str.isalpha, _normalise_stimulus_name(re.split("[,;]", _strip_list_syntax(cell))[0]))) or None


def _parse_decimal(text: str) -> float | None:
    return float(text.replace(",", ".")) if re.fullmatch(r"[-+]?[0-9]+([.,][0-9]+)?", text.strip()) else None


def parse_stimulus_names(cells: Sequence[str], reading: Reading, is_multi_stimulus: bool) -> dict[str, list[float]]:
    """Map each of `cells` to its stimulus values. If `is_multi_stimulus`, a cell names all stimuli of a trial."""
    if reading.pattern:
        tokens = {cell: match.groups for cell, match in zip(cells, match_pattern(reading.pattern, cells), strict=True)}
    else:
        tokens = {
            cell: [part.strip() for part in _strip_list_syntax(cell).split(";" if ";" in cell else ",")]
            if is_multi_stimulus
            else [cell]
            for cell in cells
        }
    names = sorted({name for cell_names in tokens.values() for name in cell_names})
    if not names:
        raise AmbiguousNamesError(
            t"{Option('pattern')} finds nothing in names such as {format_truncated_list(cells[:1])}"
        )
    # A name can encode several stimuli only if it is the sole name in its cell.
    allow_pairs = (
        is_multi_stimulus and not reading.pattern and all(len(cell_names) == 1 for cell_names in tokens.values())
    )
    values = (
        _look_up_stimulus_values(names, reading, allow_pairs)
        if reading.stimuli
        else _extract_varying_numbers(names, allow_pairs)
    )
    return {cell: [value for name in cell_names for value in values[name]] for cell, cell_names in tokens.items()}


def _extract_varying_numbers(names: Sequence[str], allow_pairs: bool) -> dict[str, list[float]]:
    """Map each name to the number that varies across `names`, or to several if `allow_pairs`."""
    numeric_values = {name: _parse_decimal(name) for name in names}
    if None not in numeric_values.values():
        return {name: [value] for name, value in numeric_values.items() if value is not None}
    # A hyphen present in every name is a separator; one present in only some is a minus sign.
    for number_pattern in (_UNSIGNED_PATTERN, _SIGNED_PATTERN):
        split_names = {name: number_pattern.split(_normalise_stimulus_name(name)) for name in names}
        templates = {tuple(tokens[::2]): name for name, tokens in reversed(split_names.items())}
        if len(templates) == 1:
            break
    else:
        raise AmbiguousNamesError(
            f"{format_truncated_list(sorted(templates.values()), 3)} differ in more than a number, and may be of "
            "different continua"
        )
    columns = [[float(tokens[n]) for tokens in split_names.values()] for n in range(1, len(split_names[names[0]]), 2)]
    varying_indices = (
        [n for n, column in enumerate(columns) if len(set(column)) > 1]
        if len(columns) > 1 + allow_pairs
        else range(len(columns))
    )
    if len(varying_indices) != 1 and not (
        allow_pairs and _is_stimulus_pair(next(iter(templates)), varying_indices, columns)
    ):
        raise AmbiguousNamesError(
            f"{len(varying_indices) or 'no'} numbers vary in names such as "
            f"{format_truncated_list([names[0], names[-1]])}"
        )
    return {name: [columns[number_index][n] for number_index in varying_indices] for n, name in enumerate(names)}


def _is_stimulus_pair(
    name_template: tuple[str, ...], varying_indices: Sequence[int], columns: list[list[float]]
) -> bool:
    """Return whether the varying numbers are stimuli of one continuum (pair_4_6, s4_s6; not talker2_pair4)."""
    if not 2 <= len(varying_indices) <= 4:
        return False
    prefixes = [re.split(r"[\W_]+", name_template[number_index].rstrip("_- "))[-1] for number_index in varying_indices]
    has_matching_prefixes = all(prefix in ("", "vs", "to", prefixes[0]) for prefix in prefixes[1:])
    ranges = [(min(columns[number_index]), max(columns[number_index])) for number_index in varying_indices]
    return has_matching_prefixes and max(low for low, _ in ranges) <= min(high for _, high in ranges)


def _look_up_stimulus_values(names: Sequence[str], reading: Reading, allow_pairs: bool) -> dict[str, list[float]]:
    """Look up `names` in the --stimuli table.

    Match by full name, then without extension and directory, then by the varying number.
    """
    stimulus_values = _read_stimulus_table(reading)
    for key_function in (str, _normalise_stimulus_name, _get_stimulus_stem):
        values_by_key = {key_function(name): value for name, value in stimulus_values.items()}
        if len(values_by_key) == len(stimulus_values) and all(key_function(name) in values_by_key for name in names):
            return {name: [values_by_key[key_function(name)]] for name in names}
    values_by_number = {_parse_decimal(name): value for name, value in stimulus_values.items()}
    if None in values_by_number:
        stems = set(map(_get_stimulus_stem, stimulus_values))
        missing_names = [name for name in names if _get_stimulus_stem(name) not in stems] or list(names)
    else:
        name_numbers = _extract_varying_numbers(names, allow_pairs)
        missing_names = [name for name in names if not values_by_number.keys() >= set(name_numbers[name])]
        if not missing_names:
            return {name: [values_by_number[token] for token in name_numbers[name]] for name in names}
    raise InputError(
        t"{create_verbatim_option('stimuli', str(reading.stimuli))} has no row for "
        t"{format_truncated_list(missing_names, 5)}. Add a row for every stimulus."
    )


def _read_stimulus_table(reading: Reading) -> dict[str, float]:
    """Read the --stimuli file as a mapping from name to value."""
    table_options = Reading(
        encoding=reading.encoding, decimal=reading.decimal, column=["stimulus=name", "position=value"]
    )
    table = open_sources(str(reading.stimuli), table_options).tables[0]
    columns = ["name", "value"] if {"name", "value"} <= set(table.schema) else list(table.schema)
    if len(columns) != 2:
        raise InputError(
            t"{create_verbatim_option('stimuli', table.name)} has the columns {format_truncated_list(columns)}. Give "
            t"it two: name and value."
        )
    name_column, value_column = columns
    rows = table.with_frame(table.frame.filter(~is_empty(table, name_column)))
    names, values = parse_label(rows, name_column), parse_number(rows, value_column)
    rows.validate_rows(
        [
            RowCheck(
                values.is_null(), value_column, "is not a finite number. Give the stimulus's position on the continuum."
            ),
            RowCheck(values.n_unique().over(names) > 1, name_column, "has two values. Keep one."),
        ]
    )
    return dict(rows.collect_query(rows.frame.select(names, values.cast(pl.Float64).alias("\0value"))).iter_rows())


_MAX_ABS_POSITION = 1e100  # Squares and differences of positions must stay finite.


def find_populated_column(table: SourceTable, role: str, row_mask: pl.Expr | None) -> str | None:
    """Return the column for `role`, or None if it was matched only by name and is empty within `row_mask`."""
    column = find_role_column(table, role)
    return column if column and (role in table.reading.columns or has_values(table, column, row_mask)) else None


def detect_continuum_name(table: SourceTable, column: str, has_response: pl.Expr) -> str | None:
    """Return the continuum name in the first response's `column`, or None if numeric or parsed by an option."""
    if table.reading.pattern or table.reading.stimuli or table.schema[column].is_numeric():
        return None
    first_cells = (
        table.collect_query(table.frame.filter(has_response).select(parse_label(table, column)).head(1))
        .to_series()
        .to_list()
    )
    return extract_continuum_name(first_cells[0]) if first_cells and first_cells[0] else None


def create_ambiguous_names_error(table: SourceTable, columns: list[str], error: AmbiguousNamesError) -> InputError:
    return InputError(
        t"{table.name}, column {format_truncated_list(columns)}: {error}. Say which number is the position on the "
        t"continuum, as in {_EXAMPLE_PATTERN_OPTION}, or list the values with {Option('stimuli', 'FILE')}. Then keep "
        t"any continua apart with {Option('by')} or {Option('where')}."
    )


def parse_positions(
    table: SourceTable, columns: list[str], has_response: pl.Expr, is_multi_stimulus: bool
) -> tuple[list[pl.Expr], list[RowCheck], tuple[str, ...]]:
    """Return a position expression per stimulus, the row checks on them, and notes on how names were parsed."""
    reading = table.reading
    notes: tuple[str, ...] = ()
    if cells := _collect_stimulus_names(table, columns, has_response, is_multi_stimulus):
        cell_values = parse_stimulus_names(cells, reading, is_multi_stimulus)
        stimulus_counts = [len(stimulus_values) for stimulus_values in cell_values.values()]
        stimulus_count = max(set(stimulus_counts), key=stimulus_counts.count)
        if not 1 <= stimulus_count <= (4 if is_multi_stimulus else 1):
            raise AmbiguousNamesError(f"there are {stimulus_count} numbers in {format_truncated_list(cells[:1])}")
        complete_cells = {
            cell: stimulus_values
            for cell, stimulus_values in cell_values.items()
            if len(stimulus_values) == stimulus_count
        }
        position_maps = [
            {cell: stimulus_values[n] for cell, stimulus_values in complete_cells.items()}
            for n in range(stimulus_count)
        ]
        values = [
            map_labels(table, column, position_map, pl.Float64) for column in columns for position_map in position_maps
        ]
        source_columns = [column for column in columns for _ in position_maps]
        message = f"does not give {stimulus_count} of the stimuli, as other rows do."
        # Prefer an example with distinct stimuli, which shows the order of the values.
        example_cell = max(complete_cells, key=lambda cell: len(set(complete_cells[cell])))
        notes = (
            f"stimuli: '{example_cell}' is {' and '.join(f'{value:g}' for value in complete_cells[example_cell])}, "
            "and so on",
        )
    else:
        values, source_columns = [parse_number(table, column) for column in columns], columns
        message = "is not a finite number. Give the position on the continuum."
    row_checks = [
        RowCheck(has_response & ~(value.abs() < _MAX_ABS_POSITION).fill_null(False), column, message)
        for value, column in zip(values, source_columns, strict=True)
    ]
    if reading.hz_to:
        row_checks += [
            RowCheck(has_response & (value <= 0), column, t"is not a frequency, which {Option('hz_to')} needs.")
            for value, column in zip(values, source_columns, strict=True)
        ]
        values = [SCALES[reading.hz_to].from_hz(value) for value in values]
    return values, row_checks, notes


class StimulusPositions(NamedTuple):
    position: pl.Expr
    row_checks: list[RowCheck]
    interpretations: tuple[str, ...]


def parse_position_column(table: SourceTable, column: str, has_response: pl.Expr) -> StimulusPositions:
    """Return `parse_positions` of a `column` with one stimulus per cell. Raise `InputError` for ambiguous names."""
    try:
        (position,), row_checks, notes = parse_positions(table, [column], has_response, is_multi_stimulus=False)
    except AmbiguousNamesError as error:
        raise create_ambiguous_names_error(table, [column], error) from None
    return StimulusPositions(position, row_checks, notes)


def _collect_stimulus_names(
    table: SourceTable, columns: list[str], has_response: pl.Expr, is_multi_stimulus: bool
) -> list[str]:
    """Return the distinct cells of `columns` if they are stimulus names, or an empty list if they are numbers."""
    has_name_option = table.reading.pattern or table.reading.stimuli
    if not has_name_option and all(table.schema[column].is_numeric() for column in columns):
        return []
    cells: set[str] = set()
    for column in columns:
        distinct_cells = table.collect_query(table.frame.filter(has_response).select(pl.col(column).unique()))
        cells.update(distinct_cells.filter(~is_empty(table, column)).select(parse_label(table, column)).to_series())
    # A minority of non-numeric cells indicates invalid values, not names.
    non_numeric_count = sum(any(map(str.isalpha, cell)) and not _is_float(cell) for cell in cells)
    return sorted(cells) if is_multi_stimulus or has_name_option or 2 * non_numeric_count > len(cells) else []


def _is_float(cell: str) -> bool:
    try:
        float(cell.replace(",", "."))
    except ValueError:
        return False
    return True
