"""Validation of the figures in docs/identification.md, against stored references and seeded simulations."""

import itertools

import numpy as np

from cpbatch.experiments.identification.diagnostics import OK, REVERSED
from cpbatch.experiments.identification.estimation import fit_curves
from cpbatch.experiments.identification.model import PARAMETERS, compute_log_likelihood, compute_log_prior
from cpbatch.numeric.parallel import ThreadPool
from identification_reference_data import build_curve_case, get_curve_arguments, load_stored_results
from synthetic_curves import draw_curve_parameters, simulate_counts
from validation_runner import Bounds, bound_rate_range, bound_rates, bound_value, run_sections

DESIGNS = ((7, 10), (11, 20), (130, 2))  # (position count, trials per position)
STIMULUS_LEVELS = np.linspace(0.25, 1.75, 10)
# Two cases with the location and width that psignifit's tests expect from its MATLAB version.
PUBLISHED_CASES = (
    (
        build_curve_case("normal", STIMULUS_LEVELS, [0, 2, 2, 3, 7, 7, 8, 8, 9, 10], 10, 1 / 6, "normal"),
        (0.89727, 1.43410),
    ),
    (build_curve_case("logistic", STIMULUS_LEVELS, [1, 1, 4, 6, 5, 6, 7, 9, 7, 10], 10, 1 / 6), (0.87992, 2.05631)),
)


def fit_case(curve, **options):
    position, upper, lower, min_width, sigmoid = get_curve_arguments(curve)
    offsets = np.array([0, len(position)])
    return fit_curves(offsets, position, upper, lower, ThreadPool(), sigmoid=sigmoid, min_width=min_width, **options)


def fit_counts(upper, trial_count, jobs=1, **options):
    """Fit one curve per row of `upper`, at positions 1, 2, …, with `trial_count` trials at each."""
    listener_count, position_count = upper.shape
    offsets = np.arange(listener_count + 1) * position_count
    position = np.tile(np.arange(1.0, position_count + 1), listener_count)
    return fit_curves(offsets, position, upper.ravel(), (trial_count - upper).ravel(), ThreadPool(jobs), **options)


def compute_case_log_posterior(curve, estimate):
    position, upper, lower, min_width, sigmoid = get_curve_arguments(curve)
    prior = compute_log_prior(estimate, position[0], position[-1], min_width)
    return prior + compute_log_likelihood(position, upper, lower, estimate, sigmoid).sum()


def compute_bound_errors(reference):
    """Return the errors of the interval bounds relative to the length of the `reference` interval.

    The shape is (2, parameter). Both intervals are extended to contain cpbatch's mode.
    """
    fits = fit_case(reference)
    low, high = np.minimum(reference["low"], fits.estimate[0]), np.maximum(reference["high"], fits.estimate[0])
    return np.abs([fits.low[0] - low, fits.high[0] - high]) / (high - low)


def compute_mode_errors(reference):
    """Return the larger error of location and width, relative to interval length, and the gain in log posterior."""
    estimate = fit_case(reference, fit_only=True).estimate[0]
    error = np.abs(estimate - reference["estimate"]) / (reference["high"] - reference["low"])
    reference_log_posterior = compute_case_log_posterior(reference, reference["estimate"])
    return error[:2].max(), compute_case_log_posterior(reference, estimate) - reference_log_posterior


def simulate_cohort_counts(
    listener_count, position_count, trial_count, *, width=None, overdispersion=0.0, sigmoid="logistic", seed=0
):
    """Return true parameters and counts, with lapse rates up to 0.1 and default widths from half a step to the span."""
    rng, span = np.random.default_rng([seed, position_count, trial_count]), position_count - 1
    truth = draw_curve_parameters(
        listener_count,
        rng,
        location=(1 + 0.2 * span, 1 + 0.8 * span),
        width=width or (0.5, span),
        lapse=(0, 0.1),
        overdispersion=(overdispersion, overdispersion),
    )
    return truth, simulate_counts(truth, np.arange(1.0, position_count + 1), trial_count, sigmoid, rng)


def compute_coverage(truth, fits):
    """Return the interval coverage of location and width. A curve without intervals counts as not covered."""
    return ((fits.low <= truth) & (truth <= fits.high)).mean(axis=0)[:2]


def simulate_guesser_statuses(listener_count, position_count, trial_count, rate=0.5, overdispersion=0.0):
    rng, truth = np.random.default_rng([1, position_count, trial_count]), [0, 1, rate, 1 - rate, overdispersion]
    upper = simulate_counts(
        np.tile(truth, (listener_count, 1)), np.arange(1.0, position_count + 1), trial_count, "logistic", rng
    )
    return fit_counts(upper, trial_count, fit_only=True).status


def validate_references(report):
    psignifit_results, reference_results = load_stored_results("psignifit"), load_stored_results("twin")
    errors, gains = np.transpose([compute_mode_errors(curve) for curve in psignifit_results])
    bound_errors = np.array([compute_bound_errors(curve).max(axis=0) for curve in psignifit_results])
    report.start_table(f"Location and width against psignifit, on {len(psignifit_results)} curves", ["value"])
    report.add_row("curves with both within 1%", np.sum(errors <= 0.01), Bounds(low=27), ".0f")
    report.add_row(
        "least gain in log posterior on the others", gains[errors > 0.01].min(initial=np.inf), Bounds(low=0), ".1g"
    )
    # The documented figures are 4%, 3 curves and 8.9%.
    report.add_row("median error of interval bounds", np.median(bound_errors[:, :2]), Bounds(high=0.05))
    report.add_row(
        "curves with an error over 7%", np.sum(bound_errors[:, :2].max(axis=1) > 0.07), Bounds(high=4), ".0f"
    )
    report.add_row("max error of interval bounds", bound_errors[:, :2].max(), Bounds(high=0.1))

    report.start_table("Errors of interval bounds, relative to interval length", PARAMETERS)
    report.add_row("against psignifit: median", np.median(bound_errors, axis=0))
    report.add_row("against psignifit: max", bound_errors.max(axis=0))
    reference_by_name = {curve["name"]: curve for curve in reference_results}
    shifts = [
        (reference_by_name[curve["name"]][bound] - curve[bound]) / (curve["high"] - curve["low"])
        for curve in psignifit_results
        for bound in ("low", "high")
    ]
    # The reference must be as far from psignifit as cpbatch is.
    bounds = [bound_value(error, 0.01) for error in bound_errors.max(axis=0)]
    report.add_row("the reference above psignifit: max", np.max(shifts, axis=0), bounds)
    # The documented figures are 0.3% and 1.9%.
    bound_errors = np.array([compute_bound_errors(curve).max(axis=0) for curve in reference_results])
    report.add_row("against the reference: median", np.median(bound_errors, axis=0), Bounds(high=0.005))
    report.add_row("against the reference: max", bound_errors.max(axis=0), Bounds(high=0.025))

    report.start_table("Relative error on psignifit's MATLAB cases", PARAMETERS[:2])
    for curve, expected in PUBLISHED_CASES:
        report.add_row(curve["name"], fit_case(curve).estimate[0, :2] / expected - 1, bound_value(0, 0.0025), "+.2%")


def validate_coverage(report):
    listener_count = report.scale_count(1000)
    report.start_table(
        f"Interval coverage and goodness of fit, for {listener_count} listeners", ["location", "width", "p_fit < .05"]
    )
    coverage_bounds = bound_rate_range(94.6, 98.8, listener_count), bound_rate_range(95.1, 98.9, listener_count)
    for design, overdispersion in itertools.product((*DESIGNS, (7, 100)), (0, 0.2)):
        position_count, trial_count = design
        span, p_fit_bounds = position_count - 1, None if overdispersion else bound_rate_range(2.3, 4.7, listener_count)
        for min_width, max_width in ((0.5, span), (0.5, 0.5), (span, span)):
            truth, upper = simulate_cohort_counts(
                listener_count, *design, width=(min_width, max_width), overdispersion=overdispersion
            )
            fits, is_documented = fit_counts(upper, trial_count), design in DESIGNS and min_width < max_width
            report.add_row(
                f"{position_count} × {trial_count}, overdispersion {overdispersion}, width {min_width} to {max_width}",
                [*compute_coverage(truth, fits), np.mean(fits.p_fit < 0.05)],
                [*coverage_bounds, p_fit_bounds] if is_documented else None,
            )


def validate_min_width(report):
    listener_count, min_widths = report.scale_count(500), 0.5 ** np.arange(5)
    report.start_table(
        f"Coverage of a width of half a step by min_width, for {listener_count} listeners", map(str, min_widths)
    )
    # The documented percentages for a quarter step, and for the default of an eighth.
    for (position_count, trial_count), percentages in zip(DESIGNS, ((89, 97), (87, 94), (70, 88)), strict=True):
        truth, upper = simulate_cohort_counts(listener_count, position_count, trial_count, width=(0.5, 0.5))
        report.add_row(
            f"{position_count} × {trial_count}",
            [compute_coverage(truth, fit_counts(upper, trial_count, min_width=width))[1] for width in min_widths],
            bound_rates((None, None, *percentages, None), listener_count),
        )


def validate_guessers(report):
    listener_count = report.scale_count(4000)
    report.start_table(f"Statuses of {listener_count} guessers", ["ok", "reversed"])
    for position_count, trial_count in (*DESIGNS, (7, 1), (7, 100)):
        for rate, overdispersion, max_percent in ((0.5, 0, 2.4), (0.15, 0, 2.4), (0.5, 0.2, 4.9)):
            statuses = simulate_guesser_statuses(listener_count, position_count, trial_count, rate, overdispersion)
            report.add_row(
                f"{position_count} × {trial_count}, rate {rate}, overdispersion {overdispersion}",
                [np.mean(statuses == OK), np.mean(statuses == REVERSED)],
                [bound_rate_range(0, max_percent, listener_count), None],
            )


if __name__ == "__main__":
    run_sections(
        {
            "references": validate_references,
            "coverage": validate_coverage,
            "min-width": validate_min_width,
            "guessers": validate_guessers,
        }
    )
