"""The interface between an experiment and the experiment-independent code."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path
from typing import Any

import polars as pl

from cpbatch.io.dataset import ColumnMapping, Dataset
from cpbatch.io.options import Reading
from cpbatch.io.source_table import SourceTable
from cpbatch.numeric.parallel import ThreadPool
from cpbatch.reporting.result import Result
from cpbatch.settings import Settings
lazy from cpbatch.benchmark.result import Benchmark
lazy from cpbatch.power.planning import PowerPlanner
lazy from cpbatch.storage.simulation import Simulation

type ChunkStep = Callable[[pl.DataFrame, Settings, ThreadPool], dict[str, pl.DataFrame]]
type CohortStep = Callable[[Mapping[str, pl.LazyFrame], Settings, ThreadPool], dict[str, pl.LazyFrame]]
# `dataclass` evaluates field annotations, which would resolve the lazy imports. It does not evaluate type aliases.
type CohortSimulator = Callable[[int, int], Simulation]
type PowerPlannerGetter = Callable[[], PowerPlanner[Any]]
type BenchmarkRunner = Callable[[BenchmarkContext], Benchmark]


class MatchLevel(IntEnum):
    """The degree to which a table matches an experiment. The highest level is selected; a tie requires --experiment."""

    NONE = 0
    PARTIAL = 1  # Some of the required columns are present, but not all.
    POSSIBLE = 2
    LIKELY = 3
    CERTAIN = 4


@dataclass(frozen=True, kw_only=True)
class Experiment:
    """An experiment's declarations and callbacks. Each experiment's `experiment.py` defines one instance.

    The simulator, the power planner and the benchmark are lambdas over lazy imports, so that a run loads none of them.
    """

    name: str
    options: Collection[str]  # The `Settings` fields used in addition to the common ones.
    columns: Mapping[str, Collection[str]]  # Non-key columns of each result table, by table name.
    optional_columns: tuple[str, ...]  # Columns of the clean table that `check` drops if they are all null.
    match_table: Callable[[SourceTable], MatchLevel]
    map_columns: Callable[[SourceTable], ColumnMapping]
    # Builds the clean table, ordered within each listener, from input rows and the key column names.
    clean_trials: Callable[[pl.DataFrame, list[str]], pl.DataFrame]
    # Returns the description of the clean table that `check` prints.
    describe_input: Callable[[pl.DataFrame, Settings], Iterable[str]]
    get_chunk_size: Callable[[Settings], int]
    # Computes one chunk's rows of each result table from its clean table.
    analyse_chunk: ChunkStep
    # Computes the final result tables from the lazily concatenated chunk tables.
    finish_cohort: CohortStep
    result_class: type[Result]  # Holds the result tables, and builds the summary and the report.
    # Simulates the default design from a listener count and a seed.
    simulate_cohort: CohortSimulator
    get_power_planner: PowerPlannerGetter | None = None  # None if `power` is unsupported.
    run_benchmark: BenchmarkRunner | None = None  # None if `benchmark` is unsupported.
    comparable_columns: tuple[str, ...] = ()  # Role columns that --compare accepts; each is constant within a listener.
    list_measures: Callable[[Settings], Sequence[str]] = lambda settings: ()  # The names that --measure accepts.
    # Validates the settings, and loads any file that they reference.
    prepare_settings: Callable[[Settings], Settings] = lambda settings: settings
    # Adds to the settings the properties of the whole input that every chunk needs.
    resolve_settings: Callable[[Settings, Reading, Dataset], Settings] = lambda settings, reading, dataset: settings
    # Resolves settings from the listener metadata. `check` skips it, since it may require an option of `run`.
    resolve_run_settings: Callable[[Settings, pl.DataFrame], Settings] = lambda settings, listener_metadata: settings
    # Returns the input columns that a --formula names.
    find_formula_columns: Callable[[str], list[str]] = lambda formula: []
    # Returns a --formula with its columns renamed by a mapping.
    rename_formula_columns: Callable[[str, Mapping[str, str]], str] = lambda formula, new_names: formula
    # Returns the column that is used if --item is not given, or None, and the dataset with a note on that choice.
    detect_item_column: Callable[[Settings, Dataset], tuple[str | None, Dataset]] = lambda settings, dataset: (
        None,
        dataset,
    )
    # Returns the mask of a table's rows that are exempt from a --where condition on the given column.
    select_exempt_rows: Callable[[SourceTable, str], pl.Expr] = lambda table, column: pl.lit(False)

    @property
    def reserved_columns(self) -> frozenset[str]:
        """The result column names, which input columns must not reuse."""
        return frozenset().union(*self.columns.values())


@dataclass(frozen=True)
class BenchmarkContext:
    """The arguments of `cpbatch.run_benchmark`, resolved, with the experiment that the file at `path` holds."""

    experiment: Experiment
    path: Path
    jobs: int
    settings: Settings
    rivals: bool = False
    full: bool = False
