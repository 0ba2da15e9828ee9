"""Per-listener figures after Boersma & Chládková's Figures 2 and 3, and the data that they plot."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import polars as pl

from cpbatch.experiments.discrimination.fitting.estimates import compute_smoothed_curves, evaluate_curves
from cpbatch.experiments.discrimination.fitting.series import build_series_arrays, get_series_keys
from cpbatch.experiments.discrimination.model import FIRST_PEAK
from cpbatch.experiments.discrimination.tables import DiscriminationResultTables, extract_estimates
from cpbatch.formatting import format_group_title
from cpbatch.numeric.arrays import Floats
from cpbatch.reporting.colours import BLACK, BLUE, LIGHT_GREY, SKY_BLUE, VERMILION
from cpbatch.reporting.components import Row
from cpbatch.reporting.figure_spec import (
    COLUMN_WIDTH,
    DASHED,
    DOTTED,
    PAGE_WIDTH,
    FigureSpec,
    Line,
    Mark,
    Points,
    Segments,
    Style,
    Subplot,
    build_proportion_axis,
    compute_padded_limits,
)
from cpbatch.reporting.units import ContinuumUnits
from cpbatch.stats.curve_index import LISTENER_ROW_INDEX, iter_curve_blocks

MAX_POINT_MARKERS = 30  # Up to this many positions are drawn as points instead of vertical lines.
MAX_PLOTTED_POSITIONS = 260  # More positions are binned, since their lines would overlap.


class RateCurve(NamedTuple):
    x: Floats
    rate: Floats


@dataclass(frozen=True)
class SubplotData:
    """The curves and markers of one subplot."""

    title: str
    smoothed: RateCurve
    raw: RateCurve | None = None
    fit: RateCurve | None = None
    smoothed_fit: RateCurve | None = None
    locations: Sequence[float] = ()
    flanks: Sequence[float] = ()  # Each location ± its width.
    selected: bool = False

    @property
    def limits(self) -> tuple[float, float]:
        return compute_padded_limits(self.smoothed.x[[0, -1]], margin=0.03)


class ListenerPlotData(NamedTuple):
    title: str
    data: SubplotData  # The paper's Figure 2.
    models: list[SubplotData]  # The paper's Figure 3.

    @property
    def combined_plot(self) -> SubplotData:
        """The raw data with the selected model, if there is one."""
        selected_plot = next((plot for plot in self.models if plot.selected), self.data)
        return replace(selected_plot, raw=self.data.raw)


def has_location(peak: Row) -> bool:
    """Return whether `peak` has a defined location, which a peak of height 0 lacks."""
    return "min_height" not in (peak["at_limit"] or "")


def get_rate_label(chance: float) -> str:
    return "Proportion discriminated" if chance else "Proportion “different”"


def build_listener_plots(
    result: DiscriminationResultTables, curves: pl.LazyFrame, members: pl.DataFrame
) -> dict[int, ListenerPlotData]:
    """Return the plot data of `members`, keyed by row index in `listeners`.

    Each model's curves are computed for all members in one call.
    """
    settings, members = result.record.settings, members.filter(pl.col("positions") > 0).sort(LISTENER_ROW_INDEX)
    if members.is_empty():
        return {}
    keys, position_counts = get_series_keys(result.listeners, settings), members["positions"].to_numpy()
    series = [
        block[np.arange(start, start + size)]
        for member_indices, block, starts in iter_curve_blocks(
            curves.select(*keys, "position", "different", "same", "smoothed", "smoothed_fit"), members
        )
        for start, size in zip(starts, position_counts[member_indices], strict=True)
    ]
    title_keys = ["listener", *(key for key in keys[1:] if result.listeners[key].n_unique() > 1)]
    plots = [
        ListenerPlotData(_format_series_title(members.row(n, named=True), title_keys), build_data_plot(rows), [])
        for n, rows in enumerate(series)
    ]
    indexed_keys = members.select(keys).with_row_index(LISTENER_ROW_INDEX)
    fits, peaks = (
        table.join(indexed_keys, on=keys, nulls_equal=True).sort(LISTENER_ROW_INDEX, maintain_order=True)
        for table in (result.fits, result.peaks)
    )
    refits = peaks.filter(pl.col("peaks").is_null()).partition_by(LISTENER_ROW_INDEX, as_dict=True)
    for (peak_count,), models in fits.sort("peaks", LISTENER_ROW_INDEX).group_by("peaks", maintain_order=True):
        model_peaks = peaks.filter(peaks=peak_count)
        _, arrays = build_series_arrays(pl.concat(series[n] for n in models[LISTENER_ROW_INDEX]), settings)
        estimates, peak_rows = extract_estimates(models, model_peaks), model_peaks.rows(named=True)
        smoothed = compute_smoothed_curves(arrays, estimates, np.full(models.height, peak_count), settings.smoothing)[2]
        for i, (n, is_selected) in enumerate(models.select(LISTENER_ROW_INDEX, "selected").iter_rows()):
            rates = smoothed[arrays.offsets[i] : arrays.offsets[i + 1]]
            is_selected = bool(is_selected) and (n,) not in refits
            plot = build_model_plot(
                plots[n].data, estimates[i], peak_rows[i * peak_count : (i + 1) * peak_count], is_selected
            )
            plots[n].models.append(
                replace(plot, smoothed_fit=_downsample_curve(series[n]["position"].to_numpy(), rates))
            )
    for (n,), rows in refits.items():
        smoothed_fit = _downsample_curve(series[n]["position"].to_numpy(), series[n]["smoothed_fit"].to_numpy())
        plots[n].models.append(replace(build_refit_plot(plots[n].data, rows), smoothed_fit=smoothed_fit))
    return dict(zip(members[LISTENER_ROW_INDEX], plots, strict=True))


def _format_series_title(row: Row, keys: Sequence[str]) -> str:
    return format_group_title(["Listener", *keys[1:]], [row[key] for key in keys])


def format_model_title(peak_count: int) -> str:
    return f"{peak_count}-peak model" if peak_count else "Flat model"


def build_data_plot(rows: pl.DataFrame) -> SubplotData:
    x, different = rows["position"].to_numpy(), rows["different"].to_numpy()
    trials = different + rows["same"].to_numpy()
    raw = RateCurve(x, different / trials)
    if len(x) > MAX_PLOTTED_POSITIONS:
        bin_trials, position_sums, bin_different = (
            np.histogram(x, MAX_PLOTTED_POSITIONS, weights=w)[0] for w in (trials, trials * x, different)
        )
        raw = RateCurve(
            position_sums[bin_trials > 0] / bin_trials[bin_trials > 0],
            bin_different[bin_trials > 0] / bin_trials[bin_trials > 0],
        )
    return SubplotData("Data", _downsample_curve(x, rows["smoothed"].to_numpy()), raw)


def build_model_plot(data: SubplotData, estimate: Floats, peaks: Sequence[Row], is_selected: bool) -> SubplotData:
    located_peaks = [peak for peak in peaks if has_location(peak)]
    first_position, last_position = data.smoothed.x[[0, -1]]
    # Sample more densely around each peak, to preserve the shape and maximum of a narrow one.
    peak_grids = (peak["location"] + peak["width"] * np.linspace(-3, 3, 25) for peak in located_peaks)
    base_grid = np.linspace(first_position, last_position, 60 if located_peaks else 2)
    x = np.unique(np.concatenate([base_grid, *peak_grids]).clip(first_position, last_position))
    return SubplotData(
        f"{format_model_title(len(peaks))} (selected)" if is_selected else format_model_title(len(peaks)),
        data.smoothed,
        raw=data.raw if len(data.smoothed.x) <= MAX_POINT_MARKERS else None,
        fit=RateCurve(x, evaluate_curves(x, estimate[None], np.array([(len(estimate) - FIRST_PEAK) // 3]))[0]),
        locations=[peak["location"] for peak in located_peaks],
        flanks=[peak["location"] + side * peak["width"] for peak in located_peaks for side in (-1, 1)],
        selected=is_selected,
    )


def build_refit_plot(data: SubplotData, rows: pl.DataFrame) -> SubplotData:
    """Return the plot of a listener's refitted `rows` of `peaks`, using their minimum `baseline` for the curve."""
    baseline = rows["baseline"].to_numpy().min()
    gaussians = rows.select(pl.col("height") - pl.col("baseline") + baseline, "location", "width").to_numpy()
    plot = build_model_plot(
        data, np.array([np.nan, baseline, *gaussians.ravel()]), rows.filter("selected").rows(named=True), True
    )
    return replace(plot, title="Refitted (selected)")


def _downsample_curve(x: Floats, rate: Floats) -> RateCurve:
    if len(x) <= MAX_PLOTTED_POSITIONS:
        return RateCurve(x, rate)
    grid = np.linspace(x[0], x[-1], MAX_PLOTTED_POSITIONS)
    return RateCurve(grid, np.interp(grid, x, rate))


class AxisLabels(NamedTuple):
    rate: str
    units: ContinuumUnits


def build_curve_subplot(plot: SubplotData, labels: AxisLabels, title: str, height: float = 1.15) -> Subplot:
    marks: list[Mark] = []
    is_coarse = len(plot.smoothed.x) <= MAX_POINT_MARKERS
    if plot.raw and not is_coarse:
        marks.append(Segments(plot.raw.x, 0, *plot.raw, Style(LIGHT_GREY, 0.6), "raw data"))
    if plot.smoothed_fit:
        marks.append(Line(*plot.smoothed_fit, Style(SKY_BLUE, 3.5, opacity=0.45), "smoothed fit"))
    marks.append(Line(*plot.smoothed, Style(BLACK, 0.9), "smoothed data"))
    if plot.fit:
        marks.append(Line(*plot.fit, Style(BLUE, dash=DASHED), "fit"))
    for x, dash, label in ((plot.locations, (), "location"), (plot.flanks, DOTTED, "location ± width")):
        if x:
            marks.append(Segments(x, 0, x, 1, Style(VERMILION, 0.7, dash), label))
    if plot.raw and is_coarse:
        marks.append(Points(*plot.raw, Style(size=3.2, is_hollow=True), "raw data"))
    x_axis, top_axis = labels.units.build_axis(plot.limits), labels.units.build_hz_axis(plot.limits)
    return Subplot(x_axis, build_proportion_axis(labels.rate, 2), marks, title, plot.selected, height, top_axis)


def _build_grid_figure(subplots: Sequence[Subplot | None], column_count: int) -> FigureSpec:
    return FigureSpec(
        subplots, column_count, COLUMN_WIDTH if column_count == 1 else max(PAGE_WIDTH, 2.2 * column_count)
    )


def build_data_figure(listeners: Sequence[ListenerPlotData], labels: AxisLabels) -> FigureSpec:
    """Return the paper's Figure 2, with one subplot per listener."""
    return _build_grid_figure(
        [build_curve_subplot(listener.data, labels, listener.title) for listener in listeners], len(listeners)
    )


def build_models_figure(listeners: Sequence[ListenerPlotData], labels: AxisLabels) -> FigureSpec:
    """Return the paper's Figure 3, with one column per listener and one row per model."""
    subplots: list[Subplot | None] = []
    for model_index in range(max(len(listener.models) for listener in listeners)):
        for listener in listeners:
            plot = listener.models[model_index] if model_index < len(listener.models) else None
            subplots.append(
                build_curve_subplot(plot, labels, ("" if model_index else f"{listener.title}\n") + plot.title)
                if plot
                else None
            )
    return _build_grid_figure(subplots, len(listeners))


def build_listener_figure(listener: ListenerPlotData, labels: AxisLabels) -> FigureSpec:
    """Return the data and model subplots (Figures 2 and 3) of one `listener`."""
    subplots = [build_curve_subplot(plot, labels, plot.title) for plot in (listener.data, *listener.models)]
    column_count = min(len(subplots), 3)
    return FigureSpec(subplots, column_count, PAGE_WIDTH * column_count / 3, listener.title)
