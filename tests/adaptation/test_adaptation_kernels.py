"""Tests of the belief update and choice probability against reference implementations and Monte Carlo estimates."""

import re

import numba
import numpy as np
import pytest
from scipy.special import expit

import adaptation_reference as reference
import cpbatch
from cpbatch.experiments.adaptation.model import ChoiceTarget, compute_choice_probability
from cpbatch.experiments.adaptation.population import ENGLISH_POPULATIONS
from cpbatch.numeric.simd import broadcast, get_lane, sin_2pi


@numba.njit(error_model="numpy")
def compute_choice_probabilities(cases):
    q = np.empty(len(cases))
    for n, (vot1, vot2, m, v, percept_variance, noise) in enumerate(cases):
        target = ChoiceTarget(broadcast(m), broadcast(v), broadcast(percept_variance), broadcast(noise))
        q[n] = get_lane(compute_choice_probability(vot1, vot2, target), 0)
    return q


@numba.njit(error_model="numpy")
def compute_sines(turns):
    return np.array([get_lane(sin_2pi(broadcast(x)), 0) for x in turns])


def test_sine_error_is_within_tolerance():
    turns = np.linspace(-40, 40, 200_001, dtype=np.float32).astype(float)
    assert np.abs(compute_sines(turns) - np.sin(2 * np.pi * turns)).max() < 1e-6


@pytest.mark.parametrize(("scale", "noise"), [("ms", 0), ("ms", 30), ("ms", 200), ("log", 0.3)])
@pytest.mark.parametrize("token_count", [0, 1, 400])
def test_sequential_update_matches_batch_posterior(scale, noise, token_count):
    rng = np.random.default_rng(token_count)
    stops, vots = rng.integers(0, 3, token_count), rng.gamma(20, 5, token_count)
    belief = cpbatch.belief_after(zip(np.array(list("ptk"))[stops], vots, strict=True), noise=noise, vot_scale=scale)
    expected = reference.compute_posterior(
        ENGLISH_POPULATIONS[scale], stops, np.log(vots) if scale == "log" else vots, noise
    )
    for actual_array, expected_array in zip(
        (belief.mean, belief.covariance, belief.percept_covariance), expected, strict=True
    ):
        np.testing.assert_allclose(actual_array, expected_array, rtol=1e-9, atol=1e-12)


def test_exposure_to_two_stops_updates_belief_about_third():
    prior, posterior = (cpbatch.belief_after([("p", 120), ("T", 130)] * n, noise=30).table for n in (0, 27))
    assert prior["mean"].to_list() == [88.76, 98.46, 99.59]
    assert posterior["mean"][2] > 120
    assert posterior["sd"][2] < prior["sd"][2] / 2


@pytest.mark.parametrize(
    ("tokens", "options", "message"),
    [
        ([("b", 10)], {}, "the stop 'b' is not in the population"),
        ([("p", 90), ("p", 0.09)], {}, "row 2.*in seconds"),
        ([("p", -5)], {"vot_scale": "log"}, "no logarithm"),
        ([90], {}, "pairs of a stop and its VOT"),
        ([("p", float("nan"))], {}, "not a VOT"),
        ([], {"noise": -1}, "noise is -1"),
    ],
)
def test_belief_after_rejects_invalid_arguments(tokens, options, message):
    with pytest.raises(cpbatch.InputError) as error:
        cpbatch.belief_after(tokens, **{"noise": 1, **options})
    assert re.search(message, error.value.command_message)


@pytest.mark.parametrize(("scale", "within_sd"), [("ms", 16.6), ("ms", 4), ("log", 0.174)])
def test_choice_probability_matches_quadrature_across_parameter_range(scale, within_sd):
    rng, case_count = np.random.default_rng(1), 150
    vot1, vot2, m = (np.log if scale == "log" else np.asarray)(rng.uniform(1, 300, (3, case_count)))
    vot2[::3] = vot1[::3] + within_sd * rng.normal(size=case_count // 3)
    noise = np.exp(rng.uniform(*np.log(reference.NOISE_LIMITS[scale]), case_count))
    cases = np.c_[vot1, vot2, m, within_sd**2 + noise**2, noise**2 * rng.choice([0, 0.02, 1, 4], case_count), noise]
    expected = [reference.integrate_choice_probability(*case, node_counts=(801, 301))[0] for case in cases]
    assert np.abs(compute_choice_probabilities(cases) - expected).max() < 5e-6


@pytest.mark.parametrize("noise", [5, 30, 120])
def test_choice_probability_matches_monte_carlo_estimate(noise):
    """Each simulated listener samples the percepts, updates token by token, and applies the poster's choice rule."""
    rng, listener_count, population = np.random.default_rng(noise), 1_000_000, ENGLISH_POPULATIONS["ms"]
    tokens, c = [("p", 110.0), ("t", 131.0), ("p", 96.0)], 2
    mean, covariance = np.tile(np.c_[list(population.mean)], listener_count), np.array(population.covariance)
    for stop, vot in tokens:
        j = population.stops.index(stop)
        gain = covariance[:, j] / (covariance[j, j] + population.within[j] ** 2 + noise**2)
        mean += gain[:, None] * (rng.normal(vot, noise, listener_count) - mean[j])
        covariance -= np.outer(gain, covariance[j])
    v = covariance[c, c] + population.within[c] ** 2 + noise**2
    belief = cpbatch.belief_after(tokens, noise=noise)
    for vot1, vot2 in ((120, 65), (90, 140)):
        first_log_density, second_log_density = (
            -((rng.normal(vot, noise, listener_count) - mean[c]) ** 2) / (2 * v) for vot in (vot1, vot2)
        )
        case = [vot1, vot2, belief.mean[c], v, belief.percept_covariance[c, c], noise]
        assert compute_choice_probabilities(np.array([case], float))[0] == pytest.approx(
            expit(first_log_density - second_log_density).mean(), abs=0.001
        )
