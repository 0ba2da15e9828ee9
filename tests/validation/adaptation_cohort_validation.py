"""Validation of the figures in docs/adaptation.md that have listeners as the sampling unit."""

from unittest import mock

import numpy as np
import polars as pl
from scipy.special import expit, logit

import cpbatch
from adaptation_validation import TRUE_PARAMETERS, fit_trials
from cpbatch.experiments.adaptation.analysis import prepare_settings
from cpbatch.experiments.adaptation.inference import median_listener
from cpbatch.experiments.adaptation.inference.contrasts import (
    add_talker_condition,
    compute_detection_measures,
    compute_longer_proportions,
    count_rank_choices,
    run_detection_tests,
    run_generalisation_tests,
    run_rank_order_tests,
)
from cpbatch.experiments.adaptation.input.trials import accumulate_exposure, select_test_trials
from validation_runner import Bounds, bound_rates, bound_value, run_sections

# Each entry draws n non-adapting listeners' preferences for the longer token, as slopes on the log VOT ratio.
VOT_PREFERENCES = {
    "guessers": lambda rng, n, is_long: np.zeros(n),
    "likings differ": lambda rng, n, is_long: rng.normal(0, 0.7, n),
    "all like long VOTs": lambda rng, n, is_long: np.full(n, 0.7),
    "all like short VOTs, some more": lambda rng, n, is_long: rng.normal(-1, 0.5, n),
    "one in five has a strong liking": lambda rng, n, is_long: 4.0 * (rng.random(n) < 0.2),
    "likings differ more in one condition": lambda rng, n, is_long: rng.normal(0, np.where(is_long, 1.5, 0.3)),
}


def simulate_without_adaptation(preference, seed, listener_count=48, block_count=7):
    """Simulate trials outside the fitted models: VOT preferences, response biases, word effects and bias drift."""
    trials = cpbatch.simulate_adaptation(listener_count, blocks=block_count, model="guessing", seed=seed).trials
    rng = np.random.default_rng([seed, 1])
    listener_index, word_index = (trials[name].rank("dense").to_numpy() - 1 for name in ("listener", "word"))
    slope = VOT_PREFERENCES[preference](rng, listener_count, np.arange(listener_count) % 2 == 0)[listener_index]
    slope = slope + rng.normal(0, 0.3, word_index.max() + 1)[word_index]
    bias = rng.normal(0.3, 0.4, listener_count)[listener_index] + rng.normal(0, 0.3, word_index.max() + 1)[word_index]
    bias += 0.5 * trials["trial"].to_numpy() / trials["trial"].max()
    chose_first = rng.random(trials.height) < expit(bias + slope * np.log(trials["vot1"] / trials["vot2"]).to_numpy())
    return trials.with_columns(response=pl.when(pl.col("phase") == "test").then(pl.Series(2 - chose_first)))


def run_cohort_tests(cohorts):
    """Return, per cohort and test stop, the generalisation result and whether each test over listeners rejects."""
    settings, group_keys = prepare_settings(cpbatch.Settings(by="cohort")), ["cohort", "test_stop"]
    tables = []
    for cohort_index, trials in enumerate(cohorts):
        tests = add_talker_condition(
            select_test_trials(accumulate_exposure(trials.with_columns(cohort=cohort_index), settings)), settings
        )
        detection = run_detection_tests(
            compute_detection_measures(tests, ["listener", *group_keys, "condition"]), group_keys
        )
        table = run_generalisation_tests(compute_longer_proportions(tests, settings), group_keys).select(
            *group_keys, "generalised", choices="p_value"
        )
        for p_values in (
            detection.filter(condition="both", measure="d_prime").select(*group_keys, d_prime="p_value"),
            detection.filter(condition="both", measure="log_beta").select(*group_keys, log_beta="p_value"),
            run_rank_order_tests(count_rank_choices(tests, settings).lazy(), settings)
            .drop_nulls("t")
            .select(*group_keys, rank="p_choice"),
        ):
            table = table.join(p_values, on=group_keys, how="left")
        tables.append(table)
    return pl.concat(tables).with_columns(pl.col(pl.Float64) < 0.05).fill_null(False)


def fit_median_listeners(cohorts, scale="ms"):
    settings, rows = prepare_settings(cpbatch.Settings(vot_scale=scale)), []
    for trials in cohorts:
        tests = select_test_trials(accumulate_exposure(trials, settings))
        for pooled_fit in fit_trials(trials, models=["covariance"], vot_scale=scale).to_dicts():
            stop_tests = tests.filter(test_stop=pooled_fit["test_stop"])
            rows.append(median_listener.fit_median_listener(stop_tests, pooled_fit, settings))
    return pl.DataFrame(rows)


def simulate_cohorts(cohort_count, seed, **simulation_options):
    return (cpbatch.simulate_adaptation(seed=seed + n, **simulation_options).trials for n in range(cohort_count))


def simulate_non_normal_cohort(seed):
    """Simulate eight subpopulations with heavy-tailed parameters, in which noise, lapse and bias are correlated."""
    rng, subpopulations = np.random.default_rng(seed), []
    for subpopulation_index in range(8):
        values = np.clip(0.4 * (rng.standard_t(3, 3) + rng.standard_t(3)), -1.85, 1.85)
        truth = {"noise": 30 * np.exp(values[0]), "lapse": expit(values[1]), "bias": expit(logit(0.65) + values[2])}
        trials = cpbatch.simulate_adaptation(4, seed=8 * seed + subpopulation_index, **truth).trials
        subpopulations.append(trials.with_columns(pl.col("listener") + f"-{subpopulation_index}"))
    # Keep one listener per subpopulation and test stop, so that listeners are independent.
    listener_pairs = [("sim1", "sim3"), ("sim2", "sim4")]
    return pl.concat(
        trials.filter(pl.col("listener").str.head(4).is_in(listener_pairs[n % 2]))
        for n, trials in enumerate(subpopulations)
    )


def compute_coverage(fits, **truth):
    return [
        fits.select(
            pl.lit(truth.get(name, TRUE_PARAMETERS[name])).is_between(f"{name}_low", f"{name}_high").mean()
        ).item()
        for name in TRUE_PARAMETERS
    ]


def compute_grid_errors(cohorts):
    """Return the errors of the interval bounds against a much finer grid, as fractions of interval width."""
    default_fits = fit_median_listeners(cohorts)
    with mock.patch.object(median_listener, "_NODE_COUNTS", (32, 61, 61)):
        fine_grid_fits = fit_median_listeners(cohorts)
    return np.array(
        [
            (default_fits[name + suffix] - fine_grid_fits[name + suffix]).abs()
            / (fine_grid_fits[f"{name}_high"] - fine_grid_fits[f"{name}_low"])
            for name in TRUE_PARAMETERS
            for suffix in ("_low", "_high")
        ]
    )


def validate_rejection_rates(report):
    report.start_table(
        "Cohorts reported to generalise, and test stops with p < .05",
        ["either stop", "both stops", "p_value", "d′", "log β", "rank"],
    )

    def add_scenario(name, cohorts, percentages):
        table = run_cohort_tests(cohorts)
        conclusions = table.group_by("cohort").agg(either=pl.col("generalised").any(), both=pl.col("generalised").all())
        rejections = table.select("choices", "d_prime", "log_beta", "rank")
        report.add_row(
            f"{name} ({conclusions.height})",
            [*conclusions.drop("cohort").mean().row(0), *rejections.mean().row(0)],
            bound_rates(percentages[:2], conclusions.height) + bound_rates(percentages[2:], table.height),
        )

    documented_rates = {
        "guessers": (5.0, None, 5.5, 5.0, 3.8, 6.5),
        "likings differ": (5.6, None, 5.1, 4.9, 4.5, 4.8),
        "all like long VOTs": (5.5, None, 6.2, 5.8, 7.0, 4.5),
        "all like short VOTs, some more": (4.5, None, 4.5, 4.0, 5.2, 4.2),
        "one in five has a strong liking": (3.5, None, 2.8, 3.0, 2.5, 3.2),
        "likings differ more in one condition": (5.5, None, 6.0, 6.0, 4.2, 6.0),
    }
    for n, preference in enumerate(VOT_PREFERENCES):
        seeds = range(report.scale_count(1500 if preference == "likings differ" else 200))
        cohorts = (simulate_without_adaptation(preference, 100_000 + 1000 * n + seed) for seed in seeds)
        add_scenario(preference, cohorts, documented_rates[preference])
    cohort_count = report.scale_count(200)
    cohorts = (simulate_without_adaptation("likings differ", 107_000 + seed, 14, 1) for seed in range(cohort_count))
    add_scenario("likings differ, 14 listeners, 1 block", cohorts, (3.0, None, 3.0, 2.8, 2.0, 2.8))
    cohorts = simulate_cohorts(cohort_count, 108_000, model="preference", listener_sd=0.5)
    add_scenario("a preference for 100 ms", cohorts, (4.0, None, 5.5, 5.2, 4.0, 5.0))
    for n, (sd, log_beta_percent, rank_percent) in enumerate(((0, 100, 100), (0.5, 96.5, 100), (1, 37.5, 99.5))):
        cohorts = simulate_cohorts(report.scale_count(100), 110_000 + 1000 * n, listener_sd=sd)
        add_scenario(f"adapting, listener_sd {sd}", cohorts, (100, 100, 100, 100, log_beta_percent, rank_percent))


def validate_median_listener(report):
    report.start_table(
        "The median listener: interval coverage, and median SD between listeners",
        [*TRUE_PARAMETERS, *(f"{name}_sd" for name in TRUE_PARAMETERS)],
    )

    def simulate_scaled(cohort_count, seed, listener_sd, **options):
        return simulate_cohorts(report.scale_count(cohort_count), seed, listener_sd=listener_sd, **options)

    def add_scenario(name, cohorts, percentages, sds, sd_margin=0.12, scale="ms", **truth):
        fits = fit_median_listeners(cohorts, scale)
        report.add_row(
            f"{name} ({fits.height})",
            [*compute_coverage(fits, **truth), *(fits[f"{parameter}_sd"].median() for parameter in TRUE_PARAMETERS)],
            bound_rates(percentages, fits.height) + [bound_value(sd, sd_margin) for sd in sds],
            ".3f",
        )

    add_scenario("sd 0", simulate_scaled(150, 320_000, 0), (94.7, 95.7, 95.7), (0, 0, 0))
    add_scenario("sd 0.5", simulate_scaled(150, 321_000, 0.5), (96.0, 95.0, 95.0), (0.42, 0.54, 0.46))
    add_scenario("sd 1", simulate_scaled(150, 322_000, 1), (91.3, 90.7, 94.7), (0.91, 0.95, 0.90))
    truth = {"noise": 12, "lapse": 0.1, "bias": 0.3}
    add_scenario("low noise, sd 0", simulate_scaled(50, 323_000, 0, **truth), (95, 97, 96), (0, 0, 0), **truth)
    add_scenario("low noise, sd 1", simulate_scaled(50, 324_000, 1, **truth), (93, 91, 96), (0.93, 0.92, 0.89), **truth)
    add_scenario("70 blocks, sd 0", simulate_scaled(40, 325_000, 0, blocks=70), (89, 90, 89), (0, 0, 0))
    add_scenario("70 blocks, sd 1", simulate_scaled(40, 326_000, 1, blocks=70), (94, 90, 95), (0.91, 0.97, 0.90))
    cohorts = simulate_scaled(50, 327_000, 1, listeners=12, blocks=2)
    add_scenario("6 listeners, 2 blocks, sd 1", cohorts, (98, 100, 100), (0.25, 0.90, 0.38), sd_margin=0.3)
    cohorts = simulate_scaled(20, 328_000, 0.5, listeners=480)
    add_scenario("240 listeners, sd 0.5", cohorts, (95, 92.5, 100), (0.48, 0.51, 0.50))
    cohorts = simulate_scaled(50, 329_000, 0.5, vot_scale="log")
    add_scenario("log scale, sd 0.5", cohorts, (97, 93, 92), (0.50, 0.48, 0.43), scale="log", noise=0.35)
    cohorts = simulate_scaled(50, 330_000, 0.5, model="offset", word_sd=0.3)
    add_scenario("offset model, word sd 0.3, sd 0.5", cohorts, (90, 91, 88), (0.45, 0.52, 0.41))
    cohorts = (simulate_non_normal_cohort(331_000 + seed) for seed in range(report.scale_count(50)))
    add_scenario("8 listeners, heavy tails, correlated", cohorts, (97, 98, 96), (0.25, 1.27, 0.45), sd_margin=0.3)


def validate_grid(report):
    errors = compute_grid_errors(
        [trials for sd in (0, 0.5, 1) for trials in simulate_cohorts(report.scale_count(5), 332_000, listener_sd=sd)]
    )
    report.start_table("Interval bounds against a finer grid, relative to interval width", ["mean", "max"])
    # The documented errors are 2.4% and 78%.
    report.add_row(f"{errors.shape[1]} fits", [errors.mean(), errors.max()], [Bounds(high=0.035), Bounds(high=0.9)])


if __name__ == "__main__":
    run_sections(
        {
            "rejection-rates": validate_rejection_rates,
            "median-listener": validate_median_listener,
            "grid": validate_grid,
        }
    )
