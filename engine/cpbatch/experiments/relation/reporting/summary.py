"""The findings, warnings and detail tables in the summary of a relation result."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import polars as pl

from cpbatch.experiments.relation import tables
from cpbatch.experiments.relation.cohort import get_group_keys, select_predicted_series
from cpbatch.experiments.relation.tables import RelationResultTables
from cpbatch.formatting import (
    format_count,
    format_group_title,
    format_p_clause,
    format_p_value,
    format_truncated_list,
    is_simulated_cohort,
    join_with_and,
)
from cpbatch.reporting.comparison_tables import build_comparison_details
from cpbatch.reporting.comparison_terms import MeasureLabel
from cpbatch.reporting.comparisons import build_comparison_findings
from cpbatch.reporting.components import (
    MAX_PROSE_GROUPS,
    MAX_REPORT_GROUPS,
    Row,
    Summary,
    TextBlock,
    chain_group_blocks,
    describe_omitted_groups,
    format_with_interval,
)
from cpbatch.reporting.exclusions import build_exclusion_findings, is_cohort_excluded
from cpbatch.reporting.selection import list_listener_ids
from cpbatch.reporting.units import ContinuumUnits
from cpbatch.stats.groups import partition_groups

MEASURE_LABELS = {
    "categoricity": MeasureLabel(
        "categoricity",
        caption_note=(
            "For categoricity, a point is what the listener contributes to the group's value, which is not quite "
            "their own estimate, and the doubt about the labels and the baseline is left out."
        ),
    ),
    "advantage": MeasureLabel("the advantage of pairs across the boundary"),
    "excess": MeasureLabel("the excess of obtained over predicted"),
}
_TASK_NAMES = {"ax": "same/different", "abx": "ABX", "4iax": "4IAX", "oddity": "oddity"}
_NEAR_CHANCE_FRACTION = 0.25  # Fraction of the range from chance to 1.
_UNDETERMINED = "undetermined"
_SCALE_NOTE = "Categoricity is 0 if labels add nothing to discrimination, and 1 if every change of label is heard."
_MEASURE_NAMES = {
    "categoricity": "categoricity",
    "advantage": "advantage of pairs across the boundary",
    "obtained": "rate obtained",
    "predicted": "rate predicted from labels",
    "excess": "obtained − predicted",
    "location": "labelling boundary",
    "peak_location": "discrimination peak",
    "offset": "peak − boundary",
}


class RelationGroup(NamedTuple):
    title: str
    members: pl.DataFrame  # The group's rows from `select_predicted_series`.
    means: pl.DataFrame

    def get_mean_rows(self, measure: str) -> Sequence[Row]:
        """Return the rows of `means` for `measure`: one per boundary, or a single row."""
        return self.means.filter(measure=measure).to_dicts()

    def get_mean_row(self, measure: str) -> Row:
        return self.get_mean_rows(measure)[0]


def build_report_groups(result: RelationResultTables) -> list[RelationGroup]:
    """Return the groups of `result`, with titles that omit the keys common to all groups."""
    settings = result.record.settings
    members = select_predicted_series(result.listeners, settings)
    title_keys = [key for key in get_group_keys(settings) if members[key].n_unique() > 1]
    return [
        RelationGroup(
            format_group_title(title_keys, [group.keys[key][0] for key in title_keys]),
            group.members,
            group.filter_rows(result.means),
        )
        for group in partition_groups(members, get_group_keys(settings))
    ]


def get_units(result: RelationResultTables) -> ContinuumUnits:
    """Return the continuum's units, with the span estimated from boundary widths to avoid reading the lazy tables."""
    span = result.boundaries.select(pl.max_horizontal("width", 4 * pl.col("distance")).median()).item()
    return ContinuumUnits.from_metadata(result.record, result.listeners, 0, span or 1)


def _get_response_label(result: RelationResultTables) -> str:
    """Return the name of the response that the rates count: correct or “different”."""
    return "correct" if result.record.settings.chance else "“different”"


def build_summary(result: RelationResultTables) -> Summary:
    groups, units = build_report_groups(result), get_units(result)
    listener_count = result.listeners.filter(pl.col("predicted").is_not_null())["listener"].n_unique()
    cohort = format_count(listener_count, "simulated listener" if is_simulated_cohort(result.listeners) else "listener")
    comparison_args = result.comparisons, MEASURE_LABELS, result.record.settings, result.effects
    return Summary(
        f"Labelling and {get_task_name(result)} discrimination of {cohort}.",
        [*_describe_statuses(result.listeners), *result.record.format_exclusions()],
        [
            *build_comparison_findings(*comparison_args),
            *_build_findings(result, groups, units),
            *build_exclusion_findings(result),
        ],
        list(_generate_warnings(result, groups)),
        [
            *build_comparison_details(*comparison_args),
            *chain_group_blocks([(group.title, _build_means_table(group, units)) for group in groups]),
        ],
    )


def get_task_name(result: RelationResultTables) -> str:
    settings = result.record.settings
    if settings.task or not settings.chance:
        return _TASK_NAMES[settings.task or "ax"]
    return f"{round(1 / settings.chance)}-choice"


def _build_findings(
    result: RelationResultTables, groups: list[RelationGroup], units: ContinuumUnits
) -> Iterator[TextBlock]:
    if is_cohort_excluded(result):
        return
    if not groups:
        yield TextBlock("No listener has both a labelling boundary and enough pairs, so nothing can be predicted.")
    elif len(groups) <= MAX_PROSE_GROUPS:
        for group in groups:
            sentences = " ".join(_describe_group(result, group, units))
            yield TextBlock(f"For {group.title}: {sentences[0].lower()}{sentences[1:]}" if group.title else sentences)
        yield TextBlock(_SCALE_NOTE)
    else:
        yield _build_group_table(result, groups)


def _describe_group(result: RelationResultTables, group: RelationGroup, units: ContinuumUnits) -> Iterator[str]:
    alpha, row = result.record.settings.alpha, group.get_mean_row("categoricity")
    if row["p_value"] is None:
        yield "Too few listeners can be tested for a statement about a group."
        for listener in group.members.filter(status=tables.OK).to_dicts():
            estimate, p = _format_estimate(listener, "categoricity"), format_p_clause(listener["p_value"])
            yield f"For listener {listener['listener']}, categoricity was {estimate}, with {p} for a peak."
    else:
        subject = "Discrimination" if row["p_value"] <= alpha else "There is no evidence that discrimination"
        yield f"{subject} peaked at the listeners' own labelling boundaries ({format_p_clause(row['p_value'])})."
        yield f"Categoricity was {_format_estimate(row, 'mean')}."
        tested_text = format_count(row["listeners"], "listener")
        yield f"Tested singly, {row['listeners_significant']:,} of {tested_text} showed that peak."
    observed, predicted, excess = (group.get_mean_row(measure) for measure in ("obtained", "predicted", "excess"))
    rate_text = (
        f"Of all answers, {observed['mean']:.0%} were {_get_response_label(result)}, where labels predict "
        f"{predicted['mean']:.0%}"
    )
    if excess["mean_low"] is not None:
        rate_text += f" (difference: 95% CI {100 * excess['mean_low']:z.1f} to {100 * excess['mean_high']:z.1f} points)"
    yield f"{rate_text}."
    offsets = group.get_mean_rows("offset")
    if len(offsets) == 1 and offsets[0]["mean_low"] is not None:
        offset = offsets[0]
        yield (
            f"In the {offset['listeners']:,} whose discrimination alone shows a peak, peak minus boundary was "
            f"{units.format_quantity(offset['mean'])} (95% CI "
            f"{units.format_range(offset['mean_low'], offset['mean_high'])})."
        )


def _format_estimate(row: Row, name: str) -> str:
    interval = f"(95% CI {row[f'{name}_low']:z.2f} to {row[f'{name}_high']:z.2f})"
    return f"{_UNDETERMINED} {interval}" if _is_undetermined(row, name) else f"{row[name]:z.2f} {interval}"


def _is_undetermined(row: Row, name: str) -> bool:
    """Return whether the interval of `row[name]` covers 0 to 1, so that its point estimate is uninformative."""
    return row[name] is not None and row[f"{name}_low"] < 0 and row[f"{name}_high"] >= 1


def _build_group_table(result: RelationResultTables, groups: list[RelationGroup]) -> TextBlock:
    """Return a table with one row per group, captioned with the Bonferroni-corrected finding."""
    p_values = [p for group in groups if (p := group.get_mean_row("categoricity")["p_value"]) is not None]
    peak_count = sum(p * len(p_values) <= result.record.settings.alpha for p in p_values)
    location_text = "at the listeners' own labelling boundaries"
    tested_text = f"{format_count(len(p_values), 'group')} tested"
    if not p_values:
        finding = "No group has enough listeners for a test."
    elif peak_count:
        finding = f"Discrimination peaked {location_text} in {peak_count} of the {tested_text}."
    else:
        finding = f"There is no evidence that discrimination peaked {location_text}, in any of the {tested_text}."
    if len(p_values) > 1:
        finding += " That allows for the number of tests (Bonferroni); the table's p values don't."
    rows = [["", "listeners", "categoricity (95% CI)", "p", "obtained", "predicted"]]
    for group in groups[:MAX_REPORT_GROUPS]:
        row = group.get_mean_row("categoricity")
        estimate = _UNDETERMINED if _is_undetermined(row, "mean") else format_with_interval(row, "mean", 2)
        rates = (f"{group.get_mean_row(measure)['mean']:.0%}" for measure in ("obtained", "predicted"))
        rows.append([group.title, f"{row['listeners']:,}", estimate, format_p_cell(row), *rates])
    notes = [f"{_SCALE_NOTE} Obtained and predicted are shares of {_get_response_label(result)} answers."]
    if any(_UNDETERMINED in row for row in rows):
        notes[0] += " Undetermined means that the interval holds both 0 and 1."
    return TextBlock(finding, rows, notes=[*notes, *describe_omitted_groups(len(groups), "The table means has")])


def format_p_cell(row: Row) -> str:
    p = row["p_value"]
    return "" if p is None else "<0.001" if p < 0.001 else format_p_value(p)


def _generate_warnings(result: RelationResultTables, groups: list[RelationGroup]) -> Iterator[str]:
    settings = result.record.settings
    nonsignificant_groups = [
        group for group in groups if (group.get_mean_row("categoricity")["p_value"] or 0) > settings.alpha
    ]
    threshold = settings.chance + _NEAR_CHANCE_FRACTION * (1 - settings.chance)
    chance_groups = [group for group in nonsignificant_groups if group.get_mean_row("obtained")["mean"] < threshold]
    if settings.chance and chance_groups:
        scope = "" if len(chance_groups) == len(groups) else f" in {format_count(len(chance_groups), 'group')}"
        yield (
            f"Discrimination was near chance ({settings.chance:.0%}){scope}. Listeners who mostly guess show no "
            "categoricity, whatever they hear, so this is no evidence against categorical perception."
        )
    elif any(group.get_mean_row("categoricity")["mean_high"] > 0.5 for group in nonsignificant_groups):
        yield "No evidence of a peak is no evidence against one: the interval leaves room for much categoricity."


def _describe_statuses(listeners: pl.DataFrame) -> Iterator[str]:
    """Yield a sentence on the `listeners` without a categoricity estimate, grouped by status.

    Excluded listeners and those with only one task are omitted, since the findings and the run's notes count them.
    """
    excluded_rows = listeners.filter(
        ~pl.col("status").is_in([tables.OK, tables.EXCLUDED, tables.LABELLING_ONLY, tables.DISCRIMINATION_ONLY])
    )
    causes = [
        f"{status} ({format_truncated_list(list_listener_ids(rows), 4, quoted=False)})"
        for (status,), rows in excluded_rows.group_by("status", maintain_order=True)
    ]
    if causes:
        scope = "" if listeners["listener"].is_unique().all() else " in at least one condition"
        cohort = format_count(excluded_rows["listener"].n_unique(), "listener")
        yield f"Categoricity is missing for {cohort}{scope}: {join_with_and(causes)}."


def _build_means_table(group: RelationGroup, units: ContinuumUnits) -> Iterator[TextBlock]:
    rows = [["", "listeners", "mean (95% CI)", "p", "significant singly"]]
    for measure, measure_name in _MEASURE_NAMES.items():
        is_location, mean_rows = measure in tables.LOCATION_COLUMNS, group.get_mean_rows(measure)
        for row in mean_rows:
            name = measure_name if len(mean_rows) == 1 else f"{measure_name}, boundary {row['boundary']}"
            significant_count = row["listeners_significant"]
            rows.append(
                [
                    units.append_unit(name) if is_location else name,
                    f"{row['listeners']:,}",
                    format_with_interval(row, "mean", units.decimals if is_location else 2),
                    format_p_cell(row),
                    "" if significant_count is None else f"{significant_count:,}",
                ]
            )
    is_quadratic = group.get_mean_row("categoricity")["baseline_shape"] == tables.QUADRATIC
    baseline = "bent, as the answers showed it to be" if is_quadratic else "straight"
    note = (
        "For categoricity and the advantage, p asks whether pairs at the boundary beat those on both sides. "
        f"The baseline under categoricity is {baseline}."
    )
    yield TextBlock("Means across listeners", rows, notes=[note])
