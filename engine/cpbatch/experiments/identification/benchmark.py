"""The identification benchmark, with its SciPy and psignifit baselines."""

import importlib
import importlib.util
import math
import time
import warnings
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import polars as pl
from joblib import Parallel, delayed
from scipy.optimize import Bounds, minimize
from scipy.special import betaln, digamma, expit, ndtr

from cpbatch.benchmark.case import COMMAND_NAME, SCIPY_NAME, BenchmarkCase
from cpbatch.benchmark.timing import Timing, compare_optima, log_timing_start
from cpbatch.experiments.identification.estimation import CurveFits, LabelCounts, build_label_counts
from cpbatch.experiments.identification.model import (
    BETA_POWER,
    MAX_LAPSE,
    STANDARD_WIDTH,
    compute_log_likelihood,
    compute_log_prior,
)
from cpbatch.experiments.identification.result import IdentificationResult
from cpbatch.formatting import format_count
from cpbatch.numeric.arrays import Floats, Integers
from cpbatch.numeric.parallel import ThreadPool
from cpbatch.reporting.selection import sample_indices_evenly
from cpbatch.settings import Sigmoid

_PSIGNIFIT_PARAMETERS = ("threshold", "width", "gamma", "lambda", "eta")  # In the order of `PARAMETERS`.
_PSIGNIFIT_SIGMOIDS = {"logistic": "logistic", "normal": "norm"}


def fit_with_psignifit(
    position: Floats, upper: Floats, lower: Floats, min_width: float, sigmoid: Sigmoid
) -> tuple[Floats, Floats, Floats]:
    """Return psignifit 4's posterior mode for one curve, and the lower and upper bounds of its 95% intervals.

    psignifit, the standard implementation in psychophysics, evaluates a grid over the five parameters. It is licensed
    under the GPL, so only the `benchmark` extra installs it and only this function calls it.
    """
    psignifit = importlib.import_module("psignifit")
    with warnings.catch_warnings(action="ignore"):
        fit = psignifit.psignifit(
            np.column_stack([position, upper, upper + lower]),
            experiment_type="yes/no",
            sigmoid=_PSIGNIFIT_SIGMOIDS[sigmoid],
            width_min=min_width,
            verbose=False,
        )
    low, high = np.transpose([fit.confidence_intervals[name]["0.95"] for name in _PSIGNIFIT_PARAMETERS])
    return np.array([fit.parameter_estimate_MAP[name] for name in _PSIGNIFIT_PARAMETERS]), low, high


_SCIPY_RESTARTS = 10
_MIN_RATE = 1e-12
_MIN_OVERDISPERSION = 1e-3  # Below this, rounding error in `digamma` corrupts the gradient.


def _compute_log_ramp(t: float) -> tuple[float, float]:
    """Return the log of a raised cosine that reaches 1 at `t` = 1, and its derivative."""
    if t >= 1:
        return 0.0, 0.0
    return 2 * math.log(math.sin(math.pi / 2 * t)), math.pi / math.tan(math.pi / 2 * t)


def compute_loss_and_gradient(
    point: Floats, x: Floats, upper: Floats, lower: Floats, min_width: float, sigmoid: Sigmoid
) -> tuple[float, Floats]:
    """Return the negative log posterior at `point` and its gradient.

    `x` is scaled to [−½, ½], and `point` holds the width on a log scale.
    """
    location, log_width, lapse_left, lapse_right, overdispersion = point.tolist()
    width, height, flat_prior_end = math.exp(log_width), 1 - lapse_left - lapse_right, max(1, 2 * min_width)
    steepness = STANDARD_WIDTH[sigmoid] / width
    z = (x - location) * steepness
    if sigmoid == "logistic":
        cdf, survival = expit(z), expit(-z)
        density = cdf * survival
    else:
        cdf, survival, density = ndtr(z), ndtr(-z), np.exp(-0.5 * z * z) / math.sqrt(2 * math.pi)
    p, q = (lapse_left + _MIN_RATE) + height * cdf, (lapse_right + _MIN_RATE) + height * survival
    if overdispersion < _MIN_OVERDISPERSION:
        objective, d_p, d_overdispersion = upper @ np.log(p) + lower @ np.log(q), upper / p - lower / q, 0.0
    else:
        concentration = overdispersion**-2 - 1
        a, b = concentration * p, concentration * q
        objective = (betaln(a + upper, b + lower) - betaln(a, b)).sum()
        d_a, d_b = digamma(a + upper) - digamma(a), digamma(b + lower) - digamma(b)
        d_concentration = p @ d_a + q @ d_b - (digamma(concentration + upper + lower) - digamma(concentration)).sum()
        d_p, d_overdispersion = concentration * (d_a - d_b), -2 * d_concentration / overdispersion**3
    location_prior, d_location_prior = _compute_log_ramp(2 - 2 * abs(location))
    min_width_prior, d_min_width_prior = _compute_log_ramp(width / min_width - 1)
    max_width_prior, d_max_width_prior = _compute_log_ramp(1.5 - 0.5 * width / flat_prior_end)
    objective += (
        location_prior
        + min_width_prior
        + max_width_prior
        + BETA_POWER * math.log((1 - lapse_left) * (1 - lapse_right) * (1 - overdispersion))
    )
    gradient = [
        -height * steepness * (d_p @ density) - math.copysign(2, location) * d_location_prior,
        -height * ((d_p * density) @ z)
        + width * (d_min_width_prior / min_width - 0.5 * d_max_width_prior / flat_prior_end),
        d_p @ survival - BETA_POWER / (1 - lapse_left),
        -(d_p @ cdf) - BETA_POWER / (1 - lapse_right),
        d_overdispersion - BETA_POWER / (1 - overdispersion),
    ]
    return -float(objective), -np.array(gradient)


def fit_with_scipy(
    position: Floats,
    upper: Floats,
    lower: Floats,
    min_width: float,
    sigmoid: Sigmoid,
    rng: np.random.Generator,
    restart_count: int = _SCIPY_RESTARTS,
) -> Floats:
    """Return one curve's posterior mode: the best of `restart_count` L-BFGS-B runs from random starts.

    For a fair comparison, this baseline uses scaled parameters, vectorised NumPy and an analytic gradient.
    """
    centre, span = (position[0] + position[-1]) / 2, position[-1] - position[0]
    scaled_min_width, flat_prior_end = min_width / span, max(1, 2 * min_width / span)
    loss_arguments = (position - centre) / span, upper, lower, scaled_min_width, sigmoid
    bounds = Bounds(
        [-0.999, math.log(1.002 * scaled_min_width), 0, 0, 0],
        [0.999, math.log(2.998 * flat_prior_end), MAX_LAPSE, MAX_LAPSE, 0.995],
    )
    start_points = rng.uniform(
        [-0.5, math.log(2 * scaled_min_width), 0, 0, 0],
        [0.5, math.log(flat_prior_end), 0.1, 0.1, 0.3],
        (restart_count, 5),
    )
    fits = [
        minimize(compute_loss_and_gradient, point, loss_arguments, "L-BFGS-B", jac=True, bounds=bounds)
        for point in start_points
    ]
    location, log_width, *proportions = min(fits, key=lambda fit: fit.fun).x
    return np.array([centre + span * location, span * math.exp(log_width), *proportions])


_MAX_PSIGNIFIT_JOBS = 2  # psignifit needs nearly 1 GB per curve.
_MAX_SCIPY_CURVES, _MAX_PSIGNIFIT_CURVES = 1000, 4
_FIT_ONLY_NAME, _PSIGNIFIT_NAME = "cpbatch, estimates alone", "psignifit"


class CurveProblem(NamedTuple):
    """One curve's arguments to `fit_with_scipy` and `fit_with_psignifit`."""

    position: Floats
    upper: Floats
    lower: Floats
    min_width: float
    sigmoid: Sigmoid

    def compute_log_posterior(self, estimate: Floats) -> float:
        log_likelihood = compute_log_likelihood(self.position, self.upper, self.lower, estimate, self.sigmoid).sum()
        return float(log_likelihood + compute_log_prior(estimate, self.position[0], self.position[-1], self.min_width))


class IdentificationBenchmarkCase(BenchmarkCase[IdentificationResult]):
    """A benchmark of the point estimates against SciPy, and of the intervals against psignifit if it is installed.

    The fitting methods return one row of parameter estimates per curve. A baseline fits an evenly spaced sample of the
    curves, and its time is scaled to all of them.
    """

    PROBLEM_DESCRIPTION = "curve that can be fitted"

    def time_contenders(self) -> None:
        self.time_point_estimates()
        cohort_baseline = curve_baseline = None
        if importlib.util.find_spec("psignifit"):
            cohort_baseline, curve_baseline = _PSIGNIFIT_NAME, "psignifit, one curve"
            log_timing_start(cohort_baseline)
            estimates, seconds = self._run_psignifit()
            cohort_seconds = seconds * len(self.problems) / min(self.context.jobs, len(self.problems))
            self.timings.add_timing(cohort_baseline, Timing(cohort_seconds, 1, estimates))
            self.timings.add_timing(curve_baseline, Timing(seconds, len(estimates)))
        self.timings.measure_time(
            "cpbatch, with intervals", lambda: self.run_engine(fit_only=False), 7, cohort_baseline
        )
        self.timings.measure_time(COMMAND_NAME, self.run_command, 3, curve_baseline)

    def time_point_estimates(self, max_curves: int = _MAX_SCIPY_CURVES) -> None:
        """Add SciPy, on at most `max_curves` curves, and the engine without intervals to `timings`."""
        problems = self._sample_problems(max_curves)
        scale = len(self.problems) / len(problems)
        self.timings.measure_time(SCIPY_NAME, lambda: self.run_scipy(problems), 1, scale=scale)
        self.timings.measure_time(_FIT_ONLY_NAME, self.run_engine, 15, SCIPY_NAME)

    def describe_cohort(self) -> str:
        return f"{super().describe_cohort()} ({format_count(len(self.problems), 'curve')})"

    def describe_optimisers(self) -> str:
        scaling_note = f", scaled from {_MAX_SCIPY_CURVES:,} curves" if len(self.problems) > _MAX_SCIPY_CURVES else ""
        psignifit_note = (
            f"psignifit is timed on {format_count(len(self.timings.outputs[_PSIGNIFIT_NAME]), 'curve')}, with the same "
            "least width, and its time is scaled to all the curves as if it used every core."
            if _PSIGNIFIT_NAME in self.timings.outputs
            else "psignifit is not timed: that needs pip install 'cpbatch[benchmark]'."
        )
        return (
            f"SciPy is L-BFGS-B on vectorised NumPy with an analytic gradient and {_SCIPY_RESTARTS} starts"
            f"{scaling_note}. {psignifit_note} Optima are of the likelihood with the prior."
        )

    def build_optima_table(self) -> pl.DataFrame:
        return pl.concat(
            self._compare_log_posteriors(baseline, category)
            for baseline, category in ((SCIPY_NAME, "SciPy's curves"), (_PSIGNIFIT_NAME, "psignifit's sample"))
            if baseline in self.timings.outputs
        )

    def _compare_log_posteriors(self, baseline: str, category: str) -> pl.DataFrame:
        """Compare the optima of the engine and of the optimiser `baseline`, on the curves that `baseline` fitted."""
        outputs = self.timings.outputs
        indices = sample_indices_evenly(len(self.problems), len(outputs[baseline]))
        log_posteriors = {
            name: np.array([self.problems[n].compute_log_posterior(row) for n, row in zip(indices, rows, strict=True)])
            for name, rows in ((_FIT_ONLY_NAME, outputs[_FIT_ONLY_NAME][indices]), (baseline, outputs[baseline]))
        }
        return compare_optima(log_posteriors, pl.Series("fits", [category] * len(indices)))

    @cached_property
    def _series(self) -> LabelCounts:
        return build_label_counts(self.result.input, self.result.record.settings)

    @cached_property
    def _fitted_indices(self) -> Integers:
        return np.flatnonzero(self.result.fits["location"].is_not_null())

    @cached_property
    def problems(self) -> list[CurveProblem]:
        offsets, *row_arrays = self._series.to_curve_arrays()
        min_widths, sigmoid = self._fit_series(fit_only=True).min_width, self.context.settings.sigmoid
        position, upper, lower = (np.split(values, offsets[1:-1]) for values in row_arrays)
        return [CurveProblem(position[n], upper[n], lower[n], min_widths[n], sigmoid) for n in self._fitted_indices]

    def _sample_problems(self, max_count: int) -> list[CurveProblem]:
        return [self.problems[n] for n in sample_indices_evenly(len(self.problems), max_count)]

    def _fit_series(self, fit_only: bool) -> CurveFits:
        settings = replace(self.result.record.settings, fit_only=fit_only)
        return self._series.fit_boundaries(settings, ThreadPool(self.context.jobs))

    def warm_up(self) -> None:
        """Load the compiled kernels and start SciPy's worker processes, so that neither is timed."""
        self.run_engine(fit_only=False)
        self.run_scipy(self.problems[: 4 * self.context.jobs])

    def run_engine(self, fit_only: bool = True) -> Floats:
        return self._fit_series(fit_only).estimate[self._fitted_indices]

    def run_scipy(self, problems: list[CurveProblem]) -> Floats:
        tasks = (delayed(fit_with_scipy)(*problem, np.random.default_rng(n)) for n, problem in enumerate(problems))
        return np.array(Parallel(self.context.jobs, prefer="processes")(tasks))

    def _run_psignifit(self) -> tuple[Floats, float]:
        """Return psignifit's estimates for its sample and its mean seconds per curve, excluding process start-up."""
        tasks = map(delayed(_time_psignifit), self._sample_problems(_MAX_PSIGNIFIT_CURVES))
        outputs = Parallel(min(self.context.jobs, _MAX_PSIGNIFIT_JOBS), prefer="processes")(tasks)
        estimates, seconds = zip(*outputs, strict=True)
        return np.array(estimates), float(np.mean(seconds))


def _time_psignifit(problem: CurveProblem) -> tuple[Floats, float]:
    """Return psignifit's estimate for `problem` and the elapsed seconds, excluding the import."""
    importlib.import_module("psignifit")
    start_time = time.perf_counter()
    estimate, _, _ = fit_with_psignifit(*problem)
    return estimate, time.perf_counter() - start_time
