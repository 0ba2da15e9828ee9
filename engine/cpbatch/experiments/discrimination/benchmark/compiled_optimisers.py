"""Reference optimisers that use a loss and gradient compiled by Numba.

Compilation happens at import, so it is excluded from the timings.
"""

import math
from functools import partial

import numba
import numpy as np
from scipy.optimize import Bounds, differential_evolution
lazy from iminuit import Minuit

from cpbatch.experiments.discrimination.benchmark.scipy_baseline import (
    PENALTY_WEIGHT,
    PROBABILITY_FLOOR,
    FitProblem,
    ReferenceOptimiser,
    optimise_with_lbfgsb,
)
from cpbatch.numeric.arrays import Floats

_NO_GRADIENT = np.empty(0)


@numba.njit("f8(f8[::1], f8[::1], f8[::1], f8[::1], f8[::1])", fastmath=True, error_model="numpy")  # type: ignore[untyped-decorator]
def compute_loss(point: Floats, x: Floats, different: Floats, same: Floats, gradient: Floats) -> float:
    """Return the penalised negative log-likelihood at `point`, as in `scipy_baseline`.

    The gradient is added to `gradient` in place, unless that array is empty.
    """
    total, inverse_widths, gaussians = 0.0, np.empty(len(point)), np.empty(len(point))
    for j in range(1, len(point), 3):
        inverse_widths[j] = math.exp(-point[j + 2])
    for i in range(len(x)):
        peak_sum = 0.0
        for j in range(1, len(point), 3):
            z = (x[i] - point[j + 1]) * inverse_widths[j]
            gaussians[j] = math.exp(-0.5 * z * z) if abs(z) < 8 else 0.0
            peak_sum += point[j] * gaussians[j]
        p, excess = point[0] + (1 - point[0]) * peak_sum, max(peak_sum - 1, 0.0)
        p_different, p_same = max(p, PROBABILITY_FLOOR), max(1 - p, PROBABILITY_FLOOR)
        total += 0.5 * PENALTY_WEIGHT * excess * excess
        if different[i]:
            total -= different[i] * math.log(p_different)
        if same[i]:
            total -= same[i] * math.log(p_same)
        if len(gradient):
            d_loss_dp = same[i] / p_same * (p_same > PROBABILITY_FLOOR) - different[i] / p_different
            gradient[0] += d_loss_dp * (1 - peak_sum)
            for j in range(1, len(point), 3):
                z = (x[i] - point[j + 1]) * inverse_widths[j]
                d_loss_du = gaussians[j] * (d_loss_dp * (1 - point[0]) + PENALTY_WEIGHT * excess)
                gradient[j] += d_loss_du
                gradient[j + 1] += d_loss_du * z * point[j] * inverse_widths[j]
                gradient[j + 2] += d_loss_du * z * z * point[j]
    return total


@numba.njit("f8[::1](f8[:, :], f8[::1], f8[::1], f8[::1])")  # type: ignore[untyped-decorator]
def _compute_population_losses(population: Floats, x: Floats, different: Floats, same: Floats) -> Floats:
    losses = np.empty(population.shape[1])
    for member_index in range(len(losses)):
        losses[member_index] = compute_loss(population[:, member_index].copy(), x, different, same, losses[:0])
    return losses


def compute_loss_and_gradient(point: Floats, x: Floats, different: Floats, same: Floats) -> tuple[float, Floats]:
    gradient = np.zeros(len(point))
    return compute_loss(point, x, different, same, gradient), gradient


def optimise_with_minuit(problem: FitProblem, peak_count: int, start: Floats, rng: np.random.Generator) -> Floats:
    """Return the optimum that Migrad reaches from `start`, with the gradient and without error analysis."""
    x, different, same = problem.data
    minuit = Minuit(
        lambda point: compute_loss(point, x, different, same, _NO_GRADIENT),
        start,
        grad=lambda point: compute_loss_and_gradient(point, x, different, same)[1],
    )
    minuit.errordef, minuit.strategy, minuit.limits = Minuit.LIKELIHOOD, 0, np.transpose(problem.get_bounds(peak_count))
    return np.array(minuit.migrad(iterate=1).values)


def optimise_with_evolution(problem: FitProblem, peak_count: int, start: Floats, rng: np.random.Generator) -> Floats:
    """Return the optimum of differential evolution, refined by L-BFGS-B with the analytic gradient.

    Each generation is evaluated in one compiled call. `popsize` is small because several such runs find more optima
    than one run of the default size in the same time. `start` is unused.
    """
    result = differential_evolution(
        _compute_population_losses,
        Bounds(*problem.get_bounds(peak_count)),
        problem.data,
        popsize=5,
        tol=0.03,
        seed=rng,
        polish=False,
        updating="deferred",
        vectorized=True,
    )
    return optimise_with_lbfgsb(compute_loss_and_gradient, problem, peak_count, np.ascontiguousarray(result.x), rng)


LBFGSB = ReferenceOptimiser(partial(optimise_with_lbfgsb, compute_loss_and_gradient), 300, uses_warm_starts=True)
MINUIT = ReferenceOptimiser(optimise_with_minuit, 300, uses_warm_starts=True)
DIFFERENTIAL_EVOLUTION = ReferenceOptimiser(optimise_with_evolution, 30)  # One start is a whole population.
