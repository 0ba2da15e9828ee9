"""The job that the runner executes to join an identification result with a discrimination result."""

import hashlib
import json
import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from numbers import Real

import numpy as np
import polars as pl

from cpbatch.errors import InputError, Option
from cpbatch.execution.comparison_columns import validate_levels
from cpbatch.execution.job import ChunkTask, Job
from cpbatch.experiments.discrimination import tables as discrimination
from cpbatch.experiments.identification import tables as identification
from cpbatch.experiments.identification.model import PARAMETERS
from cpbatch.experiments.relation import tables
from cpbatch.experiments.relation.matching import LABELS_ROW, PAIRS_ROW, TaskListeners, match_tasks
from cpbatch.experiments.relation.series_fits import SERIES_INDEX, RelationChunk, relate_chunk
from cpbatch.formatting import format_truncated_list
from cpbatch.io.missing_rates import MISSING_RATE
from cpbatch.io.options import Reading
from cpbatch.io.roles import normalise_name
from cpbatch.numeric.arrays import Integers
from cpbatch.reporting.result import ReportSource
from cpbatch.settings import CHANCE_RATES, Settings, Task
from cpbatch.storage.run_metadata import RELATION, RunMetadata
from cpbatch.storage.tables import ResultTables, add_interval_columns

_CHUNK_PAIRS, _CHUNK_LISTENERS = 100_000, 4000


@dataclass(frozen=True)
class RelationJob(Job):
    """The matched series of two results, divided into chunks by listener."""

    record: RunMetadata
    series: pl.DataFrame
    listener_offsets: Integers  # Index of each listener's first row in `series`, followed by the row count.
    # Keyed by `PAIRS_ROW`.
    pairs: pl.DataFrame
    peaks: pl.DataFrame
    # Keyed by `LABELS_ROW`.
    label_fits: pl.DataFrame
    labelling: pl.DataFrame
    input_paths = watched_files = ()

    @property
    def chunk_size(self) -> int:
        return max(1, min(_CHUNK_LISTENERS, _CHUNK_PAIRS * self.record.listeners // max(self.pairs.height, 1)))

    def create_tasks(self, chunks: Sequence[range]) -> Iterator[tuple[range, ChunkTask]]:
        return ((listener_range, self._create_task(listener_range)) for listener_range in chunks)

    def _create_task(self, listener_range: range) -> ChunkTask:
        start, stop = self.listener_offsets[[listener_range.start, listener_range.stop]].tolist()
        series = self.series[start:stop].with_row_index(SERIES_INDEX)
        valid_series = series.filter(status=tables.OK)

        def select_chunk_rows(table: pl.DataFrame, index_column: str, *extra_columns: str) -> pl.DataFrame:
            return (
                valid_series.select(SERIES_INDEX, index_column, *extra_columns)
                .join(table, on=index_column, maintain_order="left_right")
                .drop(index_column)
            )

        chunk = RelationChunk(
            series.drop(LABELS_ROW, PAIRS_ROW),
            select_chunk_rows(self.pairs, PAIRS_ROW, "distance"),
            select_chunk_rows(self.peaks, PAIRS_ROW),
            select_chunk_rows(self.label_fits, LABELS_ROW),
            select_chunk_rows(self.labelling, LABELS_ROW),
        )
        return lambda thread_pool: relate_chunk(chunk, self.record.settings)


def create_relation_job(
    sources: Sequence[ReportSource], names: Sequence[str], requested_settings: Settings, distance: float | None
) -> RelationJob:
    """Validate and match two results, and return the job that relates them.

    `sources` can be in either order, and `names` identifies them in messages. Only `compare`, `covariate`, `measure`
    and `seed` are taken from `requested_settings`. `distance` is for a discrimination result that stores none.
    """
    (label_source, labels_name), (pair_source, pairs_name) = sorted(
        zip(sources, names, strict=True),
        key=lambda source_and_name: isinstance(source_and_name[0].result, discrimination.DiscriminationResultTables),
    )
    label_result, pair_result = label_source.result, pair_source.result
    if not (
        isinstance(label_result, identification.IdentificationResultTables)
        and isinstance(pair_result, discrimination.DiscriminationResultTables)
    ):
        raise InputError(
            f"relate needs the results of an identification run and of a discrimination run, but {labels_name} holds "
            f"{label_result.record.experiment} and {pairs_name} holds {pair_result.record.experiment}."
        )
    if label_result.record.settings.fit_only:
        raise InputError(
            t"{labels_name} lacks the intervals that relate needs. Run it again without {Option('fit_only')}."
        )
    task, chance = _resolve_task_and_chance(pair_result.record.settings, pairs_name)
    distance_keys = ["distance"] if "distance" in pair_result.listeners else []
    pair_keys = ["listener", *pair_result.record.settings.by, *distance_keys]
    label_keys = ["listener", *label_result.record.settings.by]

    def collect_pair_rows(table: pl.LazyFrame, *columns: str) -> pl.DataFrame:
        return _collect_with_row_index(table, pair_result.listeners, pair_keys, PAIRS_ROW, columns)

    def collect_label_rows(table: pl.LazyFrame, *columns: str) -> pl.DataFrame:
        return _collect_with_row_index(table, label_result.listeners, label_keys, LABELS_ROW, columns)

    label_fits = collect_label_rows(
        label_result.fits.lazy(), *identification.BOUNDARY_COLUMNS, "status", *add_interval_columns(*PARAMETERS)
    )
    pair_task = _build_task_listeners(pairs_name, pair_result, discrimination.COLUMNS["listeners"], "discrimination")
    label_task = _build_task_listeners(labels_name, label_result, identification.COLUMNS["listeners"], "labelling")
    task_match = match_tasks(
        label_task,
        pair_task._replace(listeners=_resolve_distance(pair_result.listeners, distance, pairs_name)),
        label_fits,
    )
    settings = Settings(
        seed=requested_settings.seed,
        measure=requested_settings.measure,
        by=tuple(task_match.by),
        exclude=(*label_task.exclusion_reasons.values(), *pair_task.exclusion_reasons.values()),
        replicates=pair_result.record.settings.replicates,
        alpha=pair_result.record.settings.alpha,
        task=task,
        chance=chance,
        sigmoid=label_result.record.settings.sigmoid,
    )
    source_metadata = label_result.record, pair_result.record
    hash_input = json.dumps([*(task_metadata.fingerprint for task_metadata in source_metadata), distance])
    metadata = RunMetadata(
        experiment=RELATION,
        settings=_resolve_comparison_columns(
            settings, requested_settings, task_match.series.drop(LABELS_ROW, PAIRS_ROW)
        ),
        reading=Reading(),
        inputs=(labels_name, pairs_name),
        input_hash=hashlib.sha256(hash_input.encode()).hexdigest(),
        naming_hash="",
        listeners=task_match.series["listener"].n_unique(),
        rows={"used": sum(task_metadata.rows.get("used", 0) for task_metadata in source_metadata)},
        skipped={},
        notes=tuple(task_match.notes),
        tables=tuple(tables.COLUMNS),
        axis=label_result.record.axis or pair_result.record.axis,
    )
    peaks = discrimination.select_boundaries(pair_result.peaks, pair_keys)
    # An unreliably used label defines no boundary and is pooled with the adjacent label.
    valid_fits = label_fits.filter(status=tables.OK)
    return RelationJob(
        metadata,
        task_match.series,
        np.append(0, task_match.series["listener"].rle().struct.field("len").cum_sum()),
        collect_pair_rows(pair_source.lazy_tables["curves"], *discrimination.COUNT_COLUMNS),
        collect_pair_rows(peaks.lazy(), *add_interval_columns("location")),
        valid_fits,
        _compute_upper_proportions(
            collect_label_rows(label_source.lazy_tables["curves"], "position", "label", "n", "total"), valid_fits
        ),
    )


def _collect_with_row_index(
    table: pl.LazyFrame, listeners: pl.DataFrame, keys: list[str], index_column: str, columns: Sequence[str]
) -> pl.DataFrame:
    """Collect `columns` of `table`, with the index of the matching `listeners` row as `index_column`."""
    indexed_keys = listeners.lazy().select(keys).with_row_index(index_column)
    return (
        table.join(indexed_keys, on=keys, nulls_equal=True, maintain_order="left")
        .select(index_column, *columns)
        .collect()
    )


def _build_task_listeners(
    name: str, result: ResultTables, result_columns: Collection[str], task_name: str
) -> TaskListeners:
    by = result.record.settings.by
    if result.record.is_older_than("0.4.0") and result.listeners["excluded"].count():
        result_columns = set(result_columns) - {"excluded"}  # It is an input column.
    own_columns = {"listener", "distance", MISSING_RATE, *by, *result_columns}
    input_columns = [column for column in result.listeners.columns if column not in own_columns]
    reasons = {condition: f"{condition} in {task_name}" for condition in result.record.settings.exclude}
    return TaskListeners(name, result.listeners, by, input_columns, reasons)


def _resolve_task_and_chance(settings: Settings, result_name: str) -> tuple[Task | None, float]:
    """Return the task name and the standard chance rate that matches `settings.chance`.

    The chance rate determines the prediction. The task name is None unless `settings.task` has that chance rate.
    """
    for chance in CHANCE_RATES.values():
        if abs(chance - settings.chance) < 0.01:
            return settings.task if settings.task and CHANCE_RATES[settings.task] == chance else None, chance
    chance_option = Option("chance", settings.chance, f"{settings.chance:g}")
    raise InputError(
        t"{result_name} had {chance_option}, and labelling predicts only the tasks ax, abx, 4iax and oddity with three "
        t"sounds. If it is one of them, run it again with {Option('task')} and without {Option('chance')}."
    )


def _resolve_distance(listeners: pl.DataFrame, distance: float | None, result_name: str) -> pl.DataFrame:
    """Return `listeners` with missing distances set to `distance`, which may be None if no distance is missing."""
    stored_distance = pl.col("distance") if "distance" in listeners.columns else pl.lit(None, pl.Float64)
    is_missing = listeners.select((stored_distance.is_null() & (pl.col("trials") > 0)).any()).item()
    if distance is None and is_missing:
        raise InputError(
            t"{result_name} does not say how far apart a pair's two sounds are. Add {Option('distance')}, in the units "
            t"of the positions."
        )
    if distance is not None and not is_missing:
        raise InputError(t"{result_name} says how far apart its pairs are, so leave out {Option('distance')}.")
    if distance is not None and not (isinstance(distance, Real) and 0 < distance < math.inf):
        raise InputError(t"{Option('distance')} is {distance!r}; give a number above 0.")
    return listeners.with_columns(distance=stored_distance.fill_null(pl.lit(distance, pl.Float64)))


def _compute_upper_proportions(curves: pl.DataFrame, label_fits: pl.DataFrame) -> pl.DataFrame:
    """Return the proportion of responses above each boundary at each position.

    `curves` must list the labels of each position in continuum order.
    """
    upper_count = pl.col("n").cum_sum(reverse=True).over(LABELS_ROW, "position")
    proportions = curves.select(
        LABELS_ROW, "position", upper_label="label", trials="total", obtained=upper_count / pl.col("total")
    )
    boundaries = label_fits.select(LABELS_ROW, "boundary", "upper_label")
    return boundaries.join(proportions, on=[LABELS_ROW, "upper_label"], maintain_order="left_right").drop("upper_label")


def _resolve_comparison_columns(settings: Settings, requested_settings: Settings, series: pl.DataFrame) -> Settings:
    """Return `settings` with the requested `compare` and `covariate` resolved to columns of `series`."""
    available_columns = [name for name in series.columns if name not in ("listener", "status", "excluded")]
    valid_series = series.filter(status=tables.OK)

    def find_column(parameter: str, requested: str) -> str:
        for name in available_columns:
            if normalise_name(name) == normalise_name(requested):
                return name
        raise InputError(
            t"{Option(parameter, requested, requested)}: neither result has that column. They have "
            t"{format_truncated_list(available_columns)}."
        )

    compare = tuple(dict.fromkeys(find_column("compare", name) for name in requested_settings.compare))
    covariate = tuple(dict.fromkeys(find_column("covariate", name) for name in requested_settings.covariate))
    for name in compare:
        validate_levels(name, valid_series[name])
    for name in covariate:
        option = Option("covariate", name, name)
        if name in (*settings.by, "distance"):
            raise InputError(t"{option}: each of its values is analysed apart, so it can have no slope.")
        if not (valid_series[name].dtype.is_numeric() and valid_series[name].drop_nulls().n_unique() > 1):
            raise InputError(
                t"{option}: it must hold numbers in which listeners differ. If they were read as text, give "
                t"the discrimination run {option} too."
            )
    return replace(settings, compare=compare, covariate=covariate)
