"""The methods paragraph, which describes a run with its own settings."""

from collections.abc import Iterator

from cpbatch.experiments.discrimination import calibration
from cpbatch.experiments.discrimination.cohort.classes import MAX_LISTENERS, MAX_TRIALS
from cpbatch.experiments.discrimination.cohort.groups import MAX_GROUP_POSITIONS
from cpbatch.experiments.discrimination.fitting.arrays import MAX_UNBINNED_POSITIONS
from cpbatch.experiments.discrimination.fitting.search import SEARCH_CONFIGS
from cpbatch.experiments.discrimination.reporting.comparison_labels import describe_hypothesis_methods
from cpbatch.experiments.discrimination.tables import DiscriminationResultTables
from cpbatch.formatting import format_count, join_with_and
from cpbatch.reporting.exclusions import describe_exclusions, select_included_rows
from cpbatch.reporting.methods import format_methods_opening
from cpbatch.settings import Settings
from cpbatch.stats.scales import get_common_scale


def build_methods_text(result: DiscriminationResultTables) -> str:
    settings = result.record.settings
    sentences = [
        format_methods_opening(result, "Boersma & Chládková (2010)"),
        *_describe_model(result),
    ]
    if result.fits["p_value"].count():
        sentences += _describe_tests(result)
    else:
        sentences.append("No peak was tested, and no number of peaks was chosen.")
    smoothing = f"{settings.smoothing:g}" if settings.smoothing else "10/129 of the span"
    sentences += [
        *describe_exclusions(result),
        *_describe_cohort_methods(result),
        *describe_hypothesis_methods(result),
        f"For display, data and fits were smoothed with a Gaussian (SD {smoothing}), weighted by trials and "
        "corrected at the edges. Intervals of median locations are from order statistics, and those of mean rates "
        "are t intervals over listeners.",
    ]
    return " ".join(sentences)


def _describe_model(result: DiscriminationResultTables) -> Iterator[str]:
    settings, listeners = result.record.settings, result.listeners
    if scale := get_common_scale(listeners):
        yield f"Stimuli were converted from Hz to the {scale} scale."
    if "distance" in listeners.columns and listeners["distance"].drop_nulls().n_unique() > 1:
        yield "Pairs at different distances were analysed apart."
    if listeners["catch_trials"].sum():
        yield "Trials with identical stimuli were not fitted."
    response_text = "discriminating a pair" if settings.chance else "answering “different”"
    if not settings.max_peaks:
        yield (
            f"Each listener's probability of {response_text} was fitted as a constant, of at least {settings.chance:g}."
        )
        return
    yield (
        f"Each listener's probability of {response_text} was modelled as a constant baseline plus 0 to "
        f"{format_count(settings.max_peaks, 'Gaussian peak')}, each with a location, a width (SD) and a height, as "
        "far as the listener had as many positions as the model had parameters."
    )
    yield (
        f"The baseline was at least {settings.chance:g}, heights lay between the baseline and 1, locations within the "
        f"listener's tested span, and widths between {_format_width_bounds(settings)}."
    )
    search_config = SEARCH_CONFIGS[settings.search]
    refinement_text = (
        " and by Newton steps, also from the simpler model's optima and with a peak moved"
        if search_config.is_hybrid
        else ""
    )
    search_text = (
        "short random hill-climbs"
        if search_config.is_hybrid
        else f"random hill-climbs of {search_config.schedule.step_count:,} steps"
    )
    yield (
        f"The likelihood was maximised by {search_text} from "
        f"{format_count(settings.random_start_count, 'random start')}{refinement_text}."
    )
    binned_steps = ["the search"] if search_config.is_hybrid else []
    if not settings.fit_only:
        binned_steps.append("the test for one more peak")
    # Stored results of version 0.1.0 were computed without bins.
    if (
        binned_steps
        and (listeners["positions"] > MAX_UNBINNED_POSITIONS).any()
        and not result.record.is_older_than("0.2.0")
    ):
        yield (
            f"For listeners with over {MAX_UNBINNED_POSITIONS} positions, {' and '.join(binned_steps)} pooled answers "
            "in bins of at most a fifth of the smallest width; the reported fits are to the positions themselves."
        )


def _format_width_bounds(settings: Settings) -> str:
    lower_bound = "1/50 of that span (or a quarter of the median spacing, if more)"
    lower_bound = f"{settings.min_width:g}" if settings.min_width else lower_bound
    return f"{lower_bound} and {f'{settings.max_width:g}' if settings.max_width else 'half the span'}"


def _describe_tests(result: DiscriminationResultTables) -> Iterator[str]:
    settings = result.record.settings
    yield (
        "Since an absent peak has no location or width, Boersma & Chládková's χ² test does not hold "
        "(Protassov et al., 2002; "
        "Gross & Vitells, 2010). Each added peak's improvement in log-likelihood was instead compared with those of up "
        f"to {settings.replicates:,} simulated data sets, made by shuffling the listener's answers for the first peak "
        "and by drawing from the fitted simpler model for later ones, with sequential stopping (Besag & Clifford, "
        "1991); observed and simulated improvements both came from a shorter search than the fits."
    )
    if not result.record.is_older_than("0.3.0"):
        yield (
            "A boundary was defined as an interior maximum of the curve. Their number was the largest k for which "
            "the best of all curves with at most k maxima fitted better than the best with k − 1 (isotonic fits, "
            "with neighbouring positions pooled in dense designs), at p ≤ "
            f"{calibration.SHAPE_ALPHA_FACTOR * settings.alpha:g} against simulations from the simpler curve. The "
            "count is a minimum. Boundaries were located by the model with that many peaks, refitted on a trend "
            "where there was one and no narrower than the positions can show."
        )
    else:
        yield (
            f"The largest model was selected that was reached by significant steps alone (p ≤ {settings.alpha:g}) and "
            "that beat rivals with one peak fewer: one with a sloping baseline, by 2 to 5.9 in log-likelihood "
            "depending on the peak's width, and, from the second peak on, one with flat-topped peaks, by 2. The count "
            "is a minimum."
        )
    yield (
        "Intervals are 95% profile-likelihood intervals, with a cutoff that is raised for weak peaks. Goodness of "
        "fit was tested against simulations from the selected model, for overdispersion and for a remaining bump "
        "or dip."
    )


def _describe_cohort_methods(result: DiscriminationResultTables) -> Iterator[str]:
    settings = result.record.settings
    listeners = select_included_rows(result.listeners, settings)
    if result.classes.height:
        limits = []
        if listeners.height > MAX_LISTENERS:
            limits.append(f"its population was estimated from at most {MAX_LISTENERS:,} random listeners")
        if (listeners["trials"] > MAX_TRIALS).any():
            limits.append(f"it used a random {MAX_TRIALS:,} or so of a listener's trials")
        limits_text = f"; {join_with_and(limits)}" if limits else ""
        baseline_text = (
            ", bent by the pooled curve's trend and item effects," if not result.record.is_older_than("0.3.0") else ""
        )
        yield (
            "The shares of listeners with each number of peaks were estimated with a latent-class model, fitted by "
            f"marginal likelihood, in which each listener has a linear baseline{baseline_text} and a subset of the "
            f"cohort's boundaries, with intervals from resampling listeners{limits_text}."
        )
    if result.pooled_fits.height and not result.record.is_older_than("0.3.0"):
        item_sds = result.pooled_fits["item_sd"].round(2).unique().sort().to_list()
        item_sd = " to ".join(f"{sd:g}" for sd in dict.fromkeys([item_sds[0], item_sds[-1]]))
        yield (
            f"The mean rates of the listeners whose answers varied (in {MAX_GROUP_POSITIONS} bins if there were more "
            "positions) were analysed as a listener's, with each rate's trials discounted for differences between "
            f"listeners and for item effects (SD {item_sd} logit). Their intervals span the profile interval and a "
            "bootstrap over listeners and item effects."
        )
    elif result.pooled_fits.height:
        yield (
            "The peak models were also fitted to the pooled answers of the listeners whose answers varied (in "
            f"{MAX_GROUP_POSITIONS} bins if there were more positions), and tested by {settings.replicates:,} random "
            "sign flips of each listener's residuals, with bootstrap intervals over listeners."
        )
    if result.order.height:
        yield "The effect of presentation order was tested by random sign flips over listeners."
