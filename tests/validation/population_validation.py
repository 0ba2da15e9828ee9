"""Validation of the findings about labelling groups in docs/identification.md. All listeners are simulated."""

import zlib

import numpy as np
import polars as pl

import cpbatch
from cpbatch import Reading, Settings
from labelling_cohorts import LabellingStudy
from validation_runner import Bounds, bound_rate_range, run_sections

COHORT_COUNT = 300
MEASURES = ("location", "consistency", "width", "lapse")
LOW, HIGH = (0.02, 0.02), (0.1, 0.1)
# Each has the measures in which its groups truly differ.
CASES = {
    "20 against 20": (LabellingStudy(), ()),
    "skewed population": (LabellingStudy(distribution="skewed"), ()),
    "bimodal population": (LabellingStudy(distribution="bimodal", location_sd=1), ()),
    "heavy tails, normal sigmoid": (LabellingStudy(distribution="heavy-tailed", sigmoid="normal"), ()),
    "groups of 8, skewed": (LabellingStudy(listeners=(8, 8), distribution="skewed"), ()),
    "8 against 32": (LabellingStudy(listeners=(8, 32)), ()),
    "one trial a position": (LabellingStudy(trials=(1, 1)), ()),
    "4 against 20 trials": (LabellingStudy(trials=(4, 20)), ()),
    "9 against 5 steps": (LabellingStudy(positions=(range(1, 10), range(1, 10, 2))), ()),
    "within 16 listeners": (LabellingStudy(listeners=(16, 16), is_within=True, distribution="bimodal"), ()),
    "steep curves (0.8 step)": (LabellingStudy(width=(0.8, 0.8)), ()),
    "lapses of .10": (LabellingStudy(lapses=(HIGH, HIGH)), ()),
    "25% guessers": (LabellingStudy(guessers=0.25), ()),
    "boundary at 9.5": (LabellingStudy(location=(9.5, 9.5)), ()),
    "lapses .02 against .10": (LabellingStudy(lapses=(LOW, HIGH)), ("consistency", "lapse")),
    "one-sided lapses of .15 in one group": (LabellingStudy(lapses=(LOW, (0.15, 0.02))), ("consistency", "lapse")),
    "one-sided lapses of .07 in one group": (LabellingStudy(lapses=(LOW, (0.07, 0.02))), ("consistency", "lapse")),
    "lapses of .10 on opposite sides": (LabellingStudy(lapses=((0.1, 0), (0, 0.1))), ()),
}


def run_cohorts(name, study, cohort_count, **options):
    """Return the result of comparing the groups in each of `cohort_count` cohorts of `study`."""
    counts = study.simulate_counts(cohort_count, zlib.crc32(name.encode()))
    settings = Settings(by="cohort", compare="group", sigmoid=study.sigmoid, replicates=19, **options)
    return cpbatch.run(counts, settings, reading=Reading(labels=("b", "p"), column=["n=n"]))


def compute_rejection_rates(result, term="group"):
    """Return how often each of `MEASURES` is significant by itself, and how often the finding calls any so."""
    effects = result.effects.filter(term=term)
    rates = [(effects.filter(measure=name)["p_value"] <= 0.05).fill_null(False).mean() for name in MEASURES]
    findings = effects.group_by("cohort").agg((pl.col("p_adjusted") <= 0.05).any())
    return [*rates, findings["p_adjusted"].mean()]


def compute_coverage(result, study):
    """Return the lower of the groups' coverage of location and of width, then the coverage of their differences."""

    def compute_rate(table, name, truth):
        truth = float(truth)
        return ((table[f"{name}_low"] <= truth) & (truth <= table[f"{name}_high"])).fill_null(False).mean()

    group_rates = [
        min(
            compute_rate(result.means.filter(group=group), name, truth)
            for group, truth in zip("ab", truths, strict=True)
        )
        for name, truths in (("location", study.location), ("width", study.width))
    ]
    differences = {"location": np.diff(study.location)[0], "width": np.diff(np.log(study.width))[0]}
    effects = result.effects.filter(term="group")
    return group_rates + [
        compute_rate(effects.filter(measure=name), "estimate", truth) for name, truth in differences.items()
    ]


def validate_level_and_coverage(report):
    cohort_count = report.scale_count(COHORT_COUNT)
    level, coverage = bound_rate_range(0, 5, cohort_count), bound_rate_range(94, 100, cohort_count)
    columns = [*MEASURES, "finding", "covers location", "width", "shift", "width ratio"]
    report.start_table("Significant, and covered by the 95% interval", columns)
    for name, (study, true_differences) in CASES.items():
        result = run_cohorts(name, study, cohort_count)
        bounds = [None if measure in true_differences else level for measure in MEASURES]
        bounds += [None if true_differences else level, *[coverage] * 4]
        report.add_row(name, compute_rejection_rates(result) + compute_coverage(result, study), bounds)


def validate_covariates_and_items(report):
    cohort_count = report.scale_count(COHORT_COUNT)
    report.start_table("Significant without a true effect", [*MEASURES, "finding"])
    name, study = (
        "age, which differs between unlike groups",
        LabellingStudy(location=(4.5, 5.5), width=(2.5, 4), age_difference=2),
    )
    result = run_cohorts(name, study, cohort_count, covariate="age")
    report.add_row(name, compute_rejection_rates(result, "age"), bound_rate_range(0, 5, cohort_count))
    report.add_row(
        "its interaction with group",
        compute_rejection_rates(result, "group × age"),
        bound_rate_range(0, 5, cohort_count),
    )
    name, study = "skewed age, 8 against 32", LabellingStudy(listeners=(8, 32), age_difference=0.5, is_age_skewed=True)
    result = run_cohorts(name, study, cohort_count, covariate="age")
    report.add_row(name, compute_rejection_rates(result, "age"), bound_rate_range(0, 5, cohort_count))
    for name, is_within in (("four words a group", False), ("four words a condition, within listeners", True)):
        study = LabellingStudy(trials=(3, 3), words=4, word_sd=0.3, is_within=is_within)
        result = run_cohorts(name, study, cohort_count, item="word")
        report.add_row(name, compute_rejection_rates(result), bound_rate_range(0, 6, cohort_count))


def validate_power(report):
    cohort_count = report.scale_count(COHORT_COUNT)
    report.start_table("Significant with a true effect", [*MEASURES, "finding"])
    for name, study, index, percent in (
        ("half a step apart", LabellingStudy(location=(5, 5.5)), 0, 73),
        ("widths of 3 and 4.5", LabellingStudy(width=(3, 4.5)), 1, 76),
    ):
        bounds = [None] * (len(MEASURES) + 1)
        bounds[index] = Bounds(bound_rate_range(percent, percent, cohort_count).low)
        report.add_row(name, compute_rejection_rates(run_cohorts(name, study, cohort_count)), bounds)


if __name__ == "__main__":
    run_sections(
        {"level": validate_level_and_coverage, "design": validate_covariates_and_items, "power": validate_power}
    )
