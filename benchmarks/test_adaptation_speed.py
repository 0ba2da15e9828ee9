"""Adaptation benchmarks: the example against SciPy and lme4, and other designs against SciPy."""

import itertools

import numpy as np
import polars as pl
import pytest

import cpbatch
from cpbatch.benchmark.timing import time_function
from cpbatch.experiments.adaptation.benchmark.runner import AdaptationBenchmarkCase
from process_timing import EXAMPLE_PATH, measure_command, time_call
from simulated_designs import count_better_and_worse, create_context


def test_adaptation_example_reaches_best_optimum(record_result):
    result = cpbatch.run_benchmark(EXAMPLE_PATH.with_stem("adaptation"))
    record_result("The adaptation example", result.summary())
    assert (result.optima.filter(contender="cpbatch, covariance fits")["reached"] == 1).all()


def simulate_ten_categories(listener_count, rng):
    """Return talker tokens and trials for ten categories. Each listener has one test category and unique pairs."""
    stops, population_means = np.array([f"c{n}" for n in range(10)]), np.linspace(60, 150, 10)
    means = population_means + 12 * rng.standard_normal((30, 1)) + 5 * rng.standard_normal((30, 10))
    talker, stop = np.repeat(np.indices(means.shape).reshape(2, -1), 10, axis=1)
    tokens = pl.DataFrame({"talker": talker, "stop": stops[stop], "vot": rng.normal(means[talker, stop], 12)})
    blocks = []
    for listener, _ in itertools.product(range(listener_count), range(7)):
        shift, test_category = 1 - 2 * (listener % 2), listener // 2 % 10
        exposure_categories = rng.permutation(np.repeat(np.delete(np.arange(10), test_category), 6))
        exposure_trials = {
            "phase": "exposure",
            "stop": stops[exposure_categories],
            "vot": rng.normal(population_means[exposure_categories] + 15 * shift, 8),
        }
        vot1, vot2 = rng.normal(population_means[test_category] + rng.choice([-20, 20], 27) * [[1], [-1]], 6)
        is_second_chosen = rng.random(27) > 0.55 + 0.15 * shift * np.sign(vot1 - vot2)
        test_trials = {
            "phase": "test",
            "stop": stops[test_category],
            "vot1": vot1,
            "vot2": vot2,
            "response": 1 + is_second_chosen,
        }
        block = pl.concat(
            map(pl.DataFrame, (exposure_trials, test_trials | {"word": np.arange(27) % 9})), how="diagonal"
        )
        blocks.append(block.with_columns(listener=listener, condition=pl.lit("long" if shift > 0 else "short")))
    return tokens, pl.concat(blocks).with_columns(trial=pl.int_range(pl.len()).over("listener"), simulated=True)


@pytest.mark.benchmark(group="the covariance model")
@pytest.mark.parametrize("name", ["50 listeners", "500 listeners", "40 listeners, 10 categories"])
def test_covariance_fits_match_scipy_optima(benchmark, record_result, tmp_path, name):
    path, listener_count, population = tmp_path / "trials.parquet", int(name.split()[0]), None
    if "categories" in name:
        tokens, trials = simulate_ten_categories(listener_count, np.random.default_rng(1))
        tokens.write_csv(population := tmp_path / "population.csv")
    else:
        trials = cpbatch.simulate_adaptation(listener_count, listener_sd=0.5, word_sd=0.2, seed=1).trials
    trials.write_parquet(path)
    settings = cpbatch.Settings(population=population)
    case = AdaptationBenchmarkCase(create_context("adaptation", path, settings))
    case.warm_up()
    scipy_timing = time_function(case.run_scipy, 1)
    gains = benchmark.pedantic(case.run_engine, rounds=5) - scipy_timing.output
    better_count, worse_count = count_better_and_worse(gains)
    api_seconds = time_call(lambda: cpbatch.run(path, settings))
    measurement = measure_command(
        "run", path, "-o", tmp_path / "results", *["--population", population] * bool(population)
    )
    record_result(
        "Other adaptation designs",
        {
            "": name,
            "SciPy, s": f"{scipy_timing.seconds:.1f}",
            "covariance fits": f"{scipy_timing.seconds / benchmark.stats['median']:.0f}×",
            "better / worse": f"{better_count} / {worse_count} of {len(gains)}",
            "API, s": f"{api_seconds:.1f}",
            "command, s": f"{measurement.seconds:.1f}",
            "peak MB": f"{measurement.peak_megabytes:.0f}",
        },
    )
    assert worse_count / len(gains) <= 0.01
