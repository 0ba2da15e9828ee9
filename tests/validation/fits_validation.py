"""Validation of the figures in docs/accuracy.md on the optimum, false positives and the resolution of two peaks."""

from unittest import mock

import numpy as np
import polars as pl

import cpbatch
import synthetic_cohorts
from cpbatch.experiments.discrimination.fitting import arrays
from cpbatch.settings import MAX_POSITIONS
from discrimination_reference import compute_curve, refine_with_slsqp
from synthetic_cohorts import ONE_PEAK, POSITIONS, TWO_PEAKS
from validation_runner import bound_rates, run_sections


def estimate_false_positive_rates(p, true_peak_count, listener_count, trial_count=2, seed=0):
    """Return the rates at which a spurious extra peak has `p_value` ≤ 0.05, has `p_chi2` ≤ 0.05, and is counted."""
    result = cpbatch.run(
        synthetic_cohorts.simulate_homogeneous_cohort(p, listener_count, trial_count, seed),
        cpbatch.Settings(max_peaks=true_peak_count + 1),
    )
    extra_peak_fits = result.fits.filter(peaks=true_peak_count + 1)
    rejections = (
        extra_peak_fits["p_value"] <= 0.05,
        extra_peak_fits["p_chi2"] <= 0.05,
        result.listeners["peaks"] > true_peak_count,
    )
    return [is_rejected.sum() / listener_count for is_rejected in rejections]


def estimate_detection_rates(p, locations, tolerance, listener_count, seed=0):
    """Return the rates of a selected peak within `tolerance` of all `locations`, and of a correct peak count."""
    result = cpbatch.run(synthetic_cohorts.simulate_homogeneous_cohort(p, listener_count, seed=seed))
    proximity_masks = [((pl.col("location") - location).abs() <= tolerance).any() for location in locations]
    is_located = result.peaks.filter("selected").group_by("listener").agg(all=pl.all_horizontal(proximity_masks))["all"]
    return is_located.sum() / listener_count, (result.listeners["peaks"] == len(locations)).mean()


def estimate_convergence_rates(listener_count, seed=0, dense=False):
    """Return, for 1, 2 and 3 peaks, the rate at which the default search is within 0.01 of the best log-likelihood.

    The reference is a much longer search, refined by SLSQP.
    """
    cohort = synthetic_cohorts.simulate_heterogeneous_cohort(listener_count, seed, dense)
    default_result = cpbatch.run(cohort, cpbatch.Settings(fit_only=True))
    with mock.patch.object(arrays, "MAX_UNBINNED_POSITIONS", MAX_POSITIONS):  # Disable binning in the reference search.
        reference_result = cpbatch.run(cohort, cpbatch.Settings(fit_only=True, restarts=300 if dense else 3000, seed=1))
    slsqp_log_likelihoods = [
        refine_with_slsqp(x, d, s, fit["baseline"], peaks)
        for fit, x, d, s, peaks in synthetic_cohorts.iterate_models(reference_result)
    ]
    shortfall = (
        np.maximum(reference_result.fits["log_likelihood"].to_numpy(), slsqp_log_likelihoods)
        - default_result.fits["log_likelihood"].to_numpy()
    )
    return [np.mean(shortfall[peaks::4] <= 0.01) for peaks in (1, 2, 3)]


def validate_optimum(report):
    report.start_table("Optimum reached", ["1 peak", "2 peaks", "3 peaks"])
    for name, full_count, seed, dense, percentages in (
        ("with random peaks", 1500, 100, False, (99.9, 100, 99.9)),
        ("with 400 to 2,000 positions", 450, 101, True, (100, 99.8, 99.3)),
    ):
        listener_count = report.scale_count(full_count)
        rates = estimate_convergence_rates(listener_count, seed, dense)
        report.add_row(f"{listener_count} listeners {name}", rates, bound_rates(percentages, listener_count))


def validate_false_positives(report):
    low_peak = compute_curve(POSITIONS, 0.03, [(0.4, 49, 11)])
    sparse_peak = compute_curve(np.linspace(1, 130, 15), 0.16, [(0.8, 49, 11)])
    dense_peak = compute_curve(np.linspace(1, 130, 1000), 0.16, [(0.8, 49, 4)])
    # The true rates, the true peak count, the trials per position and the documented percentages.
    scenarios = {
        "flat at .5": (np.full(130, 0.5), 0, 2, (4.5, 20.5, 4.9)),
        "flat at .05": (np.full(130, 0.05), 0, 2, (4.7, 11.7, 5.1)),
        "flat at .4, 15 positions of 4 trials": (np.full(15, 0.4), 0, 4, (4.2, 16.0, 5.8)),
        "one peak": (ONE_PEAK, 1, 2, (4.5, 18.0, 2.6)),
        "one peak of .4 on .03": (low_peak, 1, 2, (4.9, 15.3, 1.8)),
        "one peak, 15 positions of 8 trials": (sparse_peak, 1, 8, (4.3, 8.7, 2.8)),
        "two peaks": (TWO_PEAKS, 2, 2, (4.8, 17.4, 1.2)),
        "one peak, 1,000 positions of 1 trial": (dense_peak, 1, 1, (5.3, 13.0, 3.6)),
    }
    listener_count = report.scale_count(4000)
    report.start_table(f"A peak too many, of {listener_count} listeners", ["p_value", "p_chi2", "counted"])
    for seed, (name, (p, peak_count, trial_count, percentages)) in enumerate(scenarios.items(), 200):
        rates = estimate_false_positive_rates(p, peak_count, listener_count, trial_count, seed)
        report.add_row(name, rates, bound_rates(percentages, listener_count))


def validate_detection(report):
    report.start_table("True peaks", ["all located", "count correct"])
    report.add_row("one peak", estimate_detection_rates(ONE_PEAK, [49], 11, report.scale_count(1000), seed=400))
    report.add_row("two peaks", estimate_detection_rates(TWO_PEAKS, [53, 113], 12, report.scale_count(4000), seed=401))
    # The percentage located, by peak width and by distance between the peaks.
    documented_rates = {4: {12: 0, 16: 5, 20: 43, 24: 54}, 8: {24: 7, 28: 21, 32: 45, 36: 69, 40: 87}}
    listener_count = report.scale_count(500)
    for width, percent_by_distance in documented_rates.items():
        for distance, percent in percent_by_distance.items():
            locations = 65 - distance / 2, 65 + distance / 2
            p = compute_curve(POSITIONS, 0.13, [(0.75, location, width) for location in locations])
            rates = estimate_detection_rates(p, locations, distance / 2, listener_count, seed=500 + distance)
            report.add_row(f"width {width}, {distance} apart", rates, bound_rates((percent, None), listener_count))


if __name__ == "__main__":
    run_sections(
        {"optimum": validate_optimum, "false-positives": validate_false_positives, "detection": validate_detection}
    )
