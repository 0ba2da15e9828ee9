"""The contents of the HTML report for an adaptation result."""

from collections.abc import Mapping, Sequence
from functools import cache, partial

import polars as pl

from cpbatch.experiments.adaptation.inference.regression import REGRESSION_TERMS
from cpbatch.experiments.adaptation.model import BIC_TIE_THRESHOLD, MODEL_PARAMETERS, VOT_UNITS
from cpbatch.experiments.adaptation.population import resolve_population
from cpbatch.experiments.adaptation.reporting import figures
from cpbatch.experiments.adaptation.reporting.findings import MEASURE_LABELS, format_test_stops
from cpbatch.experiments.adaptation.reporting.methods import build_methods_text
from cpbatch.experiments.adaptation.reporting.plot_data import (
    bin_group_choices,
    bin_listener_choices,
    compute_mean_beliefs,
    select_predictor,
)
from cpbatch.experiments.adaptation.reporting.summary import (
    format_parameter,
    format_regression_flags,
    format_regression_title,
    format_term,
)
from cpbatch.experiments.adaptation.tables import AdaptationResultTables
from cpbatch.formatting import format_group_title, format_p_value
from cpbatch.reporting.components import (
    Chart,
    GroupSection,
    PageTable,
    Row,
    add_group_titles,
)
from cpbatch.reporting.exclusions import select_included_rows
from cpbatch.reporting.figure_spec import FigureSpec
from cpbatch.reporting.group_figures import build_comparison_charts
from cpbatch.reporting.html_renderer import ReportContents
from cpbatch.reporting.listener_table import ListenerTable, build_label_column, build_number_column
from cpbatch.reporting.selection import ListenerSelection, select_listeners
from cpbatch.settings import Settings
from cpbatch.stats.curve_index import LISTENER_ROW_INDEX
from cpbatch.stats.groups import Group, partition_groups

_MEASURE_HEADERS = {
    "d_prime": "d′",
    "criterion": "criterion",
    "log_beta": "log β",
    "log_odds_first": "log odds of token 1",
}


def build_report_contents(
    result: AdaptationResultTables, lazy_tables: Mapping[str, pl.LazyFrame], listener_ids: Sequence[str]
) -> ReportContents:
    """Build the report's charts, sections and listener table. `listener_ids` selects listeners to show in detail."""
    settings = result.record.settings
    selection = select_listeners(result.listeners, listener_ids, pl.col("status") != "ok")
    sections = [_build_section(result, lazy_tables, group) for group in partition_groups(result.models, settings.by)]
    # With a single group, its means chart directly follows the findings.
    lead_charts = sections[0].charts[:1] if len(sections) == 1 else []
    compared_values = format_test_stops(result.compared_values)
    return ReportContents(
        [*lead_charts, *build_comparison_charts(compared_values, result.comparisons, MEASURE_LABELS, settings)],
        [section._replace(charts=section.charts[len(lead_charts) :]) for section in sections],
        partial(_build_listener_table, settings, lazy_tables, selection, is_expanded=bool(listener_ids)),
        build_methods_text(result, lazy_tables["random_effects"]),
    )


def _build_section(
    result: AdaptationResultTables, lazy_tables: Mapping[str, pl.LazyFrame], group: Group
) -> GroupSection:
    """Build the charts and regression table of one --by `group`."""
    settings = result.record.settings
    listeners = group.filter_rows(select_included_rows(result.listeners, settings)).filter(pl.col("trials") > 0)
    fits, regression = group.filter_rows(result.models), group.filter_rows(result.regression)
    title, stops = group.title, fits["test_stop"].unique(maintain_order=True).to_list()
    trials = group.filter_rows(lazy_tables["input"])
    if settings.exclude:
        trials = trials.filter(pl.col("listener").is_in(listeners["listener"].implode()))
    get_choices = cache(partial(bin_group_choices, trials, listeners, fits, settings))
    get_beliefs = cache(partial(compute_mean_beliefs, group.filter_rows(lazy_tables["beliefs"]), listeners, settings))
    has_many_stops = len(resolve_population(settings).stops) > figures.MAX_SUBPLOT_COLUMNS
    test_stop_note = " Only the test stop is shown; the table of beliefs has every stop." if has_many_stops else ""
    log_scale_note = " Correlations are of the logarithms." if settings.vot_scale == "log" else ""
    points_caption, mean_caption = "Points are one listener's answers", ""
    if listeners.select("test_stop", "condition").is_duplicated().any():
        points_caption = "Points are means with 95% confidence intervals over listeners"
        mean_caption = ", and the mean with its 95% CI"
    charts = [
        Chart(
            "means",
            "How often listeners chose the first token of a pair, against how much longer its VOT was, after each kind "
            "of talker. Generalisation shows as a rise after long VOTs and a fall after short ones. "
            f"{points_caption}, and lines are the pooled covariance fit.",
            lambda: figures.build_means_figure(get_choices(), stops),
        ),
        Chart(
            "choices",
            "Choices in bins of about equally many trials, and the pooled fits' mean predictions for the same trials: "
            "the poster's three models, and any other that is clearly the best. "
            "The standard errors treat trials as independent.",
            lambda: figures.build_choice_figure(get_choices(), stops),
        ),
        Chart(
            "beliefs",
            "What the fitted covariance model believes about the talker's mean VOT, ± its SD, averaged over listeners. "
            f"Block 0 is the population. These are the model's beliefs, not measurements.{test_stop_note}",
            lambda: figures.build_belief_figure(get_beliefs(), get_choices().exposed_stops, stops, settings),
        ),
        Chart(
            "population",
            f"The covariation of talkers' mean VOTs that the models assume.{log_scale_note}",
            partial(figures.build_population_figure, settings),
        ),
        Chart(
            "bic",
            f"How far each pooled fit's BIC lies above the best. Under {BIC_TIE_THRESHOLD} is a tie.",
            partial(figures.build_bic_figure, fits, stops),
        ),
        Chart(
            "d-prime",
            f"Each listener's sensitivity to which token matches the talker{mean_caption}.",
            partial(figures.build_sensitivity_figure, listeners, stops),
        ),
    ]
    is_unavailable = {
        "population": len(resolve_population(settings).stops) < 2,
        "d-prime": not listeners["d_prime"].count(),
    }
    return GroupSection(
        title,
        add_group_titles((chart for chart in charts if not is_unavailable.get(chart.name)), title),
        [_build_regression_table(regression, title)] if regression.height else [],
    )


def _build_regression_table(regression: pl.DataFrame, group_label: str) -> PageTable:
    rows = [["", "term", "estimate", "SE", "z", "p", ""]]
    for term in regression.iter_rows(named=True):
        title = flags = ""
        if term["term"] == REGRESSION_TERMS[0]:
            title, flags = f"{format_regression_title(term)}, {term['predictor']}", format_regression_flags(term)
        name = term["term"].replace(":", " × ").replace("vot", "VOT")
        test_cells = f"{term['z']:.2f}", format_p_value(term["p_value"])
        rows.append([title, name, format_term(term, "estimate"), format_term(term, "se"), *test_cells, flags])
    caption = "Every term of the regressions"
    return PageTable(f"{caption}, {group_label}" if group_label else caption, rows)


def _build_listener_charts(
    settings: Settings, trials: pl.LazyFrame, series_keys: pl.DataFrame, fits: Mapping[int, Sequence[Row]]
) -> dict[int, Chart]:
    """Return a chart per row of `series_keys`, which has `LISTENER_ROW_INDEX` and the key columns."""
    row_indices, series_keys = series_keys[LISTENER_ROW_INDEX], series_keys.drop(LISTENER_ROW_INDEX)
    get_predictor = cache(partial(select_predictor, trials))

    @cache
    def compute_binned_choices() -> list[pl.DataFrame]:
        is_selected = pl.col("listener").is_in(series_keys["listener"].implode())
        selected_trials = trials.filter(is_selected).collect(engine="streaming")
        covariance_fits = [fit for index in row_indices for fit in fits[index] if fit["model"] == "covariance"]
        return bin_listener_choices(selected_trials, series_keys, covariance_fits, get_predictor(), settings)

    def build_figure(series_index: int, title: str) -> FigureSpec:
        return figures.build_listener_figure(compute_binned_choices()[series_index], get_predictor(), title)

    charts = {}
    for series_index, key in enumerate(series_keys.rows()):
        listener_label = format_group_title(["listener", *settings.by], key[:-1])
        title = f"L{listener_label[1:]}, test stop /{key[-1]}/"
        caption = f"{title}: how often the first token was chosen, against how much longer its VOT was."
        charts[row_indices[series_index]] = Chart(
            f"{listener_label} {key[-1]}", caption, partial(build_figure, series_index, title)
        )
    return charts


def _build_listener_table(
    settings: Settings, lazy_tables: Mapping[str, pl.LazyFrame], selection: ListenerSelection, is_expanded: bool
) -> ListenerTable:
    keys = ["listener", *settings.by, "test_stop"]
    detailed_fits = selection.join_rows(lazy_tables["fits"], keys, selection.detailed_rows)
    fits = dict(detailed_fits.rows_by_key(LISTENER_ROW_INDEX, named=True))
    fitted_series = selection.listeners.filter(pl.col("trials") > 0, pl.col(LISTENER_ROW_INDEX).is_in(list(fits)))
    charts = _build_listener_charts(
        settings, lazy_tables["input"], fitted_series.select(LISTENER_ROW_INDEX, *keys), fits
    )
    columns = [
        *map(build_label_column, ["listener", *settings.by, "condition"]),
        build_label_column("test_stop", "test stop"),
        build_number_column("trials", "trials", 0),
        *(build_number_column(header, name, 2) for name, header in _MEASURE_HEADERS.items()),
    ]
    help_text = (
        "Under Details, each listener has a plot of their choices and every model's fit. One listener's trials can "
        "hardly tell the models apart, so no model is chosen. Noise and lapse trade off strongly, so expect wide "
        "intervals, and estimates at the ends of their range."
    )
    if not settings.fit_only:
        help_text += " Intervals are 95%."
    return ListenerTable(
        selection,
        columns,
        charts,
        help_text,
        build_detail_table=lambda row: _build_fit_table(fits.get(row[LISTENER_ROW_INDEX], []), settings),
        is_expanded=is_expanded,
    )


def _build_fit_table(fits: Sequence[Row], settings: Settings) -> PageTable | None:
    rows = [["", "BIC", f"noise, {VOT_UNITS[settings.vot_scale]}", "lapse", "bias", "preferred VOT, ms"]]
    for fit in fits:
        values = (format_parameter(fit, name, settings) for name in MODEL_PARAMETERS["preference"])
        rows.append([fit["model"], f"{fit['bic']:.1f}", *values])
    return PageTable("", rows) if fits else None
