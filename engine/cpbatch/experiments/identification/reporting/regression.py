"""The summary's tables and the methods sentence for the mixed logistic regression.

A result with a regression and no --formula was stored before 0.4.0, when every run fitted a default regression.
"""

import math
from collections.abc import Iterator

import polars as pl

from cpbatch.experiments.identification.cohort.formula import parse_formula
from cpbatch.experiments.identification.tables import IdentificationResultTables
from cpbatch.formatting import format_count, format_p_value, join_with_and
from cpbatch.reporting.components import MAX_REPORT_GROUPS, TextBlock, describe_omitted_groups
from cpbatch.reporting.units import ContinuumUnits
from cpbatch.stats.comparisons import get_stratifying_columns
from cpbatch.stats.groups import Group, partition_groups

_ESTIMATION_TEXT = "using glmm (Lenartowicz, n.d.) with the Laplace approximation and Wald tests"


def build_regression_blocks(result: IdentificationResultTables, units: ContinuumUnits) -> Iterator[TextBlock]:
    """Yield the table of fixed effects of each group and boundary, or the reason why it has none."""
    if result.regression.is_empty():
        return
    settings = result.record.settings
    has_boundary_key = result.fits["boundary"].n_unique() > 1 and result.regression["boundary"].count() > 0
    groups = partition_groups(result.regression, get_stratifying_columns(settings) + ["boundary"] * has_boundary_key)
    for group in groups[:MAX_REPORT_GROUPS]:
        fit, title_suffix = group.members.row(0, named=True), f" for {group.title}" if group.title else ""
        if fit["term"] is None:
            yield TextBlock(f"There is no mixed regression{title_suffix}, because {fit['warning']}.")
            continue
        listener_text = format_count(fit["listeners"], "listener")
        if settings.formula is None:
            description = (
                f"the log odds of the label above the boundary, for {listener_text}, with position counted from "
                f"{units.format_quantity(fit['centre'])}. It has no lapses and includes listeners without a "
                "boundary, so its slope may be less than the curves'."
            )
        else:
            description = (
                f"{parse_formula(settings.formula)}. It gives the log odds of {_describe_response(result, group)}, for "
                f"{listener_text} and {format_count(fit['trials'], 'trial')}. Such a model has no lapses, so a "
                "difference in lapses appears as one in slope. Its p values are not corrected."
            )
        notes = [fit["warning"]] if fit["warning"] else []
        if not fit["converged"]:
            notes.append("The fit did not converge, so don't rely on it.")
        if fit["singular"]:
            notes.append("The fit is singular: some random effect shows no variation of its own. Its estimates stand.")
        yield TextBlock(
            f"Mixed logistic regression{title_suffix}: {description}", _format_effects(group.members), notes=notes
        )
    yield from map(TextBlock, describe_omitted_groups(len(groups), "The table regression holds"))


def describe_regression_methods(result: IdentificationResultTables) -> Iterator[str]:
    """Yield the sentences about the regression, if one was fitted."""
    settings = result.record.settings
    if result.regression.is_empty() or not result.regression["term"].count():
        return
    if settings.formula is None:
        yield _describe_default_regression(result)
        return
    strata = get_stratifying_columns(settings) + ["boundary"] * (result.fits["boundary"].n_unique() > 1)
    yield (
        "The labels of the included listeners were also analysed by mixed-effects logistic regression"
        f"{f', for each {join_with_and(strata)}' if strata else ''}, as {parse_formula(settings.formula)}, with "
        f"treatment contrasts for any factors, {_ESTIMATION_TEXT}. That model has no lapses."
    )


def _describe_default_regression(result: IdentificationResultTables) -> str:
    predictors = "position (centred on the middle of the continuum)"
    if factors := result.record.settings.compare:
        predictors = join_with_and([predictors, *factors, "their interactions"])
        predictors += " (centred contrasts of each level against the first)"
    groupings = join_with_and(result.random_effects["grouping"].unique(maintain_order=True).to_list())
    has_reversed = "reversed" in result.listeners["status"]
    sample_text = "the listeners whose labels were not reversed" if has_reversed else "all listeners"
    if result.regression["warning"].str.contains("random sample").any():
        sample_text = f"a random sample of {sample_text}"
    return (
        f"The labels of {sample_text} were also analysed by mixed-effects logistic regression on {predictors}, with a "
        f"random intercept and slope by {groupings}, {_ESTIMATION_TEXT}."
    )


def _describe_response(result: IdentificationResultTables, group: Group) -> str:
    label = group.filter_rows(result.fits)["upper_label"].drop_nulls()[0]
    return f"“{label}”{' or a later label' if 'boundary' in group.keys.columns else ''}"


def _format_effects(effects: pl.DataFrame) -> list[list[str]]:
    rows = [
        [term, *map(_format_three_digits, (estimate, se)), f"{z:z.2f}", "< 0.001" if p < 0.001 else format_p_value(p)]
        for term, estimate, se, z, p in effects.select("term", "estimate", "se", "z", "p_value").iter_rows()
    ]
    return [["", "estimate", "SE", "z", "p"], *rows]


def _format_three_digits(value: float) -> str:
    """Format `value` with three significant digits, without an exponent."""
    return f"{value:z.{max(0, 2 - math.floor(math.log10(abs(value)))) if value else 0}f}"
