"""Columns derived from file paths: --name-pattern groups, Hive partitions and the listener ID."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from urllib.parse import unquote

import polars as pl

from cpbatch.errors import InputError, Option
from cpbatch.formatting import format_truncated_list
from cpbatch.io import paths
from cpbatch.io.columns import find_column_by_name, find_role_column, parse_label
from cpbatch.io.patterns import extract_named_groups
from cpbatch.io.roles import PRAAT_COLUMNS, normalise_name
from cpbatch.io.source_table import ORIGIN, Origin, RowCheck, SourceTable
from cpbatch.io.transforms.listener_identity import (
    FILE_NAME_OPTION,
    validate_distinct_listeners,
    validate_one_listener_per_file,
)

LISTENER_FROM_FILE_NOTE = "The listener is the name of the file or sheet, since no column says who answered."


def assign_listeners(tables: Sequence[SourceTable]) -> list[SourceTable]:
    """Return `tables` with path-derived columns added, using the file name where there is no listener column."""
    tables = [_add_path_columns(table) for table in tables]
    praat_tables = [table for table in tables if _is_praat_collected_table(table)]
    if praat_tables and _is_subject_object_name(praat_tables):
        tables = [_drop_columns(table, "subject") if _is_praat_collected_table(table) else table for table in tables]
    for table in tables:
        if (
            (column := find_role_column(table, "listener"))
            and table.schema[column] == pl.String
            and "public" in normalise_name(column)
        ):
            message = (
                t"is not a listener. Name the column that is, as in "
                t"{Option('column', 'listener=Participant Private ID')}."
            )
            table.validate_rows([RowCheck(pl.col(column) == "BLINDED", column, message)])
    reading = tables[0].reading
    if "listener" not in (*reading.columns, *re.compile(reading.name_pattern or "").groupindex):
        validate_distinct_listeners(tables)
    tables_without_listener = [table for table in tables if not find_role_column(table, "listener")]
    files_by_listener: dict[str, list[str]] = defaultdict(list)
    for table in tables_without_listener:
        validate_one_listener_per_file(table, is_only_input=len(tables) == len(table.origins) == 1)
        for origin in table.origins:
            files_by_listener[_get_origin_stem(origin)].append(origin.name)
    for listener_id, files in files_by_listener.items():
        if len(files) > 1:
            raise InputError(
                t"{format_truncated_list(files, 4)} name no listener, and would all become '{listener_id}'. Say which "
                t"part of the path is the listener, as in {Option('name_pattern', '(?P<listener>[^/]+)/[^/]+$')} for "
                t"the directory."
            )
    return [
        table
        if find_role_column(table, "listener")
        else _add_origin_columns(
            table, [{"listener": _get_origin_stem(origin)} for origin in table.origins], LISTENER_FROM_FILE_NOTE
        )
        for table in tables
    ]


def _get_origin_stem(origin: Origin) -> str:
    return origin.sheet or Path(origin.name).stem


def _add_path_columns(table: SourceTable) -> SourceTable:
    pattern, origin_values = table.reading.name_pattern, []
    files = [origin.path for origin in table.origins if origin.path]
    groups_by_file = {}
    if pattern:
        # Match the file name before the full path, so that a directory name cannot match by accident.
        name_matches = extract_named_groups(pattern, [file.name for file in files])
        path_matches = extract_named_groups(pattern, [file.absolute().as_posix() for file in files])
        groups_by_file = {
            file: name_match or path_match
            for file, name_match, path_match in zip(files, name_matches, path_matches, strict=True)
        }
    for origin in table.origins:
        path_values: dict[str, str | None] = {}
        if origin.path and origin.path.suffix.lower() in paths.PARQUET_SUFFIXES:
            partitions = (part.partition("=") for part in origin.path.parent.parts if "=" in part)
            for key, _, value in partitions:
                if not find_column_by_name(table, key):
                    path_values[key] = None if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value)
        if origin.path and pattern:
            if not (match := groups_by_file[origin.path]):
                raise InputError(
                    t"{Option('name_pattern')} does not match {origin.path}. Change it, or leave that file out."
                )
            path_values |= match
        origin_values.append(path_values)
    return _add_origin_columns(table, origin_values) if any(origin_values) else table


def _add_origin_columns(
    table: SourceTable, origin_values: Sequence[Mapping[str, str | None]], *notes: str
) -> SourceTable:
    """Add the columns in `origin_values`, one mapping per origin, replacing any column of the same name."""
    for name in dict.fromkeys(name for path_values in origin_values for name in path_values):
        cells = pl.Series([path_values.get(name) for path_values in origin_values], dtype=pl.String)
        column = (
            pl.col(ORIGIN).replace_strict(range(len(cells)), cells) if len(cells) > 1 else pl.lit(cells[0], pl.String)
        )
        table = _drop_columns(
            table, *(column for column in table.schema if normalise_name(column) == normalise_name(name))
        )
        table = table.with_frame(table.frame.with_columns(column.alias(name)), notes=notes)
    return table


def _drop_columns(table: SourceTable, *columns: str) -> SourceTable:
    return replace(table, frame=table.frame.drop(columns), roles={})


def _is_praat_collected_table(table: SourceTable) -> bool:
    columns = set(table.schema)
    is_from_files = all(origin.path for origin in table.origins) and "listener" not in table.reading.columns
    return is_from_files and {"subject", "stimulus", "response"} <= columns <= PRAAT_COLUMNS


def _is_subject_object_name(tables: Sequence[SourceTable]) -> bool:
    """Return whether Praat's subject column holds the default name of the results object instead of a listener.

    That default is the experiment's name. Raise InputError if the files are ambiguous.
    """
    origins_by_subject: dict[str, list[Origin]] = defaultdict(list)
    for table in tables:
        origin_subjects = table.collect_query(
            table.frame.select(ORIGIN, parse_label(table, "subject")).drop_nulls().unique()
        ).sort(ORIGIN)
        for origin, subject in origin_subjects.iter_rows():
            origins_by_subject[subject].append(table.origins[origin])
    # A subject that matches the names of its files is a listener.
    ambiguous_subjects = {
        subject: origins
        for subject, origins in origins_by_subject.items()
        if not all(_is_named_after(origin, subject) for origin in origins)
    }
    if len(origins_by_subject) == 1:
        return bool(ambiguous_subjects)
    for subject, origins in ambiguous_subjects.items():
        if len(origins) > 1:
            raise InputError(
                t"{format_truncated_list([origin.name for origin in origins], 4)} all have the subject '{subject}', "
                t"which may be one person or the experiment's name. Add {Option('column', 'listener=subject')} to join "
                t"them, or {FILE_NAME_OPTION} to go by the file."
            )
    return False


def _is_named_after(origin: Origin, subject: str) -> bool:
    """Return whether the file name of `origin` is `subject`, optionally with a session suffix.

    The subject 'vowels' does not match 'vowels_anna'.
    """
    session_pattern = r"(s|ses|sess|session|run|day|block|part)?[0-9]{1,2}|[a-d]|pre|post"
    file_name, subject = _get_origin_stem(origin).casefold(), subject.casefold()
    return file_name == subject or bool(
        re.search("[0-9]", subject) and re.fullmatch(rf"{re.escape(subject)}[\W_]({session_pattern})", file_name)
    )
