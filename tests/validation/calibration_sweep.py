"""Parameter sweeps for the constants in discrimination's calibration.py. Pass constant names, or none for all.

Each constant is the least conservative value that keeps its error rate within the limit stated here. A sweep includes
values that exceed the limit, so its figures have no bounds.
"""

from functools import partial
from unittest import mock

import numpy as np

import boundary_validation as boundaries
import cpbatch
import inference_validation as inference
import synthetic_cohorts
from cpbatch.experiments.discrimination import calibration
from validation_runner import run_sections


def evaluate_shape_level(report):
    """The overcount rate must be at most 8%."""
    listener_count = report.scale_count(2000)
    overcount_rates = [
        np.mean(boundaries.simulate_boundary_counts(curve, design, listener_count) > true_count)
        for curve, true_count in boundaries.SHAPES.values()
        for design in boundaries.DESIGNS
    ]
    curve, _ = boundaries.PEAKED_SHAPES["shallow labeller"]
    power = np.mean(boundaries.simulate_boundary_counts(curve, (7, 20), listener_count) > 0)
    return {"max overcount rate": max(overcount_rates), "power for a shallow labeller on 7 pairs": power}


def evaluate_item_sd(report):
    """Cohort accuracy with item SD 0.3 must be at least 90%."""
    metrics = {}
    for name, location in (("no peak", None), ("peak", 0.45)):
        rates = boundaries.estimate_cohort_accuracy("flat", (9, 20), 24, report.scale_count(200), location, 0.3)
        metrics[f"{name}: pooled count"], metrics[f"{name}: and class proportions"] = rates
    return metrics


def evaluate_weak_peak_coverage(report):
    """The interval coverage for weak peaks must be at least 90%."""
    coverage, _ = inference.estimate_weak_peak_coverage(report.scale_count(2000))
    return dict(zip(inference.PEAK_PARAMETERS, coverage, strict=True))


def evaluate_class_estimates(report):
    """The coverage of class proportions must be at least 95%."""
    cohort_count = report.scale_count(100)
    coverage = inference.evaluate_cohorts(cohort_count, 62, inference.FIRST_OR_BOTH, jobs=-1)["covered"]
    accuracy = boundaries.estimate_cohort_accuracy("shelf", (130, 2), 62, cohort_count, shift_sd=0.1)
    columns = "0 peaks", "1 peak", "2 peaks", "shelf: pooled count", "shelf: and class proportions"
    return dict(zip(columns, [*coverage, *accuracy], strict=True))


def evaluate_screening(report):
    """At least 98% of the replicates that reach the observed gain must pass screening."""

    def count_exceedances():
        fits = cpbatch.run(synthetic_cohorts.simulate_heterogeneous_cohort(report.scale_count(600))).fits
        return fits["p_value"].to_numpy() * 1000 - 1, fits["replicates"].to_numpy() == 999

    screened_counts, is_screened_complete = count_exceedances()
    with mock.patch.object(calibration, "SCREENING_MIN_GAIN", np.inf):
        unscreened_counts, is_unscreened_complete = count_exceedances()
    is_complete = is_screened_complete & is_unscreened_complete
    return {"passed": screened_counts[is_complete].sum() / unscreened_counts[is_complete].sum()}


SWEEPS = {
    "SCREENING_GAIN_FRACTION": (evaluate_screening, (0.5, 0.6, 0.7)),
    "SHAPE_ALPHA_FACTOR": (evaluate_shape_level, (1.0, 1.3, 1.6)),
    "DEFAULT_ITEM_SD": (evaluate_item_sd, (0.24, 0.28, 0.32)),
    "SELECTION_CORRECTION": (evaluate_weak_peak_coverage, (0.1, 2.0, 4.0)),
    "MIN_CANDIDATE_GAIN": (evaluate_class_estimates, (1.0, 2.0, 4.0)),
    "MIN_ENTRY_GAIN": (evaluate_class_estimates, (4.0, 8.0, 12.0)),
    "MIN_WIDENING_GAIN": (evaluate_class_estimates, (1.0, 2.0, 4.0)),
    "MIN_PROMINENCE": (evaluate_class_estimates, (0.1, 0.15, 0.2)),
    "WEIGHT_VARIANCE": (evaluate_class_estimates, (1.0, 1.5, 2.0)),
}


def sweep_constant(name, report):
    """Add a table with a row of metrics for each value of the constant `name`."""
    evaluate_metrics, values = SWEEPS[name]
    title = f"{name}, now {getattr(calibration, name)}. {evaluate_metrics.__doc__}"
    for value in values:
        with mock.patch.object(calibration, name, value):
            metrics = evaluate_metrics(report)
        if value == values[0]:
            report.start_table(title, metrics)
        report.add_row(str(value), list(metrics.values()))


if __name__ == "__main__":
    run_sections({name: partial(sweep_constant, name) for name in SWEEPS})
