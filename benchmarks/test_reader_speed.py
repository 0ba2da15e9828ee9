"""Reader timings, compared with the minimal Polars query on the same files."""

import subprocess
import sys

import polars as pl
import pytest

import cpbatch


@pytest.fixture(scope="module")
def large_parquet_path(tmp_path_factory):
    """A Parquet file of 26 million simulated trials, shuffled within each listener."""
    trials = cpbatch.simulate_discrimination(100_000).trials
    path = tmp_path_factory.mktemp("large") / "cohort.parquet"
    trials.select(pl.all().shuffle(seed=0).over("listener")).write_parquet(path)
    return path


@pytest.fixture(scope="module")
def csv_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("small")
    for (listener,), trials in cpbatch.simulate_discrimination(1000).trials.group_by("listener"):
        trials.sample(fraction=1, shuffle=True, seed=0).write_csv(directory / f"{listener}.csv")
    return directory


@pytest.mark.benchmark(group="26 million rows of Parquet")
def test_polars_aggregates_large_parquet(benchmark, large_parquet_path):
    counts = (
        pl.scan_parquet(large_parquet_path)
        .group_by("listener", "position")
        .agg((pl.col("response") == "different").sum(), pl.len())
    )
    assert benchmark.pedantic(lambda: counts.collect(engine="streaming").height, rounds=3) == 13_000_000


@pytest.mark.benchmark(group="26 million rows of Parquet")
def test_check_reads_large_parquet(benchmark, large_parquet_path):
    assert benchmark.pedantic(lambda: cpbatch.check(large_parquet_path).table.height, rounds=3) == 13_000_000


@pytest.mark.benchmark(group="1,000 small files")
def test_polars_reads_small_csv_files(benchmark, csv_directory):
    assert (
        benchmark.pedantic(lambda: sum(pl.read_csv(file).height for file in csv_directory.iterdir()), rounds=5)
        == 260_000
    )


@pytest.mark.benchmark(group="1,000 small files")
def test_check_reads_small_csv_files(benchmark, csv_directory):
    assert benchmark.pedantic(lambda: cpbatch.check(csv_directory).record.rows["used"], rounds=5) == 260_000


def write_wide_csv(directory, column_count):
    """Write a CSV file of ten trials with `column_count` extra questionnaire columns, and return its path."""
    trials = {"listener": ["a", "b"] * 5, "position": sorted([1, 2, 3, 4, 5] * 2), "different": [0, 1, 1, 0, 1] * 2}
    items = {f"q{n}": [(n + row * (n % 2)) % 7 for row in range(10)] for n in range(column_count)}
    pl.DataFrame(trials | items).write_csv(directory / f"{column_count}.csv")
    return directory / f"{column_count}.csv"


# Reads VmHWM, because the peak RSS from getrusage would include the parent's.
CHECK_SCRIPT = """
import sys, time
from cpbatch_cli.main import app
app(["check", sys.argv[1]], standalone_mode=False)
print(time.process_time(), open("/proc/self/status").read().partition("VmHWM:")[2].split()[0])
"""


def measure_check_cost(path):
    """Return the CPU seconds and peak megabytes of `cpbatch check` on `path`."""
    stdout = subprocess.check_output([sys.executable, "-c", CHECK_SCRIPT, path], text=True)
    assert "10 trials" in stdout
    seconds, kilobytes = map(float, stdout.split()[-2:])
    return seconds, kilobytes / 1000


@pytest.mark.skipif(sys.platform != "linux", reason="measures memory as Linux does")
@pytest.mark.benchmark(group="10 rows, 4,000 columns")
def test_check_cost_is_linear_in_table_width(benchmark, tmp_path):
    paths = {column_count: write_wide_csv(tmp_path, column_count) for column_count in (0, 400, 1600, 4000, 16_000)}
    costs = {column_count: min(measure_check_cost(path) for _ in range(3)) for column_count, path in paths.items()}
    benchmark.extra_info["CPU seconds and MB, by columns"] = costs
    benchmark.pedantic(cpbatch.check, (paths[4000],), rounds=3)
    assert costs[4000][0] <= 3 * costs[0][0]
    assert costs[4000][1] <= 500
    assert costs[4000][0] <= 12 * costs[400][0]
    assert costs[16_000][0] <= 12 * costs[1600][0]
