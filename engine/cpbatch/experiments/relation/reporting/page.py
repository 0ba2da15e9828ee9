"""The figures, listener table and sections of the relation report."""

from collections.abc import Mapping, Sequence
from functools import partial
from operator import itemgetter
from typing import NamedTuple

import numpy as np
import polars as pl

from cpbatch.experiments.identification.model import PARAMETERS, compute_label_rates
from cpbatch.experiments.relation import tables
from cpbatch.experiments.relation.cohort import ROW_INDEX, add_row_index
from cpbatch.experiments.relation.reporting.methods import build_methods_text
from cpbatch.experiments.relation.reporting.summary import (
    MEASURE_LABELS,
    RelationGroup,
    build_report_groups,
    format_p_cell,
    get_units,
)
from cpbatch.experiments.relation.tables import RelationResultTables
from cpbatch.formatting import format_level
from cpbatch.numeric.arrays import Floats
from cpbatch.reporting.colours import BLACK, GREY
from cpbatch.reporting.components import (
    MAX_REPORT_GROUPS,
    Chart,
    GroupSection,
    add_group_titles,
    format_with_interval,
)
from cpbatch.reporting.figure_spec import (
    COLUMN_WIDTH,
    DASHED,
    DOTTED,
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
from cpbatch.reporting.group_figures import build_comparison_charts, compute_mean_interval
from cpbatch.reporting.html_renderer import ReportContents
from cpbatch.reporting.listener_table import ListenerColumn, ListenerTable, build_number_column, format_listener_title
from cpbatch.reporting.selection import ListenerSelection, sample_indices_evenly, select_listeners
from cpbatch.reporting.units import ContinuumUnits
from cpbatch.settings import Settings

_CURVE_POINTS, _MAX_CURVES, _MAX_POSITIONS = 100, 500, 26
_FIGURE_WIDTH = 5.6  # In inches.
_MAX_OVERLAID_GROUPS = 3
_CAPTION = "Labelling, and below it the discrimination that was obtained and that the labels predict."
_MEANS_CAPTION = (
    "Points are means across listeners, with 95% confidence intervals. The labelling curve and the prediction are "
    "means of each listener's, so listeners with different boundaries flatten them. A dotted line marks the mean "
    "boundary."
)
_HELP_TEXT = (
    "An interval of categoricity that ends at −1 or 2 is open on that side. "
    "p asks whether the pairs at the listener's labelling boundary beat those on both sides. The advantage is how "
    "much higher the rate is on pairs across the boundary. A peak is given where discrimination alone shows one."
)
_FLAG_DESCRIPTIONS = (
    (" only", "The other result has no answers of this listener in this condition. Check the spelling of the name."),
    ("labelling: ", "The labels give no boundary, so they predict nothing. The labelling report shows why."),
    ("discrimination: ", "These answers can't show a peak, or the keys may be swapped. See the discrimination report."),
    (
        tables.BOUNDARY_AT_END,
        "The pairs don't reach past the boundary on both sides, so a peak can't be told from a slope.",
    ),
    (tables.TOO_FEW_PAIRS, "A peak needs a pair on it and one on each side."),
)


class GroupPlotData(NamedTuple):
    """The table rows of the series plotted as one group, keyed by `ROW_INDEX`."""

    title: str
    boundaries: pl.DataFrame
    labelling: pl.DataFrame
    curves: pl.DataFrame

    def select_rows(self, row_indices: Sequence[int], title: str = "") -> GroupPlotData:
        """Return the data of the series at `row_indices` in the `listeners` table."""
        return GroupPlotData(title, *(table.filter(pl.col(ROW_INDEX).is_in(row_indices)) for table in self[1:]))


def _build_two_task_figure(
    groups: Sequence[GroupPlotData], settings: Settings, units: ContinuumUnits, title: str = ""
) -> FigureSpec:
    """Return the figure of labelling above observed and predicted discrimination, with `groups` overlaid.

    For a single listener, the figure also shows the fitted categoricity model.
    """
    limits = compute_padded_limits(
        *(table["position"] for group in groups for table in (group.labelling, group.curves))
    )
    labelling_marks: list[Mark] = []
    discrimination_marks: list[Mark] = []
    if settings.chance:
        discrimination_marks.append(Line(limits, [settings.chance] * 2, Style(GREY, 0.6), "chance"))
    for group_index, group in enumerate(groups):
        style = get_series_style(group_index)._replace(dash=())
        x_offset = (group_index - (len(groups) - 1) / 2) * (limits[1] - limits[0]) * 0.007
        labelling_marks += _build_labelling_marks(group, settings, style, x_offset)
        discrimination_marks += _build_discrimination_marks(group, style, x_offset, is_only_group=len(groups) == 1)
    if len(groups) > 1:
        discrimination_marks += [
            Line([], [], Style(BLACK), "obtained"),
            Line([], [], Style(BLACK, dash=DASHED), "predicted from labels"),
        ]
    pairs = pl.concat(group.curves.select("position", "distance") for group in groups).unique().sort("position")
    distance = pairs["distance"][0] if pairs["distance"].n_unique() == 1 else None
    rate_label = "Proportion correct" if settings.chance else "Proportion “different”"
    return FigureSpec(
        [
            Subplot(
                units.build_axis(limits),
                _build_label_axis(groups),
                labelling_marks,
                "Labelling",
                top_axis=units.build_hz_axis(limits),
            ),
            Subplot(
                units.build_pair_axis(limits, pairs["position"].to_list(), distance),
                build_proportion_axis(rate_label),
                discrimination_marks,
                "Discrimination",
            ),
        ],
        width=_FIGURE_WIDTH,
        title=title,
    )


def _build_label_axis(groups: Sequence[GroupPlotData]) -> Axis:
    names = pl.concat(group.boundaries["upper_label"] for group in groups).unique()
    return build_proportion_axis(f"Proportion “{names[0]}”" if len(names) == 1 else "Proportion above each boundary")


def _build_labelling_marks(group: GroupPlotData, settings: Settings, style: Style, x_offset: float) -> list[Mark]:
    marks: list[Mark] = []
    for (boundary,), fits in group.boundaries.partition_by("boundary", as_dict=True).items():
        rows = group.labelling.filter(boundary=boundary)
        positions = rows["position"].to_numpy()
        x = np.linspace(positions.min(), positions.max(), _CURVE_POINTS)
        parameters = fits.with_columns(overdispersion=0.0).select(PARAMETERS).to_numpy()
        curves = compute_label_rates(
            x, parameters[sample_indices_evenly(len(parameters), _MAX_CURVES), None], settings.sigmoid
        )[0]
        marks += [
            Line(x, curves.mean(axis=0), style),
            *_build_mean_marks(*_pivot_by_position(rows, "obtained"), style, x_offset, ""),
        ]
    return marks


def _build_discrimination_marks(group: GroupPlotData, style: Style, x_offset: float, is_only_group: bool) -> list[Mark]:
    x, observed_rates = _pivot_by_position(group.curves, "obtained")
    label = "obtained" if is_only_group else group.title
    boundary_style = Style(BLACK if is_only_group else style.colour, 0.8, DOTTED)
    locations = group.boundaries.group_by("boundary").agg(pl.mean("location"))["location"].sort()

    def build_mean_line(column: str, line_style: Style, name: str) -> Line:
        return Line(x + x_offset, np.nanmean(_pivot_by_position(group.curves, column)[1], axis=0), line_style, name)

    marks: list[Mark] = [
        Segments(locations, 0, locations, 1, boundary_style, "labelling boundary" if is_only_group else "")
    ]
    if len(observed_rates) == 1 and is_only_group:
        marks.append(build_mean_line("fit", style, "fit"))
    else:
        marks.append(build_mean_line("obtained", style, label))
    predicted_style = Style(BLACK if is_only_group else style.colour, dash=DASHED)
    marks.append(build_mean_line("predicted", predicted_style, "predicted from labels" if is_only_group else ""))
    return [*marks, *_build_mean_marks(x, observed_rates, style, x_offset, label)]


def _build_mean_marks(x: Floats, values: Floats, style: Style, x_offset: float, label: str) -> list[Mark]:
    """Return marks for the column means of `values`, with 95% intervals if it has several rows."""
    mean, low, high = compute_mean_interval(values)
    points = Points(x + x_offset, mean, style, label)
    if len(values) == 1:
        return [points]
    return [Segments(x + x_offset, low.clip(0, 1), x + x_offset, high.clip(0, 1), Style(style.colour, 0.8)), points]


def _pivot_by_position(rows: pl.DataFrame, column: str) -> tuple[Floats, Floats]:
    """Return the positions, and the trial-weighted mean of `column` with shape (series, position).

    More than `_MAX_POSITIONS` positions are pooled in bins.
    """
    position = rows["position"].to_numpy()
    grid, grid_index = np.unique(position, return_inverse=True)
    if len(grid) > _MAX_POSITIONS:
        bins = np.digitize(position, np.linspace(grid[0], grid[-1], _MAX_POSITIONS + 1)[1:-1])
        grid_index = np.unique(bins, return_inverse=True)[1]
        grid = np.bincount(grid_index, position) / np.bincount(grid_index)
    series, series_index = np.unique(rows[ROW_INDEX].to_numpy(), return_inverse=True)
    cell_index, cell_count = series_index * len(grid) + grid_index, len(series) * len(grid)
    trials = rows["trials"].to_numpy()
    weighted_sums = np.bincount(cell_index, trials * rows[column].to_numpy(), cell_count)
    with np.errstate(invalid="ignore"):
        values = weighted_sums / np.bincount(cell_index, trials, cell_count)
    return grid, values.reshape(len(series), len(grid))


def _build_peak_boundary_figure(groups: Sequence[GroupPlotData], units: ContinuumUnits) -> FigureSpec:
    """Return the scatter plot of discrimination peaks against labelling boundaries."""
    locations = [group.boundaries.select("location", "peak_location").drop_nulls().to_numpy() for group in groups]
    limits = compute_padded_limits(*locations, margin=0.1)
    marks: list[Mark] = [Line(limits, limits, Style(GREY, 0.6), "peak on the boundary")]
    for group_index, (group, points) in enumerate(zip(groups, locations, strict=True)):
        x, y = points[sample_indices_evenly(len(points), _MAX_CURVES)].T
        marks.append(Points(x, y, get_series_style(group_index)._replace(size=3, opacity=0.8), group.title))
    x_axis, y_axis = (Axis(units.append_unit(name), limits) for name in ("Labelling boundary", "Discrimination peak"))
    return FigureSpec([Subplot(x_axis, y_axis, marks, height=2.4)], width=COLUMN_WIDTH)


def build_report_contents(
    result: RelationResultTables, lazy_tables: Mapping[str, pl.LazyFrame], listener_ids: Sequence[str]
) -> ReportContents:
    """Return the report contents for `result`, with `listener_ids` listed first."""
    settings, units, groups = result.record.settings, get_units(result), build_report_groups(result)
    is_flagged = (pl.col("status") != tables.OK) & pl.col("predicted").is_not_null()
    selection = select_listeners(result.listeners, listener_ids, is_flagged)
    source_tables = result.boundaries, lazy_tables["labelling"].collect(), lazy_tables["curves"].collect()
    cohort_data = GroupPlotData("", *(add_row_index(table, result.listeners, settings) for table in source_tables))

    def select_group_data(subset: Sequence[RelationGroup]) -> list[GroupPlotData]:
        return [cohort_data.select_rows(group.members[ROW_INDEX].to_list(), group.title) for group in subset]

    def build_group_chart(subset: Sequence[RelationGroup]) -> Chart:
        caption = f"{_CAPTION} {_MEANS_CAPTION}" if any(group.members.height > 1 for group in subset) else _CAPTION
        return Chart("two tasks", caption, lambda: _build_two_task_figure(select_group_data(subset), settings, units))

    lead_charts = [build_group_chart(groups)] if 0 < len(groups) <= _MAX_OVERLAID_GROUPS else []
    lead_charts += build_comparison_charts(result.compared_values, result.comparisons, MEASURE_LABELS, settings)
    if result.boundaries["peak_location"].count() > 2:
        lead_charts.append(
            Chart(
                "peak and boundary",
                "Each listener's discrimination peak against their labelling boundary. Those without a peak are "
                "absent.",
                lambda: _build_peak_boundary_figure(select_group_data(groups[:MAX_REPORT_GROUPS]), units),
            )
        )
    sections = [
        GroupSection(group.title, add_group_titles([build_group_chart([group])], group.title)) for group in groups
    ]
    return ReportContents(
        lead_charts,
        sections if len(groups) > 1 else [],
        partial(_build_listener_table, settings, selection, cohort_data, units),
        build_methods_text(result),
    )


def _build_listener_table(
    settings: Settings, selection: ListenerSelection, cohort_data: GroupPlotData, units: ContinuumUnits
) -> ListenerTable:
    listeners, detailed_data = selection.listeners, cohort_data.select_rows(selection.detailed_rows)
    keys = [key for key in (*settings.by, "distance") if listeners[key].drop_nulls().n_unique() > 1]

    def build_chart(index: int) -> Chart:
        title = format_listener_title(listeners.row(index, named=True), keys)
        return Chart(
            f"listener {title}",
            f"Listener {title}: labelling, and the discrimination that was obtained and that it predicts.",
            lambda: _build_two_task_figure([detailed_data.select_rows([index])], settings, units, f"Listener {title}"),
        )

    charts = {
        index: build_chart(index) for index in selection.detailed_rows if listeners["predicted"][index] is not None
    }
    columns = [
        *map(_build_key_column, dict.fromkeys(["listener", *keys, *settings.compare])),
        ListenerColumn(
            "categoricity (95% CI)",
            lambda row: format_with_interval(row, "categoricity", 2),
            itemgetter("categoricity"),
        ),
        ListenerColumn("p", format_p_cell, itemgetter("p_value")),
        build_number_column("advantage", "advantage", 2),
        build_number_column("obtained − predicted", "excess", 2),
        build_number_column(units.append_unit("boundary"), "location", units.decimals),
        build_number_column(units.append_unit("peak"), "peak_location", units.decimals),
    ]
    return ListenerTable(selection, columns, charts, _HELP_TEXT, _FLAG_DESCRIPTIONS)


def _build_key_column(name: str) -> ListenerColumn:
    """Return the column of the key `name`, which is empty for a listener who lacks one of the two tasks."""
    return ListenerColumn(name, lambda row: "" if row[name] is None else format_level(row[name]))
