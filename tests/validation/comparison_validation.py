"""Validation of the figures in docs/comparisons.md."""

import numpy as np
import polars as pl
from scipy.special import expit, logit

import cpbatch
import synthetic_cohorts
from cpbatch import Settings
from cpbatch.experiments.discrimination.cohort.measures import build_measures
from cpbatch.stats.advantage import compute_advantages, compute_group_advantage
from cpbatch.stats.comparisons import Measure, build_comparison_tables, compare_measures
from cpbatch.stats.groups import partition_groups
from validation_runner import bound_rate_range, bound_rates, run_sections

PAIR_POSITIONS = np.arange(1.0, 10)
MIN_POOL_SIZE = 100  # Groups are sampled from a pool without replacement, so --scale must not make it too small.
# Each design is a list of (listener count, the levels of the two factors in each of their rows).
DESIGNS = {
    "between, 20 and 20": [(20, [(0, 0)]), (20, [(1, 0)])],
    "between, 8 and 32": [(8, [(0, 0)]), (32, [(1, 0)])],
    "within, 16": [(16, [(0, 0), (1, 0)])],
    "2 × 2 between, 6 to 14": [(6, [(0, 0)]), (10, [(0, 1)]), (14, [(1, 0)]), (10, [(1, 1)])],
    "2 × 2 mixed, 10 and 20": [(10, [(0, 0), (0, 1)]), (20, [(1, 0), (1, 1)])],
    "2 × 2 within, 12": [(12, [(0, 0), (0, 1), (1, 0), (1, 1)])],
}
MANY_LEVEL_DESIGNS = {
    "between, 6 groups of 8": [(8, [(level, 0)]) for level in range(6)],
    "within, 16 at 4 levels": [(16, [(level, 0) for level in range(4)])],
}
# The name of a design, and whether it has a covariate.
FINDING_CASES = [
    *((name, False) for name in (*list(DESIGNS)[:3], *MANY_LEVEL_DESIGNS)),
    *((name, True) for name in list(DESIGNS)[:3]),
]
# Discrimination curves without a boundary, on positions from 0 to 1.
NULL_CURVES = {
    "flat": lambda x: 0.4 + 0 * x,
    "sloping": lambda x: 0.25 + 0.4 * x,
    "Weber": lambda x: 0.15 + 0.7 / (1 + 5 * x),
    "anchored": lambda x: 0.3 + 1.6 * (x - 0.5) ** 2,
    "shelf": lambda x: 0.25 + 0.45 * expit(25 * (x - 0.25)),
}


def simulate_peak_counts(listener_count, height, mean_location, rng):
    """Simulate 9 pairs × 20 trials, one step apart. Baseline, height and location vary between listeners."""
    peak_rate = expit(logit(height) + rng.normal(0, 0.4, (listener_count, 1)))
    baseline = expit(logit(0.2) + rng.normal(0, 0.4, (listener_count, 1)))
    rates = baseline + (peak_rate - baseline) * np.exp(
        -0.5 * (PAIR_POSITIONS - rng.normal(mean_location, 0.4, (listener_count, 1))) ** 2
    )
    return synthetic_cohorts.build_count_table([(PAIR_POSITIONS, row, 20 - row) for row in rng.binomial(20, rates)])


def fit_discrimination_pool(listener_count, height, mean_location, seed):
    """Return a table of fitted listeners to sample groups from, and their measures."""
    trials = simulate_peak_counts(listener_count, height, mean_location, np.random.default_rng(seed))
    result = cpbatch.run(trials, Settings(max_peaks=1, replicates=99, boundary=mean_location), jobs=1)
    return build_measures(result.listeners, result.peaks.lazy(), result.record.settings)


def build_cells(design):
    """Return a row of `listener`, `a` and `b` for each listener and cell of `design`."""
    listener_levels = [rows for count, rows in design for _ in range(count)]
    cell_rows = [(listener_id, *levels) for listener_id, rows in enumerate(listener_levels) for levels in rows]
    return pl.DataFrame(cell_rows, ["listener", "a", "b"], orient="row")


def estimate_rejection_rates(pools, measures, design, sample_count, seed=0):
    """Return the rejection rate by term and measure. `pools` has a listener table per level of the first factor."""
    rng, comparisons = np.random.default_rng(seed), []
    cells = build_cells(design).sort("a")
    factors = ["a", "b"] if cells["b"].max() else ["a"]
    for _ in range(sample_count):
        samples = [
            pool[rng.choice(pool.height, (cells["a"] == level).sum(), replace=False)]
            for level, pool in enumerate(pools)
        ]
        table = pl.concat(samples).drop("listener").hstack(cells)
        comparisons.append(compare_measures(table, measures, factors, 199, rng))
    is_rejected = (pl.col("p_value") <= 0.05).fill_null(False)
    return pl.concat(comparisons).group_by("term", "measure", maintain_order=True).agg(rate=is_rejected.mean())


def estimate_advantage_rates(curve, pair_count, trial_count, boundary, group_count, seed=0, item_sd=0):
    """Return the rates of significant advantages for listeners and for groups of 20, with varying baselines."""
    rng, x = np.random.default_rng(seed), np.linspace(0, 1, pair_count)
    intercepts = rng.normal(0, 0.4, (20 * group_count, 1))
    rates = expit(logit(curve(x)) + intercepts + rng.normal(0, item_sd, (group_count, pair_count)).repeat(20, axis=0))
    counts = synthetic_cohorts.build_count_table(
        [(x, row, trial_count - row) for row in rng.binomial(trial_count, rates)]
    )
    listener_results = compute_advantages(counts, ["listener"], pl.lit(boundary))
    group_results = pl.concat(compute_group_advantage(group, 0.05) for group in listener_results.iter_slices(20))
    return (listener_results["p_advantage"] <= 0.05).mean(), (group_results["p_value"] <= 0.05).mean()


def estimate_weak_boundary_power(pair_count, peak_increase, group_count, seed=0):
    """Return how often the advantage and a free peak detect `peak_increase`: for listeners, then for groups of 20."""
    rng, x = np.random.default_rng(seed), np.arange(float(pair_count))
    curve = 0.3 + peak_increase * np.exp(-0.5 * ((x - pair_count // 2) / 0.6) ** 2)
    rates = expit(logit(curve) + rng.normal(0, 0.4, (20 * group_count, 1)))
    counts = synthetic_cohorts.build_count_table([(x, row, 20 - row) for row in rng.binomial(20, rates)])
    counts = counts.with_columns(group=pl.int_range(pl.len()) // (20 * pair_count))
    settings = Settings(by="group", boundary=pair_count // 2, max_peaks=1, replicates=199)
    result = cpbatch.run(counts, settings, jobs=1)
    return (
        (result.listeners["p_advantage"] <= 0.05).mean(),
        (result.listeners["peaks"] > 0).mean(),
        (result.advantage["p_value"] <= 0.05).mean(),
        (result.pooled_fits.filter("selected")["peaks"] > 0).mean(),
    )


def estimate_finding_rates(pool, measures, keys, design, has_covariate, sample_count):
    """Return the highest rate over terms of a significant `p_adjusted`, and that over terms and measures of `p_value`.

    `pool` has a row for each `listener` and value of `keys`. The covariate is skewed, and rises with the level of `a`.
    """
    rng, cells, tables = np.random.default_rng(0), build_cells(design), []
    pool = pool.with_columns(source=pl.col("listener").rank("dense").cast(pl.Int64)).drop("listener")
    factors, covariates = ["a", "b"] if cells["b"].max() else ["a"], ["age"] * has_covariate
    for seed in range(sample_count):
        sample = cells.with_columns(
            source=1 + rng.choice(pool["source"].max(), cells.height, replace=False),
            age=pl.col("a").mean().over("listener") + pl.Series(rng.exponential(size=cells.height))[cells["listener"]],
        )
        groups = partition_groups(sample.join(pool, on="source", maintain_order="left_right"), keys)
        settings = Settings(compare=factors, covariate=covariates, replicates=199, seed=seed)
        tables.append(build_comparison_tables(groups, measures, settings)["effects"].with_columns(study=seed))
    effects = pl.concat(tables).with_columns((pl.col("p_value", "p_adjusted") <= 0.05).fill_null(False))
    findings = effects.group_by("term", "study").agg(pl.col("p_adjusted").any()).group_by("term").mean()
    rejections = effects.group_by("term", "measure").agg(pl.col("p_value").mean())
    return findings["p_adjusted"].max(), rejections["p_value"].max()


def pivot_compared_values(result, keys):
    """Return the listeners of `result` with a column for each compared measure, the measures, and `keys`."""
    pool = result.compared_values.pivot("measure", index=["listener", *keys], values="measure_value")
    return pool, [Measure(name, pl.col(name)) for name in pool.columns[1 + len(keys) :]], keys


def validate_findings(report):
    sample_count, pool_size = report.scale_count(400), max(report.scale_count(600), MIN_POOL_SIZE)
    number = pl.col("listener").rank("dense").alias("number")
    adaptation_trials = cpbatch.simulate_adaptation(pool_size).trials.drop("word").with_columns(number)
    tasks = cpbatch.simulate_both(pool_size)
    task_results = (
        cpbatch.run(tasks.labelling.with_columns(number), Settings(replicates=19), jobs=1),
        cpbatch.run(tasks.discrimination, Settings(max_peaks=1, replicates=19), jobs=1),
    )
    pools = {
        "discrimination": (*fit_discrimination_pool(pool_size, 0.75, 4, 1), []),
        "adaptation": pivot_compared_values(
            cpbatch.run(adaptation_trials, Settings(covariate="number"), jobs=1), ["test_stop"]
        ),
        "relate": pivot_compared_values(cpbatch.relate(*task_results, covariate="number", jobs=1), []),
    }
    columns = [f"{name}: {statistic}" for name in pools for statistic in ("finding", "measure")]
    report.start_table("False findings and false positives of one measure, for the worst term", columns)
    for name, has_covariate in FINDING_CASES:
        design = (DESIGNS | MANY_LEVEL_DESIGNS)[name]
        rates = [estimate_finding_rates(*pool, design, has_covariate, sample_count) for pool in pools.values()]
        report.add_row(name + ", with a covariate" * has_covariate, rates, bound_rate_range(0, 8, sample_count))


def report_null_rates(report, pool, measures, max_percentages):
    """Add the false positive rates of every design, term and measure. `max_percentages` has an entry per design."""
    sample_count = report.scale_count(1000)
    report.start_table("Discrimination without a difference", [measure.name for measure in measures])
    for seed, ((name, design), max_percent) in enumerate(zip(DESIGNS.items(), max_percentages, strict=True)):
        rates = estimate_rejection_rates([pool, pool], measures, design, sample_count, seed)
        for (term,), rows in rates.group_by("term", maintain_order=True):
            report.add_row(f"{name}: {term}", rows["rate"], bound_rate_range(0, max_percent, sample_count))


def validate_discrimination(report):
    sample_count = report.scale_count(1000)
    pool_size = max(report.scale_count(4000), MIN_POOL_SIZE)
    pool, measures = fit_discrimination_pool(pool_size, 0.75, 4, 1)
    report_null_rates(report, pool, measures, (7.1, 6.0, 6.2, 6.8, 6.0, 6.2))

    report.start_table("Discrimination power, 20 against 20", ["height"])
    pools = [fit_discrimination_pool(pool_size, 0.86, 4, 2)[0], pool]
    rates = estimate_rejection_rates(pools, measures[2:3], DESIGNS["between, 20 and 20"], sample_count)
    report.add_row("heights .86 and .75", rates["rate"], bound_rates([73], sample_count))

    design_names = list(DESIGNS)[:2]
    report.start_table("False positives for location when only heights differ", design_names)
    for location, height, max_percent in ((4, 0.55, 5.9), (4, 0.4, 5.5), (3, 0.55, 5.9), (3, 0.4, 8.1)):
        pools = [
            fit_discrimination_pool(pool_size, peak_height, location, seed)[0]
            for seed, peak_height in ((4, height), (3, 0.86))
        ]
        report.add_row(
            f"heights {height} and 0.86, at pair {location}",
            [
                estimate_rejection_rates(pools, measures[1:2], DESIGNS[name], sample_count)["rate"]
                for name in design_names
            ],
            bound_rate_range(0, max_percent, sample_count),
        )


def validate_advantage(report):
    # The documented maxima over designs and boundary locations, for listeners and for groups.
    max_percentages = {
        "flat": (2.3, 2.7),
        "sloping": (1.6, 0),
        "Weber": (0.1, 0),
        "anchored": (0.1, 0),
        "shelf": (5.1, 5.9),
    }
    group_count = report.scale_count(1000)
    report.start_table(
        f"False positives of the advantage in {group_count} groups of 20, max of three locations",
        ["listeners", "groups"],
    )
    for name, curve in NULL_CURVES.items():
        listener_percent, group_percent = max_percentages[name]
        bounds = (
            bound_rate_range(0, listener_percent, 20 * group_count),
            bound_rate_range(0, group_percent, group_count),
        )
        for pair_count, trial_count in ((6, 10), (9, 20), (9, 200)):
            rates = [
                estimate_advantage_rates(curve, pair_count, trial_count, boundary, group_count, seed)
                for seed, boundary in enumerate((0.25, 0.45, 0.75))
            ]
            report.add_row(f"{name}, {pair_count} × {trial_count}", np.max(rates, axis=0), bounds)
    # A group's listeners share their item effects, so only the groups are independent samples.
    rates = estimate_advantage_rates(NULL_CURVES["flat"], 9, 20, 0.5, group_count, item_sd=0.3)
    report.add_row("flat with item effects, 9 × 20", rates, bound_rates((4.2, 19), group_count))


def validate_weak_boundaries(report):
    group_count = report.scale_count(50)
    report.start_table(
        f"Power for a weak boundary, in {group_count} groups of 20",
        ["listeners: advantage", "listeners: free peak", "groups: advantage", "groups: free peak"],
    )
    for pair_count, peak_increase, listener_percentages, group_percentages in (
        (6, 0.1, (9, 11), (84, 0)),
        (9, 0.1, (11, 9), (88, 0)),
        (6, 0.25, (38, 33), (100, 84)),
        (9, 0.25, (51, 37), (100, 84)),
    ):
        report.add_row(
            f"an increase of {peak_increase} on {pair_count} pairs",
            estimate_weak_boundary_power(pair_count, peak_increase, group_count),
            bound_rates(listener_percentages, 20 * group_count) + bound_rates(group_percentages, group_count),
        )


if __name__ == "__main__":
    run_sections(
        {
            "discrimination": validate_discrimination,
            "findings": validate_findings,
            "advantage": validate_advantage,
            "weak-boundaries": validate_weak_boundaries,
        }
    )
