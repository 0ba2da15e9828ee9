"""Power analysis for identification designs. Locations and widths are in percent of the continuum.

Groups are estimated and compared by the population model, directly from the simulated counts. Unlike a run, a study
keeps the few guessers whose responses are `reversed` by chance.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import polars as pl

from cpbatch.errors import InputError, Option
from cpbatch.experiments.identification.cohort.estimates import LOWER, UPPER, BoundaryPopulation
from cpbatch.experiments.identification.cohort.group_statistics import PRIMARY_MEASURES, PROPORTION
from cpbatch.experiments.identification.diagnostics import MIN_POSITIONS
from cpbatch.experiments.identification.pilot import calibrate_pilot
from cpbatch.experiments.identification.simulated_fits import fit_responses, simulate_responses
from cpbatch.experiments.identification.simulation import IdentificationParameters
from cpbatch.formatting import format_count
from cpbatch.numeric.arrays import Integers
from cpbatch.numeric.parallel import ThreadPool
from cpbatch.power.cohorts import GROUP_COLUMN, CohortSpec, RandomStreams
from cpbatch.power.comparisons import compare_simulated_listeners
from cpbatch.power.planning import DesignPoint, PowerPlan, PowerPlanner
from cpbatch.power.table import SIMULATION_COLUMN, PowerTableSpec
from cpbatch.settings import Settings
from cpbatch.stats.effects import Row, iter_comparison_rows

_MODEL_MEASURES = ("location", "consistency", "width", "lapse")
# The duration of one boundary's population model: a constant, and a term per unit and per position of a unit.
_MODEL_MILLISECONDS, _MILLISECONDS_PER_UNIT, _MILLISECONDS_PER_POSITION = 11, 0.2, 0.015
_PROPORTION_MILLISECONDS, _PROPORTION_MILLISECONDS_PER_UNIT = 4, 0.03
_LISTENER_MILLISECONDS = 3  # One listener's fit with intervals.


class _GroupDesign:
    """The rows of the population model's input, which are the same in every simulation of one design and size."""

    def __init__(self, units: pl.DataFrame, design: DesignPoint, settings: Settings) -> None:
        position = pl.DataFrame({"position": np.linspace(0, 100, design["positions"])})
        self._rows, self._repetitions = (
            units.join(position, how="cross", maintain_order="left_right"),
            design["repetitions"],
        )
        self._settings = replace(settings, compare=[GROUP_COLUMN] * (GROUP_COLUMN in units.columns))

    def fit_population(self, upper: Integers, thread_pool: ThreadPool) -> BoundaryPopulation:
        """Fit the model to the counts `upper`, with shape (unit, position)."""
        counts = upper.ravel()
        rows = self._rows.hstack([pl.Series(UPPER, counts), pl.Series(LOWER, self._repetitions - counts)])
        return BoundaryPopulation(rows, self._settings, thread_pool)


class IdentificationPlanner(PowerPlanner[IdentificationParameters]):
    parameter_class = IdentificationParameters
    default_grid = frozendict(positions=(9,), repetitions=(5, 10, 20), listeners=(20,))
    min_positions = MIN_POSITIONS
    log_measures = ("consistency", "width", "lapse")
    estimate_from_pilot = staticmethod(calibrate_pilot)

    def list_measures(self, cohort: CohortSpec[IdentificationParameters], settings: Settings) -> Sequence[str]:
        if len({parameters.labels for parameters in cohort.group_parameters}) > 1:
            raise InputError(t"{Option('versus')} labels: groups can be compared only if they have the same labels.")
        return [*_MODEL_MEASURES, PROPORTION.name]

    def list_primary_measures(self, cohort: CohortSpec[IdentificationParameters], settings: Settings) -> Sequence[str]:
        return PRIMARY_MEASURES

    def describe_subsets(self, plan: PowerPlan[IdentificationParameters]) -> str:
        boundary_count = len(plan.parameters.label_names) - 1
        return f"{boundary_count} boundaries" if boundary_count > 1 else ""

    def estimate_milliseconds(self, plan: PowerPlan[IdentificationParameters]) -> float:
        position_count = sum(design["positions"] for design in plan.designs) / len(plan.designs)
        unit_milliseconds = _MILLISECONDS_PER_UNIT + _MILLISECONDS_PER_POSITION * position_count
        unit_count, size_count = len(plan.cohort.group_parameters) * sum(plan.group_sizes), len(plan.group_sizes)
        milliseconds = 0.0 if plan.measures else _LISTENER_MILLISECONDS
        if PROPORTION.name in plan.measures:
            milliseconds += size_count * _PROPORTION_MILLISECONDS + unit_count * _PROPORTION_MILLISECONDS_PER_UNIT
        if plan.measures != [PROPORTION.name]:
            milliseconds += size_count * _MODEL_MILLISECONDS + unit_count * unit_milliseconds
        return milliseconds * (len(plan.parameters.label_names) - 1)

    def build_table_spec(self, plan: PowerPlan[IdentificationParameters]) -> PowerTableSpec:
        description = (
            f"Of {format_count(plan.simulation_count, 'simulated listener')} a design: detected is the share whose "
            "boundary is found (status ok). For those, the errors of location and width and the length of the "
            "location's 95% interval are medians, in percent of the continuum. Mean error is that of the "
            "population model's location, in as many simulated groups."
        )
        return PowerTableSpec(
            figures=["detected", "location_error", "location_interval", "width_error", "mean_error"],
            shares=["detected"],
            meaning=description,
            error="location_error",
            error_label="Median error of location (% of continuum)",
            by_size=False,
        )

    def simulate_outcomes(
        self,
        plan: PowerPlan[IdentificationParameters],
        design: DesignPoint,
        simulation_indices: Sequence[int],
        thread_pool: ThreadPool,
    ) -> pl.DataFrame:
        """Return one row per group size, simulation and boundary.

        Single-listener outcomes are the same for all sizes.
        """
        generators = (plan.create_rng(design, 0, index) for index in simulation_indices)
        responses = [simulate_responses(plan.parameters, 1, design, RandomStreams(rng, rng)) for rng in generators]
        fits, is_ok = (
            fit_responses(responses, design, plan.settings, thread_pool, fit_only=False),
            pl.col("status") == "ok",
        )
        listener_outcomes = fits.select(
            pl.Series(SIMULATION_COLUMN, np.repeat(simulation_indices, fits.height // len(simulation_indices))),
            "boundary",
            detected=is_ok.cast(pl.Float64),
            location_error=pl.when(is_ok).then((pl.col("location") - pl.col("true_location")).abs()),
            location_interval=pl.when(is_ok).then(pl.col("location_high") - pl.col("location_low")),
            width_error=pl.when(is_ok).then((pl.col("width") - pl.col("true_width")).abs()),
        )
        return pl.concat(
            listener_outcomes.select(
                pl.lit(group_size).alias("listeners"),
                pl.all(),
                pl.Series(
                    "mean_error",
                    _simulate_mean_errors(plan, design, group_size, simulation_indices, thread_pool),
                    pl.Float64,
                ),
            )
            for group_size in plan.group_sizes
        )

    def simulate_tests(
        self,
        plan: PowerPlan[IdentificationParameters],
        design: DesignPoint,
        group_size: int,
        simulation_indices: Sequence[int],
        thread_pool: ThreadPool,
    ) -> Iterator[tuple[int, Sequence[Row]]]:
        """Yield the simulation index and the tests, separately for each boundary."""
        units = pl.DataFrame(plan.cohort.build_key_columns(group_size))
        group_design = _GroupDesign(units, design, plan.settings)
        model_measures = [name for name in plan.measures if name in _MODEL_MEASURES]
        for index in simulation_indices:
            groups = plan.cohort.iter_group_streams(plan.create_rng(design, group_size, index))
            counts = [
                simulate_responses(parameters, group_size, design, streams).upper for parameters, streams in groups
            ]
            for upper in np.concatenate(counts).swapaxes(0, 1):
                tests: list[Row] = []
                if model_measures:
                    population = group_design.fit_population(upper, thread_pool)
                    for name in model_measures:
                        tests += iter_comparison_rows(population.measures[name], population.terms)
                if PROPORTION.name in plan.measures:
                    listeners = units.hstack([pl.Series("proportion", upper.mean(axis=1) / design["repetitions"])])
                    tests += compare_simulated_listeners(plan, design, group_size, index, listeners, [PROPORTION])
                yield index, tests


def _simulate_mean_errors(
    plan: PowerPlan[IdentificationParameters],
    design: DesignPoint,
    group_size: int,
    simulation_indices: Sequence[int],
    thread_pool: ThreadPool,
) -> list[float | None]:
    """Return the absolute error of the population model's location, for each simulation and boundary.

    It is None for a group whose curve is too flat to have a location.
    """
    parameters, errors = plan.parameters, []
    assert parameters.location is not None
    group_design = _GroupDesign(pl.DataFrame({"listener": np.arange(group_size)}), design, plan.settings)
    for simulation_index in simulation_indices:
        rng = plan.create_rng(design, group_size, simulation_index)
        counts = simulate_responses(parameters, group_size, design, RandomStreams(rng, rng)).upper
        for boundary_index, upper in enumerate(counts.swapaxes(0, 1)):
            location = group_design.fit_population(upper, thread_pool).measures["location"]
            true_location = parameters.location + boundary_index * 100 / len(parameters.label_names)
            errors.append(None if np.any(location.is_undefined) else abs(float(location.values[0]) - true_location))
    return errors


PLANNER = IdentificationPlanner()
