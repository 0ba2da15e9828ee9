"""Tests of the result directory: contents and atomic replacement."""

import hashlib
import json

import polars as pl
import pytest

import cpbatch
from conftest import EXAMPLE_PATH, TEST_DATA_DIRECTORY, assert_same_tables
from cpbatch import InputError, Settings
from cpbatch.execution import study

FIT_ONLY = Settings(fit_only=True)
FIT_ONLY_FILES = {"run.json", *(f"{name}.parquet" for name in ("listeners", "fits", "peaks", "curves", "input"))}


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir() if path.is_file()}


def test_run_saves_tables_metadata_and_report(example_result, tmp_path):
    cpbatch.run(EXAMPLE_PATH, output=tmp_path)
    cohort_files = {
        f"{name}.parquet" for name in ("classes", "boundaries", "pooled_fits", "pooled_peaks", "pooled_curves")
    }
    assert {path.name for path in tmp_path.iterdir()} == FIT_ONLY_FILES | cohort_files | {"report.html"}
    assert_same_tables(cpbatch.load(tmp_path), example_result)
    assert cpbatch.load(tmp_path).summary() == example_result.summary()
    metadata = json.loads((tmp_path / "run.json").read_text())
    assert metadata["input_hash"] == hashlib.sha256(EXAMPLE_PATH.read_bytes()).hexdigest()
    assert (metadata["format_version"], metadata["seed"], metadata["settings"]["replicates"]) == (1, 0, 999)


def test_fit_only_skips_model_selection():
    result = cpbatch.run(EXAMPLE_PATH, FIT_ONLY)
    for column in (result.listeners["peaks"], result.fits["p_value"], result.fits["selected"], result.curves["fit"]):
        assert column.is_null().all()
    assert "no number of peaks is chosen" in result.summary()


def test_different_run_requires_overwrite(tmp_path):
    cpbatch.run(EXAMPLE_PATH, FIT_ONLY, output=tmp_path)
    (tmp_path / "notes.txt").write_text("mine")
    original_files = read_files(tmp_path)
    with pytest.raises(
        InputError, match=r"`seed` was 0 and is now 1.* with `output`, or add `overwrite=True`"
    ) as error:
        cpbatch.run(EXAMPLE_PATH, Settings(fit_only=True, seed=1), output=tmp_path)
    assert "--seed was 0 and is now 1. Choose another folder with -o, or add --overwrite" in error.value.command_message
    with pytest.raises(InputError, match="the input is not the same"):
        cpbatch.run(TEST_DATA_DIRECTORY / "mixed-distances.csv", FIT_ONLY, output=tmp_path)
    with pytest.raises(InputError, match="would replace the input"):
        cpbatch.run(tmp_path / "input.parquet", FIT_ONLY, output=tmp_path, overwrite=True)
    cpbatch.run(EXAMPLE_PATH, FIT_ONLY, output=tmp_path, jobs=1, progress=pytest.fail)
    assert read_files(tmp_path) == original_files
    cpbatch.run(TEST_DATA_DIRECTORY / "mixed-distances.csv", FIT_ONLY, output=tmp_path, overwrite=True)
    assert cpbatch.load(tmp_path).listeners.height == 12
    assert {path.name for path in tmp_path.iterdir()} == FIT_ONLY_FILES | {"notes.txt"}


@pytest.mark.parametrize("name", ["fits.parquet", "run.json"])
def test_foreign_files_are_not_overwritten(tmp_path, name):
    (tmp_path / name).write_text("{}")
    with pytest.raises(InputError, match="not written by cpbatch"):
        cpbatch.run(EXAMPLE_PATH, FIT_ONLY, output=tmp_path, overwrite=True)
    assert read_files(tmp_path) == {name: b"{}"}


def test_interrupted_run_preserves_previous_results_and_resumes(example_result, tmp_path, monkeypatch):
    def interrupt_run(completed_count, total_count):
        if completed_count > 20:
            raise KeyboardInterrupt

    monkeypatch.setattr(study, "_MAX_CHUNK_ROWS", 3000)
    cpbatch.run(EXAMPLE_PATH, FIT_ONLY, output=tmp_path)
    original_files, progress_counts = read_files(tmp_path), []
    with pytest.raises(KeyboardInterrupt):
        cpbatch.run(EXAMPLE_PATH, output=tmp_path, overwrite=True, jobs=1, progress=interrupt_run)
    assert read_files(tmp_path) == original_files
    result = cpbatch.run(
        EXAMPLE_PATH,
        output=tmp_path,
        overwrite=True,
        progress=lambda completed_count, total_count: progress_counts.append(completed_count),
    )
    assert 20 < progress_counts[0] < 62
    assert_same_tables(result, example_result)


def test_late_input_error_removes_pending_metadata(tmp_path):
    trials = cpbatch.simulate_adaptation(4, blocks=1).trials
    with pytest.raises(InputError, match="trial number is repeated"):
        cpbatch.run(pl.concat([trials, trials[:1]]), FIT_ONLY, output=tmp_path)
    assert cpbatch.run(trials, FIT_ONLY, output=tmp_path).listeners.height == 4


def test_newer_format_version_raises_input_error(tmp_path):
    (tmp_path / "run.json").write_text(json.dumps({"format_version": 99, "cpbatch_version": "9.0"}))
    with pytest.raises(InputError, match="later cpbatch"):
        cpbatch.load(tmp_path)
