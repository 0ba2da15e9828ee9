"""The text summary that `cpbatch run` prints, which is also the first section of the report."""

from collections.abc import Iterator, Sequence

import polars as pl

from cpbatch.experiments.identification.diagnostics import STATUSES
from cpbatch.experiments.identification.reporting.findings import (
    GroupBoundary,
    build_boundary_findings,
    generate_population_warnings,
    list_group_boundaries,
)
from cpbatch.experiments.identification.reporting.overview import (
    IdentificationGroup,
    build_group_overviews,
    build_measure_labels,
    compute_slope_decimals,
    format_label_pair,
    has_population_model,
    has_unequal_position_ranges,
    select_included,
)
from cpbatch.experiments.identification.reporting.regression import build_regression_blocks
from cpbatch.experiments.identification.tables import IdentificationResultTables
from cpbatch.formatting import format_cohort_size, format_count, format_truncated_list, join_with_and
from cpbatch.reporting.comparison_tables import build_comparison_details
from cpbatch.reporting.comparisons import build_comparison_findings
from cpbatch.reporting.components import (
    Summary,
    TextBlock,
    describe_omitted_groups,
    format_with_interval,
    is_above_chance,
)
from cpbatch.reporting.exclusions import build_exclusion_findings, is_cohort_excluded
from cpbatch.reporting.selection import list_listener_ids
from cpbatch.reporting.units import get_continuum_units

POOR_FIT_ALPHA = 0.05
_MAX_NAMED_LISTENERS = 6
_UNEQUAL_RANGES = (
    "compared levels heard different stretches of the continuum, so their overall proportions of a label would differ "
    "anyway"
)
_STATUS_DESCRIPTIONS = {
    "one label": "only one label was given",
    "flat": "no evidence that labels depend on position",
    "reversed": "the labels run the wrong way, so the keys may have been swapped",
    "too few positions": "a curve needs three",
    "no usable trials": "every trial was missed",
}


def build_summary(result: IdentificationResultTables) -> Summary:
    trial_text = format_count(int(result.listeners["trials"].sum()), "trial")
    headline = f"Identification: {format_cohort_size(result.listeners)}, {trial_text}."
    if is_cohort_excluded(result):
        return Summary(headline, result.record.format_exclusions(), build_exclusion_findings(result))
    (groups, group_count), units = build_group_overviews(result), get_continuum_units(result)
    boundaries = list_group_boundaries(groups)
    comparison_arguments = result.comparisons, build_measure_labels(result), result.record.settings, result.effects
    omitted_measures = {"proportion": f"the {_UNEQUAL_RANGES}"} if has_unequal_position_ranges(result) else {}
    findings = [
        *build_comparison_findings(*comparison_arguments, omitted_measures),
        *build_boundary_findings(result, boundaries),
        *map(TextBlock, describe_omitted_groups(group_count, "The tables hold")),
        *build_exclusion_findings(result),
    ]
    details = [
        _build_status_table(result, groups),
        *_build_shape_table(result, boundaries),
        *build_comparison_details(*comparison_arguments, omitted_measures),
    ]
    # The regression is a finding if --formula asked for it. Before 0.4.0, every run fitted one.
    (findings if result.record.settings.formula else details).extend(build_regression_blocks(result, units))
    warnings = [
        *(generate_population_warnings(result, boundaries) if has_population_model(result) else ()),
        *_generate_status_warnings(result, any(boundary.is_modelled for boundary in boundaries)),
        *_generate_warnings(result),
    ]
    return Summary(headline, result.record.format_exclusions(), findings, warnings, details)


def _get_series_noun(result: IdentificationResultTables) -> str:
    return "listener" if result.listeners["listener"].n_unique() == result.listeners.height else "curve"


def _describe_statuses(listeners: pl.DataFrame, statuses: Sequence[str]) -> str:
    """Return the count and description of each of `statuses` that occurs in `listeners`."""
    descriptions = []
    for status in statuses:
        if row_count := (rows := listeners.filter(status=status)).height:
            id_list = format_truncated_list(list_listener_ids(rows), quoted=False)
            id_text = f": {id_list}" if row_count <= _MAX_NAMED_LISTENERS else ""
            descriptions.append(f"{row_count:,} {status} ({_STATUS_DESCRIPTIONS[status]}{id_text})")
    return join_with_and(descriptions)


def _generate_status_warnings(result: IdentificationResultTables, has_group_estimates: bool) -> Iterator[str]:
    listeners, subject = result.listeners, f"{_get_series_noun(result).capitalize()}s"
    if not has_population_model(result):
        if text := _describe_statuses(listeners, list(_STATUS_DESCRIPTIONS)):
            yield f"{subject} without a boundary are in no mean of boundaries: {text}."
        return
    if text := _describe_statuses(listeners, ["reversed", "no usable trials"]):
        yield f"{subject} in no group result: {text}."
    included = select_included(listeners, result.record.settings)
    if text := _describe_statuses(included, ["one label", "flat", "too few positions"]):
        predicate = " still count in the group results" if has_group_estimates else ""
        yield f"{subject} that show no boundary when fitted singly{predicate}: {text}."


def _generate_warnings(result: IdentificationResultTables) -> Iterator[str]:
    listeners, ok_fits = result.listeners, result.fits.filter(status="ok")
    noun = _get_series_noun(result)
    if 4 * (listeners["status"] == "reversed").sum() > listeners.height:
        yield (
            "With so many reversed, check the order of --labels. If the keys were counterbalanced, add --by with the "
            "column that says how, or write the labels in place of the keys."
        )
    # For a primary measure, the finding gives this reason.
    if has_unequal_position_ranges(result) and "proportion" not in result.record.settings.measure:
        yield f"The {_UNEQUAL_RANGES}, and are not shown."
    limit_descriptions = {
        "outside": "beyond an end of the continuum (the location is extrapolated)",
        "steep": "steeper than the steps can show (the width is loosely known)",
        "shallow": "wider than the whole continuum (width and location are loosely known)",
    }
    limit_clauses = [
        f"{flagged_count:,} {description}"
        for limit, description in limit_descriptions.items()
        if 10 * (flagged_count := ok_fits["at_limit"].str.contains(limit).sum()) > ok_fits.height
    ]
    if limit_clauses:
        yield f"Fitted singly, of {format_count(ok_fits.height, 'curve')} with a boundary: {'; '.join(limit_clauses)}."
    p_values = listeners.filter(status="ok")["p_fit"].drop_nulls()
    poor_fit_count, expected_count = int((p_values <= POOR_FIT_ALPHA).sum()), POOR_FIT_ALPHA * len(p_values)
    if is_above_chance(poor_fit_count, expected_count):
        yield (
            f"For {poor_fit_count:,} of {format_count(len(p_values), noun)}, answers stray from the curve by more "
            f"than chance explains (about {expected_count:.0f} would by chance). The intervals allow for such "
            "scatter, but not for a curve of another shape: look at them in the report."
        )


def _build_status_table(result: IdentificationResultTables, groups: Sequence[IdentificationGroup]) -> TextBlock:
    counts = [dict(group.group.members["status"].value_counts().iter_rows()) for group in groups]
    observed_statuses = [status for status in STATUSES if any(status in status_counts for status_counts in counts)]
    rows = [
        [group.title or "listeners", *(f"{status_counts.get(status, 0):,}" for status in observed_statuses)]
        for group, status_counts in zip(groups, counts, strict=True)
    ]
    scope_text = ", excluded or not" if result.record.settings.exclude else ""
    return TextBlock(
        f"How many listeners have each status{scope_text}. Those who are ok show a boundary when fitted singly.",
        [["", *observed_statuses], *rows],
    )


def _build_shape_table(result: IdentificationResultTables, boundaries: Sequence[GroupBoundary]) -> Iterator[TextBlock]:
    """Yield the table of median location, slope and lapse rate, if any of `boundaries` has an estimate."""
    units, decimals = get_continuum_units(result), compute_slope_decimals(result)
    rows = [
        [
            ": ".join(filter(None, [group.title, format_label_pair(row)])),
            units.format_number(row["location_median"]),
            format_with_interval(row, "slope", decimals),
            format_with_interval(row, "lapse", 1, "%"),
        ]
        for group, row in boundaries
        if row["location"] is not None
    ]
    if rows:
        median_text = "median of the listeners' boundaries in the population model"
        yield TextBlock(
            f"The {median_text if has_population_model(result) else 'median boundary'}; the typical slope, in log odds "
            f"per {units.unit or 'unit'}; and the mean lapse rate, which is how often the other label is given far "
            "from the boundary. In brackets are 95% CIs.",
            [["", units.append_unit("median"), "slope", "lapses"], *rows],
        )
