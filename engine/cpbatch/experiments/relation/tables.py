"""The result tables and their non-key columns, which docs/relate.md defines."""

from collections.abc import Collection
from dataclasses import dataclass

import polars as pl

from cpbatch.stats.advantage import ADVANTAGE_COLUMNS
from cpbatch.stats.comparisons import COMPARISON_TABLES
from cpbatch.storage.tables import ResultTables, add_interval_columns

OK, BOUNDARY_AT_END, TOO_FEW_PAIRS, EXCLUDED = "ok", "boundary at an end", "too few pairs", "excluded"
LABELLING_ONLY, DISCRIMINATION_ONLY = "labelling only", "discrimination only"
LINEAR, QUADRATIC = "straight", "bent"

LOCATION_COLUMNS = ("location", "peak_location", *add_interval_columns("offset"))
LISTENER_MEASURES = (
    *LOCATION_COLUMNS, *add_interval_columns("advantage"), "p_advantage", "obtained", "predicted", "excess",
    *add_interval_columns("categoricity"), "p_value",
)  # fmt: skip
LISTENERS = ("status", "trials", "boundaries", *LISTENER_MEASURES, "excluded")
CURVE_PARAMETERS = ("width", "lapse_left", "lapse_right")
# Ordered as the last two axes of `BoundaryRises`.
RISE_COLUMNS = ("rise_left", "rise_left_near", "rise_right", "rise_right_near")
BOUNDARIES = (
    "boundary",
    "lower_label",
    "upper_label",
    *LOCATION_COLUMNS,
    *CURVE_PARAMETERS,
    *ADVANTAGE_COLUMNS,
    *RISE_COLUMNS,
    "p_value",
)
FITS = ("baseline_shape", "selected", "gain", "room", "information", "label_variance", "bend")
CURVES = ("position", "trials", "obtained", "predicted", "fit", "acoustic")
LABELLING = ("boundary", "position", "trials", "obtained")
MEANS = {
    "measure": pl.String,
    "boundary": pl.Int64,
    "listeners": pl.Int64,
    **dict.fromkeys([*add_interval_columns("mean"), "p_value"], pl.Float64),
    "listeners_significant": pl.Int64,
    "baseline_shape": pl.String,
}
COLUMNS: dict[str, Collection[str]] = {
    "listeners": LISTENERS,
    "boundaries": BOUNDARIES,
    "fits": FITS,
    "curves": CURVES,
    "labelling": LABELLING,
    "means": MEANS,
    **COMPARISON_TABLES,
}
RESERVED_COLUMNS = frozenset({"distance"}).union(*COLUMNS.values())


@dataclass(frozen=True, eq=False, repr=False)
class RelationResultTables(ResultTables):
    boundaries: pl.DataFrame
    fits: pl.DataFrame
    curves: pl.DataFrame
    labelling: pl.DataFrame
    means: pl.DataFrame
