"""Validation of the figures in docs/power.md."""

import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from functools import partial
from unittest import mock

import numpy as np
import polars as pl

import cpbatch
import power_reference
from cpbatch import InputError, Settings
from cpbatch.experiments.discrimination import power as discrimination_power
from cpbatch.experiments.identification import power as identification_power
from cpbatch.power import comparisons
from validation_runner import Bounds, bound_rate_range, bound_rates, bound_value, run_sections

PEAK_OPTIONS = {"baseline": 0.3, "peaks": [(50, 10, 0.8)], "positions": 9, "repetitions": 20}
DIFFERENCES = {
    "discrimination": ("height", PEAK_OPTIONS | {"item_sd": 0.2, "trend": 0.5}, {"peaks": [(50, 10, 0.73)]}),
    "identification": ("location", {"positions": 9, "repetitions": 10, "item_sd": 0.3}, {"location": 56.25}),
    "adaptation": ("d_prime", {"blocks": 1, "listener_sd": 0.5}, {"lapse": 0.1}),
}
# Each pilot has two equal groups; `versus` gives the options that differ in the second.
PILOTS = {
    "weak peaks": {"baseline": 0.3, "peaks": [(45, 7, 0.55)]},
    "half with a peak": {"baseline": 0.3, "peaks": [(45, 7, 0.7)], "versus": {"peaks": []}},
    "scattered peaks": {"baseline": 0.3, "peaks": [(50, 7, 0.62)], "location_sd": 18, "listener_sd": 0.6},
    "weak, with trend and item effects": {"baseline": 0.3, "peaks": [(45, 7, 0.6)], "trend": 1.2, "item_sd": 0.3},
    "labellers on 9 pairs": {"baseline": 0.3, "labeller": (45, 30, 0.5), "distance": 25, "positions": 9},
    "only a trend": {"baseline": 0.4, "trend": 1.5},
}
FAST_SETTINGS = Settings(replicates=199, max_peaks=2)
# The parameter that differs in the second group, its value there, and the repetition count.
COST_STUDIES = {"identification": ("location", 56.25, 10), "discrimination": ("baseline", 0.35, 2)}
# The fits and tests of a study, each with the module that calls it.
TIMED_FUNCTIONS = (
    (comparisons, "compare_measures"),
    (identification_power, "BoundaryPopulation"),
    (discrimination_power, "count_boundaries"),
    (discrimination_power, "fit_models"),
    (discrimination_power, "build_measures"),
)


def compute_power_table(experiment, listener_count, **options):
    design = {name: [options.pop(name)] for name in ("positions", "repetitions", "blocks") if name in options}
    return getattr(cpbatch, f"power_{experiment}")(listeners=[listener_count], **design, **options).table


def compute_pilot_power(trials, settings, listener_count=1, **options):
    with tempfile.TemporaryDirectory() as directory:
        cpbatch.run_to_folder(trials, directory, settings, report=False)
        return cpbatch.power_from_results(directory, listeners=[listener_count], **options).table


def measure_command(*arguments):
    """Run `cpbatch power` with `arguments`, and return its CPU seconds and peak megabytes."""
    with tempfile.TemporaryDirectory() as directory:
        command = [sys.executable, "-m", "cpbatch_cli", "power", *arguments, "-o", directory]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
            _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise subprocess.CalledProcessError(os.waitstatus_to_exitcode(status), command)
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def validate_command_cost(report):
    simulation_count = report.scale_count(1000)
    report.start_table(f"The command, for {simulation_count} cohorts of 20 against 20", ["CPU seconds", "peak MB"])
    for experiment, (parameter, value, repetition_count) in COST_STUDIES.items():
        arguments = (
            experiment,
            f"--versus={parameter}={value}",
            f"--repetitions={repetition_count}",
            "--measure=location",
        )
        measure_command(*arguments, "--simulations=2")  # Fill the kernel cache.
        cost = measure_command(*arguments, f"--simulations={simulation_count}")
        # The documented peaks are 289 and 267 MB.
        report.add_row(experiment, cost, [None, Bounds(high=350)], ".1f")


def report_study_cost(report):
    durations = []

    def time_call(function, *arguments, **options):
        start_time, result = time.process_time(), function(*arguments, **options)
        durations.append(time.process_time() - start_time)
        return result

    simulation_count = report.scale_count(1000)
    report.start_table(f"CPU seconds for {simulation_count} cohorts of 20 against 20", ["fits and tests", "the study"])
    with ExitStack() as patches:
        for module, name in TIMED_FUNCTIONS:
            patches.enter_context(mock.patch.object(module, name, partial(time_call, getattr(module, name))))
        for experiment, (parameter, value, repetition_count) in COST_STUDIES.items():
            options = {"versus": {parameter: value}, "repetitions": repetition_count, "measures": ["location"]}
            run_study = partial(compute_power_table, experiment, 20, jobs=1, **options)
            run_study(simulations=1)  # Load the kernels.
            durations.clear()
            time_call(run_study, simulations=simulation_count)
            report.add_row(experiment, [sum(durations[:-1]), durations[-1]], format_spec=".1f")


def validate_agreement(report):
    # The power with its interval, and the rate from `simulate` and `run`.
    documented_rates = {
        "discrimination": (23, 19, 27, 20),
        "identification": (68, 63, 73, 67),
        "adaptation": (14, 12, 17, 16),
    }
    simulation_count, cohort_count = report.scale_count(400), report.scale_count(60)
    columns = ["detected", "detected_low", "detected_high"]
    report.start_table(
        "Power against `simulate` and `run`", [*columns, "reference", "difference", "reference difference"]
    )
    for experiment, (measure, options, versus) in DIFFERENCES.items():
        table = compute_power_table(
            experiment, 20, measures=[measure], versus=versus, simulations=simulation_count, **options
        )
        settings = {"measure": measure} | ({"max_peaks": 1} if experiment == "discrimination" else {})
        reference_rate, reference_difference = power_reference.simulate_comparison_power(
            experiment, 20, cohort_count, settings, versus=versus, **options
        )[measure]
        *percentages, reference_percent = documented_rates[experiment]
        report.add_row(
            f"{experiment}, {measure}",
            [*table.select(columns).row(0), reference_rate, table["difference"][0], reference_difference],
            bound_rates(percentages, simulation_count) + bound_rates((reference_percent, None, None), cohort_count),
            ".3f",
        )


def validate_level(report):
    """Count the null cohorts in which any primary measure is detected, and those of each other measure."""
    simulation_count, unadjusted_measures = (
        report.scale_count(200),
        {"identification": ["width", "lapse", "proportion"]},
    )
    report.start_table(f"False positives in {simulation_count} cohorts of 12 and 12", ["detected"])
    for experiment, (_, options, _) in DIFFERENCES.items():
        for within in (None, 0.7):
            outcomes = getattr(cpbatch, f"power_{experiment}")(
                listeners=12, versus={}, within=within, simulations=simulation_count, **options
            ).simulations
            is_unadjusted = pl.col("measure").is_in(unadjusted_measures.get(experiment, []))
            family = pl.when(is_unadjusted).then("measure").otherwise(pl.lit("any primary measure"))
            findings = outcomes.group_by(family, "simulation", maintain_order=True).agg(pl.max("detected"))
            for measure, rate in findings.group_by("measure", maintain_order=True).agg(pl.mean("detected")).iter_rows():
                name = f"{experiment}, {'within' if within else 'between'}, {measure}"
                report.add_row(name, rate, bound_rate_range(0, 5, simulation_count))


def validate_discrimination_pilots(report):
    """Compare the power predicted from 20-listener pilots with the truth, at their trial count and five times that."""
    # The true percentages, and the predicted proportions. None means that every pilot is rejected.
    documented_power = {
        "weak peaks": ((31, 86), (0.37, 0.77)),
        "half with a peak": ((36, 52), (0.33, 0.58)),
        "scattered peaks": ((42, 74), (0.41, 0.66)),
        "weak, with trend and item effects": ((31, 87), (0.35, 0.74)),
        "labellers on 9 pairs": ((56, 99), (0.53, 0.94)),
        "only a trend": ((3, 5), None),
    }
    pilot_count, cohort_count = report.scale_count(20), report.scale_count(120)
    report.start_table(
        f"Listeners with a peak, and the mean prediction of {pilot_count} pilots",
        ["true", "true, × 5", "predicted", "predicted, × 5", "intervals above the truth", "pilots rejected"],
    )
    for name, options in PILOTS.items():
        simulate_cohort = partial(cpbatch.simulate_discrimination, **{"positions": 40, "versus": {}} | options)
        repetition_counts = [20, 100] if "positions" in options else [5, 25]
        true_power = [
            power_reference.compute_peak_detection_rate(
                simulate_cohort(3, repetitions=count, cohorts=cohort_count).trials, FAST_SETTINGS
            )
            for count in repetition_counts
        ]
        predictions = []
        for seed in range(pilot_count):
            trials = simulate_cohort(10, repetitions=repetition_counts[0], seed=seed).trials
            with suppress(InputError):
                table = compute_pilot_power(
                    trials, FAST_SETTINGS, repetitions=repetition_counts, simulations=50, seed=seed
                )
                predictions.append([*table["detected"], np.mean(table["detected_low"].to_numpy() > true_power)])
        true_percentages, documented_predictions = documented_power[name]
        bounds = bound_rates(true_percentages, 6 * cohort_count)
        if documented_predictions:
            # The mean of 20 pilots is accurate to about 0.06.
            bounds += [bound_value(prediction, 0.09) for prediction in documented_predictions]
            bounds += bound_rates([0.5], 2 * pilot_count) + bound_rates([0], pilot_count)
        else:
            bounds += bound_rates((None, None, None, 100), pilot_count)
        means = np.mean(predictions or [[np.nan] * 3], axis=0)
        report.add_row(name, [*true_power, *means, 1 - len(predictions) / pilot_count], bounds)


def validate_identification_pilots(report):
    """Compare the interval width of a two-group difference predicted from 20-listener pilots with the truth."""
    study_options, key_columns = {"repetitions": [4, 20], "measures": ["location", "width"]}, ["repetitions", "measure"]
    pilot_count = report.scale_count(10)
    report.start_table(f"Predicted over true interval width, median of {pilot_count} pilots", ["ratio"])
    # The documented ranges, 0.8 to 1.1 and 1.1 to 1.3, with a margin.
    bounds = {"location": Bounds(0.75, 1.2), "width": Bounds(0.95, 1.45)}
    for name, options in (
        ("steep", {"width": 15}),
        ("default", {}),
        ("noisy", {"width": 90, "lapse": 0.08, "guessers": 0.15}),
    ):
        true_table = cpbatch.power_identification(
            positions=[7], simulations=report.scale_count(50), **study_options, **options
        ).table
        cohorts = (
            cpbatch.simulate_identification(20, positions=7, repetitions=4, seed=seed, **options)
            for seed in range(pilot_count)
        )
        predictions = pl.concat(
            compute_pilot_power(cohort.trials, Settings(), 20, simulations=8, **study_options) for cohort in cohorts
        )
        widths = predictions.group_by(key_columns, maintain_order=True).agg(pl.median("difference_interval"))
        ratios = widths.with_columns(pl.col("difference_interval") / true_table["difference_interval"])
        for repetition_count, measure, ratio in ratios.iter_rows():
            report.add_row(f"{name}, {repetition_count} repetitions, {measure}", ratio, bounds[measure], ".2f")


if __name__ == "__main__":
    run_sections(
        {
            # This runs first, because a child process inherits its parent's peak memory.
            "command-cost": validate_command_cost,
            "study-cost": report_study_cost,
            "agreement": validate_agreement,
            "level": validate_level,
            "discrimination-pilots": validate_discrimination_pilots,
            "identification-pilots": validate_identification_pilots,
        }
    )
