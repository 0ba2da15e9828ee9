"""Power and precision analysis for adaptation designs."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import polars as pl

from cpbatch.errors import InputError, Option
from cpbatch.experiments.adaptation.fitting.fits import fit_models
from cpbatch.experiments.adaptation.inference.contrasts import (
    COMPARISON_MEASURES,
    add_talker_condition,
    compute_detection_measures,
    compute_longer_proportions,
    run_generalisation_tests,
)
from cpbatch.experiments.adaptation.input.trials import accumulate_exposure, select_test_trials
from cpbatch.experiments.adaptation.model import MODEL_PARAMETERS, UNIDENTIFIED_BY_LAPSE
from cpbatch.experiments.adaptation.simulation import (
    PAIRS_PER_BLOCK,
    AdaptationParameters,
    simulate_group,
    validate_design,
)
from cpbatch.experiments.adaptation.tables import AdaptationResultTables
from cpbatch.formatting import format_count
from cpbatch.numeric.parallel import ThreadPool
from cpbatch.power.cohorts import GROUP_COLUMN, CohortSpec
from cpbatch.power.comparisons import compare_simulated_listeners
from cpbatch.power.planning import DesignPoint, PilotEstimate, PowerPlan, PowerPlanner
from cpbatch.power.table import SIMULATION_COLUMN, PowerTableSpec
from cpbatch.settings import Settings, validate_integer
from cpbatch.stats.effects import Row

_MILLISECONDS_PER_BLOCK = 0.1  # For one listener.
_ERROR_COLUMNS = {f"{name}_error": name for name in MODEL_PARAMETERS["covariance"]}
_EFFECT_OPTIONS = Option("power_adaptation(noise=..., lapse=..., bias=...)", flag="--noise, --lapse and --bias")


class AdaptationPlanner(PowerPlanner[AdaptationParameters]):
    parameter_class = AdaptationParameters
    default_grid = frozendict(blocks=(1, 2, 4, 7), listeners=(16, 48))
    default_simulation_count = 25
    min_listeners = 4

    def estimate_from_pilot(self, result: AdaptationResultTables, directory: str) -> PilotEstimate:
        return PilotEstimate(AdaptationParameters(**estimate_pilot_parameters(result)), {})

    def list_measures(self, cohort: CohortSpec[AdaptationParameters], settings: Settings) -> Sequence[str]:
        return [measure.name for measure in COMPARISON_MEASURES]

    def describe_subsets(self, plan: PowerPlan[AdaptationParameters]) -> str:
        return "both test stops"

    def count_trials(self, design: DesignPoint, listener_count: int) -> int:
        validate_design(listener_count, validate_integer("blocks", design["blocks"], 1, 100))
        return design["blocks"] * PAIRS_PER_BLOCK

    def estimate_milliseconds(self, plan: PowerPlan[AdaptationParameters]) -> float:
        mean_block_count = sum(design["blocks"] for design in plan.designs) / len(plan.designs)
        group_count = len(plan.cohort.group_parameters)
        return group_count * sum(10 + _MILLISECONDS_PER_BLOCK * mean_block_count * size for size in plan.group_sizes)

    def build_table_spec(self, plan: PowerPlan[AdaptationParameters]) -> PowerTableSpec:
        description = (
            f"Of {format_count(plan.simulation_count, 'simulated cohort')} a design: detected is the share of test "
            "stops for which a run would say that listeners generalised. Errors are median absolute errors."
        )
        return PowerTableSpec(
            figures=["detected", *_ERROR_COLUMNS],
            shares=["detected"],
            meaning=description,
            error="noise_error",
            error_label="Median error of noise",
            by_size=True,
        )

    def simulate_outcomes(
        self,
        plan: PowerPlan[AdaptationParameters],
        design: DesignPoint,
        simulation_indices: Sequence[int],
        thread_pool: ThreadPool,
    ) -> pl.DataFrame:
        """Return a row per group size, simulation and test stop, with the errors of the pooled covariance fit."""
        settings = replace(plan.settings, by=(SIMULATION_COLUMN,), fit_only=True)
        keys, tables = [SIMULATION_COLUMN, "test_stop"], []
        # A parameter that the simulated model lacks has no true value.
        errors = {
            column: (pl.col(name) - getattr(plan.parameters, name)).abs()
            if name in MODEL_PARAMETERS[plan.parameters.model]
            else pl.lit(None, pl.Float64)
            for column, name in _ERROR_COLUMNS.items()
        }
        for group_size in plan.group_sizes:
            test_trials = _simulate_test_trials(plan, design, group_size, simulation_indices, settings)
            fits = fit_models(
                test_trials.lazy(),
                test_trials.select(keys).unique(maintain_order=True),
                settings,
                thread_pool,
                ["covariance"],
            )
            generalisation_tests = run_generalisation_tests(
                compute_longer_proportions(add_talker_condition(test_trials, settings), settings), keys
            )
            tables.append(
                fits.join(generalisation_tests, on=keys, how="left", maintain_order="left").select(
                    pl.lit(group_size).alias("listeners"),
                    SIMULATION_COLUMN,
                    detected=pl.col("generalised").fill_null(False).cast(pl.Float64),
                    **errors,
                )
            )
        return pl.concat(tables)

    def simulate_tests(
        self,
        plan: PowerPlan[AdaptationParameters],
        design: DesignPoint,
        group_size: int,
        simulation_indices: Sequence[int],
        thread_pool: ThreadPool,
    ) -> Iterator[tuple[int, Sequence[Row]]]:
        """Yield the simulation index and the tests, separately for each test stop."""
        settings = replace(plan.settings, by=(SIMULATION_COLUMN, GROUP_COLUMN))
        test_trials = _simulate_test_trials(plan, design, group_size, simulation_indices, settings)
        listeners = compute_detection_measures(test_trials, ["listener", *settings.by, "test_stop"])
        for rows in listeners.partition_by(SIMULATION_COLUMN, "test_stop"):
            index = rows[SIMULATION_COLUMN][0]
            yield index, compare_simulated_listeners(plan, design, group_size, index, rows, COMPARISON_MEASURES)


def _simulate_test_trials(
    plan: PowerPlan[AdaptationParameters],
    design: DesignPoint,
    group_size: int,
    simulation_indices: Sequence[int],
    settings: Settings,
) -> pl.DataFrame:
    """Simulate a cohort for each of `simulation_indices`, and return the test trials."""
    group_simulator = partial(simulate_group, group_size, design["blocks"])
    trials = pl.concat(
        plan.cohort.simulate_cohort(group_simulator, plan.create_rng(design, group_size, n)).trials.with_columns(
            pl.lit(n).alias(SIMULATION_COLUMN)
        )
        for n in simulation_indices
    )
    return select_test_trials(accumulate_exposure(trials, settings))


def estimate_pilot_parameters(result: AdaptationResultTables) -> dict[str, Any]:
    """Return simulation parameters from `result`, averaged over test stops and groups.

    They are the median-listener estimates and between-listener SD if available, and otherwise the pooled fits.
    """
    fits = result.cohort.drop_nulls("noise") if result.cohort.height else result.cohort
    if fits.is_empty():
        fits = result.models.filter(model="covariance")
    if fits.is_empty():
        raise InputError(t"Those results have no covariance fit. Assume one, with {_EFFECT_OPTIONS}.")
    parameters = fits.select(MODEL_PARAMETERS["covariance"]).mean().row(0, named=True)
    for lapse, names in UNIDENTIFIED_BY_LAPSE.items():
        # Exclude unidentified estimates from the mean. If all are unidentified, the value affects no response.
        if (informative_fits := fits.filter(pl.col("lapse") != lapse)).height:
            parameters |= {name: informative_fits[name].mean() for name in names if name in parameters}
    if "lapse_sd" in fits.columns:
        # The simulation has one SD for all three parameters. The median is robust to an unidentified one.
        parameters["listener_sd"] = float(np.median(fits.select(pl.col("^.*_sd$")).to_numpy()))
    return {**parameters, "vot_scale": result.record.settings.vot_scale}


PLANNER = AdaptationPlanner()
