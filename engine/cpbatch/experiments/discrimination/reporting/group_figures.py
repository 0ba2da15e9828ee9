"""Figures of groups: the heat map, boundaries, classes, pooled curve and mean rates."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import polars as pl

from cpbatch.experiments.discrimination.cohort.groups import CountMatrix, read_count_matrix
from cpbatch.experiments.discrimination.reporting.listener_figures import (
    MAX_POINT_MARKERS,
    AxisLabels,
    ListenerPlotData,
    RateCurve,
    build_curve_subplot,
    get_rate_label,
)
from cpbatch.experiments.discrimination.reporting.overview import MAX_HEAT_MAP_ROWS, RANK, GroupOverview
from cpbatch.formatting import format_count
from cpbatch.numeric.arrays import Floats
from cpbatch.reporting.colours import BLUE, GREY, LIGHT_GREY
from cpbatch.reporting.figure_spec import (
    COLUMN_WIDTH,
    DOTTED,
    PAGE_WIDTH,
    Area,
    Axis,
    FigureSpec,
    HeatMap,
    Line,
    Mark,
    Points,
    Segments,
    Style,
    Subplot,
    build_category_axis,
    build_proportion_axis,
    build_rectangle,
    compute_padded_limits,
    compute_ticks,
    get_series_style,
)
from cpbatch.reporting.group_figures import GroupMeans, build_means_subplot
from cpbatch.reporting.selection import sample_indices_evenly
from cpbatch.reporting.text_layout import LINE_HEIGHT, abbreviate_names
from cpbatch.stats.curve_index import LISTENER_ROW_INDEX

MAX_PLOTTED_INTERVALS = 60  # Listeners; limited so that each has a legible label.


def _format_band_name(peak_count: int | None) -> str:
    return "not tested" if peak_count is None else format_count(peak_count, "peak") if peak_count else "no evidence"


def _build_heat_map_subplot(group: GroupOverview, labels: AxisLabels, height: float) -> Subplot:
    listener_count, (first_position, last_position) = group.ranked_members.height, group.extent
    bands = group.ranked_members.group_by("peaks", maintain_order=True).len()
    band_ends = bands["len"].cum_sum().to_numpy()
    marks: list[Mark] = [Segments(first_position, band_ends[:-1], last_position, band_ends[:-1], Style("#ffffff"))]
    if listener_count <= MAX_HEAT_MAP_ROWS:
        style = Style(size=min(3.5, 320 / listener_count), is_hollow=True)
        marks.append(Points(group.boundaries["location"], group.boundaries[RANK] + 0.5, style))
    band_labels = [f"{_format_band_name(peak_count)} ({size:,})" for peak_count, size in bands.iter_rows()]
    # Separate the labels of thin bands, then clamp them to the subplot.
    label_offsets = np.arange(len(band_labels)) * listener_count * LINE_HEIGHT / (72 * height)
    label_positions = label_offsets + np.maximum.accumulate(
        band_ends - bands["len"].to_numpy() / 2 - label_offsets
    ).clip(max=listener_count - label_offsets[-1])
    y_axis = Axis("Listeners", (listener_count, 0), list(zip(label_positions.tolist(), band_labels, strict=True)))
    heat_map = HeatMap(group.heat_map_values, Axis(f"{labels.rate}, smoothed", (0, 1)))
    top_axis = labels.units.build_hz_axis(group.extent)
    return Subplot(
        labels.units.build_axis(group.extent), y_axis, marks, height=height, top_axis=top_axis, heat_map=heat_map
    )


def build_heat_map_figure(group: GroupOverview, labels: AxisLabels) -> FigureSpec:
    return FigureSpec([_build_heat_map_subplot(group, labels, min(3.2, 1.8 + 0.025 * group.ranked_members.height))])


def build_overview_figure(
    group: GroupOverview, examples: Sequence[tuple[ListenerPlotData, str]], labels: AxisLabels
) -> FigureSpec:
    """Return the heat map next to one subplot for each (listener, title) in `examples`."""
    subplots = [
        build_curve_subplot(listener.combined_plot, labels, title, 1.0)._replace(has_bold_title=False)
        for listener, title in examples
    ]
    return FigureSpec(subplots, 1, 1.25 * PAGE_WIDTH, side_subplot=_build_heat_map_subplot(group, labels, 3.2))


def build_boundary_figure(group: GroupOverview, labels: AxisLabels) -> FigureSpec:
    # Listeners with a boundary sort first, so their ranks are contiguous.
    ranks = sample_indices_evenly(group.boundaries[RANK].n_unique(), MAX_PLOTTED_INTERVALS)
    displayed_peaks = group.boundaries.filter(pl.col(RANK).is_in(ranks))
    limits = compute_padded_limits(group.extent, margin=0.02)
    rows = np.arange(len(ranks))
    marks: list[Mark] = [Segments(limits[0], rows, limits[1], rows, Style("#eeeeee", 0.5))]
    for (peak,), peak_rows in displayed_peaks.sort("peak").group_by("peak", maintain_order=True):
        style, y = get_series_style(peak - 1), np.searchsorted(ranks, peak_rows[RANK])
        marks.append(Segments(peak_rows["location_low"], y, peak_rows["location_high"], y, Style(style.colour, 1)))
        x, is_at_limit = peak_rows["location"].to_numpy(), peak_rows["at_limit"].is_not_null().to_numpy()
        marks.append(Points(x[~is_at_limit], y[~is_at_limit], style, f"boundary {peak}"))
        marks.append(Points(x[is_at_limit], y[is_at_limit], style._replace(is_hollow=True)))
    if displayed_peaks["at_limit"].count():
        marks.append(Points([], [], Style(is_hollow=True), "open: the fit is on a limit"))
    listener_axis = build_category_axis(
        "Listener", abbreviate_names(group.ranked_members["listener"].gather(ranks).to_list()), is_inverted=True
    )
    x_axis, top_axis = labels.units.build_axis(limits), labels.units.build_hz_axis(limits)
    counts, edges = np.histogram(group.boundaries["location"], 40, group.extent)
    max_count = max(3, int(counts.max()))
    integer_ticks = [tick for tick in compute_ticks(0, max_count, 3) if tick[0] % 1 == 0]
    outline = Area(edges.repeat(2), np.pad(counts.repeat(2), 1), Style(GREY))
    histogram = Subplot(
        x_axis, Axis("Boundaries", (0, max_count), integer_ticks), [outline], height=0.7, top_axis=top_axis
    )
    return FigureSpec([histogram, Subplot(x_axis, listener_axis, marks, height=0.3 + 0.11 * len(ranks))])


def build_class_figure(group: GroupOverview) -> FigureSpec:
    classes, marks = group.get_table("classes"), list[Mark]()
    shift = 0.19 if classes.height else 0.0
    percentages = 100 * np.array(group.listener_counts) / sum(group.listener_counts)
    for peak_count, value in enumerate(percentages):
        marks.append(
            build_rectangle(
                peak_count - shift - 0.18, peak_count - shift + 0.18, 0, value, Style(LIGHT_GREY), "tested singly"
            )
        )
    y_max = percentages.max()
    if classes.height:
        for peak_count, value in classes.select("peaks", "share").iter_rows():
            marks.append(
                build_rectangle(peak_count + 0.01, peak_count + 0.37, 0, 100 * value, Style(BLUE), "cohort model")
            )
        x, low, high = classes["peaks"] + shift, 100 * classes["share_low"], 100 * classes["share_high"]
        marks.append(Segments(x, low, x, high, Style(), "95% CI"))
        y_max = max(y_max, high.to_numpy().max())
    x_axis = build_category_axis("Number of boundaries", [str(peak_count) for peak_count in range(len(percentages))])
    return FigureSpec([Subplot(x_axis, Axis("Listeners (%)", (0, 1.04 * y_max)), marks)], width=COLUMN_WIDTH)


def build_pooled_figure(group: GroupOverview, labels: AxisLabels) -> FigureSpec:
    return FigureSpec([build_curve_subplot(group.pooled_plot, labels, "", 2.0)._replace(has_bold_title=False)])


_BIN_COUNT, _COARSE_BIN_COUNT = 26, 13  # For dense designs; coarse if groups are many or small.
_MAX_OVERLAID_GROUPS = 4


class _MeansSeries(NamedTuple):
    group: GroupOverview
    means: GroupMeans

    @property
    def distance(self) -> float | None:
        """The distance common to all the group's pairs, or None."""
        members = self.group.members
        distances = members["distance"].unique().to_list() if "distance" in members.columns else []
        return distances[0] if len(distances) == 1 else None


def _choose_bin_count(groups: Sequence[GroupOverview]) -> int:
    return (
        _COARSE_BIN_COUNT
        if len(groups) > 2 or min(group.poolable_members.height for group in groups) < 10
        else _BIN_COUNT
    )


def format_means_caption(groups: Sequence[GroupOverview]) -> str:
    rate_text = get_rate_label(groups[0].result.record.settings.chance).lower()
    sentences = [f"The mean {rate_text} along the continuum, with 95% confidence intervals over listeners."]
    if max(group.poolable_members.height for group in groups) == 1:
        sentences = [f"The {rate_text} along the continuum."]
    if any((group.poolable_members["positions"] > MAX_POINT_MARKERS).any() for group in groups):
        sentences.append(f"Neighbouring positions are joined into {_choose_bin_count(groups)} points.")
    has_pooled_fit = [group.has_rows("pooled_fits") for group in groups]
    if all(has_pooled_fit):
        sentences.append("Each curve is the model that was selected for the pooled answers.")
    elif any(has_pooled_fit):
        sentences.append("A curve is the model selected for the pooled answers, or in a small group the mean fit.")
    elif any(group.listener_counts for group in groups):
        sentences.append("Each curve is the mean of the listeners' selected models.")
    if any(group.pooled_plot.locations for group, has_fit in zip(groups, has_pooled_fit, strict=True) if has_fit):
        sentences.append("Where listeners' boundaries differ, a pooled peak is wider and lower than their own.")
    if any(group.poolable_members.height < group.members.height for group in groups):
        sentences.append("Listeners who always gave one answer, or scored below chance, are left out.")
    return " ".join(sentences)


def build_means_figure(groups: Sequence[GroupOverview]) -> FigureSpec:
    """Return the figure of each group's mean rates, with confidence intervals and the fitted curve."""
    bin_count = _choose_bin_count(groups)
    series = [_MeansSeries(group, _compute_group_means(group, len(groups) > 1, bin_count)) for group in groups]
    subplots = [_build_means_subplot(partition) for partition in _partition_into_subplots(series)]
    if len(subplots) > 1:
        subplots = [subplot._replace(height=1.7) for subplot in subplots]
    return FigureSpec(
        subplots, min(2, len(subplots)), 5.0 if len(subplots) == 1 else 7.0, has_subplot_legends=len(subplots) > 1
    )


def _partition_into_subplots(series: Sequence[_MeansSeries]) -> Iterator[list[_MeansSeries]]:
    """Yield lists of `series` that can share a subplot: equal distance and mostly overlapping position ranges."""
    while series:
        compatible_series = [candidate for candidate in series if _is_overlay_compatible(series[0], candidate)]
        subplot_count = math.ceil(len(compatible_series) / _MAX_OVERLAID_GROUPS)
        partition = compatible_series[: math.ceil(len(compatible_series) / subplot_count)]
        yield partition
        series = [candidate for candidate in series if all(candidate is not member for member in partition)]


def _is_overlay_compatible(first: _MeansSeries, second: _MeansSeries) -> bool:
    starts, ends = zip(first.group.extent, second.group.extent, strict=True)
    return first.distance == second.distance and 2 * (min(ends) - max(starts)) >= max(ends) - min(starts)


def _build_means_subplot(series: Sequence[_MeansSeries]) -> Subplot:
    units, chance = series[0].group.units, series[0].group.result.record.settings.chance
    limits = compute_padded_limits(*(group_series.group.extent for group_series in series))
    positions = np.unique(np.concatenate([group_series.means.x for group_series in series]).round(units.decimals + 2))
    x_axis = units.build_pair_axis(limits, positions.tolist(), series[0].distance)
    chance_lines = [Line(limits, (chance, chance), Style(GREY, 0.8, DOTTED), "chance")] if chance else []
    y_axis = build_proportion_axis(get_rate_label(chance))
    return build_means_subplot(
        [group_series.means for group_series in series], x_axis, y_axis, units.build_hz_axis(limits), chance_lines
    )


def _compute_group_means(group: GroupOverview, include_title: bool, bin_count: int) -> GroupMeans:
    members = group.poolable_members.sort(LISTENER_ROW_INDEX)
    counts = read_count_matrix(group.curves, members)
    label = f"{group.title} (n = {members.height:,})" if include_title else f"n = {members.height:,}"
    fit = group.pooled_plot.fit if group.has_rows("pooled_fits") else _compute_mean_fit(group, members)
    if len(counts.position) > MAX_POINT_MARKERS:
        bin_starts = np.arange(bin_count) * len(counts.position) // bin_count
        trials = counts.trials.sum(axis=0, dtype=float)
        centres = np.add.reduceat(trials * counts.position, bin_starts) / np.add.reduceat(trials, bin_starts)
        counts = CountMatrix(centres, *(np.add.reduceat(values, bin_starts, axis=1) for values in counts[1:]))
    return GroupMeans.from_rates(label, counts.position, _compute_rates(counts), fit)


def _compute_mean_fit(group: GroupOverview, members: pl.DataFrame) -> RateCurve | None:
    if not group.listener_counts:
        return None
    # A listener without a selected model contributes their observed rates.
    trials = pl.col("different") + pl.col("same")
    expected = (pl.col("fit") * trials).fill_nan(None).fill_null(pl.col("different"))
    counts = read_count_matrix(group.curves.with_columns(different=expected, same=trials - expected), members)
    return RateCurve(counts.position, np.nanmean(_compute_rates(counts), axis=0))


def _compute_rates(counts: CountMatrix) -> Floats:
    return np.asarray(counts.different / np.where(counts.trials > 0, counts.trials, np.nan))
