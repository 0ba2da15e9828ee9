"""Tests of the fits against the paper, stored optima and the reference implementation, and of edge cases."""

import numpy as np
import polars as pl
import pytest
from scipy import stats

import cpbatch
import discrimination_reference
import fits_validation as validation
import synthetic_cohorts
from conftest import TEST_DATA_DIRECTORY
from cpbatch import Settings
from cpbatch.experiments.discrimination.inference.significance import compute_chi2_p_value
from cpbatch.formatting import format_p_value

FIT_ONLY = Settings(fit_only=True)


def assert_valid_fits(result, chance=0.0, width_bounds=None):
    """Assert that each fit's parameters are within their bounds and reproduce its reported log-likelihood."""
    previous_log_likelihood = None
    for fit, x, different, same, peaks in synthetic_cohorts.iterate_models(result):
        p = discrimination_reference.compute_curve(x, fit["baseline"], peaks)
        assert fit["log_likelihood"] == pytest.approx(
            discrimination_reference.compute_log_likelihood(p, different, same), abs=1e-6
        )
        assert chance <= fit["baseline"] <= p.max() <= 1
        assert peaks == sorted(peaks, key=lambda peak: peak[1])
        for height, location, width in peaks:
            min_width, max_width = width_bounds or discrimination_reference.compute_width_bounds(x)
            assert fit["baseline"] <= height <= 1
            assert x[0] <= location <= x[-1]
            assert min_width <= width <= max_width
        if peaks:
            assert fit["improvement"] == fit["log_likelihood"] - previous_log_likelihood >= 0
        previous_log_likelihood = fit["log_likelihood"]


def test_flat_model_fits_match_paper_table_1():
    listeners = [np.clip(total - 2 * np.arange(130), 0, 2) for total in (132, 83, 79)]
    fits = cpbatch.run(
        synthetic_cohorts.build_count_table([(synthetic_cohorts.POSITIONS, d, 2 - d) for d in listeners]), FIT_ONLY
    ).fits.filter(peaks=0)
    assert fits["log_likelihood"].round(3).to_list() == [-180.187, -162.835, -159.663]
    assert fits["baseline"].round(3).to_list() == [0.508, 0.319, 0.304]


def test_chi2_p_values_match_paper_table_1():
    published_p_values = {
        2.977: "0.11", 28.700: "2.1e-12", 13.303: "7.1e-06", 1.968: "0.27", 1.936: "0.28",
        10.457: "0.00011", 0.444: "0.83", 0.212: "0.94", 0.232: "0.93",
    }  # fmt: skip
    assert {gain: format_p_value(compute_chi2_p_value(gain)) for gain in published_p_values} == published_p_values
    for gain in (0, 1e-9, 0.5, 7, 300):
        assert compute_chi2_p_value(gain) == pytest.approx(stats.chi2.sf(2 * gain, 3), rel=1e-10)


def test_search_reaches_stored_optima():
    result = cpbatch.run(TEST_DATA_DIRECTORY / "optima-cohort.parquet", FIT_ONLY)
    assert_valid_fits(result)
    joined_fits = result.fits.join(
        pl.read_csv(TEST_DATA_DIRECTORY / "optima-best.csv"), on=["listener", "peaks"], suffix="_best"
    )
    reached_counts = joined_fits.group_by("peaks").agg(
        (pl.col("log_likelihood") >= pl.col("log_likelihood_best") - 0.01).sum()
    )
    assert (reached_counts.sort("peaks")["log_likelihood"].to_numpy() >= [100, 99, 99, 98]).all()


def test_search_reaches_optima_on_random_listeners():
    assert min(validation.estimate_convergence_rates(45, seed=7)) >= 44 / 45


def test_hill_climb_reaches_one_peak_optimum():
    cohort = synthetic_cohorts.simulate_heterogeneous_cohort(9, seed=3)
    climb_result, hybrid_result = (
        cpbatch.run(cohort, Settings(fit_only=True, search=search)) for search in ("climb", "hybrid")
    )
    assert_valid_fits(climb_result)
    log_likelihood_gap = (hybrid_result.fits["log_likelihood"] - climb_result.fits["log_likelihood"]).to_numpy()
    assert np.abs(log_likelihood_gap[1::4]).max() < 0.01
    assert 0 < log_likelihood_gap.max() < 2


@pytest.mark.parametrize("trial_count", [1, 3, 200, 7000])
def test_extreme_response_patterns_produce_valid_fits(trial_count):
    x = synthetic_cohorts.POSITIONS
    patterns = [x == 1, x != 130, x == 60, x > 65, x % 2 == 0, abs(x - 60) < 12, abs(x - 60) > 12, x % 43 < 9]
    listeners = [(x, trial_count * pattern, trial_count * ~pattern) for pattern in patterns]
    listeners.append((x, 1 * (x == 7), trial_count - (x == 7)))
    listeners.append((x, trial_count - (x == 7), 1 * (x == 7)))
    result = cpbatch.run(synthetic_cohorts.build_count_table(listeners), Settings(replicates=19))
    assert_valid_fits(result)
    assert result.fits["log_likelihood"].is_finite().all()
    assert result.listeners["peaks"].to_list()[5] == 1


@pytest.mark.parametrize(("position_count", "trial_count"), [(13, 70_000), (130, 200), (2000, 1), (2000, 400)])
def test_search_reaches_optimum_on_large_series(position_count, trial_count):
    p = discrimination_reference.compute_curve(
        np.linspace(1, 130, position_count), 0.13, [(0.75, 53, 9), (0.6, 113, 8)]
    )
    result = cpbatch.run(
        synthetic_cohorts.simulate_homogeneous_cohort(p, 2, trial_count), Settings(fit_only=True, max_peaks=2)
    )
    assert_valid_fits(result)
    for fit, x, different, same, peaks in synthetic_cohorts.iterate_models(result):
        assert (
            fit["log_likelihood"]
            >= discrimination_reference.refine_with_slsqp(x, different, same, fit["baseline"], peaks) - 0.01
        )
        if len(peaks) == 2:
            assert fit["log_likelihood"] >= discrimination_reference.compute_log_likelihood(p, different, same)


@pytest.mark.parametrize("width_bounds", [(1e-9, 1e-6), (0.01, 1e9), (5.0, 5.0), (300.0, 400.0)])
def test_estimates_respect_configured_bounds(width_bounds):
    settings = Settings(
        min_width=width_bounds[0], max_width=width_bounds[1], chance=0.25, max_peaks=8, replicates=19, restarts=3
    )
    assert_valid_fits(
        cpbatch.run(synthetic_cohorts.simulate_heterogeneous_cohort(3), settings),
        chance=0.25,
        width_bounds=width_bounds,
    )


def test_fits_are_invariant_to_position_units():
    cohort = synthetic_cohorts.simulate_homogeneous_cohort(synthetic_cohorts.TWO_PEAKS, 4)
    original_result = cpbatch.run(cohort, Settings(max_peaks=2))
    for scale, shift in ((1e-6, 0), (0.039, 7.38), (1e4, -1e9)):
        transformed_result = cpbatch.run(cohort.with_columns(pl.col("position") * scale + shift), Settings(max_peaks=2))
        np.testing.assert_allclose(
            transformed_result.fits["log_likelihood"], original_result.fits["log_likelihood"], atol=1e-4
        )
        np.testing.assert_allclose(
            (transformed_result.peaks["location"] - shift) / scale, original_result.peaks["location"], atol=0.01
        )


def test_at_limit_lists_active_bounds():
    x = np.arange(1.0, 22)
    different = np.where(x == 1, 10, 0)
    result = cpbatch.run(
        synthetic_cohorts.build_count_table([(x, different, 10 - different)]), Settings(fit_only=True, max_peaks=1)
    )
    assert result.peaks["at_limit"].to_list() == ["min_location,min_width,max_height,min_baseline"]
    interior_result = cpbatch.run(
        synthetic_cohorts.simulate_homogeneous_cohort(synthetic_cohorts.ONE_PEAK, 1, 20),
        Settings(fit_only=True, max_peaks=1),
    )
    assert interior_result.peaks["at_limit"].to_list() == [None]


def test_aic_and_bic_match_their_definitions(example_result):
    parameter_counts, fits = 1 + 3 * example_result.fits["peaks"], example_result.fits
    np.testing.assert_allclose(fits["aic"], 2 * parameter_counts - 2 * fits["log_likelihood"])
    np.testing.assert_allclose(fits["bic"], np.log(260) * parameter_counts - 2 * fits["log_likelihood"])


def test_smoothed_curves_match_reference_implementation():
    result = cpbatch.run(synthetic_cohorts.simulate_heterogeneous_cohort(3, seed=5), Settings(replicates=99))
    for fit, x, different, same, peaks in synthetic_cohorts.iterate_models(result):
        trials, p, sd = (
            different + same,
            discrimination_reference.compute_curve(x, fit["baseline"], peaks),
            (x[-1] - x[0]) * 10 / 129,
        )
        is_refitted = result.peaks.filter(listener=fit["listener"])["peaks"].has_nulls()
        curves = result.model_curves(fit["listener"], fit["peaks"])
        np.testing.assert_allclose(curves["fit"], p)
        np.testing.assert_allclose(
            curves["smoothed"], discrimination_reference.smooth_rates(x, different / trials, trials, sd)
        )
        np.testing.assert_allclose(curves["smoothed_fit"], discrimination_reference.smooth_rates(x, p, trials, sd))
        assert is_refitted or not fit["selected"] or curves.equals(result.curves.filter(listener=fit["listener"]))
    resmoothed_curves = result.model_curves(fit["listener"], 0, smoothing=30)
    np.testing.assert_allclose(
        resmoothed_curves["smoothed"], discrimination_reference.smooth_rates(x, different / trials, trials, 30)
    )


def test_binned_search_reaches_unbinned_optima():
    assert min(validation.estimate_convergence_rates(9, seed=3, dense=True)) == 1
