"""Figures of the listeners' own estimates beside the population model's, by group and against covariates."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import polars as pl

from cpbatch.experiments.identification.reporting.overview import build_measure_labels
from cpbatch.experiments.identification.tables import IdentificationResultTables
from cpbatch.formatting import format_group_title, format_level, join_with_and
from cpbatch.numeric.arrays import Floats
from cpbatch.reporting.components import MAX_REPORT_GROUPS, Chart, Row, add_group_titles
from cpbatch.reporting.figure_spec import (
    Axis,
    FigureSpec,
    Line,
    Mark,
    Points,
    Segments,
    Style,
    Subplot,
    compute_padded_limits,
    get_series_style,
)
from cpbatch.reporting.group_figures import MAX_POINTS, apply_log_ticks, arrange_subplots, build_measure_subplot
from cpbatch.reporting.selection import find_varying_keys, sample_indices_evenly
from cpbatch.reporting.units import get_continuum_units
from cpbatch.stats.groups import partition_groups

POINTS_CAPTION = (
    "Points are the own fits of the listeners who show a boundary singly. The model uses the other listeners too, and "
    "allows for the noise in single fits, so its estimate need not lie in the middle of the points."
)
_LEGEND = "population model and 95% CI"
_VALUE = "measure_value"


class GroupEstimates(NamedTuple):
    """One group's values of one measure."""

    listener_values: Floats
    mean: Row  # The group's row of `means`.


class _Stratum(NamedTuple):
    """The rows of the result tables for one boundary and one group of the uncompared --by columns."""

    values: pl.DataFrame  # Of `compared_values`.
    means: pl.DataFrame
    effects: pl.DataFrame
    axis_labels: Mapping[str, str]  # By measure.


def build_averages_subplot(
    measure: str, label: str, groups: Mapping[str, GroupEstimates], groups_label: str, styles: Sequence[Style] = ()
) -> Subplot:
    """Return a subplot of each of `groups`' listeners, beside the mean of their values."""
    values = {name: _scale_values(measure, group.listener_values) for name, group in groups.items()}
    subplot = build_measure_subplot(label, values, groups_label, styles=styles)
    return apply_log_ticks(subplot) if measure == "width" else subplot


def build_estimates_subplot(
    measure: str, label: str, groups: Mapping[str, GroupEstimates], groups_label: str, styles: Sequence[Style] = ()
) -> Subplot:
    """Return a subplot of each of `groups`' listeners, beside the columns of `measure` in its row of `means`."""
    subplot = build_averages_subplot(measure, label, groups, groups_label, styles)
    points = [mark for mark in subplot.marks if isinstance(mark, Points) and not mark.label]
    marks: list[Mark] = [*points]
    axis_values = [np.empty(0), *(np.asarray(mark.y) for mark in points)]
    for index, (_, mean) in enumerate(groups.values()):
        if mean["listeners"] > 1 and mean[measure] is not None:
            estimate = _scale_values(measure, np.array([mean[measure + end] for end in ("", "_low", "_high")], float))
            if np.isfinite(estimate).all():
                marks.append(Segments(index + 0.2, estimate[1], index + 0.2, estimate[2], Style(), _LEGEND))
            marks.append(Points(index + 0.2, estimate[0], Style(marker="D"), _LEGEND))
            axis_values.append(estimate[np.isfinite(estimate)])
    subplot = subplot._replace(marks=marks, y=Axis(label, compute_padded_limits(*axis_values, margin=0.06)))
    return apply_log_ticks(subplot) if measure == "width" else subplot


def _scale_values(measure: str, values: Floats) -> Floats:
    return np.log(values) if measure == "width" else values


def build_design_charts(result: IdentificationResultTables) -> Iterator[Chart]:
    """Yield the charts `comparison` and `covariate NAME` of each stratum and boundary."""
    settings, units, values = result.record.settings, get_continuum_units(result), result.compared_values
    if values.is_empty():
        return
    axis_labels = {
        "location": units.append_unit("Boundary location"),
        "width": units.append_unit("Boundary width"),
        "lapse": "Lapse rate",
    }
    if proportion_label := build_measure_labels(result).get("proportion"):
        axis_labels["proportion"] = proportion_label.name.replace("the p", "P", 1)
    for group in partition_groups(values, find_varying_keys(values, "listener"))[:MAX_REPORT_GROUPS]:
        means = group.filter_rows(result.means).drop_nulls("width")
        if means.is_empty():
            continue
        stratum = _Stratum(group.members, means, group.filter_rows(result.effects), axis_labels)
        scope, notes, charts = f", for {group.title}" if group.title else "", POINTS_CAPTION, []
        if group.members["listener"].n_unique() > MAX_POINTS:
            notes += f" Of a larger group, {MAX_POINTS} listeners are shown, at even steps."
        if settings.compare:
            at_means = f", at the mean of {join_with_and(settings.covariate)}" if settings.covariate else ""
            caption = (
                f"The measures by {join_with_and(settings.compare)}{scope}, with the population model's estimates and "
                f"their 95% confidence intervals{at_means}. {notes}"
            )
            if proportion_label:
                caption += " The proportion has a point for every included listener, and their plain mean."
            charts.append(Chart("comparison", caption, partial(_build_factor_figure, stratum, settings.compare)))
        # A covariate that varies within listeners has no own fits to plot.
        for covariate in (name for name in settings.covariate if name not in settings.trial_columns):
            caption = (
                f"The measures against {covariate}{scope}, with the population model's line, averaged over the rest "
                f"of the design. {notes}"
            )
            build_figure = partial(_build_covariate_figure, stratum, covariate)
            charts.append(Chart(f"covariate {covariate}", caption, build_figure))
        yield from add_group_titles(charts, group.title)


def _build_factor_figure(stratum: _Stratum, factors: Sequence[str]) -> FigureSpec:
    """Return one subplot per measure, with a column for each cell. The first of `factors` determines the style."""
    cells = stratum.means.rows(named=True)
    levels = [tuple(mean[factor] for factor in factors) for mean in cells]
    names = [
        ", ".join(filter(None, [format_level(cell[0]), format_group_title(factors[1:], cell[1:])])) for cell in levels
    ]
    outer_levels = list(dict.fromkeys(cell[0] for cell in levels))
    styles, subplots = [get_series_style(outer_levels.index(cell[0])) for cell in levels], []
    for measure, label in stratum.axis_labels.items():
        rows = stratum.values.filter(measure=measure)
        partitions = rows.partition_by(factors, as_dict=True)
        groups = {
            name: GroupEstimates(partitions.get(cell, rows.clear())[_VALUE].to_numpy(), mean)
            for name, cell, mean in zip(names, levels, cells, strict=True)
        }
        if measure in stratum.means:
            subplots.append(build_estimates_subplot(measure, label, groups, factors[0], styles))
        else:
            subplot = build_averages_subplot(measure, label, groups, factors[0], styles)
            # The figure has one legend, whose diamond is the model's estimate.
            subplots.append(subplot._replace(marks=[_restyle_plain_mean(mark) for mark in subplot.marks]))
    return arrange_subplots(subplots)


def _restyle_plain_mean(mark: Mark) -> Mark:
    if isinstance(mark, Points) and mark.label:
        return mark._replace(style=mark.style._replace(is_hollow=True))
    return mark


def _build_covariate_figure(stratum: _Stratum, covariate: str) -> FigureSpec:
    """Return each listener's location and width against `covariate`, with the model's line where it has a slope."""
    subplots = []
    for measure in ("location", "width"):
        rows = stratum.values.filter(measure=measure).drop_nulls(covariate)
        all_x, all_y = rows.select(pl.col(covariate).cast(pl.Float64), _VALUE).sort(pl.all()).to_numpy().T
        x, y = all_x[np.isfinite(all_y)], _scale_values(measure, all_y[np.isfinite(all_y)])
        sample = sample_indices_evenly(len(x), MAX_POINTS)
        marks: list[Mark] = [Points(x[sample], y[sample], get_series_style(0)._replace(size=3, opacity=0.7))]
        line_y: Floats = np.empty(0)
        for slope in stratum.effects.filter(measure=measure, term=covariate)["estimate"].drop_nulls():
            centre_y = _scale_values(measure, stratum.means[measure].to_numpy()).mean()
            line_y = centre_y + slope * (all_x[[0, -1]] - all_x.mean())
            marks.append(Line(all_x[[0, -1]], line_y, Style()))
        y_axis = Axis(stratum.axis_labels[measure], compute_padded_limits(y[sample], line_y))
        subplot = Subplot(Axis(covariate, compute_padded_limits(all_x)), y_axis, marks, height=1.7)
        subplots.append(apply_log_ticks(subplot) if measure == "width" else subplot)
    return arrange_subplots(subplots)
