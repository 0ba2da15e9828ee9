"""Detection of whether cpbatch wrote a file, and whether it has been modified since.

Each output's SHA-256 is stored where its format allows:

- A result table's is in `run.json`; see `result_directory`.
- An HTML report's is in its own first line, so that the file can be moved.
- Any other file whose name cpbatch chooses (exported tables, figures, designs, true parameters) is listed in a
  hidden manifest in its directory, because CSV has no metadata field. `overwrite` replaces only listed files.
"""

import hashlib
import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from enum import Enum, auto
from pathlib import Path
from typing import BinaryIO

from cpbatch.errors import InputError, Option
from cpbatch.io.input_changes import compute_checksum
from cpbatch.storage.atomic import move_to_backup, open_atomic, raise_if_existing

MANIFEST_FILE = ".cpbatch-written"
_REPORT_HEADER = b"<!DOCTYPE html><!-- A cpbatch report. "
_LEGACY_REPORT_HEADER = _REPORT_HEADER + b"Later runs replace it. -->"


def compute_sha256(source: Path | bytes) -> str:
    """Return the hex digest of `source`, which is a file's path or its contents."""
    return compute_checksum(source) if isinstance(source, Path) else hashlib.sha256(source).hexdigest()


def validate_output_paths(paths: Collection[Path], overwrite: bool) -> None:
    """Raise `InputError` if any of `paths` must not be replaced. Call this with all paths before writing any."""
    for path in paths:
        if os.path.lexists(path) and not _is_in_manifest(path):
            raise InputError(
                t"{path} was not written by this cpbatch, or has been changed, so even {Option('overwrite', True)} "
                t"leaves it. Move it, or choose another path."
            )
    raise_if_existing(paths, overwrite)


@contextmanager
def open_tracked_output(path: Path, overwrite: bool) -> Iterator[BinaryIO]:
    """Open `path` for an atomic binary write, and add its checksum to the manifest for a later `overwrite`."""
    validate_output_paths([path], overwrite)
    with open_atomic(path, overwrite) as stream:
        yield stream
        stream.flush()
        # Append before the rename, so that neither a killed nor a concurrent process leaves the file unlisted.
        with (path.parent / MANIFEST_FILE).open("ab") as manifest:
            manifest.write(os.fsencode(f"{compute_sha256(Path(stream.name))}  {path.name}\n"))


def _is_in_manifest(path: Path) -> bool:
    try:
        manifest = (path.parent / MANIFEST_FILE).read_bytes()
        return path.is_file() and compute_sha256(path).encode() in manifest
    except OSError:
        return False


class ReportState(Enum):
    """The origin of the file at a report's path."""

    ABSENT = auto()
    UNEDITED = auto()
    EDITED = auto()
    UNVERIFIABLE = auto()  # Written before version 0.3.0, without a checksum.
    FOREIGN = auto()


def add_checksum_header(html: bytes) -> bytes:
    """Return `html`, which has no doctype, prefixed with the doctype and a comment that holds its SHA-256."""
    return _REPORT_HEADER + f"SHA-256 of the lines below: {compute_sha256(html)} -->\n".encode() + html


def get_report_state(path: Path) -> ReportState:
    """Return the state of the report at `path`. An unreadable file is `FOREIGN`."""
    if not os.path.lexists(path):
        return ReportState.ABSENT
    with suppress(OSError), path.open("rb") as file:
        if file.read(len(_REPORT_HEADER)) == _REPORT_HEADER:
            content = _REPORT_HEADER + file.read()
            if content.startswith(_LEGACY_REPORT_HEADER):
                return ReportState.UNVERIFIABLE
            is_unedited = content == add_checksum_header(content.partition(b"\n")[2])
            return ReportState.UNEDITED if is_unedited else ReportState.EDITED
    return ReportState.FOREIGN


def remove_report(path: Path, overwrite: bool) -> None:
    """Delete the report at `path` if it is unedited, or with `overwrite` any report that cpbatch wrote.

    Without `overwrite`, a report that has no checksum is moved to a backup.
    """
    state = get_report_state(path)
    if state is ReportState.UNVERIFIABLE and not overwrite:
        move_to_backup(path, "is from an earlier cpbatch and may have been edited")
    elif state is ReportState.UNEDITED or (overwrite and state is not ReportState.FOREIGN):
        path.unlink(missing_ok=True)
