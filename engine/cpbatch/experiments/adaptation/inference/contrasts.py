"""Contrasts between the long-VOT and short-VOT conditions, with the listener as the unit of analysis.

Within one condition, adaptation is confounded with a prior preference for long or short VOTs. That preference cancels
between conditions, so generalisation, signal detection and rank order are all tested by this contrast.
"""

import numpy as np
import polars as pl

from cpbatch.experiments.adaptation.input.columns import CONDITION_SIGNS
from cpbatch.experiments.adaptation.input.trials import (
    FIRST_COUNT,
    MEAN_VOTS,
    SECOND_COUNT,
    TOKEN_COUNTS,
    extract_matrix,
    extract_vot_pairs,
    get_stop_indices,
)
from cpbatch.experiments.adaptation.model import compute_rank_bounds, compute_rank_choice, is_in_rank_order
from cpbatch.experiments.adaptation.population import resolve_population
from cpbatch.experiments.adaptation.tables import (
    DETECTION_COUNTS,
    DETECTION_MEASURES,
    GENERALISATION_COLUMNS,
    RANK_COUNTS,
    T_TEST_COLUMNS,
)
from cpbatch.settings import Settings
from cpbatch.stats.comparisons import Measure, build_comparison_tables, get_stratifying_columns
from cpbatch.stats.groups import partition_groups
from cpbatch.stats.signal_detection import compute_z_score
from cpbatch.stats.student_t import compute_t_tail_probability

BOTH_CONDITIONS = "both"  # The `condition` value of a row that tests the two conditions jointly.
_MIN_STANDARD_ERROR = 1e-12  # A smaller standard error is rounding error.


def compute_mean_scores(scores: pl.DataFrame, keys: list[str]) -> pl.DataFrame:
    """Compute the mean `score` over listeners and its standard error, grouped by `keys`."""
    score, listener_count = pl.col("score"), pl.len().cast(pl.Int64)
    groups = scores.drop_nulls("score").group_by(keys, maintain_order=True)
    # Sorting makes the floating-point result independent of listener order.
    return groups.agg(
        listeners=listener_count,
        mean=score.sort().mean(),
        se=score.sort().std() / listener_count.sqrt(),
        df=listener_count - 1.0,
    )


def contrast_conditions(scores: pl.DataFrame, keys: list[str]) -> pl.DataFrame:
    """Test the average of the two conditions' mean scores against 0 by Welch's test, grouped by `keys`.

    `scores` has a row per listener, with `condition` and a `score` that is positive for choices that match the
    listener's talker. Groups that lack either condition are omitted.
    """
    condition_means = compute_mean_scores(scores.drop_nulls("condition"), [*keys, "condition"])
    variance, has_enough_listeners = pl.col("se") ** 2, pl.col("listeners").min() > 1
    paired_conditions = condition_means.filter(pl.len().over(keys) == len(CONDITION_SIGNS)).group_by(
        keys, maintain_order=True
    )
    return add_t_test(
        paired_conditions.agg(
            pl.col("listeners").sum(),
            pl.col("mean").mean(),
            se=pl.when(has_enough_listeners).then(variance.sum().sqrt() / 2),
            df=pl.when(has_enough_listeners)
            .then(variance.sum() ** 2 / (variance**2 / pl.col("df")).sum())
            .fill_nan(None),
        )
    )


def add_t_test(table: pl.DataFrame) -> pl.DataFrame:
    """Add `t` and `p_value` to `table`, for a two-sided test of each `mean` against 0."""
    table = table.with_columns(t=pl.when(pl.col("se") > _MIN_STANDARD_ERROR).then(pl.col("mean") / pl.col("se")))
    p_value = 2 * compute_t_tail_probability(np.abs(table["t"].to_numpy()), table["df"].to_numpy())
    table = table.with_columns(p_value=pl.Series(p_value, nan_to_null=True))
    return table.select(pl.exclude(T_TEST_COLUMNS), *T_TEST_COLUMNS)


COMPARISON_MEASURES = [Measure(name, pl.col(name)) for name in ("d_prime", "log_odds_first")]


def compare_listeners(listeners: pl.DataFrame, settings: Settings) -> dict[str, pl.DataFrame]:
    """Build the --compare and --covariate tables for `COMPARISON_MEASURES`, separately for each test stop."""
    keys = [*get_stratifying_columns(settings), "test_stop"]
    return build_comparison_tables(partition_groups(listeners, keys, sort=True), COMPARISON_MEASURES, settings)


SIGNIFICANCE_LEVEL = 0.05
TALKER_CONDITION = "\0talker"  # Column name for the condition, from the input or inferred.
CONDITION_SIGN = pl.col(TALKER_CONDITION).replace_strict(CONDITION_SIGNS, default=None, return_dtype=pl.Float64)
CHOSE_LONGER = (pl.col("vot1") > pl.col("vot2")) == (pl.col(FIRST_COUNT) == 1)


def add_talker_condition(test_trials: pl.DataFrame, settings: Settings) -> pl.DataFrame:
    """Add the `TALKER_CONDITION` column to `test_trials`.

    Where `condition` is null, it is long if the listener's exposure VOTs exceed the population means on average, and
    short if they are below.
    """
    deviations = extract_matrix(test_trials, MEAN_VOTS) - resolve_population(settings).mean
    deviation_sums = deviations * extract_matrix(test_trials, TOKEN_COUNTS)
    total_deviation = pl.col(TALKER_CONDITION).last().over("listener", *settings.by)
    inferred_condition = (
        pl.when(total_deviation > 0).then(pl.lit("long")).when(total_deviation < 0).then(pl.lit("short"))
    )
    test_trials = test_trials.with_columns(pl.Series(TALKER_CONDITION, deviation_sums.sum(axis=1)))
    return test_trials.with_columns(pl.coalesce("condition", inferred_condition).alias(TALKER_CONDITION))


def compute_longer_proportions(test_trials: pl.DataFrame, settings: Settings) -> pl.DataFrame:
    """Compute each listener's proportion of longer-token choices, as `score`.

    Only pairs of unequal VOTs count, after exposure to other stops and before any exposure to the test stop.
    """
    has_test_stop_exposure = (
        extract_matrix(test_trials, TOKEN_COUNTS)[
            np.arange(test_trials.height), get_stop_indices(test_trials["test_stop"], settings)
        ]
        > 0
    )
    informative_trials = test_trials.filter(
        pl.Series(~has_test_stop_exposure), pl.col("block") > 0, pl.col("vot1") != pl.col("vot2")
    )
    return informative_trials.group_by("listener", *settings.by, "test_stop", TALKER_CONDITION).agg(
        score=CHOSE_LONGER.mean()
    )


def run_generalisation_tests(proportions: pl.DataFrame, group_keys: list[str]) -> pl.DataFrame:
    """Test, per group, whether long-VOT exposure raised the choice of the longer token of an unexposed stop.

    `proportions` is from `compute_longer_proportions`. Returns `GENERALISATION_COLUMNS`, null where no test is
    possible.
    """
    score = pl.col("score")
    rates = proportions.group_by(group_keys).agg(
        score.filter(pl.col(TALKER_CONDITION) == name).sort().mean().alias(f"longer_after_{name}")
        for name in CONDITION_SIGNS
    )
    contrasts = contrast_conditions(
        proportions.with_columns(condition=TALKER_CONDITION, score=CONDITION_SIGN * (score - 0.5)), group_keys
    )
    p_value = pl.col("p_value")
    is_generalised = pl.when(p_value.is_not_null()).then((p_value < SIGNIFICANCE_LEVEL) & (pl.col("t") > 0))
    contrasts = contrasts.with_columns(generalised=is_generalised)
    return rates.join(contrasts, on=group_keys, how="left", nulls_equal=True).select(
        *group_keys, *GENERALISATION_COLUMNS
    )


RESPONSE_BIAS_MEASURES = ("criterion", "log_odds_first")  # Bias towards a response, independent of the tokens.


def compute_detection_measures(test_trials: pl.DataFrame, keys: list[str]) -> pl.DataFrame:
    """Compute signal-detection counts and measures from `test_trials`, grouped by `keys`.

        d′ = zH − zF        criterion = −(zH + zF) / 2        log β = d′ · criterion

    The signal is a first token that matches the condition: the longer one, for `long`. Rates are (count + ½) / (n + 1).
    A pair of equal VOTs is neither signal nor noise.
    """
    signed_difference = (pl.col("vot1") - pl.col("vot2")) * pl.col("condition").replace_strict(
        CONDITION_SIGNS, default=None
    )
    chose_first, is_signal, is_noise = (
        pl.col(FIRST_COUNT),
        (signed_difference > 0).cast(pl.Int64),
        (signed_difference < 0).cast(pl.Int64),
    )
    counts = (
        chose_first + pl.col(SECOND_COUNT),
        chose_first,
        is_signal,
        chose_first * is_signal,
        is_noise,
        chose_first * is_noise,
    )
    table = test_trials.group_by(keys, maintain_order=True).agg(
        count.sum().alias(name) for name, count in zip(DETECTION_COUNTS, counts, strict=True)
    )
    hit_z = compute_z_score(table, pl.col("hits"), pl.col("signal_trials"))
    false_alarm_z = compute_z_score(table, pl.col("false_alarms"), pl.col("noise_trials"))
    d_prime, criterion, first_response_count = (
        hit_z - false_alarm_z,
        -0.5 * (hit_z + false_alarm_z),
        pl.col("first_responses"),
    )
    return table.with_columns(
        d_prime=d_prime,
        d_prime_2ifc=d_prime * 0.5**0.5,
        criterion=criterion,
        log_beta=d_prime * criterion,
        log_odds_first=((first_response_count + 0.5) / (pl.col("trials") - first_response_count + 0.5)).log(),
    )


def run_detection_tests(listeners: pl.DataFrame, group_keys: list[str]) -> pl.DataFrame:
    """Return each measure's mean over `listeners` with a t test, per condition and for both conditions.

    Within a single condition, only `RESPONSE_BIAS_MEASURES` are tested.
    """
    keys = [*group_keys, "condition"]
    scores = listeners.select(*keys, *DETECTION_MEASURES).unpivot(
        index=keys, variable_name="measure", value_name="score"
    )
    condition_tests = add_t_test(compute_mean_scores(scores, [*keys, "measure"]))
    condition_tests = condition_tests.with_columns(
        pl.when(pl.col("measure").is_in(RESPONSE_BIAS_MEASURES)).then(pl.col("t", "p_value"))
    )
    joint_tests = contrast_conditions(scores, [*group_keys, "measure"]).with_columns(condition=pl.lit(BOTH_CONDITIONS))
    return pl.concat([condition_tests, joint_tests], how="diagonal")


_LOWER_BOUND, _UPPER_BOUND, _WEIGHT = "\0low", "\0high", "\0weight"


def count_rank_choices(test_trials: pl.DataFrame, settings: Settings) -> pl.DataFrame:
    """Compute `RANK_COUNTS` per listener and pair, over trials that follow exposure to another stop in the order."""
    stop_indices = get_stop_indices(test_trials["test_stop"], settings)
    exposure = extract_matrix(test_trials, TOKEN_COUNTS), extract_matrix(test_trials, MEAN_VOTS)
    bounds = compute_rank_bounds(settings.order or (), resolve_population(settings).stops, stop_indices, *exposure)
    is_first_in_order, is_second_in_order = (
        is_in_rank_order(vot, bounds) for vot in extract_vot_pairs(test_trials, settings).T
    )
    chose_in_order = np.where(is_first_in_order, test_trials[FIRST_COUNT], test_trials[SECOND_COUNT]) * (
        is_first_in_order ^ is_second_in_order
    )
    counts = (
        np.ones_like(is_first_in_order),
        is_first_in_order & is_second_in_order,
        is_first_in_order ^ is_second_in_order,
        ~is_first_in_order & ~is_second_in_order,
        chose_in_order,
    )
    keys = ["listener", *settings.by, "test_stop", "condition", TALKER_CONDITION, "vot1", "vot2"]
    table = test_trials.select(*keys, FIRST_COUNT).with_columns(
        *map(pl.Series, RANK_COUNTS, np.array(counts, np.int64), strict=True),
        *map(pl.Series, (_LOWER_BOUND, _UPPER_BOUND), bounds, strict=True),
    )
    ranked_trials = table.filter(np.isfinite(bounds[0]) | np.isfinite(bounds[1]))
    return ranked_trials.group_by(keys).agg(
        pl.col(*RANK_COUNTS, FIRST_COUNT).sum(), pl.col(_LOWER_BOUND, _UPPER_BOUND).last()
    )


def run_rank_order_tests(order_counts: pl.LazyFrame, settings: Settings) -> pl.DataFrame:
    """Test whether listeners choose the token that preserves the stops' VOT order relative to the exposure.

    With the order p < k, if only one /p/ token preserves the order, it is always the shorter token, so the choice is
    confounded with a preference for short VOTs. The test therefore compares the two conditions on the pairs for which
    the order favours a token after one talker but not after the other.

    Returns a row of counts per condition, and a row `both` with the test.
    """
    group_keys = [*settings.by, "test_stop"]
    counts = order_counts.group_by(*group_keys, "condition").agg(pl.col(RANK_COUNTS).sum()).collect(engine="streaming")
    weight, trial_count = pl.col(_WEIGHT), pl.col("trials")
    weighted_counts = order_counts.join(
        _compute_pair_weights(order_counts, group_keys, settings).lazy(),
        on=[*group_keys, "vot1", "vot2"],
        nulls_equal=True,
    )
    scores = weighted_counts.group_by("listener", *group_keys, TALKER_CONDITION).agg(
        score=(weight * (pl.col(FIRST_COUNT) - trial_count / 2)).sum() / (weight.abs() * trial_count).sum()
    )
    scores = scores.with_columns(condition=TALKER_CONDITION, score=CONDITION_SIGN * pl.col("score"))
    contrasts = contrast_conditions(scores.collect(engine="streaming"), group_keys).rename(
        {"mean": "estimate", "p_value": "p_choice"}
    )
    # Twice the mean is the difference between the two conditions.
    contrasts = contrasts.with_columns(pl.col("estimate", "se") * 2, condition=pl.lit(BOTH_CONDITIONS))
    return pl.concat([counts, contrasts], how="diagonal")


def _compute_pair_weights(order_counts: pl.LazyFrame, group_keys: list[str], settings: Settings) -> pl.DataFrame:
    """Return the pairs with non-zero weight: the rank model's q after the long talker minus q after the short."""
    median_bounds = pl.col(_LOWER_BOUND, _UPPER_BOUND).quantile(0.5, "lower")
    pairs = order_counts.select(*group_keys, "vot1", "vot2").unique().collect(engine="streaming")
    for condition in CONDITION_SIGNS:
        bounds = (
            order_counts.filter(pl.col(TALKER_CONDITION) == condition).group_by(group_keys).agg(median_bounds).collect()
        )
        pairs = pairs.join(bounds, on=group_keys, nulls_equal=True)
        vot1, vot2 = extract_vot_pairs(pairs, settings).T
        first_probability = compute_rank_choice(
            vot1, vot2, (pairs[_LOWER_BOUND].to_numpy(), pairs[_UPPER_BOUND].to_numpy())
        )
        pairs = pairs.drop(_LOWER_BOUND, _UPPER_BOUND).with_columns(pl.Series(f"\0{condition}", first_probability))
    weight = (pl.col("\0long") - pl.col("\0short")).alias(_WEIGHT)
    return pairs.select(*group_keys, "vot1", "vot2", weight).filter(pl.col(_WEIGHT) != 0)
