"""Detection of modified inputs. A large Parquet file is read throughout the run, long after it was hashed."""

import hashlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from cpbatch.errors import InputError, Option


def compute_checksum(path: Path) -> str:
    """Return the SHA-256 hex digest of the file at `path`."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def get_file_stamp(path: Path) -> tuple[int, ...] | None:
    """Return the inode, size, mtime and ctime of `path`, or None if `stat` fails.

    The tuple changes whenever the file is written or replaced.
    """
    try:
        stat_result = path.stat()
    except OSError:
        return None
    return stat_result.st_ino, stat_result.st_size, stat_result.st_mtime_ns, stat_result.st_ctime_ns


class WatchedFile:
    def __init__(self, path: Path) -> None:
        self._name, self._path = str(path), path.absolute()
        self._stamp = get_file_stamp(path)
        self.digest = compute_checksum(path)

    def validate_unchanged(self) -> None:
        """Raise InputError if the file was removed or its contents changed. A new timestamp alone is not a change."""
        stamp = get_file_stamp(self._path)
        with suppress(OSError):
            if stamp == self._stamp or compute_checksum(self._path) == self.digest:
                self._stamp = stamp
                return
        raise InputError(
            t"{self._name} was changed or removed while cpbatch was reading it. Restore it and run the same command "
            t"again, or run the new data into another directory with {Option('output')}."
        )


def validate_inputs_unchanged(files: Iterable[WatchedFile]) -> None:
    for file in files:
        file.validate_unchanged()


@contextmanager
def detect_input_changes(files: Iterable[WatchedFile]) -> Iterator[None]:
    """Replace an exception in the block with InputError if one of `files` was modified.

    A modified input file can cause any exception.
    """
    try:
        yield
    except Exception:
        validate_inputs_unchanged(files)
        raise
