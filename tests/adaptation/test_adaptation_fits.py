"""Tests of the fits and their intervals against NumPy, SciPy and simulated parameters."""

import numpy as np
import polars as pl
import pytest

import adaptation_validation as validation
import cpbatch
from adaptation_reference import NOISE_LIMITS, PARAMETER_LIMITS, ReferenceResponses
from adaptation_validation import PROFILE_CUTOFF, fit_trials
from cpbatch.experiments.adaptation.analysis import prepare_settings
from cpbatch.experiments.adaptation.fitting.fits import fit_models
from cpbatch.experiments.adaptation.input.trials import (
    FIRST_COUNT,
    SECOND_COUNT,
    accumulate_exposure,
    select_test_trials,
)
from cpbatch.experiments.adaptation.model import MODEL_PARAMETERS
from cpbatch.numeric.parallel import ThreadPool


@pytest.mark.parametrize("scale", ["ms", "log"])
def test_fits_match_reference_likelihood_and_scipy_optimum(scale):
    trials = validation.simulate_mixed_listeners(11, 1, scale, blocks=2).filter(
        pl.col("listener").is_in(["1", "2", "10"])
    )
    likelihood_errors, scipy_gains = validation.compare_with_reference(trials, scale, start_count=1)
    assert len(likelihood_errors) == 3 * len(MODEL_PARAMETERS)
    assert likelihood_errors.max() < 0.001
    assert scipy_gains.max() < 0.01


def test_pooled_fits_of_unbalanced_design_match_reference():
    """Test trials precede and interleave with exposure, exposure includes the test stop, and trial counts differ."""
    trials = cpbatch.simulate_adaptation(2, blocks=1, lapse=0.2, seed=2).trials
    trials = trials.with_columns(
        trial=pl.Series(np.random.default_rng(2).permutation(trials.height)),
        stop=pl.when(phase="exposure", trial=pl.col("trial") // 5 * 5).then(pl.lit("p")).otherwise("stop"),
    )[:-5].sort("listener", "trial")
    responses = ReferenceResponses(trials, "p")
    for fit in fit_trials(trials).iter_rows(named=True):
        assert fit["log_likelihood"] == pytest.approx(responses.compute_log_likelihood(fit), abs=0.001)
        assert fit["bic"] == pytest.approx(len(MODEL_PARAMETERS[fit["model"]]) * np.log(49) - 2 * fit["log_likelihood"])


def test_random_restarts_do_not_improve_log_likelihood():
    assert validation.compute_restart_gains(validation.simulate_mixed_listeners(24, 3), "ms", 32).max() < 0.01


@pytest.mark.parametrize("model", ["guessing", "rank", "covariance", "preference"])
def test_profile_likelihood_equals_cutoff_at_interval_bounds(model):
    trials = cpbatch.simulate_adaptation(2, model=model, noise=10, lapse=0.2, blocks=3, seed=4).trials
    fit, responses, interior_bound_count = (
        fit_trials(trials, models=[model]).row(0, named=True),
        ReferenceResponses(trials, "p"),
        0,
    )
    for name in MODEL_PARAMETERS[model]:
        for bound in (fit[f"{name}_low"], fit[f"{name}_high"]):
            if model == "guessing":
                profile_value = responses.compute_log_likelihood({**fit, name: bound})
            else:
                profile_value = responses.maximise_with_scipy(fit, 0, np.random.default_rng(0), **{name: bound})
            assert fit["log_likelihood"] - profile_value < PROFILE_CUTOFF + 0.01
            if bound not in {**PARAMETER_LIMITS, "noise": NOISE_LIMITS["ms"]}[name]:
                assert fit["log_likelihood"] - profile_value > PROFILE_CUTOFF - 0.01
                interior_bound_count += 1
    assert interior_bound_count >= len(MODEL_PARAMETERS[model])


def test_grid_points_outside_intervals_are_below_cutoff():
    assert (
        validation.compute_interval_excess(
            validation.simulate_mixed_listeners(8, 5, blocks=2), "covariance", noise_count=20
        ).max()
        < 0.01
    )


def test_intervals_cover_true_parameters():
    assert min(validation.estimate_coverage(60, 6)) >= 0.9


@pytest.mark.parametrize(("model", "expected_rate"), [("covariance", 1), ("guessing", 0), ("preference", 0)])
def test_bic_selects_covariance_model_only_for_covariance_data(model, expected_rate):
    assert (
        validation.compute_covariance_selection_rate(validation.simulate_bic_comparisons(model, 4, 7)) == expected_rate
    )


@pytest.mark.parametrize("model", MODEL_PARAMETERS)
def test_each_model_recovers_simulated_parameters(model):
    true_parameters = {"noise": 15, "lapse": 0.2, "bias": 0.7, "preferred_vot": 80}
    fits = fit_trials(cpbatch.simulate_adaptation(400, model=model, seed=8, **true_parameters).trials)
    for _, stop_fits in fits.group_by("test_stop"):
        true_model_fit = stop_fits.row(by_predicate=pl.col("model") == model, named=True)
        assert true_model_fit["bic"] < stop_fits["bic"].min() + 6
        for name in MODEL_PARAMETERS[model]:
            # An interval is about four standard errors wide.
            assert (
                abs(true_model_fit[name] - true_parameters[name])
                < true_model_fit[f"{name}_high"] - true_model_fit[f"{name}_low"]
                < max(1.5 * true_parameters[name], 0.5)
            )


def test_pooled_fit_precision_is_maintained_at_large_trial_counts():
    """Multiplying the response counts by k scales the log-likelihood by k, and narrow intervals by 1/√k."""

    settings = prepare_settings(cpbatch.Settings())
    test_trials = select_test_trials(
        accumulate_exposure(cpbatch.simulate_adaptation(noise=15, lapse=0.3).trials, settings)
    )
    base_fit, medium_fit, large_fit = (
        fit_models(
            test_trials.lazy().with_columns(pl.col(FIRST_COUNT, SECOND_COUNT) * k),
            pl.DataFrame({"test_stop": ["p"]}),
            settings,
            ThreadPool(),
            ["covariance"],
        ).row(0, named=True)
        for k in (1, 25, 400)
    )
    assert large_fit["log_likelihood"] == pytest.approx(400 * base_fit["log_likelihood"], abs=0.01)
    for name in MODEL_PARAMETERS["covariance"]:
        medium_width, large_width = (fit[f"{name}_high"] - fit[f"{name}_low"] for fit in (medium_fit, large_fit))
        assert medium_width / large_width == pytest.approx(4, rel=0.02)
