"""Simulation parameters estimated from the results of a pilot run, in percent of the continuum."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import polars as pl

from cpbatch.errors import InputError, Option
from cpbatch.experiments.identification.cohort.group_statistics import MEAN_LAPSE, get_group_columns
from cpbatch.experiments.identification.simulated_fits import fit_responses, simulate_responses
from cpbatch.experiments.identification.simulation import IdentificationParameters
from cpbatch.experiments.identification.tables import IdentificationResultTables
from cpbatch.numeric.parallel import ThreadPool
from cpbatch.power.cohorts import RandomStreams
from cpbatch.power.planning import PilotEstimate
from cpbatch.reporting.exclusions import select_included_rows
from cpbatch.settings import Settings

_CALIBRATION_ROUNDS, _CALIBRATION_CELLS = 6, 10_000
_MIN_PILOT_LISTENERS = 3  # Needed to estimate between-listener variation.
_MIN_SD_FRACTIONS = {"location_sd": 0.9, "width_sd": 0.5}  # Of the SDs of the estimates.
_EFFECT_OPTIONS = Option("power_identification(location=..., width=...)", flag="--location and --width")
_PARAMETER_BOUNDS = {
    "location": (-50, 150),
    "log_width": (math.log(0.5), math.log(300)),
    "lapse": (0, 0.25),
    "overdispersion": (0, 0.9),
    "guessers": (0, 0.95),
    "location_sd": (0, 100),
    "width_sd": (0, 2),
}


def calibrate_pilot(result: IdentificationResultTables, directory: str) -> PilotEstimate:
    """Return simulation parameters and a design that match the first boundary of the listeners in `result`.

    The population model's estimates are used where `result` has them. Fits to few trials overestimate slopes and
    underestimate lapse rates, so the remaining parameters are adjusted until fits to simulated data in the same design
    match those of `result` on average. Listeners without a boundary then count as guessers.
    """
    group_columns = list(result.record.settings.by)
    included_listeners = select_included_rows(result.listeners, result.record.settings).filter(
        pl.col("trials") > 0, pl.col("status") != "reversed"
    )
    listeners = included_listeners.select("listener", *group_columns, "trials", "positions", "^(first|last)_position$")
    fits = result.fits.filter(boundary=1).join(
        listeners, on=["listener", *group_columns], nulls_equal=True, maintain_order="left"
    )
    fits = _convert_to_percent(fits, ["width"])
    ok_fits = fits.filter(status="ok")
    if ok_fits["listener"].n_unique() < _MIN_PILOT_LISTENERS:
        raise InputError(t"Too few listeners in {directory} have a boundary. Assume one, with {_EFFECT_OPTIONS}.")
    position_count = round(np.median(ok_fits["positions"].to_numpy()))
    design = {
        "positions": position_count,
        "repetitions": max(round(np.median(ok_fits["trials"].to_numpy()) / position_count), 1),
    }
    location = float(np.clip(np.median(ok_fits["location"].to_numpy()), 0, 100))
    observed_summary = _summarise_fits(fits, group_columns)

    fixed_parameters = _clip_parameters({"location": location} | _summarise_means(result, included_listeners))
    parameters = _clip_parameters(observed_summary) | fixed_parameters
    settings = Settings(sigmoid=result.record.settings.sigmoid)
    for _ in range(_CALIBRATION_ROUNDS):
        rng = np.random.default_rng(0)
        responses = simulate_responses(
            _build_parameters(parameters),
            max(_CALIBRATION_CELLS // position_count, 200),
            design,
            RandomStreams(rng, rng),
        )
        simulated_summary = _summarise_fits(
            fit_responses([responses], design, settings, ThreadPool(), fit_only=True), []
        )
        parameters = _clip_parameters(
            {name: parameters[name] + observed_summary[name] - simulated_summary[name] for name in observed_summary}
        )
        # In a small sample, estimation noise can appear to explain all variation, so the SDs have a lower bound.
        parameters |= _clip_parameters(
            {
                name: max(parameters[name], fraction * observed_summary[name])
                for name, fraction in _MIN_SD_FRACTIONS.items()
            }
        )
        parameters |= fixed_parameters
    return PilotEstimate(_build_parameters(parameters), {"positions": [position_count]})


def _convert_to_percent(table: pl.DataFrame, length_columns: Sequence[str]) -> pl.DataFrame:
    """Return `table` with `location` and `length_columns` in percent of `first_position` to `last_position`."""
    percent_per_unit = 100 / (pl.col("last_position") - pl.col("first_position"))
    return table.with_columns(
        (pl.col("location") - pl.col("first_position")) * percent_per_unit, pl.col(length_columns) * percent_per_unit
    )


def _summarise_means(result: IdentificationResultTables, listeners: pl.DataFrame) -> dict[str, float]:
    """Return the population model's parameters averaged over the groups of `listeners`, or {} if `result` has none.

    Groups are weighted by their listener counts. Those that are too small, or too flat to have a location, are omitted.
    """
    if result.means.is_empty() or result.record.is_older_than("0.4.0"):
        return {}
    keys = [*get_group_columns(result.record.settings), "boundary"]
    ranges = listeners.with_columns(boundary=pl.lit(1, pl.Int64)).group_by(keys)
    means = result.means.filter(pl.col("listeners") >= _MIN_PILOT_LISTENERS, pl.col("location").is_not_null()).join(
        ranges.agg(pl.min("first_position"), pl.max("last_position")), keys, nulls_equal=True, maintain_order="left"
    )
    means = _convert_to_percent(
        means.filter(pl.col("last_position") > pl.col("first_position")), ["width", "location_sd"]
    )
    if means.is_empty():
        return {}
    weight = pl.col("listeners") / pl.sum("listeners")
    summary = means.rename({"log_width_sd": "width_sd"}).select(
        (pl.col("location", "lapse", "guessers") * weight).sum(),
        (pl.col("location_sd", "width_sd") ** 2 * weight).sum().sqrt(),
        log_width=(pl.col("width").log() * weight).sum(),
    )
    return _round_summary(summary)


def _summarise_fits(fits: pl.DataFrame, group_columns: Sequence[str]) -> dict[str, float]:
    """Return the means and SDs of the estimates in `fits`. SDs are pooled within `group_columns`."""
    ok_fits = fits.filter(status="ok").with_columns(log_width=pl.col("width").log())
    group_count = ok_fits.select(group_columns).n_unique() if group_columns else 1

    def compute_pooled_sd(name: str) -> pl.Expr:
        deviations = pl.col(name) - pl.col(name).mean().over(group_columns or pl.lit(0))
        return ((deviations**2).sum() / max(ok_fits.height - group_count, 1)).sqrt()

    summary = ok_fits.select(
        pl.col("log_width", "overdispersion").mean(),
        lapse=MEAN_LAPSE.mean(),
        guessers=pl.lit(1 - ok_fits.height / (fits["status"] != "reversed").sum()),
        location_sd=compute_pooled_sd("location"),
        width_sd=compute_pooled_sd("log_width"),
    )
    return _round_summary(summary)


def _round_summary(summary: pl.DataFrame) -> dict[str, float]:
    """Return the row of `summary`, rounded so that all shards get identical parameters regardless of thread count."""
    return summary.select(pl.all().round(6)).row(0, named=True)


def _clip_parameters(values: Mapping[str, float]) -> dict[str, float]:
    return {name: float(np.clip(value, *_PARAMETER_BOUNDS[name])) for name, value in values.items()}


def _build_parameters(values: Mapping[str, float]) -> IdentificationParameters:
    options: dict[str, Any] = {name: round(value, 3) for name, value in values.items()}
    width = min(round(math.exp(options.pop("log_width")), 2), 300)
    return IdentificationParameters(width=width, **options)
