"""Figures shared by all experiments: group means with fits, and measures by group or covariate."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import polars as pl
from numpy.typing import ArrayLike

from cpbatch.formatting import format_group_title, format_level, join_with_and
from cpbatch.numeric.arrays import Floats
from cpbatch.reporting.comparison_terms import MeasureLabel
from cpbatch.reporting.components import MAX_REPORT_GROUPS, Chart, add_group_titles
from cpbatch.reporting.figure_spec import (
    COLUMN_WIDTH,
    PAGE_WIDTH,
    Axis,
    FigureSpec,
    Line,
    Mark,
    Points,
    Segments,
    Style,
    Subplot,
    build_category_axis,
    compute_padded_limits,
    compute_ticks,
    get_series_style,
)
from cpbatch.reporting.selection import find_varying_keys, sample_indices_evenly
from cpbatch.reporting.text_layout import abbreviate_names
from cpbatch.settings import Settings
from cpbatch.stats.comparisons import IS_TRIMMED, PERMUTATION
from cpbatch.stats.contrasts import TRIM_DIVISOR, compute_mean_and_squares
from cpbatch.stats.groups import partition_groups
from cpbatch.stats.student_t import compute_t_interval

MAX_POINTS = 300  # Maximum number of listeners plotted per group.


class GroupMeans(NamedTuple):
    label: str  # Legend label.
    x: Floats
    mean: Floats
    low: Floats  # NaN where the interval is undefined.
    high: Floats
    fit: tuple[ArrayLike, ArrayLike] | None = None  # The x and y coordinates of the fitted curve.

    @classmethod
    def from_rates(
        cls, label: str, x: Floats, rates: Floats, fit: tuple[ArrayLike, ArrayLike] | None = None
    ) -> GroupMeans:
        """Compute means and intervals from `rates`, of shape (listener, x), with NaN for cells without trials."""
        mean, low, high = compute_mean_interval(rates)
        return cls(label, x, mean, low.clip(0, 1), high.clip(0, 1), fit)


def compute_mean_interval(values: Floats) -> tuple[Floats, Floats, Floats]:
    """Return the mean of `values` along the first axis and the bounds of its 95% t interval, ignoring NaN."""
    count = np.isfinite(values).sum(axis=0)
    with np.errstate(divide="ignore", invalid="ignore"):
        mean = np.nansum(values, axis=0, dtype=float) / count
        standard_error = np.sqrt(np.nansum(np.square(values - mean), axis=0) / (count - 1) / count)
    return mean, *compute_t_interval(mean, standard_error, count - 1)


def _compute_trimmed_mean_interval(values: Floats) -> tuple[Floats, Floats, Floats]:
    """Return the trimmed mean of `values` and the bounds of its 95% interval, using Yuen's standard error."""
    (mean,), (sum_of_squares,) = compute_mean_and_squares(values[None], True)
    retained_count = len(values) - 2 * (len(values) // TRIM_DIVISOR)
    standard_error = np.sqrt(sum_of_squares / retained_count / (retained_count - 1))
    return mean, *compute_t_interval(mean, standard_error, retained_count - 1)


def build_means_subplot(
    groups: Sequence[GroupMeans],
    x: Axis,
    y: Axis,
    top_axis: Axis | None = None,
    background_marks: Sequence[Mark] = (),
    styles: Sequence[Style] = (),
) -> Subplot:
    """Return a subplot that overlays the means, intervals and fits of `groups` on `background_marks`."""
    span = x.limits[1] - x.limits[0]
    # Offset the groups horizontally so that their intervals do not overlap.
    x_offsets = (np.arange(len(groups)) - (len(groups) - 1) / 2) * span * 0.014 / max(2, len(groups))
    fits: list[Mark] = []
    points: list[Mark] = []
    for group_index, (group, x_offset) in enumerate(zip(groups, x_offsets, strict=True)):
        style, x_values = styles[group_index] if styles else get_series_style(group_index), group.x + x_offset
        if group.fit is not None:
            fits.append(Line(*group.fit, style, group.label))
        points.append(Segments(x_values, group.low, x_values, group.high, Style(style.colour, 0.8)))
        points.append(Points(x_values, group.mean, style, group.label))
    return Subplot(x, y, [*background_marks, *fits, *points], height=2.3, top_axis=top_axis)


def build_measure_subplot(
    label: str,
    values: Mapping[str, Floats],
    groups_label: str = "",
    title: str = "",
    styles: Sequence[Style] = (),
    is_trimmed: bool = False,
) -> Subplot:
    """Return a subplot with one point per listener for each group in `values`, beside its mean and 95% interval."""
    marks: list[Mark] = []
    legend = "20% trimmed mean and 95% CI" if is_trimmed else "mean and 95% CI"
    axis_values: list[ArrayLike] = [[]]
    for group_index, group in enumerate(values.values()):
        group = group[np.isfinite(group)]
        if not len(group):
            continue
        sample = np.sort(group)[sample_indices_evenly(len(group), MAX_POINTS)]
        style = styles[group_index] if styles else get_series_style(group_index)
        # Golden-ratio jitter separates listeners with similar values.
        x = group_index - 0.27 + 0.3 * ((0.5 + 0.618 * np.arange(len(sample))) % 1)
        marks.append(Points(x, sample, style._replace(size=3 if len(sample) < 100 else 2, opacity=0.7)))
        if len(group) > 1:
            mean, low, high = _compute_trimmed_mean_interval(group) if is_trimmed else compute_mean_interval(group)
            marks.append(Segments(group_index + 0.2, low, group_index + 0.2, high, Style(), legend))
            marks.append(Points(group_index + 0.2, mean, Style(marker="D", is_hollow=is_trimmed), legend))
            axis_values += [low, high]
        axis_values.append(sample)
    x_axis = build_category_axis(groups_label, abbreviate_names(list(values), 30))
    return Subplot(x_axis, Axis(label, compute_padded_limits(*axis_values, margin=0.06)), marks, title, height=1.7)


def arrange_subplots(subplots: Sequence[Subplot]) -> FigureSpec:
    """Arrange `subplots` from `build_measure_subplot` in a grid, with fewer columns for more groups."""
    group_count = max(len(subplot.x.ticks or ()) for subplot in subplots)
    max_columns = 3 if group_count <= 3 else 2 if group_count <= 6 else 1
    column_count = 2 if len(subplots) == 4 and max_columns > 1 else min(max_columns, len(subplots))
    return FigureSpec(subplots, column_count, COLUMN_WIDTH if len(subplots) == 1 and max_columns > 1 else PAGE_WIDTH)


def apply_log_ticks(subplot: Subplot) -> Subplot:
    """Return `subplot`, whose y values are natural logarithms, with ticks labelled on the original scale."""
    low, high = np.exp(np.clip(subplot.y.limits, -50, 50))
    powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
    factors = (1, 2, 5) if high / low < 300 else (1,)
    ticks = [(x, f"{x:g}") for power in powers for factor in factors if low <= (x := factor * 10.0**power) <= high]
    if len(ticks) < 3:
        ticks = list(compute_ticks(low, high, 5))
    return subplot._replace(y=subplot.y._replace(ticks=[(math.log(x), label) for x, label in ticks if x > 0]))


_VALUE_COLUMN = "measure_value"


class _MeasurePlotData(NamedTuple):
    label: str
    is_log_scale: bool
    is_trimmed: bool  # Whether the test compared trimmed means.
    rows: pl.DataFrame


def build_comparison_charts(
    values: pl.DataFrame, comparisons: pl.DataFrame, measure_labels: Mapping[str, MeasureLabel], settings: Settings
) -> list[Chart]:
    """Return charts of each measure by factor level and against each covariate, with one point per listener.

    `values` and `comparisons` are the result tables `compared_values` and `comparisons`. Binary measures are omitted.
    """
    if values.is_empty() or comparisons.is_empty():
        return []
    scales = dict(comparisons.select("measure", "measure_scale").iter_rows())
    log_measures = [measure for measure, scale in scales.items() if scale == "log"]
    trimmed_measures = set(comparisons.filter(IS_TRIMMED)["measure"])
    values = values.with_columns(
        pl.when(pl.col("measure").is_in(log_measures))
        .then(pl.col(_VALUE_COLUMN).log())
        .otherwise(_VALUE_COLUMN)
        .alias(_VALUE_COLUMN)
    ).filter(
        pl.col(_VALUE_COLUMN).is_finite(), pl.col("measure").is_in([name for name in scales if scales[name] != "share"])
    )
    caption_notes = "".join(f" {label.caption_note}" for label in measure_labels.values() if label.caption_note)
    is_adjusted = len(settings.compare) + len(settings.covariate) > 1 and PERMUTATION not in comparisons["test_method"]
    adjustment_note = ", which unlike the test is not adjusted for the other columns" if is_adjusted else ""
    charts = []
    for group in partition_groups(values, find_varying_keys(values, "listener"))[:MAX_REPORT_GROUPS]:
        measures = [
            _MeasurePlotData(_format_axis_label(label), measure in log_measures, measure in trimmed_measures, rows)
            for measure, label in measure_labels.items()
            if (rows := group.members.filter(measure=measure)).height
        ]
        scope = f", for {group.title}" if group.title else ""
        log_note = " Where the scale is logarithmic, that is the geometric mean." if log_measures else ""
        notes = caption_notes
        if group.members["listener"].n_unique() > MAX_POINTS:
            notes += f" Of a larger group, {MAX_POINTS} listeners are shown, at even steps."
        group_charts = []
        if settings.compare and measures:
            caption = (
                f"Each compared measure by {join_with_and(settings.compare)}{scope}, with a point for each listener "
                f"and the mean with its 95% confidence interval{adjustment_note}.{log_note}{notes}"
            )
            group_charts.append(Chart("comparison", caption, partial(_build_factor_figure, measures, settings.compare)))
        for covariate in settings.covariate if measures else ():
            caption = (
                f"Each measure against {covariate}{scope}, with a point for each listener and the least-squares "
                f"line{adjustment_note}.{notes}"
            )
            group_charts.append(
                Chart(f"covariate {covariate}", caption, partial(_build_covariate_figure, measures, covariate))
            )
        charts += add_group_titles(group_charts, group.title)
    return charts


def _format_axis_label(label: MeasureLabel) -> str:
    name = MeasureLabel(label.name.removeprefix("the ")).capitalised_name
    return f"{name} ({label.unit})" if label.unit else name


def _build_factor_figure(measures: list[_MeasurePlotData], factors: Sequence[str]) -> FigureSpec:
    """Return a figure with one subplot per measure, grouped by the levels of `factors`.

    A second factor is nested within the first, whose level determines the style.
    """
    cells = pl.concat(measure.rows.select(factors) for measure in measures).drop_nulls().unique().sort(factors).rows()
    outer_levels = list(dict.fromkeys(cell[0] for cell in cells))
    names = [
        format_level(cell[0]) + (f", {format_group_title(factors[1:], cell[1:])}" if cell[1:] else "") for cell in cells
    ]
    styles, subplots = [get_series_style(outer_levels.index(cell[0])) for cell in cells], []
    for label, is_log_scale, is_trimmed, rows in measures:
        partitions = rows.partition_by(factors, as_dict=True)
        values = {
            name: partitions.get(cell, rows.clear())[_VALUE_COLUMN].to_numpy()
            for name, cell in zip(names, cells, strict=True)
        }
        subplot = build_measure_subplot(label, values, factors[0], styles=styles, is_trimmed=is_trimmed)
        subplots.append(apply_log_ticks(subplot) if is_log_scale else subplot)
    return arrange_subplots(subplots)


def _build_covariate_figure(measures: list[_MeasurePlotData], covariate: str) -> FigureSpec:
    """Return a scatter plot of each of `measures` against `covariate`, with its least-squares line."""
    subplots = []
    for label, is_log_scale, _, rows in measures:
        # Average over a listener's conditions.
        means = rows.group_by("listener").agg(
            x=pl.col(covariate).cast(pl.Float64).mean(), y=pl.col(_VALUE_COLUMN).mean()
        )
        x, y = means.drop_nulls().sort("x", "y").select("x", "y").to_numpy().T
        sample_indices = sample_indices_evenly(len(x), MAX_POINTS)
        marks: list[Mark] = [
            Points(x[sample_indices], y[sample_indices], get_series_style(0)._replace(size=3, opacity=0.7))
        ]
        fitted_y: Floats = np.empty(0)
        if len(x) > 2 and x[0] < x[-1]:
            fitted_y = np.polynomial.Polynomial.fit(x, y, 1)(x[[0, -1]])
            marks.append(Line(x[[0, -1]], fitted_y, Style()))
        subplot = Subplot(
            Axis(covariate, compute_padded_limits(x)),
            Axis(label, compute_padded_limits(y[sample_indices], fitted_y)),
            marks,
            height=1.7,
        )
        subplots.append(apply_log_ticks(subplot) if is_log_scale else subplot)
    return arrange_subplots(subplots)
