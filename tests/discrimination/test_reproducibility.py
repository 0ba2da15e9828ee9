"""Tests that a listener's results depend only on their own data, the settings and the seed."""

import polars as pl
import pytest

import cpbatch
from conftest import EXAMPLE_PATH, assert_same_tables
from cpbatch import Settings
from cpbatch.execution import study

TRIALS = pl.read_parquet(EXAMPLE_PATH)


@pytest.mark.parametrize("jobs", [1, 3])
def test_results_are_independent_of_jobs_and_row_order(example_result, jobs):
    assert_same_tables(cpbatch.run(TRIALS.sample(fraction=1, shuffle=True, seed=jobs), jobs=jobs), example_result)


@pytest.mark.parametrize(("listener_ids", "jobs"), [(["sim06"], 1), (["sim06"], 7), (["sim01", "sim40", "sim62"], 2)])
def test_listener_results_are_independent_of_other_listeners(example_result, listener_ids, jobs):
    listener_filter = pl.col("listener").is_in(listener_ids)
    subset = cpbatch.run(TRIALS.filter(listener_filter), jobs=jobs)
    for name in ("listeners", "fits", "peaks", "curves"):
        individual_columns = pl.exclude("^p_class_.*$")
        assert (
            getattr(subset, name)
            .select(individual_columns)
            .equals(getattr(example_result, name).filter(listener_filter).select(individual_columns))
        )


def test_results_are_independent_of_chunk_and_read_size(example_result, monkeypatch, tmp_path):
    monkeypatch.setattr(study, "_MAX_CHUNK_ROWS", 1500)
    monkeypatch.setattr(study, "_READ_BATCH_ROWS", 4000)
    progress_calls = []
    result = cpbatch.run(EXAMPLE_PATH, output=tmp_path, jobs=2, progress=lambda *counts: progress_calls.append(counts))
    assert_same_tables(result, example_result)
    assert (len(progress_calls), progress_calls[0], progress_calls[-1]) == (12, (0, 62), (62, 62))


def test_hill_climb_results_are_independent_of_jobs():
    listener_trials, settings = TRIALS.filter(listener="sim03"), Settings(search="climb", fit_only=True)
    assert_same_tables(cpbatch.run(listener_trials, settings, jobs=1), cpbatch.run(listener_trials, settings, jobs=4))


def test_different_seed_changes_p_values(example_result):
    reseeded_p_values = cpbatch.run(TRIALS.filter(listener="sim01"), Settings(seed=1)).fits["p_value"]
    assert not reseeded_p_values.equals(example_result.fits.filter(listener="sim01")["p_value"])


def test_smaller_model_fits_are_independent_of_max_peaks(example_result):
    one_peak_fits = cpbatch.run(EXAMPLE_PATH, Settings(max_peaks=1)).fits.drop("selected")
    assert one_peak_fits.equals(example_result.fits.filter(pl.col("peaks") <= 1).drop("selected"))
