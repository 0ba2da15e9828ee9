"""Benchmark results: run times, the optima reached, and fit quality against the number of starts."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
lazy from matplotlib.figure import Figure
lazy from matplotlib.ticker import FormatStrFormatter, PercentFormatter

from cpbatch.benchmark.timing import OPTIMUM_TOLERANCE
from cpbatch.errors import InputError, Option
from cpbatch.formatting import format_aligned_table, format_count, wrap_paragraph
from cpbatch.settings import DEFAULT_RESTARTS
from cpbatch.storage.atomic import open_atomic
lazy from cpbatch.reporting.figure_spec import PAGE_WIDTH
lazy from cpbatch.reporting.matplotlib_renderer import add_legend, create_figure, get_plot_options, use_plot_style

ENGINE_NAME, MINUIT_NAME = "cpbatch", "iminuit, compiled"
DEFAULT_START_COUNT = DEFAULT_RESTARTS["hybrid"]
_DISPLAYED_START_COUNTS = (1, 10, 30, 100, 300)  # For the reference optimisers.


def format_quality_summary(table: pl.DataFrame) -> str:
    """Format the quality `table`, with the start count at which each optimiser matches cpbatch's default."""
    default_row = table.filter(contender=ENGINE_NAME, starts=DEFAULT_START_COUNT).row(0, named=True)
    table = table.with_columns(ratio=pl.col("seconds") / default_row["seconds"])
    is_engine = pl.col("contender") == ENGINE_NAME
    displayed_rows = table.filter(is_engine | pl.col("starts").is_in(_DISPLAYED_START_COUNTS))
    rows = [["", "starts", "seconds", "times cpbatch's default", "reached"]] + [
        [name, f"{start_count:,}", f"{seconds:.3f}", f"{time_ratio:,.1f}", f"{success_rate:.1%}"]
        for name, start_count, seconds, success_rate, time_ratio in displayed_rows.rows()
    ]
    lines = [f"cpbatch's default reaches the best optimum in {default_row['reached']:.1%} of fits."]
    for (name,), sweep_rows in table.filter(~is_engine).group_by("contender", maintain_order=True):
        matching_rows = sweep_rows.filter(pl.col("reached") >= default_row["reached"])
        status_text, row = (
            ("gets there", matching_rows[0]) if matching_rows.height else ("is still short", sweep_rows[-1])
        )
        start_count, time_ratio = row.select("starts", "ratio").row(0)
        lines.append(
            f"  {name} {status_text} at {format_count(start_count, 'start')}, {time_ratio:,.0f} times as long."
        )
    if MINUIT_NAME not in table["contender"]:
        lines.append("  iminuit is not timed. For that: pip install iminuit")
    return "\n".join(["Time against quality", format_aligned_table(rows), "", *lines])


def plot_quality(table: pl.DataFrame, is_simulated: bool) -> Figure:
    """Plot each optimiser's proportion of fits within tolerance of the best optimum against seconds."""
    with use_plot_style():
        figure = create_figure(PAGE_WIDTH, 3.4, is_simulated)
        axes = figure.subplots()
        for series_index, ((name,), sweep_rows) in enumerate(table.group_by("contender", maintain_order=True)):
            has_marker = sweep_rows["starts"].is_in(_DISPLAYED_START_COUNTS) | (name == ENGINE_NAME)
            line_style = get_plot_options(series_index)
            line_style.update(label=name, markevery=np.flatnonzero(has_marker).tolist(), clip_on=False)
            axes.plot(sweep_rows["seconds"], sweep_rows["reached"], **line_style)
        axes.set(
            xscale="log", xlabel="Seconds", ylabel=f"Fits within {OPTIMUM_TOLERANCE} of the best optimum", ylim=(0, 1)
        )
        axes.xaxis.set_major_formatter(FormatStrFormatter("%g"))
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        add_legend(figure)
    return figure


@dataclass(frozen=True, eq=False)
class Benchmark:
    """The result of `run_benchmark`. In its tables, the column `contender` names a timed implementation.

    Attributes
    ----------
    description : str
        The input size, the core count, and what each implementation's time includes.
    times : polars.DataFrame
        One row per `contender`: the median `seconds` over `runs`, and the `speedup` over the implementation in
        `against`.
    optima : polars.DataFrame
        One row per `contender` and category of fit (the second column): the proportion of fits that `reached` the best
        log-likelihood to within 0.01, and the `worst_gap` from it.
    quality : polars.DataFrame
        One row per `contender` and number of `starts`, with `seconds` and `reached`. Empty without `rivals`.
    simulated : bool
        Whether the input was simulated.
    format_category_heading : callable
        Formats a category of `optima` as a column heading of the summary.
    """

    description: str
    times: pl.DataFrame
    optima: pl.DataFrame
    quality: pl.DataFrame = field(default_factory=pl.DataFrame)
    simulated: bool = False
    format_category_heading: Callable[[Any], str] = str

    def summary(self) -> str:
        """Format the description and tables.

        Returns
        -------
        str
            The text that `cpbatch benchmark` prints.
        """
        time_rows = [["", "seconds", "speed"]] + [
            [name, f"{seconds:.3f}", f"{speedup:,.{0 if speedup > 100 else 2}f} times {baseline}" if baseline else ""]
            for name, seconds, _, baseline, speedup in self.times.iter_rows()
        ]
        categories = self.optima.to_series(1).unique(maintain_order=True)
        optimum_rows = [["", *map(self.format_category_heading, categories), "worst gap"]]
        for (name,), rows in self.optima.group_by("contender", maintain_order=True):
            proportions = {category: f"{proportion:.1%}" for _, category, proportion, _ in rows.iter_rows()}
            worst_gap = f"{rows['worst_gap'].to_numpy().max():.3f}"
            optimum_rows.append([name, *(proportions.get(category, "") for category in categories), worst_gap])
        heading = f"Fits within {OPTIMUM_TOLERANCE} of the best log-likelihood that any contender found"
        sections = [
            wrap_paragraph(self.description),
            format_aligned_table(time_rows),
            f"{heading}\n{format_aligned_table(optimum_rows)}",
        ]
        return "\n\n".join([*sections, format_quality_summary(self.quality)] if self.quality.height else sections)

    def figure(self) -> Figure:
        """Plot the proportion of fits that reach the best optimum against run time.

        Returns
        -------
        matplotlib.figure.Figure
            The plot of `quality`, with one line per optimiser.

        Raises
        ------
        InputError
            If the benchmark ran without `rivals`.
        """
        if self.quality.is_empty():
            raise InputError(t"The plot needs a benchmark with the stronger rivals. Add {Option('rivals', True)}.")
        return plot_quality(self.quality, self.simulated)

    def save_plot(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write the plot that `figure` returns as a PNG file.

        Parameters
        ----------
        path : str or os.PathLike
            The output file.
        overwrite : bool, default False
            Replace `path` if it exists.

        Raises
        ------
        InputError
            If the benchmark ran without `rivals`, or if `path` exists and `overwrite` is False.
        """
        with open_atomic(Path(path), overwrite) as stream:
            self.figure().savefig(stream, format="png", dpi=150)
