"""Figures of group mean curves, boundaries and individual labelling curves."""

from collections.abc import Sequence

import numpy as np
import polars as pl
lazy from scipy.interpolate import PchipInterpolator

from cpbatch.experiments.identification.model import PARAMETERS, compute_label_probabilities, compute_label_rates
from cpbatch.experiments.identification.reporting.estimate_figures import (
    GroupEstimates,
    build_averages_subplot,
    build_estimates_subplot,
)
from cpbatch.experiments.identification.reporting.overview import IdentificationGroup
from cpbatch.numeric.arrays import Floats
from cpbatch.reporting.colours import BLACK, GREY
from cpbatch.reporting.figure_spec import (
    COLUMN_WIDTH,
    DOTTED,
    PAGE_WIDTH,
    Axis,
    FigureSpec,
    Line,
    Mark,
    Points,
    Segments,
    Style,
    Subplot,
    build_proportion_axis,
    compute_padded_limits,
    get_series_style,
)
from cpbatch.reporting.group_figures import (
    GroupMeans,
    arrange_subplots,
    build_means_subplot,
)
from cpbatch.reporting.selection import sample_indices_evenly
from cpbatch.reporting.units import ContinuumUnits
from cpbatch.settings import Sigmoid

MAX_PLOTTED_CURVES = 60  # Per group, in `build_curves_figure`.
MAX_PLOTTED_POSITIONS = 40  # More positions are aggregated into half this many bins.
_MAX_AVERAGED_LISTENERS = 2000  # Per mean curve.
_GRID_SIZE = 81
_PLOTTED_STATUSES = ("ok", "flat")


def _predict_probabilities(
    fits: pl.DataFrame, label_count: int, x: Floats, sigmoid: Sigmoid, max_listeners: int
) -> Floats:
    """Return fitted probabilities at `x` with shape (listener, position, label), for at most `max_listeners`.

    `fits` must contain every boundary of each listener.
    """
    values = fits.select(*PARAMETERS, "proportion").to_numpy().reshape(-1, label_count - 1, len(PARAMETERS) + 1)
    values = values[sample_indices_evenly(len(values), max_listeners), None]
    upper_rates, _ = compute_label_rates(x[:, None], values[..., :-1], sigmoid)
    return compute_label_probabilities(np.where(np.isnan(upper_rates), values[..., -1], upper_rates))


def _build_rate_axis(labels: Sequence[str]) -> Axis:
    return build_proportion_axis(f"Proportion “{labels[0]}”" if len(labels) == 1 else "Proportion of answers")


def _select_displayed_labels(labels: Sequence[str]) -> Sequence[str]:
    """Return the `labels` to plot: only the upper label if there are two, since their probabilities sum to 1."""
    return labels[1:] if len(labels) == 2 else labels


def _bin_proportions(position: Floats, proportion: Floats, weight: Floats) -> tuple[Floats, Floats]:
    """Return `position` and `proportion`, as weighted bin means if there are more than `MAX_PLOTTED_POSITIONS`."""
    if len(position) <= MAX_PLOTTED_POSITIONS:
        return position, proportion
    bin_starts = np.arange(MAX_PLOTTED_POSITIONS // 2) * len(position) // (MAX_PLOTTED_POSITIONS // 2)
    weight_sums, position_sums, proportion_sums = np.add.reduceat(
        [weight, weight * position, weight * proportion], bin_starts, axis=1
    )
    return position_sums / weight_sums, proportion_sums / weight_sums


def _compute_group_means(
    group: IdentificationGroup,
    mean_curves: pl.DataFrame,
    label: str,
    legend: str,
    sigmoid: Sigmoid,
    is_population: bool,
) -> GroupMeans:
    rows = group.group.filter_rows(mean_curves).filter(label=label)
    columns = "position", "proportion", "proportion_low", "proportion_high", "listeners"
    position, mean, low, high, weight = rows.select(columns).cast(pl.Float64).to_numpy().T
    if len(position) > MAX_PLOTTED_POSITIONS:
        position, mean = _bin_proportions(position, mean, weight)
        low = high = np.full_like(mean, np.nan)
    x = np.linspace(*group.position_range, _GRID_SIZE)
    if group.fits.is_empty():
        return GroupMeans(legend, position, mean, low, high)
    if is_population and group.means[0]["listeners"] > 1 and rows.height > 1:
        # The table has the curve at the positions only. This interpolation adds no extremum between them.
        curve = PchipInterpolator(rows["position"].to_numpy(), rows["fit"].to_numpy())(x)
    else:
        probabilities = _predict_probabilities(group.fits, len(group.labels), x, sigmoid, _MAX_AVERAGED_LISTENERS)
        curve = probabilities[..., group.labels.index(label)].mean(axis=0)
    return GroupMeans(legend, position, mean, low, high, (x, curve))


def build_means_figure(
    groups: Sequence[IdentificationGroup],
    mean_curves: pl.DataFrame,
    units: ContinuumUnits,
    sigmoid: Sigmoid,
    is_population: bool,
) -> FigureSpec:
    """Return the figure of the table `mean_curves`. Groups with the same labels share subplots.

    If `is_population`, the lines are its column `fit`, and otherwise the means of the listeners' fitted curves.
    """
    subplots, styles_by_title = [], {group.title: get_series_style(index) for index, group in enumerate(groups)}
    for labels in dict.fromkeys(group.labels for group in groups):
        matching_groups = [group for group in groups if group.labels == labels]
        x_limits = compute_padded_limits(*(group.position_range for group in matching_groups))
        midline = Segments(x_limits[0], 0.5, x_limits[1], 0.5, Style(GREY, 0.6, DOTTED))
        x_axis, top_axis = units.build_axis(x_limits), units.build_hz_axis(x_limits)
        displayed_labels = _select_displayed_labels(labels)
        # Several groups get a subplot per label. A group keeps its style in all subplots, which share a legend.
        styles = [styles_by_title[group.title] for group in matching_groups] if len(groups) > 1 else []
        for subplot_labels in [[label] for label in displayed_labels] if len(groups) > 1 else [displayed_labels]:
            means = [
                _compute_group_means(
                    group,
                    mean_curves,
                    label,
                    group.title if len(subplot_labels) == 1 else f"“{label}”",
                    sigmoid,
                    is_population,
                )
                for group in matching_groups
                for label in subplot_labels
            ]
            y_axis = _build_rate_axis(subplot_labels)
            subplots.append(build_means_subplot(means, x_axis, y_axis, top_axis, [midline], styles))
    column_count = min(len(subplots), 3 if len(subplots) % 3 == 0 else 2)
    return FigureSpec(subplots, column_count, PAGE_WIDTH if len(groups) > 1 else 4.6)


def build_boundaries_figure(
    groups: Sequence[IdentificationGroup], units: ContinuumUnits, is_population: bool
) -> FigureSpec:
    """Return the figure of the locations and widths with status `ok`, by group and boundary.

    Beside them are the estimates of `means` if `is_population`, and otherwise their own means.
    """
    cells = {}
    for group in groups:
        for boundary in range(1, len(group.labels)):
            label_pair = " | ".join(group.labels[boundary - 1 : boundary + 1])
            name = ": ".join(filter(None, [group.level_names, label_pair if len(group.labels) > 2 else ""]))
            fits = group.fits.filter(status="ok", boundary=boundary)
            if fits.height or is_population:
                cells[name or label_pair] = fits, next((row for row in group.means if row["boundary"] == boundary), {})
    groups_label, subplots = ", ".join(groups[0].group.keys.columns), []
    width_column = "width_median" if groups[0].means else "width"
    for measure, quantity, column in (("location", "Boundary", "location"), ("width", "Width", width_column)):
        estimates = {name: GroupEstimates(fits[column].to_numpy(), mean) for name, (fits, mean) in cells.items()}
        build_subplot = build_estimates_subplot if is_population else build_averages_subplot
        subplots.append(build_subplot(measure, units.append_unit(quantity), estimates, groups_label))
    return arrange_subplots(subplots)


def build_curves_figure(groups: Sequence[IdentificationGroup], units: ContinuumUnits, sigmoid: Sigmoid) -> FigureSpec:
    """Return a figure with one subplot per group, showing each listener's fitted rate above each boundary."""
    x_limits, subplots = compute_padded_limits(*(group.position_range for group in groups)), []
    for group in groups:
        x, marks = np.linspace(*group.position_range, _GRID_SIZE // 2), list[Mark]()
        fits = group.fits.filter(pl.col("status").is_in(_PLOTTED_STATUSES))
        for row in fits[sample_indices_evenly(fits.height, MAX_PLOTTED_CURVES)].sort("status").iter_rows(named=True):
            upper_rates, _ = compute_label_rates(x, np.array([row[name] for name in PARAMETERS]), sigmoid)
            if row["status"] == "ok":
                style = Style(get_series_style(row["boundary"] - 1).colour, 0.7, opacity=0.55)
                legend_label = f"boundary {row['boundary']}" if len(group.labels) > 2 else "with a boundary"
            else:
                style, legend_label = Style(GREY, 0.7, DOTTED), "flat"
            marks.append(Line(x, upper_rates, style, legend_label))
        y_axis = (
            _build_rate_axis(group.labels[1:])
            if len(group.labels) == 2
            else build_proportion_axis("Proportion above the boundary")
        )
        subplots.append(
            Subplot(units.build_axis(x_limits), y_axis, marks, group.title, top_axis=units.build_hz_axis(x_limits))
        )
    return FigureSpec(subplots, min(3, len(subplots)), PAGE_WIDTH if len(subplots) > 1 else 4.6)


def build_listener_figure(
    title: str, fits: pl.DataFrame, curve_rows: pl.DataFrame, units: ContinuumUnits, sigmoid: Sigmoid
) -> FigureSpec:
    """Return one listener's figure. `fits` and `curve_rows` are their rows of the tables `fits` and `curves`."""
    labels, marks = [fits["lower_label"][0], *fits["upper_label"]], list[Mark]()
    x = np.linspace(curve_rows["position"][0], curve_rows["position"][-1], _GRID_SIZE)
    fitted_rates = _predict_probabilities(fits, len(labels), x, sigmoid, 1)[0]
    displayed_labels = _select_displayed_labels(labels)
    for n, label in enumerate(displayed_labels):
        position, count, total = curve_rows.filter(label=label).select("position", "n", "total").to_numpy().T
        style, legend_label = get_series_style(n), f"“{label}”" if len(displayed_labels) > 1 else ""
        if fits["status"].is_in(_PLOTTED_STATUSES).any():
            marks.append(Line(x, fitted_rates[:, labels.index(label)], style, legend_label))
        marks.append(Points(*_bin_proportions(position, count / total, total), style, legend_label))
    x_limits = compute_padded_limits(x)
    for fit in fits.filter(status="ok").iter_rows(named=True):
        height = (1 + fit["lapse_left"] - fit["lapse_right"]) / 2
        if fit["location_low"] is not None:
            low, high = np.clip([fit["location_low"], fit["location_high"]], *x_limits)
            marks.append(Segments(low, height, high, height, Style(BLACK, 1.0)))
        if x_limits[0] <= fit["location"] <= x_limits[1]:
            marks.append(Points(fit["location"], height, Style(BLACK, marker="D", size=3.5, is_hollow=True)))
    subplot = Subplot(
        units.build_axis(x_limits),
        _build_rate_axis(displayed_labels),
        marks,
        title,
        top_axis=units.build_hz_axis(x_limits),
    )
    return FigureSpec([subplot], width=COLUMN_WIDTH)
