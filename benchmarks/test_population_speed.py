"""The population model of labelling, with its standard errors: against lme4, and with ten times the listeners or cells.

To compare with lme4 on other data, set CPBATCH_BENCHMARK_TRIALS to a Parquet file with one row per trial, two labels,
and the columns `listener`, `position`, `response` and the one that CPBATCH_BENCHMARK_GROUP names (default: `group`).
"""

import os
import shutil
import subprocess
from pathlib import Path

import polars as pl
import pytest
from threadpoolctl import threadpool_limits

import cpbatch
from cpbatch.experiments.identification.cohort.estimates import LOWER, UPPER, BoundaryPopulation
from cpbatch.numeric.parallel import ThreadPool
from process_timing import time_call

LISTENER_COUNT, POSITION_COUNT, REPETITION_COUNT = 250, 6, 6
# The listener count and the level count of each compared column. The first design is the baseline of the second.
SCALING_DESIGNS = {
    "listeners": [(1000, (2,)), (10_000, (2,))],
    "cells": [(1000, (2, 2)), (1000, (5, 8))],
}


def simulate_trials(listener_count, level_counts):
    """Return simulated trials, with the between-listener factors `group` and, for two `level_counts`, `condition`."""
    cohort = cpbatch.simulate_identification(
        listener_count, positions=POSITION_COUNT, repetitions=REPETITION_COUNT, seed=1
    )
    listener_index = pl.col("listener").rank("dense")
    factors = {"group": listener_index % level_counts[0]}
    if len(level_counts) > 1:
        factors["condition"] = listener_index // level_counts[0] % level_counts[1]
    return encode_responses(cohort.trials.select("listener", "position", "response", **factors))


def encode_responses(trials):
    """Return the answered `trials`, with `response` as 1 for the upper label and 0 for the lower."""
    trials = trials.drop_nulls().cast({"position": pl.Float64})
    _, upper_label = trials.group_by("response").agg(pl.col("position").mean()).sort("position")["response"]
    return trials.with_columns((pl.col("response") == upper_label).cast(pl.Int64))


def time_population_model(trials):
    """Return the least seconds of three fits to `trials` on one thread, with the tests of all terms and measures."""
    settings = cpbatch.Settings(compare=[name for name in ("group", "condition") if name in trials.columns])
    counts = trials.with_columns(pl.col("response").alias(UPPER), (1 - pl.col("response")).alias(LOWER))

    def fit_population():
        population = BoundaryPopulation(counts, settings, ThreadPool())
        for measure in population.measures.values():
            for term in population.terms:
                measure.test_weights(term.weights)
        assert population.has_converged

    with threadpool_limits(1, "blas"):
        return min(time_call(fit_population) for _ in range(3))


def time_lme4(trials, directory):
    """Return the seconds of lme4's fit to `trials`, without starting R or reading them, or None without lme4."""
    if not shutil.which("Rscript"):
        return None
    if subprocess.run(["Rscript", "-e", "library(lme4)"], capture_output=True, check=False).returncode:
        return None
    trials.write_csv(directory / "trials.csv")
    command = ["Rscript", Path(__file__).with_name("lme4_labelling.R"), directory / "trials.csv"]
    return float(subprocess.run(command, capture_output=True, text=True, check=True).stdout)


def test_population_model_converges_on_lme4_comparison_data(record_result, tmp_path):
    if path := os.environ.get("CPBATCH_BENCHMARK_TRIALS"):
        group_column = os.environ.get("CPBATCH_BENCHMARK_GROUP", "group")
        trials = encode_responses(pl.read_parquet(path).select("listener", "position", "response", group=group_column))
    else:
        trials = simulate_trials(LISTENER_COUNT, (2,))
    seconds, lme4_seconds = time_population_model(trials), time_lme4(trials, tmp_path)
    record_result(
        "The population model with its errors, on one thread",
        {
            "": Path(path).name if path else "simulated",
            "listeners": f"{trials['listener'].n_unique():,}",
            "trials": f"{trials.height:,}",
            "seconds": f"{seconds:.2f}",
            "lme4, s": f"{lme4_seconds:.1f}" if lme4_seconds else "not installed",
            "speedup": f"{lme4_seconds / seconds:.1f}×" if lme4_seconds else "",
        },
    )


@pytest.mark.parametrize("dimension", SCALING_DESIGNS)
def test_population_model_converges_at_tenfold_size(record_result, dimension):
    previous_seconds = None
    for listener_count, level_counts in SCALING_DESIGNS[dimension]:
        seconds = time_population_model(simulate_trials(listener_count, level_counts))
        record_result(
            "The population model with ten times as much",
            {
                "": f"{listener_count:,} listeners in {' × '.join(map(str, level_counts))} cells",
                "seconds": f"{seconds:.2f}",
                "growth": f"{seconds / previous_seconds:.1f}×" if previous_seconds else "",
            },
        )
        previous_seconds = seconds
