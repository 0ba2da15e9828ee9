"""Planning and execution of a power study, in memory or into a result directory."""

import itertools
import json
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, fields, replace
from functools import partial
from pathlib import Path
from typing import Any, TypedDict

import numpy as np
import polars as pl

from cpbatch.errors import InputError, Option, format_cli_flag
from cpbatch.execution.allocation import resolve_jobs
from cpbatch.execution.job import ChunkTask, Job, ProgressCallback, ignore_progress
from cpbatch.execution.persistence import run_job
from cpbatch.execution.runner import run_job_in_memory
from cpbatch.experiments.base import Experiment
from cpbatch.io.options import Reading
from cpbatch.numeric.parallel import ThreadPool
from cpbatch.power import comparisons
from cpbatch.power.cohorts import CohortSpec, SimulationParameters
from cpbatch.power.planning import PilotEstimate, PowerPlan, PowerPlanner
from cpbatch.power.result import POWER_FINALIZER, POWER_TABLES, Power, create_power_result
from cpbatch.power.table import SIMULATION_COLUMN
from cpbatch.settings import Settings, validate_integer
from cpbatch.storage.result_directory import ResultDirectory
from cpbatch.storage.run_metadata import RunMetadata

_MAX_DESIGNS, _MAX_SIMULATIONS, _MAX_LISTENERS = 200, 100_000, 10_000
_STUDY_OPTIONS = ("simulations", "measures", "versus", "within", "settings", "seed")
# The `Settings` fields that refer to columns of a run's input or results, which simulated cohorts do not have.
_COLUMN_SETTINGS = ("by", "compare", "covariate", "exclude", "item", "formula", "trial_columns")

# The values of one dimension of the design grid. None or an empty iterable selects the default.
type GridValues = int | Iterable[int] | None


class StudyOptions(TypedDict, total=False):
    """The keyword arguments of every `power_*` function, described in `power_discrimination`."""

    simulations: int | None
    measures: str | Sequence[str] | None
    versus: Mapping[str, Any] | None
    within: float | None
    settings: Settings | None
    seed: int
    overwrite: bool
    jobs: int | None
    scheduler: str | None
    progress: ProgressCallback


@dataclass(frozen=True)
class PowerStudy(Job):
    """A power study as a job.

    Designs are interleaved, which balances the load across shards and stabilises the remaining-time estimate.
    """

    planner: PowerPlanner[Any]
    plan: PowerPlan[Any]
    record: RunMetadata
    input_paths = watched_files = ()

    @property
    def chunk_size(self) -> int:
        return max(int(1000 / self.planner.estimate_milliseconds(self.plan)), 1)

    def create_tasks(self, chunks: Sequence[range]) -> Iterator[tuple[range, ChunkTask]]:
        return ((chunk, partial(_simulate_chunk, self.planner, self.plan, chunk)) for chunk in chunks)


def _simulate_chunk(
    planner: PowerPlanner[Any], plan: PowerPlan[Any], chunk: range, thread_pool: ThreadPool
) -> dict[str, pl.DataFrame]:
    simulate_outcomes = (
        partial(comparisons.simulate_comparisons, planner) if plan.measures else planner.simulate_outcomes
    )
    tables, design_count = [], len(plan.designs)
    for first_index in chunk[:design_count]:
        design = plan.designs[first_index % design_count]
        simulation_indices = [n // design_count for n in range(first_index, chunk.stop, design_count)]
        keys = {**design, "trials": planner.count_trials(design, 1)}
        outcomes = simulate_outcomes(plan, design, simulation_indices, thread_pool).cast(
            {"listeners": pl.Int64, SIMULATION_COLUMN: pl.Int64}
        )
        tables.append(outcomes.select(*(pl.lit(value, pl.Int64).alias(name) for name, value in keys.items()), pl.all()))
    return {"simulations": pl.concat(tables)}


def load_planner(experiment: Experiment) -> PowerPlanner[Any]:
    """Return the power planner of `experiment`, or raise `InputError` if it has none."""
    if experiment.get_power_planner is None:
        raise InputError(f"There is no power analysis for {experiment.name} experiments.")
    return experiment.get_power_planner()


def get_option_names(experiment: Experiment) -> set[str]:
    """Return the names of the options that `plan_study` accepts for `experiment`."""
    planner = load_planner(experiment)
    parameter_names = (field.name for field in fields(planner.parameter_class))
    return {*_STUDY_OPTIONS, *planner.default_grid, *parameter_names, *experiment.options}


def plan_study(
    experiment: Experiment,
    options: Mapping[str, Any],
    pilot: PilotEstimate | None = None,
    pilot_fingerprint: str = "",
) -> PowerStudy:
    """Validate `options` and create the study. Options that are None take their defaults.

    `pilot_fingerprint` is the fingerprint of the run from which `pilot` was estimated.
    """
    planner = load_planner(experiment)
    options = {name: value for name, value in options.items() if value is not None}
    if invalid_names := sorted(options.keys() - get_option_names(experiment)):
        raise InputError(t"{Option(invalid_names[0])} does not go with {experiment.name}. Leave it out.")
    overrides = {field.name: options[field.name] for field in fields(Settings) if field.name in options}
    settings = replace(options.get("settings", Settings()), **overrides)
    _validate_settings(settings, options.get("measures"))
    overrides["measure"] = options.get("measures") or settings.measure
    settings = replace(settings, **overrides)
    versus = options.get("versus", {} if settings.measure else None)
    cohort = CohortSpec.from_options(
        _resolve_parameters(planner, options, settings, pilot), versus, options.get("within")
    )
    if "settings" not in options:
        settings = replace(planner.adjust_settings(settings, cohort), **overrides)
    measures, primary_measures = [], []
    if len(cohort.group_parameters) > 1:
        measures = comparisons.select_measures(settings.measure, planner.list_measures(cohort, settings))
        primary_names = settings.measure or planner.list_primary_measures(cohort, settings)
        primary_measures = [name for name in measures if name in primary_names]
        settings = replace(settings, measure=measures if settings.measure else ())

    default_grid = {**planner.default_grid, **(pilot.design if pilot else {})}
    grid = {
        name: _parse_grid_values(name, options.get(name, ())) or _parse_grid_values(name, default_counts)
        for name, default_counts in default_grid.items()
    }
    group_sizes = [
        validate_integer("listeners", size, planner.min_listeners, _MAX_LISTENERS) for size in grid["listeners"]
    ]
    if math.prod(map(len, grid.values())) > _MAX_DESIGNS:
        raise InputError(f"That is {_MAX_DESIGNS + 1} designs or more; give at most {_MAX_DESIGNS}.")
    dimensions = {name: counts for name, counts in grid.items() if name != "listeners"}
    designs = [dict(zip(dimensions, values, strict=True)) for values in itertools.product(*dimensions.values())]
    for design in designs:
        planner.count_trials(design, max(group_sizes) * len(cohort.group_parameters))
    default_count = comparisons.DEFAULT_COMPARISON_SIMULATIONS if measures else planner.default_simulation_count
    simulation_count = validate_integer("simulations", options.get("simulations", default_count), 1, _MAX_SIMULATIONS)
    plan = PowerPlan(
        cohort=cohort,
        designs=designs,
        group_sizes=group_sizes,
        simulation_count=simulation_count,
        measures=measures,
        primary_measures=primary_measures,
        settings=settings,
    )
    return PowerStudy(planner, plan, _build_study_metadata(experiment, plan, grid, pilot_fingerprint))


def _validate_settings(settings: Settings, measures: str | Sequence[str] | None) -> None:
    """Raise `InputError` if a study cannot simulate `settings`, or if `measures` contradicts `settings.measure`."""
    if settings.fit_only:
        raise InputError(t"Power needs settings that make tests. Leave out {Option('fit_only')}.")
    for name in _COLUMN_SETTINGS:
        if getattr(settings, name) not in (None, ()):
            raise InputError(
                t"Power can't simulate {Option(name)}. Leave it out, or run the analysis on simulated cohorts."
            )
    if measures and settings.measure and set(settings.measure) != set(Settings(measure=measures).measure):
        raise InputError(
            t"{Option('measures')} differs from the setting {Option('measure')}. Give only one of the two."
        )


def _parse_grid_values(name: str, values: Any) -> list[int]:
    """Return the sorted distinct counts in `values`, which is one count or an iterable of them, for option `name`."""
    counts = values if np.iterable(values) and not isinstance(values, str) else [values]
    return sorted({validate_integer(name, count, 1, 10**6) for count in counts})


def _resolve_parameters(
    planner: PowerPlanner[Any], options: Mapping[str, Any], settings: Settings, pilot: PilotEstimate | None
) -> SimulationParameters:
    """Return the simulation parameters from `pilot` or `options`.

    A field that is also in `settings`, such as the chance rate, takes its value from `settings`.
    """
    names = [field.name for field in fields(planner.parameter_class)]
    explicit_options = {name: options[name] for name in names if name in options}
    if pilot is None:
        return planner.build_parameters(
            explicit_options | {name: getattr(settings, name) for name in names if hasattr(settings, name)}
        )
    if "task" in options:
        explicit_options["task"] = options["task"]
    if explicit_options:
        raise InputError(
            t"{Option(next(iter(explicit_options)))} does not go with a result folder, which gives the effect."
        )
    return pilot.parameters


def _build_study_metadata(
    experiment: Experiment, plan: PowerPlan[Any], grid: Mapping[str, Sequence[int]], pilot_fingerprint: str
) -> RunMetadata:
    first_options, second_options = plan.cohort.group_parameters[0].options, plan.cohort.group_parameters[-1].options
    versus = [
        f"{format_cli_flag(name)[2:]}={value}" for name, value in second_options.items() if value != first_options[name]
    ]
    options = {
        "experiment": experiment.name,
        **grid,
        **first_options,
        "versus": versus,
        "within": plan.cohort.within_correlation,
        "measures": plan.measures,
        "primary_measures": plan.primary_measures,
        "simulations": plan.simulation_count,
    }
    planner = load_planner(experiment)
    table_spec = comparisons.build_comparison_spec(planner, plan) if plan.measures else planner.build_table_spec(plan)
    power_metadata = {"options": options, "assumption": plan.cohort.describe_effect(), "terms": asdict(table_spec)}
    return RunMetadata(
        experiment=experiment.name,
        settings=plan.settings,
        reading=Reading(),
        inputs=(),
        input_hash=pilot_fingerprint,
        naming_hash="",
        listeners=len(plan.designs) * plan.simulation_count,
        rows={},
        skipped={},
        notes=(),
        tables=POWER_TABLES,
        power=json.loads(json.dumps(power_metadata)),  # The JSON round trip makes it equal to the stored copy.
    )


def run_study(
    create_study: Callable[[dict[str, Any]], PowerStudy],
    output: str | os.PathLike[str] | None,
    *,
    overwrite: bool = False,
    jobs: int | None = None,
    scheduler: str | None = None,
    progress: ProgressCallback = ignore_progress,
    **options: Any,
) -> Power:
    """Run the study returned by `create_study(options)`. The other parameters are those of `cpbatch.run`."""
    if output is not None:
        metadata = save_study(
            create_study, output, overwrite=overwrite, jobs=jobs, scheduler=scheduler, progress=progress, **options
        )
        return create_power_result(
            *ResultDirectory(Path(output)).read_results(expect_power=True, expected_run=metadata)
        )
    study = create_study(options)
    tables = run_job_in_memory(
        study,
        lambda parts, _, thread_pool: POWER_FINALIZER.build_tables(parts, study.record, thread_pool),
        resolve_jobs(jobs),
        scheduler,
        progress,
    )
    return create_power_result(study.record, tables)


def save_study(
    create_study: Callable[[dict[str, Any]], PowerStudy],
    output: str | os.PathLike[str],
    *,
    overwrite: bool = False,
    jobs: int | None = None,
    shard: str | None = None,
    scheduler: str | None = None,
    progress: ProgressCallback = ignore_progress,
    **options: Any,
) -> RunMetadata:
    """Run the study, or one `shard` of it, into the directory `output`. Return its metadata."""
    return run_job(
        ResultDirectory(Path(output)),
        lambda: create_study(options),
        POWER_FINALIZER,
        overwrite=overwrite,
        jobs=resolve_jobs(jobs),
        shard=shard,
        scheduler=scheduler,
        progress=progress,
    )
