"""A reference fit of the covariance model with SciPy.

It uses L-BFGS-B on well-scaled parameters, with NumPy vectorised over blocks, trials and Gauss–Hermite nodes. The
belief is the closed-form posterior, and identical trials are aggregated. The gradient is analytic, except for a finite
difference in the noise.
"""

import functools
from dataclasses import dataclass

import numpy as np
from scipy.optimize import minimize

from cpbatch.numeric.arrays import Floats, Integers

START_COUNT = 8
MIN_PROBABILITY = 1e-12  # Lower bound on a response probability.
NODE_COUNT = 12  # Nodes for each of D and S. On the example data 12 give q to 0.001; 8 do not.
_DIFFERENCE_STEP = 1e-6


@dataclass(frozen=True)
class ChoiceProblem:
    mean: Floats  # `mean`, `covariance` and `within` describe the talker population.
    covariance: Floats
    within: Floats
    stop: int
    token_counts: Floats  # Shape (blocks, stops).
    mean_vots: Floats
    block: Integers  # The block index of each test pair.
    vots: Floats
    response_counts: Floats
    noise_limits: tuple[float, float]

    def compute_choice_probabilities(self, noise: float, quadrature: tuple[Floats, Floats]) -> Floats:
        precision = self.token_counts / (self.within**2 + noise**2)
        posterior = np.linalg.inv(np.linalg.inv(self.covariance) + precision[:, :, None] * np.eye(len(self.mean)))
        weights = posterior[:, self.stop] * precision
        target = self.mean[self.stop] + (weights * (self.mean_vots - self.mean)).sum(axis=1)
        percept_variance = noise**2 * (weights**2 / np.maximum(self.token_counts, 1)).sum(axis=1)
        v = posterior[:, self.stop, self.stop] + self.within[self.stop] ** 2 + noise**2
        (vot1, vot2), (nodes, node_weights) = self.vots.T, quadrature
        d = ((vot2 - vot1)[:, None] + 2**0.5 * noise * nodes) / (4 * v[self.block, None])
        s = (vot1 + vot2 - 2 * target[self.block])[:, None]
        s = s + np.sqrt(2 * noise**2 + 4 * percept_variance)[self.block, None] * nodes
        # tanh is the fastest way to compute the logistic function in NumPy.
        half_logits = d[:, :, None] * s[:, None, :]
        return np.asarray(0.5 + 0.5 * (np.tanh(half_logits, out=half_logits).reshape(len(d), -1) @ node_weights))

    def compute_loss_and_gradient(self, point: Floats, quadrature: tuple[Floats, Floats]) -> tuple[float, Floats]:
        (lapse, bias, log_noise), (first_counts, second_counts) = point, self.response_counts.T
        q = self.compute_choice_probabilities(np.exp(log_noise), quadrature)
        shifted_q = self.compute_choice_probabilities(np.exp(log_noise + _DIFFERENCE_STEP), quadrature)
        q_slope = (shifted_q - q) / _DIFFERENCE_STEP
        p = np.clip(lapse * bias + (1 - lapse) * q, MIN_PROBABILITY, 1 - MIN_PROBABILITY)
        loss_by_p = second_counts / (1 - p) - first_counts / p
        gradient = np.array([loss_by_p @ (bias - q), lapse * loss_by_p.sum(), (1 - lapse) * (loss_by_p @ q_slope)])
        return float(-first_counts @ np.log(p) - second_counts @ np.log1p(-p)), gradient


@functools.cache
def _build_gauss_hermite_rule(node_count: int) -> tuple[Floats, Floats]:
    nodes, node_weights = np.polynomial.hermite_e.hermegauss(node_count)
    return nodes, np.outer(node_weights, node_weights).ravel() / node_weights.sum() ** 2


def fit_choices_with_scipy(problem: ChoiceProblem, start_count: int) -> float:
    """Return the maximum log-likelihood over `start_count` starts, evenly spaced in ln noise."""
    low, high = np.log(problem.noise_limits)
    bounds, quadrature = [(0, 1), (0, 1), (low, high)], _build_gauss_hermite_rule(NODE_COUNT)
    fits = (
        minimize(
            problem.compute_loss_and_gradient, [0.5, 0.5, noise], (quadrature,), "L-BFGS-B", jac=True, bounds=bounds
        )
        for noise in low + (high - low) * (np.arange(start_count) + 0.5) / start_count
    )
    # The optimiser's value can be off by 0.01 for a pooled series, so re-evaluate with twice as many nodes.
    optimum = min(fits, key=lambda fit: fit.fun).x
    return -problem.compute_loss_and_gradient(optimum, _build_gauss_hermite_rule(2 * NODE_COUNT))[0]
