"""Validation of the figures in docs/accuracy.md on intervals, goodness of fit, classes and pooled curves."""

import math

import numpy as np
import polars as pl
from joblib import Parallel, delayed
from scipy.special import expit, logit, logsumexp
from threadpoolctl import threadpool_limits

import cpbatch
import synthetic_cohorts
from cpbatch import Settings
from cpbatch.experiments.discrimination.cohort import pooled
from cpbatch.experiments.discrimination.cohort.groups import CountMatrix
from cpbatch.experiments.discrimination.inference.pipeline import run_inference
from cpbatch.experiments.discrimination.tables import select_boundaries
from cpbatch.numeric.parallel import ThreadPool
from discrimination_reference import compute_curve
from synthetic_cohorts import ONE_PEAK, POSITIONS
from validation_runner import bound_rates, bound_value, run_sections

PEAK_PARAMETERS = ("location", "width", "height")
# Probabilities of the classes: no boundary, the first only, the second only, both.
FIRST_OR_BOTH, EITHER, PEAKLESS = (0.31, 0.43, 0, 0.26), (0.3, 0.2, 0.2, 0.3), (1, 0, 0, 0)
CLASS_BOUNDARIES = np.array([(0, 0), (1, 0), (0, 1), (1, 1)])


def compute_coverage(result, truth, row_filter=True):
    """Return the interval coverage of each of `PEAK_PARAMETERS`, among listeners with the correct peak count."""
    peaks = select_boundaries(result.peaks, ["listener"]).join(
        result.fits.select("listener", "peaks", "p_value"), on=["listener", "peaks"]
    )
    matched_peaks = peaks.join(truth, on=["listener", "peaks", "peak"], suffix="_true").filter(row_filter)
    return matched_peaks.select(
        pl.col(f"{name}_true").is_between(f"{name}_low", f"{name}_high").mean() for name in PEAK_PARAMETERS
    ).row(0)


def estimate_example_coverage(listener_count, seed=0):
    """Return the three coverages and the rejection rate of `p_fit`, for listeners simulated like the example's."""
    cohort = cpbatch.simulate_discrimination(listener_count, seed=seed)
    result = cpbatch.run(cohort.trials)
    return (*compute_coverage(result, cohort.truth), (result.listeners["p_fit"] <= 0.05).mean())


def estimate_weak_peak_coverage(listener_count, seed=0):
    """Return the coverages for a weak peak: over all detected peaks, and over those with p > 0.005."""
    p = compute_curve(POSITIONS, 0.29, [(0.59, 48, 9)])
    result = cpbatch.run(
        synthetic_cohorts.simulate_homogeneous_cohort(p, listener_count, seed=seed), Settings(max_peaks=1)
    )
    truth = result.listeners.select("listener", peaks=1, peak=1, location=48.0, width=9.0, height=0.59)
    return compute_coverage(result, truth), compute_coverage(result, truth, pl.col("p_value") > 0.005)


def estimate_misfit_power(p, listener_count, trial_count=2, item_sd=0.0, seed=0):
    """Return the rejection rate of the goodness-of-fit test for listeners with response probabilities `p`."""
    rng = np.random.default_rng(seed)
    different = rng.binomial(trial_count, expit(logit(p) + item_sd * rng.standard_normal((listener_count, len(p)))))
    result = cpbatch.run(
        synthetic_cohorts.build_count_table([(POSITIONS, row, trial_count - row) for row in different])
    )
    return (result.listeners["p_fit"] <= 0.05).mean()


def simulate_population_curves(class_indices, rng, baseline=0.29, slope=0.0, distribution="normal"):
    """Return one curve per entry of `class_indices`, with weak peaks at 48 and 103.

    `distribution` is that of the differences between listeners, which have SD 1.
    """
    size = (len(class_indices), 1)
    draw_deviation = {
        "normal": lambda: rng.standard_normal(size),
        "heavy-tailed": lambda: rng.standard_t(3, size) / np.sqrt(3),
        "skewed": lambda: rng.exponential(size=size) - 1,
        "bimodal": lambda: rng.choice([-0.95, 0.95], size) + 0.31 * rng.standard_normal(size),
    }[distribution]
    p = baseline_rate = expit(logit(baseline) + 0.2 * draw_deviation()) + slope * (POSITIONS - 65.5) / 129
    for has_boundary, location in zip(CLASS_BOUNDARIES[class_indices].T, (48, 103), strict=True):
        gaussian = np.exp(
            -0.5 * ((POSITIONS - location - 5 * draw_deviation()) / (9 * np.exp(0.1 * draw_deviation()))) ** 2
        )
        p = p + has_boundary[:, None] * (expit(logit(0.59) + 0.2 * draw_deviation()) - baseline_rate) * gaussian
    return np.clip(p, 0.001, 0.999)


def simulate_count_matrix(p, rng, trial_count=2):
    return CountMatrix(
        POSITIONS, rng.binomial(trial_count, p).astype(np.float32), np.full(p.shape, trial_count, np.float32)
    )


def evaluate_cohort(listener_count, class_probabilities, seed, **options):
    """Simulate and fit one cohort. Return the errors and coverage of class proportions, and classification accuracy."""
    rng = np.random.default_rng(seed)
    class_indices = rng.choice(4, listener_count, p=class_probabilities)
    count_matrix = simulate_count_matrix(simulate_population_curves(class_indices, rng, **options), rng)
    counts = count_matrix.different.astype(int)
    result = cpbatch.run(
        synthetic_cohorts.build_count_table([(POSITIONS, row, 2 - row) for row in counts]),
        Settings(replicates=199, restarts=8),
        jobs=1,
    )
    peak_counts, class_table = CLASS_BOUNDARIES.sum(axis=1), result.classes[:3]
    probabilities = result.listeners.select("^p_class_.*$").to_numpy()
    true_proportions = np.bincount(peak_counts, class_probabilities)
    # The oracle classifier, which knows the population, by Monte Carlo integration.
    sampled_classes = rng.choice(4, 6000, p=class_probabilities)
    curves = simulate_population_curves(sampled_classes, rng, **options)
    log_likelihoods = count_matrix.different @ np.log(curves).T + (2 - count_matrix.different) @ np.log(1 - curves).T
    oracle_counts = np.argmax(
        [logsumexp(log_likelihoods, axis=1, b=peak_counts[sampled_classes] == peak_count) for peak_count in range(3)],
        axis=0,
    )
    return {
        "error": class_table["share"].to_numpy() - true_proportions,
        "covered": (class_table["share_low"].to_numpy() <= true_proportions + 1e-9)
        & (true_proportions - 1e-9 <= class_table["share_high"].to_numpy()),
        "right": np.mean(probabilities.argmax(axis=1) == peak_counts[class_indices]),
        "ideal": np.mean(oracle_counts == peak_counts[class_indices]),
        "peakless": class_table["share"][0] >= 0.95,
    }


def evaluate_cohorts(cohort_count, listener_count, class_probabilities, seed=0, jobs=1, **options):
    """Return the mean of each metric of `evaluate_cohort` over `cohort_count` cohorts."""
    with threadpool_limits(1, "blas"):
        cohort_metrics = Parallel(jobs, backend="threading")(
            delayed(evaluate_cohort)(listener_count, class_probabilities, [seed, n], **options)
            for n in range(cohort_count)
        )
    return {name: np.mean([metrics[name] for metrics in cohort_metrics], axis=0) for name in cohort_metrics[0]}


def evaluate_pooled_curves(cohort_count, listener_count, true_count, seed=0):
    """Return the rate of correct pooled counts and the coverage of the peak's location, or NaN without a peak.

    Each listener has one trial per pair and independent item effects.
    """
    rng, is_count_correct, is_covered = np.random.default_rng(seed), [], []
    for _ in range(cohort_count):
        p = expit(
            logit(simulate_population_curves(np.full(listener_count, true_count), rng))
            + 0.5 * rng.standard_normal((listener_count, 26)).repeat(5, 1)
        )
        count_matrix = simulate_count_matrix(p, rng, 1)
        pooled_series = pooled.pool_listeners(count_matrix, Settings(replicates=199), rng)
        boundaries = run_inference(pooled_series.arrays, Settings(replicates=199), ThreadPool(2)).boundaries
        is_count_correct.append(boundaries.counts[0] == true_count)
        if true_count and is_count_correct[-1]:
            intervals = pooled.compute_pooled_intervals(count_matrix, pooled_series, boundaries, rng, ThreadPool(2))
            low, high = intervals[0, 0, 1]
            is_covered.append(low <= 48 <= high)
    return [np.mean(is_count_correct), np.mean(is_covered) if is_covered else np.nan]


def validate_intervals(report):
    listener_count = report.scale_count(3000)
    report.start_table("Interval coverage and goodness of fit", [*PEAK_PARAMETERS, "p_fit ≤ .05"])
    rates = estimate_example_coverage(listener_count, seed=600)
    report.add_row("listeners like the example's", rates, bound_rates((93.7, 95.2, 95.4, 3.9), listener_count))
    listener_count = report.scale_count(2000)
    report.start_table("Interval coverage for a weak peak", PEAK_PARAMETERS)
    detected_coverage, marginal_coverage = estimate_weak_peak_coverage(listener_count, seed=601)
    # The peak is detected in about half of the listeners, and with p > .005 in about a fifth.
    report.add_row("detected", detected_coverage, bound_rates((92.4, 93.0, 92.0), math.ceil(listener_count / 2)))
    report.add_row("with p > .005", marginal_coverage, bound_rates((96.4, 97.1, 99.8), math.ceil(listener_count / 5)))


def validate_misfit(report):
    # The true rates, the trials per position, the item SD and the documented percentage.
    scenarios = {
        "item SD 1.5, 8 trials": (ONE_PEAK, 8, 1.5, 100),
        "item SD 1.5, 2 trials": (ONE_PEAK, 2, 1.5, 78),
        "a dip from .6 to .25, width 8": (compute_curve(POSITIONS, 0.6, [(0.25, 70, 8)]), 2, 0.0, 55),
    }
    listener_count = report.scale_count(500)
    report.start_table(f"Misfit detected, of {listener_count} listeners", ["p_fit ≤ .05"])
    for seed, (name, (p, trial_count, item_sd, percent)) in enumerate(scenarios.items(), 602):
        rate = estimate_misfit_power(p, listener_count, trial_count, item_sd, seed)
        report.add_row(name, rate, bound_rates([percent], listener_count))


def validate_classes(report):
    # The class probabilities, the distribution, and the documented errors of the proportions and accuracies.
    populations = {
        "first or both": (FIRST_OR_BOTH, "normal", (0.008, -0.019, 0.011), (88.5, 88.7)),
        "either": (EITHER, "normal", (0.005, -0.005, 0.0), (86.5, 87.0)),
        "either, heavy-tailed": (EITHER, "heavy-tailed", (0.002, -0.014, 0.012), (84.8, 86.2)),
        "either, skewed": (EITHER, "skewed", (-0.003, -0.006, 0.009), (84.5, 86.1)),
        "either, bimodal": (EITHER, "bimodal", (0.024, -0.039, 0.015), (85.8, 87.0)),
    }
    cohort_count = report.scale_count(10)
    report.start_table(
        f"Classes, in {cohort_count} cohorts of 300",
        ["error: 0 peaks", "error: 1 peak", "error: 2 peaks", "accuracy", "oracle accuracy"],
    )
    for seed, (name, (class_probabilities, distribution, errors, accuracies)) in enumerate(populations.items(), 610):
        metrics = evaluate_cohorts(cohort_count, 300, class_probabilities, seed, jobs=-1, distribution=distribution)
        # The standard error of a proportion among 3,000 listeners is about 0.01.
        bounds = [bound_value(error, 0.03) for error in errors] + bound_rates(accuracies, 300 * cohort_count)
        report.add_row(name, [*metrics["error"], metrics["right"], metrics["ideal"]], bounds)


def validate_class_intervals(report):
    populations = {"first or both": (FIRST_OR_BOTH, (98, 98, 95)), "either": (EITHER, (98, 98, 99))}
    cohort_count = report.scale_count(100)
    report.start_table(
        f"Coverage of class proportions, in {cohort_count} cohorts of 62", ["0 peaks", "1 peak", "2 peaks"]
    )
    for seed, (name, (class_probabilities, percentages)) in enumerate(populations.items(), 720):
        metrics = evaluate_cohorts(cohort_count, 62, class_probabilities, seed, jobs=-1)
        report.add_row(name, metrics["covered"], bound_rates(percentages, cohort_count))
    report.start_table(f"{cohort_count} cohorts of 62 without peaks", ["no-peak proportion ≥ .95"])
    for seed, slope in enumerate((0, 0.2), 630):
        metrics = evaluate_cohorts(cohort_count, 62, PEAKLESS, seed, jobs=-1, baseline=0.4, slope=slope)
        report.add_row(f"slope {slope}", metrics["peakless"], bound_rates([100], cohort_count))


def validate_pooled_curves(report):
    cohort_count = report.scale_count(200)
    report.start_table(f"Pooled curves of {cohort_count} groups of 20", ["count correct", "location covered"])
    rates = evaluate_pooled_curves(cohort_count, 20, 0, seed=640)
    report.add_row("no peak", rates, bound_rates((98, None), cohort_count))
    rates = evaluate_pooled_curves(cohort_count, 20, 1, seed=641)
    report.add_row("a weak peak", rates, bound_rates((98, 98), cohort_count))


if __name__ == "__main__":
    run_sections(
        {
            "intervals": validate_intervals,
            "misfit": validate_misfit,
            "classes": validate_classes,
            "class-intervals": validate_class_intervals,
            "pooled-curves": validate_pooled_curves,
        }
    )
