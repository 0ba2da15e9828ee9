"""Public functions that relate discrimination to identification results, and simulate both tasks."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from cpbatch.api.run import DirectoryPath, create_run_finalizer
from cpbatch.execution.allocation import resolve_jobs
from cpbatch.execution.job import ProgressCallback, ignore_progress
from cpbatch.execution.persistence import run_job
from cpbatch.execution.runner import run_job_in_memory
from cpbatch.experiments.identification.simulation import simulate_identification
from cpbatch.experiments.registry import load_result, open_result_directory
from cpbatch.experiments.relation.analysis import RelationJob, create_relation_job
from cpbatch.experiments.relation.cohort import MEASURES, analyse_cohort
from cpbatch.experiments.relation.result import RelationResult
from cpbatch.experiments.relation.simulation import BothTasks, simulate_pair_trials
from cpbatch.fork_guard import add_fork_guard
from cpbatch.reporting.result import ReportSource, Result
from cpbatch.settings import Settings, Task
from cpbatch.stats.multiplicity import validate_primary_measures
from cpbatch.storage.result_directory import ResultDirectory


@add_fork_guard
def relate(
    labels: Result | DirectoryPath,
    pairs: Result | DirectoryPath,
    *,
    output: DirectoryPath | None = None,
    compare: str | Sequence[str] = (),
    covariate: str | Sequence[str] = (),
    measure: str | Sequence[str] = (),
    distance: float | None = None,
    seed: int = 0,
    overwrite: bool = False,
    jobs: int | None = None,
    report: bool = True,
    axis: str | None = None,
    progress: ProgressCallback = ignore_progress,
) -> RelationResult:
    """Test whether discrimination follows the prediction from the same listeners' labelling.

    Parameters
    ----------
    labels : IdentificationResult or path
        The identification result, or its directory.
    pairs : DiscriminationResult or path
        The discrimination result, or its directory.
    output : path, optional
        A directory in which to save the results too.
    compare : str or sequence of str, optional
        One or two columns whose levels are tested for differences.
    covariate : str or sequence of str, optional
        Numeric columns to which each measure is related.
    measure : str or sequence of str, optional
        The primary measures, among "categoricity", "advantage" and "excess". Default: all three.
    distance : float, optional
        The distance between the two stimuli of a pair, if `pairs` does not record it.
    seed : int, default 0
        The seed of all random numbers.
    overwrite : bool, default False
        Whether to replace a different run in `output`.
    jobs : int, optional
        The number of cores. Default: all that the process may use.
    report : bool, default True
        Whether to write `report.html` in `output`.
    axis : str, optional
        The name and unit of the continuum in figures and text, such as "VOT (ms)".
    progress : callable, optional
        Called with the number of completed listeners and their total.

    Returns
    -------
    RelationResult
        The categoricity of each listener and group.

    Raises
    ------
    InputError
        If an option is invalid, or the two results are incompatible.

    Examples
    --------
    >>> tasks = cpbatch.simulate_both(6)
    >>> cpbatch.relate(cpbatch.run(tasks.labelling), cpbatch.run(tasks.discrimination))
    <RelationResult of 6 listeners>
    """
    settings = Settings(seed=seed, compare=compare, covariate=covariate, measure=measure)
    validate_primary_measures(settings, [measure.name for measure in MEASURES])
    jobs = resolve_jobs(jobs)
    results_by_name = {"the first result": labels, "the second result": pairs}

    def open_job() -> RelationJob:
        sources = [
            ReportSource.from_result(task_result)
            if isinstance(task_result, Result)
            else open_result_directory(task_result)
            for task_result in results_by_name.values()
        ]
        names = [
            name if isinstance(task_result, Result) else str(task_result)
            for name, task_result in results_by_name.items()
        ]
        job = create_relation_job(sources, names, settings, distance)
        return replace(job, record=job.record.with_axis(axis))

    if output is None:
        job = open_job()
        return RelationResult(job.record, **run_job_in_memory(job, analyse_cohort, jobs, None, progress))
    metadata = run_job(
        ResultDirectory(Path(output)),
        open_job,
        create_run_finalizer(report),
        overwrite=overwrite,
        jobs=jobs,
        shard=None,
        scheduler=None,
        progress=progress,
    )
    return load_result(output, metadata)


@add_fork_guard
def simulate_both(
    listeners: int = 24,
    *,
    positions: int = 11,
    distance: int = 2,
    repetitions: int = 20,
    labels: Iterable[str] = ("b", "p"),
    width: float = 25.0,
    task: Task = "ax",
    categoricity: float = 0.7,
    baseline: float = 0.2,
    seed: int = 0,
) -> BothTasks:
    """Simulate identification and discrimination trials of the same listeners.

    Parameters
    ----------
    listeners : int, default 24
        The number of listeners, who are drawn as in `simulate_identification`.
    positions : int, default 11
        The number of stimuli on the continuum.
    distance : int, default 2
        The number of steps between the two stimuli of a pair. Every such pair is tested.
    repetitions : int, default 20
        The number of trials of each stimulus and each pair.
    labels : iterable of str, default ("b", "p")
        The labels, by ascending position.
    width : float, default 25
        The width of the typical labelling curve, in percent of the continuum.
    task : {"ax", "abx", "oddity", "4iax"}, default "ax"
        The discrimination task.
    categoricity : float, default 0.7
        The typical proportion of label changes that are detected.
    baseline : float, default 0.2
        The typical performance without labels, as a proportion of the range from chance to 1.
    seed : int, default 0
        The seed of all random numbers.

    Returns
    -------
    BothTasks
        The trials of both tasks, and the true parameters.

    Raises
    ------
    InputError
        If a value is out of range.
    """
    identification = simulate_identification(
        listeners, positions=positions, repetitions=repetitions, labels=labels, width=width, seed=seed
    )
    return simulate_pair_trials(identification, distance, repetitions, task, categoricity, baseline, seed)
