"""Discrimination benchmarks on other designs: fits against SciPy, and full runs through the API and the command."""

import statistics

import pytest

import cpbatch
from cpbatch.benchmark.timing import time_function
from cpbatch.experiments.discrimination.benchmark.runner import DiscriminationBenchmarkCase
from cpbatch.experiments.discrimination.benchmark.scipy_baseline import SCIPY_BASELINE
from process_timing import measure_command, time_call
from simulated_designs import DESIGNS, count_better_and_worse, create_context

SCIPY_SAMPLE_SIZE = 12  # SciPy fits this many listeners; its time is extrapolated to the cohort.


@pytest.mark.benchmark(group="fits alone, from the file")
@pytest.mark.parametrize("name", DESIGNS)
def test_peak_fits_match_scipy_optima(benchmark, record_result, tmp_path, name):
    design = DESIGNS[name]
    path, run_count = design.save_trials(tmp_path), 1 if design.listeners > 100 else 9
    case = DiscriminationBenchmarkCase(create_context("discrimination", path, design.settings))
    scipy_sweep = case.run_reference_optimiser(SCIPY_BASELINE, SCIPY_SAMPLE_SIZE)
    scipy_optima = scipy_sweep.best_log_likelihoods[-1]
    gains = benchmark.pedantic(case.run_engine, rounds=run_count)[: len(scipy_optima)] - scipy_optima
    better_count, worse_count = count_better_and_worse(gains)
    file_seconds, array_seconds = benchmark.stats["median"], time_function(case.run_kernels, run_count).seconds
    api_seconds = statistics.median(
        time_call(lambda: cpbatch.run(path, design.settings)) for _ in range(min(run_count, 3))
    )
    measurement = measure_command("run", path, "-o", tmp_path / "results", "--max-peaks", design.peaks)
    record_result(
        "Other designs",
        {
            "": name,
            "SciPy, s": f"{scipy_sweep.seconds[-1]:,.1f}",
            "from arrays": f"{scipy_sweep.seconds[-1] / array_seconds:,.0f}×",
            "from the file": f"{scipy_sweep.seconds[-1] / file_seconds:,.0f}×",
            "better / worse": f"{better_count} / {worse_count} of {len(gains)}",
            "API, s": f"{api_seconds:.2f}",
            "command, s": f"{measurement.seconds:.1f}",
        },
    )
    assert worse_count <= max(better_count, 1)
