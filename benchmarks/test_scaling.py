"""Scaling of time and memory with listener, position, replicate and shard counts."""

import sys

import pytest

import cpbatch
from process_timing import EXAMPLE_PATH, measure_command, measure_process
from simulated_designs import BenchmarkDesign

# Start-up time is excluded, because a constant overhead would understate the growth ratios.
RUN_SCRIPT = """
import sys, time, cpbatch
example, path, output_directory, replicates = sys.argv[1:]
cpbatch.run(example)
start = time.perf_counter()
cpbatch.run_to_folder(path, output_directory, cpbatch.Settings(replicates=int(replicates)), report=False)
print(time.perf_counter() - start)
"""


@pytest.mark.parametrize(
    ("dimension", "sizes"),
    [("listeners", (100, 1000, 10_000)), ("positions", (20, 200, 2000)), ("replicates", (99, 999, 9999))],
)
def test_run_finishes_at_each_tenfold_size(record_result, tmp_path, dimension, sizes):
    previous_cost = None
    for size in sizes:
        design = BenchmarkDesign() if dimension == "replicates" else BenchmarkDesign(**{dimension: size})
        replicates = size if dimension == "replicates" else 999
        directory = tmp_path / str(size)
        measurement = measure_process(
            sys.executable, "-c", RUN_SCRIPT, EXAMPLE_PATH, design.save_trials(tmp_path), directory, replicates
        )
        current_cost = float(measurement.stdout), measurement.peak_megabytes
        growth = (
            [f"{new / old:.1f}×" for new, old in zip(current_cost, previous_cost, strict=True)]
            if previous_cost
            else ["", ""]
        )
        row = {"": f"{size:,} {dimension}", "seconds": f"{current_cost[0]:.2f}", "growth": growth[0]}
        record_result("Ten times as much", row | {"peak MB": f"{current_cost[1]:.0f}", "its growth": growth[1]})
        previous_cost = current_cost
        assert cpbatch.status(directory).finished


@pytest.fixture(scope="module")
def large_cohort_path(tmp_path_factory):
    return cpbatch.simulate_discrimination(100_000).save(tmp_path_factory.mktemp("huge") / "cohort.parquet")[0]


@pytest.mark.parametrize("shard_count", [1, 10, 100])
def test_shard_analyses_only_its_listeners(record_result, large_cohort_path, tmp_path, shard_count):
    shard_flags = ["--shard", f"{shard_count // 2}/{shard_count}"] * (shard_count > 1)
    measurement = measure_command("run", large_cohort_path, "--fit-only", "-o", tmp_path, *shard_flags)
    shard_size = 100_000 // shard_count
    row = {
        "shards": str(shard_count),
        "seconds": f"{measurement.seconds:.1f}",
        "ms a listener": f"{measurement.seconds / shard_size * 1e3:.2f}",
    }
    record_result("One shard of 100,000 listeners, --fit-only", row | {"peak MB": f"{measurement.peak_megabytes:.0f}"})
    assert 100_000 - cpbatch.status(tmp_path).missing_listeners == shard_size
