"""The eight adaptation models, which differ in the target m used in the probability of choosing the first test token:

    P(1) = lapse · bias + (1 − lapse) · q        q = E[p(x₁) / (p(x₁) + p(x₂))]        p = N(m, v)

x₁ and x₂ are the noisy percepts of the two tokens, and m is the expected VOT of the test stop c. μ, σ and Σ are the
mean, SD and covariance of talkers' mean VOTs. Of n exposure tokens, n_j are of stop j, with mean ȳ_j.

    guessing     no target: P(1) = bias
    preference   a fixed VOT, independent of exposure
    covariance   the posterior mean of `cpbatch.models.gaussian_beliefs`
    independent  the posterior mean under a diagonal prior, which can't generalise
    linear       μ_c + Σ_cH Σ_HH⁻¹ (ȳ_H − μ_H), over the exposure stops H
    offset       μ_c + Σ_j n_j (ȳ_j − μ_j) / n
    zscore       μ_c + σ_c Σ_j n_j (ȳ_j − μ_j) / σ_j / n
    rank         no target: q is 1 or 0 if only one token preserves the order relative to ȳ, else ½
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from cpbatch.models.gaussian_beliefs import GaussianPrior
from cpbatch.numeric.arrays import Booleans, Floats, Integers
from cpbatch.numeric.bounds import clip
from cpbatch.numeric.jit import jit_helper
from cpbatch.numeric.simd import Lanes, any_lane, broadcast, exp, fabs, maximum, sin_2pi, sqrt, where
from cpbatch.settings import Population, VotScale

_TAIL_EXPONENT = 14.0  # Tail probabilities below exp(−14) are neglected.
_MIN_NODE_WEIGHT = 1e-7


class ChoiceTarget(NamedTuple):
    """The expected VOT distribution against which a listener evaluates two test tokens."""

    mean: Lanes  # m
    variance: Lanes  # v: the predictive variance of a token about m.
    percept_variance: Lanes  # V: the variance of m over the percepts of the exposure tokens.
    noise: Lanes


@jit_helper
def compute_choice_probability(vot1: float, vot2: float, target: ChoiceTarget) -> Lanes:
    """Return q, the probability of choosing the first token without a lapse, marginalised over the percepts.

    Tokens y₁ and y₂ are perceived as x₁ and x₂. The poster's p(x₁) / (p(x₁) + p(x₂)), with p = N(m, v), is logistic(Z)
    for Z = D·S / 2v, where

        D = x₂ − x₁ ~ N(y₂ − y₁, 2 noise²)        S = x₁ + x₂ − 2m ~ N(y₁ + y₂ − 2m, 2 noise² + 4V)

    are independent. The characteristic functions of their product (φ) and of the logistic distribution are known, so
    Gil-Pelaez inversion reduces the double integral to a single one whose integrand decays as exp(−πt):

        q = E logistic(Z) = ½ + ∫₀^∞ Im φ(t) / sinh(πt) dt
        φ(t) = √k · exp(k (iμt − wt²/2)),   k = 1 / (1 + ρ²t²)

    μ is the mean of Z, ρ² = var D · var S / (2v)², and w + ρ² is the variance of Z. The error of the midpoint rule with
    step h is the probability that Z plus a logistic variate is outside ±2π/h, so q is accurate to about 1e-6.
    """
    scale = 0.5 / target.variance
    d, s = (vot2 - vot1) * scale, (vot1 + vot2) - 2.0 * target.mean
    pair_variance = 2.0 * target.noise * target.noise
    var_d, var_s = pair_variance * scale * scale, pair_variance + 4.0 * maximum(target.percept_variance, 0.0)
    mu, w, rho2 = d * s, d * d * var_s + s * s * var_d, var_d * var_s
    # Z plus a logistic variate is within `margin` of μ, except with negligible probability.
    margin = sqrt(2 * _TAIL_EXPONENT * w) + _TAIL_EXPONENT * sqrt(maximum(rho2, 1.0))
    is_saturated = fabs(mu) > margin
    q = _invert_characteristic_function(
        where(is_saturated, 0.0, mu), w, rho2, where(is_saturated, 0.0, fabs(mu)) + margin
    )
    return where(is_saturated, where(mu > 0.0, 1.0, 0.0), clip(q, broadcast(0.0), broadcast(1.0)))


@jit_helper
def _invert_characteristic_function(mu: Lanes, w: Lanes, rho2: Lanes, extent: Lanes) -> Lanes:
    """Evaluate the Gil-Pelaez integral for q by the midpoint rule with step 2π / `extent`."""
    h = 2 * math.pi / extent
    # sinh(πt) is advanced by the addition formulas. The first value is a Taylor series, valid as πh/2 < 0.71.
    x = 0.5 * math.pi * h
    x_squared = x * x
    sinh = x + x * x_squared * (1 / 6 + x_squared * (1 / 120 + x_squared * (1 / 5040 + x_squared * (1 / 362880))))
    cosh = sqrt(1.0 + sinh * sinh)
    sinh_step, cosh_step = 2.0 * sinh * cosh, 1.0 + 2.0 * sinh * sinh
    turns, decay = mu * (0.5 / math.pi), -0.5 * w
    total, node, weight = broadcast(0.0), broadcast(0.5), broadcast(1.0)
    while any_lane(weight > _MIN_NODE_WEIGHT):
        t = node * h
        k = 1.0 / (1.0 + rho2 * t * t)
        weight = h * sqrt(k) / sinh * exp(maximum(decay * t * (t * k), -25.0))
        total += weight * sin_2pi(turns * (t * k))
        sinh, cosh = sinh * cosh_step + cosh * sinh_step, cosh * cosh_step + sinh * sinh_step
        node += 1.0
    return 0.5 + total


_NOISE_MODEL_PARAMETERS = ("noise", "lapse", "bias")
# Each model's free parameters.
MODEL_PARAMETERS = {
    "guessing": ("bias",),
    "preference": (*_NOISE_MODEL_PARAMETERS, "preferred_vot"),
    "covariance": _NOISE_MODEL_PARAMETERS,
    "independent": _NOISE_MODEL_PARAMETERS,
    "linear": _NOISE_MODEL_PARAMETERS,
    "offset": _NOISE_MODEL_PARAMETERS,
    "zscore": _NOISE_MODEL_PARAMETERS,
    "rank": ("lapse", "bias"),
}
EXPOSURE_FREE_MODELS = ("guessing", "preference")
BAYESIAN_MODELS = ("covariance", "independent")
NORMALISING_MODELS = ("linear", "offset", "zscore")
VOT_UNITS = {"ms": "ms", "log": "ln ms"}
NOISE_LIMITS = {"ms": (1.0, 200.0), "log": (0.01, 2.0)}
PREFERRED_VOT_LIMITS = (1.0, 300.0)  # In ms.
# Noise and preferred VOT are not identifiable at lapse 1, nor is bias at lapse 0.
UNIDENTIFIED_BY_LAPSE = {1: ("noise", "preferred_vot"), 0: ("bias",)}
BIC_TIE_THRESHOLD = 6  # BIC differences below this are ties.


def compute_preferred_vot_limits(population: Population, scale: VotScale) -> Floats:
    """Return the preferred-VOT limits in ms, with shape (stops, 2). They are symmetric about 0 for prevoiced stops."""
    min_vots = np.array(population.mean) - 3 * np.sqrt(
        np.diagonal(population.covariance) + np.square(population.within)
    )
    prevoiced_mask = (min_vots < 0) & (scale == "ms")
    return np.array(
        [
            (-PREFERRED_VOT_LIMITS[1], PREFERRED_VOT_LIMITS[1]) if is_prevoiced else PREFERRED_VOT_LIMITS
            for is_prevoiced in prevoiced_mask
        ]
    )


def compute_normalised_target(
    model: str, prior: GaussianPrior, stop_indices: Integers, token_counts: Floats, mean_vots: Floats
) -> tuple[Floats, Floats]:
    """Return each row's target under `model`, one of `NORMALISING_MODELS`, and its percept variance V / noise²."""
    sd, has_exposure = np.sqrt(prior.covariance.diagonal()), token_counts > 0
    if model == "linear":
        exposed_covariance = np.where(
            has_exposure[:, :, None] & has_exposure[:, None, :], prior.covariance, np.eye(len(sd))
        )
        test_covariance = prior.covariance[stop_indices] * has_exposure
        weights = np.linalg.solve(exposed_covariance, test_covariance[..., None])[..., 0]
    else:
        weights = token_counts / np.maximum(token_counts.sum(axis=1, keepdims=True), 1)
        weights = weights * sd[stop_indices, None] / sd if model == "zscore" else weights
    # Sum one stop at a time, so that a row's rounding is independent of the number of rows.
    shift = sum((weights * (mean_vots - prior.mean)).T, np.zeros(len(stop_indices)))
    percept_variance = sum((weights**2 / np.maximum(token_counts, 1)).T, np.zeros(len(stop_indices)))
    return prior.mean[stop_indices] + shift, percept_variance


def compute_rank_bounds(
    order: Sequence[str], stops: Sequence[str], stop_indices: Integers, token_counts: Floats, mean_vots: Floats
) -> tuple[Floats, Floats]:
    """Return each row's lower and upper VOT between which a test token preserves `order` relative to `mean_vots`."""
    rank = np.array([order.index(name) if name in order else math.nan for name in stops])
    is_lower_stop, is_higher_stop = (
        (token_counts > 0) & compare(rank, rank[stop_indices, None]) for compare in (np.less, np.greater)
    )
    return (
        mean_vots.max(axis=1, where=is_lower_stop, initial=-math.inf),
        mean_vots.min(axis=1, where=is_higher_stop, initial=math.inf),
    )


def is_in_rank_order(vot: Floats, bounds: tuple[Floats, Floats]) -> Booleans:
    return (bounds[0] < vot) & (vot < bounds[1])


def compute_rank_choice(vot1: Floats, vot2: Floats, bounds: tuple[Floats, Floats]) -> Floats:
    """Return the rank model's q: 1 or 0 if exactly one of `vot1` and `vot2` is within `bounds`, else ½."""
    is_first_in_order = is_in_rank_order(vot1, bounds)
    return np.where(is_first_in_order == is_in_rank_order(vot2, bounds), 0.5, is_first_in_order)
