"""Tests that results stored by earlier releases open in the current schema, with their original text."""

import re
import shutil

import polars as pl
import pytest

import cpbatch
from conftest import TEST_DATA_DIRECTORY
from cpbatch.experiments.adaptation import tables as adaptation
from cpbatch.experiments.discrimination import tables as discrimination
from cpbatch.experiments.registry import open_result_directory

COMPARISON_DIRECTORY = TEST_DATA_DIRECTORY / "format-1-comparison"
# Text in the summary of each stored result, as release 0.3.0 printed it.
EXPECTED_SUMMARIES = {
    "format-1": "6 listeners, 2,208 trials",
    "format-1-adaptation": "4 simulated listeners",
    "format-1-comparison": "a difference of -0.02 (95% CI -0.24 to 0.20; 7 and 6 listeners; Hedges' g = -0.09;",
    "format-1-identification": "On average it lies at position 6.08",
    "format-1-relation": "own labelling boundaries (p = 0.0027). Categoricity was 0.59",
}


def normalise_whitespace(text):
    return " ".join(text.split())


@pytest.mark.parametrize("name", EXPECTED_SUMMARIES)
def test_stored_values_and_summary_are_preserved(name):
    directory = TEST_DATA_DIRECTORY / name
    result = cpbatch.load(directory)
    for path in directory.glob("*.parquet"):
        stored_table, table = pl.read_parquet(path), getattr(result, path.stem)
        assert table[:, : stored_table.width].equals(stored_table)
    assert EXPECTED_SUMMARIES[name] in normalise_whitespace(result.summary())
    assert cpbatch.summarise(directory) == result.summary()


@pytest.mark.parametrize("name", EXPECTED_SUMMARIES)
def test_report_and_export_do_not_modify_stored_files(name, tmp_path):
    directory = shutil.copytree(TEST_DATA_DIRECTORY / name, tmp_path / name)
    original_files = {path: path.read_bytes() for path in directory.iterdir()}
    result, source = cpbatch.load(directory), open_result_directory(directory)
    for table_name, table in source.lazy_tables.items():
        assert table.collect().equals(getattr(result, table_name))
    cpbatch.write_report(directory)
    for path in cpbatch.export(directory, format="csv"):
        assert pl.read_csv(path).columns == getattr(result, path.stem).columns
    assert cpbatch.status(directory).finished
    assert {path: path.read_bytes() for path in original_files} == original_files


def test_stored_power_study_opens():
    power = cpbatch.load_power(TEST_DATA_DIRECTORY / "format-1-power")
    assert power.table.equals(pl.read_parquet(TEST_DATA_DIRECTORY / "format-1-power" / "power.parquet"))
    assert "Simulated power for a labelling boundary at 50% with width 35%" in power.summary()


def test_discrimination_tables_have_current_schema(example_result):
    result = cpbatch.load(COMPARISON_DIRECTORY)
    for name in ("listeners", "fits", "peaks", "curves", "pooled_fits", "pooled_peaks", "pooled_curves"):
        schema, current_schema = getattr(result, name).schema, getattr(example_result, name).schema
        for column in set(discrimination.COLUMNS[name]).intersection(current_schema):
            assert schema[column] == current_schema[column]
    assert set(result.comparisons.columns) == set(discrimination.COLUMNS["comparisons"])


def test_adaptation_tables_have_current_columns():
    result = cpbatch.load(TEST_DATA_DIRECTORY / "format-1-adaptation")
    for name in result.record.tables:
        if name != "input":
            assert set(adaptation.TABLE_COLUMNS[name]) <= set(getattr(result, name).columns)


def test_baselines_are_copied_and_uncomputed_values_are_null():
    result = cpbatch.load(COMPARISON_DIRECTORY)
    rows = result.peaks.join(result.fits, on=["listener", "peaks"])
    assert rows.height == result.peaks.height and (rows["baseline"] == rows["baseline_right"]).all()
    for column in (result.fits["p_shape"], result.pooled_fits["p_shape"], result.listeners["undecided"]):
        assert column.is_null().all()


@pytest.mark.parametrize("name", ["format-1", "format-1-comparison"])
def test_results_without_shape_test_warn_in_summary(name, example_result):
    summary = normalise_whitespace(cpbatch.summarise(TEST_DATA_DIRECTORY / name))
    assert "Run the analysis again" in summary and "p (shape)" not in summary
    assert "Run the analysis again" not in example_result.summary()


def test_report_describes_methods_of_original_release(tmp_path):
    html = cpbatch.write_report(COMPARISON_DIRECTORY, tmp_path / "report.html").read_text(encoding="utf-8")
    assert "reached by significant steps alone" in html and "random sign flips of each" in html
    assert "undecided rise (perhaps a sloping curve)" in html
    assert not re.search("isotonic fits|bent by the pooled curve|for item effects", html)


@pytest.mark.parametrize(("version", "expected"), [("0.2.0", False), ("0.2.1", True), ("0.10.0", True)])
def test_versions_are_compared_numerically(version, expected):
    assert cpbatch.load(COMPARISON_DIRECTORY).record.is_older_than(version) is expected
