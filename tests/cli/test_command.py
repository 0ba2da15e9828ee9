"""Tests of the command-line interface in subprocesses."""

import contextlib
import os
import subprocess
import sys

import numpy as np
import polars as pl
import pytest

import cpbatch
import discrimination_reference
from conftest import CLI_COMMAND, EXAMPLE_PATH, PROJECT_ROOT, assert_same_tables


def test_run_prints_summary_and_saves_to_default_directory(run_cli, example_result, tmp_path):
    process = run_cli("run", EXAMPLE_PATH)
    assert process.stdout == example_result.summary(verbose=False) + "\n"
    assert "62 simulated listeners, 16,120 trials" in process.stdout
    assert "cohort-results" in process.stderr
    assert_same_tables(cpbatch.load(tmp_path / "cohort-results"), example_result)


def test_cold_cache_results_are_bitwise_identical(run_cli, example_result, tmp_path):
    cache_directory = tmp_path / "cache"
    assert "Compiling" in run_cli("run", EXAMPLE_PATH, "-o", "cold", CPBATCH_CACHE=str(cache_directory)).stderr
    assert (
        "Compiling"
        not in run_cli(
            "run", EXAMPLE_PATH, "-o", "warm", "--by", "simulated", CPBATCH_CACHE=str(cache_directory)
        ).stderr
    )
    assert_same_tables(cpbatch.load(tmp_path / "cold"), example_result)
    # One signature per kernel.
    assert len(list(cache_directory.rglob("*.nbc"))) == len(list(cache_directory.rglob("*.nbi"))) > 3


def test_options_are_stored_in_settings(run_cli, tmp_path):
    settings = {
        "seed": 3, "max_peaks": 1, "search": "climb", "restarts": 2, "replicates": 9, "alpha": 0.2, "chance": 0.1,
        "min_width": 4, "max_width": 30, "smoothing": 5, "by": "simulated",
    }  # fmt: skip
    run_cli(
        "run", EXAMPLE_PATH, "-o", "out", "--fit-only", *(f"--{k.replace('_', '-')}={v}" for k, v in settings.items())
    )
    assert cpbatch.load(tmp_path / "out").record.settings == cpbatch.Settings(fit_only=True, **settings)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "absent.csv"], "absent.csv can't be read"),
        (["run", "bad.csv"], "bad.csv, line 2, column 'response'"),
        (["run", EXAMPLE_PATH, "--jobs", "0"], "--jobs"),
        (["run", EXAMPLE_PATH, "-o", "bad.csv"], "bad.csv can't be written"),
        (["simulate", "discrimination", "-o", "bad.csv"], "bad.csv exists"),
    ],
)
def test_invalid_input_exits_with_code_2_and_writes_no_files(run_cli, tmp_path, arguments, message):
    (tmp_path / "bad.csv").write_text("listener,position,response\nA,1,perhaps\nA,2,same\n")
    process = run_cli(*arguments, exit_code=2)
    assert message in process.stderr.splitlines()[-1]
    assert (process.stdout, process.stderr.count("Error:")) == ("", 1)
    assert [path.name for path in tmp_path.iterdir()] == ["bad.csv"]


def test_help_does_not_import_numerical_libraries():
    process = subprocess.run(
        [sys.executable, "-X", "importtime", *CLI_COMMAND[1:], "run", "--help"], capture_output=True, text=True
    )
    assert "--max-peaks" in process.stdout
    assert not any(name in process.stderr for name in ("numba", "polars", "numpy", "scipy"))


@pytest.mark.skipif(os.name != "posix", reason="needs a pseudo-terminal")
def test_progress_bar_is_shown_on_terminal(tmp_path):
    controller_fd, terminal_fd = os.openpty()
    arguments = [*CLI_COMMAND, "run", EXAMPLE_PATH, "--fit-only"]
    process = subprocess.Popen(
        arguments, cwd=tmp_path, stderr=terminal_fd, stdout=subprocess.DEVNULL, env=os.environ | {"TERM": "xterm"}
    )
    os.close(terminal_fd)
    terminal_output = b""
    with contextlib.suppress(OSError):  # On Linux, reading a closed pseudo-terminal raises OSError.
        while data := os.read(controller_fd, 1 << 16):
            terminal_output += data
    assert process.wait() == 0
    assert b"62/62" in terminal_output


def test_default_simulation_reproduces_example_file(run_cli, tmp_path):
    run_cli("simulate", "discrimination", "-o", "cohort.parquet")
    assert pl.read_parquet(tmp_path / "cohort.parquet").equals(pl.read_parquet(EXAMPLE_PATH))
    assert pl.read_parquet(tmp_path / "cohort-truth.parquet")["listener"].n_unique() == 62


def test_simulated_response_rates_match_true_parameters():
    cohort = cpbatch.simulate_discrimination(6, positions=20, repetitions=4000, seed=4)
    rates = cohort.trials.group_by("listener", "position").agg(rate=(pl.col("response") == "different").mean())
    for (listener,), truth in cohort.truth.group_by("listener"):
        peaks = truth.drop_nulls().select("height", "location", "width").rows()
        assert len(peaks) == truth["peaks"][0]
        expected = discrimination_reference.compute_curve(np.arange(1.0, 21), truth["baseline"][0], peaks)
        np.testing.assert_allclose(rates.filter(listener=listener).sort("position")["rate"], expected, atol=0.03)


def test_documented_python_example_runs(monkeypatch, capsys):
    monkeypatch.chdir(PROJECT_ROOT)
    exec((PROJECT_ROOT / "docs" / "commands.md").read_text("utf-8").split("```python")[1].split("```")[0], {})
    assert "62 simulated listeners" in capsys.readouterr().out
