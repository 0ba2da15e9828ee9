"""The fitting problem of the reference optimisers, their restart loop, and the SciPy baseline.

The baseline is L-BFGS-B on well-scaled parameters, with vectorised NumPy, an analytic gradient and 100 random starts
per model. Points use the coordinates of `fitting.likelihood`, in which all constraints but one are box bounds. Worker
processes load this module, so it imports neither Numba nor Polars.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.optimize import Bounds, minimize

from cpbatch.numeric.arrays import Floats, Integers

PROBABILITY_FLOOR = 1e-12
PENALTY_WEIGHT = 1e3  # Of the quadratic penalty on probabilities above 1.


@dataclass(frozen=True)
class FitProblem:
    x: Floats  # Positions scaled to [0, 1]; the widths use the same unit.
    different: Floats
    same: Floats
    min_width: float
    max_width: float
    max_peaks: int
    seed: int

    @property
    def data(self) -> tuple[Floats, Floats, Floats]:
        return self.x, self.different, self.same

    def get_bounds(self, peak_count: int) -> tuple[Floats, Floats]:
        """Return the lower and upper bounds of a point with `peak_count` peaks."""
        return (
            np.array([0.0, *[0.0, 0.0, np.log(self.min_width)] * peak_count]),
            np.array([1 - 1e-9, *[1.0, 1.0, np.log(self.max_width)] * peak_count]),
        )

    def compute_log_likelihood(self, point: Floats) -> float:
        """Return the log-likelihood at `point`, with its peaks scaled down if the curve would exceed 1."""
        z = (self.x - point[2::3, None]) / np.exp(point[3::3, None])
        peak_sum = point[1::3] @ np.exp(-0.5 * z * z)
        p = point[0] + (1 - point[0]) * peak_sum / max(peak_sum.max(), 1.0)
        return float(
            self.different @ np.log(np.maximum(p, PROBABILITY_FLOOR))
            + self.same @ np.log(np.maximum(1 - p, PROBABILITY_FLOOR))
        )


_GOLDEN_RATIO_CONJUGATE = (5**0.5 - 1) / 2  # Its multiples modulo 1 are a low-discrepancy sequence.


class ReferenceOptimiser(NamedTuple):
    # Maps the problem, the peak count, a start point and a generator to the final point.
    optimise: Callable[[FitProblem, int, Floats, np.random.Generator], Floats]
    start_count: int
    # If true, every other start is the simpler model's best point so far plus one peak, as in the engine.
    uses_warm_starts: bool = False


class RestartSweep(NamedTuple):
    """An optimiser's cumulative time and best fits, with one row per number of starts."""

    start_counts: Integers
    seconds: Floats
    best_log_likelihoods: Floats  # One column per model with peaks.


def run_restart_sweep(optimiser: ReferenceOptimiser, problem: FitProblem) -> RestartSweep:
    """Run `optimiser` on `problem` from each start, and return the cumulative times and best log-likelihoods.

    The times cover only the optimiser calls, on one core.
    """
    rng = np.random.default_rng(problem.seed)
    optimiser.optimise(problem, 1, np.mean(problem.get_bounds(1), axis=0), np.random.default_rng(0))  # Untimed warm-up.
    seconds = np.zeros(optimiser.start_count)
    best_log_likelihoods = np.empty((optimiser.start_count, problem.max_peaks))
    best_points = np.empty((optimiser.start_count, 0))  # The best point after each start.
    for peak_count in range(1, problem.max_peaks + 1):
        lower, upper = problem.get_bounds(peak_count)
        points = rng.uniform(lower, upper, (optimiser.start_count, len(lower)))
        points[:, 1::3] /= np.maximum(points[:, 1::3].sum(axis=1, keepdims=True), 1)  # Keep the curve at or below 1.
        if optimiser.uses_warm_starts and peak_count > 1:
            points[::2, :-3] = best_points[::2]
            points[::2, -2] = np.arange(len(points[::2])) * _GOLDEN_RATIO_CONJUGATE % 1
        best_points, best_value = np.empty_like(points), -np.inf
        for start_index, point in enumerate(points):
            start_time = time.perf_counter()
            optimum = optimiser.optimise(problem, peak_count, point, rng)
            seconds[start_index] += time.perf_counter() - start_time
            if (value := problem.compute_log_likelihood(optimum)) > best_value:
                best_value, best_points[start_index:] = value, optimum
            best_log_likelihoods[start_index, peak_count - 1] = best_value
    return RestartSweep(np.arange(1, optimiser.start_count + 1), seconds.cumsum(), best_log_likelihoods)


def compute_loss_and_gradient(point: Floats, x: Floats, different: Floats, same: Floats) -> tuple[float, Floats]:
    """Return the penalised negative log-likelihood at `point` and its gradient."""
    baseline, u, inverse_widths = point[0], point[1::3], np.exp(-point[3::3])
    z = (x - point[2::3, None]) * inverse_widths[:, None]
    gaussians = np.exp(-0.5 * z * z)
    peak_sum = u @ gaussians
    p = baseline + (1 - baseline) * peak_sum
    p_different, p_same = np.maximum(p, PROBABILITY_FLOOR), np.maximum(1 - p, PROBABILITY_FLOOR)
    excess = np.maximum(peak_sum - 1, 0)
    d_loss_dp = same / p_same * (p_same > PROBABILITY_FLOOR) - different / p_different
    d_loss_du = gaussians * (d_loss_dp * (1 - baseline) + PENALTY_WEIGHT * excess)
    d_loss_du_z = d_loss_du * z
    gradient = np.empty_like(point)
    gradient[0] = d_loss_dp @ (1 - peak_sum)
    gradient[1::3] = d_loss_du.sum(axis=1)
    gradient[2::3] = u * inverse_widths * d_loss_du_z.sum(axis=1)
    gradient[3::3] = u * (d_loss_du_z * z).sum(axis=1)
    loss = 0.5 * PENALTY_WEIGHT * (excess @ excess) - different @ np.log(p_different) - same @ np.log(p_same)
    return float(loss), gradient


def optimise_with_lbfgsb(
    objective: Callable[..., tuple[float, Floats]],
    problem: FitProblem,
    peak_count: int,
    start: Floats,
    rng: np.random.Generator,
) -> Floats:
    result = minimize(
        objective, start, problem.data, "L-BFGS-B", jac=True, bounds=Bounds(*problem.get_bounds(peak_count))
    )
    return np.asarray(result.x)


SCIPY_BASELINE = ReferenceOptimiser(partial(optimise_with_lbfgsb, compute_loss_and_gradient), 100)
