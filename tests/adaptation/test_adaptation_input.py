"""Tests of adaptation input validation, and of partial results for incomplete input."""

import numpy as np
import polars as pl
import pytest

import cpbatch
from adaptation_reference import ReferenceResponses
from cpbatch import Population, Settings
from sample_data import expect_input_error

TRIALS = cpbatch.simulate_adaptation(12, blocks=1, seed=1).trials
EXPOSURE_TRIAL, TEST_TRIAL = 3, 60  # Trial numbers that have this phase for every listener.
IS_TEST = pl.col("phase") == "test"


def replace_cell(trial, column, value, trials=TRIALS):
    """Return `trials` with `column` set to `value` in one `trial` of listener sim02."""
    return trials.with_columns(
        pl.when(listener="sim02", trial=trial).then(pl.lit(value)).otherwise(column).alias(column)
    )


def flatten_summary(result):
    """Return the summary of `result` with whitespace collapsed to single spaces."""
    return " ".join(result.summary().split())


@pytest.mark.parametrize(
    ("trial", "column", "value", "message"),
    [
        (EXPOSURE_TRIAL, "stop", "b", "sim02, trial 3: the stop 'b' is not in the population, which has 'p', 't', 'k'"),
        (TEST_TRIAL, "stop", None, "line 142, column 'stop': an empty cell is not a stop"),
        (EXPOSURE_TRIAL, "vot", 0.085, "line 85, column 'vot': '0.085' looks like a VOT in seconds"),
        (EXPOSURE_TRIAL, "vot", -999, "past the limit of 500 ms"),
        (TEST_TRIAL, "vot2", None, "line 142, column 'vot2': an empty cell is not a VOT"),
        (TEST_TRIAL, "vot1", 0, "sim02, trial 60, column 'vot1': a VOT of 0 ms has no logarithm"),
        (TEST_TRIAL, "trial", 7, "sim02, trial 7: that trial number is repeated"),
        (TEST_TRIAL, "trial", 7.5, "'7.5' is not a trial number"),
        (TEST_TRIAL, "response", 0, "line 142, column 'response': '0' is not an answer. Give 1 or 2"),
        (TEST_TRIAL, "response", "first", "'first' is not an answer"),
        (TEST_TRIAL, "phase", "practice", "'practice' is not a phase"),
        (TEST_TRIAL, "condition", "medium", "'medium' is not a condition"),
        (TEST_TRIAL, "condition", "long", "sim02, trial 60: the condition changes"),
    ],
)
def test_invalid_cell_raises_input_error_with_location(tmp_path, trial, column, value, message):
    replace_cell(trial, column, value).write_csv(tmp_path / "trials.csv")
    with expect_input_error(message):
        cpbatch.run(tmp_path / "trials.csv")


def test_negative_exposure_vot_is_rejected_only_on_log_scale():
    trials = replace_cell(EXPOSURE_TRIAL, "vot", -20)
    assert cpbatch.run(trials, Settings(fit_only=True)).models.height == 16
    with expect_input_error("sim02, trial 3, column 'vot': a VOT of -20 ms has no logarithm"):
        cpbatch.run(trials, Settings(vot_scale="log"))


@pytest.mark.parametrize("column", ["listener", "trial", "phase", "stop", "vot", "vot1", "vot2", "response"])
def test_missing_column_raises_input_error_with_column_name(column):
    with expect_input_error(f"no column '{column}'"):
        cpbatch.run(TRIALS.drop(column))


def test_discrimination_input_with_adaptation_columns_is_detected_as_discrimination():
    trials = cpbatch.simulate_discrimination(1).trials.with_columns(phase=pl.lit("test"), vot=1, stop=pl.lit("p"))
    assert isinstance(cpbatch.run(trials, Settings(fit_only=True)), cpbatch.DiscriminationResult)


def test_missing_responses_are_counted_and_excluded():
    is_unanswered = (pl.col("listener") == "sim01") | (pl.col("trial") == TEST_TRIAL)
    result = cpbatch.run(TRIALS.with_columns(response=pl.when(~is_unanswered).then("response")))
    assert result.record.rows["no answer"] == 27 + 11
    assert result.listeners["trials"].to_list() == [0] + [26] * 11
    assert result.fits.equals(cpbatch.run(TRIALS.filter(~(is_unanswered & IS_TEST))).fits)
    assert "38 rows (no answer)" in flatten_summary(result)
    assert "Not fitted: 1 listener (no answered test trials): sim01" in flatten_summary(result)


def test_empty_response_column_raises_input_error():
    with expect_input_error("no trial has a usable answer in the column 'response'"):
        cpbatch.check(TRIALS.with_columns(response=None))


def test_missing_test_trials_raise_only_if_missing_for_all_listeners():
    result = cpbatch.run(TRIALS.filter(~IS_TEST | (pl.col("listener") != "sim01")))
    assert set(result.beliefs["listener"]) == set(TRIALS["listener"]) - {"sim01"}
    with expect_input_error("no trial has a usable answer"):
        cpbatch.run(TRIALS.filter(~IS_TEST))


def test_trials_before_exposure_use_prior():
    trials = TRIALS.filter(IS_TEST)
    result = cpbatch.run(trials)
    assert result.beliefs.filter(listener="sim01").select("block", "mean").rows() == [
        (0, 88.76),
        (0, 98.46),
        (0, 99.59),
    ]
    for fit in result.models.filter(test_stop="k").iter_rows(named=True):
        assert fit["log_likelihood"] == pytest.approx(
            ReferenceResponses(trials, "k").compute_log_likelihood(fit), abs=0.001
        )
    assert "324 test trials came before any exposure" in flatten_summary(result)
    assert set(result.regression["blocks"]) == {"all"}


@pytest.mark.parametrize(
    ("trials", "regression_count", "expected_note"),
    [
        (
            TRIALS.drop("condition"),
            0,
            "the regressions, d', criterion and log beta, because the input gives no condition",
        ),
        (TRIALS.drop("word"), 8, "term for words, because the input gives no word"),
        (
            replace_cell(TEST_TRIAL, "word", None),
            8,
            "/p/: the regressions' term for words, because the word is missing on 1 trial",
        ),
        (TRIALS.filter(condition="long"), 0, "because every listener is in the long condition"),
        (TRIALS.filter(pl.col("listener") < "sim05"), 0, "because random effects need at least 4 listeners"),
        (TRIALS.with_columns(response=1), 0, "because every answer is the same"),
        (TRIALS.with_columns(vot1=120, vot2=60), 0, "because the VOT ratio does not vary"),
        (TRIALS.with_columns(response=1 + (pl.col("vot1") > pl.col("vot2")).cast(int)), 0, "predicted perfectly"),
        (
            TRIALS.with_columns(condition=pl.when(pl.col("listener") != "sim01").then("condition")),
            8,
            "1 listener, from",
        ),
    ],
)
def test_infeasible_analyses_are_skipped_with_reason(trials, regression_count, expected_note):
    result = cpbatch.run(trials)
    assert result.regression.height == 4 * regression_count
    assert expected_note in flatten_summary(result)
    assert result.models["bic"].is_finite().sum() == 16
    assert result.listeners["log_odds_first"].is_finite().all()
    assert result.rank_order.height


def simulate_tokens(stops=("b", "d", "g", "P"), talker_count=12):
    """Simulate a token table of three prevoiced stops and an aspirated one. Also return its VOT array."""
    rng = np.random.default_rng(2)
    means = (
        [-60, -50, -40, 80][: len(stops)]
        + rng.normal(0, 15, (talker_count, 1))
        + rng.normal(0, 8, (talker_count, len(stops)))
    )
    vots = rng.normal(means[:, :, None], 12, (talker_count, len(stops), 10))
    talker_indices, stop_indices, _ = np.indices(vots.shape).reshape(3, -1)
    return pl.DataFrame({"talker": talker_indices, "stop": np.array(stops)[stop_indices], "vot": vots.ravel()}), vots


def test_custom_population_with_prevoiced_stops_is_estimated_and_fitted(tmp_path):
    table, vots = simulate_tokens()
    table.write_csv(tmp_path / "tokens.csv")
    trials = TRIALS.with_columns(pl.col("stop").replace({"p": "b", "t": "d", "k": "g"}), pl.col("^vot.?$") - 250)
    result = cpbatch.run(trials, Settings(population=tmp_path / "tokens.csv"), output=tmp_path / "out")
    population, stop_order = result.record.settings.population, [3, 0, 1, 2]
    assert population.stops == ("P", "b", "d", "g")
    np.testing.assert_allclose(population.mean, vots.mean(axis=(0, 2))[stop_order])
    np.testing.assert_allclose(population.covariance, np.cov(vots.mean(axis=2)[:, stop_order].T))
    np.testing.assert_allclose(population.within, np.sqrt(vots.var(axis=2, ddof=1).mean(axis=0))[stop_order])
    responses = ReferenceResponses(trials, "g", population=population)
    for fit in result.models.filter(test_stop="g").iter_rows(named=True):
        assert fit["log_likelihood"] == pytest.approx(responses.compute_log_likelihood(fit, (801, 61)), abs=0.001)
    assert set(result.regression["predictor"]) == {"difference"}
    assert "ms has no logarithm (Listener sim01, trial 55)" in flatten_summary(result)
    assert "rank" not in result.models["model"] and "give the stops' --order" in flatten_summary(result)
    ordered_result = cpbatch.run(trials, Settings(population=population, order=("B", "g")))
    assert "rank" in ordered_result.models["model"] and "keep b < g" in flatten_summary(ordered_result)


def test_population_excludes_talkers_with_missing_stop(tmp_path):
    table = simulate_tokens(("p", "t", "k"))[0].with_columns(pl.col("vot") + 150)
    talker = pl.col("talker")
    incomplete_table = table.filter((talker != 3) | (pl.col("stop") != "t")).with_columns(
        vot=pl.when(talker != 7).then("vot")
    )
    incomplete_table.write_csv(tmp_path / "gaps.csv")
    table.filter(~talker.is_in([3, 7])).write_csv(tmp_path / "complete.csv")
    settings = Settings(population=tmp_path / "gaps.csv", fit_only=True)
    result = cpbatch.run(TRIALS, settings, output=tmp_path / "out")
    assert result.models.equals(
        cpbatch.run(TRIALS, Settings(population=tmp_path / "complete.csv", fit_only=True)).models
    )
    assert "2 talkers who lacked a stop: '3', '7'" in flatten_summary(cpbatch.load(tmp_path / "out"))


def test_listener_exceeding_trial_limit_raises_input_error():
    trials = TRIALS[[0] * 1_000_001].with_columns(trial=pl.int_range(pl.len()))
    with expect_input_error("sim01 has 1,000,002 trials, past the limit of 1,000,000"):
        cpbatch.run(pl.concat([trials, TRIALS[60].with_columns(trial=pl.lit(2_000_000, pl.Int64))]))


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (simulate_tokens(talker_count=4)[0], "4 talkers for 4 stops.*singular"),
        (
            pl.concat(
                [token_table := simulate_tokens()[0], token_table.filter(stop="b").with_columns(stop=pl.lit("B"))]
            ),
            "singular",
        ),
        (token_table.filter((pl.col("talker") < 3) | (pl.col("stop") != "d")), "only 3 of 12 talkers.*rarest is 'd'"),
        (token_table.with_columns(pl.col("vot") / 1000), "line 2, column 'vot'.*in seconds"),
        (token_table.unique(["talker", "stop"]), "Give tokens, not means"),
        (token_table.drop("talker"), "no column 'talker'"),
    ],
)
def test_invalid_population_file_raises_input_error(tmp_path, table, message):
    table.write_csv(tmp_path / "tokens.csv")
    with expect_input_error(message):
        cpbatch.run(TRIALS, Settings(population=tmp_path / "tokens.csv"))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (Settings(order=("p", "g")), "--order: the stop 'g' is not in the population"),
        (Settings(order=("p", "p")), "two or more different stops"),
        (Settings(population=Population(("p",), (80, 90), ((100,),), (10,))), "needs a mean, an SD and a row"),
        (Settings(population=Population(("p",), (80,), ((100,),), (10,)), vot_scale="log"), "is not in ln ms"),
    ],
)
def test_invalid_settings_raise_input_error(settings, message):
    with expect_input_error(message):
        cpbatch.run(TRIALS, settings)
