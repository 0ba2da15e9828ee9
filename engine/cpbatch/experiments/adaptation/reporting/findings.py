"""Text for the generalisation tests, the BIC comparison and group comparisons, shared by the summary and report."""

from collections.abc import Sequence

import polars as pl

from cpbatch.experiments.adaptation.inference.contrasts import SIGNIFICANCE_LEVEL
from cpbatch.experiments.adaptation.model import BIC_TIE_THRESHOLD
from cpbatch.experiments.adaptation.tables import AdaptationResultTables
from cpbatch.formatting import format_p_clause, format_p_value, join_with_and
from cpbatch.reporting.comparison_terms import MeasureLabel
from cpbatch.reporting.components import MAX_REPORT_GROUPS, Row, TextBlock, describe_omitted_groups
from cpbatch.stats.groups import Group
from cpbatch.stats.student_t import compute_t_critical_value

MEASURE_LABELS = {
    "d_prime": MeasureLabel("d′"),
    "log_odds_first": MeasureLabel("the log odds of choosing the first token"),
}


def describe_generalisation(result: AdaptationResultTables, group: Group) -> list[str]:
    """Return a sentence on generalisation for each test stop of `group`; none for a --fit-only `result`."""
    if result.record.settings.fit_only:
        return []
    if result.record.is_older_than("0.3.0"):
        return [
            f"These results are from cpbatch {result.record.cpbatch_version}, which had no verdict on generalisation. "
            "Its d' and rank-order tests took a liking for long or short VOTs for adaptation, and are not shown. "
            "Run the analysis again."
        ]
    return [_format_generalisation_test(row) for row in group.filter_rows(result.cohort).iter_rows(named=True)]


def _format_generalisation_test(row: Row) -> str:
    """Format the conclusion and test statistics of one `row` of the `cohort` table."""
    stop, long_rate, short_rate, p_value = (
        row[name] for name in ("test_stop", "longer_after_long", "longer_after_short", "p_value")
    )
    if p_value is None:
        return (
            f"Whether listeners generalised to /{stop}/ can't be told: "
            f"{_describe_untestable_contrast(long_rate, short_rate)}."
        )
    if row["generalised"]:
        finding = f"Listeners generalised to /{stop}/, which they had not heard"
    elif p_value < SIGNIFICANCE_LEVEL:
        finding = f"Listeners did not generalise to /{stop}/, but chose tokens unlike the talker's"
    else:
        finding = f"There is no evidence that listeners generalised to /{stop}/"
    test_text = f"t({row['df']:.1f}) = {row['t']:z.2f}, {format_p_clause(p_value)}"
    difference, interval = _format_difference(row)
    if interval:
        test_text = f"95% CI {interval}; {test_text}"
    return (
        f"{finding}: they chose the longer token in {long_rate:.0%} of pairs after a talker with long VOTs, and in "
        f"{short_rate:.0%} after one with short VOTs, a difference of {difference} percentage points ({test_text})."
    )


def _describe_untestable_contrast(long_rate: float | None, short_rate: float | None) -> str:
    """Return why the generalisation test is undefined, given each condition's rate of longer-token choices."""
    if long_rate is None and short_rate is None:
        return "no pair of unequal VOTs was answered after other stops had been heard and before this one had"
    if long_rate is None or short_rate is None:
        return (
            f"every listener heard a talker with {'short' if long_rate is None else 'long'} VOTs, so following the "
            "talker looks the same as a liking that they had all along. It takes listeners in each condition, long "
            "and short"
        )
    return "the test needs two listeners or more in each condition, and some difference among them"


def describe_bic_comparison(fits: pl.DataFrame) -> str:
    """Name the best models by BIC in one group's pooled `fits`. Stops with the same best models share a sentence."""
    stops_by_models: dict[tuple[str, ...], list[str]] = {}
    for (stop,), stop_fits in fits.group_by("test_stop", maintain_order=True):
        best_models = stop_fits.filter(pl.col("bic") - pl.col("bic").min() < BIC_TIE_THRESHOLD)["model"]
        stops_by_models.setdefault(tuple(best_models), []).append(f"/{stop}/")
    sentences = []
    for models, stop_labels in stops_by_models.items():
        conclusion = (
            f"can't choose between the {join_with_and(models)} models"
            if len(models) > 1
            else f"favours the {models[0]} model"
        )
        sentences.append(f"For {join_with_and(stop_labels)}, the pooled BIC {conclusion}.")
    return " ".join(sentences)


def build_generalisation_table(result: AdaptationResultTables, groups: Sequence[Group]) -> TextBlock:
    """Tabulate the generalisation tests of `groups`, for results with too many tests to print as sentences."""
    rows = [["", "generalised", "after long VOTs", "after short VOTs", "difference (95% CI)", "p"]]
    skip_reasons = []
    for group in groups[:MAX_REPORT_GROUPS]:
        for row in group.filter_rows(result.cohort).iter_rows(named=True):
            name, p_value = ", ".join(filter(None, [group.title, f"/{row['test_stop']}/"])), row["p_value"]
            rate_cells = [
                "" if rate is None else f"{rate:.0%}" for rate in (row["longer_after_long"], row["longer_after_short"])
            ]
            if p_value is None:
                rows.append([name, "can't be told", *rate_cells, "", ""])
                skip_reasons.append(_describe_untestable_contrast(row["longer_after_long"], row["longer_after_short"]))
                continue
            difference, interval = _format_difference(row)
            conclusion = (
                "yes" if row["generalised"] else "the reverse" if p_value < SIGNIFICANCE_LEVEL else "no evidence"
            )
            difference_cell = f"{difference} ({interval})" if interval else difference
            rows.append([name, conclusion, *rate_cells, difference_cell, format_p_value(p_value)])
    caption = "Did listeners generalise to a stop they had not heard? (how often they chose the longer token)"
    notes = [f"It can't be told where {skip_reason}." for skip_reason in dict.fromkeys(skip_reasons)]
    return TextBlock(caption, rows, notes=[*notes, *describe_omitted_groups(len(groups), "The result tables hold")])


def _format_difference(row: Row) -> tuple[str, str]:
    """Format the difference between conditions in `row` and its 95% interval, in percentage points."""
    difference = 100 * (row["longer_after_long"] - row["longer_after_short"])
    # The `cohort` table has no standard error, so it is recovered as difference / t.
    if abs(row["t"]) < 1e-6:
        return f"{difference:z.0f}", ""
    ci_half_width = compute_t_critical_value(row["df"]) * difference / row["t"]
    return f"{difference:z.0f}", f"{difference - ci_half_width:z.0f} to {difference + ci_half_width:z.0f}"


def format_test_stops(table: pl.DataFrame) -> pl.DataFrame:
    """Reformat the `test_stop` column of `table`, so that titles built from its keys read "test stop /p/"."""
    if table.is_empty():
        return table
    return table.with_columns(test_stop=pl.format("/{}/", "test_stop")).rename({"test_stop": "test stop"})
