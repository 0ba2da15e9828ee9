"""Reference values for `power`, computed with `simulate` and `run`."""

import polars as pl

import cpbatch
from cpbatch import Settings


def simulate_comparison_power(experiment, listener_count, cohort_count, settings=None, seed=1, **options):
    """Return, for each measure, the proportion of significant tests and the median difference.

    A primary measure is significant by `p_adjusted`, and any other by `p_value`.
    """
    trials = getattr(cpbatch, f"simulate_{experiment}")(
        listener_count, cohorts=cohort_count, seed=seed, **options
    ).trials
    tests = cpbatch.run(trials, Settings(by="cohort", compare="group", **settings or {})).comparisons
    power_table = tests.group_by("measure").agg(
        (pl.coalesce("p_adjusted", "p_value") <= 0.05).fill_null(False).mean(), pl.median("difference")
    )
    return power_table.rows_by_key("measure", unique=True)


def compute_peak_detection_rate(trials, settings=None):
    return (cpbatch.run(trials, settings).listeners["peaks"].fill_null(0) > 0).mean()
