"""Identification benchmarks: the example against psignifit and SciPy, and cohorts of 1,000 and 100,000 listeners."""

import pytest

import cpbatch
from cpbatch.experiments.identification.benchmark import IdentificationBenchmarkCase
from process_timing import EXAMPLE_PATH, measure_command
from simulated_designs import create_context


def test_identification_example_reaches_best_optimum(record_result):
    result = cpbatch.run_benchmark(EXAMPLE_PATH.with_stem("identification"))
    record_result("The identification example", result.summary())
    assert (result.optima.filter(contender="cpbatch, estimates alone")["reached"] == 1).all()


@pytest.mark.parametrize(("positions", "repetitions", "sample_size"), [(9, 10, 1000), (130, 2, 200)])
def test_point_estimates_match_scipy_success_rate(record_result, tmp_path, positions, repetitions, sample_size):
    cohort = cpbatch.simulate_identification(1000, positions=positions, repetitions=repetitions, seed=1)
    path, _ = cohort.save(tmp_path / "trials.parquet")
    case = IdentificationBenchmarkCase(create_context("identification", path, cpbatch.Settings()))
    case.warm_up()
    case.time_point_estimates(sample_size)
    engine_success_rate, scipy_success_rate = case.build_optima_table()["reached"]
    record_result(
        "Labelling curves of 1,000 listeners, estimates alone",
        {
            "": f"{positions} × {repetitions}",
            "SciPy timed on": f"{sample_size:,}",
            "SciPy, s": f"{case.timings.times['seconds'][0]:.1f}",
            "cpbatch": f"{case.timings.times['speedup'][1]:,.0f}×",
            "best optimum: cpbatch": f"{engine_success_rate:.1%}",
            "SciPy": f"{scipy_success_rate:.1%}",
        },
    )
    assert engine_success_rate >= scipy_success_rate - 0.002


def test_run_with_100_000_listeners_finishes(record_result, tmp_path):
    path, _ = cpbatch.simulate_identification(100_000, seed=1).save(tmp_path / "trials.parquet")
    measurement = measure_command("run", path, "-o", tmp_path / "results")
    record_result(
        "100,000 labelling listeners",
        {"command, s": f"{measurement.seconds:.0f}", "peak MB": f"{measurement.peak_megabytes:.0f}"},
    )
    assert cpbatch.status(tmp_path / "results").finished
