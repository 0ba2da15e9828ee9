"""The findings of --compare and --covariate, in sentences."""

import math
from collections.abc import Iterator, Mapping

import polars as pl

from cpbatch.formatting import format_count, format_p_clause, join_with_and
from cpbatch.reporting.comparison_terms import (
    CONSISTENCY,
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
from cpbatch.reporting.components import Row, TextBlock, describe_omitted_groups
from cpbatch.settings import Settings
from cpbatch.stats.design_matrix import (
    CONFOUNDED,
    EMPTY_CELL,
    MIN_CELL_LISTENERS,
    MIN_SLOPE_LISTENERS,
    ONE_LEVEL,
    TOO_FEW_LISTENERS,
)

_MAX_SENTENCES = 2  # Sentences with statistics per term, without --measure. The tables report the other measures.
_CONSISTENCY_SUBJECT = "Consistency, or how sharply the labels change along the continuum,"
_CONSISTENCY_COMPONENTS = {"width": "the boundary's width", "lapse": "the lapse rate"}


def build_comparison_findings(
    comparisons: pl.DataFrame,
    measure_labels: Mapping[str, MeasureLabel],
    settings: Settings,
    effects: pl.DataFrame,
    omitted_measures: Mapping[str, str] = frozendict(),
) -> list[TextBlock]:
    """Return one paragraph per term of the result tables `comparisons` and `effects`, on its primary measures.

    The sentences follow the order of `measure_labels`. `effects` is empty in a result from before 0.4.0.
    `omitted_measures` maps each measure whose tests are not reported to the reason.
    """
    if not (settings.compare or settings.covariate):
        return []
    if comparisons.is_empty() and settings.compare:
        return [
            TextBlock(f"Nothing is compared: no two values of {join_with_and(settings.compare)} occur in one analysis.")
        ]
    terms, group_count = split_terms(comparisons, effects, settings)
    if not terms:
        return [TextBlock(f"Nothing is tested: no usable listener has {join_with_and(settings.covariate)}.")]
    labels = {**measure_labels, **{name: MeasureLabel(name) for name in settings.measure if name not in measure_labels}}
    primary_count = effects.filter("primary_measure")["measure"].n_unique() if effects.height else math.inf
    describes_all = bool(settings.measure) or primary_count <= _MAX_SENTENCES
    paragraphs = [
        " ".join([_format_question(term), *_describe_results(term, labels, settings, describes_all, omitted_measures)])
        for term in terms
    ]
    columns = [name for name in (*settings.compare, *settings.covariate) if name not in settings.trial_columns]
    count_index = next((index for index, text in enumerate(paragraphs) if " left out;" in text), None)
    if count_index is not None and columns and effects.height:
        paragraphs[count_index] += f" Any listener with an empty cell in {_join_with_or(columns)} is left out."
    blocks = list(map(TextBlock, paragraphs))
    # The definition of consistency is given once.
    first_index = next((index for index, block in enumerate(blocks) if _CONSISTENCY_SUBJECT in block.text), 0)
    blocks[first_index + 1 :] = [
        TextBlock(block.text.replace(_CONSISTENCY_SUBJECT, "Consistency")) for block in blocks[first_index + 1 :]
    ]
    return [*blocks, *map(TextBlock, describe_omitted_groups(group_count, "The table of comparisons holds"))]


def _format_question(term: TermTests) -> str:
    scope = f", for {term.group_name}" if term.group_name else ""
    if term.is_interaction:
        return f"Is there an interaction, {term.name}{scope}?"
    return f"Does {term.name} {'predict anything' if term.covariates else 'matter'}{scope}?"


def _describe_results(
    term: TermTests,
    measure_labels: Mapping[str, MeasureLabel],
    settings: Settings,
    describes_all: bool,
    omitted_measures: Mapping[str, str],
) -> Iterator[str]:
    """Yield the sentences on the primary measures of `term`.

    Unless `describes_all`, only the first measure and significant ones have statistics, up to `_MAX_SENTENCES`.
    """
    effects = {row["measure"]: row for row in term.effects.filter("primary_measure").iter_rows(named=True)}
    missing_names = _join_with_or([measure_labels[name].name for name in settings.measure if name not in effects])
    trial_covariates = [name for name in term.covariates if name in settings.trial_columns]
    if not effects and not trial_covariates:
        yield f"That is not tested for {missing_names}."
    null_names, extra_names, sentence_count = [], [], 0
    untested_names: dict[str, list[str]] = {}
    for measure_index, (measure, label) in enumerate(measure_labels.items()):
        if (effect := effects.get(measure)) is None:
            continue
        if effect["p_adjusted"] is None or measure in omitted_measures:
            note = omitted_measures.get(measure) or effect["note"] or "the listeners do not vary"
            untested_names.setdefault(note, []).append(label.name)
            continue
        is_significant = effect["p_adjusted"] <= settings.alpha
        if is_significant and sentence_count >= _MAX_SENTENCES and not describes_all:
            extra_names.append(label.name + format_restriction(effect, " ({})"))
        elif is_significant or describes_all or measure_index == 0:
            sentence_count += 1
            yield from _describe_effect(term, effect, label, settings.alpha)
            if is_significant and measure == CONSISTENCY:
                yield _explain_consistency(term, effect, settings.alpha)
        else:
            null_names.append(label.name + format_restriction(effect, " ({})"))
    noun = "an interaction in" if term.is_interaction else "a relation to" if term.covariates else "a difference in"
    if extra_names:
        yield f"There was also evidence of {noun} {join_with_and(extra_names)}."
    if null_names:
        yield f"There was no evidence of {noun} {_join_with_or(null_names)}."
    for note, names in untested_names.items():
        yield _describe_skipped_test(term, note, _join_with_or(names), bool(settings.compare))
    if missing_names and trial_covariates:
        yield (
            f"That can't be tested for {missing_names}, which has one value for each listener, since "
            f"{trial_covariates[0]} varies within listeners."
        )
    is_dropped = term.covariates and not term.is_interaction and CONFOUNDED in term.effects["note"]
    if is_dropped and len(settings.compare) + len(settings.covariate) > 1:
        yield f"The other effects are not adjusted for {term.name}, and can't be separated from it."


def _join_with_or(names: list[str]) -> str:
    return f"{', '.join(names[:-1])} or {names[-1]}" if len(names) > 1 else "".join(names)


def _describe_skipped_test(term: TermTests, note: str, measure_names: str, has_factors: bool) -> str:
    """Return the sentence that gives `note` as the reason why `term` has no test of `measure_names`."""
    if note != TOO_FEW_LISTENERS:
        reasons = {
            CONFOUNDED: f"{term.name} is {CONFOUNDED}",
            EMPTY_CELL: "a combination of the compared columns' levels that the test needs has no listeners",
            ONE_LEVEL: f"{_join_with_or(term.factors) or 'a compared column'} has only one level here",
        }
        return f"That can't be tested for {measure_names}: {reasons.get(note, note)}."
    min_counts = [str(MIN_SLOPE_LISTENERS)] if term.covariates else []
    # Before 0.4.0, a slope did not depend on the factors.
    if term.factors or (has_factors and "term_df" in term.effects.columns):
        min_counts.append(f"{MIN_CELL_LISTENERS} in each cell of the design")
    return f"Too few listeners had {measure_names} for a test, which takes {', and '.join(min_counts)}."


def _describe_effect(term: TermTests, effect: Row, label: MeasureLabel, alpha: float) -> Iterator[str]:
    """Yield the sentences on one measure: its joint test, if any, and its only or largest contrast."""
    subject = _CONSISTENCY_SUBJECT if effect["measure"] == CONSISTENCY else label.capitalised_name
    all_contrasts = term.comparisons.filter(measure=effect["measure"])
    contrasts = all_contrasts.drop_nulls("p_adjusted")
    significant_contrasts = contrasts.filter(pl.col("p_adjusted") <= alpha)
    if is_joint_test(effect):
        is_significant = effect["p_adjusted"] <= alpha
        if term.is_interaction:
            predicate = f"showed {'a' if is_significant else 'no'} significant interaction"
        else:
            predicate = f"{'differed' if is_significant else 'did not differ'} significantly by {term.name}"
        yield f"{subject} {predicate}{format_restriction(effect)} (joint test of all levels; {term.format_p(effect)})."
        if not is_significant or contrasts.is_empty():
            return
        if significant_contrasts.is_empty():
            yield f"No single contrast was significant ({_name_contrasts(term, contrasts, all_contrasts)} tested)."
            return
        subject = "It"
    candidates = significant_contrasts if significant_contrasts.height else contrasts
    test = candidates.sort(pl.col("difference").abs()).row(-1, named=True)
    predicate = _describe_contrast(term, test, label, contrasts.height > 1)
    if contrasts.height == 1:
        yield f"{subject} {predicate}{'' if significant_contrasts.height else ', which is not significant'}."
        return
    count_text = f"{significant_contrasts.height or 'none'} of the {_name_contrasts(term, contrasts, all_contrasts)}"
    yield f"{subject} differed significantly in {count_text}. In the largest, it {predicate}."


def _name_contrasts(term: TermTests, contrasts: pl.DataFrame, all_contrasts: pl.DataFrame) -> str:
    """Return the count of the tested `contrasts`, with the reference level if `all_contrasts` share one."""
    has_reference = len(term.factors) == 1 and all_contrasts.height > 1 and all_contrasts["level_a"].n_unique() == 1
    reference = f" with {term.factors[0]} {contrasts['level_a'][0]}" if has_reference else ""
    return format_count(contrasts.height, "contrast") + reference


def _describe_contrast(term: TermTests, test: Row, label: MeasureLabel, has_many_contrasts: bool) -> str:
    """Return the predicate of a sentence that reports the row `test` of `comparisons`."""
    number_format = NumberFormat.create(term, test, label)
    difference, sample_size = number_format.format_change(test["difference"]), format_sample_size(test)
    sides = [
        f"{number_format.format_side(test[f'mean_{side}'])} for {factor} {test[f'level_{side}']}"
        for factor in term.factors[:1]
        for side in "ba"
    ]
    metric = "difference" if test["measure_scale"] != "log" else "relative difference" if term.covariates else "ratio"
    contrast_text = f"{join_with_and(sides)}, a {metric} of {difference}"
    if len(term.factors) == 2:
        clause = (
            f"changed from {term.factors[1]} {test['second_level_a']} to {test['second_level_b']} by {contrast_text}"
        )
    elif len(term.covariates) == 2:
        clause = (
            f"had a slope on {term.covariates[0]} that changed by {difference} for each unit of {term.covariates[1]}"
        )
    elif term.is_interaction:
        clause = f"changed, for each unit of {term.covariates[0]}, by {contrast_text}"
    elif term.covariates:
        clause = f"changed by {difference} for each unit of {term.name}"
    elif test["measure"] == CONSISTENCY:
        clause = (
            f"was {difference} times as high for {term.name} {test['level_b']} as for {term.name} {test['level_a']}"
        )
    else:
        clause = f"was {contrast_text}"
    statistics = ["trimmed means" if test[TRIMMED] else "", number_format.format_interval(test, "95% CI ")]
    if (
        term.is_interaction
        and (effect := term.effects.filter(measure=test["measure"]).row(0, named=True))["estimate"] is not None
    ):
        # The two sides of an interaction may have the same listeners.
        sample_size = f"{effect['listeners']:,}"
    statistics.append(f"{sample_size} listeners")
    if test["listeners_left_out"]:
        statistics[-1] += f", {test['listeners_left_out']:,} left out"
    statistics += [format_effect_size(test), term.format_p(test, has_many_contrasts)]
    return f"{clause}{format_restriction(test)} ({'; '.join(filter(None, statistics))})"


def _explain_consistency(term: TermTests, effect: Row, alpha: float) -> str:
    """Return the sentence that attributes `effect` to those `_CONSISTENCY_COMPONENTS` whose own tests support that."""
    causes: list[str] = []
    others: list[str] = []
    for measure, name in _CONSISTENCY_COMPONENTS.items():
        component, statistics = term.effects.filter(measure=measure).row(0, named=True), []
        if component["p_value"] is None:
            others.append(name)
            continue
        is_significant = component["p_value"] <= alpha
        if component["estimate"] is not None:
            test = term.comparisons.filter(measure=measure).row(0, named=True)
            number_format = NumberFormat.create(term, test, MeasureLabel(name))
            change = number_format.format_change(test["difference"])
            statistics += [
                change if term.covariates else f"ratio {change}",
                number_format.format_interval(test, "95% CI "),
            ]
        statistics.append(format_p_clause(component["p_value"]))
        # A greater width or lapse rate lowers consistency, so an estimate of the same sign explains nothing.
        if is_significant and (component["estimate"] or 0) * (effect["estimate"] or 0) > 0:
            is_significant = False
            statistics.append("in the opposite direction")
        (causes if is_significant else others).append(f"{name} ({'; '.join(filter(None, statistics))})")
    if not causes:
        return f"The data can't say whether that comes from {' or from '.join(others)}."
    if not others:
        return f"That comes from both {join_with_and(causes)}."
    return f"That comes from {causes[0]}, with no evidence that it comes from {others[0]}."
