import numpy as np
import pytest

from cpbatch.experiments.identification.benchmark import fit_with_scipy
from cpbatch.experiments.identification.diagnostics import OK, STATUSES
from cpbatch.experiments.identification.estimation import fit_curves
from cpbatch.experiments.identification.model import compute_log_likelihood
from cpbatch.numeric.parallel import ThreadPool
from identification_reference import compute_reference_intervals
from identification_reference_data import build_curve_case, get_curve_arguments, load_stored_results
from identification_validation import (
    PUBLISHED_CASES,
    compute_bound_errors,
    compute_case_log_posterior,
    compute_coverage,
    compute_mode_errors,
    fit_case,
    fit_counts,
    simulate_cohort_counts,
    simulate_guesser_statuses,
)

SEVEN_POSITIONS = np.arange(1.0, 8)
PSIGNIFIT_RESULTS, REFERENCE_RESULTS = load_stored_results("psignifit"), load_stored_results("twin")


def get_case_names(curves):
    return [curve["name"] for curve in curves]


def get_fit_arrays(fits):
    return [*fits._replace(at_limit=np.transpose(fits.at_limit))]


@pytest.mark.parametrize(("curve", "expected"), PUBLISHED_CASES, ids=["normal", "logistic"])
def test_estimates_match_published_values(curve, expected):
    assert fit_case(curve).estimate[0, :2] == pytest.approx(expected, rel=0.003)


def test_mode_matches_psignifit_or_has_higher_posterior():
    errors, gains = np.transpose([compute_mode_errors(curve) for curve in PSIGNIFIT_RESULTS])
    assert np.all((errors < 0.01) | (gains > 0))
    assert gains.min() > -1e-5


def test_intervals_match_psignifit_within_grid_offset():
    # psignifit's bounds are half a grid cell too low, so interval lengths agree more closely than bounds.
    for curve in PSIGNIFIT_RESULTS:
        fits = fit_case(curve)
        assert (fits.high - fits.low)[0, :2] == pytest.approx((curve["high"] - curve["low"])[:2], rel=0.05)
    assert np.median([compute_bound_errors(curve)[:, :2].max() for curve in PSIGNIFIT_RESULTS]) < 0.07


@pytest.mark.parametrize("curve", REFERENCE_RESULTS, ids=get_case_names(REFERENCE_RESULTS))
def test_intervals_match_reference_implementation(curve):
    assert compute_bound_errors(curve).max() < 0.03


def test_stored_intervals_match_recomputed_reference():
    curve = REFERENCE_RESULTS[0]
    low, high, _ = compute_reference_intervals(*get_curve_arguments(curve), target_effective_size=8000)
    assert np.abs(np.array([low - curve["low"], high - curve["high"]]) / (high - low)).max() < 0.03


def test_mode_reaches_scipy_optimum_on_edge_cases():
    rng = np.random.default_rng(0)
    for curve in REFERENCE_RESULTS:
        if not curve["name"].startswith("varied"):
            fits = fit_case(curve, fit_only=True)
            scipy_log_posterior = compute_case_log_posterior(curve, fit_with_scipy(*get_curve_arguments(curve), rng))
            assert compute_case_log_posterior(curve, fits.estimate[0]) > scipy_log_posterior - 0.002, curve["name"]
            terms = compute_log_likelihood(*get_curve_arguments(curve)[:3], fits.estimate[0], curve["sigmoid"])
            assert fits.log_likelihood[0] == pytest.approx(terms.sum())


@pytest.mark.parametrize("sigmoid", ["logistic", "normal"])
def test_step_function_location_is_gap_midpoint(sigmoid):
    fits = fit_case(build_curve_case("step", [0, 1, 2, 9, 10], [0, 0, 0, 12, 12], 12, 0.125, sigmoid))
    assert fits.estimate[0] == pytest.approx([5.5, 0.25, 0, 0, 0], abs=0.01)
    assert 2 < fits.low[0, 0] < 3 and 8 < fits.high[0, 0] < 9


@pytest.mark.parametrize(("position_count", "trial_count", "overdispersion"), [(7, 10, 0), (11, 20, 0.2), (130, 2, 0)])
def test_intervals_cover_true_parameters(position_count, trial_count, overdispersion):
    truth, upper = simulate_cohort_counts(600, position_count, trial_count, overdispersion=overdispersion)
    assert compute_coverage(truth, fit_counts(upper, trial_count)).min() >= 0.92


def test_posterior_draws_match_reference_quantiles():
    curve = next(curve for curve in REFERENCE_RESULTS if curve["name"] == "uneven trials")
    draws = fit_case(curve, draw_count=4000).draws[0]
    assert (draws < curve["high"]).mean(axis=0) == pytest.approx([0.975] * 5, abs=0.01)
    assert (draws < curve["low"]).mean(axis=0) == pytest.approx([0.025] * 5, abs=0.01)


def test_fits_are_independent_of_order_block_size_and_jobs(monkeypatch):
    upper = simulate_cohort_counts(40, 9, 70, overdispersion=0.1)[1]
    upper[3], upper[4], upper[5] = 0, upper[4, ::-1].copy(), 35
    single_block_fits = fit_counts(upper, 70, draw_count=2)
    monkeypatch.setattr("cpbatch.experiments.identification.estimation._BLOCK_ROWS", 13)
    for expected, actual in zip(
        get_fit_arrays(single_block_fits),
        get_fit_arrays(fit_counts(upper[::-1], 70, jobs=2, draw_count=2)),
        strict=True,
    ):
        np.testing.assert_array_equal(expected, actual[::-1])


def test_fit_only_returns_same_estimates_without_intervals():
    upper = simulate_cohort_counts(10, 7, 10)[1]
    full_fits, mode_only_fits = fit_counts(upper, 10), fit_counts(upper, 10, fit_only=True)
    assert np.array_equal(full_fits.estimate, mode_only_fits.estimate)
    assert np.array_equal(full_fits.status, mode_only_fits.status)
    assert np.isnan([mode_only_fits.low, mode_only_fits.high]).all()


def test_fits_are_equivariant_to_position_units():
    upper = [0, 1, 2, 6, 8, 10, 9]
    step_fits, hz_fits = (
        fit_case(build_curve_case("", SEVEN_POSITIONS, upper, 10, 0.5)),
        fit_case(build_curve_case("", 1e7 + 50 * SEVEN_POSITIONS, upper, 10, 25)),
    )
    for name in ("estimate", "low", "high"):
        assert (getattr(hz_fits, name) - [1e7, 0, 0, 0, 0]) / [50, 50, 1, 1, 1] == pytest.approx(
            getattr(step_fits, name)
        )
    assert hz_fits.p_fit == pytest.approx(step_fits.p_fit)


def test_fit_curves_assigns_expected_statuses():
    curves = [
        ("no usable trials", [], []),
        ("ok", [0, 1, 5, 9, 10], [10, 9, 5, 1, 0]),
        ("no usable trials", [0, 0, 0], [0, 0, 0]),
        ("too few positions", [0, 0, 10], [10, 0, 0]),
        ("one label", [10, 10, 10], [0, 0, 0]),
        ("flat", [5, 4, 6, 5, 5], [5, 6, 4, 5, 5]),
        ("reversed", [100, 100, 0, 0], [0, 0, 100, 100]),
        ("ok", [0, 0, 0, 9], [9, 0, 9, 0]),
        ("no usable trials", [], []),
    ]
    expected_statuses, upper, lower = zip(*curves, strict=True)
    offsets, position = np.cumsum([0, *map(len, upper)]), np.concatenate([np.arange(len(counts)) for counts in upper])
    fits = fit_curves(offsets, position, np.concatenate(upper), np.concatenate(lower), ThreadPool())
    assert tuple(STATUSES[status] for status in fits.status) == expected_statuses
    assert list(np.isfinite(fits.high[:, 0])) == [status in ("ok", "flat", "reversed") for status in expected_statuses]


@pytest.mark.parametrize(("position_count", "trial_count"), [(7, 1), (7, 10), (130, 2)])
def test_false_positive_rate_is_low_for_random_responses(position_count, trial_count):
    assert np.mean(simulate_guesser_statuses(500, position_count, trial_count) == OK) < 0.06


@pytest.mark.parametrize(("position_count", "trial_count"), [(11, 20), (7, 100)])
def test_false_positive_rate_is_low_for_overdispersed_random_responses(position_count, trial_count):
    assert np.mean(simulate_guesser_statuses(2000, position_count, trial_count, overdispersion=0.2) == OK) < 0.06


def test_wide_curve_is_not_fitted_as_steep_with_lapses():
    estimate = fit_counts(np.array([[0, 0, 0, 0, 4, 8, 7, 9, 10]]), 10, fit_only=True).estimate[0]
    assert estimate == pytest.approx([5.704, 4.515, 0, 0, 0], abs=0.005)


def test_limit_flags_mark_steep_outside_and_shallow_curves():
    upper = [[1, 5, 20, 50, 80, 95, 99], [0, 0, 0, 100, 100, 100, 100], [0, 0, 0, 0, 1, 6, 30], range(20, 81, 10)]
    flags = fit_counts(np.array(upper), 100, fit_only=True).at_limit
    assert [np.flatnonzero(flag).tolist() for flag in (flags.steep, flags.outside, flags.shallow)] == [[1], [2], [3]]


@pytest.mark.parametrize(("position_count", "trial_count"), [(11, 20), (130, 2)])
def test_p_fit_detects_nonmonotonic_rates_with_few_false_positives(position_count, trial_count):
    upper = simulate_cohort_counts(100, position_count, trial_count)[1]
    assert np.mean(fit_counts(upper, trial_count).p_fit < 0.05) < 0.1
    rate = np.interp(np.linspace(0, 1, position_count), [0, 0.2, 0.35, 0.55, 0.65, 0.8], [0, 0, 0.9, 0.9, 0.2, 1])
    upper = np.random.default_rng(0).binomial(trial_count, rate, (10, position_count))
    assert np.median(fit_counts(upper, trial_count).p_fit) < 0.01


@pytest.mark.parametrize(
    ("position", "upper", "message_pattern"),
    [([1, 3, 2], [0, 1, 2], "increasing"), ([1, 2, np.nan], [0, 1, 2], "finite"), ([1, 2, 3], [0, 0.5, 2], "integers")],
)
def test_invalid_arrays_raise_value_error(position, upper, message_pattern):
    with pytest.raises(ValueError, match=message_pattern):
        fit_case(build_curve_case("", position, upper, 2, 0.1))
