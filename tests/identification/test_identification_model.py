import math

import numpy as np
import pytest
from scipy import optimize, stats

from cpbatch.experiments.identification import model
from cpbatch.experiments.identification.benchmark import compute_loss_and_gradient
from synthetic_curves import simulate_counts

POSITIONS, UPPER_COUNTS = np.arange(1.0, 8), np.array([0.0, 3, 1, 9, 14, 20, 19])
parametrize_sigmoid = pytest.mark.parametrize("sigmoid", ["logistic", "normal"])


@parametrize_sigmoid
def test_width_spans_5_to_95_percent_between_asymptotes(sigmoid):
    p, q = model.compute_label_rates(np.array([-1e3, 2, 3, 4, 1e3]), np.array([3, 2, 0.1, 0.2, 0]), sigmoid)
    assert p == pytest.approx(0.1 + 0.7 * np.array([0, 0.05, 0.5, 0.95, 1]))
    assert p + q == pytest.approx(1)


def test_slope_equals_logistic_coefficient():
    p, q = model.compute_label_rates(np.array([4.0]), np.array([3, 2.5, 0, 0, 0]), "logistic")
    assert np.log(p / q) == pytest.approx(model.compute_slope(2.5))


@pytest.mark.parametrize("overdispersion", [0, 1e-6, 0.01, 0.4])
def test_likelihood_matches_scipy_beta_binomial(overdispersion):
    parameters = np.array([4.2, 3, 0.03, 0.01, overdispersion])
    p, q = model.compute_label_rates(POSITIONS, parameters, "logistic")
    if overdispersion < 1e-3:
        expected = stats.binom.logpmf(UPPER_COUNTS, 20, p)
    else:
        expected = stats.betabinom.logpmf(UPPER_COUNTS, 20, *(1 / overdispersion**2 - 1) * np.array([p, q]))
    log_coefficients = np.log([math.comb(20, int(k)) for k in UPPER_COUNTS])
    assert model.compute_log_likelihood(
        POSITIONS, UPPER_COUNTS, 20 - UPPER_COUNTS, parameters, "logistic"
    ) + log_coefficients == pytest.approx(expected)


def test_prior_is_half_at_ramp_midpoints_and_zero_at_bounds():
    def compute_density(location=4.0, width=3.0, lapse=0.0):
        return np.exp(model.compute_log_prior(np.array([location, width, lapse, 0, 0]), 1, 7, 0.5))

    assert [compute_density(location=x) for x in (-2, -0.5, 1, 7, 8.5, 10)] == pytest.approx([0, 0.5, 1, 1, 0.5, 0])
    assert [compute_density(width=w) for w in (0.5, 0.75, 1, 6, 12, 18)] == pytest.approx([0, 0.5, 1, 1, 0.5, 0])
    assert [compute_density(lapse=rate) for rate in (0.2, 0.51)] == pytest.approx([stats.beta.pdf(0.2, 1, 10) / 10, 0])


@parametrize_sigmoid
def test_rate_gradient_matches_finite_differences(sigmoid):
    parameters = np.array([4.2, 3, 0.03, 0.01, 0])
    finite_differences = optimize.approx_fprime(
        parameters, lambda trial_point: model.compute_label_rates(POSITIONS, trial_point, sigmoid)[0]
    )
    assert model.compute_rate_gradient(POSITIONS, parameters, sigmoid) == pytest.approx(
        finite_differences.T[:4], abs=1e-6
    )


@parametrize_sigmoid
@pytest.mark.parametrize("point", [(0.1, -1, 0.03, 0.01, 0.2), (-0.7, -2.6, 0.1, 0.3, 0.1), (0.6, 0.5, 0.1, 0.1, 0.5)])
def test_scipy_baseline_matches_model_posterior_and_numeric_gradient(sigmoid, point):
    curve_arrays = (POSITIONS - 4) / 6, UPPER_COUNTS, 20 - UPPER_COUNTS
    parameters = np.array([point[0], math.exp(point[1]), *point[2:]])
    loss, gradient = compute_loss_and_gradient(np.array(point), *curve_arrays, 0.05, sigmoid)
    prior = model.compute_log_prior(parameters, -0.5, 0.5, 0.05)
    assert -loss == pytest.approx(model.compute_log_likelihood(*curve_arrays, parameters, sigmoid).sum() + prior)
    finite_differences = optimize.approx_fprime(
        point, lambda trial_point: compute_loss_and_gradient(trial_point, *curve_arrays, 0.05, sigmoid)[0], 1e-7
    )
    assert gradient == pytest.approx(finite_differences, rel=1e-3, abs=1e-3)


@pytest.mark.parametrize("overdispersion", [0, 0.3])
def test_simulated_counts_match_model_mean_and_variance(overdispersion):
    truth = np.tile([4, 6, 0.05, 0.1, overdispersion], (20_000, 1))
    counts, (p, q) = (
        simulate_counts(truth, POSITIONS, 20, "normal", np.random.default_rng(0)),
        model.compute_label_rates(POSITIONS, truth[0], "normal"),
    )
    assert counts.mean(axis=0) == pytest.approx(20 * p, rel=0.04)
    assert counts.var(axis=0) == pytest.approx(20 * p * q * (1 + 19 * overdispersion**2), rel=0.07)
