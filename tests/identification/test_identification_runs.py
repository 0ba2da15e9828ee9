"""End-to-end identification tests: parameter recovery, statuses and group tables."""

import numpy as np
import polars as pl
import pytest
from scipy import stats

import cpbatch
from conftest import assert_same_tables
from cpbatch import InputError, Reading, Settings
from identification_validation import PUBLISHED_CASES

COHORT = cpbatch.simulate_identification(24, seed=2)
LISTENER_NUMBER = pl.col("listener").str.slice(3).cast(int)
IS_P = pl.col("response") == "p"


@pytest.fixture(scope="module")
def cohort_result():
    return cpbatch.run(COHORT.trials)


@pytest.mark.parametrize(("curve", "expected"), PUBLISHED_CASES)
def test_sigmoid_and_min_width_settings_reproduce_published_estimates(curve, expected):
    counts = pl.DataFrame({"listener": "a", "position": curve["position"], "k": curve["upper"], "n": 10})
    result = cpbatch.run(counts, Settings(sigmoid=curve["sigmoid"], min_width=curve["min_width"]))
    assert result.fits.select("location", "width").row(0) == pytest.approx(expected, rel=0.003)


def test_three_labels_produce_two_boundaries():
    cohort = cpbatch.simulate_identification(20, positions=13, repetitions=100, labels="g,b,d", overdispersion=0.05)
    result = cpbatch.run(cohort.trials)
    fits, truth = result.fits, cohort.truth
    assert fits.select("boundary", "lower_label", "upper_label").rows() == [(1, "g", "b"), (2, "b", "d")] * 20
    for name in ("location", "width", "slope"):
        assert ((fits[f"{name}_low"] < truth[name]) & (truth[name] < fits[f"{name}_high"])).mean() >= 0.85
    cells = result.curves.group_by("listener", "position").agg(pl.col("fit", "n").sum(), pl.col("total").first())
    assert cells["fit"].to_numpy() == pytest.approx(1) and (cells["n"] == cells["total"]).all()
    assert (result.curves["fit"] - result.curves["n"] / 100).abs().mean() < 0.03


def test_means_include_every_status_except_reversed(cohort_result):
    listener_trials = COHORT.trials.filter(listener="sim01")
    trials_by_status = {
        "one label": listener_trials.with_columns(response=pl.lit("b")),
        "flat": listener_trials.with_columns(response=pl.Series(["b", "p"] * 45)),
        "reversed": listener_trials.with_columns(pl.col("response").replace({"b": "p", "p": "b"})),
        "too few positions": listener_trials.filter(pl.col("position").is_in([1.0, 9.0])),
    }
    extended_result = cpbatch.run(
        pl.concat(
            [COHORT.trials, *(rows.with_columns(listener=pl.lit(name)) for name, rows in trials_by_status.items())]
        )
    )
    excluded_listeners = extended_result.listeners.filter(pl.col("status") != "ok")
    assert (
        excluded_listeners["listener"].to_list() == excluded_listeners["status"].to_list() == sorted(trials_by_status)
    )
    assert extended_result.means.select("listeners", "left_out").row(0) == (27, 1)
    with_reversed = cpbatch.run(
        pl.concat([COHORT.trials, trials_by_status["reversed"].with_columns(listener=pl.lit("reversed"))])
    )
    assert with_reversed.means.drop("left_out").equals(cohort_result.means.drop("left_out"))
    assert with_reversed.mean_curves.equals(cohort_result.mean_curves)
    assert "For 27 of the 28 listeners" in extended_result.summary()
    for status in trials_by_status:
        assert status in extended_result._repr_html_()


def test_group_means_match_true_parameters(cohort_result):
    mean, true_location = cohort_result.means.row(0, named=True), COHORT.truth["location"]
    t_interval = stats.ttest_1samp(cohort_result.fits["location"], 0).confidence_interval()
    assert mean["location"] == pytest.approx(np.mean(t_interval), abs=0.05)
    assert mean["location_high"] - mean["location_low"] == pytest.approx(np.ptp(t_interval), rel=0.25)
    assert mean["location_low"] < true_location.mean() < mean["location_high"]
    assert mean["location_sd"] == pytest.approx(true_location.std(), rel=0.25)
    assert mean["width_low"] < np.exp(COHORT.truth["width"].log().mean()) < mean["width_high"]
    proportions = COHORT.trials.group_by("position").agg(IS_P.mean()).sort("position")["response"]
    assert cohort_result.mean_curves.filter(label="p")["proportion"].to_numpy() == pytest.approx(proportions)


def test_results_are_independent_of_jobs_and_row_order(cohort_result):
    assert_same_tables(cpbatch.run(COHORT.trials.sample(fraction=1, shuffle=True, seed=1), jobs=1), cohort_result)
    fit_only_result = cpbatch.run(COHORT.trials, Settings(fit_only=True))
    assert fit_only_result.fits.select("location", "width", "status").equals(
        cohort_result.fits.select("location", "width", "status")
    )
    assert fit_only_result.fits["location_low"].count() == 0 and fit_only_result.means.is_empty()
    assert "24 simulated listeners" in fit_only_result.summary()


def test_groups_with_unequal_position_ranges_are_compared():
    group_index = LISTENER_NUMBER % 2
    trials = COHORT.trials.with_columns(group=group_index, position=10 * pl.col("position") + 5 * group_index)
    result = cpbatch.run(trials, Settings(compare="group"))
    assert result.means["group"].to_list() == [0, 1]
    assert result.comparisons.filter(measure="width").select("mean_a", "mean_b").row(0) == pytest.approx(
        result.means["width"].log()
    )
    assert "heard different stretches" in result.summary() and "proportion of “p”" not in result.summary()
    assert {"means", "comparison", "curves", "boundaries"} <= set(result.figures())


def test_label_order_is_recorded_and_overridden_by_labels_option(tmp_path):
    cpbatch.run_to_folder(COHORT.trials, tmp_path, report=False)
    assert cpbatch.load(tmp_path).record.settings.label_orders == (("", ("b", "p")),)
    assert set(cpbatch.run(COHORT.trials, reading=Reading(labels="p,b")).listeners["status"]) == {"reversed"}
    with pytest.raises(InputError, match="logistic or normal"):
        Settings(sigmoid="weibull")


def test_two_positions_are_reported_as_insufficient_data():
    summary = cpbatch.run(COHORT.trials.filter(pl.col("position").is_in([1.0, 9.0]))).summary()
    assert "No listener heard enough positions" in summary
    assert "No listener shows" not in summary
