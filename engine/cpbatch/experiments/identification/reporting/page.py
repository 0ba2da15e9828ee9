"""The contents of the HTML report for an identification result."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import polars as pl

from cpbatch.experiments.identification.reporting import figures
from cpbatch.experiments.identification.reporting.estimate_figures import POINTS_CAPTION, build_design_charts
from cpbatch.experiments.identification.reporting.listener_table import build_listener_table
from cpbatch.experiments.identification.reporting.methods import build_methods_text
from cpbatch.experiments.identification.reporting.overview import (
    IdentificationGroup,
    build_group_overviews,
    build_measure_labels,
    has_population_model,
)
from cpbatch.experiments.identification.reporting.summary import POOR_FIT_ALPHA
from cpbatch.experiments.identification.tables import IdentificationResultTables
from cpbatch.formatting import join_with_and
from cpbatch.reporting.components import Chart, GroupSection
from cpbatch.reporting.group_figures import build_comparison_charts
from cpbatch.reporting.html_renderer import ReportContents
from cpbatch.reporting.selection import select_listeners
from cpbatch.reporting.units import get_continuum_units

_EXCLUSION_CAPTION = " Excluded listeners are not shown."


def build_report_contents(
    result: IdentificationResultTables, lazy_tables: Mapping[str, pl.LazyFrame], listener_ids: Sequence[str]
) -> ReportContents:
    is_flagged = (pl.col("status") != "ok") | (pl.col("p_fit") <= POOR_FIT_ALPHA)
    selection = select_listeners(result.listeners, listener_ids, is_flagged)
    groups = [group for group in build_group_overviews(result)[0] if len(set(group.position_range)) > 1]
    comparison_charts = (
        build_design_charts(result)
        if has_population_model(result)
        else build_comparison_charts(
            result.compared_values, result.comparisons, build_measure_labels(result), result.record.settings
        )
    )
    cohort_charts = list(_build_cohort_charts(result, groups))
    return ReportContents(
        [*_build_lead_charts(result, groups), *comparison_charts],
        [GroupSection("", cohort_charts)] if cohort_charts else [],
        partial(build_listener_table, result, lazy_tables["curves"], selection),
        build_methods_text(result, lazy_tables["input"]),
    )


def _build_lead_charts(result: IdentificationResultTables, groups: Sequence[IdentificationGroup]) -> Iterator[Chart]:
    if not groups or result.mean_curves.is_empty():
        return
    caption = "The mean proportion of labels along the continuum, with 95% confidence intervals over listeners."
    if any(
        group.group.filter_rows(result.mean_curves)["position"].n_unique() > figures.MAX_PLOTTED_POSITIONS
        for group in groups
    ):
        caption = "The mean proportion of labels along the continuum, with neighbouring positions taken together."
    settings, is_population = result.record.settings, has_population_model(result)
    if all(group.group.members.height == 1 for group in groups):
        caption = "The proportion of labels along the continuum, with the fitted curve."
    else:
        source = "population model's mean curves" if is_population else "means of the listeners' fitted curves"
        if is_population and settings.covariate:
            source += f" at the mean of {join_with_and(settings.covariate)}"
        caption += f" Lines are the {source}, and are shallower than a listener's where boundaries differ."
    if (result.listeners["status"] != "ok").any():
        caption += " Listeners without a boundary are included, unless their labels are reversed."
    if settings.exclude:
        caption += _EXCLUSION_CAPTION
    build_figure = partial(
        figures.build_means_figure,
        groups,
        result.mean_curves,
        get_continuum_units(result),
        settings.sigmoid,
        is_population,
    )
    yield Chart("means", caption, build_figure)


def _build_cohort_charts(result: IdentificationResultTables, groups: Sequence[IdentificationGroup]) -> Iterator[Chart]:
    units, settings = get_continuum_units(result), result.record.settings
    if sum(group.fits.filter(status="ok").height for group in groups) < 2 or result.listeners.height < 2:
        return
    caption = "The listeners' own fitted curves." + (_EXCLUSION_CAPTION if settings.exclude else "")
    if any(group.fits.height > figures.MAX_PLOTTED_CURVES for group in groups):
        caption += f" Of a larger group, {figures.MAX_PLOTTED_CURVES} are shown, at even steps through the list."
    yield Chart("curves", caption, partial(figures.build_curves_figure, groups, units, settings.sigmoid))
    is_population = has_population_model(result) and not settings.fit_only
    if is_population:
        caption = (
            "Each group's boundary and width in the population model, with 95% confidence intervals. "
            f"{POINTS_CAPTION} Widths are on a logarithmic scale."
        )
    else:
        caption = (
            "The boundary and the width of each listener who shows a boundary, beside their mean with its 95% "
            "confidence interval. Widths are on a logarithmic scale, and their mean is the geometric mean."
        )
    yield Chart("boundaries", caption, partial(figures.build_boundaries_figure, groups, units, is_population))
