"""The summary's tables for --compare and --covariate."""

import itertools
from collections.abc import Collection, Mapping, Sequence

import polars as pl

from cpbatch.formatting import format_p_clause
from cpbatch.reporting.comparison_terms import (
    CONSISTENCY,
    CONTRAST_KEYS,
    TRIMMED,
    MeasureLabel,
    NumberFormat,
    TermTests,
    format_effect_size,
    format_restriction,
    format_sample_size,
    is_joint_test,
    split_terms,
)
from cpbatch.reporting.components import Row, TextBlock
from cpbatch.settings import Settings
from cpbatch.stats.design_matrix import (
    TOO_FEW_LISTENERS,
)
from cpbatch.stats.least_squares import TRIMMED_LEAST_SQUARES


def build_comparison_details(
    comparisons: pl.DataFrame,
    measure_labels: Mapping[str, MeasureLabel],
    settings: Settings,
    effects: pl.DataFrame,
    omitted_measures: Collection[str] = (),
) -> list[TextBlock]:
    """Return one table per joint test and contrast, with one row per measure that is not in `omitted_measures`."""
    is_reported = ~pl.col("measure").is_in(list(omitted_measures))
    # Results from before 0.4.0 have no `restricted_to`.
    keys = [name for name in ("comparison", *CONTRAST_KEYS, "restricted_to") if name in comparisons.columns]
    tables = []
    for term in split_terms(comparisons, effects, settings)[0]:
        scope, contrasts = f" ({term.group_name})" if term.group_name else "", term.comparisons.filter(is_reported)
        joint_tests = filter(is_joint_test, term.effects.filter(is_reported).iter_rows(named=True))
        for restriction, effect_rows in itertools.groupby(joint_tests, format_restriction):
            rows = _build_joint_rows(term, list(effect_rows), measure_labels)
            tables.append(TextBlock(f"{term.name}: the joint test of all levels{restriction}{scope}", rows))
        for _, tests in contrasts.group_by(keys, maintain_order=True):
            first_test = tests.row(0, named=True)
            rows = _build_contrast_rows(term, tests.to_dicts(), measure_labels)
            tables.append(TextBlock(_format_caption(term, first_test) + format_restriction(first_test) + scope, rows))
    return tables


def _format_p_cells(term: TermTests, test: Row, column: str) -> list[str]:
    """Return the cells for the p value in `column` and, if it is further corrected, for `p_adjusted`."""
    cells = [
        "" if test[name] is None else format_p_clause(test[name]).removeprefix("p ").removeprefix("= ")
        for name in (column, "p_adjusted")[: 1 + term.is_adjusted]
    ]
    note = term.effects.filter(measure=test["measure"])["note"][0] or TOO_FEW_LISTENERS
    return [cells[0] or ("too few" if note == TOO_FEW_LISTENERS else "no test"), *cells[1:]]


def _build_joint_rows(
    term: TermTests, tests: Sequence[Row], measure_labels: Mapping[str, MeasureLabel]
) -> list[list[str]]:
    rows = [["measure", "df", "listeners", "p", *["adjusted p"] * term.is_adjusted]]
    for test in tests:
        name = measure_labels.get(test["measure"], MeasureLabel(test["measure"])).name
        name += " (trimmed mean)" if test["test_method"] == TRIMMED_LEAST_SQUARES else ""
        rows.append([name, str(test["term_df"]), f"{test['listeners']:,}", *_format_p_cells(term, test, "p_value")])
    return rows


def _format_caption(term: TermTests, test: Row) -> str:
    levels = f"{test['level_b']} against {test['level_a']}"
    if len(term.factors) == 2:
        change = f"{term.factors[1]} {test['second_level_a']} to {test['second_level_b']}"
        return f"The change from {change}: {term.factors[0]} {levels}"
    if len(term.covariates) == 2:
        return f"Each measure's slope on {term.covariates[0]}, against {term.covariates[1]}"
    if term.is_interaction:
        return f"The change for each unit of {term.covariates[0]}: {term.factors[0]} {levels}"
    if term.covariates:
        return f"Each measure against {term.name}"
    return f"{term.name}: {levels}, {test['comparison']} listeners"


def _build_contrast_rows(
    term: TermTests, tests: Sequence[Row], measure_labels: Mapping[str, MeasureLabel]
) -> list[list[str]]:
    sides, has_effect_sizes = "ba" if term.factors else "", any(map(format_effect_size, tests))
    headings = [tests[0][f"level_{side}"] for side in sides]
    headings += ["difference" if term.factors else f"change for each unit of {term.covariates[-1]}", "95% CI"]
    headings += ["listeners", *["effect size"] * has_effect_sizes]
    headings += ["p (Holm)" if term.comparisons.n_unique(CONTRAST_KEYS) > 1 else "p"]
    rows = [["measure", *headings, *["adjusted p"] * term.is_adjusted]]
    for test in tests:
        label = measure_labels.get(test["measure"], MeasureLabel(test["measure"]))
        number_format = NumberFormat.create(term, test, label)
        change = number_format.format_change(test["difference"])
        if change and test["measure_scale"] == "log" and not term.covariates:
            change = f"ratio {change}"
        has_means = test["measure"] != CONSISTENCY or term.is_interaction
        means = [number_format.format_side(test[f"mean_{side}"]) if has_means else "" for side in sides]
        rows.append(
            [
                f"{label.name} (trimmed mean)" if test[TRIMMED] else label.name,
                *(cell.replace("percentage ", "").replace("a factor of", "×") for cell in (*means, change)),
                number_format.format_interval(test),
                format_sample_size(test),
                *[format_effect_size(test)] * has_effect_sizes,
                *_format_p_cells(term, test, "p_holm"),
            ]
        )
    return rows
