"""The result tables and their non-key columns, which docs/discrimination.md defines."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

import numpy as np
import polars as pl

from cpbatch.numeric.arrays import Floats
from cpbatch.settings import MAX_PEAKS
from cpbatch.stats.advantage import ADVANTAGE_COLUMNS, GROUP_ADVANTAGE_SCHEMA
from cpbatch.stats.comparisons import COMPARISON_TABLES
from cpbatch.stats.contrasts import CONTRAST_SCHEMA
from cpbatch.storage.tables import ResultTables, add_interval_columns

COUNT_COLUMNS = ("position", "different", "same")
LISTENER_COLUMNS = (
    "trials", "different", "positions", "first_position", "last_position", "catch_trials", "false_alarms",
    "false_alarm_rate", "peaks", "max_peaks", "shape", "status", "p_fit", "undecided", "excluded",
)  # fmt: skip
FIT_COLUMNS = (
    "peaks", "log_likelihood", "improvement", "p_value", "replicates", "p_chi2", "baseline", "aic", "bic", "selected",
    "p_shape",
)  # fmt: skip
# The pooled curve's trials are down-weighted, so it has no valid sample size for these statistics.
POOLED_FIT_COLUMNS = tuple(name for name in FIT_COLUMNS if name not in ("p_chi2", "aic", "bic"))
PEAK_COLUMNS = (
    "peaks",
    "peak",
    *add_interval_columns("location", "width", "height"),
    "selected",
    "at_limit",
    "baseline",
    "undecided",
)
LOCATION_HZ_COLUMNS = {name: f"{name}_hz" for name in add_interval_columns("location")}
CURVE_COLUMNS = ("smoothed", "fit", "smoothed_fit")
CLASS_PROBABILITY_COLUMNS = tuple(f"p_class_{peaks}" for peaks in range(MAX_PEAKS + 1))
CLASS_SCHEMA = {"peaks": pl.Int64, **dict.fromkeys(add_interval_columns("share"), pl.Float64)}
BOUNDARY_SCHEMA = {
    "boundary_set": pl.String,
    "peaks": pl.Int64,
    "share": pl.Float64,
    "boundary": pl.Int64,
    **dict.fromkeys(["location", "location_sd", "width", "width_sd", "height"], pl.Float64),
}
ORDER_SCHEMA = {"listeners": pl.Int64, **CONTRAST_SCHEMA}
# Maps each count of trials with the lower stimulus first to the column that holds its total.
LOWER_FIRST_COLUMNS = {"lower_first_different": "different", "lower_first_same": "same"}

GROUP_TABLES: dict[str, Collection[str]] = {
    "classes": CLASS_SCHEMA,
    "boundaries": BOUNDARY_SCHEMA,
    "pooled_fits": (*POOLED_FIT_COLUMNS, "listeners", "shape", "item_sd"),
    "pooled_peaks": (*PEAK_COLUMNS, *LOCATION_HZ_COLUMNS.values()),
    "pooled_curves": (*COUNT_COLUMNS, *CURVE_COLUMNS),
    "order": ORDER_SCHEMA,
}
# Maps each pooled table to its counterpart with one pooled curve per compared group.
COMPARED_TABLE_NAMES = {f"pooled_{part}": f"compared_{part}" for part in ("fits", "peaks", "curves")}
COLUMNS: dict[str, Collection[str]] = {
    "listeners": (*LISTENER_COLUMNS, "order_effect", *ADVANTAGE_COLUMNS, *CLASS_PROBABILITY_COLUMNS),
    "fits": FIT_COLUMNS,
    "peaks": (*PEAK_COLUMNS, *LOCATION_HZ_COLUMNS.values()),
    "curves": (*COUNT_COLUMNS, *CURVE_COLUMNS, "d_prime", "d_prime_task"),
    "input": ("distance", *COUNT_COLUMNS, *LOWER_FIRST_COLUMNS),
    **GROUP_TABLES,
    **COMPARISON_TABLES,
    **{compared: GROUP_TABLES[pooled] for pooled, compared in COMPARED_TABLE_NAMES.items()},
    "advantage": GROUP_ADVANTAGE_SCHEMA,
}


@dataclass(frozen=True, eq=False, repr=False)
class DiscriminationResultTables(ResultTables):
    fits: pl.DataFrame
    peaks: pl.DataFrame
    curves: pl.DataFrame
    input: pl.DataFrame
    # A group-level table is empty if the run could not compute it.
    classes: pl.DataFrame = field(default_factory=pl.DataFrame)
    boundaries: pl.DataFrame = field(default_factory=pl.DataFrame)
    pooled_fits: pl.DataFrame = field(default_factory=pl.DataFrame)
    pooled_peaks: pl.DataFrame = field(default_factory=pl.DataFrame)
    pooled_curves: pl.DataFrame = field(default_factory=pl.DataFrame)
    order: pl.DataFrame = field(default_factory=pl.DataFrame)
    compared_fits: pl.DataFrame = field(default_factory=pl.DataFrame)
    compared_peaks: pl.DataFrame = field(default_factory=pl.DataFrame)
    compared_curves: pl.DataFrame = field(default_factory=pl.DataFrame)
    advantage: pl.DataFrame = field(default_factory=pl.DataFrame)


def select_boundaries(peaks: pl.DataFrame, keys: list[str]) -> pl.DataFrame:
    """Return the selected rows of `peaks`, with the `peaks` column set to the series' boundary count.

    The column is also set for refitted boundaries, where it is null in the input.
    """
    boundary_count = pl.col("peak").max().over(keys) if keys else pl.col("peak").max()
    return peaks.filter("selected").with_columns(peaks=boundary_count)


def get_deciding_p_value(fit: Mapping[str, float | None]) -> float:
    """Return the p value that selected the model `fit`: `p_shape`, or `p_value` in results from before 0.3.0."""
    return next(p for p in (fit["p_shape"], fit["p_value"]) if p is not None)


def extract_estimates(fits: pl.DataFrame, peaks: pl.DataFrame) -> Floats:
    """Return one model's rows of `fits` and `peaks` as an array of estimates, in the format of the `model` module."""
    peak_parameters = peaks.select("height", "location", "width").to_numpy().reshape(fits.height, 3 * fits["peaks"][0])
    return np.hstack([fits.select("log_likelihood", "baseline").to_numpy(), peak_parameters])
