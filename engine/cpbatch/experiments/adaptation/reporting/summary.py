"""The text summary that `cpbatch run` prints: generalisation tests, the median listener, and the poster's tables."""

from collections.abc import Iterator, Sequence

import polars as pl

from cpbatch.experiments.adaptation.inference.contrasts import BOTH_CONDITIONS, RESPONSE_BIAS_MEASURES
from cpbatch.experiments.adaptation.inference.regression import REGRESSION_TERMS
from cpbatch.experiments.adaptation.model import BIC_TIE_THRESHOLD, MODEL_PARAMETERS, UNIDENTIFIED_BY_LAPSE, VOT_UNITS
from cpbatch.experiments.adaptation.population import describe_excluded_talkers
from cpbatch.experiments.adaptation.reporting.findings import (
    MEASURE_LABELS,
    build_generalisation_table,
    describe_bic_comparison,
    describe_generalisation,
    format_test_stops,
)
from cpbatch.experiments.adaptation.tables import AdaptationResultTables
from cpbatch.formatting import format_cohort_size, format_count, format_p_clause, format_truncated_list
from cpbatch.reporting.comparison_tables import build_comparison_details
from cpbatch.reporting.comparisons import build_comparison_findings
from cpbatch.reporting.components import (
    MAX_REPORT_GROUPS,
    Row,
    Summary,
    TextBlock,
    chain_group_blocks,
    format_with_interval,
)
from cpbatch.reporting.exclusions import build_exclusion_findings, is_cohort_excluded, select_included_rows
from cpbatch.reporting.selection import list_listener_ids
from cpbatch.settings import Settings
from cpbatch.stats.groups import Group, partition_groups
from cpbatch.storage.run_metadata import RunMetadata

_MAX_STOPS_PER_TABLE = 4  # Limited by the terminal width.
_MAX_FINDING_SENTENCES = 3  # More generalisation tests than this are printed as a table.
_DETECTION_LABELS = {"d_prime": "d'", "log_beta": "log beta", "log_odds_first": "log odds of token 1"}
_MODELS_NOTE = (
    "The covariance, linear, offset and zscore models carry what was heard over to an unheard stop; guessing, "
    "preference and independent can't. Where stops covary strongly, the first four predict nearly the same. One "
    "listener's trials can hardly tell the models apart, so no model is chosen for a listener."
)
_CONDITION_LABELS = {
    "long": "long VOTs",
    "short": "short VOTs",
    BOTH_CONDITIONS: "both conditions",
    None: "no condition",
}
_SINGULAR_NOTE = (
    "Singular: the data show no variation between listeners or words in some term, or a correlation of 1 or -1. "
    "That is common with weak effects, and is not a failure: the fit is the best one, and its estimates stand."
)
_NOT_CONVERGED_NOTE = "Not converged: the search stopped before it found the best fit. Don't report those estimates."


def build_summary(result: AdaptationResultTables) -> Summary:
    settings, (headline, *input_notes) = result.record.settings, _describe_run(result.record, result.listeners)
    exclusion_findings = build_exclusion_findings(result)
    if is_cohort_excluded(result):
        return Summary(headline, input_notes, exclusion_findings)
    if result.models.is_empty():
        subject = "No included listener answered a test trial" if settings.exclude else "No test trial was answered"
        return Summary(headline, input_notes, [TextBlock(f"{subject}, so nothing is fitted."), *exclusion_findings])
    groups = partition_groups(result.models, settings.by)
    warnings = ["With --fit-only there are no intervals, regressions or tests."] if settings.fit_only else []
    if result.regression.height and not result.regression["converged"].all():
        warnings.append("A regression did not converge. Don't report its estimates.")
    details = chain_group_blocks([(group.title, _iter_group_tables(result, group)) for group in groups])
    comparison_arguments = (
        format_test_stops(result.comparisons),
        MEASURE_LABELS,
        settings,
        format_test_stops(result.effects),
    )
    findings = [*build_comparison_findings(*comparison_arguments), *_iter_findings(result, groups), *exclusion_findings]
    return Summary(
        headline,
        input_notes,
        findings,
        warnings,
        [*build_comparison_details(*comparison_arguments), *details, TextBlock(_MODELS_NOTE)],
    )


def _iter_findings(result: AdaptationResultTables, groups: Sequence[Group]) -> Iterator[TextBlock]:
    if result.cohort.height > _MAX_FINDING_SENTENCES:
        yield build_generalisation_table(result, groups)
        return
    for group in groups[:MAX_REPORT_GROUPS]:
        for text in [*describe_generalisation(result, group), describe_bic_comparison(group.members)]:
            yield TextBlock(f"{group.title}: {text}" if group.title else text)


def format_parameter(fit: Row, name: str, settings: Settings) -> str:
    """Format the parameter `name` and its interval from `fit`, a row of `models`, `fits` or `cohort`."""
    if fit[name] is not None and name in UNIDENTIFIED_BY_LAPSE.get(fit["lapse"], ()):
        return "undetermined"
    decimals = {"noise": 1 if settings.vot_scale == "ms" else 3, "preferred_vot": 1}
    return format_with_interval(fit, name, decimals.get(name, 2))


def format_term(term: Row, name: str) -> str:
    """Format the column `name` of `term`, a row of `regression`: 4 decimals for slopes per ms, otherwise 2."""
    return f"{term[name]:z.{4 if term['predictor'] == 'difference' and 'vot' in term['term'] else 2}f}"


def format_regression_title(term: Row) -> str:
    return f"/{term['test_stop']}/, {'all blocks' if term['blocks'] == 'all' else 'first block'}"


def format_regression_flags(term: Row) -> str:
    flags = {"not converged": not term["converged"], "singular": term["singular"], "warning": term["warning"]}
    return ", ".join(flag for flag, is_set in flags.items() if is_set)


def _iter_group_tables(result: AdaptationResultTables, group: Group) -> Iterator[TextBlock]:
    settings, models = result.record.settings, group.filter_rows(result.models)
    if result.cohort.height and (cohort_fits := group.filter_rows(result.cohort).drop_nulls("noise")).height:
        yield _build_median_listener_table(cohort_fits, settings)
    yield from _iter_bic_tables(models)
    yield _build_estimate_table(models, settings)
    if (regression := group.filter_rows(result.regression)).height:
        yield _build_regression_table(regression)
    if (detection := group.filter_rows(result.detection)).height:
        yield _build_detection_table(detection)
    if (rank_order := group.filter_rows(result.rank_order)).height:
        yield _build_rank_order_table(rank_order, settings)
    if (skipped_analyses := group.filter_rows(result.left_out)).height:
        yield _describe_skipped_analyses(skipped_analyses)


def _describe_run(metadata: RunMetadata, listeners: pl.DataFrame) -> Iterator[str]:
    trial_text = format_count(int(listeners["trials"].sum()), "answered test trial")
    yield (
        f"Talker adaptation: {format_cohort_size(listeners)}, {trial_text}, VOT in "
        f"{VOT_UNITS[metadata.settings.vot_scale]}."
    )
    yield from metadata.format_exclusions()
    yield from describe_excluded_talkers(metadata.settings)
    listeners = select_included_rows(listeners, metadata.settings)
    if pre_exposure_count := int(listeners["before_exposure"].sum()):
        yield (
            f"{format_count(pre_exposure_count, 'test trial')} came before any exposure. There the models use the "
            "prior; the behavioural analyses count them, except in the first block."
        )
    for (status,), rows in listeners.filter(pl.col("status") != "ok").group_by("status", maintain_order=True):
        listener_ids = list_listener_ids(rows)
        prefix = "Kept, but uninformative" if rows["trials"].sum() else "Not fitted"
        yield (
            f"{prefix}: {format_count(len(listener_ids), 'listener')} ({status}): "
            f"{format_truncated_list(listener_ids, 5, quoted=False)}."
        )


def _build_median_listener_table(cohort: pl.DataFrame, settings: Settings) -> TextBlock:
    rows = [["test stop", "listeners", f"noise, {VOT_UNITS[settings.vot_scale]}", "lapse", "bias"]]
    parameters = MODEL_PARAMETERS["covariance"]
    for fit in cohort.iter_rows(named=True):
        median_cells = (format_parameter(fit, name, settings) for name in parameters)
        sd_cells = (
            "" if name in UNIDENTIFIED_BY_LAPSE.get(fit["lapse"], ()) else f"{fit[f'{name}_sd']:.2f}"
            for name in parameters
        )
        rows += [[f"/{fit['test_stop']}/", f"{fit['listeners']:,}", *median_cells], ["  spread", "", *sd_cells]]
    notes = ["The spread is the SD between listeners of ln noise, and of the logits of lapse and bias."]
    if not cohort["generalised"].fill_null(False).all():
        notes.append("The model assumes that listeners generalise. Where that is not shown, it may not describe them.")
    return TextBlock("The median listener under the covariance model, with 95% intervals", rows, notes=notes)


def _iter_bic_tables(models: pl.DataFrame) -> Iterator[TextBlock]:
    heading = (
        f"BIC of the pooled fits, and its excess over the best (lower is better; * under {BIC_TIE_THRESHOLD} is a tie)"
    )
    fits_by_stop = models.partition_by("test_stop")
    for start in range(0, len(fits_by_stop), _MAX_STOPS_PER_TABLE):
        columns = [["model", *fits_by_stop[0]["model"]]]
        for fits in fits_by_stop[start : start + _MAX_STOPS_PER_TABLE]:
            stop, excess = fits["test_stop"][0], fits["bic"] - fits["bic"].to_numpy().min()
            columns.append([f"BIC /{stop}/", *(f"{bic:.1f}" for bic in fits["bic"])])
            columns.append(["excess", *(f"{'* ' if bic < BIC_TIE_THRESHOLD else ''}{bic:+.1f}" for bic in excess)])
        yield TextBlock("" if start else heading, list(zip(*columns, strict=True)))


def _build_estimate_table(models: pl.DataFrame, settings: Settings) -> TextBlock:
    rows = [["test stop", f"noise, {VOT_UNITS[settings.vot_scale]}", "lapse", "bias"]] + [
        [f"/{fit['test_stop']}/", *(format_parameter(fit, name, settings) for name in MODEL_PARAMETERS["covariance"])]
        for fit in models.filter(model="covariance").iter_rows(named=True)
    ]
    interval_note = "" if settings.fit_only else ", with 95% profile intervals that take all listeners to be alike"
    return TextBlock(f"The pooled covariance fit{interval_note}", rows)


def _append_p_value(value: str, p_value: float | None) -> str:
    return value if p_value is None else f"{value} ({format_p_clause(p_value)})"


def _build_regression_table(regression: pl.DataFrame) -> TextBlock:
    rows = [["", "VOT as", "intercept", "condition x VOT", "BIC", ""]]
    for terms in regression.partition_by("test_stop", "blocks", "predictor"):
        intercept, interaction = (
            terms.row(by_predicate=pl.col("term") == term, named=True)
            for term in (REGRESSION_TERMS[0], REGRESSION_TERMS[-1])
        )
        test_cells = (
            _append_p_value(format_term(term, "estimate"), term["p_value"]) for term in (intercept, interaction)
        )
        rows.append(
            [
                format_regression_title(intercept),
                intercept["predictor"],
                *test_cells,
                f"{intercept['bic']:.1f}",
                format_regression_flags(intercept),
            ]
        )
    notes = []
    if regression["singular"].any():
        notes.append(_SINGULAR_NOTE)
    if not regression["converged"].all():
        notes.append(_NOT_CONVERGED_NOTE)
    fits = regression.filter(term=REGRESSION_TERMS[0]).drop_nulls("warning")
    for (warning,), warning_fits in fits.group_by("warning", maintain_order=True):
        fit_labels = "; ".join(
            f"{format_regression_title(fit)}, {fit['predictor']}" for fit in warning_fits.iter_rows(named=True)
        )
        notes.append(f"Warning from glmm ({fit_labels}): {warning}")
    heading = "Mixed-effects logistic regression of choosing token 1 (long +1, short -1; ln ratio, or ms)"
    return TextBlock(heading, rows, notes=notes)


def _format_row_label(stop: str, condition: str | None) -> str:
    return f"/{stop}/, {_CONDITION_LABELS[condition]}"


def _build_detection_table(detection: pl.DataFrame) -> TextBlock:
    rows = [["", "listeners", *_DETECTION_LABELS.values()]]
    for (stop, condition), tests in detection.group_by("test_stop", "condition", maintain_order=True):
        # Older results also contain within-condition tests of d', which are confounded with VOT preference.
        is_valid_test = pl.col("measure").is_in(RESPONSE_BIAS_MEASURES) | (condition == BOTH_CONDITIONS)
        measure_rows = tests.select("measure", "mean", pl.when(is_valid_test).then("p_value")).iter_rows()
        cells = {measure: _append_p_value(f"{mean:z.2f}", p_value) for measure, mean, p_value in measure_rows}
        measure_cells = (cells.get(measure, "") for measure in _DETECTION_LABELS)
        rows.append([_format_row_label(stop, condition), f"{tests['listeners'].to_numpy().max():,}", *measure_cells])
    notes = [
        "d' is tested only for both conditions together: in one, a liking for long or short VOTs would raise it too.",
        "The poster's log beta has the size of the log odds of answering 1, not of the textbook log beta.",
    ]
    return TextBlock("Signal detection (means over listeners, with t tests against 0)", rows, notes=notes)


def _build_rank_order_table(rank_order: pl.DataFrame, settings: Settings) -> TextBlock:
    rows, notes = [["", "both tokens", "one token", "neither", "chose that one token"]], []
    for row in rank_order.iter_rows(named=True):
        if row["condition"] != BOTH_CONDITIONS:
            counts = (f"{row[name]:,}" for name in ("both", "one", "neither"))
            choice_rate = f"{row['chose_keeper'] / row['one']:.0%}" if row["one"] else ""
            rows.append([_format_row_label(row["test_stop"], row["condition"]), *counts, choice_rate])
        elif row["p_choice"] is not None:
            difference_text = (
                f"{100 * abs(row['estimate']):.0f} points {'less' if row['estimate'] < 0 else 'more'} often"
            )
            notes.append(
                f"For /{row['test_stop']}/, a token was chosen {_append_p_value(difference_text, row['p_choice'])} "
                "after the talker for whom the order favours it than after the other, by a t test over listeners."
            )
    order = " < ".join(settings.order or ())
    return TextBlock(f"Rank order: test pairs by how many of their tokens keep {order}", rows, notes=notes)


def _describe_skipped_analyses(skipped_analyses: pl.DataFrame) -> TextBlock:
    omissions = skipped_analyses.group_by("analysis", "reason", maintain_order=True).agg("test_stop").iter_rows()
    return TextBlock(
        notes=[
            f"Left out for /{'/, /'.join(stops)}/: {analysis}, because {reason}."
            for analysis, reason, stops in omissions
        ]
    )
