"""The validated input of `run` and `check`, and its division into chunks.

A chunk is a range of listener indices. Results are independent of the chunk boundaries.
"""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path

import numpy as np
import polars as pl
from joblib import Parallel, delayed

from cpbatch.execution.comparison_columns import resolve_comparison_columns
from cpbatch.execution.exclusion import resolve_exclusions
from cpbatch.execution.experiment_detection import reset_unused_settings, select_experiment
from cpbatch.execution.job import ChunkTask, Job, split_evenly
from cpbatch.execution.trial_columns import resolve_trial_columns
from cpbatch.experiments.base import ChunkStep, Experiment
from cpbatch.io.columns import infer_column_type
from cpbatch.io.dataset import Dataset, rename_reserved_columns, scan_and_validate
from cpbatch.io.files import Inputs, InputSources
from cpbatch.io.input_changes import WatchedFile, detect_input_changes, validate_inputs_unchanged
from cpbatch.io.missing_rates import MISSING_RATE
from cpbatch.io.options import Reading
from cpbatch.io.pipeline import read_trials
from cpbatch.io.run_length import RUN_LENGTH, RUN_START, encode_key_runs
from cpbatch.io.transforms.row_filters import apply_where_conditions
from cpbatch.numeric.parallel import ThreadPool
from cpbatch.settings import Settings
from cpbatch.stats.multiplicity import validate_primary_measures
from cpbatch.storage.ownership import compute_sha256
from cpbatch.storage.run_metadata import RunMetadata

_MAX_CHUNK_ROWS = 500_000
_READ_BATCH_ROWS = 1_000_000
# Temporary columns. The NUL prefix prevents collisions with input columns.
_LISTENER_INDEX, _METADATA_INDEX = "\0listener index", "\0metadata index"


def _count_rows(dataset: Dataset, listeners: range) -> int:
    return int(dataset.listeners["rows"][listeners.start : listeners.stop].sum())


def plan_chunks(dataset: Dataset, gaps: Sequence[range], max_listeners: int) -> list[range]:
    """Split `gaps` into chunks of nearly equal size, limited by `max_listeners` and `_MAX_CHUNK_ROWS`."""
    chunks = []
    for gap in gaps:
        chunk_count = max(-(-len(gap) // max_listeners), -(-_count_rows(dataset, gap) // _MAX_CHUNK_ROWS))
        chunks += split_evenly(gap, min(chunk_count, len(gap)))
    return chunks


def read_chunks(
    dataset: Dataset, experiment: Experiment, chunks: Sequence[range], thread_count: int = 1
) -> Iterator[tuple[range, pl.DataFrame]]:
    """Return an iterator of each chunk with its clean table, sorted by listener index.

    The tables include the typed --by columns and the listener metadata. Chunks are read in batches: lazily if
    `thread_count` is 1, and otherwise eagerly in parallel.
    """
    keys = dataset.keys
    listener_metadata = rename_reserved_columns(dataset.listener_metadata, experiment.reserved_columns)
    typed_keys = [infer_column_type(listener_metadata[key]).alias(f"\0by {key}") for key in keys[1:]]
    listener_metadata = (
        listener_metadata.with_columns(typed_keys)
        .join(dataset.listeners.select("listener").with_row_index(_LISTENER_INDEX), on="listener")
        .sort(_LISTENER_INDEX, *(column.name for column in typed_keys))
    )

    def read_batch(batch: list[range]) -> list[tuple[range, pl.DataFrame]]:
        batch_metadata = pl.concat(_slice_listeners(listener_metadata, chunk) for chunk in batch)
        clean_table = _sort_and_attach_metadata(
            experiment.clean_trials(dataset.collect_listeners(batch_metadata["listener"]), keys), batch_metadata, keys
        )
        return [(chunk, _slice_listeners(clean_table, chunk).drop(_LISTENER_INDEX)) for chunk in batch]

    batches: list[list[range]] = []
    row_count = _READ_BATCH_ROWS
    for chunk in chunks:
        if row_count >= _READ_BATCH_ROWS:
            batches.append([])
            row_count = 0
        batches[-1].append(chunk)
        row_count += _count_rows(dataset, chunk)
    if thread_count == 1 or len(batches) == 1:
        return chain.from_iterable(map(read_batch, batches))
    return chain.from_iterable(Parallel(thread_count, backend="threading")(map(delayed(read_batch), batches)))


def _slice_listeners(table: pl.DataFrame, listeners: range) -> pl.DataFrame:
    """Return the rows of `table`, which is sorted by listener index, that belong to `listeners`."""
    start, stop = table[_LISTENER_INDEX].to_numpy().searchsorted(np.array([listeners.start, listeners.stop], np.uint32))
    return table[start:stop]


def _sort_and_attach_metadata(
    clean_table: pl.DataFrame, listener_metadata: pl.DataFrame, keys: list[str]
) -> pl.DataFrame:
    """Return `clean_table` in the row order of `listener_metadata`, joined with its columns on `keys`."""
    # Joining runs of equal keys is several times faster than joining rows.
    runs = encode_key_runs(clean_table, keys)
    sorted_runs = runs.join(listener_metadata.with_row_index(_METADATA_INDEX), on=keys, nulls_equal=True).sort(
        _METADATA_INDEX, RUN_START
    )
    ranges = pl.int_ranges(RUN_START, pl.col(RUN_START) + pl.col(RUN_LENGTH), dtype=pl.UInt32)
    row_order = sorted_runs.select(_METADATA_INDEX, ranges.alias(RUN_START)).explode(RUN_START)
    metadata_columns = listener_metadata.with_columns(
        listener_metadata[f"\0by {key}"].alias(key) for key in keys[1:]
    ).drop(f"\0by {key}" for key in keys[1:])
    values = (
        clean_table.drop(keys) if sorted_runs[RUN_START].is_sorted() else clean_table.drop(keys)[row_order[RUN_START]]
    )
    metadata_columns = metadata_columns[row_order[_METADATA_INDEX]]
    return metadata_columns.select(keys).hstack(values).hstack(metadata_columns.drop(keys))


@dataclass(frozen=True)
class Study(Job):
    """The job that analyses the listeners of one dataset."""

    experiment: Experiment
    dataset: Dataset
    record: RunMetadata
    input_paths: list[Path]
    watched_files: list[WatchedFile]

    @property
    def chunk_size(self) -> int:
        return self.experiment.get_chunk_size(self.record.settings)

    def split_into_chunks(self, gaps: Sequence[range], max_size: int) -> list[range]:
        return plan_chunks(self.dataset, gaps, max_size)

    def create_tasks(self, chunks: Sequence[range]) -> Iterator[tuple[range, ChunkTask]]:
        for chunk, clean_table in read_chunks(self.dataset, self.experiment, chunks):
            yield chunk, partial(_analyse_chunk, self.experiment.analyse_chunk, clean_table, self.record.settings)


def _analyse_chunk(
    analyse_chunk: ChunkStep, clean_table: pl.DataFrame, settings: Settings, thread_pool: ThreadPool
) -> dict[str, pl.DataFrame]:
    """Return the tables of `analyse_chunk`, without `MISSING_RATE` in `input`, which may be read as input again."""
    tables = analyse_chunk(clean_table, settings, thread_pool)
    return tables | {"input": tables["input"].drop(MISSING_RATE)}


def open_study(
    inputs: Inputs, settings: Settings | None, reading: Reading | None, experiments: Mapping[str, Experiment]
) -> Study:
    """Return the study that `read_study` returns, with the settings resolved for a run."""
    study = read_study(inputs, settings, reading, experiments)
    resolved_settings = study.experiment.resolve_run_settings(study.record.settings, study.dataset.listener_metadata)
    return replace(study, record=replace(study.record, settings=resolved_settings))


def read_study(
    inputs: Inputs, settings: Settings | None, reading: Reading | None, experiments: Mapping[str, Experiment]
) -> Study:
    """Read and validate `inputs`, which must match one of `experiments`."""
    reading = reading or Reading()
    stimulus_files = [WatchedFile(Path(reading.stimuli))] if reading.stimuli and Path(reading.stimuli).is_file() else []
    sources = read_trials(inputs, reading, _list_named_columns(settings, experiments) if settings else ())
    with detect_input_changes(sources.watched_files):
        study = _build_study(sources, settings, reading, experiments)
    validate_inputs_unchanged([*stimulus_files, *sources.watched_files])
    return study


def _list_named_columns(settings: Settings, experiments: Mapping[str, Experiment]) -> list[str | None]:
    """Return the input columns that `settings` may name in any of `experiments`."""
    columns = [*settings.by, *settings.compare, *settings.covariate, settings.item]
    if settings.formula:
        columns += chain(*(experiment.find_formula_columns(settings.formula) for experiment in experiments.values()))
    return columns


def _build_study(
    sources: InputSources, settings: Settings | None, reading: Reading, experiments: Mapping[str, Experiment]
) -> Study:
    experiment = select_experiment(sources.tables, experiments)
    sources = apply_where_conditions(sources, experiment.select_exempt_rows, experiment.map_columns)
    population = getattr(settings, "population", None)
    population_files = [Path(population)] if isinstance(population, str | os.PathLike) else []
    settings = experiment.prepare_settings(reset_unused_settings(settings or Settings(), experiment))
    validate_primary_measures(settings, experiment.list_measures(settings))
    dataset = scan_and_validate(sources, experiment.map_columns, settings.by)
    settings, dataset = resolve_comparison_columns(settings, sources, experiment, dataset)
    settings, dataset = resolve_trial_columns(settings, sources, experiment, dataset)
    settings = resolve_exclusions(settings, experiment, dataset)
    settings = experiment.resolve_settings(settings, reading, dataset)
    stimulus_files = [Path(reading.stimuli)] if reading.stimuli else []
    metadata = RunMetadata(
        experiment=experiment.name,
        settings=settings,
        reading=reading,
        inputs=tuple(sources.digests),
        input_hash=_compute_input_hash(sources, stimulus_files),
        naming_hash=dataset.naming_digest,
        listeners=dataset.listeners.height,
        rows=dataset.row_counts,
        skipped=sources.skipped,
        notes=dataset.notes,
        tables=tuple(experiment.columns),
    )
    return Study(
        experiment, dataset, metadata, sources.paths + stimulus_files + population_files, sources.watched_files
    )


def _compute_input_hash(sources: InputSources, stimulus_files: list[Path]) -> str:
    """Return a SHA-256 digest of the contents of `sources` and `stimulus_files`, independent of source order."""
    digests = [*sorted(sources.digests.values()), *map(compute_sha256, stimulus_files)]
    return digests[0] if len(digests) == 1 else compute_sha256("".join(digests).encode())
