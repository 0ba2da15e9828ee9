"""Matplotlib rendering of a `FigureSpec`, for figure files and user customisation.

Other Matplotlib figures get the same style by calling `create_figure` inside `use_plot_style()`.
"""

import io
import math
import threading
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Polygon
from matplotlib.path import Path

from cpbatch.reporting.components import Chart
from cpbatch.reporting.figure_spec import (
    COLUMN_WIDTH,
    Annotation,
    Area,
    FigureSpec,
    Legend,
    Line,
    Points,
    Segments,
    Subplot,
    build_legend,
    get_series_style,
)
from cpbatch.reporting.text_layout import estimate_text_width, fit_tick_labels, get_y_font_size, wrap_text, wrap_y_label

_RC_PARAMS: dict[Any, Any] = {
    "text.parse_math": False,  # A listener ID such as $x_1$ must not be parsed as maths.
    "text.usetex": False,
    "axes.formatter.use_mathtext": False,
    "axes.formatter.useoffset": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "cpbatch",
    "pdf.fonttype": 42,
    "font.family": "sans-serif",
    "font.sans-serif": ["DejaVu Sans", "Verdana", "Arial"],
    "font.size": 8,
    "axes.titlesize": 8.5,
    "axes.titley": 1.0,  # Automatic title placement would measure every tick label again.
    "figure.titlesize": 9,
    "figure.labelsize": 8,
    "legend.frameon": False,
    "legend.handlelength": 2.4,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.linewidth": 0.6,
    "lines.linewidth": 1.2,
    "lines.markersize": 4,
    "savefig.dpi": 300,
}
# rcParams is process-global, so concurrent threads would restore each other's values.
_RC_LOCK = threading.RLock()


@contextmanager
def use_plot_style() -> Iterator[None]:
    """Apply cpbatch's rcParams within the context, and restore the user's on exit."""
    with _RC_LOCK, mpl.rc_context(_RC_PARAMS):
        yield


class StyledFigure(Figure):
    """A figure that applies cpbatch's rcParams in `savefig`, where Matplotlib reads some of them."""

    def savefig(self, *args: Any, **kwargs: Any) -> None:
        with use_plot_style():
            super().savefig(*args, **kwargs)

    def _repr_png_(self) -> bytes:
        """Return a PNG for notebooks, which display a plain `Figure` only after pyplot has been used."""
        return encode_figure(self, "png", dpi=120)


def create_figure(width: float, height: float, is_simulated: bool = False) -> Figure:
    figure = StyledFigure((width, height), layout="constrained")
    if is_simulated:
        figure.suptitle("Simulated data", x=0.995, ha="right", fontsize=7, style="italic", color="0.3")
    return figure


def add_legend(figure: Figure) -> None:
    """Add a legend below `figure`, with one entry per distinct label in its axes."""
    handles_by_label = {
        label: handle for axes in figure.axes for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)
    }
    column_count = 6 if figure.get_figwidth() > COLUMN_WIDTH else 2
    figure.legend(
        handles_by_label.values(),
        handles_by_label.keys(),
        loc="outside lower center",
        ncols=column_count,
        columnspacing=1.2,
    )


def get_plot_options(index: int) -> dict[str, Any]:
    """Return the `Axes.plot` keyword arguments for the series at `index`."""
    style = get_series_style(index)
    return {"color": style.colour, "linestyle": (0, style.dash), "marker": style.marker}


def encode_figure(figure: Figure, format: str, dpi: int = 300) -> bytes:
    """Return `figure` encoded in `format`, without a timestamp so that the bytes are reproducible."""
    stream, file_metadata = io.BytesIO(), {"svg": {"Date": None}, "pdf": {"CreationDate": None}}.get(format)
    with _RC_LOCK, warnings.catch_warnings():
        if format == "svg":  # SVG text is rendered with the viewer's fonts.
            warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure.savefig(stream, format=format, dpi=dpi, metadata=file_metadata)
    return stream.getvalue()


_Y_AXIS_MARGIN = 45  # Approximate width of a y axis with its labels, in points.
_TOP_AXIS_TITLE_PAD = 30
_DOTTED_STROKE = Path([(0, y) for y in (-5, -4, -2, -1, 1, 2, 4, 5)], [Path.MOVETO, Path.LINETO] * 4)


def render_figure(figure_spec: FigureSpec, is_simulated: bool) -> Figure:
    """Render `figure_spec` as a Matplotlib figure, marked as simulated data if `is_simulated`."""
    subplots, column_count = figure_spec.subplots, figure_spec.column_count
    rows = [subplots[start : start + column_count] for start in range(0, len(subplots), column_count)]
    heights = [max(subplot.height for subplot in row if subplot) for row in rows]
    row_padding = 0.65 + (0.4 if any(subplot and subplot.top_axis for subplot in subplots) else 0)
    if figure_spec.has_subplot_legends:
        row_padding += 0.17 * max(map(len, _get_legend_lines(figure_spec)))
    with use_plot_style():
        figure = create_figure(
            figure_spec.width, sum(heights) + row_padding * len(rows) + 0.4, is_simulated and not figure_spec.title
        )
        if figure_spec.title:
            title = f"{figure_spec.title} (simulated data)" if is_simulated else figure_spec.title
            figure.suptitle(wrap_text(title, 60 * figure_spec.width))
        grid = figure.add_gridspec(len(rows), column_count, height_ratios=heights)
        available_width = 72 * figure_spec.width / column_count
        if figure_spec.side_subplot:
            outer_grid = figure.add_gridspec(1, 2, width_ratios=[1.25, 1], wspace=0.08)
            available_width = available_width / 2.25
            _draw_subplot(figure.add_subplot(outer_grid[0]), figure_spec.side_subplot, available_width)
            grid = outer_grid[1].subgridspec(len(rows), column_count, height_ratios=heights)  # type: ignore[assignment]
        for index, subplot in enumerate(subplots):
            if subplot is None:
                continue
            axes = figure.add_subplot(grid[divmod(index, column_count)])
            _draw_subplot(axes, subplot, available_width - _Y_AXIS_MARGIN)
            left_subplot = subplots[index - 1] if index % column_count else None
            if left_subplot and left_subplot.y.label == subplot.y.label:
                axes.set_ylabel("")
            if figure_spec.has_subplot_legends:
                anchor = (0.5, -0.45 / subplot.height)
                axes.legend(
                    *_build_legend_entries(build_legend([subplot]), available_width),
                    loc="upper center",
                    bbox_to_anchor=anchor,
                )
        if figure_spec.legend:
            handles, labels = _build_legend_entries(figure_spec.legend, 72 * figure_spec.width)
            max_columns = max(1, int(72 * figure_spec.width / (32 + max(map(estimate_text_width, labels)))))
            legend_columns = math.ceil(len(labels) / math.ceil(len(labels) / max_columns))
            figure.legend(handles, labels, loc="outside lower center", ncols=legend_columns, columnspacing=1.2)
    return figure


def _get_legend_lines(figure_spec: FigureSpec) -> list[list[str]]:
    """Return the wrapped text lines of each subplot's legend."""
    available_width = 72 * figure_spec.width / figure_spec.column_count
    return [
        "\n".join(_build_legend_entries(build_legend([subplot]), available_width)[1]).split("\n")
        for subplot in figure_spec.subplots
    ]


def _build_legend_entries(legend: Legend, available_width: float) -> tuple[list[Any], list[str]]:
    """Return the handles and wrapped labels of `legend`. Matplotlib overlays the artists in each handle tuple."""
    handles = [tuple(map(_create_legend_handle, marks)) for marks in legend.values()]
    return handles, [wrap_text(label, available_width - _Y_AXIS_MARGIN) for label in legend]


def _draw_subplot(axes: Axes, subplot: Subplot, axis_length: float) -> None:
    if heat_map := subplot.heat_map:
        low, high = heat_map.scale.limits
        extent = (*subplot.x.limits, *subplot.y.limits)
        image = axes.imshow(
            heat_map.values, "viridis", vmin=low, vmax=high, aspect="auto", interpolation="nearest", extent=extent
        )
        axes.figure.colorbar(image, ax=axes, label=heat_map.scale.label, aspect=30, pad=0.02)
    for mark in subplot.marks:
        if isinstance(mark, Annotation):
            axes.annotate(mark.text, (mark.x, mark.y), (3, 0), textcoords="offset points", va="center")
        elif isinstance(mark, Segments):
            style = mark.style
            line_options = {
                "color": style.colour,
                "linewidth": style.width,
                "alpha": style.opacity,
                "linestyle": (0, style.dash or None),
            }
            axes.add_collection(LineCollection(list(mark.endpoints.reshape(-1, 2, 2)), zorder=2, **line_options))
        elif isinstance(mark, Area):
            axes.add_patch(_create_polygon(mark))
        else:
            axes.add_line(_create_line(mark))
    if subplot.x.ticks is not None:
        ticks, is_rotated = fit_tick_labels(subplot.x, axis_length)
        axes.set_xticks(
            [position for position, _ in ticks], [label for _, label in ticks], rotation=90 if is_rotated else 0
        )
    if subplot.y.ticks is not None:
        axes.set_yticks([position for position, _ in subplot.y.ticks], [label for _, label in subplot.y.ticks])
        axes.tick_params(axis="y", labelsize=get_y_font_size(subplot))
    axes.set(
        xlim=subplot.x.limits,
        ylim=subplot.y.limits,
        xlabel=wrap_text(subplot.x.label, axis_length + 16),
        ylabel=wrap_y_label(subplot),
    )
    pad = _TOP_AXIS_TITLE_PAD if subplot.top_axis and subplot.title else None
    axes.set_title(
        wrap_text(subplot.title, axis_length + 12, 9.5),
        fontweight="bold" if subplot.has_bold_title else "normal",
        pad=pad,
    )
    if subplot.top_axis:
        top_axis, ticks = axes.secondary_xaxis("top"), subplot.top_axis.get_ticks(4)
        top_axis.set_ticks([position for position, _ in ticks], [label for _, label in ticks])
        top_axis.set_xlabel(subplot.top_axis.label)


def _create_line(mark: Line | Points) -> Line2D:
    style = mark.style
    x, y = np.ravel(np.asarray(mark.x, float)), np.ravel(np.asarray(mark.y, float))
    line = Line2D(x, y, color=style.colour, linewidth=style.width, alpha=style.opacity)
    if isinstance(mark, Points):
        face_colour = "white" if style.is_hollow else style.colour
        line.set(linestyle="none", marker=style.marker, markersize=style.size, mfc=face_colour, mew=style.size / 6)
    elif style.dash:
        line.set_dashes(style.dash)
    return line


def _create_polygon(area: Area) -> Polygon:
    vertices = np.column_stack([np.asarray(area.x), np.asarray(area.y)])
    return Polygon(vertices, facecolor=area.style.colour, alpha=area.style.opacity, linewidth=0)


def _create_legend_handle(mark: Line | Points | Segments | Area) -> Artist:
    if isinstance(mark, Area):
        return _create_polygon(mark)
    if not isinstance(mark, Segments):
        return _create_line(mark)
    if mark.is_vertical:
        marker = _DOTTED_STROKE if mark.style.dash else "|"
        return Line2D(
            [], [], color=mark.style.colour, linestyle="none", marker=marker, markersize=9, mew=mark.style.width
        )
    return _create_line(Line([], [], mark.style))


class FigureCollection(Mapping[str, Figure]):
    """A mapping from safe file names to Matplotlib figures, which are rendered on access."""

    def __init__(self, charts: Iterable[Chart], is_simulated: bool) -> None:
        self._is_simulated = is_simulated
        self._charts: dict[str, Chart] = {}
        used_names: set[str] = set()
        for chart in charts:
            name = stem = chart.file_name
            copy_number = 1
            while name.casefold() in used_names:
                copy_number += 1
                name = f"{stem}~{copy_number}"
            used_names.add(name.casefold())
            self._charts[name] = chart

    def __getitem__(self, name: str) -> Figure:
        return render_figure(self._charts[name].build_figure(), self._is_simulated)

    def __contains__(self, name: object) -> bool:
        return name in self._charts

    def __iter__(self) -> Iterator[str]:
        return iter(self._charts)

    def __len__(self) -> int:
        return len(self._charts)

    def __repr__(self) -> str:
        return f"<Figures: {', '.join(self)}>"
