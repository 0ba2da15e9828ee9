"""The figure of a power study. Error bars are 95% intervals of the sampling error."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import polars as pl
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator, PercentFormatter

from cpbatch.power.table import TARGET_POWER, PowerTableSpec
from cpbatch.reporting.figure_spec import PAGE_WIDTH
from cpbatch.reporting.matplotlib_renderer import (
    add_legend,
    create_figure,
    get_plot_options,
    use_plot_style,
)
from cpbatch.storage.tables import add_interval_columns

_PANELS_PER_ROW = 3
_X_AXIS_LABELS = {"trials": "Trials a listener", "listeners": "Listeners in a group"}


@use_plot_style()
def plot_power(table: pl.DataFrame, table_spec: PowerTableSpec) -> Figure:
    """Plot the detection rate and precision, or with several measures the detection rate of each."""
    panels = [(table, "detected", "Detected"), (table, table_spec.error, table_spec.error_label)]
    if "measure" in table.columns and table["measure"].n_unique() > 1:
        panels = [(rows, "detected", f"Detected: {rows['measure'][0]}") for rows in table.partition_by("measure")]
    column_count = min(len(panels), _PANELS_PER_ROW)
    row_count = -(-len(panels) // column_count)
    figure = create_figure(PAGE_WIDTH, 0.8 + 2.4 * row_count, is_simulated=True)
    x_column = "listeners" if table_spec.by_size and table["trials"].n_unique() == 1 else "trials"
    ticks = table[x_column].unique().sort().to_list()
    for panel_index, (rows, metric, label) in enumerate(panels):
        axes = figure.add_subplot(row_count, column_count, panel_index + 1)
        for column, series, line_style in _iter_line_series(rows, metric, table_spec, x_column):
            _plot_with_intervals(
                axes, series, x_column, column, line_style if panel_index == 0 else line_style | {"label": None}
            )
        axes.set(
            xscale="log", xlabel=_X_AXIS_LABELS[x_column], ylabel=label, ylim=(0, 1 if metric == "detected" else None)
        )
        axes.set(xticks=ticks, xticklabels=map(str, ticks))
        axes.xaxis.set_minor_locator(NullLocator())
        axes.tick_params("x", labelrotation=90 * (len(ticks) > 4))
        if metric == "detected":
            axes.axhline(TARGET_POWER, color="0.6", linewidth=0.8, zorder=0)
            axes.yaxis.set_major_formatter(PercentFormatter(1))
    add_legend(figure)
    return figure


def _iter_line_series(
    table: pl.DataFrame, metric: str, table_spec: PowerTableSpec, x_column: str
) -> Iterator[tuple[str, pl.DataFrame, dict[str, Any]]]:
    """Yield the column name, rows and style of each line."""
    candidate_keys = ("positions", "listeners") if table_spec.by_size else ("positions",)
    keys = [key for key in candidate_keys if key in table.columns and key != x_column] or ["trials"]
    for series_index, (values, rows) in enumerate(table.group_by(keys, maintain_order=True)):
        label = ", ".join(f"{value} {key}" for key, value in zip(keys, values, strict=True))
        line_style = get_plot_options(series_index) | {"linestyle": "-", "clip_on": False, "label": label}
        yield metric, rows.unique(x_column).sort(x_column), line_style
        if metric == "detected" and "pooled_detected" in rows.columns:
            for line_number, pooled_rows in enumerate(rows.drop_nulls("pooled_detected").partition_by("listeners"), 1):
                label = f"the same, {pooled_rows['listeners'][0]} listeners pooled"
                yield (
                    "pooled_detected",
                    pooled_rows,
                    line_style | {"linestyle": (0, (2 * line_number, 2)), "fillstyle": "none", "label": label},
                )


def _plot_with_intervals(
    axes: Axes, rows: pl.DataFrame, x_column: str, metric: str, line_style: dict[str, Any]
) -> None:
    x, value, low, high = np.asarray(rows.select(x_column, *add_interval_columns(metric)).to_numpy(), float).T
    (line,) = axes.plot(x, value, **line_style)
    axes.vlines(x, low, high, color=line.get_color(), linewidth=0.8)
