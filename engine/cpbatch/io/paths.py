"""Expansion of file, directory and glob arguments into the files to read."""

import codecs
import glob
import json
import os
import re
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path

import polars as pl

from cpbatch.errors import InputError
from cpbatch.io.formats import unsupported

PARQUET_SUFFIXES, WORKBOOK_SUFFIXES = {".parquet", ".pq"}, {".xlsx", ".xlsm"}
JSON_SUFFIXES = {".json", ".jsonl", ".ndjson"}
_TEXT_SUFFIXES = {".csv", ".tsv", ".tab", ".txt", ".dat", ".iqdat", ".resultsmfc", ".table", ".collection", ""}
_SUPPORTED_SUFFIXES = PARQUET_SUFFIXES | WORKBOOK_SUFFIXES | JSON_SUFFIXES | _TEXT_SUFFIXES
# Hidden files, Excel lock files, and file system and Spark metadata. A leading underscore is not sufficient, because
# PsychoPy writes one when the participant field is blank.
_SYSTEM_FILE_PATTERN = re.compile(
    r"(\.|~\$).*|__MACOSX|\$RECYCLE\.BIN|System Volume Information|@eaDir|Icon\r"
    r"|_SUCCESS|_temporary|_(common_|spark_)?metadata|_(started|committed)_(vacuum)?[0-9]+|.*_\$folder\$"
)
_RESULT_SKIP_REASON = "written by an earlier run"


@dataclass
class _FileSearch:
    """The state of the search of one directory or glob."""

    skipped_paths: dict[Path, str] = field(default_factory=dict)  # The reason for each skipped path.
    _table_names_by_directory: dict[Path, set[str]] = field(default_factory=dict)

    def walk_directory(self, directory: Path) -> Iterator[Path]:
        entries = sorted(os.scandir(directory), key=lambda entry: entry.name)
        names = [entry.name for entry in entries]
        if "_delta_log" in names:
            raise InputError(
                f"{directory} is a Delta table, which keeps deleted rows in its files. Save it as Parquet."
            )
        is_jatos_export = any(name.startswith("study_result_") for name in names)
        for entry in entries:
            path = directory / entry.name
            if _SYSTEM_FILE_PATTERN.fullmatch(entry.name) or self.skip_if_result(path):
                continue
            if entry.is_dir():
                # A symlink to an ancestor directory would cause infinite recursion.
                if path.resolve() not in (directory.resolve(), *directory.resolve().parents):
                    yield from self.walk_directory(path)
            elif path.suffix.lower() not in _SUPPORTED_SUFFIXES or (is_jatos_export and entry.name == "metadata.json"):
                self.skipped_paths[path] = unsupported.get_skip_reason(path)
            else:
                yield path

    def expand_glob(self, pattern: Path) -> Iterator[Path]:
        """Yield the files that match `pattern`, filtered as in `walk_directory` but with any extension."""
        matches = sorted(glob.glob(str(pattern), recursive=True))  # noqa: PTH207 (the pattern may be absolute)
        if not matches:
            raise InputError(f"{pattern} can't be read: there is no such file or directory. Check the path.")
        literal_part_count = len(list(takewhile(lambda part: not glob.has_magic(part), pattern.parts)))
        for path in map(Path, matches):
            path_prefixes = [
                Path(*path.parts[:part_count]) for part_count in range(literal_part_count + 1, len(path.parts) + 1)
            ]
            wildcard_prefixes = [prefix for prefix in path_prefixes if prefix.name not in pattern.parts]
            if any(
                _SYSTEM_FILE_PATTERN.fullmatch(prefix.name) or self.skip_if_result(prefix)
                for prefix in wildcard_prefixes
            ):
                continue
            yield from self.walk_directory(path) if path.is_dir() else [path]

    def skip_if_result(self, path: Path) -> bool:
        """Record `path` as skipped if a run or export wrote it, and return whether it was.

        Results may share a directory with raw files, so each path is checked separately.
        """
        if path.parent not in self._table_names_by_directory:
            self._table_names_by_directory[path.parent] = _read_result_table_names(path.parent)
        table_names = self._table_names_by_directory[path.parent]
        if table_names and _is_result_path(path, table_names):
            self.skipped_paths[path] = _RESULT_SKIP_REASON
        return self.skipped_paths.get(path) == _RESULT_SKIP_REASON


def expand_input_path(path: Path) -> tuple[list[Path], dict[Path, str]]:
    """Return the files to read for `path`, and the skipped paths with their reasons.

    If `path` is a file, it is returned regardless of its name.
    """
    if path.exists() and not path.is_dir():
        return [path], {}
    search = _FileSearch()
    files = list(search.walk_directory(path) if path.is_dir() else search.expand_glob(path))
    if files:
        return files, search.skipped_paths
    if _RESULT_SKIP_REASON in search.skipped_paths.values():
        raise InputError(f"{path} holds results, and no raw data. Name the files that the run was made from.")
    for skipped_path in search.skipped_paths:
        unsupported.validate_suffix(skipped_path)
    raise InputError(f"{path} holds no file that cpbatch reads, such as .csv, .xlsx or .parquet. Check the path.")


def _read_result_table_names(directory: Path) -> set[str]:
    """Return the table names of the complete or partial runs in `directory`, ignoring an unrelated run.json."""
    table_names: set[str] = set()
    for metadata_path in (directory / "run.json", *directory.glob(".parts/*/run.json")):
        try:
            metadata = json.loads(metadata_path.read_bytes())
            if "cpbatch_version" in metadata:
                table_names.update(metadata["tables"])
        except OSError, ValueError, TypeError, KeyError:
            continue
    return table_names


def _is_result_path(path: Path, table_names: set[str]) -> bool:
    """Return whether a run or export wrote `path`.

    The name is not sufficient: raw data may also be called input.csv, results.xlsx or export.
    """
    if path.name == "export":
        return (path / "listeners.csv").is_file() or _is_exported_workbook(path / "results.xlsx")
    if path.name == "results.xlsx":
        return _is_exported_workbook(path)
    if path.stem in table_names:
        return path.suffix == ".parquet" or _is_exported_table(path)
    return path.name in ("run.json", "report.html")


def _is_exported_workbook(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive, archive.open("xl/workbook.xml") as workbook_xml:
            return b'<sheets><sheet name="listeners"' in workbook_xml.read(1 << 16)
    except OSError, KeyError, zipfile.BadZipFile:
        return False


def _is_exported_table(path: Path) -> bool:
    """Return whether the CSV file `path` has the header that `export` writes for the result table of that name."""
    try:
        columns = pl.scan_parquet(path.with_suffix(".parquet").absolute(), glob=False).collect_schema()
        header = codecs.BOM_UTF8 + ",".join(f'"{column}"' for column in columns).encode()
        with path.open("rb") as file:
            return file.read(len(header)) == header
    except OSError, pl.exceptions.PolarsError:
        return False
