"""Execution of a job's chunks on local threads or a Dask cluster."""

from collections.abc import Generator, Mapping, Sequence
from contextlib import closing

import polars as pl
from joblib import Parallel, delayed

from cpbatch.execution.dask_cluster import run_on_cluster
from cpbatch.execution.job import ChunkTask, Job, ProgressCallback, SaveChunk, ignore_progress
from cpbatch.execution.stores import MemoryStore, PartStore
from cpbatch.execution.study import Study
from cpbatch.experiments.base import CohortStep
from cpbatch.io.input_changes import detect_input_changes, validate_inputs_unchanged
from cpbatch.numeric.parallel import ThreadPool


def analyse_in_memory(
    study: Study, jobs: int, scheduler: str | None = None, progress: ProgressCallback = ignore_progress
) -> dict[str, pl.DataFrame]:
    """Run the chunks and cohort steps of `study` in memory, and return the result tables."""
    return run_job_in_memory(study, study.experiment.finish_cohort, jobs, scheduler, progress)


def run_job_in_memory(
    job: Job, finish_cohort: CohortStep, jobs: int, scheduler: str | None, progress: ProgressCallback
) -> dict[str, pl.DataFrame]:
    """Run all chunks of `job`, apply `finish_cohort`, and return the collected tables."""
    store = MemoryStore()
    run_missing_chunks(job, range(job.record.listeners), store, jobs, scheduler, progress)
    tables = finish_cohort(store.scan_tables(), job.record.settings, ThreadPool(jobs))
    return {name: table.collect() for name, table in tables.items()}


def run_missing_chunks(
    job: Job,
    listener_range: range,
    store: MemoryStore | PartStore,
    jobs: int,
    scheduler: str | None,
    progress: ProgressCallback,
) -> None:
    """Compute and save the chunks of `listener_range` that are missing from `store`."""

    def save_chunk(chunk: range, tables: Mapping[str, pl.DataFrame]) -> None:
        validate_inputs_unchanged(job.watched_files)
        store.save_chunk(chunk, tables)

    gaps = store.find_gaps(listener_range)
    completed_count = len(listener_range) - sum(map(len, gaps))
    progress(completed_count, len(listener_range))
    if scheduler is None:
        completed_chunks = _run_on_threads(job, job.split_into_chunks(gaps, job.chunk_size), save_chunk, jobs)
    else:
        completed_chunks = run_on_cluster(job, gaps, save_chunk, scheduler)
    with detect_input_changes(job.watched_files), closing(completed_chunks):
        for chunk in completed_chunks:
            completed_count += len(chunk)
            progress(completed_count, len(listener_range))


def _run_on_threads(job: Job, chunks: Sequence[range], save_chunk: SaveChunk, jobs: int) -> Generator[range]:
    """Run `chunks` on `jobs` threads, and yield each once it is saved."""

    def run_chunk(chunk: range, task: ChunkTask, thread_pool: ThreadPool) -> range:
        save_chunk(chunk, task(thread_pool))
        return chunk

    # Run one chunk per thread for the largest multiple of `jobs`. The remaining chunks divide the threads among them.
    split_index = len(chunks) - len(chunks) % jobs
    for chunk_group in filter(None, (chunks[:split_index], chunks[split_index:])):
        thread_count = min(jobs, len(chunk_group))
        calls = (
            delayed(run_chunk)(chunk, task, ThreadPool(jobs // thread_count))
            for chunk, task in job.create_tasks(chunk_group)
        )
        yield from Parallel(thread_count, backend="threading", batch_size=1, return_as="generator_unordered")(calls)
