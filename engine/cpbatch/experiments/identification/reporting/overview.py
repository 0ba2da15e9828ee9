"""Per-group views, display units and labels of a result, shared by the summary and the figures."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import polars as pl

from cpbatch.experiments.identification.cohort.group_statistics import get_group_columns
from cpbatch.experiments.identification.estimation import get_label_orders
from cpbatch.experiments.identification.tables import IdentificationResultTables
from cpbatch.formatting import compute_decimal_places, format_level
from cpbatch.reporting.comparison_methods import list_fitted_terms
from cpbatch.reporting.comparison_terms import MeasureLabel
from cpbatch.reporting.components import MAX_REPORT_GROUPS, Row
from cpbatch.reporting.exclusions import select_included_rows
from cpbatch.reporting.units import get_continuum_units
from cpbatch.settings import Settings
from cpbatch.stats.comparisons import get_stratifying_columns
from cpbatch.stats.groups import Group, partition_groups


class IdentificationGroup(NamedTuple):
    group: Group  # Its members are the rows of `listeners` with at least one trial.
    labels: tuple[str, ...]
    fits: pl.DataFrame  # Of the members who are neither reversed nor excluded.
    means: Sequence[Row]  # One row per boundary; empty with --fit-only.
    position_range: tuple[float, float]  # Of the included members, or of all if none is included.
    position_count: int  # The number of distinct positions in `mean_curves`.

    @property
    def title(self) -> str:
        return self.group.title

    @property
    def level_names(self) -> str:
        """The title without column names, for tables that show those in the header."""
        return ", ".join(map(format_level, self.group.values))


def has_population_model(result: IdentificationResultTables) -> bool:
    """Return whether the group tables come from the population model. Before 0.4.0 they averaged the `ok` fits."""
    return not result.record.is_older_than("0.4.0")


def list_model_terms(result: IdentificationResultTables) -> tuple[list[str], str]:
    """Return `list_fitted_terms` for the population model."""
    effects = result.effects.filter(measure="location") if result.effects.height else result.effects
    return list_fitted_terms(effects, result.record.settings)


def select_included(listeners: pl.DataFrame, settings: Settings) -> pl.DataFrame:
    """Return the rows of `listeners` that are neither excluded nor reversed."""
    return select_included_rows(listeners, settings).filter(pl.col("status") != "reversed")


def build_group_overviews(result: IdentificationResultTables) -> tuple[list[IdentificationGroup], int]:
    """Return the first `MAX_REPORT_GROUPS` groups of `result`, and the total group count."""
    settings, listeners_with_trials = result.record.settings, result.listeners.filter(pl.col("trials") > 0)
    group_columns = get_group_columns(settings)
    groups = partition_groups(listeners_with_trials, group_columns, sort=True)
    return [_build_group_overview(result, group) for group in groups[:MAX_REPORT_GROUPS]], len(groups)


def _build_group_overview(result: IdentificationResultTables, group: Group) -> IdentificationGroup:
    settings = result.record.settings
    key_columns, included = ["listener", *settings.by], select_included(group.members, settings)
    return IdentificationGroup(
        group,
        get_label_orders(group.members[:1], settings)[0][0],
        result.fits.join(included.select(key_columns), key_columns, "semi", nulls_equal=True, maintain_order="left"),
        group.filter_rows(result.means).rows(named=True) if result.means.height else [],
        _get_position_range(included if included.height else group.members),
        group.filter_rows(result.mean_curves)["position"].n_unique() if result.mean_curves.height else 0,
    )


def _get_position_range(listeners: pl.DataFrame) -> tuple[float, float]:
    first_positions, last_positions = (listeners[name].to_numpy() for name in ("first_position", "last_position"))
    return float(np.nanmin(first_positions)), float(np.nanmax(last_positions))


def compute_slope_decimals(result: IdentificationResultTables) -> int:
    """Return the decimal places for two or three significant digits of a typical slope, about 20 / span."""
    first_position, last_position = _get_position_range(result.listeners)
    return compute_decimal_places(0, 200 / (last_position - first_position)) if last_position > first_position else 2


def build_measure_labels(result: IdentificationResultTables) -> dict[str, MeasureLabel]:
    """Return the label of each compared measure, with the primary measure first."""
    _, unit, _, decimals = get_continuum_units(result)
    upper_labels = result.fits["upper_label"].drop_nulls().unique()
    response_text = f"“{upper_labels[0]}” answers" if len(upper_labels) == 1 else "answers above the boundary"
    measures = {
        "location": MeasureLabel("boundary location", unit, decimals),
        "consistency": MeasureLabel("consistency"),
        "width": MeasureLabel("boundary width", unit, decimals),
        "lapse": MeasureLabel("the lapse rate", decimals=3),
    }
    if not has_unequal_position_ranges(result):
        measures["proportion"] = MeasureLabel(f"the proportion of {response_text}")
    return measures


def has_unequal_position_ranges(result: IdentificationResultTables) -> bool:
    """Return whether the median first or last position differs between compared levels."""
    settings, endpoints = result.record.settings, pl.col("first_position", "last_position")
    if not settings.compare:
        return False
    median_endpoints = (
        select_included(result.listeners, settings)
        .filter(pl.col("trials") > 0)
        .group_by(get_group_columns(settings))
        .agg(endpoints.median())
    )
    return any(
        group.members.select(endpoints).n_unique() > 1
        for group in partition_groups(median_endpoints, get_stratifying_columns(settings))
    )


def format_label_pair(row: Row) -> str:
    """Return the labels below and above the boundary of `row`, as in "b | p"."""
    return f"{row['lower_label']} | {row['upper_label']}"
