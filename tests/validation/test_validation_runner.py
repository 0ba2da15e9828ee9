"""Tests that a validation script fails when a figure is out of bounds."""

import math
import subprocess
import sys
from pathlib import Path

import pytest

from validation_runner import Bounds, Report, bound_rates, run_sections

SCRIPT = """
from validation_runner import Bounds, run_sections

def validate_level(report):
    report.start_table("False positives", ["listeners", "groups"])
    report.add_row("flat", [0.05, 0.2], Bounds(high=0.1))

def validate_coverage(report):
    report.start_table("Coverage", ["location", "width"])
    report.add_row("one peak", [0.95, 0.5], [Bounds(low=0.9), None])

run_sections({"level": validate_level, "coverage": validate_coverage})
"""


def run_script(*arguments):
    command = [sys.executable, "-c", SCRIPT, *arguments]
    return subprocess.run(command, cwd=Path(__file__).parent, capture_output=True, text=True)


def test_script_prints_all_figures_then_fails_naming_those_out_of_bounds():
    process = run_script()
    assert process.returncode == 1
    assert "!20.0%" in process.stdout and "95.0%" in process.stdout
    assert process.stderr.strip().splitlines() == [
        "Figures out of bounds: 1",
        "  False positives / flat / groups: 0.2 is outside [-inf, 0.1]",
    ]


def test_script_runs_only_the_named_sections():
    process = run_script("coverage")
    assert process.returncode == 0
    assert "Coverage" in process.stdout and "False positives" not in process.stdout


def test_unknown_section_is_a_usage_error():
    with pytest.raises(SystemExit, match="2"):
        run_sections({"level": print}, ["levels"])


@pytest.mark.parametrize("value", [math.nan, None])
def test_missing_figure_is_out_of_bounds(value):
    report = Report()
    report.start_table("Coverage", ["location"])
    report.add_row("one peak", [value], Bounds())
    assert len(report.failures) == 1


def test_row_with_too_few_bounds_raises():
    report = Report()
    report.start_table("Coverage", ["location", "width"])
    with pytest.raises(ValueError, match="shorter"):
        report.add_row("one peak", [0.95, 0.95], bound_rates([95], 100))


@pytest.mark.parametrize(
    ("percent", "accepted_rates", "rejected_rates"),
    [(0, [0, 0.003], [0.004]), (5, [0.036, 0.064], [0.034, 0.066]), (99.9, [0.996, 1], [0.994])],
)
def test_rate_bounds_allow_three_standard_errors(percent, accepted_rates, rejected_rates):
    [bounds] = bound_rates([percent], 2000)
    assert [rate for rate in accepted_rates + rejected_rates if rate in bounds] == accepted_rates
