"""Bayesian update of a listener's Gaussian belief N(m, Σ) about a talker's mean VOTs.

A token y of stop c is perceived as x ~ N(y, noise²), and w_c is that stop's within-talker SD. With v = Σ_cc + w_c² +
noise² and the gain g = Σ[:, c] / v,

    m ← m + g (y − m_c)        Σ ← Σ − g Σ[c, :]        V ← (I − g e_cᵀ) V (I − g e_cᵀ)ᵀ + noise² g gᵀ

where V is the covariance of m over the unobserved percepts. In any order, n tokens of one stop are equivalent to one
token at their mean with variance (w_c² + noise²) / n, so token counts and mean VOTs are sufficient statistics.
"""

from typing import Any, NamedTuple

import numpy as np

from cpbatch.numeric.arrays import Floats
from cpbatch.numeric.jit import jit_helper, jit_kernel
from cpbatch.settings import Population


class GaussianPrior(NamedTuple):
    mean: Floats
    covariance: Floats
    within: Floats

    @classmethod
    def from_population(cls, population: Population, independent: bool = False) -> GaussianPrior:
        """Build the prior from `population`. With `independent`, off-diagonal covariances are set to 0."""
        covariance = np.array(population.covariance)
        covariance = np.diag(covariance.diagonal()) if independent else covariance
        return cls(np.array(population.mean), covariance, np.array(population.within))


# A belief is a flat array of float64 values or lanes: m, Σ, V, then scratch space for g and V[:, c].
@jit_helper
def compute_belief_size(stop_count: int) -> int:
    return stop_count * (2 * stop_count + 3)


@jit_helper
def get_entry_indices(stop_count: int, i: int, j: int) -> tuple[int, int]:
    """Return the indices of Σ_ij and V_ij in a flat belief."""
    return stop_count * (1 + i) + j, stop_count * (1 + stop_count + i) + j


@jit_helper
def reset_belief(belief: Any, prior: GaussianPrior) -> None:
    stop_count = len(prior.mean)
    for i in range(stop_count):
        belief[i] = prior.mean[i]
        for j in range(stop_count):
            sigma_index, v_index = get_entry_indices(stop_count, i, j)
            belief[sigma_index], belief[v_index] = prior.covariance[i, j], 0.0


@jit_helper
def update_belief(
    belief: Any, stop_count: int, c: int, vot: float, token_count: float, within_sd: float, noise: Any
) -> None:
    """Update `belief` in place with `token_count` tokens of stop `c` whose mean VOT is `vot`."""
    gain_offset, column_offset = (
        compute_belief_size(stop_count) - 2 * stop_count,
        compute_belief_size(stop_count) - stop_count,
    )
    sigma_cc_index, v_cc_index = get_entry_indices(stop_count, c, c)
    v = belief[sigma_cc_index] + (within_sd * within_sd + noise * noise) / token_count
    # The variance of the prediction error y − m_c has one term from m and one from the token's percept.
    error, error_variance = vot - belief[c], belief[v_cc_index] + noise * noise / token_count
    for i in range(stop_count):
        sigma_index, v_index = get_entry_indices(stop_count, i, c)
        belief[gain_offset + i], belief[column_offset + i] = belief[sigma_index] / v, belief[v_index]
    for i in range(stop_count):
        g = belief[gain_offset + i]
        belief[i] += g * error
        for j in range(stop_count):
            sigma_index, v_index = get_entry_indices(stop_count, i, j)
            belief[sigma_index] -= g * belief[gain_offset + j] * v
            v_ic, v_jc = belief[column_offset + i], belief[column_offset + j]
            belief[v_index] += (error_variance * g - v_ic) * belief[gain_offset + j] - g * v_jc


@jit_helper
def compute_belief(
    belief: Any, prior: GaussianPrior, token_counts: Floats, mean_vots: Floats, row: int, noise: Any
) -> None:
    """Write to `belief` the posterior after `token_counts[row, c]` tokens with mean `mean_vots[row, c]` per stop c."""
    reset_belief(belief, prior)
    for c in range(len(prior.mean)):
        if token_counts[row, c] > 0:
            update_belief(belief, len(prior.mean), c, mean_vots[row, c], token_counts[row, c], prior.within[c], noise)


@jit_kernel
def _fill_beliefs(
    prior: GaussianPrior, token_counts: Floats, mean_vots: Floats, noise: Floats, beliefs: Floats
) -> None:
    for row in range(len(noise)):
        compute_belief(beliefs[row], prior, token_counts, mean_vots, row, noise[row])


def compute_beliefs(
    prior: GaussianPrior, token_counts: Floats, mean_vots: Floats, noise: Floats
) -> tuple[Floats, Floats, Floats]:
    """Return m (rows, stops), Σ and V (rows, stops, stops) for each row of `token_counts` and `mean_vots`."""
    stop_count = len(prior.mean)
    beliefs = np.empty((len(noise), compute_belief_size(stop_count)))
    token_counts, mean_vots, noise = (
        np.array(values, np.float64, order="C") for values in (token_counts, mean_vots, noise)
    )
    _fill_beliefs(prior, token_counts, mean_vots, noise, beliefs)
    matrices = beliefs[:, stop_count : stop_count + 2 * stop_count**2].reshape(-1, 2, stop_count, stop_count)
    return beliefs[:, :stop_count], matrices[:, 0], matrices[:, 1]


def compute_belief_marginals(
    prior: GaussianPrior, token_counts: Floats, mean_vots: Floats, noise: Floats
) -> tuple[Floats, Floats]:
    """Return m and the diagonal of Σ, each of shape (rows, stops)."""
    mean, covariance, _ = compute_beliefs(prior, token_counts, mean_vots, noise)
    return mean, covariance.diagonal(axis1=1, axis2=2)
