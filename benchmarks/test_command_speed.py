"""Timings of `power`, `merge` and `report` through the command and the API. Shards use 99 replicates for speed."""

import shutil

import pytest

import cpbatch
from process_timing import measure_command, time_call
from simulated_designs import BenchmarkDesign


def time_api_and_command(record_result, name, api_call, *arguments):
    measurement = measure_command(*arguments)
    row = {"": name, "API, s": f"{time_call(api_call):.1f}", "command, s": f"{measurement.seconds:.1f}"}
    record_result("Other commands", row | {"peak MB": f"{measurement.peak_megabytes:.0f}"})


@pytest.mark.parametrize("experiment", ["discrimination", "adaptation"])
def test_power_command_writes_table(record_result, tmp_path, experiment):
    api_call = getattr(cpbatch, f"power_{experiment}")
    time_api_and_command(record_result, f"power {experiment}", api_call, "power", experiment, "-o", tmp_path)
    assert (tmp_path / "power.csv").exists()


@pytest.mark.parametrize("listener_count", [62, 1000, 10_000])
def test_api_and_command_write_identical_reports(record_result, tmp_path, listener_count):
    path = BenchmarkDesign(listener_count).save_trials(tmp_path)
    api_directory, cli_directory = tmp_path / "api", tmp_path / "cli"
    for shard_index in range(4):
        cpbatch.run_to_folder(path, api_directory, cpbatch.Settings(replicates=99), shard=f"{shard_index}/4")
    shutil.copytree(api_directory, cli_directory)
    name = f"{listener_count:,} listeners"
    time_api_and_command(
        record_result,
        f"merge, {name}",
        lambda: cpbatch.merge(api_directory, report=False),
        "merge",
        cli_directory,
        "--no-report",
    )
    time_api_and_command(
        record_result, f"report, {name}", lambda: cpbatch.write_report(api_directory), "report", cli_directory
    )
    assert (api_directory / "report.html").read_bytes() == (cli_directory / "report.html").read_bytes()
