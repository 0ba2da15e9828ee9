"""Tests of the peak significance test against known ground truth. `make validate` runs larger samples."""

import itertools

import numpy as np
import pytest

import cpbatch
import discrimination_reference
import fits_validation as validation
import synthetic_cohorts
from cpbatch import Settings
from cpbatch.experiments.discrimination import calibration


def test_false_positive_rate_on_flat_curves_matches_alpha():
    monte_carlo_rate, chi2_rate, shape_test_rate = validation.estimate_false_positive_rates(
        synthetic_cohorts.build_linear_rates(0.5, 0.5), 0, 2000
    )
    assert 0.035 <= monte_carlo_rate <= 0.065
    assert shape_test_rate <= 0.07
    assert chi2_rate > 0.17


def test_second_peak_false_positive_rate_is_bounded():
    monte_carlo_rate, _, shape_test_rate = validation.estimate_false_positive_rates(synthetic_cohorts.ONE_PEAK, 1, 1000)
    assert max(shape_test_rate, monte_carlo_rate) <= 0.07


def test_first_peak_p_value_matches_exact_permutation_test():
    x = np.arange(1.0, 9)
    permutations = [np.isin(np.arange(8), indices).astype(int) for indices in itertools.combinations(range(8), 3)]
    result = cpbatch.run(
        synthetic_cohorts.build_count_table([(x, d, 1 - d) for d in permutations]),
        Settings(max_peaks=1, alpha=0.9, replicates=4999),
    )
    best_fits = result.fits.filter(peaks=1).sort("improvement", descending=True).head(6)
    improvements = result.fits.filter(peaks=1)["improvement"]
    # The six permutations with three consecutive "different" responses have the largest improvements.
    assert best_fits["p_value"].max() == pytest.approx(
        (improvements >= best_fits["improvement"].min() - 1e-3).mean(), abs=0.02
    )


def test_early_stopping_preserves_significance_decisions():
    cohort = synthetic_cohorts.simulate_homogeneous_cohort(
        discrimination_reference.compute_curve(synthetic_cohorts.POSITIONS, 0.3, [(0.55, 60, 9)]), 40
    )
    early_stop_fits = cpbatch.run(cohort, Settings(max_peaks=1)).fits.filter(peaks=1)
    full_run_fits = cpbatch.run(cohort, Settings(max_peaks=1, alpha=0.9999)).fits.filter(peaks=1)
    is_significant = early_stop_fits["p_value"] <= 0.05
    assert 5 < is_significant.sum() < 35
    assert is_significant.equals(full_run_fits["p_value"] <= 0.05)
    assert early_stop_fits.filter(is_significant)["p_value"].equals(full_run_fits.filter(is_significant)["p_value"])
    stopped_fits = early_stop_fits.filter(~is_significant)
    np.testing.assert_allclose(stopped_fits["p_value"], 51 / (stopped_fits["replicates"] + 1))


@pytest.mark.parametrize(
    ("alpha", "replicates", "expected_threshold"), [(0.05, 999, 50), (0.05, 19, 1), (0.29, 99, 29), (0.05, 50, 2)]
)
def test_stopping_threshold_is_robust_to_rounding(alpha, replicates, expected_threshold):
    assert Settings(alpha=alpha, replicates=replicates).stopping_count == expected_threshold


def test_selected_rows_match_boundary_count(example_result):
    boundary_counts = example_result.listeners.select("listener", "peaks")
    assert example_result.fits.filter("selected").select("listener", "peaks").equals(boundary_counts)
    assert example_result.peaks["selected"].sum() == boundary_counts["peaks"].sum()


@pytest.mark.parametrize(
    "design",
    [
        synthetic_cohorts.simulate_heterogeneous_cohort(30, seed=4),
        synthetic_cohorts.simulate_homogeneous_cohort(synthetic_cohorts.TWO_PEAKS, 15),
    ],
)
def test_screened_p_values_approximate_unscreened_p_values(design, monkeypatch):
    screened_fits = cpbatch.run(design, Settings(max_peaks=2)).fits
    monkeypatch.setattr(calibration, "SCREENING_MIN_GAIN", np.inf)
    unscreened_fits = cpbatch.run(design, Settings(max_peaks=2)).fits
    assert (unscreened_fits["p_value"].is_between(0.002, 0.05)).sum() >= 3
    np.testing.assert_allclose(screened_fits["p_value"], unscreened_fits["p_value"], rtol=0.1, atol=0.0011)
