"""Tests that realistic output of experiment programs gives the expected counts or the expected error."""

import csv
import re
import shlex
from itertools import batched

import polars as pl
import pytest
from typer.testing import CliRunner

import cpbatch
from conftest import TEST_DATA_DIRECTORY
from cpbatch_cli.main import app
from sample_data import assert_input_error, get_error_hints

EDGE_CASE_DIRECTORY = TEST_DATA_DIRECTORY / "hard"
CASES = list(csv.DictReader((EDGE_CASE_DIRECTORY / "cases.csv").read_text().splitlines()))
REJECTED_CASES = [case for case in CASES if case["error_pattern"]]
ACCEPTED_CASES = [case for case in CASES if not case["error_pattern"]]


def run_check(case, *options):
    path = EDGE_CASE_DIRECTORY / case["case"]
    return CliRunner().invoke(app, ["check", str(path), *shlex.split(case["options"]), *options])


def compute_totals(clean_table):
    return clean_table.select(pl.col("listener").n_unique(), pl.col("different", "same").sum()).row(0)


@pytest.mark.parametrize("case", ACCEPTED_CASES, ids=lambda case: case["case"])
def test_edge_case_file_gives_expected_counts(case, tmp_path):
    result = run_check(case, "-o", str(tmp_path / "clean.parquet"))
    assert result.exit_code == 0, result.output
    expected = tuple(int(case[name]) for name in ("listeners", "different", "same"))
    assert compute_totals(pl.read_parquet(tmp_path / "clean.parquet")) == expected


@pytest.mark.parametrize("case", REJECTED_CASES, ids=lambda case: case["case"])
def test_edge_case_error_names_options_in_command_and_parameters_in_python(case):
    path, result = EDGE_CASE_DIRECTORY / case["case"], run_check(case)
    assert result.exit_code == 2, result.output
    assert re.search(case["error_pattern"], " ".join(result.output.split()).replace(str(path), ""))
    options = {
        flag.removeprefix("--").replace("-", "_"): value
        for flag, value in batched(shlex.split(case["options"]), 2, strict=True)
    }
    assert assert_input_error(path, case["error_pattern"], **options).command_message in result.output


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("osweb-counterbalance", {"different": "q"}, (4, 12, 12)),
        ("jatos-joined-csv", {}, (2, 6, 6)),
        ("wrong-listener-guess", {}, (2, 6, 6)),
    ],
)
def test_error_hint_parameter_gives_expected_counts(name, options, expected):
    path = EDGE_CASE_DIRECTORY / name
    proposed_options = get_error_hints(path, "listener", **options)[0]
    assert compute_totals(cpbatch.check(path, cpbatch.Reading(**options, **proposed_options)).table) == expected


def test_pairs_with_constant_hz_distance_are_read_without_conversion():
    assert compute_totals(cpbatch.check(EDGE_CASE_DIRECTORY / "praat-hertz-grid").table) == (1, 140, 230)
