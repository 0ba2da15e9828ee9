"""The report's listener table, with each listener's figure, estimates and flags."""

from collections.abc import Sequence
from functools import partial

import polars as pl

from cpbatch.experiments.identification.reporting.figures import build_listener_figure
from cpbatch.experiments.identification.reporting.overview import (
    compute_slope_decimals,
    format_label_pair,
)
from cpbatch.experiments.identification.reporting.summary import POOR_FIT_ALPHA
from cpbatch.experiments.identification.tables import IdentificationResultTables
from cpbatch.reporting.components import Chart, PageTable, Row, format_with_interval
from cpbatch.reporting.listener_table import (
    ListenerColumn,
    ListenerTable,
    build_label_column,
    build_number_column,
    format_listener_title,
)
from cpbatch.reporting.selection import ListenerSelection
from cpbatch.reporting.units import ContinuumUnits, get_continuum_units
from cpbatch.stats.curve_index import LISTENER_ROW_INDEX

_LIMIT_LABELS = {"outside": "boundary outside", "steep": "very steep", "shallow": "very shallow"}
_HELP_TEXT = (
    "Points are the proportions of answers and the line is the fitted curve. The diamond is the boundary, and the "
    "bar through it its 95% interval. In brackets are 95% intervals."
)
_FLAG_DESCRIPTIONS = (
    ("one label", "Only one label was given, so there is no boundary to find."),
    ("flat", "There is no evidence that the labels depend on position: the listener may have guessed."),
    ("reversed", "The labels run against everyone's order. Check whether the keys were swapped."),
    ("too few positions", "A curve needs answers at three positions."),
    ("no usable trials", "Every trial was missed."),
    ("boundary outside", "It lies beyond an end of the continuum, so it is extrapolated. Go by its interval."),
    ("very steep", "The label changes within one step. The boundary is sound; for the width, go by its interval."),
    ("very shallow", "The curve is wider than the continuum, so the boundary and the width are loosely known."),
    (
        "scattered",
        "The answers stray from the curve by more than chance explains, as up to 1 listener in 20 will seem to. The "
        "intervals allow for scatter. Worry only if the points follow another shape.",
    ),
)


def build_listener_table(
    result: IdentificationResultTables, curves: pl.LazyFrame, selection: ListenerSelection
) -> ListenerTable:
    settings = result.record.settings
    units = get_continuum_units(result)
    slope_decimals = compute_slope_decimals(result)
    keys = ["listener", *settings.by]
    fits, ok_fits = (
        selection.group_listed_rows(table, keys) for table in (result.fits, result.fits.filter(status="ok"))
    )
    charts = _build_listener_charts(result, curves, selection, units)

    def build_estimate_column(quantity: str, name: str) -> ListenerColumn:
        return ListenerColumn(
            units.append_unit(quantity),
            lambda row: "; ".join(
                format_with_interval(fit, name, units.decimals) for fit in ok_fits[row[LISTENER_ROW_INDEX]]
            ),
            lambda row: next((fit[name] for fit in ok_fits[row[LISTENER_ROW_INDEX]]), None),
        )

    def build_detail_table(row: Row) -> PageTable | None:
        index = row[LISTENER_ROW_INDEX]
        return (
            _build_estimates_table(ok_fits[index], units, slope_decimals)
            if index in charts and ok_fits[index]
            else None
        )

    columns = [
        *map(build_label_column, dict.fromkeys([*keys, *settings.compare])),
        build_number_column("trials", "trials", 0),
        build_estimate_column("boundary", "location"),
        build_estimate_column("width", "width"),
    ]
    return ListenerTable(
        selection,
        columns,
        charts,
        _HELP_TEXT,
        _FLAG_DESCRIPTIONS,
        lambda row: _list_flags(row, fits[row[LISTENER_ROW_INDEX]]),
        build_detail_table,
    )


def _build_listener_charts(
    result: IdentificationResultTables, curves: pl.LazyFrame, selection: ListenerSelection, units: ContinuumUnits
) -> dict[int, Chart]:
    settings, charts = result.record.settings, {}
    keys = ["listener", *settings.by]
    fits, counts = (
        selection.join_rows(table, keys, selection.detailed_rows).partition_by(LISTENER_ROW_INDEX, as_dict=True)
        for table in (result.fits, curves)
    )
    for index in selection.detailed_rows:
        if (index,) in counts:
            title = format_listener_title(result.listeners.row(index, named=True), settings.by)
            caption = f"Listener {title}: the proportion of labels along the continuum, and the fitted curve."
            build_figure = partial(
                build_listener_figure, f"Listener {title}", fits[index,], counts[index,], units, settings.sigmoid
            )
            charts[index] = Chart(f"listener {title}", caption, build_figure)
    return charts


def _list_flags(listener: Row, boundary_fits: Sequence[Row]) -> list[str]:
    if listener["status"] != "ok":
        return [listener["status"]]
    flags = []
    for fit in boundary_fits:
        limit_labels = [limit_label for limit, limit_label in _LIMIT_LABELS.items() if limit in (fit["at_limit"] or "")]
        boundary_suffix = f" ({format_label_pair(fit)})" if len(boundary_fits) > 1 else ""
        flags += [flag + boundary_suffix for flag in (limit_labels if fit["status"] == "ok" else [fit["status"]])]
    is_poor_fit = listener["p_fit"] is not None and listener["p_fit"] <= POOR_FIT_ALPHA
    return [*flags, "scattered"] if is_poor_fit else flags


def _build_estimates_table(fits: Sequence[Row], units: ContinuumUnits, decimals: int) -> PageTable:
    quantities = (
        (units.append_unit("boundary"), "location", units.decimals),
        (units.append_unit("width"), "width", units.decimals),
        ("slope", "slope", decimals),
        ("lapse rate, low end", "lapse_left", 2),
        ("lapse rate, high end", "lapse_right", 2),
        ("overdispersion", "overdispersion", 2),
    )
    rows = [
        [title, *(format_with_interval(fit, column, decimal_count) for fit in fits)]
        for title, column, decimal_count in quantities
    ]
    return PageTable("Estimates", [["", *map(format_label_pair, fits)], *rows])
