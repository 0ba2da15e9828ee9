"""A scalar float64 implementation of `--search climb`, which runs one restart at a time in Numba."""

import math

import numpy as np

from cpbatch.experiments.discrimination.benchmark.scipy_baseline import PENALTY_WEIGHT, PROBABILITY_FLOOR, FitProblem
from cpbatch.experiments.discrimination.fitting.search import SEARCH_CONFIGS
from cpbatch.numeric.arrays import Floats
from cpbatch.numeric.hill_climb import StepSchedule
from cpbatch.numeric.jit import jit_helper, jit_kernel
from cpbatch.settings import DEFAULT_RESTARTS


def fit_with_scalar_climb(problem: FitProblem) -> list[float]:
    """Return the best log-likelihood for each peak count from 1 to `problem.max_peaks`."""
    rng = np.random.default_rng(problem.seed)
    best_log_likelihoods = []
    for peak_count in range(1, problem.max_peaks + 1):
        lower, upper = problem.get_bounds(peak_count)
        points = rng.uniform(lower, upper, (DEFAULT_RESTARTS["climb"], len(lower)))
        _run_hill_climb(
            points, lower, upper, problem.data, SEARCH_CONFIGS["climb"].schedule, rng, np.empty((2, len(lower)))
        )
        best_log_likelihoods.append(max(map(problem.compute_log_likelihood, points)))
    return best_log_likelihoods


@jit_helper
def _evaluate_objective(point: Floats, data: tuple[Floats, Floats, Floats], inverse_widths: Floats) -> float:
    x, different, same = data
    for j in range(1, len(point), 3):
        inverse_widths[j] = math.exp(-point[j + 2])
    total = 0.0
    for i in range(len(x)):
        peak_sum = 0.0
        for j in range(1, len(point), 3):
            z = (x[i] - point[j + 1]) * inverse_widths[j]
            peak_sum += point[j] * math.exp(-0.5 * z * z)
        p = point[0] + (1 - point[0]) * peak_sum
        if different[i]:
            total += different[i] * math.log(max(p, PROBABILITY_FLOOR))
        if same[i]:
            total += same[i] * math.log(max(1 - p, PROBABILITY_FLOOR))
        total -= PENALTY_WEIGHT * max(peak_sum - 1, 0.0) ** 2
    return total


@jit_kernel
def _run_hill_climb(
    points: Floats,
    lower: Floats,
    upper: Floats,
    data: tuple[Floats, Floats, Floats],
    schedule: StepSchedule,
    rng: np.random.Generator,
    buffers: Floats,
) -> None:
    candidate, inverse_widths = buffers[0], buffers[1]
    decay_factor = (schedule.final_max_step / schedule.initial_max_step) ** (1 / schedule.step_count)
    for restart_index in range(len(points)):
        point, max_step = points[restart_index], schedule.initial_max_step
        best_value = _evaluate_objective(point, data, inverse_widths)
        for _ in range(schedule.step_count):
            for j in range(len(point)):
                delta = (2 * rng.random() - 1) ** 15 * max_step * (upper[j] - lower[j])
                candidate[j] = min(max(point[j] + delta, lower[j]), upper[j])
            value = _evaluate_objective(candidate, data, inverse_widths)
            if value > best_value:
                best_value = value
                for j in range(len(point)):
                    point[j] = candidate[j]
            max_step *= decay_factor
