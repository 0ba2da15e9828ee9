"""The report's methods paragraph and references, generated from the run's settings and results."""

from collections.abc import Iterator

import polars as pl

from cpbatch.experiments.adaptation.inference.contrasts import BOTH_CONDITIONS, SIGNIFICANCE_LEVEL
from cpbatch.experiments.adaptation.inference.median_listener import MAX_FIT_LISTENERS
from cpbatch.experiments.adaptation.model import BIC_TIE_THRESHOLD, NOISE_LIMITS, VOT_UNITS
from cpbatch.experiments.adaptation.population import ENGLISH_POPULATIONS, describe_excluded_talkers, resolve_population
from cpbatch.experiments.adaptation.tables import AdaptationResultTables
from cpbatch.formatting import join_with_and
from cpbatch.reporting.comparison_methods import describe_comparison_methods
from cpbatch.reporting.exclusions import describe_exclusions, select_included_rows
from cpbatch.reporting.methods import format_methods_opening


def build_methods_text(result: AdaptationResultTables, random_effects: pl.LazyFrame) -> str:
    opening = format_methods_opening(result, "Chodroff, Golden & Wilson (n.d.)")
    introduction = " ".join([opening, *describe_exclusions(result)])
    if result.models.is_empty() and result.record.settings.exclude:
        return f"{introduction} No pooled model was fitted."
    if result.models.is_empty():
        return f"{introduction} No test trial was answered, so nothing was fitted."
    comparison_sentences = describe_comparison_methods(result.comparisons, result.record.settings, result.effects)
    return " ".join(
        [
            introduction,
            *_describe_models(result),
            *_describe_cohort_analysis(result),
            *_describe_behavioural_analyses(result, random_effects),
            *comparison_sentences,
        ]
    )


def _describe_models(result: AdaptationResultTables) -> Iterator[str]:
    settings = result.record.settings
    population, unit = resolve_population(settings), VOT_UNITS[settings.vot_scale]
    source = "the population that was supplied"
    if population == ENGLISH_POPULATIONS[settings.vot_scale]:
        source = "the 24 talkers whose isolated speech Chodroff & Wilson (2017) measured"
    means_text = join_with_and(
        [f"/{stop}/ {round(mean, 2):g}" for stop, mean in zip(population.stops, population.mean, strict=True)]
    )
    yield (
        f"In the covariance model, a listener's belief about the talker's mean VOTs (in {unit}) starts as the "
        f"multivariate normal distribution of {source} (means: {means_text}) and is updated by Bayes' rule after each "
        "exposure token, which is heard with Gaussian noise; test tokens do not update it. The listener chooses "
        "between two test tokens in proportion to their likelihoods under that belief, or lapses and guesses with a "
        "bias. The unobserved percepts were integrated out, and trials were scored as independent; Chodroff et al. "
        "leave these details open."
    )
    yield from describe_excluded_talkers(settings)
    rank_description = f"a preference for tokens that keep the order {' < '.join(settings.order or ())} (rank)"
    alternative_models = [
        "biased guessing",
        "a fixed preferred VOT (preference)",
        "the same updating without covariance (independent)",
        "normalisation by linear regression, a mean offset or z-scores",
    ]
    compared_models = [*alternative_models, rank_description] if settings.order else alternative_models
    low, high = NOISE_LIMITS[settings.vot_scale]
    yield (
        f"It was compared with {'; '.join(compared_models)}. Each model was fitted by "
        f"maximum likelihood, with noise between {low:g} and {high:g} {unit}, to the pooled answers for each test stop "
        f"and to each listener. The pooled fits were compared by BIC (Schwarz, 1978), counting test trials; "
        f"differences under {BIC_TIE_THRESHOLD} were taken as ties."
    )
    if not settings.fit_only:
        yield "Intervals of these fits' parameters are 95% profile-likelihood intervals."


def _describe_cohort_analysis(result: AdaptationResultTables) -> Iterator[str]:
    if result.cohort.is_empty():
        return
    if result.cohort["noise"].count():
        yield (
            "The median listener was estimated for each test stop by maximum marginal likelihood, in a hierarchical "
            "covariance model with ln noise and the logits of lapse and bias independent and normal among listeners; "
            "its 95% profile intervals have the cut-off of Student's t."
        )
    if (result.cohort["listeners"] == MAX_FIT_LISTENERS).any():
        yield f"That fit used at most {MAX_FIT_LISTENERS:,} listeners, drawn at random."
    if result.cohort["p_value"].count():
        yield (
            "Listeners were said to generalise if those who had heard long VOTs chose the longer token of an unheard "
            "stop more often than those who had heard short VOTs, by a two-sided Welch test over listeners at "
            f"{SIGNIFICANCE_LEVEL}."
        )
        if (
            select_included_rows(result.listeners, result.record.settings)
            .filter(pl.col("trials") > 0)["condition"]
            .has_nulls()
        ):
            yield "Without a condition, a talker counted as long if the VOTs heard were above the population's means."


def _describe_behavioural_analyses(result: AdaptationResultTables, random_effects: pl.LazyFrame) -> Iterator[str]:
    if result.regression.height:
        word_term = " + (1 | word)" if "word" in random_effects.select("grouping").collect().to_series() else ""
        yield (
            "For each test stop, choosing the first token was analysed by mixed-effects logistic regression (the "
            "glmm package by Lenartowicz, Laplace approximation, Wald tests) as 1 + condition × VOT + (1 + VOT | "
            f"listener){word_term}, with long = +1 and short = −1 and with VOT as the log ratio or the difference of "
            "the two tokens, on all blocks and on the first."
        )
    if result.listeners["d_prime"].count():
        test_clause = ""
        if (result.detection["condition"] == BOTH_CONDITIONS).any():
            test_clause = (
                ", and the average of the two conditions' means was tested against 0 by a two-sided Welch test"
            )
        yield (
            "Sensitivity (Wickens, 2001) was computed for each listener as d′ = z(hits) − z(false alarms), where the "
            f"signal is a first token that matches the condition and rates are (count + ½)/(n + 1){test_clause}."
        )
    if result.rank_order.filter(condition=BOTH_CONDITIONS)["p_choice"].count():
        yield (
            "The two conditions' listeners were compared by a Welch test on their choices in the pairs where the rank "
            "order favours a token after one talker and not after the other."
        )
    for analysis, reason in result.left_out.select("analysis", "reason").unique(maintain_order=True).iter_rows():
        yield f"Left out for at least one test stop: {analysis}, because {reason}."
