"""NumPy reference implementations of the discrimination kernels. They share no code with cpbatch."""

import itertools

import numpy as np
from scipy.optimize import minimize
from scipy.special import xlogy


def compute_curve(x, baseline, peaks):
    """Return the model's rates at `x`. `peaks` holds (height, location, width) tuples."""
    p = np.full(len(x), float(baseline))
    for height, location, width in peaks:
        p += (height - baseline) * np.exp(-((x - location) ** 2) / (2 * width**2))
    return p


def compute_log_likelihood(p, different, same):
    return float(np.sum(xlogy(different, p) + xlogy(same, 1 - p)))


def compute_width_bounds(x):
    span = x[-1] - x[0]
    return max(np.median(np.diff(x)) / 4, span / 50), span / 2


def smooth_rates(x, values, trials, sd):
    kernel = np.exp(-0.5 * ((x[:, None] - x) / sd) ** 2)
    return kernel @ (values * trials) / (kernel @ trials)


def evaluate_objective(point, x, different, same):
    """Return the log-likelihood at `point`: b, then u, μ and ln σ per peak, on `x` scaled to [0, 1]."""
    b = point[0]
    peaks = [(b + (1 - b) * u, mu, np.exp(t)) for u, mu, t in np.reshape(point[1:], (-1, 3))]
    return compute_log_likelihood(compute_curve((x - x[0]) / (x[-1] - x[0]), b, peaks), different, same)


def sample_uniform(address):
    """Return SplitMix64's outputs 4·`address` to 4·`address` + 3 as eight 24-bit fractions.

    `address` is the counter of the counter-based RNG.
    """
    values = []
    for n in range(4 * address + 1, 4 * address + 5):
        z = n * 0x9E3779B97F4A7C15 % 2**64
        z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
        z ^= z >> 31
        values += [z % 2**32 >> 8, z >> 40]
    return np.array(values) / 2**24


def run_hill_climb(objective, point, lower, upper, schedule, rng_address, lane_index):
    best_value, max_step = objective(point), schedule.initial_max_step
    for step in range(schedule.step_count):
        u = np.array(
            [2 * sample_uniform(rng_address + step * len(point) + j)[lane_index] - 1 for j in range(len(point))]
        )
        candidate = np.clip(point + u**15 * max_step * (upper - lower), lower, upper)
        if objective(candidate) > best_value:
            point, best_value = candidate, objective(candidate)
        max_step *= (schedule.final_max_step / schedule.initial_max_step) ** (1 / schedule.step_count)
    return point


def refine_with_slsqp(x, different, same, baseline, peaks):
    """Return the log-likelihood that SLSQP reaches from `baseline` and `peaks`, with exact constraints."""
    span, (min_log_width, max_log_width) = x[-1] - x[0], np.log(compute_width_bounds(x))

    def compute_peak_sum(v):
        return compute_curve(x, 0, [(u, x[0] + span * mu, np.exp(t)) for u, mu, t in v[1:].reshape(-1, 3)])

    def evaluate_point(v):
        p = v[0] + (1 - v[0]) * compute_peak_sum(v)
        return np.sum(xlogy(different, np.maximum(p, 1e-12)) + xlogy(same, np.maximum(1 - p, 1e-12)))

    start = [baseline]
    for height, location, width in peaks:
        start += [(height - baseline) / (1 - baseline), (location - x[0]) / span, np.log(width)]
    bounds = [(0, 1)] + [(0, 1), (0, 1), (min_log_width, max_log_width)] * len(peaks)
    probability_constraint = {"type": "ineq", "fun": lambda v: 1 - compute_peak_sum(v)}
    v = minimize(
        lambda v: -evaluate_point(v), start, method="SLSQP", bounds=bounds, constraints=probability_constraint, tol=1e-9
    ).x
    v[1::3] /= max(compute_peak_sum(v).max(), 1)
    return evaluate_point(v)


def fit_step_function(different, same, max_maxima):
    """Return the maximum log-likelihood of step functions with at most `max_maxima` interior maxima, by enumeration."""
    best_log_likelihood = -np.inf
    for breakpoint_mask in itertools.product((False, True), repeat=len(different) - 1):
        starts = np.flatnonzero([True, *breakpoint_mask])
        d, s = np.add.reduceat(different, starts), np.add.reduceat(same, starts)
        directions = np.sign(np.diff(d / (d + s)))
        if np.sum(np.diff(directions[directions != 0]) < 0) <= max_maxima:
            best_log_likelihood = max(best_log_likelihood, compute_log_likelihood(d / (d + s), d, s))
    return best_log_likelihood
