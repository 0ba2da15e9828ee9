"""Atomic creation of files and directories: write to a temporary path, fsync, then rename."""

import logging
import os
import secrets
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from cpbatch.errors import InputError, Option


def _make_temporary_path(path: Path, temporary_directory: Path | None = None) -> Path:
    return (temporary_directory or path.parent) / f".{path.name}.{secrets.token_hex(6)}.tmp"


def move_to_backup(path: Path, reason: str) -> None:
    """Rename `path` to a unique backup name, and log a warning that includes `reason`."""
    backup_path = path.with_name(f"{path.name}.kept-{secrets.token_hex(4)}")
    path.rename(backup_path)
    logging.getLogger("cpbatch").warning("%s %s, so it is kept as %s.", path, reason, backup_path.name)


def _sync_file(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())


@contextmanager
def atomic_write_path(path: Path, temporary_directory: Path | None = None) -> Iterator[Path]:
    """Yield a temporary path that atomically replaces `path` when the block succeeds.

    The temporary file is in `temporary_directory` if given, so that a killed process leaves no file in the directory of
    `path`.
    """
    temporary_path = _make_temporary_path(path, temporary_directory)
    try:
        yield temporary_path
        _sync_file(temporary_path)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


@contextmanager
def atomic_directory(path: Path) -> Iterator[Path]:
    """Yield a temporary directory that is renamed to `path` when the block succeeds."""
    temporary_path = _make_temporary_path(path)
    temporary_path.mkdir()
    try:
        yield temporary_path
        for file in temporary_path.iterdir():
            _sync_file(file)
        temporary_path.rename(path)
    finally:
        shutil.rmtree(temporary_path, ignore_errors=True)


@contextmanager
def open_atomic(path: Path, overwrite: bool) -> Iterator[BinaryIO]:
    """Open the user-specified `path` for an atomic binary write.

    Raises `InputError` if `path` is not writable, or exists and `overwrite` is false. For file names that cpbatch
    chooses, use `ownership.open_tracked_output`.
    """
    raise_if_existing([path], overwrite)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write_path(path) as temporary_path, temporary_path.open("wb") as stream:
            yield stream
    except OSError as error:
        raise InputError(f"{path} can't be written: {error.strerror or error}. Choose another path.") from None


def raise_if_existing(paths: Iterable[Path], overwrite: bool) -> None:
    """Raise `InputError` if any of `paths` exists and `overwrite` is false."""
    for path in paths:
        if path.exists() and not overwrite:
            raise InputError(t"{path} exists. Choose another name, or add {Option('overwrite', True)}.")
