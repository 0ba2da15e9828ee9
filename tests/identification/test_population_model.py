"""Tests of the population model against plain Monte Carlo integration, finite differences and known truth."""

import numpy as np
import polars as pl
import pytest
from scipy.special import expit, logsumexp, ndtr, ndtri, softmax
from scipy.stats import qmc

import cpbatch
from conftest import assert_same_tables
from cpbatch import InputError, Reading, Settings
from cpbatch.experiments.identification.cohort.population import PopulationModel, Units
from cpbatch.experiments.identification.cohort.quadrature import UnitCounts
from cpbatch.numeric.parallel import ThreadPool
from labelling_cohorts import LabellingStudy

POSITIONS = np.linspace(-0.5, 0.5, 7)
# A typical curve, a step, a truncated curve, one label, and a guesser.
UPPER_COUNTS = np.array(
    [[0, 1, 2, 5, 9, 10, 9], [0, 0, 0, 0, 10, 10, 10], [0, 0, 1, 0, 1, 3, 5], [0] * 7, [5, 4, 6, 5, 3, 6, 5]]
)


def create_model(has_free_lapses, is_normal=False):
    unit_count = len(UPPER_COUNTS)
    columns = np.tile(POSITIONS, unit_count), UPPER_COUNTS.ravel(), 10 - UPPER_COUNTS.ravel()
    counts = UnitCounts(np.arange(unit_count + 1) * 7, *(column.astype(np.float32) for column in columns), is_normal)
    units = Units(counts, np.arange(unit_count), np.arange(unit_count) % 2, np.array([[1, -1.0], [1, 1]]), np.ones(2))
    return PopulationModel(units, has_free_lapses, ThreadPool())


def compute_gradient_and_curvature(model, coefficients):
    for _ in range(4):  # Each call refines the nodes.
        derivatives = model.compute_derivatives(coefficients)
    return model.sum_derivatives(derivatives)


def run_study(study, seed=0, **options):
    return cpbatch.run(
        study.simulate_counts(1, seed).drop("cohort"),
        Settings(compare="group", **options),
        reading=Reading(column=["n=n"]),
    )


def get_effect(result, measure, term="group"):
    return result.effects.row(by_predicate=(pl.col("measure") == measure) & (pl.col("term") == term), named=True)


@pytest.mark.parametrize("is_normal", [False, True])
def test_marginal_likelihood_and_gradient_match_monte_carlo_integration(is_normal):
    model = create_model(False, is_normal)
    mean, sd = np.array([-0.9, 0, -3, -3]), np.array([0.8, 0.3, 1, 1])
    derivatives = model.compute_derivatives(np.array([-0.9, 0, 0, 0, -3, -3, *np.log(sd)]))
    scores = ndtri(qmc.Sobol(4, rng=0).random(2**17))
    draws = mean + sd * scores
    log_width, location, left_logit, right_logit = draws.T[..., None]
    z, left, right = (POSITIONS - location) / np.exp(log_width), expit(left_logit) / 2, expit(right_logit) / 2
    rate = left + (1 - left - right) * (ndtr(3.2897 * z) if is_normal else expit(2 * np.log(19) * z))
    log_likelihood = np.log(rate) @ UPPER_COUNTS.T + np.log1p(-rate) @ (10 - UPPER_COUNTS).T
    expected = logsumexp(log_likelihood, axis=0, b=1 / len(draws))
    assert model.posteriors.log_likelihood == pytest.approx(expected, abs=0.03)
    expected_gradient = softmax(log_likelihood, axis=0).T @ np.hstack([scores / sd, scores**2 - 1])
    assert derivatives.gradient[:, :8] == pytest.approx(expected_gradient, rel=0.02, abs=0.1)


def test_curvature_with_guessers_matches_finite_differences_of_gradient():
    model = create_model(True)
    start = np.array([-0.9, 0.1, 0, 0.05, -3, 0.2, -3, 0, *np.log([0.8, 0.3, 1, 1]), -2])
    expected = [
        compute_gradient_and_curvature(model, start - step)[0] - compute_gradient_and_curvature(model, start + step)[0]
        for step in 0.01 * np.eye(len(start))
    ]
    assert compute_gradient_and_curvature(model, start)[1] == pytest.approx(
        np.array(expected) / 0.02, rel=0.05, abs=0.2
    )


def test_boundary_beyond_continuum_is_recovered_from_all_listeners():
    result = run_study(LabellingStudy(listeners=(80, 80), location=(7, 9.5)))
    assert result.means["location"].to_list() == pytest.approx([7, 9.5], abs=0.25)
    assert result.means["width"].to_list() == pytest.approx([3, 3], rel=0.15)
    assert result.means["listeners"].to_list() == [80, 80]
    assert get_effect(result, "location")["estimate"] == pytest.approx(np.diff(result.means["location"])[0])


def test_lapse_difference_is_attributed_to_lapses_and_not_width():
    result = run_study(LabellingStudy(listeners=(60, 60), lapses=((0.02, 0.02), (0.1, 0.1))))
    assert result.means["lapse"].to_list() == pytest.approx([0.02, 0.1], abs=0.015)
    assert get_effect(result, "consistency")["p_adjusted"] < 0.01
    assert get_effect(result, "lapse")["p_value"] < 0.001 < 0.05 < get_effect(result, "width")["p_value"]


def test_one_sided_lapses_are_not_reported_as_shift():
    result = run_study(LabellingStudy(listeners=(80, 80), lapses=((0.02, 0.02), (0.15, 0.02))))
    assert set(result.means["location_lapses"]) == {"free"}
    assert get_effect(result, "location")["p_value"] > 0.05


def test_width_excludes_guessers():
    means = run_study(LabellingStudy(listeners=(60, 60), guessers=0.25)).means
    assert means["width"].to_list() == pytest.approx([3, 3], rel=0.15)
    assert means["guessers"].to_list() == pytest.approx([0.25, 0.25], abs=0.12)


def test_item_variance_widens_standard_error():
    study = LabellingStudy(trials=(5, 5), words=4, word_sd=0.6, is_within=True)
    counts = study.simulate_counts(1, 0).drop("cohort")
    with_items, without_items = (
        get_effect(
            cpbatch.run(table, Settings(compare="group", item=item), reading=Reading(column=["n=n"])), "location"
        )
        for table, item in ((counts, "word"), (counts.drop("word"), None))
    )
    assert with_items["estimate"] == pytest.approx(without_items["estimate"], abs=0.01)
    assert with_items["se"] > 2 * without_items["se"]
    assert with_items["df"] < 10


def test_within_listener_covariate_gives_trading_relation():
    rng, (listener, cue, position) = np.random.default_rng(0), np.indices((30, 40, 9)).reshape(3, -1)
    location = 3 + 0.05 * cue + rng.normal(0, 0.5, 30)[listener]
    response = np.where(rng.random(len(cue)) < expit(2 * (position - location)), "p", "b")
    trials = pl.DataFrame({"listener": listener, "cue": cue, "position": position, "response": response})
    result = cpbatch.run(trials, Settings(covariate="cue"))
    assert get_effect(result, "location", "cue")["estimate"] == pytest.approx(0.05, abs=0.006)
    assert result.fits.equals(cpbatch.run(trials.drop("cue")).fits)


def test_group_tables_are_independent_of_jobs_and_row_order():
    counts = LabellingStudy(listeners=(110, 110), age_difference=1).simulate_counts(1, 0).drop("cohort")
    settings = Settings(compare="group", covariate="age")
    shuffled = counts.sample(fraction=1, shuffle=True, seed=0)
    assert_same_tables(cpbatch.run(shuffled, settings, jobs=2), cpbatch.run(counts, settings, jobs=1))


def test_flat_group_with_response_bias_has_no_location():
    result = run_study(LabellingStudy(width=(3, 1e6), lapses=((0.02, 0.02), (0.3, 0))))
    assert result.means["location"].to_list() == [pytest.approx(5, abs=0.3), None]
    assert get_effect(result, "location")["p_value"] is None
    assert get_effect(result, "consistency")["p_adjusted"] < 0.001
    assert "hardly depend on position" in result.summary(verbose=False).replace("\n", " ")


def test_identical_step_functions_give_interval_of_nonzero_width():
    study = LabellingStudy(location=(4.5, 4.5), width=(0.001, 0.001), location_sd=0, lapses=((0, 0), (0, 0)))
    means = run_study(study).means
    assert (means["location_high"] - means["location_low"] > 0.2).all()


def test_column_given_as_factor_and_covariate_raises_input_error():
    counts = LabellingStudy().simulate_counts(1, 0).with_columns(group=(pl.col("group") == "b").cast(int))
    with pytest.raises(InputError, match="also given to `compare`"):
        cpbatch.run(counts, Settings(compare="group", covariate="group"))


def test_fit_converges_when_few_listeners_have_high_lapse_rates():
    lapses = ((0.001, 0.001), (0.4, 0.001))
    counts = LabellingStudy(listeners=(380, 20), lapses=lapses).simulate_counts(1, 0).drop("cohort", "group")
    means = cpbatch.run(counts).means
    assert means["converged"].item()
    assert means["location"].item() == pytest.approx(5, abs=0.1)
