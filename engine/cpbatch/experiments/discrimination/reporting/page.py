"""The contents of the HTML report of a discrimination analysis."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from functools import cache, partial

import polars as pl

from cpbatch.experiments.discrimination.reporting import group_figures
from cpbatch.experiments.discrimination.reporting.comparison_labels import build_measure_labels
from cpbatch.experiments.discrimination.reporting.listener_figures import (
    AxisLabels,
    ListenerPlotData,
    build_data_figure,
    build_listener_figure,
    build_listener_plots,
    build_models_figure,
    get_rate_label,
)
from cpbatch.experiments.discrimination.reporting.listener_table import build_listener_table, select_report_listeners
from cpbatch.experiments.discrimination.reporting.methods import build_methods_text
from cpbatch.experiments.discrimination.reporting.overview import (
    MAX_HEAT_MAP_ROWS,
    RANK,
    GroupOverview,
    build_compared_overviews,
    build_group_overviews,
)
from cpbatch.experiments.discrimination.reporting.summary import EXAMPLE_LISTENER_COUNT, format_peak_evidence
from cpbatch.experiments.discrimination.tables import DiscriminationResultTables
from cpbatch.formatting import format_count
from cpbatch.reporting.components import (
    MAX_REPORT_GROUPS,
    Chart,
    GroupSection,
    add_group_titles,
)
from cpbatch.reporting.group_figures import build_comparison_charts
from cpbatch.reporting.html_renderer import ReportContents
from cpbatch.reporting.listener_table import ListenerTable
from cpbatch.reporting.units import get_continuum_units
from cpbatch.stats.curve_index import LISTENER_ROW_INDEX, add_curve_offsets

_MAX_EXAMPLE_COLUMNS = 6


def build_report_contents(
    result: DiscriminationResultTables, curves: pl.LazyFrame, listener_ids: Sequence[str]
) -> ReportContents:
    settings, listeners = result.record.settings, add_curve_offsets(result.listeners)
    selection = select_report_listeners(result, listeners, listener_ids)
    labels = AxisLabels(get_rate_label(settings.chance), get_continuum_units(result))
    groups = build_group_overviews(result, curves)

    def collect_charts(group: GroupOverview, charts: Iterator[Chart]) -> list[Chart]:
        return add_group_titles(charts, group.title if len(groups) > 1 else "")

    get_plots = cache(lambda: build_listener_plots(result, curves, listeners[selection.detailed_rows]))

    def build_extra_charts() -> list[Chart]:
        plots = {row: get_plots()[row] for row in selection.exported_rows if row in get_plots()}
        export_only_charts = (collect_charts(group, _build_export_only_charts(group, labels)) for group in groups)
        example_charts = (
            collect_charts(group, _build_example_charts(group, plots, bool(listener_ids), labels)) for group in groups
        )
        return list(itertools.chain(*export_only_charts, *example_charts))

    def build_table() -> ListenerTable:
        plots = get_plots()
        charts = {row: _build_listener_chart(plots[row], labels) for row in selection.detailed_rows if row in plots}
        return build_listener_table(result, selection, charts)

    lead_charts = build_comparison_charts(
        result.compared_values, result.comparisons, build_measure_labels(result), settings
    )
    if overlaid_groups := (build_compared_overviews(result, curves) or groups)[:MAX_REPORT_GROUPS]:
        caption = group_figures.format_means_caption(overlaid_groups)
        lead_charts.insert(0, Chart("means", caption, partial(group_figures.build_means_figure, overlaid_groups)))
    sections = [
        GroupSection(group.title, collect_charts(group, _build_group_charts(group, labels))) for group in groups
    ]
    return ReportContents(lead_charts, sections, build_table, build_methods_text(result), build_extra_charts)


def _build_listener_chart(plots: ListenerPlotData, labels: AxisLabels) -> Chart:
    caption = f"{plots.title}: the {labels.rate.lower()} along the continuum, and each model's fit."
    return Chart(plots.title.replace("Listener", "listener", 1), caption, partial(build_listener_figure, plots, labels))


def _build_group_charts(group: GroupOverview, labels: AxisLabels) -> Iterator[Chart]:
    listener_count = group.ranked_members.height
    if group.extent[0] == group.extent[1] or listener_count == 1:
        return
    order_text = (
        "number of peaks and first boundary" if group.listener_counts else "the location in the untested one-peak model"
    )
    row_note = "Dots mark the boundaries. " if group.boundaries.height else ""
    if listener_count > MAX_HEAT_MAP_ROWS:
        row_note = f"Each row is the mean of about {listener_count / MAX_HEAT_MAP_ROWS:.0f} neighbours in that order. "
    caption = f"Every listener's smoothed data, sorted by {order_text}. {row_note}"
    if group.ranked_members.n_unique(["first_position", "last_position"]) > 1:
        caption += "White stretches were not tested."
    yield Chart("heat map", caption, partial(group_figures.build_heat_map_figure, group, labels))
    if detected_count := group.boundaries[RANK].n_unique():
        subset_text = (
            f"{group_figures.MAX_PLOTTED_INTERVALS} at even steps through the "
            if detected_count > group_figures.MAX_PLOTTED_INTERVALS
            else "the "
        )
        caption = (
            "The locations of all boundaries, and below them those of "
            f"{subset_text}{format_count(detected_count, 'listener')} with evidence of one, with 95% confidence "
            "intervals. Listeners are in the order of the heat map."
        )
        yield Chart("boundaries", caption, partial(group_figures.build_boundary_figure, group, labels))
    if group.has_rows("classes"):
        caption = (
            "The share of listeners with each number of boundaries. The cohort model counts weak peaks too. For a "
            "listener tested singly, 0 means no evidence."
        )
        yield Chart("classes", caption, partial(group_figures.build_class_figure, group))


def _build_export_only_charts(group: GroupOverview, labels: AxisLabels) -> Iterator[Chart]:
    """Yield the charts that are only saved as files, since they duplicate the findings and the figure of means."""
    if sum(group.listener_counts) > 1 and not group.has_rows("classes"):
        yield Chart("classes", "", partial(group_figures.build_class_figure, group))
    if group.has_rows("pooled_fits"):
        yield Chart("pooled", "", partial(group_figures.build_pooled_figure, group, labels))


def _build_example_charts(
    group: GroupOverview, displayed_plots: Mapping[int, ListenerPlotData], is_requested: bool, labels: AxisLabels
) -> Iterator[Chart]:
    """Yield charts of the requested listeners or, by default, of the first listener with each peak count."""
    peak_counts = dict(group.members.select(LISTENER_ROW_INDEX, "peaks").iter_rows())
    rows = [
        row for row in displayed_plots if row in peak_counts and (is_requested or len(displayed_plots[row].models) > 1)
    ]
    if not is_requested and group.listener_counts:
        sorted_rows = sorted(rows, key=peak_counts.__getitem__)
        rows = [
            next(equal_count_rows) for _, equal_count_rows in itertools.groupby(sorted_rows, peak_counts.__getitem__)
        ]
    rows = rows[: _MAX_EXAMPLE_COLUMNS if is_requested else EXAMPLE_LISTENER_COUNT]
    if examples := [displayed_plots[row] for row in rows]:
        yield Chart("data", "", partial(build_data_figure, examples, labels))
        yield Chart("models", "", partial(build_models_figure, examples, labels))
        undecided_rows = set(group.members.drop_nulls("shape")[LISTENER_ROW_INDEX])
        titled_examples = []
        for row, plot_data in zip(rows[:EXAMPLE_LISTENER_COUNT], examples, strict=False):
            evidence_text = "" if peak_counts[row] is None else f": {format_peak_evidence(peak_counts[row])}"
            title = plot_data.title + evidence_text
            titled_examples.append((plot_data, f"{title}, and an undecided rise" if row in undecided_rows else title))
        if group.extent[0] < group.extent[1]:
            yield Chart("overview", "", partial(group_figures.build_overview_figure, group, titled_examples, labels))
