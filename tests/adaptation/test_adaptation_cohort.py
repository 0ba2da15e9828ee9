"""Tests of the median-listener fit and the generalisation test."""

from pathlib import Path

import numpy as np
import polars as pl
import pytest
from scipy import stats

import adaptation_cohort_validation as validation
import cpbatch
from cpbatch.experiments.adaptation import analysis
from cpbatch.experiments.adaptation.inference.median_listener import GridAxis, HierarchicalModel
from cpbatch.experiments.adaptation.power import estimate_pilot_parameters

TRIALS = cpbatch.simulate_adaptation(24, blocks=3, lapse=0.2, listener_sd=0.5, seed=5).trials


def flatten_summary(result):
    """Return the summary of `result` with whitespace collapsed to single spaces."""
    return " ".join(result.summary().split())


@pytest.fixture(scope="module")
def result():
    return cpbatch.run(TRIALS)


def test_normal_likelihoods_give_student_t_interval():
    """With normal errors of known SD, the fit reduces to the sample mean and its t interval."""
    sample, error_sd = np.random.default_rng(0).normal([0.5, -0.3, 0], [0.7, 0.6, 0.8], (20, 3)), 0.3
    axes = [GridAxis(-6, 6, 0, 0.7, 27)] * 3
    nodes = np.stack(np.meshgrid(*(axis.nodes for axis in axes), indexing="ij"), axis=-1)
    point, intervals = HierarchicalModel(
        axes, -((nodes - sample[:, None, None, None]) ** 2).sum(-1) / (2 * error_sd**2)
    ).fit_parameters()
    np.testing.assert_allclose(point[:3], sample.mean(axis=0), atol=0.02)
    np.testing.assert_allclose(point[3:], sample.var(axis=0) - error_sd**2, atol=0.03)
    np.testing.assert_allclose(intervals.T, stats.ttest_1samp(sample, 0).confidence_interval(), atol=0.02)


def test_median_intervals_cover_true_values_for_heterogeneous_listeners():
    fits = validation.fit_median_listeners(validation.simulate_cohorts(10, 0, listener_sd=1))
    assert np.mean(validation.compute_coverage(fits)) >= 0.85
    np.testing.assert_allclose(fits.select(pl.col("^.*_sd$").median()).row(0), 1, atol=0.3)


def test_median_intervals_match_pooled_intervals_for_homogeneous_listeners():
    """With 70 blocks, each listener's likelihood is narrower than a cell of the initial grid."""
    trials = cpbatch.simulate_adaptation(blocks=70, seed=3).trials
    median_fits, pooled_fits = (
        validation.fit_median_listeners([trials]),
        validation.fit_trials(trials, models=["covariance"]),
    )
    bound_columns = [name + suffix for name in ("noise", "lapse", "bias") for suffix in ("_low", "_high")]
    np.testing.assert_allclose(median_fits.select(bound_columns), pooled_fits.select(bound_columns), rtol=0.04)


def test_vot_preference_is_not_reported_as_generalisation():
    cohorts = [
        validation.simulate_without_adaptation(name, seed, 24, 2)
        for name in validation.VOT_PREFERENCES
        for seed in range(5)
    ]
    rejections = validation.run_cohort_tests(cohorts).drop("cohort", "test_stop")
    assert max(rejections.mean().row(0)) <= 0.12


def test_summary_and_report_start_with_generalisation_result(result, tmp_path):
    assert result.cohort.select("test_stop", "listeners", "generalised").rows() == [("p", 12, True), ("k", 12, True)]
    paragraphs = result.summary().split("\n\n")
    assert paragraphs[1].startswith("Listeners generalised to /p/")
    assert paragraphs[2].startswith("Listeners generalised to /k/")
    cpbatch.write_report(result, tmp_path / "report.html")
    html = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert html.index("Listeners generalised to /k/") < html.index("pooled BIC") < html.index("The median listener")


def test_cohort_table_is_unchanged_without_condition_column(result):
    assert cpbatch.run(TRIALS.drop("condition")).cohort.equals(result.cohort)


@pytest.mark.parametrize(
    ("trials", "generalised", "expected_text"),
    [
        (TRIALS.with_columns(response=3 - pl.col("response")), False, "chose tokens unlike the talker's"),
        (validation.simulate_without_adaptation("all like long VOTs", 0, 24, 2), False, "no evidence that listeners"),
        (TRIALS.filter(condition="long"), None, "every listener heard a talker with long VOTs"),
        (TRIALS.filter(pl.col("listener") < "sim05"), None, "two listeners or more in each condition"),
        (TRIALS.with_columns(stop=pl.lit("p")), None, "before this one had"),
    ],
)
def test_summary_explains_negative_and_undefined_generalisation_results(trials, generalised, expected_text):
    result = cpbatch.run(trials)
    assert set(result.cohort["generalised"]) == {generalised}
    assert expected_text in flatten_summary(result)


def test_listener_sampling_affects_median_fit_but_not_generalisation_test(result, monkeypatch):
    monkeypatch.setattr(analysis, "MAX_FIT_LISTENERS", 8)
    sampled_cohort = cpbatch.run(TRIALS).cohort
    assert sampled_cohort["listeners"].to_list() == [8, 8]
    assert sampled_cohort["p_value"].equals(result.cohort["p_value"])
    assert not sampled_cohort["bias"].equals(result.cohort["bias"])


def test_pilot_parameters_use_median_listener_and_listener_sd(result):
    parameters = estimate_pilot_parameters(result)
    assert parameters["lapse"] == result.cohort["lapse"].mean() and parameters["listener_sd"] > 0


def test_legacy_results_omit_confounded_tests(tmp_path):
    legacy_result = cpbatch.load(Path(__file__).parents[1] / "data" / "format-1-adaptation")
    assert legacy_result.cohort.is_empty() and "p_both" in legacy_result.rank_order.columns
    assert "Run the analysis again" in flatten_summary(legacy_result)
    assert "a token was chosen" not in flatten_summary(legacy_result)
    cpbatch.write_report(legacy_result, tmp_path / "report.html")
    assert "Run the analysis again" in (tmp_path / "report.html").read_text(encoding="utf-8")
