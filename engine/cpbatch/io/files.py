"""Loading of inputs as source tables.

A new file format needs a module in `formats` and a branch in `_InputLoader`. The text and workbook readers are imported
on first use, because Parquet input does not need them.
"""

import hashlib
import io
import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import numpy as np
import polars as pl

from cpbatch.errors import InputError
from cpbatch.formatting import format_truncated_list
from cpbatch.io import paths
from cpbatch.io.formats import unsupported
from cpbatch.io.formats.common import ParsedFile
from cpbatch.io.input_changes import WatchedFile
from cpbatch.io.options import Reading
from cpbatch.io.roles import normalise_name
from cpbatch.io.source_table import ORIGIN, ROW, Origin, SourceTable, add_origin_columns, create_corrupt_file_error
from cpbatch.settings import MAX_TEXT_BYTES
lazy from cpbatch.io.formats import decoding, delimited, eprime, json_records, pcibex, praat, workbook

# Parquet metadata key written by `check`, so that a clean table saved among the raw files is skipped.
CLEAN_METADATA_KEY = "cpbatch.clean"
_MAX_EAGER_PARQUET_BYTES = 1 << 16  # Smaller files are loaded and concatenated; larger files are scanned lazily.


@runtime_checkable
class ArrowTable(Protocol):
    """A Polars, pandas or Arrow table."""

    def __arrow_c_stream__(self, requested_schema: object = None) -> object: ...


type Input = str | os.PathLike[str] | pl.DataFrame | pl.LazyFrame | ArrowTable
type Inputs = Input | Sequence[Input]
# `dataclass` evaluates annotations, which would import `delimited`. It does not evaluate an alias.
type _FilesByHeader = dict[delimited.DelimitedHeader, list[delimited.DelimitedFile]]


@dataclass(frozen=True)
class InputSources:
    tables: list[SourceTable]
    digests: dict[str, str]  # The SHA-256 digest of each input that was read, by name.
    paths: list[Path]  # All input paths, including skipped ones.
    skipped: dict[str, list[str]]  # The names of skipped inputs, by reason.
    watched_files: list[WatchedFile]  # Lazily scanned files, which are read again during the run.


@dataclass
class _InputLoader:
    """An accumulator that groups opened inputs by schema, so that each group becomes one table."""

    reading: Reading
    user_columns: frozenset[str]
    digests: dict[str, str] = field(default_factory=dict)
    skipped: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    scanned_tables: list[SourceTable] = field(default_factory=list)
    watched_files: list[WatchedFile] = field(default_factory=list)
    delimited_by_header: _FilesByHeader = field(default_factory=lambda: defaultdict(list))
    parsed_by_schema: dict[object, list[ParsedFile]] = field(default_factory=lambda: defaultdict(list))

    def open_file(self, path: Path) -> None:
        name, suffix, size = str(path), path.suffix.lower(), path.stat().st_size
        if suffix in paths.PARQUET_SUFFIXES and size > _MAX_EAGER_PARQUET_BYTES:
            frame = add_origin_columns(pl.scan_parquet(path.absolute(), glob=False))
            if not frame.head(1).select(pl.len()).collect().item():
                return self.skipped["empty"].append(name)
            self.watched_files.append(WatchedFile(path))
            self.digests[name] = self.watched_files[-1].digest
            return self.scanned_tables.append(SourceTable((Origin(name, path),), frame, self.reading))
        if size > MAX_TEXT_BYTES:
            raise InputError(
                f"{name} is past the limit of {MAX_TEXT_BYTES >> 20:,} MB. Split it, or save it as Parquet."
            )
        data = path.read_bytes()
        unsupported.validate_signature(data, path)
        if not data:
            has_rows = False
        elif suffix in paths.PARQUET_SUFFIXES or data.startswith(b"PAR1\x15"):
            has_rows = self.add_parsed_file(ParsedFile(Origin(name, path), pl.read_parquet(data)))
        elif suffix in paths.WORKBOOK_SUFFIXES or data.startswith(b"PK\x03\x04"):
            has_rows = self._open_workbook(data, path)
        else:
            has_rows = self._open_text(data, path)
        if not has_rows:
            return self.skipped["empty"].append(name)
        self.digests[name] = hashlib.sha256(data).hexdigest()

    def add_parsed_file(self, parsed_file: ParsedFile) -> bool:
        if parsed_file.frame.height:
            self.parsed_by_schema[frozenset(parsed_file.frame.schema.items())].append(parsed_file)
        return bool(parsed_file.frame.height)

    def _open_workbook(self, data: bytes, path: Path) -> bool:
        sheets, skipped_titles = workbook.read_workbook(data, str(path), self.user_columns, self.reading.decimal)
        if skipped_titles:
            self.skipped["a sheet without known columns"] += [f"{path}, sheet '{title}'" for title in skipped_titles]
        has_rows = False
        for title, preamble_row_count, _, frame, _ in sheets:
            origin = Origin(f"{path}, sheet '{title}'", path, title) if len(sheets) > 1 else Origin(str(path), path)
            row_numbers = range(preamble_row_count + 2, preamble_row_count + 2 + frame.height)
            has_rows |= self.add_parsed_file(
                ParsedFile(origin, frame, row_numbers, {"above the header": preamble_row_count})
            )
        return has_rows

    def _open_text(self, data: bytes, path: Path) -> bool:
        text = decoding.decode_text(data, path, self.reading.encoding)
        if not text or text.isspace():
            return False
        line_origin = Origin(str(path), path, row_unit="line")
        if praat.is_praat_text(text):
            return self.add_parsed_file(praat.parse_praat_text(text, line_origin._replace(row_unit="trial")))
        if eprime.is_eprime_log(text):
            return self.add_parsed_file(eprime.parse_eprime_log(text, line_origin))
        if pcibex.is_pcibex_results(text):
            return self.add_parsed_file(
                pcibex.parse_pcibex_results(text, line_origin, self.reading.columns.get("listener"))
            )
        if path.suffix.lower() in paths.JSON_SUFFIXES or json_records.is_json(text):
            return self.add_parsed_file(json_records.parse_json_records(text, line_origin._replace(row_unit="record")))
        delimited_file = delimited.find_header(text, line_origin, self.user_columns)
        if not delimited_file.body or delimited_file.body.isspace():
            return False
        self.delimited_by_header[delimited_file.header].append(delimited_file)
        return True

    def build_tables(self) -> list[SourceTable]:
        return [
            *self.scanned_tables,
            *map(self._concat_delimited_files, self.delimited_by_header.values()),
            *map(self._concat_parsed_files, self.parsed_by_schema.values()),
        ]

    def _concat_delimited_files(self, files: list[delimited.DelimitedFile]) -> SourceTable:
        origins, has_semicolon_separator = tuple(file.origin for file in files), files[0].header.separator == ";"
        excluded_counts = {"above the header": sum(file.header_index for file in files)}
        return SourceTable(
            origins,
            delimited.parse_delimited_files(files).lazy(),
            self.reading,
            has_semicolon_separator,
            excluded_counts,
        )

    def _concat_parsed_files(self, parsed_files: list[ParsedFile]) -> SourceTable:
        columns = parsed_files[0].frame.columns
        frame = pl.concat(
            parsed_file.frame if parsed_file.frame.columns == columns else parsed_file.frame[columns]
            for parsed_file in parsed_files
        )
        file_row_numbers = [
            range(1, parsed_file.frame.height + 1) if parsed_file.line_numbers is None else parsed_file.line_numbers
            for parsed_file in parsed_files
        ]
        origin_indices = np.repeat(np.arange(len(parsed_files), dtype=np.uint32), list(map(len, file_row_numbers)))
        # NumPy converts a `range` element by element, so use `np.arange`.
        row_numbers = np.concatenate(
            [
                np.arange(numbers.start, numbers.stop) if isinstance(numbers, range) else numbers
                for numbers in file_row_numbers
            ]
        )
        frame = frame.hstack([pl.Series(ORIGIN, origin_indices), pl.Series(ROW, row_numbers, pl.UInt32)])
        excluded_counts, files_by_note = Counter[str](), defaultdict(list)
        for parsed_file in parsed_files:
            excluded_counts.update(parsed_file.excluded_counts)
            for note in parsed_file.notes:
                files_by_note[note].append(parsed_file.origin.name)
        notes = tuple(f"In {format_truncated_list(names, 3)}, {note}" for note, names in files_by_note.items())
        return SourceTable(
            tuple(parsed_file.origin for parsed_file in parsed_files),
            frame.rechunk().lazy(),
            self.reading,
            excluded_counts=excluded_counts,
            notes=notes,
        )


def open_sources(inputs: Inputs, reading: Reading | None = None) -> InputSources:
    """Open all `inputs`. A repeated file is read once, and an empty file is skipped if other inputs have rows."""
    reading = reading or Reading()
    loader = _InputLoader(reading, frozenset(map(normalise_name, reading.columns.values())))
    input_items: Iterable[Input] = inputs if isinstance(inputs, Sequence) and not isinstance(inputs, str) else [inputs]
    input_paths: list[Path] = []
    try:
        seen_identities = {_get_file_identity(Path(reading.stimuli))} if reading.stimuli else set()
        for input_number, input_item in enumerate(input_items, 1):
            if not isinstance(input_item, str | os.PathLike):
                _load_in_memory_table(loader, input_item, f"table {input_number}")
                continue
            files, skipped_paths = paths.expand_input_path(Path(input_item))
            for path, reason in skipped_paths.items():
                loader.skipped[reason].append(str(path))
            has_non_parquet = any(path.suffix.lower() not in paths.PARQUET_SUFFIXES for path in files)
            for path in files:
                input_paths.append(path)
                try:
                    if (identity := _get_file_identity(path)) in seen_identities:
                        loader.skipped["named twice"].append(str(path))
                    elif has_non_parquet and path.suffix.lower() in paths.PARQUET_SUFFIXES and is_saved_by_check(path):
                        loader.skipped["saved by check"].append(str(path))
                    else:
                        seen_identities.add(identity)
                        loader.open_file(path)
                except (pl.exceptions.PolarsError, pl.exceptions.PanicException) as error:
                    raise create_corrupt_file_error(str(path), error) from None
    except OSError as error:
        raise InputError(
            f"{error.filename or input_paths[-1]} can't be read: {error.strerror or error}. Check the path."
        ) from None
    if tables := loader.build_tables():
        return InputSources(tables, loader.digests, input_paths, dict(loader.skipped), loader.watched_files)
    if not (empty_files := loader.skipped["empty"]):
        raise InputError("There is no input.")
    message_subject = f"{empty_files[0]} is" if len(empty_files) == 1 else f"{format_truncated_list(empty_files)} are"
    raise InputError(f"{message_subject} empty, or a header but no rows. Save or copy the data again.")


def is_saved_by_check(path: Path) -> bool:
    try:
        return CLEAN_METADATA_KEY in pl.read_parquet_metadata(path)
    except OSError, pl.exceptions.PolarsError:
        return False


def _get_file_identity(path: Path) -> object:
    file_stat = path.stat()
    return (file_stat.st_dev, file_stat.st_ino) if file_stat.st_ino else path.resolve()


def _load_in_memory_table(loader: _InputLoader, table: pl.DataFrame | pl.LazyFrame | ArrowTable, name: str) -> None:
    if not isinstance(table, pl.LazyFrame | ArrowTable):
        raise InputError(f"Input is a path, or a Polars, pandas or Arrow table, not {type(table).__name__}.")
    # In pandas, the index may hold the listener, and a column may mix numbers and strings.
    if hasattr(table, "reset_index"):
        pandas_frame: Any = table
        pandas_frame = pandas_frame.reset_index(
            drop=not all(pandas_frame.index.names) or bool({*pandas_frame.index.names} & {*pandas_frame.columns})
        )
        table = pandas_frame.astype(
            {name: "string" for name, dtype in pandas_frame.dtypes.items() if str(dtype) == "object"}
        )
    frame = table.collect() if isinstance(table, pl.LazyFrame) else pl.DataFrame(table)
    if not loader.add_parsed_file(ParsedFile(Origin(name), frame)):
        return loader.skipped["empty"].append(name)
    buffer = io.BytesIO()
    frame.select(pl.exclude(pl.Object)).rechunk().write_parquet(buffer, compression="lz4")
    loader.digests[name] = hashlib.sha256(buffer.getbuffer()).hexdigest()
