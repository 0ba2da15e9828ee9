"""Tests of a power study's result directory: sharding, resumption and overwrite protection."""

import polars as pl
import pytest

import cpbatch
from conftest import wait_until
from cpbatch import InputError, Settings

STUDY_OPTIONS = {
    "versus": {"location": 56},
    "measures": ["location"],
    "repetitions": [2, 9],
    "listeners": [4, 6],
    "simulations": 7,
}


@pytest.mark.parametrize(
    ("experiment", "options"),
    [
        ("identification", STUDY_OPTIONS),
        ("discrimination", {"positions": [9, 12], "repetitions": [20], "listeners": [8], "simulations": 7}),
        ("adaptation", {"blocks": [1], "listeners": [8], "simulations": 4}),
    ],
)
def test_merged_shards_match_unsharded_study(experiment, options, tmp_path):
    expected = getattr(cpbatch, f"power_{experiment}")(**options, jobs=1)
    for shard in ("2/3", "0/3"):
        cpbatch.power_to_folder(experiment, tmp_path, shard=shard, **options)
    with pytest.raises(InputError, match=r"simulations are analysed.*\n1 of 3 shards missing: --array=1"):
        cpbatch.merge(tmp_path)
    with pytest.raises(InputError, match="`seed` was 0 and is now 1; `simulations` was"):
        cpbatch.power_to_folder(experiment, tmp_path, shard="1/3", **options | {"simulations": 9, "seed": 1})
    cpbatch.power_to_folder(experiment, tmp_path, shard="1/3", **options)
    cpbatch.merge(tmp_path)
    merged_result = cpbatch.load_power(tmp_path)
    assert merged_result.table.equals(expected.table) and merged_result.simulations.equals(expected.simulations)
    assert cpbatch.summarise(tmp_path) == expected.summary()
    assert pl.read_csv(tmp_path / "power.csv")["detected"].equals(expected.table["detected"])
    assert (tmp_path / "power.png").read_bytes().startswith(b"\x89PNG")


def test_killed_study_resumes_with_identical_results(start_cli, tmp_path):
    directory, progress_counts = tmp_path / "power-results", []
    process = start_cli("power", "identification", "--repetitions=3", "--listeners=20", "--simulations=120", "--jobs=1")
    wait_until(lambda: any(directory.glob(".parts/*/[0-9]*")))
    process.kill()
    process.wait()
    options = {"repetitions": [3], "listeners": [20], "simulations": 120}
    resumed_result = cpbatch.power_identification(
        **options, output=directory, progress=lambda count, _: progress_counts.append(count)
    )
    assert progress_counts[0] > 0
    assert resumed_result.table.equals(cpbatch.power_identification(**options).table)


def test_study_does_not_overwrite_run_results_or_modified_files(tmp_path):
    study_directory, run_directory = tmp_path / "study", tmp_path / "results"
    original_result = cpbatch.power_identification(**STUDY_OPTIONS, output=study_directory)
    changed_options = STUDY_OPTIONS | {"versus": {"location": 70}}
    with pytest.raises(InputError, match=r"`versus` was location=56.0 and is now location=70.0"):
        cpbatch.power_identification(**changed_options, output=study_directory)
    with pytest.raises(InputError, match="holds a power study"):
        cpbatch.export(study_directory)
    (study_directory / "power.csv").write_text("my notes")
    with pytest.raises(InputError, match="has been changed"):
        cpbatch.power_identification(**changed_options, output=study_directory, overwrite=True)
    assert cpbatch.load_power(study_directory).table.equals(original_result.table)

    cpbatch.run(cpbatch.simulate_identification(5).trials, Settings(fit_only=True), output=run_directory)
    with pytest.raises(InputError, match="holds the results of a run"):
        cpbatch.power_from_results(run_directory, output=run_directory, overwrite=True)
    assert cpbatch.load(run_directory).listeners.height == 5
