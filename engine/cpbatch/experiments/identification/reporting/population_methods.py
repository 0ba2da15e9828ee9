"""The sentences of the methods paragraph about the population model and its tests."""

from collections.abc import Iterator

import polars as pl

from cpbatch.experiments.identification.cohort.estimates import COVARIATE_BINS, MAX_COVARIATE_VALUES, MAX_WIDTH_IN_SPANS
from cpbatch.experiments.identification.reporting.overview import list_model_terms, select_included
from cpbatch.experiments.identification.tables import IdentificationResultTables
from cpbatch.formatting import join_with_and
from cpbatch.settings import Settings
from cpbatch.stats.comparisons import get_stratifying_columns


def describe_population_methods(result: IdentificationResultTables, clean_table: pl.LazyFrame) -> Iterator[str]:
    """Yield the sentences, if any group has a model of several listeners. `clean_table` is the table `input`."""
    if result.means.is_empty() or (means := result.means.filter(pl.col("listeners") > 1)).is_empty():
        return
    settings = result.record.settings
    has_design = bool(settings.compare or settings.covariate)
    strata = [*get_stratifying_columns(settings), *(["boundary"] * (means["boundary"].n_unique() > 1))]
    yield (
        f"Group results come from a population model, fitted{_format_strata(strata)} to the trials of all included "
        "listeners, whether or not their own curve showed a boundary."
    )
    unit_text = "Each listener in each condition" if has_design else "Each listener"
    yield (
        f"{unit_text} had a curve of the same form with binomial noise, whose location, log width and two lapse "
        "parameters (the logit of twice the rate) were independent and normally distributed."
    )
    if has_design:
        yield from _describe_design(result, clean_table)
    yield (
        "The marginal likelihood, integrated by adaptive Gauss–Hermite quadrature, was maximised with weak normal "
        "priors."
    )
    yield from _describe_fits(means, has_design, bool(strata))
    if means.drop_nulls("width")["location"].has_nulls():
        yield (
            f"Where the first fit's curve was over {MAX_WIDTH_IN_SPANS} times as wide as the continuum, the location "
            "was neither estimated nor compared."
        )
    yield from _describe_errors(result, settings)
    if not means["converged"].all():
        yield f"The fit did not converge{' in some analyses' if means['converged'].any() else ''}."


def _format_strata(strata: list[str]) -> str:
    return f" for each {join_with_and(strata)}" if strata else ""


def _describe_design(result: IdentificationResultTables, clean_table: pl.LazyFrame) -> Iterator[str]:
    settings = result.record.settings
    columns, interactions = list_model_terms(result)
    predictors = [
        f"{name} ({'a factor' if name in settings.compare else 'linear, centred on its mean'})" for name in columns
    ]
    if predictors:
        predictor_text = join_with_and([*predictors, interactions] if interactions else predictors)
        yield f"The distributions' means depended on {predictor_text}; their SDs were common to all conditions."
    for name in _list_binned_covariates(result, clean_table):
        yield (
            f"Since {name} had more than {MAX_COVARIATE_VALUES} values within a listener, it was cut into "
            f"{COVARIATE_BINS} bins of about equally many trials, each represented by its mean."
        )
    if result.effects.height:
        skipped = result.effects.filter(measure="location").drop_nulls("note").select("term", "note")
        if terms := [f"{term} ({note})" for term, note in skipped.unique(maintain_order=True).iter_rows()]:
            yield f"Where the data did not allow it, there was no test of {join_with_and(terms)}."


def _list_binned_covariates(result: IdentificationResultTables, clean_table: pl.LazyFrame) -> list[str]:
    settings = result.record.settings
    if not (names := [name for name in settings.covariate if name in settings.trial_columns]):
        return []
    keys = ["listener", *settings.by]
    included = select_included(result.listeners, settings).select(keys).lazy()
    rows = clean_table.filter(pl.col("n") > 0).drop_nulls(names).join(included, on=keys, how="semi", nulls_equal=True)
    counts = rows.group_by(keys).agg(pl.col(names).n_unique()).collect(engine="streaming")
    return [name for name in names if (counts[name] > MAX_COVARIATE_VALUES).any()]


def _describe_fits(means: pl.DataFrame, has_design: bool, has_strata: bool) -> Iterator[str]:
    guesser_text = "a class of guessers, whose labels did not depend on position"
    if not has_design:
        yield (
            f"The location is from that fit. The width and the lapse rate are from a second fit that added "
            f"{guesser_text}, and describe the other listeners."
        )
        return
    is_free = means["location_lapses"] == "free"
    yield "The model was fitted twice, since width and lapses trade off."
    yield (
        f"The first fit shared the lapses across conditions, and gave {'' if is_free.all() else 'the location and '}"
        "the consistency (1 / width in that fit), which falls with shallower curves and with more lapses."
    )
    yield (
        f"The second let the lapses differ and added {guesser_text}; it gave the width and the lapse rate of the "
        "other listeners."
    )
    if is_free.any():
        condition = "In the analyses where" if has_strata and not is_free.all() else "Because"
        yield (
            f"{condition} the difference between the two lapse rates depended on the design (p < 0.1, "
            "Bonferroni-corrected over terms), the location was taken from the second fit."
        )


def _describe_errors(result: IdentificationResultTables, settings: Settings) -> Iterator[str]:
    item_text = f", plus the further variance that a jackknife over items ({settings.item}) showed"
    yield (
        f"Standard errors came from a one-step jackknife over listeners{item_text if settings.item else ''}, and 95% "
        "intervals from Student's t with Satterthwaite's degrees of freedom."
    )
    if result.effects.is_empty():
        return
    tests = result.effects.filter(measure="location").drop_nulls("p_value")
    if tests.height:
        yield "Effects were tested by two-sided t tests with those errors."
    columns, _ = list_model_terms(result)
    if tests.height and settings.covariate:
        yield "The degrees of freedom were also limited by the listeners' leverage."
    if tests.height and len(columns) > 1:
        yield (
            "A main effect was the unweighted mean over those of any other factor's levels that had enough listeners, "
            "at the mean of any fitted covariate."
        )
    if joint_terms := tests.filter(pl.col("term_df") > 1)["term"].unique(maintain_order=True).to_list():
        yield (
            f"The contrasts of {join_with_and(joint_terms)} were tested jointly, with an ANOVA-type F statistic "
            "(Brunner, Dette & Munk 1997)."
        )
