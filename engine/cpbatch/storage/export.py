"""Export of result tables as CSV files or an Excel workbook, for R, SPSS and Excel."""

import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import BinaryIO

import polars as pl
lazy from xlsxwriter import Workbook

from cpbatch.errors import InputError, Option
from cpbatch.fork_guard import add_fork_guard
from cpbatch.settings import ExportFormat
from cpbatch.storage.atomic import open_atomic
from cpbatch.storage.ownership import open_tracked_output, validate_output_paths
from cpbatch.storage.result_directory import ResultDirectory

_MAX_SHEET_ROWS = 1_048_575  # Excel's limit, excluding the header row.
_FORMULA_PREFIX_PATTERN = "^([=+\\-@\t\r])"


@add_fork_guard
def export(
    folder: str | os.PathLike[str],
    output: str | os.PathLike[str] | None = None,
    *,
    format: ExportFormat | None = None,
    overwrite: bool = False,
) -> list[Path]:
    """Export the tables of a finished run as CSV files, as an Excel workbook, or as both.

    Parameters
    ----------
    folder : path
        A result directory.
    output : path, optional
        A directory, by default `export` inside `folder`, or the path of an .xlsx workbook.
    format : {"csv", "xlsx"}, optional
        The only format to write. By default both are written, except that the workbook is omitted if a table has more
        rows than one sheet.
    overwrite : bool, default False
        Whether to replace the unmodified files of an earlier export, or the workbook that `output` names.

    Returns
    -------
    list of pathlib.Path
        The files that were written.

    Raises
    ------
    InputError
        If `folder` holds no finished run, a table fails its checksum, or an output file must not be replaced.

    Examples
    --------
    >>> trials = cpbatch.simulate_identification(2).trials
    >>> result = cpbatch.run(trials, cpbatch.Settings(fit_only=True), output="results")
    >>> [path.name for path in cpbatch.export("results", format="csv")]
    ['curves.csv', 'fits.csv', 'input.csv', 'listeners.csv']
    """
    if format not in (None, "csv", "xlsx"):
        raise InputError(t"{Option('format')} is {format!r}; give csv or xlsx.")
    target = Path(folder, "export") if output is None else Path(output)
    is_workbook = target.suffix.lower() == ".xlsx"
    if target.suffix.lower() == ".csv" or (is_workbook and format == "csv"):
        raise InputError(t"{target}: there is a CSV file for each table, so give {Option('output')} a folder.")
    _, tables = ResultDirectory(Path(folder)).read_results()
    format = "xlsx" if is_workbook else format
    csv_tables = {} if format == "xlsx" else {target / f"{name}.csv": table for name, table in tables.items()}
    paths = list(csv_tables)
    # A table longer than one sheet takes minutes to write, so the workbook is then written only on request.
    if format == "xlsx" or (format is None and all(table.height <= _MAX_SHEET_ROWS for table in tables.values())):
        paths.append(target if is_workbook else target / "results.xlsx")
    if not is_workbook:
        validate_output_paths(paths, overwrite)
    for path in paths:
        with open_atomic(path, overwrite) if is_workbook else open_tracked_output(path, overwrite) as stream:
            if path in csv_tables:
                _write_csv(csv_tables[path], stream)
            else:
                _write_workbook(tables, stream)
    # Other CSV files in the directory may belong to the user or be edited, so they are not deleted.
    if output is None and (
        stale_names := sorted(path.name for path in target.glob("*.csv") if path.stem not in tables)
    ):
        logging.getLogger("cpbatch").warning("In %s, these are not from this run: %s.", target, ", ".join(stale_names))
    return paths


def _write_csv(table: pl.DataFrame, stream: BinaryIO) -> None:
    # Prefix an apostrophe to text that starts like a formula: spreadsheets evaluate it even when it is quoted.
    escaped_strings = pl.col(pl.String).str.replace(_FORMULA_PREFIX_PATTERN, "'$1")
    # R parses lower-case true and false as strings.
    uppercase_booleans = pl.col(pl.Boolean).cast(pl.String).str.to_uppercase()
    formatted_table = table.with_columns(escaped_strings, uppercase_booleans)
    formatted_table.columns = pl.Series(table.columns).str.replace(_FORMULA_PREFIX_PATTERN, "'$1").to_list()
    formatted_table.write_csv(stream, include_bom=True, quote_style="non_numeric", line_terminator="\r\n")


def _write_workbook(tables: Mapping[str, pl.DataFrame], stream: BinaryIO) -> None:
    with Workbook(stream, {"constant_memory": True, "nan_inf_to_errors": True, "use_zip64": True}) as workbook:
        header_format, text_format = workbook.add_format({"bold": True}), workbook.add_format({"num_format": "@"})
        for name in sorted(tables, key=lambda name: (name != "listeners", tables[name].height)):
            table = tables[name]
            table = table.cast({c: pl.String for c, dtype in table.schema.items() if dtype.is_temporal()})
            for sheet_number, start_row in enumerate(range(0, max(table.height, 1), _MAX_SHEET_ROWS), 1):
                sheet = workbook.add_worksheet(name if sheet_number == 1 else f"{name} {sheet_number}")
                sheet.freeze_panes(1, 0)
                for column_index, header in enumerate(table.columns):
                    sheet.set_column(column_index, column_index, max(len(header) + 2, 11))
                    sheet.write_string(0, column_index, header, header_format)
                for row_index, cells in enumerate(table.slice(start_row, _MAX_SHEET_ROWS).iter_rows(), 1):
                    for column_index, cell in enumerate(cells):
                        if isinstance(cell, str):
                            sheet.write_string(row_index, column_index, cell, text_format)
                        elif cell is not None:
                            sheet.write(row_index, column_index, cell)
