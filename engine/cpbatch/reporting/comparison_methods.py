"""The methods text for --compare and --covariate."""

import itertools
from collections.abc import Iterator

import polars as pl

from cpbatch.formatting import join_with_and
from cpbatch.reporting.comparison_terms import (
    CONTRAST_KEYS,
)
from cpbatch.reporting.selection import find_varying_keys
from cpbatch.settings import Settings
from cpbatch.stats.comparisons import PERMUTATION, ROBUST_D, SMALLEST_CONTRAST_P
from cpbatch.stats.design_matrix import (
    CONFOUNDED,
)
from cpbatch.stats.least_squares import LEAST_SQUARES, TRIMMED_LEAST_SQUARES

_EFFECT_SIZES = {
    "Hedges' g": "Hedges' g between listeners (Hedges 1981)",
    "Cohen's dz": "Cohen's dz within listeners (Cohen 1988)",
    "Cohen's h": "Cohen's h for shares of listeners (Cohen 1988)",
    ROBUST_D: "the robust d for trimmed means (Algina, Keselman & Penfield 2005)",
    "Pearson's r": "Pearson's r for slopes",
    "partial r": "the partial correlation r for slopes",
}


def describe_comparison_methods(comparisons: pl.DataFrame, settings: Settings, effects: pl.DataFrame) -> list[str]:
    """Return the methods sentences for the result tables `comparisons` and `effects`.

    The caller defines the measures beforehand, and describes the tests of its own model, which have no `test_method`.
    """
    all_effects = effects
    tests, effects = (table.drop_nulls("p_value") if table.height else table for table in (comparisons, effects))
    if tests.is_empty():
        return []
    sentences = [*_describe_permutation_tests(tests.filter(test_method=PERMUTATION), settings)]
    sentences += _describe_least_squares(all_effects, settings) if effects.height else []
    if sentences and tests["test_method"].has_nulls():
        measure_names = join_with_and(_list_measures(tests.drop_nulls("test_method")))
        sentences.insert(0, f"The measure {measure_names} was analysed without that model, as follows.")
    if effects.height:
        sentences += _describe_design_limits(tests, all_effects, settings)
    if any(rows.n_unique(CONTRAST_KEYS) > 1 for rows in tests.partition_by("term", "comparison")):
        sentences.append("For each measure, p was corrected over the pairs of levels by Holm's method (Holm 1979).")
    if effects.height:
        sentences += _describe_adjustment(effects, settings)
    else:
        sentences.append("No correction was made for the number of measures.")
    if effect_sizes := [text for name, text in _EFFECT_SIZES.items() if name in tests["effect_size_name"]]:
        sentences.append(f"Effect sizes are {join_with_and(effect_sizes)}.")
    return sentences


def list_fitted_terms(effects: pl.DataFrame, settings: Settings) -> tuple[list[str], str]:
    """Return the columns that any model of `effects` has, and a phrase for their fitted interactions, if any."""
    if effects.is_empty():
        return [], ""
    # Only a term with a covariate is dropped from the model if it is confounded.
    factor_terms = [*settings.compare, " × ".join(settings.compare)]
    fitted_terms = effects.filter(pl.col("note").ne_missing(CONFOUNDED) | pl.col("term").is_in(factor_terms))["term"]
    columns = [name for name in (*settings.compare, *settings.covariate) if name in fitted_terms]
    candidates = [" × ".join(pair) for pair in itertools.combinations(columns, 2)]
    interactions = [name for name in candidates if name in fitted_terms]
    if not interactions:
        return columns, ""
    if interactions == candidates:
        return columns, "their interaction" if len(columns) == 2 else "their two-way interactions"
    return columns, f"the interaction{'s' * (len(interactions) > 1)} {join_with_and(interactions)}"


def _describe_design_limits(tests: pl.DataFrame, effects: pl.DataFrame, settings: Settings) -> Iterator[str]:
    """Yield the sentences on listener means, dropped covariates and restricted effects, for the tested contrasts."""
    model_tests = effects.drop_nulls("p_value").filter(
        pl.col("test_method").is_in([PERMUTATION, SMALLEST_CONTRAST_P]).ne_missing(True)
    )
    may_vary = {*settings.compare, *settings.covariate} & {*settings.by, *settings.trial_columns}
    if model_tests.height and (may_vary or "within" in effects["comparison"]):
        yield (
            "Where a factor or covariate varied within at least a quarter of the listeners and not everyone had every "
            "value, each listener's mean of its columns was a further term of the model (Mundlak 1978), so that its "
            "effect was estimated within listeners; incomplete listeners stayed in the model."
        )
    for name in settings.covariate:
        if (is_dropped := effects.filter(term=name)["note"].eq_missing(CONFOUNDED)).any():
            yield (
                f"{'The' if is_dropped.all() else 'In some analyses, the'} covariate {name} was confounded with the "
                "other columns and was dropped from the model with its interactions, so the other effects are not "
                "adjusted for it and cannot be separated from it."
            )
    if "restricted_to" in effects.columns:
        rows = pl.concat(table.select("term", "restricted_to") for table in (effects.drop_nulls("p_value"), tests))
        if clauses := [
            f"{term} at {levels} only" for term, levels in rows.drop_nulls().unique(maintain_order=True).rows()
        ]:
            yield (
                "Where cells were empty or too small, an effect was taken over the remaining levels of the other "
                f"factor: {'; '.join(clauses)}."
            )


def _list_measures(tests: pl.DataFrame) -> list[str]:
    return tests["measure"].unique(maintain_order=True).to_list()


def _describe_permutation_tests(tests: pl.DataFrame, settings: Settings) -> Iterator[str]:
    designs = set(tests["comparison"])
    if designs - {"covariate"}:
        descriptions = {
            "between": "listeners were shuffled between groups, with Welch's t and its 95% interval (Welch 1947)",
            "within": "each listener's conditions were swapped at random, with the paired t and its 95% interval",
        }
        design_text = "; ".join(text for design, text in descriptions.items() if design in designs)
        yield (
            f"Levels of {join_with_and(settings.compare)} were compared by two-sided permutation tests "
            f"({settings.replicates:,} permutations): {design_text}."
        )
    if "interaction" in designs:
        yield (
            "Each main effect was the unweighted mean over the other factor's levels at which both compared levels "
            "occurred, and the interaction was tested in the same way, as a difference of differences."
        )
    if trimmed_names := _list_measures(tests.filter(effect_size_name=ROBUST_D)):
        yield f"For {join_with_and(trimmed_names)}, the means were trimmed by 20% at each end (Yuen 1974)."
    if "covariate" in designs:  # Only results from before 0.4.0 have permutation tests of slopes.
        qualifier = " in turn" if len(settings.covariate) > 1 else ""
        yield (
            f"Each measure was regressed on {join_with_and(settings.covariate)}{qualifier}, "
            f"with the HC3 standard error (MacKinnon & White 1985) and a test by {settings.replicates:,} permutations."
        )
        if settings.compare:
            yield "The slopes were not adjusted for the groups, nor the groups for the slopes."
    if (tests["p_value"] * (settings.replicates + 1) < 1 - 1e-9).any():
        yield "Where no permutation reached the observed t, p was taken from the t distribution."


def _describe_least_squares(effects: pl.DataFrame, settings: Settings) -> Iterator[str]:
    fitted_effects = effects.filter(pl.col("test_method").is_in([LEAST_SQUARES, TRIMMED_LEAST_SQUARES]))
    tests = fitted_effects.drop_nulls("p_value")
    errors_text = "with standard errors from a jackknife over listeners (MacKinnon & White 1985)"
    tests_text = "two-sided t tests, both corrected for leverage (Bell & McCaffrey 2002)"
    columns, interactions = list_fitted_terms(fitted_effects, settings)
    has_slopes = "covariate" in tests["comparison"] or tests["estimate"].count()
    if has_slopes and len(columns) > 1:
        interaction_text = f", and on {interactions}," if interactions else ""
        yield (
            f"Each measure was regressed on {join_with_and(columns)} together{interaction_text} by "
            f"least squares, {errors_text} and {tests_text}. Each main effect is at the covariates' means, and "
            "weights the levels of a factor equally."
        )
    elif has_slopes:
        yield f"Each measure was regressed on {join_with_and(columns)}, {errors_text} and {tests_text}."
    if tests["estimate"].has_nulls():
        yield (
            "A term with more than two levels had one joint test of its least-squares coefficients, by the ANOVA-type "
            f"statistic (Brunner, Dette & Munk 1997){'' if has_slopes else f', {errors_text}'}."
        )
    if trimmed_names := _list_measures(tests.filter(test_method=TRIMMED_LEAST_SQUARES)):
        yield (
            f"For {join_with_and(trimmed_names)}, that fit was robust: each cell's residuals were winsorised by 20% "
            "at each end, as for a trimmed mean (Yuen 1974)."
        )
    if SMALLEST_CONTRAST_P in effects["test_method"]:
        yield "Where empty cells allowed no joint test of a term, its p was the smallest corrected p of its contrasts."


def _describe_adjustment(effects: pl.DataFrame, settings: Settings) -> Iterator[str]:
    """Yield the sentences that define `p_adjusted`, given the tested `effects`."""
    tests = effects.drop_nulls("p_adjusted")
    if tests.is_empty():
        return
    measures = _list_measures(tests)
    keys = [key.replace("_", " ") for key in find_varying_keys(tests, "measure") if key not in settings.by]
    scopes = ["them"] * (len(measures) > 1) + [f"every {key}" for key in keys]
    text = f"The primary {'measures were' if len(measures) > 1 else 'measure was'} {join_with_and(measures)}"
    if scopes:
        text += f", and each term's p was adjusted over {join_with_and(scopes)} by Holm's method (Holm 1979)"
    yield f"{text}."
    if tests["estimate"].has_nulls():
        yield "A contrast's adjusted p was no smaller than that of its term."
    if len(measures) < effects["measure"].n_unique():
        yield "The p values of the other measures were not adjusted for the number of measures."
