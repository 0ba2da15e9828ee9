"""The result tables and their non-key columns, as documented in docs/identification.md."""

from collections.abc import Collection
from dataclasses import dataclass, field

import polars as pl

from cpbatch.stats.comparisons import COMPARISON_TABLES
from cpbatch.storage.tables import ResultTables, add_interval_columns

BOUNDARY_COLUMNS = ("boundary", "lower_label", "upper_label")
LISTENER_COLUMNS = (
    "trials",
    "positions",
    "first_position",
    "last_position",
    "p_fit",
    "status",
    "excluded",
    "endpoint_accuracy",
)
FIT_COLUMNS = (
    *BOUNDARY_COLUMNS,
    *add_interval_columns("location", "width", "slope", "lapse_left", "lapse_right", "overdispersion"),
    "width_median",
    "proportion",
    "log_likelihood",
    "at_limit",
    "status",
)
HZ_LOCATION_COLUMNS = {name: f"{name}_hz" for name in add_interval_columns("location")}
CURVE_COLUMNS = ("position", "label", "n", "total", "fit")
MEAN_SCHEMA = {
    "boundary": pl.Int64,
    **dict.fromkeys(["lower_label", "upper_label"], pl.String),
    **dict.fromkeys(["listeners", "left_out"], pl.Int64),
    **dict.fromkeys([*add_interval_columns("location"), "location_sd", "location_median"], pl.Float64),
    **dict.fromkeys([*add_interval_columns("width"), "log_width_sd"], pl.Float64),
    **dict.fromkeys([*add_interval_columns("slope", "lapse"), "guessers"], pl.Float64),
    "location_lapses": pl.String,
    "converged": pl.Boolean,
}
MEAN_CURVE_COLUMNS = ("position", "label", "listeners", *add_interval_columns("proportion"), "fit")
REGRESSION_SCHEMA = {
    "boundary": pl.Int64,
    "term": pl.String,
    **dict.fromkeys(["estimate", "se", "z", "p_value", "log_likelihood", "bic"], pl.Float64),
    **dict.fromkeys(["converged", "singular"], pl.Boolean),
    **dict.fromkeys(["trials", "listeners"], pl.Int64),
    "warning": pl.String,
}
RANDOM_EFFECTS_SCHEMA = {
    "boundary": pl.Int64,
    **dict.fromkeys(["grouping", "term"], pl.String),
    **dict.fromkeys(["sd", "correlation"], pl.Float64),
}

COLUMNS: dict[str, Collection[str]] = {
    "listeners": LISTENER_COLUMNS,
    "fits": (*FIT_COLUMNS, *HZ_LOCATION_COLUMNS.values()),
    "curves": CURVE_COLUMNS,
    "input": ("position", "response", "n"),
    "means": (*MEAN_SCHEMA, *HZ_LOCATION_COLUMNS.values()),
    "mean_curves": MEAN_CURVE_COLUMNS,
    "regression": REGRESSION_SCHEMA,
    "random_effects": RANDOM_EFFECTS_SCHEMA,
    **COMPARISON_TABLES,
}


@dataclass(frozen=True, eq=False, repr=False)
class IdentificationResultTables(ResultTables):
    fits: pl.DataFrame
    curves: pl.DataFrame
    input: pl.DataFrame
    # The group tables are empty if the run did not compute them.
    means: pl.DataFrame = field(default_factory=pl.DataFrame)
    mean_curves: pl.DataFrame = field(default_factory=pl.DataFrame)
    regression: pl.DataFrame = field(default_factory=pl.DataFrame)
    random_effects: pl.DataFrame = field(default_factory=pl.DataFrame)
