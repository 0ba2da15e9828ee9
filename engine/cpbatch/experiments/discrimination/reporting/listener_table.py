"""The report's listener table, with the paper's Figures 2 and 3 and Table 1 for each listener."""

from collections.abc import Iterator, Mapping, Sequence
from operator import itemgetter

import numpy as np
import polars as pl

from cpbatch.experiments.discrimination.fitting.series import get_series_keys
from cpbatch.experiments.discrimination.reporting.listener_figures import (
    MAX_PLOTTED_POSITIONS,
    format_model_title,
    has_location,
)
from cpbatch.experiments.discrimination.reporting.summary import format_undecided_rises
from cpbatch.experiments.discrimination.tables import DiscriminationResultTables
from cpbatch.formatting import compute_decimal_places, format_p_value
from cpbatch.reporting.components import (
    Chart,
    PageTable,
    Row,
    format_with_interval,
)
from cpbatch.reporting.listener_table import (
    ListenerColumn,
    ListenerTable,
    build_label_column,
    build_number_column,
    list_status_flags,
)
from cpbatch.reporting.selection import MAX_DETAILED_LISTENERS, ListenerSelection, select_listeners
from cpbatch.settings import Settings
from cpbatch.stats.curve_index import LISTENER_ROW_INDEX

_LIMIT_LABELS = {
    "min_location": "at the first position",
    "max_location": "at the last position",
    "min_width": "narrowest width",
    "max_width": "widest width",
    "min_height": "no height",
    "max_height": "height 1",
    "ceiling": "curve reaches 1",
    "min_baseline": "lowest baseline",
}
_SHAPE_LABELS = {"slope": "perhaps a sloping curve", "broad": "perhaps one broad peak"}
_P_VALUE_HEADERS = {"p_value": "p (simulated)", "p_chi2": "p (χ²)", "p_shape": "p (shape)"}
_MAX_POSITION_PAIRS = 5e7  # Smoothing time is proportional to the number of pairs of a listener's positions.


def select_report_listeners(
    result: DiscriminationResultTables, listeners: pl.DataFrame, listener_ids: Sequence[str]
) -> ListenerSelection:
    """Select the listeners to list and to plot, given the requested `listener_ids` and those with flags."""
    settings = result.record.settings
    keys = get_series_keys(result.listeners, settings)
    peaks_at_limit = result.peaks.filter("selected", pl.col("at_limit").is_not_null())
    is_flagged = (pl.col("status") != "ok") | pl.col("shape").is_not_null() | (pl.col("p_fit") <= settings.alpha)
    is_flagged |= pl.col(LISTENER_ROW_INDEX).is_in(
        listeners.join(peaks_at_limit, on=keys, how="semi", nulls_equal=True)[LISTENER_ROW_INDEX].implode()
    )
    mean_pair_count = max(np.square(listeners["positions"].to_numpy()).mean(), 1)
    max_count = int(np.clip(_MAX_POSITION_PAIRS / mean_pair_count, 3, MAX_DETAILED_LISTENERS))
    return select_listeners(result.listeners, listener_ids, is_flagged, max_count)


def build_listener_table(
    result: DiscriminationResultTables, selection: ListenerSelection, charts: Mapping[int, Chart]
) -> ListenerTable:
    settings = result.record.settings
    keys = get_series_keys(result.listeners, settings)
    fits, peaks = (selection.group_listed_rows(table, keys) for table in (result.fits, result.peaks))
    boundaries = selection.group_listed_rows(result.peaks.filter("selected"), keys)

    def format_locations(row: Row) -> str:
        decimals = _compute_decimals(row)
        return "; ".join(
            format_with_interval(peak, "location", decimals) for peak in boundaries[row[LISTENER_ROW_INDEX]]
        )

    def build_detail_table(row: Row) -> PageTable | None:
        index = row[LISTENER_ROW_INDEX]
        return _build_model_table(row, fits[index], peaks[index], settings) if index in charts else None

    columns = [
        *map(_build_key_column, dict.fromkeys([*keys, *settings.compare])),
        build_number_column("trials", "trials", 0),
        ListenerColumn("boundaries", _format_peak_count, itemgetter("peaks")),
        ListenerColumn(
            "location (95% CI)",
            format_locations,
            lambda row: next((peak["location"] for peak in boundaries[row[LISTENER_ROW_INDEX]]), None),
        ),
        ListenerColumn("goodness of fit (p)", lambda row: format_p_value(row["p_fit"]), itemgetter("p_fit")),
    ]
    return ListenerTable(
        selection,
        columns,
        charts,
        _format_help_text(settings, result.listeners[selection.listed_rows]),
        _build_flag_descriptions(settings),
        lambda row: _generate_flags(row, peaks[row[LISTENER_ROW_INDEX]], settings),
        build_detail_table,
    )


def _build_key_column(name: str) -> ListenerColumn:
    column = build_label_column(name)
    return column._replace(get_sort_key=itemgetter(name)) if name == "distance" else column


def _compute_decimals(row: Row) -> int:
    return compute_decimal_places(row["first_position"], row["last_position"]) if row["trials"] else 0


def _format_help_text(settings: Settings, listed_rows: pl.DataFrame) -> str:
    sentences = [
        "Each listener has their data, and then a panel for each model. A model's smoothed fit should follow the "
        "smoothed data. In the tables, † marks a peak on a limit, and the χ² p of Boersma & Chládková is shown only "
        "for comparison: it finds too many peaks."
    ]
    if (listed_rows["positions"] > MAX_PLOTTED_POSITIONS).any():
        sentences.append(f"Raw data are in {MAX_PLOTTED_POSITIONS} bins where there are more positions.")
    if not settings.fit_only:
        sentences.append(
            f"The selected model is bold, and so is a simulated p of {settings.alpha:g} or less. The number of "
            "boundaries is decided by p (shape), which asks for a fall on both sides of every peak. It is a minimum: "
            "a listener may have boundaries that these data can't show."
        )
    return " ".join(sentences)


def _build_flag_descriptions(settings: Settings) -> list[tuple[str, str]]:
    return [
        (
            "poor fit",
            "The answers depart from the selected model by more than chance usually gives, so the intervals may be too "
            f"narrow. Up to about {settings.alpha:.0%} of listeners get this note by chance. If many more do, look in "
            "their panels for single easy pairs, a dip or a flat top.",
        ),
        (
            "on a limit",
            "An estimate is as far out as the model allows. A height of 1 or the lowest baseline is harmless: the "
            "listener always, or never, told those pairs apart. At the narrowest or widest width, the data can't tell "
            "the width, so don't report it. At the first or last position, the peak may lie outside the continuum.",
        ),
        (
            "undecided",
            "The rate rises significantly, but does not clearly fall on both sides. It is not counted as a boundary, "
            "though it may be one.",
        ),
    ]


def _format_peak_count(row: Row) -> str:
    limit_suffix = " (no more tested)" if row["peaks"] == row["max_peaks"] else ""
    return "" if row["peaks"] is None else f"{row['peaks'] or 'no evidence'}{limit_suffix}"


def _generate_flags(row: Row, peaks: Sequence[Row], settings: Settings) -> Iterator[str]:
    yield from list_status_flags(row)
    if row["p_fit"] is not None and row["p_fit"] <= settings.alpha:
        yield "poor fit"
    # Results of 0.2.0 record an undecided rise without its location.
    if row["shape"] and row["undecided"] is None:
        yield f"undecided rise ({_SHAPE_LABELS[row['shape']]})"
    for peak in peaks:
        if peak["undecided"]:
            yield f"undecided rise at {peak['location']:.{_compute_decimals(row)}f} ({_SHAPE_LABELS[row['shape']]})"
        if peak["selected"] and peak["at_limit"]:
            limits_text = ", ".join(_LIMIT_LABELS[name] for name in peak["at_limit"].split(","))
            yield f"peak {peak['peak']} on a limit ({limits_text})"


def _format_peak_value(peak: Row, name: str, decimals: int) -> str:
    text = f"{peak[name]:.{decimals}f}" if has_location(peak) or name == "height" else "–"
    return f"{text}†" if name == "location" and peak["at_limit"] else text


def _build_model_table(row: Row, fits: Sequence[Row], peaks: Sequence[Row], settings: Settings) -> PageTable:
    """Return the paper's Table 1 for one listener, with one row per model."""
    decimals = _compute_decimals(row)
    decimals_by_measure = {"location": decimals, "width": decimals, "height": 2}
    rows = [["", "log-likelihood", "improvement", *_P_VALUE_HEADERS.values(), "baseline", *decimals_by_measure]]
    if any("location_hz" in peak for peak in peaks):
        decimals_by_measure["location_hz"] = 1
        rows[0].append("location in Hz")
    bold_cells = set()
    for row_index, fit in enumerate(fits, 1):
        model_peaks = [peak for peak in peaks if peak["peaks"] == fit["peaks"]]
        rows.append(
            [
                format_model_title(fit["peaks"]),
                f"{fit['log_likelihood']:.3f}",
                f"{fit['improvement']:+.3f}" if model_peaks else "",
                *(format_p_value(fit[name]) for name in _P_VALUE_HEADERS),
                f"{fit['baseline']:.2f}",
                *(
                    ", ".join(_format_peak_value(peak, *measure) for peak in model_peaks)
                    for measure in decimals_by_measure.items()
                ),
            ]
        )
        if fit["selected"]:
            bold_cells |= {(row_index, 0), (row_index, 1)}
        if fit["p_value"] is not None and fit["p_value"] <= settings.alpha:
            bold_cells.add((row_index, 3))
    notes = []
    if any(peak["peaks"] is None for peak in peaks):
        notes.append("The boundaries were refitted: on a trend, or no narrower than the positions can show.")
    if row["shape"]:
        notes.append(format_undecided_rises([peak["location"] for peak in peaks if peak["undecided"]], decimals))
    return PageTable(" ".join(notes), rows, bold_cells)
