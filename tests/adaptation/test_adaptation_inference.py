"""Tests of the regressions against lme4, and of signal detection and rank order against direct calculations."""

import os
import subprocess
import sys
from pathlib import Path

import glmm
import numpy as np
import polars as pl
import pytest
from scipy import stats

import adaptation_reference as reference
import cpbatch
from cpbatch.experiments.adaptation import analysis
from cpbatch.experiments.adaptation.inference import regression

DATA_DIRECTORY = Path(__file__).parent / "data"


@pytest.fixture(scope="module", params=["homogeneous", "heterogeneous", "low-noise"])
def named_result(request):
    return request.param, cpbatch.run(pl.read_csv(DATA_DIRECTORY / f"cohort-{request.param}.csv.gz"))


def test_regression_matches_lme4(named_result):
    name, result = named_result
    expected, keys = pl.read_csv(DATA_DIRECTORY / "lme4.csv").filter(cohort=name), ["test_stop", "blocks", "predictor"]
    actual = result.regression
    assert actual.select(*keys, "term", "singular").equals(expected.select(*keys, "term", "singular"))
    assert actual["singular"].all() == (name == "homogeneous")
    assert actual["converged"].all()
    # Slopes per ms are small, so compare them per 100 ms.
    unit = np.where((actual["predictor"] == "difference") & actual["term"].str.contains("vot"), 100, 1)
    np.testing.assert_allclose(actual["estimate"] * unit, expected["estimate"] * unit, atol=0.002)
    np.testing.assert_allclose(actual["se"], expected["se"], rtol=0.02)
    np.testing.assert_allclose(actual["log_likelihood"], expected["log_likelihood"], atol=0.01, rtol=0)
    np.testing.assert_allclose(actual["bic"], expected["bic"], atol=0.02, rtol=0)
    np.testing.assert_allclose(actual["p_value"], 2 * stats.norm.sf((actual["estimate"] / actual["se"]).abs()))
    for grouping in ("listener", "word"):
        sds = result.random_effects.filter(grouping=grouping, term="intercept")["sd"]
        np.testing.assert_allclose(sds, expected.filter(term="intercept")[f"{grouping}_sd"], atol=0.005)
    assert ("Singular:" in result.summary()) == actual["singular"].any()
    assert "Not converged" not in result.summary()


def test_regressions_are_independent_of_process_count_and_batch_size(monkeypatch):
    trials = cpbatch.simulate_adaptation(24, blocks=3, listener_sd=0.5).trials
    trials, settings = trials.with_columns(late=pl.col("listener") > "sim12"), cpbatch.Settings(by=("late",))
    serial_result = cpbatch.run(trials, settings, jobs=1)
    monkeypatch.setattr(regression, "_RESPONSES_PER_PROCESS", 1)
    monkeypatch.setattr(analysis, "_RESPONSES_PER_SCAN", 1000)
    parallel_result = cpbatch.run(trials, settings, jobs=2)
    assert serial_result.regression.height == 2 * 2 * 4 * 4
    assert parallel_result.regression.equals(serial_result.regression)
    assert parallel_result.random_effects.equals(serial_result.random_effects)


@pytest.mark.skipif(os.name != "posix", reason="Workers poll their parent process only on POSIX.")
def test_workers_exit_when_parent_process_is_killed():
    script = (
        "import os, time; from cpbatch.stats.mixed_model import map_in_processes;"
        "parent_pid = os.getpid(); map_in_processes(lambda: (os.kill(parent_pid, 9), time.sleep(100)), [()], 2)"
    )
    # The workers inherit the output pipes, so `run` returns only after they exit.
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=60, check=False).returncode == -9


def test_detection_measures_and_t_tests_match_scipy(named_result):
    _, result = named_result
    for listener in result.listeners.head(4).iter_rows(named=True):
        test_trials = result.input.filter(listener=listener["listener"], phase="test")
        vot1, vot2, response = test_trials.select("vot1", "vot2", "response").to_numpy().T
        is_signal, is_noise = (vot1 > vot2, vot1 < vot2)[:: 1 if listener["condition"] == "long" else -1]
        hit_z, false_alarm_z = (
            stats.norm.ppf((sum(response[mask] == 1) + 0.5) / (sum(mask) + 1)) for mask in (is_signal, is_noise)
        )
        assert listener["d_prime"] == pytest.approx(hit_z - false_alarm_z)
        assert listener["d_prime_2ifc"] == pytest.approx((hit_z - false_alarm_z) / np.sqrt(2))
        assert listener["criterion"] == pytest.approx(-(hit_z + false_alarm_z) / 2)
        assert listener["log_beta"] == pytest.approx(stats.norm.logpdf(hit_z) - stats.norm.logpdf(false_alarm_z))
        assert listener["log_odds_first"] == pytest.approx(
            np.log((sum(response == 1) + 0.5) / (sum(response == 2) + 0.5))
        )
    assert result.detection.height == 6 * 5
    for test_row in result.detection.iter_rows(named=True):
        stop_listeners = result.listeners.filter(test_stop=test_row["test_stop"])
        values = {
            name: stop_listeners.filter(condition=name)[test_row["measure"]].to_numpy() for name in ("long", "short")
        }
        if test_row["condition"] == "both":
            expected = stats.ttest_ind(values["long"], -values["short"], equal_var=False)
        elif test_row["measure"] in ("criterion", "log_odds_first"):
            expected = stats.ttest_1samp(values[test_row["condition"]], 0)
        else:
            assert test_row["mean"] == pytest.approx(values[test_row["condition"]].mean())
            assert test_row["p_value"] is None
            continue
        assert (test_row["t"], test_row["p_value"], test_row["df"]) == pytest.approx((*expected, expected.df))


def test_generalisation_test_matches_scipy_welch_test(named_result):
    _, result = named_result
    chose_longer = (pl.col("vot1") > pl.col("vot2")) == (pl.col("response") == 1)
    for row in result.cohort.iter_rows(named=True):
        test_trials = result.input.filter(pl.col("vot1") != pl.col("vot2"), stop=row["test_stop"])
        proportions = test_trials.group_by("listener", "condition").agg(share=chose_longer.mean())
        long_rates, short_rates = (proportions.filter(condition=name)["share"].to_numpy() for name in ("long", "short"))
        assert (row["longer_after_long"], row["longer_after_short"]) == pytest.approx(
            (long_rates.mean(), short_rates.mean())
        )
        assert (row["t"], row["p_value"]) == pytest.approx(
            tuple(stats.ttest_ind(long_rates, short_rates, equal_var=False))
        )


def test_rank_order_counts_match_reference(named_result):
    _, result = named_result
    assert result.rank_order.height == 6
    for row in result.rank_order.filter(pl.col("condition") != "both").iter_rows(named=True):
        responses = reference.ReferenceResponses(result.input.filter(condition=row["condition"]), row["test_stop"])
        is_first_in_order, is_second_in_order = np.hstack(
            [
                [reference.is_order_preserved(vot, responses.c, stops, vots) for vot in pair]
                for stops, vots, *pair, _ in responses.blocks
            ]
        )
        both_count, one_count, chosen_count = (
            sum(is_first_in_order & is_second_in_order),
            sum(is_first_in_order ^ is_second_in_order),
            sum((is_first_in_order ^ is_second_in_order) & (responses.chose_first == is_first_in_order)),
        )
        assert [row[name] for name in ("both", "one", "neither")] == [
            both_count,
            one_count,
            sum(~is_first_in_order & ~is_second_in_order),
        ]
        assert row["chose_keeper"] == chosen_count and row["p_choice"] is None


def test_rank_order_test_detects_simulated_rank_model():
    """With lapse 0, P(choice) is 1 if only that token preserves the order and ½ if both do: a contrast of 0.5."""
    contrasts = cpbatch.run(cpbatch.simulate_adaptation(24, model="rank", lapse=0).trials).rank_order.filter(
        condition="both"
    )
    np.testing.assert_allclose(contrasts["estimate"], 0.5, atol=0.06)
    assert contrasts["listeners"].to_list() == [12, 12] and (contrasts["p_choice"] < 1e-4).all()


def test_glmm_warnings_appear_in_regression_table_and_summary(monkeypatch):
    def fit_with_warning(*arguments, fit=glmm.fit):
        fit_result = fit(*arguments)
        fit_result.warnings.append({"kind": "hessian_se_fallback", "title": "Simpler errors", "message": "Too small."})
        return fit_result

    trials = cpbatch.simulate_adaptation(8, blocks=2).trials
    assert "Warning from glmm" not in cpbatch.run(trials).summary()
    monkeypatch.setattr(glmm, "fit", fit_with_warning)
    result = cpbatch.run(trials)
    assert set(result.regression["warning"]) == {"Simpler errors. Too small."}
    assert "Simpler errors. Too small." in " ".join(result.summary().split())


def test_belief_table_matches_posterior_after_each_block(named_result):
    _, result = named_result
    for listener, stop in result.listeners.select("listener", "test_stop")[1:3].iter_rows():
        noise = result.models.filter(model="covariance", test_stop=stop)["noise"].item()
        exposure_tokens = result.input.filter(listener=listener, phase="exposure").select("stop", "vot").rows()
        for block in (1, 2):
            expected = cpbatch.belief_after(exposure_tokens[: 54 * block], noise=noise).table
            actual = result.beliefs.filter(listener=listener, block=block)
            np.testing.assert_allclose(actual.select("mean", "sd"), expected.select("mean", "sd"), rtol=1e-8)
