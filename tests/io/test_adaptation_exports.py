"""Tests that raw adaptation files give the same results as the clean table."""

import polars as pl
import pytest

import cpbatch
from conftest import assert_same_tables
from cpbatch import Reading
from sample_data import TRIALS, assert_input_error


def test_raw_adaptation_files_match_clean_table_results(write_file, tmp_path):
    trials = cpbatch.simulate_adaptation(8, blocks=1).trials
    column_aliases = {
        "trial": "Trial Nr",
        "vot": "VOT (ms)",
        "vot1": "VOT_1",
        "response": "choice.keys",
        "word": "Item",
    }
    raw_trials = trials.with_columns(
        pl.col("response").replace_strict({1: "F", 2: "j"}, default="None"), pl.col("phase").str.to_titlecase()
    )
    for (listener,), rows in raw_trials.rename(column_aliases).group_by("listener"):
        text = rows.drop("listener").write_csv(separator=";", decimal_comma=True, line_terminator="\r\n")
        write_file(f"raw/{listener}.txt", "Experiment 2\r\n" + text, "utf-16")
    assert_input_error(tmp_path / "raw", "--answer f=1")
    reading, expected = Reading(answer=["f=1", "j=2"]), cpbatch.run(trials)
    assert_same_tables(cpbatch.run(tmp_path / "raw", reading=reading), expected)
    check_result = cpbatch.check(tmp_path / "raw", reading)
    assert "432 exposure tokens" in check_result.summary()
    check_result.save(tmp_path / "clean.parquet")
    assert_same_tables(cpbatch.run(tmp_path / "clean.parquet"), expected)
    assert_input_error([trials, TRIALS], "Run them apart")


@pytest.mark.parametrize("dropped_columns", [["word"], ["condition"], ["word", "condition"]])
def test_adaptation_input_is_accepted_without_optional_columns(dropped_columns):
    trials = cpbatch.simulate_adaptation(4, blocks=1).trials.drop(dropped_columns)
    check_result = cpbatch.check(trials)
    assert "216 exposure tokens" in check_result.summary()
    assert not set(dropped_columns) & set(check_result.table.columns)
    assert_same_tables(cpbatch.run(check_result.table), cpbatch.run(trials))
