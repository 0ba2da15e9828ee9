"""Resumable execution of a job in a result directory: full runs, shards, merging and status."""

import itertools
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import NamedTuple

import polars as pl

from cpbatch.errors import InputError, Option, join_messages
from cpbatch.execution.allocation import Shard, parse_shard
from cpbatch.execution.job import Job, ProgressCallback
from cpbatch.execution.runner import run_missing_chunks
from cpbatch.execution.stores import PartStore
from cpbatch.formatting import format_count
from cpbatch.io.input_changes import get_file_stamp
from cpbatch.numeric.parallel import ThreadPool
from cpbatch.storage.result_directory import METADATA_FILE, REPAIR_HINT, ResultDirectory, lock_directory
from cpbatch.storage.run_metadata import RunMetadata


@dataclass(frozen=True)
class Status:
    """The completion status of the run in a result directory.

    Attributes
    ----------
    record : RunMetadata
        The run's metadata.
    finished : bool
        Whether the result tables are written and intact.
    missing_listeners : int
        The number of listeners, or of a power study's simulations, that remain to be analysed.
    shards : int or None
        The shard count of an unfinished run, or None if it has no shards.
    missing_shards : tuple of int
        The indices of the shards that have missing listeners.
    damaged : tuple of str
        The table files of a finished run that are missing or fail verification.

    Examples
    --------
    >>> trials = cpbatch.simulate_identification(4).trials
    >>> metadata = cpbatch.run_to_folder(trials, "results", shard="1/4")
    >>> status = cpbatch.status("results")
    >>> status.finished, status.missing_listeners, status.array
    (False, 3, '0,2-3')
    """

    record: RunMetadata
    finished: bool
    missing_listeners: int = 0
    shards: int | None = None
    missing_shards: tuple[int, ...] = ()
    damaged: tuple[str, ...] = ()

    @property
    def array(self) -> str:
        """The missing shard indices in the syntax of sbatch's --array, such as "0-2,7"."""
        groups = itertools.groupby(enumerate(self.missing_shards), lambda pair: pair[1] - pair[0])
        spans = ([index for _, index in pairs] for _, pairs in groups)
        return ",".join(str(span[0]) if len(span) == 1 else f"{span[0]}-{span[-1]}" for span in spans)

    def summary(self) -> str:
        """Describe the progress and the next step.

        Returns
        -------
        str
            The text that `cpbatch status` prints.
        """
        total_count, unit = self.record.listeners, self.record.unit
        if self.finished:
            return f"Finished: the results of {format_count(total_count, unit)} are written."
        if self.damaged and self.missing_listeners == total_count:
            return f"Missing, damaged or changed: {', '.join(self.damaged)}.\n{REPAIR_HINT}"
        completed_count = total_count - self.missing_listeners
        progress_text = (
            f"{completed_count:,} of {format_count(total_count, unit)} are analysed "
            f"({100 * completed_count // total_count}%)."
        )
        if not self.missing_listeners:
            return f"{progress_text}\nRun `cpbatch merge` to write the results."
        if self.shards is None:
            return f"{progress_text}\nRun the same command again to go on."
        return (
            f"{progress_text}\n"
            f"{len(self.missing_shards):,} of {format_count(self.shards, 'shard')} missing: --array={self.array}"
        )


def _require_runs(directory: ResultDirectory) -> list[RunMetadata]:
    """Return the metadata of the runs in `directory`; raise `InputError` if there are none."""
    if runs := directory.list_runs():
        return runs
    raise InputError(f"{directory.path} holds no run. Check the path; a shard's work shows once it has started.")


def read_status(directory: ResultDirectory) -> Status:
    """Return the status of `directory`; raise `InputError` if it has no run, or parts of different runs."""
    runs, finished_run = _require_runs(directory), directory.read_finished_run()
    damaged_tables = directory.find_damaged_tables(finished_run) if finished_run else []
    damaged_files = tuple(directory.get_table_path(name).name for name in damaged_tables)
    if finished_run and not damaged_files and not any(metadata.list_differences(finished_run) for metadata in runs):
        return Status(finished_run, True)
    for other_run in runs[1:]:
        if differences := other_run.list_differences(runs[0]):
            raise InputError(
                t"{directory.path} holds parts of more than one run: {join_messages('; ', differences)}. "
                t"Run the shards again into a new folder, or finish one of the runs here with its own command, "
                t"{Option('overwrite', True)} and no {Option('shard')}."
            )
    metadata, store = runs[0], PartStore(directory.get_parts_directory(runs[0]))
    gaps, shard_count = store.find_gaps(range(metadata.listeners)), store.read_shard_count()
    shard_ranges = (
        (index, Shard(index, shard_count or 1).get_listener_range(metadata.listeners))
        for index in range(shard_count or 0)
    )
    missing_shards = (
        index
        for index, shard_range in shard_ranges
        if any(max(gap.start, shard_range.start) < min(gap.stop, shard_range.stop) for gap in gaps)
    )
    return Status(metadata, False, sum(map(len, gaps)), shard_count, tuple(missing_shards), damaged_files)


class Finalizer(NamedTuple):
    """The steps that run after all chunks. They use only the metadata and the parts, the only inputs of `merge`."""

    # Computes the final result tables from the lazily concatenated chunk tables.
    build_tables: Callable[[Mapping[str, pl.LazyFrame], RunMetadata, ThreadPool], dict[str, pl.LazyFrame]]
    # A context manager around the run, called with the directory, the metadata and `overwrite`. It validates the paths
    # of the human-readable outputs on entry, and writes them on exit.
    manage_outputs: Callable[[ResultDirectory, RunMetadata, bool], AbstractContextManager[None]]


def run_job(
    directory: ResultDirectory,
    open_job: Callable[[], Job],
    finalizer: Finalizer,
    *,
    overwrite: bool,
    jobs: int,
    shard: str | None,
    scheduler: str | None,
    progress: ProgressCallback,
) -> RunMetadata:
    """Compute the chunks missing from `directory`, and return the run's metadata.

    With `shard`, compute only that shard's chunks. Without `shard`, also run `finalizer` and publish the results.
    """
    if shard is not None and overwrite:
        raise InputError(
            t"{Option('overwrite', True)} can't go with {Option('shard')}, since shards would undo each other's work. "
            t"Use a new folder."
        )
    initial_stamp = get_file_stamp(directory.path / METADATA_FILE)
    job = open_job()
    metadata = job.record
    directory.raise_if_other_run_type(metadata)
    if shard is not None:
        _run_shard(job, directory, shard, jobs, scheduler, progress)
        return metadata
    if not overwrite and not directory.is_finished(metadata):
        directory.raise_if_other_run(metadata)
    # `overwrite` applies only to results that existed at the start, so it fails instead of waiting for an active run.
    with lock_directory(directory.path, wait=not overwrite):
        if get_file_stamp(directory.path / METADATA_FILE) != initial_stamp:
            directory.raise_if_replaced(metadata)
        with finalizer.manage_outputs(directory, metadata, overwrite):
            if overwrite or not directory.has_intact_results(metadata):
                with directory.handle_write_errors(metadata, is_exclusive=True):
                    directory.register_run(metadata, job.input_paths, overwrite)
                    store = PartStore(directory.get_parts_directory(metadata))
                    run_missing_chunks(job, range(metadata.listeners), store, jobs, scheduler, progress)
                    tables = finalizer.build_tables(store.scan_tables(metadata.listeners), metadata, ThreadPool(jobs))
                    directory.publish_tables(metadata, tables, overwrite)
    return metadata


def _run_shard(
    job: Job, directory: ResultDirectory, shard: str, jobs: int, scheduler: str | None, progress: ProgressCallback
) -> None:
    metadata = job.record
    if directory.has_intact_results(metadata):
        return
    with directory.handle_write_errors(metadata):
        store = PartStore(directory.get_parts_directory(metadata))
        parsed_shard = parse_shard(shard, store.read_shard_count())
        directory.register_run(metadata, job.input_paths, overwrite=False)
        store.write_shard_count(parsed_shard.shard_count)
        run_missing_chunks(job, parsed_shard.get_listener_range(metadata.listeners), store, jobs, scheduler, progress)


def merge_shards(directory: ResultDirectory, select_finalizer: Callable[[RunMetadata], Finalizer], jobs: int) -> None:
    """Finalise the run in `directory` from its parts; raise `InputError` if any listener is missing."""
    _require_runs(directory)  # Check first: locking would create a mistyped directory.
    with lock_directory(directory.path, wait=True):
        status = read_status(directory)
        if status.missing_listeners:
            raise InputError(f"{directory.path} can't be merged yet.\n{status.summary()}")
        metadata, finalizer = status.record, select_finalizer(status.record)
        with finalizer.manage_outputs(directory, metadata, False):
            if not status.finished:
                with directory.handle_write_errors(metadata):
                    parts = PartStore(directory.get_parts_directory(metadata)).scan_tables(metadata.listeners)
                    directory.publish_tables(
                        metadata, finalizer.build_tables(parts, metadata, ThreadPool(jobs)), overwrite=False
                    )
