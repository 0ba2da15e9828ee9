"""The methods paragraph of the report, and its references."""

from collections.abc import Iterator

import polars as pl

from cpbatch.experiments.identification.reporting.overview import has_population_model
from cpbatch.experiments.identification.reporting.population_methods import describe_population_methods
from cpbatch.experiments.identification.reporting.regression import describe_regression_methods
from cpbatch.experiments.identification.tables import IdentificationResultTables
from cpbatch.reporting.comparison_methods import describe_comparison_methods
from cpbatch.reporting.exclusions import describe_exclusions
from cpbatch.reporting.methods import format_grouping, format_methods_opening
from cpbatch.stats.scales import get_common_scale


def build_methods_text(result: IdentificationResultTables, clean_table: pl.LazyFrame) -> str:
    # Only the listeners' own fits are separate for every --by column, so that clause moves to their sentence.
    grouping_clause = format_grouping(result.record.settings)
    opening_sentence = format_methods_opening(result, "Schütt et al. (2016)").replace(grouping_clause, "")
    comparison_sentences = describe_comparison_methods(result.comparisons, result.record.settings, result.effects)
    group_sentences = (
        describe_population_methods(result, clean_table)
        if has_population_model(result)
        else _describe_averaged_fits(result)
    )
    sentences = [
        opening_sentence,
        *_describe_curve_fitting(result),
        *describe_exclusions(result),
        *group_sentences,
        *comparison_sentences,
        *describe_regression_methods(result),
    ]
    return " ".join(sentences)


def _describe_curve_fitting(result: IdentificationResultTables) -> Iterator[str]:
    settings = result.record.settings
    if scale := get_common_scale(result.listeners):
        yield f"Stimuli were converted from Hz to the {scale} scale."
    sigmoid_name = "logistic" if settings.sigmoid == "logistic" else "cumulative normal"
    yield (
        f"Each listener's labels were fitted with a {sigmoid_name} curve with a lapse rate at either end and "
        f"beta-binomial noise{format_grouping(settings)}. The boundary is the curve's midpoint, and its width is the "
        "distance from 5% to 95% of its rise."
    )
    if any(len(labels) > 2 for _, labels in settings.label_orders):
        yield "With more than two labels, one curve was fitted for each boundary, to all the labels above it."
    min_width_text = "an eighth of a step" if settings.min_width is None else f"{settings.min_width:g}"
    interval_text = "" if settings.fit_only else ", with central 95% credible intervals from importance sampling"
    yield f"The priors were those authors' defaults, with a least width of {min_width_text}."
    yield f"Estimates are posterior modes{interval_text}."
    ok_count, curve_count = result.fits.filter(status="ok").height, result.fits.height
    yield (
        "A curve was taken to show a boundary if the labels rose with position by a rank-sum test (Wilcoxon, 1945; "
        f"one-sided p < 0.025, allowing for overdispersion), as {ok_count:,} of {curve_count:,} did."
    )


def _describe_averaged_fits(result: IdentificationResultTables) -> Iterator[str]:
    """Yield how releases before 0.4.0 computed `means`."""
    if result.means.height and (result.means["listeners"] > 1).any():
        yield (
            "Those curves' boundaries, and the logarithms of their posterior median widths, were averaged, with "
            "95% t intervals."
        )
