"""Tests that the reference optimisers solve the engine's problem, and that benchmark tables report the measurements."""

from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from scipy.optimize import approx_fprime

import cpbatch
import discrimination_reference
import synthetic_cohorts
from cpbatch.benchmark.result import format_quality_summary
from cpbatch.experiments.base import BenchmarkContext
from cpbatch.experiments.discrimination.benchmark import compiled_optimisers, scipy_baseline
from cpbatch.experiments.discrimination.benchmark.runner import DiscriminationBenchmarkCase, compare_sweeps
from cpbatch.experiments.discrimination.benchmark.scipy_baseline import (
    ReferenceOptimiser,
    RestartSweep,
    run_restart_sweep,
)
from cpbatch.experiments.registry import EXPERIMENTS


@pytest.fixture(scope="module")
def benchmark_case(tmp_path_factory):
    path = tmp_path_factory.mktemp("benchmark") / "in.parquet"
    synthetic_cohorts.simulate_heterogeneous_cohort(3).write_parquet(path)
    return DiscriminationBenchmarkCase(
        BenchmarkContext(EXPERIMENTS["discrimination"], path, 1, cpbatch.Settings(max_peaks=1))
    )


def test_benchmark_command_prints_timings_and_saves_plot(run_cli, tmp_path):
    trials = synthetic_cohorts.simulate_homogeneous_cohort(np.array([0.1, 0.2, 0.8, 0.4, 0.1]), 1, 30)
    trials.write_csv(tmp_path / "small.csv")
    stdout = run_cli("benchmark", "small.csv", "--plot", "quality.png", "--jobs", "1").stdout
    assert stdout.count("times SciPy") == 3 and " 1 peak " in stdout
    assert stdout.count(" gets there at ") == 4
    assert (tmp_path / "quality.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    "reference_optimiser",
    [
        scipy_baseline.SCIPY_BASELINE,
        compiled_optimisers.LBFGSB,
        compiled_optimisers.MINUIT,
        compiled_optimisers.DIFFERENTIAL_EVOLUTION,
    ],
)
def test_reference_optimiser_matches_engine_optimum(benchmark_case, reference_optimiser):
    _, seconds, best_values = benchmark_case.run_reference_optimiser(reference_optimiser._replace(start_count=30))
    np.testing.assert_allclose(best_values[-1], benchmark_case.run_engine(), atol=0.01)
    assert (np.diff(best_values, axis=0) >= 0).all()
    assert (np.diff(seconds) > 0).all()


def test_alternate_starts_are_initialised_from_nested_optimum(benchmark_case):
    starts = []

    def record_start(problem, peak_count, start, rng):
        starts.append(start)
        return start

    problem = replace(benchmark_case.problems[0], max_peaks=2)
    optimiser = ReferenceOptimiser(record_start, 6, uses_warm_starts=True)
    best_values = run_restart_sweep(optimiser, problem).best_log_likelihoods
    is_warm_start = [
        problem.compute_log_likelihood(start[:4]) == best_values[start_index, 0]
        for start_index, start in enumerate(starts[-6:])
    ]
    assert is_warm_start == [True, False] * 3


def test_kernels_and_scalar_climb_match_engine(benchmark_case):
    assert benchmark_case.run_kernels().tolist() == benchmark_case.run_engine().tolist()
    np.testing.assert_allclose(benchmark_case.run_scalar_climb(), benchmark_case.run_engine(), atol=0.01)


@pytest.mark.parametrize("reference_module", [scipy_baseline, compiled_optimisers])
def test_reference_loss_and_gradient_match_naive_implementation(benchmark_case, reference_module):
    data, point = benchmark_case.problems[0].data, np.array([0.2, 0.5, 0.3, -2.5, 0.4, 0.7, -2])
    loss, gradient = reference_module.compute_loss_and_gradient(point, *data)
    assert loss == pytest.approx(-discrimination_reference.evaluate_objective(point, *data))
    np.testing.assert_allclose(
        gradient, approx_fprime(point, lambda v: -discrimination_reference.evaluate_objective(v, *data)), rtol=1e-4
    )


def test_quality_summary_compares_optimisers_at_default_success_rate():
    def build_sweep(start_counts, seconds, *best_values):
        return RestartSweep(np.array(start_counts), np.array(seconds), np.array(best_values, float))

    sweeps = {
        "cpbatch": build_sweep((32,), [2.0], [0, 0, -1]),
        "slow": build_sweep((1, 3, 10), [4.0, 12.0, 40.0], [0, -1, -1], [0, -1, -0.005], [0, 0, 0]),
        "poor": build_sweep((1, 3), [2.0, 6.0], [-1, -1, -1], [0, -0.02, -1]),
    }
    table = compare_sweeps(sweeps, np.zeros(3))
    assert table.select(pl.col("reached") * 3).to_series().round().to_list() == [2, 1, 2, 3, 0, 1]
    assert "slow gets there at 3 starts, 6 times as long." in format_quality_summary(table)
    assert "poor is still short at 3 starts, 3 times as long." in format_quality_summary(table)


@pytest.mark.parametrize("experiment", ["identification", "adaptation"])
def test_rivals_require_discrimination_data(tmp_path, experiment):
    path, _ = EXPERIMENTS[experiment].simulate_cohort(4, 0).save(tmp_path / "trials.parquet")
    with pytest.raises(cpbatch.InputError, match=f"holds {experiment} data. Leave `rivals` out") as error:
        cpbatch.run_benchmark(path, rivals=True)
    assert error.value.command_message.endswith("Leave them out.")


@pytest.mark.parametrize(
    ("experiment", "row_filter", "message"),
    [
        ("discrimination", pl.col("position") == pl.col("position").min(), "no listener to whom a peak"),
        ("identification", pl.col("position") == pl.col("position").median(), "no curve that can be fitted"),
    ],
)
def test_input_without_fitting_problems_raises_input_error(tmp_path, experiment, row_filter, message):
    EXPERIMENTS[experiment].simulate_cohort(4, 0).trials.filter(row_filter).write_parquet(tmp_path / "in.parquet")
    with pytest.raises(cpbatch.InputError, match=message):
        cpbatch.run_benchmark(tmp_path / "in.parquet", jobs=1)
