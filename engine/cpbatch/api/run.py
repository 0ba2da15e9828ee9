"""Public functions that run an analysis, in one process or in shards, and load its results."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import cast

import polars as pl

from cpbatch.errors import InputError, Option
from cpbatch.execution.allocation import resolve_jobs
from cpbatch.execution.job import ProgressCallback, ignore_progress
from cpbatch.execution.persistence import Finalizer, Status, merge_shards, read_status, run_job
from cpbatch.execution.runner import analyse_in_memory
from cpbatch.execution.study import Study, open_study
from cpbatch.experiments.registry import COHORT_STEPS, EXPERIMENTS, AnyResult, load_result, open_result_directory
from cpbatch.fork_guard import add_fork_guard
from cpbatch.io.files import Inputs
from cpbatch.io.options import Reading
from cpbatch.numeric.parallel import ThreadPool
from cpbatch.settings import Settings
from cpbatch.storage.ownership import ReportState, get_report_state
from cpbatch.storage.result_directory import ResultDirectory
from cpbatch.storage.run_metadata import RunMetadata
lazy from cpbatch.api.report import write_report
lazy from cpbatch.power.result import POWER_FINALIZER, load_power

type DirectoryPath = str | os.PathLike[str]


@add_fork_guard
def run(
    inputs: Inputs,
    settings: Settings | None = None,
    *,
    reading: Reading | None = None,
    output: DirectoryPath | None = None,
    overwrite: bool = False,
    jobs: int | None = None,
    scheduler: str | None = None,
    report: bool = True,
    axis: str | None = None,
    progress: ProgressCallback = ignore_progress,
) -> AnyResult:
    """Analyse every listener in `inputs`, and return the result tables.

    Parameters
    ----------
    inputs : path, table or sequence of them
        Files, directories, globs, or Polars, pandas or Arrow tables.
    settings : Settings, optional
        The options that affect numerical results.
    reading : Reading, optional
        The options for reading `inputs`.
    output : path, optional
        A directory in which to save the results too. A repeated call computes only the missing chunks.
    overwrite : bool, default False
        Whether to replace a different run in `output`.
    jobs : int, optional
        The number of cores. Default: all that the process may use.
    scheduler : str, optional
        The address of a Dask scheduler whose workers analyse the chunks.
    report : bool, default True
        Whether to write `report.html` in `output`.
    axis : str, optional
        The name and unit of the continuum in figures and text, such as "VOT (ms)".
    progress : callable, optional
        Called with the number of completed listeners and their total.

    Returns
    -------
    DiscriminationResult, IdentificationResult or AdaptationResult
        The result of the experiment that `inputs` hold. Its static type has the tables of all of them.

    Raises
    ------
    InputError
        If the input or an option is invalid, or `output` holds a different run.

    Examples
    --------
    >>> trials = cpbatch.simulate_discrimination(4).trials
    >>> result = cpbatch.run(trials, cpbatch.Settings(max_peaks=1))
    >>> result.fits["peaks"].to_list()
    [0, 1, 0, 1, 0, 1, 0, 1]
    """
    if output is not None:
        metadata = run_to_folder(
            inputs,
            output,
            settings,
            reading=reading,
            overwrite=overwrite,
            jobs=jobs,
            scheduler=scheduler,
            report=report,
            axis=axis,
            progress=progress,
        )
        return load_result(output, metadata)
    jobs, study = resolve_jobs(jobs), open_study(inputs, settings, reading, EXPERIMENTS)
    tables = analyse_in_memory(study, jobs, scheduler, progress)
    return cast(AnyResult, study.experiment.result_class(study.record.with_axis(axis), **tables))


@add_fork_guard
def run_to_folder(
    inputs: Inputs,
    output: DirectoryPath,
    settings: Settings | None = None,
    *,
    reading: Reading | None = None,
    overwrite: bool = False,
    jobs: int | None = None,
    shard: str | None = None,
    scheduler: str | None = None,
    report: bool = True,
    axis: str | None = None,
    progress: ProgressCallback = ignore_progress,
) -> RunMetadata:
    """Analyse `inputs` as `run` does, and save the results without loading them.

    Memory therefore does not limit the cohort size.

    Parameters
    ----------
    inputs : path, table or sequence of them
        Files, directories, globs, or Polars, pandas or Arrow tables.
    output : path
        The result directory. A repeated call computes only the missing chunks.
    settings : Settings, optional
        The options that affect numerical results.
    reading : Reading, optional
        The options for reading `inputs`.
    overwrite : bool, default False
        Whether to replace a different run in `output`.
    jobs : int, optional
        The number of cores. Default: all that the process may use.
    shard : str, optional
        "I/N" to analyse shard I of N, from 0, or "auto" for a Slurm array's task. `merge` combines the shards.
    scheduler : str, optional
        The address of a Dask scheduler whose workers analyse the chunks.
    report : bool, default True
        Whether to write `report.html` in `output`.
    axis : str, optional
        The name and unit of the continuum in figures and text, such as "VOT (ms)".
    progress : callable, optional
        Called with the number of completed listeners and their total.

    Returns
    -------
    RunMetadata
        The contents of `run.json`.

    Raises
    ------
    InputError
        If the input or an option is invalid, or `output` holds a different run.

    Examples
    --------
    >>> trials = cpbatch.simulate_identification(6).trials
    >>> for shard in ("0/2", "1/2"):
    ...     _ = cpbatch.run_to_folder(trials, "results", shard=shard)
    >>> cpbatch.merge("results", report=False)
    >>> cpbatch.load("results")
    <IdentificationResult of 6 listeners>
    """

    def open_study_with_axis() -> Study:
        study = open_study(inputs, settings, reading, EXPERIMENTS)
        return replace(study, record=study.record.with_axis(axis))

    return run_job(
        ResultDirectory(Path(output)),
        open_study_with_axis,
        create_run_finalizer(report),
        overwrite=overwrite,
        jobs=resolve_jobs(jobs),
        shard=shard,
        scheduler=scheduler,
        progress=progress,
    )


def create_run_finalizer(report: bool) -> Finalizer:
    """Return the finalizer that runs the cohort steps and, if `report` is true, writes the report."""
    return Finalizer(_finish_cohort, partial(_manage_report, report_enabled=report))


def _finish_cohort(
    parts: Mapping[str, pl.LazyFrame], metadata: RunMetadata, thread_pool: ThreadPool
) -> dict[str, pl.LazyFrame]:
    return COHORT_STEPS[metadata.experiment](parts, metadata.settings, thread_pool)


@contextmanager
def _manage_report(
    directory: ResultDirectory, metadata: RunMetadata, overwrite: bool, report_enabled: bool
) -> Iterator[None]:
    """Validate the report path on entry. On exit, write the report if `report_enabled` and the file is missing."""
    report_enabled = report_enabled and not metadata.settings.fit_only
    state = get_report_state(directory.report_path)
    if report_enabled and state is ReportState.FOREIGN:
        raise InputError(
            t"{directory.report_path} was not written by cpbatch. Move it, or add {Option('report', False)}."
        )
    if state is ReportState.EDITED and not overwrite and not directory.is_finished(metadata):
        raise InputError(
            f"{directory.report_path} has been edited, and would stand beside another run's tables. Move it."
        )
    yield
    directory.set_axis_label(metadata.axis)
    if report_enabled and not directory.report_path.exists():
        write_report(directory.path)


@add_fork_guard
def status(folder: DirectoryPath) -> Status:
    """Return the completion status of a run or power study.

    Parameters
    ----------
    folder : path
        A result directory.

    Returns
    -------
    Status
        The numbers of completed and missing listeners, and the missing shards.

    Raises
    ------
    InputError
        If `folder` holds no run.
    """
    return read_status(ResultDirectory(Path(folder)))


@add_fork_guard
def merge(folder: DirectoryPath, *, jobs: int | None = None, report: bool = True) -> None:
    """Merge the shards of a run or power study, run the cohort steps, and write the results.

    Parameters
    ----------
    folder : path
        A result directory.
    jobs : int, optional
        The number of cores. Default: all that the process may use.
    report : bool, default True
        Whether to write `report.html`.

    Raises
    ------
    InputError
        If a shard is missing.
    """
    merge_shards(ResultDirectory(Path(folder)), partial(_select_finalizer, report=report), resolve_jobs(jobs))


def _select_finalizer(metadata: RunMetadata, report: bool) -> Finalizer:
    return POWER_FINALIZER if metadata.power else create_run_finalizer(report)


@add_fork_guard
def load(folder: DirectoryPath) -> AnyResult:
    """Load the results of a finished run, from this or an earlier release.

    Parameters
    ----------
    folder : path
        A result directory.

    Returns
    -------
    DiscriminationResult, IdentificationResult, AdaptationResult or RelationResult
        The result that was saved. Its static type has the tables of all of them.

    Raises
    ------
    InputError
        If `folder` holds no finished run, or a table fails its checksum.
    """
    return load_result(folder)


@add_fork_guard
def summarise(folder: DirectoryPath, verbose: bool = True) -> str:
    """Return the summary of a finished run or power study, without loading its largest tables.

    Parameters
    ----------
    folder : path
        A result directory.
    verbose : bool, default True
        Whether to append the detail tables to the findings.

    Returns
    -------
    str
        The text that the command prints.

    Raises
    ------
    InputError
        If `folder` holds no finished run, or a table fails its checksum.
    """
    metadata = ResultDirectory(Path(folder)).read_finished_run()
    if metadata and metadata.power:
        return load_power(folder).summary()
    return open_result_directory(folder).result.summary(verbose)
