"""The missing rate, and the types of the columns that are carried into `listeners`."""

import polars as pl
import pytest

import cpbatch
from cpbatch.execution.study import read_study
from cpbatch.experiments.registry import EXPERIMENTS

LABELS = pl.DataFrame(
    {
        "listener": ["a"] * 8 + ["b"] * 8,
        "block": [1, 1, 1, 1, 2, 2, 2, 2] * 2,
        "position": [1, 2, 3, 4] * 4,
        "response": ["ba", None, "timeout", "pa", "ba", "ba", "pa", "pa"] + ["ba", "ba", "pa", "pa"] * 2,
    }
)


def read_metadata(inputs, experiment="identification", where=(), **options):
    reading = cpbatch.Reading(experiment=experiment, where=where)
    dataset = read_study(inputs, cpbatch.Settings(**options), reading, EXPERIMENTS).dataset
    return dataset.listener_metadata.sort(dataset.keys)


def read_missing_rates(*arguments, **options):
    return read_metadata(*arguments, **options)["missing_rate"].to_list()


def test_missing_rate_is_pooled_over_compared_levels_only():
    assert read_missing_rates(LABELS) == [0.25, 0]
    assert read_missing_rates(LABELS, by="block") == [0.5, 0, 0, 0]
    assert read_missing_rates(LABELS, compare="block") == [0.25, 0.25, 0, 0]


def test_missing_rate_counts_only_test_trials():
    instructions = pl.DataFrame({"listener": ["a", "b"]})
    taught_trials = LABELS.with_columns(response=None, category=pl.lit("b"))
    assert read_missing_rates(pl.concat([LABELS, instructions, taught_trials], how="diagonal_relaxed")) == [0.25, 0]
    assert read_missing_rates(LABELS, where="position!=2") == [1 / 6, 0]


def test_missing_rate_of_counts():
    counts = LABELS.group_by("listener", "position", "response").len("n").with_columns(pl.col("n") * 3)
    assert read_missing_rates(counts.sort(pl.all())) == [0.25, 0]
    wide_counts = pl.DataFrame({"listener": "a", "position": [1, 2, 3], "ba": [9, 5, 0], "pa": [1, 5, 10]})
    assert read_missing_rates(wide_counts) == [None]


def test_missing_rate_counts_a_jspsych_trial_once():
    rows = [("audio-keyboard-response", "sound_check.wav", None)]
    for step, response in [(1, "same"), (2, "different"), (1, None), (2, "same"), (2, "different")]:
        rows += [("audio-keyboard-response", f"step{index}.wav", None) for index in (step, step + 2)]
        rows.append(("html-keyboard-response", "Same?", response))
    screens = pl.DataFrame(rows, ["trial_type", "stimulus", "response"], orient="row")
    assert read_missing_rates(screens.with_columns(listener=pl.lit("a")), "discrimination") == [0.2]


@pytest.mark.parametrize("experiment", EXPERIMENTS)
def test_missing_rate_is_in_listeners_but_not_in_the_clean_table(experiment):
    trials = {
        "identification": LABELS,
        "discrimination": LABELS.with_columns(pl.col("response").replace({"ba": "same", "pa": "different"})),
        "adaptation": pl.DataFrame(
            {
                "listener": ["a"] * 6 + ["b"] * 6,
                "trial": [1, 2, 3, 4, 5, 6] * 2,
                "phase": (["exposure"] * 2 + ["test"] * 4) * 2,
                "stop": "p",
                "vot": [60, 70, None, None, None, None] * 2,
                "vot1": 40,
                "vot2": 80,
                "response": [None, None, 1, 2, None, 2, None, None, 1, 2, 2, 2],
            }
        ),
    }[experiment].with_columns(missing_rate=pl.lit("own"))
    reading = cpbatch.Reading(experiment=experiment)
    result = cpbatch.run(trials, settings=cpbatch.Settings(fit_only=True), reading=reading)
    assert result.listeners.select("missing_rate", "missing_rate_input").rows() == [(0.25, "own"), (0, "own")]
    assert "missing_rate" not in result.input
    assert "missing_rate" not in cpbatch.check(trials, reading).table


def test_discrimination_rejects_a_covariate_that_varies_within_listeners():
    trials = LABELS.with_columns(pl.col("response").replace({"ba": "same", "pa": "different"}))
    with pytest.raises(cpbatch.InputError, match="changes within a listener"):
        read_metadata(trials, "discrimination", covariate="block")


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["20,5", "31"], [20.5, 31.0]),
        (["7.50", "20.0"], [7.5, 20.0]),
        (["−0,5", "NA"], [-0.5, None]),
        (["1.234,5", "2,5"], [1234.5, 2.5]),
        (["007", "7,5"], ["007", "7,5"]),
        (["1.1", "1.10"], ["1.1", "1.10"]),
        (["1,250", "950"], ["1,250", "950"]),
        (["1,2,3", "1,2"], ["1,2,3", "1,2"]),
    ],
)
def test_carried_decimals_become_numbers(tmp_path, cells, expected):
    trials = LABELS.with_columns(age=pl.col("listener").replace(["a", "b"], cells))
    trials.write_csv(tmp_path / "trials.csv", separator=";")
    assert read_metadata(tmp_path / "trials.csv")["age"].to_list() == expected
