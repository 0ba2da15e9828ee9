"""The methods paragraph of the relation report."""

from cpbatch.experiments.relation.model import get_prediction_task
from cpbatch.experiments.relation.reporting.summary import get_task_name
from cpbatch.experiments.relation.tables import RelationResultTables
from cpbatch.formatting import format_cohort_size
from cpbatch.reporting.comparison_methods import describe_comparison_methods
from cpbatch.reporting.exclusions import describe_exclusions
from cpbatch.reporting.methods import format_grouping

_PREDICTION_FORMULAS = {
    "ax": "P(different) = 1 − Σ pₖqₖ",
    "abx": "P(correct) = ½ + Σ (pₖ − qₖ)²/4",
    "oddity": "P(correct) = (1 + Σ (pₖ − qₖ)²)/3",
}


def build_methods_text(result: RelationResultTables) -> str:
    return " ".join(
        [
            _describe_analysis(result),
            *describe_exclusions(result),
            *describe_comparison_methods(result.comparisons, result.record.settings, result.effects),
        ]
    )


def _describe_analysis(result: RelationResultTables) -> str:
    metadata, settings = result.record, result.record.settings
    prediction = _PREDICTION_FORMULAS[get_prediction_task(settings)]
    cohort = format_cohort_size(result.listeners.drop_nulls("predicted"))
    return (
        f"The labelling and {get_task_name(result)} discrimination of {cohort} were related with cpbatch "
        f"{metadata.cpbatch_version}{format_grouping(settings)}. Each listener's labels were fitted with a "
        f"{settings.sigmoid} psychometric function with lapses (Schütt, Harmeling, Macke & Wichmann 2016). With pₖ "
        f"and qₖ the fitted probabilities of label k for a pair's two sounds, labels alone predict {prediction} "
        "(after Liberman, Harris, Hoffman & Griffith 1957). Listeners were taken to mix an acoustic and a "
        "categorical strategy (Boersma & Chládková 2010): P = baseline + categoricity · (1 − baseline) · H, where H "
        "is the prediction on a scale from chance to 1. The baseline was a straight line along the continuum, or a "
        "parabola where that fitted significantly better. Categoricity was estimated by least squares, with a 95% "
        "interval (Fieller 1954) that included the uncertainty of the labelling function and allowed for a curved "
        "baseline. It was significant if pairs at the listener's labelling boundary were told apart better than both "
        f"the pairs below and the pairs above it (one-sided tests, α = {settings.alpha:g}), for groups by t tests "
        "across listeners; otherwise the interval was extended to 0. The advantage is the rate on pairs that "
        "straddle the boundary less that on the others, with the two sides weighted so that a straight slope gives "
        "0. A group's categoricity is the ratio of the listeners' weighted mean gain from labels to the mean room "
        "that their baselines left."
    )
