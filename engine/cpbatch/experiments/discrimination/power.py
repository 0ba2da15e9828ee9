"""Power analysis for discrimination designs: detection rates and the precision of locations."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl

from cpbatch.errors import InputError, Option
from cpbatch.experiments.discrimination.analysis import estimate_chunk_size
from cpbatch.experiments.discrimination.cohort.groups import CountMatrix
from cpbatch.experiments.discrimination.cohort.measures import build_measures
from cpbatch.experiments.discrimination.cohort.pooled import MIN_POOLED_LISTENERS, is_testable, pool_listeners
from cpbatch.experiments.discrimination.fitting.arrays import UNTESTED, DiscriminationArrays, build_arrays
from cpbatch.experiments.discrimination.fitting.search import fit_models
from cpbatch.experiments.discrimination.inference.boundaries import locate_boundaries
from cpbatch.experiments.discrimination.inference.intervals import compute_profile_intervals
from cpbatch.experiments.discrimination.inference.result_tables import (
    PEAK_FIELDS,
    extract_fitted_peaks,
    mark_below_chance,
)
from cpbatch.experiments.discrimination.inference.shape import ShapeTests, count_boundaries
from cpbatch.experiments.discrimination.model import BASELINE, LOCATION
from cpbatch.experiments.discrimination.pilot import PilotParameters, estimate_pilot_parameters
from cpbatch.experiments.discrimination.simulation import (
    PAPER_POSITIONS,
    DiscriminationParameters,
    count_peaks,
    get_locations,
)
from cpbatch.experiments.discrimination.tables import COUNT_COLUMNS, DiscriminationResultTables
from cpbatch.formatting import format_count
from cpbatch.numeric.arrays import Floats, Integers
from cpbatch.numeric.parallel import ThreadPool
from cpbatch.power.cohorts import CohortSpec, RandomStreams, SimulationParameters
from cpbatch.power.comparisons import compare_simulated_listeners
from cpbatch.power.planning import DesignPoint, PilotEstimate, PowerPlan, PowerPlanner
from cpbatch.power.table import SIMULATION_COLUMN, PowerTableSpec
from cpbatch.settings import Settings
from cpbatch.stats.advantage import compute_advantages
from cpbatch.stats.effects import Row

_SIMULATIONS_PER_GROUP = 5  # One simulation in this many also simulates a whole group.
_MILLISECONDS_PER_POSITION = 0.002  # The time to fit one peak.
_EVIDENCE_MEASURE, _ONE_PEAK_MEASURES = "evidence of a peak", ("location", "height", "width", "baseline")
_DEFAULT_BASELINE, _DEFAULT_PEAK = 0.3, (50, 7, 0.6)  # Rates are proportions of the range above chance.


class DiscriminationPlanner(PowerPlanner[DiscriminationParameters]):
    parameter_class = DiscriminationParameters
    default_grid = frozendict(positions=(PAPER_POSITIONS,), repetitions=(1, 2, 4, 8), listeners=(20,))
    log_measures = ("width",)

    def build_parameters(self, options: Mapping[str, Any]) -> SimulationParameters:
        chance = options["chance"]
        defaults: dict[str, Any] = {"baseline": chance + (1 - chance) * _DEFAULT_BASELINE}
        if "labeller" not in options:
            defaults["peaks"] = [(*_DEFAULT_PEAK[:2], chance + (1 - chance) * _DEFAULT_PEAK[2])]
        return DiscriminationParameters(**defaults | dict(options))

    def adjust_settings(self, settings: Settings, cohort: CohortSpec[DiscriminationParameters]) -> Settings:
        return replace(
            settings,
            max_peaks=max(settings.max_peaks, *(len(parameters.peaks) for parameters in cohort.group_parameters)),
        )

    def estimate_from_pilot(self, result: DiscriminationResultTables, directory: str) -> PilotEstimate:
        position_counts = result.listeners.filter(pl.col("trials") > 0)["positions"].to_numpy()
        return PilotEstimate(
            estimate_pilot_parameters(result, directory), {"positions": [round(np.median(position_counts))]}
        )

    def list_measures(self, cohort: CohortSpec[DiscriminationParameters], settings: Settings) -> Sequence[str]:
        names = [_EVIDENCE_MEASURE, *_ONE_PEAK_MEASURES]
        if settings.boundary is not None:
            names.append("advantage")
        peak_count = max(len(parameters.peaks) for parameters in cohort.group_parameters)
        return names + [
            f"location {peak_number} of {peak_count}" for peak_number in range(1, peak_count + 1) if peak_count > 1
        ]

    def estimate_milliseconds(self, plan: PowerPlan[DiscriminationParameters]) -> float:
        listener_milliseconds = 1000 / estimate_chunk_size(plan.settings)
        if not plan.measures:
            return listener_milliseconds
        if set(plan.measures) <= {*_ONE_PEAK_MEASURES, "advantage"}:
            listener_milliseconds = _MILLISECONDS_PER_POSITION * max(design["positions"] for design in plan.designs)
        return sum(5 + 2 * group_size * listener_milliseconds for group_size in plan.group_sizes)

    def build_table_spec(self, plan: PowerPlan[DiscriminationParameters]) -> PowerTableSpec:
        if not plan.settings.max_peaks:
            raise InputError(t"Power needs settings that test for peaks. Raise {Option('max_peaks')}.")
        detection_criterion, pilot_sizes = "all their peaks, and exact no more than those", {}
        if isinstance(plan.parameters, PilotParameters):
            detection_criterion = (
                "a peak, and exact just as many as they have; the errors of both include that of the pilot"
            )
            pilot_sizes = dict.fromkeys(["detected", "exact"], plan.parameters.listener_count)
        description = (
            f"Of {format_count(plan.simulation_count, 'simulated listener')} a design: detected is the share who show "
            f"{detection_criterion}. Location error and the length of its 95% interval are medians, in percent of the "
            "continuum. Pooled detected is the share of "
            f"{format_count(-(-plan.simulation_count // _SIMULATIONS_PER_GROUP), 'group')} whose pooled curve shows a "
            "peak."
        )
        return PowerTableSpec(
            figures=["detected", "exact", "location_error", "location_interval", "pooled_detected"],
            shares=["detected", "exact", "pooled_detected"],
            meaning=description,
            error="location_error",
            error_label="Median error of location (% of continuum)",
            by_size=False,
            counts={"pooled_detected": "groups"},
            pilots=pilot_sizes,
        )

    def simulate_outcomes(
        self,
        plan: PowerPlan[DiscriminationParameters],
        design: DesignPoint,
        simulation_indices: Sequence[int],
        thread_pool: ThreadPool,
    ) -> pl.DataFrame:
        """Return the outcomes for each group size. Individual outcomes are simulated once, for all sizes."""
        individual_outcomes = _simulate_individual_outcomes(plan, design, simulation_indices, thread_pool)
        return pl.concat(
            individual_outcomes.select(pl.lit(group_size).alias("listeners"), pl.all()).with_columns(
                pl.Series(
                    "pooled_detected",
                    [_simulate_pooled_detection(plan, design, group_size, n) for n in simulation_indices],
                    pl.Float64,
                )
            )
            for group_size in plan.group_sizes
        )

    def simulate_tests(
        self,
        plan: PowerPlan[DiscriminationParameters],
        design: DesignPoint,
        group_size: int,
        simulation_indices: Sequence[int],
        thread_pool: ThreadPool,
    ) -> Iterator[tuple[int, Sequence[Row]]]:
        """Yield each simulation's index and tests. Locations are in percent of the continuum."""
        counts, seeds, key_columns = [], [], plan.cohort.build_key_columns(group_size)
        for simulation_index in simulation_indices:
            rng = plan.create_rng(design, group_size, simulation_index)
            counts += [
                _simulate_counts(parameters, group_size, design, streams)[1]
                for parameters, streams in plan.cohort.iter_group_streams(rng)
            ]
            seeds.append(rng.integers(2**61, size=2 * group_size))
        arrays = _build_design_arrays(np.concatenate(counts), np.concatenate(seeds), design, plan.settings)
        listeners, peaks = _fit_for_measures(plan, arrays, thread_pool)
        for block_index, simulation_index in enumerate(simulation_indices):
            rows = listeners.slice(2 * group_size * block_index, 2 * group_size)
            table, measures = build_measures(rows, peaks.lazy(), plan.settings)
            table = table.with_columns(key_columns)
            tests = compare_simulated_listeners(plan, design, group_size, simulation_index, table, measures)
            yield simulation_index, tests


def _fit_for_measures(
    plan: PowerPlan[DiscriminationParameters], arrays: DiscriminationArrays, thread_pool: ThreadPool
) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Return the columns of the tables `listeners` and `peaks` that `plan.measures` need.

    The `listener` column holds the series index.
    """
    settings, requested_measures, series_indices = plan.settings, set(plan.measures), np.arange(arrays.series_count)
    needs_multiple_peaks = bool(requested_measures - {_EVIDENCE_MEASURE, *_ONE_PEAK_MEASURES, "advantage"})
    boundary_counts = np.full(arrays.series_count, UNTESTED)
    if needs_multiple_peaks or _EVIDENCE_MEASURE in requested_measures:
        boundary_counts = count_boundaries(arrays, settings, thread_pool).counts
    totals = {
        "different": arrays.sum_by_series(arrays.different),
        "trials": arrays.sum_by_series(arrays.different + arrays.same),
    }
    listeners = pl.DataFrame({"listener": series_indices, "peaks": boundary_counts, **totals}).cast(pl.Int64)
    listeners = listeners.with_columns(pl.col("peaks").replace(UNTESTED, None), status=pl.lit("ok"))
    listeners = mark_below_chance(listeners, settings.chance)
    if "advantage" in requested_measures:
        rows = pl.DataFrame(
            {
                "listener": np.repeat(series_indices, arrays.sizes),
                **{name: getattr(arrays, name) for name in COUNT_COLUMNS},
            }
        )
        rows = rows.with_columns(
            distance=pl.lit(plan.parameters.distance if plan.parameters.labeller else None, pl.Float64)
        )
        advantage_table = compute_advantages(rows, ["listener"], pl.lit(settings.boundary))
        listeners = listeners.join(advantage_table, on="listener", how="left", maintain_order="left")

    max_peaks = (
        settings.max_peaks if needs_multiple_peaks else int(not requested_measures.isdisjoint(_ONE_PEAK_MEASURES))
    )
    arrays = arrays._replace(max_peaks=np.minimum(arrays.max_peaks, max_peaks))
    estimates = fit_models(arrays, replace(settings, max_peaks=max_peaks), thread_pool)
    series_index, peak_counts, peak_index, peak_parameters = extract_fitted_peaks(arrays, estimates)
    peak_columns = {
        "listener": series_index,
        "peaks": peak_counts,
        "peak": peak_index + 1,
        "baseline": estimates[series_index, peak_counts, BASELINE],
    }
    return listeners, pl.DataFrame(
        peak_columns | {name: peak_parameters[:, field_index] for name, field_index in PEAK_FIELDS.items()}
    )


def _simulate_counts(
    parameters: DiscriminationParameters, listener_count: int, design: DesignPoint, streams: RandomStreams
) -> tuple[Floats, Integers]:
    """Return the true parameters of `listener_count` listeners, and their "different" counts per position."""
    truth, rates = parameters.draw_listeners(listener_count, design["positions"], streams)
    return truth, streams.rng.binomial(design["repetitions"], np.clip(rates, 0, 1))


def _build_design_arrays(
    different: Integers, seeds: Integers, design: DesignPoint, settings: Settings
) -> DiscriminationArrays:
    """Return the kernel arrays for the counts `different`, with positions in percent of the continuum."""
    listener_count, position_count = different.shape
    x, counts = np.tile(np.linspace(0, 100, position_count), listener_count), different.ravel().astype(np.float64)
    return build_arrays(
        np.full(listener_count, position_count), x, counts, design["repetitions"] - counts, seeds, settings
    )


def _simulate_individual_outcomes(
    plan: PowerPlan[DiscriminationParameters],
    design: DesignPoint,
    simulation_indices: Sequence[int],
    thread_pool: ThreadPool,
) -> pl.DataFrame:
    """Return the detection and precision of one listener per simulation, each with independent item effects."""
    settings, generators = plan.settings, [plan.create_rng(design, 0, index) for index in simulation_indices]
    samples = [_simulate_counts(plan.parameters, 1, design, RandomStreams(rng, rng)) for rng in generators]
    truth, different = (np.concatenate(parts) for parts in zip(*samples, strict=True))
    seeds = np.array([rng.integers(2**61) for rng in generators])
    shape_tests = count_boundaries(_build_design_arrays(different, seeds, design, settings), settings, thread_pool)
    detected_counts, true_counts = np.maximum(shape_tests.counts, 0), count_peaks(truth)
    true_locations = (np.sort(get_locations(truth)) - 1) * 100 / (design["positions"] - 1)

    # Only listeners whose boundary count is correct are fitted.
    fitted_indices = np.flatnonzero((detected_counts == true_counts) & (true_counts > 0))
    location_errors, location_intervals = np.full((2, len(true_counts)), np.nan)
    if len(fitted_indices):
        arrays = _build_design_arrays(different[fitted_indices], seeds[fitted_indices], design, settings)
        estimates = fit_models(arrays, settings, thread_pool)
        boundaries = locate_boundaries(
            arrays, ShapeTests._make(field[fitted_indices] for field in shape_tests), estimates, thread_pool
        )
        interval_lengths = np.diff(compute_profile_intervals(arrays, boundaries, thread_pool)[:, :, LOCATION])[..., 0]
        for row_index, listener_index in enumerate(fitted_indices):
            peak_count = true_counts[listener_index]
            errors = boundaries.peaks[row_index, :peak_count, LOCATION] - true_locations[listener_index, :peak_count]
            location_errors[listener_index] = np.median(np.abs(errors))
            location_intervals[listener_index] = np.median(interval_lengths[row_index, :peak_count])
    required_counts = 1 if isinstance(plan.parameters, PilotParameters) else np.maximum(true_counts, 1)
    outcomes = {
        SIMULATION_COLUMN: simulation_indices,
        "detected": (detected_counts >= required_counts).astype(float),
        "exact": (detected_counts == true_counts).astype(float),
        "location_error": location_errors,
        "location_interval": location_intervals,
    }
    return pl.DataFrame(outcomes, nan_to_null=True)


def _simulate_pooled_detection(
    plan: PowerPlan[DiscriminationParameters], design: DesignPoint, group_size: int, simulation_index: int
) -> float | None:
    """Return 1.0 if a simulated group's pooled curve has a boundary, else 0.0.

    Return None for a simulation without a group, or if `group_size` is too small to pool.
    """
    if simulation_index % _SIMULATIONS_PER_GROUP or group_size < MIN_POOLED_LISTENERS:
        return None
    rng = plan.create_rng(design, group_size, simulation_index)
    different = _simulate_counts(plan.parameters, group_size, design, RandomStreams(rng, rng))[1].astype(np.float32)
    # As in a run, exclude listeners who always give the same response.
    different = different[different.any(axis=1) & (different < design["repetitions"]).any(axis=1)]
    count_matrix = CountMatrix(
        np.linspace(0, 100, design["positions"]), different, np.full_like(different, design["repetitions"])
    )
    if len(different) < MIN_POOLED_LISTENERS or not is_testable(count_matrix):
        return 0.0
    pooled_arrays = pool_listeners(count_matrix, plan.settings, rng).arrays
    return float(count_boundaries(pooled_arrays, plan.settings, ThreadPool()).counts[0] > 0)


PLANNER = DiscriminationPlanner()
