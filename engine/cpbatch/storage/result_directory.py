"""The result directory and its lock.

The directory holds Parquet tables and `run.json`, which is written last and marks a finished run. Until then,
`.parts/FINGERPRINT` holds the completed chunks and the pending metadata, a copy of `run.json` that registers the run.
Both forms of metadata list only the tables that their run has written to the directory.
"""

import logging
import os
import re
import shutil
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import polars as pl
lazy from filelock import FileLock, Timeout

from cpbatch.errors import InputError, Option, join_messages
from cpbatch.storage.atomic import atomic_write_path, move_to_backup
from cpbatch.storage.migration import migrate_tables
from cpbatch.storage.ownership import compute_sha256, remove_report
from cpbatch.storage.run_metadata import RELATION, RunMetadata

METADATA_FILE = "run.json"
LOCK_FILE = ".cpbatch-lock"
REPAIR_HINT = "Run the same command again to make the results anew, or copy the folder again."
_FINGERPRINT_PATTERN = re.compile("[0-9a-f]{16}")
_OUTPUT = Option("output")


@dataclass(frozen=True)
class ResultDirectory:
    """The paths, validation and atomic updates of one result directory."""

    path: Path

    @property
    def report_path(self) -> Path:
        return self.path / "report.html"

    def get_table_path(self, name: str) -> Path:
        return self.path / f"{name}.parquet"

    def get_parts_directory(self, metadata: RunMetadata) -> Path:
        return self.path / ".parts" / metadata.fingerprint

    def _get_pending_metadata_path(self, metadata: RunMetadata) -> Path:
        return self.get_parts_directory(metadata) / METADATA_FILE

    def read_finished_run(self) -> RunMetadata | None:
        return _read_metadata(self.path / METADATA_FILE)

    def read_unfinished_runs(self) -> list[RunMetadata]:
        return [run for path in self._list_parts_directories() if (run := _read_metadata(path / METADATA_FILE))]

    def _list_parts_directories(self) -> list[Path]:
        try:
            return sorted(
                path for path in (self.path / ".parts").iterdir() if _FINGERPRINT_PATTERN.fullmatch(path.name)
            )
        except FileNotFoundError, NotADirectoryError:
            return []

    def list_runs(self) -> list[RunMetadata]:
        """Return the metadata of all runs.

        Unfinished runs are read first, to include one that finishes concurrently.
        """
        return [*self.read_unfinished_runs(), *filter(None, [self.read_finished_run()])]

    @contextmanager
    def handle_write_errors(self, metadata: RunMetadata, is_exclusive: bool = False) -> Iterator[None]:
        """Clean up after a failed write, and re-raise I/O errors with instructions for resuming.

        `is_exclusive` is false for a shard, which shares its pending metadata with other processes.
        """
        parts_directory, pending_path = self.get_parts_directory(metadata), self._get_pending_metadata_path(metadata)
        try:
            yield
        except InputError:
            # Unregister a run that has no parts, so that it does not block a run with corrected input.
            if is_exclusive and list(parts_directory.glob("*")) == [pending_path]:
                _remove_parts(parts_directory)
            raise
        except (OSError, pl.exceptions.ComputeError) as error:
            # Another process finished the same run first, and removed the parts.
            if not pending_path.exists() and self.has_intact_results(metadata):
                _remove_parts(parts_directory)
                return
            if not parts_directory.exists():
                self.raise_if_replaced(metadata)
            cause = getattr(error, "strerror", None) or str(error).partition("\n")[0]
            raise OSError(
                f"{self.path} is unfinished: {cause}. "
                "Finished work is kept; correct that and run the same command again."
            ) from error

    def is_finished(self, metadata: RunMetadata) -> bool:
        """Return whether `run.json` describes the same run as `metadata`."""
        existing_run = self.read_finished_run()
        return existing_run is not None and not existing_run.list_differences(metadata)

    def has_intact_results(self, metadata: RunMetadata) -> bool:
        """Return whether the run that `metadata` describes is finished, with every table intact."""
        run = self.read_finished_run()
        return run is not None and not run.list_differences(metadata) and not self.find_damaged_tables(run)

    def find_damaged_tables(self, metadata: RunMetadata) -> list[str]:
        """Return the names of the tables in `metadata` that are missing or fail verification."""
        return [name for name in metadata.tables if self._open_table(metadata, name, is_lazy=True) is None]

    def raise_if_other_run(self, metadata: RunMetadata) -> None:
        """Raise `InputError` if a finished or unfinished run differs from `metadata`."""
        for existing_run in self.list_runs():
            if differences := existing_run.list_differences(metadata):
                raise InputError(
                    t"{self.path} holds another run: {join_messages('; ', differences)}. "
                    t"Choose another folder with {_OUTPUT}, or add {Option('overwrite', True)}."
                )

    def raise_if_other_run_type(self, metadata: RunMetadata) -> None:
        """Raise `InputError` if a power study or `relate` would replace results of another type.

        This applies even with `overwrite`, because those results may be its input.
        """
        if metadata.experiment == RELATION and any(run.experiment != RELATION for run in self.list_runs()):
            raise InputError(t"{self.path} holds the results of a run. Give relate another folder with {_OUTPUT}.")
        if metadata.power and not all(run.power for run in self.list_runs()):
            raise InputError(
                t"{self.path} holds the results of a run. Give the power study another folder with {_OUTPUT}."
            )

    def raise_if_replaced(self, metadata: RunMetadata, existing_run: RunMetadata | None = None) -> None:
        """Raise `InputError` if `existing_run`, by default the finished run, differs from `metadata`."""
        existing_run = existing_run or self.read_finished_run()
        if existing_run and (differences := existing_run.list_differences(metadata)):
            raise InputError(
                t"Another run has finished in {self.path} while this one was under way: "
                t"{join_messages('; ', differences)}. Choose another folder with {_OUTPUT}."
            )

    def _list_written_tables(self) -> set[str]:
        return {name for existing_run in self.list_runs() for name in existing_run.tables}

    def _raise_if_foreign_tables(self, names: Collection[str]) -> None:
        # List the files before reading the metadata: a concurrent run registers its tables before creating them.
        existing_names = {name for name in names if os.path.lexists(self.get_table_path(name))}
        if foreign_names := sorted(existing_names - self._list_written_tables()):
            raise InputError(
                t"{self.get_table_path(foreign_names[0])} was not written by cpbatch. "
                t"Move it, or choose another folder with {_OUTPUT}."
            )

    def register_run(self, metadata: RunMetadata, input_paths: Sequence[Path], overwrite: bool) -> None:
        """Create the run's parts directory and pending metadata; raise `InputError` on a conflict.

        Previous results remain until `publish_tables` replaces them.
        """
        if not overwrite:
            self.raise_if_other_run(metadata)
        for name in sorted(self._list_written_tables().union(metadata.tables)):
            table_path = self.get_table_path(name)
            if table_path.exists() and any(table_path.samefile(path) for path in input_paths if path.exists()):
                raise InputError(
                    t"The results would replace the input {table_path}. Choose another folder with {_OUTPUT}."
                )
        self._raise_if_foreign_tables(metadata.tables)
        try:
            self.get_parts_directory(metadata).mkdir(parents=True, exist_ok=True)
            if not self._get_pending_metadata_path(metadata).exists():
                self._write_pending_metadata(metadata, ())
        except OSError as error:
            # Windows cannot replace pending metadata that another shard has just written and has open.
            if not self._get_pending_metadata_path(metadata).exists():
                raise InputError(
                    t"{self.path} can't be written: {error.strerror}. Choose another folder with {_OUTPUT}."
                ) from None

    def _write_pending_metadata(self, metadata: RunMetadata, table_names: Collection[str]) -> None:
        _write_metadata(self._get_pending_metadata_path(metadata), replace(metadata, tables=tuple(sorted(table_names))))

    def publish_tables(self, metadata: RunMetadata, tables: Mapping[str, pl.LazyFrame], overwrite: bool) -> None:
        """Replace the previous results with `tables`. `run.json` never coexists with another run's tables."""
        parts_directory, checksums = self.get_parts_directory(metadata), {}
        # The tables are renamed when this block exits, so a full disk leaves the previous results intact.
        with ExitStack() as exit_stack:
            for name in sorted(tables):
                temporary_path = exit_stack.enter_context(atomic_write_path(self.get_table_path(name), parts_directory))
                tables[name].sink_parquet(temporary_path.absolute())
                checksums[name] = compute_sha256(temporary_path)
            self._raise_if_foreign_tables(tables)
            metadata = replace(metadata, tables=tuple(checksums), checksums=checksums)
            self._remove_previous_results(metadata, overwrite)
        _write_metadata(self.path / METADATA_FILE, metadata, parts_directory)
        for parts_directory in self._list_parts_directories():
            _remove_parts(parts_directory)

    def set_axis_label(self, axis: str | None) -> None:
        """Set the finished run's continuum label to `axis`, and remove the outdated report unless it was edited."""
        existing_run = self.read_finished_run()
        if existing_run and existing_run.with_axis(axis) != existing_run:
            remove_report(self.report_path, overwrite=False)
            _write_metadata(self.path / METADATA_FILE, existing_run.with_axis(axis))

    def _remove_previous_results(self, metadata: RunMetadata, overwrite: bool) -> None:
        """Remove the previous run's report, `run.json` and obsolete tables.

        The pending metadata lists both runs' tables, so that ownership is known if the process is killed.
        """
        previous_run, written_tables = self.read_finished_run(), self._list_written_tables()
        for name in self.find_damaged_tables(previous_run) if previous_run else ():
            if self.get_table_path(name).exists():
                move_to_backup(self.get_table_path(name), "is damaged or was changed")
        remove_report(self.report_path, overwrite)
        self._write_pending_metadata(metadata, written_tables.union(metadata.tables))
        (self.path / METADATA_FILE).unlink(missing_ok=True)
        for name in written_tables.difference(metadata.tables):
            self.get_table_path(name).unlink(missing_ok=True)

    def read_results(
        self, *, expect_power: bool = False, expected_run: RunMetadata | None = None
    ) -> tuple[RunMetadata, dict[str, pl.DataFrame]]:
        """Return the finished run's metadata and its verified tables by name, in the current schema.

        A caller that has just saved a run passes it as `expected_run`; if another run has replaced it, this raises
        `InputError`.
        """
        metadata = self.require_finished_run(expect_power=expect_power)
        tables = self.open_tables(metadata)
        if expected_run:
            self.raise_if_replaced(expected_run, metadata)
        return metadata, {name: table.collect(engine="in-memory") for name, table in tables.items()}

    def require_finished_run(self, *, expect_power: bool = False) -> RunMetadata:
        """Return the finished run's metadata; raise `InputError` if there is none, or its type is wrong.

        The run must be a power study if and only if `expect_power` is true.
        """
        metadata = self.read_finished_run()
        if metadata is None:
            hint = "`cpbatch status` tells what is missing." if self.read_unfinished_runs() else "Check the path."
            raise InputError(f"{self.path} holds no finished run. {hint}")
        if metadata.power and not expect_power:
            raise InputError(f"{self.path} holds a power study, and no listeners' results. Its table is power.csv.")
        if expect_power and not metadata.power:
            raise InputError(f"{self.path} holds the results of a run, and no power study.")
        return metadata

    def open_tables(self, metadata: RunMetadata, lazy_names: Collection[str] = ()) -> dict[str, pl.LazyFrame]:
        """Return the verified tables of the finished run `metadata` by name, in the current schema.

        The tables in `lazy_names` are Parquet scans, and the others are in memory.
        """
        tables = {}
        for name in metadata.tables:
            table = self._open_table(metadata, name, is_lazy=name in lazy_names)
            if table is None:
                raise InputError(
                    f"{self.get_table_path(name)} is missing, damaged or changed, so it is not used. {REPAIR_HINT}"
                )
            tables[name] = table
        return migrate_tables(metadata, tables)

    def _open_table(self, metadata: RunMetadata, name: str, is_lazy: bool) -> pl.LazyFrame | None:
        """Return the stored table `name`, or None if it is missing, unreadable or fails its checksum.

        Releases before 0.3.0 stored no checksums.
        """
        path = self.get_table_path(name).absolute()
        with suppress(OSError, pl.exceptions.PolarsError):
            source = path if is_lazy else path.read_bytes()  # Hash and parse the same bytes, in case the file changes.
            if not metadata.checksums or compute_sha256(source) == metadata.checksums.get(name):
                table = pl.scan_parquet(source, glob=False) if is_lazy else pl.read_parquet(source).lazy()
                table.collect_schema()  # Raises if the footer of a scanned file is damaged.
                return table
        return None


def _read_metadata(path: Path) -> RunMetadata | None:
    """Return the metadata at `path`, or None if the file is absent or is removed concurrently."""
    try:
        return RunMetadata.read_json(path) if path.is_file() else None
    except FileNotFoundError:
        return None


def _write_metadata(path: Path, metadata: RunMetadata, temporary_directory: Path | None = None) -> None:
    with atomic_write_path(path, temporary_directory) as temporary_path:
        temporary_path.write_text(metadata.to_json())


def _remove_parts(parts_directory: Path) -> None:
    shutil.rmtree(parts_directory, ignore_errors=True)
    with suppress(OSError):  # The parent directory is not empty.
        parts_directory.parent.rmdir()


@contextmanager
def lock_directory(directory: Path, wait: bool) -> Iterator[None]:
    """Hold the exclusive lock on `directory` for a run or merge. Shards only add parts, and take no lock.

    If another process holds the lock, block if `wait` is true, and otherwise raise `InputError`. It is an
    operating-system lock, so it is released on any process termination.
    """
    # A soft lock would persist after a job was killed on another node, and block the directory permanently.
    lock = FileLock(directory / LOCK_FILE, fallback_to_soft=False)
    # Proceed without the lock if the filesystem is read-only or has no locks. Checksums then detect mixed results.
    with suppress(OSError):
        try:
            lock.acquire(blocking=False)
        except Timeout:
            if not wait:
                raise InputError(
                    t"Another cpbatch is writing into {directory}. "
                    t"Choose another folder with {_OUTPUT}, or let it end first."
                ) from None
            logging.getLogger("cpbatch").warning("Waiting for another cpbatch that is writing into %s.", directory)
            lock.acquire()
    try:
        yield
    finally:
        # Unlink before releasing, after which another process may own the file. Windows rejects this, and there
        # filelock removes the file.
        if lock.is_locked:
            with suppress(OSError):
                (directory / LOCK_FILE).unlink()
        lock.release()
