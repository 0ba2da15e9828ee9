"""End-to-end tests of adaptation runs: the command line, the simulation, and invariances of the results."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import cpbatch
from cpbatch import InputError, Settings
from cpbatch.experiments.adaptation.benchmark.runner import AdaptationBenchmarkCase
from cpbatch.experiments.adaptation.experiment import EXPERIMENT
from cpbatch.experiments.adaptation.input.trials import describe_input
from cpbatch.experiments.adaptation.power import estimate_pilot_parameters
from cpbatch.experiments.adaptation.simulation import GAMMA_PARAMETERS
from cpbatch.experiments.adaptation.tables import TABLE_COLUMNS
from cpbatch.experiments.base import BenchmarkContext
from cpbatch.stats.comparisons import COMPARISON_TABLES

EXAMPLE_PATH = Path(__file__).parents[2] / "data" / "adaptation.parquet"
TRIALS = cpbatch.simulate_adaptation(12, blocks=2, listener_sd=0.5, seed=1).trials


@pytest.fixture(scope="module")
def result():
    return cpbatch.run(TRIALS, jobs=1)


def assert_tables_equal(expected, actual, table_names=TABLE_COLUMNS):
    for name in table_names:
        assert_frame_equal(getattr(expected, name), getattr(actual, name), check_exact=True)


def test_run_command_writes_tables_and_summary_for_example(run_cli, tmp_path):
    stdout = run_cli("run", EXAMPLE_PATH, "--verbose").stdout
    saved_result = cpbatch.load(tmp_path / "adaptation-results")
    assert stdout.strip() == saved_result.summary()
    assert "48 simulated listeners, 9,072 answered test trials" in stdout
    assert {
        file.stem for file in (tmp_path / "adaptation-results").glob("*.parquet")
    } == TABLE_COLUMNS.keys() - COMPARISON_TABLES
    assert (saved_result.models.height, saved_result.fits.height, saved_result.beliefs.height) == (
        16,
        48 * 8,
        48 * 7 * 3,
    )
    assert saved_result.regression.height == 8 * 4 and saved_result.left_out.is_empty()
    assert "For /p/ and /k/, the pooled BIC can't choose between" in stdout
    for fit in saved_result.models.iter_rows(named=True):
        assert f"{fit['bic']:.1f}" in stdout


def test_simulate_command_writes_trials_consistent_with_stimuli(run_cli, tmp_path):
    run_cli("simulate", "adaptation", "-o", "cohort.csv", "--listeners", 4, "--model", "rank", "--seed", 3)
    run_cli("simulate", "stimuli", "-o", "stimuli.csv", "--seed", 3)
    trials, true_parameters, stimuli = (
        pl.read_csv(tmp_path / f"{name}.csv") for name in ("cohort", "cohort-truth", "stimuli")
    )
    assert true_parameters.select("model", "noise", "lapse").rows() == [("rank", None, 0.5)] * 4
    assert stimuli["stimulus"].n_unique() == 162 and trials["simulated"].all()
    for listener, condition, stop in true_parameters.select("listener", "condition", "test_stop").iter_rows():
        block = trials.filter(listener=listener)[81:162]
        exposure_stimuli = stimuli.filter(pl.col("stop") != stop, length=condition)
        assert sorted(block[:54].select("word", "vot").rows()) == sorted(exposure_stimuli.select("word", "vot").rows())
        assert sorted([*block[54:]["vot1"], *block[54:]["vot2"]]) == sorted(stimuli.filter(stop=stop)["vot"])


def test_stimulus_vots_match_gamma_moments():
    stimuli = pl.concat(cpbatch.simulate_stimuli(seed) for seed in range(100))
    for length, gammas in GAMMA_PARAMETERS.items():
        for stop, (shape, scale) in zip("ptk", gammas, strict=True):
            vots = stimuli.filter(length=length, stop=stop)["vot"]
            assert (vots.mean(), vots.std()) == pytest.approx((shape * scale, shape**0.5 * scale), rel=0.05)


@pytest.mark.parametrize(
    "options", [{"model": "best"}, {"lapse": 1.5}, {"noise": 30, "vot_scale": "log"}, {"blocks": 0}]
)
def test_simulation_rejects_invalid_options(options):
    with pytest.raises(InputError) as error:
        cpbatch.simulate_adaptation(**options)
    assert f"--{next(iter(options))} is" in error.value.command_message


def test_results_are_independent_of_job_count_and_row_order(result):
    assert_tables_equal(result, cpbatch.run(TRIALS.sample(fraction=1, shuffle=True, seed=0), jobs=3))


def test_rerun_on_clean_input_reproduces_results(result):
    assert_tables_equal(result, cpbatch.run(result.input))
    minimal_result = cpbatch.run(TRIALS.drop("condition", "word").with_columns(test_stop=1, block=2))
    assert_tables_equal(minimal_result, cpbatch.run(minimal_result.input))


def test_listener_results_are_independent_of_other_listeners():
    settings = Settings(restarts=8)
    cohort_result, single_result = (
        cpbatch.run(trials, settings) for trials in (TRIALS, TRIALS.filter(listener="sim07"))
    )
    for name in ("fits", "listeners"):
        assert getattr(cohort_result, name).filter(listener="sim07").equals(getattr(single_result, name))


def test_chunked_disk_run_matches_in_memory_run(tmp_path):
    """`restarts=320` forces small chunks, and the first chunk has no responses."""
    trials = TRIALS.filter(pl.col("trial") <= 60).with_columns(
        response=pl.when(pl.col("listener") > "sim04").then("response")
    )
    chunked_result = cpbatch.run(trials, Settings(restarts=320), output=tmp_path)
    in_memory_result = cpbatch.run(trials)
    assert_tables_equal(
        in_memory_result, chunked_result, ["listeners", "regression", "detection", "rank_order", "left_out", "input"]
    )
    np.testing.assert_allclose(in_memory_result.models["bic"], chunked_result.models["bic"], atol=0.01)


def test_by_groups_are_analysed_independently(result):
    guessing_trials = cpbatch.simulate_adaptation(8, blocks=1, model="guessing", seed=2).trials
    guessing_trials = guessing_trials.with_columns(listener=pl.col("listener").str.replace("sim", "sim0"))
    grouped_result = cpbatch.run(
        pl.concat([guessing_trials.with_columns(day=10), TRIALS.with_columns(day=2)]), Settings(by="day")
    )
    for name in TABLE_COLUMNS.keys() - COMPARISON_TABLES:
        assert_frame_equal(getattr(grouped_result, name).filter(day=2).drop("day"), getattr(result, name))
    assert grouped_result.summary().index("== day 2 ==") < grouped_result.summary().index("== day 10 ==")


def test_listener_with_two_test_stops_is_fitted_per_stop():
    trials = TRIALS.with_columns(stop=pl.when(pl.col("trial") > 135).then(pl.lit("t")).otherwise("stop"))
    result = cpbatch.run(trials)
    assert result.listeners.filter(listener="sim01").select("test_stop", "trials").rows() == [("p", 27), ("t", 27)]
    assert result.models["test_stop"].unique(maintain_order=True).to_list() == ["p", "t", "k"]
    assert "ranks this stop against none" in " ".join(result.summary().split())


def test_fit_only_preserves_estimates_and_omits_inference(result):
    fit_only_result = cpbatch.run(TRIALS, Settings(fit_only=True))
    bound_columns = pl.col("^.*_(low|high)$")
    for name in ("fits", "models"):
        assert getattr(fit_only_result, name).equals(getattr(result, name).with_columns(bound_columns * None))
    for name in ("cohort", "regression", "random_effects", "detection", "rank_order"):
        assert_frame_equal(getattr(fit_only_result, name), getattr(result, name).clear())
    assert "With --fit-only" in fit_only_result.summary()


def test_summary_distinguishes_non_convergence_from_singular_fit(result):
    summary_text = replace(result, regression=result.regression.with_columns(converged=False, singular=False)).summary()
    assert "Not converged: the search stopped" in summary_text and "ingular" not in summary_text


def test_scipy_baseline_matches_engine_log_likelihoods(tmp_path):
    TRIALS.filter(pl.col("listener") < "sim05").write_parquet(tmp_path / "trials.parquet")
    case = AdaptationBenchmarkCase(BenchmarkContext(EXPERIMENT, tmp_path / "trials.parquet", 1, Settings()))
    np.testing.assert_allclose(case.run_scipy(2), case.run_engine(), atol=0.01)


def test_input_description_reports_token_and_response_counts(result):
    lines = list(describe_input(result.input, result.record.settings))
    assert lines[0] == "1,296 exposure tokens, in at most 2 blocks."
    assert lines[3].startswith("Heard t: 648 tokens")
    assert lines[4].startswith("Test k, long: 3 listeners, 162 answers")


def test_pilot_parameters_exclude_unidentified_noise():
    trials = cpbatch.simulate_adaptation(8, lapse=0.2).trials
    constant_k_response = pl.when((pl.col("phase") == "test") & (pl.col("stop") == "k")).then(1).otherwise("response")
    result = cpbatch.run(trials.with_columns(response=constant_k_response), cpbatch.Settings(fit_only=True))
    informative_fit, full_lapse_fit = result.models.filter(model="covariance").iter_rows(named=True)
    assert informative_fit["lapse"] < full_lapse_fit["lapse"] == 1
    assert estimate_pilot_parameters(result)["noise"] == informative_fit["noise"]
    assert estimate_pilot_parameters(result)["lapse"] == pytest.approx((informative_fit["lapse"] + 1) / 2)


def test_figures_and_summary_respect_width_limits_with_ten_stops():
    stops = tuple("ptkabcdefg")
    population = cpbatch.Population(stops, (95.0,) * 10, (350 + 50 * np.eye(10)).tolist(), (17.0,) * 10)
    trials = cpbatch.simulate_adaptation(20, blocks=1).trials
    listener_stop = pl.col("listener").rank("dense").floordiv(4).replace_strict(dict(enumerate(stops)))
    trials = trials.with_columns(stop=pl.when(pl.col("phase") == "test").then(listener_stop).otherwise("stop"))
    result = cpbatch.run(trials, cpbatch.Settings(population=population, fit_only=True))
    figures = dict(result.figures())
    assert max(figure.get_figwidth() for figure in figures.values()) <= 7
    assert [axes.get_title()[:13] for axes in figures["beliefs"].axes] == [f"Test stop /{stop}/" for stop in stops[:6]]
    np.testing.assert_allclose(figures["population"].axes[0].images[0].get_array(), 0.875 + 0.125 * np.eye(10))
    assert max(map(len, result.summary().splitlines())) <= 100
    assert all(f"{bic:.1f}" in result.summary() for bic in result.models["bic"])
