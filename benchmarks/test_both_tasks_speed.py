"""Timings of identification, comparisons and `relate` through the API and the command, for 1 to 10,000 listeners."""

import polars as pl
import pytest

import cpbatch
from cpbatch import Settings
from process_timing import EXAMPLE_PATH, measure_command, time_call

# Each value is (stimulus count, pair distance, repetitions per stimulus or pair).
DESIGNS = {"sparse": (9, 2, 20), "dense": (130, 20, 2)}
LISTENER_NUMBER = pl.col("listener").str.slice(3).cast(int)


@pytest.mark.parametrize("design", DESIGNS)
@pytest.mark.parametrize("listener_count", [1, 62, 10_000])
def test_relate_pipeline_includes_every_listener(record_result, tmp_path, listener_count, design):
    positions, distance, repetitions = DESIGNS[design]
    simulation = cpbatch.simulate_both(
        listener_count, positions=positions, distance=distance, repetitions=repetitions, seed=3
    )
    labels_path, pairs_path = tmp_path / "labels.parquet", tmp_path / "pairs.parquet"
    for trials, path in ((simulation.labelling, labels_path), (simulation.discrimination, pairs_path)):
        trials.with_columns(group=LISTENER_NUMBER % 2, age=LISTENER_NUMBER % 37).write_parquet(path)
    comparison_options = {"compare": "group", "covariate": "age"} if listener_count > 1 else {}
    flags = [f"--{name}={column}" for name, column in comparison_options.items()]
    directories, midpoint = [tmp_path / name for name in ("labels", "pairs", "related")], (positions + 1) / 2
    commands = {
        "labelling": ("run", labels_path, "-o", directories[0]),
        "discrimination": ("run", pairs_path, "-o", directories[1], "--boundary", midpoint),
        "relate": ("relate", *directories[:2], "-o", directories[2]),
    }
    api_calls = {
        "labelling": lambda: cpbatch.run(labels_path, Settings(**comparison_options)),
        "discrimination": lambda: cpbatch.run(pairs_path, Settings(boundary=midpoint, **comparison_options)),
        "relate": lambda: cpbatch.relate(*directories[:2], **comparison_options),
    }
    row = {"": f"{listener_count:,}, {design}"}
    # Small cohorts run twice, because the first command may compile and the first API call may import modules.
    run_count = 2 if listener_count < 100 else 1
    for name, arguments in commands.items():
        measurement = [measure_command(*arguments, *flags, "--overwrite") for _ in range(run_count)][-1]
        api_seconds = min(time_call(api_calls[name]) for _ in range(run_count))
        row[name] = f"{api_seconds:.2f}, {measurement.seconds:.1f}, {measurement.peak_megabytes:.0f}"
    record_result("Both tasks: API s, command s, peak MB", row)
    assert cpbatch.load(directories[2]).listeners["listener"].n_unique() == listener_count


@pytest.mark.parametrize("experiment", ["identification", "adaptation"])
def test_cold_cache_run_compiles_kernels(record_result, tmp_path, experiment):
    path = EXAMPLE_PATH.with_stem(experiment)
    measurement = measure_command("run", path, "-o", tmp_path / "out", CPBATCH_CACHE=str(tmp_path))
    record_result("The first run ever", {"": experiment, "seconds": f"{measurement.seconds:.1f}"})
    assert "Compiling" in measurement.stderr
