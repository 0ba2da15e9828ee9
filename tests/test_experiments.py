"""Tests of the contract that every experiment implements, and of experiment detection."""

import dataclasses

import polars as pl
import pytest

import cpbatch
from conftest import assert_same_tables
from cpbatch import InputError, Reading, Settings
from cpbatch.experiments.registry import EXPERIMENTS

LISTENER_COUNT = 8
METADATA_COLUMNS = ("listener", "distance", "simulated", "missing_rate")  # These come from the reader.


@pytest.mark.parametrize("name", EXPERIMENTS)
def test_experiment_runs_end_to_end(name, tmp_path):
    experiment = EXPERIMENTS[name]
    path, _ = experiment.simulate_cohort(LISTENER_COUNT, 1).save(tmp_path / "trials.parquet")
    check_result = cpbatch.check(path)
    assert check_result.summary().startswith(name.capitalize())
    check_result.save(tmp_path / "clean.parquet")

    result = cpbatch.run(path)
    assert isinstance(result, experiment.result_class)
    assert result.listeners["listener"].n_unique() == LISTENER_COUNT
    assert f"{LISTENER_COUNT} simulated listeners" in result.summary()
    assert_same_tables(cpbatch.run(tmp_path / "clean.parquet", reading=Reading(experiment=name), jobs=1), result)
    declared_columns = experiment.columns
    assert {field.name for field in dataclasses.fields(result)} == {"record", *declared_columns}
    for table_name, columns in declared_columns.items():
        assert set(getattr(result, table_name).columns) <= {*METADATA_COLUMNS, *columns}, table_name

    merged_directory, resumed_directory = tmp_path / "merged", tmp_path / "resumed"
    for shard in ("1/2", "0/2"):
        cpbatch.run_to_folder(path, merged_directory, shard=shard)
    cpbatch.merge(merged_directory)
    assert_same_tables(cpbatch.load(merged_directory), result)
    assert cpbatch.summarise(merged_directory) == result.summary()
    assert f"{LISTENER_COUNT} simulated listeners" in (merged_directory / "report.html").read_text("utf-8")

    cpbatch.run_to_folder(path, resumed_directory, shard="0/2")
    assert cpbatch.status(resumed_directory).missing_listeners == LISTENER_COUNT // 2
    progress_counts = []
    assert_same_tables(
        cpbatch.run(
            path,
            output=resumed_directory,
            report=False,
            progress=lambda completed_count, _: progress_counts.append(completed_count),
        ),
        result,
    )
    assert progress_counts[0] == LISTENER_COUNT // 2

    cpbatch.export(resumed_directory)
    assert pl.read_csv(resumed_directory / "export" / "listeners.csv").height == result.listeners.height


def test_ambiguous_input_requires_experiment_option():
    trials = cpbatch.simulate_adaptation(2, blocks=1).trials
    ambiguous_trials = trials.with_columns(position=pl.col("trial") % 5, different=pl.col("trial") % 2, same=1)
    with pytest.raises(InputError, match="`experiment='discrimination'` or `experiment='adaptation'`"):
        cpbatch.check(ambiguous_trials)
    assert cpbatch.check(ambiguous_trials, Reading(experiment="adaptation")).record.experiment == "adaptation"
    discrimination_reading = Reading(experiment="discrimination", column=["response="])
    assert cpbatch.check(ambiguous_trials, discrimination_reading).table["same"].sum() == trials.height


def test_unrecognised_input_error_lists_missing_columns_per_experiment():
    with pytest.raises(InputError, match=r"(?s)no experiment.*As discrimination.*'response'.*As adaptation.*'trial'"):
        cpbatch.check(pl.DataFrame({"listener": ["a"], "shoe": [42]}))
    with pytest.raises(InputError, match="give one of discrimination"):
        cpbatch.check(pl.DataFrame({"listener": ["a"], "shoe": [42]}), Reading(experiment="gating"))


def test_every_setting_is_used_by_an_experiment():
    used_names = {name for experiment in EXPERIMENTS.values() for name in experiment.options}
    assert used_names | {"seed", "by", "fit_only"} >= {field.name for field in dataclasses.fields(Settings)}


def test_help_groups_options_into_sections(run_cli):
    help_text = run_cli("run", "--help").stdout
    expected_order = [
        "Reading the input:",
        "--experiment",
        "The analysis:",
        "Discrimination:",
        "--max-peaks",
        "--population",
    ]
    assert sorted(expected_order, key=help_text.index) == expected_order
