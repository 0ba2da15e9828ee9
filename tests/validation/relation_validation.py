"""Validation of the figures in docs/relate.md. All listeners are simulated, and are passed to `run` as counts."""

import itertools
import time

import polars as pl

import cpbatch
from cpbatch import Settings
from two_task_cohort import BASELINES, TwoTaskCohort
from validation_runner import Bounds, bound_rate_range, bound_rates, bound_value, run_sections

GROUP_SIZE = 20
TASKS = ("ax", "abx", "oddity")
# Stimulus count, trials per stimulus, trials per pair and label count. Pairs are two steps apart.
DESIGNS = {
    "5 × 20": (7, 10, 20, 2),
    "9 × 20": (11, 10, 20, 2),
    "9 × 200": (11, 100, 200, 2),
    "13 × 20, 3 labels": (15, 10, 20, 3),
}


def compute_metrics(result, truth):
    """Return the rejection rates, coverage of `truth` and interval widths in `result`, for listeners and groups."""
    listeners = result.listeners.filter(status="ok")
    groups, advantages = (result.means.filter(measure=name) for name in ("categoricity", "advantage"))
    return {
        "significant": (listeners["p_value"] <= 0.05).mean(),
        "advantage": (result.boundaries["p_advantage"] <= 0.05).mean(),
        "coverage": ((listeners["categoricity_low"] <= truth) & (truth <= listeners["categoricity_high"])).mean(),
        "width": (listeners["categoricity_high"] - listeners["categoricity_low"]).median(),
        "group_significant": (groups["p_value"] <= 0.05).mean(),
        "group_advantage": (advantages["p_value"] <= 0.05).mean(),
        "group_coverage": ((groups["mean_low"] <= truth) & (truth <= groups["mean_high"])).mean(),
        "group_width": (groups["mean_high"] - groups["mean_low"]).median(),
        "group_mean": groups["mean"].mean(),
    }


def simulate_design_metrics(listener_count):
    """Return a table of `compute_metrics` for every design, task, baseline and true categoricity."""
    rows = []
    for seed, (design, (stimulus_count, label_trials, pair_trials, label_count)) in enumerate(DESIGNS.items(), 100):
        cohort = TwoTaskCohort(
            listener_count, stimulus_count, label_trials, label_count, group_size=GROUP_SIZE, seed=seed
        )
        for task, baseline, truth in itertools.product(TASKS, BASELINES, (0.0, 0.7)):
            metrics = compute_metrics(cohort.run_relation(task, baseline, truth, pair_trials, by="group"), truth)
            rows.append({"design": design, "task": task, "baseline": baseline, "truth": truth, **metrics})
    return pl.DataFrame(rows)


def report_metrics(report, title, table, key_columns, bounds_by_metric):
    """Add a row per combination of `key_columns` in `table`, with the mean of each metric in `bounds_by_metric`."""
    report.start_table(title, bounds_by_metric)
    for key, rows in table.group_by(key_columns, maintain_order=True):
        means = rows.select(pl.mean(*bounds_by_metric)).row(0)
        report.add_row(", ".join(map(str, key)), means, list(bounds_by_metric.values()), ".3f")


def validate_designs(report):
    group_count = report.scale_count(50)
    listener_count, pooled_group_count = GROUP_SIZE * group_count, len(TASKS) * group_count
    table, cell_keys = simulate_design_metrics(listener_count), ["design", "baseline"]
    null_rows, categorical_rows = table.filter(truth=0), table.filter(truth=0.7)

    # The manual quotes the worst cell, so its figure bounds every cell. Groups are pooled over the tasks.
    bounds = {
        "significant": bound_rate_range(0, 2.9, listener_count),
        "advantage": bound_rate_range(0, 2.4, listener_count),
    }
    report_metrics(report, "False positives for listeners", null_rows, [*cell_keys, "task"], bounds)
    bounds = {
        "group_significant": bound_rate_range(0, 3.3, pooled_group_count),
        "group_advantage": bound_rate_range(0, 2.0, pooled_group_count),
    }
    report_metrics(report, "False positives for groups", null_rows, cell_keys, bounds)
    bounds = {"coverage": bound_rate_range(97.8, 100, listener_count)}
    report_metrics(report, "Coverage for listeners", table, [*cell_keys, "task", "truth"], bounds)
    bounds = {"group_coverage": bound_rate_range(93.3, 100, pooled_group_count)}
    report_metrics(report, "Coverage for groups", table, [*cell_keys, "truth"], bounds)
    # The documented means are 0.65 to 0.72.
    bounds = {"group_mean": Bounds(0.62, 0.75), "significant": None, "group_significant": None}
    report_metrics(report, "A categoricity of 0.7", categorical_rows, cell_keys, bounds)
    for design, percent_range in (("5 × 20", (25, 32)), ("9 × 20", (75, 89))):
        rows = categorical_rows.filter(pl.col("baseline").is_in(["Weber", "anchored"]), design=design)
        bounds = {"group_significant": bound_rate_range(*percent_range, pooled_group_count)}
        report_metrics(report, "A categoricity of 0.7 on a steep baseline", rows, cell_keys, bounds)

    metrics = ["significant", "width", "group_width"]
    report.start_table("A categoricity of 0.7 on a flat baseline", metrics)
    for design, task, percent, *widths in (
        ("5 × 20", "ax", 86, 2.0, 0.42),
        ("9 × 20", "ax", 94, 1.3, 0.19),
        ("9 × 20", "abx", 39, 2.0, 0.40),
        ("9 × 200", "ax", 100, 0.35, 0.05),
    ):
        report.add_row(
            f"{design}, {task}",
            categorical_rows.filter(design=design, task=task, baseline="flat").select(metrics).row(0),
            bound_rates([percent], listener_count) + [bound_value(width, 0.15 * width) for width in widths],
            ".3f",
        )


def validate_dense_design(report):
    listener_count = GROUP_SIZE * report.scale_count(25)
    cohort = TwoTaskCohort(listener_count, 150, 2, group_size=GROUP_SIZE, seed=5)
    report.start_table(f"130 × 2, for {listener_count} listeners", ["significant", "coverage"])
    for baseline, truth in itertools.product(BASELINES, (0.0, 0.7)):
        metrics = compute_metrics(cohort.run_relation("ax", baseline, truth, 2, by="group", distance=20), truth)
        report.add_row(
            f"{baseline}, categoricity {truth}",
            [metrics["significant"], metrics["coverage"]],
            [None if truth else bound_rate_range(0, 1.4, listener_count), bound_rate_range(96.8, 100, listener_count)],
        )


def validate_item_effects(report):
    group_count = report.scale_count(100)
    cohort = TwoTaskCohort(GROUP_SIZE * group_count, 11, 10, group_size=GROUP_SIZE, seed=10)
    columns = ["significant", "advantage", "group_significant", "group_advantage"]
    report.start_table(f"False positives with item SD 0.3, in {group_count} groups", columns)
    for name, is_shared, group_percent in (("independent", False, None), ("shared within a group", True, 6)):
        result = cohort.run_relation("ax", "flat", 0.0, 20, by="group", item_sd=0.3, shared_items=is_shared)
        metrics, bounds = compute_metrics(result, 0.0), bound_rates((None, None, group_percent, None), group_count)
        report.add_row(name, [metrics[column] for column in columns], bounds)


def validate_weak_boundaries(report):
    listener_count = report.scale_count(1000)
    report.start_table(
        f"Power for a weak boundary, of {listener_count} listeners", ["categoricity", "advantage", "free peak"]
    )
    for stimulus_count, task, truth, percentages in (
        (7, "ax", 0.4, (40, 38, 41)),
        (11, "ax", 0.3, (36, 35, 28)),
        (11, "ax", 0.5, (72, 68, 62)),
        (11, "abx", 0.8, (48, 44, 42)),
    ):
        cohort = TwoTaskCohort(listener_count, stimulus_count, 10, seed=20)
        pairs = cpbatch.run(cohort.simulate_pairs(task, "flat", truth, 20), Settings(task=task, max_peaks=1), jobs=1)
        listeners = cpbatch.relate(cohort.identification_result, pairs).listeners
        detections = listeners["p_value"] <= 0.05, listeners["p_advantage"] <= 0.05, pairs.listeners["peaks"] > 0
        report.add_row(
            f"{stimulus_count - 2} × 20, {task}, categoricity {truth}",
            [is_detected.sum() / listener_count for is_detected in detections],
            bound_rates(percentages, listener_count),
        )


def validate_comparisons(report):
    comparison_count, study_size = report.scale_count(100), 2 * GROUP_SIZE
    cohort = TwoTaskCohort(study_size * comparison_count, 11, 10, group_size=study_size, seed=30, width_ratio=2)
    report.start_table(f"{comparison_count} comparisons of groups whose labelling widths differ", ["significant"])
    for baseline, truth, percent in (("flat", (0.6, 0.6), 4), ("anchored", (0.6, 0.6), 5), ("flat", (0.8, 0.4), 100)):
        result = cohort.run_relation("ax", baseline, truth, 20, by="group", compare="half")
        rate = (result.comparisons.filter(measure="categoricity")["p_value"] <= 0.05).mean()
        report.add_row(f"{baseline}, categoricity {truth}", rate, bound_rates([percent], comparison_count))


def report_speed(report):
    listener_count = report.scale_count(10_000)
    cohort = TwoTaskCohort(listener_count, 11, 10, seed=40)
    counts = cohort.simulate_pairs("ax", "flat", 0.7, 20)
    start_time = time.process_time()
    pairs = cpbatch.run(counts, jobs=1)
    split_time = time.process_time()
    cpbatch.relate(cohort.identification_result, pairs, jobs=1)
    durations = split_time - start_time, time.process_time() - split_time
    report.start_table("CPU seconds", ["discrimination", "relate"])
    report.add_row(f"{listener_count} listeners", durations, format_spec=".1f")


if __name__ == "__main__":
    run_sections(
        {
            "designs": validate_designs,
            "dense-design": validate_dense_design,
            "item-effects": validate_item_effects,
            "weak-boundaries": validate_weak_boundaries,
            "comparisons": validate_comparisons,
            "speed": report_speed,
        }
    )
